"""ZIP regression by EM, with one Newton step for each part, and then one on the likelihood itself to finish quickly."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import expit, gammaln, log_expit

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.limits import require_finite
from zipfact.inference.posterior.families import Point
from zipfact.inference.protocol import State, Step, Updates
from zipfact.models.core.cells import Floats
from zipfact.models.core.namespace import Array
from zipfact.models.zip_regression import ZIPRegression

# A row that is zero may have any rate at all. Capped here, its square is still finite.
_MAX_LOG_RATE = 300


class Regression(NamedTuple):
    """The known rows. `both` is the coefficients of the rate, B, followed by those of the zeros, g."""

    values: Floats
    rate_design: Floats  # X
    zero_design: Floats  # W
    offset: Floats

    @classmethod
    def of(cls, model: ZIPRegression, counts: Counts) -> "Regression":
        known, inputs = ~counts.unknown.toarray()[:, 0], model.inputs(counts)
        parts = (inputs[name][known] for name in ("user_rate_design", "user_zero_design", "user_offset"))
        return cls(counts.matrix.toarray()[known, 0], *parts)

    def linear(self, both: Floats) -> tuple[Floats, Floats]:
        """log λ and logit w."""
        of_rate, of_zero = np.split(both, [self.rate_design.shape[1]])
        return np.minimum(self.rate_design @ of_rate + self.offset, _MAX_LOG_RATE), self.zero_design @ of_zero

    def log_likelihood(self, both: Floats) -> float:
        log_rate, logits = self.linear(both)
        exposed = log_expit(-logits) + self.values * log_rate - np.exp(log_rate) - gammaln(self.values + 1)
        return float(np.where(self.values > 0, exposed, np.logaddexp(log_expit(logits), exposed)).sum())

    def derivatives(self, both: Floats) -> tuple[Floats, Floats, Floats]:
        """The gradient; the information had the structural zeros been labelled; and the observed information."""
        log_rate, logits = self.linear(both)
        rate, gate, x, w = np.exp(log_rate), expit(logits), self.rate_design, self.zero_design
        structural = (self.values == 0) * expit(logits + rate)  # τ
        gradient = np.concatenate([((1 - structural) * (self.values - rate)) @ x, (structural - gate) @ w])
        complete, size = np.zeros((len(both), len(both))), x.shape[1]
        complete[:size, :size] = x.T * ((1 - structural) * rate) @ x
        complete[size:, size:] = w.T * (gate * (1 - gate)) @ w
        doubt = np.sqrt(structural * (1 - structural))[:, None] * np.hstack([rate[:, None] * x, w])
        return gradient, complete, complete - doubt.T @ doubt

    def covariance(self, both: Floats) -> Floats:
        """The inverse of the observed information, or NaN where the likelihood has no peak here."""
        gradient, _, information = self.derivatives(both)
        scales = np.sqrt(np.abs(np.diag(information)))
        if scales.min() > 1e-6 and np.linalg.eigvalsh(information / np.outer(scales, scales)).min() > 1e-12:
            covariance = np.linalg.inv(information)
            # Where a covariate separates the zeros, the likelihood levels off while the steps stay long.
            if np.abs(covariance @ gradient).max() < 1e-3:
                return covariance
        return np.full_like(information, np.nan)


def _newton(objective: Callable[[Floats], float], at: Floats, gradient: Floats, information: Floats) -> Floats:
    """One step, halved until the objective does not fall."""
    require_finite(np.append(gradient, information), "Look for a huge count, covariate or offset.")
    scales = np.sqrt(np.abs(np.diag(information))) + 1e-100
    change = np.linalg.lstsq(information / np.outer(scales, scales), gradient / scales)[0] / scales
    # Far from the peak a quadratic is a poor guide, and could throw the gate to exactly 0 or 1.
    change /= max(1, np.abs(change).max() / 2)
    before = objective(at)
    candidates = (at + change / 2**halvings for halvings in range(20))
    return next((candidate for candidate in candidates if objective(candidate) >= before), at)


class ZIPRegressionUpdates(Updates[ZIPRegression]):
    """The designs are dense and small, so they stay here and the shards go unused."""

    objective_name: ClassVar[str] = "log_likelihood"
    sweeps: ClassVar[int] = 1000
    tolerance: ClassVar[float] = 1e-12
    if_not_converged: ClassVar[str] = (
        "More sweeps (--sweeps) may improve it, unless a column separates the zeros or there are too few of them."
    )

    @classmethod
    def precision(cls, model: ZIPRegression) -> DTypeLike:
        return np.float64

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        self.rows = Regression.of(self.model, counts)
        return []

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        rows = Regression.of(self.model, counts)
        positive = rows.values > 0
        if not positive.any():
            raise InputError("Every count is zero, so the likelihood cannot tell the gate from the rate.")
        of_rate = np.linalg.lstsq(rows.rate_design[positive], np.log(rows.values[positive]) - rows.offset[positive])[0]
        of_zero = np.zeros(rows.zero_design.shape[1])
        of_zero[0] = np.log(((~positive).sum() + 0.5) / (len(positive) + positive.sum()))
        return State({}, {}, {"rate_standardised": Point(of_rate), "zero_standardised": Point(of_zero)})

    def sweep(self, shards: Sequence[Shard], state: State, step: Step) -> State:
        rows, both = self.rows, _both(state)
        gradient, complete, _ = rows.derivatives(both)
        both = _newton(rows.log_likelihood, both, gradient, complete)
        gradient, _, observed = rows.derivatives(both)
        both = _newton(rows.log_likelihood, both, gradient, observed)
        parts = zip(self.model.sites, np.split(both, [rows.rate_design.shape[1]]), strict=True)
        return State({}, {}, {site: step(site, Point(values)) for site, values in parts})

    def objective(self, shards: Sequence[Shard], state: State) -> float:
        return self.rows.log_likelihood(_both(state))

    def at_optimum(self, shards: Sequence[Shard], state: State) -> bool:
        return bool(np.isfinite(self.rows.covariance(_both(state))).all())


def _both(state: State) -> Array:
    return np.concatenate([state.shared["rate_standardised"].mean, state.shared["zero_standardised"].mean])
