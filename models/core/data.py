"""The counts as a program sees them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Counts, cell_numbers
from zipfact.models.core.special import gammaln


class CellList(NamedTuple):
    """Some cells of the table. Both fields have shape (n_cells,)."""

    rows: NDArray[np.int64]
    columns: NDArray[np.int64]


class Tally(NamedTuple):
    """All that a likelihood needs of counts that share one rate."""

    zeros: int  # n0
    positives: int  # n − n0
    total: float  # S
    log_factorials: float

    @classmethod
    def of(cls, values: NDArray[np.floating[Any]], known_cells: int) -> "Tally":
        distinct, repeats = np.unique(values, return_counts=True)
        positives, distinct = int(np.count_nonzero(values)), distinct.astype(float)
        return cls(
            known_cells - positives, positives, float(distinct @ repeats), float(gammaln(distinct + 1) @ repeats)
        )


@dataclass(frozen=True)
class Data:
    """A table, and what the program is to do with it.

    Attributes:
        observed: condition on the counts. Otherwise they only lend their shape and attributes, and the program
            draws a new table at the site "counts".
        augmented: declare the latent counts and indicators that the closed-form updates reason with.
    """

    counts: Counts
    observed: bool
    augmented: bool

    @property
    def wants_likelihood(self) -> bool:
        """Whether the program may add the counts' marginal likelihood as one factor, and draw nothing."""
        return self.observed and not self.augmented

    @property
    def shape(self) -> tuple[int, int]:
        return self.counts.shape

    @property
    def values(self) -> NDArray[np.float64]:
        """The value of each of `stored`, shape (n_stored,)."""
        values: NDArray[np.float64] = self.counts.matrix.data
        return values

    @cached_property
    def stored(self) -> CellList:
        return cells_of(self.counts.matrix)

    @cached_property
    def unknown(self) -> CellList:
        return cells_of(self.counts.unknown)

    @cached_property
    def tally(self) -> Tally:
        return Tally.of(self.values, self.counts.known_cells)

    @cached_property
    def positives(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The places of the values above zero, reading the table row by row, and those values."""
        above = self.values > 0
        return cell_numbers(self.counts.matrix)[above], self.values[above]

    @cached_property
    def zeros(self) -> NDArray[np.bool_]:
        """Which cells are known to be zero. Shape (n_users, n_items), so for small tables only."""
        zeros: NDArray[np.bool_] = self.known() & (self.counts.matrix.toarray() == 0)
        return zeros

    def known(self) -> NDArray[np.bool_]:
        """Shape (n_users, n_items), so for small tables only."""
        known: NDArray[np.bool_] = ~self.counts.unknown.toarray()
        return known

    def present(self) -> NDArray[np.bool_]:
        """Which pairs are stored. Shape (n_users, n_items), so for small tables only."""
        present = np.zeros(self.shape, dtype=bool)
        present[self.stored] = True
        return present


def cells_of(matrix: sparse.csr_array) -> CellList:
    entries = matrix.tocoo()
    return CellList(entries.row.astype(np.int64), entries.col.astype(np.int64))
