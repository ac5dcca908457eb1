"""What a model says of single cells, given one value of its sites. Arrays have the shape of the cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from zipfact.models.core.cells import Floats
from zipfact.models.core.special import betaln, gammaln, xlogy

# NumPy draws no Poisson beyond about 9e18, which the tails of a vague posterior can reach.
_LARGEST_RATE = 1e18
_TINY = 1e-300


@dataclass(frozen=True)
class Poisson:
    """A count with this rate in each cell."""

    rate: Floats

    @property
    def mean(self) -> Floats:
        """The mean of what `draw` gives."""
        return self.rate

    @property
    def expected(self) -> Floats:
        """The mean of the cell, taking an absent pair as 0."""
        return self.mean

    @property
    def positive_mean(self) -> Floats:
        """The mean given that the count is not 0."""
        rate = _above_zero(self.rate)
        mean: Floats = -rate / np.expm1(-rate)
        return mean

    def rescaled(self, times: float) -> Self:
        """With so many times as much of what is counted."""
        return replace(self, rate=self.rate * times)

    def draw(self, rng: np.random.Generator) -> Floats:
        return rng.poisson(np.minimum(self.rate, _LARGEST_RATE)).astype(float)

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        log_probability: Floats = xlogy(values, self.rate) - self.rate - gammaln(values + 1)
        return log_probability

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        """A draw given that it is not 0: the first event, and those in the time that is left."""
        return 1 + Poisson(_after_first_event(_above_zero(self.rate), rng)).draw(rng)

    def log_positive(self, values: Floats) -> Floats:
        """The log probability of values above 0, given that they are."""
        plain = Poisson(_above_zero(self.rate))
        log_probability: Floats = plain.log_probability(values, values > 0) - np.log(-np.expm1(-plain.rate))
        return log_probability


def _above_zero(values: Floats) -> Floats:
    return np.maximum(values, _TINY, dtype=float)


def _after_first_event(rate: Floats, rng: np.random.Generator) -> Floats:
    """What is left of a Poisson process's rate after its first event, given that it has one."""
    left: Floats = np.maximum(rate + np.log1p(rng.random(rate.shape) * np.expm1(-rate)), 0)
    return left


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """A count with the mean `rate` and the variance rate + rate² / shape."""

    shape: Floats

    @property
    def _odds(self) -> Floats:
        return _above_zero(self.rate / _above_zero(self.shape))

    @property
    def bursts(self) -> Floats:
        """The count is a Poisson number of logarithmic bursts, and this is their rate: −log P(0)."""
        return _above_zero(self.shape * np.log1p(self._odds))

    @property
    def positive_mean(self) -> Floats:
        mean: Floats = self._odds / np.log1p(self._odds) * Poisson(self.bursts).positive_mean
        return mean

    def rescaled(self, times: float) -> Self:
        return replace(self, rate=self.rate * times, shape=self.shape * times)

    def draw(self, rng: np.random.Generator) -> Floats:
        return Poisson(rng.gamma(self.shape, self._odds)).draw(rng)

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        odds = self._odds
        first = rng.logseries(np.minimum(odds / (1 + odds), 1 - 1e-15))
        drawn: Floats = Poisson(rng.gamma(_after_first_event(self.bursts, rng) / np.log1p(odds), odds)).draw(rng)
        return first + drawn

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        shape, odds = _above_zero(self.shape), self._odds
        ways = np.where(values > 0, -np.log(values + shape) - betaln(values + 1, shape), 0)
        log_probability: Floats = ways - values * np.log1p(1 / odds) - self.bursts
        return log_probability

    def log_positive(self, values: Floats) -> Floats:
        log_probability: Floats = self.log_probability(values, values > 0) - np.log(-np.expm1(-self.bursts))
        return log_probability


class Positives(Protocol):
    """The distribution of a count given that it is not 0."""

    @property
    def positive_mean(self) -> Floats: ...

    def draw_positive(self, rng: np.random.Generator) -> Floats: ...

    def log_positive(self, values: Floats) -> Floats: ...


