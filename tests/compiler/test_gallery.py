"""Every program of the gallery, against NumPyro's own density, against its generated source, and across methods."""

import sys
import types
from functools import cache

import jax
import numpy as np
import numpyro
import pytest
from numpyro.infer.util import log_density

import zipfact as zf
from zipfact.inference.compiler import auxiliaries
from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.engine import Engine
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Point

from support import slow_but
from support.gallery import GALLERY, ONLY_NUMPYRO, bound

# One program for each kind of auxiliary variable and of family is in the quick suite.
_QUICK = ("hierarchy_in_plates", "cell_covariate", "masked", "bernoulli_link", "zero_inflated_factors", "learnt_shape")
_QUICK += ("lda_of_counts", "wishart_mixture", "robust_regression", "logistic_regression", "hidden_markov")
each_program = pytest.mark.parametrize("name", slow_but(GALLERY, *_QUICK))


@cache
def fitted(name):
    program, data = bound(name, as_sparse=True)
    return zf.fit(zf.Custom(program), data, sweeps=25, tol=0)


def log_joint(compiled, values):
    engine = Engine(compiled.joint, compiled.rules, Kernels())
    return engine.objective(engine.expectations({site: Point(value) for site, value in values.items()}))


@each_program
def test_the_terms_add_up_to_the_programs_own_log_density(name):
    compiled, rng = fitted(name).model.compiled, np.random.default_rng(0)
    values = {site: np.asarray(factor.draw(rng)) for site, factor in fitted(name).posterior.factors.items()}
    program, data = bound(name)
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        given = {site: one.astype(int) if site == "z" else one for site, one in values.items()}
        expected = float(jax.jit(lambda *both: log_density(program, (), *both)[0])(data, given))
    # JAX's betaln, which NumPyro's negative binomial uses, is itself 3e-7 from SciPy's.
    expected = pytest.approx(expected, rel=1e-7 if name == "negative_binomial" else 1e-9)
    assert log_joint(compiled, values) == expected
    if name not in ONLY_NUMPYRO:
        assert log_joint(Compiled(*bound(name, "pyro")), values) == expected


@each_program
def test_the_elbo_never_falls(name):
    objective = fitted(name).objective
    assert np.diff(objective).min() > -1e-9 * abs(objective[-1])


def module_of(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "generated", module := types.ModuleType("generated"))
    exec(compile(source, "generated", "exec"), module.__dict__)
    return module


def in_module(module, factor):
    if isinstance(factor, zf.Bernoulli):
        return module.Categorical(np.stack([1 - factor.probs, factor.probs], -1))
    return getattr(module, type(factor).__name__)(*factor.parameters.values())


# The fit solves for several Normal sites at once, where the source takes them in turn.
_IN_ANOTHER_ORDER = ("regression", "varying_intercepts", "non_centred", "logistic_regression")


@each_program
def test_the_generated_source_has_the_fits_elbo_and_takes_its_steps(name, monkeypatch):
    data, fit = bound(name, as_sparse=True)[1], fitted(name)
    found = zf.Formulas(fit.model.compiled)
    source = found.source()
    assert "zipfact" not in source
    module = module_of(source, monkeypatch)
    q = {site: in_module(module, factor) for site, factor in fit.posterior.factors.items()}
    assert module.elbo(q, module.prepare(data)) == pytest.approx(fit.objective[-1], rel=1e-10)
    _, elbos = module.fit(data, sweeps=2, q=q)
    assert elbos[-1] > fit.objective[-1] - 1e-8
    if name not in _IN_ANOTHER_ORDER:
        later = zf.fit(fit.model, fit.counts, init=fit, sweeps=2, tol=0)
        assert elbos == pytest.approx(later.objective, rel=1e-9)
    assert np.diff(module.fit(data, sweeps=4)[1]).min() > -1e-7
    for site in q:
        assert f"q({site}" in str(found)
    assert found.latex().count("{") == found.latex().count("}")


@each_program
def test_minibatches_stay_at_an_optimum_and_climb_toward_it(name):
    fit = fitted(name)
    further = zf.fit(fit.model, fit.counts, method=zf.methods.SVI(batch=4), init=fit, sweeps=12, tol=0)
    batch = zf.fit(fit.model, fit.counts, init=fit, sweeps=12, tol=0)
    assert further.objective[-1] > batch.objective[-1] - 0.01 * abs(batch.objective[-1])


@each_program
def test_a_saved_fit_opens_whole(name, tmp_path):
    fit = fitted(name)
    fit.save(tmp_path / "fit")
    again = zf.load(tmp_path / "fit", model=zf.Custom(bound(name)[0]))
    for moment in ("mean", "sd"):
        for site, frame in fit.to_frames(moment).items():
            assert frame.equals(again.to_frames(moment)[site])


@pytest.mark.parametrize(
    "name", ["wishart_mixture", "robust_regression", "hidden_markov", "dirichlet_users", "regression"]
)
def test_draws_of_a_factor_have_its_moments(name):
    fit, rng = fitted(name), np.random.default_rng(0)
    for site, factor in fit.posterior.factors.items():
        draws = np.array([factor.draw(rng) for _ in range(2000)])
        draws = np.eye(2)[draws.astype(int)] if site == "z" else draws
        mean, sd = (fit.to_frames(moment)[site].to_numpy().reshape(draws.shape[1:]) for moment in ("mean", "sd"))
        assert (abs(draws.mean(0) - mean) < 5 * sd / np.sqrt(2000) + 1e-3).all()
        assert draws.std(0) == pytest.approx(sd, rel=0.15, abs=0.03)


_WITHOUT_LABELS = [name for name in GALLERY if "mixture" not in name and name not in ("hidden_markov", "lda_of_tokens")]


def assert_meets_steins_identity(name):
    """Under the posterior, E[x ∂ log p / ∂x] is −1 for each unconstrained entry, whatever mode a chain is in."""
    program, data = bound(name)
    fit = zf.fit(zf.Custom(program), data, method=zf.methods.Gibbs(chains=1, warmup=200, draws=2400))
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        data = jax.tree.map(jax.numpy.asarray, jax.tree.map(np.nan_to_num, data))
        model = lambda: program(**data)  # noqa: E731
        draws = {site: values[0].astype(float) for site, values in fit.posterior.sites.items()}
        free = jax.vmap(lambda sites: numpyro.infer.util.unconstrain_fn(model, (), {}, sites))(draws)
        slopes = jax.jit(jax.vmap(jax.grad(lambda one: -numpyro.infer.util.potential_energy(model, (), {}, one))))(free)
    for site in free:
        gap = np.reshape(free[site] - np.median(free[site], 0), (2400, -1))
        slope = np.reshape(slopes[site], (2400, -1))
        for figures in (slope.mean(1), (gap * slope).mean(1) + 1):
            runs = figures.reshape(24, -1).mean(1)
            assert abs(runs.mean()) < 5 * runs.std(ddof=1) / np.sqrt(24), site


@pytest.mark.slow
@pytest.mark.parametrize("name", [one for one in _WITHOUT_LABELS if one != "zero_inflation_by_indicators"])
def test_gibbs_draws_meet_steins_identity(name):
    assert_meets_steins_identity(name)


@pytest.mark.slow
def test_that_identity_sees_a_wrong_auxiliary_draw(monkeypatch):
    right = auxiliaries.polya_gamma
    monkeypatch.setattr(auxiliaries, "polya_gamma", lambda *given: 1.3 * right(*given))
    with pytest.raises(AssertionError):
        assert_meets_steins_identity("logistic_regression")
