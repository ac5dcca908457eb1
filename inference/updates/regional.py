"""Regional: e_uc ← Gamma(a_e + n_uc, b_e + E[θ_u]·B_c), and BPF's updates with each region's items weighted by e."""

from functools import partial

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.drivers.ascent import settled
from zipfact.inference.factors import Gamma, Point
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step
from zipfact.inference.updates.alignment import matched_orders
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.models.namespace import Array
from zipfact.models.regional import Regional
from zipfact.models.regions import item_regions

_STARTS = 4
_ALIGNMENTS = 2
_SWEEPS_BETWEEN = 80


class RegionalUpdates(BPFUpdates[Regional]):
    n_regions: int

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        region, names = item_regions(counts)
        self.n_regions = len(names)
        state = super().start(counts, rng)
        state.users["exposure"] = Gamma(np.ones((counts.shape[0], len(names))), float(len(names)))
        state.items["region"] = Point(region)
        return state

    def best_start(self, counts: Counts, rng: np.random.Generator) -> State:
        """Each region settles on its own order of the tastes, and only a jump can bring the orders into line."""
        updates = RegionalUpdates(self.model, self.kernels.plain())
        settle = partial(settled, updates, updates.shards(counts), sweeps=_SWEEPS_BETWEEN)

        def one_start() -> tuple[float, State]:
            best = settle(updates.start(counts, rng))
            for _ in range(_ALIGNMENTS):
                if (moved := _aligned(counts, best[1])) is None or (tried := settle(moved))[0] <= best[0]:
                    break
                best = tried
            return best

        self.n_regions = len(item_regions(counts)[1])
        return max((one_start() for _ in range(_STARTS)), key=lambda result: result[0])[1]

    def totals(self, side: Side, own: Blocks) -> Statistics:
        """Shape (n_regions, K): B_c = Σ_{i in c} E[β_i] of the items, or Σ_u E[e_uc] E[θ_u] of the users."""
        taste = np.asarray(own["taste"].mean, dtype=float)
        if side == "user":
            return {"regions": own["exposure"].mean.T @ taste}
        return {"regions": np.stack([np.bincount(own["region"].value, k, self.n_regions) for k in taste.T], axis=1)}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        kernels, unknown = self.kernels, pairs.unknown
        allocated = kernels.allocate(pairs, own["taste"].geometric_mean, other["taste"].geometric_mean)
        if side == "user":
            region = other["region"].value
            visits = kernels.sum_by_group(pairs, pairs.values, region, self.n_regions)  # n
            # θ's rate needs the new e, so the unknown cells go along. Users' statistics are never added up.
            hidden = unknown, other["taste"].mean, region
            return {
                "allocated": allocated,
                "visits": visits,
                "offer": kernels.cast(totals["regions"]),
                "hidden": hidden,
            }
        reach = totals["regions"][own["region"].value]
        if unknown is not None:
            there = other["exposure"].mean[unknown.columns, own["region"].value[unknown.rows]]
            reach = np.maximum(reach - kernels.sum_over(unknown, other["taste"].mean, there), 0)
        return {"allocated": allocated, "reach": reach}

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        if side == "item":
            return {**own, **super().update(side, statistics, own, shared, step)}
        kernels, model, offer = self.kernels, self.model, statistics["offer"]
        unknown, item_taste, region = statistics["hidden"]
        appeal = self._appeal(own["taste"].mean, offer, unknown, item_taste, region)
        exposure = step("exposure", Gamma(model.exposure_shape + statistics["visits"], model.exposure_rate + appeal))
        reach = exposure.mean @ offer
        if unknown is not None:
            there = exposure.mean[unknown.rows, region[unknown.columns]]
            reach = np.maximum(reach - kernels.sum_over(unknown, item_taste, there), 0)
        return {"exposure": exposure, **super().update(side, {**statistics, "reach": reach}, own, shared, step)}

    def _appeal(
        self, user_taste: Array, offer: Array, unknown: Pairs | None, item_taste: Array, region: Array
    ) -> Array:
        """R_uc = Σ θ_u·β_i over the known cells of region c, shape (n_users, n_regions)."""
        appeal = user_taste @ offer.T
        if unknown is None:
            return appeal
        rates = self.kernels.rates(unknown, user_taste, item_taste)
        return np.maximum(appeal - self.kernels.sum_by_group(unknown, rates, region, self.n_regions), 0)

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        kernels, exposure, region = self.kernels, users["exposure"], items["region"].value
        stored = kernels.count_terms(pairs, users["taste"].geometric_mean, items["taste"].geometric_mean)
        there = np.log(exposure.geometric_mean[pairs.rows, region[pairs.columns]].astype(float) + 1e-300)
        offer = self.totals("item", items)["regions"]
        appeal = self._appeal(users["taste"].mean, offer, pairs.unknown, items["taste"].mean, region)
        return stored + pairs.values @ there - (exposure.mean * appeal).sum()

    def divergence(self, side: Side, own: Blocks) -> Array:
        taste = super().divergence(side, own)
        if side == "item":
            return taste
        prior = self.model.exposure_shape, self.model.exposure_rate
        return taste + own["exposure"].divergence_from_gamma(self.kernels, *prior)


def _aligned(counts: Counts, state: State) -> State | None:
    """Reorder each region's item tastes to match the others' and reset the users'. None if nothing would change."""
    region, users, items = state.items["region"].value, state.users["taste"], state.items["taste"]
    orders = matched_orders(counts.matrix, items.mean, region)
    if (orders == np.arange(orders.shape[1])).all():
        return None
    reordered = items.map(lambda parameter: np.take_along_axis(parameter, orders[region], axis=1))
    forgotten = Gamma(np.ones_like(users.mean), 1 / users.mean.mean())
    return State({**state.users, "taste": forgotten}, {**state.items, "taste": reordered}, {})
