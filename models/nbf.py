"""Negative-binomial factorization, in its sparse form (Zhou, 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from zipfact.counts.table import Counts
from zipfact.models.core.cells import Cells, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import rates_at, safe_log, total_rate
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import NegativeBinomial
from zipfact.models.hpf import HierarchicalFactors

_LEAST_STOP = 2.0**-24  # draws are kept in float32, where p may round to 1


@dataclass(frozen=True, kw_only=True)
class NBF(HierarchicalFactors):
    """r_ui ~ NegativeBinomial(shape θ_u·β_i, p_u), with HPF's priors: for counts that come in bursts.

    The mean is θ_u·β_i p_u / (1 − p_u), and the variance is 1 / (1 − p_u) times that. A count weighs on the latent
    factors as its logarithm does, so a huge one cannot own the fit.

    Attributes:
        repeat_shape, stop_shape: of the Beta prior on p_u, the site "user_dispersion".
    """

    name: ClassVar[str] = "nbf"

    repeat_shape: float = 1.0
    stop_shape: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("repeat_shape", "stop_shape")

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().sites, "user_dispersion": ("user",)}

    def for_counts(self, counts: Counts) -> Self:
        # Each stored pair is at least one burst, however large it is.
        return self._expecting(counts.nonzeros if counts.total else 0, counts)

    def declare(self, ppl: Namespace, data: Data) -> None:
        user_taste, item_taste = self.declare_tastes(ppl, data)
        repeat = ppl.beta("user_dispersion", self.repeat_shape, self.stop_shape, data.shape[:1])
        if not data.observed:
            rates = ppl.gamma("burst_rate", user_taste @ item_taste.T, (1 / repeat - 1)[:, None], data.shape)
            ppl.sample("counts", ppl.dist.Poisson(rates), data.shape)
            return
        log_density = ppl.array(data.counts.matrix.sum(axis=1)) @ ppl.xp.log(repeat) - data.tally.log_factorials
        log_density += total_rate(ppl, data, ppl.xp.log1p(-repeat)[:, None] * user_taste, item_taste)
        if data.augmented:
            _declare_seats(ppl, data, user_taste, item_taste)
        else:
            shapes = rates_at(ppl, data.stored, user_taste, item_taste)
            log_density += (ppl.log_gamma(shapes + ppl.array(data.values)) - ppl.log_gamma(shapes)).sum()
        ppl.factor("counts", log_density)

    def observation(self, sites: Sites, cells: Cells) -> NegativeBinomial:
        shape, repeat = self.taste_at(sites, cells), sites["user_dispersion"]
        odds = (repeat / np.maximum(1 - repeat, _LEAST_STOP)).astype(sites["user_taste"].dtype)
        return NegativeBinomial(shape * cells.of_users(odds), shape)


def _declare_seats(ppl: Namespace, data: Data, user_taste: Array, item_taste: Array) -> None:
    """Γ(z + r) / Γ(z) = Π_j (z + j) over a count's r units. Each opens a burst of one factor, or joins the j before."""
    units = data.values.astype(np.int64)
    rows, columns = (np.repeat(places, units) for places in data.stored)
    before = np.arange(len(rows)) - np.repeat(np.cumsum(units) - units, units)
    opening = ppl.xp.log(ppl.take(user_taste, rows)) + ppl.xp.log(ppl.take(item_taste, columns))
    log_weights = ppl.xp.hstack([opening, safe_log(ppl, ppl.array(before[:, None]))])
    n_choices = log_weights.shape[1]
    # The uniform choice only declares the site. The factor takes it out again.
    seats = ppl.sample("seat", ppl.dist.Categorical(ppl.array(np.full(n_choices, 1 / n_choices))), (len(rows),))
    chosen = ppl.array(ppl.array(seats)[:, None] == ppl.array(np.arange(n_choices)))
    ppl.factor("seat_weight", (chosen * log_weights).sum(-1) + float(np.log(n_choices)))
