"""How many factors the cells support."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.errors import InputError, require_whole
from zipfact.inference.fit import Fit
from zipfact.serving.latent_factors import factor_health
from zipfact.serving.scoring import posterior_means
from zipfact.single_cell.consensus import consensus
from zipfact.single_cell.reading import cell_counts, model_for

_HELD_OUT = 0.2


def choose_factors(
    adata: Any,
    factors: Iterable[int] = (4, 6, 8, 12, 16, 24),
    *,
    layer: str | None = None,
    batch: str | None = None,
    seeds: int = 3,
    seed: int = 0,
    threads: int | None = None,
) -> pd.DataFrame:
    """A row for each number of factors, for `zipfact.plots.factor_choice`. The options are those of `fit`.

    A fifth of the molecules are held out at random. held_out is their log-likelihood, in nats each, above that of one
    factor. stability is the mean over the live factors and least_stable the lowest; spare counts the dead and the
    duplicates.
    """
    if not isinstance(factors, Iterable) or not (models := [model_for(size, batch) for size in factors]):
        raise InputError(f"factors must list the numbers to compare, such as range(4, 13), not {factors!r}.")
    require_whole("seeds", seeds, least=2)
    require_whole("seed", seed, least=0)
    counts = cell_counts(adata, layer, batch)
    # Thinning splits a Poisson count into two that are independent.
    held, kept = counts.matrix.copy(), counts.matrix.copy()
    held.data = np.random.default_rng(seed).binomial(held.data.astype(np.int64), _HELD_OUT).astype(float)
    kept.data -= held.data
    held.eliminate_zeros()
    kept.eliminate_zeros()
    if not (held.nnz and kept.nnz):
        raise InputError("There are too few counts to hold any out.")
    train, test = replace(counts, matrix=kept), held.tocoo()
    baseline, rows = _log_likelihood(consensus(model_for(1, batch), train, 1, seed, threads).fit, test), {}
    for model in sorted(models, key=lambda model: model.factors):
        fit, stability = consensus(model, train, seeds, seed, threads)
        health = factor_health(fit)
        live = stability[~health["dead"]]
        rows[model.factors] = {
            "held_out": _log_likelihood(fit, test) - baseline,
            "stability": live.mean(),
            "least_stable": live.min(),
            "spare": int((health["dead"] | (health["duplicate_of"] >= 0)).sum()),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("factors")


def _log_likelihood(fit: Fit, test: sparse.coo_array) -> float:
    """Of the gene of each held-out molecule, given its cell, on average."""
    sites = {**next(fit.posterior.for_means()), **fit.model.inputs(fit.counts)}
    loadings = sites["item_taste"].astype(float)
    by_cell = (sites["item_batch"].T @ loadings)[sites["user_batch"]] if "user_batch" in sites else loadings.sum(axis=0)
    rates = posterior_means(fit, fit.model.rate_at, test.row, test.col)
    return float(test.data @ np.log(rates / (sites["user_taste"] * by_cell).sum(axis=1)[test.row]) / test.sum())
