"""The default kernels: compiled loops over fixed blocks of rows, run from a thread pool."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from zipfact.inference.kernels import lane_loops, loops, row_loops
from zipfact.inference.kernels.blocks import BLOCK_ENTRIES, light_blocks, long_blocks, row_blocks
from zipfact.inference.kernels.lanes import Width, aligned_shape
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.recycling import Recycler
from zipfact.inference.kernels.reference import Count, Kernels, Result, Term
from zipfact.models.core.namespace import Array

# Compiling for one K takes about a second, once. Below this many pairs, or above this K, it would not pay.
_SPECIALISE_FROM_PAIRS = 30_000
_SPECIALISE_UP_TO_FACTORS = 128
# An aligned copy pays where a row is fetched so many times, and the rows are not so many that memory is the limit.
_ALIGN_FROM_FETCHES, _ALIGN_UP_TO_BYTES = 16, 32 << 20


class CompiledKernels(Kernels):
    def __init__(self, dtype: DTypeLike = np.float32, pool: Executor | None = None) -> None:
        super().__init__(dtype)
        self.pool = pool
        self._recycler = Recycler()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
        return self._recycler.empty(shape, dtype or self.dtype)

    def each(self, work: Callable[..., Result], blocks: Sequence[tuple[object, ...]]) -> list[Result]:
        if self.pool is None or len(blocks) == 1:
            return super().each(work, blocks)
        return list(self.pool.map(lambda block: work(*block), blocks))

    def dense(self, array: Array) -> Array:
        return np.ascontiguousarray(array, dtype=self.dtype)

    def allocate(self, pairs: Pairs, own: Array, other: Array, count: Count = Count.VALUE) -> Array:
        pairs = pairs.without_zeros if count == Count.VALUE else pairs
        counts = {Count.VALUE: pairs.values, Count.ONE: pairs.values[:0], Count.POSITIVE: None}[count]
        loop, out = _loop_for(pairs, other, loops.allocate, lane_loops.allocate), self.empty(own.shape)
        self.each_tile(
            pairs, loop, counts, self.dense(own), self._fetched(pairs, other), np.finfo(self.dtype).tiny, out
        )
        return out

    def _fetched(self, pairs: Pairs, other: Array) -> Array:
        """`other` as the allocation pass reads it quickest."""
        other, width = self.dense(other), width_for(pairs, other)
        pays = width and len(pairs.columns) >= _ALIGN_FROM_FETCHES * len(other) and other.nbytes <= _ALIGN_UP_TO_BYTES
        if not pays or math.prod(shape := aligned_shape(other)) == other.size:
            return other
        out = self.empty(shape)
        self.each(lambda rows: lane_loops.copy_rows(other[rows], out[rows], width), light_blocks(other))
        return out

    def sum_over(self, pairs: Pairs, other: Array, weights: Array = None) -> Array:
        loop = _loop_for(pairs, other, loops.sum_over, lane_loops.sum_over)
        out = self.empty((pairs.n_rows, other.shape[1]))
        self.each_tile(pairs, loop, self.dense([] if weights is None else weights), self.dense(other), out)
        return out

    def positive_counts(self, rates: Array) -> Array:
        out = self.empty(rates.shape)
        self.each(
            lambda rows: loops.positive_counts(self.dense(rates[rows]), np.finfo(self.dtype).tiny, out[rows]),
            long_blocks(out),
        )
        return out

    def sum_by_group(self, pairs: Pairs, weights: Array, group: Array, n_groups: int) -> Array:
        out = np.zeros((pairs.n_rows, n_groups), self.dtype)
        self.each_tile(pairs, loops.sum_by_group, self.dense(weights), group, out)
        return out

    def each_tile(self, pairs: Pairs, loop: Callable[..., None], *arguments: object) -> None:
        for blocks in pairs.tiles:
            self.each(loop, [(pairs.runs(*block), *arguments) for block in blocks])

    def rates(self, pairs: Pairs, own: Array, other: Array) -> Array:
        return np.concatenate(self._each_block_of_rates(pairs, own, other, lambda _, rates: rates))

    def sum_terms(self, pairs: Pairs, own: Array, other: Array, term: Term) -> Array:
        return sum(self._each_block_of_rates(pairs, own, other, lambda *both: float(term(*both).sum())))

    def count_terms(self, pairs: Pairs, own: Array, other: Array) -> Array:
        logs = self._each_block_of_rates(pairs.without_zeros, own, other, loops.weighted_logs)
        return sum(logs) - pairs.tally.log_factorials

    def _each_block_of_rates(self, pairs: Pairs, own: Array, other: Array, work: Term) -> list[Array]:
        loop, own, other = _loop_for(pairs, other, loops.rates, lane_loops.rates), self.dense(own), self.dense(other)

        def of_block(first: int, last: int) -> Array:
            values = pairs.values[pairs.starts[first] : pairs.starts[last]]
            return work(values, loop(pairs.runs(first, last), own, other))

        return self.each(of_block, pairs.blocks)

    def add(self, by_row: Array, array: Array) -> Array:
        shape = np.broadcast_shapes(np.shape(by_row), np.shape(array))
        if len(shape) < 2 or math.prod(shape) <= BLOCK_ENTRIES:
            return by_row + array
        if np.ndim(by_row):
            return self._filled(shape, row_loops.add, by_row, array)
        out = self.empty(shape)  # with one number for all, a flat loop need not stop at each row's end
        self.each(lambda rows: np.add(array[rows], self.dtype.type(by_row), out=out[rows]), light_blocks(out))
        return out

    def add_scaled(self, number: float, array: Array, by_row: Array, other: Array) -> Array:
        return self._filled(array.shape, partial(row_loops.add_scaled, self.dtype.type(number)), array, by_row, other)

    def join_scaled(self, by_row: Array, left: Array, right: Array) -> Array:
        return self._filled((len(left), left.shape[1] + right.shape[1]), row_loops.join_scaled, by_row, left, right)

    def _filled(self, shape: tuple[int, ...], loop: Callable[..., None], *arrays: Array) -> Array:
        out, arrays = self.empty(shape), tuple(np.atleast_2d(self.dense(array)) for array in arrays)
        self.each(lambda rows: loop(*rows.indices(len(out))[:2], *arrays, out), light_blocks(out))
        return out

    def column_totals(self, array: Array, weights: Array = None) -> Array:
        array, weights = self.dense(array), self.dense([] if weights is None else weights)
        return sum(self.each(lambda rows: row_loops.column_totals(array[rows], weights[rows]), light_blocks(array)))

    def row_totals(self, array: Array) -> Array:
        array, out = self.dense(array), self.empty(array.shape[:1])
        self.each(lambda rows: row_loops.row_totals(array[rows], out[rows]), light_blocks(array))
        return out

    def gamma_moments(self, shape: Array, rate: Array) -> tuple[Array, Array]:
        if np.ndim(shape) == 0:
            return super().gamma_moments(shape, rate)
        moments = self.empty(shape.shape), self.empty(shape.shape)
        self.each(
            lambda rows: row_loops.gamma_moments(*self._flat(rows, shape, shape, rate, *moments)), long_blocks(shape)
        )
        return moments

    def overshot_moments(
        self, shape: Array, rate: Array, before: Array, share: float, softening: float = 0, lead: float = 0
    ) -> tuple[Array, Array, Array]:
        in_place = np.shape(rate) == shape.shape and rate.dtype == self.dtype and rate.flags.carray
        made = rate if in_place else self.empty(shape.shape), self.empty(shape.shape), self.empty(shape.shape)
        target, shares = np.broadcast_to(rate, shape.shape), tuple(map(self.dtype.type, (share, softening, lead)))

        def fill(rows: slice) -> None:
            if not in_place:
                made[0][rows] = target[rows]
            row_loops.overshot_moments(*shares, *self._flat(rows, shape, before, shape, *made))

        self.each(fill, long_blocks(shape))
        return made

    def gamma_divergence(self, shape: Array, rate: Array, prior_shape: float, prior_rate: Array) -> Array:
        if np.ndim(shape) == 0:
            return super().gamma_divergence(shape, rate, prior_shape, prior_rate)

        def block_sum(rows: slice) -> float:
            own_shape, own_rate, prior = self._flat(rows, shape, shape, rate, prior_rate)
            return row_loops.gamma_divergence(own_shape, own_rate, float(prior_shape), prior)

        return sum(self.each(block_sum, row_blocks(shape)))

    def _flat(self, rows: slice, like: Array, *arrays: Array) -> list[Array]:
        """These rows of each array, broadcast only a block at a time."""
        whole = (array if np.shape(array) == like.shape else np.broadcast_to(array, like.shape) for array in arrays)
        parts = (np.asarray(array[rows], self.dtype).ravel() for array in whole)
        return [part if part.flags.writeable else part.copy() for part in parts]  # or numba would compile once more


def width_for(pairs: Pairs, other: Array) -> Width:
    """K as a constant for the compiler, or nothing where compiling for this K would not pay."""
    pays = len(pairs.columns) >= _SPECIALISE_FROM_PAIRS and other.shape[1] <= _SPECIALISE_UP_TO_FACTORS
    return (0,) * other.shape[1] if pays else ()


def _loop_for(
    pairs: Pairs, other: Array, plain: Callable[..., Result], in_lanes: Callable[..., Result]
) -> Callable[..., Result]:
    width = width_for(pairs, other)
    return (lambda *arguments: in_lanes(*arguments, width)) if width else plain
