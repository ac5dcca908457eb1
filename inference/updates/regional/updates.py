"""Regional. Each factor of the rate becomes Gamma(shape + its visits, rate + the rest of the rate, summed)."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs, Shard
from zipfact.inference.posterior.families import Bernoulli, Beta, Factor, Gamma, Point
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, Trials, TwoSided
from zipfact.inference.updates.bpf import noisy_gamma
from zipfact.inference.updates.regional.compiled_rates import CompiledRates
from zipfact.inference.updates.regional.rates import Rates
from zipfact.inference.updates.regional.start import searched_start
from zipfact.models.core.namespace import Array
from zipfact.models.regional.model import Regional


class RegionalUpdates(TwoSided[Regional]):
    needs_search: ClassVar[bool] = True
    takes_tiles: ClassVar[bool] = True
    overshot_sites = ("user_taste", "item_taste")
    sweeps: ClassVar[int] = 200  # each costs users × neighbourhoods
    tolerance: ClassVar[float] = 1e-4  # the search has done most of the climb, so it is the lists that decide

    rates: Rates  # over the layout of the table that `start` was given

    @cached_property
    def priors(self) -> dict[str, tuple[float, float]]:
        return self.model.gamma_priors

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        if self.model.stars:
            counts = replace(counts, matrix=counts.matrix.copy())
            counts.matrix.data -= self.model.offset
        return super().shards(counts, n_shards)

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        """Every factor at its prior's mean, the latent factors with noise."""
        model, layout, sizes = self.model, self.model.layout(counts), self.model.site_shapes(counts)
        self.rates = (CompiledRates if isinstance(self.kernels, CompiledKernels) else Rates)(layout, self.kernels)
        self._all_tags = self._tags_at(np.arange(counts.shape[1]))
        sites: Blocks = {"user_home": Point(layout.home), "item_row": Point(np.arange(counts.shape[1]))}
        for site, (shape, rate) in model.gamma_priors.items():
            is_taste = site in ("user_taste", "item_taste")
            unit = noisy_gamma(rng, *sizes[site]) if is_taste else Gamma(np.ones(sizes[site], self.kernels.dtype), 1.0)
            sites[site] = Gamma(unit.shape, unit.rate * (rate / shape))
        if model.gate:
            sites["user_gate"] = Bernoulli(np.ones(sizes["user_gate"], self.kernels.dtype))
            sites["gate_chance"] = Beta(np.ones(sizes["gate_chance"]), 1.0)
        if model.tags:
            sites["tag_taste"].rate = model.factors * np.prod(layout.tags.shape, dtype=float) / layout.tags.sum()
        return State.of(sites)

    def best_start(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        coarse = RegionalUpdates(replace(self.model, districts=False, neighbourhoods=False), self.kernels.plain())
        coarse.overshoot = self.overshoot
        found = searched_start(coarse, counts, rng, trials)
        return State.of(self.start(counts, rng).sites() | found.sites())

    def _target(self, site: str, events: Array, reach: Array) -> Gamma:
        shape, rate = self.priors[site]
        return Gamma(self.kernels.add(shape, events), self.kernels.add(rate, reach))

    def totals(self, side: Side, own: Blocks) -> Statistics:
        if side == "item":
            return {"places": self.rates.offer(own)}
        totals = {"places": self.rates.demand(own)}
        if "gate" in own:
            opened = own["gate"].mean
            totals["gates"] = self.kernels.xp.stack([self.kernels.column_totals(part) for part in (opened, 1 - opened)])
        return totals

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        kernels, (users, items) = self.kernels, (own, other) if side == "user" else (other, own)
        tastes = own["taste"].geometric_mean, other["taste"].geometric_mean
        visits, statistics = pairs.values, {"allocated": kernels.allocate(pairs, *tastes)}
        if self.model.stars:
            multipliers = self.rates.multipliers(side, pairs, users, items)
            visits = kernels.positive_counts(multipliers * kernels.rates(pairs, *tastes))
            statistics["stars"] = kernels.row_totals(statistics["allocated"])
            statistics["allocated"] += kernels.allocate(replace(pairs, values=visits), *tastes)
            statistics["rated"] = kernels.sum_over(pairs, other["taste"].mean)
        if side == "item":
            statistics["visits"] = self.rates.visits_by_role(pairs, visits, users, items)
            return statistics | self._demand(pairs.unknown, users, items, totals)
        # θ's rate needs the new exposures, so the cells go along. Users' statistics are never added up.
        return statistics | {"offer": kernels.cast(totals["places"]), "cells": (pairs, visits, items)}

    def _demand(self, unknown: Pairs | None, users: Blocks, items: Blocks, totals: Statistics) -> Statistics:
        """Σ W θ over each item's known cells, by role: shape (2, n_items, K)."""
        kernels, rates, layout = self.kernels, self.rates, self.rates.layout
        demand = kernels.cast(totals["places"]).take(rates.areas(items, layout.places), axis=1)
        if unknown is not None:
            cells = rates.locate("item", unknown, users, items)
            there = rates.presence_at(cells, rates.exposures(users))
            hidden = [kernels.sum_over(unknown, users["taste"].mean, there * (cells.role == role)) for role in (0, 1)]
            demand = kernels.xp.maximum(demand - kernels.xp.stack(hidden), 0)
        if "gates" not in totals:
            return {"demand": demand}
        # Only the items' statistics reach the shared blocks, so each carries a share of its region's gates.
        shares = totals["gates"] / np.bincount(layout.regions.of_item)
        return {"demand": demand, "gates": shares.T[rates.areas(items, layout.regions)]}

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        own, allocated = dict(own), statistics["allocated"]
        reach = (self._update_exposures if side == "user" else self._update_pull)(statistics, own, shared, step)
        if self.model.stars:
            reach = reach + shared["star_scale"].mean * statistics["rated"]
        if side == "item" and self.model.tags:
            (tags, _, described), tag_taste = self._tags(own), shared["tag_taste"]
            allocated = allocated + self.kernels.allocate(tags, own["taste"].geometric_mean, tag_taste.geometric_mean)
            reach = reach + described * tag_taste.mean.sum(axis=0)
        return own | {"taste": step("taste", self._target(f"{side}_taste", allocated, reach))}

    def _update_exposures(self, statistics: Statistics, users: Blocks, shared: Blocks, step: Step) -> Array:
        """Update the gate and each level in `users`, from the regions down, and return θ's reach."""
        kernels, rates, (regions, *finer) = self.kernels, self.rates, self.rates.layout.levels
        offer, (pairs, visits, items) = statistics["offer"], statistics["cells"]
        appeals = [rates.appeal(users, offer)]
        if (unknown := pairs.unknown) is not None:
            cells = rates.locate("user", unknown, users, items)
            pull = rates.pull(items)[cells.item, cells.role]
            hidden = pull * kernels.rates(unknown, users["taste"].mean, items["taste"].mean)
            hidden = rates.visits_by_area(unknown, hidden, items, rates.layout.places)
            appeals = [kernels.xp.maximum(appeals[0] - hidden, 0)]
        for level in reversed(finer):
            appeals.append(rates.summed_up(level, appeals[-1], users[level.block].mean))

        appeal, by_region = appeals.pop(), rates.visits_by_area(pairs, visits, items, regions)
        if "gate" in users:
            users["gate"] = step("gate", self._gate(by_region, appeal, shared["gate_chance"]))
            # q(e) is e given an open gate. A sampler instead draws e given the gate that it has just drawn.
            appeal = appeal * users["gate"].value if isinstance(users["gate"], Point) else appeal
        users["exposure"] = step("exposure", self._target("user_exposure", by_region, appeal))
        above = rates.exposures(users)[0]
        for level in finer:
            shape, rate = self.priors[f"user_{level.block}"]
            shape = rates.visits_by_area(pairs, visits, items, level, shape)
            users[level.block] = step(level.block, Gamma(shape, rates.handed_down(level, above, appeals.pop(), rate)))
            if appeals:
                above = rates.handed_down(level, above, users[level.block].mean)

        reach = rates.reach(users, offer)
        if unknown is None:
            return reach
        weights = pull * rates.presence_at(cells, rates.exposures(users))
        return kernels.xp.maximum(reach - kernels.sum_over(unknown, items["taste"].mean, weights), 0)

    def _gate(self, visits: Array, appeal: Array, chance: Beta) -> Bernoulli:
        """With e integrated out, an open gate leaves a region unvisited with probability (1 + R / b_e)^−a_e."""
        xp, (shape, rate) = self.kernels.xp, self.priors["user_exposure"]
        logits = chance.log_mean - chance.log_complement - shape * xp.log1p(appeal / rate)
        return Bernoulli(self.kernels.cast(xp.where(visits > 0, 1, self.kernels.special.expit(logits))))

    def _update_pull(self, statistics: Statistics, items: Blocks, shared: Blocks, step: Step) -> Array:
        """Update p and v in `items`, and return β's reach."""
        kernels, demand, visits = self.kernels, statistics["demand"], statistics["visits"]
        appeal = kernels.xp.einsum("rik,ik->ir", demand, items["taste"].mean)
        if "popularity" in items:
            totals = map(kernels.row_totals, (visits, appeal * items["pull"].mean if "pull" in items else appeal))
            items["popularity"] = step("popularity", self._target("item_popularity", *totals))
            appeal = appeal * items["popularity"].mean[:, None]
        if "pull" in items:
            items["pull"] = step("pull", self._target("item_pull", visits, appeal))
        return kernels.xp.einsum("rik,ir->ik", demand, self.rates.pull(items))

    def _tags(self, items: Blocks) -> tuple[Pairs, Pairs, Array]:
        """These items' tags by item and by tag, and whether each item has any, shape (n_items, 1)."""
        rows = items["row"].value
        return self._all_tags if np.array_equal(rows, np.arange(self._all_tags[0].n_rows)) else self._tags_at(rows)

    def _tags_at(self, rows: Array) -> tuple[Pairs, Pairs, Array]:
        tags, dtype = self.rates.layout.tags[rows], self.kernels.dtype
        return Pairs.of(tags, dtype), Pairs.of(tags.T.tocsr(), dtype), np.diff(tags.indptr)[:, None] > 0

    def pool(self, statistics: Statistics, own: Blocks, shared: Blocks) -> Statistics:
        if "row" not in own:
            return {}
        kernels, taste, regions, pooled = self.kernels, own["taste"], self.rates.layout.regions, {}
        if self.model.tags:
            _, by_tag, described = self._tags(own)
            pooled["tagged"] = kernels.allocate(by_tag, shared["tag_taste"].geometric_mean, taste.geometric_mean)
            pooled["described"] = kernels.column_totals(described * taste.mean)
        if self.model.stars:
            pooled["stars"] = kernels.wide(statistics["stars"]).sum()
            pooled["liking"] = kernels.column_totals(statistics["rated"] * taste.mean).sum()
        if self.model.gate:
            pooled["gates"] = kernels.sum_groups(
                statistics["gates"], self.rates.areas(own, regions), len(regions.names)
            )
        return pooled

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        targets: dict[str, Factor] = {}
        if self.model.tags:
            targets["tag_taste"] = self._target("tag_taste", pooled["tagged"], pooled["described"])
        if self.model.stars:
            targets["star_scale"] = self._target("star_scale", pooled["stars"], pooled["liking"])
        if self.model.gate:
            targets["gate_chance"] = Beta(*(1 + pooled["gates"].T))
        return {site: step(site, target) for site, target in targets.items()}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        kernels, xp, rates = self.kernels, self.kernels.xp, self.rates
        tastes, means = ((getattr(users["taste"], m), getattr(items["taste"], m)) for m in ("geometric_mean", "mean"))
        multipliers = kernels.wide(rates.multipliers("user", pairs, users, items))
        total, values = kernels.count_terms(pairs, *tastes), kernels.wide(pairs.values)
        if self.model.stars:
            visits, scale = multipliers * kernels.rates(pairs, *tastes), shared["star_scale"]
            total += (visits + xp.log(-xp.expm1(-visits))).sum()
            total += values.sum() * xp.log(kernels.wide(scale.geometric_mean))
            total -= scale.mean * kernels.sum_terms(pairs, *means, lambda _, liking: liking)
        else:
            total += kernels.special.xlogy(values, multipliers).sum()

        totals = self.totals("user", users)
        total -= (totals["places"] * rates.offer(items)).sum()
        if pairs.unknown is not None:
            cells = rates.locate("user", pairs.unknown, users, items)
            weights = rates.presence_at(cells, rates.exposures(users)) * rates.pull(items)[cells.item, cells.role]
            total += kernels.wide(weights * kernels.rates(pairs.unknown, *means)).sum()
        if "gate" in users:
            chance, opened = shared["gate_chance"], kernels.wide(users["gate"].mean)
            total += totals["gates"][0] @ chance.log_mean + totals["gates"][1] @ chance.log_complement
            total += (kernels.special.entr(opened) + kernels.special.entr(1 - opened)).sum()
        return total

    def divergence(self, side: Side, own: Blocks) -> Array:
        sites = {f"{side}_{name}": block for name, block in own.items()}
        if not isinstance(own.get("gate"), Bernoulli):
            return self._gamma_divergence(sites)
        # Behind a shut gate, e keeps its prior.
        exposure, prior = sites.pop("user_exposure"), self.priors["user_exposure"]
        each = self.kernels.gamma_divergences(exposure.shape, exposure.rate, *prior)
        return self._gamma_divergence(sites) + (own["gate"].mean * each).sum()

    def global_divergence(self, shared: Blocks) -> Array:
        gates = shared["gate_chance"].divergence_from_beta(1.0, 1.0) if self.model.gate else 0.0
        return gates + self._gamma_divergence(shared)

    def _gamma_divergence(self, sites: Blocks) -> Array:
        exposures, total = [f"user_{level.block}" for level in self.rates.layout.levels], 0.0
        for site, prior in self.priors.items():
            if block := sites.get(site):
                is_exposure = site in exposures
                total += (
                    self.rates.divergence(block, *prior)
                    if is_exposure
                    else block.divergence_from_gamma(self.kernels, *prior)
                )
        return total

    def shared_terms(self, items: Blocks, shared: Blocks) -> Array:
        objective = super().shared_terms(items, shared)
        if not self.model.tags:
            return objective
        (tags, _, described), taste, tag_taste = self._tags(items), items["taste"], shared["tag_taste"]
        stored = self.kernels.count_terms(tags, taste.geometric_mean, tag_taste.geometric_mean)
        return objective + stored - self.kernels.total_rate(tags, described * taste.mean, tag_taste.mean)
