"""Whether a fit has learnt preferences or geography: how its factors lie over regions, and how its scores travel."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from zipfact.counts.table import Positions
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Floats, Grid
from zipfact.models.core.simulation import Simulation


class Transfer(NamedTuple):
    """Mean Spearman correlations of a user's scores with the true θ·β, over the items of one city."""

    home: float
    away: float  # in cities that the user never visited


class Spread(NamedTuple):
    """How a fit's factors lie over the regions. Shares have shape (n_regions, n_factors), and each row sums to 1."""

    strength: Floats  # each factor's share of the region's loadings
    largest: Floats  # the share of the region's items whose largest loading is that factor
    figures: dict[str, float]


def loadings(fit: Fit) -> Floats:
    """E[β_ik] Σ_u E[θ_uk], shape (n_items, K): unlike β itself, it does not depend on each factor's scale."""
    frames = fit.to_frames()
    scaled: Floats = frames["item_taste"].to_numpy(float) * frames["user_taste"].sum().to_numpy(float)
    return scaled


def leak(fit: Fit, city: Positions) -> float:
    """The share of the variance in items' mixtures that lies between cities: 1 if the factors are the cities."""
    return spread(loadings(fit), city).figures["leak"]


def spread(weights: Floats, region: Positions) -> Spread:
    """From the items' loadings and regions. Regions are numbered from 0, and each has an item."""

    def by_region(values: Floats) -> Floats:
        sums: Floats = pd.DataFrame(values).groupby(region).sum().to_numpy()
        return sums

    sizes, mass = np.bincount(region)[:, None], by_region(weights)
    l1, l2 = weights.sum(axis=1), np.linalg.norm(weights, axis=1)
    mixtures = weights / l1[:, None]
    between, total = (part.var(axis=0).sum() for part in ((by_region(mixtures) / sizes)[region], mixtures))
    figures = {
        "leak": between / total if total > 0 else np.nan,
        "in_one_region": mass.max(axis=0).sum() / mass.sum(),
        "in_one_factor": mass.max(axis=1).sum() / mass.sum(),
        "l1": l1.mean(),
        "l2": l2.mean(),
        "sparsity": (l2 / l1).mean(),
    }
    largest = by_region(weights.argmax(axis=1)[:, None] == np.arange(weights.shape[1])) / sizes
    return Spread(mass / mass.sum(axis=1, keepdims=True), largest, {name: float(x) for name, x in figures.items()})


def row_correlations(one: Floats, other: Floats) -> Floats:
    """Spearman's ρ of each row of `one` with that of `other`, or with its only row. NaN for a constant row."""
    x, y = (rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2 for values in (one, other))
    with np.errstate(invalid="ignore"):
        correlations: Floats = (x * y).sum(axis=-1) / np.sqrt((x**2).sum(axis=-1) * (y**2).sum(axis=-1))
    return correlations


def tastes(fit: Fit) -> Floats:
    """Shape (n_users, n_items)."""
    view = CellPosterior(fit.posterior, fit.model.inputs(fit.counts), Grid.whole(*fit.counts.shape))
    return view.mean(fit.model.quantity("taste"))


def transfer(scores: Floats, cities: Simulation) -> Transfer:
    """`scores` has shape (n_users, n_items)."""
    counts, truth = cities
    home, away = [], []
    for c in range(truth["city"].max() + 1):
        items = np.flatnonzero(truth["city"] == c)
        correlation = row_correlations(scores[:, items], truth["taste"][:, items])
        home.append(correlation[truth["home"] == c])
        away.append(correlation[(truth["home"] != c) & (counts.matrix[:, items].sum(axis=1) == 0)])
    return Transfer(float(np.concatenate(home).mean()), float(np.concatenate(away).mean()))
