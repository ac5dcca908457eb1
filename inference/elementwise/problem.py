"""`Problem`: a user's program, data and q, checked against each other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from sys import modules
from typing import Any

import numpy as np

from zipfact.errors import InputError, listing
from zipfact.inference.elementwise.atoms import Unreadable
from zipfact.inference.elementwise.elbo import Elbo, Q
from zipfact.inference.elementwise.joint import Joint, read_joint
from zipfact.inference.elementwise.latents import LATENTS, Discrete, FiniteLatent, Latent, SplitLatent
from zipfact.inference.elementwise.locals import Totals
from zipfact.inference.elementwise.programs import Declared, converted, open_program
from zipfact.inference.posterior.families import Bernoulli, Dirichlet, Factor, Multinomial, Normal, as_floats
from zipfact.models.core.namespace import Array


class Problem:
    """
    Attributes:
        q: the given factors, in float64 and in the shapes of their sites.
        omitted: a stand-in factor for each split that q leaves out, and that is therefore held at its optimum.
        factors: both of these.
    """

    def __init__(self, function: Any, data: Any, q: Q, splits: Mapping[str, str] | None) -> None:
        self.program, splits = open_program(function, data), splits or {}
        sites = self.program.latent
        if not isinstance(q, Mapping) or not q:
            raise InputError("q must be a dict with a factor for each latent site, such as {'rate': zf.Gamma(1, 1)}.")
        if strange := [site for site in (*q, *splits) if site not in sites]:
            raise InputError(f"The program has no latent site {listing(strange)}. It has {listing(sites) or 'none'}.")
        if missing := [site for site in sites if site not in q and site not in splits]:
            raise InputError(f"q has no factor for {listing(missing)}. Give one for each latent site of the program.")
        totals = {site: _totals(site, sites[site], data, key) for site, key in splits.items()}
        parts = {site: np.full(sites[site].shape, 1 / sites[site].shape[-1]) for site in splits if site not in q}
        self.omitted = {site: Multinomial(totals[site], shares) for site, shares in parts.items()}
        self.latents = {site: latent_for(site, sites[site], one) for site, one in {**q, **self.omitted}.items()}
        self.q = {site: conformed(self.latents[site], factor) for site, factor in q.items()}
        self.factors = {**self.q, **self.omitted}
        for site, factor in self.factors.items():
            _require_valid(self.latents[site], factor)
            total = totals.get(site, sites[site].total)
            if total is not None and not np.all(getattr(factor, "total", None) == total):
                source = f"data[{splits[site]!r}]" if site in splits else "its Multinomial's total in the program"
                raise InputError(f"{site!r} sums to {source}, so its factor must be Multinomial(that total, probs).")
        self._data = converted(data, np.asarray)

    @cached_property
    def joint(self) -> Joint:
        return read_joint(self.program, self.latents, self.factors)

    @cached_property
    def elbo(self) -> Elbo:
        return self.summing(list(self.omitted))

    def summing(self, sites: list[str]) -> Elbo:
        """The ELBO with these discrete sites summed out."""
        splits = {site: one for site, one in self.factors.items() if isinstance(one, Multinomial)}
        totals = {site: Totals(np.ravel(one.total), np.zeros(np.size(one.total))) for site, one in splits.items()}
        try:
            return Elbo(self.joint, {site: totals.get(site) for site in sites})
        except Unreadable as reason:
            raise InputError(f"Cannot sum {listing(sites)} out of this program: {reason}.") from None

    def require_updates(self, updates: Any) -> None:
        if not isinstance(updates, Mapping) or not all(map(callable, updates.values())):
            raise InputError("updates must be a dict of functions by site, each called as update(q, data).")
        if strange := [site for site in updates if site not in self.q]:
            raise InputError(f"There is an update for {listing(strange)}, but q has only {listing(self.q)}.")

    def require_exact(self, site: str) -> None:
        if not self.elbo.is_conjugate(site):
            raise InputError(
                f"No update of {site!r} can be derived: {why_inexact(self.elbo, site)}. "
                "Give an update of your own, or use a generic method such as numpyro-svi."
            )

    def call(self, function: Any, q: Q) -> Any:
        """`function(q, data)` on copies in NumPy; or, if it cannot work with those, in PyTorch or in JAX."""
        libraries = [modules[name].asarray for name in ("torch", "jax.numpy") if name in modules]
        with _in_float64():
            try:
                return function({site: one.map(_fresh) for site, one in q.items()}, dict(self._data))
            except (TypeError, AttributeError):
                for convert in libraries:
                    factors = {site: _Converted(one, convert) for site, one in q.items()}
                    with suppress(TypeError, AttributeError):
                        return function(factors, converted(self._data, convert))
                raise

    @property
    def has_float32(self) -> bool:
        return any("float32" in str(getattr(value, "dtype", "")) for value in self.program.data.values())

    def shaken(self, q: Q, rng: np.random.Generator) -> dict[str, Factor]:
        return self.elbo.allowed({site: self.latents[site].shaken(factor, rng) for site, factor in q.items()})


class _Converted:
    """A factor whose parameters and moments come as another library's arrays."""

    def __init__(self, factor: Factor, convert: Callable[[Array], Array]) -> None:
        self._factor, self._convert = factor, convert

    def __getattr__(self, name: str) -> Array:
        return self._convert(np.array(getattr(self._factor, name)))


