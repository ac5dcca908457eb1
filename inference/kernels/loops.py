"""The passes over stored pairs, compiled for any K. Each covers some runs of pairs, and writes only to their rows."""

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.pairs import Runs
from zipfact.inference.kernels.scalar import inverse_of_any_event, log
from zipfact.models.core.namespace import Array

_TINY = np.finfo(float).tiny


@inlined
def row_of(rows: Array, run: int) -> Array:
    return np.int64(rows[run]) if len(rows) else run


@compiled
def allocate(runs: Runs, counts: Array, own: Array, other: Array, tiny: Array, out: Array) -> None:
    """With no counts, each is 1; with None, each is latent and at least 1. `tiny` keeps a rate above 0."""
    first, last, starts, rows, columns = runs
    sums = np.empty(own.shape[1], own.dtype)
    for run in range(first, last):
        row, sums[:] = row_of(rows, run), 0
        for pair in range(starts[run], starts[run + 1]):
            column, rate = columns[pair], tiny
            for k in range(len(sums)):
                rate += own[row, k] * other[column, k]
            if counts is None:
                weight = inverse_of_any_event(rate)
            else:
                weight = (counts[pair] if len(counts) else np.float32(1)) / rate
            for k in range(len(sums)):
                sums[k] += weight * other[column, k]
        if run < len(out):  # a row's first run starts its sum
            out[row] = 0
        for k in range(len(sums)):
            out[row, k] += own[row, k] * sums[k]


@compiled
def sum_over(runs: Runs, weights: Array, other: Array, out: Array) -> None:
    """With no weights, each is 1."""
    first, last, starts, rows, columns = runs
    for run in range(first, last):
        row = row_of(rows, run)
        if run < len(out):
            out[row] = 0
        for pair in range(starts[run], starts[run + 1]):
            column, weight = columns[pair], weights[pair] if len(weights) else np.float32(1)
            for k in range(other.shape[1]):
                out[row, k] += weight * other[column, k]


@compiled
def rates(runs: Runs, own: Array, other: Array) -> Array:
    first, last, starts, rows, columns = runs
    out = np.empty(starts[last] - starts[first], np.float64)
    for run in range(first, last):
        row = row_of(rows, run)
        for pair in range(starts[run], starts[run + 1]):
            column, rate = columns[pair], own.dtype.type(0)
            for k in range(own.shape[1]):
                rate += own[row, k] * other[column, k]
            out[pair - starts[first]] = rate
    return out


@compiled
def positive_counts(rates: Array, tiny: Array, out: Array) -> None:
    for at in range(len(rates)):
        out[at] = (rates[at] + tiny) * inverse_of_any_event(rates[at] + tiny)


@compiled
def sum_by_group(runs: Runs, weights: Array, group: Array, out: Array) -> None:
    first, last, starts, rows, _ = runs
    for run in range(first, last):
        row = row_of(rows, run)
        for pair in range(starts[run], starts[run + 1]):
            out[row, group[pair]] += weights[pair]


@compiled
def weighted_logs(weights: Array, rates: Array) -> float:
    """Σ weight × log rate. A rate that is not finite makes it NaN."""
    total = 0.0
    for at in range(len(rates)):
        total += weights[at] * log(rates[at] + _TINY)
    return total
