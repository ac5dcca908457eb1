"""Factors of a posterior: a distribution over each entry of one site."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from zipfact.inference.kernels.reference import MIN_DRAW, Kernels
from zipfact.models.core import special
from zipfact.models.core.namespace import Array
from zipfact.models.core.special import betaln, digamma, expit, gammaln, xlog1py, xlogy

_NARROW = 100.0  # as if from this many observations


@dataclass(eq=False)
class Factor(ABC):
    """The parameters broadcast to the shape of the site. Lists and PyTorch tensors become NumPy arrays."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | tuple) or hasattr(value, "detach"):
                # A tensor keeps its precision, from which the checker knows how much rounding to allow.
                setattr(self, name, value.detach().cpu().numpy() if hasattr(value, "detach") else as_floats(value))

    @property
    @abstractmethod
    def mean(self) -> Array: ...

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Array: ...

    @property
    def parameters(self) -> dict[str, Array]:
        """Each in the shape of the site."""
        names = [field.name for field in fields(self)]
        shape = np.broadcast_shapes(*(np.shape(getattr(self, name)) for name in names))
        return {name: np.broadcast_to(getattr(self, name), shape) for name in names}

    def map(self, function: Callable[[Array], Array]) -> Self:
        return type(self)(**{name: function(value) for name, value in self.parameters.items()})

    def take(self, rows: Array) -> Self:
        """These rows, with any expectations that are already worked out."""
        part = self.map(lambda parameter: parameter[rows])
        for name in vars(self).keys() - vars(part).keys():
            setattr(part, name, getattr(self, name)[rows])
        return part

    def put(self, rows: Array, part: Self) -> None:
        """Overwrite these rows in place. Every parameter must have its own array in the shape of the site."""
        for name, values in vars(self).items():
            values[rows] = getattr(part, name)

    def blend(self, target: Self, weight: Array) -> Self:
        """Move the natural parameters toward the target's. `weight` is one number, or one for each row."""
        old, new = self.parameters, target.parameters
        return type(self)(**{name: _between(old[name], new[name], weight) for name in old})

    def centred_on(self, mean: Array) -> "Factor":
        """A narrow factor with this mean, of the same family where that has one."""
        return Point(mean)

    def prepared(self, kernels: Kernels) -> Self:
        """The same factor with the expectations that a sweep will ask for, worked out by these kernels."""
        return self


@dataclass(eq=False)
class Gamma(Factor):
    """Gamma(shape, rate) over each entry of a site."""

    shape: Array
    rate: Array

    @cached_property
    def mean(self) -> Array:
        return self.shape / self.rate

    @cached_property
    def geometric_mean(self) -> Array:
        """exp E[log x]."""
        return np.exp(digamma(self.shape)) / self.rate

    @property
    def log_mean(self) -> Array:
        """E[log x]."""
        return digamma(self.shape) - np.log(self.rate)

    @property
    def variance(self) -> Array:
        return self.mean / self.rate

    def draw(self, rng: np.random.Generator) -> Array:
        standard = rng.standard_gamma(self.shape, np.broadcast(self.shape, self.rate).shape or None)
        return np.maximum(standard / self.rate, MIN_DRAW)

    def prepared(self, kernels: Kernels) -> Self:
        ready = type(self)(kernels.cast(self.shape), kernels.cast(self.rate))
        ready.mean, ready.geometric_mean = kernels.gamma_moments(ready.shape, ready.rate)
        return ready

    def centred_on(self, mean: Array) -> Factor:
        return Gamma(np.full(np.shape(mean), _NARROW), _NARROW / np.maximum(mean, 1e-12))

    def divergence_from_gamma(self, kernels: Kernels, shape: float, rate: Array) -> Array:
        return kernels.gamma_divergence(self.shape, self.rate, shape, rate)


@dataclass(eq=False)
class Annealed(Gamma):
    """A Gamma of the warm-up, by which counts are split as if its geometric mean were `softened`. No fit has one."""

    softened: Array

    @cached_property
    def geometric_mean(self) -> Array:
        return self.softened

    def prepared(self, kernels: Kernels) -> Self:
        return replace(self)


