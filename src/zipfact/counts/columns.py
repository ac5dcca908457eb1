"""Which column of a long table holds what: by name, else by position."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.errors import InputError, listing

BLANKS = ("", "NA", "NaN", "nan")
RATING_NAMES = ("rating", "ratings", "stars", "star", "score")
ATTRIBUTES = ("region", "lat", "lon", "tags", "title")


def _with_id(*nouns: str) -> tuple[str, ...]:
    return tuple(noun + ending for noun in nouns for ending in ("", "id", "s"))


# Per role, the names that it goes by, likeliest first.
NAMES: Mapping[str, tuple[str, ...]] = {
    "user": (*_with_id("user", "customer", "visitor", "member", "reviewer"), "uid", "username"),
    "item": (
        *_with_id("item", "venue", "business", "movie", "product", "artist", "song", "track", "book", "place", "poi"),
        "iid",
    ),
    "value": ("count", "counts", "value", *RATING_NAMES, "visits", "plays", "playcount", "weight", "quantity", "n"),
    "region": ("region", "city"),
    "lat": ("lat", "latitude"),
    "lon": ("lon", "lng", "long", "longitude"),
    "tags": ("tags", "genres", "categories"),
    "title": ("title", "name"),
    "neighbourhood": ("neighbourhood", "neighborhood"),
    "district": ("district",),
    "home": ("home", "homeregion", "homecity", "region", "city"),
}
USUAL_NAMES = frozenset(name for names in NAMES.values() for name in names)

_TIME_WORDS = frozenset(
    {
        "time",
        "timestamp",
        "ts",
        "date",
        "datetime",
        "day",
        "week",
        "month",
        "year",
        "at",
        "when",
        "hour",
        "epoch",
        "created",
        "updated",
    }
)
_LABEL_WORDS = frozenset({"id", "index", "unnamed"})
# Dates written as 20240131 and seconds since 1970 both lie above this; a column of counts never does throughout.
_SMALLEST_TIME = 1e7


def plain(name: Hashable) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def is_time_name(name: Hashable) -> bool:
    return bool(_words(name) & _TIME_WORDS)


def is_label_name(name: Hashable) -> bool:
    """Whether a column's numbers would be ids or times, not amounts."""
    return bool(_words(name) & (_LABEL_WORDS | _TIME_WORDS))


def _words(name: Hashable) -> set[str]:
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name))}


class Layout(NamedTuple):
    """The rows and columns of a matrix or a wide table, the empty ones too."""

    users: pd.Index
    items: pd.Index
    origins: Mapping[str, str]  # where the user, the item and the value were found
    titles: Sequence[str] | None = None  # of the items

    def table(self, rows: NDArray[Any], columns: NDArray[Any], values: NDArray[Any], source: str) -> "Table":
        """The long table of some cells. Each array has shape (n_cells,)."""
        users, items = pd.Categorical.from_codes(rows, self.users), pd.Categorical.from_codes(columns, self.items)
        return Table(pd.DataFrame({"user": users, "item": items, "value": values}), source, layout=self)


@dataclass(frozen=True)
class Table:
    """A long table, and what a message needs to point at one of its rows."""

    frame: pd.DataFrame
    source: str = "the table"
    separator: str | None = None  # of the text that it came from; "" for a sheet, whose cells are text too
    is_file: bool = False  # if so its ids are text, whatever their column's type
    has_header: bool = True
    layout: Layout | None = None  # of the matrix or the wide table that it came from

    def row(self, position: int) -> str:
        if self.layout is not None:
            user, item = (self.frame[side].iloc[position] for side in ("user", "item"))
            return f"the cell of user {user!r} and item {item!r} of {self.source}"
        return f"row {self.frame.index[position]} of {self.source}"

    def column(self, wanted: Hashable) -> Hashable:
        """The column that the user asked for, in any letter case."""
        names: list[Hashable] = list(self.frame.columns)
        matches = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
        if not matches:
            raise InputError(f"There is no column {wanted!r} in {self.source}. Its columns are {listing(names)}.")
        if len(matches) > 1:
            raise InputError(f"More than one column of {self.source} is called {wanted!r}. Rename the others.")
        return matches[0]

    def roles(self, wanted: Mapping[str, Hashable | None]) -> dict[str, Hashable]:
        """Columns for the roles in `wanted`: the one given there, else one with a usual name."""
        found = {role: self.column(name) for role, name in wanted.items() if name is not None}
        if len(set(found.values())) < len(found):
            raise InputError(f"One column was given for two of {listing(found)}. Each needs its own.")
        for role in wanted:
            free = {plain(name): name for name in self.frame.columns if name not in found.values()}
            usual = next((name for name in NAMES[role] if name in free), None)
            if role not in found and usual is not None:
                found[role] = self.column(usual)
        return found


def long_table_roles(table: Table, **given: Hashable | None) -> dict[str, Hashable]:
    """Find the user and the item, and the value and item attributes where there are any."""
    if table.layout is not None:
        return {role: role for role in table.frame.columns}
    found = table.roles({**dict.fromkeys(("user", "item", "value", *ATTRIBUTES)), **given})
    spare = [
        name
        for name in table.frame.columns
        if name not in found.values() and not is_row_number(name) and not is_time_name(name)
    ]
    if "item" not in found and "title" in found and len(spare) <= ("user" not in found):
        found["item"] = found.pop("title")
    for role in ("user", "item"):
        if role not in found:
            if not spare:
                raise InputError(
                    f"There is no {role} column in {table.source}, only {listing(table.frame.columns)}. It needs a "
                    "user and an item on each row, separated by commas, semicolons, tabs, bars or ::. Name the column "
                    f"with --{role}-column ({role}_column= in Python), or say --wide if each column is an item."
                )
            found[role] = spare.pop(0)
    if "value" not in found:
        values = (name for name in spare if not is_label_name(name) and holds_amounts(table.frame[name]))
        if (name := next(values, None)) is not None:
            found["value"] = name
    return found


def is_row_number(name: Hashable) -> bool:
    """pandas and R write their row numbers under an empty name."""
    return plain(name) in ("", "unnamed0", "index", "id")


def holds_amounts(column: pd.Series, share: float = 0.5) -> bool:
    """Whether a column of unknown name is numbers to this share, and those are not times."""
    if column.dtype.kind in "mM":
        return False
    numbers = as_numbers(cell for cell in column.head(1000).dropna() if str(cell) not in BLANKS)
    return bool((numbers < _SMALLEST_TIME).any() and np.mean(~np.isnan(numbers)) >= share)


def as_numbers(cells: Iterable[object]) -> NDArray[np.float64]:
    """With a point or a comma for the decimal mark, and NaN for what is no number."""
    text = np.array([str(cell).replace(",", ".").replace("−", "-") for cell in cells], dtype=object)
    return np.asarray(pd.to_numeric(text, errors="coerce"), dtype=float)
