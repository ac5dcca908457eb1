"""The compiled draws that Gibbs sampling makes on a large table, each against its exact distribution."""

import numpy as np
import pytest
from scipy import sparse, stats

from zipfact.inference.kernels import randomness
from zipfact.inference.kernels.compiled import width_for
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels

SEEDS = randomness.seeds_from(np.random.default_rng(0))


def split_in_lanes(values, own, other):
    pairs = Pairs.of(sparse.csr_array(values), np.float64)
    assert width_for(pairs, other)
    return DrawingKernels(np.random.default_rng(0)).allocate(pairs, own, other)


def test_the_generators_side_by_side_are_numpys_sfc64():
    seeds = SEEDS.copy()
    words = randomness.random_words(seeds, 50 * seeds.shape[1]).reshape(50, -1)
    assert not np.isin(randomness.random_words(seeds, 1000), words).any()  # they have moved on
    for state, found in zip(SEEDS.T, words.T, strict=True):
        generator = np.random.SFC64()
        generator.state = generator.state | {"state": {"state": state.copy()}}
        np.testing.assert_array_equal(found, generator.random_raw(50))


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (lambda size: randomness.narrow_uniforms(SEEDS.copy(), size), "uniform"),
        (lambda size: randomness.exponentials(randomness.random_words(SEEDS.copy(), size)), "expon"),
        (lambda size: randomness.normals(randomness.random_words(SEEDS.copy(), size)), "norm"),
    ],
    ids=["uniform", "exponential", "normal"],
)
@pytest.mark.slow
def test_draws_in_bulk_have_the_right_distribution_and_are_independent(draw, name):
    draws, family = draw(1_000_000), getattr(stats, name)
    assert stats.kstest(draws, family.cdf).pvalue > 1e-3
    assert stats.kstest(draws, family(scale=1.02).cdf).pvalue < 1e-6
    tenths = (10 * family.cdf(draws)).astype(int)
    for lag in (1, SEEDS.shape[1], 2 * SEEDS.shape[1], len(draws) // 2):  # of draws that share a word or a generator
        assert stats.chisquare(np.bincount(10 * tenths[:-lag] + tenths[lag:])).pvalue > 1e-3


def test_the_least_and_the_greatest_word_give_finite_draws():
    words = np.array([0, 2**64 - 1, 0, 2**64 - 1], np.uint64)
    assert (randomness.exponentials(words) > 0).all()
    assert np.isfinite([randomness.exponentials(words), randomness.normals(words)]).all()


@pytest.mark.slow
def test_gamma_draws_of_mixed_shapes_and_an_odd_number():
    shape = np.geomspace(0.02, 50, 200_001)[:, None]
    draws = DrawingKernels(np.random.default_rng(0)).gamma_draws(shape, 2.0)
    assert stats.kstest(stats.gamma(shape).cdf(2 * draws).ravel(), "uniform").pvalue > 1e-3


def test_over_relaxed_draws_keep_their_distribution_and_turn_away_from_those_before():
    rng = np.random.default_rng(0)
    shape, rate = rng.choice([0.3, 1.0, 2.5, 400.0], (50_001, 3)), np.array([0.5, 3.0, 1e4])
    before = rng.gamma(shape, 1 / rate)
    after = DrawingKernels(rng).gamma_draws(shape, rate, before)
    for one in np.unique(shape):
        old, new = (stats.gamma(one).cdf((draws * rate)[shape == one]) for draws in (before, after))
        assert stats.kstest(new, "uniform").pvalue > 1e-3
        correlation = np.corrcoef(old, new)[0, 1]
        assert abs(correlation) < 0.02 if one < 1 else correlation < -0.5


@pytest.mark.parametrize("rate_shape", [(), (3,), (30_000, 1)])
def test_the_log_density_of_many_draws(rate_shape):
    rng = np.random.default_rng(0)
    values, rate = rng.gamma(0.3, 1, (30_000, 3)), rng.gamma(2, 1, rate_shape)
    wanted = stats.gamma(0.3, scale=1 / rate).logpdf(values).sum()
    assert DrawingKernels(rng).gamma_log_density(values, 0.3, rate) == pytest.approx(wanted, rel=1e-11)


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


@pytest.mark.parametrize("factors", [8, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 50))])
def test_every_unit_is_placed_once_and_never_where_it_has_no_chance(factors):
    rng = np.random.default_rng(0)
    values = rng.geometric(0.05, (700, 100)) * (rng.random((700, 100)) < 0.6)
    own, other = (np.maximum(rng.gamma(0.05, 1, (rows, factors)), 1e-150) for rows in values.shape)
    own[:, 1::3] = 0
    drawn = split_in_lanes(values, own, other)
    np.testing.assert_array_equal(drawn.sum(axis=1), values.sum(axis=1))
    assert drawn.min() >= 0
    assert not drawn[:, 1::3].any()


@pytest.mark.parametrize("overlap", [1.0, 1e-8, 1e-30], ids=["alike", "far apart", "beyond float32"])
def test_a_split_is_multinomial_however_little_a_user_and_an_item_share(overlap):
    own, other = np.array([2, overlap, 3 * overlap]), np.array([[overlap, 1, 1]])
    drawn = split_in_lanes(np.full((60_000, 1), 3), np.tile(own, (60_000, 1)), other)
    outcomes, seen = np.unique(drawn, axis=0, return_counts=True)
    assert stats.chisquare(seen, 60_000 * stats.multinomial.pmf(outcomes, 3, [2 / 6, 1 / 6, 3 / 6])).pvalue > 1e-3
    assert stats.chisquare(seen, 60_000 * stats.multinomial.pmf(outcomes, 3, [0.34, 0.16, 0.5])).pvalue < 1e-6


@pytest.mark.slow
def test_rows_of_many_unlike_pairs_have_the_expected_mean_and_spread():
    rng, repeats = np.random.default_rng(0), 5000
    values, own, other = rng.geometric(0.03, 75), rng.gamma(2, 1, 50), rng.gamma(0.3, 1, (75, 50))
    assert values.max() > 128  # so that both ways of splitting add to one row
    drawn = split_in_lanes(np.tile(values, (repeats, 1)), np.tile(own, (repeats, 1)), other)
    shares = own * other / (other @ own)[:, None]
    mean, variance = values @ shares, values @ (shares * (1 - shares))
    assert np.abs((drawn.mean(axis=0) - mean) / np.sqrt(variance / repeats)).max() < 4
    np.testing.assert_allclose(drawn.var(axis=0), variance, rtol=4 * np.sqrt(2 / repeats))
