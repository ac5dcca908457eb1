"""`to_arviz`, through the calls that ArviZ's users make."""

import tracemalloc
import warnings
from dataclasses import replace

import arviz as az
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import sparse, stats
from scipy.special import logsumexp

import zipfact as zf
from zipfact.inference.registry import closed_forms

from support import MODELS, REGRESSION, as_counts, each_model, expected_counts, masked_counts, small_rows, table

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("ignore:Estimated shape parameter")
BPF, ZIP = MODELS["bpf"], MODELS["zip"]
GIBBS = zf.methods.Gibbs(chains=2, draws=50, warmup=20)
IS_OLD = az.__version__.startswith("0.")


def elpd(exported):
    result = az.loo(exported)
    return result.elpd_loo if IS_OLD else result.elpd


@pytest.fixture(scope="module")
def exports():
    counts = masked_counts()
    return {
        name: zf.fit(BPF, counts, method=one).to_arviz(draws=100, pointwise=True)
        for name, one in {"cavi": "cavi", "gibbs": GIBBS}.items()
    }


@pytest.mark.parametrize("method", ["cavi", "gibbs"])
def test_the_pointwise_groups_are_of_the_known_cells_at_the_posterior_s_draws(exports, method):
    exported = exports[method]
    observed, posterior = exported["observed_data"]["counts"], exported["posterior"]
    cells = observed["user"].to_numpy(), observed["item"].to_numpy()
    assert len(observed) == 45
    np.testing.assert_array_equal(observed, table()[cells])
    rates = np.einsum("cduk,cdik->cdui", posterior["user_taste"], posterior["item_taste"])[:, :, *cells]
    np.testing.assert_allclose(exported["log_likelihood"]["counts"], stats.poisson.logpmf(observed, rates), rtol=1e-4)
    residuals = (exported["posterior_predictive"]["counts"].to_numpy() - rates) / np.sqrt(rates)
    assert (residuals.mean(), residuals.std()) == pytest.approx((0, 1), abs=0.07)


