"""Every method against the exact posterior of ZIP."""

import numpy as np
import pytest
from scipy import integrate, optimize

import zipfact as zf
from zipfact.comparisons.checking.exact_zip import ExactZIP

from support import MODELS, assert_never_falls, oracles

MODEL = MODELS["zip"]
VALUES = np.random.default_rng(0).poisson(2.5, 200) * (np.random.default_rng(1).random(200) < 0.7)
COUNTS = zf.Counts.from_values(VALUES)
EXACT = ExactZIP(MODEL, COUNTS)


def errors_and_spreads(fit):
    """For the gate and the rate: the error of the mean in exact standard deviations, and the ratio of spreads."""
    drawn = fit.to_arviz(draws=20_000).posterior
    errors = [abs(float(drawn[site].mean()) - EXACT.mean[site]) / EXACT.sd[site] for site in ("gate", "rate")]
    return np.array(errors), np.array([float(drawn[site].std()) / EXACT.sd[site] for site in ("gate", "rate")])


def test_the_oracle_agrees_with_quadrature():
    gates, rates = np.linspace(0.05, 0.6, 41), np.linspace(1.5, 3.8, 41)
    joint = [
        [oracles.log_joint(MODEL, {"gate": w, "rate": r}, COUNTS) - EXACT.log_evidence for r in rates] for w in gates
    ]

    def integral(values):
        return integrate.trapezoid(integrate.trapezoid(np.exp(joint) * values, rates), gates)

    assert integral(1) == pytest.approx(1, abs=1e-5)
    for name, values in {"gate": gates[:, None], "rate": rates, "expected": np.outer(1 - gates, rates)}.items():
        assert integral(values) == pytest.approx(EXACT.mean[name], rel=1e-5)
        assert integral((values - EXACT.mean[name]) ** 2) == pytest.approx(EXACT.sd[name] ** 2, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    ["gibbs", "numpyro-nuts", zf.methods.PyroNUTS(chains=2, draws=500, warmup=150)],
    ids=["gibbs", "numpyro", "pyro"],
)
def test_samplers_find_the_exact_posterior(method):
    fit = zf.fit(MODEL, COUNTS, method=method)
    errors, spreads = errors_and_spreads(fit)
    # With 500 or more effective draws, these are four standard errors or more.
    assert errors.max() < 0.18
    assert np.abs(spreads - 1).max() < 0.13
    assert fit.converged
    last = {site: values[0, -1] for site, values in fit.posterior.sites.items()}
    assert fit.posterior.statistics["lp"][0, -1] == pytest.approx(oracles.log_joint(MODEL, last, COUNTS), abs=1e-4)


def test_cavi_has_the_right_means_narrow_spreads_and_an_elbo_just_below_the_evidence():
    fit = zf.fit(MODEL, COUNTS, method="cavi")
    errors, spreads = errors_and_spreads(fit)
    assert errors.max() < 0.1
    assert ((spreads > 0.7) & (spreads < 0.95)).all()
    assert 0 < EXACT.log_evidence - fit.objective[-1] < 0.5
    assert fit.converged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "guide"),
    [
        (zf.methods.NumPyroSVI, "full-rank"),
        (zf.methods.PyroSVI, "mean-field"),
        pytest.param(zf.methods.NumPyroSVI, "mean-field", marks=pytest.mark.slow),
        pytest.param(zf.methods.PyroSVI, "full-rank", marks=pytest.mark.slow),
    ],
)
def test_generic_svi_is_close(method, guide):
    fit = zf.fit(MODEL, COUNTS, method=method(guide=guide))
    errors, spreads = errors_and_spreads(fit)
    assert errors.max() < 0.3
    assert np.abs(spreads - 1).max() < 0.2
    assert fit.objective[-500:].mean() == pytest.approx(EXACT.log_evidence, abs=0.3)


def test_em_finds_the_maximum_of_the_likelihood():
    fit = zf.fit(MODEL, COUNTS, method="em")
    # At the maximum the rate is that of a zero-truncated Poisson, and the mean is matched.
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - VALUES[VALUES > 0].mean(), 0.1, 10)
    gate, frames = 1 - VALUES.mean() / rate, fit.to_frames()
    assert [frames[site].iloc[0, 0] for site in ("gate", "rate")] == pytest.approx([gate, rate], abs=1e-6)
    assert fit.objective[-1] == pytest.approx(oracles.zero_inflated(VALUES, 1 - gate, rate).sum(), abs=1e-8)
    assert_never_falls(fit.objective, 1e-13)


def test_em_without_zeros_is_the_plain_poisson_and_with_only_zeros_is_refused():
    frames = zf.fit(MODEL, zf.Counts.from_values([900, 700]), method="em").to_frames()
    assert [frames[site].iloc[0, 0] for site in ("gate", "rate")] == [0, 800]
    with pytest.raises(zf.InputError, match="Every count is zero"):
        zf.fit(MODEL, zf.Counts.from_values([0, 0]), method="em")
