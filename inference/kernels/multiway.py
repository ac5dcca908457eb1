"""The passes over stored cells that have any number of axes, as in Σ_k θ[user, k] β[item, k] γ[week, k]."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from zipfact.inference.kernels.blocks import blocks_of_rows, light_blocks
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.lane_loops import copy_rows
from zipfact.inference.kernels.lanes import (
    Width,
    aligned_shape,
    dot,
    four_dots,
    load,
    plus_scaled,
    prefetch,
    store,
    times,
    zeros,
)
from zipfact.inference.kernels.loops import weighted_logs
from zipfact.inference.kernels.pairs import Pairs, even_blocks
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.namespace import Array

# Compiling for one K takes a second or two, once. For fewer cells, or a larger K, it would not pay.
_LANES_FROM_CELLS, _LANES_UP_TO_FACTORS = 30_000, 256
_AHEAD, _BATCH = 16, 32  # cells between asking for a row and using it, and cells whose rates are worked out together
_RUN = 1024  # cells that are summed apart, since a row may have so many that float32 would lose the later ones


@dataclass(frozen=True, eq=False)
class Cells:
    """Cells, repeats and all, sorted by their row on one axis."""

    starts: Array  # (n_rows + 1,)
    order: Array  # (n_cells,): the number that each had before
    places: Array  # (n_cells and some to read ahead, n_others): rows of the other axes' matrices, stacked
    sizes: tuple[int, ...]  # of the other axes
    marks: Array  # (n_marked + 1, 2): where each marked cell is now, and its number; then a place beyond all

    @classmethod
    def along(cls, axis: int, places: Sequence[Array], sizes: Sequence[int], n_marked: int = 0) -> "Cells":
        """From each axis's positions of the cells, and its length. The marked cells are the first."""
        n_cells, others = len(places[axis]), [one for one in range(len(sizes)) if one != axis]
        flags = np.ones(n_cells, bool), places[axis], np.arange(n_cells + 1)
        by_row = sparse.csc_array(flags, (sizes[axis], n_cells)).tocsr()  # a sort in linear time
        stacked, first = np.zeros((n_cells + 2 * _AHEAD, len(others)), np.uint32), 0
        for column, other in enumerate(others):
            stacked[:n_cells, column], first = places[other][by_row.indices] + np.int64(first), first + sizes[other]
        order, marked = by_row.indices.astype(np.uint32), np.flatnonzero(by_row.indices < n_marked)
        marks = np.stack([np.append(marked, n_cells), np.append(order[marked], 0)], 1).astype(np.uint32)
        return cls(by_row.indptr.astype(np.uint64), order, stacked, tuple(sizes[one] for one in others), marks)

    @cached_property
    def blocks(self) -> list[tuple[int, int]]:
        return even_blocks(self.starts)

    def pairs(self, values: Array) -> Pairs:
        """For cells with two axes."""
        return Pairs(self.starts, self.places.ravel()[: len(self.order)], values, self.sizes[0])


class Rates(NamedTuple):
    """A cell's rate is Σ_k of the product of its rows in all of the matrices, and any extra."""

    own: Array  # (n_rows, K)
    others: Sequence[Array]  # such a matrix for each other axis
    extra: Array  # (n_marked,)


def sum_over(kernels: Kernels, cells: Cells, others: Sequence[Array], weights: Array) -> Array:
    """Σ weight × the product of the others' rows, over each row's cells. Shape (n_rows, K)."""
    shape = len(cells.starts) - 1, others[0].shape[1]
    if run := _in_lanes(kernels, cells, others):
        run(_sum_over, *_dense(kernels, weights), out := kernels.empty(shape))
        return out
    sums = np.zeros(shape)
    for some, rows, products in _products(cells, others):
        sums[rows[0] : rows[-1] + 1] += kernels.sum_groups(products, rows - rows[0], np.ptp(rows) + 1, weights[some])
    return kernels.cast(sums)


