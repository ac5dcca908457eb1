"""GR-ZIPF (Simchowitz): whether a pair is present, and what its value is, modelled apart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import pandas as pd

from zipfact.counts.blocks import extremes
from zipfact.counts.table import Counts, Kind
from zipfact.errors import InputError, require_between, require_choice, require_whole
from zipfact.models.bpf import GammaTastes
from zipfact.models.core.base import MAX_FACTORS
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import count_terms, pin, rates_at, split, total_rate
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import Hurdle


def offset_for(counts: Counts, given: float | None) -> float:
    """The least possible value of a present pair: as given, or else 1 or the least stored value if that is lower."""
    least = min(extremes(counts.matrix)[0], 1.0 if given is None else float(given))
    if given is not None and least < given:
        raise InputError(f"value_offset is {given:g} but the data has the value {least:g}. Lower it.")
    return least


@dataclass(frozen=True, kw_only=True)
class GRZIPF(GammaTastes):
    """Presence follows L_ui = α_u η_i θ_u·β_i + ξ_u·ζ_i; a present pair's value is `value_offset` + Poisson(θ_u·β_i).

    Attributes:
        communities: columns of ξ and ζ, which explain presence and not values.
        link: "bernoulli" takes a pair as present with probability 1 − e^−L; "poisson" takes presence as a count of 1.
        value_offset: the least possible value. By default 1, or the least stored value where that is lower.
        user_rate, user_weight_rate, user_community_rate: by default such that the priors expect the table's mean value
            and its number of pairs, half of them from each term of L.
    """

    name: ClassVar[str] = "gr-zipf"
    quantities: ClassVar[tuple[str, ...]] = (*GammaTastes.quantities, "exposure", "presence")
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
        if self.value_offset not in (None, 0):
            require_between("value_offset", self.value_offset)
        for site in ("user_community", "item_community", "user_weight", "item_weight"):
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
        n_users, n_items = data.shape
        user_taste, item_taste = self.declare_tastes(ppl, data)
        user_community = ppl.gamma(
            "user_community", self.user_community_shape, self.user_community_rate, (n_users, self.communities)
        )
        item_community = ppl.gamma(
            "item_community", self.item_community_shape, self.item_community_rate, (n_items, self.communities)
        )
        user_weight = ppl.gamma("user_weight", self.user_weight_shape, self.user_weight_rate, (n_users,))
        item_weight = ppl.gamma("item_weight", self.item_weight_shape, self.item_weight_rate, (n_items,))

        # L is itself a factorization, with the taste columns first.
        user_presence = ppl.xp.hstack([user_weight[:, None] * user_taste, user_community])
        item_presence = ppl.xp.hstack([item_weight[:, None] * item_taste, item_community])
        if data.wants_likelihood:
            self._observe(ppl, data, (user_presence, item_presence), (user_taste, item_taste))
        else:
            self._generate(ppl, data, (user_presence, item_presence), (user_taste, item_taste))

    def _observe(self, ppl: Namespace, data: Data, presence: tuple[Array, Array], tastes: tuple[Array, Array]) -> None:
        """The likelihood from stored pairs and column totals."""
        rates = rates_at(ppl, data.stored, *presence)
        stored = ppl.xp.log(rates) if self.link == "poisson" else rates + ppl.xp.log(-ppl.xp.expm1(-rates))
        ppl.factor("present", stored.sum() - total_rate(ppl, data, *presence))
        taste = rates_at(ppl, data.stored, *tastes)
        ppl.factor("counts", count_terms(ppl, data.values - self.offset, taste) - taste.sum())

    def _generate(self, ppl: Namespace, data: Data, presence: tuple[Array, Array], tastes: tuple[Array, Array]) -> None:
        if data.augmented:
            meetings = split(ppl, "presence_allocation", *presence, data.known())
        else:
            meetings = ppl.sample("meetings", ppl.dist.Poisson(presence[0] @ presence[1].T), data.shape)
        met = ppl.array(meetings > 0)
        pin(ppl, data, "present", meetings if self.link == "poisson" else met, data.present())
        present = ppl.array(data.present()) if data.observed else met
        if data.augmented:
            excess = split(ppl, "allocation", *tastes, present)
        else:
            excess = ppl.sample("excess", ppl.dist.Poisson(tastes[0] @ tastes[1].T), data.shape)
        pin(ppl, data, "counts", present * (self.offset + excess), data.counts.matrix.toarray())

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """ξ_u·ζ_i: the part of presence that taste does not explain."""
        return cells.dot(sites["user_community"], sites["item_community"])

    def presence_at(self, sites: Sites, cells: Cells) -> Floats:
        """L_ui."""
        return self.observation(sites, cells).presence_rate

    def observation(self, sites: Sites, cells: Cells) -> Hurdle:
        taste = self.taste_at(sites, cells)
        weight = cells.of_users(sites["user_weight"]) * cells.of_items(sites["item_weight"])
        return Hurdle(taste, weight * taste + self.exposure_at(sites, cells), self.offset)
