"""A regression's coefficients in the units of its table."""

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from zipfact.errors import InputError
from zipfact.inference.fit import Fit, require_servable
from zipfact.inference.updates.zip_regression import Regression
from zipfact.models.core.cells import Floats, Sites
from zipfact.models.zip_regression import PARTS, ZIPRegression

_DRAWS = 10_000


def coefficients(fit: Fit) -> pd.DataFrame:
    """Columns estimate and standard_error, indexed by part ("rate" or "zero") and term.

    For a point estimate the errors come from the observed information, and are NaN if the likelihood has no peak
    there. Otherwise the two columns are the posterior's mean and standard deviation.
    """
    require_servable(fit)
    model = fit.model
    if not isinstance(model, ZIPRegression):
        raise InputError(f"Only a fit of ZIPRegression has coefficients, and this is {model.name}. Try to_frames().")

    def both(sites: Sites) -> Floats:
        return np.concatenate([sites[site] for site in model.sites])

    mean = np.mean([both(sites) for sites in fit.posterior.for_means()], axis=0)
    if fit.posterior.is_point:
        covariance = Regression.of(model, fit.counts).covariance(mean)
    else:
        covariance = np.cov(
            [both(sites) for sites in fit.posterior.draws(_DRAWS, np.random.default_rng(0))], rowvar=False
        )
    unscale = block_diag(*(_unscale(model, part) for part in PARTS))
    axes = model.axes(fit.counts)
    index = pd.MultiIndex.from_tuples([(p, term) for p in PARTS for term in axes[f"{p}_term"]], names=["part", "term"])
    errors = np.sqrt(np.diag(unscale @ covariance @ unscale.T))
    return pd.DataFrame({"estimate": unscale @ mean, "standard_error": errors}, index=index)


def _unscale(model: ZIPRegression, part: str) -> Floats:
    """The matrix that takes coefficients of centred and scaled columns to those of the columns as given."""
    terms = model.terms(part)
    matrix = np.diag([1.0, *(1 / term.scale for term in terms)])
    matrix[0, 1:] = [-term.centre / term.scale for term in terms]
    return matrix
