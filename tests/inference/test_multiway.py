"""The passes over cells with several axes, against sums over the cells one by one."""

from math import prod

import numpy as np
import pytest

from zipfact.inference.kernels import multiway
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.kernels.threads import thread_pool

K = 11


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance", "sizes"),
    [
        (Kernels, np.float64, 1e-11, (9000, 40, 2)),
        (CompiledKernels, np.float32, 2e-5, (9000, 40, 2)),
        pytest.param(CompiledKernels, np.float64, 1e-11, (9000, 2), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(("n_cells", "n_marked"), [(0, 0), (130_000, 0), (130_000, 50_000), (40_000, 40_000)])
@pytest.mark.parametrize("axis", [0, -1], ids=["short and empty rows", "long rows"])
def test_each_pass_is_the_sum_over_cells(kind, dtype, tolerance, sizes, n_cells, n_marked, axis):
    rng, axis = np.random.default_rng(0), axis % len(sizes)
    places, factors = [rng.integers(n, size=n_cells) for n in sizes], [rng.random((n, K), dtype) for n in sizes]
    counts, extra = rng.integers(1, 5, n_cells).astype(dtype), rng.random(n_marked, dtype)
    products = prod(one[at].astype(float) for one, at in zip(factors, places, strict=True))
    whole = products.sum(1) + np.pad(extra, (0, n_cells - n_marked))

    def by_row(values):
        return np.stack([np.bincount(places[axis], column, sizes[axis]) for column in values.T], 1)

    cells, weights = multiway.Cells.along(axis, places, sizes, n_marked), np.empty(n_marked, dtype)
    own = factors.pop(axis)
    rates, in_order = multiway.Rates(own, factors, extra), counts[cells.order]
    with thread_pool(2) as pool:
        kernels = kind(dtype) if kind is Kernels else kind(dtype, pool)
        allocated = multiway.allocate(kernels, cells, in_order, rates, weights)
        sums = multiway.sum_over(kernels, cells, factors, in_order)
        assert multiway.log_rates(kernels, cells, in_order, rates) == pytest.approx(counts @ np.log(whole), tolerance)
    np.testing.assert_allclose(allocated, by_row(products * (counts / whole)[:, None]), rtol=tolerance)
    np.testing.assert_allclose(weights, (counts / whole)[:n_marked], rtol=tolerance)
    np.testing.assert_allclose(own * sums, by_row(products * counts[:, None]), rtol=tolerance)
