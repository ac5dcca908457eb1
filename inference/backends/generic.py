"""What the generic methods do alike in both frameworks: where they start, and the discrete sites that they sum out."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from zipfact.inference.drivers.ascent import CoordinateAscent
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import RunResult
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.limits import draws_that_fit
from zipfact.inference.posterior.families import Bernoulli, Factor, Point
from zipfact.inference.posterior.kinds import Draws, Factorised
from zipfact.models.core.namespace import Array, Namespace

Site = dict[str, Any]  # a framework's record of one sample statement

_SETTLING_SWEEPS = 20
_START_NOISE = 0.5


def start_of(driver: Driver[Any, Any]) -> Mapping[str, Factor] | None:
    """An earlier fit; or the end of the model's own search, where a random start would find a poor mode."""
    context = driver.context
    if context.start or context.updates is None or not context.updates.needs_search:
        return context.start
    updates = context.updates(context.model, CompiledKernels(np.float64, context.pool))
    start = driver.search(updates, np.random.default_rng(context.seed), driver.chains)
    return CoordinateAscent(updates, updates.whole_table(context.counts)).settled(start, _SETTLING_SWEEPS)[1].sites()


def initialiser(
    context: RunContext,
    start: Mapping[str, Factor] | None,
    ppl: Namespace,
    biject_to: Callable[[Any], Any],
    normal: Callable[[Site, Array], Array],
) -> Callable[[Site], Array]:
    """What gives a site its first value: the start's mean, or else the prior's with noise.

    `normal(site, like)` draws standard Normals. The frameworks' own strategies will not do: they either start all
    factors alike or compile a sampler for every site.
    """

    def first_value(site: Site) -> Array:
        if site["type"] != "sample" or site["name"] not in context.model.sites:
            return None
        if start and site["name"] in start and np.isfinite(start[site["name"]].mean).all():
            mean = np.asarray(start[site["name"]].mean, dtype=float)
            return ppl.array(np.where(mean == 0, 1e-12, np.where(mean == 1, 1 - 1e-12, mean)))  # off the range's edge
        transform = biject_to(site["fn"].support)
        try:
            centre = transform.inv(site["fn"].mean)
        except NotImplementedError:
            centre = ppl.array(np.zeros(transform.inverse_shape(tuple(site["fn"].shape()))))
        centre = ppl.xp.nan_to_num(centre, posinf=0.0, neginf=0.0)  # a Cauchy has no mean
        return transform(centre + _START_NOISE * normal(site, centre))

    return partial(first_value)  # NumPyro takes anything else for a factory


def with_indicators(result: RunResult, context: RunContext) -> RunResult:
    """Put the discrete sites back, drawn given each draw of the rest. A point estimate gets their probabilities."""
    if context.model.continuous() is context.model:
        return result
    import jax

    posterior, rng = result.posterior, np.random.default_rng(context.seed)
    with jax.enable_x64(True):
        if isinstance(posterior, Factorised) and posterior.is_point:
            chances = context.model.indicator_chances(context.counts, next(posterior.for_means()))
            points = {site: Point(chance) for site, chance in chances.items()}
            return result._replace(posterior=Factorised({**posterior.factors, **points}))
        if not isinstance(posterior, Draws):
            # Independent factors could not hold how an indicator and the rest depend on each other.
            drawn = list(posterior.draws(draws_that_fit(context.model, context.counts, 1000), rng))
            posterior = Draws({site: np.array([[one[site] for one in drawn]]) for site in drawn[0]})
        each = [context.model.indicator_chances(context.counts, sites) for sites in posterior.for_means()]
    indicators = {site: Bernoulli(np.array([one[site] for one in each])).draw(rng) for site in each[0]}
    shaped = {site: ones.reshape(posterior.chains, -1, *ones.shape[1:]) for site, ones in indicators.items()}
    return result._replace(posterior=Draws({**posterior.sites, **shaped}, posterior.statistics))
