"""A table as it was opened, and the names that its columns go by."""

import logging
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.errors import InputError, listing

BLANKS = ("", "NA", "NaN", "nan")
ATTRIBUTES = ("region", "lat", "lon", "tags", "title")
_ITEMS = "venue business movie product artist song track book place poi article gene"
_RATINGS = "rating ratings stars star overall bookrating movierating userrating"
# Per role, its names by rank. Of two columns the higher rank wins; between equals the user must choose.
_RANKS = {
    "user": ("user", "customer visitor member reviewer", "uid username"),
    "item": ("item", _ITEMS, "iid asin isbn stockcode sku"),
    "value": (f"count counts visits plays playcount quantity value {_RATINGS}", "score weight n"),
    "region": ("region", "city"),
    "lat": ("lat", "latitude"),
    "lon": ("lon", "lng", "long", "longitude"),
    "tags": ("tags", "genres", "categories"),
    "title": ("title", "name"),
    "neighbourhood": ("neighbourhood", "neighborhood"),
    "district": ("district",),
    "text": ("text", "description", "abstract", "summary", "overview", "plot"),
    "price": ("price", "priceband", "pricerange", "unitprice"),
    "friend": ("friend", "friendid", "friends"),
    "home": ("home", "homeregion", "homecity", "region", "city"),
}
_ENDINGS = {"user": ("id", "", "s"), "item": ("id", "", "s")}
NAMES = {
    role: [noun + end for noun in " ".join(ranks).split() for end in _ENDINGS.get(role, ("",))]
    for role, ranks in _RANKS.items()
}
# These are read only from a table of items or of friends, and say nothing of how the counts are laid out.
_SIDE_ROLES = ("text", "price", "friend")
USUAL_NAMES = frozenset(name for role, names in NAMES.items() if role not in _SIDE_ROLES for name in names)
_TIME_WORDS = "time|timestamp|ts|date|dat|datetime|day|week|month|year|at|when|hour|epoch|created|updated"
# Dates written as 20240131 and seconds since 1970 both lie above this; a column of counts never does throughout.
SMALLEST_TIME = 1e7


def plain(name: Hashable) -> str:
    """A column's name without its case, spaces, punctuation and type, as in user_id:token."""
    return re.sub(r":(token|float|int|str|string)(_seq)?$|[\W_]", "", str(name).casefold())


def has_word(name: Hashable, words: str) -> bool:
    """Whether a name such as visit_date or visitDate has one of these words, which bars separate."""
    return any(re.fullmatch(words, word.casefold()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name)))


def is_time_name(name: Hashable) -> bool:
    return has_word(name, _TIME_WORDS)


def is_rating_name(name: Hashable) -> bool:
    return plain(name) in (*_RATINGS.split(), "score") or plain(name).endswith("rating")


def is_row_number(name: Hashable) -> bool:
    """pandas and R write their row numbers under an empty name."""
    return plain(name) in ("", "unnamed0", "index", "id")


class Layout(NamedTuple):
    """The rows and columns of a matrix or a wide table, the empty ones too."""

    users: pd.Index
    items: pd.Index
    origins: Mapping[str, str]  # where the user, the item and the value were found
    titles: Mapping[str, pd.Series] = {}  # by role: the names that stand beside the ids
    is_numbered: bool = False  # if so its ids are only positions

    def frame(self, rows: NDArray[Any], columns: NDArray[Any], values: NDArray[Any]) -> pd.DataFrame:
        """The long table of some cells. Each array has shape (n_cells,)."""
        users, items = pd.Categorical.from_codes(rows, self.users), pd.Categorical.from_codes(columns, self.items)
        return pd.DataFrame({"user": users, "item": items, "value": values})


