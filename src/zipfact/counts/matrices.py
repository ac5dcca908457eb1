"""A matrix as a long table: one in memory, or one that a format has read from its file."""

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.columns import Layout, Table
from zipfact.counts.files import File
from zipfact.counts.ids import matrix_ids
from zipfact.counts.limits import require_shape
from zipfact.errors import InputError, InputWarning, listing

ANNDATA_AXES = ("obs", "var")


def is_matrix(source: object) -> bool:
    """AnnData is known by its attributes, so that it need not be imported."""
    return sparse.issparse(source) or (hasattr(source, "obs_names") and hasattr(source, "var_names"))


def matrix_table(source: Any, layer: Hashable | None) -> Table:
    """From a SciPy matrix, or an AnnData object and the name of one of its layers."""
    if sparse.issparse(source):
        require_shape("The matrix", source.shape, source.nnz)
        return labelled_table(source, None, None, "the matrix", "rows", "columns", is_numbered=True)
    layers = {"X": source.X, "raw": getattr(source, "raw", None), **source.layers}
    names = [name for name, values in layers.items() if name is not None and values is not None]
    layer = chosen(layer, names, "layer", "the AnnData object")
    is_raw = layer == "raw" and layer not in source.layers
    values, items = (source.raw.X, source.raw.var_names) if is_raw else (layers[layer], source.var_names)
    values = values if sparse.issparse(values) else values[:]  # which reads one that is backed by a file
    return anndata_table(values, source.obs_names, items, "the AnnData object", layer, names)


def anndata_table(matrix: Any, cells: Any, genes: Any, source: str, layer: str, layers: Sequence[str]) -> Table:
    table = labelled_table(matrix, cells, genes, source, *ANNDATA_AXES, layer)
    if layer == "X" and np.modf(table.frame["value"].to_numpy(float))[0].any():
        others = " or ".join(f"--value {name}" for name in layers if name != "X")
        remedy = f"Choose another layer with {others} (value= in Python)" if others else "Give the raw counts if so"
        message = f"X of {source} is not counts: it has fractions, as if normalised. {remedy}."
        warnings.warn(message, InputWarning, stacklevel=2)
    return table


def ten_x_table(matrix: Any, barcodes: Any, features: Any, titles: Any, types: Any, file: File) -> Table:
    """`matrix` has shape (n_features, n_cells). Each type of feature has its own scale, so only one is read."""
    kept, taken = np.arange(len(features)), str(file.layer or "entries")
    if types is not None and (len(found := list(dict.fromkeys(types))) > 1 or file.layer):
        taken = chosen(file.layer, found, "feature type", str(file.path))
        kept = np.flatnonzero(np.asarray(types) == taken)
        if file.layer is None:
            others = listing(name for name in found if name != taken)
            message = f"Left out the features of type {others} in {file.path}. --value TYPE (value=) reads those."
            warnings.warn(message, InputWarning, stacklevel=2)
    named = {} if titles is None else {"item": pd.Series(list(titles), list(features), dtype=object).iloc[kept]}
    matrix, features = sparse.csr_array(matrix)[kept].T, np.asarray(features)[kept]
    return labelled_table(matrix, barcodes, features, str(file.path), "barcodes", "features", taken, titles=named)


def numbered_table(matrix: Any, source: str, first: int) -> Table:
    """From a file without ids, whose rows and columns count from `first`."""
    users, items = (map(str, range(first, first + size)) for size in matrix.shape)
    origins = f"rows, from {first}", f"columns, from {first}"
    return labelled_table(matrix, users, items, source, *origins, is_numbered=True)


def labelled_table(matrix: Any, user_ids: Any, item_ids: Any, source: str, *origins: str, **more: Any) -> Table:
    """`origins` say where the users, the items and perhaps the values were found, and `more` is for the `Layout`."""
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"The entries of {source} are {matrix.dtype}. Counts and ratings are real numbers.")
    entries = entries_of(matrix)
    users, items = matrix_ids(user_ids, entries.shape[0], "user"), matrix_ids(item_ids, entries.shape[1], "item")
    layout = Layout(users, items, dict(zip(("user", "item", "value"), (*origins, "entries"), strict=False)), **more)
    return Table(layout.frame(entries.row, entries.col, entries.data), source, layout=layout)


def entries_of(matrix: Any) -> sparse.coo_array:
    """Of a sparse matrix or an array. The zeros that pad a block are no entries."""
    is_padded = getattr(matrix, "format", None) == "bsr"
    entries = sparse.coo_array(widened(matrix), copy=is_padded)
    if is_padded:
        entries.eliminate_zeros()
    return entries


def widened(values: Any) -> Any:
    """SciPy's sparse arrays have no float16."""
    return values.astype(np.float32) if getattr(values, "dtype", None) == np.float16 else values


def chosen(asked: Hashable | None, names: Sequence[str], what: str, source: str) -> str:
    """One of a file's matrices: the one asked for, else the usual one, else the only one."""
    for name in [asked] if asked is not None else ["X", "counts", "Gene Expression", *names[: len(names) == 1]]:
        if name in names:
            return str(name)
    cause = f"There is no {what} {asked!r}" if asked is not None else f"Cannot tell which {what} to read"
    raise InputError(f"{cause} in {source}, which has {listing(names) or 'none'}. Name one with --value (value=).")


def checked(matrix: Any) -> Any:
    """SciPy's compiled loops trust a matrix's indices."""
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return matrix
