"""What a model takes a cell to be, and draws of cells that mean the same for every model."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.comparisons.diagnostics.subjects import require_table_fit
from zipfact.errors import InputError
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats
from zipfact.models.core.observations import Answers, Hurdle, Poisson, UnitNormal, ZeroInflated

Observation = Any  # what `Model.observation` returns


class RunResult(Enum):
    COUNT = "a count, an absent pair being 0"
    HURDLE = "absent, or present with a value"
    ANSWER = "an answer, on stored pairs only"
    REAL = "a real number"


def first_cell(fit: Fit) -> Observation:
    require_table_fit(fit)
    sites = {**next(fit.posterior.for_means()), **fit.model.inputs(fit.counts)}
    first = np.zeros(1, np.int64)
    return fit.model.observation(sites, Cells(first, first))


def outcome_of(fit: Fit) -> RunResult:
    observation = first_cell(fit)
    kinds = {Hurdle: RunResult.HURDLE, Answers: RunResult.ANSWER, UnitNormal: RunResult.REAL}
    return next((outcome for kind, outcome in kinds.items() if isinstance(observation, kind)), RunResult.COUNT)


def drawable_outcome_of(fit: Fit) -> RunResult:
    if (outcome := outcome_of(fit)) is RunResult.REAL:
        raise InputError(
            f"This {fit.model.name} draws real numbers, so it says nothing of zeros or counts. "
            "Fit it with the loss kl to check its predictions."
        )
    return outcome


def drawn_observations(
    model: Model, view: CellPosterior, draws: int, rng: np.random.Generator
) -> Iterator[Observation]:
    """The distribution of the view's cells at each draw of the sites."""
    observation: Callable[..., Any] = model.observation
    return picking(model, view).each_draw(observation, draws, rng)


def presence(observation: Observation, outcome: RunResult) -> Floats | float:
    """The probability that a pair is stored."""
    if outcome is RunResult.ANSWER:
        return 1.0
    is_hurdle = outcome is RunResult.HURDLE
    log_absent = -observation.presence_rate if is_hurdle else observation.log_probability(np.float64(0), np.False_)
    probability: Floats = -np.expm1(log_absent)
    return probability


def draw_cells(
    observation: Observation, outcome: RunResult, rng: np.random.Generator
) -> tuple[NDArray[np.bool_], Floats]:
    """Which pairs are stored, and their values. The value of an absent pair means nothing."""
    values = observation.draw(rng)
    if outcome is RunResult.COUNT:
        return values > 0, values
    return rng.random(values.shape) < presence(observation, outcome), values


def draw_stored(observation: Observation, outcome: RunResult, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """A value for each pair given that it is stored, and a weight whose mean is the probability of that."""
    if type(observation) in (Poisson, ZeroInflated):
        # Most rates are so low that plain draws would all be 0. The first event's time leaves the rest a Poisson.
        rate = observation.rate.astype(float)
        left = rate + np.log1p(rng.random(rate.shape) * np.expm1(-rate))
        values = 1 + Poisson(np.maximum(left, 0)).draw(rng)
    else:
        values = observation.draw(rng)
        if outcome is RunResult.COUNT:
            return values, (values > 0).astype(float)
    return values, np.broadcast_to(presence(observation, outcome), values.shape)