def test_only_markov_chains_get_an_r_hat(exports, tmp_path):
    for method, exported in exports.items():
        summary = az.summary(exported, round_to="none")
        assert len(summary) == 28
        assert (
            summary["r_hat"].isna().all() == bool(az.rhat(exported)["user_taste"].isnull().all()) == (method == "cavi")
        )
        assert (az.ess(exported)["item_taste"] > 0).all()
        exported.to_netcdf(str(tmp_path / method))
    assert "approximation" in exports["cavi"]["posterior"].attrs["note"]
    assert "match_factors" in exports["gibbs"]["posterior"].attrs["note"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cavi", "gibbs"])
def test_arviz_plots_them(exports, method):
    for plot in (az.plot_trace, az.plot_ppc if IS_OLD else az.plot_ppc_rootogram):
        with warnings.catch_warnings(action="ignore"):
            plot(exports[method])
        assert pyplot.gcf().axes[0].has_data()
        pyplot.close("all")


def test_the_model_that_made_the_data_wins_arviz_s_comparison():
    counts = as_counts(table(15, 10, rate=5, density=0.5))
    fits = {model.name: zf.fit(model, counts, method=GIBBS) for model in (BPF, ZIP)}
    exported = {name: fit.to_arviz(pointwise=True) for name, fit in fits.items()}
    assert list(az.compare(exported).index) == ["zip", "bpf"]
    assert elpd(exported["zip"]) == pytest.approx(zf.diagnostics.loo(fits["zip"]).elpd, rel=1e-3)


@each_model(without=["zipf-user", "zipf-constant", "nmf-kl", "nmf-l2"], slow=["amp-zipf", "zipf-item", "regional"])
@pytest.mark.usefixtures("short_search")
def test_every_model_has_a_loo_by_each_closed_form_method(model):
    for method in closed_forms(model):
        fit = zf.fit(model, masked_counts(), method=GIBBS if method == "gibbs" else method, sweeps=10)
        if fit.posterior.is_point:
            with pytest.raises(zf.InputError, match="point estimate"):
                fit.to_arviz(pointwise=True)
            continue
        exported = fit.to_arviz(draws=100, pointwise=True)
        assert -5 * 45 < elpd(exported) < 0
        observed, replicates = (exported[group]["counts"] for group in ("observed_data", "posterior_predictive"))
        assert len(observed) == (fit.counts.nonzeros if model.name == "nnm" else 45)
        expected = expected_counts(fit)[observed["user"], observed["item"]]
        assert replicates.mean() == pytest.approx(expected.mean(), rel=0.1)


@pytest.mark.slow
def test_a_large_table_gives_every_fit_the_same_cells_in_the_table_s_proportions():
    counts = zf.Counts.from_sparse(sparse.random_array((2000, 2000), density=0.005, rng=0), kind="binary")
    fit = zf.fit(ZIP, counts, sweeps=2)
    tracemalloc.start()
    exported = fit.to_arviz(draws=1000, pointwise=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400e6  # all the cells would take 32e9
    observed = exported["observed_data"]["counts"]
    other = zf.fit(replace(BPF, factors=1), counts, sweeps=2).to_arviz(draws=2, pointwise=True, seed=5)
    assert observed.equals(other["observed_data"]["counts"])
    assert (observed.size, observed.mean(), observed["weight"].sum()) == pytest.approx((10_000, 0.005, 4e6))
    assert "10,000 of 4,000,000 cells" in exported["log_likelihood"].attrs["note"]


def test_a_sample_with_hardly_a_stored_pair_is_warned_of():
    counts = zf.Counts.from_sparse(sparse.random_array((2000, 2000), density=1e-4, rng=0), kind="binary")
    fit = zf.fit(ZIP, counts, sweeps=2)
    with pytest.warns(zf.FitWarning, match="only 1 stored"):
        fit.to_arviz(draws=2, pointwise=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["numpyro-svi", zf.methods.NumPyroNUTS(chains=2, draws=50, warmup=50)], ids=["svi", "nuts"]
)
def test_a_regression_by_the_generic_methods_has_a_loo(method):
    counts = zf.Counts.from_rows(small_rows(), value="count")
    exported = zf.fit(REGRESSION, counts, method=method).to_arviz(draws=100, pointwise=True)
    best = zf.fit(REGRESSION, counts).objective[-1]
    assert best - 12 < elpd(exported) < best - 2  # six parameters
    assert "rate[age]" in az.summary(exported).index


def poisson_rates(sites, data):
    return stats.poisson.logpmf(data["y"], sites["rate"] * data["t"])


def summed_labels(sites, data):
    each = stats.norm.logpdf(data["y"][:, None], sites["centres"], sites["precisions"] ** -0.5)
    return logsumexp(each, 1, sites["weights"])


def summed_split_and_gate(sites, data):
    counted = stats.poisson.pmf(data["r"], sites["theta"] @ sites["beta"].T)
    return np.log(sites["p"] * counted + (1 - sites["p"]) * (data["r"] == 0))


def given_switches(sites, data):
    return stats.norm.logpdf(data["y"], data["x"] @ (sites["on"] * sites["w"]), sites["tau"] ** -0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("maker", "framework", "method", "name", "oracle"),
    [
        ("hierarchy", "numpyro", "cavi", "y", poisson_rates),
        ("mixture", "pyro", "cavi", "y", summed_labels),
        ("mixture", "numpyro", zf.methods.NumPyroNUTS(chains=2, draws=50, warmup=50), "y", summed_labels),
        ("zipf", "numpyro", "cavi", "r", summed_split_and_gate),
        ("spike_and_slab", "pyro", "cavi", "y", given_switches),
    ],
)
def test_a_plain_program_has_the_likelihood_of_each_observation(maker, framework, method, name, oracle):
    programs = pytest.importorskip("support.programs")
    one = programs.case(getattr(programs, maker), framework)
    fit = zf.fit(zf.Custom(one.program, one.q, splits=one.splits), one.data, method=method)
    exported, data = (
        fit.to_arviz(draws=100, pointwise=True),
        {key: np.asarray(value) for key, value in one.data.items()},
    )
    last = {site: values.to_numpy()[-1, -1] for site, values in exported["posterior"].items()}
    np.testing.assert_allclose(exported["log_likelihood"][name][-1, -1], oracle(last, data), rtol=1e-6)
    np.testing.assert_array_equal(exported["observed_data"][name], data[name])
    replicates = exported["posterior_predictive"][name]
    assert replicates.shape[2:] == data[name].shape
    assert 0.7 < replicates.std() / data[name].std() < 1.4
    assert np.isfinite(elpd(exported))


@pytest.mark.slow
def test_masked_observations_are_left_out_and_a_few_summed_switches_are_drawn_again():
    import numpyro
    from numpyro import distributions

    def masked(y, seen):
        rate = numpyro.sample("rate", distributions.Gamma(2.0, 1.0))
        numpyro.sample("y", distributions.Poisson(rate).expand([4]).mask(seen), obs=y)

    def switched(y, size):
        rate = numpyro.sample("rate", distributions.Gamma(2.0, 1.0))
        on = numpyro.sample("on", distributions.Bernoulli(0.1).expand([size]))
        numpyro.sample("y", distributions.Normal(on.sum() * rate, 1.0).expand([4]), obs=y)

    y, q = np.array([1.0, 99, 2, 3]), {"rate": zf.Gamma(1.0, 1.0)}
    exported = zf.fit(zf.Custom(masked, q), {"y": y, "seen": y < 9}).to_arviz(draws=50, pointwise=True)
    assert exported["observed_data"]["y"].to_numpy().tolist() == [1, 2, 3]
    assert exported["log_likelihood"]["y"].shape == exported["posterior_predictive"]["y"].shape == (1, 50, 3)
    custom = zf.Custom(switched, q | {"on": zf.Bernoulli(0.5)})
    few, many = (zf.fit(custom, {"y": y, "size": size}, method="numpyro-svi", sweeps=10) for size in (1, 9))
    exported = few.to_arviz(draws=20, pointwise=True)
    rates = exported["posterior"]["rate"].to_numpy()[..., None]  # 99 leaves no doubt that the switch is on
    np.testing.assert_allclose(exported["log_likelihood"]["y"], stats.norm.logpdf(y, rates))
    with pytest.raises(zf.InputError, match="depends on 'on'"):
        many.to_arviz(draws=5, pointwise=True)
