"""Factors that only compiled programs have. Every parameter begins with the axes of its site."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np

from zipfact.inference.loops import KERNELS
from zipfact.inference.posterior.families import FAMILIES, Factor, Gamma, Point
from zipfact.models.core.namespace import Array
from zipfact.models.core.special import digamma, gammaln, multigammaln, xlogy


@dataclass(eq=False)
class InverseGamma(Factor):
    """1 / x is Gamma(shape, rate). Its mean is infinite unless the shape is above 1."""

    shape: Array
    rate: Array

    @property
    def mean(self) -> Array:
        with np.errstate(divide="ignore"):
            return self.rate / np.maximum(self.shape - 1, 0)

    @property
    def variance(self) -> Array:
        with np.errstate(divide="ignore"):
            return self.mean**2 / np.maximum(self.shape - 2, 0)

    @property
    def log_mean(self) -> Array:
        return np.log(self.rate) - digamma(self.shape)

    def draw(self, rng: np.random.Generator) -> Array:
        return 1 / Gamma(self.shape, self.rate).draw(rng)

    def centred_on(self, mean: Array) -> Factor:
        return InverseGamma(np.full(np.shape(mean), 101.0), 100 * mean)

    def entropy(self) -> float:
        return float(np.sum(self.shape + self.log_mean + gammaln(self.shape) - self.shape * digamma(self.shape)))


@dataclass(eq=False)
class Blocked(Factor):
    """Its entries are not all independent, and its parameters may have further axes."""

    @property
    def parameters(self) -> dict[str, Array]:
        return {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    def take(self, rows: Array) -> Self:
        return self.map(lambda parameter: parameter[rows])


def _axis_of(marks: Array) -> int:
    return int(np.ravel(marks)[0]) if np.size(marks) else np.ndim(marks) - 1


@dataclass(eq=False)
class MultivariateNormal(Blocked):
    """Jointly Normal along one axis of a site.

    Attributes:
        covariance: of each entry with the others of its block, along one more axis.
        axis: which one that is, repeated in the shape of the site.
    """

    location: Array
    covariance: Array
    axis: Array

    @classmethod
    def of(cls, location: Array, covariance: Array, axis: int) -> Self:
        """From shapes (..., D) and (..., D, D), whose block axis is to be moved to `axis`."""
        whole = np.broadcast_to(covariance, (*location.shape, location.shape[-1]))
        location = np.moveaxis(location, -1, axis)
        return cls(location, np.moveaxis(whole, -2, axis), np.broadcast_to(np.int8(axis), location.shape))

    @property
    def _matrices(self) -> Array:
        return np.moveaxis(self.covariance, _axis_of(self.axis), -2)

    @property
    def mean(self) -> Array:
        return self.location

    @property
    def variance(self) -> Array:
        return np.moveaxis(np.diagonal(self._matrices, axis1=-2, axis2=-1), -1, _axis_of(self.axis))

    def draw(self, rng: np.random.Generator) -> Array:
        roots = np.linalg.cholesky(self._matrices)
        noise = roots @ rng.standard_normal((*roots.shape[:-1], 1))
        return self.location + np.moveaxis(noise[..., 0], -1, _axis_of(self.axis))

    def centred_on(self, mean: Array) -> Factor:
        axis = _axis_of(self.axis)
        return self.of(np.moveaxis(mean, axis, -1), np.eye(mean.shape[axis]) / 100, axis)

    def entropy(self) -> float:
        return float(np.linalg.slogdet(self._matrices)[1].sum() + self.location.size * np.log(2 * np.pi * np.e)) / 2


@dataclass(eq=False)
class Wishart(Blocked):
    """The density is ∝ |X|^((ν − D − 1) / 2) exp(−tr(rate X) / 2). `degrees`, ν, is repeated over each matrix."""

    degrees: Array
    rate: Array

    @property
    def _halves(self) -> Array:
        return (self.degrees[..., 0] - np.arange(self.rate.shape[-1])) / 2

    @cached_property
    def precision(self) -> Array:
        """E[X]."""
        return self.degrees * np.linalg.inv(self.rate)

    @property
    def mean(self) -> Array:
        return self.precision

    @property
    def variance(self) -> Array:
        return (self.precision**2 + _diagonal_products(self.precision)) / self.degrees

    @property
    def log_det(self) -> Array:
        return digamma(self._halves).sum(-1) - np.linalg.slogdet(self.rate / 2)[1]

    def draw(self, rng: np.random.Generator) -> Array:
        """By Bartlett's decomposition."""
        size = self.rate.shape[-1]
        noise = np.tril(rng.standard_normal(self.rate.shape), -1)
        noise += np.eye(size) * np.sqrt(2 * rng.standard_gamma(self._halves))[..., None]
        root = np.linalg.cholesky(np.linalg.inv(self.rate)) @ noise
        return root @ root.swapaxes(-1, -2)

    def centred_on(self, mean: Array) -> Factor:
        degrees = np.full(mean.shape, 100.0 + mean.shape[-1])
        return Wishart(degrees, degrees * np.linalg.inv(mean))

    def entropy(self) -> float:
        size, degrees = self.rate.shape[-1], self.degrees[..., 0, 0]
        log_det = Wishart(self.degrees, self.rate).log_det
        normaliser = multigammaln(degrees / 2, size) - degrees / 2 * np.linalg.slogdet(self.rate / 2)[1]
        return float(np.sum(normaliser - (degrees - size - 1) / 2 * log_det + degrees * size / 2))


