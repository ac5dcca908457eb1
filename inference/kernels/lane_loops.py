"""The passes over stored pairs, compiled for one K so that a row stays in registers. `loops` has their plain forms."""

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.lanes import Width, dot, load, plus_scaled, prefetch, store, times, zeros
from zipfact.inference.kernels.loops import row_of
from zipfact.inference.kernels.pairs import Runs
from zipfact.inference.kernels.reference import Count
from zipfact.inference.kernels.scalar import inverse_of_any_event
from zipfact.models.core.namespace import Array

_AHEAD = np.uint64(24)  # pairs between asking for a column's row and using it
_RUNS_AHEAD = 3
# A weight takes some 50 cycles, so it is worked out this many pairs before it is used, and waits in a ring.
_LAG, _RING = np.uint64(8), np.uint64(16)
_BATCH = 32
_VALUE, _POSITIVE = int(Count.VALUE), int(Count.POSITIVE)


@inlined
def fetch_ahead(other: Array, columns: Array, pair: Array, width: Width) -> None:
    prefetch(other, columns[min(pair + _AHEAD, np.uint64(len(columns) - 1))], width)


@inlined
def load_own(own: Array, rows: Array, run: int, width: Width) -> Array:
    """A tile skips rows, so the processor cannot guess the next ones."""
    if run + _RUNS_AHEAD < len(rows):
        prefetch(own, rows[run + _RUNS_AHEAD], width)
    return load(own, row_of(rows, run), width)


@inlined
def _add_to_row(out: Array, rows: Array, run: int, sums: Array, width: Width) -> None:
    """A row's first run starts its sum."""
    if run >= len(out):
        sums = plus_scaled(sums, np.float32(1), load_own(out, rows, run, width))
    store(out, row_of(rows, run), sums)


@compiled
def allocate(runs: Runs, values: Array, own: Array, other: Array, count: int, out: Array, width: Width) -> None:
    if count == _POSITIVE:
        _allocate_positive(runs, own, other, out, width)
        return
    first, last, starts, rows, columns = runs
    tiny, weights = np.finfo(own.dtype).tiny, np.empty(_RING, own.dtype)
    for run in range(first, last):
        mine, sums, begin, end = load_own(own, rows, run, width), zeros(own, width), starts[run], starts[run + 1]
        for pair in range(begin, end + _LAG):
            if pair < end:
                fetch_ahead(other, columns, pair, width)
                rate = dot(mine, load(other, columns[pair], width)) + tiny
                weights[pair % _RING] = (values[pair] if count == _VALUE else np.float32(1)) / rate
            if pair >= begin + _LAG:
                sums = plus_scaled(sums, weights[(pair - _LAG) % _RING], load(other, columns[pair - _LAG], width))
        _add_to_row(out, rows, run, times(mine, sums), width)


@compiled
def _allocate_positive(runs: Runs, own: Array, other: Array, out: Array, width: Width) -> None:
    """These weights cost more than a division, so those of a batch of pairs are worked out together, in vectors."""
    first, last, starts, rows, columns = runs
    tiny, batch_rates, weights = np.finfo(own.dtype).tiny, np.ones(_BATCH, own.dtype), np.empty(_BATCH, own.dtype)
    for run in range(first, last):
        mine, sums = load_own(own, rows, run, width), zeros(own, width)
        for begin in range(starts[run], starts[run + 1], np.uint64(_BATCH)):
            end = min(begin + np.uint64(_BATCH), starts[run + 1])
            for pair in range(begin, end):
                fetch_ahead(other, columns, pair, width)
                batch_rates[pair - begin] = dot(mine, load(other, columns[pair], width)) + tiny
            for at in range(len(weights)):
                weights[at] = inverse_of_any_event(batch_rates[at])
            for pair in range(begin, end):
                sums = plus_scaled(sums, weights[pair - begin], load(other, columns[pair], width))
        _add_to_row(out, rows, run, times(mine, sums), width)


@compiled
def sum_over(runs: Runs, weights: Array, other: Array, out: Array, width: Width) -> None:
    first, last, starts, rows, columns = runs
    for run in range(first, last):
        sums = zeros(other, width)
        for pair in range(starts[run], starts[run + 1]):
            fetch_ahead(other, columns, pair, width)
            weight = weights[pair] if len(weights) else np.float32(1)
            sums = plus_scaled(sums, weight, load(other, columns[pair], width))
        _add_to_row(out, rows, run, sums, width)


@compiled
def rates(runs: Runs, own: Array, other: Array, width: Width) -> Array:
    first, last, starts, rows, columns = runs
    out, before = np.empty(starts[last] - starts[first], np.float64), starts[first]
    for run in range(first, last):
        mine = load_own(own, rows, run, width)
        for pair in range(starts[run], starts[run + 1]):
            fetch_ahead(other, columns, pair, width)
            out[pair - before] = dot(mine, load(other, columns[pair], width))
    return out
