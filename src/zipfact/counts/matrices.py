"""Sparse matrices as the field stores them: Matrix Market, 10x, SciPy's npz and AnnData. Each becomes a long table."""

import io
import re
import zipfile
from collections.abc import Hashable, Iterable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.columns import Layout, Table
from zipfact.counts.files import FilePath, parsing, read_bytes
from zipfact.counts.grids import decoded, text_grid
from zipfact.counts.ids import matrix_ids
from zipfact.counts.limits import require_growth, require_pairs, require_shape
from zipfact.errors import InputError, listing

MARKET_MARK = "%%matrixmarket"
HDF5_MARK = b"\x89HDF\r\n\x1a\n"
ANNDATA_AXES = ("obs", "var")

_TEN_X_MATRIX = re.compile(r"(.*)matrix\.mtx(\.gz)?")
_NOT_IN_A_NUMBER = re.compile(r"[^0-9eE.+\-\s]")
_COMPRESSED = {"csr": sparse.csr_array, "csc": sparse.csc_array}


def is_matrix(source: object) -> bool:
    """AnnData is known by its attributes, so that it need not be imported."""
    return sparse.issparse(source) or (hasattr(source, "obs_names") and hasattr(source, "var_names"))


def matrix_table(source: Any, layer: Hashable | None) -> Table:
    """From a SciPy matrix, or an AnnData object and the name of one of its layers."""
    if sparse.issparse(source):
        require_shape("The matrix", source.shape, source.nnz)
        return _table(source, None, None, "the matrix", "rows", "columns")
    layer = _layer(layer, [name for name in source.layers if name is not None], "the AnnData object")
    values = source.X if layer is None else source.layers[layer]
    if values is None:
        raise InputError("The AnnData object has no X. Name one of its layers with value=.")
    values = values if sparse.issparse(values) else values[:]  # which reads one that is backed by a file
    return _table(values, source.obs_names, source.var_names, "the AnnData object", *ANNDATA_AXES, layer or "X")


def ten_x_matrix(folder: Path) -> Path | None:
    """The matrix of a 10x folder."""
    found = sorted(file.name for file in folder.glob("[!.]*") if _TEN_X_MATRIX.fullmatch(file.name))
    if len({name.removesuffix(".gz") for name in found}) > 1:
        raise InputError(f"{folder} holds several matrices: {listing(found)}. Give the path of one.")
    return folder / found[0] if found else None


def market_table(text: str, path: FilePath) -> Table:
    """Rows are users; but beside 10x's lists of barcodes and features, columns are cells, and those are the users."""
    matrix = _market_matrix(text, path)
    barcodes, features = _beside(path, "barcodes"), _beside(path, "features", "genes")
    if barcodes is None and features is None:
        users, items = (map(str, range(1, size + 1)) for size in matrix.shape)
        return _table(matrix, users, items, str(path), "rows, from 1", "columns, from 1")
    if barcodes is None or features is None:
        lacking = "barcodes" if barcodes is None else "features"
        raise InputError(f"There is no {lacking}.tsv beside {path}. A 10x folder needs both barcodes and features.")
    if matrix.shape != (len(features), len(barcodes)):
        raise InputError(
            f"{path} has {matrix.shape[0]:,} rows and {matrix.shape[1]:,} columns, but {len(features):,} features and "
            f"{len(barcodes):,} barcodes are listed beside it. Take all three files from one run, without headers."
        )
    return _ten_x_table(matrix, barcodes[0], features[0], features.get(1), path)


