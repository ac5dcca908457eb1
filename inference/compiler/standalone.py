"""The factors of a generated module, whose text is copied into it. So they use only NumPy, SciPy and one another.

`target` makes a factor from the coefficient of each statistic. Calling one gives the expectation of a statistic.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from zipfact.inference.compiler.quadrature import tabulated, tilted_dirichlet
from zipfact.inference.kernels.markov import pairs, transitions

Array = Any


@dataclass
class Gamma:
    shape: Array
    rate: Array

    @classmethod
    def target(cls, natural: Any) -> Any:
        return cls(natural["log", 1] + 1, -natural["value", 1])

    def __call__(self, name: str, power: float = 1) -> Array:
        return self.shape / self.rate if name == "value" else special.digamma(self.shape) - np.log(self.rate)

    def entropy(self) -> Array:
        return (
            self.shape - self.shape * np.log(self.rate) + special.gammaln(self.shape) - (self.shape - 1) * self("log")
        )


@dataclass
class InverseGamma:
    shape: Array
    rate: Array

    @classmethod
    def target(cls, natural: Any) -> Any:
        return cls(-natural["log", 1] - 1, -natural["value", -1])

    def __call__(self, name: str, power: float = 1) -> Array:
        if name == "log":
            return np.log(self.rate) - special.digamma(self.shape)
        return self.shape / self.rate if power == -1 else self.rate / (self.shape - 1)

    def entropy(self) -> Array:
        return (
            self.shape - self.shape * np.log(self.rate) + special.gammaln(self.shape) + (self.shape + 1) * self("log")
        )


@dataclass
class Beta:
    yes: Array
    no: Array

    @classmethod
    def target(cls, natural: Any) -> Any:
        return cls(natural["log", 1] + 1, natural["log_complement", 1] + 1)

    def __call__(self, name: str, power: float = 1) -> Array:
        own, whole = self.no if "complement" in name else self.yes, self.yes + self.no
        return special.digamma(own) - special.digamma(whole) if "log" in name else own / whole

    def entropy(self) -> Array:
        return special.betaln(self.yes, self.no) - (self.yes - 1) * self("log") - (self.no - 1) * self("log_complement")


@dataclass
class Dirichlet:
    concentration: Array

    @classmethod
    def target(cls, natural: Any) -> Any:
        return cls(natural["log", 1] + 1)

    def __call__(self, name: str, power: float = 1) -> Array:
        own, whole = self.concentration, self.concentration.sum(-1, keepdims=True)
        return own / whole if name == "value" else special.digamma(own) - special.digamma(whole)

    def entropy(self) -> Array:
        own = self.concentration
        return (special.gammaln(own) - (own - 1) * self("log")).sum(-1) - special.gammaln(own.sum(-1))


def tilted(natural: Any, before: Any) -> Any:
    slopes = natural["value", 1] - natural["value", 1].min(-1, keepdims=True)
    return type(before)(tilted_dirichlet(natural["log", 1] + 1, slopes, before.concentration))


@dataclass
class Normal:
    location: Array
    scale: Array

    @classmethod
    def target(cls, natural: Any) -> Any:
        precision = -2 * natural["value", 2]
        return cls(natural["value", 1] / precision, precision**-0.5)

    def __call__(self, name: str, power: float = 1) -> Array:
        return self.location if power == 1 else self.location**2 + self.scale**2

    def entropy(self) -> Array:
        return np.log(2 * np.pi * np.e * self.scale**2) / 2


@dataclass
class MultivariateNormal:
    """Jointly Normal along `axis`. The covariance has the other entry of the block along one more axis."""

    location: Array
    covariance: Array
    axis: Array

    @classmethod
    def target(cls, natural: Any, axis: int) -> Any:
        outer, square = np.moveaxis(natural["outer", 1], axis, -2), np.moveaxis(natural["value", 2], axis, -1)
        covariance = np.linalg.inv(-outer - outer.swapaxes(-1, -2) - 2 * square[..., None] * np.eye(square.shape[-1]))
        location = (covariance @ np.moveaxis(natural["value", 1], axis, -1)[..., None])[..., 0]
        return cls(np.moveaxis(location, -1, axis), np.moveaxis(covariance, -2, axis), axis)

    def __call__(self, name: str, power: float = 1) -> Array:
        axis, column = int(np.max(self.axis)), self.location[..., None]
        outer = self.covariance + column * np.swapaxes(column, axis, -1)
        square = np.moveaxis(np.diagonal(outer, axis1=axis, axis2=-1), -1, axis)
        return outer if name == "outer" else square if power == 2 else self.location

    def entropy(self) -> Array:
        return np.linalg.slogdet(2 * np.pi * np.e * np.moveaxis(self.covariance, int(np.max(self.axis)), -2))[1] / 2


@dataclass
class Wishart:
    """`degrees` is repeated over each matrix. With the sign −1 it is the site's inverse that is Wishart."""

    degrees: Array
    rate: Array
    sign: int = 1

    @classmethod
    def target(cls, natural: Any, sign: int) -> Any:
        halves = -natural["value" if sign > 0 else "inverse", 1]
        degrees = sign * (2 * natural["log_det", 1][..., None, None] + halves.shape[-1] + 1)
        return cls(degrees + 0 * halves, halves + halves.swapaxes(-1, -2), sign)

    def __call__(self, name: str, power: float = 1) -> Array:
        size = self.rate.shape[-1]
        if name == "log_det":
            halves = (self.degrees[..., 0] - np.arange(size)) / 2
            return self.sign * (special.digamma(halves).sum(-1) - np.linalg.slogdet(self.rate / 2)[1])
        is_linear = (name == "value") == (self.sign > 0)
        return self.degrees * np.linalg.inv(self.rate) if is_linear else self.rate / (self.degrees - size - 1)

    def entropy(self) -> Array:
        size, degrees = self.rate.shape[-1], self.degrees[..., 0, 0]
        normaliser = special.multigammaln(degrees / 2, size) - degrees * np.linalg.slogdet(self.rate / 2)[1] / 2
        return normaliser - (self.sign * degrees - size - 1) / 2 * self("log_det") + degrees * size / 2


