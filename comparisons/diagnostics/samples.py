"""The cells that a diagnostic scores: half stored pairs and half zeros, weighted to stand for the table."""

import numpy as np

from zipfact.comparisons.diagnostics.subjects import generator
from zipfact.counts.holdout import Sample, hold_out_cells, n_zeros
from zipfact.counts.table import Counts, cell_numbers
from zipfact.errors import InputError, require_between, require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.outcomes import Outcome, outcome_of
from zipfact.inference.request import require_counts


def hold_out(counts: Counts, share: float = 0.1, *, seed: int = 0) -> Counts:
    """A copy to fit to, in which this share of the stored pairs and of the zeros (at most 20,000) is unknown.

    Give the fit and the original counts to `compare_fits`, `coverage` or `report`.
    """
    require_counts(counts)
    require_between("share", share, high=1)
    return hold_out_cells(counts, share, generator(seed))[0]


def scored_cells(fit: Fit, whole: Counts | None, most: int, rng: np.random.Generator) -> Sample:
    """Up to `most` of the cells that the fit saw or, given the `whole` table, of those that were hidden from it."""
    require_whole("cells", most, least=10)
    seen, reads_zeros = fit.counts, outcome_of(fit) is not Outcome.ANSWER
    if whole is None:
        return Sample.drawn(seen, *_sizes(seen.nonzeros, n_zeros(seen) * reads_zeros, most), rng)
    require_counts(whole)
    hidden, numbers = np.zeros(0, np.int64), cell_numbers(whole.matrix)
    # Unless told that they are unique, NumPy hashes them, at a second or more for each million.
    if seen.users.equals(whole.users) and seen.items.equals(whole.items):
        hidden = np.setdiff1d(cell_numbers(seen.unknown), cell_numbers(whole.unknown), assume_unique=True)
    stored = np.flatnonzero(np.isin(numbers, hidden, assume_unique=True))
    zeros = np.setdiff1d(hidden, numbers, assume_unique=True)
    if not len(stored):
        raise InputError(
            "None of the stored pairs of these counts was hidden from the fit. "
            "Fit to zipfact.diagnostics.hold_out(counts), and give the original counts here."
        )
    some_stored, some_zeros = _sizes(len(stored), len(zeros) * reads_zeros, most)
    return Sample.of(
        whole, rng.choice(stored, some_stored, replace=False), rng.choice(zeros, some_zeros, replace=False)
    )


def _sizes(stored: int, zeros: int, most: int) -> tuple[int, int]:
    """Half and half, as far as there are enough of each."""
    if not stored + zeros:
        raise InputError("The table has no cell that this model reads, so there is nothing to check.")
    stored = min(stored, max(most // 2, most - zeros))
    return stored, min(zeros, most - stored)
