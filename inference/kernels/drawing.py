"""Kernels for Gibbs sampling: where the others take the expectation of a local variable, these draw it."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from itertools import starmap

import numpy as np

from zipfact.inference.kernels import randomness, row_loops, splitting
from zipfact.inference.kernels.blocks import BLOCK_ENTRIES, long_blocks, row_blocks
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs, Runs
from zipfact.inference.kernels.reference import Count
from zipfact.models.core.namespace import Array

# Lanes are compiled once for each multiple of their number, and a sampler makes many sweeps, so they pay early.
_LANES_FROM_PAIRS, _LANES_UP_TO_FACTORS = 3_000, 128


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
        return np.concatenate(self.each(randomness.positive_counts, runs))

    def gamma_draws(self, shape: Array, rate: Array, before: Array = None) -> Array:
        """`rate` broadcasts against `shape`. Given the values `before`, the draws are over-relaxed."""
        out, blocks = self.empty(shape.shape), row_blocks(shape)

        def fill(rows: slice, rng: np.random.Generator) -> None:
            own_shape, own_rate = self._flat(rows, shape, shape, rate)
            (old,) = [np.empty(0)] if before is None else self._flat(rows, shape, before)
            randomness.gammas(own_shape, own_rate, old, out[rows].reshape(-1), randomness.seeds_from(rng), rng)

        self.each(fill, [(*rows, rng) for rows, rng in zip(blocks, self.streams(len(blocks)), strict=True)])
        return out

    def gamma_log_density(self, values: Array, shape: float, rate: Array) -> Array:
        """A draw is never 0, so the quick logarithm serves."""
        if np.size(values) < BLOCK_ENTRIES or np.ndim(shape):
            return super().gamma_log_density(values, shape, rate)

        def block_sum(rows: slice) -> float:
            return row_loops.gamma_log_kernel(shape - 1.0, *self._flat(rows, values, values, rate))

        normaliser = shape * np.log(self.wide(rate)).mean() - self.special.gammaln(shape)
        return sum(self.each(block_sum, row_blocks(values))) + values.size * normaliser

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
        out, in_lanes = self.empty(own.shape), len(units) >= _LANES_FROM_PAIRS and own.shape[1] <= _LANES_UP_TO_FACTORS
        split = self._splitting(units, self.dense(own), self.dense(other), out, in_lanes)
        for blocks in pairs.tiles:
            self.each(split, list(zip(starmap(pairs.runs, blocks), self.streams(len(blocks)), strict=True)))
        return out

    def _splitting(
        self, units: Array, own: Array, other: Array, out: Array, in_lanes: bool
    ) -> Callable[[Runs, np.random.Generator], None]:
        if not in_lanes:
            return lambda runs, rng: splitting.split(runs, units, own, other, out, rng)
        width = (0,) * (-(-own.shape[1] // splitting.LANES) * splitting.LANES)
        shares = self._shares(own, len(width)), self._shares(other, len(width))

        def split(runs: Runs, rng: np.random.Generator) -> None:
            splitting.split_in_lanes(runs, units, (own, other), shares, out, randomness.seeds_from(rng), rng, width)

        return split

    def _shares(self, factors: Array, width: int) -> Array:
        out = self.empty((len(factors), width), np.float32)
        self.each(lambda rows: splitting.shares(factors[rows], out[rows]), long_blocks(factors))
        return out


def _draw_indicators(rng: np.random.Generator, probabilities: Array) -> Array:
    return (rng.random(probabilities.shape) < probabilities).astype(float)
