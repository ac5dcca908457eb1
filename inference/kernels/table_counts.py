"""The allocation pass of a negative binomial, which splits a count's number of tables and not the count.

In a Chinese restaurant of concentration z, r customers fill L tables, and E[L] = z (ψ(z + r) − ψ(z)) (Zhou, 2018).
"""

import math
from dataclasses import replace
from itertools import starmap

import numpy as np
from scipy.special import digamma, gammaln

from zipfact.inference.kernels import loops
from zipfact.inference.kernels.compiled import CompiledKernels, width_for
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.lane_loops import fetch_ahead, load_own
from zipfact.inference.kernels.lanes import Width, dot, load, plus_scaled, store, times, zeros
from zipfact.inference.kernels.pairs import Pairs, Runs
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.kernels.scalar import digamma_and_log_gamma, log
from zipfact.models.core.namespace import Array

_TINY = float(np.finfo(float).tiny)
_BATCH = 32
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_ONE, _TWO, _THREE = map(np.float32, (1, 2, 3))


def allocate_tables(kernels: Kernels, pairs: Pairs, own: Array, other: Array) -> Array:
    """As `Kernels.allocate`, with each count's tables at z = own_row·other_column: expected, or else drawn."""
    pairs = pairs.without_zeros
    if isinstance(kernels, DrawingKernels):
        own, other, streams = kernels.dense(own), kernels.dense(other), kernels.streams(len(pairs.blocks))
        blocks = zip(starmap(pairs.runs, pairs.blocks), streams, strict=True)
        tables = np.concatenate(kernels.each(_drawn, [(runs, pairs.values, own, other, rng) for runs, rng in blocks]))
    elif isinstance(kernels, CompiledKernels) and (width := width_for(pairs, other)):
        own, other, out = kernels.dense(own), kernels.dense(other), kernels.empty(own.shape)
        for tile in pairs.tiles:
            kernels.each(_allocate, [(pairs.runs(*block), pairs.values, own, other, out, width) for block in tile])
        return out
    else:
        rates = kernels.wide(kernels.rates(pairs, own, other)) + _TINY
        tables = kernels.cast(rates * (digamma(rates + pairs.values) - digamma(rates)))
    return kernels.allocate(replace(pairs, values=tables), own, other)


def log_rising_factorials(kernels: Kernels, pairs: Pairs, own: Array, other: Array) -> float:
    """Σ log Γ(z + r) − log Γ(z) over the stored pairs."""

    def plain(values: Array, rates: Array) -> Array:
        return gammaln(rates + _TINY + values) - gammaln(rates + _TINY)

    term = _log_rises if isinstance(kernels, CompiledKernels) else plain
    return float(kernels.sum_terms(pairs.without_zeros, own, other, term))


@compiled
def _log_rises(values: Array, rates: Array) -> Array:
    out = np.empty(len(rates))
    for at in range(len(rates)):
        rate = rates[at] + _TINY
        out[at] = digamma_and_log_gamma(rate + values[at])[1] - digamma_and_log_gamma(rate)[1]
    return out


@compiled
def _drawn(runs: Runs, values: Array, own: Array, other: Array, rng: np.random.Generator) -> Array:
    """Customer j opens a table with chance z / (z + j). Skipping ahead at an earlier chance makes the cost O(L)."""
    first, _, starts, _, _ = runs
    tables = loops.rates(runs, own, other)
    for at in range(len(tables)):
        rate, customers, seated, opened = tables[at] + _TINY, values[starts[first] + np.uint64(at)], 1.0, 1.0
        while seated < customers:
            bound = rate + seated
            if seated > 4 * rate:
                seated += np.floor(rng.standard_exponential() / math.log1p(rate / seated))
                opened += seated < customers and rng.random() * (rate + seated) < bound
            else:
                opened += rng.random() * bound < rate
            seated += 1
        tables[at] = opened
    return tables


@compiled
def _allocate(runs: Runs, values: Array, own: Array, other: Array, out: Array, width: Width) -> None:
    """The weights of a batch of pairs are worked out together, in vectors."""
    first, last, starts, rows, columns = runs
    tiny, weights = np.finfo(own.dtype).tiny, np.empty(_BATCH, own.dtype)
    rates, counts = np.ones(_BATCH, own.dtype), np.ones(_BATCH, own.dtype)
    for run in range(first, last):
        mine, sums = load_own(own, rows, run, width), zeros(own, width)
        for begin in range(starts[run], starts[run + 1], np.uint64(_BATCH)):
            size = min(np.uint64(_BATCH), starts[run + 1] - np.uint64(begin))
            for at in range(size):
                pair = np.uint64(begin) + at
                fetch_ahead(other, columns, pair, width)
                rates[at], counts[at] = dot(mine, load(other, columns[pair], width)) + tiny, values[pair]
            for at in range(size + np.uint64(7) & ~np.uint64(7)):  # whole registers
                weights[at] = _digamma_rise(rates[at], counts[at])
            for at in range(size):
                sums = plus_scaled(sums, weights[at], load(other, columns[np.uint64(begin) + at], width))
        sums = times(mine, sums)
        if run >= len(out):  # a row's first run starts its sum
            sums = plus_scaled(sums, _ONE, load_own(out, rows, run, width))
        store(out, loops.row_of(rows, run), sums)


@inlined
def _digamma_rise(rate: Array, count: Array) -> Array:
    """ψ(rate + count) − ψ(rate), in the precision of its arguments."""
    if isinstance(rate, np.float32):
        (low, below), (high, above) = _digamma_parts(rate), _digamma_parts(rate + count)
        return _log1p_32((count + (high - low)) / (rate + np.float32(3.5) + low)) + (below - above)
    if rate > 1e6:  # where the difference would be mostly rounding
        return log(1 + count / (rate - 0.5))
    return digamma_and_log_gamma(rate + count)[0] - digamma_and_log_gamma(rate)[0]


@inlined
def _digamma_parts(x: np.float32) -> tuple[np.float32, np.float32]:
    """(s, t) such that ψ(x) = log(x + 3½ + s) − t, as in `scalar.exp_digamma`."""
    bounded = min(x, np.float32(1e6))
    outer, middle = bounded * (bounded + _THREE), bounded + np.float32(3.5)
    product = outer * (outer + _TWO)
    shared = _ONE / (product * middle)  # one division serves both
    inverse = shared * product
    series = inverse * (np.float32(1 / 24) + inverse * inverse * np.float32(-36 / 5760))
    return series, _TWO * (_TWO * bounded + _THREE) * (outer + _ONE) * middle * shared


@inlined
def _log1p_32(x: np.float32) -> np.float32:
    bits = np.float32(_ONE + x).view(np.int32)
    twos = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> 23)
    excess = np.int32(bits - (twos << 23)).view(np.float32) - _ONE if twos else x
    ratio = excess / (excess + _TWO)
    square = ratio * ratio
    series = _TWO + square * (np.float32(2 / 3) + square * (np.float32(2 / 5) + square * np.float32(2 / 7)))
    return np.float32(twos) * np.float32(math.log(2)) + ratio * series
