"""GR-ZIPF (Simchowitz): whether a pair is present, and what its value is, modelled apart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import pandas as pd

from zipfact.counts.blocks import extremes
from zipfact.counts.table import Counts, Kind
from zipfact.errors import InputError, require_choice, require_whole
from zipfact.models.bpf import GammaFactors
from zipfact.models.core.base import MAX_FACTORS
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import pin, presence_terms, rates_at, split, total_rate, values_if_present
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import Hurdle

_PRESENCE_SITES = ("user_community", "item_community", "user_weight", "item_weight")


def offset_for(counts: Counts, given: float | None) -> float:
    """The least possible value of a present pair: as given, or else 1 or the least stored value if that is lower."""
    least = min(extremes(counts.matrix)[0], 1.0 if given is None else float(given))
    if given is not None and least < given:
        raise InputError(f"value_offset is {given:g} but the data has the value {least:g}. Lower it.")
    return least


@dataclass(frozen=True, kw_only=True)
class GRZIPF(GammaFactors):
    """Presence follows L_ui = α_u η_i θ_u·β_i + ξ_u·ζ_i; a present pair's value is `value_offset` + Poisson(θ_u·β_i).

    Attributes:
        communities: columns of ξ and ζ, which explain presence and not values.
        link: "bernoulli" takes a pair as present with probability 1 − e^−L; "poisson" takes presence as a count of 1.
        value_offset: the least possible value. By default 1, or the least stored value where that is lower.
        user_rate, user_weight_rate, user_community_rate: by default such that the priors expect the table's mean value
            and its number of pairs, half of them from each term of L.
    """

    name: ClassVar[str] = "gr-zipf"
    quantities: ClassVar[tuple[str, ...]] = (*GammaFactors.quantities, "exposure", "presence")
    simulated_kind: ClassVar[Kind] = "ratings"

    communities: int = 8  # K'
    link: Literal["bernoulli", "poisson"] = "bernoulli"
    value_offset: float | None = None
    user_community_shape: float = 0.3  # a'
    user_community_rate: float | None = None  # b'
    item_community_shape: float = 0.3  # c'
    item_community_rate: float = 0.3  # d'
    user_weight_shape: float = 1.0  # e
    user_weight_rate: float | None = None  # f
    item_weight_shape: float = 1.0  # g
    item_weight_rate: float = 1.0  # h

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole("communities", self.communities, most=MAX_FACTORS)
        require_choice("link", self.link, ("bernoulli", "poisson"))
        if self.value_offset != 0:
            self._require_positive("value_offset")
        for site in _PRESENCE_SITES:
            self._require_positive(f"{site}_shape", f"{site}_rate")

    @property
    def offset(self) -> float:
        return 1.0 if self.value_offset is None else float(self.value_offset)

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {
            **super().sites,
            "user_community": ("user", "community"),  # ξ
            "item_community": ("item", "community"),  # ζ
            "user_weight": ("user",),  # α
            "item_weight": ("item",),  # η
        }

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return {**super().axes(counts), "community": pd.RangeIndex(self.communities)}

    def for_counts(self, counts: Counts) -> Self:
        model = replace(self, value_offset=offset_for(counts, self.value_offset))
        if not counts.nonzeros:
            return model._expecting(0)._filled(user_weight_rate=1.0, user_community_rate=self.blank_rate)
        # One count more, since every value may be the offset.
        taste = (counts.total + 1) / counts.nonzeros - model.offset
        half = counts.nonzeros / counts.known_cells / 2
        weights = self.user_weight_shape * self.item_weight_shape / self.item_weight_rate
        communities = self.user_community_shape * self.item_community_shape / self.item_community_rate
        return model._expecting(taste)._filled(
            user_weight_rate=weights * taste / half, user_community_rate=self.communities * communities / half
        )

    def declare(self, ppl: Namespace, data: Data) -> None:
        user_taste, item_taste = self.declare_tastes(ppl, data)
        shapes = self.site_shapes(data.counts)
        user_community, item_community, user_weight, item_weight = (
            ppl.gamma(site, getattr(self, f"{site}_shape"), getattr(self, f"{site}_rate"), shapes[site])
            for site in _PRESENCE_SITES
        )
        # L is itself a factorization, with the latent factors first.
        presence = (
            ppl.xp.hstack([user_weight[:, None] * user_taste, user_community]),
            ppl.xp.hstack([item_weight[:, None] * item_taste, item_community]),
        )
        met = self._declare_presence(ppl, data, presence)
        values_if_present(ppl, data, self.offset, (user_taste, item_taste), met=met)

    def _declare_presence(self, ppl: Namespace, data: Data, presence: tuple[Array, Array]) -> Array:
        """Returns which pairs are met, where that is drawn."""
        if data.wants_likelihood:
            rates = rates_at(ppl, data.stored, *presence)
            stored = ppl.xp.log(rates).sum() if self.link == "poisson" else presence_terms(ppl, rates)
            ppl.factor("present", stored - total_rate(ppl, data, *presence))
            return None
        if data.augmented:
            meetings = split(ppl, "presence_allocation", *presence, data.known())
        else:
            meetings = ppl.sample("meetings", ppl.dist.Poisson(presence[0] @ presence[1].T), data.shape)
        met = ppl.array(meetings > 0)
        pin(ppl, data, "present", meetings if self.link == "poisson" else met, data.present())
        return met

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """ξ_u·ζ_i: the part of presence that the latent factors do not explain."""
        return cells.dot(sites["user_community"], sites["item_community"])

    def presence_at(self, sites: Sites, cells: Cells) -> Floats:
        """L_ui."""
        return self.observation(sites, cells).presence_rate

    def observation(self, sites: Sites, cells: Cells) -> Hurdle:
        taste = self.taste_at(sites, cells)
        weight = cells.of_users(sites["user_weight"]) * cells.of_items(sites["item_weight"])
        return Hurdle(taste, weight * taste + self.exposure_at(sites, cells), self.offset)
