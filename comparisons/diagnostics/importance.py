"""Pareto-smoothed importance sampling by ArviZ, and the Pareto k of a variational fit."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import gammaln, logit, xlogy

from zipfact.comparisons.diagnostics.subjects import chains_of, continuous_sites, generator
from zipfact.errors import InputError, require_whole
from zipfact.inference.fit import Fit, require_fit
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.methods import GenericSVI
from zipfact.inference.posterior import families
from zipfact.inference.posterior.kinds import Factorised
from zipfact.models.core.cells import Floats, Sites

MIN_DRAWS = 50
# Weights that all lie within 1% of each other need no smoothing, and the shape of their tail means nothing.
_FLAT = 0.01

_LOG_DENSITIES: Mapping[type[families.Factor], Callable[[Any, Floats], Floats]] = {
    families.Gamma: lambda q, x: stats.gamma.logpdf(x * q.rate, np.float64(q.shape)) + np.log(q.rate),
    families.Beta: lambda q, x: stats.beta.logpdf(x, q.yes, q.no),
    families.Normal: lambda q, x: stats.norm.logpdf(x, q.location, q.scale),
    families.LogNormal: lambda q, x: stats.norm.logpdf(np.log(x), q.location, q.scale) - np.log(x),
    families.LogitNormal: lambda q, x: stats.norm.logpdf(logit(x), q.location, q.scale) - np.log(x) - np.log1p(-x),
    families.Dirichlet: lambda q, x: (
        gammaln(q.concentration.sum(-1)) + (xlogy(q.concentration - 1, x) - gammaln(q.concentration)).sum(-1)
    ),
}


def largest_good_k(draws: int) -> float:
    """The Pareto k above which an estimate from this many draws is unreliable, as ArviZ sets it."""
    return float(min(1 - 1 / np.log10(draws), 0.7))


def smoothed(log_ratios: Floats) -> tuple[Floats, float]:
    """Normalised log weights and their Pareto k, from log importance ratios of shape (n_draws,)."""
    from arviz_stats.base import array_stats

    if len(log_ratios) < MIN_DRAWS:
        raise InputError(f"Importance sampling needs {MIN_DRAWS} draws, and this has {len(log_ratios)}. Draw more.")
    even = np.full(len(log_ratios), -np.log(len(log_ratios)))
    if not np.isfinite(top := log_ratios.max()):
        return even, np.inf
    if top - log_ratios.min() < _FLAT:
        return even, 0.0
    try:
        with np.errstate(all="ignore"):
            log_weights, k = array_stats.psislw(-log_ratios)  # it expects log-likelihoods, and negates them
    except ValueError:  # the largest ratios are all one value, as in a chain that was stuck
        log_weights, k = even, np.inf
    if np.isfinite(k) and not np.isnan(log_weights).any():
        return log_weights, float(k)
    return log_ratios - np.logaddexp.reduce(log_ratios), np.inf


def pareto_k(fit: Fit, *, draws: int = 4000, seed: int = 0) -> float:
    """How far a variational fit is from the joint posterior: the tail shape of the ratios p(sites, counts) / q(sites).

    Up to 0.7 it is close enough for reweighting to correct it. With hundreds of latent values every factorised fit is
    far above that, though its means may be good: `zipfact.compare` measures those.
    """
    require_fit(fit)
    require_whole("draws", draws, least=MIN_DRAWS, most=MAX_REPEATS)
    rng, posterior = generator(seed), _with_density(fit)
    if (terms := fit.model.likelihood_terms(fit.counts)) > GenericSVI.size_limit:
        raise InputError(
            f"Pareto k evaluates the likelihood at every draw, and this one has {terms:,} terms, above the limit of "
            f"{GenericSVI.size_limit:,}. Use compare, which runs on a dense core."
        )
    import jax
    from numpyro.infer.util import log_density

    def log_q(sites: Sites) -> float:
        return sum(float(np.sum(_LOG_DENSITIES[type(q)](q, sites[site]))) for site, q in posterior.factors.items())

    program = fit.model.program("numpyro")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        log_joint = jax.jit(lambda sites: log_density(program, (fit.counts,), {}, sites)[0])
        ratios = [float(log_joint(sites)) - log_q(sites) for sites in posterior.draws(draws, rng)]
    return smoothed(np.array(ratios))[1]


def is_variational(fit: Fit) -> bool:
    return not fit.posterior.is_point and chains_of(fit) is None


def _with_density(fit: Fit) -> Factorised:
    """The fit's posterior in float64, or the reason why it has no density."""
    posterior = fit.posterior
    if not is_variational(fit):
        what = "a point estimate" if posterior.is_point else "a sampler, which R-hat judges"
        raise InputError(f"Pareto k is for variational fits, and {fit.method} is {what}.")
    sites = continuous_sites(fit)  # the program sums the others out
    kept = {site: posterior.factors[site] for site in sites} if isinstance(posterior, Factorised) else {}
    if not kept or any(type(q) not in _LOG_DENSITIES for q in kept.values()):
        raise InputError(
            f"Pareto k needs the density of the approximation, which this fit by {fit.method} does not keep. "
            "Use compare to measure it against a sampler."
        )
    return Factorised({site: q.map(lambda values: np.array(values, float)) for site, q in kept.items()})
