"""Bayesian Poisson factorization."""

from dataclasses import dataclass
from typing import ClassVar, Self

from zipfact.counts.table import Counts
from zipfact.models.core.base import FactorModel, mean_count
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import poisson_factorization
from zipfact.models.core.namespace import Array, Namespace


@dataclass(frozen=True, kw_only=True)
class GammaFactors(FactorModel):
    """Latent factors with Gamma(shape, rate) priors, as BPF and the models that extend it have them.

    Attributes:
        user_rate: by default such that the priors expect the table's total. Only the product of the two sides' scales
            matters, so the items' prior need not follow the table.
    """

    blank_rate: ClassVar[float] = 0.3  # `user_rate` where there are no counts to go by

    user_shape: float = 0.3  # a
    user_rate: float | None = None  # b
    item_shape: float = 0.3  # c
    item_rate: float = 0.3  # d

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("user_shape", "user_rate", "item_shape", "item_rate")

    def for_counts(self, counts: Counts) -> Self:
        return self._expecting(mean_count(counts))

    def _expecting(self, mean: float) -> Self:
        """With the default `user_rate` at which θ_u·β_i has this prior mean."""
        at_unit_rate = self.factors * self.user_shape * self.item_shape / self.item_rate
        return self._filled(user_rate=at_unit_rate / mean if mean else self.blank_rate)

    def declare_tastes(self, ppl: Namespace, data: Data) -> tuple[Array, Array]:
        n_users, n_items = data.shape
        return (
            ppl.gamma("user_taste", self.user_shape, self.user_rate, (n_users, self.factors)),
            ppl.gamma("item_taste", self.item_shape, self.item_rate, (n_items, self.factors)),
        )


@dataclass(frozen=True, kw_only=True)
class BPF(GammaFactors):
    """Bayesian Poisson factorization: r_ui ~ Poisson(θ_u·β_i), with Gamma priors on the latent factors θ and β."""

    name: ClassVar[str] = "bpf"

    def declare(self, ppl: Namespace, data: Data) -> None:
        poisson_factorization(ppl, data, *self.declare_tastes(ppl, data))
