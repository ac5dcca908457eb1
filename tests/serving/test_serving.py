import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import zipfact as zf
from zipfact.inference.posterior import Draws

from support import MODELS, each_model, expected_counts, small_counts, table

ITEMS = pd.DataFrame({"item": range(8), "region": ["Leeds", "York"] * 4, "title": list("ABCDEFGH")})


def fitted(model=MODELS["bpf"]):
    values = table()
    values[0] = [3, 0, 0, 0, 0, 0, 0, 0]
    return zf.fit(model, zf.Counts.from_sparse(values, items=ITEMS))


@each_model()
def test_lists_are_the_unseen_items_by_falling_score(model):
    fit = fitted(model)
    scores, seen = expected_counts(fit), fit.counts.matrix.toarray() > 0
    lists = zf.recommend(fit, n=3)
    assert list(lists) == ["user", "rank", "item", "score", "title"]
    for user in range(6):
        mine = lists[lists["user"] == user]
        wanted = [item for item in np.argsort(-scores[user], kind="stable") if not seen[user, item]][:3]
        assert mine["item"].tolist() == wanted
        assert mine["rank"].tolist() == list(range(1, len(wanted) + 1))
        np.testing.assert_allclose(mine["score"], scores[user, wanted], rtol=1e-5)


def test_a_pool_gives_only_its_unseen_items_with_their_ordinary_scores():
    fit = fitted()
    everything = zf.recommend(fit, 0).set_index("item")["score"]
    for pool in ([5, 0, 2], [2, 5, 0], [2], [0]):
        found = zf.recommend(fit, 0, pool=pool).set_index("item")["score"]
        assert found.to_dict() == pytest.approx(everything[[item for item in pool if item]].to_dict())


def test_blocked_items_make_room_for_others():
    fit = fitted()
    order = zf.recommend(fit, 0)["item"].tolist()
    assert zf.recommend(fit, 0, n=3, block=order[:2])["item"].tolist() == order[2:5]


def test_ties_keep_the_order_of_the_catalogue():
    fit = fitted(MODELS["zip"])
    assert zf.recommend(fit, 0, n=3)["item"].tolist() == [1, 2, 3]
    assert zf.recommend(fit, 0, n=7)["item"].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_one_region_for_all_or_one_for_each():
    fit = fitted()
    assert set(zf.recommend(fit, 0, region="york")["item"]) == {1, 3, 5, 7}
    lists = zf.recommend(fit, [0, 0, 0], region=["York", None, "Leeds"])
    assert lists["rank"].tolist() == [*range(1, 5), *range(1, 8), *range(1, 4)]
    assert set(lists["item"][-3:]) == {2, 4, 6}


def test_ranking_by_taste_leaves_exposure_out():
    fit = fitted(MODELS["gr-zipf"])
    frames = fit.to_frames()
    best = zf.recommend(fit, 0, by="taste").set_index("item")["score"]
    np.testing.assert_allclose(best, (frames["item_taste"] @ frames["user_taste"].loc[0])[best.index], rtol=1e-5)


def test_a_zero_is_seen_only_if_it_is_a_rating():
    frame = pd.DataFrame({"user": ["a", "a", "b"], "item": ["x", "y", "y"], "value": [2, 0, 1]})
    fits = (zf.fit(MODELS["bpf"], zf.Counts.from_frame(frame, kind=kind)) for kind in ("counts", "ratings"))
    assert [zf.recommend(fit, "a")["item"].tolist() for fit in fits] == [["y"], []]


def test_memory_follows_the_chunk():
    counts = zf.Counts.from_sparse(sparse.random_array((10_000, 10_000), density=2e-4, rng=0))
    fit = zf.fit(MODELS["bpf"], counts, sweeps=2)
    tracemalloc.start()
    lists = zf.recommend(fit, n=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(lists) == 20_000
    assert peak < 10_000 * 10_000  # a quarter of all the scores in float32


def test_draws_that_swap_labels_give_the_same_scores():
    fit = fitted()
    means = {site: frame.to_numpy() for site, frame in fit.to_frames().items()}
    swapped = Draws({site: np.array([[mean, mean[:, ::-1]]]) for site, mean in means.items()})
    np.testing.assert_allclose(expected_counts(replace(fit, posterior=swapped)), expected_counts(fit), rtol=1e-5)


def test_intervals_are_the_posteriors():
    fit = zf.fit(MODELS["zip"], small_counts())
    rate = fit.posterior.factors["rate"]
    found = zf.predict(fit, [(0, 0)], of="rate", level=0.8, draws=20_000).iloc[0]
    assert found["prediction"] == pytest.approx(rate.mean)
    assert [found["low"], found["high"]] == pytest.approx(
        stats.gamma(rate.shape, scale=1 / rate.rate).interval(0.8), rel=0.01
    )


@pytest.mark.parametrize("name", ["bpf", "gr-zipf"])
def test_intervals_for_values_cover_held_out_values(name):
    counts = zf.simulate(MODELS[name], users=80, items=60).counts
    frame = counts.to_frame()
    if name == "bpf":
        frame = pd.DataFrame(counts.matrix.toarray()).stack().rename_axis(["user", "item"]).reset_index(name="value")
    held = frame.sample(400, random_state=0).reset_index(drop=True)
    fit = zf.fit(MODELS[name], counts.hide(held))
    wide, narrow = (zf.predict(fit, held, level=level) for level in (0.9, 0.2))
    assert wide[["user", "item"]].equals(held[["user", "item"]])
    assert held["value"].between(wide["low"], wide["high"]).mean() > 0.87
    assert held["value"].between(narrow["low"], narrow["high"]).mean() < 0.7


def test_a_point_estimate_has_no_posterior_interval():
    fit = zf.fit(MODELS["zip"], small_counts(), method="em")
    assert zf.predict(fit, [(0, 0)], of="rate")[["low", "high"]].isna().all(axis=None)
    assert zf.predict(fit, [(0, 0)])["high"].item() > 0


def test_asking_for_nothing_gives_an_empty_table():
    assert zf.recommend(fitted(), []).empty
    assert zf.predict(fitted(), []).empty


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: zf.recommend(fit, [0, "zed"]), "Unknown user 'zed'"),
        (lambda fit: zf.recommend(fit, 0, region="Paris"), "'Leeds', 'York'"),
        (lambda fit: zf.recommend(fit, 0, n=0), "n must be"),
        (lambda fit: zf.recommend(fit, 0, by="fame"), "'expected'"),
        (lambda fit: zf.predict(fit, [(0, 99)]), "Unknown item 99"),
        (lambda fit: zf.predict(fit, [(0, 0)], level=90), "level"),
    ],
)
def test_a_bad_question_is_refused(ask, message):
    with pytest.raises(zf.InputError, match=message):
        ask(fitted())
