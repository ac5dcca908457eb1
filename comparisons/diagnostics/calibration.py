"""Simulation-based calibration: where the truth falls among a method's draws, over data drawn from the prior."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Console
from rich.progress import track
from scipy import stats

from zipfact.comparisons.diagnostics.subjects import generator
from zipfact.comparisons.diagnostics.trials import program_trials, table_trials
from zipfact.comparisons.fitter import quiet_fit
from zipfact.errors import InputError, require_whole
from zipfact.inference.custom.model import Custom
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.methods import Method
from zipfact.models.core.base import Model, require_model
from zipfact.models.core.cells import Floats

FALSE_ALARMS = 0.01  # the chance that a right method fails, over all the quantities together
GRID = np.arange(1, 50) / 50  # where the distribution of the ranks is tested
_LEVEL = 0.9
_DRAWS = 100
_NULL_RUNS = 10_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Calibration:
    """What `calibrate` returns. Printing it shows the table and the verdict.

    Attributes:
        passed: no quantity's ranks are detectably uneven. A right method fails one time in a hundred.
        table: a row for each quantity. covered is the share of the 90% intervals that held the truth; mean_rank is 0.5
            without bias; p_value is for even ranks.
        ranks: a row for each simulation: the share of the draws that lie below the truth.
    """

    passed: bool
    verdict: str
    table: pd.DataFrame
    ranks: pd.DataFrame

    def __repr__(self) -> str:
        return f"{self.table.to_string(float_format='{:.3f}'.format)}\n\n{self.verdict}"


def calibrate(
    model: Model | Custom,
    method: str | Method | None = None,
    *,
    users: int = 12,
    items: int = 10,
    data: Mapping[str, Any] | None = None,
    simulations: int = 200,
    sweeps: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Calibration:
    """Draw a truth and data from the model, fit, and rank the truth among the posterior's draws, many times over.

    The ranks are even if the method finds the true posterior. They are taken of the sites that are single numbers, the
    model's quantities in one cell, the table's mean and its log-likelihood; for a `Custom` program, of the first entry
    of each continuous site. A site whose labels can swap always fails.

    Args:
        users, items: the size of each table.
        data: for a `Custom` program, its arguments. The observed ones only lend their shape.
        method, sweeps, progress: as for `zipfact.fit`.
    """
    require_whole("simulations", simulations, least=20, most=MAX_REPEATS)
    rng = generator(seed)
    data_seeds, fit_seeds = rng.integers(2**31, size=(simulations, 2)).T.tolist()
    if isinstance(model, Custom):
        trials = program_trials(model, data, data_seeds)
    else:
        require_model(model)
        if data is not None:
            raise InputError("data is for a Custom program. A model draws its own tables: give users and items.")
        trials = table_trials(model, users, items, data_seeds)

    truths, ranks, unconverged = [], [], 0
    options = {"method": method, "sweeps": sweeps, "threads": 1, "progress": False}
    hidden = not (sys.stderr.isatty() if progress is None else progress)
    steps = track(fit_seeds, "calibrating", console=Console(stderr=True), transient=True, disable=hidden)
    for fit_seed, trial in zip(steps, trials, strict=True):
        fitted = quiet_fit(trial.model, trial.data, seed=fit_seed, **options)
        unconverged += not fitted.converged
        if fitted.posterior.is_point:
            raise InputError(f"This {fitted.method} is a point estimate, with no intervals. Choose another method.")
        figures = pd.DataFrame(map(trial.figures, [trial.truth, *fitted.posterior.draws(_DRAWS, rng)]))
        truth, drawn = figures.iloc[0], figures.iloc[1:]
        # Spread evenly over its ties and its own step, a rank is exactly uniform between 0 and 1.
        ranks.append(((drawn < truth).sum() + rng.random(len(truth)) * (1 + (drawn == truth).sum())) / len(figures))
        truths.append(truth)
    return _judged(pd.DataFrame(ranks)[_distinct(pd.DataFrame(truths))], fitted.method, unconverged)


def _distinct(truths: pd.DataFrame) -> list[str]:
    """Leave out a quantity that only restates an earlier one, as many models' rate does their expected count."""
    repeats = np.tril(truths.corr(method="spearman").abs() > 1 - 1e-9, -1).any(axis=1)
    return list(truths.columns[~repeats])


def _judged(ranks: pd.DataFrame, method: str, unconverged: int = 0) -> Calibration:
    n_runs = len(ranks)
    extremes = _extremeness((ranks.to_numpy().T[:, :, None] <= GRID).sum(axis=1), n_runs)
    table = pd.DataFrame(
        {
            "covered": ((ranks - 0.5).abs() <= _LEVEL / 2).mean(),
            "mean_rank": ranks.mean(),
            "p_value": (1 + np.searchsorted(_null(n_runs), extremes, side="right")) / (1 + _NULL_RUNS),
        }
    ).rename_axis("quantity")
    failed = table[table["p_value"] < FALSE_ALARMS / len(table)]
    if failed.empty:
        verdict = (
            f"{n_runs} simulations show no fault in the calibration of {method}: its {_LEVEL:.0%} intervals held the "
            f"truth {table['covered'].min():.0%} to {table['covered'].max():.0%} of the time."
        )
    else:
        faults = (_fault(ranks[name], covered) for name, covered in failed["covered"].items())
        verdict = " ".join([f"{method} is not calibrated.", *faults])
    if unconverged:
        verdict += f" {unconverged} of the {n_runs} fits had not converged, so more sweeps may change this."
    return Calibration(passed=failed.empty, verdict=verdict, table=table, ranks=ranks)


def _fault(ranks: pd.Series, covered: float) -> str:
    """Name whichever of bias and width is more standard errors from right."""
    quantity, errors = ranks.name, stats.norm.ppf(ranks)  # in claimed standard deviations
    bias, excess = errors.mean(), np.sqrt(2) * np.log(errors.std())
    if abs(bias) > abs(excess):
        fault = f"estimates of {quantity} are too {'low' if bias > 0 else 'high'}"
    else:
        fault = f"intervals for {quantity} are too {'narrow' if excess > 0 else 'wide'}"
    return f"Its {fault}: the {_LEVEL:.0%} interval held the truth {covered:.0%} of the time."


def _extremeness(below: Floats, n_runs: int) -> Floats:
    """The least binomial tail probability of how many ranks lie below each point of GRID, which is the last axis."""
    tails = np.minimum(stats.binom.cdf(below, n_runs, GRID), stats.binom.sf(below - 1, n_runs, GRID))
    least: Floats = tails.min(axis=-1)
    return least


@cache
def _null(n_runs: int) -> Floats:
    """Sorted draws of that probability for ranks that are even."""
    bins = np.random.default_rng(0).multinomial(n_runs, np.diff([0, *GRID, 1]), _NULL_RUNS)
    return np.sort(_extremeness(bins.cumsum(axis=1)[:, :-1], n_runs))


def band(n_runs: int, n_quantities: int) -> tuple[Floats, Floats]:
    """The least and the greatest share of ranks below each point of GRID with which a quantity passes."""
    tail = np.quantile(_null(n_runs), FALSE_ALARMS / n_quantities)
    return stats.binom.ppf(tail, n_runs, GRID) / n_runs, stats.binom.isf(tail, n_runs, GRID) / n_runs
