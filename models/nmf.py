"""Non-negative matrix factorization (Lee and Seung), the baseline."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from zipfact.errors import require_choice
from zipfact.models.bpf import GammaFactors
from zipfact.models.core.cells import Cells, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import poisson_factorization, rates_at
from zipfact.models.core.namespace import Namespace
from zipfact.models.core.observations import Poisson, UnitNormal


@dataclass(frozen=True, kw_only=True)
class NMF(GammaFactors):
    """r_ui ~ Poisson(θ_u·β_i) under the loss "kl", or Normal(θ_u·β_i, 1) under "l2". An absent pair is a zero.

    Its own method, em, maximises the likelihood. The priors serve only the generic methods and simulation.
    """

    name: ClassVar[str] = "nmf"
    blank_rate: ClassVar[float] = 1.0

    loss: Literal["kl", "l2"] = "kl"
    user_shape: float = 1.0
    item_shape: float = 1.0
    item_rate: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("loss", self.loss, ("kl", "l2"))

    def declare(self, ppl: Namespace, data: Data) -> None:
        user_taste, item_taste = self.declare_tastes(ppl, data)
        if self.loss == "kl":
            poisson_factorization(ppl, data, user_taste, item_taste)
        elif data.observed:
            squares = ((user_taste.T @ user_taste) * (item_taste.T @ item_taste)).sum()
            squares = squares - (rates_at(ppl, data.unknown, user_taste, item_taste) ** 2).sum()
            cross = (ppl.array(data.values) * rates_at(ppl, data.stored, user_taste, item_taste)).sum()
            constant = float(data.values @ data.values) + data.counts.known_cells * math.log(2 * math.pi)
            ppl.factor("counts", cross - (squares + constant) / 2)
        else:
            ppl.normal("counts", user_taste @ item_taste.T, 1.0, data.shape)

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        return (Poisson if self.loss == "kl" else UnitNormal)(self.taste_at(sites, cells))
