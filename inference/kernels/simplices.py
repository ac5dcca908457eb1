"""Small quadratic programs over probability simplices, one for each row, by projected gradient steps."""

from typing import NamedTuple

import numpy as np

from zipfact.inference.kernels.blocks import row_blocks
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.namespace import Array

_STEPS = 10
# This much of a simplex stays evenly spread, so that nothing is ever given a chance of 0.
RESERVE = 1e-9


class Quadratics(NamedTuple):
    """½ tr(XᵀQXW) − tr(XᵀHW) for each row's matrix X, of shape (K, width)."""

    gram: Array  # Q, shape (n_rows, K, K)
    pull: Array  # H, shape (n_rows, K, width)
    metric: Array  # W, shape (width, width)
    # Shape (n_rows, K), equal within a simplex. No step raises the loss if this bounds its curvature on the simplices.
    curvature: Array


def descend(kernels: Kernels, start: Array, quadratics: Quadratics, size: int) -> Array:
    """Lower each row's quadratic from `start`, keeping every run of `size` entries of X on the simplex."""
    out = np.array(start, dtype=float, order="C")
    gram, pull, metric, curvature = (np.require(part, float, ["C", "W"]) for part in quadratics)
    if isinstance(kernels, CompiledKernels):
        kernels.each(
            lambda rows: _descend(out[rows], gram[rows], pull[rows], metric, curvature[rows], size), row_blocks(gram)
        )
        return out
    for _ in range(_STEPS):
        moved = out - (gram @ out - pull) @ metric / curvature[..., None]
        out = project(moved.reshape(-1, size)).reshape(out.shape)
    return out


def project(points: Array) -> Array:
    """The nearest distribution to each row, among those that hold the reserve."""
    size = points.shape[1]
    sums = np.sort(points, axis=1)[:, ::-1].cumsum(axis=1)
    threshold = ((sums - (1 - RESERVE)) / np.arange(1, size + 1)).max(axis=1, keepdims=True)
    return np.maximum(points - threshold, 0) + RESERVE / size


@inlined
def _threshold(values: Array, first: int, last: int) -> float:
    """What `project` subtracts, without sorting: drop the entries below the current guess until no more go."""
    threshold, kept = -np.inf, last - first + 1
    while True:
        total, above = 0.0, 0
        for at in range(first, last):
            total += values[at] * (values[at] > threshold)
            above += values[at] > threshold
        if above >= kept or above == 0:
            return threshold
        threshold, kept = (total - (1 - RESERVE)) / above, above


@compiled
def _descend(out: Array, gram: Array, pull: Array, metric: Array, curvature: Array, size: int) -> None:
    n_rows, n_factors, width = out.shape
    moved, residual = np.empty(n_factors * width), np.empty(width)
    for row in range(n_rows):
        flat = out[row].reshape(-1)
        for _ in range(_STEPS):
            for k in range(n_factors):
                for w in range(width):
                    total = -pull[row, k, w]
                    for j in range(n_factors):
                        total += gram[row, k, j] * out[row, j, w]
                    residual[w] = total / curvature[row, k]
                for w in range(width):
                    total = out[row, k, w]
                    for v in range(width):
                        total -= metric[w, v] * residual[v]
                    moved[k * width + w] = total
            for first in range(0, len(moved), size):
                threshold = _threshold(moved, first, first + size)
                for at in range(first, first + size):
                    flat[at] = max(moved[at] - threshold, 0.0) + RESERVE / size
