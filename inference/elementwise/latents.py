"""A latent site under each family of factor: its statistics, their expectations, and the factor that weights imply.

A *unit* is what a factor treats as independent: one entry, or one vector of a Dirichlet or a Multinomial. Statistics,
their expectations and natural parameters all have the shape (n_units, n_statistics).
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from scipy.special import betaln, entr, expit, gammaln, logit, poch, softmax

from zipfact.inference.posterior.families import (
    Bernoulli,
    Beta,
    Categorical,
    Dirichlet,
    Factor,
    Gamma,
    Multinomial,
    Normal,
)
from zipfact.models.core.namespace import Array

_SHAKE = 0.3


@dataclass(frozen=True)
class Latent(ABC):
    """`shape` is the site's in the program. `width` is the length of a unit's vector, or its number of states."""

    family: ClassVar[type[Factor]]
    supports: ClassVar[tuple[str, ...]]
    continuous: ClassVar[bool] = True
    # Statistics come in kinds. A kind has `width` columns, one for each part of the unit.
    n_kinds: ClassVar[int]
    natural_kinds: ClassVar[tuple[int, ...]]  # the sufficient statistics
    powers: ClassVar[tuple[float, ...]] = (1,)  # the first kinds are these powers of the value
    log_kind: ClassVar[int | None] = None
    additive_kinds: ClassVar[tuple[int, ...]] = (0,)  # what a function of the value may turn out to be linear in

    name: str
    shape: tuple[int, ...]
    width: int = 1
    known: Array = field(default=True, compare=False)  # for each unit of a split, whether no mask hides it

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.width

    @property
    def factor_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def natural_columns(self) -> Array:
        return np.ravel(np.array(self.natural_kinds)[:, None] * self.width + np.arange(self.width))

    def statistics(self, values: Array, xp: Any = np) -> Array:
        """From shape (n_draws, *shape) to (n_draws, n_units, n_statistics)."""
        return xp.concatenate(self._statistics(values.reshape(len(values), self.size, -1), xp), axis=-1)

    def expectations(self, factor: Factor) -> Array:
        return np.hstack([np.reshape(kind, (self.size, self.width)) for kind in self._expectations(factor)])

    def draws(self, factor: Factor, n_draws: int, rng: np.random.Generator) -> Array:
        """Shape (n_draws, *shape)."""
        repeated = factor.map(lambda parameter: np.broadcast_to(parameter, (n_draws, *parameter.shape)))
        return repeated.draw(rng).reshape(n_draws, *self.shape)

    def shaken(self, factor: Factor, rng: np.random.Generator) -> Factor:
        """Another factor nearby."""
        return factor.map(lambda parameter: parameter * np.exp(rng.uniform(-_SHAKE, _SHAKE, parameter.shape)))

    @abstractmethod
    def probes(self, factor: Any, n_probes: int, rng: np.random.Generator, reach: float = 1.0) -> Array:
        """Values spread widely around the factor's mean, however narrow it is. Shape (n_probes, *shape)."""

    @abstractmethod
    def entropy(self, factor: Any) -> Array:
        """Shape (n_units,)."""

    @abstractmethod
    def _statistics(self, x: Array, xp: Any) -> list[Array]: ...

    @abstractmethod
    def _expectations(self, factor: Any) -> list[Array]: ...

    @abstractmethod
    def from_natural(self, natural: Array, like: Any) -> Factor:
        """The factor ∝ exp(natural · sufficient statistics). A Multinomial takes its totals from `like`."""

    def _noise(self, n_probes: int, rng: np.random.Generator, reach: float) -> Array:
        return rng.uniform(-3 * reach, 3 * reach, (n_probes, *self.shape))


