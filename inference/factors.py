"""Factors of a posterior: a distribution over each entry of one site."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import betaln, digamma, expit, gammaln, xlog1py, xlogy

from zipfact.inference.kernels.reference import Kernels
from zipfact.models.namespace import Array


@dataclass(eq=False)
class Factor(ABC):
    """The first parameter has the shape of the site, and the others broadcast against it."""

    @property
    @abstractmethod
    def mean(self) -> Array: ...

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Array: ...

    @property
    def parameters(self) -> dict[str, Array]:
        """Each in the shape of the site."""
        names = [field.name for field in fields(self)]
        shape = np.shape(getattr(self, names[0]))
        return {name: np.broadcast_to(getattr(self, name), shape) for name in names}

    def map(self, function: Callable[[Array], Array]) -> Self:
        return type(self)(**{name: function(value) for name, value in self.parameters.items()})

    def take(self, rows: Array) -> Self:
        return self.map(lambda parameter: parameter[rows])

    def prepared(self, kernels: Kernels) -> Self:
        """The same factor with the expectations that a sweep will ask for, worked out by these kernels."""
        return self


@dataclass(eq=False)
class Gamma(Factor):
    shape: Array
    rate: Array

    @cached_property
    def mean(self) -> Array:
        return self.shape / self.rate

    @cached_property
    def geometric_mean(self) -> Array:
        """exp E[log x]."""
        return np.exp(digamma(self.shape)) / self.rate

    def draw(self, rng: np.random.Generator) -> Array:
        # A small shape can give exactly 0, which has no logarithm.
        return np.maximum(rng.standard_gamma(self.shape) / self.rate, 1e-150)

    def prepared(self, kernels: Kernels) -> Self:
        ready = type(self)(kernels.cast(self.shape), kernels.cast(self.rate))
        ready.mean, ready.geometric_mean = kernels.gamma_moments(ready.shape, ready.rate)
        return ready

    def divergence_from_gamma(self, kernels: Kernels, shape: float, rate: Array) -> Array:
        return kernels.gamma_divergence(self.shape, self.rate, shape, rate)


@dataclass(eq=False)
class Beta(Factor):
    yes: Array
    no: Array

    @property
    def mean(self) -> Array:
        return self.yes / (self.yes + self.no)

    @property
    def log_mean(self) -> Array:
        """E[log x]."""
        return digamma(self.yes) - digamma(self.yes + self.no)

    @property
    def log_complement(self) -> Array:
        """E[log(1 − x)]."""
        return digamma(self.no) - digamma(self.yes + self.no)

    def draw(self, rng: np.random.Generator) -> Array:
        return np.clip(rng.beta(self.yes, self.no), 1e-150, 1 - 1e-16)

    def divergence_from_beta(self, yes: float, no: float) -> float:
        cross = (self.yes - yes) * self.log_mean + (self.no - no) * self.log_complement
        return float(np.sum(betaln(yes, no) - betaln(self.yes, self.no) + cross))


@dataclass(eq=False)
class Binomial(Factor):
    """How many of some alike indicators are on."""

    trials: Array
    probability: Array

    @property
    def mean(self) -> Array:
        return self.trials * self.probability

    def draw(self, rng: np.random.Generator) -> Array:
        return rng.binomial(self.trials, self.probability)


@dataclass(eq=False)
class LogNormal(Factor):
    location: Array
    scale: Array

    @property
    def mean(self) -> Array:
        return np.exp(self.location + self.scale**2 / 2)

    def draw(self, rng: np.random.Generator) -> Array:
        return np.exp(rng.normal(self.location, self.scale))


@dataclass(eq=False)
class LogitNormal(Factor):
    location: Array
    scale: Array

    @property
    def mean(self) -> Array:
        nodes, weights = np.polynomial.hermite_e.hermegauss(64)
        values = expit(np.multiply.outer(self.scale, nodes) + np.expand_dims(self.location, -1))
        return values @ weights / weights.sum()

    def draw(self, rng: np.random.Generator) -> Array:
        return expit(rng.normal(self.location, self.scale))


@dataclass(eq=False)
class Point(Factor):
    """A known value. It stands in for any factor, so updates that read expectations also serve Gibbs sampling.

    Its divergence from a prior is minus its log density, which turns an ELBO into the log joint.
    """

    value: Array

    @property
    def mean(self) -> Array:
        return self.value

    @property
    def geometric_mean(self) -> Array:
        return self.value

    @property
    def log_mean(self) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.value)

    @property
    def log_complement(self) -> Array:
        with np.errstate(divide="ignore"):
            return np.log1p(-self.value)

    def draw(self, rng: np.random.Generator) -> Array:
        return self.value

    def divergence_from_gamma(self, kernels: Kernels, shape: float, rate: Array) -> Array:
        return np.sum(gammaln(shape) - xlogy(shape, rate) - xlogy(shape - 1, self.value) + rate * self.value)

    def divergence_from_beta(self, yes: float, no: float) -> float:
        return float(np.sum(betaln(yes, no) - xlogy(yes - 1, self.value) - xlog1py(no - 1, -self.value)))


# Saved fits name their factors' families and parameters, so none of these names may change.
FAMILIES: dict[str, type[Factor]] = {family.__name__: family for family in (Gamma, Beta, LogNormal, LogitNormal, Point)}
