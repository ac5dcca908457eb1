import json
import warnings
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import zipfact as zf
from zipfact.comparisons.evaluation import baselines
from zipfact.comparisons.evaluation import lists as scoring
from zipfact.comparisons.evaluation.lists import Recommender, score
from zipfact.comparisons.evaluation.metrics import accuracy, rank_correlations, top_lists
from zipfact.comparisons.evaluation.tasks import make_task
from zipfact.counts.splits import timed_rows

from support import ROOT, as_counts, table

REAL_DATA = ROOT.parent / "shared" / "data"
BPF = zf.models.BPF(factors=3)


@pytest.fixture(scope="module")
def venues():
    city = np.arange(60) % 3
    return pd.DataFrame({"item": range(60), "region": city, "lat": 10.0 * city + np.arange(60) / 1e3, "lon": 0.0})


@pytest.fixture(scope="module")
def visits():
    """One row a visit, so that pairs repeat."""
    rng = np.random.default_rng(0)
    user = rng.integers(0, 90, 2500)
    city = (user + (rng.random(2500) < 0.2)) % 3
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 2500), unit="D")
    return pd.DataFrame({"user": user, "item": 3 * (20 * rng.random(2500) ** 2).astype(int) + city, "day": day})


@pytest.fixture(scope="module")
def counts(visits, venues):
    return zf.Counts.from_frame(visits, items=venues)


def measured(scores, relevant, n):
    scores, rows = np.array([scores], float), np.zeros(len(relevant), int)
    return {name: one[0] for name, one in accuracy(top_lists(scores, n), rows, scores[0, relevant], n).items()}


def fixed(scores):
    return Recommender(lambda items: lambda users: scores[np.ix_(users, items)], gives_rates=True)


def test_one_relevant_item_ranked_first():
    assert measured([9, 8, 7, 6, 5, 4], [0], 5) == pytest.approx({"ndcg": 1, "recall": 1, "precision": 0.2})


@pytest.mark.parametrize("n", [1, 2, 4, 9])
@pytest.mark.parametrize("scores", [[1] * 6, [3, 2, 2, 2, 1, 1], [6, 1, 5, 2, 4, 3], [2, 2, -np.inf, 1, 1, -np.inf]])
def test_a_tie_scores_the_mean_over_all_its_orders(scores, n):
    relevant, discounts, found = [0, 1, 4], 1 / np.log2(np.arange(2, 8)), []
    for order in permutations(range(6)):
        hits = np.isin(sorted(order, key=lambda item: -scores[item])[:n], relevant)
        found.append([hits @ discounts[: len(hits)] / discounts[: min(n, 3)].sum(), hits.sum() / 3, hits.sum() / n])
    np.testing.assert_allclose(list(measured(scores, relevant, n).values()), np.mean(found, axis=0))


def test_rank_correlations_are_scipys():
    rng = np.random.default_rng(0)
    groups, stars, scores = rng.integers(0, 8, 150), rng.integers(1, 6, 150), rng.integers(0, 9, 150)
    stars[groups == 0], scores[groups == 1] = 3, 2
    tau, rho = rank_correlations(groups, stars, scores, 9)
    np.testing.assert_array_equal([tau[[0, 1, 8]], rho[[0, 1, 8]]], [[np.nan, 0, np.nan]] * 2)
    for group in range(2, 8):
        both = stars[groups == group], scores[groups == group]
        assert (tau[group], rho[group]) == pytest.approx((stats.kendalltau(*both)[0], stats.spearmanr(*both)[0]))


def test_every_measure_on_a_table_worked_by_hand():
    counts = zf.Counts.from_sparse(np.array([[1, 2, 5, 0, 0], [0, 0, 0, 1, 1]]))
    task = make_task(counts, held_out=pd.DataFrame({"user": [0, 0, 1], "item": [1, 2, 3]}))
    found = score(fixed(np.array([[9.0, 4, 2, 3, 1], [1, 4, 2, 3, 9]])), task, n=2)
    second = 1 / np.log2(3)
    wanted = {
        "ndcg": [1 / (1 + second), second],
        "recall": [0.5, 1],
        "precision": [0.5, 0.5],
        "log_likelihood": [np.log([0.4, 0.2]).mean(), np.log(0.3)],
        "tau": [-1, np.nan],
        "rho": [-1, np.nan],
    }
    pd.testing.assert_frame_equal(found.per_user.reset_index(drop=True), pd.DataFrame(wanted))
    assert (found.coverage, found.personalisation) == (0.4, 0)
    apart = score(fixed(np.array([[9.0, 4, 2, 3, 1], [4, 3, 2, 1, 9]])), task, n=2)
    assert (apart.coverage, apart.personalisation) == (0.6, 0.5)