def cooled(block: Factor) -> Factor:
    return Gamma(block.shape, block.rate) if isinstance(block, Annealed) else block


@dataclass(eq=False)
class Beta(Factor):
    """Beta(yes, no) over each entry of a site, with mean yes / (yes + no)."""

    yes: Array
    no: Array

    @property
    def mean(self) -> Array:
        return self.yes / (self.yes + self.no)

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self.mean) / (self.yes + self.no + 1)

    @cached_property
    def log_mean(self) -> Array:
        """E[log x]."""
        return _digamma(self.yes) - _digamma(self.yes + self.no)

    @cached_property
    def log_complement(self) -> Array:
        """E[log(1 − x)]."""
        return _digamma(self.no) - _digamma(self.yes + self.no)

    def draw(self, rng: np.random.Generator) -> Array:
        return np.clip(rng.beta(self.yes, self.no), MIN_DRAW, 1 - 1e-16)

    def centred_on(self, mean: Array) -> Factor:
        return Beta(_NARROW * mean + 1, _NARROW * (1 - mean) + 1)

    def divergence_from_beta(self, yes: float, no: float) -> Array:
        cross = (self.yes - yes) * self.log_mean + (self.no - no) * self.log_complement
        return np.sum(betaln(yes, no) - _library(self.yes)[1].betaln(self.yes, self.no) + cross)


@dataclass(eq=False)
class Dirichlet(Factor):
    """Dirichlet(concentration) over the last axis of a site."""

    concentration: Array

    @property
    def mean(self) -> Array:
        return self.concentration / self.concentration.sum(-1, keepdims=True)

    @cached_property
    def geometric_mean(self) -> Array:
        return _library(self.concentration)[0].exp(self.log_mean)

    @property
    def log_mean(self) -> Array:
        """E[log x]."""
        return _digamma(self.concentration) - _digamma(self.concentration.sum(-1, keepdims=True))

    def draw(self, rng: np.random.Generator) -> Array:
        parts = Gamma(self.concentration, 1.0).draw(rng)
        return parts / parts.sum(-1, keepdims=True)

    def centred_on(self, mean: Array) -> Factor:
        return Dirichlet(_NARROW * mean + 1 / mean.shape[-1])

    def divergence_from_dirichlet(self, concentration: float) -> Array:
        """From the symmetric Dirichlet."""
        own, size = self.concentration, self.concentration.shape[-1]
        log_gamma = _library(own)[1].gammaln
        entries = gammaln(concentration) - log_gamma(own) + (own - concentration) * self.log_mean
        return np.sum(log_gamma(own.sum(-1)) - gammaln(size * concentration)) + entries.sum()


@dataclass(eq=False)
class Normal(Factor):
    """Normal(mean, standard deviation) over each entry of a site."""

    location: Array
    scale: Array

    @classmethod
    def from_natural(cls, pull: Array, precision: Array) -> Self:
        """From precision × mean, and the precision."""
        return cls(pull / precision, precision**-0.5)

    @property
    def mean(self) -> Array:
        return self.location

    @property
    def sd(self) -> Array:
        return self.scale

    @property
    def variance(self) -> Array:
        return self.scale**2

    @property
    def second_moment(self) -> Array:
        """E[x²]."""
        return self.location**2 + self.variance

    def draw(self, rng: np.random.Generator) -> Array:
        return rng.normal(self.location, self.scale)

    def blend(self, target: Self, weight: Array) -> Self:
        old, new = self.scale**-2.0, target.scale**-2.0
        return self.from_natural(_between(old * self.mean, new * target.mean, weight), _between(old, new, weight))

    def centred_on(self, mean: Array) -> Factor:
        return Normal(mean, _NARROW**-0.5)

    def divergence_from_normal(self, location: float, scale: float) -> Array:
        ratio = (self.scale / scale) ** 2
        return np.sum(ratio + ((self.location - location) / scale) ** 2 - 1 - _library(ratio)[0].log(ratio)) / 2


