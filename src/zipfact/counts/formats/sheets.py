"""Workbooks in xlsx, whose cells are read as the text that they show."""

import io
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from zipfact.counts.columns import USUAL_NAMES, Table, plain
from zipfact.counts.files import File, FilePath, parsing
from zipfact.counts.headers import as_grid, with_header
from zipfact.counts.ids import spelled
from zipfact.counts.limits import require_filled
from zipfact.errors import InputError, InputWarning, listing

_SHEET_ROWS = 1_048_576


def table(file: File) -> Table:
    """The first visible sheet that has a usual header, else the first that is not empty."""
    from openpyxl import load_workbook

    path = file.path
    with parsing(path, "xlsx"), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of styles and extensions, which are not read
        book, formulas = (load_workbook(io.BytesIO(file.raw), read_only=True, data_only=only) for only in (True, False))
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible" and any(_rows(sheet, path))]
        sheets.sort(key=lambda sheet: not _has_usual_header(sheet, path))
        rows = dict(_rows(sheets[0], path, formulas[sheets[0].title])) if sheets else {}
    if len(sheets) > 1:
        first, *others = (sheet.title for sheet in sheets)
        message = f"Read only the sheet {first!r} of {path}, not {listing(others)}. Save another on its own to read it."
        warnings.warn(message, InputWarning, stacklevel=2)
    cells = np.array(list(zip_longest(*rows.values(), fillvalue="")), dtype=object, ndmin=2).T
    return with_header(as_grid(cells, np.array(list(rows)), path), "", file)


def _rows(sheet: Any, path: FilePath, formulas: Any = None) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each row that is not empty. `formulas` is the same sheet, opened for those."""
    sheet.reset_dimensions()  # the stated ones may be too small, which would lose rows, or far too large
    n_rows = width = filled = 0
    valueless = set()
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if number > _SHEET_ROWS:
            raise InputError(f"{path} claims over {_SHEET_ROWS:,} rows, the limit of a sheet. Save it as CSV.")
        if cells:
            row = [_cell_text(cell) for cell in cells]
            valueless |= {
                getattr(cell, "coordinate", "") for cell in cells if (cell.value, cell.data_type) == (None, "n")
            }
            n_rows, width, filled = n_rows + 1, max(width, len(row)), filled + len(row) - row.count("")
            require_filled(path, n_rows, width, 100 * filled)  # a wide table may leave most cells blank
            if any(row):
                yield number, row
    if formulas is not None and any(valueless):
        formulas.reset_dimensions()
        for cell in (cell for cells in formulas.iter_rows() for cell in cells if cell.data_type == "f"):
            if cell.coordinate in valueless:
                raise InputError(
                    f"The formula in cell {cell.coordinate} (row {cell.row}) of {path} has no saved value. "
                    "Open the file in a spreadsheet program and save it."
                )


def _has_usual_header(sheet: Any, path: FilePath) -> bool:
    return any(len(USUAL_NAMES.intersection(map(plain, row))) > 1 for _, row in islice(_rows(sheet, path), 30))


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return f"{value} (cell {cell.coordinate})"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int) and set(cell.number_format) == {"0"}:
        return spelled(value).zfill(len(cell.number_format))  # the id 007, kept as 7 and shown with its zeros
    return spelled(value)
