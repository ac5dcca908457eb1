"""Parquet: a file, or a folder of them."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from zipfact.counts.columns import Table
from zipfact.counts.files import File, FilePath, parsing, unreadable
from zipfact.counts.frames import frame_table
from zipfact.counts.limits import FREE_BYTES, MAX_GROWTH, require_growth, require_pairs
from zipfact.errors import InputError, InputWarning, listing

MARK = b"PAR1"
# These keep superseded files beside the current ones, and only their own log tells which is which.
_VERSIONED = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "*.metadata.json": "Iceberg"}


def table(file: File) -> Table:
    return stored_table(read_parquet(file.path, raw=file.raw), str(file.path))


def stored_table(arrow: Any, source: str, first_row: int = 1) -> Table:
    """From the Arrow table in a file. As in any file, ids are text and rows count from 1."""
    with parsing(source, "Parquet"):
        frame = frame_table(arrow).frame
    if frame.index.name is None and frame.index.dtype.kind == "i":
        frame.index = pd.RangeIndex(first_row, first_row + len(frame))
    return Table(frame, source, is_file=True)


def parquet_files(path: FilePath) -> list[Path]:
    """A Parquet file, or those at any depth of a folder. Writers start the names of their own notes with _ or a dot."""
    root = Path(path)
    if not root.is_dir():
        return [root] if _is_parquet(root) else []
    if forms := [form for log, form in _VERSIONED.items() if any(root.rglob(log))]:
        raise InputError(f"{path} is a {forms[0]} table, which keeps old versions. Export the current one as Parquet.")
    found = sorted(file for file in root.rglob("*") if file.is_file())
    found = [file for file in found if not any(part.startswith(("_", ".")) for part in file.relative_to(root).parts)]
    files = [file for file in found if file.suffix == ".parquet" or _is_parquet(file)]
    if files and (others := sorted({*found} - {*files})):
        names = listing((str(file.relative_to(root)) for file in others), most=5)
        warnings.warn(f"Left out what is not Parquet in {path}: {names}.", InputWarning, stacklevel=2)
    return files


def read_parquet(
    path: FilePath, root: FilePath | None = None, raw: bytes | None = None, groups: Sequence[int] | None = None
) -> Any:
    """One file as an Arrow table. Folders between it and `root` that are named like city=Leeds add a column.

    Args:
        raw: the file's bytes, if they have been read.
        groups: the row groups to read, by default all.
    """
    import pyarrow
    from pyarrow import parquet

    with parsing(path, "Parquet"):
        source = path if raw is None else pyarrow.BufferReader(raw)
        size, about = Path(path).stat().st_size if raw is None else len(raw), parquet.read_metadata(source)
        groups = range(about.num_row_groups) if groups is None else groups
        claims = [about.row_group(at) for at in groups]
        rows = sum(claim.num_rows for claim in claims)
        require_pairs(path, rows, max(FREE_BYTES, MAX_GROWTH * size))
        # Runs of one value take no room in the stated sizes, so each value counts for a byte at least.
        values = sum(claim.column(at).num_values for claim in claims for at in range(claim.num_columns))
        unpacked = max(values, sum(claim.total_byte_size for claim in claims))
        require_growth(path, size, unpacked, "save it as CSV")
        # A text that is stored once for many rows must not be copied for each.
        texts = [column.path for column in about.schema if column.physical_type == "BYTE_ARRAY"]
        arrow = parquet.ParquetFile(source, metadata=about, read_dictionary=texts).read_row_groups(groups)
    for folder in () if root is None else Path(path).relative_to(root).parts[:-1]:
        name, equals, value = map(unquote, folder.partition("="))
        if equals and name not in arrow.column_names:
            text = pyarrow.scalar(None if value == "__HIVE_DEFAULT_PARTITION__" else value, pyarrow.string())
            arrow = arrow.append_column(name, pyarrow.repeat(text, len(arrow)).dictionary_encode())
    return arrow


def folder_table(root: FilePath) -> Table:
    import pyarrow

    if not (files := parquet_files(root)):
        raise InputError(f"Cannot read {root}: it is a folder, with no Parquet files or matrix.mtx. Give a file in it.")
    parts = [read_parquet(file, root) for file in files]
    for file, part in zip(files, parts, strict=True):
        require_columns(file, part.column_names, parts[0].column_names)
    try:
        return stored_table(pyarrow.concat_tables(parts, promote_options="permissive"), str(root))
    except pyarrow.ArrowException as error:
        raise InputError(f"The files in {root} differ in a column's type ({str(error)!r}). Save them alike.") from None


def require_columns(file: FilePath, found: Sequence[str], first: Sequence[str]) -> None:
    if set(found) != set(first):
        raise InputError(
            f"{file} has the columns {listing(found)}, and the first file has {listing(first)}. "
            "Keep only the parts of one table in the folder."
        )


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(MARK)) == MARK
    except OSError as error:
        raise unreadable(path, error) from None
