"""Any form of table that a user may give, opened as a `Table`. A file's form is told by its content, not its name."""

from collections.abc import Hashable, Iterable
from os import PathLike
from pathlib import Path

from zipfact.counts import frames, matrices
from zipfact.counts.columns import Table
from zipfact.counts.files import FilePath, read_bytes, zip_members
from zipfact.counts.grids import decoded, sheet_grid, text_grid
from zipfact.counts.headers import with_header
from zipfact.errors import InputError, listing


def is_table(source: object) -> bool:
    """Whether `as_table` takes this kind of object."""
    return isinstance(source, str | PathLike | Table) or frames.is_frame(source) or matrices.is_matrix(source)


def as_table(
    source: object,
    *,
    names: Iterable[Hashable | None] = (),
    header: bool | None = None,
    wide: bool | None = None,
    layer: Hashable | None = None,
) -> Table:
    """Open a file or a folder, or wrap a frame, a sparse matrix or an AnnData object.

    Args:
        names: columns that the user asked for, which help to find the header.
        header: whether text or a sheet has one. Without it the columns are called 1, 2, 3 and so on.
        wide: whether it is known to be wide. It then has a header, though its items' ids may look like data.
        layer: which matrix to take from AnnData.
    """
    if isinstance(source, Table):
        return source
    if frames.is_frame(source):
        return frames.frame_table(source)
    if matrices.is_matrix(source):
        return matrices.matrix_table(source, layer)
    if not isinstance(source, str | PathLike):
        raise InputError(
            f"A table is a path, a pandas, Polars or Arrow frame, a sparse matrix or an AnnData object, not "
            f"{type(source).__name__}. For an array with users as rows, use Counts.from_sparse."
        )
    if Path(source).is_dir():
        return _folder_table(source)

    raw, header = read_bytes(source), True if wide and header is None else header
    if raw.startswith(frames.PARQUET_MARK) and b"\0" in raw:
        return frames.stored_table(frames.read_parquet(source, raw=raw), str(source))
    if raw.startswith(matrices.HDF5_MARK):
        return matrices.hdf5_table(raw, source, layer)
    if raw.startswith(b"PK\x03\x04"):
        members = zip_members(raw, source)
        if "format.npy" in members:
            return matrices.npz_table(raw, source)
        if "xl/workbook.xml" not in members:
            raise InputError(
                f"{source} is an archive of {listing(members, most=3)}, not xlsx or the npz of scipy.sparse.save_npz. "
                "Unpack it, or save the table in one of those forms."
            )
        return with_header(sheet_grid(raw, source), "", str(source), names, header)
    text = decoded(raw, source)
    del raw
    if text[:100].lstrip().lower().startswith(matrices.MARKET_MARK):
        return matrices.market_table(text.lstrip(), source)
    return with_header(*text_grid(text, source), str(source), names, header)


def _folder_table(folder: FilePath) -> Table:
    if (matrix := matrices.ten_x_matrix(Path(folder))) is not None:
        return as_table(matrix)
    if files := frames.parquet_files(folder):
        return frames.parquet_folder(folder, files)
    raise InputError(
        f"Cannot read {folder}: it is a folder, with neither Parquet files nor 10x's matrix.mtx. Give a file in it."
    )
