"""Does modelling what people choose to rate help to predict what they did not choose? The paper's section 9."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.evaluating import Models
from zipfact.comparisons.evaluation.metrics import rank_correlations
from zipfact.comparisons.evaluation.tasks import make_task
from zipfact.comparisons.studies.study import Options, Setup, Study
from zipfact.counts import splits
from zipfact.counts.table import Counts, Positions, cell_numbers
from zipfact.errors import InputError
from zipfact.models import GRZIPF, NNM
from zipfact.models.core.base import FactorModel
from zipfact.models.core.cells import Floats
from zipfact.serving.ratings import predicted_ratings

_MODELS: Mapping[str, FactorModel] = {
    "gr-zipf": GRZIPF(),
    "gr-zipf as printed": GRZIPF(link="poisson", value_offset=0),
    # With α held near 0, which pairs are present says nothing of the latent factors.
    "gr-zipf, values alone": GRZIPF(user_weight_rate=1e6),
    "nnm": NNM(),
}
_FACTORS = (1, 2, 4, 8, 16)
_PENALTIES = (1, 3, 10, 30)
_OFFSET_SWEEPS = 20
_REFERENCE = "user and item offsets"

Predictor = Callable[[Positions, Positions], Floats]


def random_ratings(
    counts: Counts, models: Models = _MODELS, *, shown: splits.Source, **options: Unpack[Options]
) -> Study:
    """Fit the ratings that users chose to give, and predict those of items `shown` to them at random.

    Unless `factors` is given, it is chosen on a fifth of the chosen ratings. Pairs that are in both are not scored.
    """
    setup = Setup(models, counts, options, reads_loadings=False)
    counts = setup.counts
    if counts.kind != "ratings" or not np.ptp(counts.matrix.data):
        raise InputError("This study needs ratings that are not all equal, read with --kind ratings.")
    listed = splits.listed(counts, shown).test
    is_new = ~np.isin(cell_numbers(listed.matrix), cell_numbers(counts.matrix), assume_unique=True)
    test = splits.split_at(listed, is_new).test.matrix.tocoo()
    if not test.nnz:
        raise InputError("Every pair that was shown is in the data already. Give ratings of other pairs.")
    inner = make_task(counts, "random", seed=setup.seed)
    sizes = [size] if (size := options.get("factors")) else _FACTORS
    entrants: dict[str, tuple[Callable[[Counts, Any], Predictor], Sequence[int]]] = {
        **{label: (partial(_fitted, setup, label), sizes) for label in setup.models},
        _REFERENCE: (_offsets, _PENALTIES),
    }
    rows, squares, held = {}, {}, inner.test.matrix.tocoo()
    scale = counts.matrix.data.min(), counts.matrix.data.max()
    for label, (train, grid) in entrants.items():
        tried = [_rmse(train(inner.train, setting)(held.row, held.col).clip(*scale) - held.data) for setting in grid]
        chosen = grid[int(np.argmin(tried))]
        predicted = train(counts, chosen)(test.row, test.col)
        errors = predicted.clip(*scale) - test.data
        squares[label] = pd.Series(errors**2).groupby(test.row).mean()
        tau = pd.Series(rank_correlations(test.row, test.data, predicted, counts.shape[0])[0]).mean()
        figures = {"rmse_chosen": min(tried), "rmse": _rmse(errors), "bias": errors.mean(), "tau": tau}
        rows[label] = {"setting": chosen, **figures}
    by_user = pd.DataFrame(squares).set_axis(counts.users[np.unique(test.row)].astype(str).rename("user"))
    excess = by_user.sub(by_user[_REFERENCE], axis="index").drop(columns=_REFERENCE)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")
    table = table.assign(difference=excess.mean(), standard_error=excess.sem())
    note = (
        f"The chosen ratings average {counts.matrix.data.mean():.2f}, and the {test.nnz:,} shown at random "
        f"{test.data.mean():.2f}. The setting is the number of factors, or the offsets' penalty."
    )
    title = "Squared error minus that of the offsets"
    return setup.study(table, lambda plots: plots.intervals(table, "difference", title), note, squared_errors=by_user)


def _fitted(setup: Setup, label: str, train: Counts, factors: int) -> Predictor:
    fitted = setup.fit(label, replace(setup.models[label], factors=factors), train)
    return lambda rows, columns: predicted_ratings(fitted, rows, columns)[1]


def _offsets(train: Counts, penalty: float) -> Predictor:
    """The mean rating plus an offset for the user and one for the item, by ridge regression."""
    pairs, (n_users, n_items) = train.matrix.tocoo(), train.shape
    mean, items = pairs.data.mean(), np.zeros(n_items)

    def shrunk(groups: Positions, residuals: Floats, size: int) -> Any:
        return np.bincount(groups, residuals, size) / (np.bincount(groups, minlength=size) + penalty)

    for _ in range(_OFFSET_SWEEPS):
        users = shrunk(pairs.row, pairs.data - mean - items[pairs.col], n_users)
        items = shrunk(pairs.col, pairs.data - mean - users[pairs.row], n_items)
    return lambda rows, columns: mean + users[rows] + items[columns]


def _rmse(errors: Floats) -> float:
    return float(np.sqrt(np.mean(errors**2)))