@dataclass
class Categorical:
    probs: Array

    @classmethod
    def target(cls, natural: Any) -> Any:
        return cls(special.softmax(natural["indicator", 1], -1))

    def __call__(self, name: str, power: float = 1) -> Array:
        return self.probs

    def entropy(self) -> Array:
        return special.entr(self.probs)


@dataclass
class MarkovChain:
    """P(a step's state | the last step's) along two more axes. `axis` is that of time."""

    transitions: Array
    axis: Array

    @staticmethod
    def along_time(function: Any, array: Array, axis: Array) -> Array:
        by_time = np.moveaxis(array, axis := int(np.max(axis)), -3)
        return np.moveaxis(function(by_time.reshape(-1, *by_time.shape[-3:]).copy()).reshape(by_time.shape), -3, axis)

    @classmethod
    def target(cls, natural: Any, axis: int) -> Any:
        return cls(cls.along_time(transitions, natural["indicator", 1][..., None, :] + natural["pair", 1], axis), axis)

    def __call__(self, name: str, power: float = 1) -> Array:
        joint = self.along_time(pairs, self.transitions, self.axis)
        return joint if name == "pair" else joint.sum(-2)

    def entropy(self) -> Array:
        return -special.xlogy(self("pair"), self.transitions)


@dataclass
class Tabulated:
    """Probabilities at `nodes`, along a last axis, which stand for cells of `widths`."""

    nodes: Array
    probs: Array
    widths: Array

    @staticmethod
    def at(nodes: Array, name: str, power: float) -> Array:
        inside = 1 - nodes if "complement" in name else nodes
        return (np.log(inside) if "log" in name else inside) ** power

    @classmethod
    def target(cls, coefficients: Any, before: Any, low: Array, high: Array) -> Any:
        def log_density(nodes: Array) -> Array:
            natural = coefficients(cls(nodes, None, None))
            terms = (
                one if key[0] == "weights" else one[..., None] * cls.at(nodes, *key) for key, one in natural.items()
            )
            return sum(terms, np.zeros(nodes.shape))

        return cls(*tabulated(log_density, before.nodes, np.expand_dims(low, -1), np.expand_dims(high, -1)))

    def __call__(self, name: str, power: float = 1) -> Array:
        if name in ("nodes", "weights"):
            return self.nodes**power if name == "nodes" else self.probs
        return (self.probs * self.at(self.nodes, name, power)).sum(-1)

    def entropy(self) -> Array:
        return -special.xlogy(self.probs, self.probs / self.widths)


def spread(array: Array, letters: str, wanted: str) -> Array:
    """Sum over the axes whose letters are not wanted, and give a length of 1 to those that are lacking."""
    kept = "".join(letter for letter in wanted if letter in letters)
    return np.einsum(f"{letters}->{kept}", array)[tuple(slice(None) if one in letters else None for one in wanted)]


def product(equation: str, *arrays: Array) -> Array:
    """As einsum, but the result has a length of 1 along any axis that no operand has."""
    given, wanted = equation.split("->")
    kept = "".join(letter for letter in wanted if letter in given)
    return spread(np.einsum(f"{given}->{kept}", *arrays, optimize=True), kept, wanted)


def at(function: Any, *shape: int) -> Array:
    """The function's value at all positions of an array of this shape."""
    return function(*np.indices(shape))


def split(scores: list[Array], ndim: int) -> tuple[Array, list[Array]]:
    """log Σ exp(score) over the parts and over their axes after the first `ndim`; and each score's share."""
    totals = [
        special.logsumexp(score, tuple(range(ndim, score.ndim))) if score.ndim > ndim else score for score in scores
    ]
    log_total = special.logsumexp(np.broadcast_arrays(*totals), 0)
    return log_total, [np.exp(one - log_total[(..., *[None] * (one.ndim - ndim))]) for one in scores]


def dense(table: Any) -> Any:
    table = getattr(table, "matrix", table)
    return np.asarray(table.toarray() if hasattr(table, "toarray") else table, float)
