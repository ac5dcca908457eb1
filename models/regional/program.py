"""The generative program of `Regional`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from zipfact.counts.table import Counts
from zipfact.models.core.cells import Floats, Sites
from zipfact.models.core.data import CellList, Data, cells_of
from zipfact.models.core.likelihoods import (
    count_terms,
    generate_counts,
    pin,
    presence_terms,
    rates_at,
    safe_log,
    split,
    values_if_present,
)
from zipfact.models.core.namespace import Array, Namespace, bind
from zipfact.models.core.special import expit, logit
from zipfact.models.regional.layout import ROLES, Layout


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


def declare_regional(ppl: Namespace, data: Data, layout: Layout, sites: Mapping[str, Array], offset: float) -> None:
    """The tags and the counts, given the continuous sites. A part is on if its sites are there."""
    if "tag_taste" in sites:
        _declare_tags(ppl, data, layout, sites["item_taste"], sites["tag_taste"])
    met = (_observe if data.wants_likelihood else _generate)(ppl, data, layout, sites)
    if "star_scale" in sites:
        values_if_present(ppl, data, offset, (sites["user_taste"], sites["item_taste"]), sites["star_scale"], met)


def gate_chances(layout: Layout, counts: Counts, sites: Sites) -> Floats:
    """P(g_uc = 1) given the other sites and the counts, shape (n_users, n_regions)."""
    ppl, data = bind("numpyro"), Data(counts, observed=True, augmented=False)
    expected = np.asarray(Visits.of(ppl, layout, sites).by_region(ppl, layout, data))
    return np.where(_visited(data, layout, sites), 1.0, expit(logit(sites["gate_chance"]) - expected))


def _declare_tags(ppl: Namespace, data: Data, layout: Layout, item_taste: Array, tag_taste: Array) -> None:
    """An item with no tags at all is taken as not described, and not as lacking every tag."""
    described = ppl.array(np.diff(layout.tags.indptr)[:, None] > 0)
    if data.wants_likelihood:
        stored = count_terms(ppl, layout.tags.data, rates_at(ppl, cells_of(layout.tags), item_taste, tag_taste))
        ppl.factor("tags", stored - (described * item_taste).sum(0) @ tag_taste.sum(0))
    else:
        pin(ppl, data, "tags", split(ppl, "tag_allocation", item_taste, tag_taste, described), layout.tags.toarray())


def _observe(ppl: Namespace, data: Data, layout: Layout, sites: Mapping[str, Array]) -> None:
    """The visits' likelihood from the stored pairs and one total for each user and region, the gates summed out."""
    visits = Visits.of(ppl, layout, sites)
    rates, blocks = visits.at(ppl, layout, data.stored), -visits.by_region(ppl, layout, data)
    if "gate_chance" in sites:
        opened, shut = safe_log(ppl, sites["gate_chance"]) + blocks, safe_log(ppl, 1 - sites["gate_chance"])
        blocks = ppl.xp.where(ppl.array(_visited(data, layout, sites)) > 0, opened, ppl.xp.logaddexp(opened, shut))
    if "star_scale" in sites:
        ppl.factor("present", presence_terms(ppl, rates) + blocks.sum())
    else:
        ppl.factor("counts", count_terms(ppl, data.values, rates) + blocks.sum())


def _visited(data: Data, layout: Layout, sites: Mapping[str, Array]) -> Array:
    """Where the counts prove the gate open, shape (n_users, n_regions)."""
    visited = np.zeros((data.shape[0], len(layout.regions.names)), dtype=bool)
    proof = (data.values > 0) | ("star_scale" in sites)
    visited[data.stored.rows[proof], layout.regions.of_item[data.stored.columns[proof]]] = True
    return visited


def _generate(ppl: Namespace, data: Data, layout: Layout, sites: Mapping[str, Array]) -> Array:
    """The visits. With stars, it returns which pairs are met."""
    users, items, exposure, pull = Visits.of(ppl, layout, sites)
    away = ppl.array(layout.home[:, None] != layout.regions.of_item)
    scale = ppl.take(exposure.T, layout.places.of_item).T * ((1 - away) * pull[:, 0] + away * pull[:, 1])
    if "gate_chance" in sites:
        gate = ppl.sample(
            "user_gate", ppl.dist.Bernoulli(probs=sites["gate_chance"]), tuple(sites["user_exposure"].shape)
        )
        scale = scale * ppl.take(gate.T, layout.regions.of_item).T
    if "star_scale" not in sites:
        generate_counts(ppl, data, users, items, scale)
        return None
    met = ppl.array(split(ppl, "presence_allocation", users, items, scale * ppl.array(data.known())) > 0)
    pin(ppl, data, "present", met, data.present())
    return met
