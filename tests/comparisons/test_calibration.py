from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import zipfact as zf
from zipfact.comparisons.diagnostics.calibration import GRID, _judged, band
from zipfact.experimental import register
from zipfact.inference.updates.zip import ZIPUpdates

from support import MODELS, REGRESSION

calibrate = zf.diagnostics.calibrate
GIBBS = zf.methods.Gibbs(chains=1, draws=100, warmup=20)


def ranks(errors):
    """Of a truth that lies this many claimed standard deviations from the mean."""
    return pd.DataFrame({"x": stats.norm.cdf(errors)})


def test_even_ranks_fail_about_one_time_in_a_hundred_and_then_leave_the_band():
    runs = [ranks(errors) for errors in np.random.default_rng(0).normal(size=(300, 50))]
    failed = np.array([not _judged(run, "m").passed for run in runs])
    assert failed.sum() <= 9
    low, high = band(50, 1)
    below = np.array([(run.to_numpy() <= GRID).mean(axis=0) for run in runs])
    assert np.sum(failed != ((below < low) | (below > high)).any(axis=1)) <= 2


@pytest.mark.parametrize(
    ("mean", "sd", "words"), [(0, 1.5, "too narrow"), (0, 0.5, "too wide"), (0.5, 1, "too low"), (-0.5, 1, "too high")]
)
def test_the_verdict_names_the_fault(mean, sd, words):
    result = _judged(ranks(np.random.default_rng(0).normal(mean, sd, 200)), "m")
    assert not result.passed
    assert words in result.verdict


@pytest.mark.slow
def test_cavi_s_intervals_on_zip_are_too_narrow():
    result = calibrate(zf.models.ZIP(), "cavi", users=20, items=10, simulations=40, sweeps=300)
    assert not result.passed
    assert "intervals for gate are too narrow" in result.verdict
    assert list(result.table.index) == ["gate", "rate", "expected", "log-likelihood"]
    assert [text.get_text() for text in zf.plots.calibration(result).legends[0].texts] == list(result.table.index)


@pytest.mark.slow
def test_gibbs_is_calibrated_and_a_hand_written_sampler_with_a_slip_is_not():
    @dataclass(frozen=True, kw_only=True)
    class Mine(zf.models.ZIP):
        pass

    class Slipped(ZIPUpdates):
        def _update(self, structural, exposed, total, step):
            return super()._update(structural, exposed, 1.3 * total, step)

    register(Mine, gibbs=Slipped)
    options = {"users": 20, "items": 10, "simulations": 20}
    assert calibrate(zf.models.ZIP(rate_shape=6.0), GIBBS, **options).passed
    assert "estimates of rate are too high" in calibrate(Mine(rate_shape=6.0), GIBBS, **options).verdict


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gr-zipf", "nnm", "regional"])
def test_gibbs_is_calibrated_whatever_a_cell_is(name):
    gibbs = zf.methods.Gibbs(chains=1, draws=400, warmup=100)
    result = calibrate(MODELS[name], gibbs, users=5, items=4, simulations=40)
    assert result.passed, result


@pytest.mark.slow
def test_nuts_is_calibrated():
    nuts = zf.methods.NumPyroNUTS(chains=1, draws=1000, warmup=300)
    assert calibrate(zf.models.ZIP(), nuts, users=20, items=10, simulations=20).passed


def shared_rate(days, visits):
    import numpyro
    from numpyro import distributions

    rate = numpyro.sample("rate", distributions.Gamma(2.0, 1.0))
    with numpyro.plate("rows", len(days)):
        numpyro.sample("y", distributions.Poisson(rate * days), obs=visits)


@pytest.mark.slow
@pytest.mark.parametrize(("slip", "passes"), [(1, True), (9, False)])
def test_a_plain_program_s_hand_written_update_is_calibrated_only_if_it_is_right(slip, passes):
    def update(q, data):
        return zf.Gamma(slip * (2 + data["visits"].sum()), slip * (1 + data["days"].sum()))

    custom = zf.Custom(shared_rate, {"rate": zf.Gamma(1.0, 1.0)}, {"rate": update})
    result = calibrate(custom, data={"days": np.arange(1.0, 6), "visits": np.zeros(5, int)}, simulations=40)
    assert result.passed == passes
    assert passes or "intervals for rate are too narrow" in result.verdict


@pytest.mark.parametrize(
    ("model", "method", "words"),
    [
        (MODELS["zip"], "em", "point estimate"),
        (MODELS["zip"], "svi", "cannot be fitted"),
        (REGRESSION, "numpyro-nuts", "unaided"),
        ("zip", "cavi", "Give a model"),
        (zf.Custom(shared_rate, {"rate": zf.Gamma(1.0, 1.0)}), "cavi", "must be a dict"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(model, method, words):
    with pytest.raises(zf.InputError, match=words):
        calibrate(model, method, users=20, items=10)
