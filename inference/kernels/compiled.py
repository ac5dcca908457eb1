"""The default kernels: compiled loops over fixed blocks of rows, run from a thread pool."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zipfact.inference.kernels import lane_loops, loops
from zipfact.inference.kernels.lanes import Width
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels, Result, Term
from zipfact.models.namespace import Array

# Compiling for one K takes about a second, once. Below this many pairs, or above this K, it would not pay.
_SPECIALISE_FROM_PAIRS = 30_000
_SPECIALISE_UP_TO_FACTORS = 128
_BLOCK_ENTRIES = 65_536
_RUNS = 16


class CompiledKernels(Kernels):
    def __init__(self, dtype: DTypeLike = np.float32, pool: Executor | None = None) -> None:
        super().__init__(dtype)
        self.pool = pool

    def each(self, work: Callable[..., Result], blocks: Sequence[tuple[object, ...]]) -> list[Result]:
        if self.pool is None or len(blocks) == 1:
            return super().each(work, blocks)
        return list(self.pool.map(lambda block: work(*block), blocks))

    def dense(self, array: Array) -> Array:
        return np.ascontiguousarray(array, dtype=self.dtype)

    def allocate(self, pairs: Pairs, own: Array, other: Array, count: Count = Count.VALUE) -> Array:
        pairs = pairs.without_zeros if count == Count.VALUE else pairs
        out, (chosen, *width) = np.empty(own.shape, self.dtype), _loops_for(pairs, other)
        arguments = (pairs.starts, pairs.columns, pairs.values, self.dense(own), self.dense(other), int(count), out)
        self.each(lambda first, last: chosen.allocate(first, last, *arguments, *width), pairs.blocks)
        return out

    def sum_over(self, pairs: Pairs, other: Array, weights: Array = None) -> Array:
        out, (chosen, *width) = np.empty((pairs.n_rows, other.shape[1]), self.dtype), _loops_for(pairs, other)
        arguments = (
            pairs.starts,
            pairs.columns,
            self.dense([] if weights is None else weights),
            self.dense(other),
            out,
        )
        self.each(lambda first, last: chosen.sum_over(first, last, *arguments, *width), pairs.blocks)
        return out

    def sum_by_group(self, pairs: Pairs, weights: Array, group: Array, n_groups: int) -> Array:
        out = np.zeros((pairs.n_rows, n_groups), self.dtype)
        arguments = (pairs.starts, self.dense(weights), group, out)
        self.each(lambda first, last: loops.sum_by_group(first, last, *arguments), pairs.blocks)
        return out

    def rates(self, pairs: Pairs, own: Array, other: Array) -> Array:
        return np.concatenate(self._each_block_of_rates(pairs, own, other, lambda _, rates: rates))

    def sum_terms(self, pairs: Pairs, own: Array, other: Array, term: Term) -> Array:
        return sum(self._each_block_of_rates(pairs, own, other, lambda *both: float(term(*both).sum())))

    def count_terms(self, pairs: Pairs, own: Array, other: Array) -> Array:
        logs = self._each_block_of_rates(pairs.without_zeros, own, other, loops.weighted_logs)
        return sum(logs) - pairs.tally.log_factorials

    def _each_block_of_rates(self, pairs: Pairs, own: Array, other: Array, work: Term) -> list[Array]:
        chosen, *width = _loops_for(pairs, other)
        arguments = (pairs.starts, pairs.columns, self.dense(own), self.dense(other), *width)

        def of_block(first: int, last: int) -> Array:
            return work(pairs.values[pairs.starts[first] : pairs.starts[last]], chosen.rates(first, last, *arguments))

        return self.each(of_block, pairs.blocks)

    def add(self, one: Array, other: Array) -> Array:
        shape = np.broadcast_shapes(np.shape(one), np.shape(other))
        if math.prod(shape) <= _BLOCK_ENTRIES:
            return one + other
        out = np.empty(shape, np.result_type(one, other))
        one, other = (np.broadcast_to(np.asarray(part, out.dtype), shape) for part in (one, other))
        self.each(lambda rows: np.add(one[rows], other[rows], out=out[rows]), _long_blocks(out))
        return out

    def map_row_blocks(self, work: Callable[..., Array], *arrays: Array, width: int) -> Array:
        (first,), *rest = _row_blocks(len(arrays[0]), width)
        head = work(*(array[first] for array in arrays))
        out = np.empty((len(arrays[0]), *head.shape[1:]), head.dtype)
        out[first] = head
        self.each(lambda rows: np.copyto(out[rows], work(*(array[rows] for array in arrays))), rest)
        return out

    def sum_row_blocks(self, work: Callable[..., Array], *arrays: Array, width: int) -> Array:
        # A block's result can be as large as the block, so each task adds up several.
        def run_sum(blocks: list[tuple[slice]]) -> Array:
            return sum(self.wide(work(*(array[rows] for array in arrays))) for (rows,) in blocks)

        blocks = _row_blocks(len(arrays[0]), width // 4)
        return sum(self.each(run_sum, [(blocks[first::_RUNS],) for first in range(min(_RUNS, len(blocks)))]))

    def column_totals(self, array: Array, weights: Array = None) -> Array:
        array, weights = self.dense(array), self.dense([] if weights is None else weights)
        return sum(self.each(lambda rows: loops.column_totals(array[rows], weights[rows]), _long_blocks(array)))

    def row_totals(self, array: Array) -> Array:
        return self.map_row_blocks(super().row_totals, array, width=array.shape[1] // 4)

    def gamma_moments(self, shape: Array, rate: Array) -> tuple[Array, Array]:
        if np.ndim(shape) == 0:
            return super().gamma_moments(shape, rate)
        mean, geometric_mean = np.empty(shape.shape, self.dtype), np.empty(shape.shape, self.dtype)
        moments = loops.gamma_moments_32 if self.dtype == np.float32 else loops.gamma_moments

        def fill(rows: slice) -> None:
            own_shape, own_rate = self._flat(rows, shape, shape, rate)
            moments(own_shape, own_rate, mean[rows].reshape(-1), geometric_mean[rows].reshape(-1))

        self.each(fill, _long_blocks(shape))
        return mean, geometric_mean

    def overshot_rate(self, shape: Array, rate: Array, before: Array, share: float) -> Array:
        out = np.empty(shape.shape, self.dtype)

        def fill(rows: slice) -> None:
            own_shape, own_rate, own_before = self._flat(rows, shape, shape, rate, before)
            loops.overshot_rate(own_shape, own_rate, own_before, self.dtype.type(share), out[rows].reshape(-1))

        self.each(fill, _long_blocks(shape))
        return out

    def gamma_divergence(self, shape: Array, rate: Array, prior_shape: float, prior_rate: Array) -> Array:
        if np.ndim(shape) == 0:
            return super().gamma_divergence(shape, rate, prior_shape, prior_rate)

        def block_sum(rows: slice) -> float:
            own_shape, own_rate, prior = self._flat(rows, shape, shape, rate, prior_rate)
            return loops.gamma_divergence(own_shape, own_rate, float(prior_shape), prior)

        return sum(self.each(block_sum, row_blocks(shape)))

    def _flat(self, rows: slice, like: Array, *arrays: Array) -> list[Array]:
        """These rows of each array, broadcast only a block at a time."""
        whole = (array if np.shape(array) == like.shape else np.broadcast_to(array, like.shape) for array in arrays)
        return [np.require(array[rows], self.dtype, ["C", "W"]).reshape(-1) for array in whole]


def row_blocks(array: Array) -> list[tuple[slice]]:
    return _row_blocks(len(array), array.size // max(len(array), 1))


def _long_blocks(array: Array) -> list[tuple[slice]]:
    """For light work that makes no arrays along the way, so that threads seldom wait for the GIL."""
    return _row_blocks(len(array), array.size // max(len(array), 1), 4 * _BLOCK_ENTRIES)


def _row_blocks(n_rows: int, width: int, entries: int = _BLOCK_ENTRIES) -> list[tuple[slice]]:
    step = max(1, entries // max(width, 1))
    return [(slice(first, first + step),) for first in range(0, max(n_rows, 1), step)]


def width_for(pairs: Pairs, other: Array) -> Width:
    """K as a constant for the compiler, or nothing where compiling for this K would not pay."""
    pays = len(pairs.columns) >= _SPECIALISE_FROM_PAIRS and other.shape[1] <= _SPECIALISE_UP_TO_FACTORS
    return (0,) * other.shape[1] if pays else ()


def _loops_for(pairs: Pairs, other: Array) -> tuple[Any, ...]:
    """The module of loops, and then any last argument that they take."""
    return (lane_loops, width) if (width := width_for(pairs, other)) else (loops,)
