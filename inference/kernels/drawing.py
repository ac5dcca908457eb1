"""Kernels for Gibbs sampling: where the others take the expectation of a local variable, these draw it."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import numpy as np

from zipfact.inference.kernels.compiled import CompiledKernels, row_blocks, width_for
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.lane_loops import fetch_ahead
from zipfact.inference.kernels.lanes import Width, load, pick
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count
from zipfact.inference.kernels.scalar import exp, log
from zipfact.models.namespace import Array

_LEAST_DRAW = 1e-150  # a small shape can give exactly 0, which has no logarithm
# Up to this count, placing each unit by itself is quicker than one binomial per column.
_FEW = 16


class DrawingKernels(CompiledKernels):
    def __init__(self, rng: np.random.Generator, pool: Executor | None = None) -> None:
        super().__init__(np.float64, pool)
        self.rng = rng

    def streams(self, n_blocks: int) -> list[np.random.Generator]:
        """One per block, so that the draws do not depend on which thread comes first."""
        if n_blocks == 1:
            return [self.rng]
        return [np.random.Generator(np.random.SFC64(seed)) for seed in self.rng.integers(2**63, size=(n_blocks, 2))]

    def indicators(self, n_blocks: int) -> list[Callable[[Array], Array]]:
        return [partial(_draw_indicators, rng) for rng in self.streams(n_blocks)]

    def plain(self) -> CompiledKernels:
        return CompiledKernels(self.dtype, self.pool)

    def positive_counts(self, rates: Array) -> Array:
        rates, blocks = self.dense(rates), row_blocks(rates)
        runs = [(rates[rows], rng) for (rows,), rng in zip(blocks, self.streams(len(blocks)), strict=True)]
        return np.concatenate(self.each(_draw_positive_counts, runs))

    def gamma_draws(self, shape: Array, rate: Array) -> Array:
        """`rate` broadcasts against `shape`."""
        out, blocks = np.empty(shape.shape), row_blocks(shape)

        def fill(rows: slice, rng: np.random.Generator) -> None:
            own_shape, own_rate = self._flat(rows, shape, shape, rate)
            _draw_gammas(own_shape, own_rate, out[rows].reshape(-1), rng)

        self.each(fill, [(*rows, rng) for rows, rng in zip(blocks, self.streams(len(blocks)), strict=True)])
        return out

    def allocate(self, pairs: Pairs, own: Array, other: Array, count: Count = Count.VALUE) -> Array:
        if count == Count.VALUE:
            pairs = pairs.without_zeros
            units = pairs.values
        else:
            units = (
                np.ones_like(pairs.values)
                if count == Count.ONE
                else self.positive_counts(self.rates(pairs, own, other))
            )
        own, other, out, width = self.dense(own), self.dense(other), np.zeros(own.shape), width_for(pairs, other)
        split = partial(_split_in_lanes, width=width) if width else _split

        def fill(rows: tuple[int, int], rng: np.random.Generator) -> None:
            some = units[pairs.starts[rows[0]] : pairs.starts[rows[1]]]
            split(*rows, pairs.starts, pairs.columns, some, own, other, out, rng)

        self.each(fill, list(zip(pairs.blocks, self.streams(len(pairs.blocks)), strict=True)))
        return out


def _draw_indicators(rng: np.random.Generator, probabilities: Array) -> Array:
    return (rng.random(probabilities.shape) < probabilities).astype(float)


@compiled
def _draw_positive_counts(rates: Array, rng: np.random.Generator) -> Array:
    """Draw the time of the first event, given that there is one, then count those in the time that is left."""
    left = rates + np.log1p(rng.random(len(rates)) * np.expm1(-rates))
    return np.array([1.0 + rng.poisson(max(time, 0.0)) for time in left])


@compiled
def _split(
    first: int,
    last: int,
    starts: Array,
    columns: Array,
    units: Array,
    own: Array,
    other: Array,
    out: Array,
    rng: np.random.Generator,
) -> None:
    """`units` has the count of each pair of these rows."""
    running = np.empty(own.shape[1])
    for row in range(first, last):
        for pair in range(starts[row], starts[row + 1]):
            _split_one(int(units[pair - starts[first]]), own[row], other[columns[pair]], running, out[row], rng)


@compiled
def _split_in_lanes(
    first: int,
    last: int,
    starts: Array,
    columns: Array,
    units: Array,
    own: Array,
    other: Array,
    out: Array,
    rng: np.random.Generator,
    width: Width,
) -> None:
    running, shares, used = np.empty(own.shape[1]), rng.random(int(np.minimum(units, _FEW).sum())), 0
    picks = np.empty(len(shares), np.uint32)
    for row in range(first, last):
        mine, before = load(own, row, width), used
        for pair in range(starts[row], starts[row + 1]):
            fetch_ahead(other, columns, pair, width)
            count = int(units[pair - starts[first]])
            if count > _FEW:
                _split_one(count, own[row], other[columns[pair]], running, out[row], rng)
                continue
            theirs = load(other, columns[pair], width)
            for unit in range(count):
                at = np.uint64(used + unit)
                picks[at] = pick(mine, theirs, shares[at])
            used += count
        # Counted apart, since a write to a place that is not yet known can hold up every later read.
        for chosen in picks[before:used]:
            out[row, chosen] += 1


@inlined
def _split_one(units: int, own: Array, other: Array, running: Array, out: Array, rng: np.random.Generator) -> None:
    """The arrays have shape (K,), and `running` is room to work in."""
    rate = 0.0
    for k in range(len(own)):
        rate += own[k] * other[k]
        running[k] = rate
    if units <= _FEW:
        for _ in range(units):
            point, chosen = rng.random() * rate, 0
            for k in range(len(own) - 1):
                chosen += running[k] <= point
            out[chosen] += 1
        return
    for k in range(len(own) - 1, 0, -1):
        taken = rng.binomial(units, min(own[k] * other[k] / running[k], 1.0) if running[k] > 0 else 0.0)
        out[k] += taken
        units -= taken
    out[0] += units


@compiled
def _draw_gammas(shape: Array, rate: Array, out: Array, rng: np.random.Generator) -> None:
    """Marsaglia and Tsang's (2000) method on flat arrays, with all first tries in one loop that vectorises."""
    normal, threshold, shrink = (
        rng.standard_normal(len(out)),
        rng.standard_exponential(len(out)),
        rng.standard_exponential(len(out)),
    )
    for at in range(len(out)):
        # Gamma(a) is Gamma(a + 1) × U^(1/a), which serves where a < 1.
        is_small = shape[at] < 1
        centre = shape[at] + is_small - 1 / 3  # d
        root = max(1 + normal[at] / math.sqrt(9 * centre), 1e-100)
        cube = root * root * root  # v
        accepted = -threshold[at] < normal[at] ** 2 / 2 + centre * (1 - cube + log(cube))
        out[at] = max(centre * cube * exp(-shrink[at] / shape[at] * is_small) / rate[at], _LEAST_DRAW) * accepted
    for at in range(len(out)):
        if out[at] == 0:
            out[at] = max(rng.standard_gamma(shape[at]) / rate[at], _LEAST_DRAW)
