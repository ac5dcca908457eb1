"""A density of no standard family, for each entry of a site: by quadrature, or by a slice step."""

from collections.abc import Callable

import numpy as np
from scipy import special

from zipfact.models.core.namespace import Array

LogDensity = Callable[[Array], Array]  # at nodes along a last axis

DROP = 20.0  # in log density, beyond which a rule does not reach
ROUNDS = 200
_CANDIDATES = 20


def constrained(free: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """From the real line into the bounds, and the log of the derivative."""
    if np.isfinite(low).all() and np.isfinite(high).all():
        free = np.clip(free, -34, 34)
        return low + (high - low) * special.expit(free), np.log(high - low) - np.logaddexp(0, free) - np.logaddexp(
            0, -free
        )
    if np.isinf(low).all() and np.isinf(high).all():
        return free, np.zeros_like(free)
    free = np.clip(free, -100, 100)
    return low + np.exp(free) if np.isfinite(low).all() else high - np.exp(free), free


def unconstrained(values: Array, low: Array, high: Array) -> Array:
    if np.isinf(low).all() and np.isinf(high).all():
        return values
    gaps = [np.log(np.maximum(gap, 1e-43)) for gap in (values - low, high - values) if np.isfinite(gap).all()]
    return gaps[0] - sum(gaps[1:])


def on_the_line(log_density: LogDensity, free: Array, low: Array, high: Array) -> Array:
    values, log_slope = constrained(free, low, high)
    with np.errstate(all="ignore"):
        found = log_density(values) + log_slope
    is_clipped = abs(unconstrained(values, low, high) - free) > 0.5
    return np.where(np.isnan(found) | is_clipped, -np.inf, found)


def tabulated(log_density: LogDensity, nodes: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Nodes, probabilities and widths of a trapezoid rule that covers the mass. It sets out from the earlier nodes."""
    free, size = unconstrained(nodes, low, high), nodes.shape[-1]
    first, last = free.min(-1, keepdims=True), free.max(-1, keepdims=True)
    first, last = first - (first == last), last + (first == last)
    for _ in range(ROUNDS):
        step = (last - first) / (size - 1)
        free = first + step * np.arange(size)
        scores = on_the_line(log_density, free, low, high)
        matters = scores >= scores.max(-1, keepdims=True) - DROP
        before, after = matters.argmax(-1)[..., None], matters[..., ::-1].argmax(-1)[..., None]
        is_short, is_loose = (before == 0) | (after == 0), before + after > size // 4
        if not (is_short | is_loose).any():
            break
        margin = np.maximum((size - before - after) // 16, 1)
        inward = [np.where(gap == 0, -size // 2, gap - margin) * (is_short | is_loose) for gap in (before, after)]
        first, last = first + step * inward[0], last - step * inward[1]
    values, log_slope = constrained(free, low, high)
    return values, special.softmax(scores, -1), step * np.exp(log_slope)


def sliced(log_density: LogDensity, values: Array, low: Array, high: Array, rng: np.random.Generator) -> Array:
    """A step of slice sampling by shrinkage (Neal, 2003). Rejections decide the candidates, so many go at once."""
    here = unconstrained(values[..., None], low, high)
    width = 20.0 if np.isfinite(low).all() or np.isfinite(high).all() else 10.0 ** rng.uniform(1, 6)
    left = here - width * rng.random(here.shape)
    right, drop = left + width, rng.standard_exponential(here.shape)
    chosen, is_open = here, np.ones(here.shape, bool)
    for _ in range(ROUNDS // _CANDIDATES):
        points = [here]
        for share in rng.random((_CANDIDATES, *here.shape)):
            points.append(point := left + share * (right - left))
            left, right = np.where(point < here, point, left), np.where(point < here, right, point)
        scores = on_the_line(log_density, free := np.concatenate(points, -1), low, high)
        inside = scores[..., 1:] > scores[..., :1] - drop
        is_found = is_open & inside.any(-1, keepdims=True)
        chosen = np.where(is_found, np.take_along_axis(free[..., 1:], inside.argmax(-1)[..., None], -1), chosen)
        if not (is_open := is_open & ~is_found).any():
            break
    return constrained(chosen, low, high)[0][..., 0]


def tilted_dirichlet(counts: Array, slopes: Array, own: Array) -> Array:
    """Toward the Dirichlet that is nearest to Π x^(counts − 1) exp(slopes · x), from the concentrations `own`.

    Each step is along the natural gradient, and is halved until it gains.
    """

    def gain(weights: Array) -> Array:
        whole = weights.sum(-1, keepdims=True)
        logs = special.digamma(weights) - special.digamma(whole)
        each = (counts - weights) * logs + slopes * weights / whole + special.gammaln(weights)
        return each.sum(-1, keepdims=True) - special.gammaln(whole)

    reached = gain(own)
    for _ in range(3):
        whole, curvature = own.sum(-1, keepdims=True), special.polygamma(1, own)
        push = (slopes - (slopes * own).sum(-1, keepdims=True) / whole) / whole / curvature
        spare = 1 / special.polygamma(1, whole) - (1 / curvature).sum(-1, keepdims=True)
        push += push.sum(-1, keepdims=True) / spare / curvature
        aim = np.where(push < 0, counts * own / (own + abs(push)), counts + push)
        is_open = np.ones(reached.shape, bool)
        for share in 0.5 ** np.arange(8):
            there = gain(tried := own ** (1 - share) * aim**share)
            is_better = is_open & (there >= reached)
            own, reached = np.where(is_better, tried, own), np.where(is_better, there, reached)
            if not (is_open := is_open & ~is_better).any():
                break
    return own
