"""Compiled loops over the rows of dense arrays: sums, and the moments and divergences of Gamma factors."""

import math

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.scalar import digamma_and_log_gamma, exp_digamma, log
from zipfact.models.core.namespace import Array

_ONE = np.float32(1)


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
def row_totals(array: Array, out: Array) -> None:
    for row in range(array.shape[0]):
        total = array.dtype.type(0)
        for k in range(array.shape[1]):
            total += array[row, k]
        out[row] = total


@inlined
def _within(array: Array, row: int) -> int:
    """An array of one row serves for all."""
    return min(row, len(array) - 1)


@compiled
def add(first: int, last: int, by_row: Array, array: Array, out: Array) -> None:
    for row in range(first, last):
        number, there = by_row[_within(by_row, row), 0], _within(array, row)
        for k in range(out.shape[1]):
            out[row, k] = number + array[there, k]


@compiled
def add_scaled(number: Array, first: int, last: int, array: Array, by_row: Array, other: Array, out: Array) -> None:
    for row in range(first, last):
        scale, there = by_row[_within(by_row, row), 0], _within(other, row)
        for k in range(out.shape[1]):
            out[row, k] = number + array[row, k] + scale * other[there, k]


@compiled
def join_scaled(first: int, last: int, by_row: Array, left: Array, right: Array, out: Array) -> None:
    for row in range(first, last):
        scale = by_row[_within(by_row, row), 0]
        for k in range(left.shape[1]):
            out[row, k] = scale * left[row, k]
        for k in range(right.shape[1]):
            out[row, np.uint64(left.shape[1] + k)] = right[row, k]


@inlined
def _moments(shape: Array, rate: Array) -> tuple[Array, Array]:
    """A resumed fit works them out anew from its parameters, so every loop must round them alike."""
    return shape / rate, exp_digamma(shape) / rate


@compiled
def gamma_moments(shape: Array, rate: Array, mean: Array, geometric_mean: Array) -> None:
    """All four are flat."""
    for at in range(len(shape)):
        mean[at], geometric_mean[at] = _moments(shape[at], rate[at])


@compiled
def overshot_moments(
    share: Array,
    softening: Array,
    lead: Array,
    before: Array,
    shape: Array,
    rate: Array,
    mean: Array,
    geometric_mean: Array,
) -> None:
    """Change the rate in place. The arrays are flat."""
    for at in range(len(rate)):
        gap = before[at] * rate[at] / shape[at] - _ONE
        stretch, push = _ONE + share * min(abs(gap), _ONE), _ONE + lead * min(abs(gap), _ONE)
        rate[at] *= _ONE / stretch if gap < 0 else stretch
        mean[at] = shape[at] / rate[at]
        geometric_mean[at] = _moments(shape[at] + softening, rate[at] * (_ONE if gap < 0 else push))[1]
        geometric_mean[at] *= push if gap < 0 else _ONE


@compiled
def gamma_divergence(shape: Array, rate: Array, prior_shape: float, prior_rate: Array) -> float:
    """The arrays are flat."""
    total = 0.0
    for at in range(len(shape)):
        own_shape, ratio = np.float64(shape[at]), np.float64(prior_rate[at]) / np.float64(rate[at])
        digamma, log_gamma = digamma_and_log_gamma(own_shape)
        total += (own_shape - prior_shape) * digamma - log_gamma - prior_shape * log(ratio) + own_shape * (ratio - 1)
    return total + len(shape) * math.lgamma(prior_shape)


@compiled
def gamma_log_kernel(power: float, values: Array, rate: Array) -> float:
    """Σ (power × log value − rate × value). The arrays are flat."""
    total = 0.0
    for at in range(len(values)):
        total += power * log(values[at]) - rate[at] * values[at]
    return total


@compiled
def add_to_moments(values: Array, number: int, mean: Array, variance: Array) -> None:
    """Welford's step in place, for the draw of this number, from 1. The arrays are flat."""
    share = 1 / number
    for at in range(len(values)):
        gap = values[at] - mean[at]
        mean[at] += gap * share
        variance[at] = (variance[at] + gap * gap * share) * (1 - share)
