"""A table whose pairs are kept from a server: all of them, or all but which items each user has had."""

from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
from scipy import sparse

from zipfact.counts.blocks import RowsElsewhere, Sums, extremes
from zipfact.counts.table import Counts, Positions
from zipfact.errors import InputError, require_choice

History = Literal["all", "seen", "none"]


class Withheld(RowsElsewhere):
    """Stands in for the matrix, so that whatever needs the values is refused and never reads a wrong table.

    Attributes:
        seen: True for each stored pair, or None. The number of pairs, their total and their range are always kept.
    """

    def __init__(
        self, shape: tuple[int, int], seen: sparse.csr_array | None, nnz: int, total: float, span: tuple[float, float]
    ) -> None:
        degrees = np.zeros(shape[0], int) if seen is None else np.diff(seen.indptr)
        super().__init__(Sums(degrees, degrees[:0], shape[1], total, span))
        self.seen, self.nnz = seen, nnz

    def tocsr(self) -> sparse.csr_array:
        raise InputError("This needs the counts, and the fit was saved or loaded without them. Use the whole fit.")


def history_of(counts: Counts) -> History:
    matrix = counts.matrix
    return "all" if not isinstance(matrix, Withheld) else "none" if matrix.seen is None else "seen"


def has_history(counts: Counts) -> bool:
    return history_of(counts) == "all"


def seen_pairs(counts: Counts, rows: Positions | None = None) -> sparse.csr_array:
    """True for each stored pair of these users, by default of all, as far as that is known."""
    matrix = counts.matrix
    if isinstance(matrix, Withheld):
        matrix = sparse.csr_array(counts.shape, dtype=bool) if matrix.seen is None else matrix.seen
    return stored_pairs(matrix if rows is None else matrix[rows])


def stored_pairs(matrix: sparse.csr_array) -> sparse.csr_array:
    """True for each stored pair, a rating of zero included."""
    return sparse.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), shape=matrix.shape)


def withheld(counts: Counts, history: History) -> Counts:
    """With no more than this much of the users' history."""
    require_choice("history", history, kinds := get_args(History))
    if kinds.index(history) <= kinds.index(history_of(counts)):
        return counts
    seen = seen_pairs(counts) if history == "seen" else None
    matrix = Withheld(counts.shape, seen, counts.nonzeros, counts.total, extremes(counts.matrix))
    return replace(counts, matrix=matrix, unknown=sparse.csr_array(counts.shape, dtype=bool), hidden_pairs=0)


def stacked(upper: Any, lower: Any) -> Any:
    """The rows of two matrices that keep as much history as each other."""
    if not isinstance(upper, Withheld):
        return sparse.vstack([upper.tocsr(), lower], format="csr")
    seen = None if upper.seen is None else stacked(upper.seen, lower.seen)
    sums = Sums.joined([upper.sums, lower.sums])
    return Withheld((len(sums.degrees), sums.n_items), seen, upper.nnz + lower.nnz, sums.total, sums.extremes)


def widened(matrix: Any, n_items: int) -> Any:
    """With empty columns at the end."""
    shape = matrix.shape[0], n_items
    if not isinstance(matrix, Withheld):
        return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=shape)
    seen = None if matrix.seen is None else widened(matrix.seen, n_items)
    return Withheld(shape, seen, matrix.nnz, matrix.sums.total, matrix.sums.extremes)
