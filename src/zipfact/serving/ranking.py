"""The best columns for many rows, by position, with memory that follows a tile."""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.inference.kernels.threads import thread_count, thread_pool
from zipfact.inference.limits import require_memory
from zipfact.inference.loops import KERNELS
from zipfact.models.core.cells import Floats
from zipfact.serving.scoring import BlockScores, Scorer

# A tile of scores stays in the processor's cache between being worked out and being read.
_BLOCK_ROWS = 256
_TILE_CELLS = 262_144
_ENTRY_BYTES = 100  # of one item in one list, through its copies on the way to a DataFrame
# Cells times the length of a list, up to which NumPy is the quicker: once Numba is loaded, and counting its loading.
_BRIEF, _BRIEF_BEFORE_NUMBA = 100_000, 3_000_000_000

Tiles = Iterable[tuple[Floats, Positions]]  # each with its columns
Best = tuple[Floats, Positions]  # scores and columns, shape (n_rows, n), best first. A short list ends in −inf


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
    brief = _BRIEF if "numba" in sys.modules else _BRIEF_BEFORE_NUMBA  # either way gives the same lists
    # A pool takes longer to start than a few users take to serve.
    with thread_pool(threads) if len(rows) > _BLOCK_ROWS else nullcontext() as pool:
        for places, columns in groups:
            if len(columns) and len(places):
                entries += len(places) * min(n, len(columns))
                require_memory(_ENTRY_BYTES * entries, "These lists", "Ask for a smaller n, or fewer users at a time.")
                choose = _by_passes if len(rows) * len(columns) * min(n, len(columns)) <= brief else _by_heaps
                work = partial(_best_of_block, choose, scorer(columns), rows, columns, barred, min(n, len(columns)))
                blocks = np.array_split(places, -(-len(places) // _BLOCK_ROWS))
                found.extend((map if pool is None or len(blocks) == 1 else pool.map)(work, blocks))
    order = np.argsort(np.concatenate([part.places for part in found]), kind="stable")
    return Ranking(*(np.concatenate(parts)[order] for parts in zip(*found, strict=True)))


def _best_of_block(
    choose: Callable[[Tiles, sparse.csr_array, Positions, int], Best],
    scores: BlockScores,
    request: Positions,
    columns: Positions,
    barred: sparse.csr_array,
    n: int,
    places: Positions,
) -> Ranking:
    rows, width = request[places], _TILE_CELLS // len(places)
    tile, runs = scores(rows), (slice(first, first + width) for first in range(0, len(columns), width))
    best_scores, best_columns = choose(((tile(run), columns[run]) for run in runs), barred, rows, n)
    at, ranks = np.nonzero(filled := best_scores > -np.inf)
    return Ranking(places[at], ranks + 1, best_columns[filled], best_scores[filled])


def _by_heaps(tiles: Tiles, barred: sparse.csr_array, rows: Positions, n: int) -> Best:
    cursors, ends = barred.indptr[rows], barred.indptr[rows + 1]
    found = np.full((len(rows), n), -np.inf), np.full((len(rows), n), -1)
    for scores, columns in tiles:
        KERNELS.offer(np.require(scores, requirements=["C", "W"]), columns, cursors, ends, barred.indices, *found)
    KERNELS.sort_heaps(*found)
    return found


def _by_passes(tiles: Tiles, barred: sparse.csr_array, rows: Positions, n: int) -> Best:
    """The best of each tile, and then the best of those."""
    by_column, found = barred[rows].tocsc(), []
    for scores, columns in tiles:
        scores = (
            np.fmax(scores, -np.inf) if np.isnan(scores.max()) else np.require(scores, requirements=["C", "W", "O"])
        )
        scores[by_column[:, columns].tocoo().coords] = -np.inf
        found.append(_taken(scores, np.broadcast_to(columns, scores.shape), n))
    scores, columns = (np.hstack(part) for part in zip(*found, strict=True))
    return _taken(scores, columns, n) if len(found) > 1 else found[0]


def _taken(scores: Floats, columns: Positions, n: int) -> Best:
    """Take each row's highest score out of `scores`, n times. argmax gives a tie to the first."""
    rows, shape = np.arange(len(scores)), (len(scores), min(n, scores.shape[1]))
    best_scores, places = np.empty(shape), np.empty(shape, int)
    for rank in range(shape[1]):
        places[:, rank] = at = scores.argmax(axis=1)
        best_scores[:, rank], scores[rows, at] = scores[rows, at], -np.inf
    return best_scores, np.take_along_axis(columns, places, 1)


def best_of_one(scores: Floats, columns: Positions, barred: Positions, n: int) -> tuple[Positions, Floats]:
    """`best` for one row of scores, shape (1, n_columns). `columns` and `barred` ascend."""
    best_scores, best_columns = np.empty((1, min(n, len(columns)))), np.empty((1, min(n, len(columns))), int)
    if not len(columns):
        return best_columns[0], best_scores[0]
    best_scores.fill(-np.inf)
    best_columns.fill(-1)
    cursors = np.array([0, len(barred)], barred.dtype)
    KERNELS.offer(scores, columns, cursors[:1], cursors[1:], barred, best_scores, best_columns)
    KERNELS.sort_heaps(best_scores, best_columns)
    filled = slice(None) if best_columns[0, -1] >= 0 else best_columns[0] >= 0
    return best_columns[0, filled], best_scores[0, filled]
