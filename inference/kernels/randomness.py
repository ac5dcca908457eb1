"""Random numbers in bulk, from loops that vectorise. One call to NumPy's generator for each is far slower."""

import math

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.reference import MIN_DRAW
from zipfact.inference.kernels.scalar import exp, log, sine_and_cosine
from zipfact.models.core.namespace import Array

_SIDE_BY_SIDE = 128
_EXPONENT_OF_ONE = np.float64(1).view(np.uint64)


def seeds_from(rng: np.random.Generator) -> Array:
    """Each column is the state of a generator for `random_words`."""
    return rng.bit_generator.random_raw((4, _SIDE_BY_SIDE))


@compiled
def random_words(seeds: Array, size: int) -> Array:
    """Of 64 bits, taken in turn from SFC64 generators that run side by side."""
    a, b, c, counter = seeds[0].copy(), seeds[1].copy(), seeds[2].copy(), seeds[3].copy()
    out = np.empty((size // len(a) + 1, len(a)), np.uint64)
    for turn in range(len(out)):
        for at in range(len(a)):
            word, turned = a[at] + b[at] + counter[at], (c[at] << np.uint64(24)) | (c[at] >> np.uint64(40))
            a[at], b[at], c[at] = b[at] ^ (b[at] >> np.uint64(11)), c[at] + (c[at] << np.uint64(3)), turned + word
            out[turn, at] = word
            counter[at] += np.uint64(1)
    return out.ravel()[:size]


@compiled
def narrow_uniforms(seeds: Array, size: int) -> Array:
    """In float32, and never 0 or 1."""
    halves = random_words(seeds, size // 2 + 1).view(np.uint32)
    for at in range(len(halves)):
        uniform = np.float32(np.int32(halves[at] >> 8 | 1)) * np.float32(2.0**-24)
        halves[at] = np.float32(uniform).view(np.uint32)
    return halves.view(np.float32)[:size]


@inlined
def _uniform(word: Array) -> float:
    """Never 0 or 1."""
    return float(np.uint64(word >> np.uint64(12) | _EXPONENT_OF_ONE).view(np.float64) - (1 - 2.0**-53))


@compiled
def exponentials(words: Array) -> Array:
    out = np.empty(len(words))
    for at in range(len(words)):
        out[at] = -log(_uniform(words[at]))
    return out


@compiled
def normals(words: Array) -> Array:
    """By Box and Muller's method, from an even number of words."""
    half = len(words) // 2
    squares, angles, across, up = exponentials(words[:half]), words[half:], np.empty(half), np.empty(half)
    for at in range(half):
        sine, cosine = sine_and_cosine(math.pi * (_uniform(angles[at]) - 0.5))  # of half the angle
        radius = math.sqrt(2 * squares[at])
        across[at], up[at] = radius * (cosine * cosine - sine * sine), radius * 2 * sine * cosine
    return np.concatenate((across, up))


@compiled
def gammas(shape: Array, rate: Array, out: Array, seeds: Array, rng: np.random.Generator) -> None:
    """Marsaglia and Tsang's (2000) method on flat arrays. `seeds` make all first tries, and `rng` the few others."""
    words = random_words(seeds, 2 * len(out) + len(out) % 2)
    excess, normal = exponentials(words[: len(out)]), normals(words[len(out) :])
    for at in range(len(out)):
        # Gamma(a) is Gamma(a + 1) × U^(1/a), which serves where a < 1.
        centre = shape[at] + (shape[at] < 1) - 1 / 3  # d
        root = max(1 + normal[at] / math.sqrt(9 * centre), 1e-100)
        cube = root * root * root  # v
        excess[at] += normal[at] ** 2 / 2 + centre * (1 - cube + log(cube))
        out[at] = centre * cube / rate[at]
    for at in range(len(out)):
        # An exponential has no memory, so where it passes the test its excess is a fresh one: −log U.
        out[at] = max(out[at] * exp(-excess[at] / shape[at] * (shape[at] < 1)), MIN_DRAW)
    for at in range(len(out)):
        if not excess[at] > 0:
            out[at] = max(rng.standard_gamma(shape[at]) / rate[at], MIN_DRAW)


@compiled
def positive_counts(rates: Array, rng: np.random.Generator) -> Array:
    """Draw the time of the first event, given that there is one, then count those in the time that is left."""
    left = rates + np.log1p(rng.random(len(rates)) * np.expm1(-rates))
    return np.array([1.0 + rng.poisson(max(time, 0.0)) for time in left])
