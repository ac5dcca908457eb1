"""Whether predictive intervals hold as many cells as they claim."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from zipfact.comparisons.diagnostics.importance import MIN_DRAWS, largest_good_k, smoothed
from zipfact.comparisons.diagnostics.samples import scored_cells
from zipfact.comparisons.diagnostics.subjects import drawable_outcome_of, generator
from zipfact.counts.holdout import Sample
from zipfact.counts.table import Counts
from zipfact.errors import require_between, require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.outcomes import Observation, Outcome, draw_stored, in_chunks, log_likelihood
from zipfact.models.core.cells import Floats

LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def coverage(
    fit: Fit,
    counts: Counts | None = None,
    *,
    levels: Sequence[float] = LEVELS,
    cells: int = 4000,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """The share of cells inside their central predictive interval, which for a right model is the interval's level.

    A count on the edge of an interval is partly inside, by the share of its probability that the interval takes.

    Args:
        counts: the original table, if the fit was made to `hold_out(counts)`. Without it each cell is left out by
            importance sampling, and a point estimate is judged on the cells that it saw.

    Returns:
        A row for each level. The column stored is for the values of stored pairs, given that they are stored; cells is
        for the whole table, where zeros can hide much. Each has a standard error, stored_se and cells_se.
        unreliable is the share of the stored pairs whose Pareto k is too high for them to be left out by weights.
    """
    outcome, rng = drawable_outcome_of(fit), generator(seed)
    require_whole("draws", draws, least=MIN_DRAWS)
    levels = np.ravel(levels).tolist()
    for level in levels:
        require_between("A level", level, high=1)
    sample = scored_cells(fit, counts, cells, rng)

    def figure(observation: Observation, chunk: Sample) -> tuple[Floats, ...]:
        return (*draw_stored(observation, outcome, rng), log_likelihood(observation, chunk))

    leave_out = counts is None and not fit.posterior.is_point
    chunks = in_chunks(fit, sample, figure, draws, rng, is_hidden=counts is not None)
    parts = [_places(chunk, drawn, leave_out) for chunk, drawn in chunks]
    absent, below, through, unreliable = np.concatenate(parts, axis=1)

    # An absent pair comes before every value.
    stored = sample.stored if outcome is not Outcome.COUNT else sample.values > 0
    low = np.where(stored, absent + (1 - absent) * below, 0)
    high = np.where(stored, absent + (1 - absent) * through, absent)
    table = {
        level: (
            *sample.take(stored).mean(_inside(below[stored], through[stored], level)),
            *((np.nan, np.nan) if sample.stored.all() else sample.mean(_inside(low, high, level))),
        )
        for level in levels
    }
    columns = ["stored", "stored_se", "cells", "cells_se"]
    frame = pd.DataFrame.from_dict(table, orient="index", columns=columns).rename_axis("level")
    return frame.assign(unreliable=sample.take(stored).mean(unreliable[stored])[0])


def _places(chunk: Sample, drawn: Floats, leave_out: bool) -> Floats:
    """P(absent), P(below the value | stored), P(at most the value | stored), and 1 for a high k. Shape (4, n_cells)."""
    values, presence, log_likelihoods = drawn.swapaxes(0, 1)
    if leave_out:
        log_weights, k = zip(*(smoothed(-column) for column in log_likelihoods.T), strict=True)
        weights, unreliable = presence * np.exp(log_weights).T, np.array(k) > largest_good_k(len(values))
    else:
        weights, unreliable = presence / len(presence), np.zeros(len(chunk.rows), bool)
    present = weights.sum(axis=0)
    # A value that the model rules out lies beyond every interval.
    weights = weights / np.where(present > 0, present, 1)
    from_value, above = ((weights * beyond).sum(axis=0) for beyond in (values >= chunk.values, values > chunk.values))
    return np.array([1 - present, 1 - from_value, 1 - above, unreliable])


def _inside(low: Floats, high: Floats, level: float) -> Floats:
    """The share of each stretch of probability, from `low` to `high`, that lies in the central interval."""
    high = np.maximum(high, low + 1e-9)
    share: Floats = (np.clip((1 + level) / 2, low, high) - np.clip((1 - level) / 2, low, high)) / (high - low)
    return share
