"""Regional. Each factor of the rate has the same update: Gamma(shape + its visits, rate + the rest of the rate, summed).

Sums over all cells go through places: B_rz = Σ_{i in z} p_i v_ir β_i is what place z offers in role r, and
W_uz = g_uc e_uc f_uz is how much user u is there. The users × places products are made a block of users at a time.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.factors import Bernoulli, Beta, Factor, Gamma, Point
from zipfact.inference.kernels.pairs import Pairs, Shard
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, TwoSided
from zipfact.inference.updates.bpf import noisy_gamma
from zipfact.inference.updates.regional_start import searched_start
from zipfact.models.layout import ROLES, Layout
from zipfact.models.namespace import Array
from zipfact.models.regional import Regional


class RegionalUpdates(TwoSided[Regional]):
    needs_search: ClassVar[bool] = True

    layout: Layout  # of the table that `start` was given

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        if self.model.stars:
            counts = replace(counts, matrix=counts.matrix.copy())
            counts.matrix.data -= self.model.offset
        return super().shards(counts, n_shards)

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        """Every factor at its prior's mean, the tastes with noise. The blocks "home" and "row" are fixed inputs."""
        model, n_items = self.model, counts.shape[1]
        layout = self.layout = model.layout(counts)
        sizes, sites = (
            model.site_shapes(counts),
            {"user_home": Point(layout.home), "item_row": Point(np.arange(n_items))},
        )
        for site, (shape, rate) in model.gamma_priors.items():
            is_taste = site in ("user_taste", "item_taste")
            unit = noisy_gamma(rng, *sizes[site]) if is_taste else Gamma(np.ones(sizes[site], self.kernels.dtype), 1.0)
            sites[site] = Gamma(unit.shape, unit.rate * (rate / shape))
        if model.gate:
            sites |= {
                "user_gate": Bernoulli(np.ones(sizes["user_gate"])),
                "gate_chance": Beta(np.ones(len(layout.regions)), 1.0),
            }
        if model.tags:
            sites["tag_taste"].rate = model.factors * np.prod(layout.tags.shape, dtype=float) / layout.tags.nnz
        return State.of(sites)

    def best_start(self, counts: Counts, rng: np.random.Generator) -> State:
        found = searched_start(lambda model: RegionalUpdates(model, self.kernels.plain()), self.model, counts, rng)
        return State.of(self.start(counts, rng).sites() | found.sites())

    def _target(self, site: str, events: Array, reach: Array) -> Gamma:
        shape, rate = self.model.gamma_priors[site]
        return Gamma(shape + events, rate + reach)

    # The parts of the rate

    def _pull(self, items: Blocks, moment: str = "mean") -> Array:
        """p v, shape (n_items, 2)."""
        pull = (
            getattr(items["pull"], moment)
            if "pull" in items
            else self.kernels.cast(np.ones((len(items["row"].value), len(ROLES))))
        )
        return pull * getattr(items["popularity"], moment)[:, None] if "popularity" in items else pull

    def _regional(self, users: Blocks) -> Array:
        """g e, shape (n_users, n_regions)."""
        return users["exposure"].mean * users["gate"].mean if "gate" in users else users["exposure"].mean

    def _presence(self, users: Blocks) -> list[Array]:
        """What `_by_role` takes."""
        return [users["home"].value, self._regional(users), *([users["haunt"].mean] if "haunt" in users else [])]

    def _by_role(self, home: Array, regional: Array, haunt: Array = None) -> tuple[Array, Array]:
        """W where the users are locals and where they are visitors, each of shape (n_users, n_places)."""
        region = self.layout.region_of_place
        there = regional if haunt is None else regional.take(region, axis=1) * haunt
        local = there * (home[:, None] == region)
        return local, there - local

    def _locate(self, side: Side, pairs: Pairs, users: Blocks, items: Blocks) -> tuple[Array, Array, Array, Array]:
        """The user, the item, the place and the role of each pair."""
        user, item = (pairs.rows, pairs.columns) if side == "user" else (pairs.columns, pairs.rows)
        place, region, home = map(
            self.kernels.xp.asarray, (self._place(items), self.layout.region_of_place, users["home"].value)
        )
        return user, item, place[item], (home[user] != region[place[item]]).astype(np.int8)

    def _place(self, items: Blocks) -> Array:
        return self.layout.place[items["row"].value]

    def _there(self, users: Blocks, regional: Array, user: Array, place: Array, moment: str = "mean") -> Array:
        """W at some pairs."""
        there = regional[user, self.kernels.xp.asarray(self.layout.region_of_place)[place]]
        return there * getattr(users["haunt"], moment)[user, place] if "haunt" in users else there

    def _multipliers(self, side: Side, pairs: Pairs, users: Blocks, items: Blocks) -> Array:
        """G[e f p v] at each stored pair, where the gate is open."""
        user, item, place, role = self._locate(side, pairs, users, items)
        there = self._there(users, users["exposure"].geometric_mean, user, place, "geometric_mean")
        return there * self._pull(items, "geometric_mean")[item, role]

    def _tags(self, items: Blocks) -> Pairs:
        return Pairs.of(self.layout.tags[items["row"].value], self.kernels.dtype)

    # The protocol

    def totals(self, side: Side, own: Blocks) -> Statistics:
        """Under "places", shape (2, n_places, K): B of the items, or Σ_u W_uz θ_u of the users."""
        kernels, taste = self.kernels, own["taste"].mean
        if side == "item":
            place, n_places = self._place(own), len(self.layout.places)
            return {
                "places": kernels.xp.stack(
                    [kernels.sum_groups(taste, place, n_places, pull) for pull in self._pull(own).T]
                )
            }

        def demand(taste: Array, *presence: Array) -> Array:
            return kernels.xp.stack([there.T @ taste for there in self._by_role(*presence)])

        totals = {"places": kernels.sum_row_blocks(demand, taste, *self._presence(own), width=len(self.layout.places))}
        if "gate" in own:
            totals["gates"] = kernels.xp.stack(
                [kernels.column_totals(s) for s in (own["gate"].mean, 1 - own["gate"].mean)]
            )
        return totals

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        kernels, (users, items) = self.kernels, (own, other) if side == "user" else (other, own)
        tastes = own["taste"].geometric_mean, other["taste"].geometric_mean
        statistics = {"allocated": kernels.allocate(pairs, *tastes)}
        visits = pairs.values
        if self.model.stars:
            visits = kernels.positive_counts(
                self._multipliers(side, pairs, users, items) * kernels.rates(pairs, *tastes)
            )
            statistics["stars"] = kernels.row_totals(statistics["allocated"])
            statistics["allocated"] = statistics["allocated"] + kernels.allocate(pairs.with_values(visits), *tastes)
            statistics["rated"] = kernels.sum_over(pairs, other["taste"].mean)
        _, _, place, role = self._locate(side, pairs, users, items)
        if side == "item":
            statistics["visits"] = kernels.sum_by_group(pairs, visits, role, len(ROLES))
            return statistics | self._demand(pairs.unknown, users, items, totals)
        region = kernels.xp.asarray(self.layout.region_of_place)[place]
        statistics["visits"] = kernels.sum_by_group(pairs, visits, region, len(self.layout.regions))
        if "haunt" in own:
            statistics["calls"] = kernels.sum_by_group(pairs, visits, place, len(self.layout.places))
        # θ's rate needs the new e and f, so the unknown cells go along. Users' statistics are never added up.
        return statistics | {"offer": kernels.cast(totals["places"]), "hidden": (pairs.unknown, items)}

    def _demand(self, unknown: Pairs | None, users: Blocks, items: Blocks, totals: Statistics) -> Statistics:
        """Σ W θ over each item's known cells, by role: shape (2, n_items, K)."""
        kernels, place = self.kernels, self._place(items)
        statistics = {"demand": kernels.cast(totals["places"]).take(place, axis=1)}
        if unknown is not None:
            user, _, at, role = self._locate("item", unknown, users, items)
            there = self._there(users, self._regional(users), user, at)
            hidden = [kernels.sum_over(unknown, users["taste"].mean, there * (role == one)) for one in (0, 1)]
            statistics["demand"] = kernels.xp.maximum(statistics["demand"] - kernels.xp.stack(hidden), 0)
        if "gates" in totals:
            # Only the items' statistics reach the shared blocks, so each carries a share of its region's gates.
            shares = totals["gates"] / np.bincount(self.layout.region)
            statistics["gates"] = shares.T[self.layout.region_of_place[place]]
        return statistics

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        own, allocated = dict(own), statistics["allocated"]
        reach = (self._update_exposure if side == "user" else self._update_pull)(statistics, own, shared, step)
        if self.model.stars:
            reach = reach + shared["star_scale"].mean * statistics["rated"]
        if side == "item" and self.model.tags:
            tags, tag_taste = self._tags(own), shared["tag_taste"]
            allocated = allocated + self.kernels.allocate(tags, own["taste"].geometric_mean, tag_taste.geometric_mean)
            reach = reach + (tags.degrees > 0)[:, None] * tag_taste.mean.sum(axis=0)
        return own | {"taste": step("taste", self._target(f"{side}_taste", allocated, reach))}

    def _update_exposure(self, statistics: Statistics, users: Blocks, shared: Blocks, step: Step) -> Array:
        """Update g, e and f in `users`, and return θ's reach."""
        kernels, region, n_places = self.kernels, self.layout.region_of_place, len(self.layout.places)
        in_blocks = partial(kernels.map_row_blocks, width=n_places)
        offer, (unknown, items) = statistics["offer"], statistics["hidden"]

        def appeal_of(taste: Array, home: Array) -> Array:
            return kernels.xp.where(home[:, None] == region, taste @ offer[0].T, taste @ offer[1].T)

        regional = appeal = in_blocks(appeal_of, users["taste"].mean, users["home"].value)  # R
        if unknown is not None:
            user, item, place, role = self._locate("user", unknown, users, items)
            pull = self._pull(items)[item, role]
            rates = pull * kernels.rates(unknown, users["taste"].mean, items["taste"].mean)
            regional = appeal = kernels.xp.maximum(appeal - kernels.sum_by_group(unknown, rates, place, n_places), 0)
        if "haunt" in users:
            regional = in_blocks(lambda one, haunt: kernels.sum_runs(one * haunt, region), appeal, users["haunt"].mean)

        if "gate" in users:
            users["gate"] = step("gate", self._gate(statistics["visits"], regional, shared["gate_chance"]))
            # q(e) is e given an open gate. A sampler instead draws e given the gate that it has just drawn.
            regional = regional * users["gate"].value if isinstance(users["gate"], Point) else regional
        users["exposure"] = step("exposure", self._target("user_exposure", statistics["visits"], regional))
        if "haunt" in users:
            there = in_blocks(lambda one, exposure: one * exposure.take(region, axis=1), appeal, self._regional(users))
            users["haunt"] = step("haunt", self._target("user_haunt", statistics["calls"], there))

        def reach_of(*presence: Array) -> Array:
            local, visitor = self._by_role(*presence)
            return local @ offer[0] + visitor @ offer[1]

        reach = in_blocks(reach_of, *self._presence(users))
        if unknown is None:
            return reach
        weights = pull * self._there(users, self._regional(users), user, place)
        return kernels.xp.maximum(reach - kernels.sum_over(unknown, items["taste"].mean, weights), 0)

    def _gate(self, visits: Array, appeal: Array, chance: Beta) -> Bernoulli:
        """With e integrated out, an open gate leaves a region unvisited with probability (1 + R / b_e)^−a_e."""
        xp, (shape, rate) = self.kernels.xp, self.model.gamma_priors["user_exposure"]
        logits = chance.log_mean - chance.log_complement - shape * xp.log1p(appeal / rate)
        return Bernoulli(self.kernels.cast(xp.where(visits > 0, 1, self.kernels.special.expit(logits))))

    def _update_pull(self, statistics: Statistics, items: Blocks, shared: Blocks, step: Step) -> Array:
        """Update p and v in `items`, and return β's reach."""
        kernels, demand, visits = self.kernels, statistics["demand"], statistics["visits"]
        appeal = kernels.xp.einsum("rik,ik->ir", demand, items["taste"].mean)
        if "popularity" in items:
            reach = kernels.row_totals(appeal * items["pull"].mean if "pull" in items else appeal)
            items["popularity"] = step("popularity", self._target("item_popularity", kernels.row_totals(visits), reach))
            appeal = appeal * items["popularity"].mean[:, None]
        if "pull" in items:
            items["pull"] = step("pull", self._target("item_pull", visits, appeal))
        pull = self._pull(items)
        return pull[:, :1] * demand[0] + pull[:, 1:] * demand[1]

    def pool(self, statistics: Statistics, own: Blocks, shared: Blocks) -> Statistics:
        if "row" not in own:
            return {}
        kernels, taste, pooled = self.kernels, own["taste"], {}
        if self.model.tags:
            tags = self.layout.tags[own["row"].value]
            by_tag = Pairs.of(tags.T.tocsr(), kernels.dtype)
            pooled["tagged"] = kernels.allocate(by_tag, shared["tag_taste"].geometric_mean, taste.geometric_mean)
            pooled["described"] = kernels.column_totals((np.diff(tags.indptr) > 0)[:, None] * taste.mean)
        if self.model.stars:
            pooled["stars"] = kernels.column_totals(statistics["stars"][:, None])[0]
            pooled["liking"] = kernels.column_totals(statistics["rated"] * taste.mean).sum()
        if self.model.gate:
            region = self.layout.region_of_place[self._place(own)]
            pooled["gates"] = kernels.sum_groups(statistics["gates"], region, len(self.layout.regions))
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
        kernels, xp = self.kernels, self.kernels.xp
        tastes, means = ((getattr(users["taste"], m), getattr(items["taste"], m)) for m in ("geometric_mean", "mean"))
        multipliers, values = kernels.wide(self._multipliers("user", pairs, users, items)), kernels.wide(pairs.values)
        total = kernels.count_terms(pairs, *tastes)
        if self.model.stars:
            rates, scale = multipliers * kernels.rates(pairs, *tastes), shared["star_scale"]
            total += (rates + xp.log(-xp.expm1(-rates))).sum() + values.sum() * xp.log(
                kernels.wide(scale.geometric_mean)
            )
            total -= scale.mean * kernels.sum_terms(pairs, *means, lambda _, liking: liking)
        else:
            total += kernels.special.xlogy(values, multipliers).sum()

        totals = self.totals("user", users)
        total -= (totals["places"] * self.totals("item", items)["places"]).sum()
        if (unknown := pairs.unknown) is not None:
            user, item, place, role = self._locate("user", unknown, users, items)
            weights = self._there(users, self._regional(users), user, place) * self._pull(items)[item, role]
            total += kernels.wide(weights * kernels.rates(unknown, *means)).sum()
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
        exposure, prior = sites.pop("user_exposure"), self.model.gamma_priors["user_exposure"]
        each = self.kernels.gamma_divergences(exposure.shape, exposure.rate, *prior)
        return self._gamma_divergence(sites) + (own["gate"].mean * each).sum()

    def global_divergence(self, shared: Blocks) -> Array:
        gates = shared["gate_chance"].divergence_from_beta(1.0, 1.0) if self.model.gate else 0.0
        return gates + self._gamma_divergence(shared)

    def _gamma_divergence(self, sites: Blocks) -> Array:
        priors = self.model.gamma_priors.items()
        return sum(sites[site].divergence_from_gamma(self.kernels, *prior) for site, prior in priors if site in sites)

    def objective(self, shards: Sequence[Shard], state: State) -> Array:
        objective = super().objective(shards, state)
        if not self.model.tags:
            return objective
        kernels, tags, taste, tag_taste = (
            self.kernels,
            self._tags(state.items),
            state.items["taste"],
            state.shared["tag_taste"],
        )
        stored = kernels.count_terms(tags, taste.geometric_mean, tag_taste.geometric_mean)
        return objective + stored - kernels.total_rate(tags, (tags.degrees > 0)[:, None] * taste.mean, tag_taste.mean)
