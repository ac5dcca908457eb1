"""Predictions for given pairs, with intervals."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from zipfact.counts.columns import Table
from zipfact.counts.files import FilePath
from zipfact.counts.sources import as_table, is_table
from zipfact.counts.table import Positions, locate_pairs
from zipfact.errors import require_between, require_choice, require_whole
from zipfact.inference.fit import Fit, require_servable, served_inputs
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import RegressionModel
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.serving.labels import labelled
from zipfact.serving.ratings import has_ratings, ratings_at

# Draws are held for about this many (draw, pair) combinations at a time.
_CHUNK_VALUES = 20_000_000


def predict(
    fit: Fit,
    pairs: FilePath | pd.DataFrame | Iterable[tuple[Hashable, Hashable]],
    *,
    of: str = "value",
    level: float = 0.9,
    draws: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """The posterior mean and a central interval for each pair, as columns user, item, prediction, low, high.

    Of ratings, the value is the rating given that the pair is rated, and it and its interval lie on the table's scale.
    For `NNM` the prediction is then the median answer, and the chance of each answer follows as p_1, p_2, ...

    Args:
        pairs: a file or DataFrame with a user and an item column, or a sequence of (user, item). For
            `ZIPRegression`, new rows with its covariates; the result then has the column row for user and item.
        of: "value" for the count itself, with its posterior predictive interval (for GR-ZIPF, the value given that
            the pair is present); or "rate" or another of the model's `quantities`, with its credible interval, which
            is NaN for a point estimate.
        level: the probability that the interval holds.
        draws: how many posterior draws the interval is read from.
    """
    require_servable(fit)
    model = fit.model
    require_choice("of", of, ("value", *model.quantities))
    require_between("level", level, high=1)
    require_whole("draws", draws, most=_CHUNK_VALUES)
    require_whole("seed", seed, least=0)
    rng, tails = np.random.default_rng(seed), [(1 - level) / 2, (1 + level) / 2]
    mean = model.value_at if of == "value" else model.quantity(of)

    def draw(sites: Sites, cells: Cells) -> Floats:
        return model.predictive(sites, cells).draw(rng) if of == "value" else mean(sites, cells)

    def summarise(inputs: Sites, rows: Positions, columns: Positions) -> dict[str, Floats]:
        prediction, interval = np.empty(len(rows)), np.full((2, len(rows)), np.nan)
        by_user, size = np.argsort(rows, kind="stable"), _CHUNK_VALUES // draws
        for chunk in (by_user[first : first + size] for first in range(0, len(rows), size)):
            view = picking(model, CellPosterior.of_pairs(model, fit.posterior, inputs, rows[chunk], columns[chunk]))
            prediction[chunk] = view.mean(mean)
            if of == "value" or not fit.posterior.is_point:
                values = view.draws(draw, draws, rng)
                interval[:, chunk] = np.quantile(values, tails, axis=(0, 1), method="inverted_cdf")
        return {"prediction": prediction, "low": interval[0], "high": interval[1]}

    if isinstance(model, RegressionModel):
        table = as_table(pairs, names=model.columns) if is_table(pairs) else Table(pd.DataFrame(pairs))
        rows: Positions = np.arange(len(table.frame))
        labels = table.frame.index if table.separator is None else rows + 1
        return pd.DataFrame({"row": labels, **summarise(model.designs(table), rows, np.zeros_like(rows))})
    rows, columns = locate_pairs(fit.counts, pairs)
    if of == "value" and has_ratings(fit):
        average, (median, low, high), chances = ratings_at(fit, rows, columns, [0.5, *tails])
        each = {f"p_{answer:.15g}": chance for answer, chance in chances.items()}
        return labelled(fit.counts, rows, columns, prediction=median if each else average, low=low, high=high, **each)
    return labelled(fit.counts, rows, columns, **summarise(served_inputs(fit), rows, columns))
