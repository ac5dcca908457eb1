"""exp, log, sine, digamma and log-gamma without branches or calls, so that a loop over them vectorises.

Each agrees with SciPy to about 1e-13, or in float32 to a few roundings.
"""

import math
from typing import Any, TypeVar

import numpy as np
from numpy.polynomial import Polynomial

from zipfact.inference.kernels.jit import by_precision, inlined

Real = TypeVar("Real", float, np.float32)

_LOG_2 = math.log(2)
_HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(11, -1, -1))
_EXP_SERIES_32 = tuple(map(np.float32, _EXP_SERIES[-8:]))
_ATANH_SERIES = tuple(2 / (2 * power + 1) for power in range(8, -1, -1))
_SINE_SERIES, _COSINE_SERIES = (
    tuple((-1) ** power / math.factorial(2 * power + odd) for power in range(9, -1, -1)) for odd in (1, 0)
)
_DIGAMMA_SERIES = (-691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_STIRLING_SERIES = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SHIFT = 8  # steps of Γ(x + 1) = x Γ(x) that bring any argument within reach of the asymptotic series


@inlined
def _polynomial(coefficients: tuple[Real, ...], x: Real) -> Real:
    total = coefficients[0]
    for at in range(1, len(coefficients)):
        total = total * x + coefficients[at]
    return total


@inlined
def exp(x: float) -> float:
    """e^x = 2^n e^r. Below e^−700 it gives 0, and above e^700 it stays there."""
    bounded = min(max(x, -700.0), 700.0)
    twos = np.floor(bounded * (1 / _LOG_2) + 0.5)
    scale = np.int64(np.int64(np.int32(twos) + 1023) << 52).view(np.float64)
    return _polynomial(_EXP_SERIES, bounded - twos * _LOG_2) * scale * (x > -700.0)


def _coth_fraction(depth: int, real: type) -> tuple[Any, ...]:
    """y coth y = 1 + y² / (3 + y² / (5 + ...)), cut off and written as a ratio of two polynomials in y²."""
    square = Polynomial([0, 1])
    above, below = Polynomial([2 * depth + 1]), Polynomial([1])
    for level in reversed(range(depth)):
        above, below = (2 * level + 1) * above + square * below, above
    return tuple(tuple(map(real, part.coef[::-1] / above.coef[0])) for part in (above, below))


# The fraction, and the y from which coth y is 1, each to the precision of the floats.
_COTH_32, _COTH_64 = (*_coth_fraction(13, np.float32), np.float32(7.5)), (*_coth_fraction(27, float), 15.0)


@inlined
def _half_above_coth(rate: Any, above: Any, below: Any, most: Any) -> Any:
    half = np.float32(0.5)
    y = min(half * rate, most)
    return half + half * _polynomial(above, y * y) / (y * _polynomial(below, y * y))


# 1 / (1 − e^−rate) = (1 + coth(rate / 2)) / 2, for a positive rate.
inverse_of_any_event = by_precision(lambda x: _half_above_coth(x, *_COTH_32), lambda x: _half_above_coth(x, *_COTH_64))


@inlined
def log(x: float) -> float:
    """log x = n log 2 + log m with m between √½ and √2, for positive normal x. NaN and infinity give NaN."""
    bits = np.float64(x).view(np.int64)
    twos = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (twos << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    return np.int32(twos) * _LOG_2 + ratio * _polynomial(_ATANH_SERIES, ratio * ratio) + 0.0 * x


@inlined
def sine_and_cosine(x: float) -> tuple[float, float]:
    """For |x| ≤ π / 2."""
    return x * _polynomial(_SINE_SERIES, x * x), _polynomial(_COSINE_SERIES, x * x)


@inlined
def digamma_and_log_gamma(x: float) -> tuple[float, float]:
    """For 0 < x < 1e35. A caller that drops one of the two does not pay for it."""
    product, slope = x, 1.0  # x (x + 1) ... and its derivative
    for step in range(1, _SHIFT):
        slope = slope * (x + step) + product
        product *= x + step
    shifted = x + _SHIFT
    inverse, log_shifted = 1 / shifted, log(shifted)
    square = inverse * inverse
    digamma = log_shifted - 0.5 * inverse - square * _polynomial(_DIGAMMA_SERIES, square) - slope / product
    stirling = (
        (shifted - 0.5) * log_shifted - shifted + _HALF_LOG_2_PI + inverse * _polynomial(_STIRLING_SERIES, square)
    )
    return digamma, stirling - log(product)


@inlined
def exp_32(x: np.float32) -> np.float32:
    """e^x in float32, for x ≤ 0. Below e^−87 it gives 0."""
    bounded = max(x, np.float32(-87))
    twos = np.floor(bounded * np.float32(1 / _LOG_2) + np.float32(0.5))
    total = _polynomial(_EXP_SERIES_32, bounded - twos * np.float32(_LOG_2))
    scale = np.int32((np.int32(twos) + 127) << 23).view(np.float32)
    return total * scale * np.float32(x > np.float32(-87))


def _exp_digamma_32(x: np.float32) -> np.float32:
    """exp ψ(x) = exp ψ(x + 4) × exp(−1/x − … − 1/(x + 3)). The first has a series in x + 3½ that needs no logarithm."""
    one, two, three = np.float32(1), np.float32(2), np.float32(3)
    bounded = min(x, np.float32(1e8))  # beyond which the second factor is 1, and its terms would overflow
    outer = bounded * (bounded + three)
    reciprocals = two * (two * bounded + three) * (outer + one) / (outer * (outer + two))
    middle = x + np.float32(3.5)
    inverse = one / middle
    square = inverse * inverse
    series = np.float32(1 / 24) + square * (np.float32(-37 / 5760) + square * np.float32(10313 / 2903040))
    return (middle + inverse * series) * exp_32(-reciprocals)


exp_digamma = by_precision(_exp_digamma_32, lambda x: exp(digamma_and_log_gamma(x)[0]))
