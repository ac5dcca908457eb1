"""Predictions for given pairs, with intervals."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from zipfact.counts.columns import Table
from zipfact.counts.files import FilePath
from zipfact.counts.sources import as_table, is_table
from zipfact.counts.table import Positions, locate_pairs
from zipfact.errors import require_between, require_choice, require_whole
from zipfact.inference.posterior.fit import Fit, require_servable, served_inputs
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior, Quantity
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.observations import answer_at
from zipfact.models.nnm import NNM
from zipfact.models.zip_regression import ZIPRegression
from zipfact.serving.labels import labelled

# Draws are held for about this many (draw, pair) combinations at a time.
_CHUNK_VALUES = 20_000_000
# A mean gathers the sites of this many pairs at a time, which keeps them in the processor's cache.
_CHUNK_PAIRS = 4096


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

    For `NNM` the prediction of a value is the median answer, and the chance of each answer follows as p_1, p_2, ...

    Args:
        pairs: a file or DataFrame with a user and an item column, or a sequence of (user, item). For
            `ZIPRegression`, new rows with its covariates; the result then has the column row for user and item.
        of: "value" for the count itself, whose interval includes the Poisson noise (for GR-ZIPF, the value given
            that the pair is present); or "rate" or another of the model's `quantities`, whose interval is the
            posterior's alone, and NaN for a point estimate.
        level: the probability that the interval holds.
        draws: how many posterior draws the interval is read from.
    """
    require_servable(fit)
    model = fit.model
    require_choice("of", of, ("value", *model.quantities))
    require_between("level", level, high=1)
    require_whole("draws", draws, most=_CHUNK_VALUES)
    require_whole("seed", seed, least=0)
    rng = np.random.default_rng(seed)
    mean = model.value_at if of == "value" else model.quantity(of)

    def draw(sites: Sites, cells: Cells) -> Floats:
        return model.observation(sites, cells).draw(rng) if of == "value" else mean(sites, cells)

    def summarise(inputs: Sites, rows: Positions, columns: Positions) -> dict[str, Floats]:
        prediction, interval = np.empty(len(rows)), np.full((2, len(rows)), np.nan)
        by_user, size = np.argsort(rows, kind="stable"), _CHUNK_VALUES // draws
        for chunk in (by_user[first : first + size] for first in range(0, len(rows), size)):
            view = picking(model, CellPosterior.of_pairs(model, fit.posterior, inputs, rows[chunk], columns[chunk]))
            prediction[chunk] = view.mean(mean)
            if of == "value" or not fit.posterior.is_point:
                values, tails = view.draws(draw, draws, rng), [(1 - level) / 2, (1 + level) / 2]
                interval[:, chunk] = np.quantile(values, tails, axis=(0, 1), method="inverted_cdf")
        return {"prediction": prediction, "low": interval[0], "high": interval[1]}

    if isinstance(model, ZIPRegression):
        table = as_table(pairs, names=model.columns) if is_table(pairs) else Table(pd.DataFrame(pairs))
        rows: Positions = np.arange(len(table.frame))
        labels = table.frame.index if table.separator is None else rows + 1
        return pd.DataFrame({"row": labels, **summarise(model.designs(table), rows, np.zeros_like(rows))})
    rows, columns = locate_pairs(fit.counts, pairs)
    if isinstance(model, NNM) and of == "value":
        chances = posterior_means(fit, model.chances_at, rows, columns)
        quantiles = {"prediction": 0.5, "low": (1 - level) / 2, "high": (1 + level) / 2}
        answers = {name: answer_at(model.scale, chances, quantile) for name, quantile in quantiles.items()}
        each = {f"p_{answer:.15g}": chances[:, place] for place, answer in enumerate(model.scale)}
        return labelled(fit.counts, rows, columns, **answers, **each)
    return labelled(fit.counts, rows, columns, **summarise(served_inputs(fit), rows, columns))


def posterior_means(fit: Fit, quantity: Quantity, rows: Positions, columns: Positions) -> Floats:
    """The mean of a quantity at each pair, along the first axis."""

    def in_chunks(sites: Sites, cells: Cells) -> Floats:
        cuts = np.arange(_CHUNK_PAIRS, len(cells.users), _CHUNK_PAIRS)
        chunks = zip(np.split(cells.users, cuts), np.split(cells.items, cuts), strict=True)
        return np.concatenate([quantity(sites, Cells(*chunk)) for chunk in chunks])

    return CellPosterior.of_pairs(fit.model, fit.posterior, served_inputs(fit), rows, columns).mean(in_chunks)
