"""Hiding stored pairs without their share of the zeros does not lower the predictions."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import zipfact as zf

COUNTS = zf.simulate_cities(users=1500, items=300).counts  # with more zeros than `hold_out` hides
BPF = zf.models.BPF(factors=4)


def total(fit):
    return zf.recommend(fit, n=COUNTS.shape[1], include_seen=True)["score"].sum()


@cache
def whole_total(model):
    return total(zf.fit(model, COUNTS, sweeps=30))


def with_pairs_hidden(share):
    return COUNTS.hide(COUNTS.to_frame().sample(frac=share, random_state=0))


@pytest.mark.parametrize("share", [0.1, 0.2, 0.5])
@pytest.mark.parametrize("hide", [with_pairs_hidden, lambda share: zf.diagnostics.hold_out(COUNTS, share)])
def test_the_total_is_that_of_a_fit_to_the_whole_table(hide, share):
    fit = zf.fit(BPF, hide(share), sweeps=30)
    assert total(fit) == pytest.approx(whole_total(BPF), rel=0.03)
    assert total(replace(fit, rescale=1.0)) < 0.97 * whole_total(BPF)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [zf.models.HPF, zf.models.Regional, zf.models.GRZIPF, zf.models.ZIPF])
def test_so_it_is_under_other_models(kind):
    model = kind(factors=4)
    assert total(zf.fit(model, with_pairs_hidden(0.2), sweeps=30)) == pytest.approx(whole_total(model), rel=0.05)


def test_held_out_cells_are_scored_with_the_correction():
    fit = zf.fit(BPF, zf.diagnostics.hold_out(COUNTS, 0.5), sweeps=30)
    table = zf.diagnostics.compare_fits({"as served": fit, "low": replace(fit, rescale=1.0)}, COUNTS, draws=50)
    assert table.index.tolist() == ["as served", "low"]
    assert table["elpd"].is_unique


def test_cells_hidden_at_random_need_none_and_nor_does_a_model_of_answers():
    rng = np.random.default_rng(0)
    cells = pd.DataFrame({"user": rng.choice(COUNTS.users, 20_000), "item": rng.choice(COUNTS.items, 20_000)})
    assert zf.fit(BPF, COUNTS.hide(cells), sweeps=2).rescale == 1
    assert zf.fit(zf.models.NNM(factors=2), with_pairs_hidden(0.5), sweeps=2).rescale == 1


def test_it_outlasts_saving_folding_in_and_continuing(tmp_path):
    fit, pair = zf.fit(BPF, with_pairs_hidden(0.5), sweeps=30), [("user-0", "venue-0")]
    fit.save(tmp_path / "m")
    grown = zf.fold_in(zf.load(tmp_path / "m"), pd.DataFrame({"user": ["ana"], "item": ["venue-0"]}))
    for of in ("value", "rate"):
        # Intervals come from a sampler's run on the table, which now has another user.
        assert zf.predict(grown, pair, of=of, intervals=False).equals(zf.predict(fit, pair, of=of, intervals=False))
    assert zf.fit(fit.model, grown.counts, init=grown, sweeps=2).rescale == pytest.approx(fit.rescale, rel=0.01)
