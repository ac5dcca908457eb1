"""The transformer, where scikit-learn's users put it."""

import importlib
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import zipfact as zf
from zipfact.sklearn import PoissonFactorization


def topics(rows=90):
    """Three topics of ten words each, and the topic of each row."""
    labels = np.arange(rows) % 3
    return np.random.default_rng(0).poisson(np.where(labels[:, None] == np.arange(30) // 10, 3, 0.1)), labels


@pytest.mark.slow
def test_it_passes_the_checks_of_scikit_learn():
    check_estimator(PoissonFactorization(), on_skip=None)


def test_it_finds_planted_topics_and_rebuilds_the_table():
    values, labels = topics()
    model = PoissonFactorization(3, random_state=0)
    amounts = model.fit_transform(sparse.csr_matrix(values))
    assert (pd.crosstab(labels, amounts.argmax(axis=1)).max(axis=1) == 30).all()
    np.testing.assert_allclose(model.components_.sum(axis=1), 1)
    np.testing.assert_allclose(model.inverse_transform(amounts).sum(axis=1), values.sum(axis=1), rtol=0.1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).transform(values), amounts)


def test_a_grid_search_by_its_own_score_finds_the_number_of_topics():
    search = GridSearchCV(PoissonFactorization(random_state=0), {"n_components": [1, 2, 3, 12]}, cv=2)
    assert search.fit(topics()[0]).best_params_ == {"n_components": 3}


def test_it_stands_in_a_pipeline_of_text():
    values, labels = topics()
    texts = [" ".join(f"word{word}" for word in np.repeat(np.arange(30), row)) for row in values]
    pipeline = make_pipeline(CountVectorizer(), PoissonFactorization(3, random_state=0), LogisticRegression())
    assert cross_val_score(pipeline, texts, labels, cv=2).min() > 0.95


def test_frames_keep_their_labels():
    frame = pd.DataFrame(topics()[0], index=range(100, 190)).add_prefix("word")
    found = PoissonFactorization(2, random_state=0).set_output(transform="pandas").fit_transform(frame)
    assert (list(found), found.index[0]) == (["poissonfactorization0", "poissonfactorization1"], 100)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="Negative values"):
        PoissonFactorization().fit(-topics()[0])
    with pytest.raises(zf.InputError, match="HPF or BPF"):
        PoissonFactorization(model=zf.models.NMF()).fit(topics()[0])


def test_without_scikit_learn_it_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "zipfact.sklearn")
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        importlib.import_module("zipfact.sklearn")
