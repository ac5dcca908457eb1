"""NMF by Lee and Seung's multiplicative steps."""

import math
from typing import ClassVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.posterior.families import Point
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, Trials
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.models.core.namespace import Array
from zipfact.models.nmf import NMF

# A multiplicative step can never leave an exact zero.
_FLOOR = 1e-12


class NMFUpdates(BPFUpdates[NMF]):
    """Each step is allocated / reach. Under the KL loss these are BPF's statistics, with no prior added."""

    objective_name: ClassVar[str] = "log_likelihood"

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        scale = 2 * math.sqrt(counts.total / max(counts.known_cells, 1) / self.model.factors)
        draws = (_FLOOR + scale * rng.random((n_rows, self.model.factors)) for n_rows in counts.shape)
        users, items = ({"taste": Point(self.kernels.cast(values))} for values in draws)
        return State(users, items, {})

    def best_start(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        return self.start(counts, rng)

    def totals(self, side: Side, own: Blocks) -> Statistics:
        return super().totals(side, own) if self.model.loss == "kl" else {"gram": _gram(own["taste"].mean)}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        if self.model.loss == "kl":
            return super().gather(side, pairs, own, other, totals, shared)
        kernels, mine, theirs = self.kernels, own["taste"].mean, other["taste"].mean
        reach = mine @ totals["gram"]
        if pairs.unknown is not None:
            reach = reach - kernels.sum_over(pairs.unknown, theirs, kernels.rates(pairs.unknown, mine, theirs))
        return {"allocated": mine * kernels.sum_over(pairs, theirs, pairs.values), "reach": reach}

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        ratio = statistics["allocated"] / np.maximum(statistics["reach"], np.finfo(self.kernels.dtype).tiny)
        return {"taste": step("taste", Point(self.kernels.cast(np.maximum(ratio, _FLOOR))))}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        if self.model.loss == "kl":
            return super().log_likelihood(pairs, users, items, shared)
        tastes = users["taste"].mean, items["taste"].mean
        squares = (_gram(tastes[0]) * _gram(tastes[1])).sum()
        squares += self.kernels.sum_terms(pairs, *tastes, lambda value, rate: value * (value - 2 * rate))
        if pairs.unknown is not None:
            squares -= self.kernels.sum_terms(pairs.unknown, *tastes, lambda _, rate: rate**2)
        return -(squares + (pairs.tally.zeros + pairs.tally.positives) * math.log(2 * math.pi)) / 2

    def divergence(self, side: Side, own: Blocks) -> Array:
        return 0.0


def _gram(factors: Array) -> Array:
    wide = np.asarray(factors, dtype=float)
    return wide.T @ wide
