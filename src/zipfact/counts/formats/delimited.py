"""Delimited text."""

import csv
import io
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute
import pyarrow.csv

from zipfact.counts.columns import Table
from zipfact.counts.files import File, FilePath
from zipfact.counts.headers import as_grid, with_header, without_empty_rows
from zipfact.counts.limits import require_filled
from zipfact.errors import InputError

# On a tie the earlier wins: a comma may be a decimal mark, and colons and bars may stand in ids and tags.
_SEPARATORS = ("\t", ";", ",", "::", "|")
_FOR_COLONS = "\x1f"  # the parsers take one character
_SAMPLE_CHARACTERS = 60_000
_SAMPLE_LINES = 12  # however long, as those of a wide table are
_LONG_TABLE_COLUMNS = 20
_SPACES = " \t\v\f\x1c\x1d\x1e\x1f"  # all that str.strip takes from a line of ASCII
_TEXT = pd.StringDtype("pyarrow", np.nan)


def table(file: File) -> Table:
    return with_header(*text_grid(file.text, file.path), file)


def text_grid(text: str, path: FilePath, separator: str | None = None) -> tuple[pd.DataFrame, str]:
    """The cells, and what separates them."""
    sample = _sample(text)
    separator = separator or _separator(sample)
    width, lines = max(_row_widths(sample, separator), default=0) or 1, text.count("\n") + (not text.endswith("\n"))
    require_filled(path, lines, width, len(text) - lines)
    text, dialect = _prepared(text, separator)
    if (regular := _regular_grid(text, dialect, lines, width)) is not None:
        return without_empty_rows(regular, path), separator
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
    return as_grid(cells.to_numpy(), np.arange(1, len(cells) + 1), path), separator


def _regular_grid(text: str, dialect: dict[str, Any], lines: int, width: int) -> pd.DataFrame | None:
    """A long table with a full row on every line, or else None. Arrow is quick, and makes no object for each cell."""
    is_quoted = '"' in text and dialect.get("quoting") != csv.QUOTE_NONE
    # Unlike the other parser, it does not skip the spaces before a cell.
    if width > _LONG_TABLE_COLUMNS or dialect["delimiter"] == " " or (is_quoted and ' "' in text):
        return None
    # Nor does it mind a quote that is left open, which shows by swallowing a last, empty row.
    ending = "\n" * (not text.endswith("\n")) + dialect["delimiter"] * (width - 1) + "\n"
    names = [str(at) for at in range(width)]
    try:
        cells = pyarrow.csv.read_csv(
            pyarrow.BufferReader((text + ending).encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=dialect["delimiter"],
                quote_char=is_quoted and '"',
                newlines_in_values=is_quoted,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.large_string())),
        )
    except pyarrow.ArrowInvalid:
        return None
    if len(cells) != lines + 1:
        return None
    columns = cells[:lines].columns
    if not text.isascii() or any(space in text for space in _SPACES if is_quoted or space != dialect["delimiter"]):
        columns = map(pyarrow.compute.utf8_trim_whitespace, columns)
    frame = {at: pd.array(column, _TEXT) for at, column in enumerate(columns)}
    return pd.DataFrame(frame, index=pd.RangeIndex(1, lines + 1), copy=False)


def _separator(sample: str) -> str:
    """The mark that gives the most rows the same width. Ids may hold spaces, so those must part nearly every row."""
    lines = [line.strip() for line in sample.split("\n") if line.strip()]

    def share(mark: str, text: str) -> float:
        return max((n / len(lines) for width, n in _row_widths(text, mark).items() if width > 1 and lines), default=0)

    best = max(_SEPARATORS, key=lambda mark: share(mark, sample))
    spaced = share(" ", "\n".join(lines))
    return " " if share(best, sample) <= 0.5 < spaced and " " in lines[0] and spaced >= 0.9 - 1 / len(lines) else best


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
