"""The pass over the zeros of ZIPF, a block of rows at a time, so that no users × items array is ever held.

Its cost is in matrix products and exponentials, which BLAS and NumPy already vectorise. Where `pairs.zeros` is a
sample, only those cells are visited.
"""

from collections.abc import Callable

import numpy as np

from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.cells import Cells, Grid
from zipfact.models.core.namespace import Array

# From cells whose `users` are the rows and whose `items` are the columns, to E[log p] and E[log(1 − p)] there.
LogExposure = Callable[[Cells], tuple[Array, Array]]

_BLOCK_CELLS = 100_000


def exposed_sums(
    kernels: Kernels, pairs: Pairs, own: Array, other: Array, log_exposure: LogExposure, features: Array
) -> tuple[Array, Array]:
    """Σ s features_column and Σ (1 − s) features_column over each row's known cells, each of shape (n_rows, F).

    s is 1 on stored pairs and σ(E[logit p] − own·other) on zeros. `features` has shape (n_columns, F).
    """

    def exposed(cells: Cells, rates: Array) -> Array:
        yes, no = log_exposure(cells)
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(rates + kernels.cast(no - yes)))

    if (zeros := pairs.zeros) is not None:
        shares = exposed(Cells(zeros.rows, zeros.columns), kernels.rates(zeros, own, other))
        seen, hidden = (kernels.sum_over(zeros, features, zeros.values * part) for part in (shares, 1 - shares))
        return kernels.sum_over(pairs, features) + seen, hidden

    def block_sum(grid: Grid, settle: Callable[[Array], Array]) -> Array:
        return _only_zeros(pairs, grid, settle(exposed(grid, own[grid.users] @ other.T))) @ features

    grids = _grids(pairs)
    blocks = list(zip(grids, kernels.indicators(len(grids)), strict=True))
    seen = kernels.sum_over(pairs, features) + np.concatenate(kernels.each(block_sum, blocks))
    return seen, np.maximum(kernels.sum_known(pairs, features, kernels.column_totals(features)) - seen, 0)


def exposure_terms(kernels: Kernels, pairs: Pairs, own: Array, other: Array, log_exposure: LogExposure) -> float:
    """Σ (E[log p] − rate) over stored pairs, and Σ log(e^E[log(1 − p)] + e^(E[log p] − rate)) over zeros."""

    def terms(cells: Cells, rates: Array) -> Array:
        yes, no = log_exposure(cells)
        exposed = yes - np.asarray(rates, dtype=float)
        # logaddexp, in calls that NumPy runs faster
        return np.maximum(no, exposed) + np.log1p(np.exp(-np.abs(no - exposed)))

    total = np.sum(log_exposure(Cells(pairs.rows, pairs.columns))[0] - kernels.rates(pairs, own, other))
    if (zeros := pairs.zeros) is not None:
        return float(total + zeros.values @ terms(Cells(zeros.rows, zeros.columns), kernels.rates(zeros, own, other)))

    def block_sum(grid: Grid) -> float:
        return float(_only_zeros(pairs, grid, terms(grid, own[grid.users] @ other.T)).sum())

    return float(total + sum(kernels.each(block_sum, [(grid,) for grid in _grids(pairs)])))


def _grids(pairs: Pairs) -> list[Grid]:
    size, columns = max(_BLOCK_CELLS // pairs.n_columns, 1), np.arange(pairs.n_columns)
    return [Grid(np.arange(first, min(first + size, pairs.n_rows)), columns) for first in range(0, pairs.n_rows, size)]


def _only_zeros(pairs: Pairs, grid: Grid, values: Array) -> Array:
    """Clear the stored and the unknown cells of a block."""
    block = pairs.take(grid.users)
    for listed in filter(None, (block, block.unknown)):
        values[listed.rows, listed.columns] = 0
    return values
