"""Passes over stored pairs that each lie in one of a few ordered levels.

A pair of level c > 0 has n ~ Poisson(z) events there, at least one, for z = own_row × other_column × hazard_c.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zipfact.inference.kernels import randomness
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.jit import compiled
from zipfact.inference.kernels.loops import row_of
from zipfact.inference.kernels.pairs import Pairs, Runs
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.kernels.scalar import inverse_of_any_event, log
from zipfact.models.core.namespace import Array

_TINY = 1e-30


class Levelled(NamedTuple):
    """`other` and `by_level` have two columns: a term of z, and one of the reach."""

    pairs: Pairs
    levels: Array  # (n_pairs,), uint8
    own: Array  # (n_rows,), a term of z
    other: Array  # (n_columns, 2)
    by_level: Array  # (n_levels, 2)


class LevelSums(NamedTuple):
    events: Array  # Σ n over each row's pairs, (n_rows,)
    reach: Array  # Σ other[column, 1] × by_level[c, 1] over each row's pairs, (n_rows,)
    level_events: Array  # Σ n over each level's pairs, (n_levels,)
    level_reach: Array  # Σ other[column, 1] over a row's pairs of a level, (n_rows, n_levels)


def level_sums(kernels: Kernels, given: Levelled, with_levels: bool) -> LevelSums:
    """The last two sums may be empty unless `with_levels`."""
    pairs, levels, _, other, by_level = given
    n_rows, n_levels = pairs.n_rows, len(by_level)
    if not isinstance(kernels, CompiledKernels):
        rates, reach = _plain_terms(given)
        events = kernels.positive_counts(rates) * (levels > 0)
        by_row = (np.bincount(pairs.rows, one, n_rows) for one in (events, reach))
        level_reach = kernels.sum_by_group(pairs, other[pairs.columns, 1], levels, n_levels)
        return LevelSums(next(by_row), next(by_row), np.bincount(levels, events, n_levels), level_reach)
    own, other, by_level = map(kernels.dense, given[2:])
    arrays = levels, own, other, by_level
    events, reach = np.zeros((2, n_rows))
    level_reach = kernels.empty((n_rows * with_levels, n_levels))
    level_reach.fill(0)

    def of_block(block: tuple[int, int], counted: Any) -> Array:
        runs = pairs.runs(*block)
        return _add_events(runs, levels, counted(_rates(runs, *arrays, reach, level_reach)), events, level_reach.shape)

    level_events = np.zeros(n_levels)
    for tile in pairs.tiles:
        counters: list[Any] = [_expected_events] * len(tile)
        if isinstance(kernels, DrawingKernels):
            counters = [partial(randomness.positive_counts, rng=rng) for rng in kernels.streams(len(tile))]
        level_events += sum(kernels.each(of_block, list(zip(tile, counters, strict=True))))
    return LevelSums(events, reach, level_events, level_reach)


def level_terms(kernels: Kernels, given: Levelled) -> tuple[float, Array]:
    """Σ log(e^z − 1) over the pairs above level 0, and each row's reach."""
    pairs, levels = given[:2]
    if not isinstance(kernels, CompiledKernels):
        rates, reach = _plain_terms(given)
        return float(_plain_logs(None, rates[levels > 0]).sum()), np.bincount(pairs.rows, reach, pairs.n_rows)
    own, other, by_level = map(kernels.dense, given[2:])
    arrays, reach, unwanted = (levels, own, other, by_level), np.zeros(pairs.n_rows), kernels.empty((0, 1))

    def of_block(first: int, last: int) -> float:
        rates = _rates(pairs.runs(first, last), *arrays, reach, unwanted)
        return float(_logs(levels[pairs.starts[first] : pairs.starts[last]], rates).sum())

    return sum(sum(kernels.each(of_block, tile)) for tile in pairs.tiles), reach


def presence_terms(kernels: Kernels, pairs: Pairs, own: Array, other: Array) -> float:
    """Σ log(e^z − 1) for z = own_row·other_column, over pairs whose values are all above 0."""
    return float(kernels.sum_terms(pairs, own, other, _logs if isinstance(kernels, CompiledKernels) else _plain_logs))


def _plain_terms(given: Levelled) -> tuple[Array, Array]:
    pairs, levels, own, other, by_level = given
    rates, reach = (other[pairs.columns] * by_level[levels]).T
    return own[pairs.rows] * rates + _TINY, reach


def _plain_logs(_: Array, rates: Array) -> Array:
    return rates + np.log(-np.expm1(-rates))


@compiled
def _logs(wanted: Array, rates: Array) -> Array:
    out = np.empty(len(rates))
    for at in range(len(rates)):
        out[at] = (rates[at] - log(inverse_of_any_event(rates[at] + rates.dtype.type(_TINY)))) * (wanted[at] > 0)
    return out


@compiled
def _rates(
    runs: Runs, levels: Array, own: Array, other: Array, by_level: Array, reach: Array, level_reach: Array
) -> Array:
    """z for each pair. It adds to the two reaches along the way."""
    first, last, starts, rows, columns = runs
    out, before, tiny = np.empty(starts[last] - starts[first], own.dtype), starts[first], own.dtype.type(_TINY)
    for run in range(first, last):
        row, total = np.uint64(row_of(rows, run)), own.dtype.type(0)
        mine = own[row]
        for pair in range(starts[run], starts[run + 1]):
            column, level = columns[pair], levels[pair]
            out[pair - before] = mine * other[column, 0] * by_level[level, 0] + tiny
            total += other[column, 1] * by_level[level, 1]
            if len(level_reach):
                level_reach[row, level] += other[column, 1]
        reach[row] += total
    return out


@compiled
def _expected_events(rates: Array) -> Array:
    for at in range(len(rates)):
        rates[at] *= inverse_of_any_event(rates[at])
    return rates


@compiled
def _add_events(runs: Runs, levels: Array, counts: Array, events: Array, wanted: tuple[int, int]) -> Array:
    """Add to each row's events. Return each level's, unless the shape `wanted` has no rows."""
    first, last, starts, rows, _ = runs
    by_level, before = np.zeros(wanted[1]), starts[first]
    for run in range(first, last):
        total = counts.dtype.type(0)
        for pair in range(starts[run], starts[run + 1]):
            total += counts[pair - before] * (levels[pair] > 0)
        events[row_of(rows, run)] += total
    for at in range(len(counts) if wanted[0] else 0):
        by_level[levels[before + np.uint64(at)]] += counts[at]
    by_level[0] = 0
    return by_level