@pytest.mark.parametrize("split", ["trips", "random", "location"])
def test_repeats_merge_first_and_each_pair_lies_on_one_side(counts, visits, split):
    def assert_divides(task, whole):
        assert task.split == split
        assert task.test.nonzeros > 0
        assert task.train.matrix.multiply(task.test.matrix).nnz == task.train.unknown.nnz == 0
        np.testing.assert_array_equal((task.train.matrix + task.test.matrix).toarray(), whole.matrix.toarray())

    assert counts.total == len(visits) > counts.nonzeros
    task = make_task(counts, split)
    assert_divides(task, counts)
    assert_divides(task.validation(), task.train)


def test_the_time_split_and_its_validation_fit_just_the_rows_before_their_cuts(counts, visits):
    outer = make_task(counts, "time", times=timed_rows(counts, visits))
    cuts = []
    for task in (outer, outer.validation()):
        cuts.append(visits.merge(task.test.to_frame())["day"].min())
        past = visits[visits["day"] < cuts[-1]].groupby(["user", "item"]).size()
        assert task.train.to_frame().set_index(["user", "item"])["value"].to_dict() == past.to_dict()
        assert task.train.matrix.multiply(task.test.matrix).nnz == 0
    assert cuts[1] < cuts[0]


def test_later_repeats_change_no_figure_of_the_time_split(visits):
    again = pd.concat([visits, *[visits[visits["day"] < "2024-03-01"].assign(day=pd.Timestamp("2025-01-01"))] * 3])
    first, second = (
        zf.evaluate([BPF], zf.Counts.from_frame(rows), split="time", times=rows, factors=[1, 2], sweeps=5)
        for rows in (visits, again)
    )
    pd.testing.assert_frame_equal(first.table.drop(columns="seconds"), second.table.drop(columns="seconds"))
    pd.testing.assert_frame_equal(first.validation["bpf"], second.validation["bpf"])


def test_users_with_no_past_are_scored_apart_and_no_filter_counts_their_future(counts, visits):
    late = pd.DataFrame({"user": 900, "item": range(30), "day": pd.Timestamp("2025-01-01")})
    rows = pd.concat([visits, late, late.assign(user=901), late.head(1).assign(user=901, day=visits["day"].min())])
    options = {"counts": zf.Counts.from_frame(rows), "split": "time", "times": rows, "sweeps": 2}
    with warnings.catch_warnings(action="error", category=zf.ConvergenceWarning):
        found = zf.evaluate([BPF], **options)
    assert {900, 901} & {*found.per_user["bpf"].index} == {901}
    popular = np.argsort(-(found.fits["bpf"].counts.matrix > 0).sum(axis=0), kind="stable")[:20]
    assert found.cold_start.loc["popularity", "precision"] == pytest.approx(np.mean(popular < 30), abs=0.05)
    assert found.to_dict()["models"]["bpf"]["cold_start"] == found.cold_start.loc["bpf"].to_dict()
    assert all(words in str(found) for words in ("Users with no past", "30 pairs of 1 users", "Not converged: bpf"))
    filtered = zf.evaluate([BPF], min_user_pairs=5, **options)
    assert not {900, 901} & {*filtered.fits["bpf"].counts.users}
    assert filtered.cold_start is None
    with pytest.raises(zf.InputError, match="both before and after"):
        zf.evaluate([], **options, held_out=late)


def test_ratings_that_are_all_equal_have_no_error_to_report():
    clicks = zf.Counts.from_sparse(table(20, 20) > 0, kind="ratings")
    found = zf.evaluate([BPF], clicks, sweeps=2)
    assert not {"mae", "rmse"} & {*found.table}
    assert "--kind binary" in str(found)


def test_trips_are_scored_on_the_lists_that_recommend_gives_for_the_destination(counts):
    found = zf.evaluate([zf.models.Regional(factors=2)], counts, split="trips", n=5, sweeps=10)
    held = make_task(counts, "trips").test.to_frame()
    held["region"] = counts.item_attributes["region"].loc[held["item"]].to_numpy()
    asked = held.drop_duplicates("user")
    lists = zf.recommend(found.fits["regional"], asked["user"], region=asked["region"], n=5)
    assert found.table.loc["regional", "precision"] == pytest.approx(len(lists.merge(held)) / len(lists))


