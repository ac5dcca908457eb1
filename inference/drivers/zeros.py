"""Samples of a row's zeros, weighted to stand for all of them."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from zipfact.counts.holdout import nth_free
from zipfact.counts.table import Counts, Positions, cell_numbers
from zipfact.inference.kernels.pairs import Pairs
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Sites


def with_sampled_zeros(pairs: Pairs, size: int, rng: np.random.Generator, likely: Pairs | None = None) -> Pairs:
    """Cut each row's zeros into `size` even runs and draw one from each, weighted by the length of its run.

    The zeros in `likely` are all taken, with weight 1, and the draws come from the rest.
    """
    width = pairs.n_columns
    numbers = [part.rows * width + part.columns for part in (pairs, pairs.unknown, likely) if part is not None]
    taken = np.sort(np.concatenate(numbers))
    free = width - np.bincount(taken // width, minlength=pairs.n_rows)
    sizes = np.minimum(free, size)
    rows = np.repeat(np.arange(pairs.n_rows), sizes)
    runs = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[rows]
    first, last = ((runs + end) * free[rows] // sizes[rows] for end in (0, 1))
    cells = nth_free(taken, (np.cumsum(free) - free)[rows] + rng.integers(first, last))
    weights = (last - first).astype(float)
    if likely is not None:
        order = np.argsort(cells := np.append(cells, numbers[-1]), kind="stable")
        cells, weights = cells[order], np.append(weights, np.ones(len(numbers[-1])))[order]
    starts = np.searchsorted(cells, np.arange(pairs.n_rows + 1) * width).astype(np.uint64)
    return replace(pairs, unknown=None, zeros=Pairs(starts, (cells % width).astype(np.uint32), weights, width))


def likeliest_zeros(
    model: Model, counts: Counts, sites: Sites, kept: sparse.csr_array, seen: Pairs
) -> sparse.csr_array:
    """The heap: of the zeros kept so far and those just seen, the ones likeliest to be exposed, one per stored pair.

    It changes only between sweeps, since choosing it from the sample that it is used with would bias the estimate.
    """
    # np.union1d would hash them, at a second or more for each million.
    cells = np.sort(np.append(cell_numbers(kept), seen.rows * counts.shape[1] + seen.columns))
    cells = cells[np.diff(cells, prepend=-1) > 0]

    def exposed_given_zero(part: Positions) -> Floats:
        at = Cells(*np.divmod(part, counts.shape[1]))
        exposure = model.quantity("exposure")(sites, at)
        exposed = exposure * np.exp(-model.rate_at(sites, at))
        return exposed / (exposed + 1 - exposure + 1e-300)

    chances = np.concatenate([exposed_given_zero(part) for part in np.array_split(cells, len(cells) // 100_000 + 1)])
    best = np.sort(cells[np.argsort(-chances, kind="stable")[: counts.nonzeros]])
    return sparse.csr_array((np.ones(len(best)), np.divmod(best, counts.shape[1])), shape=counts.shape)
