"""From the statistics that a site appears by to its family, and from their coefficients to its factor."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from zipfact.errors import InputError
from zipfact.inference.compiler import quadrature
from zipfact.inference.compiler.contraction import PLAIN
from zipfact.inference.compiler.expectations import ENTRYWISE, Key, Natural, total
from zipfact.inference.compiler.joint import NODES, Joint, NotConjugateError, statistics_in
from zipfact.inference.compiler.terms import Variable, latents_in
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.block_families import (
    InverseGamma,
    InverseWishart,
    MarkovChain,
    MultivariateNormal,
    Tabulated,
    Wishart,
)
from zipfact.inference.posterior.families import Bernoulli, Beta, Categorical, Dirichlet, Factor, Gamma, Normal, Point
from zipfact.models.core.namespace import Array

_MAX_TABULATED = 10_000  # entries of a site

LOG, VALUE = ("log", 1.0), ("value", 1.0)


class Given(NamedTuple):
    """What a site's target is made from. `on_nodes` gives the terms that have it inside a function."""

    variable: Variable
    natural: Natural
    before: Factor
    axis: int
    on_nodes: quadrature.LogDensity | None = None
    kernels: Kernels = PLAIN

    def whole(self, name: str, power: float = 1, plus: float = 0.0, times: float = 1, *more: int) -> Array:
        found, shape = (
            np.asarray(total(self.natural, name, power, plus, times, self.kernels)),
            (*self.variable.shape, *more),
        )
        return found if found.shape == shape else np.broadcast_to(found, shape)

    def proper(self, parameter: Array) -> Array:
        if np.min(parameter, initial=np.inf) <= 0:
            raise improper(self.variable.name)
        return parameter


def improper(site: str) -> InputError:
    return InputError(
        f"Some entries of {site!r} have an improper posterior, and so no update. Give the site a proper prior with "
        "parameters above 0, and mask the observations, not the latent."
    )


def _gamma(given: Given) -> Factor:
    rate = np.asarray(total(given.natural, "value", times=-1, kernels=given.kernels))
    return Gamma(given.proper(given.whole("log", plus=1)), given.proper(rate))


def _inverse_gamma(given: Given) -> Factor:
    return InverseGamma(given.proper(given.whole("log", 1, 1, -1)), given.proper(given.whole("value", -1, times=-1)))


def _beta(given: Given) -> Factor:
    return Beta(*(given.proper(given.whole(name, plus=1)) for name in ("log", "log_complement")))


def _normal(given: Given) -> Factor:
    return Normal.from_natural(given.whole("value"), given.proper(given.whole("value", 2, times=-2)))


def precision_of(given: Given) -> Array:
    """Of the jointly Normal blocks, shape (..., D, D), with length 1 along any axis where they are all alike."""
    shape, axis = given.variable.shape, given.axis
    outer, square = (
        np.array(total(given.natural, *key), float, ndmin=n)
        for key, n in ((("outer", 1), len(shape) + 1), (("value", 2), len(shape)))
    )
    outer, square = np.moveaxis(outer, axis, -2), np.moveaxis(square, axis, -1)
    return -(outer + outer.swapaxes(-1, -2) + 2 * square[..., None] * np.eye(shape[axis]))


def covariance_of(precision: Array, site: str) -> Array:
    try:
        np.linalg.cholesky(precision)
    except np.linalg.LinAlgError:
        raise improper(site) from None
    return np.linalg.inv(precision)


def _multivariate_normal(given: Given) -> Factor:
    covariance = covariance_of(precision_of(given), given.variable.name)
    location = covariance @ np.moveaxis(given.whole("value"), given.axis, -1)[..., None]
    return MultivariateNormal.of(location[..., 0], covariance, given.axis)


def _wishart(given: Given) -> Factor:
    is_inverse, shape = ("inverse", 1) in given.natural, given.variable.shape
    power = np.broadcast_to(total(given.natural, "log_det", times=2), shape[:-2])[..., None, None]
    degrees = np.broadcast_to(-power - shape[-1] - 1 if is_inverse else power + shape[-1] + 1, shape)
    given.proper(degrees - shape[-1] + 1)
    halves = given.whole("inverse" if is_inverse else "value", times=-1)
    return (InverseWishart if is_inverse else Wishart)(degrees, halves + halves.swapaxes(-1, -2))


