"""Each kernel against its reference."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import sparse, special, stats

from zipfact.inference.drivers.zeros import with_sampled_zeros
from zipfact.inference.kernels import scalar
from zipfact.inference.kernels.all_pairs import exposed_sums, exposure_terms
from zipfact.inference.kernels.communities import Nodes, community_sums
from zipfact.inference.kernels.compiled import CompiledKernels, width_for
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.jax_kernels import JaxKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels
from zipfact.inference.threads import thread_pool

from support import table

CALLS = {
    **{f"allocate {c.name}": lambda k, pairs, own, other, c=c: k.allocate(pairs, own, other, c) for c in Count},
    "sum_over": lambda k, pairs, own, other: k.sum_over(pairs, other),
    "weighted sum_over": lambda k, pairs, own, other: k.sum_over(pairs, other, pairs.values),
    "rates": lambda k, pairs, own, other: k.rates(pairs, own, other),
    "sum_by_group": lambda k, pairs, own, other: k.sum_by_group(pairs, pairs.values, pairs.columns % 3, 3),
    "count_terms": lambda k, pairs, own, other: k.count_terms(pairs, own, other),
    "total_rate": lambda k, pairs, own, other: k.total_rate(pairs, own, other),
    "sum_known": lambda k, pairs, own, other: k.sum_known(pairs, other, k.column_totals(other)),
    "sum_terms": lambda k, pairs, own, other: k.sum_terms(pairs, own, other, lambda values, rates: values * rates),
    "allocate, mostly zeros": lambda k, pairs, own, other: k.allocate(mostly_zeros(pairs), own, other),
    "count_terms, mostly zeros": lambda k, pairs, own, other: k.count_terms(mostly_zeros(pairs), own, other),
    "add": lambda k, pairs, own, other: k.add(own[:, :1], other[0]),
    "row_totals": lambda k, pairs, own, other: k.row_totals(own),
    "weighted column_totals": lambda k, pairs, own, other: k.column_totals(own, own[:, 0]),
    "gamma_moments": lambda k, pairs, own, other: k.gamma_moments(own + 0.1, other[0]),
    "gamma_divergence": lambda k, pairs, own, other: k.gamma_divergence(own, other[0], 0.3, own[:, :1]),
}


def mostly_zeros(pairs):
    return replace(pairs, values=pairs.values * (pairs.columns % 3 == 0))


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
    with thread_pool(2) as pool:
        found = call(CompiledKernels(dtype, pool), *problem(*size, dtype))
    np.testing.assert_allclose(found, call(Kernels(np.float64), *problem(*size, np.float64)), rtol=tolerance)


@pytest.mark.parametrize("factors", [1, 3, 8, 50])
def test_a_row_in_registers_may_have_any_length(factors):
    pairs, own, other = problem(2500, 35, factors, np.float32)
    assert len(width_for(pairs, other)) == factors
    np.testing.assert_allclose(
        CompiledKernels().allocate(pairs, own, other), Kernels().allocate(pairs, own, other), rtol=2e-5
    )


def test_the_pool_keeps_the_order_of_blocks_and_passes_on_an_error():
    with thread_pool(3) as pool:
        assert list(pool.map(pow, range(500), [2] * 500)) == [number**2 for number in range(500)]
        with pytest.raises(ZeroDivisionError):
            pool.map(lambda number: 1 / (number - 400), range(500))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_jax_kernels_equal_the_reference(call):
    arguments = problem(9, 30, 11, np.float64)
    with jax.enable_x64(True):
        np.testing.assert_allclose(call(JaxKernels(), *arguments), call(Kernels(), *arguments), rtol=1e-11)


@pytest.mark.parametrize("zeros", ["all", "all, none unknown", "sampled"])
@pytest.mark.parametrize("communities", [2, 5])
def test_the_compiled_pass_over_communities_equals_the_reference(zeros, communities):
    pairs, *tastes = problem(130, 600, 3, np.float64)
    rng = np.random.default_rng(0)
    pairs = {"all": pairs, "sampled": with_sampled_zeros(pairs, 700, rng)}.get(zeros, replace(pairs, unknown=None))
    sides = [
        Nodes(taste, 0.9 * rng.dirichlet([0.5] * communities, n), rng.normal(-1, 2, n), rng.uniform(0.01, 1, n))
        for taste in tastes
        for n in [len(taste)]
    ]
    psi = np.append(0, rng.normal(3, 2, communities)), np.append(0, rng.uniform(0.01, 1, communities))
    with thread_pool(2) as pool:
        found = community_sums(CompiledKernels(np.float64, pool), pairs, *sides, *psi)
    for ours, wanted in zip(found, community_sums(Kernels(), pairs, *sides, *psi), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-10, atol=1e-10)


def test_the_streamed_pass_over_zeros_is_the_dense_formula():
    pairs, own, other = problem(500, 600, 3, np.float64)
    chance = np.random.default_rng(0).uniform(0.1, 0.9, 600)
    stored, known = np.zeros((500, 600), bool), np.ones((500, 600), bool)
    stored[pairs.rows, pairs.columns], known[pairs.unknown.rows, pairs.unknown.columns] = True, False
    exposed = chance * np.exp(-own @ other.T)
    share = np.where(stored, 1, exposed / (exposed + 1 - chance))
    arguments = (
        CompiledKernels(np.float64),
        pairs,
        own,
        other,
        lambda at: np.log([chance[at.items], 1 - chance[at.items]]),
    )
    np.testing.assert_allclose(exposed_sums(*arguments, other), [share * known @ other, (1 - share) * known @ other])
    assert exposure_terms(*arguments) == pytest.approx(np.log(exposed + ~stored * (1 - chance))[known].sum())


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
    np.testing.assert_allclose([scalar.inverse_of_any_event(rate) for rate in x], -1 / np.expm1(-x), rtol=1e-12)
    narrow = x.astype(np.float32)
    np.testing.assert_allclose(
        [scalar.inverse_of_any_event(rate) for rate in narrow], -1 / np.expm1(-narrow), rtol=1e-6
    )
    shapes = np.geomspace(0.05, 1e30, 2000).astype(np.float32)
    wanted = np.exp(special.digamma(shapes.astype(float)))
    np.testing.assert_allclose([scalar.exp_digamma_32(shape) for shape in shapes], wanted, rtol=1e-5)


@pytest.mark.parametrize("shape", [0.05, 0.3, 1.0, 2.5, 400.0])
def test_compiled_gamma_draws_have_the_right_distribution(shape):
    draws = DrawingKernels(np.random.default_rng(0)).gamma_draws(np.full((100_000, 2), shape), np.array([0.5, 3.0]))
    standard = (draws * [0.5, 3.0]).ravel()
    assert stats.kstest(standard, stats.gamma(shape).cdf).pvalue > 1e-3
    assert stats.kstest(standard, stats.gamma(shape + 0.05 * shape**0.5).cdf).pvalue < 1e-6


@pytest.mark.parametrize(
    ("count", "value"), [(Count.VALUE, 3), (Count.VALUE, 500), (Count.ONE, 9), (Count.POSITIVE, 1)]
)
@pytest.mark.parametrize(
    ("repeats", "factors"), [(20_000, 3), (40_000, 3), (40_000, 11)], ids=["plain", "lanes", "more lanes"]
)
def test_drawn_allocations_have_the_expected_mean_and_spread(count, value, repeats, factors):
    shares = np.resize([0.2, 0.5, 0.3], factors) / np.resize([0.2, 0.5, 0.3], factors).sum()
    pairs = Pairs.of(sparse.csr_array(np.full((repeats, 1), value)), np.float64)
    own, other = np.tile(shares, (repeats, 1)), np.full((1, factors), 1.5)
    drawn = DrawingKernels(np.random.default_rng(0)).allocate(pairs, own, other, count)
    mean = Kernels().allocate(pairs, own, other, count)[0]
    variance = mean * (1 + 1.5 * shares - mean) if count == Count.POSITIVE else mean * (1 - shares)
    assert np.abs((drawn.mean(axis=0) - mean) / np.sqrt(variance / repeats)).max() < 4
    np.testing.assert_allclose(drawn.var(axis=0), variance, rtol=0.05)
