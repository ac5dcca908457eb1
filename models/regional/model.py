"""Regional: where a user is, times how an item draws, times their latent factors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.table import Counts, Positions
from zipfact.counts.tags import item_tags
from zipfact.errors import InputError, listing, require_whole
from zipfact.models.core.base import FactorModel, Model
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.namespace import Namespace
from zipfact.models.core.observations import Hurdle, Poisson
from zipfact.models.gr_zipf import offset_for
from zipfact.models.regional.layout import ROLES, Layout
from zipfact.models.regional.places import has, with_areas, with_found_regions
from zipfact.models.regional.program import declare_regional, gate_chances
from zipfact.models.regional.regions import (
    item_regions,
    noting_homes,
    regional_pairs,
    separate_groups,
    user_homes,
    with_homes,
)

# The settings that leave only r_ui ~ Poisson(e_uc θ_u·β_i).
PLAIN: Mapping[str, Any] = dict.fromkeys(
    ("gate", "districts", "neighbourhoods", "popularity", "visitors", "tags", "stars"), False
)
# Neighbourhoods that are found grow beyond `neighbourhood_size` to keep users × neighbourhoods near this.
MAX_NEIGHBOURHOOD_CELLS = 10_000_000
_NEIGHBOURHOODS_A_DISTRICT = 8
_MAX_DEFAULT_FACTORS = 20
_SIMULATED_REGIONS = 4
# Pyro runs the program at every step, and serving asks for the inputs at every call.
_LAYOUTS: WeakKeyDictionary[Counts, dict[object, Layout]] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Regional(FactorModel):
    """r_ui ~ Poisson(g_uc e_uc h_ud f_uz p_i v_i,role θ_u·β_i), for an item in region c, district d, neighbourhood z.

    A part that is None switches on where the data allows. Priors named by a shape alone have a mean of 1.

    Attributes:
        factors: by default the square root of the number of items in a typical item's region, up to 20.
        gate: g, whether the user is in the region at all.
        districts, neighbourhoods: h and f, how much the user frequents each. They need coordinates, or their columns.
        popularity: p.
        visitors: v, the item's pull on locals and on visitors.
        tags: tag_it ~ Poisson(β_i·τ_t), which ties the latent factors together across regions.
        affinity: with tags, a step after the fit learns each user's liking for single tags, if that predicts the pairs
            better. It is a further term of the quantity "taste" in recommendations and predictions.
        stars: the rate above only sets whether a pair is present; its value is `value_offset` + Poisson(ν θ_u·β_i).
        user_shape: by default the square root of `factors` / 20, up to 1.
        user_rate: by default such that a user's θ sums to 1.
        item_shape, item_rate: by default both 0.5 with tags. Where the counts alone must say what an item is, they rise
            with `factors` from 0.8 to 1.3.
        tag_weight: how many visits' worth of evidence a tag is.
        exposure_rate: by default such that the prior expects as many visits as there are.
        neighbourhood_size: the most items in a neighbourhood that is found from coordinates.
    """

    name: ClassVar[str] = "regional"
    quantities: ClassVar[tuple[str, ...]] = (*FactorModel.quantities, "exposure")
    conditional_on: ClassVar[Mapping[str, str]] = {"user_exposure": "user_gate"}

    factors: int = None  # type: ignore[assignment]  # until `for_counts`
    gate: bool = False
    districts: bool | None = None
    neighbourhoods: bool | None = None
    popularity: bool = True
    visitors: bool = True
    tags: bool | None = None
    affinity: bool = True
    stars: bool | None = None
    user_shape: float | None = None
    user_rate: float | None = None
    item_shape: float | None = None
    item_rate: float | None = None
    exposure_shape: float = 0.05
    exposure_rate: float | None = None
    district_shape: float = 3.0
    neighbourhood_shape: float = 2.0
    popularity_shape: float = 2.0
    pull_shape: float = 4.0
    tag_shape: float = 0.5
    tag_weight: int = 2
    neighbourhood_size: int = 20
    value_offset: float | None = None

    def __post_init__(self) -> None:
        if self.factors is not None:
            super().__post_init__()
        self._require_positive(*(name for name in vars(self) if name.endswith(("_shape", "_rate"))))
        require_whole("tag_weight", self.tag_weight)
        require_whole("neighbourhood_size", self.neighbourhood_size)
        if self.value_offset != 0:
            self._require_positive("value_offset")
        for part in (*PLAIN, "affinity"):
            if not isinstance(getattr(self, part), bool | None):
                raise InputError(f"{part} must be True or False, not {getattr(self, part)!r}.")

    @property
    def offset(self) -> float:
        return 1.0 if self.value_offset is None else float(self.value_offset)

    @property
    def simulated_kind(self) -> Any:  # type: ignore[override]
        return "ratings" if self.stars else "counts"

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        parts: dict[str, dict[str, tuple[str, ...]]] = {
            "gate": {"user_gate": ("user", "region"), "gate_chance": ("region",)},  # g, p_c
            "districts": {"user_district": ("user", "district")},  # h
            "neighbourhoods": {"user_neighbourhood": ("user", "neighbourhood")},  # f
            "popularity": {"item_popularity": ("item",)},  # p
            "visitors": {"item_pull": ("item", "role")},  # v
            "tags": {"tag_taste": ("tag", "factor")},  # τ
            "stars": {"star_scale": ()},  # ν
        }
        chosen = {site: axes for part, sites in parts.items() if getattr(self, part) for site, axes in sites.items()}
        return {**super().sites, "user_exposure": ("user", "region"), **chosen}

    @property
    def gamma_priors(self) -> dict[str, tuple[Any, Any]]:
        """The shape and the rate for each site but those of the gate."""
        priors = {
            "user_taste": (self.user_shape, self.user_rate),
            "item_taste": (self.item_shape, self.item_rate),
            "user_exposure": (self.exposure_shape, self.exposure_rate),
            "user_district": (self.district_shape,) * 2,
            "user_neighbourhood": (self.neighbourhood_shape,) * 2,
            "item_popularity": (self.popularity_shape,) * 2,
            "item_pull": (self.pull_shape,) * 2,
            "tag_taste": (self.tag_shape,) * 2,
            "star_scale": (1.0, 1.0),
        }
        sites = self.sites
        return {site: prior for site, prior in priors.items() if site in sites}

    @property
    def finer_levels(self) -> tuple[str, ...]:
        return tuple(axis for axis in ("district", "neighbourhood") if getattr(self, f"{axis}s"))

    @property
    def _layout_key(self) -> tuple[tuple[str, ...], int]:
        return self.finer_levels, self.tag_weight if self.tags else 0

    def layout(self, counts: Counts) -> Layout:
        known, key = _LAYOUTS.setdefault(counts, {}), self._layout_key
        if key not in known:
            is_placed = all(has(counts, axis) for axis in ("region", *self.finer_levels))
            known[key] = Layout.of(counts if is_placed else self.completed(counts), *key)
        return known[key]

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        layout = self.layout(counts)
        labels = {**{level.axis: level.names for level in layout.levels}, "role": ROLES, "tag": layout.tag_names}
        used = {axis for axes in self.sites.values() for axis in axes}
        return {**super().axes(counts), **{axis: names for axis, names in labels.items() if axis in used}}

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        layout = self.layout(counts)
        return {"user_home": layout.home, **{f"item_{level.axis}": level.of_item for level in layout.levels}}

    def blank_table(self, users: int, items: int) -> Counts:
        blank, turn = super().blank_table(users, items), np.arange(items)
        regions = np.array([f"region-{item % _SIMULATED_REGIONS}" for item in turn], dtype=object)
        attributes = {"region": regions}
        for axis, run in zip(self.finer_levels, (2, 1)[-len(self.finer_levels) :], strict=False):
            attributes[axis] = np.where(turn // (run * _SIMULATED_REGIONS) % 2, "north", "south")
        if self.tags:
            attributes["tags"] = np.array(["a", "b", "a|c"])[turn % 3]
        homes = pd.DataFrame({"home": regions[np.arange(users) % min(items, _SIMULATED_REGIONS)]}, index=blank.users)
        return replace(blank, item_attributes=pd.DataFrame(attributes, index=blank.items), user_attributes=homes)

    def completed(self, counts: Counts) -> Counts:
        counts = with_homes(with_found_regions(replace(counts)))  # a copy, in case of edits since a layout
        # Splitting in two leaves groups of about two thirds of the most.
        affordable = -(-3 * counts.shape[0] * counts.shape[1] // (2 * MAX_NEIGHBOURHOOD_CELLS))
        size, within = max(self.neighbourhood_size, affordable), ["region"]
        for axis in self.finer_levels:
            counts = with_areas(counts, axis, within, size * _NEIGHBOURHOODS_A_DISTRICT if axis == "district" else size)
            within.append(axis)
        return counts

    def for_newcomers(self, fitted: Counts, new: Counts) -> Counts:
        """The items' places and tags are slow to lay out, and are those of the fit."""
        if self.stars:
            offset_for(new, self.value_offset)
        layout = self.layout(fitted)
        home = user_homes(new, (layout.regions.of_item, layout.regions.names))
        _LAYOUTS[new] = {self._layout_key: replace(layout, home=home)}
        return new

    def without_pairs(self, counts: Counts) -> Counts:
        return noting_homes(counts)

    def for_counts(self, counts: Counts) -> Self:
        model = self._with_parts(counts)._filled(factors=self.factors or _supported_factors(counts))
        # More factors need more shrinking, or their noise spoils the ranking away from home.
        firmness = min(math.sqrt(model.factors / _MAX_DEFAULT_FACTORS), 1.0)
        model = model._filled(user_shape=firmness, item_shape=0.5 if model.tags else max(1.3 * firmness, 0.8))
        model = model._filled(user_rate=(self.user_shape or firmness) * model.factors, item_rate=model.item_shape)
        if model.stars:
            model = replace(model, value_offset=offset_for(counts, self.value_offset))
        return model._filled(exposure_rate=self.exposure_rate or self.exposure_shape / model._typical_exposure(counts))

    def sized_like(self, earlier: Model) -> Self:
        return self._filled(factors=earlier.factors) if isinstance(earlier, Regional) else self

    def can_start_from(self, earlier: Model) -> bool:
        """Their parts may differ."""
        return type(earlier) is type(self) or super().can_start_from(earlier)

    def _with_parts(self, counts: Counts) -> Self:
        located, tagged = has(counts, "lat", "lon"), self.tags is not False and item_tags(counts.item_attributes)[0].nnz
        allowed = {
            "districts": located or has(counts, "district"),
            "neighbourhoods": located or has(counts, "neighbourhood"),
            "tags": bool(tagged),
        }
        for part, is_allowed in allowed.items():
            if getattr(self, part) and not is_allowed:
                columns = "tags" if part == "tags" else f"lat and lon, or {part[:-1]}"
                raise InputError(f"With {part} on, regional needs an items table (--items) that has {columns}.")
        # Districts that were found would cut across neighbourhoods that were given.
        allowed["districts"] &= has(counts, "district") or not has(counts, "neighbourhood")
        allowed["stars"] = counts.kind == "ratings"
        return self._filled(**allowed)

    def _typical_exposure(self, counts: Counts) -> float:
        """The e at which the priors' means give the table's total. With a gate, only visited regions are open."""
        if not counts.total:
            return 1 / _SIMULATED_REGIONS
        cells = counts.shape[0] * counts.shape[1]
        if self.gate:
            placed = with_found_regions(counts)
            cells = np.bincount(item_regions(placed)[0])[regional_pairs(placed).indices].sum()
        taste = self.factors * math.prod(np.divide(*self.gamma_priors[site]) for site in ("user_taste", "item_taste"))
        return float((counts.nonzeros if self.stars else counts.total) / cells / taste)

    def doubts(self, counts: Counts) -> list[str]:
        layout, doubts = self.layout(counts), []
        regions = layout.regions.names
        if len(groups := separate_groups(counts)) > 1 and self.factors > 1:
            main, apart = (listing(regions[part], most=5) for part in (groups[0], np.concatenate(groups[1:])))
            doubts.append(
                f"No user links {apart} to {main}, even through other regions, "
                f"so {'only tags carry taste' if self.tags else 'taste cannot carry'} between them."
            )
        given = counts.user_attributes.reindex(columns=["home"])["home"]
        if len(strangers := given[given.notna() & (layout.home < 0)]):
            doubts.append(
                f"{len(strangers):,} users' homes ({listing(strangers.unique(), most=5)}) are not among the items' "
                f"regions ({listing(regions, most=5)}), so they count as visitors everywhere."
            )
        return doubts

    def likelihood_terms(self, counts: Counts) -> int:
        layout = self.layout(counts)
        areas = sum(len(level.names) for level in layout.levels[1:])
        return super().likelihood_terms(counts) + counts.shape[0] * areas + int(layout.tags.nnz)

    def declare(self, ppl: Namespace, data: Data) -> None:
        shapes = self.site_shapes(data.counts)
        sites = {site: ppl.gamma(site, *prior, shapes[site]) for site, prior in self.gamma_priors.items()}
        if self.gate:
            sites["gate_chance"] = ppl.beta("gate_chance", 1.0, 1.0, shapes["gate_chance"])
        declare_regional(ppl, data, self.layout(data.counts), sites, self.offset)

    def continuous(self) -> Model:
        return _GatesSummedOut(**vars(self)) if self.gate else self

    def indicator_chances(self, counts: Counts, sites: Sites) -> dict[str, Floats]:
        return {"user_gate": gate_chances(self.layout(counts), counts, sites)} if self.gate else {}

    def taste_at(self, sites: Sites, cells: Cells) -> Floats:
        """p_i θ_u·β_i: how much the user would take to the item, wherever it stood."""
        taste = super().taste_at(sites, cells)
        if "user_affinity" in sites:
            taste = taste * cells.mix(sites["user_affinity"], sites["item_tag_set"], sites["tag_sets"])
        return taste * cells.of_items(sites["item_popularity"]) if self.popularity else taste

    def offer(self, sites: Sites, items: Positions, role: int) -> Floats:
        """p_i v_i,role β_i for these items, shape (n_items, K)."""
        offer = sites["item_taste"][items].astype(float)
        if self.popularity:
            offer *= sites["item_popularity"][items, None]
        return offer * sites["item_pull"][items, role, None] if self.visitors else offer

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """g_uc e_uc h_ud f_uz."""
        exposure = cells.pick(sites["user_exposure"], sites["item_region"])
        if "user_gate" in self.sites:
            exposure = exposure * cells.pick(sites["user_gate"], sites["item_region"])
        for axis in self.finer_levels:
            exposure = exposure * cells.pick(sites[f"user_{axis}"], sites[f"item_{axis}"])
        return exposure

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        visits = self.exposure_at(sites, cells) * self.taste_at(sites, cells)
        if self.visitors:
            visits = visits * cells.either(sites["user_home"], sites["item_region"], *sites["item_pull"].T)
        if self.stars:
            return Hurdle(sites["star_scale"] * super().taste_at(sites, cells), visits, self.offset)
        return Poisson(visits)


def _supported_factors(counts: Counts) -> int:
    """Small regions cannot tell many latent factors apart, and with too many the fit learns none."""
    sizes = np.bincount(item_regions(with_found_regions(counts))[0])
    return int(min(round(math.sqrt(sizes @ sizes / sizes.sum())), _MAX_DEFAULT_FACTORS))


class _GatesSummedOut(Regional):
    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {site: axes for site, axes in super().sites.items() if site != "user_gate"}
