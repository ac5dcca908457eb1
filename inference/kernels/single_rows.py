"""Compiled loops for one user at a time, where calling a kernel for each step would cost more than the step."""

import numpy as np

from zipfact.inference.kernels.jit import compiled
from zipfact.inference.kernels.scalar import exp_digamma
from zipfact.models.core.namespace import Array

_MAX_ROUNDS = 500
# The first rounds choose among the local optima, and leaps no longer than this keep to the one that was chosen.
_PLAIN_ROUNDS, _LONGEST_LEAP = 2, 8


@compiled
def dots(own: Array, other: Array) -> Array:
    """other @ own, shape (1, n_other). Unlike BLAS it rounds every row alike, so equal items tie."""
    out = np.empty((1, len(other)), other.dtype)
    for row in range(len(other)):
        total = other.dtype.type(0)
        for k in range(len(own)):
            total += own[k] * other[row, k]
        out[0, row] = total
    return out


@compiled
def _sweep(other: Array, values: Array, reach: Array, prior: Array, old: Array, new: Array, work: Array) -> None:
    """The pairs come four at a time, which hides the wait for each division."""
    size, own, sums, tiny = len(reach), work[0], work[1], np.finfo(old.dtype).tiny
    for k in range(size):
        own[k], sums[k] = exp_digamma(old[k]) / (old[size] + reach[k]), 0
    for first in range(0, len(values), 4):
        a, b, c, d = other[first], other[first + 1], other[first + 2], other[first + 3]
        of_a = of_b = of_c = of_d = tiny
        for k in range(size):
            of_a += own[k] * a[k]
            of_b += own[k] * b[k]
            of_c += own[k] * c[k]
            of_d += own[k] * d[k]
        of_a, of_b = values[first] / of_a, values[first + 1] / of_b
        of_c, of_d = values[first + 2] / of_c, values[first + 3] / of_d
        for k in range(size):
            sums[k] += of_a * a[k] + of_b * b[k] + of_c * c[k] + of_d * d[k]
    activity = old.dtype.type(0)
    for k in range(size):
        new[k] = prior[0] + own[k] * sums[k]
        activity += new[k] / (old[size] + reach[k])
    new[size] = prior[1] / (prior[2] + activity) if prior[1] else prior[2]


@compiled
def settle(
    columns: Array, counts: Array, factors: Array, reach: Array, prior: Array, start: Array, tolerance: float
) -> Array:
    """Coordinate ascent for θ_k ~ Gamma(a, b) with counts ~ Poisson(θ·β), sped up by SQUAREM (Varadhan and Roland).

    Args:
        columns, counts: the row's stored pairs.
        factors, reach: the geometric mean of β, shape (n_columns, K), and its mean summed over the known cells.
        prior: a; then the shape of q(b) and the rate of b's Gamma prior, or 0 and a fixed b.
        start: the K shapes of q(θ), then E[b]. The result has the same form.
    """
    size, padded = len(reach), -(-len(columns) // 4) * 4
    other, values = np.zeros((padded, size), start.dtype), np.zeros(padded, start.dtype)
    for pair in range(len(columns)):
        values[pair] = counts[pair]
        for k in range(size):
            other[pair, k] = factors[columns[pair], k]
    first, second, third, work = start.copy(), start.copy(), start.copy(), np.empty((2, size), start.dtype)
    for done in range(_MAX_ROUNDS):
        _sweep(other, values, reach, prior, first, second, work)
        _sweep(other, values, reach, prior, second, third, work)
        speed = bend = change = 0.0
        for k in range(size + 1):
            step, next_step = second[k] - first[k], third[k] - second[k]
            change = max(change, abs(next_step) / third[k])
            if k < size:
                speed, bend = speed + step**2 / third[k], bend + (next_step - step) ** 2 / third[k]
        if not change > tolerance:
            break
        leap = min(max(np.sqrt(speed / bend), 1), _LONGEST_LEAP) if done >= _PLAIN_ROUNDS and bend else 1.0
        for k in range(size):
            step, next_step = second[k] - first[k], third[k] - second[k]
            first[k] = max(first[k] + 2 * leap * step + leap**2 * (next_step - step), prior[0], third[k] / 2)
        first[size] = third[size]
    return third
