"""What is particular to NNM. The shared tests hold its Bayesian form."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpyro import handlers
from scipy import optimize

import zipfact as zf
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.kernels.simplices import project
from zipfact.inference.updates.nnm import NNMLeastSquares

from support import ROOT, assert_never_falls, small_counts
from support.planted_ratings import tables

NNM = zf.models.NNM
PLAIN = {"loss": "squared", "user_shrinkage": 0, "item_shrinkage": 0}
FORMS = pytest.mark.parametrize("settings", [PLAIN, {"user_shrinkage": 0.3, "item_shrinkage": 0.7}], ids=str)
MOVIELENS = ROOT.parent / "shared" / "data" / "movielens-1m" / "ratings.csv.gz"


def means(fit):
    return {site: np.array(factor.mean) for site, factor in fit.posterior.factors.items()}


def loss(model, counts, user_taste, item_taste):
    """Written out pair by pair."""

    def squared(error):
        return (error**2).sum() if model.loss == "squared" else (error.cumsum(-1) ** 2).sum() / (len(model.scale) - 1)

    pairs, departure = counts.matrix.tocoo(), item_taste - item_taste.mean(axis=0)
    errors = (
        user_taste[u] @ item_taste[i] - (model.scale == y) for u, i, y in zip(*pairs.coords, pairs.data, strict=True)
    )
    users = model.user_shrinkage * ((user_taste - 1 / model.factors) ** 2).sum()
    items = model.item_shrinkage * (
        squared(departure - departure.mean(axis=1, keepdims=True)) + squared(departure) / 10
    )
    return (sum(map(squared, errors)) + users + items) / 2


def steepest_descent(model, counts, sites):
    """The most that the loss falls, per unit, on the way from one row to a corner of its simplex."""
    slopes = []
    for site, value in sites.items():
        for *row, corner in np.ndindex(value.shape):
            moved = value.copy()
            moved[tuple(row)] += 1e-7 * (np.eye(value.shape[-1])[corner] - value[tuple(row)])
            slopes.append((loss(model, counts, **sites) - loss(model, counts, **sites | {site: moved})) / 1e-7)
    return max(slopes)


@FORMS
def test_em_descends_to_a_minimum_of_its_loss_on_the_simplices(settings):
    counts = small_counts()
    early, fit = (zf.fit(NNM(factors=2, **settings), counts, sweeps=sweeps, tol=0) for sweeps in (2, 600))
    assert_never_falls(fit.objective, 1e-12)
    assert -fit.objective[-1] == pytest.approx(loss(fit.model, counts, **means(fit)), abs=1e-9)
    for value in means(fit).values():
        assert value.min() > 0
        np.testing.assert_allclose(value.sum(-1), 1)
    assert steepest_descent(fit.model, counts, means(fit)) < 1e-4
    assert steepest_descent(fit.model, counts, means(early)) > 1e-2


def test_the_program_declares_the_loss_of_em():
    fit = zf.fit(NNM(factors=2), small_counts(), sweeps=3)
    program = handlers.substitute(handlers.seed(fit.model.program("numpyro", form="augmented"), 0), means(fit))
    with jax.enable_x64(True):
        declared = handlers.trace(program).get_trace(fit.counts)["negative_loss"]["value"]
    assert float(declared) == pytest.approx(fit.objective[-1], abs=1e-9)


@FORMS
def test_compiled_em_on_two_shards_equals_the_reference_on_one(settings):
    counts, found = small_counts(), []
    for kernels, n_shards in ((CompiledKernels(np.float64), 2), (Kernels(), 1)):
        updates = NNMLeastSquares(NNM(factors=3, **settings).for_counts(counts), kernels)
        state, shards = updates.start(counts, np.random.default_rng(0)), updates.shards(counts, n_shards)
        for _ in range(3):
            state = updates.sweep(shards, state, assigning(kernels))
        found.append([*state.items["taste"].mean.ravel(), updates.objective(shards, state)])
    np.testing.assert_allclose(*found, atol=1e-10)


def test_the_projection_is_the_nearest_distribution():
    for point in np.random.default_rng(0).normal(size=(5, 4)):
        nearest = optimize.nnls(np.vstack([np.eye(4), np.full(4, 1e5)]), [*point, 1e5])[0]
        np.testing.assert_allclose(project(point[None])[0], nearest, atol=1e-7)


@FORMS
def test_under_em_a_user_or_item_without_ratings_is_an_ordinary_one(settings):
    values = small_counts().matrix.toarray()
    values[3], values[:, 4] = 0, 0
    sites = means(zf.fit(NNM(factors=2, **settings), zf.Counts.from_sparse(values), sweeps=300, tol=0))
    np.testing.assert_allclose(sites["user_taste"][3], 0.5)
    np.testing.assert_allclose(sites["item_taste"][4], sites["item_taste"].mean(axis=0), atol=0.01)


@pytest.mark.parametrize(
    "method",
    ["em", "cavi", pytest.param(zf.methods.Gibbs(chains=2, draws=30, warmup=100), marks=pytest.mark.slow)],
    ids=str,
)
def test_predictions_are_the_median_and_the_distribution_of_held_out_answers(method):
    ratings = tables()[0]
    held = ratings.sample(800, random_state=0).reset_index(drop=True)
    fit = zf.fit(NNM(factors=4), zf.Counts.from_frame(ratings).hide(held), method=method)
    found = zf.predict(fit, held, level=0.8)
    assert list(found) == ["user", "item", "prediction", "low", "high", *(f"p_{stars}" for stars in range(1, 6))]
    chances = found.filter(like="p_").to_numpy()
    np.testing.assert_allclose(chances.sum(axis=1), 1, atol=1e-6)
    assert (found["prediction"] == 1 + (chances @ np.abs(np.subtract.outer(range(5), range(5)))).argmin(axis=1)).all()
    np.testing.assert_allclose(chances @ range(1, 6), zf.predict(fit, held, of="expected", draws=1)["prediction"], 1e-5)
    np.testing.assert_allclose(
        chances[:, 3:].sum(axis=1), zf.predict(fit, held, of="taste", draws=1)["prediction"], 1e-5
    )
    assert held["rating"].between(found["low"], found["high"]).mean() > 0.8
    by_item = held["item"].map(ratings.groupby("item")["rating"].median())
    assert (found["prediction"] - held["rating"]).abs().mean() < 0.75 * (by_item - held["rating"]).abs().mean()
    assert zf.predict(fit, []).empty


@pytest.mark.parametrize("method", ["em", "cavi", zf.methods.Gibbs(chains=1, draws=5, warmup=60)], ids=str)
@pytest.mark.parametrize(
    ("scale", "likes"), [((0, 1), [1]), (np.arange(1, 11) / 2, [4, 4.5, 5]), ((0, 50, 100), [100])], ids=str
)
def test_any_ordered_scale_works(scale, likes, method):
    ratings = tables(users=60)[0]
    noisy = ratings["rating"] - np.random.default_rng(0).random(len(ratings))
    ratings["rating"] = np.array(scale)[(noisy / 5 * len(scale)).astype(int)]
    fit = zf.fit(NNM(factors=4), zf.Counts.from_frame(ratings), method=method)
    assert fit.model.answers == tuple(scale)
    assert fit.model.scale[fit.model.liked > 0].tolist() == likes
    found = zf.predict(fit, ratings)
    assert set(found["prediction"]) <= set(scale)
    by_item = ratings.groupby("item")["rating"].transform("median")
    assert (found["prediction"] - ratings["rating"]).abs().mean() < (by_item - ratings["rating"]).abs().mean()


@pytest.mark.slow
def test_simulation_keeps_an_answer_of_zero():
    counts, truth = zf.simulate(NNM(factors=2, answers="0,1"), users=40, items=30)
    assert (counts.kind, counts.nonzeros) == ("ratings", 1200)
    assert counts.total == pytest.approx(truth["expected"].sum(), rel=0.1)


@pytest.mark.parametrize(
    ("settings", "values", "message"),
    [
        ({}, [[1, 1]], "--kind ratings"),
        ({}, [range(1, 200)], "up to 101 answers"),
        ({"answers": (1, 2)}, [[1, 2.5]], r"value 2\.5.*answers are 1, 2\."),
        ({"answers": (1,)}, [[1]], "answers must be"),
        ({"answers": "good,bad"}, [[1]], "answers must be"),
        ({"like_from": 6}, [[1, 5]], "like_from is 6"),
        ({"like_from": 1}, [[1, 5]], "like_from is 1"),
        ({"loss": "kl"}, [[1, 5]], "loss"),
        ({"item_shrinkage": -1}, [[1, 5]], "item_shrinkage"),
        ({"user_concentration": 0}, [[1, 5]], "user_concentration"),
    ],
    ids=str,
)
def test_a_scale_or_setting_that_cannot_work_is_refused(settings, values, message):
    with pytest.raises(zf.InputError, match=message):
        zf.fit(NNM(**settings), zf.Counts.from_sparse(np.array(values)))


@pytest.mark.parametrize("method", ["em", "cavi"])
@pytest.mark.parametrize("settings", [{"factors": 1}, {"factors": 12}, PLAIN], ids=str)
def test_odd_settings_give_a_rising_fit(method, settings):
    model = replace(NNM(factors=3, user_concentration=0.005, item_concentration=0.005), **settings)
    assert_never_falls(zf.fit(model, small_counts(density=0.3), method=method, sweeps=40, tol=0).objective, 1e-9)


@pytest.mark.slow
@pytest.mark.skipif(not MOVIELENS.exists(), reason="MovieLens 1M is not in ../shared/data")
def test_the_defaults_predict_movielens():
    assert zf.evaluate([NNM()], zf.read(MOVIELENS), folds=1).table.loc["nnm", "mae"] < 0.65
