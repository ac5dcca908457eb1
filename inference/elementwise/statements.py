"""What a sample statement says, in the terms that NumPyro and Pyro share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from zipfact.models.core.namespace import Array

Site = dict[str, Any]  # a framework's record of one statement
_WRAPPERS = ("Independent", "ExpandedDistribution", "MaskedDistribution")
_MOVED = {"real": -37.0, "positive": 37.0, "unit interval": 0.03, "counts": 1.0}


class Declared(NamedTuple):
    """A sample statement. `support` is real, positive, unit interval, simplex, finite, counts or other."""

    shape: tuple[int, ...]
    support: str
    states: int  # of a finite support
    observed: bool
    total: Array = None  # of a Multinomial

    @property
    def discrete(self) -> bool:
        return self.support in ("finite", "counts")


def declared(shape: Any, support: Any, observed: bool) -> Declared:
    """The two frameworks name their constraints alike."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    kind, shape = type(support).__name__.strip("_"), tuple(map(int, shape))
    if observed:
        return Declared(shape, "other", 0, True)
    low, high = (np.unique(np.asarray(getattr(support, end, np.nan))) for end in ("lower_bound", "upper_bound"))
    from_zero = low.tolist() == [0]
    if kind == "Boolean" or (kind == "IntegerInterval" and from_zero and len(high) == 1):
        return Declared(shape, "finite", 2 if kind == "Boolean" else int(high[0]) + 1, False)
    if kind == "Multinomial" or (kind.startswith("Integer") and from_zero):
        return Declared(shape, "counts", 0, False, np.asarray(support.upper_bound) if kind == "Multinomial" else None)
    if from_zero and not kind.startswith("Integer") and (high.tolist() == [1] or np.isnan(high).all()):
        return Declared(shape, "unit interval" if high[0] == 1 else "positive", 0, False)
    return Declared(shape, kind.lower() if kind in ("Real", "Simplex") else "other", 0, False)


def placeholder(site: Declared, moved: bool = False) -> Array:
    """Some value in the site's support; or, if `moved`, another one far from it."""
    if site.support == "simplex":
        weights = 1 + moved * np.arange(site.shape[-1])
        return np.full(site.shape, weights / weights.sum())
    if moved and site.support != "other":
        return np.full(site.shape, _MOVED.get(site.support, site.states - 1.0))
    return np.full(site.shape, 0.0 if site.discrete else 0.5)


class Conditions(NamedTuple):
    """What a statement asks beside its density, in one run. `known` and `inside` broadcast against `value`."""

    value: Array
    known: Array  # not masked
    inside: Array  # in the support, or masked
    limits: list[Array]  # all that `inside` depends on, but for the mask and a latent's own value
    scale: Array

    def same_support(self, other: "Conditions") -> bool:
        return all(np.array_equal(*pair, equal_nan=True) for pair in zip(self.limits, other.limits, strict=True))


def unwrapped(distribution: Any) -> list[Any]:
    """The distribution, and each that it only reshapes or masks, down to the one that has the density."""
    inner = unwrapped(distribution.base_dist) if type(distribution).__name__ in _WRAPPERS else []
    return [distribution, *inner]


def conditions_of(site: Site, as_array: Callable[[Any], Array]) -> Conditions:
    """`as_array` makes the framework's own arrays."""
    layers, value = unwrapped(site["fn"]), as_array(site["value"])

    def by_entry(flags: Array, n_event_axes: int) -> Array:
        return as_array(True if flags is None else flags)[(..., *[None] * n_event_axes)]

    known = by_entry(site.get("mask"), site["fn"].event_dim)
    for layer in layers[:-1]:
        known = known & by_entry(getattr(layer, "_mask", None), len(layer.event_shape))
    scale = as_array(1.0 if site["scale"] is None else site["scale"])
    try:
        support = layers[-1].support
        inside = by_entry(support.check(value), support.event_dim) | ~known
    except (NotImplementedError, AttributeError, ValueError):  # a distribution need not state a support
        return Conditions(value, known, as_array(True), [], scale)
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    limits = [as_array(getattr(support, end)) for end in ("lower_bound", "upper_bound") if hasattr(support, end)]
    return Conditions(value, known, inside, limits + [value] * (site["is_observed"] and bool(limits)), scale)
