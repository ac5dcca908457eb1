"""Lists and predictions."""

import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import zipfact as zf
from zipfact.counts.tags import item_tags
from zipfact.inference import loops
from zipfact.inference.kernels.selection import weigh_by_presence
from zipfact.inference.posterior.kinds import Draws
from zipfact.models.core.cells import Grid
from zipfact.serving import ranking
from zipfact.serving.scoring import fast_scorer

from support import expected_counts, small_counts, table
from support.served import MODELS, each_fit, each_served_model, fitted, scores


@each_fit()
def test_lists_are_the_unseen_items_by_falling_score(fit):
    expected, seen = expected_counts(fit), fit.counts.matrix.toarray() > 0
    lists = zf.recommend(fit, n=3)
    assert list(lists) == ["user", "rank", "item", "score", "title"]
    for user in range(6):
        mine = lists[lists["user"] == user]
        wanted = np.sort(expected[user, ~seen[user]])[::-1][:3]
        assert not seen[user, mine["item"]].any()
        assert mine["rank"].tolist() == list(range(1, len(wanted) + 1))
        np.testing.assert_allclose(mine["score"], wanted, rtol=1e-5)
        np.testing.assert_allclose(expected[user, mine["item"]], wanted, rtol=1e-5)


@each_fit()
def test_a_pool_gives_only_its_unseen_items_with_their_ordinary_scores(fit):
    everything = zf.recommend(fit, 0).set_index("item")["score"]
    for pool in ([5, 0, 2], [2, 5, 0], [2], [0], []):
        found = zf.recommend(fit, 0, pool=pool).set_index("item")["score"]
        assert found.to_dict() == pytest.approx(everything[[item for item in pool if item]].to_dict(), rel=1e-5)


@each_fit()
def test_blocked_items_make_room_for_others(fit):
    order = zf.recommend(fit, 0)["item"].tolist()
    for block in (order[:2], {0: order[:2]}, {None: order[0], 0: order[1], 5: order[2]}):
        assert zf.recommend(fit, 0, n=3, block=block)["item"].tolist() == order[2:5]


@each_fit()
def test_a_short_list_starts_the_long_one_and_empty_rows_get_finite_scores(fit):
    short, long = (zf.recommend(fit, [0, 5], n=n) for n in (3, 7))
    assert short.equals(long[long["rank"] <= 3].reset_index(drop=True))
    assert np.isfinite(scores(fit)).all()


def test_ties_keep_the_order_of_the_catalogue():
    fit = fitted(MODELS["zip"])
    assert zf.recommend(fit, 0, n=3)["item"].tolist() == [1, 2, 3]
    assert zf.recommend(fit, 0, n=7)["item"].tolist() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("n", [1, 20, 700])
@pytest.mark.parametrize("brief", [0, np.inf], ids=["heaps", "passes"])
def test_selection_over_many_tiles_is_a_stable_sort(n, brief, monkeypatch):
    for name in ("_BRIEF", "_BRIEF_BEFORE_NUMBA"):
        monkeypatch.setattr(ranking, name, brief)
    monkeypatch.setattr(ranking, "_BLOCK_ROWS", 8)
    monkeypatch.setattr(ranking, "_TILE_CELLS", 8 * 100)
    rng = np.random.default_rng(0)
    values, barred = rng.integers(-40, 40, (30, 600)).astype(np.float32), rng.random((30, 600)) < 0.3
    values[rng.random(values.shape) < 0.01] = np.nan
    rows, columns = rng.integers(30, size=50), np.flatnonzero(rng.random(600) < 0.8)
    found = ranking.best(
        lambda columns: lambda rows: lambda run: values[np.ix_(rows, columns[run])],
        rows,
        [ranking.Group(np.arange(first, 50, 2), columns) for first in (1, 0)],
        sparse.csr_array(barred),
        n,
        threads=2,
    )
    free = [columns[~(barred | np.isnan(values))[row, columns]] for row in rows]
    wanted = [among[np.argsort(-values[row, among], kind="stable")][:n] for row, among in zip(rows, free, strict=True)]
    assert found.columns.tolist() == np.concatenate(wanted).tolist()
    assert found.scores.tolist() == values[rows[found.places], found.columns].tolist()


@each_served_model()
def test_every_quantity_is_ranked_as_the_model_gives_it_for_any_tiles_and_threads(model, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK_ROWS", 4)
    monkeypatch.setattr(ranking, "_TILE_CELLS", 9)
    fit = fitted(model)
    sites = {**next(fit.posterior.for_means()), **fit.model.inputs(fit.counts)}
    for name in model.quantities:
        wanted = fit.model.quantity(name)(sites, Grid.whole(6, 8))
        np.testing.assert_allclose(scores(fit, by=name, threads=2), wanted, rtol=1e-5)
        assert zf.recommend(fit, by=name, threads=1).equals(zf.recommend(fit, by=name, threads=2))
        with monkeypatch.context() as patched:
            patched.setattr(loops, "_FEW_ROWS", 0)
            np.testing.assert_allclose(scores(fit, by=name, threads=2), wanted, rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("zip", "amp-zipf")])