@dataclass(frozen=True)
class ZeroModified(Poisson):
    """0 with probability e^−zero_exponent, and otherwise one of `positives`. `rate` is whatever the model calls so."""

    zero_exponent: Floats
    positives: Positives

    @property
    def mean(self) -> Floats:
        mean: Floats = -np.expm1(-self.zero_exponent) * self.positive_mean
        return mean

    @property
    def positive_mean(self) -> Floats:
        return self.positives.positive_mean

    def rescaled(self, times: float) -> Self:
        return replace(self, rate=self.rate * times, zero_exponent=self.zero_exponent * times)

    def draw(self, rng: np.random.Generator) -> Floats:
        return self.draw_positive(rng) * (rng.standard_exponential(self.rate.shape) < self.zero_exponent)

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        return self.positives.draw_positive(rng)

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        with np.errstate(divide="ignore"):
            present = np.log(-np.expm1(-self.zero_exponent)) + self.log_positive(np.where(values > 0, values, 1))
        return np.where(values > 0, present, -self.zero_exponent)

    def log_positive(self, values: Floats) -> Floats:
        return self.positives.log_positive(values)


@dataclass(frozen=True)
class UnitNormal(Poisson):
    """Normal(rate, 1), the reading of a squared loss."""

    def draw(self, rng: np.random.Generator) -> Floats:
        return rng.normal(self.rate)

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        log_probability: Floats = -((values - self.rate) ** 2 + np.log(2 * np.pi)) / 2
        return log_probability


@dataclass(frozen=True)
class ZeroInflated(Poisson):
    """Poisson where the pair is exposed, else 0."""

    exposure: Floats

    @property
    def mean(self) -> Floats:
        return self.exposure * self.rate

    def draw(self, rng: np.random.Generator) -> Floats:
        return super().draw(rng) * (rng.random(self.rate.shape) < self.exposure)

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        with np.errstate(divide="ignore"):
            exposed = np.log(self.exposure) + super().log_probability(values, stored)
            return np.where(values > 0, exposed, np.logaddexp(np.log1p(-self.exposure), exposed))


@dataclass(frozen=True)
class Hurdle(Poisson):
    """Present with probability 1 − e^−presence_rate, and then offset + Poisson. `mean` and `draw` assume presence."""

    presence_rate: Floats
    offset: float

    @property
    def mean(self) -> Floats:
        return self.offset + self.rate

    @property
    def expected(self) -> Floats:
        expected: Floats = -np.expm1(-self.presence_rate) * self.mean
        return expected

    @property
    def positive_mean(self) -> Floats:
        return self.mean if self.offset else super().positive_mean

    def rescaled(self, times: float) -> Self:
        return replace(self, presence_rate=self.presence_rate * times)

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        return self.draw(rng) if self.offset else super().draw_positive(rng)

    def draw(self, rng: np.random.Generator) -> Floats:
        return self.offset + super().draw(rng)

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        with np.errstate(divide="ignore"):
            present = np.log(-np.expm1(-self.presence_rate))
        value = super().log_probability(np.maximum(values - self.offset, 0), stored)
        return np.where(stored, present + np.where(values < self.offset, -np.inf, value), -self.presence_rate)


@dataclass(frozen=True)
class Answers(Poisson):
    """One of the answers of `scale`, whose mean is `rate`. An absent pair says nothing, so it has probability 1."""

    scale: Floats
    chances: Callable[[], Floats]  # of each answer, along a last axis; ranking needs only the mean

    @property
    def positive_mean(self) -> Floats:
        return self.mean

    def draw(self, rng: np.random.Generator) -> Floats:
        return answer_at(self.scale, self.chances(), rng.random((*self.rate.shape, 1)))

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        return self.draw(rng)

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        with np.errstate(divide="ignore"):
            return np.where(stored, np.log((self.chances() * (values[..., None] == self.scale)).sum(-1)), 0.0)


def answer_at(scale: Floats, chances: Floats, quantile: Floats | float) -> Floats:
    """The least answer whose cumulative chance reaches the quantile."""
    answers: Floats = scale[(chances[..., :-1].cumsum(-1) < quantile).sum(-1)]
    return answers
