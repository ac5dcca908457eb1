"""One small linear system for each row of a sparse table, by conjugate gradients."""

import numpy as np

from zipfact.inference.kernels.jit import compiled
from zipfact.models.core.namespace import Array

_SOLVED = np.float32(1e-10)  # the squared residual, as a share of the squared right side


@compiled
def solve_rows(
    starts: Array, columns: Array, weights: Array, other: Array, confidence: np.float32, steps: int, own: Array
) -> None:
    """Move each row x of `own` toward the solution of (I + (c − 1) Σ w y yᵀ) x = c Σ w y, in place.

    The sums are over the row's stored pairs, with their `weights` w and their rows y of `other`. All is float32.
    """
    size = other.shape[1]
    residual, direction, image = np.empty(size, np.float32), np.empty(size, np.float32), np.empty(size, np.float32)
    more = confidence - np.float32(1)
    for row in range(len(own)):
        x, length, enough = own[row], np.float32(0), np.float32(0)
        direction[:], residual[:] = x, 0
        for pair in range(starts[row], starts[row + 1]):
            y, weight = other[columns[pair]], confidence * weights[pair]
            for k in range(size):
                residual[k] += weight * y[k]
        for k in range(size):
            enough += _SOLVED * residual[k] * residual[k]
        # Step 0 only takes the image of x, which makes the right side into the residual.
        for step in range(steps + 1):
            image[:] = direction
            for pair in range(starts[row], starts[row + 1]):
                y, along = other[columns[pair]], np.float32(0)
                for k in range(size):
                    along += y[k] * direction[k]
                along *= more * weights[pair]
                for k in range(size):
                    image[k] += along * y[k]
            stride, before, length = np.float32(1), length, np.float32(0)
            if step:
                curvature = np.float32(0)
                for k in range(size):
                    curvature += direction[k] * image[k]
                stride = before / curvature
                for k in range(size):
                    x[k] += stride * direction[k]
            for k in range(size):
                residual[k] -= stride * image[k]
                length += residual[k] * residual[k]
            if length <= enough or length < np.float32(1e-20):
                break
            kept = length / before if step else np.float32(0)
            for k in range(size):
                direction[k] = residual[k] + kept * direction[k]
