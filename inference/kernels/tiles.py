"""Stored pairs in an order that keeps a pass over a large table in the processor's cache.

A pass fetches one row of factors for each pair, from wherever its column is. Once those rows outgrow the cache, that
takes three times as long. So the columns are cut into tiles, and the pass finishes one tile before it starts the next.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.inference.kernels.jit import compiled
from zipfact.inference.kernels.pairs import Pairs, even_blocks
from zipfact.models.core.namespace import Array

# Of factors. It is fixed, and not read off the machine, since the order of the pairs decides how sums round.
_TILE_BYTES = 8 << 20
# Each run reads and writes its own row, which fewer pairs than this would not repay. They wait for the next tile.
_MIN_RUN = 4


@dataclass(frozen=True, eq=False)
class TiledPairs(Pairs):
    """A row has at most one run in each tile. In the first tile every row has one, even if it is empty."""

    tile_starts: tuple[int, ...] = field(kw_only=True)  # (n_tiles + 1,), in runs

    @property
    def n_rows(self) -> int:
        return self.tile_starts[1]

    @property
    def degrees(self) -> NDArray[np.int64]:
        return np.bincount(self.run_rows, self.run_lengths).astype(np.int64)

    @property
    def rows(self) -> NDArray[np.int64]:
        return np.repeat(self.run_rows.astype(np.int64), self.run_lengths)

    @cached_property
    def tiles(self) -> list[list[tuple[int, int]]]:
        return [even_blocks(self.starts[first : last + 1], first) for first, last in pairwise(self.tile_starts)]

    def take(self, rows: NDArray[Any]) -> Pairs:
        raise TypeError("Tiled pairs serve only passes over all rows.")


def tiled(pairs: Pairs, row_bytes: int) -> Pairs:
    """For passes that fetch so many bytes for each pair. Pairs that need no tiles stay as they are."""
    n_tiles = min(math.ceil(pairs.n_columns * row_bytes / _TILE_BYTES), pairs.n_columns)
    if n_tiles < 2:
        return pairs
    columns, values, cursors = np.empty_like(pairs.columns), np.empty_like(pairs.values), pairs.starts[:-1].copy()
    rows, ends, placed = [], [np.zeros(1, np.uint64)], np.uint64(0)
    for tile in range(n_tiles):
        limit, least = pairs.n_columns * (tile + 1) // n_tiles, {0: 0, n_tiles - 1: 1}.get(tile, _MIN_RUN)
        runs = _move_runs(pairs.starts, pairs.columns, pairs.values, cursors, limit, least, columns, values, placed)
        if len(runs[0]) or not tile:
            rows.append(runs[0])
            ends.append(runs[1])
            placed = runs[1].max(initial=placed)
    return TiledPairs(
        np.concatenate(ends),
        columns,
        values,
        pairs.n_columns,
        pairs.unknown,
        run_rows=np.concatenate(rows),
        tile_starts=(0, *np.cumsum([len(some) for some in rows]).tolist()),
    )


@compiled
def _move_runs(
    starts: Array,
    columns: Array,
    values: Array,
    cursors: Array,
    limit: int,
    least: int,
    new_columns: Array,
    new_values: Array,
    placed: Array,
) -> tuple[Array, Array]:
    """Move each row's pairs from its cursor up to the column `limit`, if enough. Return the runs' rows and ends."""
    rows, ends, n_runs, one = np.empty(len(cursors), np.uint32), np.empty(len(cursors), np.uint64), 0, np.uint64(1)
    for row in range(len(cursors)):
        end = cursors[row]
        while end < starts[row + 1] and columns[end] < limit:
            end += one
        if end - cursors[row] >= least:
            for pair in range(cursors[row], end):
                new_columns[placed], new_values[placed] = columns[pair], values[pair]
                placed += one
            cursors[row], rows[n_runs], ends[n_runs] = end, row, placed
            n_runs += 1
    return rows[:n_runs].copy(), ends[:n_runs].copy()
