"""Smaller tables cut from a large one: cells held out from a fit, and a dense core."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Counts, Positions, cell_numbers, hide_cells, subtable

# A sparse table has far more zeros than are worth scoring, so they are sampled and weighted.
_MAX_ZEROS = 20_000


class HeldOut(NamedTuple):
    """Cells that a fit did not see. Every field has shape (n_cells,)."""

    rows: Positions
    columns: Positions
    values: NDArray[np.float64]
    stored: NDArray[np.bool_]
    weights: NDArray[np.float64]  # each cell's share of the whole table; they sum to 1


def hold_out_cells(counts: Counts, share: float, rng: np.random.Generator) -> tuple[Counts, HeldOut]:
    """Hide `share` of the stored pairs and of the zeros."""
    n_users, n_items = counts.shape
    n_zeros = counts.known_cells - counts.nonzeros
    stored = cell_numbers(counts.matrix)
    chosen = rng.choice(counts.nonzeros, round(share * counts.nonzeros), replace=False)

    taken = np.union1d(stored, cell_numbers(counts.unknown))
    ranks = rng.choice(n_zeros, min(round(share * n_zeros), _MAX_ZEROS), replace=False)
    zeros = nth_free(taken, ranks)

    rows, columns = np.unravel_index(np.concatenate([stored[chosen], zeros]), (n_users, n_items))
    is_stored = np.arange(len(rows)) < len(chosen)
    weights = np.where(is_stored, counts.nonzeros / max(len(chosen), 1), n_zeros / max(len(zeros), 1))
    values = np.concatenate([counts.matrix.data[chosen], np.zeros(len(zeros))])
    return hide_cells(counts, rows, columns), HeldOut(rows, columns, values, is_stored, weights / weights.sum())


def nth_free(taken: NDArray[np.int64], ranks: NDArray[np.int64]) -> NDArray[np.int64]:
    """The whole numbers of these ranks, from 0, among those that are not in the sorted array `taken`."""
    # Each lies as many places along as its rank, plus one for every taken number before it.
    return ranks + np.searchsorted(taken - np.arange(len(taken)), ranks, side="right")


def dense_core(counts: Counts, users: int, items: int) -> Counts:
    """Drop the tenth of the users with the fewest pairs, then that of the items, until `users` × `items` remain."""
    core = counts
    while core.shape[0] > users or core.shape[1] > items:
        rows = _busiest(np.diff(core.matrix.indptr), users)
        degrees = np.bincount(core.matrix[rows].indices, minlength=core.shape[1])
        core = subtable(core, rows, _busiest(degrees, items))
    return core


def _busiest(degrees: Positions, floor: int) -> Positions:
    return np.sort(np.argsort(-degrees, kind="stable")[: max(floor, int(0.9 * len(degrees)))])
