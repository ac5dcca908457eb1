"""Stored pairs in the layout that kernels read."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.models.core.data import Tally

_BLOCK_WORK = 60_000  # pairs and rows: enough to outweigh handing the block to a thread
_MAX_BLOCKS = 256

# What a compiled loop is given: its first run, the one after its last, `starts`, `run_rows` and `columns`.
Runs = tuple[int, int, NDArray[np.uint64], NDArray[np.uint32], NDArray[np.uint32]]


@dataclass(frozen=True, eq=False)
class Pairs:
    """The stored pairs of each row, as one run: CSR. A row is a user or an item, and its columns are the other side."""

    starts: NDArray[np.uint64]  # (n_runs + 1,); unsigned, which spares numba a test for negative indices
    columns: NDArray[np.uint32]  # (n_pairs,)
    values: NDArray[np.floating[Any]]  # (n_pairs,)
    n_columns: int
    unknown: "Pairs | None" = None  # cells that are neither stored nor zero
    zeros: "Pairs | None" = None  # a sample that stands for all of each row's zeros, with weights for values
    run_rows: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))  # empty unless tiled

    @classmethod
    def of(cls, matrix: sparse.csr_array, dtype: DTypeLike, unknown: sparse.csr_array | None = None) -> "Pairs":
        with np.errstate(over="ignore"):  # the objective will show it
            values = matrix.data.astype(dtype)
        return cls(
            matrix.indptr.astype(np.uint64),
            matrix.indices.astype(np.int32, copy=False).view(np.uint32),  # shared with the matrix, where it can be
            values,
            matrix.shape[1],
            cls.of(unknown, dtype) if unknown is not None and unknown.nnz else None,
        )

    @property
    def n_rows(self) -> int:
        return len(self.starts) - 1

    @property
    def run_lengths(self) -> NDArray[np.int64]:
        return np.diff(self.starts).astype(np.int64)

    @property
    def degrees(self) -> NDArray[np.int64]:
        return self.run_lengths

    @property
    def rows(self) -> NDArray[np.int64]:
        """The row of each pair, shape (n_pairs,)."""
        return np.repeat(np.arange(self.n_rows), self.degrees)

    @cached_property
    def tally(self) -> Tally:
        unknown = 0 if self.unknown is None else len(self.unknown.columns)
        return Tally.of(self.values, self.n_rows * self.n_columns - unknown)

    @cached_property
    def without_zeros(self) -> "Pairs":
        """The pairs that have something to split. Where an offset is taken from the values, they may be few."""
        kept = self.values != 0
        if 4 * np.count_nonzero(kept) >= 3 * len(kept):  # too little gain for a copy
            return replace(self)  # not itself, a cycle that would keep its memory until the collector runs
        starts = np.searchsorted(np.flatnonzero(kept), self.starts.astype(np.int64)).astype(np.uint64)
        return replace(self, starts=starts, columns=self.columns[kept], values=self.values[kept])

    def take(self, rows: NDArray[Any]) -> "Pairs":
        """These rows only, in time proportional to their pairs."""
        first = self.starts[rows].astype(np.int64)
        degrees = self.starts[rows + 1].astype(np.int64) - first
        starts = np.concatenate([[0], np.cumsum(degrees)])
        places = np.repeat(first - starts[:-1], degrees) + np.arange(starts[-1])
        unknown = None if self.unknown is None else self.unknown.take(rows)
        return Pairs(starts.astype(np.uint64), self.columns[places], self.values[places], self.n_columns, unknown)

    @cached_property
    def tiles(self) -> list[list[tuple[int, int]]]:
        """The blocks of each tile. Those of one tile share no row, so threads may take them at once."""
        return [even_blocks(self.starts)]

    @property
    def blocks(self) -> list[tuple[int, int]]:
        return [block for tile in self.tiles for block in tile]

    def runs(self, first: int, last: int) -> Runs:
        return first, last, self.starts, self.run_rows, self.columns


def even_blocks(cells_before: NDArray[np.integer[Any]], first: int = 0) -> list[tuple[int, int]]:
    """Ranges of runs, from `first`, of about equal work. They never depend on the thread count, so no result does."""
    if len(cells_before) > 1 and int(cells_before[-1] - cells_before[0]) + len(cells_before) <= 2 * _BLOCK_WORK:
        return [(first, first + len(cells_before) - 1)]
    work = (cells_before - cells_before[0]).astype(np.int64) + np.arange(len(cells_before))
    n_blocks = int(np.clip(work[-1] // _BLOCK_WORK, 1, _MAX_BLOCKS))
    return list(pairwise((first + np.unique(np.searchsorted(work, np.linspace(0, work[-1], n_blocks + 1)))).tolist()))


@dataclass(frozen=True)
class Shard:
    """The pairs of a run of users, by rows and by columns, so that in each pass every row has one writer."""

    users: slice
    by_user: Pairs
    by_item: Pairs


def make_shards(counts: Counts, dtype: DTypeLike, n_shards: int = 1) -> list[Shard]:
    shards = []
    for first, last in pairwise(np.linspace(0, counts.shape[0], n_shards + 1).astype(int).tolist()):
        users = slice(first, last)
        stored, unknown = (part if n_shards == 1 else part[users] for part in (counts.matrix, counts.unknown))
        by_item = Pairs.of(stored.T.tocsr(), dtype, unknown.T.tocsr())
        shards.append(Shard(users, Pairs.of(stored, dtype, unknown), by_item))
    return shards
