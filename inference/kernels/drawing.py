"""Kernels for Gibbs sampling: where the others take the expectation of a local variable, these draw it."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import numpy as np

from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count
from zipfact.models.namespace import Array

_VALUE, _POSITIVE = int(Count.VALUE), int(Count.POSITIVE)
# Up to this count, placing each unit by itself is quicker than one binomial per column.
_FEW = 16


class DrawingKernels(CompiledKernels):
    def __init__(self, rng: np.random.Generator, pool: Executor | None = None) -> None:
        super().__init__(np.float64, pool)
        self.rng = rng

    def streams(self, n_blocks: int) -> list[np.random.Generator]:
        """One per block, so that the draws do not depend on which thread comes first."""
        return [self.rng] if n_blocks == 1 else self.rng.spawn(n_blocks)

    def indicators(self, n_blocks: int) -> list[Callable[[Array], Array]]:
        return [partial(_draw_indicators, rng) for rng in self.streams(n_blocks)]

    def plain(self) -> CompiledKernels:
        return CompiledKernels(self.dtype, self.pool)

    def positive_counts(self, rates: Array) -> Array:
        # As `_positive_poisson` does.
        left = rates + np.log1p(self.rng.random(len(rates)) * np.expm1(-rates))
        return 1.0 + self.rng.poisson(np.maximum(left, 0))

    def allocate(self, pairs: Pairs, own: Array, other: Array, count: Count = Count.VALUE) -> Array:
        out = np.zeros(own.shape)
        arguments = (pairs.starts, pairs.columns, pairs.values, self.dense(own), self.dense(other), int(count), out)
        blocks = [(*rows, rng) for rows, rng in zip(pairs.blocks, self.streams(len(pairs.blocks)), strict=True)]
        self.each(lambda first, last, rng: _draw_allocation(first, last, *arguments, rng), blocks)
        return out


def _draw_indicators(rng: np.random.Generator, probabilities: Array) -> Array:
    return (rng.random(probabilities.shape) < probabilities).astype(float)


@inlined
def _positive_poisson(rate: float, rng: np.random.Generator) -> int:
    """Draw the time of the first event, given that there is one, then count those in the time that is left."""
    return 1 + rng.poisson(max(rate + math.log1p(rng.random() * math.expm1(-rate)), 0.0))


@compiled
def _draw_allocation(
    first: int,
    last: int,
    starts: Array,
    columns: Array,
    values: Array,
    own: Array,
    other: Array,
    count: int,
    out: Array,
    rng: np.random.Generator,
) -> None:
    n_factors = own.shape[1]
    running = np.empty(n_factors)
    for row in range(first, last):
        for pair in range(starts[row], starts[row + 1]):
            units = int(values[pair]) if count == _VALUE else 1
            if units == 0:
                continue
            column, rate = columns[pair], 0.0
            for k in range(n_factors):
                rate += own[row, k] * other[column, k]
                running[k] = rate
            if count == _POSITIVE:
                units = _positive_poisson(rate, rng)
            if units <= _FEW:
                for _ in range(units):
                    point, chosen = rng.random() * rate, 0
                    for k in range(n_factors - 1):
                        chosen += running[k] <= point
                    out[row, chosen] += 1
                continue
            for k in range(n_factors - 1, 0, -1):
                share = min(own[row, k] * other[column, k] / running[k], 1.0) if running[k] > 0 else 0.0
                taken = rng.binomial(units, share)
                out[row, k] += taken
                units -= taken
            out[row, 0] += units
