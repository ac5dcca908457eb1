"""From a file's grid of cells to a table: where its header is, and whether it has one."""

import warnings
from collections.abc import Hashable, Iterable

import pandas as pd

from zipfact.counts.columns import NAMES, Table, plain
from zipfact.counts.errors import InputError, InputWarning, listing
from zipfact.counts.files import FilePath, read_cells

_ROWS_SEARCHED = 30
_USUAL_NAMES = frozenset(name for names in NAMES.values() for name in names)


def as_table(
    source: FilePath | pd.DataFrame, *, names: Iterable[Hashable | None] = (), header: bool | None = None
) -> Table:
    """Open a file or wrap a frame. `names` are columns that the user asked for, which help to find the header.

    Without a header the columns are called 1, 2, 3 and so on.
    """
    if isinstance(source, pd.DataFrame):
        return Table(source)
    cells, separator = read_cells(source)
    head = cells.head(1000)
    filled = (head != "").sum(axis="columns")
    # A title fills one cell; a row of the table fills more, unless the table is a single column.
    candidates = head[filled >= min(2, filled.max())].head(_ROWS_SEARCHED)
    known = _USUAL_NAMES | {plain(name) for name in names if name is not None}
    named = candidates.map(lambda cell: plain(cell) in known).sum(axis="columns")
    first = candidates.index[0]
    if header is not False and named.max() >= min(2, filled.max()):
        first, header = named.idxmax(), True
    elif header is None:
        header = _starts_with_header(head.loc[first:], bool(named.iloc[0]), str(source))
    if not header and first != cells.index[0]:
        warnings.warn(f"Took the text above row {first} of {source} for a title.", InputWarning, stacklevel=2)

    cells = cells.loc[first:]
    cells = cells.loc[:, (cells != "").any()]
    if not header:
        return Table(cells.set_axis([str(at + 1) for at in cells.columns], axis="columns"), str(source), separator)
    titles = cells.iloc[0].tolist()
    table = Table(cells.iloc[1:].set_axis(titles, axis="columns"), str(source), separator)
    if titles[-1] == "":
        at = int((cells.iloc[1:, -1] != "").to_numpy().argmax())
        raise InputError(
            f"There are more cells in {table.row(at)} than in its header. Quote any text that holds {separator!r}."
        )
    if (repeats := (cells.iloc[1:] == cells.iloc[0]).all(axis="columns")).any():
        raise InputError(f"The header comes again in {table.row(int(repeats.to_numpy().argmax()))}. Remove that row.")
    return table


def _starts_with_header(head: pd.DataFrame, has_usual_name: bool, source: str) -> bool:
    """Judge a first row that lacks the usual names by the rows below it."""
    numeric = head.apply(lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce")).notna()
    first, rest = head.iloc[0], head.iloc[1:]
    if numeric.iloc[0].any():
        return False
    if has_usual_name or (numeric.iloc[1:].mean() > 0.5).any():
        return True
    if ((rest == first) & (first != "")).any(axis=None):
        return False
    raise InputError(
        f"Cannot tell whether the first row of {source} ({listing(first)}) is a header or data. "
        "Give it a header with the usual names, such as user,item; for a file of counts, --header or --no-header "
        "(header= in Python) also settles it."
    )
