"""The likelihood of each observation of a `Custom` program, and draws of it, given draws of the latent sites."""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import gammaln, logsumexp, softmax, xlogy

from zipfact.errors import InputError, listing
from zipfact.inference.custom.model import ProgramModel
from zipfact.inference.elementwise.programs import Program
from zipfact.inference.posterior.kinds import Draws
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Sites
from zipfact.models.core.namespace import Array

_MAX_STATES = 256
_CHUNK_VALUES = 20_000_000  # of the sites that are simulated at a time


@dataclass(frozen=True)
class _Response:
    """An observed site, or the total of a split.

    Attributes:
        local: discrete sites with an entry for each observation, such as a mixture's labels. They are summed out,
            since a label that was fitted to an observation would give it away.
    """

    program: Program
    site: str
    observed: Array
    is_split: bool
    local: tuple[str, ...] = ()

    def terms(self, sites: Sites) -> tuple[Array, Array]:
        """For each observation, the log density of its local sites, and its own given them."""
        if self.is_split:
            shape = self.program.sites[self.site].shape
            densities, at_one = (
                self.program.run({**sites, self.site: np.full(shape, n)}).log_densities for n in (0, 1)
            )
            rates, is_masked = -densities[self.site], at_one[self.site] == 0
            if not np.allclose(np.exp(at_one[self.site]), np.where(is_masked, 1, rates * np.exp(-rates))):
                raise InputError(f"pointwise=True needs the parts of the split {self.site!r} to be Poisson.")
            rate, total = rates.sum(-1), np.where(is_masked.all(-1), 0, self.observed)
            own = xlogy(total, rate) - rate - gammaln(total + 1)
        else:
            densities = self.program.run(sites).log_densities
            own = densities[self.site]
        prior = sum((densities[site] for site in self.local), np.zeros(()))
        return prior, own.reshape(*prior.shape, -1).sum(-1) if self.local else own

    def log_likelihood(self, sites: Sites) -> Array:
        declared = [self.program.sites[site] for site in self.local]
        worlds = product(*([np.full(one.shape, state) for state in range(one.states)] for one in declared))
        each = [self.terms({**sites, **dict(zip(self.local, world, strict=True))}) for world in worlds]
        return logsumexp([prior + own for prior, own in each], axis=0) - logsumexp([prior for prior, _ in each], axis=0)

    def with_local(self, sites: Sites, rng: np.random.Generator) -> "_Response":
        """With the discrete sites along its first axes as `local`, if each entry bears on its own observation alone."""
        finite = {site: one for site, one in self.program.latent.items() if one.support == "finite" and one.shape}
        along = {site: one for site, one in finite.items() if self.observed.shape[: len(one.shape)] == one.shape}
        shape = max((one.shape for one in along.values()), key=len, default=())
        summed = replace(self, local=tuple(site for site, one in along.items() if one.shape == shape))
        # The half of the entries that stay as they are must not notice that the others change.
        for _ in range(8 if summed.local else 0):
            stays = rng.random(shape) < 0.5
            before = {site: rng.integers(finite[site].states, size=shape) for site in summed.local}
            after = {site: np.where(stays, old, (old + 1) % finite[site].states) for site, old in before.items()}
            first, second = (np.add(*summed.terms({**sites, **states}))[stays] for states in (before, after))
            if not np.allclose(first, second):
                return self
        return summed


def responses(model: Model, drawn: Draws, most: int, rng: np.random.Generator) -> dict[str, tuple[Array, ...]]:
    """By name: the log-likelihoods and the replicates, both of shape (n_draws, ...), and the observed values.

    Where some observations are masked, or there are more than `most`, the rest or a fixed sample lie along one axis.
    """
    assert isinstance(model, ProgramModel)
    program, splits = model.call.opened, model.call.custom.splits or {}
    named = {site: _Response(program, site, values, False) for site, values in program.observations.items()}
    named |= {key: _Response(program, site, np.asarray(program.data[key]), True) for site, key in splits.items()}
    if not named:
        raise InputError("pointwise=True needs a program that observes its data with obs=, or that has splits.")
    draws, found = _with_summed_sites(program, list(drawn.for_means()), rng), {}
    held = list(draws[0])
    lacking = {site: one.shape for site, one in program.latent.items() if site not in held}
    zeros, ones = ({site: np.full(shape, state) for site, shape in lacking.items()} for state in (0.0, 1.0))
    draws = [{**zeros, **sites} for sites in draws]
    for name, response in named.items():
        response = response.with_local(draws[0], rng)
        first = response.log_likelihood(draws[0])
        if not np.allclose(first, response.log_likelihood({**draws[0], **ones})):
            raise InputError(
                f"The likelihood of {name!r} depends on {listing(lacking)}, of which this fit has no draws. "
                "For pointwise=True, fit by cavi with a factor in q for each."
            )
        known = np.flatnonzero((first != 0) | (response.log_likelihood(draws[-1]) != 0))
        chosen = np.sort(np.random.default_rng(0).permutation(known)[:most])
        kept = (...,) if len(chosen) == first.size else np.unravel_index(chosen, first.shape)
        log_likelihoods = np.array([response.log_likelihood(sites)[kept] for sites in draws])
        given = [site for site in held if site not in (response.site, *response.local)]
        found[name] = log_likelihoods, _replicates(response, draws, given, kept, rng), response.observed[kept]
    return found


def _with_summed_sites(program: Program, draws: list[Sites], rng: np.random.Generator) -> list[Sites]:
    """Draw the discrete sites that a generic method summed out, given the rest, if they have few joint states."""
    lacking = {site: one for site, one in program.latent.items() if site not in draws[0]}
    if not 1 < math.prod(one.states ** math.prod(one.shape) for one in lacking.values()) <= _MAX_STATES:
        return draws
    each = (
        [np.reshape(flat, one.shape) for flat in np.ndindex(*[one.states] * math.prod(one.shape))]
        for one in lacking.values()
    )
    worlds = [dict(zip(lacking, world, strict=True)) for world in product(*each)]
    chances = (softmax([program.run({**sites, **world}).log_joint for world in worlds]) for sites in draws)
    return [{**sites, **worlds[rng.choice(len(worlds), p=p)]} for sites, p in zip(draws, chances, strict=True)]


def _replicates(
    response: _Response, draws: list[Sites], given: list[str], kept: Array, rng: np.random.Generator
) -> Array:
    program, replicates = response.program, []
    size = max(_CHUNK_VALUES // sum(math.prod(site.shape) for site in program.sites.values()), 1)
    for chunk in (draws[first : first + size] for first in range(0, len(draws), size)):
        held = {site: np.array([sites[site] for sites in chunk]) for site in given}
        simulated = program.simulate(len(chunk), int(rng.integers(2**31)), held)[response.site]
        replicates.append((simulated.sum(-1) if response.is_split else simulated)[:, *kept])
    return np.concatenate(replicates)
