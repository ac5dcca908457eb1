"""HDF5: AnnData's h5ad and Cell Ranger's h5, old and new. h5py reads them, so that anndata need not be installed."""

import io
from typing import Any

from scipy import sparse

from zipfact.counts.columns import Table
from zipfact.counts.files import File, parsing
from zipfact.counts.ids import spelled
from zipfact.counts.limits import require_growth, require_shape
from zipfact.counts.matrices import anndata_table, checked, chosen, ten_x_table, widened
from zipfact.errors import InputError, listing


def table(file: File) -> Table:
    import h5py

    path = str(file.path)

    def array(node: Any) -> Any:
        require_growth(path, len(file.raw), node.nbytes, "save it as a sparse matrix without compression")
        return widened(node[()])

    def labels(node: Any) -> list[str]:
        if isinstance(node, h5py.Group) and "codes" in node:
            categories = labels(node["categories"])
            return [categories[code] for code in array(node["codes"])]
        values = array(node["values"] if isinstance(node, h5py.Group) else node)  # the first may have blanks
        return [*map(spelled, values[values.dtype.names[0]] if values.dtype.names else values)]  # records, before 0.7

    def compressed(group: Any, form: str, shape: Any) -> Any:
        require_shape(path, tuple(shape.tolist()), group["data"].size)
        parts = tuple(array(group[part]) for part in ("data", "indices", "indptr"))
        return checked({"csr": sparse.csr_array, "csc": sparse.csc_array}[form](parts, shape=tuple(shape)))

    with parsing(path, "h5ad or 10x h5"), h5py.File(io.BytesIO(file.raw)) as root:
        groups = {name: node for name, node in root.items() if isinstance(node, h5py.Group)}
        # Cell Ranger 2 has a group for each genome, and later ones a single group called matrix.
        if runs := [name for name, group in groups.items() if {"barcodes", "indptr"} <= {*group}]:
            run = root["matrix" if "matrix" in runs else chosen(file.layer, runs, "genome", path)]
            names = ("features/id", "features/name") if "features" in run else ("genes", "gene_names")
            barcodes, features, titles = (labels(run[name]) for name in ("barcodes", *names))
            types = labels(run["features/feature_type"]) if "features/feature_type" in run else None
            return ten_x_table(compressed(run, "csc", array(run["shape"])), barcodes, features, titles, types, file)
        places = {"X": "X", **{name: f"layers/{name}" for name in groups.get("layers", ())}}
        places = {
            name: at for name, at in {"raw": "raw/X" if "raw" in root else "raw.X", **places}.items() if at in root
        }
        if not (places or "obs" in root):
            raise InputError(
                f"{path} is HDF5 of another layout than AnnData's or 10x's: it holds {listing(root)}. Open it with "
                "h5py, and give its matrix to Counts.from_sparse or save it with scipy.sparse.save_npz."
            )
        layer = chosen(file.layer, sorted(places), "layer", path)
        node = root[places[layer]]
        if isinstance(node, h5py.Group):
            form = node.attrs.get("encoding-type", node.attrs.get("h5sparse_format"))
            matrix = compressed(node, spelled(form)[:3], node.attrs.get("shape", node.attrs.get("h5sparse_shape")))
        else:
            matrix = array(node)
        axes = root["obs"], root[places[layer][:-1] + "var" if places[layer].startswith("raw") else "var"]
        cells, genes = (labels(axis[axis.attrs["_index"]] if "_index" in axis.attrs else axis) for axis in axes)
        return anndata_table(matrix, cells, genes, path, layer, sorted(places))
