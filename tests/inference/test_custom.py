"""A plain program under `fit` and `compare`."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import zipfact as zf
from zipfact.inference.elementwise.marginal import log_marginal
from zipfact.inference.elementwise.problem import Problem
from zipfact.models.core.namespace import bind

from support import assert_never_falls, programs
from support.programs import MAKERS, case


def custom(one, updates=None):
    return zf.Custom(one.program, one.q, updates)


@pytest.mark.parametrize("maker", MAKERS, ids=lambda maker: maker.__name__)
def test_derived_updates_climb_to_a_fixed_point_of_the_hand_written_ones(maker):
    one = case(maker, "pyro")
    derived = zf.fit(custom(one), one.data, tol=1e-14, sweeps=3000)
    assert (derived.converged, derived.objective_name) == (True, "elbo")
    assert_never_falls(derived.objective, 1e-12)
    given = zf.fit(custom(one, one.updates), one.data, init=derived, sweeps=1)
    for site, frame in given.to_frames().items():
        np.testing.assert_allclose(frame, derived.to_frames()[site], rtol=1e-3, atol=1e-6)


def test_the_given_updates_are_the_ones_that_run():
    one = case(programs.hierarchy, "pyro")
    fit = zf.fit(custom(one, {"scale": lambda q, data: zf.Gamma(7, 2)}), one.data)
    np.testing.assert_allclose(fit.to_frames()["rate"]["mean"], (1.8 + one.data["y"]) / (3.5 + one.data["t"]), 1e-6)


@pytest.mark.slow
def test_restarts_leave_a_symmetric_start():
    one = case(programs.mixture, "pyro")
    stuck = custom(one._replace(q=one.q | {"centres": zf.Normal(0, 1)}))
    assert zf.fit(stuck, one.data, restarts=3).objective[-1] > zf.fit(stuck, one.data).objective[-1] + 10
    tree = zf.fit(custom(one), one.data).to_arviz(draws=5)
    assert tree["posterior"]["z"].shape == (1, 5, 45)


def test_the_generic_methods_get_the_program_with_its_discrete_sites_summed_out():
    one, ppl = case(programs.mixture, "pyro"), bind("pyro")
    weights, centres, precisions = np.array([0.2, 0.3, 0.5]), np.array([-4.0, 0.5, 4]), np.array([0.5, 1, 2])
    values = {"weights": ppl.array(weights), "centres": ppl.array(centres), "precisions": ppl.array(precisions)}
    wanted = logsumexp(stats.norm.logpdf(one.data["y"].numpy()[:, None], centres, precisions**-0.5), 1, weights).sum()
    wanted += stats.dirichlet.logpdf(weights, [1.5] * 3) + stats.norm.logpdf(centres, 0.5, 4).sum()
    wanted += stats.gamma.logpdf(precisions, 2, scale=1 / 1.5).sum()
    found = log_marginal(Problem(one.program, one.data, one.q, None).summing(["z"]), values, ppl)
    assert float(found) == pytest.approx(wanted, rel=1e-12)


@pytest.mark.parametrize(
    ("written_in", "maker", "method"),
    [
        pytest.param("pyro", programs.mixture, "pyro-svi", marks=pytest.mark.slow),
        pytest.param("numpyro", programs.hierarchy, "numpyro-nuts", marks=pytest.mark.slow),
        pytest.param("pyro", programs.hierarchy, "numpyro-nuts", marks=pytest.mark.slow),
        pytest.param("numpyro", programs.mixture, "numpyro-svi", marks=pytest.mark.slow),
    ],
)
def test_a_generic_method_finds_the_means_of_cavi(written_in, maker, method):
    one = case(maker, written_in)
    wanted = zf.fit(custom(one), one.data).posterior.factors
    for site, frame in zf.fit(custom(one), one.data, method=method, sweeps=400).to_frames().items():
        sd = np.std([wanted[site].draw(rng) for rng in np.random.default_rng(0).spawn(200)], axis=0)
        assert (np.abs(frame["mean"] - wanted[site].mean) < 0.7 * sd).all()


@pytest.mark.slow
@pytest.mark.parametrize("written_in", ["numpyro", "pyro"])
def test_pyro_nuts_samples_the_log_joint_of_a_program_of_either_framework(written_in):
    one = case(programs.hierarchy, written_in)
    fit = zf.fit(custom(one), one.data, method=zf.methods.PyroNUTS(chains=1, max_tree_depth=4), sweeps=20)
    rate, scale = (fit.posterior.sites[site][0, -1] for site in ("rate", "scale"))
    wanted = stats.gamma.logpdf(rate, 1.8, scale=1 / scale) + stats.poisson.logpmf(
        one.data["y"], rate * np.asarray(one.data["t"])
    )
    assert fit.objective[-1] == pytest.approx(wanted.sum() + stats.gamma.logpdf(scale, 0.7, scale=1 / 1.3))


@pytest.mark.slow
def test_compare_takes_a_deterministic_site():
    one = case(programs.hierarchy, "pyro")
    with pytest.raises(zf.InputError, match="'scale', 'means'"):
        zf.compare(custom(one), one.data, quantity="nothing")
    comparison = zf.compare(
        custom(one := case(programs.hierarchy)), one.data, methods=["numpyro-svi", "cavi"], quantity="means"
    )
    wanted = comparison.fits["cavi"].to_frames()["rate"]["mean"] * one.data["t"]
    np.testing.assert_allclose(comparison.moments["cavi"].mean, wanted, rtol=0.05)
    assert comparison.table.loc["numpyro-svi", "correlation"] > 0.99


@pytest.mark.slow
def test_compare_runs_nuts_on_a_program_whose_discrete_sites_depend_on_each_other():
    one = case(programs.spike_and_slab)
    comparison = zf.compare(custom(one), one.data)
    assert comparison.reference == "numpyro-nuts"
    assert comparison.table.loc["cavi", "sd_ratio"] < 1


@pytest.mark.filterwarnings("ignore::zipfact.FitWarning")
@pytest.mark.parametrize("framework", [pytest.param("numpyro", marks=pytest.mark.slow), "pyro"])
def test_generic_svi_learns_a_param_and_takes_any_site_name(framework):
    ppl, dist, xp, _ = vars(programs.FRAMEWORKS[framework]).values()

    def program(y):
        ppl.sample(
            "a.y", dist.Normal(ppl.sample("a.mean", dist.Normal(ppl.param("centre", xp.zeros(())), 1.0)), 1.0), obs=y
        )

    data, q = {"y": np.array(3.0)}, {"a.mean": zf.Normal(0, 1)}
    fit = zf.fit(zf.Custom(program, q), data, method=f"{framework}-svi", sweeps=500)
    assert fit.to_frames()["a.mean"]["mean"].item() == pytest.approx(3, abs=0.3)  # 1.5 if the centre stayed at 0


def test_what_a_custom_fit_cannot_do_is_refused():
    one = case(programs.hierarchy, "pyro")
    fit = zf.fit(custom(one), one.data)
    for attempt in (
        lambda: zf.recommend(fit, 0),
        lambda: zf.predict(fit, [(0, 0)]),
    ):
        with pytest.raises(zf.InputError, match="Custom"):
            attempt()
    with pytest.raises(zf.InputError, match="cannot be fitted by gibbs"):
        zf.fit(zf.Custom(one.program, one.q, {"any": print}), one.data, method="gibbs")
    with pytest.raises(zf.InputError, match="init must be"):
        zf.fit(custom(other := case(programs.regression, "pyro")), other.data, init=fit)
