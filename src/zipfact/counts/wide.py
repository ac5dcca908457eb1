"""Wide tables, with a row for each user and a column for each item: telling them from long ones, and melting them."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from zipfact.counts import columns
from zipfact.counts.cells import read_ids, warn_of_footer
from zipfact.counts.columns import BLANKS, NAMES, Layout, Table, holds_amounts, is_row_number, is_time_name, plain
from zipfact.counts.ids import as_index, find, in_order, spelled
from zipfact.counts.roles import identified
from zipfact.counts.totals import without_margins
from zipfact.errors import InputError, listing

# So many columns of numbers without a role are too many for a long table, whatever the others are called.
_MANY = 10
_TICKS = (*map(plain, BLANKS), "true", "false", "yes", "no")
SWAPPED = {"user": "item", "item": "user", "value": "value"}


def as_long(
    table: Table, wide: bool | None, *, zeros: bool, transpose: bool = False, **given: Hashable | None
) -> Table:
    """The table with one pair a row.

    Args:
        wide: whether it has a row for each user. By default that is judged, and asked where it could be either.
        zeros: whether a wide table's zeros are pairs too.
        transpose: whether the rows of a matrix or a wide table are the items.
        given: the columns that were named for the user, the item and the value.
    """
    if table.layout is not None:
        if unused := [name for role, name in given.items() if name not in (None, table.layout.origins[role])]:
            raise InputError(f"There is no column {listing(unused)} in {table.source}, which is a matrix. Name none.")
    elif given.get("item") is not None or given.get("value") is not None:
        if wide:
            raise InputError("A wide table has no one column of items or of values. Leave out those options.")
    elif not table.frame.empty and (_is_wide(table, given.get("user"), transpose) if wide is None else wide):
        table = _melted(table, given.get("user"), zeros, has_titles=transpose)
    if not transpose or (layout := table.layout) is None:
        return table
    origins, titles = ({SWAPPED[role]: part[role] for role in part} for part in (layout.origins, layout.titles))
    layout = Layout(layout.items, layout.users, origins, titles, layout.is_numbered)
    return replace(table, frame=table.frame.rename(columns=SWAPPED), layout=layout)


def _is_wide(table: Table, given: Hashable | None, if_in_doubt: bool) -> bool:
    """A wide table has each user once, and columns of numbers that have no role in a long one."""
    user, cells = _split(table, given)
    is_unlabelled = user is None and cells.index.dtype.kind == "i" and cells.index.name is None
    if is_unlabelled:  # read as a long table, it would have its users in the first column
        users, head = cells.iloc[:, 0], cells.iloc[:200, 1:]
    else:
        users, head = cells.index.to_series() if user is None else table.frame[user], cells.iloc[:200]
    free = (column for name, column in head.items() if not _has_role(name))
    numeric = len(list(islice(filter(_could_be_item, free), _MANY)))
    item, value = (Table(head).named(role) for role in ("item", "value"))
    is_plainly_long = bool(item and (value or item[0].endswith(("item", "id"))))
    has_names = table.has_header and not isinstance(cells.columns, pd.RangeIndex)
    if numeric < (_MANY if is_plainly_long else 2 if has_names else 3) or not users.is_unique:
        return False
    # Times, or numbers under another name, may only mark the rows of a long table.
    marks_rows = users.dtype.kind == "M" or is_time_name(users.name) or holds_amounts(users)
    has_users = given is not None or plain(users.name) in NAMES["user"] or not marks_rows
    is_plainly_wide = numeric >= _MANY or (numeric > 2 and has_users and not (item or value))
    is_odd = is_plainly_long or is_unlabelled or (given is None and plain(users.name) in NAMES["item"])
    if if_in_doubt or (is_plainly_wide and has_names and _could_be_item(head.iloc[:, 0]) and not is_odd):
        return True
    raise InputError(
        f"Cannot tell whether {table.source} has a row for each user and a column for each item, or one pair a row. "
        f"{table.sample()} Say --wide or --long (wide=True or False in Python), or --transpose (transpose=True) if it "
        "has a row for each item. Or name its --user-column, --item-column and --value."
    )


def _has_role(name: Hashable) -> bool:
    """Whether a long table would have a column of this name. It has review_id and week, but not id7 and week 7."""
    is_label = is_time_name(name) or columns.has_word(name, "id|index|unnamed")
    return plain(name) in columns.USUAL_NAMES or (is_label and plain(name).isalpha())


def _could_be_item(column: pd.Series) -> bool:
    """Whether a column holds numbers, or nothing but ticks and blanks."""
    return holds_amounts(column, share=0.9) or all(plain(cell) in _TICKS for cell in column.head(1000).dropna())


def _split(table: Table, given: Hashable | None) -> tuple[Hashable | None, pd.DataFrame]:
    """The column of users, or None where they are a frame's index; and the other columns."""
    frame, named = table.frame, [given] if given is not None else table.named("user")
    user = table.column(named[0]) if named else None
    if given is None and user is not None and user not in frame.columns[:2] and _could_be_item(frame[user]):
        user = None  # an item that happens to be called customer
    if user is None:
        first = frame.iloc[:, 0]
        if table.separator is None and _could_be_item(first) and not is_row_number(first.name):
            return None, frame
        return table.column(first.name), frame.iloc[:, 1:]
    others = frame.loc[:, frame.columns != user]
    return user, others.iloc[:, int(frame.columns[0] != user and is_row_number(frame.columns[0])) :]


def _melted(table: Table, given: Hashable | None, zeros: bool, has_titles: bool) -> Table:
    """With `has_titles`, a column of text may follow the ids, as the genes' names do in scHPF's files."""
    user = _split(table, given)[0]
    table = table if user is None else identified(table, user)
    cells = _split(table, given)[1]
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
    cells, titles = cells.set_axis(users).set_axis(items, axis="columns"), None
    if len(items) > 1 and not holds_amounts(cells.iloc[:, 0]) and not _could_be_item(cells.iloc[:, 0]):
        if not has_titles:
            raise InputError(
                f"Column {items[0]!r} of {table.source} holds text. Remove it; or if each row is an item and this "
                "is its name, add --transpose (transpose=True in Python)."
            )
        cells, titles = cells.iloc[:, 1:], cells.iloc[:, 0]
    table = without_margins(replace(table, frame=cells))
    (users, items), values = table.frame.axes, table.frame.to_numpy()
    spelling_of, spellings = pd.factorize(values.ravel())
    present = ~pd.Index(spellings, dtype=object).isin(BLANKS) & (zeros or columns.as_numbers(spellings) != 0)
    rows, places = np.divmod(np.flatnonzero(np.append(present, False)[spelling_of]), values.shape[1])
    origins = {"user": "index" if user is None else str(user) or "first", "item": "each column", "value": "cells"}
    layout = Layout(in_order(users), in_order(items), origins, {} if titles is None else {"user": titles})
    pairs = find(layout.users, users)[rows], find(layout.items, items)[places]
    return replace(table, frame=layout.frame(*pairs, values[rows, places]), layout=layout)
