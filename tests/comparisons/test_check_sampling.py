"""The tests of minibatches and of Gibbs samplers, on plain programs."""

import re

import numpy as np
import numpyro
import pyro
import pyro.distributions as dist
import pytest
from scipy.special import softmax

import zipfact as zf

from support import programs
from support.programs import case

VALUES = np.random.default_rng(0).gamma(2, 1, 30)


def minibatch(weight):
    def estimate(rng):
        total = weight * rng.choice(VALUES, 10, replace=False).sum()
        return {"rate": zf.Gamma(31, 1 + total), "mean": zf.Normal(total / 31, 31**-0.5), "on": zf.Bernoulli([1, 0.3])}

    return estimate


EXACT = {
    "rate": zf.Gamma(31, 1 + VALUES.sum()),
    "mean": zf.Normal(VALUES.sum() / 31, 31**-0.5),
    "on": zf.Bernoulli([1, 0.3]),
}


def test_a_minibatch_passes_with_the_right_weight_and_fails_with_one_three_percent_off():
    right = zf.check_minibatch(minibatch(3), EXACT)
    assert right.passed
    assert "4,000 minibatches can see a bias of 1." in str(right)
    assert zf.check_minibatch(minibatch(3.09), EXACT).failed == ["rate", "mean"]


def test_a_minibatch_too_noisy_to_judge_is_inconclusive():
    result = zf.check_minibatch(lambda rng: rng.normal(1, 50), 1.0, draws=100)
    assert (result.passed, result.inconclusive) == (False, ["estimate"])


def test_a_minibatch_must_have_the_shape_of_the_exact_target():
    with pytest.raises(zf.InputError, match="must be alike"):
        zf.check_minibatch(lambda rng: rng.random(3), [0.5, 0.5])


def test_rows_that_are_seldom_drawn_fail_no_right_minibatch_and_hide_no_wrong_weight():
    rng = np.random.default_rng(0)
    values, items = rng.gamma(2, 1, 20_000), rng.integers(3000, size=20_000)

    def result(weight):
        def estimate(rng):
            rows = rng.integers(20_000, size=10)
            return 0.3 + weight * np.bincount(items[rows], values[rows], 3000)

        return zf.check_minibatch(estimate, 0.3 + np.bincount(items, values, 3000), draws=1000)

    assert (result(2000).inconclusive, result(2200).failed) == (["estimate"], ["estimate"])


def test_a_minibatch_that_drops_a_small_prior_does_not_pass():
    exact = zf.Gamma([1e-3, 1e5 + 1e-3], 1)
    assert zf.check_minibatch(lambda rng: zf.Gamma([0, 1e5], 1), exact, draws=100).failed == ["estimate"]
    assert zf.check_minibatch(lambda rng: zf.Gamma([1e-3, 1e5], 1), exact, draws=100).inconclusive == ["estimate"]
    assert zf.check_minibatch(lambda rng: exact.map(np.float32), exact, draws=100).passed


def conditionals(slip):
    return {
        "rate": lambda values, data, rng: zf.Gamma(1.8 + data["y"], slip * (values["scale"] + data["t"])),
        "scale": lambda values, data, rng: rng.gamma(0.7 + 1.8 * 6, 1 / (1.3 + values["rate"].sum())),
    }


@pytest.mark.parametrize(
    ("framework", "draws", "slip"), [pytest.param("numpyro", 3000, 1.1, marks=pytest.mark.slow), ("pyro", 300, 1.3)]
)
def test_a_wrong_conditional_fails_at_its_site(framework, draws, slip):
    one = case(programs.hierarchy, framework)
    result = zf.check_gibbs(one.program, one.data, conditionals(slip), draws=draws)
    assert (result.failed, result.inconclusive) == (["rate"], [])


def test_a_shift_of_the_size_that_the_sampler_test_states_is_seen():
    def program(y):
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 3.0)), 1.0), obs=y)

    def result(shift):
        sampler = {"mean": lambda values, data, rng: zf.Normal(0.9 * data["y"] + shift * 0.9**0.5, 0.9**0.5)}
        return zf.check_gibbs(program, {"y": np.array(1.0)}, sampler, draws=400)

    stated = re.search(r"a shift of about ([\d.]+) conditional sds", str(result(0)))
    assert result(float(stated[1])).failed == ["mean"]


def split_program(r):
    rates = pyro.sample("rates", dist.Gamma(2.0, 1.0).expand([3]))
    pyro.sample("x", dist.Poisson(rates).expand([2, 3]))


