"""Each kernel against its reference."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numba
import numpy as np
import pytest
from scipy import sparse, special, stats

from zipfact.inference.drivers.zeros import with_sampled_zeros
from zipfact.inference.kernels import scalar as helpers
from zipfact.inference.kernels.all_pairs import exposed_sums, exposure_terms
from zipfact.inference.kernels.communities import Nodes, community_sums
from zipfact.inference.kernels.compiled import CompiledKernels, width_for
from zipfact.inference.kernels.jax_kernels import JaxKernels
from zipfact.inference.kernels.reference import Count, Kernels
from zipfact.inference.kernels.threads import thread_pool

from support.kernel_calls import CALLS, problem


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-5)])
@pytest.mark.parametrize(
    "size",
    [(6, 8, 1), (9, 30, 11), pytest.param((7000, 35, 11), marks=pytest.mark.slow)],
    ids=["one factor", "small", "many blocks"],
)
def test_compiled_kernels_equal_the_reference(call, dtype, tolerance, size):
    with thread_pool(2) as pool:
        found = call(CompiledKernels(dtype, pool), *problem(*size, dtype))
    np.testing.assert_allclose(found, call(Kernels(np.float64), *problem(*size, np.float64)), rtol=tolerance)


@pytest.mark.parametrize("factors", [3, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 5, 8, 50))])
@pytest.mark.parametrize("count", Count)
def test_a_row_in_registers_may_have_any_length(factors, count):
    pairs, own, other = problem(2500, 35, factors, np.float32)
    assert len(width_for(pairs, other)) == factors
    np.testing.assert_allclose(
        CompiledKernels().allocate(pairs, own, other, count), Kernels().allocate(pairs, own, other, count), rtol=2e-5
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
@pytest.mark.parametrize("communities", [2, pytest.param(5, marks=pytest.mark.slow)])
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
    def as_compiled(helper):
        return numba.njit(lambda x: helper(x))

    names = "digamma_and_log_gamma", "exp", "log", "sine_and_cosine", "inverse_of_any_event", "exp_digamma"
    scalar = SimpleNamespace(**{name: as_compiled(getattr(helpers, name)) for name in names})
    x = np.geomspace(1e-4, 1e15, 400)
    digamma, log_gamma = np.transpose([scalar.digamma_and_log_gamma(value) for value in x])
    np.testing.assert_allclose(digamma, special.digamma(x), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(log_gamma, special.gammaln(x), rtol=1e-12, atol=1e-12)
    powers = np.linspace(-690, 690, 401)
    np.testing.assert_allclose([scalar.exp(power) for power in powers], np.exp(powers), rtol=1e-12)
    np.testing.assert_allclose([scalar.log(value) for value in np.exp(powers)], powers, rtol=1e-13, atol=1e-13)
    assert scalar.exp(-1e4) == 0
    assert np.isnan([scalar.log(np.nan), scalar.exp(np.nan), *scalar.digamma_and_log_gamma(np.nan)]).all()
    angles = np.linspace(-np.pi / 2, np.pi / 2, 401)
    found = [scalar.sine_and_cosine(angle) for angle in angles]
    np.testing.assert_allclose(np.transpose(found), [np.sin(angles), np.cos(angles)], atol=1e-13)
    np.testing.assert_allclose([scalar.inverse_of_any_event(rate) for rate in x], -1 / np.expm1(-x), rtol=1e-12)
    narrow = x.astype(np.float32)
    np.testing.assert_allclose(
        [scalar.inverse_of_any_event(rate) for rate in narrow], -1 / np.expm1(-narrow), rtol=1e-6
    )
    shapes = np.geomspace(0.05, 1e30, 2000).astype(np.float32)
    wanted = np.exp(special.digamma(shapes.astype(float)))
    np.testing.assert_allclose([scalar.exp_digamma(shape) for shape in shapes], wanted, rtol=1e-5)