def allocate(kernels: Kernels, cells: Cells, counts: Array, rates: Rates, weights: Array) -> Array:
    """Each row's sums of the counts that fall to each factor, shape (n_rows, K).

    `weights`, unless it is empty, is filled with count / rate of the marked cells.
    """
    tiny = np.finfo(kernels.dtype).tiny
    if run := _in_lanes(kernels, cells, rates.others):
        own, extra = _dense(kernels, rates.own, rates.extra)
        run(_allocate, counts, own, extra, tiny, out := kernels.empty(own.shape), weights)
        return out
    each, (marked, numbers) = counts / (_plain_rates(cells, *rates) + tiny), cells.marks[:-1].T
    if len(weights):
        weights[numbers] = each[marked]
    return rates.own * sum_over(kernels, cells, rates.others, each)


def log_rates(kernels: Kernels, cells: Cells, counts: Array, rates: Rates) -> float:
    """Σ count × log rate."""
    if run := _in_lanes(kernels, cells, rates.others):
        return float(sum(run(_log_rates, counts, *_dense(kernels, rates.own, rates.extra))))
    return float(counts @ np.log(_plain_rates(cells, *rates) + np.finfo(float).tiny))


def _products(cells: Cells, others: Sequence[Array]) -> Iterator[tuple[slice, Array, Array]]:
    """The reference, some cells at a time: which they are, their rows, and the product of their others' rows."""
    rows, stacked = np.repeat(np.arange(len(cells.starts) - 1), np.diff(cells.starts.astype(int))), np.vstack(others)
    for (some,) in blocks_of_rows(len(rows), stacked.shape[1]) if len(rows) else ():
        first, *rest = cells.places[: len(rows)][some].T
        products = stacked[first]
        for places in rest:
            products *= stacked[places]
        yield some, rows[some], products


def _plain_rates(cells: Cells, own: Array, others: Sequence[Array], extra: Array) -> Array:
    rates, (marked, numbers) = np.zeros(len(cells.order)), cells.marks[:-1].T
    rates[marked] = extra[numbers]
    for some, rows, products in _products(cells, others):
        rates[some] += np.einsum("nk,nk->n", own[rows], products)
    return rates


def _dense(kernels: Kernels, *arrays: Array) -> list[Array]:
    """Contiguous and read-only, all alike, or Numba would compile for each mixture."""
    return [np.broadcast_to(np.ascontiguousarray(one, kernels.dtype), one.shape) for one in arrays]


def _in_lanes(kernels: Kernels, cells: Cells, others: Sequence[Array]) -> Callable[..., list[Any]] | None:
    """What runs a compiled loop over the blocks of rows, if compiling pays."""
    is_large = len(cells.order) >= _LANES_FROM_CELLS and others[0].shape[1] <= _LANES_UP_TO_FACTORS
    if not (is_large and isinstance(kernels, CompiledKernels)):
        return None
    others, width = _dense(kernels, *others), (0,) * others[0].shape[1]
    stacked = kernels.empty((sum(cells.sizes), *aligned_shape(others[0])[1:]))
    parts = zip(others, np.split(stacked, list(accumulate(cells.sizes))[:-1]), strict=True)
    kernels.each(copy_rows, [(one[rows], to[rows], width) for one, to in parts for (rows,) in light_blocks(one)])
    fixed = cells.starts, cells.marks, (stacked, cells.places.ravel(), (0,) * len(others)), width
    return lambda loop, *more: kernels.each(loop, [(*block, *fixed, *more) for block in cells.blocks])


# The stacked matrices, the cells' flat places in them, and a tuple whose length is their number.
_Others = tuple[Array, Array, tuple[int, ...]]


@inlined
def _product(others: _Others, cell: Array, width: Width) -> Array:
    stacked, places, ways = others
    first = cell * np.uint64(len(ways))
    row = load(stacked, places[first], width)
    for way in range(1, len(ways)):
        row = times(row, load(stacked, places[first + np.uint64(way)], width))
    return row


