"""A warm start: from an earlier fit."""

from functools import partial

import numpy as np

from zipfact.counts.ids import find
from zipfact.counts.table import Counts, Positions
from zipfact.errors import InputError
from zipfact.inference.posterior.families import Factor, Point
from zipfact.inference.posterior.kinds import Draws, Factorised, Fitted
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats

_BY_LABEL = ("user", "item", "region", "district", "neighbourhood", "tag")


def sized_like(earlier: Fitted | None, model: Model) -> Model:
    """A model that leaves its number of factors to the data takes that of the fit that it starts from."""
    return model.sized_like(earlier.model) if isinstance(earlier, Fitted) and isinstance(model, Model) else model


def carried_over(earlier: Fitted, model: Model, counts: Counts) -> dict[str, Factor]:
    """The earlier fit's factors, matched to `counts` by id. A new user or item starts at the average of the old.

    Sites that the earlier fit lacks are left out.
    """
    if not isinstance(earlier, Fitted) or not model.can_start_from(earlier.model):
        raise InputError(f"init must be an earlier Fit of {model.name}, not {earlier!r}.")
    factors = {site: factor for site, factor in as_factors(earlier).items() if site in model.sites}
    old_axes, new_axes = earlier.model.axes(earlier.counts), model.axes(counts)
    for axis in (new_axes.keys() & old_axes.keys()) - set(_BY_LABEL):
        if not new_axes[axis].equals(old_axes[axis]):
            raise InputError(
                f"The earlier fit's {axis} axis (size {len(old_axes[axis])}) is not this model's "
                f"(size {len(new_axes[axis])}). Use the same settings, or leave out init."
            )
    places = {axis: find(old_axes[axis], new_axes[axis]) for axis in _BY_LABEL if axis in new_axes and axis in old_axes}
    for site in factors:
        for dimension, axis in enumerate(model.sites[site]):
            if axis in places:
                factors[site] = factors[site].map(partial(_matched, places[axis], dimension))
    return factors


def _matched(places: Positions, dimension: int, parameter: Floats) -> Floats:
    # Place -1, which marks a new label, picks the appended average.
    return np.concatenate([parameter, parameter.mean(dimension, keepdims=True)], dimension).take(places, dimension)


def as_factors(fit: Fitted) -> dict[str, Factor]:
    """A factor for each site. Of a set of draws, the last one stands for all, since their mean may mix up labels."""
    if isinstance(fit.posterior, Draws):
        return {site: Point(values[0, -1].astype(float)) for site, values in fit.posterior.sites.items()}
    assert isinstance(fit.posterior, Factorised)
    return dict(fit.posterior.factors)
