"""One request at a time."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.counts import ids
from zipfact.inference.cold_start import frozen, new_users
from zipfact.inference.cold_start.grown import parts_of
from zipfact.inference.cold_start.poisson_users import PoissonUsers
from zipfact.serving import ranker

from support import REGRESSION, small_rows, table
from support.served import MODELS, each_fit, fitted, scores

FILTERS = [
    {"n": 3, "by": "rate", "include_seen": True},
    {"region": "york", "tags": ["jazz", "tea"], "block": [3]},
    {"near": (53.80, -1.55), "radius": 5, "pool": [6, "2", 4, 1]},
    {"pool": []},
]


@pytest.fixture(autouse=True)
def few_sweeps(monkeypatch):
    monkeypatch.setattr(frozen, "_WARMUP", 3)
    monkeypatch.setattr(frozen, "_SWEEPS_PER_DRAW", (1, 1))


def assert_same(top, frame, item="item", score="score"):
    assert top.items == frame[item].tolist()
    np.testing.assert_allclose(top.scores, frame[score], rtol=1e-5)


@each_fit()
def test_it_answers_as_the_functions_do(fit):
    served = zf.Ranker(fit)
    for options in [{}, *FILTERS]:
        assert_same(served.top(0, **options), zf.recommend(fit, 0, **options))
    grown = zf.fold_in(fit, pd.DataFrame({"user": "ana", "item": [4, 1], "value": [1, 2]}))
    assert_same(served.top_for([1, 4, 1]), zf.recommend(grown, "ana"))
    if hasattr(fit.model, "factors"):
        assert_same(served.similar_items(1, n=3), zf.similar_items(fit, 1, n=3), "similar", "similarity")


@pytest.mark.parametrize("options", FILTERS)
def test_every_filter_holds_for_a_newcomer_and_in_a_large_catalogue(options, monkeypatch):
    fit = replace(fitted(MODELS["hpf"]), rescale=1.25)
    grown = zf.fold_in(fit, pd.DataFrame({"user": "ana", "item": [4, 1], "value": [1, 2.5]}))
    assert_same(zf.Ranker(fit).top_for({"4": 1, 1: 2.5, 2: 0}, **options), zf.recommend(grown, "ana", **options))
    monkeypatch.setattr(ranker, "_MANY_ITEMS", 1)
    monkeypatch.setattr(ranker, "_FEW_OF", 1)
    assert_same(zf.Ranker(fit).top("0", **options), zf.recommend(fit, 0, **options))


@pytest.mark.parametrize("options", [{"explore": True, "seed": 3}, {"block": {0: [1, 2], 5: [3]}}])
def test_exploring_and_blocks_by_user_are_those_of_recommend(options):
    assert_same(zf.Ranker(fitted()).top(0, **options), zf.recommend(fitted(), 0, **options))


def test_equal_items_tie_in_the_order_of_the_catalogue():
    fit = zf.fit(zf.models.BPF(factors=19), zf.Counts.from_sparse(np.pad(table(), [(0, 0), (0, 23)])), sweeps=5)
    assert zf.Ranker(fit).top(0, n=30, pool=range(8, 31)).items == list(range(8, 31))


@pytest.mark.parametrize(("kind", "value"), [("binary", 1), ("ratings", 5)])
def test_a_plain_id_is_a_visit_or_the_highest_rating(kind, value):
    served = zf.Ranker(zf.fit(MODELS["bpf"], zf.Counts.from_sparse(np.minimum(table(rate=4), 5), kind=kind), sweeps=9))
    assert served.top_for([2, 3, 2]) == served.top_for({2: value, 3: value}) != served.top_for({2: value})


def test_unknown_items_are_left_out_and_no_items_will_do():
    served = zf.Ranker(fitted())
    with pytest.warns(zf.InputWarning, match="1 unknown item of 2: 'x'"):
        assert served.top_for(["x", 1]) == served.top_for(np.array([1])) == served.top_for(1)
    assert len(served.top_for([]).items) == 8
    assert [user in served for user in (0, np.int64(5), "5", 6, "ana")] == [True, True, True, False, False]


@pytest.mark.parametrize("name", ["hpf", "regional-stars"])
def test_threads_may_share_it(name):
    def ask(served, at):
        return served.top(at % 6, tags="tea"), served.top_for([at % 8]), served.similar_items(at % 8)

    shared, alone = (zf.Ranker(fitted(MODELS[name])) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda at: ask(shared, at), range(8))) == [ask(alone, at) for at in range(8)]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda served: served.top("zed"), "Unknown user 'zed'"),
        (lambda served: served.top([0, 1]), "id of one user"),
        (lambda served: served.top(0, n=0), "n must be"),
        (lambda served: served.top(0, by=["fame"]), "'expected'"),
        (lambda served: served.top(0, block=[99]), "Unknown item 99"),
        (lambda served: served.top(0, radius=3), "go together"),
        (lambda served: served.top_for([1], by="fame"), "'expected'"),
        (lambda served: served.top_for([1], block={0: [1]}), "list of items"),
        (lambda served: served.top_for({1: -1}), "not negative"),
        (lambda served: served.top_for({1: "many"}), "not negative"),
        (lambda served: served.top_for({1: 1e300}), "huge value"),
        (lambda served: served.similar_items(99), "Unknown item 99"),
        (lambda _: zf.Ranker(zf.fit(REGRESSION, zf.Counts.from_rows(small_rows(), value="count"))), "predict"),
    ],
)
def test_a_bad_request_is_refused(ask, message):
    with pytest.raises(zf.InputError, match=message):
        ask(zf.Ranker(fitted()))


@pytest.mark.parametrize(
    "model", [zf.models.BPF(factors=3), zf.models.HPF(factors=3), zf.models.HPF(factors=1, user_shape=0.01)]
)
def test_the_compiled_fold_in_finds_what_the_updates_do(model, monkeypatch):
    fit = zf.fit(model, zf.Counts.from_sparse(table(30, 20)), sweeps=50)
    new = zf.Counts.from_sparse(table(5, 20, seed=1)).hide([(0, 3), (2, 7)])
    quick = zf.fold_in(fit, new).posterior.factors
    monkeypatch.setattr(PoissonUsers, "of", lambda fit: None)
    for site, factor in zf.fold_in(fit, new).posterior.factors.items():
        np.testing.assert_allclose([*quick[site].parameters.values()], [*factor.parameters.values()], rtol=2e-3)


@pytest.mark.parametrize("name", ["hpf", "regional-stars"])
def test_newcomers_who_wait_to_be_joined_are_served_alike(name, monkeypatch):
    def grow():
        first = zf.fold_in(fitted(MODELS[name]), pd.DataFrame({"user": "ana", "item": [1, 3]}))
        return zf.fold_in(first, pd.DataFrame({"user": "bo", "item": [4]}))

    at_once = grow()
    monkeypatch.setattr(new_users, "_FEW_USERS", 5)
    waiting = grow()
    with pytest.raises(zf.InputError, match="already has 1 of these users: 'ana'"):
        zf.fold_in(waiting, pd.DataFrame({"user": "ana", "item": [1]}))
    lists = zf.recommend(waiting, ["bo", "ana"])
    assert parts_of(waiting)[1].counts.users.tolist() == ["ana", "bo"]
    np.testing.assert_allclose(scores(pickle.loads(pickle.dumps(waiting))), scores(at_once), rtol=2e-3)
    assert waiting.counts.to_frame().equals(at_once.counts.to_frame())
    assert parts_of(waiting)[1] is None
    pd.testing.assert_frame_equal(zf.recommend(waiting, ["bo", "ana"]), lists)


def test_folding_in_one_user_touches_no_array_of_all_the_users():
    def fit_of(users):
        counts = zf.Counts.from_sparse(sparse.random_array((users, 50), density=0.02, rng=0).ceil())
        return zf.fit(MODELS["hpf"], counts, sweeps=1)

    def peak(fit):
        fit.counts.users.get_loc(0)  # pandas hashes an index once
        tracemalloc.start()
        zf.recommend(zf.fold_in(fit, pd.DataFrame({"user": "ana", "item": [1, 3]})), "ana")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small = fit_of(2_000)
    peak(small)
    assert peak(fit_of(100_000)) < peak(small) + 100_000


@pytest.mark.parametrize("known", [[3, -4, 10], ["3", "=a", "e\u0301", "\u00f6", "007"], [3, "b"]])
def test_other_spellings_are_found_among_many_ids_as_among_few(known, monkeypatch):
    asked = [3, "3", "-4", "03", "'=a", "=a", "\u00e9", "o\u0308", 7, "b", "", 2.5]
    among_few = ids.find(ids.as_index(known), asked).tolist()
    monkeypatch.setattr(ids, "_FEW_IDS", 0)
    assert ids.find(ids.as_index(known), asked).tolist() == among_few
