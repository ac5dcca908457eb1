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
from zipfact.counts.columns import ATTRIBUTES, Table, has_word, plain
from zipfact.counts.ids import as_index, find, in_order
from zipfact.counts.roles import identified
from zipfact.errors import InputError, InputWarning, listing

_DEGREES = {"lat": 90, "lon": 360}
# In a long table the last four may as well be the user's or the row's, so only an items table gives them.
_LISTED = (*ATTRIBUTES, "district", "neighbourhood", "text", "price")
# The last columns of MovieLens's u.item.
_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western"),
)


def item_attributes(
    items: pd.Index,
    listed: Table | None,
    inline: tuple[Table, Mapping[str, Hashable]] | None = None,
    tags: Table | None = None,
) -> tuple[pd.Index, pd.DataFrame]:
    """The catalogue, which is `items` and then those found only in `listed` or `tags`, and the attributes of each."""
    sources = [] if inline is None else [inline]
    for table, wanted in ((listed, _LISTED), (tags, ("tags",))):
        if table is not None:
            sources.append(side_table(_named_as_movielens(table), "item", *wanted, needs="tags" * (table is tags)))
            items = with_listed(items, *sources[-1], "item")

    attributes = pd.DataFrame(index=items)
    for name in _LISTED:
        if parts := [_by_id(table, roles, "item", name, items) for table, roles in sources if name in roles]:
            attributes[name] = _one_each(pd.concat(parts), "item", name, items)
    if "region" in attributes:
        warn_of_twins(attributes["region"].dropna().unique(), "region")
    return items, attributes


def listed_items(listed: Table, tags: Table | None = None) -> pd.DataFrame:
    """The items of a table that stands alone: their attributes, by id."""
    listed, roles = side_table(_named_as_movielens(listed), "item")
    if listed.frame.empty:
        raise InputError(f"There are no rows in {listed.source}. It needs one row for each new item.")
    ids = read_ids(listed, roles["item"], "item")[1]
    return item_attributes(ids, listed, tags=tags)[1].rename_axis("item")


def user_attributes(users: pd.Index, listed: Table) -> pd.DataFrame:
    """The home of each of `users`, and then of those found only in `listed`."""
    listed, roles = side_table(listed, "user", "home", needs="home")
    users = with_listed(users, listed, roles, "user")
    homes = _one_each(_by_id(listed, roles, "user", "home", users), "user", "home", users)
    warn_of_twins(homes.dropna().unique(), "home")
    return homes.to_frame("home")


def side_table(
    table: Table, side: str, *wanted: str, needs: str = "", **given: Any
) -> tuple[Table, dict[str, Hashable]]:
    """A table about users or about items, and its roles. Its ids go by a usual name, or stand first."""
    names = list(table.frame.columns)
    # One tag a row, as in MovieLens's tags.csv.
    single = [name for name in names if plain(name) == "tag" and "tags" in wanted and not table.named("tags")]
    roles = table.roles(dict.fromkeys((side, *wanted)) | dict(zip(["tags"], single, strict=False)) | given)
    is_numbered = plain(names[0]) in ("", "unnamed0") and len(names) > 1 and has_word(names[1], "id")
    roles = {side: table.column(names[is_numbered]), **roles}
    if needs in ("tags", "friend") and len(names) == 2:
        roles.setdefault(needs, names[names[0] == roles[side]])
    if needs and needs not in roles:
        raise InputError(f"There is no column {needs} in {table.source}. {table.sample()} Give one that name.")
    table = identified(table, roles[side])
    table.report(roles)
    return table, roles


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


def with_listed(known: pd.Index, listed: Table, roles: Mapping[str, Hashable], side: str) -> pd.Index:
    ids = read_ids(listed, roles[side], side)[1]
    new = (places := find(known, ids)) < 0
    # Either table may well cover only a part of the other, so the smaller sets the bar.
    if new.all() or 2 * (~new).sum() < min(len(ids), len(known)):
        raise InputError(
            f"Only {(~new).sum():,} of the {len(ids):,} {side}s of {listed.source} are in the counts. It has "
            f"{listing(ids[new], most=3) or 'no rows'}, where the counts have "
            f"{listing(known.delete(places[~new]), most=3)}. Check that both use the same ids."
        )
    if len(roles) == 1 and listed.frame.shape[1] > 1:
        message = f"No column of {listed.source} is named as an attribute: {listing(_LISTED)}."
        warnings.warn(message, InputWarning, stacklevel=2)
    warn_of_footer(listed, roles[side], ids[new], side)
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
        if name == "tags" and str(roles[name]).endswith(":token_seq"):
            values = np.array(["|".join(cell.split()) for cell in values], dtype=object)
    pairs = pd.DataFrame({"position": find(known, ids)[codes], "value": values})
    return pairs[pairs["value"].notna() & (pairs["value"] != "")].drop_duplicates()


def _one_each(pairs: pd.DataFrame, side: str, name: str, known: pd.Index) -> pd.Series:
    pairs = pairs.drop_duplicates()
    if name == "price":
        pairs = pairs.drop_duplicates("position", keep="last")
    if name in ("tags", "text") and pairs["position"].duplicated().any():
        pairs = pairs.sort_values("value").groupby("position", as_index=False).agg("|".join)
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
