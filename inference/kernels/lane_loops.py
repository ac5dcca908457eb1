"""The passes over stored pairs, compiled for one K so that a row stays in registers. `loops` has their plain forms."""

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.lanes import Width, dot, load, plus_scaled, prefetch, store, times, zeros
from zipfact.inference.kernels.reference import Count
from zipfact.inference.kernels.scalar import inverse_of_any_event
from zipfact.models.namespace import Array

_AHEAD = np.uint64(24)  # pairs between asking for a column's row and using it
# A weight takes some 50 cycles, so it is worked out this many pairs before it is used, and waits in a ring.
_LAG, _RING = np.uint64(8), np.uint64(16)
_RUN = 32
_VALUE, _POSITIVE = int(Count.VALUE), int(Count.POSITIVE)


@inlined
def fetch_ahead(other: Array, columns: Array, pair: Array, width: Width) -> None:
    prefetch(other, columns[min(pair + _AHEAD, np.uint64(len(columns) - 1))], width)


@compiled
def allocate(
    first: int,
    last: int,
    starts: Array,
    columns: Array,
    values: Array,
    own: Array,
    other: Array,
    count: int,
    out: Array,
    width: Width,
) -> None:
    if count == _POSITIVE:
        _allocate_positive(first, last, starts, columns, own, other, out, width)
        return
    tiny, weights = np.finfo(own.dtype).tiny, np.empty(_RING, own.dtype)
    for row in range(first, last):
        mine, sums, begin, end = load(own, row, width), zeros(own, width), starts[row], starts[row + 1]
        for pair in range(begin, end + _LAG):
            if pair < end:
                fetch_ahead(other, columns, pair, width)
                rate = dot(mine, load(other, columns[pair], width)) + tiny
                weights[pair % _RING] = (values[pair] if count == _VALUE else np.float32(1)) / rate
            if pair >= begin + _LAG:
                sums = plus_scaled(sums, weights[(pair - _LAG) % _RING], load(other, columns[pair - _LAG], width))
        store(out, row, times(mine, sums))


@compiled
def _allocate_positive(
    first: int, last: int, starts: Array, columns: Array, own: Array, other: Array, out: Array, width: Width
) -> None:
    """These weights cost more than a division, so those of a run of pairs are worked out together, in vectors."""
    tiny, run_rates, weights = np.finfo(own.dtype).tiny, np.ones(_RUN, own.dtype), np.empty(_RUN, own.dtype)
    for row in range(first, last):
        mine, sums = load(own, row, width), zeros(own, width)
        for begin in range(starts[row], starts[row + 1], np.uint64(_RUN)):
            end = min(begin + np.uint64(_RUN), starts[row + 1])
            for pair in range(begin, end):
                fetch_ahead(other, columns, pair, width)
                run_rates[pair - begin] = dot(mine, load(other, columns[pair], width)) + tiny
            for at in range(len(weights)):
                weights[at] = inverse_of_any_event(run_rates[at])
            for pair in range(begin, end):
                sums = plus_scaled(sums, weights[pair - begin], load(other, columns[pair], width))
        store(out, row, times(mine, sums))


@compiled
def sum_over(
    first: int, last: int, starts: Array, columns: Array, weights: Array, other: Array, out: Array, width: Width
) -> None:
    for row in range(first, last):
        sums = zeros(other, width)
        for pair in range(starts[row], starts[row + 1]):
            fetch_ahead(other, columns, pair, width)
            sums = plus_scaled(
                sums, weights[pair] if len(weights) else np.float32(1), load(other, columns[pair], width)
            )
        store(out, row, sums)


@compiled
def rates(first: int, last: int, starts: Array, columns: Array, own: Array, other: Array, width: Width) -> Array:
    out, before = np.empty(starts[last] - starts[first], np.float64), starts[first]
    for row in range(first, last):
        mine = load(own, row, width)
        for pair in range(starts[row], starts[row + 1]):
            fetch_ahead(other, columns, pair, width)
            out[pair - before] = dot(mine, load(other, columns[pair], width))
    return out
