"""A stack is served as any fit is."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from planted_groups import GROUPS, ITEMS, USERS, clubs

import zipfact as zf
from zipfact.inference.stack import blend, weights

from support import ROOT
from support.served import scores

NEW = pd.DataFrame({"user": "ana", "item": [1, 7, 13], "value": [1, 2, 5]})
VISITS, VENUES = ROOT / "examples" / "visits.csv", ROOT / "examples" / "tagged-venues.csv"


@cache
def stacked(kind):
    """In "everything", each member is given a weight at home and away, whether it earned one or not."""
    counts = clubs(described=kind != "plain", placed=kind == "everything")
    if kind != "everything":
        return zf.fit(zf.models.Stack(factors=8, chains=2), counts)
    friends = pd.DataFrame({"user": range(USERS - GROUPS), "friend": range(GROUPS, USERS)})
    counts = replace(counts, user_attributes=zf.Counts.from_sparse(counts.matrix, friends=friends).user_attributes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights._Problem, "solved", lambda self, members, start: start)
        patch.setattr(weights, "MIN_LISTS", np.inf)
        fit = zf.fit(zf.models.Stack(factors=8, chains=2), counts, sweeps=30)
    assert {*fit.affinity.members} == {*zf.models.Stack().members} - {"price"}
    return fit


@pytest.fixture(params=["plain", "everything"])
def fit(request):
    return stacked(request.param)


def reopened(fit, **options):
    fit.save(file := io.BytesIO(), **options)
    return zf.load(io.BytesIO(file.getvalue()))


def all_pairs():
    return pd.DataFrame(np.indices((USERS, ITEMS)).reshape(2, -1).T, columns=["user", "item"])


def test_lists_and_predictions_agree_in_blocks_of_any_size(fit, monkeypatch):
    whole = scores(fit)
    monkeypatch.setattr(blend, "BLOCK_CELLS", 50 * ITEMS)
    monkeypatch.setattr(blend, "_BLOCK_USERS", 70)
    np.testing.assert_allclose(scores(fit), whole, rtol=1e-4)
    found = zf.predict(fit, all_pairs()[::-1], of="expected", intervals=False)["prediction"]
    np.testing.assert_allclose(found[::-1], whole.ravel(), rtol=1e-3)


def test_the_chances_are_calibrated_and_the_intervals_hold():
    fit = zf.fit(
        zf.models.Stack(factors=8, chains=2), clubs().hide(held := all_pairs().sample(frac=0.2, random_state=0))
    )
    found, truth = zf.predict(fit, held), clubs().matrix.toarray()[held["user"], held["item"]]
    assert found["prediction"].mean() == pytest.approx(truth.mean(), rel=0.25)
    assert ((found["low"] <= truth) & (truth <= found["high"])).mean() > 0.9 > (found["high"] > 0).mean()
    sizes = zf.predict(fit, held[truth > 0], of="positive")
    assert (sizes["prediction"].mean(), sizes["low"].min()) == (pytest.approx(truth[truth > 0].mean(), rel=0.1), 1)


def test_a_saved_stack_gives_the_same_answers(fit):
    opened = reopened(grown := zf.fold_in(fit, NEW))
    assert np.array_equal(scores(opened), scores(grown))
    np.testing.assert_allclose(scores(grown)[:USERS], scores(fit), rtol=1e-4)
    assert all(frame.equals(grown.to_frames()[site]) for site, frame in opened.to_frames().items())
    assert (opened.report, opened.model) == (fit.report, fit.model)
    assert zf.similar_items(opened).equals(zf.similar_items(grown))


def test_a_link_to_an_item_that_is_not_there_is_refused():
    fit = stacked("everything")
    table = fit.affinity.tables["item-item"].copy()
    table.indices[0] = ITEMS
    with pytest.raises(zf.InputError, match="damaged"):
        reopened(replace(fit, affinity=replace(fit.affinity, tables={**fit.affinity.tables, "item-item": table})))


def test_the_ranker_answers_as_the_functions_do_under_threads(fit):
    ranker, grown = zf.Ranker(fit), zf.fold_in(fit, NEW)
    filters = {"region": "York", "tags": ["group-1", "group-2"], "near": (53.6, -1), "radius": 15, "block": [55]}
    for options in ({}, {"by": "taste"}, {"pool": [3, 4, 89]}, *[filters] * ("region" in fit.counts.item_attributes)):
        assert ranker.top(0, **options).items == zf.recommend(fit, 0, **options)["item"].tolist()
        wanted = zf.recommend(grown, "ana", **options)
        np.testing.assert_allclose(ranker.top_for({1: 1, 7: 2, 13: 5}, **options).scores, wanted["score"], rtol=1e-4)
    assert ranker.similar_items(1).items == zf.similar_items(fit, 1)["similar"].tolist()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(zf.Ranker(fit).top, range(8))) == list(map(ranker.top, range(8)))


def test_a_newcomer_is_scored_like_a_fitted_user_with_the_same_pairs(fit):
    again = fit.counts.to_frame().query("user < 20").assign(user=lambda pairs: pairs["user"] + USERS)
    found = scores(zf.fold_in(fit, again))
    assert np.corrcoef(found[:20].ravel(), found[USERS:].ravel())[0, 1] > 0.95


def test_friends_count_for_a_newcomer():
    fit, friends = stacked("everything"), pd.DataFrame({"user": "ana", "friend": [2, 8, 14]})
    alone, befriended = (zf.fold_in(fit, new) for new in (NEW, zf.read(NEW, friends=friends)))
    assert (scores(befriended) - scores(alone))[-1].argmax() % GROUPS == 2


@pytest.mark.parametrize("into", ["factors", "items"])
@pytest.mark.parametrize("by", ["expected", "rate", "taste"])
def test_the_parts_add_up_to_the_score(fit, by, into):
    for item in (6, 7, 60, 89):
        assert zf.explain(fit, 0, item, by=by, into=into)["part"].sum() == pytest.approx(
            zf.Ranker(fit).top(0, by=by, pool=[item], include_seen=True).scores[0], rel=1e-3
        )


def test_a_recommendation_is_explained_by_items_of_its_group(fit):
    parts = zf.explain(fit, 1, zf.recommend(fit, 1)["item"][0], into="items").query("source == 'item'")
    assert parts["share"][parts["name"] % GROUPS == 1].sum() > 0.6


def test_similar_items_are_of_the_same_group(fit):
    found = zf.similar_items(fit, range(ITEMS - 1), n=3)
    assert (found["item"] % GROUPS == found["similar"] % GROUPS).mean() > 0.95
    assert found["similarity"].between(0, 1).all()


@pytest.mark.parametrize("kind", ["described", "everything"])
def test_an_item_with_tags_and_no_pairs_goes_to_those_who_like_such_items(kind):
    new = pd.DataFrame({"item": ["new"], "tags": "group-5", "region": "York", "lat": 53.8, "lon": -1.0})
    fit = reopened(zf.add_items(stacked(kind), new))
    found, in_york = scores(fit), np.arange(USERS) >= USERS / 2
    assert np.array_equal(found[:, :-1], scores(stacked(kind)))
    fans = np.arange(USERS) % GROUPS == 5
    for column in found.T[-2:]:
        assert column[in_york & fans].mean() > 5 * column[in_york & ~fans].mean()
    assert zf.similar_items(fit, "new", n=1)["similar"][0] % GROUPS == 5


def test_exploring_varies_with_the_seed(fit):
    first, again, other = (zf.recommend(fit, range(9), explore=True, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert first["item"].tolist() != other["item"].tolist()


def test_its_vectors_find_candidates_and_say_what_they_lack(fit):
    with pytest.warns(zf.FitWarning, match="without .*popularity"):
        found = zf.vectors(fit)
    assert np.corrcoef((found.users @ found.items.T).ravel(), scores(fit).ravel())[0, 1] > 0.8
    with pytest.raises(zf.InputError, match="'taste'"):
        zf.vectors(fit, by="rate")
    found = zf.vectors(fit, by="taste")
    np.testing.assert_allclose(found.users @ found.items.T, scores(fit, by="taste"), rtol=1e-4)


def test_without_any_history_it_serves_only_given_items():
    assert zf.recommend(reopened(stacked("plain"), history="seen")).equals(zf.recommend(stacked("plain")))
    fit = stacked("everything")
    blind = reopened(fit, history="none")
    assert (blind.affinity.tables["friends"].nnz, fit.affinity.tables["friends"].nnz) == (0, fit.counts.nonzeros)
    assert zf.Ranker(blind).top_for([1, 7]) == zf.Ranker(fit).top_for([1, 7])
    with pytest.raises(zf.InputError, match="top_for"):
        zf.recommend(blind, 0)


def test_fit_builds_a_stack_unless_told_otherwise(cli, tmp_path, write):
    friends, saved = write("user,friend\nuser-0,user-1\nuser-2,user-3\n"), tmp_path / "m"
    status, printed, _ = cli("fit", VISITS, "--friends", friends, "--budget", 60, "-o", saved, "--json")
    found = json.loads(printed)
    assert (status, found["model"], found["seconds"] > 0) == (0, "stack", True)
    assert ("friends" in found["members"], sum(found["weights"].values())) == (True, pytest.approx(1))
    assert "against popularity's" in cli("fit", ROOT / "examples" / "pairs.csv", "--continue", saved, "-o", saved)[1]
    assert "stack" in json.loads(cli("evaluate", VISITS, "--set", "chains=1", "--json")[1])["models"]
    assert cli("fit", VISITS, "--friends", friends, "-o", friends)[0] == 2


def test_checks_of_a_posterior_are_refused_and_a_report_is_its_audit(cli, tmp_path):
    for ask in (zf.diagnostics.predictive_check, lambda fit: fit.to_arviz(pointwise=True)):
        with pytest.raises(zf.InputError, match="evaluate"):
            ask(stacked("plain"))
    assert cli("fit", VISITS, "--set", "chains=2", "--report", tmp_path / "r.html")[0] == 0
    assert "another seed" in (tmp_path / "r.html").read_text()


def test_an_option_of_single_models_chooses_regional_in_words_or_is_refused(cli):
    status, printed, said = cli("fit", VISITS, "--items", VENUES, "--tol", 0, "--sweeps", 3, "--json")
    assert (status, json.loads(printed)["model"], "a stack takes no --tol" in said) == (0, "regional", True)
    assert "A stack takes no --method" in cli("fit", VISITS, "--model", "stack", "--method", "svi")[2]
    assert "--model" in cli("fit", VISITS, "--method", "svi")[2]
    assert "no setting 'budget'" in cli("fit", VISITS, "--model", "hpf", "--budget", 5)[2]


def test_numpy_gives_a_few_users_the_scores_that_the_compiled_loops_give_everyone(fit):
    for ask, options in ((zf.recommend, {}), (zf.recommend, {"explore": True, "seed": 0}), (zf.similar_items, {})):
        few, everyone = (ask(fit, ids, n=5, **options) for ids in (range(3), None))
        pd.testing.assert_frame_equal(few, everyone[: len(few)], rtol=1e-4)
