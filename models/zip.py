"""The zero-inflated Poisson for independent counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from zipfact.counts.table import Counts
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import generate_gated_counts, log_zero_inflated_zero, safe_log
from zipfact.models.core.namespace import Namespace
from zipfact.models.core.observations import ZeroInflated


@dataclass(frozen=True, kw_only=True)
class ZIP(Model):
    """Each cell is a structural zero with probability `gate`, and otherwise Poisson(`rate`).

    The priors are gate ~ Beta(gate_shape, open_shape) and rate ~ Gamma(rate_shape, rate_rate). EM ignores them.
    By default `rate_rate` is such that the prior expects the mean of the stored counts.
    """

    name: ClassVar[str] = "zip"
    quantities: ClassVar[tuple[str, ...]] = (*Model.quantities, "exposure")

    gate_shape: float = 1.0  # α1
    open_shape: float = 1.0  # α2
    rate_shape: float = 1.0  # a
    rate_rate: float = None  # type: ignore[assignment]  # b, None until `for_counts`

    def __post_init__(self) -> None:
        self._require_positive("gate_shape", "open_shape", "rate_shape", "rate_rate")

    @property
    def if_overdispersed(self) -> str:
        return 'Fit a negative binomial: --formula "COUNT ~ 1 | 1" --family negbin.'

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {"gate": (), "rate": ()}

    def for_counts(self, counts: Counts) -> Self:
        return self._filled(rate_rate=self.rate_shape * counts.nonzeros / counts.total if counts.total else 1.0)

    def likelihood_terms(self, counts: Counts) -> int:
        return 1

    def declare(self, ppl: Namespace, data: Data) -> None:
        gate = ppl.beta("gate", self.gate_shape, self.open_shape)  # w
        rate = ppl.gamma("rate", self.rate_shape, self.rate_rate)  # λ
        if data.wants_likelihood:
            tally = data.tally
            zeros = tally.zeros * log_zero_inflated_zero(ppl, 1 - gate, rate)
            positives = tally.positives * (safe_log(ppl, 1 - gate) - rate) + tally.total * ppl.xp.log(rate)
            ppl.factor("counts", zeros + positives - tally.log_factorials)
        else:
            generate_gated_counts(ppl, data, ppl.dist.Bernoulli(probs=gate), rate)

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """1 − gate."""
        return cells.everywhere(1 - sites["gate"])

    def observation(self, sites: Sites, cells: Cells) -> ZeroInflated:
        return ZeroInflated(cells.everywhere(sites["rate"]), self.exposure_at(sites, cells))
