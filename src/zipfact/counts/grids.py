"""Delimited text and workbooks as a grid of stripped text, without its empty rows and indexed by row number."""

import csv
import io
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.columns import USUAL_NAMES, plain
from zipfact.counts.files import FilePath, parsing
from zipfact.counts.ids import spelled
from zipfact.counts.limits import require_filled
from zipfact.errors import InputError, InputWarning, listing

# On a tie the earlier wins: a comma may be a decimal mark, and colons and bars may stand in ids and tags.
_SEPARATORS = ("\t", ";", ",", "::", "|")
_FOR_COLONS = "\x1f"  # the parsers take one character
_SAMPLE_CHARACTERS = 60_000
_SAMPLE_LINES = 12  # however long, as those of a wide table are
_SHEET_ROWS = 1_048_576


def decoded(raw: bytes, path: FilePath) -> str:
    """A file's text, with \\n for every line end."""
    import charset_normalizer

    encodings = ["utf_8", "utf_16", "cp1252"]
    readings = charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=1.0)
    # Bytes are hardly ever valid UTF-8 by chance, however much likelier another reading's letters look.
    best = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    text = "\0" if best is None else str(best)
    if "\0" in text:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252, nor another form of table that is known. "
            "Unpack it if it is an archive, or save it as CSV, xlsx or Parquet."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_grid(text: str, path: FilePath, separator: str | None = None) -> tuple[pd.DataFrame, str]:
    """The grid and its separator, which by default is the one that gives the most rows the same width."""
    sample = _sample(text)
    widths = {mark: _row_widths(sample, mark) for mark in ([separator] if separator else _SEPARATORS)}
    separator = max(widths, key=lambda mark: max((n for width, n in widths[mark].items() if width > 1), default=0))
    width, lines = max(widths[separator], default=0) or 1, text.count("\n") + (not text.endswith("\n"))
    require_filled(path, lines, width, len(text) - lines)
    text, dialect = _prepared(text, separator)
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode()),
            **dialect,
            names=range(width),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            low_memory=False,  # in chunks, a row that is too long is cut short where it starts one
        )
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"{path} is not a regular table ({cause}). Check its separators and quotes there.") from None
    if len(cells) < lines and '"' in text:
        _refuse_stray_quote(text, dialect, path)
    return _tidied(cells.to_numpy(), np.arange(1, len(cells) + 1), path), separator


def sheet_grid(raw: bytes, path: FilePath) -> pd.DataFrame:
    """The first visible sheet of an xlsx file that has a usual header, else the first that is not empty."""
    import openpyxl

    with parsing(path, "xlsx"), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of styles and extensions, which are not read
        book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True, keep_links=False)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheets = [sheet for sheet in sheets if any(_sheet_rows(sheet, path))]
        sheets.sort(key=lambda sheet: not _has_usual_header(sheet, path))
        rows = dict(_sheet_rows(sheets[0], path)) if sheets else {}
    if len(sheets) > 1:
        first, *others = (sheet.title for sheet in sheets)
        message = f"Read only the sheet {first!r} of {path}, not {listing(others)}. Save another on its own to read it."
        warnings.warn(message, InputWarning, stacklevel=2)
    cells = np.array(list(zip_longest(*rows.values(), fillvalue="")), dtype=object, ndmin=2).T
    return _tidied(cells, np.array(list(rows)), path)


def _tidied(cells: NDArray[Any], numbers: NDArray[Any], path: FilePath) -> pd.DataFrame:
    """`cells` has shape (n_rows, n_columns), and `numbers` are those of its rows."""
    cells = np.frompyfunc(str.strip, 1, 1)(cells)
    kept = (cells[:, :1] != "").any(axis=1)
    kept[~kept] = (cells[~kept] != "").any(axis=1)
    if not kept.any():
        raise InputError(f"{path} is empty. It should hold a table with one row per line.")
    return pd.DataFrame(cells if kept.all() else cells[kept], index=numbers[kept], dtype=object, copy=False)


def _sample(text: str) -> str:
    end = 0
    for _ in range(_SAMPLE_LINES):
        end = text.find("\n", end) + 1 or len(text)
    return text[: max(end, text.find("\n", _SAMPLE_CHARACTERS) + 1 or len(text))]


def _prepared(text: str, separator: str) -> tuple[str, dict[str, Any]]:
    """The text and the options for either parser."""
    dialect = {"delimiter": separator, "skipinitialspace": True}
    if separator != "::":
        return text, dialect
    # MovieLens quotes nothing, and some of its titles start with a quote.
    quoting = csv.QUOTE_MINIMAL if '"::' in text[: text.find("\n")] else csv.QUOTE_NONE
    return text.replace("::", _FOR_COLONS), {**dialect, "delimiter": _FOR_COLONS, "quoting": quoting}


def _row_widths(sample: str, separator: str) -> Counter[int]:
    sample, dialect = _prepared(sample, separator)
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # a cell too long for this parser, as a whole row is under the wrong separator
        widths.update(len(row) for row in csv.reader(io.StringIO(sample), **dialect))
    return widths


def _refuse_stray_quote(text: str, dialect: dict[str, Any], path: FilePath) -> None:
    """A quote that is never closed swallows the rows down to the next quote, which then stands within a cell."""
    rows = csv.reader(io.StringIO(text), **dialect, strict=True)
    while True:
        start = rows.line_num + 1
        try:
            if next(rows, None) is None:
                return
        except csv.Error:
            if rows.line_num > start:
                raise InputError(
                    f"Lines {start} to {rows.line_num} of {path} would be read as one row. Look for a stray quote."
                ) from None


def _sheet_rows(sheet: Any, path: FilePath) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each row that is not empty."""
    sheet.reset_dimensions()  # the stated ones may be too small, which would lose rows, or far too large
    n_rows = width = filled = 0
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if number > _SHEET_ROWS:
            raise InputError(f"{path} claims over {_SHEET_ROWS:,} rows, the limit of a sheet. Save it as CSV.")
        if cells:
            row = [_cell_text(cell) for cell in cells]
            n_rows, width, filled = n_rows + 1, max(width, len(row)), filled + len(row) - row.count("")
            require_filled(path, n_rows, width, 100 * filled)  # a wide table may leave most cells blank
            if any(row):
                yield number, row


def _has_usual_header(sheet: Any, path: FilePath) -> bool:
    return any(len(USUAL_NAMES.intersection(map(plain, row))) > 1 for _, row in islice(_sheet_rows(sheet, path), 30))


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int) and set(cell.number_format) == {"0"}:
        return spelled(value).zfill(len(cell.number_format))  # the id 007, kept as 7 and shown with its zeros
    return spelled(value)
