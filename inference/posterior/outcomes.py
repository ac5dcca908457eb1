"""What a model takes a cell to be, and densities and draws of cells that mean the same for every model."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.holdout import Sample
from zipfact.errors import require_whole
from zipfact.inference.posterior.kinds import Fitted
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats
from zipfact.models.core.observations import Answers, Hurdle, UnitNormal

Observation = Any  # what `Model.observation` returns

# Draws are held for about this many (draw, cell) combinations at a time.
_CHUNK_VALUES = 2_000_000


class Outcome(Enum):
    COUNT = "a count, an absent pair being 0"
    HURDLE = "absent, or present with a value"
    ANSWER = "an answer, on stored pairs only"
    REAL = "a real number"


def first_cell(fit: Fitted) -> Observation:
    sites, first = {**next(fit.posterior.for_means()), **fit.model.inputs(fit.counts)}, np.zeros(1, np.int64)
    return fit.model.observation(sites, Cells(first, first))


def outcome_of(fit: Fitted) -> Outcome:
    observation = first_cell(fit)
    kinds = {Hurdle: Outcome.HURDLE, Answers: Outcome.ANSWER, UnitNormal: Outcome.REAL}
    return next((outcome for kind, outcome in kinds.items() if isinstance(observation, kind)), Outcome.COUNT)


def drawn_observations(
    model: Model, view: CellPosterior, draws: int, rng: np.random.Generator
) -> Iterator[Observation]:
    """The distribution of the view's cells at each draw of the sites."""
    observation: Callable[..., Any] = model.predictive
    return picking(model, view).each_draw(observation, draws, rng)


def in_chunks(
    fit: Fitted,
    sample: Sample,
    figure: Callable[[Observation, Sample], Any],
    draws: int,
    rng: np.random.Generator,
    is_hidden: bool = False,
) -> Iterator[tuple[Sample, Floats]]:
    """Some cells at a time, with `figure` of their distribution at each draw: shape (n_draws, ..., n_cells).

    Cells that were hidden from the fit are predicted as it is served, with its correction for the hiding.
    """
    require_whole("draws", draws, most=_CHUNK_VALUES)
    inputs, size = fit.model.inputs(fit.counts) | (fit.rescaling if is_hidden else {}), _CHUNK_VALUES // draws
    for first in range(0, len(sample.rows), size):
        chunk = sample.take(slice(first, first + size))
        view = CellPosterior.of_pairs(fit.model, fit.posterior, inputs, chunk.rows, chunk.columns)
        observations = drawn_observations(fit.model, view, draws, rng)
        yield chunk, np.array([figure(observation, chunk) for observation in observations], dtype=float)


def log_likelihood(observation: Observation, cells: Sample) -> Floats:
    log_probability: Floats = observation.log_probability(cells.values, cells.stored)
    return log_probability


def presence(observation: Observation, outcome: Outcome) -> Floats | float:
    """The probability that a pair is stored."""
    if outcome in (Outcome.ANSWER, Outcome.REAL):
        return 1.0
    is_hurdle = outcome is Outcome.HURDLE
    log_absent = -observation.presence_rate if is_hurdle else observation.log_probability(np.float64(0), np.False_)
    probability: Floats = -np.expm1(log_absent)
    return probability


def draw_cells(
    observation: Observation, outcome: Outcome, rng: np.random.Generator
) -> tuple[NDArray[np.bool_], Floats]:
    """Which pairs are stored, and their values. The value of an absent pair means nothing."""
    values = observation.draw(rng)
    if outcome is Outcome.COUNT:
        return values > 0, values
    return rng.random(values.shape) < presence(observation, outcome), values


def draw_stored(observation: Observation, outcome: Outcome, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """A value for each pair given that it is stored, and a weight whose mean is the probability of that."""
    # Most rates are so low that plain draws would all be 0.
    values = observation.draw_positive(rng) if outcome is Outcome.COUNT else observation.draw(rng)
    return values, np.broadcast_to(presence(observation, outcome), values.shape)
