"""Both kinds of questionnaire, from Python and in the terminal."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import zipfact as zf

from support import small_counts
from support.planted_ratings import LIKED_BY, planted_fit, tables

BOTH = pytest.mark.parametrize("by", ["hierarchy", "information"])


@pytest.fixture(scope="module")
def fit():
    return planted_fit()


@pytest.fixture
def saved(fit, tmp_path):
    fit.save(tmp_path / "m")
    return tmp_path / "m"


def tags_of(fit, items):
    return fit.counts.item_attributes["tags"].loc[items]


def test_the_walk_goes_down_the_hierarchy_and_ends_on_the_support(fit):
    walk, vectors = zf.Questionnaire(fit, by="hierarchy"), zf.tag_hierarchy(fit).vectors
    assert (walk.question.kind, walk.question.options) == ("choice", ("fiction", "science"))
    assert walk.answer("Fiction").options == ("mystery", "romance")
    last = walk.answer("mystery")
    assert (last.kind, last.about) == ("yes-no", "noir")
    assert walk.mixture.tolist() == ((vectors.loc["mystery"] > 0.5) / 2).tolist()
    assert walk.answer(False) is None
    assert walk.mixture.tolist() == ((vectors.loc["mystery"] > 0.5) & (vectors.loc["noir"] < 0.5)).tolist()
    assert set(tags_of(fit, walk.recommend()["item"])) == {"fiction", "mystery"}


@pytest.mark.parametrize("kind", range(4))
def test_a_few_ratings_place_a_reader_of_each_type(fit, kind):
    questionnaire = zf.Questionnaire(fit)
    while question := questionnaire.question:
        questionnaire.answer(5 if kind in LIKED_BY[tags_of(fit, question.about)] else 1)
    asked = {question.about for question, _ in questionnaire.answers}
    best = questionnaire.recommend(n=5)
    assert len(asked) == 5
    assert asked.isdisjoint(best["item"])
    assert all(kind in LIKED_BY[tag] for tag in tags_of(fit, best["item"]))
    liked = zf.tag_hierarchy(fit).vectors[questionnaire.mixture.idxmax()] > 0.5
    assert liked.to_dict() == {tag: kind in kinds for tag, kinds in LIKED_BY.items()}


def test_the_question_has_the_most_information_and_the_update_is_bayes_rule():
    fit = zf.fit(zf.models.NNM(factors=4), zf.Counts.from_frame(tables(users=60, density=1)[0]))
    mixtures, answers = (factor.mean for factor in fit.posterior.factors.values())
    chances, weights = np.einsum("ud,idz->uiz", mixtures, answers), np.full(60, 1 / 60)
    questionnaire, asked = zf.Questionnaire(fit), []
    for stars in (5, 1, 4):
        overall = np.einsum("u,uiz->iz", weights, chances)
        gains = weights @ stats.entropy(chances, overall[None], axis=2)
        gains[asked] = 0
        asked.append(fit.counts.items.get_loc(questionnaire.question.about))
        assert asked[-1] == gains.argmax()
        questionnaire.answer(stars)
        weights = weights * chances[:, asked[-1], stars - 1] / overall[asked[-1], stars - 1]
        np.testing.assert_allclose(questionnaire.mixture, weights @ mixtures)


@BOTH
@pytest.mark.parametrize("worst", [False, True])
def test_a_user_who_rejects_or_skips_everything_still_gets_a_list(fit, by, worst):
    questionnaire = zf.Questionnaire(fit, by=by, questions=100)
    while question := questionnaire.question:
        questionnaire.answer(1 if worst and question.kind == "rating" else None)
    assert questionnaire.mixture.sum() == pytest.approx(1)
    best = questionnaire.recommend(n=3)
    assert len(best) == (0 if worst and by == "information" else 3)  # every book has been rated
    assert np.isfinite(best["score"]).all()


def test_rejecting_every_root_ignores_the_rejection_that_would_leave_no_type(fit):
    walk = zf.Questionnaire(fit, by="hierarchy")
    assert walk.answer(None) is None
    assert walk.mixture.tolist() == (zf.tag_hierarchy(fit).vectors.loc["fiction"] < 0.5).tolist()


@BOTH
def test_a_bad_answer_changes_nothing_and_users_do_not_mix(fit, by):
    questionnaire = zf.Questionnaire(fit, by=by, questions=1)
    first, before = questionnaire.question, questionnaire.mixture
    with pytest.raises(zf.InputError, match="must be one of"):
        questionnaire.answer(7)
    other = questionnaire.fresh()
    assert other.answer(first.options[-1]) is None
    assert not other.mixture.equals(before)
    assert (questionnaire.question, questionnaire.answers) == (first, [])
    assert questionnaire.mixture.equals(before)
    with pytest.raises(zf.InputError, match="no more questions"):
        other.answer(None)


def test_without_tags_only_ratings_can_be_asked_for():
    fit = zf.fit(zf.models.NNM(factors=2), small_counts())
    assert zf.Questionnaire(fit).question.kind == "rating"
    with pytest.raises(zf.InputError, match="--items"):
        zf.Questionnaire(fit, by="hierarchy")


def test_likes_and_dislikes_are_asked_for_as_yes_or_no():
    ratings = tables(users=40)[0].assign(rating=lambda frame: (frame["rating"] > 3) * 1)
    questionnaire = zf.Questionnaire(zf.fit(zf.models.NNM(factors=2), zf.Counts.from_frame(ratings)))
    assert questionnaire.question.text.startswith("Do you like")
    for reply in (True, "No", "1.0", 0):
        questionnaire.answer(reply)
    assert [answer for _, answer in questionnaire.answers] == [1, 0, 1, 0]


def test_a_little_known_item_leads_only_by_taste():
    ratings = tables()[0]
    rare = ratings[ratings["item"].eq("b0")].head(25).assign(item="rare", rating=5)
    counts = zf.Counts.from_frame(ratings[ratings["item"] >= "b2"]).merge(zf.Counts.from_frame(rare))
    questionnaire = zf.Questionnaire(zf.fit(zf.models.NNM(factors=4), counts))
    assert questionnaire.recommend(by="taste")["item"][0] == "rare"
    assert "rare" not in questionnaire.recommend()["item"].tolist()
    assert "rare" not in questionnaire.recommend(by="taste", block=["rare"])["item"].tolist()
    assert questionnaire.recommend(block=None).equals(questionnaire.recommend())


@pytest.mark.parametrize("typed", ["1\n1\nn\n", "\ufeffFICTION\r\n mystery \r\nNo\r\n", "1\nmystery\n\n"])
def test_typed_answers_end_in_recommendations(saved, cli, monkeypatch, typed):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    status, printed, asked = cli("ask", saved, "--by", "hierarchy", "-n", 3)
    assert status == 0
    assert "Do you like noir?" in asked
    assert printed.startswith("rank,item,score,title\n1,")
    given = [part for reply in ("fiction", "mystery", "no") for part in ("--answer", reply)]
    assert printed == cli("ask", saved, "--by", "hierarchy", "-n", 3, *given)[1]


def test_a_wrong_reply_is_asked_again_on_a_terminal_and_refused_in_a_pipe(saved, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("9\n5\nskip\n"))
    status, _, complaint = cli("ask", saved)
    assert (status, "'9' is not one of the answers" in complaint) == (2, True)
    monkeypatch.setattr("sys.stdin", terminal := io.StringIO("9\n5\nskip\n"))
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    found = json.loads(cli("ask", saved, "--json")[1])
    assert [entry["answer"] for entry in found["answers"]] == [5, None]
    assert len(found["recommendations"]) == 10


def test_a_tag_that_is_a_number_is_not_taken_for_a_place_in_the_menu(fit, cli, tmp_path):
    attributes = fit.counts.item_attributes.replace({"tags": {"fiction": "0", "science": "1"}})
    replace(fit, counts=replace(fit.counts, item_attributes=attributes)).save(tmp_path / "m")
    for reply, meant in (("1", "1"), ("2", "0")):
        printed = cli("ask", tmp_path / "m", "--by", "hierarchy", "--answer", reply, "--json")[1]
        assert json.loads(printed)["answers"][0]["answer"] == meant


@pytest.mark.parametrize(
    "flags", [["--by", "magic"], ["--rank-by", "fame"], ["--epsilon", "0.2"], ["--questions", "0", "--answer", "5"]]
)
def test_a_bad_flag_is_refused_before_any_question(saved, cli, flags):
    status, _, complaint = cli("ask", saved, *flags)
    assert status == 2
    assert complaint.startswith("Error: ")
