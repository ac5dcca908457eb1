"""An interval that is printed holds what it claims, and any other is withheld with the reason."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Cells
from zipfact.serving import predicting, sampled
from zipfact.serving.dispersion import overdispersion

from support import MODELS, each_model, small_counts

m = zf.models
ROWS, COLUMNS = np.indices((100, 80)).reshape(2, -1)
PAIRS = pd.DataFrame({"user": ROWS, "item": COLUMNS})


@cache
def plays():
    """Each user has a scale of counts of their own, and the tails are heavy. A fifth of the pairs are held out."""
    rng = np.random.default_rng(0)
    present = zf.simulate(m.BPF(factors=3, user_rate=8), users=150, items=200).counts.matrix.toarray() > 0
    values = present * np.ceil(rng.lognormal(rng.normal(4, 1.5, (150, 1)), 1, present.shape))
    rows, columns = np.nonzero(held := present & (rng.random(present.shape) < 0.2))
    return zf.Counts.from_sparse(values * ~held), pd.DataFrame({"user": rows, "item": columns}), values[held]


def share_inside(found, truth):
    return np.mean((found["low"] <= truth) & (truth <= found["high"]))


@pytest.mark.parametrize(
    "planted",
    [
        m.BPF(factors=4, user_rate=3),
        *(pytest.param(kind(factors=3), marks=pytest.mark.slow) for kind in (m.HPF, m.NBF, m.Hurdle, m.ZIPF)),
    ],
    ids=lambda model: model.name,
)
def test_a_default_fit_gives_intervals_that_hold_where_its_own_posterior_would_not(planted):
    counts, truth = zf.simulate(planted, users=100, items=80)
    fit = zf.fit(type(planted)(factors=planted.factors), counts)
    rates, cells = fit.model.rate_at(truth, Cells(ROWS, COLUMNS)), Cells(ROWS, COLUMNS)
    assert 0.87 <= share_inside(zf.predict(fit, PAIRS, of="rate"), rates) <= 0.93
    own = CellPosterior(fit.posterior, {}, cells).draws(fit.model.rate_at, 200, np.random.default_rng(0))[0]
    assert share_inside(dict(zip(("low", "high"), np.quantile(own, [0.05, 0.95], axis=0), strict=True)), rates) < 0.85


def test_lists_and_means_do_not_pay_for_the_sampler_and_intervals_pay_once(monkeypatch):
    runs, run = [], sampled.gibbs_run
    monkeypatch.setattr(sampled, "gibbs_run", lambda *given: runs.append(1) or run(*given))
    fit = zf.fit(MODELS["bpf"], small_counts())
    zf.recommend(fit)
    assert list(zf.predict(fit, [(0, 1)], intervals=False)) == ["user", "item", "prediction"]
    assert not runs
    assert zf.predict(fit, [(0, 1)], of="rate").equals(zf.predict(fit, [(0, 1)], of="rate"))
    assert len(runs) == 1


@pytest.mark.parametrize("limit", ["MAX_SECONDS", "MAX_PAIRS"])
def test_intervals_that_cost_too_much_are_withheld_until_asked_for(limit, monkeypatch):
    monkeypatch.setattr(predicting, limit, 0)
    fit = zf.fit(MODELS["bpf"], small_counts())
    with pytest.warns(zf.FitWarning, match="zipfact predict --intervals"):
        assert zf.predict(fit, [(0, 1)], of="rate")["low"].isna().all()
    assert zf.predict(fit, [(0, 1)], of="rate", intervals=True)["low"].notna().all()


@each_model(without=["nmf-l2", "nnm", "gr-zipf", "gr-zipf-poisson", "amp-zipf"])
def test_the_positive_value_is_the_mean_of_the_counts_above_zero(model):
    fit, rng = zf.fit(model, small_counts(), sweeps=5), np.random.default_rng(0)
    sites = {**next(fit.posterior.for_means()), **fit.model.inputs(fit.counts)}
    observation = fit.model.observation(sites, Cells(np.full(50_000, 1), np.full(50_000, 2)))
    drawn, wanted = observation.draw(rng), zf.predict(fit, [(1, 2)], of="positive", intervals=False)["prediction"][0]
    assert drawn[drawn > 0].mean() == pytest.approx(wanted, rel=0.03)
    assert observation.draw_positive(rng).mean() == pytest.approx(wanted, rel=0.03)


@pytest.mark.slow
def test_the_hurdles_intervals_hold_new_counts_and_are_narrower_than_one_for_all():
    counts, pairs, values = plays()
    found = zf.predict(zf.fit(m.Hurdle(factors=3), counts), pairs, of="positive")
    assert 0.85 <= share_inside(found, values) <= 0.95
    low, high = np.quantile(counts.matrix.data, [0.05, 0.95])
    assert (found["high"] - found["low"]).median() < high - low


@pytest.mark.slow
@pytest.mark.parametrize(("model", "is_moved"), [(m.HPF, True), (m.NBF, False), (m.Hurdle, False)])
def test_one_huge_count_moves_the_others_only_under_poisson(model, is_moved):
    counts, pairs, _ = plays()
    spoilt = replace(counts, matrix=counts.matrix.copy())
    spoilt.matrix.data[0], others = 1e6, pairs[pairs["user"] > 0]
    before, after = (zf.predict(zf.fit(model(factors=3), one), others, intervals=False) for one in (counts, spoilt))
    assert ((after["prediction"] / before["prediction"] - 1).abs().median() > 0.02) == is_moved


def test_overdispersion_is_named_by_the_summary_and_gets_no_interval(cli, tmp_path):
    counts = plays()[0]
    counts.to_frame().to_csv(table := tmp_path / "plays.csv", index=False)
    assert "Use --model " in cli("fit", table, "--model", "hpf", "--factors", 3, "-o", tmp_path / "m")[1]
    assert json.loads(cli("fit", table, "--model", "hurdle", "--factors", 3, "--json")[1])["notes"] == []
    for of in ("value", "positive", "rate"):
        with pytest.warns(zf.FitWarning, match="overdispersed"):
            assert zf.predict(zf.load(tmp_path / "m"), counts.to_frame()[:5], of=of)["high"].isna().all()


@pytest.mark.parametrize("rate", [0.05, 1, 30])
def test_poisson_counts_are_not_called_overdispersed(rate):
    counts = zf.simulate(m.BPF(factors=3, user_rate=rate), users=100, items=80).counts
    assert overdispersion(zf.fit(m.BPF(factors=3), counts)) is None
