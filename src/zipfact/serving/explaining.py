"""A score taken apart."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from zipfact.counts.ids import as_index, locate
from zipfact.counts.table import Positions
from zipfact.errors import InputError, require_choice
from zipfact.inference.cold_start.frozen import evidence_by_pair
from zipfact.inference.fit import Fit, lead_of, served_inputs
from zipfact.inference.posterior.quantities import Quantity
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats, Grid, Sites
from zipfact.serving.labels import titles
from zipfact.serving.latent_factors import aligned, require_factors, shares, with_user_factors
from zipfact.serving.scores import Parts, scores_of


def explain(fit: Fit, user: Hashable, item: Hashable, *, by: str = "expected", into: str = "factors") -> pd.DataFrame:
    """Parts that add up to the score of `recommend`, largest first, as columns source, name, part and share.

    The source of a part is a "factor" or a past "item", which name gives; or the "prior"; or "other", for what the
    score would be with all of the user's factors at 0. Past items come with their titles if there are any.
    A stack's score has a part for each "member" in place of each factor, and parts may be negative.

    Args:
        by: the quantity to explain, as in `recommend`.
        into: "factors" for a part for each factor; "items" to pass those on to the user's stored pairs and the
            prior, in proportion to what each added to the user's latent factor.
    """
    require_factors(fit)
    require_choice("into", into, ("factors", "items"))
    if not isinstance(user, Hashable) or not isinstance(item, Hashable):
        raise InputError("explain takes the ids of one user and one item.")
    counts, is_by_item = fit.counts, into == "items"
    (row,), (column,) = locate(counts.users, [user], "user"), locate(counts.items, [item], "item")
    past = counts.matrix[[row]].indices if is_by_item else np.empty(0, int)

    def of_member(member: Fit) -> Floats:
        return _by_item(member, member.model.expected_at, row, column)[0]

    found = scores_of(fit).own_parts(by, row, column, of_member if is_by_item else None)
    found = found or _parts(lead_of(fit), by, row, column, past if is_by_item else None)
    (sources, names), parts = zip(*found, strict=True), np.array([*found.values()])
    table = pd.DataFrame({"source": sources, "name": as_index(names), "part": parts, "share": shares(parts, axis=0)})
    if is_by_item:
        table = table.join(pd.DataFrame(titles(counts, past), table.index[table["source"] == "item"]))
    return table.sort_values("part", ascending=False, kind="stable", ignore_index=True)


def _parts(fit: Fit, by: str, row: int, column: int, past: Positions | None) -> Parts:
    """By factor, or by the user's `past` items."""
    quantity, terms, inputs = fit.model.quantity(by), [], served_inputs(fit)
    if past is None:
        for sites, _, order in aligned(fit, fit.posterior.for_means()):
            by_factor, other = _by_factor(fit.model, quantity, {**sites, **inputs}, row, column)
            terms.append(np.append(by_factor[order], other))
        labels: list[tuple[str, Hashable]] = [("factor", factor) for factor in range(len(terms[0]) - 1)]
    else:
        terms = _by_item(fit, quantity, row, column)
        labels = [*(("item", id_) for id_ in fit.counts.items[past]), ("prior", None)]
    *parts, other = np.mean(terms, axis=0)
    return dict(zip(labels, parts, strict=True)) | ({("other", None): other} if other else {})


def _by_item(fit: Fit, quantity: Quantity, row: int, column: int) -> list[Floats]:
    """For each value of the sites: the part of each stored pair, that of the prior, and what is left."""
    terms, inputs = [], served_inputs(fit)
    for sites, evidence in zip(fit.posterior.for_means(), evidence_by_pair(fit, row), strict=True):
        by_factor, other = _by_factor(fit.model, quantity, {**sites, **inputs}, row, column)
        terms.append(np.append(shares(evidence, axis=0) @ by_factor, other))
    return terms


def _by_factor(model: Model, quantity: Quantity, sites: Sites, row: int, column: int) -> tuple[Floats, float]:
    """Each factor's part, shape (K,), and what is left.

    A factor's part is what it adds by itself. Where a link bends the sum, the parts are scaled to make up the whole.
    """
    taste = sites["user_taste"][row].astype(float)
    tastes = np.vstack([np.diag(taste), np.zeros_like(taste), taste])
    cells = Grid(np.arange(len(tastes)), np.array([column]))
    *alone, without, whole = quantity(with_user_factors(model, sites, row, tastes), cells)[:, 0].astype(float)
    parts = shares(np.array(alone) - without, axis=0) * (whole - without)
    return parts, without if parts.any() else whole
