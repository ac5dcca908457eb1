"""A predicted rating, and its interval, lie on the table's scale under every model."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.models import AMPZIPF, BPF, GRZIPF, HPF, NMF, NNM, ZIP, ZIPF, Regional
from zipfact.serving.ratings import predicted_ratings

from support import planted_ratings

SCALES = {"stars": np.arange(1, 6), "half stars": np.arange(1, 11) / 2, "from zero": np.arange(11)}
EACH_SCALE = pytest.mark.parametrize(
    "scale", ["stars", *(pytest.param(scale, marks=pytest.mark.slow) for scale in ("half stars", "from zero"))]
)
MODELS = [ZIP(), *(kind(factors=2) for kind in (BPF, HPF, NMF, ZIPF, AMPZIPF, GRZIPF, Regional, NNM))]


@cache
def rated(scale):
    """A fifth of the pairs to fit, and the rest. Users differ in generosity and items in quality."""
    rng, answers = np.random.default_rng(0), SCALES[scale]
    liking = 0.7 + rng.normal(0, 0.15, (60, 1)) + rng.normal(0, 0.2, 50) + rng.normal(0, 0.1, (60, 50))
    users, items = np.indices(liking.shape).reshape(2, -1)
    ratings = answers[(liking.clip(0, 1).ravel() * (len(answers) - 1)).round().astype(int)]
    pairs, shown = pd.DataFrame({"user": users, "item": items, "rating": ratings}), rng.random(len(users)) < 0.2
    regions = pd.DataFrame({"item": range(50), "region": "York"})
    return zf.Counts.from_frame(pairs[shown], items=regions, kind="ratings"), pairs[~shown].reset_index(drop=True)


@cache
def fitted(model, scale="stars"):
    return zf.fit(model, rated(scale)[0], sweeps=30)


def errors(predictions, ratings):
    return np.sqrt(np.mean((predictions - ratings) ** 2))


@EACH_SCALE
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_predictions_are_on_the_scale_and_their_intervals_cover_the_truth(model, scale):
    held, answers = rated(scale)[1], SCALES[scale]
    wide, narrow = (zf.predict(fitted(model, scale), held, level=level) for level in (0.9, 0.2))
    assert wide["prediction"].between(answers[0], answers[-1]).all()
    assert np.isin(wide[["low", "high"]], answers).all()
    assert held["rating"].between(wide["low"], wide["high"]).mean() > 0.87
    assert (narrow["high"] - narrow["low"]).mean() < (wide["high"] - wide["low"]).mean() / 2


@EACH_SCALE
@pytest.mark.parametrize("model", MODELS[:6], ids=lambda model: model.name)
def test_a_model_of_counts_predicts_ratings_far_better_than_their_mean(model, scale):
    held = rated(scale)[1]
    assert errors(zf.predict(fitted(model, scale), held)["prediction"], held["rating"]) < 0.7 * held["rating"].std()


def test_the_latent_factors_tell_apart_users_who_disagree():
    ratings = planted_ratings.tables()[0]
    held = ratings.sample(frac=0.2, random_state=0)
    counts = zf.Counts.from_frame(ratings.drop(held.index))
    plain, factored = (zf.predict(zf.fit(model, counts), held)["prediction"] for model in (ZIP(), BPF(factors=4)))
    assert errors(factored.to_numpy(), held["rating"]) < 0.95 * errors(plain.to_numpy(), held["rating"])


def test_a_model_of_the_value_keeps_its_own_mean():
    fit, held = fitted(GRZIPF(factors=2)), rated("stars")[1]
    own = 1 + zf.predict(fit, held, of="rate", draws=1)["prediction"]
    assert own.max() > 5
    np.testing.assert_allclose(zf.predict(fit, held)["prediction"], own.clip(upper=5), rtol=1e-6)


def test_the_other_quantities_and_the_lists_are_the_models_own():
    fit = fitted(BPF(factors=2))
    users, items = (factor.mean for factor in fit.posterior.factors.values())
    top = zf.recommend(fit, 0, n=20)
    np.testing.assert_allclose(top["score"], items[top["item"]] @ users[0], rtol=1e-5)
    np.testing.assert_allclose(zf.predict(fit, top, of="expected")["prediction"], top["score"], rtol=1e-5)
    assert top["score"].is_unique


@pytest.mark.parametrize("model", [BPF(factors=2), NNM(factors=2)], ids=lambda model: model.name)
def test_evaluation_gets_an_answer_and_a_mean(model):
    answers, means = predicted_ratings(fitted(model), np.arange(50), np.arange(50))
    assert np.isin(answers, SCALES["stars"]).all()
    assert np.abs(answers - means).max() < 1
    assert len(set(means)) > 30


def test_draws_a_user_without_ratings_and_a_scale_of_one_answer():
    counts = zf.Counts.from_sparse(np.array([[4, 4, 0], [0, 4, 0], [0, 0, 0]]), kind="ratings")
    fit = zf.fit(BPF(factors=2), counts, method=zf.methods.Gibbs(chains=1, draws=2, warmup=2))
    assert (zf.predict(fit, [(0, 0), (2, 2)])[["prediction", "low", "high"]] == 4).all(axis=None)
    assert zf.predict(fit, []).empty
