"""How closely two posteriors agree, and how well one predicts cells that it did not see."""

from typing import NamedTuple

import numpy as np

from zipfact.counts.holdout import HeldOut
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.posterior.mixing import probe_cells
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Cells, Floats, Sites

_DRAWS = 2_000
_HELD_OUT_DRAWS = 200


class Moments(NamedTuple):
    """The posterior of one quantity at the probed cells. Both have shape (n_cells,)."""

    mean: Floats
    sd: Floats  # NaN for a point estimate


class Agreement(NamedTuple):
    correlation: float  # of the means; NaN where the model gives every cell the same value
    error_in_sds: float  # the median of |mean − reference mean| / reference sd
    sd_ratio: float  # the median of sd / reference sd


def moments(fit: Fit, quantity: str, rng: np.random.Generator) -> Moments:
    view = CellPosterior.of_pairs(fit.model, fit.posterior, fit.model.inputs(fit.counts), *probe_cells(fit.counts))
    values = view.draws(fit.model.quantity(quantity), 1 if fit.posterior.is_point else _DRAWS, rng)
    sd = np.full(view.cells.shape, np.nan) if fit.posterior.is_point else values.std(axis=(0, 1))
    return Moments(values.mean(axis=(0, 1)), sd)


def agreement(moments: Moments, reference: Moments) -> Agreement:
    varies = not any(np.allclose(side.mean, side.mean[0], rtol=1e-9, atol=0) for side in (moments, reference))
    with np.errstate(divide="ignore", invalid="ignore"):
        return Agreement(
            float(np.corrcoef(moments.mean, reference.mean)[0, 1]) if varies else np.nan,
            float(np.median(np.abs(moments.mean - reference.mean) / reference.sd)),
            float(np.median(moments.sd / reference.sd)),
        )


def held_out_density(fit: Fit, held_out: HeldOut, rng: np.random.Generator) -> float:
    """The log of the posterior predictive probability, per cell of the table."""
    if not len(held_out.rows):
        return np.nan
    view = CellPosterior.of_pairs(
        fit.model, fit.posterior, fit.model.inputs(fit.counts), held_out.rows, held_out.columns
    )

    def score(sites: Sites, cells: Cells) -> Floats:
        return fit.model.observation(sites, cells).log_probability(held_out.values, held_out.stored)

    log_sum, n_draws = np.full(view.cells.shape, -np.inf), 0
    for log_probability in view.each_draw(score, 1 if fit.posterior.is_point else _HELD_OUT_DRAWS, rng):
        log_sum, n_draws = np.logaddexp(log_sum, log_probability), n_draws + 1
    return float((log_sum - np.log(n_draws)) @ held_out.weights)
