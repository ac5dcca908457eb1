"""Putting back the discrete sites that a generic method summed out."""

import numpy as np

from zipfact.inference.drivers.context import RunContext, RunResult, draws_that_fit
from zipfact.inference.posterior.families import Bernoulli, Point
from zipfact.inference.posterior.kinds import Draws, Factorised


def with_indicators(outcome: RunResult, job: RunContext) -> RunResult:
    """Draw them given each draw of the rest. A point estimate gets their probabilities."""
    if job.model.continuous() is job.model:
        return outcome
    import jax

    posterior, rng = outcome.posterior, np.random.default_rng(job.seed)
    with jax.enable_x64(True):
        if isinstance(posterior, Factorised) and posterior.is_point:
            chances = job.model.indicator_chances(job.counts, next(posterior.for_means()))
            points = {site: Point(chance) for site, chance in chances.items()}
            return outcome._replace(posterior=Factorised({**posterior.factors, **points}))
        if not isinstance(posterior, Draws):
            # Independent factors could not hold how an indicator and the rest depend on each other.
            drawn = list(posterior.draws(draws_that_fit(job.model, job.counts, 1000), rng))
            posterior = Draws({site: np.array([[one[site] for one in drawn]]) for site in drawn[0]})
        each = [job.model.indicator_chances(job.counts, sites) for sites in posterior.for_means()]
    indicators = {site: Bernoulli(np.array([one[site] for one in each])).draw(rng) for site in each[0]}
    shaped = {site: ones.reshape(posterior.chains, -1, *ones.shape[1:]) for site, ones in indicators.items()}
    return outcome._replace(posterior=Draws({**posterior.sites, **shaped}, posterior.statistics))
