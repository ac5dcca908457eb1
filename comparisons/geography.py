"""Whether a fit has learnt taste or geography, on cities whose truth is known."""

from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from zipfact.counts.table import Positions
from zipfact.inference.fit import Fit
from zipfact.inference.quantities import View
from zipfact.models.cells import Floats, Grid
from zipfact.models.simulation import Simulation


class Transfer(NamedTuple):
    """Mean Spearman correlations of a user's scores with the true taste, over the items of one city."""

    home: float
    away: float  # in cities that the user never visited


def leak(fit: Fit, city: Positions) -> float:
    """The share of the variance in items' taste mixtures that lies between cities: 1 if the factors are the cities."""
    frames = fit.to_frames()
    loadings = frames["item_taste"].to_numpy(float) * frames["user_taste"].sum().to_numpy(float)
    mixtures = loadings / loadings.sum(axis=1, keepdims=True)
    by_city = np.array([mixtures[city == c].mean(axis=0) for c in range(city.max() + 1)])
    return float(by_city[city].var(axis=0).sum() / mixtures.var(axis=0).sum())


def tastes(fit: Fit) -> Floats:
    """Shape (n_users, n_items)."""
    return View(fit.posterior, {}, Grid.whole(*fit.counts.shape)).mean(fit.model.quantity("taste"))


def transfer(scores: Floats, cities: Simulation) -> Transfer:
    """`scores` has shape (n_users, n_items)."""
    counts, truth = cities
    home, away = [], []
    for c in range(truth["city"].max() + 1):
        items = np.flatnonzero(truth["city"] == c)
        found, wanted = (
            rankdata(values[:, items], axis=1) - (len(items) + 1) / 2 for values in (scores, truth["taste"])
        )
        correlation = (found * wanted).sum(axis=1) / np.sqrt((found**2).sum(axis=1) * (wanted**2).sum(axis=1))
        home.append(correlation[truth["home"] == c])
        away.append(correlation[(truth["home"] != c) & (counts.matrix[:, items].sum(axis=1) == 0)])
    return Transfer(float(np.concatenate(home).mean()), float(np.concatenate(away).mean()))
