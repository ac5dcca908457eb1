"""Sums of products of arrays that broadcast to one matrix, such as a + b[:, None] * c, in one pass that threads share.

NumPy makes a pass and a temporary array for each operation. It is the reference, and serves all but large matrices.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from zipfact.inference.kernels.blocks import BLOCK_ENTRIES, light_blocks
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.namespace import Array

Product = tuple[Array, ...]  # numbers and arrays that broadcast together, not yet multiplied
# A matrix as flat memory, and the entries from one row to the next. So one loop reads a slice of columns, or one row
# for all, and Numba still knows that a row is contiguous.
_Rows = tuple[Array, Any]


def multiplied(product: Product) -> Array:
    """The small factors go first, so that a large one is passed over once."""
    factors = [one for one in product if isinstance(one, np.ndarray) or one != 1]
    return _folded(operator.mul, factors) if factors else 1.0


def _folded(join: Callable[[Array, Array], Array], arrays: list[Array]) -> Array:
    return reduce(join, sorted(arrays, key=_size) if len(arrays) > 2 else arrays)


def _size(one: Array) -> int:
    """Several times quicker than np.size, which shows in a small program."""
    return getattr(one, "size", 1)


def sum_of_products(kernels: Kernels, products: Sequence[Product], out: Array = None) -> Array:
    """In the shape that they broadcast to, or in `out`, which may be some of the columns of a matrix."""
    arrays = [one for product in products for one in product]
    may_be_large = out is None and math.prod(map(_size, arrays)) > BLOCK_ENTRIES
    shape = np.broadcast_shapes(*map(np.shape, arrays)) if may_be_large else getattr(out, "shape", ())
    if not _is_large_matrix(kernels, shape, arrays):
        found = _folded(operator.add, [multiplied(one) for one in products]) if products else 0.0
        if out is not None:
            out[...] = found
        return found if out is None else out
    terms, size = [_Term.of(kernels, one, shape) for one in products], tuple(one for one in shape if one > 1)
    if out is None and len(terms) == 1 and terms[0].is_bare:
        return terms[0].wide[0].reshape(shape)
    zero, ones = np.zeros(1, kernels.dtype), np.ones((1, size[1]), kernels.dtype)
    shift = sum((one.by_row for one in terms if not one.wide), zero)
    terms = sorted((one for one in terms if one.wide), key=lambda one: not one.is_bare) or [_Term(zero, ())]
    total = terms.pop(0).wide[0] if len(terms) > 1 and terms[0].is_bare else 0 * ones
    for term in terms:
        is_last = term is terms[-1]
        result = out.reshape(size, copy=False) if is_last and out is not None else kernels.empty(size)
        matrices = *map(_rows, (total, *term.wide, ones, ones)[:3]), _rows(result, is_written=True)
        _over_rows(kernels, result, _add_product, shift if is_last else zero, term.by_row, *matrices)
        total = result
    return total.reshape(shape)


def summed_along(kernels: Kernels, product: Product, axis: int) -> Array:
    """The sums of a product of matrices along one axis, in float64."""
    shape = np.broadcast_shapes(*map(np.shape, product))
    if not _is_large_matrix(kernels, shape, product):
        equation = ",".join(["rk"] * len(product)) + "->" + "kr"[axis]
        return np.einsum(equation, *product, dtype=float)
    term, ones = _Term.of(kernels, product, shape), np.ones((1, shape[1]), kernels.dtype)
    matrices, like = map(_rows, (*term.wide, ones)[:2]), np.broadcast_to(ones, shape)
    if axis:
        return np.concatenate(_over_rows(kernels, like, _row_sums, term.by_row, *matrices))
    return sum(_over_rows(kernels, like, _column_sums, term.by_row, *matrices))


def _is_large_matrix(kernels: Kernels, shape: tuple[int, ...], arrays: Sequence[Array]) -> bool:
    """Less any axes of length 1. A whole matrix in another precision is left to NumPy, which rounds none of it."""
    size = math.prod(shape)
    if size <= BLOCK_ENTRIES or len(shape) - shape.count(1) != 2 or not isinstance(kernels, CompiledKernels):
        return False
    return all(one.dtype == kernels.dtype for one in arrays if _size(one) == size)


class _Term(NamedTuple):
    """by_row[:, None] × the matrices. A length of 1 along the rows serves for all of them."""

    by_row: Array
    wide: tuple[Array, ...]  # at most two

    @classmethod
    def of(cls, kernels: Kernels, product: Product, shape: tuple[int, ...]) -> "_Term":
        unit = tuple(axis for axis, length in enumerate(shape) if length == 1)
        factors = [np.array(one, copy=None, ndmin=len(shape)).squeeze(unit) for one in product]
        by_row = multiplied((np.ones(1), *(one[:, 0] for one in factors if one.shape[1] == 1)))
        wide = sorted((kernels.cast(one) for one in factors if one.shape[1] > 1), key=len)
        if len(wide) > 2:
            wide = [multiplied(tuple(wide[:-1])), wide[-1]]
        return cls(kernels.cast(by_row), tuple(wide))

    @property
    def is_bare(self) -> bool:
        return len(self.wide) == len(self.by_row) == 1 and self.by_row[0] == 1


def _rows(matrix: Array, is_written: bool = False) -> _Rows:
    if matrix.flags.c_contiguous or matrix.strides[1] != matrix.itemsize or matrix.strides[0] < 0:
        flat, step = matrix.ravel().view(), matrix.shape[1]
    else:
        step = matrix.strides[0] // matrix.itemsize
        flat = as_strided(matrix, ((len(matrix) - 1) * step + matrix.shape[1],), matrix.strides[1:])
    if not is_written:  # all alike, or Numba would compile for each mixture
        flat.flags.writeable = False
    return flat, np.uint64(step if len(matrix) > 1 else 0)


def _over_rows(kernels: Kernels, like: Array, loop: Any, *arguments: object) -> list[Array]:
    def run(rows: slice) -> Array:
        return loop(*map(np.uint64, (*rows.indices(len(like))[:2], like.shape[1])), *arguments)

    return kernels.each(run, light_blocks(like))


@inlined
def _at(by_row: Array, row: Array) -> Array:
    return by_row[min(row, np.uint64(len(by_row) - 1))]


@compiled
def _add_product(
    first: int, last: int, width: int, shift: Array, scale: Array, base: _Rows, left: _Rows, right: _Rows, out: _Rows
) -> None:
    """out = shift + base + scale × left × right, where the shift and the scale are by row."""
    for row in range(first, last):
        plus, times = _at(shift, row), _at(scale, row)
        for k in range(width):
            product = left[0][row * left[1] + k] * right[0][row * right[1] + k]
            out[0][row * out[1] + k] = plus + base[0][row * base[1] + k] + times * product


@compiled
def _row_sums(first: int, last: int, width: int, scale: Array, left: _Rows, right: _Rows) -> Array:
    sums = np.empty(last - first)
    for row in range(first, last):
        total = 0.0
        for k in range(width):
            total += left[0][row * left[1] + k] * right[0][row * right[1] + k]
        sums[row - first] = _at(scale, row) * total
    return sums


@compiled
def _column_sums(first: int, last: int, width: int, scale: Array, left: _Rows, right: _Rows) -> Array:
    sums = np.zeros(width)
    for row in range(first, last):
        times = _at(scale, row)
        for k in range(width):
            sums[k] += times * left[0][row * left[1] + k] * right[0][row * right[1] + k]
    return sums
