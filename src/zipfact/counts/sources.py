"""Any form of table that a user may give, opened as a `Table`. A file's form is told by its content, not its name."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from zipfact.counts import frames, matrices
from zipfact.counts.columns import Table
from zipfact.counts.files import File
from zipfact.counts.formats import delimited, documents, hdf5, json_lines, market, npz, parquet, sheets
from zipfact.counts.totals import without_totals
from zipfact.errors import InputError

# How each format is known, and what opens it. Binary formats come first, and any other file is delimited text.
FORMATS: tuple[tuple[Callable[[File], object], Callable[[File], Table]], ...] = (
    (lambda file: file.raw.startswith(parquet.MARK) and b"\0" in file.raw, parquet.table),
    (lambda file: file.raw.startswith(b"\x89HDF\r\n\x1a\n"), hdf5.table),
    (lambda file: "format.npy" in file.members, npz.table),
    (lambda file: "xl/workbook.xml" in file.members, sheets.table),
    (lambda file: market.START.match(file.text), market.table),
    (lambda file: json_lines.START.match(file.text), json_lines.table),
    (lambda file: documents.UCI_START.match(file.text), documents.uci_table),
    (lambda file: documents.LDA_C_START.match(file.text), documents.lda_c_table),
)


def is_table(source: object) -> bool:
    """Whether `as_table` takes this kind of object."""
    return isinstance(source, str | PathLike | Table) or frames.is_frame(source) or matrices.is_matrix(source)


def as_table(source: object, *, drop_missing_ids: bool = False, **hints: Any) -> Table:
    """Open a file or a folder, or wrap a frame, a sparse matrix or an AnnData object.

    Args:
        hints: `header`, `wide` and `encoding`, as for `read`; `names`, the columns that the user asked for, which help
            to find the header; `layer`, which of several matrices to take.
    """
    if isinstance(source, Table):
        return source
    if matrices.is_matrix(source):
        return matrices.matrix_table(source, hints.get("layer"))
    if frames.is_frame(source):
        table = without_totals(frames.frame_table(source))
    elif not isinstance(source, str | PathLike):
        raise InputError(
            f"A table is a path, a pandas, Polars or Arrow frame, a sparse matrix or an AnnData object, not "
            f"{type(source).__name__}. For an array with users as rows, use Counts.from_sparse."
        )
    elif Path(source).is_dir():
        matrix = market.ten_x_matrix(Path(source))
        table = parquet.folder_table(source) if matrix is None else as_table(matrix, **hints)
    else:
        table = _opened(File(source, **hints))
    return replace(table, drop_missing_ids=drop_missing_ids)


def _opened(file: File) -> Table:
    table = next((opened for fits, opened in FORMATS if fits(file)), delimited.table)(file)
    return replace(table, is_file=True, notes=(*file.notes, *table.notes))
