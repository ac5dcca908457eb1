"""The step after a regional fit that learns each user's liking for single tags."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.updates.regional import affinity

pytestmark = pytest.mark.usefixtures("short_sampler")

USERS, ITEMS, TAGS = 120, 96, 12
TAG, FAVOURITE = np.arange(ITEMS) // 2 % TAGS, np.arange(USERS) % TAGS
MODEL = zf.models.Regional(factors=2)


def visits(liking, kind="binary"):
    """Users of Leeds and of York, who stay at home, and each of whom likes one tag `liking` times as much."""
    rate = (
        0.1
        * np.where(FAVOURITE[:, None] == TAG, liking, 1)
        * (np.arange(USERS)[:, None] // TAGS % 2 == np.arange(ITEMS) % 2)
    )
    tags = [f"t{tag:02}" + "|open late" * (item % 3 == 0) for item, tag in enumerate(TAG)]
    items = pd.DataFrame(
        {"item": range(ITEMS), "region": np.resize(["Leeds", "York"], ITEMS), "tags": [None, *tags[1:]]}
    )
    return zf.Counts.from_sparse(np.random.default_rng(0).poisson(rate), items=items, kind=kind)


def fitted(liking=20, model=MODEL, kind="binary", **options):
    with pytest.warns(zf.FitWarning, match="only tags carry taste"):
        return zf.fit(model, visits(liking, kind), sweeps=20, **options)


@pytest.fixture(scope="module")
def fit():
    return fitted()


def share_of_favourites(fit):
    """Among the first choices in York of the users of Leeds."""
    users = [user for user in range(USERS) if user // TAGS % 2 == 0]
    top = zf.recommend(fit, users, n=1, region="York")
    return np.mean(TAG[top["item"].to_numpy(int)] == FAVOURITE[users])


def test_a_liking_for_one_tag_carries_to_another_region(fit):
    assert share_of_favourites(fit) > 0.6
    assert share_of_favourites(replace(fit, affinity=None)) < 0.3


@pytest.mark.slow
def test_there_is_none_where_it_would_not_help_or_is_switched_off():
    assert fitted(liking=1).affinity is None
    assert fitted(model=replace(MODEL, affinity=False)).affinity is None


def test_it_is_the_visits_to_a_tag_over_those_expected(fit):
    seen, tags = fit.counts.matrix.toarray(), fit.counts.item_attributes["tags"].str.get_dummies()
    weights = tags.div(tags.sum(axis=1).clip(lower=1), axis=0)[fit.affinity.tags].to_numpy()
    rate = zf.predict(replace(fit, affinity=None), np.ndindex(USERS, ITEMS), of="expected", draws=1)["prediction"]
    rate, expected = rate.to_numpy().reshape(USERS, ITEMS), 0
    for there in (np.arange(ITEMS) % 2 == region for region in (0, 1)):
        expected += ((seen @ there / (rate @ there))[:, None] * rate * there) @ weights
    wanted = (fit.affinity.shape + seen @ weights) / (fit.affinity.shape + expected)
    np.testing.assert_allclose(fit.affinity.values[:, :-1], wanted, rtol=1e-4)
    served = zf.predict(fit, np.ndindex(USERS, ITEMS), of="expected", draws=1)["prediction"].to_numpy()
    np.testing.assert_allclose(served, (rate * (wanted @ weights.T + (weights.sum(axis=1) == 0))).ravel(), rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "ratings"}, pytest.param({"method": zf.methods.Gibbs(chains=1)}, marks=pytest.mark.slow)],
    ids=["cavi", "stars", "gibbs"],
)
@pytest.mark.filterwarnings("ignore::zipfact.FitWarning")
def test_lists_predictions_and_explanations_agree(options):
    fit = fitted(**options)
    assert fit.affinity is not None
    top = zf.recommend(fit, [3, 40], n=4)
    predicted = zf.predict(fit, top[["user", "item"]], of="expected", draws=2)["prediction"]
    np.testing.assert_allclose(top["score"], predicted, rtol=1e-4)
    for into in ("factors", "items"):
        assert zf.explain(fit, 3, top["item"][0], into=into)["part"].sum() == pytest.approx(top["score"][0], rel=1e-4)


def test_newcomers_get_theirs_and_the_rest_keep_their_own(fit, tmp_path):
    fit.save(tmp_path / "fit.zipfact")
    liked = np.flatnonzero(TAG == 5)
    grown = zf.fold_in(zf.load(tmp_path / "fit.zipfact"), pd.DataFrame({"user": "new", "item": liked[liked % 2 == 0]}))
    assert TAG[zf.recommend(grown, "new", n=1, region="York")["item"][0]] == 5
    grown = zf.add_items(grown, pd.DataFrame({"item": ["opened"], "region": ["York"], "tags": ["t05"]}))
    old = range(ITEMS)
    pd.testing.assert_frame_equal(
        zf.recommend(grown, range(USERS), pool=old), zf.recommend(fit, range(USERS)), check_dtype=False, rtol=1e-5
    )
    with_it, without = (
        zf.predict(one, [("new", "opened")], of="taste")["prediction"][0]
        for one in (grown, replace(grown, affinity=None))
    )
    assert with_it > 2 * without


@pytest.mark.slow
def test_a_large_table_keeps_its_commonest_tags(monkeypatch):
    monkeypatch.setattr(affinity, "_MAX_CELLS", 7 * USERS)
    fit = fitted()
    assert fit.affinity.values.shape == (USERS, 8)
    assert "open late" in fit.affinity.tags
