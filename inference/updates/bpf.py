"""BPF: θ_uk ← Gamma(a + X_uk, b + Σ_i E[β_ik]), and β alike."""

from typing import ClassVar, TypeVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, Trials, TwoSided
from zipfact.inference.updates.spectral import spectral_start
from zipfact.models.core.base import FactorModel
from zipfact.models.core.namespace import Array

M = TypeVar("M", bound=FactorModel)


def noisy_gamma(rng: np.random.Generator, n_rows: int, n_columns: int, mean: float = 1.0) -> Gamma:
    """A start needs noise: one that is symmetric in the columns stays so."""
    shape, rate = 1 + 0.1 * rng.random((2, n_rows, n_columns), dtype=np.float32)
    return Gamma(shape, rate / float(mean))


class BPFUpdates(TwoSided[M]):
    takes_tiles: ClassVar[bool] = True
    overshot_sites = ("user_taste", "item_taste")
    anneals: ClassVar[bool] = True
    start_count: ClassVar[Count] = Count.VALUE  # what the start makes of a pair

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        users, items = ({"taste": noisy_gamma(rng, n_rows, self.model.factors)} for n_rows in counts.shape)
        return State(users, items, {})

    def best_start(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        return spectral_start(self, counts, rng, trials, self.start_count)

    def totals(self, side: Side, own: Blocks) -> Statistics:
        return {"taste": self.kernels.column_totals(own["taste"].mean)}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        return {
            "allocated": self.kernels.allocate(pairs, own["taste"].geometric_mean, other["taste"].geometric_mean),  # X
            "reach": self.kernels.sum_known(pairs, other["taste"].mean, totals["taste"]),
        }

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        shape, rate = self.prior(side, "shape", "rate")
        return {"taste": step("taste", self._target(shape, rate, statistics))}

    def _target(self, shape: float, rate: Array, statistics: Statistics) -> Gamma:
        # Taken out of the statistics, so that the new block can have their memory.
        shapes = self.kernels.add(shape, statistics.pop("allocated"))
        return Gamma(shapes, self.kernels.add(rate, statistics["reach"]))

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        stored = self.kernels.count_terms(pairs, users["taste"].geometric_mean, items["taste"].geometric_mean)
        return stored - self.kernels.total_rate(pairs, users["taste"].mean, items["taste"].mean)

    def divergence(self, side: Side, own: Blocks) -> Array:
        return own["taste"].divergence_from_gamma(self.kernels, *self.prior(side, "shape", "rate"))
