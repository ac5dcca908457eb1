"""AMP-ZIPF (Simchowitz): ZIPF whose exposure is an assortative mixed-membership network with popularities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from zipfact.counts.table import Counts
from zipfact.errors import require_between, require_whole
from zipfact.models.core.base import mean_count
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.special import expit
from zipfact.models.regional.places import has
from zipfact.models.regional.regions import item_regions
from zipfact.models.zipf import ExposedFactors, Exposure

_WITHOUT_REGIONS = 4
_MAX_BY_DEFAULT = 16


@dataclass(frozen=True)
class Communities(Exposure):
    """User and item each pick a community; p = σ(ξ_u + ξ_i + ψ_k) if both pick k, else σ(ξ_u + ξ_i)."""

    size: int
    concentration: float
    propensity: tuple[float, float]  # mean and sd
    strength: tuple[float, float]

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {
            "user_community": ("user", "community"),  # π
            "item_community": ("item", "community"),
            "user_propensity": ("user",),  # ξ
            "item_propensity": ("item",),
            "community_strength": ("community",),  # ψ
        }

    def _declare_sites(self, ppl: Namespace, data: Data) -> tuple[Array, Array, tuple[Array, Array], Array]:
        n_users, n_items = data.shape
        membership = ppl.dist.Dirichlet(ppl.array(np.full(self.size, self.concentration)))
        users = ppl.sample("user_community", membership, (n_users,))
        items = ppl.sample("item_community", membership, (n_items,))
        user_propensity = ppl.normal("user_propensity", *self.propensity, (n_users,))
        item_propensity = ppl.normal("item_propensity", *self.propensity, (n_items,))
        strength = ppl.normal("community_strength", *self.strength, (self.size,))
        return users, items, (user_propensity, item_propensity), strength

    def declare(self, ppl: Namespace, data: Data) -> Array:
        users, items, (of_users, of_items), strength = self._declare_sites(ppl, data)
        # Odds multiply, so no cell needs an exponential, which would be most of the cost of a gradient.
        odds = ppl.xp.exp(of_users)[:, None] * ppl.xp.exp(of_items)
        total = apart = odds / (1 + odds)
        for k in range(self.size):
            raised = odds * ppl.xp.exp(strength[k])
            total = total + users[:, k, None] * items[:, k] * (raised / (1 + raised) - apart)
        return total

    def declare_indicators(self, ppl: Namespace, data: Data) -> Array:
        users, items, (of_users, of_items), strength = self._declare_sites(ppl, data)
        by_user = ppl.sample("user_pick", ppl.dist.Categorical(probs=users[:, None, :]), data.shape)
        by_item = ppl.sample("item_pick", ppl.dist.Categorical(probs=items), data.shape)
        logits = of_users[:, None] + of_items + (by_user == by_item) * strength[by_user]
        return ppl.sample("exposed", ppl.dist.Bernoulli(logits=logits), data.shape)

    def probability(self, sites: Sites, cells: Cells) -> Floats:
        logits = cells.of_users(sites["user_propensity"]) + cells.of_items(sites["item_propensity"])
        apart = total = expit(logits)
        for k, strength in enumerate(sites["community_strength"]):
            together = cells.of_users(sites["user_community"][:, k]) * cells.of_items(sites["item_community"][:, k])
            total = total + together * (expit(logits + strength) - apart)
        probability: Floats = np.clip(total, 0, 1)
        return probability


@dataclass(frozen=True, kw_only=True)
class AMPZIPF(ExposedFactors):
    """ZIPF in which a user is far likelier to be exposed to the items of the same community.

    Attributes:
        communities: by default as many as the items have regions, from 2 to 16; or 4 if they have none.
        concentration: of the Dirichlet prior on memberships, by default 1 / communities.
    """

    name: ClassVar[str] = "amp-zipf"

    communities: int | None = None  # K'
    concentration: float | None = None  # α
    propensity_mean: float = -2.0  # of ξ
    propensity_sd: float = 0.5
    strength_mean: float = 6.0  # of ψ
    strength_sd: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.communities is not None:
            require_whole("communities", self.communities, least=2, most=200)
        if self.concentration is not None:
            # Below this, exp E[log π] underflows for a community that a node does not use.
            require_between("concentration", self.concentration, low=0.004)
        self._require_positive("propensity_sd", "strength_sd")
        for name in ("propensity_mean", "strength_mean"):
            require_between(name, getattr(self, name), -math.inf)

    @property
    def plug_in(self) -> Communities:
        size = self.communities or _WITHOUT_REGIONS
        priors = (self.propensity_mean, self.propensity_sd), (self.strength_mean, self.strength_sd)
        return Communities(size, self.concentration or 1 / size, *priors)

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return {**super().axes(counts), "community": pd.RangeIndex(self.plug_in.size)}

    def for_counts(self, counts: Counts) -> Self:
        regions = len(item_regions(counts)[1]) if has(counts, "region") else _WITHOUT_REGIONS
        model = self._filled(communities=min(max(regions, 2), _MAX_BY_DEFAULT))
        apart, together = expit(2 * self.propensity_mean + np.array([0, self.strength_mean]))
        return model._expecting(mean_count(counts) / float(apart + (together - apart) / model.plug_in.size))
