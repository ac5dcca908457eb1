"""HPF: BPF's updates with E[b_u] for the prior rate, then b_u ← Gamma(a' + K a, a'/b' + Σ_k E[θ_uk])."""

from typing import TypeVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.models.core.namespace import Array
from zipfact.models.hpf import HierarchicalFactors

M = TypeVar("M", bound=HierarchicalFactors)


class HPFUpdates(BPFUpdates[M]):
    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        state = super().start(counts, rng)
        state.users["rate"] = Gamma(np.ones(counts.shape[0]), 1 / self.model.user_rate_mean)
        state.items["rate"] = Gamma(np.ones(counts.shape[1]), 1 / self.model.item_rate_mean)
        return state

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        shape, rate_shape, rate_mean = self.prior(side, "shape", "rate_shape", "rate_mean")
        taste = step("taste", self._target(shape, own["rate"].mean[:, None], statistics))
        activity = self.kernels.row_totals(taste.mean)
        pooled_shape = self.kernels.xp.full_like(activity, rate_shape + self.model.factors * shape)
        return {"taste": taste, "rate": step("rate", Gamma(pooled_shape, rate_shape / rate_mean + activity))}

    def divergence(self, side: Side, own: Blocks) -> Array:
        shape, rate_shape, rate_mean = self.prior(side, "shape", "rate_shape", "rate_mean")
        rate = own["rate"]
        taste = own["taste"].divergence_from_gamma(self.kernels, shape, rate.mean[:, None])
        # That took log E[b] where the ELBO has E[log b].
        gap = self.kernels.column_totals(self.kernels.xp.log(rate.mean / rate.geometric_mean)[:, None])[0]
        hyperprior = rate.divergence_from_gamma(self.kernels, rate_shape, rate_shape / rate_mean)
        return taste + self.model.factors * shape * gap + hyperprior
