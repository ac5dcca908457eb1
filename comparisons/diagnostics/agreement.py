"""How closely two posteriors agree, and how much of their distance is Monte Carlo error."""

import math
from typing import NamedTuple

import numpy as np

from zipfact.inference.fit import Fit
from zipfact.inference.posterior.mixing import probe_cells
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Floats

DRAWS = 2_000
BATCHES = 20


class Moments(NamedTuple):
    """The posterior of some entries, with Monte Carlo standard errors. Arrays have shape (n_entries,)."""

    mean: Floats
    sd: Floats  # NaN for a point estimate
    mean_se: Floats | float = 0.0
    variance_se: Floats | float = 0.0
    between_chains: float = math.nan  # the least correlation of two chains' means

    @classmethod
    def of(cls, values: Floats, apart: int = 1) -> "Moments":
        """From draws of shape (n_draws, n_entries), chain after chain. Errors are by batch means.

        Of so many chains that lie `apart`, each is one batch if that gives the larger error.
        """
        mean = values.mean(axis=0)
        if len(values) == 1:
            return cls(mean, np.full(mean.shape, np.nan))

        def errors(n_batches: int) -> Floats:
            batches = np.array_split(values - mean, n_batches)
            spread: Floats = np.std([[(one**power).mean(axis=0) for power in (1, 2)] for one in batches], 0, ddof=1)
            return spread / math.sqrt(n_batches)

        of_mean, of_variance = np.max([errors(n) for n in {min(BATCHES, len(values)), apart} - {1}], axis=0)
        by_chain = np.array([chain.mean(axis=0) for chain in np.array_split(values, apart)])
        varies = apart > 1 and np.ptp(by_chain, axis=1).min() > 1e-9 * np.abs(mean).max()
        return cls(mean, values.std(axis=0), of_mean, of_variance, np.corrcoef(by_chain).min() if varies else math.nan)


class Gaps(NamedTuple):
    """Of each entry from the reference, with Monte Carlo standard errors. Arrays have shape (n_entries,)."""

    error: Floats  # |mean − reference mean| / reference sd
    error_se: Floats
    log_ratio: Floats  # log(sd / reference sd)
    log_ratio_se: Floats

    @classmethod
    def of(cls, own: Moments, reference: Moments) -> "Gaps":
        # An entry that is constant under both has no error, and a ratio of 1.
        sd, unit = (np.maximum(side.sd, 1e-9 * np.abs(reference.mean) + 1e-100) for side in (own, reference))
        return cls(
            np.abs(own.mean - reference.mean) / unit,
            np.hypot(own.mean_se, reference.mean_se) / unit,
            np.log(sd / unit),
            np.hypot(own.variance_se / sd**2, reference.variance_se / unit**2) / 2,
        )


class Agreement(NamedTuple):
    correlation: float  # of the means; NaN where the model gives every cell the same value
    error_in_sds: float  # the median of |mean − reference mean| / reference sd
    sd_ratio: float  # the median of sd / reference sd


def moments(fit: Fit, quantity: str, rng: np.random.Generator) -> Moments:
    """Of one quantity at the probed cells."""
    view = CellPosterior.of_pairs(fit.model, fit.posterior, fit.model.inputs(fit.counts), *probe_cells(fit.counts))
    drawn = view.draws(fit.model.quantity(quantity), 1 if fit.posterior.is_point else DRAWS, rng)
    return Moments.of(np.concatenate(drawn), 1 if fit.converged else len(drawn))


def agreement(moments: Moments, reference: Moments) -> Agreement:
    varies = not any(np.allclose(side.mean, side.mean[0], rtol=1e-9, atol=0) for side in (moments, reference))
    correlation = np.corrcoef(moments.mean, reference.mean)[0, 1] if varies else np.nan
    gaps = Gaps.of(moments, reference)
    return Agreement(float(correlation), float(np.median(gaps.error)), float(np.median(np.exp(gaps.log_ratio))))
