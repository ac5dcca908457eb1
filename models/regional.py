"""Exposure anchored to known regions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.errors import InputError
from zipfact.counts.table import Counts
from zipfact.models.bpf import GammaTastes
from zipfact.models.cells import Cells, Floats, Sites
from zipfact.models.data import CellList, Data
from zipfact.models.likelihoods import count_terms, generate_counts, rates_at
from zipfact.models.namespace import Array, Namespace
from zipfact.models.observations import Poisson
from zipfact.models.regions import has_regions, item_regions

_SIMULATED_REGIONS = 4


@dataclass(frozen=True, kw_only=True)
class Regional(GammaTastes):
    """r_ui ~ Poisson(e_uc θ_u·β_i), where c is the item's region and e_uc is how much the user is there.

    Attributes:
        exposure_shape, exposure_rate: the Gamma prior of e. The default rate makes a user's e sum to 1 on average.
    """

    name: ClassVar[str] = "regional"
    quantities: ClassVar[tuple[str, ...]] = (*GammaTastes.quantities, "exposure")

    exposure_shape: float = 0.1  # a_e
    exposure_rate: float | None = None  # b_e

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("exposure_shape", *["exposure_rate"] * (self.exposure_rate is not None))

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().sites, "user_exposure": ("user", "region")}

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return {**super().axes(counts), "region": item_regions(counts)[1]}

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        return {"item_region": item_regions(counts)[0]}

    def blank_table(self, users: int, items: int) -> Counts:
        blank = super().blank_table(users, items)
        regions = [f"region-{item % _SIMULATED_REGIONS}" for item in range(items)]
        return replace(blank, item_attributes=pd.DataFrame({"region": regions}, index=blank.items))

    def for_counts(self, counts: Counts) -> Self:
        if not has_regions(counts):
            raise InputError("regional needs the items' regions. Give an items table (--items) with a column region.")
        return replace(self, exposure_rate=self.exposure_rate or self.exposure_shape * len(item_regions(counts)[1]))

    def declare(self, ppl: Namespace, data: Data) -> None:
        region, names = item_regions(data.counts)
        user_taste, item_taste = self.declare_tastes(ppl, data)
        exposure = ppl.gamma("user_exposure", self.exposure_shape, self.exposure_rate, (data.shape[0], len(names)))

        def rates(cells: CellList) -> Array:
            there = ppl.take(exposure.reshape(-1), cells.rows * len(names) + region[cells.columns])
            return there * rates_at(ppl, cells, user_taste, item_taste)

        if data.wants_likelihood:
            offer = ppl.array(np.arange(len(names))[:, None] == region) @ item_taste  # B, shape (n_regions, K)
            total = (exposure * (user_taste @ offer.T)).sum() - rates(data.unknown).sum()
            ppl.factor("counts", count_terms(ppl, data.values, rates(data.stored)) - total)
        else:
            generate_counts(ppl, data, user_taste, item_taste, ppl.take(exposure.T, region).T)

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """e_uc."""
        return cells.pick(sites["user_exposure"], sites["item_region"])

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        return Poisson(self.exposure_at(sites, cells) * self.taste_at(sites, cells))
