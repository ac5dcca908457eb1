"""ZIP. All zeros share τ, the probability of being structural, so a sweep needs only a tally of the counts."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import expit, xlogy

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.posterior.families import Beta, Binomial, Gamma, Point
from zipfact.inference.protocol import Blocks, State, Step, Updates
from zipfact.models.core.data import Tally
from zipfact.models.zip import ZIP


class ZIPUpdates(Updates[ZIP]):
    # Sweeps are nearly free, and progress is slow where the rate is low.
    sweeps: ClassVar[int] = 20_000
    tolerance: ClassVar[float] = 1e-14

    @classmethod
    def precision(cls, model: ZIP) -> DTypeLike:
        return np.float64

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        tally = Tally.of(counts.matrix.data, counts.known_cells)
        gate = (tally.zeros + 0.5) / (2 * counts.known_cells + 2)
        rate = tally.total / tally.positives if tally.positives else 1.0
        return State({}, {}, {"gate": Point(np.float64(gate)), "rate": Point(np.float64(rate))})

    def sweep(self, shards: Sequence[Shard], state: State, step: Step) -> State:
        tally = _tally(shards)
        gate, rate = state.shared["gate"], state.shared["rate"]
        chance = expit(gate.log_mean - gate.log_complement + rate.mean)  # τ
        structural = step("structural", Binomial(tally.zeros, chance)).mean
        return State({}, {}, self._update(structural, tally.zeros + tally.positives - structural, tally.total, step))

    def _update(self, structural: float, exposed: float, total: float, step: Step) -> Blocks:
        model = self.model
        return {
            "gate": step("gate", Beta(model.gate_shape + structural, model.open_shape + exposed)),
            "rate": step("rate", Gamma(model.rate_shape + total, model.rate_rate + exposed)),
        }

    def objective(self, shards: Sequence[Shard], state: State) -> float:
        model, gate, rate = self.model, state.shared["gate"], state.shared["rate"]
        return float(
            _log_likelihood(_tally(shards), state.shared)
            - gate.divergence_from_beta(model.gate_shape, model.open_shape)
            - rate.divergence_from_gamma(self.kernels, model.rate_shape, model.rate_rate)
        )


class ZIPMaximumLikelihood(ZIPUpdates):
    """EM: the same local step, then w = n0 τ / n and λ = S / (n − n0 τ)."""

    objective_name: ClassVar[str] = "log_likelihood"

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        if counts.total == 0:
            raise InputError("Every count is zero, so the likelihood cannot tell the gate from the rate. Use cavi.")
        return super().start(counts, rng)

    def _update(self, structural: float, exposed: float, total: float, step: Step) -> Blocks:
        return {
            "gate": step("gate", Point(structural / (structural + exposed))),
            "rate": step("rate", Point(total / exposed)),
        }

    def objective(self, shards: Sequence[Shard], state: State) -> float:
        return _log_likelihood(_tally(shards), state.shared)


def _log_likelihood(tally: Tally, shared: Blocks) -> float:
    gate, rate = shared["gate"], shared["rate"]
    exposed_zero = gate.log_complement - rate.mean
    zeros = tally.zeros * np.logaddexp(gate.log_mean, exposed_zero)
    return float(
        zeros + tally.positives * exposed_zero + xlogy(tally.total, rate.geometric_mean) - tally.log_factorials
    )


def _tally(shards: Sequence[Shard]) -> Tally:
    parts = [shard.by_user.tally for shard in shards]
    return Tally._make(map(sum, zip(*parts, strict=True)))
