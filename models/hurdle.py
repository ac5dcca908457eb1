"""Hurdle factorization: latent factors say whether a pair is present, and its size has a model of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from zipfact.counts.table import Counts, Positions
from zipfact.errors import InputError, require_between
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import CellList, Data
from zipfact.models.core.levels import MAX_LEVELS, LevelledValues, Levels
from zipfact.models.core.likelihoods import pin, presence_terms, rates_at, split, total_rate
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import ZeroModified
from zipfact.models.core.special import ndtri
from zipfact.models.hpf import HierarchicalFactors

_SIZE_SHAPES = (0.2, 100.0)
_BLANK = {"user_size_shape": 3.0, "item_size_shape": 3.0, "hazard_rate": 1.0}
_HAZARD_RATE = 0.01


@dataclass(frozen=True, kw_only=True)
class Hurdle(HierarchicalFactors):
    """A pair is present with probability 1 − exp(−θ_u·β_i), with HPF's priors. Its size does not bear on θ or β.

    A size lies in one of some ordered levels, with P(level ≤ c) = exp(−s_u t_i Σ_{l > c} h_l). The effects s and t are
    the sites "user_size" and "item_size", and the "hazard" h is learnt, so sizes may have any skew. The last level
    has a Pareto tail, and a huge count is only one more of its members.

    Attributes:
        user_size_shape, item_size_shape: s and t are Gamma(shape, shape). By default from how much sizes differ
            between users and between items.
        hazard_shape, hazard_rate: of the Gamma prior on h.
        edges: the least size of each level, in units and from 1. By default at quantiles of the stored values.
        unit: 1, or for a table with fractions about a hundredth of the median.
        tail_index: in the last level, P(size ≥ k) ∝ k^−tail_index.
    """

    name: ClassVar[str] = "hurdle"

    user_size_shape: float = None  # type: ignore[assignment]  # None until `for_counts`, like those below
    item_size_shape: float = None  # type: ignore[assignment]
    hazard_shape: float = 0.3
    hazard_rate: float = None  # type: ignore[assignment]
    edges: Sequence[float] = None  # type: ignore[assignment]
    unit: float = None  # type: ignore[assignment]
    tail_index: float = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("user_size_shape", "item_size_shape", "hazard_shape", "hazard_rate", "unit")
        if self.tail_index is not None:
            require_between("tail_index", self.tail_index, low=1)
        if self.edges is not None:
            object.__setattr__(self, "edges", _checked(self.edges))

    @property
    def levels(self) -> Levels:
        return Levels(tuple(self.edges), self.unit, self.tail_index)

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().sites, "user_size": ("user",), "item_size": ("item",), "hazard": ("level",)}

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        levels = self.for_counts(counts).levels
        return {**super().axes(counts), "level": pd.Index(levels.edges[1:]) * levels.unit}

    def for_counts(self, counts: Counts) -> Self:
        if None not in vars(self).values():
            return self
        cells, values = _positives(counts)
        model = self._expecting(len(values), counts)._filled(**Levels.of(values)._asdict())
        if not len(values):
            return model._filled(**_BLANK)
        of_users, of_items = _size_shapes(model.levels.level(values).astype(np.int64), cells)
        return model._filled(user_size_shape=of_users, item_size_shape=of_items, hazard_rate=_HAZARD_RATE)

    def sized_like(self, earlier: Model) -> Self:
        return self._filled(**earlier.levels._asdict()) if isinstance(earlier, Hurdle) and not self.edges else self

    def declare(self, ppl: Namespace, data: Data) -> None:
        factors, (n_users, n_items) = self.declare_tastes(ppl, data), data.shape
        user_size = ppl.gamma("user_size", self.user_size_shape, self.user_size_shape, (n_users,))
        item_size = ppl.gamma("item_size", self.item_size_shape, self.item_size_shape, (n_items,))
        n_hazards = len(self.edges) - 1
        hazard = ppl.gamma("hazard", self.hazard_shape, self.hazard_rate, (n_hazards,))
        above = ppl.array(np.triu(np.ones((n_hazards + 1, n_hazards)))) @ hazard
        if not data.observed:
            self._generate(ppl, data, factors[0] @ factors[1].T, user_size[:, None] * item_size, above)
            return
        cells, values = _positives(data.counts)
        level = self.levels.level(values).astype(np.int64)
        scale = ppl.take(user_size, cells.rows) * ppl.take(item_size, cells.columns)
        log_density = float(self.levels.log_within(values).sum()) - scale @ ppl.take(above, level)
        raised = np.flatnonzero(level)
        rates = ppl.take(scale, raised) * ppl.take(hazard, level[raised] - 1)
        if data.augmented:
            meetings = split(ppl, "presence_allocation", *factors, data.known())
            pin(ppl, data, "present", ppl.array(meetings > 0), data.counts.matrix.toarray() > 0)
            events = ppl.sample("level_events", ppl.dist.Poisson(rates[:, None]), (len(raised), 1))
            pin(ppl, data, "reached", ppl.array(events.sum(-1) > 0), np.ones(len(raised)))
        else:
            log_density += presence_terms(ppl, rates_at(ppl, cells, *factors)) - total_rate(ppl, data, *factors)
            log_density += presence_terms(ppl, rates) - rates.sum()
        ppl.factor("counts", log_density)

    def _generate(self, ppl: Namespace, data: Data, rate: Array, scale: Array, above: Array) -> None:
        meetings = ppl.sample("meetings", ppl.dist.Poisson(rate), data.shape)
        wait = ppl.sample("size_wait", ppl.dist.Exponential(scale), data.shape)
        share = ppl.sample("size_share", ppl.dist.Uniform(ppl.array(0), ppl.array(1)), data.shape)
        level, levels = ppl.xp.searchsorted(-above[:-1], -wait), self.levels
        sizes = levels.value(ppl.array(levels.edges)[level], ppl.array(levels.widths)[level], share, ppl.xp)
        ppl.deterministic("counts", ppl.array(meetings > 0) * sizes)

    def observation(self, sites: Sites, cells: Cells) -> ZeroModified:
        rate, scale = (
            self.taste_at(sites, cells),
            cells.of_users(sites["user_size"]) * cells.of_items(sites["item_size"]),
        )
        return ZeroModified(rate, rate, LevelledValues(scale, sites["hazard"], self.levels))


def _checked(edges: Sequence[float]) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, edges))
    except (TypeError, ValueError):
        numbers = ()
    is_rising = all(low < high and high.is_integer() for low, high in pairwise(numbers))
    if not (2 <= len(numbers) <= MAX_LEVELS and numbers[0] == 1 and is_rising):
        raise InputError(f"edges must be 2 to {MAX_LEVELS} whole numbers that rise from 1, not {edges!r}.")
    return numbers


def _positives(counts: Counts) -> tuple[CellList, Floats]:
    """A stored zero is absent, as any other zero is."""
    entries = counts.matrix.tocoo()
    kept = entries.data > 0
    return CellList(entries.row[kept].astype(np.int64), entries.col[kept].astype(np.int64)), entries.data[kept]


def _size_shapes(level: Positions, cells: CellList) -> list[float]:
    """From the shares of the variance of the levels' normal scores that lie between users and between items."""
    chances = np.bincount(level) / len(level)
    densities = np.exp(-(ndtri(np.r_[0, chances.cumsum()[:-1], 1]) ** 2) / 2) / np.sqrt(2 * np.pi)
    scores = -np.diff(densities)[level] / chances[level]
    # Ties weaken each of the two scores in a covariance by their variance.
    weakening = max(float(scores.var()), 1e-3) ** 2
    shares = np.array([_covariance_within(scores, group) / weakening for group in cells])
    means = np.bincount(cells.rows, scores)[cells.rows] / np.bincount(cells.rows)[cells.rows]
    shares[1] = min(shares[1], _covariance_within(scores - means, cells.columns) / weakening + 0.01)
    shares = shares.clip(1e-4, 0.9)
    # The noise is Gumbel, of variance π² / 6, and the logarithm of a Gamma(a) has about 1 / a + 1 / (2 a²).
    variances = np.pi**2 / 6 * shares / max(1 - float(shares.sum()), 0.1)
    return list(map(float, np.clip((1 + np.sqrt(1 + 2 * variances)) / (2 * variances), *_SIZE_SHAPES)))


def _covariance_within(scores: Floats, group: Positions) -> float:
    """Of a score and the mean of the others in its group."""
    others, sums = np.bincount(group)[group] - 1, np.bincount(group, scores)[group] - scores
    return float(scores @ (sums / np.maximum(others, 1)) / max(int(np.count_nonzero(others)), 1))
