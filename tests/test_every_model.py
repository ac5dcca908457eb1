"""Faults that users of similar libraries have met, ruled out for each model and method that could have them."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference.registry import closed_forms

from support import assert_never_falls
from support.served import ITEMS, MODELS, each_fit, each_served_model, fitted, scores, visits

METHODS = {"svi": zf.methods.SVI(batch=3, zeros=2), "gibbs": zf.methods.Gibbs(chains=1, draws=2, warmup=3)}
EACH_METHOD = pytest.mark.parametrize(
    ("name", "method"), [(name, method) for name, model in MODELS.items() for method in closed_forms(model)]
)


@pytest.fixture
def quick_fit(short_search):
    return lambda model, counts, method=None, **options: zf.fit(
        model, counts, method=METHODS.get(method, method), sweeps=5, **options
    )


def with_first_cell(value):
    values = visits().astype(float)
    values[0, 0] = value
    return zf.Counts.from_sparse(values, items=ITEMS)


@pytest.fixture
def fit(request):
    return fitted(MODELS[request.param[0]], request.param[1])


@pytest.mark.slow
@EACH_METHOD
def test_neither_an_unknown_cell_nor_a_second_run_with_seed_0_changes_a_fit(name, method, quick_fit):
    first, second = (quick_fit(MODELS[name], with_first_cell(n).hide([(0, 0)]), method, seed=0) for n in (0, 99))
    assert np.array_equal(first.objective, second.objective)
    assert np.array_equal(scores(first), scores(second))


@pytest.mark.slow
@EACH_METHOD
def test_a_huge_count_and_odd_settings_give_finite_scores(name, method, quick_fit):
    model = replace(MODELS[name], answers=None) if name == "nnm" else MODELS[name]
    changes = [{"factors": 1}, {"factors": 12}, {"user_shape": 1e-3, "item_shape": 1e-3}]
    odd = [replace(model, **change) for change in changes if all(hasattr(model, setting) for setting in change)]
    for one, value in [(model, 1e9), *((one, 3) for one in odd)]:
        assert np.isfinite(scores(quick_fit(one, with_first_cell(value), method))).all()


@pytest.mark.slow
@each_served_model()
def test_5000_sweeps_stay_finite(model):
    fit = zf.fit(model, with_first_cell(3), sweeps=5000, tol=0, objective_every=100)
    assert_never_falls(fit.objective, 1e-6)
    assert np.isfinite(scores(fit)).all()


@pytest.mark.slow
@each_fit()
def test_the_memory_for_everyones_lists_follows_the_chunk(fit):
    users, items = np.arange(3000) % 6, np.arange(4000) % 8
    blank = zf.Counts.from_sparse(sparse.coo_array((len(users), len(items))))
    counts = replace(blank, item_attributes=fit.counts.item_attributes.iloc[items].set_axis(blank.items))
    sides = {"user": users, "item": items}
    rows = {site: sides[axes[0]] for site, axes in fit.model.sites.items() if axes and axes[0] in sides}
    large = replace(fit, counts=counts, posterior=fit.posterior.take(rows))
    zf.recommend(large, 0)
    tracemalloc.start()
    lists = zf.recommend(large, n=2, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(lists) == 2 * len(users)
    assert peak < 24e6  # all the scores would take 48 MB in float32


@pytest.mark.slow
@each_served_model()
def test_arviz_gets_labelled_dimensions_and_no_chains_from_a_fit_that_has_none(model):
    fit = fitted(model)
    tree = fit.to_arviz(draws=3)
    assert (tree.posterior.sizes["chain"], "sample_stats" in tree) == (1, False)
    assert fit.posterior.is_point or "R-hat" in tree.posterior.attrs["note"]
    for site, axes in fit.model.sites.items():
        assert tree.posterior[site].dims[2:] == axes
        assert all(tree.posterior[axis].values.tolist() == fit.model.axes(fit.counts)[axis].tolist() for axis in axes)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpyro", "pyro"])
def test_an_exposure_of_70_percent_leaves_30_percent_of_zeros(framework):
    model = replace(MODELS["zipf-item"], factors=1)
    given = {"user_taste": np.full((100, 1), 10.0), "item_taste": np.full((100, 1), 10.0)}
    given["item_exposure"] = np.full(100, 0.7)
    if framework == "pyro":
        import pyro
        import torch

        pyro.set_rng_seed(0)
        fixed = pyro.poutine.condition(model.program("pyro"), {site: torch.tensor(v) for site, v in given.items()})
        sites = pyro.poutine.trace(fixed).get_trace(users=100, items=100).nodes
    else:
        from numpyro import handlers

        fixed = handlers.seed(handlers.condition(model.program("numpyro"), given), 0)
        sites = handlers.trace(fixed).get_trace(users=100, items=100)
    assert (np.asarray(sites["counts"]["value"]) == 0).mean() == pytest.approx(0.3, abs=0.02)


@each_served_model()
def test_every_form_of_a_matrix_gives_the_same_fit_and_is_left_untouched(model, quick_fit):
    cells = sparse.coo_array(visits())
    shuffled = np.random.default_rng(0).permutation(cells.nnz)
    rows, columns, values = (part[shuffled] for part in (cells.row, cells.col, cells.data))
    # One pair comes in two parts, and one zero is stored.
    values[0] -= 1
    entries = (np.r_[values, 1, 0], (np.r_[rows, rows[0], 5].astype(np.int64), np.r_[columns, columns[0], 7]))
    wanted = quick_fit(model, zf.Counts.from_sparse(visits(), items=ITEMS))
    for matrix in (sparse.coo_array(entries), sparse.csr_array(entries), sparse.csc_matrix(visits())):
        before = matrix.data.copy()
        fit = quick_fit(model, zf.Counts.from_sparse(matrix, items=ITEMS))
        assert np.array_equal(fit.objective, wanted.objective)
        assert np.array_equal(matrix.data, before)


@pytest.mark.slow
@each_served_model()
def test_odd_ids_come_back_whole_through_folding_in_and_saving(model, tmp_path):
    fit, odd = fitted(model), ["a much longer id than any so far", -1, "NA", 2**53 + 1]
    new = pd.DataFrame({"user": pd.Series(odd, dtype=object), "item": np.int64(3), "value": 2})
    zf.fold_in(fit, new).save(tmp_path / "m")
    assert zf.recommend(zf.load(tmp_path / "m"), [np.int64(3), *odd], n=1, include_seen=True)["user"].tolist() == [
        3,
        *odd,
    ]


@each_served_model()
def test_items_that_tie_come_in_the_order_of_the_catalogue(model):
    fit = fitted(model)
    copies = np.full(8, 7)
    sites = {site: copies for site in fit.model.sites if site.startswith("item_")}
    tied = replace(fit, posterior=fit.posterior.take(sites))
    by = "taste" if "taste" in model.quantities else "expected"
    for n in (3, 7):
        assert zf.recommend(tied, 0, n=n, by=by)["item"].tolist() == list(range(1, n + 1))
