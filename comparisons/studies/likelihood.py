"""The likelihood of stored pairs and of zeros as a fit goes on: the paper's section 7.4 and its figures 7 and 8."""

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.evaluating import Models
from zipfact.comparisons.studies.study import PAPER_MODELS, Core, Study, prepared, require_plain_tastes
from zipfact.counts.holdout import HeldOut, hold_out_cells
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_whole
from zipfact.inference.api import fit
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.observations import Poisson

_HIDDEN_SHARE = 0.1
_POINTS = 14


def likelihood_curves(
    counts: Counts,
    models: Models = PAPER_MODELS,
    *,
    factors: int | None = None,
    core: Core = None,
    sweeps: int | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Study:
    """Mean log-probabilities of stored pairs and of zeros, fitted and held out, over `sweeps` sweeps (100).

    The table holds their last values, and the details the curves.
    """
    sweeps = 100 if sweeps is None else sweeps
    require_whole("sweeps", sweeps, most=MAX_REPEATS)
    require_whole("seed", seed, least=0)
    named, counts, notes = prepared(models, counts, factors, core)
    require_plain_tastes(named)
    rng = np.random.default_rng(seed)
    train, hidden = hold_out_cells(counts, _HIDDEN_SHARE, rng)
    seen = hold_out_cells(train, _HIDDEN_SHARE, rng)[1]  # only as a sample: these cells stay in the fit
    if any(cells.stored.all() or not cells.stored.any() for cells in (hidden, seen)):
        raise InputError("There are too few stored pairs or zeros to hold out a tenth of each. Give more data.")
    marks, rows = np.unique(np.geomspace(1, sweeps, _POINTS).round().astype(int)).tolist(), {}
    for label, model in named.items():
        fitted, seconds = None, 0.0
        for mark, more in zip(marks, np.diff([0, *marks]).tolist(), strict=True):
            options = {"sweeps": more, "objective_every": more, "threads": threads, "seed": seed}
            fitted = fit(model, train, init=fitted, tol=0, progress=False, **options)
            seconds += fitted.seconds
            held_out = {f"held_out_{name}": figure for name, figure in _figures(fitted, hidden).items()}
            rows[label, mark] = {**_figures(fitted, seen), **held_out, "seconds": seconds}
    curves = pd.DataFrame(rows).T.rename_axis(["model", "sweep"])
    notes.append("Log-probabilities are at the posterior means. Each model's first sweep includes its start.")
    return Study(
        table=curves.xs(sweeps, level="sweep"),
        details={"curves": curves},
        notes=notes,
        _draw=lambda plots: plots.curves(curves),
    )


def _figures(fitted: Fit, sample: HeldOut) -> dict[str, float]:
    model, values, stored = fitted.model, sample.values, sample.stored
    view = CellPosterior(fitted.posterior, model.inputs(fitted.counts), Cells(sample.rows, sample.columns))

    def whole(sites: Sites, cells: Cells) -> Floats:
        return model.observation(sites, cells).log_probability(values, stored)

    def if_exposed(sites: Sites, cells: Cells) -> Floats:
        """The paper's measure, which charges nothing for the chance of exposure or presence."""
        observation = model.observation(sites, cells)
        return Poisson(observation.rate).log_probability(
            np.maximum(values - getattr(observation, "offset", 0), 0), stored
        )

    terms = view.mean(whole)
    return {
        "if_exposed": float(view.mean(if_exposed)[stored].mean()),
        "stored": float(terms[stored].mean()),
        "zeros": float(terms[~stored].mean()),
        "cells": float(terms @ sample.weights),
    }
