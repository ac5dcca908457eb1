"""Attributes of items, from an items table or from the long table itself; and of users, from a users table."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.cells import read_ids, read_labels, read_numbers, warn_of_footer, warn_of_twins
from zipfact.counts.columns import ATTRIBUTES, NAMES, Table
from zipfact.counts.ids import as_index, find, in_order
from zipfact.errors import InputError, InputWarning, listing

_DEGREES = {"lat": 90, "lon": 360}
# In a long table a district or a neighbourhood may as well be the user's, so only an items table gives them.
_LISTED = (*ATTRIBUTES, "district", "neighbourhood")
# The last columns of MovieLens's u.item.
_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western"),
)


def item_attributes(
    items: pd.Index, listed: Table | None, inline: tuple[Table, Mapping[str, Hashable]] | None = None
) -> tuple[pd.Index, pd.DataFrame]:
    """The catalogue, which is `items` and then those found only in `listed`, and one row of attributes for each."""
    sources = [] if inline is None else [inline]
    if listed is not None:
        listed = _named_as_movielens(listed)
        roles = listed.roles(dict.fromkeys(("item", *_LISTED)))
        roles.setdefault("item", listed.frame.columns[0])
        if len(roles) == 1 and listed.frame.shape[1] > 1:
            message = (
                f"No column of {listed.source} is named as an attribute: {listing(NAMES[a][0] for a in ATTRIBUTES)}."
            )
            warnings.warn(message, InputWarning, stacklevel=2)
        items = _with_listed(items, listed, roles["item"], "item")
        sources.append((listed, roles))

    attributes = pd.DataFrame(index=items)
    for name in _LISTED:
        parts = [_by_id(table, found, "item", name, items) for table, found in sources if name in found]
        if parts:
            attributes[name] = _one_each(pd.concat(parts), "item", name, items)
    if "region" in attributes:
        warn_of_twins(attributes["region"].dropna().unique(), "region")
    return items, attributes


def user_attributes(users: pd.Index, listed: Table) -> tuple[pd.Index, pd.DataFrame]:
    """`users` and then those found only in `listed`, and the home of each."""
    roles = listed.roles({"user": None, "home": None})
    if "home" not in roles:
        raise InputError(
            f"There is no column home in {listed.source}, only {listing(listed.frame.columns)}. "
            "Give the region where each user lives under that name."
        )
    users = _with_listed(users, listed, roles.setdefault("user", listed.frame.columns[0]), "user")
    return users, _one_each(_by_id(listed, roles, "user", "home", users), "user", "home", users).to_frame("home")


def _named_as_movielens(table: Table) -> Table:
    """MovieLens's movies.dat and u.item have no header, and are known by their shapes."""
    frame = table.frame
    if table.has_header:
        return table
    if frame.shape[1] == 3 and (table.separator == "::" or frame.iloc[:, 2].str.contains("|", regex=False).any()):
        return replace(table, frame=frame.set_axis(["item", "title", "tags"], axis="columns"))
    flags = frame.iloc[:, -len(_GENRES) :]
    if frame.columns[-1] == "24" and flags.isin(["0", "1"]).all(axis=None):
        tags = ["|".join(compress(_GENRES, row)) for row in (flags == "1").to_numpy()]
        return replace(table, frame=frame.iloc[:, :2].set_axis(["item", "title"], axis="columns").assign(tags=tags))
    return table


def _with_listed(known: pd.Index, listed: Table, column: Hashable, side: str) -> pd.Index:
    ids = read_ids(listed, column, side)[1]
    new = find(known, ids) < 0
    if new.all():
        raise InputError(
            f"No {side} of {listed.source} ({listing(ids, most=3)}) is in the counts ({listing(known, most=3)}). "
            "Check that both use the same ids."
        )
    warn_of_footer(listed, column, ids[new], side)
    return as_index([*known, *in_order(ids[new])])


def _by_id(table: Table, roles: Mapping[str, Hashable], side: str, name: str, known: pd.Index) -> pd.DataFrame:
    """The distinct (position, value) pairs of one attribute, without blanks."""
    codes, ids = read_ids(table, roles[side], side)
    if name in _DEGREES:
        values: NDArray[Any] = read_numbers(table, roles[name], optional=True)
        if (outside := np.abs(values) > _DEGREES[name]).any():
            raise InputError(f"The {name} in {table.row(int(outside.argmax()))} is off the globe. Give it in degrees.")
    else:
        values = read_labels(table, roles[name])
    pairs = pd.DataFrame({"position": find(known, ids)[codes], "value": values})
    return pairs[pairs["value"].notna() & (pairs["value"] != "")].drop_duplicates()


def _one_each(pairs: pd.DataFrame, side: str, name: str, known: pd.Index) -> pd.Series:
    pairs = pairs.drop_duplicates()
    clashes = pairs[pairs["position"].duplicated(keep=False)]
    if len(clashes):
        at = clashes["position"].iloc[0]
        raise InputError(
            f"{side.title()} {known[at]!r} has more than one {name}: "
            f"{listing(clashes['value'][clashes['position'] == at])}. "
            f"Give each {side} one, or rename the column if it does not describe the {side}."
        )
    column = pairs.set_index("position")["value"].reindex(range(len(known)))
    return pd.Series(column.to_numpy(), index=known, dtype=float if name in _DEGREES else object)
