"""Compiled loops that keep the best columns of each row of a table of scores, seen one tile at a time.

A row's best so far are a heap with the worst at its root. Of two equal scores the later column is the worse.
"""

import math

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.models.core.namespace import Array

# Few scores beat the worst of the best, so they are tested this many at once.
_RUN = np.uint64(32)
# Below this, the series of (1 − e^−x) / x to the power 6 is right to 3e-14. Its terms are listed from the highest.
_SMALL_RATE = 0.05
_SERIES = tuple((-1) ** power / math.factorial(power + 1) for power in range(6, -1, -1))
_LONG_RUN = 128  # of rates, which most often has no large one


@compiled
def weigh(scores: Array, weights: Array, group: Array) -> None:
    """scores[u, i] *= weights[u, group[i]]."""
    for row in range(len(scores)):
        own, by_group = scores[row], weights[row]
        for at in range(len(own)):
            own[at] *= by_group[group[at]]


@compiled
def weigh_by_match(scores: Array, row_key: Array, column_key: Array, same: Array, different: Array) -> None:
    """scores[u, i] *= same[i] if row_key[u] == column_key[i] else different[i]."""
    for row in range(len(scores)):
        own, key = scores[row], row_key[row]
        for at in range(len(own)):
            # Reading both first leaves no branch in the loop.
            if_same, if_different = same[at], different[at]
            own[at] *= if_same if column_key[at] == key else if_different


@compiled
def weigh_by_presence(scores: Array, offset: float, rates: Array) -> None:
    """scores = (offset + scores) (1 − e^−rates), on flat arrays. expm1 does not vectorise, and few rates need it."""
    real = scores.dtype.type  # float64 constants would halve the entries in a register
    for first in range(0, len(scores), _LONG_RUN):
        own, own_rates, n_large = scores[first : first + _LONG_RUN], rates[first : first + _LONG_RUN], np.int32(0)
        for at in range(len(own)):
            rate, series = real(own_rates[at]), real(0)
            for term in _SERIES:
                series = series * rate + real(term)
            own[at] = (real(offset) + own[at]) * (series * rate if rate < real(_SMALL_RATE) else real(1))
            n_large = np.int32(n_large + (rate >= real(_SMALL_RATE)))
        for at in range(len(own) if n_large else 0):
            if real(own_rates[at]) >= real(_SMALL_RATE):
                own[at] *= -math.expm1(-own_rates[at])


@inlined
def _replace_worst(scores: Array, columns: Array, size: int, score: float, column: int) -> None:
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            child += _is_worse(scores[child + 1], columns[child + 1], scores[child], columns[child])
        if not _is_worse(scores[child], columns[child], score, column):
            break
        scores[at], columns[at] = scores[child], columns[child]
        at = child
    scores[at], columns[at] = score, column


@inlined
def _is_worse(score: float, column: int, other_score: float, other_column: int) -> bool:
    return (score < other_score) | ((score == other_score) & (column > other_column))


@compiled
def offer(
    scores: Array, columns: Array, cursors: Array, ends: Array, barred: Array, best_scores: Array, best_columns: Array
) -> None:
    """Add a tile to the heaps. Tiles must come in the order of their columns.

    Args:
        scores, columns: shapes (n_rows, n_columns) and (n_columns,), the columns ascending.
        cursors, ends: a row may not take barred[cursors[row] : ends[row]], which ascend. The cursors move on.
        best_scores, best_columns: the heaps, shape (n_rows, n), at first all −inf and −1.
    """
    width, n = np.uint64(len(columns)), best_scores.shape[1]
    for row in range(len(scores)):
        own, kept_scores, kept_columns = scores[row], best_scores[row], best_columns[row]
        least, cursor, end = kept_scores[0], cursors[row], ends[row]
        for first in range(np.uint64(0), width, _RUN):
            start = np.uint64(first)
            if start + _RUN <= width:
                any_better = False
                for step in range(_RUN):
                    any_better |= own[start + np.uint64(step)] > least
                if not any_better:
                    continue
            for at in range(start, min(start + _RUN, width)):
                if own[at] > least:
                    while cursor < end and barred[cursor] < columns[at]:
                        cursor += 1
                    if cursor == end or barred[cursor] != columns[at]:
                        _replace_worst(kept_scores, kept_columns, n, own[at], columns[at])
                        least = kept_scores[0]
        cursors[row] = cursor


@compiled
def sort_heaps(best_scores: Array, best_columns: Array) -> None:
    """Put each row's best first."""
    for row in range(len(best_scores)):
        scores, columns = best_scores[row], best_columns[row]
        for last in range(len(scores) - 1, 0, -1):
            score, column = scores[last], columns[last]
            scores[last], columns[last] = scores[0], columns[0]
            _replace_worst(scores, columns, last, score, column)