def why_inexact(elbo: Elbo, site: str | None = None) -> str:
    """Name the sample statements whose terms are beyond the exact method, for this site or at all."""
    if elbo.joint.unread:
        return f"the program is outside the exact method, since {elbo.joint.unread}"
    rough = elbo.rough if site is None else elbo.uses(site).rough
    marks = {keys.tobytes() for keys in _padded(rough.keys)}
    names = [
        name
        for name, part in elbo.joint.parts.items()
        if any(keys.tobytes() in marks for keys in _padded(part.in_statistics().keys))
    ]
    subject = f"the log density of {listing(names)}" if names else "the log joint"
    return f"{subject} is not linear in the sufficient statistics of q, which the exact method needs"


def _padded(keys: Array, width: int = 16) -> Array:
    return np.pad(keys, [(0, 0), (0, max(width - keys.shape[1], 0))])[:, :width]


@contextmanager
def _in_float64() -> Iterator[None]:
    with modules["jax"].enable_x64(True) if "jax" in modules else nullcontext():
        yield


def _fresh(parameter: Array) -> Array:
    return np.array(parameter)[()]


def latent_for(name: str, site: Declared, factor: object) -> Latent:
    kind = LATENTS.get(type(factor))  # type: ignore[arg-type]
    if kind is None:
        raise InputError(
            f"The factor of {name!r} must be one of {listing(f.__name__ for f in LATENTS)}, not {factor!r}."
        )
    suits = [one.family.__name__ for one in LATENTS.values() if site.support in one.supports]
    if site.support not in kind.supports or (kind.family is Bernoulli and site.states != 2):
        remedy = f"Use {suits[-1]}" if suits else "No factor has that support"
        raise InputError(f"{kind.family.__name__} does not suit {name!r}, whose support is: {site.support}. {remedy}.")
    if issubclass(kind, FiniteLatent):
        return kind(name, site.shape, site.states)
    return kind(name, site.shape, site.shape[-1] if kind.family in (Dirichlet, Multinomial) and site.shape else 1)


def conformed(latent: Latent, factor: Any) -> Factor:
    """The factor in float64 and in the shape of its site."""
    if type(factor) is not latent.family:
        raise InputError(f"{latent.name!r} needs a {latent.family.__name__}, not {type(factor).__name__}.")
    parameters = {}
    for name in latent.family.__dataclass_fields__:
        shape = latent.factor_shape[:-1] if name == "total" else latent.factor_shape
        value = as_floats(getattr(factor, name))
        try:
            parameters[name] = np.broadcast_to(value, shape).copy()
        except ValueError:
            raise InputError(f"The {name} of {latent.name!r} has the shape {value.shape} and needs {shape}.") from None
    shaped: Factor = latent.family(**parameters)
    return shaped


def _require_valid(latent: Latent, factor: Any) -> None:
    if isinstance(latent, Discrete):
        chances, rule = latent.chances(factor), "probabilities from 0 to 1, which add up to 1 over any categories"
        valid = (chances >= 0).all() and np.allclose(chances.sum(axis=1), 1, atol=1e-5)
        if valid and isinstance(latent, SplitLatent):
            valid, rule = ((factor.total >= 0) & (factor.total % 1 == 0)).all(), "totals that are whole numbers"
    else:
        positive = [factor.scale] if isinstance(factor, Normal) else list(factor.parameters.values())
        valid = np.isfinite(list(factor.parameters.values())).all() and (np.array(positive) > 0).all()
        rule = "finite parameters, positive but for a Normal's mean"
    if not valid:
        raise InputError(f"The factor of {latent.name!r} needs {rule}.")


def _totals(name: str, site: Declared, data: Mapping[str, Any], key: str) -> Array:
    if key not in data:
        raise InputError(f"splits says that {name!r} sums to data[{key!r}], but the data has only {listing(data)}.")
    totals = as_floats(data[key])
    if site.support != "counts" or not site.shape or totals.shape != site.shape[:-1]:
        raise InputError(
            f"{name!r} cannot sum to data[{key!r}]: it must be a site of counts with the shape {totals.shape} and "
            f"one more axis, and it has the shape {site.shape}."
        )
    return totals