def _categorical(given: Given) -> Factor:
    probs = special.softmax(given.whole("indicator", 1, 0.0, 1, given.variable.states), -1)
    return Bernoulli(probs[..., 1]) if given.variable.is_binary else Categorical(probs)


def _chain(given: Given) -> Factor:
    states = given.variable.states
    each = given.whole("indicator", 1, 0.0, 1, states)[..., None, :]
    return MarkovChain.of(each + given.whole("pair", 1, 0.0, 1, states, states), given.axis)


@dataclass(eq=False)
class Pending(Factor):
    """A conditional of no standard family. Coordinate ascent prepares it, and Gibbs sampling draws from it."""

    given: Given

    def __post_init__(self) -> None:
        """It has no parameters to convert."""

    @property
    def mean(self) -> Array:
        raise AssertionError("a step resolves it first")


class _Unnamed(Pending):
    def _log_density(self, nodes: Array) -> Array:
        natural, on_nodes = self.given.natural, self.given.on_nodes
        terms = [np.asarray(total(natural, *key))[..., None] * ENTRYWISE[key[0]](nodes) ** key[1] for key in natural]
        return sum(terms, on_nodes(nodes) if on_nodes else np.zeros(nodes.shape))

    def prepared(self, kernels: Kernels) -> Any:
        before, bounds = self.given.before, bounds_of(self.given.variable)
        nodes = before.nodes if isinstance(before, Tabulated) else np.asarray(before.mean)[..., None] + np.zeros(NODES)
        return Tabulated(*quadrature.tabulated(self._log_density, nodes, *bounds))

    def draw(self, rng: np.random.Generator) -> Array:
        return quadrature.sliced(
            self._log_density, np.asarray(self.given.before.mean), *bounds_of(self.given.variable), rng
        )


class _Tilted(Pending):
    """A Dirichlet whose entries also have rates of their own, as under a mask or beside Gamma factors."""

    def _parts(self) -> tuple[Array, Array]:
        slopes = self.given.whole("value")
        return self.given.proper(self.given.whole("log", plus=1)), slopes - slopes.min(-1, keepdims=True)

    def prepared(self, kernels: Kernels) -> Any:
        (counts, slopes), before = self._parts(), self.given.before
        return Dirichlet(quadrature.tilted_dirichlet(counts, slopes, getattr(before, "concentration", counts)))

    def draw(self, rng: np.random.Generator) -> Array:
        """exp(slope × x) is the sum of a Poisson count's weights, and given the counts the site is a Dirichlet."""
        counts, slopes = self._parts()
        return Dirichlet(counts + rng.poisson(slopes * self.given.before.mean)).draw(rng)


def bounds_of(variable: Variable) -> tuple[Array, Array]:
    return np.expand_dims(variable.low, -1), np.expand_dims(variable.high, -1)


class Rule(NamedTuple):
    name: str
    support: str
    statistics: tuple[Key, ...]
    target: Callable[[Given], Factor]


# A site takes the first that has its support and all of its statistics.
RULES = (
    Rule("Gamma", "positive", (LOG, VALUE), _gamma),
    Rule("InverseGamma", "positive", (LOG, ("value", -1)), _inverse_gamma),
    Rule("Beta", "unit", (LOG, ("log_complement", 1)), _beta),
    Rule("Dirichlet", "simplex", (LOG,), lambda given: Dirichlet(given.proper(given.whole("log", plus=1)))),
    Rule("TiltedDirichlet", "simplex", (LOG, VALUE), _Tilted),
    Rule("Normal", "real", (VALUE, ("value", 2)), _normal),
    Rule("MultivariateNormal", "real", (VALUE, ("value", 2), ("outer", 1)), _multivariate_normal),
    Rule("Wishart", "matrix", (("log_det", 1), VALUE), _wishart),
    Rule("InverseWishart", "matrix", (("log_det", 1), ("inverse", 1)), _wishart),
    Rule("Categorical", "finite", (("indicator", 1),), _categorical),
    Rule("MarkovChain", "finite", (("indicator", 1), ("pair", 1)), _chain),
)
TABULATED = Rule("Tabulated", "", (), _Unnamed)


