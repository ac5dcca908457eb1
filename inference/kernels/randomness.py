"""Random numbers in bulk, from loops that vectorise. One call to NumPy's generator for each is far slower."""

import math

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.reference import MIN_DRAW
from zipfact.inference.kernels.scalar import exp, log, sine_and_cosine
from zipfact.models.core.namespace import Array

_SIDE_BY_SIDE = 128
_OVERRELAXATION = 0.8
_BATCH = 1024  # draws at a time, so that the arrays along the way stay in the cache
_MAX_INVERTED_RATE = 12.0
_CUT = 0.64  # where a Pólya-Gamma's two series meet
_EXPONENT_OF_ONE = np.float64(1).view(np.uint64)


def seeds_from(rng: np.random.Generator) -> Array:
    """Each column is the state of a generator for `random_words`."""
    return rng.bit_generator.random_raw((4, _SIDE_BY_SIDE))


@compiled
def random_words(seeds: Array, size: int) -> Array:
    """Of 64 bits, taken in turn from SFC64 generators that run side by side. It moves their states on."""
    a, b, c, counter = seeds[0].copy(), seeds[1].copy(), seeds[2].copy(), seeds[3].copy()
    out = np.empty((size // len(a) + 1, len(a)), np.uint64)
    for turn in range(len(out)):
        for at in range(len(a)):
            word, turned = a[at] + b[at] + counter[at], (c[at] << np.uint64(24)) | (c[at] >> np.uint64(40))
            a[at], b[at], c[at] = b[at] ^ (b[at] >> np.uint64(11)), c[at] + (c[at] << np.uint64(3)), turned + word
            out[turn, at] = word
            counter[at] += np.uint64(1)
    for at in range(len(a)):
        seeds[0, at], seeds[1, at], seeds[2, at], seeds[3, at] = a[at], b[at], c[at], counter[at]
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
def gammas(shape: Array, rate: Array, before: Array, out: Array, seeds: Array, rng: np.random.Generator) -> None:
    """The arrays are flat. Unless `before` is empty, most draws are over-relaxed from those values.

    That step cannot leave the far upper tail, so one entry in eight gets a fresh draw, as do shapes below 1.
    """
    places, shapes, values = np.empty(_BATCH, np.uint64), np.empty(_BATCH), np.empty(_BATCH)
    for first in range(0, len(out), _BATCH):
        size = min(_BATCH, len(out) - first)
        lots, n_fresh, n_relaxed = random_words(seeds, size // 8 + 1).view(np.uint8), 0, 0
        # The fresh are listed from the front and the others from the back. Writing to both spares a branch.
        for at in range(size):
            place = np.uint64(first + at)
            is_relaxed = (len(before) > 0) & (shape[place] >= 1) & (lots[at] & 7 > 0)
            places[np.uint64(n_fresh)] = places[np.uint64(size - 1 - n_relaxed)] = place
            n_fresh, n_relaxed = n_fresh + (not is_relaxed), n_relaxed + is_relaxed
        for at in range(size):
            shapes[at] = shape[places[at]]
        for at in range(n_fresh, size):
            values[at] = before[places[at]] * rate[places[at]]
        _standard_gammas(shapes[:n_fresh], values[:n_fresh], seeds, rng)
        _overrelax(shapes[n_fresh:size], values[n_fresh:size], seeds)
        for at in range(size):
            out[places[at]] = max(values[at] / rate[places[at]], MIN_DRAW)


@compiled
def _standard_gammas(shape: Array, out: Array, seeds: Array, rng: np.random.Generator) -> None:
    """Marsaglia and Tsang's (2000) method. `seeds` make all first tries, and `rng` the few others."""
    words = random_words(seeds, 2 * len(out) + len(out) % 2)
    excess, normal = exponentials(words[: len(out)]), normals(words[len(out) :])
    for at in range(len(out)):
        # Gamma(a) is Gamma(a + 1) × U^(1/a), which serves where a < 1.
        centre = shape[at] + (shape[at] < 1) - 1 / 3  # d
        root = max(1 + normal[at] / math.sqrt(9 * centre), 1e-100)
        cube = root * root * root  # v
        excess[at] += normal[at] ** 2 / 2 + centre * (1 - cube + log(cube))
        out[at] = centre * cube
    for at in range(len(out)):
        # An exponential has no memory, so where it passes the test its excess is a fresh one: −log U.
        out[at] *= exp(-excess[at] / shape[at] * (shape[at] < 1))
    for at in range(len(out)):
        if not excess[at] > 0:
            out[at] = rng.standard_gamma(shape[at])


@compiled
def _overrelax(shape: Array, values: Array, seeds: Array) -> None:
    """Move each value to the far side of its Gamma(shape, 1), for shapes from 1.

    The cube root of a Gamma is nearly Normal, so Adler's (1981) step on it is a Metropolis proposal that nearly always
    passes.
    """
    size = len(values)
    words = random_words(seeds, 2 * size + size % 2)
    slack, noise = exponentials(words[:size]), normals(words[size:])
    for at in range(size):
        centre = shape[at] - 1 / 3
        width, cube = math.sqrt(9 * centre), values[at] / centre
        log_cube = log(cube)
        old = (exp(log_cube / 3) - 1) * width
        new = math.sqrt(1 - _OVERRELAXATION**2) * noise[at] - _OVERRELAXATION * old
        root = max(1 + new / width, 1e-100)
        gain = (new * new - old * old) / 2 + centre * (3 * log(root) - root**3 - log_cube + cube)
        values[at] = centre * root**3 if (gain + slack[at] > 0) & (root > 1e-100) else values[at]


@compiled
def positive_counts(rates: Array, rng: np.random.Generator) -> Array:
    """Poisson counts, given that each is at least 1."""
    out = np.ones(len(rates))
    for at, rate in enumerate(rates):
        if rate > _MAX_INVERTED_RATE:  # the time of the first event, and then those in the time that is left
            out[at] += rng.poisson(max(rate + math.log1p(rng.random() * math.expm1(-rate)), 0.0))
            continue
        left, term = rng.random() * math.expm1(rate), rate
        while left > term > 0:
            out[at] += 1
            left, term = left - term, term * rate / out[at]
    return out


@inlined
def polya_gamma(logit: float, rng: np.random.Generator) -> float:
    """A draw of PG(1, logit), by Devroye's alternating series (Polson, Scott and Windle, 2013).

    The envelope's inverse Gaussian is left whole, and a draw beyond the cut is rejected. That spares its normaliser.
    """
    z = abs(logit) / 2
    decay = math.pi**2 / 8 + z * z / 2
    odds_of_tail = math.pi / (4 * decay) * math.exp(z - decay * _CUT)
    while True:
        if rng.random() * (1 + odds_of_tail) < odds_of_tail:
            x = _CUT + rng.standard_exponential() / decay
            steepness = math.pi**2 * x / 2
        else:
            square = rng.standard_normal() ** 2
            x = 2 / (2 * z + square + math.sqrt(square * (square + 4 * z)))
            x = 1 / (z * z * x) if rng.random() * (1 + z * x) > 1 else x
            if x > _CUT:
                continue
            steepness = 2 / x
        point = rng.random()
        # The series' second term is under 0.006, and its fifth under 1e-26.
        if point < 0.994:
            return x / 4
        ratio = math.exp(-2 * steepness)
        if not point > 1 - 3 * ratio + 5 * ratio**3 - 7 * ratio**6:  # NaN passes, to show in the log joint
            return x / 4
