"""A fit's sites as labelled tables."""

from typing import Any

import numpy as np
import pandas as pd

from zipfact.errors import require_whole
from zipfact.inference.drivers.context import draws_that_fit, latent_size
from zipfact.inference.limits import MAX_REPEATS, require_memory
from zipfact.inference.posterior.kinds import Draws, Fitted
from zipfact.models.core.base import FactorModel

_VARIATIONAL_NOTE = "Independent draws from an approximation: R-hat and ESS say nothing about how good it is."


def to_frames(fit: Fitted) -> dict[str, pd.DataFrame]:
    posterior = fit.posterior
    if isinstance(posterior, Draws):
        chains = slice(1) if isinstance(fit.model, FactorModel) else slice(None)
        means = {site: values[chains].mean(axis=(0, 1), dtype=float) for site, values in posterior.sites.items()}
    else:
        means = dict(next(posterior.for_means()))
    labels = _labels(fit)
    frames = {}
    for site, axes in fit.model.sites.items():
        index = labels[axes[0]] if axes else pd.Index([site])
        levels = [labels[axis] for axis in axes[1:]]
        if np.ndim(means[site]) > len(axes):  # a Categorical factor's mean has one number for each category
            levels.append(pd.RangeIndex(means[site].shape[-1], name="category"))
        columns = pd.MultiIndex.from_product(levels) if len(levels) > 1 else levels[0] if levels else ["mean"]
        frames[site] = pd.DataFrame(np.reshape(means[site], (len(index), -1)), index=index, columns=columns, copy=True)
    return frames


def to_arviz(fit: Fitted, draws: int | None, pointwise: bool, seed: int) -> Any:
    from arviz_base import from_dict

    if draws is not None:
        require_whole("draws", draws)
    posterior = fit.posterior
    if isinstance(posterior, Draws):
        places = posterior.spread(draws or posterior.chains * posterior.length)
        named = {"posterior": posterior.sites, "sample_stats": posterior.statistics}
        groups = {
            group: {name: values[:, places] for name, values in part.items()} for group, part in named.items() if part
        }
    else:
        wanted = 1 if posterior.is_point else draws or draws_that_fit(fit.model, fit.counts, 1000)
        require_whole("draws", wanted, most=MAX_REPEATS)
        require_memory(16 * wanted * latent_size(fit.model, fit.counts), "These draws", "Ask for fewer.")
        drawn = list(posterior.draws(wanted, np.random.default_rng(seed)))
        groups = {"posterior": {site: np.array([[sites[site] for sites in drawn]]) for site in fit.model.sites}}
    tree = from_dict(
        groups,
        coords={axis: labels.to_numpy() for axis, labels in _labels(fit).items()},
        dims={site: list(axes) for site, axes in fit.model.sites.items()},
        check_conventions=False,
    )
    tree["posterior"].attrs.update(inference_library="zipfact", model=fit.model.name, method=fit.method)
    if "sample_stats" not in groups and not posterior.is_point:
        tree["posterior"].attrs["note"] = _VARIATIONAL_NOTE
    return tree


def _labels(fit: Fitted) -> dict[str, pd.Index]:
    return {axis: labels.infer_objects().rename(axis) for axis, labels in fit.model.axes(fit.counts).items()}