def sweep(values, data, rng, weigh=np.log):
    x = rng.multinomial(data["r"].astype(int), softmax(weigh(values["rates"])))
    return {"x": x, "rates": rng.gamma(2 + x.sum(0), 1 / 3)}


@pytest.mark.parametrize(
    ("sampler", "outcome"),
    [
        (sweep, "passed"),
        (lambda *arguments: sweep(*arguments, weigh=np.positive), "failed"),
        (lambda values, data, rng: values, "inconclusive"),
        (lambda values, data, rng: {"x": rng.poisson(values["rates"], (2, 3))}, "failed"),
    ],
    ids=["right", "no logarithm", "idle", "loses the totals"],
)
def test_a_whole_sweep(sampler, outcome):
    result = zf.check_gibbs(split_program, {"r": np.zeros(2)}, sampler, splits={"x": "r"}, draws=400)
    assert result.findings[0].outcome == outcome


def test_a_likelihood_that_is_a_factor_cannot_be_simulated():
    def program(y):
        pyro.factor("y", -((pyro.sample("mean", dist.Normal(0.0, 1.0)) - y) ** 2))

    assert zf.check_gibbs(program, {"y": 1.0}, {"mean": lambda *_: 0.0}).inconclusive == ["mean"]


def counts(prior, scale=1.0):
    def program(y, seen=True, time=1.0):
        rate = numpyro.sample("rate", numpyro.distributions.Gamma(prior, prior))
        with numpyro.plate("rows", len(y)), numpyro.handlers.mask(mask=seen), numpyro.handlers.scale(scale=scale):
            numpyro.sample("y", numpyro.distributions.Poisson(rate * time), obs=y)

    return program


def rate_given(prior, rows=None):
    def draw(values, data, rng):
        y = data["y"][data.get("seen", slice(None))]
        return rng.gamma(prior + y.sum(), 1 / (prior + (rows or len(y)) * data.get("time", 1)))

    return {"rate": draw}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "data"),
    [
        (1e-3, {"y": np.array([2, 0, 5])}),
        (2.0, {"y": np.array([3, np.nan, 1]), "seen": np.array([True, False, True])}),
        (2.0, {"y": np.ones(400)}),
    ],
    ids=["vague prior", "NaN under a mask", "many rows"],
)
def test_an_exact_conditional_passes_and_one_that_drops_the_prior_fails(prior, data):
    assert zf.check_gibbs(counts(prior), data, rate_given(prior), draws=600).passed
    assert zf.check_gibbs(counts(prior), data, rate_given(0), draws=600).failed == ["rate"]


@pytest.mark.slow
def test_large_counts_and_a_size_that_is_written_in_fail_no_right_sampler():
    result = zf.check_gibbs(counts(2.0), {"y": np.ones(40), "time": 1e8}, rate_given(2.0, rows=40), draws=600)
    assert result.passed
    assert "could not be tried on less data" in result.notes[0]


@pytest.mark.slow
def test_a_sampler_that_reads_a_masked_entry_fails():
    data = {"y": np.array([3, 9, 1, 4]), "seen": np.array([True, False, True, True])}
    blind = {"rate": lambda values, data, rng: zf.Gamma(2 + data["y"].sum(), 6)}
    assert zf.check_gibbs(counts(2.0), data, blind, draws=200).failed == ["rate"]


def normals(prior, precision=lambda: 1.0):
    def program(y):
        pyro.sample("y", dist.Normal(pyro.sample("mean", prior(y)), precision() ** -0.5), obs=y)

    return program


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (normals(lambda y: dist.ImproperUniform(dist.constraints.real, (), ())), "prior of 'mean' cannot be drawn"),
        (normals(lambda y: dist.Normal(0.0, 1.0).mask(False)), "its mask makes it improper"),
        (normals(lambda y: dist.Normal(y, 1.0)), "'mean' is made from the data"),
        (pyro.poutine.scale(normals(lambda y: dist.Normal(0.0, 1.0)), scale=0.5), "under its scale"),
        (
            normals(lambda y: dist.Normal(0.0, 1.0), lambda: pyro.sample("precision", dist.Gamma(1e-3, 1e-3))),
            "the prior of 'precision' draws values too extreme",
        ),
    ],
    ids=["flat", "masked", "from the data", "tempered", "vague"],
)
def test_a_program_that_cannot_be_drawn_from_is_inconclusive_and_says_why(program, reason):
    result = zf.check_gibbs(program, {"y": np.array(1.0)}, {"mean": lambda *_: 0.0}, draws=100)
    assert result.inconclusive == ["mean"]
    assert reason in str(result)
