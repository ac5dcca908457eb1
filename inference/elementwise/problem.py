"""`Problem`: a user's program, data and q, checked against each other."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from zipfact.errors import InputError, listing
from zipfact.inference.elementwise.atoms import Unreadable
from zipfact.inference.elementwise.elbo import Elbo, Q
from zipfact.inference.elementwise.joint import Joint, read_joint
from zipfact.inference.elementwise.latents import LATENTS, Discrete, FiniteLatent, Latent, SplitLatent
from zipfact.inference.elementwise.locals import Totals
from zipfact.inference.elementwise.programs import Program, converted, open_program
from zipfact.inference.elementwise.statements import Declared
from zipfact.inference.posterior.families import (
    Bernoulli,
    Beta,
    Categorical,
    Dirichlet,
    Factor,
    Gamma,
    Multinomial,
    Normal,
    as_floats,
)
from zipfact.models.core.namespace import Array

# This Gamma has every moment that a term may ask for, down to E[1 / x²].
_ORDINARY = {"positive": Gamma(4, 4), "unit interval": Beta(2, 2), "real": Normal(0.5, 1), "simplex": Dirichlet(2)}


def stand_ins(program: Program) -> dict[str, Factor]:
    """A q for a program that was given none, where only its families matter."""
    for name, site in program.latent.items():
        if site.support not in (*_ORDINARY, "finite"):
            raise InputError(f"This method reads the program entry by entry, which the support of {name!r} rules out.")
    return {name: ordinary(site) for name, site in program.latent.items()}


class Problem:
    """`function` may be a `Program` that is already open on this data.

    Attributes:
        q: the given factors, in float64 and in the shapes of their sites.
        omitted: a stand-in factor for each split that q leaves out, and that is therefore held at its optimum.
        factors: both of these.
    """

    def __init__(self, function: Any, data: Any, q: Q, splits: Mapping[str, str] | None) -> None:
        self.program = function if isinstance(function, Program) else open_program(function, data)
        self.splits = splits = splits or {}
        sites = self.program.latent
        if not isinstance(q, Mapping) or not q:
            raise InputError("q must be a dict with a factor for each latent site, such as {'rate': zf.Gamma(1, 1)}.")
        if strange := [site for site in (*q, *splits) if site not in sites]:
            raise InputError(f"The program has no latent site {listing(strange)}. It has {listing(sites) or 'none'}.")
        if missing := [site for site in sites if site not in q and site not in splits]:
            raise InputError(f"q has no factor for {listing(missing)}. Give one for each latent site of the program.")
        totals = {site: split_totals(site, sites[site], data, key) for site, key in splits.items()}
        parts = {site: np.full(sites[site].shape, 1 / sites[site].shape[-1]) for site in splits if site not in q}
        given = {**q, **{site: Multinomial(totals[site], shares) for site, shares in parts.items()}}
        known = self.program.known
        self.latents = {site: latent_for(site, sites[site], one, known.get(site)) for site, one in given.items()}
        self.factors = {site: conformed(self.latents[site], factor) for site, factor in given.items()}
        self.q, self.omitted = ({site: self.factors[site] for site in chosen} for chosen in (q, parts))
        for site, factor in self.factors.items():
            if rule := why_invalid(self.latents[site], factor):
                raise InputError(f"The factor of {site!r} needs {rule}.")
            total = totals.get(site, sites[site].total)
            hidden = ~np.asarray(self.latents[site].known)
            if total is not None and not np.all(np.ravel(getattr(factor, "total", None) == total) | hidden):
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
        self.require_proper(site)

    def require_proper(self, site: str) -> None:
        """A mask takes the prior off a latent's entries, and the data may say nothing of them either."""
        if site in self.program.known and self.latents[site].continuous and self.elbo.is_conjugate(site):
            with np.errstate(all="ignore"):
                target = self.elbo.target(site, self.q, self.elbo.weights(self.q))
            if why_invalid(self.latents[site], target):
                raise InputError(
                    f"Under its mask, some entries of {site!r} have an improper posterior and so no update. "
                    "Mask the observations, and leave the latent its prior."
                )

    def call(self, function: Any, q: Q) -> Any:
        """`function(q, data)` on copies in NumPy."""
        fresh = {site: one.map(lambda parameter: np.array(parameter)[()]) for site, one in q.items()}
        with sys.modules["jax"].enable_x64(True) if "jax" in sys.modules else nullcontext():
            try:
                return function(fresh, converted(self._data, np.asarray))
            except (TypeError, AttributeError) as error:
                error.add_note("q and data hold NumPy arrays. For tensors, use torch.as_tensor or jnp.asarray on them.")
                raise

    def shaken(self, q: Q, rng: np.random.Generator) -> dict[str, Factor]:
        return self.elbo.allowed({site: self.latents[site].shaken(factor, rng) for site, factor in q.items()})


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


def latent_for(name: str, site: Declared, factor: object, known: Array = None) -> Latent:
    """`known` is the site's mask, if it has one."""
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
    width = site.shape[-1] if kind.family in (Dirichlet, Multinomial) and site.shape else 1
    if kind is not SplitLatent or known is None:
        return kind(name, site.shape, width)
    parts = np.broadcast_to(known, site.shape).reshape(-1, width)
    if (parts != parts[:, :1]).any():
        raise InputError(f"The mask of the split {name!r} hides only some parts of a count. Mask whole cells.")
    return kind(name, site.shape, width, parts[:, 0])


def ordinary(site: Declared, total: Array = None) -> Factor:
    """A broad factor for the site, about values near 1. A split has this `total`."""
    if site.support == "counts":
        return Multinomial(total, 1 / site.shape[-1] if site.shape else 1)
    if site.support == "finite":
        return Bernoulli(0.5) if site.states == 2 else Categorical(1 / site.states)
    return _ORDINARY[site.support]


def conformed(latent: Latent, factor: Any) -> Factor:
    """The factor in float64 and in the shape of its site. A split has nothing in its masked cells."""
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
    if isinstance(latent, SplitLatent) and not np.all(latent.known):
        hidden = ~latent.known.reshape(latent.factor_shape[:-1])
        parameters["total"][hidden], parameters["probs"][hidden] = 0, 1 / latent.width
    shaped: Factor = latent.family(**parameters)
    return shaped


def why_invalid(latent: Latent, factor: Any) -> str | None:
    """The rule that a conformed factor breaks, if any."""
    if isinstance(latent, Discrete):
        chances, rule = latent.chances(factor), "probabilities from 0 to 1, which add up to 1 over any categories"
        valid = (chances >= 0).all() and np.allclose(chances.sum(axis=1), 1, atol=1e-5)
        if valid and isinstance(latent, SplitLatent):
            valid, rule = ((factor.total >= 0) & (factor.total % 1 == 0)).all(), "totals that are whole numbers"
    else:
        positive = [factor.scale] if isinstance(factor, Normal) else list(factor.parameters.values())
        valid = np.isfinite(list(factor.parameters.values())).all() and (np.array(positive) > 0).all()
        rule = "finite parameters, positive but for a Normal's mean"
    return None if valid else rule


def split_totals(name: str, site: Declared, data: Mapping[str, Any], key: str) -> Array:
    if key not in data:
        raise InputError(f"splits says that {name!r} sums to data[{key!r}], but the data has only {listing(data)}.")
    totals = as_floats(data[key])
    if site.support != "counts" or not site.shape or totals.shape != site.shape[:-1]:
        raise InputError(
            f"{name!r} cannot sum to data[{key!r}]: it must be a site of counts with the shape {totals.shape} and "
            f"one more axis, and it has the shape {site.shape}."
        )
    return totals