@dataclass(frozen=True)
class Table:
    """Rows under column names, and what a message needs to point at one of them."""

    frame: pd.DataFrame
    source: str = "the table"
    separator: str | None = None  # of the text that it came from; "" for a sheet, whose cells are text too
    is_file: bool = False  # if so its ids are text, whatever their column's type
    has_header: bool = True
    layout: Layout | None = None  # of the matrix or the wide table that it came from
    drop_missing_ids: bool = False
    notes: tuple[str, ...] = ()  # on its encoding, and on the rows left out

    def row(self, position: int) -> str:
        if self.layout is not None:
            user, item = (self.frame[side].iloc[position] for side in ("user", "item"))
            return f"the cell of user {user!r} and item {item!r} of {self.source}"
        return f"row {self.frame.index[position]} of {self.source}"

    def sample(self) -> str:
        """The columns and the first row, for a user who has to choose among them."""
        cells = listing((str(cell)[:40] for row in self.frame.head(1).to_numpy(object) for cell in row), most=20)
        return f"Its columns are {listing(self.frame.columns, most=20)}, and its first row is {cells or 'missing'}."

    def column(self, wanted: Hashable) -> Hashable:
        """The column that the user asked for, in any letter case."""
        names: list[Hashable] = list(self.frame.columns)
        matches = [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]
        if not matches:
            raise InputError(f"There is no column {wanted!r} in {self.source}. Its columns are {listing(names)}.")
        if len(matches) > 1:
            raise InputError(f"More than one column of {self.source} is called {wanted!r}. Rename the others.")
        return matches[0]

    def named(self, role: str, taken: Iterable[Hashable] = ()) -> list[str]:
        """The role's names of the highest rank that any free column has. Of movie and movie_id, the second."""
        free = set(map(plain, {*self.frame.columns} - {*taken}))
        for rank in _RANKS[role]:
            forms = ([noun + end for end in _ENDINGS.get(role, ("",)) if noun + end in free] for noun in rank.split())
            if found := [names[0] for names in forms if names]:
                return found
        return []

    def roles(self, wanted: Mapping[str, Hashable | None]) -> dict[str, Hashable]:
        """Columns for the roles in `wanted`: the one given there, else the one with a usual name."""
        found = {role: self.column(name) for role, name in wanted.items() if name is not None}
        if len(set(found.values())) < len(found):
            raise InputError(f"One column was given for two of {listing(found)}. Each needs its own.")
        for role in wanted:
            if role not in found and (names := [*map(self.column, self.named(role, found.values()))]):
                if len(names) > 1:
                    raise self.unsettled(f"Any of {listing(names)} could be the {role} column", [role])
                found[role] = names[0]
        return found

    def unsettled(self, cause: str, roles: Sequence[str], more: str = "") -> InputError:
        """The refusal to guess the columns of these roles."""
        keywords = [role if role == "value" else f"{role}_column" for role in roles]
        flags = " ".join(f"--{keyword.replace('_', '-')} NAME" for keyword in keywords)
        none = ", where --value none makes each row count 1" if "value" in roles else ""
        return InputError(
            f"{cause} in {self.source}. {self.sample()} Add {flags} ({'=, '.join(keywords)}= in Python){none}; "
            f"or rename the columns to {', '.join(roles)}.{more}"
        )

    def report(self, roles: Mapping[str, Hashable], *facts: str) -> None:
        """Log what was taken from a file. The command line prints it."""
        if self.is_file:
            taken = ", ".join(
                f"{role} {name!r}" for role, name in (self.layout.origins if self.layout else roles).items()
            )
            about = "; ".join([taken, *(facts or [f"{len(self.frame):,} rows"]), *self.notes])
            logging.getLogger("zipfact.read").info("%s (%s)", self.source, about)


def holds_amounts(column: pd.Series, share: float = 0.5) -> bool:
    """Whether a column of unknown name is numbers to this share, and those are not times."""
    numbers = as_numbers(first_cells(column))
    return bool((numbers < SMALLEST_TIME).any() and np.mean(~np.isnan(numbers)) >= share)


def first_cells(column: pd.Series) -> list[str]:
    return [text for text in map(str, column.head(1000).dropna()) if text not in BLANKS]


def as_numbers(cells: Iterable[object]) -> NDArray[np.float64]:
    """With a point or a comma for the decimal mark, and NaN for what is no number."""
    text = np.array([str(cell).replace(",", ".").replace("−", "-") for cell in cells], dtype=object)
    return np.asarray(pd.to_numeric(text, errors="coerce"), dtype=float)
