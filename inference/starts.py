"""Starting from an earlier fit."""

import numpy as np

from zipfact.counts.errors import InputError
from zipfact.counts.ids import find
from zipfact.counts.table import Counts
from zipfact.inference.factors import Factor, Point
from zipfact.inference.fit import Fit
from zipfact.inference.posterior import Draws, Factorised
from zipfact.models.base import Model


def carried_over(earlier: Fit, model: Model, counts: Counts) -> dict[str, Factor]:
    """The earlier fit's factors, matched to `counts` by id. A new user or item starts at the average of the old."""
    if not isinstance(earlier, Fit) or earlier.model.sites != model.sites:
        raise InputError(f"init must be an earlier Fit of {model.name}, not {earlier!r}.")
    factors = as_factors(earlier)
    old_axes, new_axes = earlier.model.axes(earlier.counts), model.axes(counts)
    for axis in new_axes.keys() - {"user", "item"}:
        if not new_axes[axis].equals(old_axes[axis]):
            raise InputError(
                f"The earlier fit's {axis} axis (size {len(old_axes[axis])}) is not this model's "
                f"(size {len(new_axes[axis])}). Use the same settings, or leave out init."
            )
    for axis in ("user", "item"):
        rows = find(old_axes[axis], new_axes[axis])
        for site in (site for site, axes in model.sites.items() if axes[:1] == (axis,)):
            # Position -1, which marks a new id, picks the appended average.
            factors[site] = factors[site].map(lambda p: np.concatenate([p, p.mean(0, keepdims=True)])).take(rows)
    return factors


def as_factors(fit: Fit) -> dict[str, Factor]:
    """A factor for each site. Of a set of draws, the last one stands for all, since their mean may mix up labels."""
    if isinstance(fit.posterior, Draws):
        return {site: Point(values[0, -1].astype(float)) for site, values in fit.posterior.sites.items()}
    assert isinstance(fit.posterior, Factorised)
    return dict(fit.posterior.factors)
