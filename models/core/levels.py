"""Positive values of any skew, as ordered levels with a Pareto tail."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.models.core.cells import Floats
from zipfact.models.core.special import expit, logit

MAX_LEVELS = 255
# The tail has so many values if it can, so that no single one decides its index.
_TAIL_VALUES, _TAIL_SHARES = 30, (0.002, 0.25)
_QUANTILES = 40
_TAIL_INDICES = (1.5, 50.0)  # above 1 the mean is finite
_LOG_SCALES = np.linspace(-10, 25, 1024)  # at which means are tabled, from where level 0 has probability 1 / e


class Levels(NamedTuple):
    """A value is a whole number k ≥ 1 of `unit`. Within a level every k is as likely, except in the last.

    There P(k or more) ∝ k^−tail_index.
    """

    edges: tuple[float, ...] = (1, 2, 3, 5, 10)  # the least k of each level
    unit: float = 1.0
    tail_index: float = 3.0

    @classmethod
    def of(cls, values: Floats) -> "Levels":
        """At quantiles that are finer towards both ends. They read ranks, so one huge value does not move them."""
        if not len(values):
            return cls()
        unit = 10 ** (np.floor(np.log10(np.median(values))) - 2) if (values % 1).any() else 1.0
        units, reach = cls(unit=unit).units(values), logit(np.clip(_TAIL_VALUES / len(values), *_TAIL_SHARES))
        quantiles = np.quantile(units, expit(np.linspace(reach, -reach, _QUANTILES)), method="inverted_cdf")
        distinct, repeats = np.unique(quantiles, return_counts=True)
        edges = np.unique(np.r_[1, distinct, distinct[repeats > 1] + 1])  # a common value is a level by itself
        tail_index = cls().tail_index
        if len(logs := np.log((units[units >= edges[-1]] + 0.5) / edges[-1])):
            # Hill's estimate, with the largest tenth cut back.
            capped = np.minimum(logs, np.quantile(logs, 0.9, method="lower"))
            tail_index = float(np.clip(0.9 / (capped.mean() + 1e-9), *_TAIL_INDICES))
        return cls(tuple(edges.tolist()), float(unit), tail_index)

    def units(self, values: Floats) -> Floats:
        return np.maximum(np.round(np.divide(values, self.unit, dtype=float)), 1)

    def level(self, values: Floats) -> NDArray[np.uint8]:
        levels: NDArray[np.uint8] = np.searchsorted(self.edges[1:], self.units(values), side="right").astype(np.uint8)
        return levels

    @property
    def widths(self) -> Floats:
        """The last level has none."""
        return np.diff(np.asarray(self.edges, float), append=self.edges[-1])

    def log_within(self, values: Floats) -> Floats:
        """The log probability of each value, given its level."""
        units, widths, index = self.units(values), self.widths[self.level(values)], self.tail_index
        tail = index * np.log(self.edges[-1] / units) + np.log(-np.expm1(-index * np.log1p(1 / units)))
        return np.where(widths > 0, -np.log(np.maximum(widths, 1)), tail)

    def value(self, edge: Any, width: Any, share: Any, xp: Any = np) -> Any:
        """The quantile `share` of the level that has this edge and width."""
        return self.unit * xp.floor(
            xp.where(width > 0, edge + width * share, edge / (1 - share) ** (1 / self.tail_index))
        )

    @property
    def means(self) -> Floats:
        """Shape (n_levels,)."""
        edge, index, terms = self.edges[-1], self.tail_index, np.arange(1000)
        # Σ P(k or more), whose far terms are an integral.
        far = edge / (index - 1) * (1 + (len(terms) - 0.5) / edge) ** (1 - index)
        tail = edge - 1 + ((1 + terms / edge) ** -index).sum() + far
        means: Floats = self.unit * np.append(self.edges[:-1] + (self.widths[:-1] - 1) / 2, tail)
        return means


def above(hazards: Floats) -> Floats:
    """For each level the sum of the hazards of those above it. Shape (n_levels,), from (n_levels − 1,)."""
    return np.append(np.cumsum(hazards[::-1], dtype=float)[::-1], 0)


@dataclass(frozen=True)
class LevelledValues:
    """In each cell the highest level that has an event, level c > 0 having Poisson(scale × hazards[c − 1]) of them."""

    scale: Floats
    hazards: Floats
    levels: Levels

    @cached_property
    def _above(self) -> Floats:
        return above(self.hazards)

    @property
    def positive_mean(self) -> Floats:
        """Read from a table, to about 1e-4, since a sum over the levels in each cell would be far slower."""
        means, lowest = self.levels.means, self._above[0]
        tabled = means[0] - np.expm1(-np.outer(np.exp(_LOG_SCALES), self._above[:-1] / lowest)) @ np.diff(means)
        mean: Floats = np.interp(np.log(np.maximum(self.scale * lowest, 1e-30)), _LOG_SCALES, tabled)
        return mean

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        level = np.searchsorted(-self._above[:-1], -rng.standard_exponential(self.scale.shape) / self.scale)
        edges, widths = np.asarray(self.levels.edges, float), self.levels.widths
        drawn: Floats = self.levels.value(edges[level], widths[level], rng.random(level.shape))
        return drawn

    def log_positive(self, values: Floats) -> Floats:
        level = self.levels.level(values)
        reached = np.log(-np.expm1(-self.scale * np.append(np.inf, self.hazards)[level]))
        log_probability: Floats = reached - self.scale * self._above[level] + self.levels.log_within(values)
        return log_probability
