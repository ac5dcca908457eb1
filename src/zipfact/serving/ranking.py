"""The best columns for many rows, by position, with memory that follows a tile."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.inference.kernels.selection import offer, sort_heaps
from zipfact.inference.kernels.threads import thread_count, thread_pool
from zipfact.inference.limits import require_memory
from zipfact.models.core.cells import Floats
from zipfact.serving.scoring import BlockScores, Scorer

# A tile of scores stays in the processor's cache between being worked out and being read.
_BLOCK_ROWS = 256
_TILE_CELLS = 262_144
_ENTRY_BYTES = 100  # of one item in one list, through its copies on the way to a DataFrame


class Group(NamedTuple):
    """Some of the rows that were asked for, and what they may be offered."""

    places: Positions  # in the request
    columns: Positions  # ascending


class Ranking(NamedTuple):
    """One entry for each column chosen, in the order of the request."""

    places: Positions
    ranks: Positions
    columns: Positions
    scores: Floats


def best(
    scorer: Scorer, rows: Positions, groups: Iterable[Group], barred: sparse.csr_array, n: int, threads: int | None
) -> Ranking:
    """The `n` highest scores of each row, but for its entries in `barred`. Ties go to the earlier column."""
    barred = barred if barred.has_sorted_indices else barred.sorted_indices()
    nothing = np.empty(0, int)
    found = [Ranking(nothing, nothing, nothing, np.empty(0))]
    threads, entries = thread_count(threads), 0
    # A pool takes longer to start than a few users take to serve.
    with thread_pool(threads) if len(rows) > _BLOCK_ROWS else nullcontext() as pool:
        for places, columns in groups:
            if len(columns) and len(places):
                entries += len(places) * min(n, len(columns))
                require_memory(_ENTRY_BYTES * entries, "These lists", "Ask for a smaller n, or fewer users at a time.")
                work = partial(_best_of_block, scorer(columns), rows, columns, barred, min(n, len(columns)))
                blocks = np.array_split(places, -(-len(places) // _BLOCK_ROWS))
                found.extend((map if pool is None or len(blocks) == 1 else pool.map)(work, blocks))
    order = np.argsort(np.concatenate([part.places for part in found]), kind="stable")
    return Ranking(*(np.concatenate(parts)[order] for parts in zip(*found, strict=True)))


def _best_of_block(
    scores: BlockScores, request: Positions, columns: Positions, barred: sparse.csr_array, n: int, places: Positions
) -> Ranking:
    rows, width = request[places], _TILE_CELLS // len(places)
    tile, cursors, ends = scores(rows), barred.indptr[rows], barred.indptr[rows + 1]
    best_scores, best_columns = np.full((len(rows), n), -np.inf), np.full((len(rows), n), -1)
    for run in (slice(first, first + width) for first in range(0, len(columns), width)):
        values = np.require(tile(run), requirements=["C", "W"])
        offer(values, columns[run], cursors, ends, barred.indices, best_scores, best_columns)
    sort_heaps(best_scores, best_columns)
    filled = best_columns >= 0
    at, ranks = np.nonzero(filled)
    return Ranking(places[at], ranks + 1, best_columns[filled], best_scores[filled])


def best_of_one(scores: Floats, columns: Positions, barred: Positions, n: int) -> tuple[Positions, Floats]:
    """`best` for one row of scores, shape (1, n_columns). `columns` and `barred` ascend."""
    best_scores, best_columns = np.empty((1, min(n, len(columns)))), np.empty((1, min(n, len(columns))), int)
    if not len(columns):
        return best_columns[0], best_scores[0]
    best_scores.fill(-np.inf)
    best_columns.fill(-1)
    cursors = np.array([0, len(barred)], barred.dtype)
    offer(scores, columns, cursors[:1], cursors[1:], barred, best_scores, best_columns)
    sort_heaps(best_scores, best_columns)
    filled = slice(None) if best_columns[0, -1] >= 0 else best_columns[0] >= 0
    return best_columns[0, filled], best_scores[0, filled]
