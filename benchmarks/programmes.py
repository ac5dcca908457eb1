"""Planted gene programmes, found by zipfact and by scikit-learn's NMF: `python benchmarks/programmes.py [TENX]`.

Every programme shares one heavy-tailed profile of expression, and raises its own 30 marker genes about eightfold. Five
are cell types, and a sixth is an activity that a third of the cells have beside their type. Counts are overdispersed.
With the folder of a 10x matrix, it also fits half of those cells and projects the rest.
"""

import argparse
import time
import warnings

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.decomposition import NMF

import zipfact as zf

PROGRAMMES, MARKERS = 6, 30


def planted(seed, batch_sd=0.0, cells=1_500, genes=1_000, depth=800):
    """The cells, their usages, and each programme's markers."""
    rng = np.random.default_rng(seed)
    profile = np.exp(rng.normal(0, 1.3, genes))
    markers = rng.permutation(np.flatnonzero(profile > np.median(profile)))[: PROGRAMMES * MARKERS].reshape(-1, MARKERS)
    spectra = np.tile(profile, (PROGRAMMES, 1))
    np.put_along_axis(spectra, markers, profile[markers] * rng.lognormal(np.log(8), 0.3, markers.shape), axis=1)
    usages = np.eye(PROGRAMMES)[rng.choice(5, cells, p=[0.4, 0.25, 0.2, 0.1, 0.05])]
    active = rng.uniform(0.1, 0.6, cells) * (rng.random(cells) < 1 / 3)
    usages = usages * (1 - active[:, None]) + np.outer(active, np.eye(PROGRAMMES)[-1])
    batch = rng.integers(3, size=cells)
    rates = usages @ (spectra / spectra.sum(axis=1, keepdims=True)) * rng.lognormal(0, batch_sd, (3, genes))[batch]
    rates *= rng.lognormal(np.log(depth), 0.4, (cells, 1)) * rng.gamma(10, 0.1, rates.shape)
    obs = pd.DataFrame({"sample": batch}, index=[f"cell-{at}" for at in range(cells)])
    return anndata.AnnData(sparse.csr_matrix(rng.poisson(rates)), obs), usages, markers


def ours(adata, **options):
    zf.single_cell.fit(adata, PROGRAMMES, threads=1, **options)
    return adata.obsm["X_zipfact"], adata.varm["zipfact_weights"]


def theirs(adata, **options):
    nmf = NMF(PROGRAMMES, random_state=0, max_iter=500, **options)
    amounts = nmf.fit_transform(adata.X.astype(float)) * nmf.components_.sum(axis=1)
    return amounts / amounts.sum(axis=1, keepdims=True), (nmf.components_ / nmf.components_.sum(axis=1)[:, None]).T


def judged(found, weights, usages, markers):
    """The usages' mean and least correlation with the truth; and the share of markers among the top genes, twice."""
    correlations = np.nan_to_num(np.corrcoef(usages.T, found.T)[:PROGRAMMES, PROGRAMMES:])
    truth, order = linear_sum_assignment(correlations, maximize=True)
    with np.errstate(all="ignore"):
        merit = np.nan_to_num(weights * np.log(weights / (weights @ found.mean(axis=0))[:, None]))
    tops = (np.argsort(-by[:, order], axis=0)[:20].T for by in (merit, weights))
    shares = [np.mean([np.isin(genes, own) for genes, own in zip(top, markers, strict=True)]) for top in tops]
    return correlations[truth, order].mean(), correlations[truth, order].min(), *shares


def on_real_cells(folder):
    counts = zf.read(folder)
    adata = anndata.AnnData(sparse.csr_matrix(counts.matrix))
    print(zf.single_cell.choose_factors(adata, [2, 3, 4, 6, 8, 12], threads=1).round(3))
    whole, first, second = adata.copy(), adata[::2].copy(), adata[1::2].copy()
    zf.single_cell.fit(whole, 3, threads=1)
    zf.single_cell.project(second, zf.single_cell.fit(first, 3, threads=1))
    both = np.corrcoef(whole.obsm["X_zipfact"][1::2].T, second.obsm["X_zipfact"].T)[:3, 3:]
    print("Projected usages against those of a fit to all cells:", both.max(axis=1).round(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tenx", nargs="?")
    parser.add_argument("--tables", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    methods = {
        "zipfact": ours,
        "zipfact, seeds=1": lambda adata: ours(adata, seeds=1),
        "NMF": theirs,
        "NMF, KL loss": lambda adata: theirs(adata, solver="mu", beta_loss="kullback-leibler"),
    }
    print("| Method | Usages | Worst programme | Markers | Markers by weight alone | Seconds |\n" + "| --- " * 6 + "|")
    for batch_sd in (0.0, 0.5):
        tables = [planted(seed, batch_sd) for seed in range(arguments.tables)]
        with_batch = {"zipfact, batch=": lambda adata: ours(adata, batch="sample")}
        for name, method in (with_batch | {x: methods[x] for x in ("zipfact", "NMF")} if batch_sd else methods).items():
            began = time.process_time()
            figures = np.mean([judged(*method(adata), *truth) for adata, *truth in tables], axis=0)
            cells = [*(f"{x:.2f}" for x in figures), f"{(time.process_time() - began) / len(tables):.1f}"]
            print(f"| {'Three batches: ' * bool(batch_sd)}{name} | {' | '.join(cells)} |", flush=True)
    if arguments.tenx:
        on_real_cells(arguments.tenx)


if __name__ == "__main__":
    main()