@dataclass(eq=False)
class Bernoulli(Factor):
    """Bernoulli(probs) over each entry of a site: the probability of 1."""

    probs: Array

    @property
    def mean(self) -> Array:
        return self.probs

    @property
    def variance(self) -> Array:
        return self.probs * (1 - self.probs)

    def draw(self, rng: np.random.Generator) -> Array:
        return np.asarray(rng.random(np.shape(self.probs)) < self.probs, dtype=float)


@dataclass(eq=False)
class Categorical(Factor):
    """Categorical(probs) over each entry of a site. `probs` has one more axis than the site: the categories."""

    probs: Array

    @property
    def mean(self) -> Array:
        """The mean of the one-hot vector, which is `probs`."""
        return self.probs

    def draw(self, rng: np.random.Generator) -> Array:
        return Multinomial(1, self.probs).draw(rng).argmax(-1)


@dataclass(eq=False)
class Multinomial(Factor):
    """Multinomial(total, probs): a total that is split over the last axis of a site. `total` lacks that axis."""

    total: Array
    probs: Array

    @property
    def parameters(self) -> dict[str, Array]:
        *rows, parts = np.broadcast_shapes((*np.shape(self.total), 1), np.shape(self.probs))
        return {"total": np.broadcast_to(self.total, rows), "probs": np.broadcast_to(self.probs, (*rows, parts))}

    @property
    def mean(self) -> Array:
        return np.expand_dims(self.total, -1) * self.probs

    def draw(self, rng: np.random.Generator) -> Array:
        total, probs = map(as_floats, self.parameters.values())
        return rng.multinomial(total.round().astype(np.int64), probs / probs.sum(-1, keepdims=True)).astype(float)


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
            return np.log(self.geometric_mean)

    @property
    def log_complement(self) -> Array:
        with np.errstate(divide="ignore"):
            return np.log1p(-self.value)

    def draw(self, rng: np.random.Generator) -> Array:
        return self.value

    def divergence_from_gamma(self, kernels: Kernels, shape: float, rate: Array) -> Array:
        return -kernels.gamma_log_density(self.value, shape, rate)

    def divergence_from_beta(self, yes: float, no: float) -> float:
        return float(np.sum(betaln(yes, no) - xlogy(yes - 1, self.value) - xlog1py(no - 1, -self.value)))

    def divergence_from_dirichlet(self, concentration: float) -> float:
        size = self.value.shape[-1]
        normaliser = gammaln(concentration) - gammaln(size * concentration) / size
        return float(np.sum(normaliser - xlogy(concentration - 1, self.value)))

    def divergence_from_normal(self, location: float, scale: float) -> float:
        return float(np.sum(((self.value - location) / scale) ** 2 + np.log(2 * np.pi * scale**2)) / 2)


@dataclass(eq=False)
class Moments(Point):
    """All that a sweep reads of a factor over positive values."""

    geometric: Array

    @classmethod
    def of(cls, factor: Gamma | Point) -> Self:
        return cls(factor.mean, factor.geometric_mean)

    @property
    def geometric_mean(self) -> Array:
        return self.geometric


def as_floats(value: Array) -> Array:
    """Numbers of any library as a NumPy array of float64."""
    return np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value, dtype=float)


def _library(array: Array) -> tuple[Any, Any]:
    """NumPy and SciPy's special functions; or JAX's, while a sweep is being compiled for a GPU."""
    jax = sys.modules.get("jax")
    return (jax.numpy, jax.scipy.special) if jax and isinstance(array, jax.core.Tracer) else (np, special)


def _digamma(array: Array) -> Array:
    return _library(array)[1].digamma(array)


def _between(old: Array, new: Array, weight: Array) -> Array:
    weight = np.reshape(weight, np.shape(weight) + (1,) * (np.ndim(old) - np.ndim(weight)))
    return (1 - weight) * old + weight * new


# Saved fits name their factors' families and parameters, so none of these names may change.
FAMILIES: dict[str, type[Factor]] = {
    family.__name__: family
    for family in (Gamma, Beta, Dirichlet, Normal, Bernoulli, Categorical, Multinomial, LogNormal, LogitNormal, Point)
}