def test_a_given_hold_out_is_known_for_trips_and_regions_may_come_from_coordinates(counts):
    drawn = zf.evaluate([], counts, split="trips")
    located = replace(counts, item_attributes=counts.item_attributes.drop(columns="region"))
    given = zf.evaluate([], located, held_out=make_task(counts, "trips").test.to_frame())
    assert given.split == "trips"
    pd.testing.assert_frame_equal(given.table[["ndcg", "recall"]], drawn.table[["ndcg", "recall"]])
    assert zf.evaluate([], counts, held_out=make_task(counts, "random").test.to_frame()).split == "random"


def test_visitor_popularity_counts_those_who_live_elsewhere():
    locals_, visitors = [[1, 0, 1, 0, 0, 0]] * 3, [[0, 1, 0, 1, 1, 0]] * 2
    counts, trip = as_counts(np.array(locals_ + visitors)), pd.DataFrame({"user": [4], "item": [4]})
    found = zf.evaluate([], counts, held_out=trip, n=1)
    assert found.table["ndcg"].to_dict() == {"popularity": 0, "visitor popularity": 1}
    homes = pd.DataFrame({"home": ["York"] * 3 + ["Leeds", "York"]}, index=counts.users)
    assert zf.evaluate([], replace(counts, user_attributes=homes), held_out=trip, n=1).table["ndcg"].max() == 0


def test_the_size_of_a_block_changes_nothing(counts, monkeypatch):
    whole = zf.evaluate([], counts, split="trips").table.drop(columns="seconds")
    monkeypatch.setattr(scoring, "_CHUNK_CELLS", 50)
    pd.testing.assert_frame_equal(zf.evaluate([], counts, split="trips").table.drop(columns="seconds"), whole)


@pytest.mark.parametrize("shape", [(9, 23), (23, 9)])
def test_ease_is_its_textbook_formula_from_either_side(shape, monkeypatch):
    monkeypatch.setattr(baselines, "_BLOCK", 4)
    task = make_task(as_counts(table(*shape)))
    seen = (task.train.matrix.toarray() > 0).astype(float)
    precision = np.linalg.inv(seen.T @ seen + 3 * np.eye(shape[1]))
    wanted = seen @ (np.eye(shape[1]) - precision / precision.diagonal())
    found = baselines.ease(task, penalty=3).among(np.arange(shape[1]))(np.arange(shape[0]))
    np.testing.assert_allclose(found[seen == 0], wanted[seen == 0], atol=1e-5)


@pytest.mark.slow
def test_als_finds_the_planted_tastes():
    pytest.importorskip("implicit")
    counts = zf.simulate_cities().counts
    found = zf.evaluate(["als"], replace(counts, item_attributes=counts.item_attributes[[]]))
    assert found.reference == "als"
    assert found.table.loc["als", "ndcg"] > 2 * found.table.loc["popularity", "ndcg"]


def test_factors_are_chosen_without_the_held_out_pairs(counts):
    held = make_task(counts).test.to_frame()
    found = zf.evaluate([BPF], counts, held_out=held, factors=[1, 3], sweeps=30)
    assert found.settings["bpf"] == {"factors": 3}
    assert found.fits["bpf"].model.factors == 3
    other = zf.evaluate(
        [BPF], make_task(counts).train, held_out=held.head(5), split="random", factors=[1, 3], sweeps=30
    )
    pd.testing.assert_frame_equal(other.validation["bpf"], found.validation["bpf"])


def test_standard_errors_are_those_of_a_paired_t_test(counts):
    found = zf.evaluate([BPF, replace(BPF, factors=1)], counts, sweeps=30)
    assert list(found.table.index) == ["bpf factors=3", "bpf factors=1", "popularity", "visitor popularity"]
    means, errors = (part.loc["bpf factors=3", "ndcg"] for part in found.differences("bpf factors=1"))
    paired = stats.ttest_rel(*(found.per_user[f"bpf factors={k}"]["ndcg"] for k in (3, 1)))
    assert means / errors == pytest.approx(paired.statistic)
    assert paired.statistic > 3


@pytest.fixture(scope="module")
def stars():
    """Two camps, each of which likes what the other dislikes."""
    rng = np.random.default_rng(0)
    likes = np.arange(60)[:, None] % 2 == np.arange(30) % 2
    values = (1 + 3 * likes + rng.integers(0, 2, likes.shape)) * (rng.random(likes.shape) < 0.7)
    return zf.Counts.from_sparse(values, kind="ratings")


