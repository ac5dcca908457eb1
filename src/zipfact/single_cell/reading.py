"""An AnnData object as `Counts`, with cells for users and genes for items."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse

from zipfact.counts.matrices import chosen
from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing
from zipfact.models.hpf import HPF
from zipfact.single_cell.batches import BatchHPF


def cell_counts(adata: Any, layer: str | None, batch: str | None) -> Counts:
    if not all(hasattr(adata, name) for name in ("obs_names", "var_names", "obsm")):
        install = 'Add the anndata extra with pip install ".[anndata]" in the zipfact folder, or pip install anndata. '
        raise InputError(
            f"This needs an AnnData object, not {type(adata).__name__}. {'' if find_spec('anndata') else install}"
            "Make one with anndata.read_h5ad, scanpy.read_10x_mtx or anndata.AnnData(matrix)."
        )
    layers = {name: values for name, values in {"X": adata.X, **adata.layers}.items() if name and values is not None}
    values = layers[layer := chosen(layer, list(layers), "layer", "the AnnData object")]
    values = values if sparse.issparse(values) else values[:]  # which reads one that is backed by a file
    entries = values.tocsr().data if sparse.issparse(values) else np.asarray(values)
    if not (np.isfinite(entries) & (entries >= 0) & (entries == entries.round())).all():
        others = listing(name for name in layers if name != layer)
        raise InputError(
            f"{layer} of the AnnData object is not counts: it looks normalised or scaled. "
            + (f"Name the raw counts with layer=, among {others}." if others else "Give the raw counts.")
        )
    if not adata.var_names.is_unique:
        raise InputError("Some genes share a name. Call adata.var_names_make_unique() first.")
    cells = adata.obs_names if adata.obs_names.is_unique else None  # barcodes may recur from one sample to the next
    counts = Counts.from_sparse(values, user_ids=cells, item_ids=adata.var_names)
    if batch is None:
        return counts
    if batch not in adata.obs:
        raise InputError(f"There is no column {batch!r} in obs, which has {listing(adata.obs) or 'none'}.")
    if blank := adata.obs[batch].isna().sum():
        raise InputError(f"obs[{batch!r}] is blank for {blank:,} cells. Give each a batch, or leave them out.")
    people = counts.user_attributes.assign(batch=[str(label) for label in adata.obs[batch]])
    return replace(counts, user_attributes=people, columns={"batch": batch})


def model_for(factors: int, batch: str | None) -> HPF:
    return (HPF if batch is None else BatchHPF)(factors=factors)