@dataclass(eq=False)
class InverseWishart(Wishart):
    """The inverse of the site is Wishart(degrees, rate)."""

    @property
    def mean(self) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.rate / np.maximum(self.degrees - self.rate.shape[-1] - 1, 0)

    @property
    def variance(self) -> Array:
        spare = self.degrees - self.rate.shape[-1]
        top = (spare + 1) * self.rate**2 + (spare - 1) * _diagonal_products(self.rate)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(spare > 3, top / (spare * (spare - 1) ** 2 * (spare - 3)), np.inf)

    @property
    def log_det(self) -> Array:
        return -super().log_det

    def draw(self, rng: np.random.Generator) -> Array:
        return np.linalg.inv(super().draw(rng))

    def centred_on(self, mean: Array) -> Factor:
        return InverseWishart(np.full(mean.shape, 101.0 + mean.shape[-1]), 100 * mean)

    def entropy(self) -> float:
        return super().entropy() + float((self.rate.shape[-1] + 1) * np.sum(self.log_det))


def _diagonal_products(matrices: Array) -> Array:
    diagonal = np.diagonal(matrices, axis1=-2, axis2=-1)
    return diagonal[..., :, None] * diagonal[..., None, :]


@dataclass(eq=False)
class MarkovChain(Blocked):
    """Categorical entries that form a chain along one axis.

    Attributes:
        transitions: P(this step's state | the last step's), along two more axes. The first step's rows are all alike.
        axis: that of time, repeated in the shape of the site.
    """

    transitions: Array
    axis: Array

    @classmethod
    def of(cls, scores: Array, axis: int) -> Self:
        """`scores`, shape (*site, K, K), are the log weights of each step's pair of states."""
        marks = np.broadcast_to(np.int8(axis), scores.shape[:-2])
        return cls(_along_time(KERNELS.transitions, scores, axis), marks)

    @cached_property
    def pairs(self) -> Array:
        """P(the last step's state, this step's)."""
        return _along_time(KERNELS.pairs, self.transitions, _axis_of(self.axis))

    @property
    def probs(self) -> Array:
        return self.pairs.sum(-2)

    @property
    def mean(self) -> Array:
        """As for a Categorical."""
        return self.probs

    def draw(self, rng: np.random.Generator) -> Array:
        by_time = np.moveaxis(self.transitions, axis := _axis_of(self.axis), -3)
        flat = np.ascontiguousarray(by_time.reshape(-1, *by_time.shape[-3:]))
        return np.moveaxis(KERNELS.path(flat, rng.random(flat.shape[:2])).reshape(by_time.shape[:-2]), -1, axis)

    def entropy(self) -> float:
        return -float(xlogy(self.pairs, self.transitions).sum())


def _along_time(loop: Callable[[Array], Array], array: Array, axis: int) -> Array:
    by_time = np.moveaxis(array, axis, -3)
    flat = np.array(by_time.reshape(-1, *by_time.shape[-3:]), float)
    return np.moveaxis(loop(flat).reshape(by_time.shape), -3, axis)


@dataclass(eq=False)
class Tabulated(Blocked):
    """A density of no standard family, by a quadrature rule for each entry: `nodes` stand for cells of `widths`."""

    nodes: Array
    probs: Array
    widths: Array

    @property
    def mean(self) -> Array:
        return (self.probs * self.nodes).sum(-1)

    @property
    def variance(self) -> Array:
        return (self.probs * (self.nodes - self.mean[..., None]) ** 2).sum(-1)

    def draw(self, rng: np.random.Generator) -> Array:
        """A node, moved by up to half of the way to a neighbour."""
        shape, last = (*self.nodes.shape[:-1], 1), self.nodes.shape[-1] - 1
        chosen = (self.probs.cumsum(-1)[..., :-1] < rng.random(shape)).sum(-1, keepdims=True)
        way = rng.uniform(-0.5, 0.5, shape)
        neighbour = np.clip(chosen + np.sign(way).astype(int), 0, last)
        node, other = (np.take_along_axis(self.nodes, one, -1) for one in (chosen, neighbour))
        return (node + abs(way) * (other - node))[..., 0]

    def centred_on(self, mean: Array) -> Factor:
        nodes = np.broadcast_to(np.expand_dims(mean, -1), self.nodes.shape)
        return Tabulated(nodes, np.full(nodes.shape, 1 / nodes.shape[-1]), np.ones(nodes.shape))

    def entropy(self) -> float:
        return -float(xlogy(self.probs, self.probs / self.widths).sum())


def outer_products(block: Factor, axis: int) -> Array:
    """E[x_k x_l] for the entries of each block, with l along one more axis."""
    mean = np.asarray(block.mean)
    products = mean[..., None] * np.moveaxis(mean[..., None], [axis, -1], [-1, axis])
    return products if isinstance(block, Point) else products + block.covariance  # type: ignore[attr-defined]


# Saved fits name these, as they do the other families.
ALL_FAMILIES = FAMILIES | {
    family.__name__: family
    for family in (InverseGamma, MultivariateNormal, Wishart, InverseWishart, MarkovChain, Tabulated)
}
