"""Zero-inflated Poisson factorization (Simchowitz): a pair has counts only if the user was exposed to the item."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from zipfact.counts.table import Counts
from zipfact.errors import require_choice
from zipfact.models.bpf import GammaFactors
from zipfact.models.core.base import mean_count
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import count_terms, generate_counts, log_zero_inflated_zero, safe_log
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import ZeroInflated

Sharing = Literal["constant", "item", "user"]


class Exposure(ABC):
    """A model of p_ui, the probability that user u is exposed to item i."""

    @property
    @abstractmethod
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        """The axes of its sites. Those of users and items are named user_... and item_..."""

    @abstractmethod
    def declare(self, ppl: Namespace, data: Data) -> Array:
        """Declare the sites and return p, in a shape that broadcasts to (n_users, n_items)."""

    @abstractmethod
    def probability(self, sites: Sites, cells: Cells) -> Floats:
        """p in each cell."""

    def declare_indicators(self, ppl: Namespace, data: Data) -> Array:
        """Declare the sites, down to ι_ui ~ Bernoulli(p_ui), and return ι."""
        return ppl.sample("exposed", ppl.dist.Bernoulli(probs=self.declare(ppl, data)), data.shape)


@dataclass(frozen=True)
class BetaExposure(Exposure):
    """One probability for the whole table, or for each item, or for each user."""

    sharing: Sharing
    exposed_shape: float
    hidden_shape: float

    @property
    def site(self) -> str:
        return "exposure" if self.sharing == "constant" else f"{self.sharing}_exposure"

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {self.site: () if self.sharing == "constant" else (self.sharing,)}

    def declare(self, ppl: Namespace, data: Data) -> Array:
        shape = {"constant": (), "user": data.shape[:1], "item": data.shape[1:]}[self.sharing]
        probability = ppl.beta(self.site, self.exposed_shape, self.hidden_shape, shape)
        return probability[:, None] if self.sharing == "user" else probability

    def probability(self, sites: Sites, cells: Cells) -> Floats:
        return cells.everywhere(self.spread(sites[self.site], cells))

    def spread(self, values: Floats, cells: Cells) -> Floats:
        """From one value for each of the site's entries to a shape that broadcasts to the cells'."""
        if self.sharing == "constant":
            return values
        return cells.of_users(values) if self.sharing == "user" else cells.of_items(values)


@dataclass(frozen=True, kw_only=True)
class ExposedFactors(GammaFactors):
    """ι_ui ~ Bernoulli(p_ui) and r_ui ~ Poisson(ι_ui θ_u·β_i), with p from a plug-in."""

    quantities: ClassVar[tuple[str, ...]] = (*GammaFactors.quantities, "exposure")

    @property
    @abstractmethod
    def plug_in(self) -> Exposure: ...

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().sites, **self.plug_in.sites}

    def for_counts(self, counts: Counts) -> Self:
        """The default priors of exposure expect about half of the pairs to be exposed."""
        return self._expecting(2 * mean_count(counts))

    def likelihood_terms(self, counts: Counts) -> int:
        return counts.shape[0] * counts.shape[1] + sum(counts.shape)

    def declare(self, ppl: Namespace, data: Data) -> None:
        user_taste, item_taste = self.declare_tastes(ppl, data)
        if data.wants_likelihood:
            taste = user_taste @ item_taste.T
            exposure = ppl.xp.broadcast_to(self.plug_in.declare(ppl, data), data.shape)
            stored, values = data.positives
            rates, exposures = (ppl.take(whole.reshape(-1), stored) for whole in (taste, exposure))
            positives = count_terms(ppl, values, rates) + (safe_log(ppl, exposures) - rates).sum()
            ppl.factor(
                "counts", positives + (ppl.array(data.zeros) * log_zero_inflated_zero(ppl, exposure, taste)).sum()
            )
        else:
            generate_counts(ppl, data, user_taste, item_taste, self.plug_in.declare_indicators(ppl, data))

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """p_ui, which does not use the pair's own count."""
        return self.plug_in.probability(sites, cells)

    def observation(self, sites: Sites, cells: Cells) -> ZeroInflated:
        return ZeroInflated(self.taste_at(sites, cells), self.exposure_at(sites, cells))


@dataclass(frozen=True, kw_only=True)
class ZIPF(ExposedFactors):
    """BPF in which a zero may only mean that the user was never exposed to the item.

    Attributes:
        exposure: "item", "user" or "constant" for a probability of exposure with a Beta(exposed_shape, hidden_shape)
            prior, one for each item, for each user or for all; or an `Exposure` of your own.
    """

    name: ClassVar[str] = "zipf"

    exposure: Sharing | Exposure = "item"
    exposed_shape: float = 1.0
    hidden_shape: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("exposed_shape", "hidden_shape")
        if not isinstance(self.exposure, Exposure):
            require_choice("exposure", self.exposure, ("item", "user", "constant"))

    @property
    def plug_in(self) -> Exposure:
        if isinstance(self.exposure, Exposure):
            return self.exposure
        return BetaExposure(self.exposure, self.exposed_shape, self.hidden_shape)