def test_a_model_of_ratings_is_cross_validated_and_its_types_are_chosen(stars, cli, write):
    found = zf.evaluate([zf.models.NNM()], stars, factors=[1, 2], folds=2)
    assert (found.split, found.settings) == ("ratings", {"nnm": {"factors": 2}})
    assert found.table.loc["nnm", "mae"] < found.table.loc["item median", "mae"] / 2
    data = write(stars.to_frame().to_csv(index=False))
    printed = json.loads(cli("evaluate", data, "--models", "nnm", "--factors", "1,2", "--folds", 2, "--json")[1])
    assert printed["models"]["nnm"]["rmse"] == pytest.approx(found.table.loc["nnm", "rmse"])
    assert [row["factors"] for row in printed["models"]["nnm"]["validation"]] == [1, 2]


def test_any_split_of_ratings_gives_their_errors_even_if_an_answer_is_only_held_out(stars):
    pairs = stars.to_frame()
    held = pairs[(pairs["value"] == 1) | (pairs.index % 7 == 0)]
    found = zf.evaluate([zf.models.NNM(factors=2)], stars, held_out=held)
    predicted = zf.predict(found.fits["nnm"], held)["prediction"].to_numpy()
    assert found.table.loc["nnm", "mae"] == pytest.approx(np.abs(predicted - held["value"]).mean())
    assert found.table.loc["nnm", "tau"] > 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "weekly"}, "split must be one of"),
        ({"split": "time"}, "needs times="),
        ({"split": "location"}, "lat and lon"),
        ({"time_column": "day"}, "only for the time split"),
        ({"split": "ratings"}, "needs ratings"),
        ({"folds": 3}, "only for --split ratings"),
        ({"share": 1.5}, "share must be"),
        ({"share": 0.001}, "0 to test"),
        ({"factors": [2, 0]}, "factors must be"),
        ({"by": "luck"}, "quantity"),
        ({"min_item_pairs": 99}, "Nothing is left"),
        ({"models": [BPF, BPF]}, "twice"),
        ({"models": {"popularity": BPF}}, "twice"),
        ({"models": [zf.models.BPF]}, "with its settings"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(zf.InputError, match=message):
        zf.evaluate(**{"models": [BPF], "counts": as_counts(table()), **options})


def test_the_command_gives_the_librarys_figures(cli, write, counts, visits, venues):
    data = write(visits.assign(day=visits["day"].dt.strftime("%d.%m.%Y")).to_csv(index=False, sep=";"))
    items = write(venues.to_csv(index=False), "items.csv")
    flags = "--models bpf,gr-zipf,ease --communities 2 --set user_shape=0.5 --factors 2,3 --split time --sweeps 5"
    status, printed, _ = cli("evaluate", data, "--items", items, *flags.split(), "--min-user-pairs", 12, "--json")
    models = [zf.models.BPF(user_shape=0.5), zf.models.GRZIPF(user_shape=0.5, communities=2), "ease"]
    wanted = zf.evaluate(models, counts, split="time", times=visits, factors=[2, 3], sweeps=5, min_user_pairs=12)
    found = json.loads(printed)["models"]
    assert status == 0
    assert {name: row["ndcg"] for name, row in found.items()} == pytest.approx(wanted.table["ndcg"].to_dict())
    assert found["bpf"]["standard_errors"]["ndcg"] == pytest.approx(wanted.differences()[1].loc["bpf", "ndcg"])
    assert "visitor popularity" in cli("evaluate", data, "--items", items, *flags.split())[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--split trips", "column region"),
        ("--split time", "--time-column"),
        ("--factors ten", "whole numbers"),
        ("--models bpf --link poisson", "has the setting 'link'"),
        ("--models svd", "model must be one of"),
        ("--held-out missing.csv", "Cannot read"),
    ],
)
def test_a_mistake_on_the_command_line_exits_with_2(cli, flags, message):
    status, printed, complaint = cli("evaluate", ROOT / "examples" / "visits.csv", *flags.split())
    assert (status, printed) == (2, "")
    assert message in complaint


@pytest.mark.skipif(not REAL_DATA.exists(), reason="the real data may not be redistributed")
@pytest.mark.parametrize(
    ("name", "users", "wanted"), [("yelp", 736, [0.117, 0.138]), ("gowalla", 1705, [0.303, 0.311])]
)
@pytest.mark.slow
def test_the_fixed_trips_give_the_known_baselines(name, users, wanted):
    counts = zf.read(REAL_DATA / name / "visits.csv.gz", items=REAL_DATA / name / "items.csv", kind="binary")
    found = zf.evaluate([], counts, held_out=REAL_DATA / name / "held-out-trips.csv.gz")
    assert (found.split, len(found.per_user["popularity"])) == ("trips", users)
    np.testing.assert_allclose(found.table["ndcg"], wanted, atol=0.001)
