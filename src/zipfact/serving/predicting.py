"""Predictions for given pairs, with intervals."""

import math
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd

from zipfact.counts.columns import Table
from zipfact.counts.files import FilePath
from zipfact.counts.sources import as_table, is_table
from zipfact.counts.table import Positions, locate_pairs
from zipfact.errors import FitWarning, InputError, require_between, require_choice, require_whole
from zipfact.inference.fit import Fit, require_servable, served_inputs
from zipfact.inference.posterior.kinds import Draws, Posterior
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import RegressionModel
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.serving.dispersion import overdispersion
from zipfact.serving.labels import labelled
from zipfact.serving.ratings import has_ratings, ratings_at
from zipfact.serving.regression import draws_for_rows
from zipfact.serving.sampled import MAX_SECONDS, is_mostly_noise, sampled, why_no_sampler
from zipfact.serving.scores import scores_of
from zipfact.serving.scoring import posterior_means

# Draws are held for about this many (draw, pair) combinations at a time.
_CHUNK_VALUES = 10_000_000
_CHUNK_PAIRS = 20_000
MAX_PAIRS = 250_000  # that get intervals unasked
_VALUES = ("value", "positive")


def predict(
    fit: Fit,
    pairs: FilePath | pd.DataFrame | Iterable[tuple[Hashable, Hashable]],
    *,
    of: str = "value",
    level: float | None = None,
    intervals: bool | None = None,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """The posterior mean and a central interval for each pair, as columns user, item, prediction, low, high.

    A variational posterior is too narrow, so the first call that needs intervals makes a short Gibbs run, which later
    calls share. The prediction stays the fit's own.

    Of ratings, the value is the rating given that the pair is rated, and it and its interval lie on the table's scale.
    For `NNM` the prediction is then the median answer, and the chance of each answer follows as p_1, p_2, ...

    Args:
        pairs: a file or DataFrame with a user and an item column, or a sequence of (user, item). For
            `ZIPRegression`, new rows with its covariates; the result then has the column row for user and item.
        of: "value" for the count itself, with its posterior predictive interval (for GR-ZIPF, the value given that
            the pair is present); "positive" for the value given that it is not zero; or "rate" or another of the
            model's `quantities`, with its credible interval. Of point estimates only a regression has that.
        level: the probability that the interval holds, by default 0.9. Giving it asks for them on any number of pairs.
        intervals: False leaves them out, and True pays whatever they cost. By default they are NaN, with a warning,
            for over 250,000 pairs or where the Gibbs run would take over three minutes. A fit to overdispersed counts
            gives none of a value, and those of a quantity only if this is True.
        draws: the most posterior draws that the interval is read from. One draw gives no interval.
    """
    require_servable(fit)
    model = fit.model
    require_choice("of", of, (*_VALUES, *model.quantities))
    if level is not None:
        require_between("level", level, high=1)
    if intervals not in (None, True, False):
        raise InputError(f"intervals must be True, False or None, not {intervals!r}.")
    require_whole("draws", draws, most=2 * _CHUNK_VALUES)
    require_whole("seed", seed, least=0)
    tails = [(1 - (level or 0.9)) / 2, (1 + (level or 0.9)) / 2]

    def summarise(inputs: Sites, rows: Positions, columns: Positions) -> dict[str, Any]:
        asked = _Asked(fit, of, inputs, rows, columns)
        found = {"prediction": asked.means()}
        if intervals is False:
            return found
        posterior = _for_intervals(fit, of, len(rows), level, intervals) if draws > 1 and len(rows) else None
        if posterior and isinstance(model, RegressionModel):
            posterior = draws_for_rows(fit, posterior, draws, np.random.default_rng(seed))
        if posterior and posterior.is_point and of not in _VALUES:
            posterior = None
        ends = asked.interval(posterior, tails, draws, seed, found["prediction"]) if posterior else (np.nan, np.nan)
        return found | {"low": ends[0], "high": ends[1]}

    if isinstance(model, RegressionModel):
        table = as_table(pairs, names=model.columns) if is_table(pairs) else Table(pd.DataFrame(pairs))
        rows: Positions = np.arange(len(table.frame))
        labels = table.frame.index if table.separator is None else rows + 1
        return pd.DataFrame({"row": labels, **summarise(model.designs(fit.counts, table), rows, np.zeros_like(rows))})
    rows, columns = locate_pairs(fit.counts, pairs)
    if of in _VALUES and has_ratings(fit):
        average, (median, low, high), chances = ratings_at(fit, rows, columns, [0.5, *tails])
        ends = {} if intervals is False else {"low": low, "high": high}
        each = {f"p_{answer:.15g}": chance for answer, chance in chances.items()}
        return labelled(fit.counts, rows, columns, prediction=median if each else average, **ends, **each)
    own = of in _VALUES and scores_of(fit).own_values(
        rows, columns, () if intervals is False else tails, of == "positive"
    )
    return labelled(fit.counts, rows, columns, **(own or summarise(served_inputs(fit), rows, columns)))


def _for_intervals(fit: Fit, of: str, n_pairs: int, level: float | None, insists: bool | None) -> Posterior | None:
    """A posterior whose intervals hold what they claim, or the fit's point estimate; or None, with a warning."""
    is_of_values, is_point = of in _VALUES, fit.posterior.is_point
    if is_point and not is_of_values and not isinstance(fit.model, RegressionModel):
        return None
    if fit.model.is_ensemble:
        reason: str | None = (
            f"A {fit.model.name} has those of values only. For others, fit one model, as with --model hurdle."
        )
    elif n_pairs > MAX_PAIRS and not (insists or level):
        reason = (
            f"They are slow for over {MAX_PAIRS:,} pairs. Ask for them with zipfact predict --intervals "
            "(intervals=True in Python), or drop their columns with --no-intervals."
        )
    elif (is_of_values or not insists) and (too_wide := overdispersion(fit)):
        reason = str(too_wide)
    elif is_point or (is_of_values and is_mostly_noise(fit, of == "positive")):
        return fit.posterior
    elif not (reason := why_no_sampler(fit, math.inf if insists else MAX_SECONDS)):
        return sampled(fit).posterior
    else:
        reason = f"Those of {fit.method} would be too narrow. {reason}"
    warnings.warn(f"There are no intervals. {reason}", FitWarning, stacklevel=4)
    return None


class _Asked:
    """One thing that is asked of some pairs."""

    def __init__(self, fit: Fit, of: str, inputs: Sites, rows: Positions, columns: Positions) -> None:
        self.fit, self.of, self.inputs, self.rows, self.columns = fit, of, inputs, rows, columns
        values = {"value": fit.model.value_at, "positive": fit.model.positive_at}
        self.mean = values.get(of) or fit.model.quantity(of)

    def _views(self, posterior: Posterior, size: int) -> Iterator[tuple[Positions, CellPosterior]]:
        by_user = np.argsort(self.rows, kind="stable")
        for first in range(0, len(self.rows), size):
            at = by_user[first : first + size]
            yield at, CellPosterior.of_pairs(self.fit.model, posterior, self.inputs, self.rows[at], self.columns[at])

    def means(self) -> Floats:
        if not len(self.rows):
            return np.zeros(0)
        if isinstance(self.fit.model, RegressionModel):  # whose inputs are of these rows alone
            return (
                CellPosterior(self.fit.posterior, self.inputs, Cells(self.rows, self.columns))
                .mean(self.mean)
                .astype(float)
            )
        return posterior_means(self.fit, self.mean, self.rows, self.columns).astype(float)

    def interval(self, posterior: Posterior, tails: list[float], draws: int, seed: int, prediction: Floats) -> Floats:
        """Shape (2, n_pairs)."""
        model, rng, ends = self.fit.model, np.random.default_rng(seed), np.empty((2, len(self.rows)))
        is_of_values = self.of in _VALUES
        held = posterior.chains * posterior.length if isinstance(posterior, Draws) else draws
        if not is_of_values and (held + 1) * tails[0] < 1 - 1e-9:
            message = (
                f"These intervals are too narrow: their level needs over {1 / tails[0] - 2:,.0f} draws, not {held}."
            )
            warnings.warn(f"{message} Fit with --method gibbs and more --draws.", FitWarning, stacklevel=4)

        def values_at(sites: Sites, cells: Cells) -> Floats:
            observation = model.predictive(sites, cells)
            draw = observation.draw_positive if self.of == "positive" else observation.draw
            return np.array([draw(rng) for _ in range(max(draws // held, 1))])

        # Weibull's positions hold the level on average, however few the draws. Counts keep to whole numbers.
        method: Literal["inverted_cdf", "weibull"] = "inverted_cdf" if is_of_values else "weibull"
        for at, view in self._views(posterior, max(min(_CHUNK_VALUES // draws, _CHUNK_PAIRS), 1)):
            drawn = np.vstack([*picking(model, view).each_draw(values_at if is_of_values else self.mean, draws, rng)])
            low, high = np.quantile(drawn, tails, axis=0, method=method)
            if not is_of_values and posterior is not self.fit.posterior and not self.fit.posterior.is_point:
                # An interval that holds the sampler's mean is stretched to hold the fit's own too.
                centre = drawn.mean(axis=0)
                held_too = np.where((low <= centre) & (centre <= high), prediction[at], low)
                low, high = np.minimum(low, held_too), np.maximum(high, held_too)
            ends[:, at] = low, high
        return ends
