"""The posterior of a model's quantities at chosen cells."""

from collections.abc import Callable

import numpy as np

from zipfact.counts.table import Counts, Positions, subtable
from zipfact.inference.posterior import Posterior
from zipfact.models.base import Model
from zipfact.models.cells import Cells, Floats, Sites

Quantity = Callable[[Sites, Cells], Floats]


def narrowed(
    model: Model, posterior: Posterior, counts: Counts, rows: Positions, columns: Positions
) -> tuple[Posterior, Cells]:
    """The posterior of only the users and items that these cells involve, which is cheaper to draw from."""
    users, rows = np.unique(rows, return_inverse=True)
    items, columns = np.unique(columns, return_inverse=True)
    kept = {"user": users, "item": items}
    by_site = {site: kept[axes[0]] for site, axes in model.sites.items() if axes and axes[0] in kept}
    return posterior.take(by_site), Cells(subtable(counts, users, items), rows, columns)


def draws_of(posterior: Posterior, cells: Cells, quantity: Quantity, most: int, rng: np.random.Generator) -> Floats:
    """Shape (n_chains, n_draws, n_cells)."""
    values = np.array([quantity(sites, cells) for sites in posterior.draws(most, rng)], dtype=float)
    return values.reshape(posterior.chains, -1, *cells.shape)


def mean_of(posterior: Posterior, cells: Cells, quantity: Quantity) -> Floats:
    """The posterior mean. For a factorised posterior it is the value at the means, which is exact for products."""
    values = (quantity(sites, cells) for sites in posterior.for_means())
    total, terms = next(values), 1
    for value in values:
        total, terms = np.add(total, value, dtype=float), terms + 1
    return total if terms == 1 else total / terms
