"""ArviZ's groups log_likelihood, posterior_predictive and observed_data, at the draws of its group posterior."""

import warnings
from typing import Any

import numpy as np
import xarray as xr

from zipfact.counts.holdout import Sample
from zipfact.errors import FitWarning, InputError
from zipfact.inference.export.responses import responses
from zipfact.inference.limits import require_memory
from zipfact.inference.posterior.kinds import Draws, Fitted
from zipfact.inference.posterior.outcomes import Outcome, draw_cells, drawn_observations, log_likelihood, outcome_of
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Cells

SAMPLE_DIMS = ("chain", "draw")
_GROUPS = {"log_likelihood": SAMPLE_DIMS, "posterior_predictive": SAMPLE_DIMS, "observed_data": ()}
_MAX_CELLS = 10_000
# Another size, since only that makes ArviZ refuse to compare a model of stored pairs with one of all cells.
_MAX_ANSWERS = 9_000
_MIN_STORED = 20


def pointwise_groups(fit: Fitted, rng: np.random.Generator) -> dict[str, xr.Dataset]:
    """The fit's posterior must be `Draws`."""
    drawn = fit.posterior
    assert isinstance(drawn, Draws)
    if not fit.model.quantities:  # a program without users and items
        arrays, coords, attrs = responses(fit.model, drawn, _MAX_CELLS, rng), {}, {}
    else:
        arrays, coords, attrs = _of_table(fit, drawn.chains * drawn.length, rng)
    groups = {group: xr.Dataset(coords=coords, attrs=attrs) for group in _GROUPS}
    for name, (log_likelihoods, replicates, observed) in arrays.items():
        # ArviZ draws whole numbers as histograms, and would smooth floats.
        if all(np.array_equal(values, values.round()) for values in (observed, replicates)):
            replicates, observed = replicates.astype(np.int64), observed.astype(np.int64)
        by_chain = (values.reshape(drawn.chains, -1, *values.shape[1:]) for values in (log_likelihoods, replicates))
        for (group, leading), values in zip(_GROUPS.items(), (*by_chain, observed), strict=True):
            own = ["cell"] if coords else [f"{name}_dim_{axis}" for axis in range(values.ndim - len(leading))]
            groups[group][name] = ((*leading, *own), values)
    return groups


def _of_table(fit: Fitted, n_draws: int, rng: np.random.Generator) -> tuple[dict[str, Any], ...]:
    counts, outcome = fit.counts, outcome_of(fit)
    sample = _exported_cells(fit, outcome)
    require_memory(32 * n_draws * len(sample.rows), "These draws", "Ask for fewer.")
    view = CellPosterior(fit.posterior, fit.model.inputs(counts), Cells(sample.rows, sample.columns))
    log_likelihoods, replicates = (np.empty((n_draws, len(sample.rows))) for _ in range(2))
    for at, observation in enumerate(drawn_observations(fit.model, view, n_draws, rng)):
        log_likelihoods[at] = log_likelihood(observation, sample)
        replicates[at] = np.multiply(*draw_cells(observation, outcome, rng))
    ids = {"user": counts.users.infer_objects()[sample.rows], "item": counts.items.infer_objects()[sample.columns]}
    coords = {
        "cell": sample.rows * counts.shape[1] + sample.columns,
        **{name: ("cell", np.asarray(values)) for name, values in {**ids, "weight": sample.weights}.items()},
    }
    note = (
        f"{len(sample.rows):,} of {sample.weights.sum():,.0f} cells, with stored pairs and zeros in the table's "
        "proportions. Sums are over these alone; weight is how many cells of the table each stands for."
    )
    return {"counts": (log_likelihoods, replicates, sample.values)}, coords, {"note": note}


def _exported_cells(fit: Fitted, outcome: Outcome) -> Sample:
    """All the cells that the model reads, or a sample that depends on the table alone.

    ArviZ knows no weights. If the sample favoured stored pairs, its scores would favour a model that predicts too
    much, and its plots would show every model predicting too little.
    """
    counts = fit.counts
    n_cells, most = (counts.nonzeros, _MAX_ANSWERS) if outcome is Outcome.ANSWER else (counts.known_cells, _MAX_CELLS)
    if not n_cells:
        raise InputError("The table has no cell that this model reads. Leave pointwise out.")
    size = min(n_cells, most)
    stored = -(-counts.nonzeros * size // n_cells)
    if stored < min(_MIN_STORED, counts.nonzeros):
        message = (
            f"The table is so sparse that {size:,} of its cells hold only {stored} stored pairs, too few for ArviZ to "
            "judge a model by. Use zipfact.diagnostics.loo or compare_fits, which sample more and weight the zeros."
        )
        warnings.warn(message, FitWarning, stacklevel=6)
    return Sample.drawn(counts, stored, size - stored, np.random.default_rng(0))
