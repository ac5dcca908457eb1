"""Whether Markov chains agree, judged on quantities that do not depend on the order or scale of the factors."""

from typing import NamedTuple

import numpy as np

from zipfact.counts.table import Counts, Positions
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import Model

LARGEST_R_HAT = 1.05
MAX_CELLS = 2_000
_MIN_DRAWS = 8
_MAX_VALUES = 40_000_000  # draws × cells; longer chains are thinned, which can only understate the ESS


class Mixing(NamedTuple):
    r_hat: float  # the largest over the cells
    ess: float  # the smallest bulk effective sample size
    divergences: int

    @property
    def agree(self) -> bool:
        return self.r_hat <= LARGEST_R_HAT


def probe_cells(counts: Counts) -> tuple[Positions, Positions]:
    """Every cell of a small table; of a large one, a fixed uniform sample."""
    n_cells = counts.shape[0] * counts.shape[1]
    chosen = np.random.default_rng(0).choice(n_cells, min(n_cells, MAX_CELLS), replace=False)
    rows, columns = np.unravel_index(np.sort(chosen), counts.shape)
    return rows, columns


def mixing(model: Model, counts: Counts, posterior: Draws) -> Mixing:
    """ArviZ's rank-normalised R-hat and ESS of the rates and of the expected counts."""
    from arviz_stats.base import array_stats

    divergences = int(np.sum(posterior.statistics.get("diverging", 0)))
    if posterior.length < _MIN_DRAWS:
        return Mixing(np.nan, np.nan, divergences)
    view = CellPosterior.of_pairs(model, posterior, model.inputs(counts), *(cells := probe_cells(counts)))
    every, rng = max(_MAX_VALUES // len(cells[0]), posterior.chains * _MIN_DRAWS), np.random.default_rng(0)
    both = np.concatenate([view.draws(quantity, every, rng) for quantity in (model.rate_at, model.expected_at)], 2)
    # Many models make the two equal, or give all cells the same value.
    values = both[:, :, np.unique(both.sum(axis=(0, 1)), return_index=True)[1]]
    if posterior.chains == 1:
        half = values.shape[1] // 2
        values = values[0, : 2 * half].reshape(2, half, -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat = array_stats.rhat(values, chain_axis=0, draw_axis=1)
        ess = array_stats.ess(values, chain_axis=0, draw_axis=1)
    return Mixing(float(np.max(r_hat)), float(np.min(ess)), divergences)
