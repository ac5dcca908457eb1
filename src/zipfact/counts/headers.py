"""From a file's grid of cells to a table: where its header is, and whether it has one."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.columns import NAMES, USUAL_NAMES, Table, as_numbers, plain
from zipfact.counts.files import File, FilePath
from zipfact.counts.totals import without_totals
from zipfact.errors import InputError, InputWarning, listing

_ROWS_SEARCHED = 30
_COLUMNS_SEARCHED = 60


def as_grid(cells: NDArray[Any], numbers: NDArray[Any], path: FilePath) -> pd.DataFrame:
    """Stripped text of shape (n_rows, n_columns), without its empty rows and indexed by the rows' `numbers`."""
    stripped = pd.DataFrame(np.frompyfunc(str.strip, 1, 1)(cells), index=numbers, dtype=object, copy=False)
    return without_empty_rows(stripped, path)


def without_empty_rows(cells: pd.DataFrame, path: FilePath) -> pd.DataFrame:
    kept = (cells.iloc[:, :1] != "").to_numpy(bool).any(axis=1)
    kept[~kept] = (cells[~kept].to_numpy() != "").any(axis=1)
    if not kept.any():
        raise InputError(f"{path} is empty. It should hold a table with one row per line.")
    return cells if kept.all() else cells[kept]


def with_header(cells: pd.DataFrame, separator: str, file: File) -> Table:
    """The file's `names` are looked for beside the usual ones. Unless told, whether it has a header is judged."""
    source, header = str(file.path), file.header
    head = cells.iloc[:1000, :_COLUMNS_SEARCHED].astype(object)
    filled = (head != "").sum(axis="columns")
    # A title fills one cell; a row of the table fills more, unless the table is a single column.
    candidates = head[filled >= min(2, filled.max())].head(_ROWS_SEARCHED)
    known = USUAL_NAMES | {plain(name) for name in file.names if name is not None}
    # A column of a file without a header goes by its number, and that must not make a header of a row of numbers.
    named = candidates.map(lambda cell: plain(cell) in known and not cell.isdigit()).sum(axis="columns")
    first = candidates.index[0]
    if header is not False and named.max() >= min(2, filled.max()):
        first, header = named.idxmax(), True
    elif header is not False and (row := _header_naming_ids(candidates)) is not None:
        first, header = row, True
    elif header is None:
        header = _starts_with_header(head.loc[first:], bool(named.iloc[0]), file)
    if first != cells.index[0] and (not header or _has_data_above(head, first)):
        warnings.warn(f"Took the text above row {first} of {source} for a title.", InputWarning, stacklevel=2)

    cells = cells.loc[first:]
    unsure = cells.columns[cells.iloc[0] == ""]
    cells = cells.drop(columns=[column for column in unsure if not any(cells[column].to_numpy())])
    if not header:
        numbered = cells.set_axis([str(at + 1) for at in cells.columns], axis="columns")
        return without_totals(Table(numbered, source, separator, has_header=False))
    titles, rows = cells.iloc[0].tolist(), cells.iloc[1:]
    if _has_row_names(rows, titles):
        titles = ["", *titles[:-1]]
    table = Table(rows.set_axis(titles, axis="columns"), source, separator)
    if titles[-1] == "":
        at = int((rows.iloc[:, -1] != "").to_numpy().argmax())
        quoting = f", or quote any text that holds {separator!r}" if separator else ""
        raise InputError(f"There are more cells in {table.row(at)} than in its header. Name every column{quoting}.")
    for at in np.flatnonzero(rows.iloc[:, -1] == titles[-1]).tolist():
        if rows.iloc[at].tolist()[1:] == titles[1:] and rows.iat[at, 0].lstrip("\ufeff") == titles[0]:
            raise InputError(f"The header comes again in {table.row(at)}. Remove that row.")
    return without_totals(table)


def _has_row_names(rows: pd.DataFrame, titles: list[str]) -> bool:
    """R's write.table has no cell above its row names. Those of a long table are the rows' numbers."""
    if titles[-1] != "":
        return False
    names = rows.iloc[:, 0]
    is_long = plain(titles[0]) in (*NAMES["user"], *NAMES["item"])
    has_names = names.tolist() == [str(at + 1) for at in range(len(names))] if is_long else names.is_unique
    return bool(has_names and (rows.iloc[:, -1] != "").all())


def _header_naming_ids(head: pd.DataFrame) -> int | None:
    """Above a wide table only the column of ids, the first or the last, has a usual name. A title is narrower."""
    filled = (head != "").sum(axis="columns")
    for row in head.index[filled > filled.cummax().shift(fill_value=0)]:
        cells = head.loc[row][head.loc[row] != ""]
        for column, role in zip(cells.index[[0, -1, 0]], ("user", "user", "item"), strict=True):
            if plain(cells[column]) in NAMES[role] and (head[column] == cells[column]).sum() == 1:
                return int(row)
    return None


def _starts_with_header(head: pd.DataFrame, has_usual_name: bool, file: File) -> bool:
    """Judge a first row that lacks the usual names by the rows below it."""
    head = head.loc[:, (head != "").any()]
    numeric = head.apply(as_numbers).notna()
    first, rest = head.iloc[0], head.iloc[1:]
    if file.wide and numeric.iloc[0, 2:].all() and not (has_usual_name or first.iloc[0] == ""):
        # Numbers that name items do not repeat, nor do they follow an id and a name as scHPF's counts do.
        return bool(first.iloc[1:].is_unique and (numeric.iloc[1:, 1:2].any(axis=None) or rest.empty))
    if file.wide or numeric.iloc[0].any():
        return file.wide or _names_numbered_items(first, rest, numeric)
    if has_usual_name or ((numeric.iloc[1:].sum() > (rest != "").sum() / 2) & (first != "")).any():
        return True
    if ((rest == first) & (first != "")).any(axis=None):
        return False
    raise InputError(
        f"Cannot tell whether the first row of {file.path} ({listing(first)}) is a header or data. "
        "Give it a header with the usual names, such as user,item; for a file of counts, --header or --no-header "
        "(header= in Python) also settles it."
    )


def _names_numbered_items(first: pd.Series, rest: pd.DataFrame, numeric: pd.DataFrame) -> bool:
    """The header of a wide table may be numbers, but for its corner: blank, missing, or text above numbered users."""
    if len(first) < 3 or rest.empty or not first.is_unique or not rest.iloc[:, 0].is_unique:
        return False
    lacks_corner = first.iloc[0] == "" or (len(first) > 3 and _has_row_names(rest, first.tolist()))
    return bool(lacks_corner or (len(first) > 4 and not numeric.iat[0, 0] and numeric.iloc[1:, 0].all()))


def _has_data_above(head: pd.DataFrame, header: int) -> bool:
    """Whether a row above the header fills the same columns, and has a cell that comes again below it."""
    above, below = head[head.index < header], head[head.index > header]
    alike = above[((above != "") == (head.loc[header] != "")).all(axis="columns")]
    return any(alike[column].isin(below[column]).any() for column in head.columns[head.loc[header] != ""])