def npz_table(raw: bytes, path: FilePath) -> Table:
    with parsing(path, "SciPy npz"), zipfile.ZipFile(io.BytesIO(raw)) as archive:
        for member in archive.infolist():
            # NumPy makes room for an array on the word of its header.
            with archive.open(member) as stream:
                is_first = np.lib.format.read_magic(stream) == (1, 0)
                reader = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
                shape, _, dtype = reader(stream)
            require_pairs(path, prod(shape), member.file_size // max(dtype.itemsize, 1))
        with np.load(io.BytesIO(raw), allow_pickle=False) as arrays:
            require_shape(path, tuple(arrays["shape"].tolist()), arrays["data"].size)
        matrix = _checked(sparse.load_npz(io.BytesIO(raw)))
    users, items = (map(str, range(size)) for size in matrix.shape)
    return _table(matrix, users, items, str(path), "rows, from 0", "columns, from 0")


def hdf5_table(raw: bytes, path: FilePath, layer: Hashable | None) -> Table:
    """From AnnData's h5ad, or from 10x's h5."""
    import h5py

    def array(node: Any) -> Any:
        node = node["values"] if isinstance(node, h5py.Group) else node  # text that may have blanks
        require_growth(path, len(raw), node.nbytes, "save it as a sparse matrix without compression")
        return node.asstr("utf-8")[()] if h5py.check_string_dtype(node.dtype) else node[()]

    def compressed(group: Any, form: str, shape: Any) -> Any:
        require_shape(path, tuple(shape.tolist()), group["data"].size)
        parts = tuple(array(group[part]) for part in ("data", "indices", "indptr"))
        return _checked(_COMPRESSED[form](parts, shape=tuple(shape)))

    with parsing(path, "h5ad or 10x h5"), h5py.File(io.BytesIO(raw)) as file:
        if "matrix" in file:
            group = file["matrix"]
            barcodes, features, titles = (array(group[name]) for name in ("barcodes", "features/id", "features/name"))
            return _ten_x_table(compressed(group, "csc", array(group["shape"])), barcodes, features, titles, path)
        layer = _layer(layer, list(file.get("layers", ())), str(path))
        node = file["X"] if layer is None else file["layers"][layer]
        is_sparse = isinstance(node, h5py.Group)
        matrix = compressed(node, node.attrs["encoding-type"][:3], node.attrs["shape"]) if is_sparse else array(node)
        users, items = (map(str, array(file[side][file[side].attrs["_index"]])) for side in ANNDATA_AXES)
        return _table(matrix, users, items, str(path), *ANNDATA_AXES, layer or "X")


def _market_matrix(text: str, path: FilePath) -> Any:
    from scipy.io import mminfo, mmread

    # SciPy reads as much of a number as suits the header, so 1.5 as an integer and 1,5 as anything would be 1.
    banner, _, rest = text.partition("\n")
    body = re.match(r"(\s*%.*)*", rest).end()  # type: ignore[union-attr]
    if stray := _NOT_IN_A_NUMBER.search(rest, body):
        line = rest.count("\n", 0, stray.start()) + 2
        raise InputError(f"Line {line} of {path} has {stray[0]!r}. Write plain numbers with spaces between them.")
    words = banner.lower().replace("integer", "real").split()[1:]
    raw = f"%%MatrixMarket {' '.join(words)}\n{rest[body:].strip()}\n".encode()
    with parsing(path, "Matrix Market"):
        n_rows, n_columns, entries, *_ = mminfo(io.BytesIO(raw))
        entries = n_rows * n_columns if "array" in words else entries
        require_pairs(path, entries, len(raw))
        require_shape(path, (n_rows, n_columns), entries)
        return mmread(io.BytesIO(raw))


def _beside(matrix: FilePath, *names: str) -> pd.DataFrame | None:
    """One of 10x's lists. Archives put the sample's name before that of each file."""
    if match := _TEN_X_MATRIX.fullmatch(Path(matrix).name):
        for file in (Path(matrix).with_name(f"{match[1]}{name}.tsv{end}") for name in names for end in ("", ".gz")):
            if file.is_file():
                return text_grid(decoded(read_bytes(file), file), file, "\t")[0]
    return None


def _ten_x_table(matrix: Any, barcodes: Any, features: Any, titles: Any, path: FilePath) -> Table:
    table = _table(matrix.T, barcodes, features, str(path), "barcodes", "features")
    assert table.layout is not None
    return replace(table, layout=table.layout._replace(titles=None if titles is None else list(titles)))


def _layer(asked: Hashable | None, layers: list[str], source: str) -> str | None:
    if asked in layers:
        return str(asked)
    if asked not in (None, "X"):
        raise InputError(f"There is no layer {asked!r} in {source}, only {listing(['X', *layers])}. Name one of those.")
    return None


def _checked(matrix: Any) -> Any:
    """SciPy's compiled loops trust a matrix's indices."""
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return matrix


def _table(
    matrix: Any,
    user_ids: Iterable[Hashable] | None,
    item_ids: Iterable[Hashable] | None,
    source: str,
    *origins: str,
) -> Table:
    """`origins` say where the users, the items and perhaps the values were found."""
    if matrix.dtype.kind not in "biuf":
        raise InputError(f"The entries of {source} are {matrix.dtype}. Counts and ratings are real numbers.")
    entries = sparse.coo_array(matrix)
    users, items = matrix_ids(user_ids, entries.shape[0], "user"), matrix_ids(item_ids, entries.shape[1], "item")
    layout = Layout(users, items, dict(zip(("user", "item", "value"), (*origins, "entries"), strict=False)))
    return layout.table(entries.row, entries.col, entries.data, source)
