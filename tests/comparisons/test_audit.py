"""Each verdict of an audit, on a fit that deserves it and on one that does not."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.posterior.kinds import Factorised

from support import MODELS, REGRESSION, each_model, small_counts, small_rows

BPF = zf.models.BPF


@cache
def planted():
    return zf.simulate(BPF(factors=3, user_rate=0.5), users=80, items=60)


@cache
def sound():
    fit = zf.fit(BPF(factors=3), planted().counts, restarts=3)
    return fit, zf.audit(fit)


def real_coverage(fit, expected):
    rows, columns = np.indices(expected.shape).reshape(2, -1)
    found = zf.predict(fit, pd.DataFrame({"user": rows, "item": columns}), of="rate")
    return np.mean((found["low"] <= expected.ravel()) & (expected.ravel() <= found["high"]))


def with_factors(fit, change):
    return replace(fit, posterior=Factorised({site: change(site, q) for site, q in fit.posterior.factors.items()}))


def test_a_sound_fit_is_trusted_in_everything_and_its_coverage_is_the_real_one():
    fit, found = sound()
    assert [name for name, answer in found.answers.items() if not answer.trusted or answer.remedy] == []
    real = real_coverage(fit, planted().truth["expected"])
    assert 0.87 < real < 0.93
    assert found.intervals.figures["coverage"] == pytest.approx(real, abs=0.04)
    assert found.intervals.figures["own_coverage"] < 0.85


def test_a_fit_that_stopped_early_has_wrong_means_and_lists():
    found = zf.audit(zf.fit(BPF(factors=3), planted().counts, sweeps=2))
    assert not found.means.trusted
    assert "--sweeps" in found.means.remedy
    assert not found.lists.trusted
    assert found.lists.figures["overlap"] < 0.8


def test_a_chain_that_is_too_short_has_intervals_that_do_not_hold():
    fit = zf.fit(BPF(factors=3), planted().counts, method=zf.methods.Gibbs(chains=1, draws=5, warmup=5))
    found = zf.audit(fit).intervals
    with pytest.warns(zf.FitWarning, match="too narrow"):
        real = real_coverage(fit, planted().truth["expected"])
    assert not found.trusted
    assert found.figures["coverage"] == pytest.approx(real, abs=0.08)


@pytest.mark.slow
def test_overdispersed_counts_name_the_model_to_use():
    counts = zf.simulate(zf.models.NBF(factors=2, repeat_shape=30.0), users=60, items=40).counts
    found = zf.audit(zf.fit(BPF(factors=2), counts), budget=1)
    for answer in (found.means, found.intervals):
        assert not answer.trusted
        assert "--model nbf" in answer.remedy


def test_dead_duplicate_and_unstable_factors_are_named():
    fit = sound()[0]
    spare = with_factors(fit, lambda _, q: q.map(lambda values: values[:, [0, 1, 2, 2, 0, 1]]))
    spare.posterior.factors["user_taste"].shape[:, 4] = 1e-2
    for parameter in spare.posterior.factors["item_taste"].parameters:
        values = getattr(spare.posterior.factors["item_taste"], parameter)
        values[:, 5] = values[::-1, 5]
    found = zf.audit(replace(spare, model=replace(fit.model, factors=6)), budget=0.01).factors
    assert not found.trusted
    assert found.figures["dead"] == [4]
    assert found.figures["duplicates"] in ([2], [3])
    assert 5 in found.figures["unstable"]


def test_what_the_budget_leaves_unchecked_is_not_trusted():
    found = zf.audit(sound()[0], budget=1e-3)
    assert not found.means.trusted
    assert found.to_dict()["intervals"]["coverage"] is None
    assert "--budget" in found.intervals.remedy


@pytest.mark.slow
@each_model(without=["zipf-user", "zipf-constant", "gr-zipf-poisson"])
def test_every_model_can_be_audited(model):
    found = json.loads(
        json.dumps(zf.audit(zf.fit(model, small_counts(12, 14)), budget=0.01).to_dict(), allow_nan=False)
    )
    assert [type(answer["trusted"]) for answer in found.values()] == [bool] * 4
    assert all(answer["trusted"] or answer["remedy"] for answer in found.values())


@pytest.mark.slow
def test_a_regression_is_held_against_nuts():
    found = zf.audit(zf.fit(REGRESSION, zf.Counts.from_rows(small_rows(), value="count")))
    assert all(answer.trusted for answer in found.answers.values())
    assert found.intervals.figures["coverage"] == pytest.approx(0.9, abs=0.04)


@pytest.mark.slow
def test_a_stack_is_audited_too():
    found = zf.audit(zf.fit(zf.models.Stack(factors=3), planted().counts))
    assert found.means.trusted
    assert 0.85 < found.intervals.figures["coverage"] <= 1
    assert 0.5 < found.lists.figures["overlap"] <= 1


@pytest.mark.slow
def test_a_program_with_a_table_is_audited_by_its_cells_and_one_without_by_its_sites():
    import numpyro
    from numpyro.distributions import Gamma, Poisson

    def factorized(r):
        users, items = (
            numpyro.sample(name, Gamma(0.3, 0.4).expand((n, 3)).to_event(2))
            for name, n in zip("uv", r.shape, strict=True)
        )
        numpyro.sample("r", Poisson(users @ items.T).to_event(2), obs=r)

    def product(y):
        rate = numpyro.sample("a", Gamma(2.0, 1.0)) * numpyro.sample("b", Gamma(2.0, 1.0))
        numpyro.sample("y", Poisson(rate).expand(y.shape).to_event(1), obs=y)

    found = zf.audit(zf.fit(zf.Custom(factorized), {"r": planted().counts}, restarts=3))
    assert [answer.trusted for answer in found.answers.values()] == [True, True, True, False]
    assert found.lists.figures["overlap"] > 0.8
    found = zf.audit(zf.fit(zf.Custom(product), {"y": np.random.default_rng(0).poisson(3, 20)}))
    assert found.intervals.figures["coverage"] < 0.6  # only the product is learnt, which independent factors miss
    assert not found.intervals.trusted


@pytest.mark.slow
def test_the_command_prints_json_and_writes_a_page(cli, tmp_path):
    sound()[0].save(tmp_path / "m")
    status, printed, _ = cli("audit", tmp_path / "m", "--json", "--report", tmp_path / "audit.html")
    assert status == 0
    assert json.loads(printed) == sound()[1].to_dict()
    page = (tmp_path / "audit.html").read_text()
    assert "nothing to distrust" in page
    assert page.count("<img") >= 4


def test_a_fit_without_its_table_is_refused(tmp_path):
    zf.fit(MODELS["bpf"], small_counts()).save(tmp_path / "m", history="seen")
    with pytest.raises(zf.InputError, match="saved without it"):
        zf.audit(zf.load(tmp_path / "m"))