def rules_of(joint: Joint) -> dict[str, Rule]:
    uses = [(atom, term, statement) for statement, term in joint.every_term() for atom in statistics_in(term)]
    in_splits = latents_in(
        *(one.argument for one in joint.auxiliaries if one.kind in ("split", "positive") and not one.is_mixture)
    )
    rules = {}
    for variable in joint.variables:
        own = {(use[0].name, use[0].power): use for use in uses if use[0].variable is variable}
        fitting = [rule for rule in RULES if rule.support == variable.support]
        rule = next((rule for rule in fitting if own.keys() <= {*rule.statistics}), TABULATED)
        rules[variable.name] = rule
        is_scalar = variable.support not in ("simplex", "matrix", "finite") and ("outer", 1) not in own
        is_factor = len(variable.shape) > 1 and variable in in_splits
        if rule is TABULATED and (not is_scalar or is_factor or prod(variable.shape) > _MAX_TABULATED):
            usual = {key for rule in fitting for key in rule.statistics}
            _, term, statement = next((use for key, use in own.items() if key not in usual), [*own.values()][-1])
            why = "appears by statistics that no family has, and quadrature is for scalars and short vectors"
            raise NotConjugateError(variable, why, term, statement)
    return rules


def first_block(variable: Variable, rule: Rule, axis: int, rng: np.random.Generator) -> Factor:
    """Near 1, or 0, or even shares. It has noise, since a start that is symmetric in its factors stays so."""
    shape, name = variable.shape, rule.name
    if variable.support == "finite":
        uniform = Given(variable, {}, Point(0.0), axis)
        return rule.target(uniform)
    if variable.support == "matrix":
        family = Wishart if name == "Wishart" else InverseWishart
        return family.centred_on(None, np.broadcast_to(np.eye(shape[-1]), shape))  # type: ignore[arg-type]
    if name == "Gamma":
        return Gamma(*(1 + 0.1 * rng.random((2, *shape), dtype=np.float32 if len(shape) > 1 else float)))
    noise = 0.1 * rng.standard_normal(shape)
    if name == "Normal":
        return Normal(noise, np.full(shape, 0.1))
    if name == "MultivariateNormal":
        return MultivariateNormal.of(np.moveaxis(noise, axis, -1), np.eye(shape[axis]) / 100, axis)
    if rule is TABULATED:
        grid = np.linspace(-0.8, 0.8, NODES)
        nodes, log_slope = quadrature.constrained(np.expand_dims(noise, -1) + grid, *bounds_of(variable))
        probs = np.broadcast_to(special.softmax(-50 * grid**2), nodes.shape)
        return Tabulated(nodes, probs, np.exp(log_slope) * (grid[1] - grid[0]))
    weights = np.exp(noise)
    return {"InverseGamma": InverseGamma(weights + 2, weights + 1), "Beta": Beta(weights, weights[()] ** -1)}.get(
        name
    ) or Dirichlet(weights)


def entropy(block: Factor) -> float:
    """For all but a Gamma and a Dirichlet, whose entropies come from a kernel."""
    if isinstance(block, Point):
        return 0.0
    if isinstance(block, Beta):
        return -float(block.divergence_from_beta(1, 1))
    if isinstance(block, Normal):
        return float(np.sum(np.log(2 * np.pi * np.e * block.parameters["scale"] ** 2))) / 2
    if isinstance(block, Bernoulli | Categorical):
        others = special.entr(1 - block.probs).sum() if isinstance(block, Bernoulli) else 0
        return float(special.entr(block.probs).sum() + others)
    return float(block.entropy())  # type: ignore[attr-defined]
