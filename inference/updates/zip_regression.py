"""A count regression by maximum likelihood. A sweep is one Newton step, halved until the likelihood does not fall."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy.special import logit

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.limits import require_finite
from zipfact.inference.posterior.families import Point
from zipfact.inference.protocol import State, Step, Updates
from zipfact.inference.updates.regression_likelihood import DISPERSION, RATE, ZERO, Evaluation, Rows
from zipfact.models.core.cells import Floats
from zipfact.models.zip_regression import ZIPRegression

_TRIAL_ROWS, _TRIAL_STEPS = 20_000, 50
_NO_GAIN = 1e-14  # of the log-likelihood, which rounding would hide
_FLAT, _NEARLY_FLAT, _LONG_STEP = 1e-9, 1e-4, 1e-3  # in standardised units
_VANISHED = 1e-6  # a gate or a dispersion


class Estimate(NamedTuple):
    """A point, and the likelihood there."""

    rows: Rows
    point: Floats
    at: Evaluation

    @classmethod
    def of(cls, rows: Rows, point: Floats) -> "Estimate":
        # A chunk's products are too small for the threads of BLAS.
        with np.errstate(all="ignore"), thread_pool(1):
            return cls(rows, point, rows.evaluate(point))

    def improved(self) -> "Estimate":
        """By one step; or itself, if there is nothing left to gain."""
        value, gradient, information = self.at
        require_finite(np.append(gradient, information), "Look for a huge count, covariate or offset.")
        scales = np.sqrt(np.abs(np.diag(information))) + 1e-100
        curvatures, directions = np.linalg.eigh(information / np.outer(scales, scales))
        # Where the likelihood curves upward, Newton's own step would lead down.
        change = directions @ (gradient / scales @ directions / np.maximum(np.abs(curvatures), 1e-12)) / scales
        # Far from the peak a quadratic is a poor guide, and could throw the gate to exactly 0 or 1.
        others = slice(self.rows.places[RATE].stop, None)
        change /= max(1, np.abs(change[others]).max(initial=0) / max(2, np.abs(self.point[others]).max(initial=0) / 2))
        while gradient @ change > _NO_GAIN * max(abs(value), 1):
            tried = Estimate.of(self.rows, self.point + change)
            if tried.at.log_likelihood > value and np.isfinite(tried.at.information).all():
                return tried
            change /= 2 if self.rows.groups is None else 4
        return self

    def settled(self, steps: int) -> "Estimate":
        for _ in range(steps):
            before, self = self, self.improved()
            if self is before:
                break
        return self

    def covariance(self) -> tuple[Floats, Floats]:
        """The inverse of the information where the likelihood has a peak, and as columns the directions where not.

        It has none where it only levels off, as when a gate falls to 0 or a covariate separates the zeros.
        """
        curvatures, directions = np.linalg.eigh(self.at.information)
        is_long = np.abs(self.at.gradient @ directions) > _LONG_STEP * np.abs(curvatures)
        is_flat = (curvatures < _FLAT) | (is_long & (curvatures < _NEARLY_FLAT))
        peaked = directions[:, ~is_flat]
        return peaked / curvatures[~is_flat] @ peaked.T, directions[:, is_flat]

    def _largest_gate_logit(self) -> float:
        rows = self.rows
        if rows.model.zero_model != "inflated":
            return np.inf
        return float((rows.designs[ZERO] @ self.point[rows.places[ZERO]] + rows.offsets[ZERO]).max())

    def vanished(self) -> list[str]:
        """The blocks that the fit has switched off, leaving a simpler model."""
        place = self.rows.places.get(DISPERSION)
        logs = {ZERO: self._largest_gate_logit(), DISPERSION: np.inf if place is None else self.point[place.start]}
        return [block for block, size in logs.items() if size < np.log(_VANISHED)]

    def is_peak(self) -> bool:
        """A gate that falls to 0, in any rows, only leaves them plain counts. One that rises to 1 is separation."""
        covariance, flat = self.covariance()
        for block in {*self.vanished(), *[ZERO] * bool(self._largest_gate_logit() < -np.log(_VANISHED))}:
            flat[self.rows.places[block]] = 0
        gain = self.at.gradient @ covariance @ self.at.gradient
        return bool(np.abs(flat).max(initial=0) < _LONG_STEP and gain < _LONG_STEP)


def starting_point(rows: Rows) -> Floats:
    """The best of short fits to some of the rows, since a zero-inflated likelihood can have several peaks."""
    positive = rows.values > 0
    if not positive.any():
        raise InputError("Every count is zero, so there is no rate to estimate.")
    if rows.groups is not None:
        return np.append(starting_point(replace(rows, groups=None)), 0.5)
    some, is_sampled = rows, len(positive) > 2 * _TRIAL_ROWS
    if is_sampled:
        chosen = np.random.default_rng(0).random(len(positive)) < _TRIAL_ROWS / len(positive)
        # A category that the sample has too little of could be sent far off.
        is_rare = np.any([np.abs(design).max(axis=1) > 10 for design in rows.designs.values()], axis=0)
        is_rare |= positive & (positive.mean() < 0.01)
        weights = rows.weights * np.where(is_rare, _TRIAL_ROWS / len(positive), 1)
        some = replace(rows, weights=weights).take(chosen | is_rare)
    estimates = [Estimate.of(some, guess) for guess in _guesses(some)]
    usable = [one for one in estimates if np.isfinite(one.at.information).all()] or estimates
    best = max((one.settled(_TRIAL_STEPS) for one in usable), key=lambda one: round(one.at.log_likelihood, 6))
    # What a sample has switched off could not come back, since the likelihood is flat there.
    return usable[0].settled(3).point if is_sampled and best.covariance()[1].size else best.point


def _guesses(rows: Rows) -> list[Floats]:
    positive, point = rows.values > 0, np.zeros(rows.size)
    logs = np.log(rows.values[positive]) - rows.offsets[RATE][positive]
    point[rows.places[RATE]] = np.linalg.lstsq(rows.designs[RATE][positive], logs)[0]
    if rows.model.zero_model != "inflated":
        return [point]
    level = np.linalg.lstsq(rows.designs[ZERO], np.ones(len(positive)))[0]
    zeros, guesses = ((~positive).sum() + 0.5) / (len(positive) + 1), list[Floats]()
    for share in (0.5, 0.05, 0.95):  # of the zeros that are structural
        point[rows.places[ZERO]] = level * (logit(share * zeros) - rows.offsets[ZERO].mean())
        guesses.append(point.copy())
    return guesses


class ZIPRegressionUpdates(Updates[ZIPRegression]):
    """The designs are dense, so they stay here and the shards go unused."""

    objective_name: ClassVar[str] = "log_likelihood"
    sweeps: ClassVar[int] = 1000
    tolerance: ClassVar[float] = 1e-12
    if_not_converged: ClassVar[str] = (
        "A column may separate the zeros, or a category have none or only zeros: see which terms lack a standard error."
    )

    @classmethod
    def precision(cls, model: ZIPRegression) -> DTypeLike:
        return np.float64

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        self.rows, self._last = Rows.of(self.model, counts), dict[bytes, Estimate]()
        return []

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        rows = Rows.of(self.model, counts)
        sites = rows.sites(starting_point(rows)) | ({"group_score": np.zeros(rows.n_groups)} if rows.n_groups else {})
        return State({}, {}, {site: Point(values) for site, values in sites.items()})

    def _estimate(self, state: State) -> Estimate:
        """A sweep, its objective and the next sweep all ask about one point."""
        point = self.rows.point({site: block.mean for site, block in state.shared.items()})
        if point.tobytes() not in self._last:
            self._last = {point.tobytes(): Estimate.of(self.rows, point)}
        return self._last[point.tobytes()]

    def sweep(self, shards: Sequence[Shard], state: State, step: Step) -> State:
        before = self._estimate(state)
        if (after := before.improved()) is before:
            return State({}, {}, {site: step(site, Point(block.mean)) for site, block in state.shared.items()})
        sites = self.rows.sites(after.point)
        if self.rows.groups is not None:
            sites["group_score"] = self.rows.groups_given(self.rows.point(sites)).mean
        if np.array_equal(self.rows.point(sites), after.point):
            self._last = {after.point.tobytes(): after}
        return State({}, {}, {site: step(site, Point(values)) for site, values in sites.items()})

    def objective(self, shards: Sequence[Shard], state: State) -> float:
        return self._estimate(state).at.log_likelihood

    def at_optimum(self, shards: Sequence[Shard], state: State) -> bool:
        return self._estimate(state).is_peak()
