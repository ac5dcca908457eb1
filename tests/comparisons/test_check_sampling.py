"""The tests of minibatches and of Gibbs samplers, on plain programs."""

import re

import numpy as np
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