@pytest.mark.parametrize("by", ["expected", "taste"])
def test_products_and_hurdles_take_the_fast_path(name, by):
    fit, by = fitted(MODELS[name]), "rate" if (name, by) == ("hurdle", "expected") else by  # its sizes are no product
    sites = {**next(fit.posterior.for_means()), **fit.model.inputs(fit.counts)}
    assert fast_scorer(fit.model, sites, fit.model.quantity(by)) is not None


@pytest.mark.parametrize(
    "bend",
    [
        lambda taste, cells: taste + 1,
        lambda taste, cells: np.sqrt(taste),
        lambda taste, cells: taste.clip(0.5, 2) / 2,
        lambda taste, cells: taste[:, :] * np.ones(cells.shape),
        lambda taste, cells: np.multiply(taste, 2, out=taste * 1),
        lambda taste, cells: taste * taste,
        lambda taste, cells: taste + 2 * taste * cells.of_users(np.arange(6)),
        lambda taste, cells: taste + taste * cells.pick(np.eye(6), np.arange(8) % 6),
        lambda taste, cells: taste * (1.0 + cells.items),
        lambda taste, cells: np.where(cells.of_users(np.arange(6)) == cells.of_items(np.arange(8)), 0.5, taste),
        lambda taste, cells: np.float64(2) * taste * cells.either(np.arange(6), np.arange(8), np.ones(8), np.zeros(8)),
    ],
)
def test_any_other_arithmetic_is_still_ranked_rightly(bend):
    @dataclass(frozen=True, kw_only=True)
    class Bent(zf.models.BPF):
        def expected_at(self, sites, cells):
            return bend(self.taste_at(sites, cells), cells)

    fit = fitted()
    wanted = bend(scores(fit), Grid.whole(6, 8))
    np.testing.assert_allclose(scores(replace(fit, model=Bent(factors=2))), wanted, rtol=1e-5)


def test_a_fault_in_a_quantity_is_not_taken_for_another_form():
    with pytest.raises(AttributeError, match="dots"):
        fast_scorer(fitted().model, {}, lambda sites, cells: cells.dots())


def test_the_chance_of_presence_is_exact_for_small_and_large_rates():
    rates, values = np.r_[0, np.geomspace(1e-30, 1e30, 5_000)], np.full(5_001, 2.0)
    weigh_by_presence(values, 1.0, rates)
    np.testing.assert_allclose(values, -3 * np.expm1(-rates), rtol=1e-13)


def offered(**options):
    return set(zf.recommend(fitted(), 5, **options)["item"])


def test_one_region_for_all_or_one_for_each():
    assert offered(region="york") == {1, 3, 5, 7}
    lists = zf.recommend(fitted(), [0, 0, 0], region=["York", None, "Leeds"])
    assert lists["rank"].tolist() == [*range(1, 5), *range(1, 8), *range(1, 4)]
    assert set(lists["item"][-3:]) == {2, 4, 6}


def test_tags_are_matched_whole_and_any_will_do():
    assert offered(tags="Tea") == {0, 1, 4}
    assert offered(tags=["tea room", "jazz"]) == offered(tags="tea room|jazz") == {2, 3, 5, 7}
    assert offered(tags="tea", region="Leeds", block=[4]) == {0}


def test_tags_are_trimmed_and_counted_once():
    tagged, names = item_tags(pd.DataFrame({"tags": ["b| a|b|", None, " ", "NA"]}))
    assert names.tolist() == ["NA", "a", "b"]
    assert tagged.toarray().tolist() == [[0, 1, 1], [0, 0, 0], [0, 0, 0], [1, 0, 0]]
    assert item_tags(pd.DataFrame(index=range(2)))[0].shape == (2, 0)


def test_a_radius_is_kilometres_along_the_globe():
    # The items of Leeds lie 0.02° of latitude apart, which is 2.224 km.
    assert offered(near=(53.80, -1.55), radius=2.2) == {0}
    assert offered(near=(53.80, -1.55), radius=2.3) == {0, 2}
    assert offered(near=np.array([53.80, 358.45]), radius=100) == set(range(7))  # 7 has no coordinates
    lists = zf.recommend(fitted(), [5, 5, 5], near=[(53.80, -1.55), None, (0, 0)], radius=1)
    assert lists["rank"].tolist() == [1, *range(1, 9)]


def test_a_table_of_pairs_blocks_each_for_its_user_alone():
    first = zf.recommend(fitted(), [0, 5], n=1)
    second = zf.recommend(fitted(), [0, 5], n=2).query("rank == 2")
    assert zf.recommend(fitted(), [0, 5], n=1, block=first)["item"].tolist() == second["item"].tolist()


