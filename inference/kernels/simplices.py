"""Small quadratic programs over probability simplices, one for each row, by projected gradient steps."""

import numpy as np

from zipfact.inference.kernels.compiled import CompiledKernels, row_blocks
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.namespace import Array

_STEPS = 10


def descend(kernels: Kernels, start: Array, gram: Array, pull: Array, curvature: Array, size: int) -> Array:
    """Lower ½ tr(XᵀQX) − tr(HᵀX) in each row, keeping every run of `size` entries of X on the simplex.

    Args:
        start, pull: X and H, shape (n_rows, K, W).
        gram: Q, shape (n_rows, K, K).
        curvature: shape (n_rows, K), positive and equal within a simplex. No step raises the loss if, as a diagonal
            matrix, it is at least Q in every direction that stays on the simplices.
    """
    out = np.array(start, dtype=float, order="C")
    gram, pull, curvature = (np.require(part, float, ["C", "W"]) for part in (gram, pull, curvature))
    if isinstance(kernels, CompiledKernels):
        kernels.each(lambda rows: _descend(out[rows], gram[rows], pull[rows], curvature[rows], size), row_blocks(pull))
        return out
    for _ in range(_STEPS):
        out = project((out - (gram @ out - pull) / curvature[..., None]).reshape(-1, size)).reshape(out.shape)
    return out


def project(points: Array) -> Array:
    """The nearest point of the simplex to each row."""
    sums = np.sort(points, axis=1)[:, ::-1].cumsum(axis=1)
    threshold = ((sums - 1) / np.arange(1, points.shape[1] + 1)).max(axis=1, keepdims=True)
    return np.maximum(points - threshold, 0)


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
        threshold, kept = (total - 1) / above, above


@compiled
def _descend(out: Array, gram: Array, pull: Array, curvature: Array, size: int) -> None:
    n_rows, n_factors, width = out.shape
    moved = np.empty(n_factors * width)
    for row in range(n_rows):
        flat = out[row].reshape(-1)
        for _ in range(_STEPS):
            for k in range(n_factors):
                for w in range(width):
                    slope = -pull[row, k, w]
                    for j in range(n_factors):
                        slope += gram[row, k, j] * out[row, j, w]
                    moved[k * width + w] = out[row, k, w] - slope / curvature[row, k]
            for first in range(0, len(moved), size):
                threshold = _threshold(moved, first, first + size)
                for at in range(first, first + size):
                    flat[at] = max(moved[at] - threshold, 0.0)
