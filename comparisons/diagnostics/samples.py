"""Weighted samples of a table's cells, and the posterior at them in bounded memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.comparisons.diagnostics.outcomes import Observation, RunResult, drawn_observations
from zipfact.comparisons.diagnostics.subjects import generator
from zipfact.counts.holdout import hold_out_cells, nth_free
from zipfact.counts.table import Counts, Positions, cell_numbers
from zipfact.errors import InputError, require_between, require_whole
from zipfact.inference.api import require_counts
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Floats

# Draws are held for about this many (draw, cell) combinations at a time.
CHUNK_VALUES = 2_000_000


class Sample(NamedTuple):
    """Some cells, in the order of their rows. Every field has shape (n_cells,)."""

    rows: Positions
    columns: Positions
    values: Floats
    stored: NDArray[np.bool_]
    weights: Floats  # how many cells of the table each stands for

    def take(self, which: Any) -> "Sample":
        return Sample._make(field[which] for field in self)

    def total(self, figures: Floats) -> tuple[float, float]:
        """The sum of a figure over the whole table, and its standard error.

        The error is that of taking cells as independent, plus that of the sampling.
        """
        total = float(self.weights @ figures)
        if not np.isfinite(total):
            return total, np.nan
        variance = 0.0
        for stratum in (self.stored, ~self.stored):
            if stratum.any():
                size, own = self.weights[stratum].sum(), figures[stratum]
                variance += size**2 * own.var() / len(own) + size * (own.mean() - total / self.weights.sum()) ** 2
        return total, float(np.sqrt(variance))


def hold_out(counts: Counts, share: float = 0.1, *, seed: int = 0) -> Counts:
    """A copy to fit to, in which this share of the stored pairs and of the zeros (at most 20,000) is unknown.

    Give the fit and the original counts to `compare_fits`, `coverage` or `report`.
    """
    require_counts(counts)
    require_between("share", share, high=1)
    return hold_out_cells(counts, share, generator(seed))[0]


def known_sample(counts: Counts, outcome: RunResult, most: int, rng: np.random.Generator) -> Sample:
    """Up to `most` of the cells that a fit saw."""
    n_zeros = _n_zeros(counts, outcome)
    stored, zeros = _ranks(counts.nonzeros, n_zeros, most, rng)
    taken = np.union1d(cell_numbers(counts.matrix), cell_numbers(counts.unknown))
    return _sample(counts, stored, nth_free(taken, zeros), n_zeros)


def held_out_sample(fitted: Counts, whole: Counts, outcome: RunResult, most: int, rng: np.random.Generator) -> Sample:
    """Up to `most` of the cells that are unknown in `fitted` and known in `whole`."""
    require_counts(whole)
    hidden = np.zeros(0, np.int64)
    if fitted.users.equals(whole.users) and fitted.items.equals(whole.items):
        hidden = np.setdiff1d(cell_numbers(fitted.unknown), cell_numbers(whole.unknown))
    n_zeros, numbers = _n_zeros(whole, outcome), cell_numbers(whole.matrix)
    stored, zeros = np.flatnonzero(np.isin(numbers, hidden)), np.setdiff1d(hidden, numbers)
    if not len(stored):
        raise InputError(
            "None of the stored pairs of these counts was hidden from the fit. "
            "Fit to zipfact.diagnostics.hold_out(counts), and give the original counts here."
        )
    some_stored, some_zeros = _ranks(len(stored), len(zeros) if n_zeros else 0, most, rng)
    return _sample(whole, stored[some_stored], zeros[some_zeros], n_zeros)


def _n_zeros(counts: Counts, outcome: RunResult) -> int:
    return 0 if outcome is RunResult.ANSWER else counts.known_cells - counts.nonzeros


def _ranks(n_stored: int, n_zeros: int, most: int, rng: np.random.Generator) -> tuple[Any, Any]:
    """Half stored pairs and half zeros, as far as there are enough of each."""
    require_whole("cells", most, least=10)
    if not n_stored + n_zeros:
        raise InputError("The table has no cell that this model reads, so there is nothing to check.")
    stored = min(n_stored, max(most // 2, most - n_zeros))
    return rng.choice(n_stored, stored, replace=False), rng.choice(n_zeros, min(n_zeros, most - stored), replace=False)


def _sample(counts: Counts, stored: Positions, zeros: NDArray[np.int64], n_zeros: int) -> Sample:
    """`stored` are places among the stored pairs, and `zeros` are cell numbers."""
    numbers = np.concatenate([cell_numbers(counts.matrix)[stored], zeros])
    values = np.concatenate([counts.matrix.data[stored], np.zeros(len(zeros))])
    is_stored = np.arange(len(numbers)) < len(stored)
    weights = np.where(is_stored, counts.nonzeros / max(len(stored), 1), n_zeros / max(len(zeros), 1))
    rows, columns = np.divmod(numbers, counts.shape[1])
    return Sample(rows, columns, values, is_stored, weights).take(np.argsort(numbers))


def in_chunks(
    fit: Fit, sample: Sample, figure: Callable[[Observation, Sample], Any], draws: int, rng: np.random.Generator
) -> Iterator[tuple[Sample, Floats]]:
    """Some cells at a time, with `figure` of their distribution at each draw: shape (n_draws, ..., n_cells)."""
    require_whole("draws", draws, most=CHUNK_VALUES)
    model, size = fit.model, CHUNK_VALUES // draws
    inputs = model.inputs(fit.counts)
    for first in range(0, len(sample.rows), size):
        chunk = sample.take(slice(first, first + size))
        view = CellPosterior.of_pairs(model, fit.posterior, inputs, chunk.rows, chunk.columns)
        observations = drawn_observations(model, view, draws, rng)
        yield chunk, np.array([figure(observation, chunk) for observation in observations], dtype=float)
