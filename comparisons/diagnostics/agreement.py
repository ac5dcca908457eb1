"""How closely two posteriors agree, and how much of their distance is Monte Carlo error."""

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

    @classmethod
    def of(cls, values: Floats) -> "Moments":
        """From draws of shape (n_draws, n_entries), chain after chain. Errors are by batch means."""
        mean = values.mean(axis=0)
        if len(values) == 1:
            return cls(mean, np.full(mean.shape, np.nan))
        batches = np.array_split(values - mean, min(BATCHES, len(values)))
        errors = (np.std([(one**power).mean(axis=0) for one in batches], axis=0, ddof=1) for power in (1, 2))
        return cls(mean, values.std(axis=0), *(error / np.sqrt(len(batches)) for error in errors))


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
    return Moments.of(
        np.concatenate(view.draws(fit.model.quantity(quantity), 1 if fit.posterior.is_point else DRAWS, rng))
    )


def agreement(moments: Moments, reference: Moments) -> Agreement:
    varies = not any(np.allclose(side.mean, side.mean[0], rtol=1e-9, atol=0) for side in (moments, reference))
    correlation = np.corrcoef(moments.mean, reference.mean)[0, 1] if varies else np.nan
    gaps = Gaps.of(moments, reference)
    return Agreement(float(correlation), float(np.median(gaps.error)), float(np.median(np.exp(gaps.log_ratio))))
