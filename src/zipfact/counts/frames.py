"""Tables whose columns have types: pandas, Polars and Arrow frames, and Parquet files."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from zipfact.counts.columns import NAMES, Table, plain
from zipfact.counts.files import FilePath, parsing, unreadable
from zipfact.counts.limits import FREE_BYTES, MAX_GROWTH, require_growth, require_pairs
from zipfact.errors import InputError, InputWarning, listing

PARQUET_MARK = b"PAR1"


def is_frame(source: object) -> bool:
    """Polars, Arrow and others are known by the interface that they share, so none is imported."""
    is_lazy = hasattr(source, "collect_schema")
    return (
        isinstance(source, pd.DataFrame) or is_lazy or (hasattr(source, "__arrow_c_stream__") and _has_columns(source))
    )


def frame_table(frame: Any) -> Table:
    """Ids keep their type."""
    if not isinstance(frame, pd.DataFrame):
        import pyarrow

        frame = _as_pandas(pyarrow.table(frame if hasattr(frame, "__arrow_c_stream__") else frame.collect()))
    return Table(_with_id_levels(frame))


def stored_table(arrow: Any, source: str) -> Table:
    """From the Arrow table in a file. As in any file, ids are text and rows count from 1."""
    with parsing(source, "Parquet"):
        frame = _with_id_levels(_as_pandas(arrow))
    if frame.index.name is None and frame.index.dtype.kind == "i":
        frame.index = pd.RangeIndex(1, len(frame) + 1)
    return Table(frame, source, is_file=True)


def parquet_files(path: FilePath) -> list[Path]:
    """A Parquet file, or those at any depth of a folder. Writers start the names of their own notes with _ or a dot."""
    root = Path(path)
    if not root.is_dir():
        return [root] if _is_parquet(root) else []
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


def parquet_folder(root: FilePath, files: list[Path]) -> Table:
    import pyarrow

    parts = [read_parquet(file, root) for file in files]
    for file, part in zip(files, parts, strict=True):
        if set(part.column_names) != set(parts[0].column_names):
            raise InputError(
                f"{file} has the columns {listing(part.column_names)}, and {files[0]} has "
                f"{listing(parts[0].column_names)}. Keep only the parts of one table in {root}."
            )
    try:
        return stored_table(pyarrow.concat_tables(parts, promote_options="permissive"), str(root))
    except pyarrow.ArrowException as error:
        raise InputError(f"The files in {root} differ in a column's type ({str(error)!r}). Save them alike.") from None


def _has_columns(source: object) -> bool:
    """A single column has the same interface."""
    return hasattr(source, "schema") or hasattr(source, "columns")


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return stream.read(len(PARQUET_MARK)) == PARQUET_MARK
    except OSError as error:
        raise unreadable(path, error) from None


def _as_pandas(arrow: Any) -> pd.DataFrame:
    from pyarrow.types import is_nested

    # As floats, long ids would be rounded; and Polars' lists of text have no NumPy form.
    return arrow.to_pandas(
        integer_object_nulls=True, types_mapper=lambda kind: pd.ArrowDtype(kind) if is_nested(kind) else None
    )


def _with_id_levels(frame: pd.DataFrame) -> pd.DataFrame:
    """`groupby` and `set_index` leave users and items in the index."""
    usual, taken = {*NAMES["user"], *NAMES["item"]}, set(map(plain, frame.columns))
    levels = [name for name in frame.index.names if plain(name) in usual - taken]
    return frame.reset_index(levels) if levels else frame
