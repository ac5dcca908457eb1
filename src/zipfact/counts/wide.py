"""Wide tables, with a row for each user and a column for each item: telling them from long ones, and melting them."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.cells import read_ids, warn_of_footer
from zipfact.counts.columns import (
    BLANKS,
    NAMES,
    USUAL_NAMES,
    Layout,
    Table,
    as_numbers,
    holds_amounts,
    is_label_name,
    is_row_number,
    is_time_name,
    plain,
)
from zipfact.counts.ids import as_index, find, in_order, spelled
from zipfact.errors import InputError, InputWarning, listing

# So many columns of numbers without a role are too many for a long table, whatever the others are called.
_MANY = 10
_TICKS = (*map(plain, BLANKS), "true", "false", "yes", "no")
_TOTALS = ("total", "totals", "grandtotal", "sum", "all")


def as_long(table: Table, wide: bool | None, *, zeros: bool, **given: Hashable | None) -> Table:
    """The table with one pair a row.

    Args:
        wide: whether it has a row for each user. By default that is judged, and asked where it could be either.
        zeros: whether a wide table's zeros are pairs too.
        given: the columns that were named for the user, the item and the value.
    """
    if table.layout is not None:
        if unused := [name for role, name in given.items() if name not in (None, table.layout.origins[role])]:
            raise InputError(f"There is no column {listing(unused)} in {table.source}, which is a matrix. Name none.")
        return table
    if table.frame.empty:
        return table
    if given.get("item") is not None or given.get("value") is not None:
        if wide:
            raise InputError("A wide table has no one column of items or of values. Leave out those options.")
        return table
    if wide is None:
        wide = _is_wide(table, given.get("user"))
    return _melted(table, given.get("user"), zeros) if wide else table


def _is_wide(table: Table, given: Hashable | None) -> bool:
    """A wide table has each user once, and columns of numbers that have no role in a long one."""
    user, cells = _split(table, given)
    is_unlabelled = user is None and cells.index.dtype.kind == "i" and cells.index.name is None
    if is_unlabelled:  # read as a long table, it would have its users in the first column
        users, head = cells.iloc[:, 0], cells.iloc[:200, 1:]
    else:
        users, head = cells.index.to_series() if user is None else table.frame[user], cells.iloc[:200]
    free = (column for name, column in head.items() if not _has_role(name))
    numeric = len(list(islice(filter(_could_be_item, free), _MANY)))
    named = replace(table, frame=head).roles({"item": None, "value": None})
    is_plainly_long = len(named) == 2 or plain(named.get("item", "")).endswith(("item", "id"))
    has_names = table.has_header and not isinstance(cells.columns, pd.RangeIndex)
    if numeric < (_MANY if is_plainly_long else 2 if has_names else 3):
        return False
    if not users.is_unique:
        if numeric > 2 and not named:
            message = (
                f"Read {table.source} as one pair a row, and left out some columns of numbers. If each of its columns "
                "is an item, give --wide (wide=True in Python); if not, --long (wide=False) ends this warning."
            )
            warnings.warn(message, InputWarning, stacklevel=2)
        return False
    # Times, or numbers under another name, may only mark the rows of a long table.
    marks_rows = users.dtype.kind == "M" or is_time_name(users.name) or holds_amounts(users)
    has_users = given is not None or plain(users.name) in NAMES["user"] or not marks_rows
    is_plainly_wide = numeric >= _MANY or (numeric > 2 and has_users and not named)
    if is_plainly_wide and has_names and _could_be_item(head.iloc[:, 0]) and not (is_plainly_long or is_unlabelled):
        return True
    raise InputError(
        f"Cannot tell whether {table.source} ({listing(table.frame.columns, most=6)}) has a row for each user and a "
        "column for each item, or one pair a row. Say --wide or --long (wide=True or False in Python), or for one pair "
        "a row call its columns user, item and count."
    )


def _has_role(name: Hashable) -> bool:
    """Whether a long table would have a column of this name. It has review_id and week, but not id7 and week 7."""
    return plain(name) in USUAL_NAMES or (is_label_name(name) and plain(name).isalpha())


def _could_be_item(column: pd.Series) -> bool:
    """Whether a column holds numbers, or nothing but ticks and blanks."""
    return holds_amounts(column, share=0.9) or all(plain(cell) in _TICKS for cell in column.head(1000).dropna())


def _split(table: Table, given: Hashable | None) -> tuple[Hashable | None, pd.DataFrame]:
    """The column of users, or None where they are a frame's index; and the other columns."""
    frame = table.frame
    user = table.roles({"user": given}).get("user")
    if given is None and user is not None and user not in frame.columns[:2] and _could_be_item(frame[user]):
        user = None  # an item that happens to be called customer
    if user is None:
        first = frame.iloc[:, 0]
        if table.separator is None and _could_be_item(first) and not is_row_number(first.name):
            return None, frame
        return table.column(first.name), frame.iloc[:, 1:]
    others = frame.loc[:, frame.columns != user]
    return user, others.iloc[:, int(frame.columns[0] != user and is_row_number(frame.columns[0])) :]


def _melted(table: Table, given: Hashable | None, zeros: bool) -> Table:
    user, cells = _split(table, given)
    labels = table if user is not None else replace(table, frame=pd.DataFrame({"user": cells.index}))
    codes, users = read_ids(labels, "user" if user is None else user, "user")
    if len(users) < len(codes):
        at = int(pd.Index(codes).duplicated().argmax())
        raise InputError(
            f"User {users[codes[at]]!r} comes again in {table.row(at)}. A wide table has one row for each user, "
            "with the user's id in its first column."
        )
    if user is not None:
        warn_of_footer(table, user, users, "user")
    items = as_index(map(spelled, cells.columns) if table.is_file else cells.columns)
    if (unfit := items.duplicated() | (items == "")).any():
        raise InputError(
            f"The column name {items[unfit][0]!r} of {table.source} is blank or comes twice. "
            "A wide table needs each item's id above its column, once."
        )
    values = cells.to_numpy()
    _refuse_totals(values, users, "row", table.source)
    _refuse_totals(values.T, items, "column", table.source)
    spelling_of, spellings = pd.factorize(values.ravel())
    present = ~pd.Index(spellings, dtype=object).isin(BLANKS) & (zeros or as_numbers(spellings) != 0)
    rows, columns = np.divmod(np.flatnonzero(np.append(present, False)[spelling_of]), values.shape[1])
    origins = {"user": "index" if user is None else str(user) or "first", "item": "each column", "value": "cells"}
    layout = Layout(in_order(users), in_order(items), origins)
    places = find(layout.users, users)[rows], find(layout.items, items)[columns]
    return replace(layout.table(*places, values[rows, columns], table.source), separator=table.separator)


def _refuse_totals(values: NDArray[Any], ids: pd.Index, what: str, source: str) -> None:
    """A pivot table ends in a row and a column of sums, which are no user and no item."""
    if len(ids) > 1 and plain(ids[-1]) in _TOTALS:
        amounts = np.nan_to_num(as_numbers(values[:, :20].ravel())).reshape(len(ids), -1)
        if np.allclose(amounts[:-1].sum(axis=0), amounts[-1]):
            raise InputError(f"The {what} {ids[-1]!r} of {source} is the sum of the others. Remove it.")
