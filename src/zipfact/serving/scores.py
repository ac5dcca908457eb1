"""All that lists ask of a fit. `recommend` and `Ranker` both score through here."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.ids import as_index
from zipfact.counts.table import Positions
from zipfact.errors import InputError
from zipfact.inference.cold_start.new_users import Newcomers
from zipfact.inference.fit import Fit, lead_of, served_inputs
from zipfact.inference.kernels.single_rows import dots
from zipfact.inference.posterior.families import Point
from zipfact.inference.posterior.kinds import Factorised, Posterior
from zipfact.inference.posterior.quantities import restricted
from zipfact.inference.stack.likeness import likeness
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats, Grid
from zipfact.models.stack import BLENDED, Stack
from zipfact.serving.latent_factors import require_factors, shares, some_values, with_loadings
from zipfact.serving.scoring import Product, Scorer, TileScores, scorer
from zipfact.serving.stacked import blend_of, served_sites


class Scores:
    """Threads may share it."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit

    def scorer(self, by: str, users: Positions | None = None, rng: np.random.Generator | None = None) -> Scorer:
        """Of a quantity's posterior mean, or with `rng` of one draw. Rows count within `users`, which ascend."""
        model, posterior, inputs = self.fit.model, self.fit.posterior, served_inputs(self.fit)
        quantity = model.quantity(by)
        if users is not None and len(users) < self.fit.counts.shape[0]:
            posterior, inputs = restricted(model, posterior, inputs, user=users)  # type: ignore[assignment]
        return scorer(model, posterior if rng is None else _drawn(model, posterior, rng), inputs, quantity)

    def of_newcomer(self, by: str, columns: Positions, values: Floats) -> Floats:
        """Every item's score, shape (n_items,), for someone who has these values. The columns ascend."""
        quick = self._newcomers.quick
        if quick and by in self.fit.model.quantities:  # each is θ·β, and all but "taste" are rescaled
            scores: Floats = dots(quick.taste(columns, values)[0], quick.item_taste)[0]
            return scores if by == "taste" else scores * self.fit.rescale
        return self._by_folding_in(by, columns, values)

    def _by_folding_in(self, by: str, columns: Positions, values: Floats) -> Floats:
        counts = self.fit.counts
        shape, someone = (1, counts.shape[1]), as_index([0])
        new = replace(
            counts,
            matrix=sparse.csr_array((values, columns, [0, len(columns)]), shape),
            unknown=sparse.csr_array(shape, dtype=bool),
            hidden_pairs=0,
            users=someone,
            user_attributes=pd.DataFrame(index=someone),
        )
        tile = type(self)(self._newcomers.fitted(new)).scorer(by)(np.arange(shape[1]))(np.arange(1))
        return tile(slice(None)).reshape(-1)

    def warm_up(self) -> None:
        """Have the loop for newcomers compiled, if there is one."""
        if self._newcomers.quick:
            self.of_newcomer("taste", np.arange(1), np.ones(1))

    def similarity(self) -> Scorer:
        """With items for rows."""
        return cosines(self.fit, "item")

    @cached_property
    def _newcomers(self) -> Newcomers:
        return Newcomers(self.fit)


class StackScores(Scores):
    """A member scores all items at once, so a block of users is worked out whole and then cut into tiles."""

    def scorer(self, by: str, users: Positions | None = None, rng: np.random.Generator | None = None) -> Scorer:
        fit = self.fit
        quantity = fit.model.quantity(by)
        if by not in BLENDED:
            return Scores(lead_of(fit)).scorer(by, users, rng)
        sites: Any = served_sites(fit)
        if rng is not None:
            sites |= {**fit.posterior.one_draw(rng), "blend": [replace(sites["blend"][0], seed=rng.integers(2**63))]}
        return _whole(lambda rows, columns: quantity(sites, Grid(rows if users is None else users[rows], columns)))

    def of_newcomer(self, by: str, columns: Positions, values: Floats) -> Floats:
        return self._by_folding_in(by, columns, values)

    def warm_up(self) -> None:
        self.of_newcomer("expected", np.arange(1), np.ones(1))

    def similarity(self) -> Scorer:
        fit = self.fit
        of_lead = cosines(lead_of(fit), "item")(np.arange(fit.counts.shape[1]))
        alike = likeness(blend_of(fit).scores(fit.counts), lambda items: of_lead(items)(slice(None)))
        return _whole(lambda rows, columns: alike(rows).take(columns, axis=1))


def _whole(scores: Callable[[Positions, Positions], Floats]) -> Scorer:
    def block(columns: Positions, rows: Positions) -> TileScores:
        found = scores(rows, columns)
        return lambda run: found[:, run]

    return lambda columns: partial(block, columns)


def scores_of(fit: Fit) -> Scores:
    return (StackScores if isinstance(fit.model, Stack) else Scores)(fit)


def cosines(fit: Fit, side: str) -> Scorer:
    """Between the latent factors of two users, or of two items, averaged over draws."""
    require_factors(fit)
    parts = []
    for sites, loadings in with_loadings(fit, some_values(fit)):
        own, other = (sites["user_taste"], loadings) if side == "user" else (loadings, sites["user_taste"])
        # A factor's scale can move freely between the two sides, but their product cannot.
        amounts = own * other.sum(axis=0, dtype=float)
        parts.append((np.sign(amounts) * np.sqrt(shares(amounts**2, axis=1))).astype(np.float32))
    directions = np.ascontiguousarray(np.hstack(parts)) * len(parts) ** -0.5  # or taking one row would copy them all
    return Product(dots=((directions, directions),)).among


def _drawn(model: Model, posterior: Posterior, rng: np.random.Generator) -> Posterior:
    if posterior.is_point:
        raise InputError("A point estimate has no uncertainty to explore. Fit a posterior, such as by cavi.")
    sites = dict(posterior.one_draw(rng))
    # A shut gate would tie a whole region at zero, so gates stay at their mean.
    for gate in sites.keys() & model.conditional_on.values():
        sites[gate] = np.mean([values[gate] for values in posterior.for_means()], axis=0)
    return Factorised({site: Point(values) for site, values in sites.items()})
