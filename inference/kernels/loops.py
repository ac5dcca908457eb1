"""Compiled loops for any K. A pass covers the rows from `first` up to `last`, and writes to no others."""

import math

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.reference import Count
from zipfact.inference.kernels.scalar import digamma_and_log_gamma, exp, exp_digamma_32, inverse_of_any_event, log
from zipfact.models.namespace import Array

_TINY = np.finfo(float).tiny
_VALUE, _ONE = int(Count.VALUE), int(Count.ONE)


@inlined
def _weight(count: int, value: Array, rate: Array) -> Array:
    if count == _VALUE:
        return value / rate
    if count == _ONE:
        return np.float32(1) / rate
    return inverse_of_any_event(rate)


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
) -> None:
    sums = np.empty(own.shape[1], own.dtype)
    for row in range(first, last):
        sums[:] = 0
        for pair in range(starts[row], starts[row + 1]):
            column, rate = columns[pair], np.finfo(own.dtype).tiny
            for k in range(len(sums)):
                rate += own[row, k] * other[column, k]
            weight = _weight(count, values[pair], rate)
            for k in range(len(sums)):
                sums[k] += weight * other[column, k]
        for k in range(len(sums)):
            out[row, k] = own[row, k] * sums[k]


@compiled
def sum_over(first: int, last: int, starts: Array, columns: Array, weights: Array, other: Array, out: Array) -> None:
    """With no weights, each is 1."""
    for row in range(first, last):
        out[row] = 0
        for pair in range(starts[row], starts[row + 1]):
            column, weight = columns[pair], weights[pair] if len(weights) else np.float32(1)
            for k in range(other.shape[1]):
                out[row, k] += weight * other[column, k]


@compiled
def rates(first: int, last: int, starts: Array, columns: Array, own: Array, other: Array) -> Array:
    out = np.empty(starts[last] - starts[first], np.float64)
    for row in range(first, last):
        for pair in range(starts[row], starts[row + 1]):
            column, rate = columns[pair], own.dtype.type(0)
            for k in range(own.shape[1]):
                rate += own[row, k] * other[column, k]
            out[pair - starts[first]] = rate
    return out


@compiled
def sum_by_group(first: int, last: int, starts: Array, weights: Array, group: Array, out: Array) -> None:
    for row in range(first, last):
        for pair in range(starts[row], starts[row + 1]):
            out[row, group[pair]] += weights[pair]


@compiled
def weighted_logs(weights: Array, rates: Array) -> float:
    """Σ weight × log rate. A rate that is not finite makes it NaN."""
    total = 0.0
    for at in range(len(rates)):
        total += weights[at] * (log(rates[at] + _TINY) + 0 * rates[at])
    return total


@compiled
def column_totals(array: Array, weights: Array) -> Array:
    """With no weights, each is 1."""
    totals = np.zeros(array.shape[1])
    for row in range(array.shape[0]):
        weight = weights[row] if len(weights) else np.float32(1)
        for k in range(array.shape[1]):
            totals[k] += weight * array[row, k]
    return totals


@compiled
def gamma_moments(shape: Array, rate: Array, mean: Array, geometric_mean: Array) -> None:
    """All four are flat."""
    for at in range(len(shape)):
        mean[at] = shape[at] / rate[at]
        geometric_mean[at] = exp(digamma_and_log_gamma(shape[at])[0]) / rate[at]


@compiled
def gamma_moments_32(shape: Array, rate: Array, mean: Array, geometric_mean: Array) -> None:
    for at in range(len(shape)):
        mean[at] = shape[at] / rate[at]
        geometric_mean[at] = exp_digamma_32(shape[at]) / rate[at]


@compiled
def overshot_rate(shape: Array, rate: Array, before: Array, share: Array, out: Array) -> None:
    """The arrays are flat."""
    one = np.float32(1)
    for at in range(len(out)):
        gap = before[at] * rate[at] / shape[at] - one
        stretch = one + share * min(abs(gap), one)
        out[at] = rate[at] * (one / stretch if gap < 0 else stretch)


@compiled
def gamma_divergence(shape: Array, rate: Array, prior_shape: float, prior_rate: Array) -> float:
    """The arrays are flat."""
    total = 0.0
    for at in range(len(shape)):
        own_shape, ratio = np.float64(shape[at]), np.float64(prior_rate[at]) / np.float64(rate[at])
        digamma, log_gamma = digamma_and_log_gamma(own_shape)
        total += (own_shape - prior_shape) * digamma - log_gamma - prior_shape * log(ratio) + own_shape * (ratio - 1)
    return total + len(shape) * math.lgamma(prior_shape)
