"""The generic methods run for every model, return the same kind of fit, and leave no trace."""

import jax
import numpy as np
import numpyro
import pyro
import pytest
import torch

import zipfact as zf

from support import MODELS, VARIANTS, as_counts, expected_counts, small_counts, table

COUNTS = as_counts(table(), user_ids="abcdef")
BRIEF = [
    zf.methods.NumPyroSVI(),
    zf.methods.PyroSVI(),
    zf.methods.NumPyroNUTS(chains=2, max_tree_depth=3),
    zf.methods.PyroNUTS(max_tree_depth=3),
]
QUICK = [("zip", "numpyro-svi"), ("zip", "numpyro-nuts"), ("hpf", "pyro-svi"), ("nnm", "pyro-nuts")]


def assert_serves(fit, path):
    posterior = fit.to_arviz().posterior
    for site, axes in fit.model.sites.items():
        assert posterior[site].dims == ("chain", "draw", *axes)
        if "user" in axes:
            assert posterior[site]["user"].values.tolist() == list("abcdef")
    fit.save(path)
    assert np.array_equal(expected_counts(zf.load(path)), expected_counts(fit))
    assert np.isfinite(zf.recommend(fit)["score"]).all()
    assert np.isfinite(fit.objective).all()


def case(name, method):
    """Each takes seconds to compile, so most are left to the long run."""
    slow = (name, method.name) not in QUICK
    return pytest.param(name, method, id=f"{name} {method.name}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(("name", "method"), [case(n, m) for n in MODELS if n not in VARIANTS for m in BRIEF])
@pytest.mark.usefixtures("short_search")
def test_every_model_runs_under_every_generic_method(name, method, tmp_path):
    fit = zf.fit(MODELS[name], COUNTS, method=method, sweeps=20)
    assert fit.method == method.name
    assert_serves(fit, tmp_path / "fit")


@pytest.mark.parametrize("method", [pytest.param(zf.methods.NumPyroSVI, marks=pytest.mark.slow), zf.methods.PyroSVI])
@pytest.mark.parametrize("guide", ["low-rank", "point"])
def test_other_guides(method, guide, tmp_path):
    fit = zf.fit(MODELS["bpf"], COUNTS, method=method(guide=guide), sweeps=100)
    assert fit.objective[-10:].mean() > fit.objective[:3].mean()
    assert fit.posterior.is_point == (guide == "point")
    assert_serves(fit, tmp_path / "fit")


def test_a_full_rank_guide_is_refused_on_a_large_table():
    with pytest.raises(zf.InputError, match="low-rank"):
        zf.fit(zf.models.BPF(), small_counts(200, 10), method=zf.methods.NumPyroSVI(guide="full-rank"))


@pytest.mark.parametrize("method", [pytest.param("numpyro-svi", marks=pytest.mark.slow), "pyro-svi"])
def test_init_is_where_svi_begins(method):
    earlier = zf.fit(MODELS["bpf"], COUNTS)
    later = zf.fit(MODELS["bpf"], COUNTS, method=method, sweeps=1, init=earlier)
    np.testing.assert_allclose(expected_counts(later), expected_counts(earlier), rtol=0.25)


@pytest.mark.slow
def test_fits_are_seeded_and_change_no_global_state():
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    for method in ("pyro-svi", "numpyro-svi"):
        one, two = (zf.fit(MODELS["zip"], COUNTS, method=method, sweeps=5) for _ in range(2))
        assert np.array_equal(one.objective, two.objective)
    assert not list(pyro.get_param_store().keys())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (torch.get_num_threads(), torch.get_default_dtype()) == (threads, torch.float32)
    assert not jax.config.jax_enable_x64


def test_a_variational_fit_offers_no_chains_to_diagnose(tmp_path):
    fit = zf.fit(MODELS["bpf"], COUNTS)
    tree = fit.to_arviz()
    assert "R-hat" in tree.posterior.attrs["note"]
    np.testing.assert_allclose(
        tree.posterior["user_taste"].mean(("chain", "draw")), fit.to_frames()["user_taste"], rtol=0.2
    )
    tree.to_netcdf(tmp_path / "fit.nc")


def with_param(y):
    log_rate = pyro.param("log_rate", torch.zeros((), dtype=torch.float64))
    pyro.sample("unused", pyro.distributions.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", pyro.distributions.Poisson(log_rate.exp()), obs=y)


def with_param_in_numpyro(y):
    numpyro.sample("unused", numpyro.distributions.Normal())
    numpyro.sample("y", numpyro.distributions.Poisson(jax.numpy.exp(numpyro.param("log_rate", 0.0))), obs=y)


@pytest.mark.parametrize(("program", "method"), [(with_param, "pyro-svi"), (with_param_in_numpyro, "numpyro-svi")])
def test_a_programs_own_params_are_learnt_and_reported(program, method, tmp_path):
    custom, data = zf.Custom(program, {"unused": zf.Normal(0, 1)}), {"y": np.array([4.0, 5.0, 9.0])}
    for _ in ("fitted", "read back"):
        fit = zf.fit(custom, data, method=method, sweeps=200, checkpoint=tmp_path / "c", resume=True)
        assert fit.params == {"log_rate": pytest.approx(np.log(6), abs=0.02)}
