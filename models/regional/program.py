"""The generative program of `Regional`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import expit, logit

from zipfact.counts.table import Counts
from zipfact.models.core.cells import Floats, Sites
from zipfact.models.core.data import CellList, Data, cells_of
from zipfact.models.core.likelihoods import count_terms, generate_counts, pin, rates_at, safe_log, split
from zipfact.models.core.namespace import Array, Namespace, bind
from zipfact.models.regional.layout import ROLES, Layout

if TYPE_CHECKING:
    from zipfact.models.regional.model import Regional


class Visits(NamedTuple):
    """The factors of the rate of visits, but for the gate."""

    user_taste: Array  # (n_users, K)
    item_taste: Array  # (n_items, K)
    exposure: Array  # e h f, shape (n_users, n_places)
    pull: Array  # p v, shape (n_items, 2)

    @classmethod
    def of(cls, ppl: Namespace, layout: Layout, sites: Mapping[str, Array]) -> "Visits":
        exposure = sites["user_exposure"]
        for level in layout.levels[1:]:
            exposure = ppl.take(exposure.T, level.parent).T * sites[f"user_{level.block}"]
        pull = ppl.array(np.ones((len(layout.places.of_item), len(ROLES)))) * sites.get("item_pull", 1.0)
        if "item_popularity" in sites:
            pull = pull * sites["item_popularity"][:, None]
        return cls(sites["user_taste"], sites["item_taste"], exposure, pull)

    def at(self, ppl: Namespace, layout: Layout, cells: CellList) -> Array:
        there = ppl.take(
            self.exposure.reshape(-1), cells.rows * len(layout.places.names) + layout.places.of_item[cells.columns]
        )
        pull = ppl.take(
            self.pull.reshape(-1),
            2 * cells.columns + (layout.home[cells.rows] != layout.regions.of_item[cells.columns]),
        )
        return there * pull * rates_at(ppl, cells, self.user_taste, self.item_taste)

    def by_region(self, ppl: Namespace, layout: Layout, data: Data) -> Array:
        """Summed over each user's known cells in each region, shape (n_users, n_regions)."""
        n_users, n_regions = data.shape[0], len(layout.regions.names)
        local, visitor = (
            self.user_taste
            @ ppl.sum_groups(pull[:, None] * self.item_taste, layout.places.of_item, len(layout.places.names)).T
            for pull in self.pull.T
        )
        away = ppl.array(layout.home[:, None] != layout.region_of_place)
        by_place = self.exposure * ((1 - away) * local + away * visitor)
        totals = ppl.sum_groups(by_place.T, layout.region_of_place, n_regions).T
        if not data.counts.unknown.nnz:
            return totals
        blocks = data.unknown.rows * n_regions + layout.regions.of_item[data.unknown.columns]
        hidden = ppl.sum_groups(self.at(ppl, layout, data.unknown), blocks, n_users * n_regions)
        return totals - hidden.reshape(n_users, n_regions)


def declare_regional(model: "Regional", layout: Layout, ppl: Namespace, data: Data) -> None:
    shapes = model.site_shapes(data.counts)
    sites = {site: ppl.gamma(site, *prior, shapes[site]) for site, prior in model.gamma_priors.items()}
    chance = ppl.beta("gate_chance", 1.0, 1.0, shapes["gate_chance"]) if model.gate else None
    if model.tags:
        _declare_tags(layout, ppl, data, sites["item_taste"], sites["tag_taste"])
    counts = _observe if data.wants_likelihood else _generate
    counts(model, layout, ppl, data, Visits.of(ppl, layout, sites), chance, sites.get("star_scale"))


def gate_chances(model: "Regional", layout: Layout, counts: Counts, sites: Sites) -> Floats:
    """P(g_uc = 1) given the other sites and the counts, shape (n_users, n_regions)."""
    ppl, data = bind("numpyro"), Data(counts, observed=True, augmented=False)
    expected = np.asarray(Visits.of(ppl, layout, sites).by_region(ppl, layout, data))
    return np.where(_visited(model, layout, data), 1.0, expit(logit(sites["gate_chance"]) - expected))


def _declare_tags(layout: Layout, ppl: Namespace, data: Data, item_taste: Array, tag_taste: Array) -> None:
    """An item with no tags at all is taken as not described, and not as lacking every tag."""
    described = ppl.array(np.diff(layout.tags.indptr)[:, None] > 0)
    if data.wants_likelihood:
        stored = count_terms(ppl, layout.tags.data, rates_at(ppl, cells_of(layout.tags), item_taste, tag_taste))
        ppl.factor("tags", stored - (described * item_taste).sum(0) @ tag_taste.sum(0))
    else:
        pin(ppl, data, "tags", split(ppl, "tag_allocation", item_taste, tag_taste, described), layout.tags.toarray())


def _observe(
    model: "Regional", layout: Layout, ppl: Namespace, data: Data, visits: Visits, chance: Array, star_scale: Array
) -> None:
    """The likelihood from the stored pairs and one total for each user and region, with the gates summed out."""
    rates, blocks = visits.at(ppl, layout, data.stored), -visits.by_region(ppl, layout, data)
    if model.gate:
        opened = safe_log(ppl, chance) + blocks
        visited = ppl.array(_visited(model, layout, data)) > 0
        blocks = ppl.xp.where(visited, opened, ppl.xp.logaddexp(opened, safe_log(ppl, 1 - chance)))
    if model.stars:
        ppl.factor("present", (rates + ppl.xp.log(-ppl.xp.expm1(-rates))).sum() + blocks.sum())
        liking = star_scale * rates_at(ppl, data.stored, visits.user_taste, visits.item_taste)
        ppl.factor("counts", count_terms(ppl, data.values - model.offset, liking) - liking.sum())
    else:
        ppl.factor("counts", count_terms(ppl, data.values, rates) + blocks.sum())


def _visited(model: "Regional", layout: Layout, data: Data) -> Array:
    """Where the counts prove the gate open, shape (n_users, n_regions)."""
    visited = np.zeros((data.shape[0], len(layout.regions.names)), dtype=bool)
    proof = (data.values > 0) | bool(model.stars)
    visited[data.stored.rows[proof], layout.regions.of_item[data.stored.columns[proof]]] = True
    return visited


def _generate(
    model: "Regional", layout: Layout, ppl: Namespace, data: Data, visits: Visits, chance: Array, star_scale: Array
) -> None:
    away = ppl.array(layout.home[:, None] != layout.regions.of_item)
    scale = ppl.take(visits.exposure.T, layout.places.of_item).T * (
        (1 - away) * visits.pull[:, 0] + away * visits.pull[:, 1]
    )
    if model.gate:
        gate = ppl.sample("user_gate", ppl.dist.Bernoulli(probs=chance), (data.shape[0], len(layout.regions.names)))
        scale = scale * ppl.take(gate.T, layout.regions.of_item).T
    tastes = visits.user_taste, visits.item_taste
    if not model.stars:
        generate_counts(ppl, data, *tastes, scale)
        return
    met = ppl.array(split(ppl, "presence_allocation", *tastes, scale * ppl.array(data.known())) > 0)
    pin(ppl, data, "present", met, data.present())
    present = ppl.array(data.present()) if data.observed else met
    excess = split(ppl, "allocation", *tastes, star_scale * present)
    pin(ppl, data, "counts", present * (model.offset + excess), data.counts.matrix.toarray())
