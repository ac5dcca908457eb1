"""The row or column of sums that ends a report or a pivot table, and is no user and no item."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from zipfact.counts.columns import Table, as_numbers, plain
from zipfact.errors import InputWarning

_TOTALS = ("total", "totals", "grandtotal")
_SUMS = (*_TOTALS, "sum", "all")


def without_totals(table: Table) -> Table:
    """Without a last row that is labelled as a total, if it leaves a cell blank or has its columns' sums."""
    frame = table.frame
    last = frame.iloc[-1].to_numpy(object) if len(frame) > 1 else np.empty(0)
    filled = [at for at, cell in enumerate(last) if not (pd.isna(cell) is True or str(cell) == "")]
    if not filled or plain(label := last[filled[0]]) not in _SUMS:
        return table
    sums = [at for at in filled if plain(last[at]) not in _SUMS]
    is_bare = plain(label) in _TOTALS and len(filled) < len(last)
    if np.isnan(as_numbers(last[sums])).any() or not (is_bare or _ends_in_sums(frame.iloc[:, sums])):
        return table
    return _left_out(replace(table, frame=frame.iloc[:-1]), f"the totals in row {frame.index[-1]}")


def without_margins(table: Table) -> Table:
    """For a wide table's cells, whose ids are the frame's index and columns. Sums stand first or last."""
    for what, axis, step in (("row", 0, 1), ("column", 1, 1), ("row", 0, -1), ("column", 1, -1)):
        ids = table.frame.axes[axis][::step]
        if len(ids) > 1 and plain(ids[-1]) in _SUMS and _ends_in_sums((table.frame.T if axis else table.frame)[::step]):
            frame = table.frame.drop(ids[-1], axis=axis)
            table = _left_out(replace(table, frame=frame), f"the totals in the {what} {ids[-1]!r}")
    return table


def _left_out(table: Table, what: str) -> Table:
    warnings.warn(f"Left out {what} of {table.source}.", InputWarning, stacklevel=2)
    return replace(table, notes=(*table.notes, f"left out {what}"))


def _ends_in_sums(cells: pd.DataFrame) -> bool:
    numbers = as_numbers(cells.iloc[:, :20].to_numpy().ravel()).reshape(len(cells), -1)
    return bool(numbers.size and np.allclose(np.nansum(numbers[:-1], axis=0), np.nan_to_num(numbers[-1])))
