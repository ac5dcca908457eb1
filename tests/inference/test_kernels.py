"""Each kernel against its reference."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from scipy import sparse, special, stats

from zipfact.inference.kernels import scalar
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.jax_kernels import JaxKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels

from support import table

CALLS = {
    **{f"allocate {c.name}": lambda k, pairs, own, other, c=c: k.allocate(pairs, own, other, c) for c in Count},
    "sum_over": lambda k, pairs, own, other: k.sum_over(pairs, other),
    "count_terms": lambda k, pairs, own, other: k.count_terms(pairs, own, other),
    "total_rate": lambda k, pairs, own, other: k.total_rate(pairs, own, other),
    "sum_known": lambda k, pairs, own, other: k.sum_known(pairs, other, k.column_totals(other)),
    "gamma_moments": lambda k, pairs, own, other: k.gamma_moments(own + 0.1, other[0]),
    "gamma_divergence": lambda k, pairs, own, other: k.gamma_divergence(own, other[0], 0.3, own[:, :1]),
}


def problem(users, items, factors, dtype):
    values = table(users, items)
    values[1] = 0
    unknown = sparse.csr_array((values == 0) & (table(users, items, seed=1) > 3))
    rng = np.random.default_rng(0)
    own, other = ((0.01 + rng.gamma(0.5, 1, (rows, factors))).astype(dtype) for rows in (users, items))
    return Pairs.of(sparse.csr_array(values), dtype, unknown), own, other


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-5)])
@pytest.mark.parametrize("size", [(6, 8, 1), (9, 30, 11), (7000, 35, 11)], ids=["one factor", "small", "many blocks"])
def test_compiled_kernels_equal_the_reference(call, dtype, tolerance, size):
    with ThreadPoolExecutor(2) as pool:
        found = call(CompiledKernels(dtype, pool), *problem(*size, dtype))
    np.testing.assert_allclose(found, call(Kernels(np.float64), *problem(*size, np.float64)), rtol=tolerance)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_jax_kernels_equal_the_reference(call):
    arguments = problem(9, 30, 11, np.float64)
    with jax.enable_x64(True):
        np.testing.assert_allclose(call(JaxKernels(), *arguments), call(Kernels(), *arguments), rtol=1e-11)


def test_the_reference_allocation_is_the_dense_formula():
    pairs, own, other = problem(6, 8, 3, np.float64)
    values = sparse.csr_array((pairs.values, pairs.columns, pairs.starts), shape=(6, 8)).toarray()
    shares = own[:, None] * other / (own @ other.T)[..., None]
    np.testing.assert_allclose(Kernels().allocate(pairs, own, other), (values[..., None] * shares).sum(axis=1))


def test_the_reference_divergence_is_the_integral():
    q, prior = stats.gamma(2.5, scale=1 / 3), stats.gamma(0.7, scale=1 / 0.4)
    assert Kernels().gamma_divergence(2.5, 3.0, 0.7, 0.4) == pytest.approx(
        q.expect(lambda x: q.logpdf(x) - prior.logpdf(x))
    )


def test_the_scalar_functions_agree_with_scipy():
    x = np.geomspace(1e-4, 1e15, 400)
    digamma, log_gamma = np.transpose([scalar.digamma_and_log_gamma(value) for value in x])
    np.testing.assert_allclose(digamma, special.digamma(x), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(log_gamma, special.gammaln(x), rtol=1e-12, atol=1e-12)
    powers = np.linspace(-690, 690, 401)
    np.testing.assert_allclose([scalar.exp(power) for power in powers], np.exp(powers), rtol=1e-12)
    np.testing.assert_allclose([scalar.log(value) for value in np.exp(powers)], powers, rtol=1e-13, atol=1e-13)
    assert scalar.exp(-1e4) == 0


@pytest.mark.parametrize(
    ("count", "value"), [(Count.VALUE, 3), (Count.VALUE, 500), (Count.ONE, 9), (Count.POSITIVE, 1)]
)
def test_drawn_allocations_have_the_expected_mean_and_spread(count, value):
    repeats, shares = 40_000, np.array([0.2, 0.5, 0.3])
    pairs = Pairs.of(sparse.csr_array(np.full((repeats, 1), value)), np.float64)
    own, other = np.tile(shares, (repeats, 1)), np.full((1, 3), 1.5)
    drawn = DrawingKernels(np.random.default_rng(0)).allocate(pairs, own, other, count)
    mean = Kernels().allocate(pairs, own, other, count)[0]
    variance = mean * (1 + 1.5 * shares - mean) if count == Count.POSITIVE else mean * (1 - shares)
    assert np.abs((drawn.mean(axis=0) - mean) / np.sqrt(variance / repeats)).max() < 4
    np.testing.assert_allclose(drawn.var(axis=0), variance, rtol=0.05)
