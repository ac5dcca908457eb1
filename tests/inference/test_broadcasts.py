"""Sums of products of matrices, rows and columns, against NumPy."""

from math import prod

import numpy as np
import pytest

from zipfact.inference.kernels.broadcasts import sum_of_products, summed_along
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.threads import thread_pool

ROWS, K = 40_000, 11
each_precision = pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-6)])


def arrays(dtype):
    """By letter: a matrix, a slice of a wider one, a transposed one, a reversed one, a row, a column and a number."""
    wide = np.random.default_rng(0).uniform(1, 2, (ROWS, K + 3)).astype(dtype)
    found = {"M": wide[:, :K].copy(), "S": wide[:, 2:-1], "T": np.asfortranarray(wide[:, 3:]), "R": wide[::-1, :K]}
    return found | {"r": wide[:1, :K], "c": wide[:, -1:], "n": np.full((1, 1), 0.3, dtype)}


@each_precision
@pytest.mark.parametrize("formula", ["M", "nS", "n+M", "c+r", "c+cr+nr", "M+S+T+R", "MSTrc+n", "rr+cc+M"])
def test_a_sum_of_products_is_numpys(formula, dtype, tolerance):
    products = [tuple(map(arrays(dtype).get, word)) for word in formula.split("+")]
    expected = sum(prod(one.astype(float) for one in product) for product in products)
    out = np.zeros((ROWS, K + 2), dtype)
    with thread_pool(2) as pool:
        kernels = CompiledKernels(dtype, pool)
        sum_of_products(kernels, products, out[:, 1:-1])
        plated = sum_of_products(kernels, [tuple(one[:, None] for one in product) for product in products])
    np.testing.assert_allclose(out, np.pad(expected, [(0, 0), (1, 1)]), rtol=tolerance)
    np.testing.assert_allclose(plated, expected[:, None], rtol=tolerance)


def test_a_column_alone_fills_a_matrix():
    column, out = arrays(np.float32)["c"], np.empty((ROWS, K), np.float32)
    sum_of_products(CompiledKernels(), [(2.0, column)], out)
    assert (out == 2 * column).all()


@each_precision
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("word", ["M", "Sc", "Tr", "MRSrcn", "c"])
def test_sums_along_an_axis_are_numpys(word, axis, dtype, tolerance):
    product = tuple(map(arrays(dtype).get, word))
    with thread_pool(2) as pool:
        found = summed_along(CompiledKernels(dtype, pool), product, axis)
    np.testing.assert_allclose(found, prod(one.astype(float) for one in product).sum(axis), rtol=tolerance)
