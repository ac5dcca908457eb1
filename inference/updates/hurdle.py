"""Hurdle factorization. Presence is HPF under the Bernoulli link, and the sizes are a second such link, on levels.

With n_ui the events in a pair's own level c, and H_c the sum of E[h] from that level up:

    s_u ← Gamma(a + Σ_i n_ui, a + Σ_i E[t_i] H_c), and t alike
    h_l ← Gamma(e + Σ n_ui over the pairs of level l, f + Σ E[s_u] E[t_i] over those of level l or lower)
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.levels import Levelled, level_sums, level_terms, presence_terms
from zipfact.inference.kernels.pairs import Pairs, Shard
from zipfact.inference.kernels.reference import Count, Kernels
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step
from zipfact.inference.updates.hpf import HPFUpdates
from zipfact.models.core.levels import above
from zipfact.models.core.namespace import Array
from zipfact.models.hurdle import Hurdle


class HurdleUpdates(HPFUpdates[Hurdle]):
    start_count = Count.ONE  # since the factors are of presence alone

    def __init__(self, model: Hurdle, kernels: Kernels) -> None:
        super().__init__(model, kernels)
        self._levels: WeakKeyDictionary[Pairs, Array] = WeakKeyDictionary()
        self._within: WeakKeyDictionary[Pairs, float] = WeakKeyDictionary()

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        if not counts.matrix.data.all():
            counts = replace(counts, matrix=counts.matrix.copy())
            counts.matrix.eliminate_zeros()
        return super().shards(counts, n_shards)

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        state, levels = super().start(counts, rng), self.model.levels
        for blocks, n_rows in zip(state, counts.shape, strict=False):
            blocks["size"] = Gamma(np.full(n_rows, 10.0), 10.0)
        # The hazards that give the table's shares of the levels, if every effect is 1.
        members = 1.0 + np.bincount(levels.level(counts.matrix.data), minlength=len(levels.edges))
        state.shared["hazard"] = Gamma(members[1:], members[1:] / np.diff(np.log(members.cumsum())))
        return state

    def _levelled(self, pairs: Pairs, own: Blocks, other: Blocks, shared: Blocks) -> Levelled:
        if pairs not in self._levels:
            self._levels[pairs] = self.model.levels.level(pairs.values)
        hazard, theirs = shared["hazard"], np.column_stack([other["size"].geometric_mean, other["size"].mean])
        upward = above(hazard.mean)
        by_level = np.column_stack([np.append(0, hazard.geometric_mean), np.append(upward[0], upward[:-1])])
        return Levelled(pairs, self._levels[pairs], own["size"].geometric_mean, theirs, by_level)

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        kernels, taste = self.kernels, other["taste"]
        sums = level_sums(kernels, self._levelled(pairs, own, other, shared), with_levels=side == "item")
        return {
            "allocated": kernels.allocate(pairs, own["taste"].geometric_mean, taste.geometric_mean, Count.POSITIVE),
            "reach": kernels.sum_known(pairs, taste.mean, totals["taste"]),
            "size_events": sums.events,
            "size_reach": sums.reach,
            **({"level_events": sums.level_events, "level_reach": sums.level_reach} if side == "item" else {}),
        }

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        (shape,), blocks = self.prior(side, "size_shape"), super().update(side, statistics, own, shared, step)
        return {
            **blocks,
            "size": step("size", Gamma(shape + statistics["size_events"], shape + statistics["size_reach"])),
        }

    def pool(self, statistics: Statistics, own: Blocks, shared: Blocks) -> Statistics:
        if "level_reach" not in statistics:
            return {}
        reach = self.kernels.column_totals(statistics["level_reach"], own["size"].mean)
        return {"events": statistics["level_events"][1:], "reach": reach.cumsum()[1:]}

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        target = Gamma(self.model.hazard_shape + pooled["events"], self.model.hazard_rate + pooled["reach"])
        return {"hazard": step("hazard", target)}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        kernels, (user_taste, item_taste) = self.kernels, (users["taste"], items["taste"])
        if pairs not in self._within:
            self._within[pairs] = float(self.model.levels.log_within(pairs.values).sum())
        reached, reach = level_terms(kernels, self._levelled(pairs, users, items, shared))
        return (
            presence_terms(kernels, pairs, user_taste.geometric_mean, item_taste.geometric_mean)
            - kernels.total_rate(pairs, user_taste.mean, item_taste.mean)
            + reached
            - reach @ users["size"].mean
            + self._within[pairs]
        )

    def divergence(self, side: Side, own: Blocks) -> Array:
        (shape,) = self.prior(side, "size_shape")
        return super().divergence(side, own) + own["size"].divergence_from_gamma(self.kernels, shape, shape)

    def global_divergence(self, shared: Blocks) -> Array:
        return shared["hazard"].divergence_from_gamma(self.kernels, self.model.hazard_shape, self.model.hazard_rate)
