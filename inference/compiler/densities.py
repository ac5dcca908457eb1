"""Log densities in JAX, written so that their sufficient statistics show. NumPyro and Pyro share them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from zipfact.inference.elementwise.statements import unwrapped
from zipfact.models.core.namespace import Array

_EITHER = (("probs", "logits"), ("gate", "gate_logits"), ("covariance_matrix", "precision_matrix"))
_LOG_ROOT_TAU = np.log(2 * np.pi) / 2


def _whole(function: Callable[..., Array]) -> Callable[..., Array]:
    """It stays one step of the jaxpr, which the reader knows by its name."""
    jitted: Callable[..., Array] = jax.jit(function)
    return jitted


@_whole
def matrix_inverse(matrix: Array) -> Array:
    return jnp.linalg.inv(matrix)


@_whole
def log_determinant(matrix: Array) -> Array:
    return jnp.linalg.slogdet(matrix)[1]


@_whole
def logaddexp(first: Array, second: Array) -> Array:
    return jnp.logaddexp(first, second)


@_whole
def is_fraction(values: Array) -> Array:
    return values % 1 != 0


class Law:
    """A distribution of either framework. Its attributes are JAX arrays, or further laws."""

    def __init__(self, distribution: Any, to_jax: Callable[[Any], Array], from_jax: Callable[[Array], Any]) -> None:
        self.distribution, self._to_jax, self._from_jax = distribution, to_jax, from_jax

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.distribution, name)
        return Law(value, self._to_jax, self._from_jax) if hasattr(value, "log_prob") else self._to_jax(value) * 1.0

    def given(self, name: str) -> bool:
        """Whether it was built from this parameter. The frameworks note the other ones later, if at all."""
        if self.family.endswith(("Probs", "Logits")):
            return self.family.endswith("Probs")
        choices = next(group for group in _EITHER if name in group)
        noted = vars(getattr(self.distribution, "_categorical", self.distribution))  # PyTorch's Multinomial has one
        return next((one for one in noted if one in choices), None) == name

    @property
    def base(self) -> "Law":
        """Less the wrappers that only reshape or mask it."""
        return Law(unwrapped(self.distribution)[-1], self._to_jax, self._from_jax)

    @property
    def family(self) -> str:
        return type(self.distribution).__name__

    @property
    def kind(self) -> str:
        """One name for the classes that share a density."""
        return next((name for name in _ALIASES if self.family in _ALIASES[name]), self.family)

    def log_density(self, value: Array) -> Array:
        def of_base(law: Law) -> Array:
            if law.kind in _DENSITIES:
                return _DENSITIES[law.kind](law, value * 1.0)
            return self._to_jax(law.distribution.log_prob(self._from_jax(value)))

        return self.through_wrappers(of_base)

    def through_wrappers(self, of_base: Callable[["Law"], Array]) -> Array:
        """One number for each batch entry of the base, masked and summed as the wrappers say."""
        *wrappers, base = unwrapped(self.distribution)
        values = of_base(self.base) + jnp.zeros(tuple(base.batch_shape))
        for layer in reversed(wrappers):
            if (mask := getattr(layer, "_mask", None)) is not None:
                values = values * self._to_jax(mask).astype(bool)
            summed = getattr(layer, "reinterpreted_batch_ndims", 0)
            values = values.sum(tuple(range(-summed, 0))) + jnp.zeros(tuple(layer.batch_shape))
        return values


def _normal(value: Array, location: Array, scale: Array) -> Array:
    return -((value - location) ** 2) / scale**2 / 2 - jnp.log(scale) - _LOG_ROOT_TAU


def _student(value: Array, degrees: Array, location: Array, scale: Array) -> Array:
    spread = jnp.log(1 + (value - location) ** 2 / scale**2 / degrees)
    front = gammaln((degrees + 1) / 2) - gammaln(degrees / 2) - jnp.log(np.pi * degrees) / 2
    return front - jnp.log(scale) - (degrees + 1) / 2 * spread


def _gamma(value: Array, shape: Array, rate: Array) -> Array:
    return shape * jnp.log(rate) - gammaln(shape) + (shape - 1) * jnp.log(value) - rate * value


def _beta(law: Law, value: Array) -> Array:
    yes, no = law.concentration1, law.concentration0
    return gammaln(yes + no) - gammaln(yes) - gammaln(no) + (yes - 1) * jnp.log(value) + (no - 1) * jnp.log(1 - value)


def _dirichlet(law: Law, value: Array) -> Array:
    weights = law.concentration
    return gammaln(weights.sum(-1)) + ((weights - 1) * jnp.log(value) - gammaln(weights)).sum(-1)


def _trials(law: Law, yes: Array, no: Array) -> Array:
    """yes × log p + no × log(1 − p)."""
    if law.given("probs"):
        return yes * jnp.log(law.probs) + no * jnp.log(1 - law.probs)
    return yes * law.logits - (yes + no) * logaddexp(0.0, law.logits)


def _binomial(law: Law, value: Array) -> Array:
    total = law.total_count
    return gammaln(total + 1) - gammaln(value + 1) - gammaln(total - value + 1) + _trials(law, value, total - value)


def _log_shares(law: Law) -> Array:
    if law.given("probs"):
        return jnp.log(law.probs)
    return law.logits - jnp.log(jnp.exp(law.logits).sum(-1, keepdims=True))


def _categorical(law: Law, value: Array) -> Array:
    shares = _log_shares(law)
    batch = jnp.broadcast_shapes(value.shape, shares.shape[:-1])
    places = jnp.broadcast_to(value.astype(int), batch)[..., None]
    every = jnp.broadcast_to(shares, (*batch, shares.shape[-1]))
    return jnp.take_along_axis(every, places, -1, mode="promise_in_bounds")[..., 0]


def _multinomial(law: Law, value: Array) -> Array:
    return gammaln(value.sum(-1) + 1) + (value * _log_shares(law) - gammaln(value + 1)).sum(-1)


def _ways(value: Array, shape: Array) -> Array:
    return gammaln(value + shape) - gammaln(shape) - gammaln(value + 1)


def _gamma_poisson(law: Law, value: Array) -> Array:
    shape = law.concentration
    mean = shape / law.rate
    return (
        _ways(value, shape) + shape * jnp.log(shape) + value * jnp.log(mean) - (value + shape) * jnp.log(shape + mean)
    )


def _negative_binomial(law: Law, value: Array) -> Array:
    return _ways(value, law.total_count) + _trials(law, value, law.total_count)


def log_gates(law: Law) -> tuple[Array, Array]:
    """Of a zero-inflated law: the log chances of a structural zero, and of none."""
    if law.given("gate"):
        return jnp.log(law.gate), jnp.log(1 - law.gate)
    logits = law.gate_logits
    return logits - logaddexp(0.0, logits), -logaddexp(0.0, logits)


def _zero_inflated(law: Law, value: Array) -> Array:
    (shut, open_), counts = log_gates(law), law.base_dist
    at_zero = logaddexp(shut, open_ + counts.log_density(jnp.zeros(())))
    if counts.base.family == "Poisson":  # the same as below, less the terms that are 0 where the value is
        rate = counts.base.rate
        return value * jnp.log(rate) - gammaln(value + 1) + (value != 0) * (open_ - rate) + (value == 0) * at_zero
    return (value != 0) * (open_ + counts.log_density(value)) + (value == 0) * at_zero


def _mixture(law: Law, value: Array) -> Array:
    is_numpyro = hasattr(law.distribution, "mixing_distribution")
    shares = _log_shares((law.mixing_distribution if is_numpyro else law.mixture_distribution).base)
    each = law.component_distribution.log_density(jnp.expand_dims(value, -1 - len(law.distribution.event_shape)))
    return jnp.log(jnp.exp(shares + each).sum(-1))


def _multivariate_normal(law: Law, value: Array) -> Array:
    if law.given("precision_matrix"):
        precision, log_det = law.precision_matrix, log_determinant(law.precision_matrix)
    else:
        root = None if law.given("covariance_matrix") else law.scale_tril
        covariance = law.covariance_matrix if root is None else root @ root.mT
        precision, log_det = matrix_inverse(covariance), -log_determinant(covariance)
    gap = value - law.loc
    distance = (gap[..., :, None] * precision * gap[..., None, :]).sum((-2, -1))
    return (log_det - distance) / 2 - gap.shape[-1] * _LOG_ROOT_TAU


def _wishart(law: Law, value: Array) -> Array:
    """Or its inverse, whose scale matrix takes the place of the rate."""
    size, is_inverse = value.shape[-1], law.family == "InverseWishart"
    own = law if hasattr(law.distribution, "df") else law.base_dist
    degrees = own.df if own is law else own.concentration
    scale = own.scale_tril @ own.scale_tril.mT
    rate, matrix = (scale, matrix_inverse(value)) if is_inverse else (matrix_inverse(scale), value)
    halves = gammaln((degrees[..., None] - np.arange(size)) / 2).sum(-1) + size * (size - 1) / 4 * np.log(np.pi)
    power = -(degrees + size + 1) if is_inverse else degrees - size - 1
    front = degrees * (log_determinant(rate) - size * np.log(2)) / 2 - halves
    return front + (power * log_determinant(value) - (rate * matrix).sum((-2, -1))) / 2


_ALIASES = {
    **{
        name: (f"{name}Probs", f"{name}Logits")
        for name in ("Bernoulli", "Binomial", "Categorical", "Geometric", "Multinomial", "NegativeBinomial")
    },
    "GammaPoisson": ("NegativeBinomial2",),
    "Gamma": ("Chi2",),
    "Wishart": ("InverseWishart",),
    "ZeroInflatedPoisson": ("ZeroInflatedProbs", "ZeroInflatedLogits", "ZeroInflatedDistribution"),
}
_DENSITIES: dict[str, Callable[[Law, Array], Array]] = {
    "Normal": lambda law, x: _normal(x, law.loc, law.scale),
    "HalfNormal": lambda law, x: np.log(2) + _normal(x, 0.0, law.scale),
    "LogNormal": lambda law, x: _normal(jnp.log(x), law.loc, law.scale) - jnp.log(x),
    "StudentT": lambda law, x: _student(x, law.df, law.loc, law.scale),
    "Cauchy": lambda law, x: _student(x, 1.0, law.loc, law.scale),
    "HalfCauchy": lambda law, x: np.log(2) + _student(x, 1.0, 0.0, law.scale),
    "Gamma": lambda law, x: _gamma(x, law.concentration, law.rate),
    "InverseGamma": lambda law, x: _gamma(1 / x, law.concentration, law.rate) - 2 * jnp.log(x),
    "Exponential": lambda law, x: jnp.log(law.rate) - law.rate * x,
    "Uniform": lambda law, x: jnp.zeros(x.shape) - jnp.log(law.high - law.low),
    "Beta": _beta,
    "Dirichlet": _dirichlet,
    "Poisson": lambda law, x: x * jnp.log(law.rate) - law.rate - gammaln(x + 1),
    "Bernoulli": lambda law, x: _trials(law, x, 1 - x),
    "Geometric": lambda law, x: _trials(law, 1.0, x),
    "Binomial": _binomial,
    "Categorical": _categorical,
    "Multinomial": _multinomial,
    "GammaPoisson": _gamma_poisson,
    "NegativeBinomial": _negative_binomial,
    "ZeroInflatedPoisson": _zero_inflated,
    "MixtureSameFamily": _mixture,
    "MultivariateNormal": _multivariate_normal,
    "Wishart": _wishart,
}
