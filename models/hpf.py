"""Hierarchical Poisson factorization (Gopalan, Hofman and Blei)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from zipfact.models.core.base import FactorModel
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import poisson_factorization
from zipfact.models.core.namespace import Namespace


@dataclass(frozen=True, kw_only=True)
class HPF(FactorModel):
    """BPF in which each user and each item has its own prior rate, so that a few can be far busier than the rest."""

    name: ClassVar[str] = "hpf"

    user_shape: float = 0.3  # a
    user_rate_shape: float = 0.3  # a'
    user_rate_mean: float = 1.0  # b'
    item_shape: float = 0.3  # c
    item_rate_shape: float = 0.3  # c'
    item_rate_mean: float = 1.0  # d'

    def __post_init__(self) -> None:
        super().__post_init__()
        for side in ("user", "item"):
            self._require_positive(f"{side}_shape", f"{side}_rate_shape", f"{side}_rate_mean")

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().sites, "user_rate": ("user",), "item_rate": ("item",)}

    def declare(self, ppl: Namespace, data: Data) -> None:
        n_users, n_items = data.shape
        user_rate = ppl.gamma("user_rate", self.user_rate_shape, self.user_rate_shape / self.user_rate_mean, (n_users,))
        item_rate = ppl.gamma("item_rate", self.item_rate_shape, self.item_rate_shape / self.item_rate_mean, (n_items,))
        user_taste = ppl.gamma("user_taste", self.user_shape, user_rate[:, None], (n_users, self.factors))
        item_taste = ppl.gamma("item_taste", self.item_shape, item_rate[:, None], (n_items, self.factors))
        poisson_factorization(ppl, data, user_taste, item_taste)
