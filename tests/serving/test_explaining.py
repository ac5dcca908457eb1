"""Explanations, similar items and users, and what the factors stand for."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.posterior.kinds import Draws

from support import MODELS
from support.served import each_fit, fitted, scores, visits


@each_fit(factor_models=True)
@pytest.mark.parametrize("into", ["factors", "items"])
def test_the_parts_add_up_to_the_score(fit, into):
    for user, by in ((2, "expected"), (2, "taste"), (5, "expected")):
        top = zf.recommend(fit, user, n=1, by=by).iloc[0]
        parts = zf.explain(fit, user, top["item"], by=by, into=into)
        assert parts["part"].sum() == pytest.approx(top["score"], rel=1e-5)
        assert parts["share"].sum() == pytest.approx(1)
        assert parts["part"].is_monotonic_decreasing
        assert (parts["part"] >= 0).all()
        named = sorted(parts["name"].dropna())
        assert named == ([0, 1] if into == "factors" else np.flatnonzero(visits()[user]).tolist())


def test_the_parts_of_bpf_are_the_terms_of_its_update():
    fit = fitted()
    users, items = fit.posterior.factors.values()
    by_factor = zf.explain(fit, 2, 7).set_index("name")["part"]
    np.testing.assert_allclose(by_factor[[0, 1]], users.mean[2] * items.mean[7], rtol=1e-5)

    split = users.geometric_mean[2] * items.geometric_mean
    allocated = visits()[2, :, None] * split / split.sum(axis=1, keepdims=True)
    worth = items.mean[7] / users.rate[2]
    by_item = zf.explain(fit, 2, 7, into="items").set_index("source")
    past = by_item.loc["item"]
    np.testing.assert_allclose(past["part"], (allocated @ worth)[past["name"].tolist()], rtol=2e-3)
    assert by_item.loc["prior", "part"] == pytest.approx(fit.model.user_shape * worth.sum(), rel=2e-3)
    assert past["title"].tolist() == ["ABCDEFGH"[item] for item in past["name"]]


def test_what_taste_does_not_explain_is_set_apart():
    fit = fitted(MODELS["gr-zipf"])
    parts = zf.explain(fit, 2, 7, by="presence").set_index("source")["part"]
    assert parts["other"] == pytest.approx(scores(fit, by="exposure")[2, 7], rel=1e-5)
    assert zf.explain(fit, 2, 7, by="exposure")["share"].tolist() == [1, 0, 0]


@each_fit(factor_models=True)
def test_similar_rows_are_finite_symmetric_and_never_oneself(fit):
    for side, found, size in (("item", zf.similar_items(fit), 8), ("user", zf.similar_users(fit), 6)):
        assert len(found) == size * (size - 1)
        assert found["similarity"].between(0, 1).all()
        assert (found.groupby(side)["similarity"].diff().dropna() <= 0).all()
        square = found.pivot_table("similarity", side, "similar").to_numpy()
        assert np.isnan(square.diagonal()).all()
        np.testing.assert_allclose(square, square.T, atol=1e-6)


@each_fit(factor_models=True)
def test_each_factor_is_shared_out_over_the_items(fit):
    found = zf.describe_factors(fit, n=8)
    items = found[found["kind"] == "item"]
    assert items["share"].sum() / 8 == pytest.approx(1)
    assert items.groupby("factor")["weight"].sum().tolist() == pytest.approx([1, 1])
    assert ((items["weight"] * np.log(items["lift"])).groupby(items["factor"]).diff().dropna() <= 1e-9).all()
    assert np.isfinite(found["lift"]).all()
    jazz = items[items["name"].isin([3, 5, 7])].groupby("factor")["weight"].sum()
    assert found[found["name"] == "jazz"]["weight"].tolist() == pytest.approx(jazz.tolist())


@pytest.mark.parametrize(
    "ask",
    [zf.similar_items, zf.similar_users, zf.describe_factors, lambda fit: zf.explain(fit, 2, 7)],
    ids=["items", "users", "factors", "explain"],
)
def test_answers_survive_swapped_and_rescaled_factors(ask):
    fit, scale = fitted(), np.array([100, 0.1])
    users, items = (factor.mean for factor in fit.posterior.factors.values())
    drawn = {"user_taste": [users, (users * scale)[:, ::-1]], "item_taste": [items, (items / scale)[:, ::-1]]}
    found = ask(replace(fit, posterior=Draws({site: np.array([values]) for site, values in drawn.items()})))
    pd.testing.assert_frame_equal(found, ask(fit), rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", ["bpf", "hpf", "regional", "nmf-kl"])
def test_planted_tastes_are_found_again(name):
    rng, user_taste, item_taste = np.random.default_rng(0), np.arange(60) % 2, np.arange(40) % 2
    tags = np.where(item_taste, "venue|jazz", "venue|tea")
    items = pd.DataFrame({"item": range(40), "region": "York", "tags": tags})
    rates = np.where(user_taste[:, None] == item_taste, 1, 0.05)
    fit = zf.fit(type(MODELS[name])(factors=2), zf.Counts.from_sparse(rng.poisson(rates), items=items))
    for side, found in (("item", zf.similar_items(fit)), ("user", zf.similar_users(fit))):
        assert (found[side] % 2 == found["similar"] % 2).all()
    for _, top in zf.describe_factors(fit, n=1).groupby("factor"):
        item, tag = top["name"]
        assert tag == ("tea", "jazz")[item % 2]
    item = zf.recommend(fit, 0, n=1)["item"].item()
    reasons = zf.explain(fit, 0, item, into="items").query("source == 'item'")
    assert reasons["share"][reasons["name"] % 2 == 0].sum() > 0.8


def test_similar_items_may_be_sought_in_another_region():
    assert set(zf.similar_items(fitted(), 0, region="York", tags="jazz", pool=range(7))["similar"]) == {3, 5}
    assert list(zf.similar_items(fitted(), 0, n=1)) == ["item", "rank", "similar", "similarity", "title"]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: zf.explain(fitted(), 0, "zed"), "Unknown item 'zed'"),
        (lambda: zf.explain(fitted(), [0, 1], 0), "one user and one item"),
        (lambda: zf.explain(fitted(), 0, 0, into="tags"), "'factors', 'items'"),
        (lambda: zf.similar_users(fitted(), "zed"), "Unknown user 'zed'"),
        (lambda: zf.similar_items(fitted(), n=0), "n must be"),
        (lambda: zf.describe_factors(fitted(MODELS["zip"])), "no factors"),
    ],
)
def test_a_bad_question_is_refused(ask, message):
    with pytest.raises(zf.InputError, match=message):
        ask()