@inlined
def _fetched_product(others: _Others, cell: Array, width: Width) -> Array:
    """It also asks for the rows of a later cell."""
    stacked, places, ways = others
    for way in range(len(ways)):
        prefetch(stacked, places[(cell + np.uint64(_AHEAD)) * np.uint64(len(ways)) + np.uint64(way)], width)
    return _product(others, cell, width)


@inlined
def _first_mark(marks: Array, cell: Array) -> Array:
    """At or after this cell."""
    return np.uint64(np.searchsorted(marks[:, 0], cell))


@inlined
def _add_extra(rates: Array, begin: Array, end: Array, extra: Array, marks: Array, mark: Array) -> Array:
    """To the rates of the cells from `begin`, whose first mark this is. Return the first mark after them."""
    while marks[mark, 0] < end:
        prefetch(extra, marks[min(mark + np.uint64(2 * _BATCH), np.uint64(len(marks) - 1)), 1], (0,))
        rates[marks[mark, 0] - begin] += extra[marks[mark, 1]]
        mark += np.uint64(1)
    return mark


@compiled
def _sum_over(
    first: int, last: int, starts: Array, _: Array, others: _Others, width: Width, weights: Array, out: Array
) -> None:
    for row in range(first, last):
        store(out, row, zeros(out, width))
        for begin in range(starts[row], starts[row + 1], np.uint64(_RUN)):
            sums = zeros(out, width)
            for cell in range(begin, min(begin + np.uint64(_RUN), starts[row + 1])):
                sums = plus_scaled(sums, weights[cell], _fetched_product(others, cell, width))
            store(out, row, plus_scaled(sums, np.float32(1), load(out, row, width)))


@compiled
def _allocate(
    first: int,
    last: int,
    starts: Array,
    marks: Array,
    others: _Others,
    width: Width,
    counts: Array,
    own: Array,
    extra: Array,
    tiny: Array,
    out: Array,
    weights: Array,
) -> None:
    """A batch's rates are all worked out before any is used, so that no cell waits for its own."""
    fours, one = np.empty((_BATCH // 4, 4), own.dtype), np.uint64(1)
    batch, mark = fours.reshape(_BATCH), _first_mark(marks, starts[first])
    for row in range(first, last):
        store(out, row, zeros(out, width))
        for run in range(starts[row], starts[row + 1], np.uint64(_RUN)):
            sums = zeros(out, width)
            for begin in range(run, min(run + np.uint64(_RUN), starts[row + 1]), np.uint64(_BATCH)):
                end, mine = min(begin + np.uint64(_BATCH), starts[row + 1]), load(own, row, width)
                for at in range(begin, end, np.uint64(4)):
                    products = (
                        _fetched_product(others, at, width),
                        _fetched_product(others, at + one, width),
                        _fetched_product(others, at + one + one, width),
                        _fetched_product(others, at + one + one + one, width),
                    )
                    store(fours, (at - begin) // np.uint64(4), four_dots(mine, products))
                earlier, mark = mark, _add_extra(batch, begin, end, extra, marks, mark)
                for cell in range(begin, end):
                    weight = counts[cell] / (batch[cell - begin] + tiny)
                    sums = plus_scaled(sums, weight, _product(others, cell, width))
                for at in range(earlier, mark if len(weights) else earlier):
                    weights[marks[at, 1]] = counts[marks[at, 0]] / (batch[marks[at, 0] - begin] + tiny)
            store(out, row, plus_scaled(times(load(own, row, width), sums), np.float32(1), load(out, row, width)))


@compiled
def _log_rates(
    first: int,
    last: int,
    starts: Array,
    marks: Array,
    others: _Others,
    width: Width,
    counts: Array,
    own: Array,
    extra: Array,
) -> float:
    rates, before = np.empty(starts[last] - starts[first]), starts[first]
    for row in range(first, last):
        mine = load(own, row, width)
        for cell in range(starts[row], starts[row + 1]):
            rates[cell - before] = dot(mine, _fetched_product(others, cell, width))
    _add_extra(rates, before, starts[last], extra, marks, _first_mark(marks, before))
    return weighted_logs(counts[before : starts[last]], rates)
