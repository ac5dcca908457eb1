"""The product of two sparse tables, whole or in some cells. SciPy reaches either only through a sparse result."""

import numpy as np
from scipy import sparse

from zipfact.inference.kernels.jit import compiled
from zipfact.models.core.namespace import Array


def dense_product(left: sparse.csr_array, right: sparse.csr_array, width: int = 0) -> Array:
    """In float32, with columns of zeros added up to `width`. Columns of `left` beyond the rows of `right` add 0."""
    out = np.zeros((left.shape[0], max(right.shape[1], width)), np.float32)
    _add_products(_parts(left), _parts(right), out)
    return out


def products_at(left: sparse.csr_array, right: sparse.csr_array, rows: Array, columns: Array) -> Array:
    """(left @ right.T)[rows, columns] in float32, for ascending rows. Whatever lies beyond a table is 0."""
    out, work = np.zeros(len(rows), np.float32), np.zeros(max(left.shape[1], right.shape[1]), np.float32)
    _pick_products(_parts(left), _parts(right), rows.astype(np.int64), columns.astype(np.int64), work, out)
    return out


def _parts(table: sparse.csr_array) -> tuple[Array, Array, Array]:
    """Unsigned indices spare the loop a test for negative ones."""
    starts, indices = (part.astype(np.int32, copy=False).view(np.uint32) for part in (table.indptr, table.indices))
    return starts, indices, table.data.astype(np.float32, copy=False)


@compiled
def _add_products(left: tuple[Array, Array, Array], right: tuple[Array, Array, Array], out: Array) -> None:
    (starts, middles, weights), (right_starts, columns, values) = left, right
    for row in range(len(out)):
        sums = out[row]
        for entry in range(starts[row], starts[row + 1]):
            middle, weight = middles[entry], weights[entry]
            if middle + 1 < len(right_starts):
                for at in range(np.uint64(right_starts[middle]), np.uint64(right_starts[middle + 1])):
                    sums[columns[at]] += weight * values[at]


@compiled
def _pick_products(
    left: tuple[Array, Array, Array],
    right: tuple[Array, Array, Array],
    rows: Array,
    columns: Array,
    own: Array,
    out: Array,
) -> None:
    (starts, middles, weights), (right_starts, right_middles, values) = left, right
    for cell in range(len(out)):
        row, column, total = rows[cell], columns[cell], np.float32(0)
        if cell == 0 or row != rows[cell - 1]:
            for entry in range(starts[row], starts[row + 1]):
                own[middles[entry]] += weights[entry]
        if column + 1 < len(right_starts):
            for at in range(np.uint64(right_starts[column]), np.uint64(right_starts[column + 1])):
                total += own[right_middles[at]] * values[at]
        out[cell] = total
        if cell + 1 < len(out) and row != rows[cell + 1]:
            for entry in range(starts[row], starts[row + 1]):
                own[middles[entry]] = 0