class GammaLatent(Latent):
    family, supports = Gamma, ("positive",)
    powers = (1, 2, 0.5, -0.5, -1, -2)
    n_kinds, log_kind, natural_kinds, additive_kinds = 7, 6, (6, 0), (6, 0)

    def probes(self, factor: Gamma, n_probes: int, rng: np.random.Generator, reach: float = 1.0) -> Array:
        return factor.mean * np.exp(self._noise(n_probes, rng, reach))

    def entropy(self, factor: Gamma) -> Array:
        shape, rate = factor.shape, factor.rate
        return np.ravel(gammaln(shape) - shape * np.log(rate) - (shape - 1) * factor.log_mean + shape)

    def _statistics(self, x: Array, xp: Any) -> list[Array]:
        return [*(x**power for power in self.powers), xp.log(x)]

    def _expectations(self, factor: Gamma) -> list[Array]:
        shape, rate = factor.shape, factor.rate
        moments = (np.where(shape + power > 0, poch(shape, power) / rate**power, np.inf) for power in self.powers)
        return [*moments, factor.log_mean]

    def from_natural(self, natural: Array, like: Any) -> Factor:
        of_log, of_value = natural.T.reshape(2, *self.shape)
        return Gamma(of_log + 1, -of_value)


class BetaLatent(Latent):
    family, supports = Beta, ("unit interval",)
    powers = (1, 2)
    n_kinds, log_kind, natural_kinds, additive_kinds = 4, 2, (2, 3), (2, 3)

    def probes(self, factor: Beta, n_probes: int, rng: np.random.Generator, reach: float = 1.0) -> Array:
        return expit(np.clip(logit(factor.mean), -3, 3) + self._noise(n_probes, rng, reach))

    def entropy(self, factor: Beta) -> Array:
        yes, no = factor.yes, factor.no
        return np.ravel(betaln(yes, no) - (yes - 1) * factor.log_mean - (no - 1) * factor.log_complement)

    def _statistics(self, x: Array, xp: Any) -> list[Array]:
        return [x, x**2, xp.log(x), xp.log1p(-x)]

    def _expectations(self, factor: Beta) -> list[Array]:
        return [factor.mean, factor.mean**2 + factor.variance, factor.log_mean, factor.log_complement]

    def from_natural(self, natural: Array, like: Any) -> Factor:
        return Beta(*natural.T.reshape(2, *self.shape) + 1)


class NormalLatent(Latent):
    family, supports = Normal, ("real",)
    powers = (1, 2)
    n_kinds, natural_kinds = 2, (0, 1)

    def probes(self, factor: Normal, n_probes: int, rng: np.random.Generator, reach: float = 1.0) -> Array:
        return factor.mean + (2 * factor.sd + np.abs(factor.mean) / 2 + 0.5) * self._noise(n_probes, rng, reach)

    def shaken(self, factor: Any, rng: np.random.Generator) -> Factor:
        mean, sd = rng.uniform(-_SHAKE, _SHAKE, (2, *self.shape))
        return Normal(factor.mean + mean * (factor.sd + np.abs(factor.mean) / 10), factor.sd * np.exp(sd))

    def entropy(self, factor: Normal) -> Array:
        return np.ravel(np.log(2 * np.pi * np.e * factor.variance) / 2)

    def _statistics(self, x: Array, xp: Any) -> list[Array]:
        return [x, x**2]

    def _expectations(self, factor: Normal) -> list[Array]:
        return [factor.mean, factor.second_moment]

    def from_natural(self, natural: Array, like: Any) -> Factor:
        of_value, of_square = natural.T.reshape(2, *self.shape)
        return Normal.from_natural(of_value, -2 * of_square)


class DirichletLatent(Latent):
    family, supports = Dirichlet, ("simplex",)
    n_kinds, log_kind, natural_kinds, additive_kinds = 2, 1, (1,), (1,)

    def probes(self, factor: Dirichlet, n_probes: int, rng: np.random.Generator, reach: float = 1.0) -> Array:
        return softmax(np.log(factor.mean + 0.01) + self._noise(n_probes, rng, reach), axis=-1)

    def entropy(self, factor: Dirichlet) -> Array:
        own = factor.concentration
        return np.ravel((gammaln(own) - (own - 1) * factor.log_mean).sum(-1) - gammaln(own.sum(-1)))

    def _statistics(self, x: Array, xp: Any) -> list[Array]:
        return [x, xp.log(x)]

    def _expectations(self, factor: Dirichlet) -> list[Array]:
        return [factor.mean, factor.log_mean]

    def from_natural(self, natural: Array, like: Any) -> Factor:
        return Dirichlet(natural.reshape(self.shape) + 1)


