"""A fit's sites as labelled tables, and as the installed ArviZ takes them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from zipfact.errors import InputError, require_choice, require_whole
from zipfact.inference.export.pointwise import SAMPLE_DIMS, pointwise_groups
from zipfact.inference.limits import MAX_REPEATS, draws_that_fit, latent_size, require_memory
from zipfact.inference.posterior.kinds import Draws, Factorised, Fitted
from zipfact.inference.posterior.moments import moments
from zipfact.models.core.base import Model

_VARIATIONAL_NOTE = "Independent draws from an approximation: R-hat and ESS say nothing about how good it is."
_FACTORS_NOTE = (
    "Factors swap places and trade scale between chains, which inflates the R-hat of single sites. "
    "zipfact.diagnostics.match_factors puts them in one order, and Fit.converged judges the rates."
)


def _moments(fit: Fitted, moment: str) -> dict[str, tuple[tuple[str, ...], Any]]:
    model, posterior = fit.model, fit.posterior
    if moment == "sd" and posterior.is_point:
        raise InputError(
            f"{model.name} by {fit.method} is a point estimate, which has no sd. Fit it by another method."
        )
    if moment == "sd" and type(model).reported is not Model.reported:
        drawn = _draws(fit, None, np.random.default_rng(0)).sites
        return {site: (axes, values.std(axis=(0, 1))) for site, (axes, values) in model.reported(drawn).items()}
    if isinstance(posterior, Draws):
        both = {site: posterior.moments(site, slice(1 if model.has_factors else None)) for site in posterior.sites}
    elif moment == "mean":
        return model.reported(next(posterior.for_means()))
    else:
        assert isinstance(posterior, Factorised)
        both = {site: moments(factor) for site, factor in posterior.factors.items()}
    return model.reported(
        {site: mean if moment == "mean" else variance**0.5 for site, (mean, variance) in both.items()}
    )


def to_frames(fit: Fitted, moment: str) -> dict[str, pd.DataFrame]:
    require_choice("moment", moment, ("mean", "sd"))
    labels, frames = _labels(fit), {}
    for site, (axes, mean) in _moments(fit, moment).items():
        index = labels[axes[0]] if axes else pd.Index([site])
        levels = [labels[axis] for axis in axes[1:]]
        if np.ndim(mean) > len(axes):  # a Categorical factor's mean has one number for each category
            levels.append(pd.RangeIndex(mean.shape[-1], name="category"))
        columns = pd.MultiIndex.from_product(levels) if len(levels) > 1 else levels[0] if levels else [moment]
        frames[site] = pd.DataFrame(np.reshape(mean, (len(index), -1)), index=index, columns=columns, copy=True)
    return frames


def to_arviz(fit: Fitted, draws: int | None, pointwise: bool, seed: int) -> Any:
    import arviz

    require_whole("seed", seed, least=0)
    if draws is not None:
        require_whole("draws", draws)
    if pointwise and fit.posterior.is_point:
        raise InputError(
            f"pointwise=True needs a posterior, and {fit.model.name} by {fit.method} is a point estimate. Fit it by "
            "another method, or score it on held-out cells with zipfact.diagnostics.compare_fits."
        )
    rng, labels = np.random.default_rng(seed), _labels(fit)
    drawn = _draws(fit, draws, rng)
    sites = {site: ((*SAMPLE_DIMS, *axes), values) for site, (axes, values) in fit.model.reported(drawn.sites).items()}
    coords = {axis: labels[axis].to_numpy() for axes in fit.model.sites.values() for axis in axes}
    about = {"inference_library": "zipfact", "model": fit.model.name, "method": fit.method}
    groups = {"posterior": xr.Dataset(sites, coords, about)}
    if drawn.statistics:
        groups["sample_stats"] = xr.Dataset({name: (SAMPLE_DIMS, one) for name, one in drawn.statistics.items()})
        if "factor" in coords:
            groups["posterior"].attrs["note"] = _FACTORS_NOTE
    elif not fit.posterior.is_point:
        groups["posterior"].attrs["note"] = _VARIATIONAL_NOTE
    if pointwise:
        groups |= pointwise_groups(replace(fit, posterior=drawn), rng)
    numbers = dict(zip(SAMPLE_DIMS, (np.arange(drawn.chains), np.arange(drawn.length)), strict=True))
    groups = {name: one.assign_coords(numbers) if "draw" in one.dims else one for name, one in groups.items()}
    # The functions of ArviZ 0.x reject a DataTree, and 1.x has no InferenceData.
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict({name: _without_slashes(group) for name, group in groups.items()})


def _without_slashes(group: xr.Dataset) -> xr.Dataset:
    """A DataTree reads a slash as a path, and the handler `scope` puts one in the name of a site."""
    names = map(str, [*group.variables, *group.dims])
    return group.rename({name: name.replace("/", "::") for name in names if "/" in name})


def _draws(fit: Fitted, draws: int | None, rng: np.random.Generator) -> Draws:
    """A variational fit gives one chain, of which ArviZ refuses to take an R-hat. Several would always pass."""
    posterior = fit.posterior
    if isinstance(posterior, Draws):
        return posterior.thinned(draws or posterior.chains * posterior.length)
    wanted = 1 if posterior.is_point else draws or draws_that_fit(fit.model, fit.counts, 1000)
    require_whole("draws", wanted, most=MAX_REPEATS)
    require_memory(16 * wanted * latent_size(fit.model, fit.counts), "These draws", "Ask for fewer.")
    drawn = list(posterior.draws(wanted, rng))
    return Draws({site: np.array([[sites[site] for sites in drawn]]) for site in fit.model.sites})


def _labels(fit: Fitted) -> dict[str, pd.Index]:
    return {axis: labels.infer_objects().rename(axis) for axis, labels in fit.model.axes(fit.counts).items()}
