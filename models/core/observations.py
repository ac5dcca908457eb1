"""What a model says of single cells, given one value of its sites. Arrays have the shape of the cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, xlogy

from zipfact.models.core.cells import Floats

# NumPy draws no Poisson beyond about 9e18, which the tails of a vague posterior can reach.
_LARGEST_RATE = 1e18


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

    def rescaled(self, times: float) -> Self:
        """With so many times as much of what is counted."""
        return replace(self, rate=self.rate * times)

    def draw(self, rng: np.random.Generator) -> Floats:
        return rng.poisson(np.minimum(self.rate, _LARGEST_RATE)).astype(float)

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        log_probability: Floats = xlogy(values, self.rate) - self.rate - gammaln(values + 1)
        return log_probability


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

    def rescaled(self, times: float) -> Self:
        return replace(self, presence_rate=self.presence_rate * times)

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

    def draw(self, rng: np.random.Generator) -> Floats:
        return answer_at(self.scale, self.chances(), rng.random((*self.rate.shape, 1)))

    def log_probability(self, values: Floats, stored: NDArray[np.bool_]) -> Floats:
        with np.errstate(divide="ignore"):
            return np.where(stored, np.log((self.chances() * (values[..., None] == self.scale)).sum(-1)), 0.0)


def answer_at(scale: Floats, chances: Floats, quantile: Floats | float) -> Floats:
    """The least answer whose cumulative chance reaches the quantile."""
    answers: Floats = scale[(chances[..., :-1].cumsum(-1) < quantile).sum(-1)]
    return answers
