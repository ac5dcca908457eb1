"""Posterior predictive checks: tables drawn from a fit, beside the table that it was fitted to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.comparisons.diagnostics.samples import scored_cells
from zipfact.comparisons.diagnostics.subjects import drawable_outcome_of, generator
from zipfact.counts.table import Counts, Positions
from zipfact.errors import require_between, require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.posterior.outcomes import Outcome, draw_cells, drawn_observations, first_cell
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Cells, Floats, Grid

ZEROS, MEAN, SPREAD = "share of zeros", "mean stored value", "sd of stored values"
USER_SPREAD, ITEM_SPREAD = "sd of user degrees", "sd of item degrees"

_MAX_CELLS = 2_000_000  # in one drawn part of the table
_PAIR_COST = 20  # of a listed pair, in cells of a grid
_MAX_ROWS = 50_000
_CELLS_IN_ALL = 100_000_000  # sets the default number of draws
_MIN_DRAWS, _MAX_DRAWS = 40, 400
_MAX_BINS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Replicated:
    """Some figures of the data, and the same figures in each drawn table, with a row for each draw."""

    observed: pd.Series
    replicates: pd.DataFrame

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """Columns observed, predicted (the mean over draws), low, high, and p_value, which is two-sided."""
        require_between("level", level, high=1)
        low, high = self.replicates.quantile([(1 - level) / 2, (1 + level) / 2]).to_numpy()
        observed, drawn = self.observed.to_numpy(), self.replicates.to_numpy()
        beyond = np.minimum((drawn <= observed).sum(axis=0), (drawn >= observed).sum(axis=0))
        p_value = np.where(np.isnan(observed), np.nan, np.minimum(2 * beyond / len(drawn), 1))
        columns = {"observed": observed, "predicted": self.replicates.mean().to_numpy(), "low": low, "high": high}
        return pd.DataFrame({**columns, "p_value": p_value}, index=self.observed.index)

    def __repr__(self) -> str:
        return repr(self.summary())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PredictiveCheck:
    """What `predictive_check` returns. Printing it shows the statistics. A degree is a number of stored pairs.

    Attributes:
        statistics: the share of zeros, the mean and sd of the stored values, and the sds of the degrees.
        values: how many cells hold each value, for a rootogram. A fraction counts with the next whole number.
        user_degrees, item_degrees: by id. None for a table of one row or column, and for a model of stored pairs only.
        share: how much of the table was drawn for the zeros and the values.
    """

    statistics: Replicated
    values: Replicated
    user_degrees: Replicated | None
    item_degrees: Replicated | None
    share: float

    def __repr__(self) -> str:
        return str(self.statistics.summary().to_string(float_format="{:.5g}".format))


class _Part(NamedTuple):
    """What some cells hold. Each field has the shape of the cells."""

    known: NDArray[np.bool_]
    stored: NDArray[np.bool_]
    values: Floats


def predictive_check(fit: Fit, *, draws: int | None = None, seed: int = 0) -> PredictiveCheck:
    """Draw tables from the fit, and set their zeros, values and degrees beside the data's.

    Beyond 2 million cells it draws the whole rows of some users and the whole columns of some items, and takes the
    same of the data. By default there are 400 draws, or as few as 40 of a large table. The fit has seen the data, so
    agreement is weak evidence. A report names a misfit only from 10% of a statistic, or 5% of the pairs.
    """
    outcome, rng = drawable_outcome_of(fit), generator(seed)
    counts = fit.counts
    has_degrees = outcome is not Outcome.ANSWER and min(counts.shape) > 1
    if outcome is Outcome.ANSWER:
        pairs = scored_cells(fit, None, _MAX_CELLS // _PAIR_COST, rng)
        places, seen = [Cells(pairs.rows, pairs.columns)], [_Part(pairs.stored, pairs.stored, pairs.values)]
        share, cost = len(pairs.rows) / counts.nonzeros, _PAIR_COST * len(pairs.rows)
    else:
        places = list(_grids(counts, has_degrees, rng))
        seen, share = [_observed(counts, grid, outcome) for grid in places], len(places[0].users) / counts.shape[0]
        cost = sum(part.known.size for part in seen)
    if draws is None:
        draws = int(np.clip(_CELLS_IN_ALL // cost, _MIN_DRAWS, _MAX_DRAWS))
    require_whole("draws", draws, least=2, most=MAX_REPEATS)

    labels, count_values = _bins(fit, seen[0], outcome)
    indexes = [pd.Index([ZEROS] * (outcome is not Outcome.ANSWER) + [MEAN, SPREAD]), labels]
    if has_degrees:
        indexes[0] = indexes[0].append(pd.Index([USER_SPREAD, ITEM_SPREAD]))
        indexes += [counts.users[places[0].users].rename("user"), counts.items[places[-1].items].rename("item")]

    def figures(parts: list[_Part]) -> list[Floats]:
        known, stored, values = parts[0]
        values = values[stored]
        degrees = [stored.sum(axis=1), parts[-1].stored.sum(axis=0)] if has_degrees else []
        zeros = [] if outcome is Outcome.ANSWER else [1 - len(values) / max(int(np.count_nonzero(known)), 1)]
        moments = [values.mean(), values.std()] if len(values) else [np.nan, np.nan]
        return [np.array([*zeros, *moments, *map(np.std, degrees)]), count_values(values), *degrees]

    drawn = map(figures, _replicates(fit, outcome, places, seen, draws, rng))
    results = [
        Replicated(pd.Series(observed, index), pd.DataFrame(np.array(replicates), columns=index))
        for index, observed, replicates in zip(indexes, figures(seen), zip(*drawn, strict=True), strict=True)
    ]
    users, items = results[2:] or (None, None)
    return PredictiveCheck(
        statistics=results[0], values=results[1], user_degrees=users, item_degrees=items, share=share
    )


def _grids(counts: Counts, with_columns: bool, rng: np.random.Generator) -> Iterator[Grid]:
    """The whole table; or some whole rows, and then some whole columns."""
    n_users, n_items = counts.shape

    def some(degrees: Positions, length: int) -> Positions:
        """Evenly spaced in order of degree, since a plain sample of so few would often miss the busy ones."""
        wanted = min(len(degrees), _MAX_ROWS, max(_MAX_CELLS // length, 2))
        places = (len(degrees) * np.arange(wanted) + rng.integers(len(degrees))) // wanted
        return np.sort(np.lexsort((rng.random(len(degrees)), degrees))[places])

    users = some(np.diff(counts.matrix.indptr), n_items)
    yield Grid(users, np.arange(n_items))
    if with_columns and (len(users) < n_users or n_items > _MAX_ROWS):
        yield Grid(np.arange(n_users), some(np.bincount(counts.matrix.indices, minlength=n_items), n_users))


def _observed(counts: Counts, grid: Cells, outcome: Outcome) -> _Part:
    part = counts.matrix[grid.users][:, grid.items]
    values, stored = part.toarray(), np.zeros(grid.shape, bool)
    stored[part.tocoo().coords] = True
    known = ~counts.unknown[grid.users][:, grid.items].toarray()
    return _Part(known, values > 0 if outcome is Outcome.COUNT else stored, values)


def _replicates(
    fit: Fit, outcome: Outcome, places: list[Cells], seen: list[_Part], draws: int, rng: np.random.Generator
) -> Iterator[list[_Part]]:
    model, inputs = fit.model, fit.model.inputs(fit.counts)
    view_of = CellPosterior.of_pairs if outcome is Outcome.ANSWER else CellPosterior.of_grid
    views = (view_of(model, fit.posterior, inputs, cells.users, cells.items) for cells in places)
    for observations in zip(*(drawn_observations(model, view, draws, rng) for view in views), strict=True):
        drawn = (draw_cells(observation, outcome, rng) for observation in observations)
        yield [
            _Part(part.known, stored & part.known, values) for part, (stored, values) in zip(seen, drawn, strict=True)
        ]


def _bins(fit: Fit, seen: _Part, outcome: Outcome) -> tuple[pd.Index, Callable[[Floats], NDArray[Any]]]:
    """The labels of a rootogram's bars, and what counts stored values into them."""
    edges: NDArray[Any]
    values, n_known = seen.values[seen.stored], np.count_nonzero(seen.known)
    if outcome is Outcome.ANSWER:
        answers = first_cell(fit).scale
        edges, labels = answers[:-1], [f"{answer:g}" for answer in answers]
    else:
        least, most = int(np.ceil(values.min(initial=1))), int(np.ceil(values.max(initial=1)))
        if most <= _MAX_BINS:
            edges = np.arange(least, most + 1)
        else:
            spaced = np.geomspace(max(values.min(), 1), most, _MAX_BINS)
            edges = np.unique(np.append(spaced.round(), [0] * (least == 0)))
        starts = np.append(least, edges[:-1] + 1)
        labels = [
            f"{end:.0f}" if start == end else f"{start:.0f}–{end:.0f}" for start, end in zip(starts, edges, strict=True)
        ]
        labels = ["absent" if least == 0 else "0", *labels, f"{most + 1}+"]

    def count(stored_values: Floats) -> NDArray[Any]:
        bars = np.bincount(np.searchsorted(edges, stored_values), minlength=len(edges) + 1)
        return bars if outcome is Outcome.ANSWER else np.append(n_known - len(stored_values), bars)

    return pd.Index(labels, name="value"), count
