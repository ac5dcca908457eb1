"""The passes over stored pairs, compiled for one K so that a row stays in registers. `loops` has their plain forms."""

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.lanes import Width, dot, four_dots, load, plus_scaled, prefetch, store, times, zeros
from zipfact.inference.kernels.loops import row_of
from zipfact.inference.kernels.pairs import Runs
from zipfact.inference.kernels.scalar import inverse_of_any_event
from zipfact.models.core.namespace import Array

_AHEAD = np.uint64(16)  # pairs between asking for a column's row and using it
_RUNS_AHEAD = 3
_BATCH = 32
_ONE, _TWO, _THREE, _FOUR = map(np.uint64, range(1, 5))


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


@inlined
def _fill_rates(mine: Array, other: Array, columns: Array, begin: Array, end: Array, out: Array, width: Width) -> None:
    """Of the pairs from `begin`, into `out` of shape (n, 4). The last row may hold some from beyond `end`."""
    final = np.uint64(len(columns) - 1)
    for four in range((end - begin + _THREE) // _FOUR):
        first = begin + four * _FOUR
        if first + _AHEAD + _THREE <= final:
            for at in range(_FOUR):
                prefetch(other, columns[first + _AHEAD + at], width)
        others = (
            load(other, columns[first], width),
            load(other, columns[min(first + _ONE, final)], width),
            load(other, columns[min(first + _TWO, final)], width),
            load(other, columns[min(first + _THREE, final)], width),
        )
        store(out, four, four_dots(mine, others))


@compiled
def allocate(runs: Runs, counts: Array, own: Array, other: Array, tiny: Array, out: Array, width: Width) -> None:
    """A batch's rates are all worked out before any is used, so that no pair waits for its own."""
    first, last, starts, rows, columns = runs
    fours = np.empty((_BATCH // 4, 4), own.dtype)
    batch = fours.reshape(_BATCH)
    batch[:] = 1
    for run in range(first, last):
        sums, begin = zeros(own, width), starts[run]
        while begin < starts[run + 1]:
            end = min(begin + np.uint64(_BATCH), starts[run + 1])
            _fill_rates(load(own, row_of(rows, run), width), other, columns, begin, end, fours, width)
            if counts is None:  # these weights cost more than a division, so they have a loop that vectorises
                for at in range(len(batch)):
                    batch[at] = inverse_of_any_event(batch[at] + tiny)
            for pair in range(begin, end):
                weight = batch[pair - begin]
                if counts is not None:
                    weight = (counts[pair] if len(counts) else np.float32(1)) / (weight + tiny)
                sums = plus_scaled(sums, weight, load(other, columns[pair], width))
            begin = end
        _add_to_row(out, rows, run, times(load_own(own, rows, run, width), sums), width)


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


@compiled
def copy_rows(array: Array, out: Array, width: Width) -> None:
    for row in range(len(array)):
        store(out, row, load(array, row, width))
