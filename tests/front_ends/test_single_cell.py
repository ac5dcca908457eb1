"""Planted gene programmes, from an AnnData object and back."""

import io

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.comparisons.checking import samples
from zipfact.single_cell import reading

GENES = [f"gene-{at}" for at in range(60)]


def planted(cells=150, seed=0, batches="a", batch_sd=0.0):
    """Three types, each of which raises ten genes. The last ten genes are high in every cell."""
    rng, kind = np.random.default_rng(seed), np.arange(cells) % 3
    rates = np.where(kind[:, None] == np.arange(60) // 10, 4.0, 0.5) * np.where(np.arange(60) >= 50, 30, 1)
    batch = rng.integers(len(batches), size=cells)
    effects = np.array([np.random.default_rng(ord(name)).lognormal(0, batch_sd, 60) for name in batches])
    obs = pd.DataFrame({"kind": kind, "sample": np.array([*batches])[batch]}, [f"cell-{at}" for at in range(cells)])
    return anndata.AnnData(sparse.csr_matrix(rng.poisson(rates * effects[batch])), obs, pd.DataFrame(index=GENES))


def purity(adata):
    return pd.crosstab(adata.obs["zipfact"], adata.obs["kind"]).max(axis=1).sum() / adata.n_obs


@pytest.fixture(scope="module")
def fitted():
    adata = planted()
    return adata, zf.single_cell.fit(adata, 3, seeds=3)


def test_the_factors_are_the_types_and_their_top_genes_are_the_markers(fitted, tmp_path):
    fitted[0].write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    top = adata.uns["zipfact"]["top_genes"].head(10)
    assert sorted(sorted(map(GENES.index, top[name])) for name in top) == np.arange(30).reshape(3, 10).tolist()
    assert adata.varm["zipfact_weights"].argmax(axis=0).min() >= 50  # by weight alone, the common genes lead
    np.testing.assert_allclose(adata.obsm["X_zipfact"].sum(axis=1), 1, rtol=1e-5)
    assert purity(adata) == 1
    assert adata.uns["zipfact"]["factors"]["stability"].min() > 0.95


def test_new_cells_are_projected_by_the_names_of_their_genes(fitted):
    adata, fit = fitted
    again = adata[:, ::-1].copy()
    zf.single_cell.project(again, fit)
    np.testing.assert_allclose(again.obsm["X_zipfact"], adata.obsm["X_zipfact"], atol=0.02)
    new = planted(30, seed=1)[:, 5:].copy()
    with pytest.warns(zf.InputWarning, match="lack 5 of the fit's 60 genes"):
        zf.single_cell.project(new, fit)
    assert new.obs["zipfact"].tolist() == adata.obs["zipfact"].tolist()[:30]


def test_a_batch_covariate_keeps_batches_out_of_the_factors():
    plain, adata = (planted(batches="ab", batch_sd=0.8) for _ in range(2))
    zf.single_cell.fit(plain, 3, seeds=1)
    zf.single_cell.fit(adata, 3, seeds=3, batch="sample").save(file := io.BytesIO())
    assert purity(plain) < 0.8 < 0.97 < purity(adata)
    new = planted(60, seed=1, batches="bc", batch_sd=0.8)
    zf.single_cell.project(new, zf.load(io.BytesIO(file.getvalue()), model=zf.single_cell.BatchHPF))
    assert purity(new) > 0.95


@pytest.mark.slow
def test_the_updates_with_batches_pass_the_checker(monkeypatch):
    monkeypatch.setattr(samples, "hide_cells", lambda whole, *_: whole)  # the model takes no unknown cells
    found = zf.check(zf.single_cell.BatchHPF(factors=2))
    assert found.passed, found


def test_spare_factors_are_flagged():
    adata = planted(60)
    with pytest.warns(zf.FitWarning, match="dead or duplicates"):
        zf.single_cell.fit(adata, 20, seeds=1)
    health = adata.uns["zipfact"]["factors"]
    assert (health["dead"] | (health["duplicate_of"] >= 0)).any()


def test_the_choice_of_factors_levels_off_at_the_planted_number():
    table = zf.single_cell.choose_factors(planted(), [2, 3, 6], seeds=2)
    assert table["held_out"].idxmax() == 3
    assert table.loc[3, "least_stable"] > 0.95 > table.loc[6, "least_stable"]
    assert len(zf.plots.factor_choice(table).axes) == 2


def normalised():
    adata = planted(9)
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    return adata


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda fit: zf.single_cell.fit(normalised()), "layer=, among 'counts'"),
        (lambda fit: zf.single_cell.fit(planted(9), batch="donor"), "no column 'donor'"),
        (lambda fit: zf.single_cell.fit(planted(9)[:, [0, 0]]), "var_names_make_unique"),
        (lambda fit: zf.single_cell.project(anndata.AnnData(np.eye(3)), fit), "none of the fit's genes"),
        (lambda fit: zf.single_cell.project(planted(9), fit, batch="sample"), "without batches"),
        (lambda fit: zf.single_cell.choose_factors(planted(9), 3), "list the numbers"),
    ],
)
@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_bad_input_is_refused(ask, message, fitted):
    with pytest.raises(zf.InputError, match=message):
        ask(fitted[1])


def test_without_anndata_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(reading, "find_spec", lambda name: None)
    with pytest.raises(zf.InputError, match="pip install anndata"):
        zf.single_cell.fit(np.eye(3))
