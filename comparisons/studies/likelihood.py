"""The likelihood of stored pairs and of zeros as a fit goes on: the paper's section 7.4 and its figures 7 and 8."""

from typing import Unpack

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.evaluating import Models
from zipfact.comparisons.fitter import quiet_fit
from zipfact.comparisons.studies.study import PAPER_MODELS, Options, Setup, Study
from zipfact.counts.holdout import Sample, hold_out_cells
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.observations import Poisson

_HIDDEN_SHARE = 0.1
_POINTS = 14


def likelihood_curves(counts: Counts, models: Models = PAPER_MODELS, **options: Unpack[Options]) -> Study:
    """Mean log-probabilities of stored pairs and of zeros, fitted and held out, over `sweeps` sweeps (100).

    The table holds their last values, and the details the curves. if_exposed is the paper's measure, which charges
    nothing for the chance of exposure.
    """
    setup = Setup(models, counts, options)
    sweeps = 100 if (given := options.get("sweeps")) is None else given
    require_whole("sweeps", sweeps, most=MAX_REPEATS)
    rng = np.random.default_rng(setup.seed)
    train, hidden = hold_out_cells(setup.counts, _HIDDEN_SHARE, rng)
    seen = hold_out_cells(train, _HIDDEN_SHARE, rng)[1]  # only as a sample: these cells stay in the fit
    if any(cells.stored.all() or not cells.stored.any() for cells in (hidden, seen)):
        raise InputError("There are too few stored pairs or zeros to hold out a tenth of each. Give more data.")
    marks, rows = np.unique(np.geomspace(1, sweeps, _POINTS).round().astype(int)).tolist(), {}
    for label, model in setup.models.items():
        fitted, seconds = None, 0.0
        for mark, more in zip(marks, np.diff([0, *marks]).tolist(), strict=True):
            steps = setup.options | {"sweeps": more, "objective_every": more, "tol": 0}
            fitted = quiet_fit(model, train, init=fitted, seed=setup.seed, progress=False, **steps)
            seconds += fitted.seconds
            held_out = {
                f"held_out_{name}": figure for name, figure in _figures(fitted, hidden, fitted.rescaling).items()
            }
            rows[label, mark] = {**_figures(fitted, seen, {}), **held_out, "seconds": seconds}
    curves = pd.DataFrame(rows).T.rename_axis(["model", "sweep"])
    note = "Log-probabilities are at the posterior means. Each model's first sweep includes its start."
    return setup.study(curves.xs(sweeps, level="sweep"), lambda plots: plots.curves(curves), note, curves=curves)


def _figures(fitted: Fit, sample: Sample, rescaling: dict[str, Floats]) -> dict[str, float]:
    model, values, stored = fitted.model, sample.values, sample.stored
    view = CellPosterior(fitted.posterior, model.inputs(fitted.counts) | rescaling, Cells(sample.rows, sample.columns))

    def whole(sites: Sites, cells: Cells) -> Floats:
        return model.predictive(sites, cells).log_probability(values, stored)

    def if_exposed(sites: Sites, cells: Cells) -> Floats:
        """The paper's measure, which charges nothing for the chance of exposure or presence."""
        observation = model.predictive(sites, cells)
        above = np.maximum(values - getattr(observation, "offset", 0), 0)
        return Poisson(observation.rate).log_probability(above, stored)

    terms = view.mean(whole)
    return {
        "if_exposed": float(view.mean(if_exposed)[stored].mean()),
        "stored": float(terms[stored].mean()),
        "zeros": float(terms[~stored].mean()),
        "cells": sample.mean(terms)[0],
    }