def test_exploring_offers_each_item_as_often_as_it_is_the_best():
    fit = fitted()
    drawn = zf.recommend(fit, 0, n=1, explore=True, seed=0)
    assert drawn.equals(zf.recommend(fit, 0, n=1, explore=True, seed=0))
    assert not zf.recommend(fit, 0, explore=True).equals(zf.recommend(fit, 0, explore=True))
    rng, (users, items) = np.random.default_rng(0), fit.posterior.factors.values()
    best = [np.argmax((items.draw(rng) @ users.draw(rng)[0])[1:]) + 1 for _ in range(20_000)]
    tries = [zf.recommend(fit, 0, n=1, explore=True, seed=seed)["item"].item() for seed in range(200)]
    chances, found = np.bincount(best, minlength=8) / len(best), np.bincount(tries, minlength=8)
    assert stats.binom.cdf(found, 200, chances).min() > 1e-3
    assert stats.binom.sf(found - 1, 200, chances).min() > 1e-3
    assert np.count_nonzero(found) > 2


@each_fit()
def test_exploring_needs_a_posterior_and_follows_the_seed(fit):
    if fit.posterior.is_point:
        with pytest.raises(zf.InputError, match="point estimate"):
            zf.recommend(fit, 0, explore=True)
    else:
        assert len({zf.recommend(fit, 5, explore=True, seed=seed)["score"].sum() for seed in range(4)}) > 1


def test_exploring_leaves_no_region_tied_behind_a_shut_gate():
    fit = fitted(MODELS["regional-gated"])
    assert all((scores(fit, explore=True, seed=seed) > 0).all() for seed in range(5))


def test_ranking_by_taste_leaves_exposure_out():
    fit = fitted(MODELS["gr-zipf"])
    frames = fit.to_frames()
    best = zf.recommend(fit, 0, by="taste").set_index("item")["score"]
    np.testing.assert_allclose(best, (frames["item_taste"] @ frames["user_taste"].loc[0])[best.index], rtol=1e-5)


def test_a_zero_is_seen_only_if_it_is_a_rating():
    frame = pd.DataFrame({"user": ["a", "a", "b"], "item": ["x", "y", "y"], "value": [2, 0, 1]})
    fits = (zf.fit(MODELS["bpf"], zf.Counts.from_frame(frame, kind=kind)) for kind in ("counts", "ratings"))
    assert [zf.recommend(fit, "a")["item"].tolist() for fit in fits] == [["y"], []]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shape"), [("bpf", (50_000, 20_000)), ("gr-zipf", (4_000, 10_000))])
def test_memory_follows_the_chunk(name, shape):
    fit = zf.fit(MODELS[name], zf.Counts.from_sparse(sparse.random_array(shape, density=5e-5, rng=0).ceil()), sweeps=2)
    zf.recommend(fit, 0)
    tracemalloc.start()
    lists = zf.recommend(fit, n=2, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(lists) == 2 * shape[0]
    assert peak < 30e6  # all the scores would take 4 GB, or 160 MB


def test_draws_that_swap_labels_give_the_same_scores():
    fit = fitted()
    means = {site: frame.to_numpy() for site, frame in fit.to_frames().items()}
    swapped = Draws({site: np.array([[mean, mean[:, ::-1]]]) for site, mean in means.items()})
    for answer in (expected_counts, scores):
        np.testing.assert_allclose(answer(replace(fit, posterior=swapped)), answer(fit), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bpf", pytest.param("gr-zipf", marks=pytest.mark.slow)])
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
    assert zf.similar_items(fitted(), []).empty


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: zf.recommend(fit, [0, "zed"]), "Unknown user 'zed'"),
        (lambda fit: zf.recommend(fit, 0, region="Paris"), "'Leeds', 'York'"),
        (lambda fit: zf.recommend(fit, [0, 1], region=["York"] * 3), "3 regions"),
        (lambda fit: zf.recommend(fit, 0, tags="room"), "The tags are 'tea room'"),
        (lambda fit: zf.recommend(fit, 0, near=(53, -1)), "radius"),
        (lambda fit: zf.recommend(fit, 0, near=(53, -1), radius=-1), "radius must be"),
        (lambda fit: zf.recommend(fit, 0, near=(153, -1), radius=1), "latitude"),
        (lambda fit: zf.recommend(fit, 0, near=(53, np.nan), radius=1), "latitude"),
        (lambda fit: zf.recommend(fit, 0, near="York", radius=1), "latitude"),
        (lambda fit: zf.recommend(fit, 0, block={0: [99]}), "Unknown item 99"),
        (lambda fit: zf.recommend(fit, 0, n=0), "n must be"),
        (lambda fit: zf.recommend(fit, 0, threads=0), "threads must be"),
        (lambda fit: zf.recommend(fit, 0, by="fame"), "'expected'"),
        (lambda fit: zf.recommend("m.zipfact"), "zipfact.load"),
        (lambda fit: zf.recommend(replace(fit, counts=zf.Counts.from_sparse(table())), tags="tea"), "no tags"),
        (lambda fit: zf.recommend(replace(fit, counts=small_counts()), near=(0, 0), radius=1), "no coordinates"),
        (lambda fit: zf.predict(fit, [(0, 99)]), "Unknown item 99"),
        (lambda fit: zf.predict(fit, [(0, 0)], level=90), "level"),
    ],
)
def test_a_bad_question_is_refused(ask, message):
    with pytest.raises(zf.InputError, match=message):
        ask(fitted())
