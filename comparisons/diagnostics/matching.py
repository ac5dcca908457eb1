"""Factors put in one order across fits, chains and draws, so that they can be compared."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from zipfact.comparisons.diagnostics.subjects import Fits, named
from zipfact.counts.ids import find
from zipfact.counts.table import Positions
from zipfact.errors import InputError
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.kinds import Draws, Factorised
from zipfact.models.core.cells import Floats

SAME_FACTOR = 0.8  # the correlation from which two factors count as one
_MIN_ITEMS = 3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Matching:
    """What `match_factors` returns. Printing it shows the similarities.

    Attributes:
        fits: copies of the fits with their factors in the reference's order. Their predictions are unchanged.
        similarity: a row for each fit, or each chain of one, and a column for each factor: the correlation over the
            items of its mean loadings with the reference's.
        reference: the row that the others are held against.
    """

    fits: Mapping[str, Fit]
    similarity: pd.DataFrame
    reference: str

    def __repr__(self) -> str:
        return str(self.similarity.to_string(float_format="{:.2f}".format))


def match_factors(fits: Fits, *, axis: str = "factor") -> Matching:
    """Reorder the factors of some fits, and of every draw of a sampler, to match the last fit's first chain.

    The order is the one with the highest sum of correlations between item loadings, so the scale of a factor does not
    matter. Items are paired by id.

    Args:
        fits: one fit, a list, or a dict by name.
        axis: "factor", or "community" for a model that has them.
    """
    by_name = named(fits)
    last_name, last = list(by_name.items())[-1]
    target = _loadings(last, axis)[0]  # (n_draws, n_items, n_extra, K)
    # A chain may swap its own labels, so its draws are matched to its last before they are averaged.
    target = _mean_in_order(target, _orders(target, target[-1], slice(None)))

    matched, rows = {}, {}
    for name, fit in by_name.items():
        loadings, places = _loadings(fit, axis), find(fit.counts.items, last.counts.items)
        shared = places >= 0
        if loadings.shape[3:] != target.shape[1:]:
            raise InputError(f"{name} and {last_name} do not have the same number or kind of {axis}. Fit them alike.")
        if shared.sum() < _MIN_ITEMS:
            raise InputError(f"Matching needs {_MIN_ITEMS} items that both {name} and {last_name} know by one id.")
        orders = np.array([_orders(chain, target[shared], places[shared]) for chain in loadings])
        matched[name] = reordered(fit, axis, orders)
        for number, (chain, order) in enumerate(zip(loadings, orders, strict=True)):
            label = name if len(loadings) == 1 else f"{name}, chain {number + 1}"
            rows[label] = np.diag(_correlations(target[shared], _mean_in_order(chain, order)[places[shared]]))
    similarity = pd.DataFrame.from_dict(rows, orient="index").rename_axis(index="fit", columns=axis)
    return Matching(fits=matched, similarity=similarity, reference=list(rows)[-last.posterior.chains])


def _loadings(fit: Fit, axis: str) -> Floats:
    """The items' site that has this axis, as (n_chains, n_draws, n_items, n_extra, K). Factors give their mean."""
    having = [(site, axes) for site, axes in fit.model.sites.items() if axes[:1] == ("item",) and axis in axes[1:]]
    if not having:
        raise InputError(f"{fit.model.name} gives its items no {axis!r}, so there is nothing to match.")
    (site, axes), posterior = having[0], fit.posterior
    values = posterior.sites[site] if isinstance(posterior, Draws) else next(posterior.for_means())[site][None, None]
    values = np.moveaxis(values, 2 + axes.index(axis), -1)
    return values.reshape(*values.shape[:3], -1, values.shape[-1])


def _correlations(one: Floats, other: Floats) -> Floats:
    """Between the factors of two arrays of shape (n_items, n_extra, K). Shape (K, K), with 0 for a flat factor."""

    def standardised(loadings: Floats) -> Floats:
        centred = (loadings - loadings.mean(axis=0, dtype=float)).reshape(-1, loadings.shape[-1])
        scaled: Floats = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-300)
        return scaled

    return standardised(one).T @ standardised(other)


def _orders(chain: Floats, target: Floats, items: Positions | slice) -> Positions:
    """Shape (n_draws, K): in each draw, the factor that belongs in each of the target's places."""
    return np.array([linear_sum_assignment(_correlations(target, draw[items]), maximize=True)[1] for draw in chain])


def _mean_in_order(chain: Floats, orders: Positions) -> Floats:
    total = np.zeros(chain.shape[1:])
    for draw, order in zip(chain, orders, strict=True):
        total += draw[..., order]
    return total / len(chain)


def reordered(fit: Fit, axis: str, orders: Positions) -> Fit:
    """`orders` has shape (n_chains, n_draws, K)."""
    places = {site: axes.index(axis) for site, axes in fit.model.sites.items() if axis in axes}
    posterior = fit.posterior
    if isinstance(posterior, Draws):
        sites = dict(posterior.sites)
        for site, place in places.items():
            others = [2 + at for at in range(sites[site].ndim - 2) if at != place]
            sites[site] = np.take_along_axis(sites[site], np.expand_dims(orders, others), 2 + place)
        return replace(fit, posterior=posterior.with_sites(sites))
    assert isinstance(posterior, Factorised)
    factors = dict(posterior.factors)
    for site, place in places.items():
        factors[site] = factors[site].map(partial(np.take, indices=orders[0, 0], axis=place))
    return replace(fit, posterior=replace(posterior, factors=factors))
