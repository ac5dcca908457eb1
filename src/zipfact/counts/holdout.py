"""Smaller tables cut from a large one: weighted samples of cells, cells held out from a fit, and a dense core."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Counts, Positions, cell_numbers, hide_cells, subtable

# A sparse table has far more zeros than are worth scoring, so they are sampled and weighted.
_MAX_ZEROS = 20_000


class Sample(NamedTuple):
    """Some stored pairs and some zeros, in the order of their rows. Every field has shape (n_cells,)."""

    rows: Positions
    columns: Positions
    values: NDArray[np.float64]
    stored: NDArray[np.bool_]
    weights: NDArray[np.float64]  # how many cells of the table each stands for

    @classmethod
    def of(cls, counts: Counts, stored: Positions, zeros: NDArray[np.int64]) -> "Sample":
        """`stored` are places among the stored pairs, and `zeros` are cell numbers."""
        numbers = np.concatenate([cell_numbers(counts.matrix)[stored], zeros])
        values = np.concatenate([counts.matrix.data[stored], np.zeros(len(zeros))])
        is_stored = np.arange(len(numbers)) < len(stored)
        weights = np.where(is_stored, counts.nonzeros / max(len(stored), 1), n_zeros(counts) / max(len(zeros), 1))
        return cls(*np.divmod(numbers, counts.shape[1]), values, is_stored, weights).take(np.argsort(numbers))

    @classmethod
    def drawn(cls, counts: Counts, stored: int, zeros: int, rng: np.random.Generator) -> "Sample":
        """So many of the stored pairs and of the known zeros, each at random."""
        places = rng.choice(counts.nonzeros, stored, replace=False)
        taken = np.append(cell_numbers(counts.matrix), cell_numbers(counts.unknown))
        taken.sort(kind="stable")  # a merge of two runs, where np.union1d would hash every cell
        return cls.of(counts, places, nth_free(taken, rng.choice(n_zeros(counts), zeros, replace=False)))

    def take(self, which: Any) -> "Sample":
        return Sample._make(field[which] for field in self)

    def total(self, figures: NDArray[Any]) -> tuple[float, float]:
        """A figure's sum over the table, and its standard error: that of independent cells, and of the sampling."""
        total = float(self.weights @ figures)
        if not np.isfinite(total):
            return total, np.nan
        variance = 0.0
        for stratum in (self.stored, ~self.stored):
            if stratum.any():
                size, own = self.weights[stratum].sum(), figures[stratum]
                variance += size**2 * own.var() / len(own) + size * (own.mean() - total / self.weights.sum()) ** 2
        return total, float(np.sqrt(variance))

    def mean(self, figures: NDArray[Any]) -> tuple[float, float]:
        """The same for its mean. Both are NaN without cells."""
        (total, error), size = self.total(figures), float(self.weights.sum()) or np.nan
        return total / size, error / size


def hold_out_cells(counts: Counts, share: float, rng: np.random.Generator) -> tuple[Counts, Sample]:
    """Hide `share` of the stored pairs and of the zeros."""
    hidden = Sample.drawn(counts, round(share * counts.nonzeros), min(round(share * n_zeros(counts)), _MAX_ZEROS), rng)
    return hide_cells(counts, hidden.rows, hidden.columns), hidden


def n_zeros(counts: Counts) -> int:
    return counts.known_cells - counts.nonzeros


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
