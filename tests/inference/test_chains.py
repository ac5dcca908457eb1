"""When Gibbs chains stop, what is kept of them, and how they are judged."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

import zipfact as zf
from zipfact.inference import limits
from zipfact.inference.kernels.randomness import polya_gamma
from zipfact.inference.posterior.mixing import ess, in_different_modes, mixing, r_hat
from zipfact.inference.registry import closed_forms

from support import MODELS, small_counts


def wandering(memory, seed=0):
    return lfilter([1], [1, -memory], np.random.default_rng(seed).normal(size=(4, 600, 20)), axis=1)


@pytest.mark.parametrize("memory", [0, 0.9])
def test_r_hat_and_ess_are_those_of_arviz(memory):
    values = wandering(memory) + 0.1 * np.arange(4)[:, None, None]
    np.testing.assert_allclose(r_hat(values), array_stats.rhat(values, chain_axis=0, draw_axis=1), rtol=1e-8)
    np.testing.assert_allclose(ess(values), array_stats.ess(values, chain_axis=0, draw_axis=1), rtol=0.05)


def test_steady_chains_that_lie_apart_are_in_different_modes_and_slow_ones_are_not():
    assert in_different_modes(wandering(0.5) + np.array([0, 0, 2, 2])[:, None, None])
    assert not in_different_modes(wandering(0.999))


def test_chains_stop_once_they_have_mixed_and_say_so():
    fit = zf.fit(MODELS["bpf"], small_counts(), method=zf.methods.Gibbs(budget=1500))
    _, length, budget = fit.posterior.monitor["sweeps"]
    assert fit.converged
    assert length < budget == 1500
    assert f"converged in {length:,} sweeps" in repr(fit)


def test_chains_that_have_not_mixed_stop_at_their_budget_and_say_so():
    with pytest.warns(zf.ConvergenceWarning, match="whole budget of 24 sweeps"):
        fit = zf.fit(MODELS["bpf"], small_counts(30, 30, rate=20), method=zf.methods.Gibbs(budget=24))
    assert not fit.converged


@pytest.mark.slow
def test_a_run_that_keeps_few_draws_has_the_moments_and_the_r_hat_of_them_all(monkeypatch, tmp_path):
    def run():
        return zf.fit(MODELS["bpf"], small_counts(), method="gibbs", sweeps=300)

    whole = run()
    monkeypatch.setattr(limits, "MAX_STORED_VALUES", 1)
    run().save(tmp_path / "m")
    thinned = zf.load(tmp_path / "m")
    assert (whole.posterior.length, thinned.posterior.length) == (150, 8)
    np.testing.assert_allclose(*(one.posterior.moments("item_taste") for one in (whole, thinned)), rtol=1e-3)
    wanted, found = (mixing(one.model, one.counts, one.posterior) for one in (whole, thinned))
    assert found[:2] == pytest.approx(wanted[:2], rel=1e-2)


@pytest.mark.parametrize("tilt", [1e-6, 1.0, -4.0, 30.0])
def test_polya_gamma_draws_have_their_laplace_transform(tilt):
    rng = np.random.default_rng(0)
    drawn = np.array([polya_gamma(tilt, rng) for _ in range(10_000)])
    for at in (1, 10):
        wanted, found = np.cosh(tilt / 2) / np.cosh(np.sqrt(tilt**2 / 4 + at / 2)), np.exp(-at * drawn)
        assert found.mean() == pytest.approx(wanted, abs=4 * found.std() / 100)


def test_a_model_without_cells_is_judged_and_exported_by_its_sites():
    @dataclass(frozen=True, kw_only=True)
    class WithoutCells(zf.models.ZIP):
        quantities: ClassVar = ()

    zf.experimental.register(WithoutCells, gibbs=closed_forms(MODELS["zip"])["gibbs"])
    fit = zf.fit(WithoutCells(), small_counts(), method=zf.methods.Gibbs(budget=600))
    wanted = r_hat(np.dstack(list(fit.posterior.sites.values()))).max()
    assert fit.converged
    assert mixing(fit.model, fit.counts, fit.posterior).r_hat == pytest.approx(wanted)
    assert set(fit.to_frames()) == {"gate", "rate"}
