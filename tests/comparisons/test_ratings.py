"""MAE, RMSE and recall among unrated items."""

import numpy as np
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.comparisons.evaluation import ratings

from support.planted_ratings import tables

COUNTS = zf.Counts.from_frame(tables(users=120)[0])


def test_every_rating_is_held_out_once_and_never_fitted():
    folds = list(ratings.splits(COUNTS, 5, seed=0))
    assert (sum(test.matrix for _, test in folds) != COUNTS.matrix).nnz == 0
    assert all(train.matrix.multiply(test.matrix).nnz == 0 for train, test in folds)


def test_the_errors_are_those_of_predict_and_of_the_item_median():
    model = zf.models.NNM(factors=4)
    table = zf.evaluate({"mine": model}, COUNTS, folds=1).table
    train, test = next(ratings.splits(COUNTS, 1, seed=0))
    fit, held = zf.fit(model, train), test.to_frame()
    median, mean = (zf.predict(fit, held, of=of)["prediction"] - held["value"] for of in ("value", "expected"))
    assert table.loc["mine", "mae"] == pytest.approx(median.abs().mean())
    assert table.loc["mine", "rmse"] == pytest.approx(np.sqrt((mean**2).mean()))
    assert 0.5 < table.loc["mine", "mae_se"] / median.abs().sem() < 2
    by_item = held["item"].map(train.to_frame().groupby("item")["value"].median())
    assert table.loc["item median", "rmse"] == pytest.approx(np.sqrt(((by_item - held["value"]) ** 2).mean()))
    assert table.loc["popularity", ["mae", "rmse"]].isna().all()


def test_any_model_of_values_is_scored_on_the_same_scale():
    models = {"nnm": zf.models.NNM(factors=4), "gr-zipf": zf.models.GRZIPF(factors=4, communities=2)}
    table = zf.evaluate(models, COUNTS, folds=2, n=2).table
    assert table.loc[list(models), "mae"].max() < table.loc["item median", "mae"]
    assert table.loc["nnm", "recall"] > table.loc["popularity", "recall"]
    answers, means = ratings.on_scale(np.array([0.5, 1, 3]), np.array([0.1, 1.9, 2.1, 9]))
    assert (answers.tolist(), means.tolist()) == ([0.5, 1, 3, 3], [0.5, 1.9, 2.1, 3])


def test_cross_validation_finds_that_there_are_at_least_the_planted_types():
    found = zf.evaluate(zf.models.NNM(), COUNTS, factors=[1, 2, 4], folds=2)
    assert found.settings == {"nnm": {"factors": 4}}
    assert found.validation["nnm"]["mae"].is_monotonic_decreasing


def test_recall_ranks_among_a_thousand_unrated_items_and_ties_earn_only_chance():
    values = sparse.random_array((40, 3000), density=0.02, rng=0, format="csr")
    values.data = np.ceil(2 * values.data)
    counts, dense = zf.Counts.from_sparse(values, kind="ratings"), values.toarray()
    scores = {
        "constant": np.zeros(dense.shape),
        "knows": dense,
        "rated items are no rivals": np.where(dense == 1, 9, dense),
        "backwards": -dense,
    }
    learners = {name: lambda *_, s=s: ratings.Predictor(None, s.__getitem__) for name, s in scores.items()}
    assert ratings.cross_validate(learners, counts)["recall"].tolist() == pytest.approx([10 / 1001, 1, 1, 0])


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [([[1, 2, 3]], {}, "too few"), ([[1] * 9], {}, "--kind binary"), ([range(1, 9)], {"folds": 0}, "folds")],
)
def test_what_cannot_be_cross_validated_is_refused(values, options, message):
    with pytest.raises(zf.InputError, match=message):
        ratings.cross_validate(ratings.BASELINES, zf.Counts.from_sparse(np.array(values)), **options)


def test_a_stack_is_scored_on_ratings_like_any_model():
    table = zf.evaluate(
        zf.models.Stack(factors=2, members=["factors"], chains=1), COUNTS, split="ratings", folds=1
    ).table
    assert table.loc["stack", "rmse"] < table.loc["item median", "rmse"]
