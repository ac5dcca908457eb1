"""The posterior that intervals are read from. A variational fit's own is too narrow, so a short Gibbs run stands in."""

import math
import threading
import warnings
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from zipfact.errors import FitWarning
from zipfact.inference.fit import Fit
from zipfact.inference.limits import latent_size, sweep_size
from zipfact.inference.methods import Gibbs
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import has_cells
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.inference.registry import closed_forms, methods_of

MAX_SECONDS = 190.0  # of one core, by `estimated_seconds`, for a run that nobody has asked for by name
_SECONDS_A_SITE = 2e-4  # of a sweep, whatever the size of the table
_FEW_LATENTS_WORK = 8_000  # sweeps × latent values; such a model's sweeps are quick, and may be slow to mix
_MAX_KEPT = 1_000
# If a variational posterior gives under this share of a value's variance, and the true one five times that, a 90%
# predictive interval still holds 88%.
_NEGLIGIBLE_DOUBT = 0.02
_PROBED_PAIRS, _PROBED_DRAWS = 500, 40

_SAMPLED: WeakKeyDictionary[Fit, Fit] = WeakKeyDictionary()
_ONE_AT_A_TIME = threading.Lock()


def is_sampled(fit: Fit) -> bool:
    """Whether it holds Markov chains. Independent draws from an approximation are none."""
    return isinstance(fit.posterior, Draws) and bool(fit.posterior.statistics)


def why_no_gibbs(fit: Fit) -> str | None:
    """Why no Gibbs run can be made on the fit's model and table, and what to do then."""
    model, counts = fit.model, fit.counts
    if "gibbs" not in closed_forms(model):
        remedy = " Fit it with --method numpyro-nuts." * ("numpyro-nuts" in methods_of(model))
        return f"{model.name} has no Gibbs sampler.{remedy}"
    if not model.is_own(counts):
        return "A sampler runs the program on its own data, which lacks the users who were folded in. Fit it by gibbs."
    if not isinstance(counts.matrix, sparse.csr_array):
        return "A sampler needs the table, which this fit does not hold. Run zipfact fit DATA --method gibbs."
    if (counts.matrix.data % 1).any():
        return "Gibbs sampling needs whole counts. Round the table and fit again, or fit with --method numpyro-nuts."
    return None


def why_no_sampler(fit: Fit, seconds: float = MAX_SECONDS) -> str | None:
    """Why `sampled` cannot be had in about this time, and what to do then."""
    if is_sampled(fit) or fit in _SAMPLED:
        return None
    if reason := why_no_gibbs(fit):
        return reason
    if (needed := estimated_seconds(fit)) > seconds:
        return (
            f"The sampler would take up to about {max(needed / 60, 1):,.0f} minutes of one core. Run it with zipfact "
            "predict --intervals (intervals=True in Python), or keep its draws with zipfact fit --method gibbs."
        )
    return None


def sweep_seconds(fit: Fit) -> float:
    """Of one core, roughly. It goes by sizes alone, so that a fit gets the same answer on every machine."""
    model, counts, factors = fit.model, fit.counts, getattr(fit.model, "factors", 1)
    # A count is split one unit at a time, or if it is large by a binomial for each factor.
    units = np.where(counts.matrix.data > 128, 20 * factors, counts.matrix.data).sum()
    terms = len(model.sites) * model.likelihood_terms(counts) + units / 2
    return float(
        _SECONDS_A_SITE * len(model.sites) + 1e-8 * terms * max(factors / 24, 1) + 5e-8 * latent_size(model, counts)
    )


def short_run(fit: Fit) -> Gibbs:
    """The default method, less the long run that it makes on small data."""
    model, counts = fit.model, fit.counts
    budget = max(Gibbs.sweeps_per_site * len(model.sites), _FEW_LATENTS_WORK // latent_size(model, counts))
    return Gibbs(budget=budget, size_limit=math.prod(counts.shape)).for_size(sweep_size(model, counts), None)


def estimated_seconds(fit: Fit) -> float:
    return short_run(fit).chains * Gibbs.sweeps_per_site * len(fit.model.sites) * sweep_seconds(fit)


def sampled(fit: Fit, threads: int | None = None) -> Fit:
    """The fit itself if it holds chains; else a Gibbs run on its model and table, which is made once."""
    if is_sampled(fit):
        return fit
    with _ONE_AT_A_TIME:
        if fit not in _SAMPLED:
            _SAMPLED[fit] = gibbs_run(fit, short_run(fit), fit.seed, threads)
        return _SAMPLED[fit]


def gibbs_run(fit: Fit, method: Gibbs, seed: int, threads: int | None = None) -> Fit:
    """On the fit's model and table."""
    from zipfact.inference import api  # which loads the drivers

    # A model's search for a start takes longer than the run, and the fit has made one. Without cells, the sites
    # themselves are read, so the run must share the fit's labels.
    init = fit if closed_forms(fit.model)["gibbs"].needs_search or not has_cells(fit.model) else None
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        run = api.fit(fit.model, fit.counts, method=method, init=init, seed=seed, threads=threads)
    assert isinstance(run.posterior, Draws)
    return replace(run, posterior=run.posterior.thinned(_MAX_KEPT))


def is_mostly_noise(fit: Fit, is_positive: bool) -> bool:
    """Whether doubt about the sites adds so little to a stored value's own noise that any posterior will do."""
    model, matrix, rng = fit.model, fit.counts.matrix, np.random.default_rng(0)
    if isinstance(matrix, sparse.csr_array) and matrix.nnz:
        pairs = rng.integers(matrix.nnz, size=_PROBED_PAIRS)
        cells = np.searchsorted(matrix.indptr, pairs, side="right") - 1, matrix.indices[pairs].astype(np.int64)
    else:
        cells = (
            rng.integers(fit.counts.shape[0], size=_PROBED_PAIRS),
            rng.integers(fit.counts.shape[1], size=_PROBED_PAIRS),
        )
    view = picking(model, CellPosterior.of_pairs(model, fit.posterior, model.inputs(fit.counts), *cells))

    def mean_and_value(*at: Any) -> Any:
        observation = model.predictive(*at)
        if is_positive:
            return np.stack([observation.positive_mean, observation.draw_positive(rng)])
        return np.stack([observation.mean, observation.draw(rng)])

    drawn = np.array([*view.each_draw(mean_and_value, _PROBED_DRAWS, rng)])
    # Each pair counts by its relative variance, or the largest rates would decide alone.
    of_means, of_values = (drawn.var(axis=0) / (np.abs(drawn[:, 0]).mean(axis=0) + 1e-300)).sum(axis=1)
    return bool(of_means <= _NEGLIGIBLE_DOUBT * of_values)