class Discrete(Latent):
    """A factor given by probabilities over the `width` states or parts of each unit."""

    continuous, natural_kinds = False, (0,)

    def chances(self, factor: Any) -> Array:
        """Shape (n_units, width)."""
        return np.reshape(factor.probs, (self.size, self.width))

    def with_chances(self, chances: Array, like: Any) -> Factor:
        return Categorical(chances.reshape(self.factor_shape))

    def shaken(self, factor: Factor, rng: np.random.Generator) -> Factor:
        """Probabilities of exactly 0 stay so."""
        chances = self.chances(factor) * np.exp(2 * rng.uniform(-_SHAKE, _SHAKE, (self.size, self.width)))
        return self.with_chances(chances / chances.sum(1, keepdims=True), factor)

    def entropy(self, factor: Any) -> Array:
        return entr(self.chances(factor)).sum(1)

    def from_natural(self, natural: Array, like: Any) -> Factor:
        return self.with_chances(softmax(natural, axis=1), like)


class FiniteLatent(Discrete):
    """One of `width` states in each entry. The statistics are the states' indicators."""

    family: ClassVar[type[Factor]] = Categorical
    supports, n_kinds = ("finite",), 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def factor_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.width)

    def probes(self, factor: Any, n_probes: int, rng: np.random.Generator, reach: float = 1.0) -> Array:
        return rng.integers(self.width, size=(n_probes, *self.shape)).astype(float)

    def _statistics(self, x: Array, xp: Any) -> list[Array]:
        return [(x == np.arange(self.width)).astype(float)]

    def _expectations(self, factor: Any) -> list[Array]:
        return [self.chances(factor)]


class BernoulliLatent(FiniteLatent):
    family = Bernoulli

    @property
    def factor_shape(self) -> tuple[int, ...]:
        return self.shape

    def chances(self, factor: Any) -> Array:
        return np.column_stack([1 - np.ravel(factor.probs), np.ravel(factor.probs)])

    def with_chances(self, chances: Array, like: Any) -> Factor:
        return Bernoulli(chances[:, 1].reshape(self.shape))


class SplitLatent(Discrete):
    """Counts with a known total. The statistics are x and log x!, whose expectation cancels with the entropy's."""

    family, supports, n_kinds = Multinomial, ("counts",), 2

    @property
    def factor_shape(self) -> tuple[int, ...]:
        # A count that is pinned by itself is a split into one part.
        return self.shape if self.shape[-1:] == (self.width,) else (*self.shape, 1)

    def with_chances(self, chances: Array, like: Any) -> Factor:
        return Multinomial(like.total, chances.reshape(self.factor_shape))

    def probes(self, factor: Multinomial, n_probes: int, rng: np.random.Generator, reach: float = 1.0) -> Array:
        shares = rng.dirichlet(np.full(self.width, 0.5), (n_probes, *self.factor_shape[:-1]))
        return Multinomial(factor.total, shares).draw(rng).reshape(n_probes, *self.shape)

    def entropy(self, factor: Multinomial) -> Array:
        """Less E[Σ log x!]."""
        total = np.ravel(factor.total)
        return total * super().entropy(factor) - gammaln(total + 1)

    def _statistics(self, x: Array, xp: Any) -> list[Array]:
        return [x, gammaln(x + 1)]

    def _expectations(self, factor: Multinomial) -> list[Array]:
        return [factor.mean, np.full(self.factor_shape, np.nan)]


LATENTS: dict[type[Factor], type[Latent]] = {
    Gamma: GammaLatent,
    Beta: BetaLatent,
    Dirichlet: DirichletLatent,
    Normal: NormalLatent,
    Bernoulli: BernoulliLatent,
    Categorical: FiniteLatent,
    Multinomial: SplitLatent,
}
