"""GR-ZIPF. Presence is a Poisson factorization too, on the columns (α θ, ξ) and (η β, ζ), so BPF's kernels serve."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.pairs import Pairs, Shard
from zipfact.inference.kernels.reference import Count
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, Trials, TwoSided
from zipfact.inference.updates.bpf import noisy_gamma
from zipfact.inference.updates.spectral import spectral_start
from zipfact.models.core.namespace import Array
from zipfact.models.gr_zipf import GRZIPF

_PRIORS = {
    "taste": ("shape", "rate"),
    "weight": ("weight_shape", "weight_rate"),
    "community": ("community_shape", "community_rate"),
}


class GRZIPFUpdates(TwoSided[GRZIPF]):
    takes_tiles: ClassVar[bool] = True
    overshot_sites = ("user_taste", "item_taste", "user_community", "item_community")
    anneals: ClassVar[bool] = True

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        excess = counts.matrix.copy()
        excess.data -= self.model.offset
        return super().shards(replace(counts, matrix=excess), n_shards)

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        def one_side(side: Side, n_rows: int) -> Blocks:
            """At the priors' means, so that neither term of the presence rate begins with all of the pairs."""
            taste, (shape, rate), community = (self.prior(side, *settings) for settings in _PRIORS.values())
            return {
                "taste": noisy_gamma(rng, n_rows, self.model.factors, taste[0] / taste[1]),
                "weight": Gamma(np.full(n_rows, float(shape)), rate),
                "community": noisy_gamma(rng, n_rows, self.model.communities, community[0] / community[1]),
            }

        return State(one_side("user", counts.shape[0]), one_side("item", counts.shape[1]), {})

    def best_start(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        return spectral_start(self, counts, rng, trials)

    def _presence(self, blocks: Blocks, moment: str) -> Array:
        """(α θ, ξ) or (η β, ζ), shape (n_rows, K + K'), from the "mean" or the "geometric_mean" of each."""
        taste, weight, community = (getattr(blocks[name], moment) for name in _PRIORS)
        return self.kernels.join_scaled(weight[:, None], taste, community)

    def totals(self, side: Side, own: Blocks) -> Statistics:
        taste, weight, community = (own[name].mean for name in _PRIORS)
        totals = self.kernels.column_totals(taste, weight), self.kernels.column_totals(community)
        return {"presence": self.kernels.xp.concatenate(totals)}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        kernels = self.kernels
        count = Count.ONE if self.model.link == "poisson" else Count.POSITIVE
        presence = self._presence(own, "geometric_mean"), self._presence(other, "geometric_mean")
        means = None if pairs.unknown is None else self._presence(other, "mean")
        return {
            "allocated": kernels.allocate(pairs, own["taste"].geometric_mean, other["taste"].geometric_mean),  # X
            "meetings": kernels.allocate(pairs, *presence, count),  # (T, Y)
            "stored_reach": kernels.sum_over(pairs, other["taste"].mean),
            "reach": kernels.sum_known(pairs, means, totals["presence"]),  # (D, Σ E[ζ])
        }

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        kernels, xp = self.kernels, self.kernels.xp
        by_taste, by_community = xp.split(statistics["meetings"], [self.model.factors], axis=-1)
        taste_reach, community_reach = xp.split(statistics["reach"], [self.model.factors], axis=-1)

        def take(name: str, events: Array, reach: Array) -> Array:
            shape, rate = self.prior(side, *_PRIORS[name])
            return step(name, Gamma(shape + events, rate + reach))

        shape, rate = self.prior(side, *_PRIORS["taste"])
        shapes = kernels.add_scaled(shape, statistics["allocated"], 1, statistics["meetings"])  # its first columns
        rates = kernels.add_scaled(rate, statistics["stored_reach"], own["weight"].mean[:, None], taste_reach)
        taste = step("taste", Gamma(shapes, rates))
        weight = take("weight", kernels.row_totals(by_taste), xp.einsum("...k,...k->...", taste.mean, taste_reach))
        return {"taste": taste, "weight": weight, "community": take("community", by_community, community_reach)}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        kernels, xp = self.kernels, self.kernels.xp

        def present(_: Array, rates: Array) -> Array:
            return xp.log(rates) if self.model.link == "poisson" else rates + xp.log(-xp.expm1(-rates))

        presence = self._presence(users, "geometric_mean"), self._presence(items, "geometric_mean")
        return (
            kernels.count_terms(pairs, users["taste"].geometric_mean, items["taste"].geometric_mean)
            - kernels.sum_terms(pairs, users["taste"].mean, items["taste"].mean, lambda _, rates: rates)
            + kernels.sum_terms(pairs, *presence, present)
            - kernels.total_rate(pairs, self._presence(users, "mean"), self._presence(items, "mean"))
        )

    def divergence(self, side: Side, own: Blocks) -> Array:
        priors = {name: self.prior(side, *settings) for name, settings in _PRIORS.items()}
        return sum(own[name].divergence_from_gamma(self.kernels, *prior) for name, prior in priors.items())
