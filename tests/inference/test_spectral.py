"""The start of a large table."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference.updates import spectral

pytestmark = pytest.mark.filterwarnings("ignore::zipfact.ConvergenceWarning")


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.3, 1, (700, 6)) @ rng.gamma(0.3, 1, (6, 250))
    rates[0], rates[:, 0] = 0, 0  # a user and an item without counts
    table = zf.Counts.from_sparse(sparse.csr_array(rng.poisson(rates)))
    assert table.nonzeros >= spectral.MIN_PAIRS
    return table


@pytest.mark.parametrize("model", [zf.models.HPF, pytest.param(zf.models.GRZIPF, marks=pytest.mark.slow)])
def test_five_sweeps_from_it_get_further_than_eight_from_a_random_start(model, counts, monkeypatch):
    ours = zf.fit(model(factors=8), counts, sweeps=5, tol=0).objective
    monkeypatch.setattr(spectral, "MIN_PAIRS", np.inf)
    assert ours[-1] > zf.fit(model(factors=8), counts, sweeps=8, tol=0).objective[-1]
    assert (np.diff(ours) > 0).all()


def test_it_follows_the_seed_and_not_the_threads(counts):
    one, two, other = (
        zf.fit(zf.models.HPF(factors=8), counts, sweeps=1, threads=threads, seed=seed).objective[0]
        for threads, seed in ((1, 0), (2, 0), (1, 1))
    )
    assert one == two != other


@pytest.mark.parametrize("factors", [1, 8])
def test_a_table_with_nothing_to_find_gets_a_finite_start(factors):
    fit = zf.fit(
        zf.models.BPF(factors=factors), zf.Counts.from_sparse(sparse.csr_array(np.ones((200, 200)))), sweeps=30
    )
    frames = fit.to_frames()
    np.testing.assert_allclose(frames["user_taste"] @ frames["item_taste"].T, 1, rtol=0.05)


def test_so_does_one_whose_ratings_are_all_zero():
    users, items = np.divmod(np.arange(spectral.MIN_PAIRS), 150)
    ratings = zf.read(pd.DataFrame({"user": users, "item": items, "rating": 0}))
    assert np.isfinite(zf.fit(zf.models.BPF(factors=8), ratings, sweeps=2).objective).all()


@pytest.mark.parametrize("model", [zf.models.Hurdle, zf.models.NBF])
def test_one_huge_count_leaves_the_other_users_alone_in_a_model_of_overdispersion(model, counts):
    spoilt = counts.matrix.copy()
    spoilt.data[-1] = 1e6
    before, after = (
        zf.fit(model(factors=8), table, sweeps=5).to_frames()["user_taste"].to_numpy()[1:-1]
        for table in (counts, zf.Counts.from_sparse(spoilt))
    )
    before, after = (taste / taste.sum(axis=1, keepdims=True) for taste in (before, after))
    assert np.median(np.abs(after / before - 1)) < 0.01
