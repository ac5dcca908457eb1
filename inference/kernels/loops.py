"""The compiled loops. Each covers the rows from `first` up to `last` and writes only to those rows of `out`.

Numba compiles a loop once for each length of the tuple `width`, making K a constant. An empty one leaves K open.
"""

import math

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.reference import Count
from zipfact.inference.kernels.scalar import digamma_and_log_gamma, exp, log
from zipfact.models.namespace import Array

Width = tuple[int, ...]
_VALUE, _ONE = int(Count.VALUE), int(Count.ONE)


@inlined
def _weight(count: int, value: Array, rate: Array) -> Array:
    if count == _VALUE:
        return value / rate
    if count == _ONE:
        return np.float32(1) / rate
    return np.float32(-1) / math.expm1(-rate)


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
    width: Width,
    out: Array,
) -> None:
    n_factors = len(width) or own.shape[1]
    tiny = np.finfo(own.dtype).tiny
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    mine, sums = np.empty(n_factors, own.dtype), np.empty(n_factors, own.dtype)
    for row in range(first, last):
        for k in range(n_factors):
            mine[k], sums[k] = own[row, k], 0
        pair, end = starts[row], starts[row + 1]
        # Four pairs in flight hide the wait for memory and for each sum and division.
        while pair + four <= end:
            a, b, c, d = columns[pair], columns[pair + one], columns[pair + two], columns[pair + three]
            rate_a = rate_b = rate_c = rate_d = tiny
            for k in range(n_factors):
                rate_a += mine[k] * other[a, k]
                rate_b += mine[k] * other[b, k]
                rate_c += mine[k] * other[c, k]
                rate_d += mine[k] * other[d, k]
            weight_a = _weight(count, values[pair], rate_a)
            weight_b = _weight(count, values[pair + one], rate_b)
            weight_c = _weight(count, values[pair + two], rate_c)
            weight_d = _weight(count, values[pair + three], rate_d)
            for k in range(n_factors):
                sums[k] += (
                    weight_a * other[a, k] + weight_b * other[b, k] + weight_c * other[c, k] + weight_d * other[d, k]
                )
            pair += four
        while pair < end:
            a, rate_a = columns[pair], tiny
            for k in range(n_factors):
                rate_a += mine[k] * other[a, k]
            weight_a = _weight(count, values[pair], rate_a)
            for k in range(n_factors):
                sums[k] += weight_a * other[a, k]
            pair += one
        for k in range(n_factors):
            out[row, k] = mine[k] * sums[k]


@compiled
def sum_over(
    first: int, last: int, starts: Array, columns: Array, weights: Array, other: Array, width: Width, out: Array
) -> None:
    """With no weights, each is 1."""
    n_factors = len(width) or other.shape[1]
    sums = np.empty(n_factors, other.dtype)
    for row in range(first, last):
        sums[:] = 0
        for pair in range(starts[row], starts[row + 1]):
            column, weight = columns[pair], weights[pair] if len(weights) else np.float32(1)
            for k in range(n_factors):
                sums[k] += weight * other[column, k]
        for k in range(n_factors):
            out[row, k] = sums[k]


@compiled
def rates(first: int, last: int, starts: Array, columns: Array, own: Array, other: Array, width: Width) -> Array:
    n_factors = len(width) or own.shape[1]
    out = np.empty(starts[last] - starts[first], np.float64)
    for row in range(first, last):
        for pair in range(starts[row], starts[row + 1]):
            column, rate = columns[pair], own.dtype.type(0)
            for k in range(n_factors):
                rate += own[row, k] * other[column, k]
            out[pair - starts[first]] = rate
    return out


@compiled
def column_totals(array: Array) -> Array:
    totals = np.zeros(array.shape[1])
    for row in range(array.shape[0]):
        for k in range(array.shape[1]):
            totals[k] += array[row, k]
    return totals


@compiled
def gamma_moments(shape: Array, rate: Array, mean: Array, geometric_mean: Array) -> None:
    """All four are flat."""
    for at in range(len(shape)):
        mean[at] = shape[at] / rate[at]
        geometric_mean[at] = exp(digamma_and_log_gamma(np.float64(shape[at]))[0]) / rate[at]


@compiled
def gamma_divergence(shape: Array, rate: Array, prior_shape: float, prior_rate: Array) -> float:
    """The arrays are flat."""
    total = 0.0
    for at in range(len(shape)):
        own_shape, ratio = np.float64(shape[at]), np.float64(prior_rate[at]) / np.float64(rate[at])
        digamma, log_gamma = digamma_and_log_gamma(own_shape)
        total += (own_shape - prior_shape) * digamma - log_gamma - prior_shape * log(ratio) + own_shape * (ratio - 1)
    return total + len(shape) * math.lgamma(prior_shape)
