"""What the factors of a fit stand for, in terms that do not depend on their order or their scale."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from zipfact.counts.table import Positions
from zipfact.counts.tags import item_tags
from zipfact.errors import InputError, require_whole
from zipfact.inference.fit import Fit, require_servable
from zipfact.inference.posterior.families import Gamma, Point
from zipfact.inference.posterior.kinds import Draws, Factorised
from zipfact.inference.posterior.quantities import restricted
from zipfact.models.core.base import FactorModel, Model
from zipfact.models.core.cells import Floats, Grid, Sites
from zipfact.serving.labels import titles

_MAX_DRAWS = 100
_TINY = 1e-300
_DEAD = 0.01  # of an even share of the counts
_DUPLICATE = 0.9  # the cosine between two signatures


def describe_factors(fit: Fit, *, n: int = 10) -> pd.DataFrame:
    """Each factor's `n` top items and `n` top tags, as columns factor, share, kind, rank, name, weight, lift and flag.

    share is the factor's part of the whole, and kind is "item" or "tag". weight is the part of the factor that falls
    on the item, or on the items with the tag, and lift is that over the same part of the whole. Both rank by
    weight × log(lift), which passes over those that every factor has. flag is "dead", "duplicate of 3" or empty.
    Titles follow if there are any.
    """
    require_whole("n", n)
    (on_items, share), health, counts = factor_weights(fit), factor_health(fit), fit.counts
    flags = np.where(health["dead"], "dead", [f"duplicate of {of}" * (of >= 0) for of in health["duplicate_of"]])
    tagged, tags = item_tags(counts.item_attributes)
    parts = []
    for kind, names, weight in (("item", counts.items, on_items), ("tag", tags, tagged.T @ on_items)):
        lift, merit = merits(weight, share)
        top = np.lexsort((-weight, -merit), axis=0)[:n]
        ranks, factors = np.indices(top.shape).reshape(2, -1)
        at = top.ravel(), factors
        columns = {"factor": factors, "share": share[factors], "kind": kind, "rank": ranks + 1, "name": names[at[0]]}
        named = titles(counts, at[0]) if kind == "item" else {}
        parts.append(pd.DataFrame({**columns, "weight": weight[at], "lift": lift[at], "flag": flags[factors], **named}))
    return pd.concat(parts).sort_values(["factor", "kind", "rank"], ignore_index=True)


def factor_weights(fit: Fit, values: Iterable[Sites] | None = None) -> tuple[Floats, Floats]:
    """Each factor's distribution over the items, shape (n_items, K), and its share of the whole, shape (K,)."""
    require_factors(fit)
    on_items: Floats = np.zeros(())
    mass: Floats = np.zeros(())
    for sites, loadings, order in aligned(fit, values or some_values(fit)):
        on_items = on_items + shares(loadings, axis=0)[:, order]
        mass = mass + shares(sites["user_taste"].sum(axis=0) * loadings.sum(axis=0), axis=0)[order]
    return shares(on_items, axis=0), shares(mass, axis=0)


def merits(weight: Floats, share: Floats) -> tuple[Floats, Floats]:
    """Lift, and weight × log lift."""
    lift = (weight + _TINY) / (weight @ share + _TINY)[:, None]
    return lift, (weight * np.log(lift)).round(9)


def signatures(weight: Floats, share: Floats) -> Floats:
    """How each factor departs from the whole, in units of Poisson noise. The columns have length 1."""
    whole = (weight @ share + _TINY)[:, None]
    departures = (weight - whole) / np.sqrt(whole)
    unit: Floats = departures / np.maximum(np.linalg.norm(departures, axis=0), _TINY)
    return unit


def matched_orders(centre: Floats, runs: Floats) -> Positions:
    """Shape (n_runs, K): the factor of each run that belongs in each of the centre's places.

    A factor is a column of length 1, such as its signature.
    """
    from scipy.optimize import linear_sum_assignment  # slow to load, and lists do not need it

    return np.array([linear_sum_assignment(centre.T @ run, maximize=True)[1] for run in runs])


