"""The default kernels: compiled loops over fixed blocks of rows, run from a thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import numpy as np
from numpy.typing import DTypeLike

from zipfact.inference.kernels import loops
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels, Result, Term
from zipfact.models.namespace import Array

# Compiling for one K takes a few seconds, once. Below this many pairs, or above this K, it would not pay.
_SPECIALISE_FROM_PAIRS = 100_000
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
        out = np.empty(own.shape, self.dtype)
        arguments = (pairs.values, self.dense(own), self.dense(other), int(count), _width(pairs, other), out)
        self.each(
            lambda first, last: loops.allocate(first, last, pairs.starts, pairs.columns, *arguments), pairs.blocks
        )
        return out

    def sum_over(self, pairs: Pairs, other: Array, weights: Array = None) -> Array:
        out = np.empty((pairs.n_rows, other.shape[1]), self.dtype)
        weights = self.dense([] if weights is None else weights)
        arguments = (pairs.starts, pairs.columns, weights, self.dense(other), _width(pairs, other), out)
        self.each(lambda first, last: loops.sum_over(first, last, *arguments), pairs.blocks)
        return out

    def rates(self, pairs: Pairs, own: Array, other: Array) -> Array:
        arguments = (pairs.starts, pairs.columns, self.dense(own), self.dense(other), _width(pairs, other))
        return np.concatenate(self.each(lambda first, last: loops.rates(first, last, *arguments), pairs.blocks))

    def sum_terms(self, pairs: Pairs, own: Array, other: Array, term: Term) -> Array:
        arguments = (pairs.starts, pairs.columns, self.dense(own), self.dense(other), _width(pairs, other))

        def block_sum(first: int, last: int) -> float:
            values = pairs.values[pairs.starts[first] : pairs.starts[last]]
            return float(term(values, loops.rates(first, last, *arguments)).sum())

        return sum(self.each(block_sum, pairs.blocks))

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

    def column_totals(self, array: Array) -> Array:
        return loops.column_totals(self.dense(array))

    def gamma_moments(self, shape: Array, rate: Array) -> tuple[Array, Array]:
        if np.ndim(shape) == 0:
            return super().gamma_moments(shape, rate)
        mean, geometric_mean = np.empty(shape.shape, self.dtype), np.empty(shape.shape, self.dtype)

        def fill(rows: slice) -> None:
            own_shape, own_rate = self._flat(rows, shape, shape, rate)
            loops.gamma_moments(own_shape, own_rate, mean[rows].reshape(-1), geometric_mean[rows].reshape(-1))

        self.each(fill, row_blocks(shape))
        return mean, geometric_mean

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


def _row_blocks(n_rows: int, width: int) -> list[tuple[slice]]:
    step = max(1, _BLOCK_ENTRIES // max(width, 1))
    return [(slice(first, first + step),) for first in range(0, n_rows, step)]


def _width(pairs: Pairs, other: Array) -> loops.Width:
    n_factors = other.shape[1]
    pays = len(pairs.columns) >= _SPECIALISE_FROM_PAIRS and n_factors <= _SPECIALISE_UP_TO_FACTORS
    return (0,) * n_factors if pays else ()
