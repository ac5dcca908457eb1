"""Fitting cells, projecting new ones, and writing the result into their AnnData object."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from zipfact.counts.ids import find
from zipfact.counts.table import subtable
from zipfact.errors import FitWarning, InputError, InputWarning, listing
from zipfact.inference.cold_start.new_users import Newcomers
from zipfact.inference.fit import Fit
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.posterior.quantities import sites_of
from zipfact.serving.latent_factors import factor_health, factor_weights, merits, require_factors, shares
from zipfact.single_cell.batches import BatchHPF, with_batches
from zipfact.single_cell.consensus import consensus
from zipfact.single_cell.reading import cell_counts, model_for

_TOP_GENES = 50


def fit(
    adata: Any,
    factors: int = 10,
    *,
    layer: str | None = None,
    batch: str | None = None,
    seeds: int = 5,
    key: str = "zipfact",
    seed: int = 0,
    threads: int | None = None,
) -> Fit:
    """Fit HPF to raw counts, write the factors into `adata`, largest first, and return the fit.

    It writes obsm["X_zipfact"], each cell's usage of each factor; obs["zipfact"], its largest; varm["zipfact_weights"],
    each factor's distribution over the genes; varm["zipfact_scores"], weight × log lift; and uns["zipfact"], with the
    tables "factors" (share, stability, dead, duplicate_of) and "top_genes".

    Args:
        layer: where the counts are, if not in X.
        batch: a column of obs. Each gene gets a multiplier in each batch, which keeps batches out of the factors.
        seeds: how many fits the consensus is taken over. With 1 there is none, and no stability.
        key: stands for "zipfact" in the names above.
        threads: by default one per core. The result is the same for any number.

    Warns:
        FitWarning: if some factors are dead or duplicates.
    """
    counts = cell_counts(adata, layer, batch)
    fitted, stability = consensus(model_for(factors, batch), counts, seeds, seed, threads)
    (weights, share), health = factor_weights(fitted), factor_health(fitted)
    scores, names = merits(weights, share)[1], [str(factor) for factor in range(factors)]
    top = np.lexsort((-weights, -scores), axis=0)[:_TOP_GENES]
    _write_usages(adata, key, fitted, fitted)
    adata.varm[f"{key}_weights"], adata.varm[f"{key}_scores"] = weights.astype(np.float32), scores.astype(np.float32)
    adata.uns[key] = {
        "params": {"factors": factors, "seeds": seeds, "seed": seed, "layer": layer or "X", "batch": batch or ""},
        "factors": health.assign(stability=np.where(health["dead"], np.nan, stability)).set_axis(names),
        "top_genes": pd.DataFrame(counts.items.to_numpy()[top], [str(at + 1) for at in range(len(top))], names),
    }
    if (spare := health["dead"] | (health["duplicate_of"] >= 0)).any():
        message = f"Of {factors} factors, these are dead or duplicates: {listing(np.flatnonzero(spare).tolist())}."
        warnings.warn(f"{message} Fewer will do; choose_factors compares.", FitWarning, stacklevel=2)
    return fitted


def project(
    adata: Any,
    fit: Fit,
    *,
    layer: str | None = None,
    batch: str | None = None,
    key: str = "zipfact",
    threads: int | None = None,
) -> None:
    """Write obsm["X_zipfact"] and obs["zipfact"] for cells, from the factors of a fit, which stay as they are.

    Genes are matched by name. One that the cells lack counts as not measured, and not as zero.

    Args:
        batch: for a fit with batches, the column of obs, by default the fit's. A new batch gets its own multipliers.
    """
    require_factors(fit)
    has_batches = isinstance(fit.model, BatchHPF)
    if batch is not None and not has_batches:
        raise InputError("The fit was made without batches. Leave batch out, or fit again with batch=.")
    counts = cell_counts(adata, layer, batch or (fit.counts.columns.get("batch") if has_batches else None))
    places = find(counts.items, fit.counts.items)
    (shared,), n_genes = np.nonzero(places >= 0), len(places)
    if not len(shared):
        raise InputError(
            f"The cells have none of the fit's genes. Theirs are named {listing(counts.items, most=2)}, and the fit's "
            f"{listing(fit.counts.items, most=2)}. Give var_names of the same kind."
        )
    if len(shared) < n_genes:
        message = (
            f"The cells lack {n_genes - len(shared):,} of the fit's {n_genes:,} genes, so only the rest were used."
        )
        warnings.warn(message, InputWarning, stacklevel=2)
    new = subtable(counts, np.arange(counts.shape[0]), places[shared])
    posterior = fit.posterior.take(dict.fromkeys(sites_of(fit.model, "item"), shared))
    narrow = replace(fit, posterior=posterior, counts=replace(fit.counts, items=new.items))
    with thread_pool(threads) as pool:
        found = Newcomers(with_batches(narrow, new, pool) if has_batches else narrow).fitted(new, pool=pool)
    _write_usages(adata, key, found, fit)


def _write_usages(adata: Any, key: str, cells: Fit, genes: Fit) -> None:
    """A usage is the share of a cell's counts that the factor would give, over all genes and without batch effects."""
    taste, loadings = next(cells.posterior.for_means())["user_taste"], next(genes.posterior.for_means())["item_taste"]
    usages = shares(taste * loadings.sum(axis=0, dtype=float), axis=1).astype(np.float32)
    adata.obsm[f"X_{key}"] = usages
    adata.obs[key] = pd.Categorical.from_codes(usages.argmax(axis=1), [str(at) for at in range(usages.shape[1])])