def factor_stability(fit: Fit, runs: Iterable[Fit]) -> Floats:
    """For each factor of `fit`, the mean cosine between its matches in two of the runs, which share its items."""
    found = np.array([signatures(*factor_weights(run)) for run in runs])
    matched = np.take_along_axis(found, matched_orders(signatures(*factor_weights(fit)), found)[:, None], axis=2)
    between_runs: Floats = (matched.sum(axis=0) ** 2).sum(axis=0) - (matched**2).sum(axis=(0, 1))
    return between_runs / (len(found) * (len(found) - 1))


def factor_health(fit: Fit) -> pd.DataFrame:
    """A row for each factor: its share, whether it is dead, and the larger one that it is a duplicate_of, or −1."""
    (weight, share), posterior = factor_weights(fit), fit.posterior
    earned = share
    if isinstance(posterior, Factorised):
        # The prior alone gives a dead factor some of the mean, but none of the counts, which geometric means split.
        split = {site: q.geometric_mean if isinstance(q, Gamma) else q.mean for site, q in posterior.factors.items()}
        earned = factor_weights(fit, [split])[1]
    dead, directions, size = earned < _DEAD / len(share), signatures(weight, share), np.argsort(np.argsort(share))
    alike = np.where((size > size[:, None]) & ~dead & ~dead[:, None], directions.T @ directions, 0)
    duplicate_of = np.where(alike.max(axis=1) > _DUPLICATE, alike.argmax(axis=1), -1)
    return pd.DataFrame({"share": share, "dead": dead, "duplicate_of": duplicate_of}).rename_axis("factor")


def require_factors(fit: Fit) -> None:
    require_servable(fit)
    if not isinstance(fit.model, FactorModel):
        raise InputError(f"{fit.model.name} has no factors. Fit a factor model, such as bpf.")


def some_values(fit: Fit) -> Iterator[Sites]:
    """The sites at their means, or at evenly spread draws."""
    posterior = fit.posterior
    return (
        posterior.draws(_MAX_DRAWS, np.random.default_rng(0)) if isinstance(posterior, Draws) else posterior.for_means()
    )


def with_user_factors(model: Model, sites: Sites, row: int, factors: Floats) -> Sites:
    """The sites and inputs with copies of one user in place of all users, each copy with one row of `factors`."""
    points = Factorised({site: Point(sites[site]) for site in model.sites})
    inputs = {name: values for name, values in sites.items() if name not in model.sites}
    copies, inputs_of_copies = restricted(model, points, inputs, user=np.full(len(factors), row))
    return {**next(copies.for_means()), **inputs_of_copies, "user_taste": factors}


def with_loadings(fit: Fit, values: Iterable[Sites]) -> Iterator[tuple[Sites, Floats]]:
    """Each value with the inputs, and each item's "taste" for one unit of each factor, shape (n_items, K)."""
    inputs, taste = fit.model.inputs(fit.counts), fit.model.quantity("taste")
    for value in values:
        sites = {**value, **inputs}
        units = np.eye(sites["user_taste"].shape[1])
        cells = Grid.whole(len(units), fit.counts.shape[1])
        yield sites, taste(with_user_factors(fit.model, sites, 0, units), cells).T


def aligned(fit: Fit, values: Iterable[Sites]) -> Iterator[tuple[Sites, Floats, Positions]]:
    """`with_loadings`, and the order of the factors that matches the first value's best. Draws swap their labels."""
    first = None
    for sites, loadings in with_loadings(fit, values):
        roots = np.sqrt(shares(np.abs(loadings), axis=0))
        if first is None:
            first, order = roots, np.arange(roots.shape[1])
        else:
            order = matched_orders(first, roots[None])[0]
        yield sites, loadings, order


def shares(amounts: Floats, axis: int) -> Floats:
    """Each as a part of the total along an axis, or 0 where that is 0."""
    totals = amounts.sum(axis=axis, keepdims=True)
    parts: Floats = amounts / np.where(totals == 0, 1, totals)
    return parts
