"""Hierarchical Poisson factorization (Gopalan, Hofman and Blei)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from zipfact.counts.table import Counts
from zipfact.models.core.base import FactorModel
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import poisson_factorization
from zipfact.models.core.namespace import Array, Namespace

# A fit's total exceeds the table's by n_users a' (the users' mean rate / b' − 1), and likewise for the items. So b' is
# set well above a typical user's rate, and a' so low that the total can fall short by no more than this share.
_RATE_MARGIN = 64
_MAX_SHORTFALL = 0.05
_RATE_SHAPES = (0.05, 0.3)  # the least that float32 allows, and Gopalan, Hofman and Blei's
_SIMULATED_RATE_SHAPE = 5.0  # below 1, the mean count is infinite


@dataclass(frozen=True, kw_only=True)
class HierarchicalFactors(FactorModel):
    """Gamma latent factors whose prior rates are each user's and each item's own, as in HPF and its relatives.

    Attributes:
        user_rate_shape, item_rate_shape: by default 0.3, or less on a table with under 6 counts a user and an item.
        user_rate_mean: by default it follows the table's mean count.
    """

    user_shape: float = 0.3  # a
    user_rate_shape: float = None  # type: ignore[assignment]  # a', None until `for_counts`
    user_rate_mean: float = None  # type: ignore[assignment]  # b', None until `for_counts`
    item_shape: float = 0.3  # c
    item_rate_shape: float = None  # type: ignore[assignment]  # c', None until `for_counts`
    item_rate_mean: float = 1.0  # d'

    def __post_init__(self) -> None:
        super().__post_init__()
        for side in ("user", "item"):
            self._require_positive(f"{side}_shape", f"{side}_rate_shape", f"{side}_rate_mean")

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().sites, "user_rate": ("user",), "item_rate": ("item",)}

    def _expecting(self, total: float, counts: Counts) -> Self:
        """With the defaults that suit a sum of θ_u·β_i over the table of about `total`, or of less."""
        shape, user_rate_mean = _SIMULATED_RATE_SHAPE, 1.0
        if mean := total / max(counts.known_cells, 1):
            shape = sorted([*_RATE_SHAPES, _MAX_SHORTFALL * total / min(counts.shape)])[1]
            typical_rate = self.factors * self.user_shape * self.item_shape / self.item_rate_mean / mean
            user_rate_mean = _RATE_MARGIN * typical_rate
        return self._filled(user_rate_shape=shape, item_rate_shape=shape, user_rate_mean=user_rate_mean)

    def declare_tastes(self, ppl: Namespace, data: Data) -> tuple[Array, Array]:
        n_users, n_items = data.shape
        user_rate = ppl.gamma("user_rate", self.user_rate_shape, self.user_rate_shape / self.user_rate_mean, (n_users,))
        item_rate = ppl.gamma("item_rate", self.item_rate_shape, self.item_rate_shape / self.item_rate_mean, (n_items,))
        user_taste = ppl.gamma("user_taste", self.user_shape, user_rate[:, None], (n_users, self.factors))
        item_taste = ppl.gamma("item_taste", self.item_shape, item_rate[:, None], (n_items, self.factors))
        return user_taste, item_taste


@dataclass(frozen=True, kw_only=True)
class HPF(HierarchicalFactors):
    """BPF in which each user and each item has its own prior rate, so that a few can be far busier than the rest."""

    name: ClassVar[str] = "hpf"

    def for_counts(self, counts: Counts) -> Self:
        return self._expecting(counts.total, counts)

    def declare(self, ppl: Namespace, data: Data) -> None:
        poisson_factorization(ppl, data, *self.declare_tastes(ppl, data))
