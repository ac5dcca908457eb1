"""Compiled loops that split each count over the factors at random."""

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.lane_loops import fetch_ahead, load_own
from zipfact.inference.kernels.lanes import (
    REGISTER_BYTES,
    Width,
    load,
    plus_below,
    store,
    sums_across,
    sums_down,
    zeros,
)
from zipfact.inference.kernels.loops import row_of
from zipfact.inference.kernels.pairs import Runs
from zipfact.inference.kernels.randomness import narrow_uniforms
from zipfact.models.core.namespace import Array

LANES = REGISTER_BYTES // 4  # of float32 in a register
_REGISTER, _BATCH, _ONE = (0,) * LANES, 32, np.uint64(1)
# Up to this count, placing each unit by itself is quicker than one binomial per column.
_FEW, _FEW_IN_LANES = 16, 128
# Shares below the first are dropped, so that no product is subnormal. That could show in a sum below the second.
_MIN_SHARE, _MIN_TOTAL = 1e-18, np.float32(1e-9)


@compiled
def split(runs: Runs, units: Array, own: Array, other: Array, out: Array, rng: np.random.Generator) -> None:
    """`units` has the count of each pair."""
    first, last, starts, rows, columns = runs
    running = np.empty(own.shape[1])
    for run in range(first, last):
        row = row_of(rows, run)
        if run < len(out):  # a row's first run starts its sum
            out[row] = 0
        for pair in range(starts[run], starts[run + 1]):
            _split_one(int(units[pair]), own[row], other[columns[pair]], running, out[row], rng)


@compiled
def shares(factors: Array, out: Array) -> None:
    """Each row over its sum, which does not change how a count splits. `out` is float32, and its rest becomes 0."""
    out[:] = 0
    for row in range(len(factors)):
        total = 0.0
        for k in range(factors.shape[1]):
            total += factors[row, k]
        scale = 1 / total
        for k in range(factors.shape[1]):
            share = factors[row, k] * scale
            out[row, k] = 0 if share < _MIN_SHARE else share


@compiled
def split_in_lanes(
    runs: Runs,
    units: Array,
    factors: tuple[Array, Array],
    both_shares: tuple[Array, Array],
    out: Array,
    seeds: Array,
    rng: np.random.Generator,
    width: Width,
) -> None:
    """As `split`. `seeds` are for `narrow_uniforms`.

    A unit falls at a uniform point of the running sums of own ∘ other, which go down the last lane, then down the one
    before. Only a row's totals are wanted, so the factor is never looked up: it is enough to count the points below
    each sum. Each stage has a loop of its own over a batch of pairs, so that none waits for the one before.
    """
    first, last, starts, rows, columns = runs
    (own, other), used, needed = both_shares, np.uint64(0), 0
    for pair in range(starts[first], starts[last]):
        needed += int(np.int32(units[pair] if units[pair] <= _FEW_IN_LANES else 0))
    points = narrow_uniforms(seeds, needed)
    down, across = np.empty((_BATCH, len(width)), np.float32), np.empty((_BATCH, LANES), np.float32)
    registers, depth = down.reshape(-1, LANES), np.uint64(len(width) // LANES)
    owners = np.empty(_BATCH * _FEW_IN_LANES + LANES, np.uint8)  # of each unit, its pair's place in the batch
    left = np.empty(starts[last] - starts[first], np.uint64)  # pairs that do not suit the lanes
    running, below = np.empty(out.shape[1]), np.empty((1, len(width)), np.int32)
    order = np.array([k for lane in range(LANES - 1, -1, -1) for k in range(lane, out.shape[1], LANES)], np.uint32)
    for run in range(first, last):
        row, earlier, n_left = row_of(rows, run), used, 0
        store(below, 0, zeros(below, width))
        for begin in range(starts[run], starts[run + 1], np.uint64(_BATCH)):
            size, mine = min(np.uint64(_BATCH), starts[run + 1] - begin), load_own(own, rows, run, width)
            for at in range(size):
                fetch_ahead(other, columns, begin + at, width)
                store(down, at, sums_down(mine, load(other, columns[begin + at], width)))
            for at in range(size):
                store(across, at, sums_across(load(registers, at * depth + depth - _ONE, _REGISTER)))
            n_units = np.uint64(0)
            for at in range(size):
                if units[begin + at] <= _FEW_IN_LANES and across[at, LANES - 1] > _MIN_TOTAL:
                    n_units = _repeat(owners, n_units, at, np.uint64(np.int32(units[begin + at])))
                else:
                    left[n_left], n_left = begin + at, n_left + 1
            counts = load(below, 0, width)
            for unit in range(n_units):
                owner = np.uint64(owners[unit])
                marks, ends = load(down, owner, width), load(across, owner, _REGISTER)
                counts = plus_below(counts, marks, ends, points[used + unit], across[owner, LANES - 1])
            store(below, 0, counts)
            used += n_units
        _add_differences(below, order, np.int32(used - earlier), out, row, run < len(out))
        for at in range(n_left):
            _split_one(int(units[left[at]]), factors[0][row], factors[1][columns[left[at]]], running, out[row], rng)


@inlined
def _repeat(out: Array, place: Array, value: Array, times: Array) -> Array:
    """Return the place after. The first few are written whether wanted or not, which spares a branch."""
    for at in range(LANES):
        out[place + np.uint64(at)] = value
    for at in range(np.uint64(LANES), times):
        out[place + at] = value
    return place + times


@inlined
def _add_differences(below: Array, order: Array, units: Array, out: Array, row: int, is_first: bool) -> None:
    placed = np.int32(0)
    for at in range(len(order)):
        # Rounding can leave a running sum just below the one before, or the last below the total.
        k = order[at]
        through = max(below[0, k], placed) if at < len(order) - 1 else units
        out[row, k], placed = (0.0 if is_first else out[row, k]) + np.int32(through - placed), through


@inlined
def _split_one(units: int, own: Array, other: Array, running: Array, out: Array, rng: np.random.Generator) -> None:
    """The arrays have shape (K,), and `running` is room to work in."""
    rate = 0.0
    for k in range(len(own)):
        rate += own[k] * other[k]
        running[k] = rate
    if units <= _FEW:
        for _ in range(units):
            point, chosen = rng.random() * rate, 0
            for k in range(len(own) - 1):
                chosen += running[k] <= point
            out[chosen] += 1
        return
    for k in range(len(own) - 1, 0, -1):
        taken = rng.binomial(units, min(own[k] * other[k] / running[k], 1.0) if running[k] > 0 else 0.0)
        out[k] += taken
        units -= taken
    out[0] += units
