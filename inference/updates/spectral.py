"""A start for latent factors in which like users, and like items, already resemble each other.

From a nearly even start, coordinate ascent spends some twenty sweeps amplifying the table's leading singular vectors.
Two rounds of the power method do as much. Noise as strong that did not follow the table would lead to a worse optimum.
"""

from typing import Any, ClassVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels
from zipfact.inference.posterior.families import Factor, Gamma, Point
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, Trials, TwoSided, Updates
from zipfact.models.core.base import FactorModel
from zipfact.models.core.namespace import Array

MIN_PAIRS = 30_000  # a smaller table's sweeps cost little, and its restarts gain more from variety
_ROUNDS = 2
_CONTRAST = 0.3  # the sd of a row's logarithms. With more, the start decides what the sweeps would decide better


class _Averaging(TwoSided[FactorModel]):
    """Each row splits its counts over the factors as its columns split theirs."""

    takes_tiles: ClassVar[bool] = True

    def __init__(self, model: FactorModel, kernels: Kernels, count: Count) -> None:
        super().__init__(model, kernels)
        self.count = count

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        users, items = (np.zeros((n_rows, self.model.factors), np.float32) for n_rows in counts.shape)
        rng.standard_exponential(dtype=np.float32, out=items)
        return State({"split": Point(users)}, {"split": Point(items)}, {})

    def totals(self, side: Side, own: Blocks) -> Statistics:
        return {}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        even = np.ones(own["split"].value.shape, self.kernels.dtype)
        return {"split": self.kernels.allocate(pairs, even, other["split"].value, self.count)}

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        return {"split": Point(statistics["split"])}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        return 0.0

    def divergence(self, side: Side, own: Blocks) -> Array:
        return 0.0


def spectral_start(
    updates: Updates[Any], counts: Counts, rng: np.random.Generator, trials: Trials, count: Count = Count.VALUE
) -> State:
    """The updates' own start, with the latent factors tilted along the leading singular vectors of these counts."""
    if counts.nonzeros < MIN_PAIRS or not counts.total:  # stored pairs may all be ratings of 0
        return updates.start(counts, rng)
    tilts = _averaged_tilts(updates, counts, rng, trials, count)

    def tilted(site: str, block: Factor) -> Factor:
        if not (site in updates.overshot_sites and isinstance(block, Gamma)):
            return block
        by = tilts[site.partition("_")[0]].take(range(block.shape.shape[1]), axis=1, mode="wrap")
        return Gamma(block.shape, block.rate / by)

    return updates.start(counts, rng).map(tilted)


def _averaged_tilts(
    updates: Updates[Any], counts: Counts, rng: np.random.Generator, trials: Trials, count: Count
) -> Blocks:
    """By side. It has kernels of its own, on the processor, so that their spare arrays are freed when it returns."""
    pool = updates.kernels.pool if isinstance(updates.kernels, CompiledKernels) else None
    averaging = _Averaging(updates.model, CompiledKernels(updates.kernels.dtype, pool), count)
    _, averaged = trials(averaging, counts)(averaging.start(counts, rng), _ROUNDS)
    return {"user": _tilts(averaged.users["split"].value), "item": _tilts(averaged.items["split"].value)}


def _tilts(split: Array) -> Array:
    """How each row's split differs from the whole table's, as multipliers of mean 1. Shape (n_rows, K)."""
    totals, overall = split.sum(axis=1, keepdims=True), split.sum(axis=0, dtype=float)
    tilts = split - totals * (overall / overall.sum()).astype(split.dtype)
    spread = np.sqrt(np.einsum("rk,rk->r", tilts, tilts) / split.shape[1])[:, None]
    tilts *= _CONTRAST / np.where(spread > 0, spread, 1)
    np.exp(tilts, out=tilts)
    tilts /= tilts.mean(axis=1, keepdims=True)
    return tilts
