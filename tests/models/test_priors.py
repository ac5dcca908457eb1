"""Default priors follow the table's scale."""

from dataclasses import replace

import numpy as np
import pytest

import zipfact as zf
from zipfact.models import AMPZIPF, BPF, GRZIPF, HPF, NMF, ZIP, ZIPF
from zipfact.models.core.cells import Grid

from support import ROOT, slow_but, table


def planted(mean, users, items):
    rng = np.random.default_rng(0)
    return zf.Counts.from_sparse(rng.poisson(mean * rng.gamma(1, 1, (users, 3)) @ rng.gamma(1, 1, (3, items)) / 3))


TABLES = {
    "visits": zf.read(ROOT / "examples" / "visits.csv"),
    "sparse": planted(0.01, 300, 200),
    "dense": planted(3, 30, 20),
    "large counts": planted(1e4, 30, 20),
}
METHODS = {"cavi": "cavi", "svi": "svi", "gibbs": zf.methods.Gibbs(chains=1, draws=30, warmup=100)}


def predicted_over_observed(fit):
    cells = Grid.whole(*fit.counts.shape)
    totals = [fit.model.expected_at(sites, cells).sum() for sites in fit.posterior.for_means()]
    return np.mean(totals) / fit.counts.total


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("method", slow_but(["cavi", "svi", "gibbs"], "cavi"))
@pytest.mark.parametrize("model", [BPF(), HPF()], ids=["bpf", "hpf"])
def test_the_predicted_total_is_the_observed_one(model, method, name):
    fit = zf.fit(model, TABLES[name], method=METHODS[method])
    assert predicted_over_observed(fit) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["visits", "sparse"])
@pytest.mark.parametrize(
    "model", [GRZIPF(), ZIPF(), pytest.param(AMPZIPF(), marks=pytest.mark.slow)], ids=lambda m: m.name
)
def test_so_it_is_under_the_models_of_exposure(model, name):
    assert predicted_over_observed(zf.fit(model, TABLES[name], sweeps=40)) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_so_it_is_for_nmf_by_a_method_that_uses_its_priors():
    assert predicted_over_observed(zf.fit(NMF(), TABLES["visits"], method="numpyro-svi")) == pytest.approx(1, abs=0.1)


def test_a_few_large_counts_are_not_pulled_toward_1():
    fit = zf.fit(ZIP(), zf.Counts.from_values([0, 0, 1000, 1040, 960]))
    assert fit.posterior.factors["rate"].mean == pytest.approx(1000, rel=0.01)


def test_a_prior_that_is_given_is_obeyed_however_ill_it_fits():
    fit = zf.fit(BPF(user_rate=0.3), TABLES["visits"])
    assert fit.model.user_rate == 0.3
    assert predicted_over_observed(fit) > 1.5


@pytest.mark.parametrize("model", [BPF(), HPF(), GRZIPF(), ZIPF(), AMPZIPF(), NMF(), ZIP()], ids=lambda m: m.name)
def test_priors_that_were_filled_in_stay_on_another_table(model):
    filled = model.for_counts(TABLES["visits"])
    assert filled.for_counts(TABLES["dense"]) == filled != model.for_counts(TABLES["dense"])


def test_a_fit_saves_the_numbers(tmp_path):
    counts = TABLES["visits"]
    zf.fit(BPF(factors=2, item_rate=0.6), counts, sweeps=2).save(tmp_path / "m")
    model = zf.load(tmp_path / "m").model
    assert 2 * (0.3 / model.user_rate) * (0.3 / 0.6) == pytest.approx(counts.total / counts.known_cells)


def test_only_a_setting_that_is_left_to_the_data_may_be_none():
    with pytest.raises(zf.InputError, match="item_rate"):
        replace(BPF(), item_rate=None)


@pytest.mark.slow
@pytest.mark.parametrize("model", [BPF(), HPF(), GRZIPF(), ZIPF(), NMF()], ids=lambda model: model.name)
def test_default_settings_simulate_counts_of_an_ordinary_size(model):
    counts = zf.simulate(model, users=40, items=30).counts
    assert 0.5 < counts.total / counts.known_cells < 50


@pytest.mark.parametrize("kind", [BPF, HPF, GRZIPF, ZIPF, NMF], ids=lambda kind: kind.name)
def test_default_priors_stay_finite_on_a_huge_count_tiny_counts_and_tiny_shapes(kind):
    values = table().astype(float)
    towering = np.where(np.arange(values.size).reshape(values.shape) == 0, 1e9, values)
    cases = [(towering, {}), (values * 1e-6, {}), (values, {"user_shape": 1e-3, "item_shape": 1e-3})]
    for given, settings in cases:
        fit = zf.fit(kind(factors=2, **settings), zf.Counts.from_sparse(given), sweeps=20)
        assert np.isfinite(zf.recommend(fit)["score"]).all()
