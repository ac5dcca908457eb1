"""Which stored pairs to hold out from a recommender: trips, a random share, the latest, far ones, or a given list.

A held-out pair becomes a plain zero of the training part. Were it marked unknown, the mark would give it away.
"""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.cells import read_amounts, read_ids
from zipfact.counts.columns import Table
from zipfact.counts.files import FilePath
from zipfact.counts.ids import find
from zipfact.counts.table import Counts, Positions, among, cell_numbers, pair_table, subtable
from zipfact.counts.times import read_times, time_column
from zipfact.errors import InputError, InputWarning, listing, require_whole

Mask = NDArray[np.bool_]  # one entry for each stored pair, in the order of `matrix.data`
Source: TypeAlias = FilePath | pd.DataFrame | Table

_SHORTEST_TRIP = 3
_MIN_PAIRS_TO_LOSE_ONE = 3
_LOCATION_SMOOTHING = 0.02  # α of Simchowitz's eq. 79


class Split(NamedTuple):
    """Two tables with the same users and items, and no pair in common."""

    train: Counts
    test: Counts


def split_at(counts: Counts, held: Mask) -> Split:
    return Split(_keeping(counts, ~held), _keeping(counts, held))


def at_random(counts: Counts, share: float, rng: np.random.Generator) -> Mask:
    """`share` of all pairs."""
    return rng.permutation(counts.nonzeros) < round(share * counts.nonzeros)


def trips(counts: Counts, region: Positions, home: Positions, share: float, rng: np.random.Generator) -> Mask:
    """For `share` of the travellers, all their pairs in one region away from home.

    A trip has three pairs or more, unless the table has none that long, and leaves the user some other pair.

    Args:
        region: of each item, or -1 where it has none; shape (n_items,).
        home: of each user, shape (n_users,).
    """
    pairs = counts.matrix.tocoo()
    stays = pd.DataFrame({"user": pairs.row, "region": region[pairs.col]}).groupby(["user", "region"])
    lengths = stays.size()
    user, place = (lengths.index.get_level_values(level).to_numpy() for level in (0, 1))
    length = lengths.to_numpy()
    away = (place >= 0) & (place != home[user]) & (length < np.diff(counts.matrix.indptr)[user])
    eligible = rng.permutation(np.flatnonzero(away & (length >= min(_SHORTEST_TRIP, length[away].max(initial=0)))))
    one_each = rng.permutation(eligible[np.unique(user[eligible], return_index=True)[1]])
    return np.isin(stays.ngroup().to_numpy(), one_each[: int(np.ceil(share * len(one_each)))])


def latest(times: NDArray[np.float64], share: float) -> Mask:
    """The pairs after one moment: the latest `share`, or as near to that as pairs of equal time allow."""
    moments, frequency = np.unique(times, return_counts=True)
    if len(moments) < 2:
        raise InputError("All pairs have the same time, so none is later. Choose another time column or split.")
    later = len(times) - np.cumsum(frequency)[:-1]
    held: Mask = times > moments[np.abs(later - share * len(times)).argmin()]
    return held


def by_location(counts: Counts, share: float, rng: np.random.Generator) -> Mask:
    """`share` of each user's pairs, the far ones likelier (Simchowitz, Appendix D). One without a place is not far."""
    if not {"lat", "lon"} <= set(counts.item_attributes):
        raise InputError("The location split needs an items table (--items) with the columns lat and lon.")
    pairs = counts.matrix.tocoo()
    places = counts.item_attributes[["lon", "lat"]].iloc[pairs.col].reset_index(drop=True)
    distance = ((places - places.groupby(pairs.row).transform("mean")) ** 2).sum(axis="columns")
    spread = distance.groupby(pairs.row).transform("sum")
    # The mean of equal coordinates is off by rounding, which is no distance.
    weights = (distance / spread.where(spread > 1e-18)).fillna(0).to_numpy() + _LOCATION_SMOOTHING
    return from_each_user(counts, share, rng, weights)


def from_each_user(
    counts: Counts, share: float, rng: np.random.Generator, weights: NDArray[np.float64] | float = 1.0
) -> Mask:
    """Draw `share` of each user's pairs without replacement: at least one, but none of a user with fewer than three."""
    rows, degrees = counts.matrix.tocoo().row, np.diff(counts.matrix.indptr)
    wanted = np.where(degrees < _MIN_PAIRS_TO_LOSE_ONE, 0, np.maximum(1, np.floor(share * degrees + 1e-9)))
    # Exponential clocks with these rates ring in the order of successive weighted draws.
    order = np.lexsort((rng.exponential(size=len(rows)) / weights, rows))
    held = np.empty(len(rows), bool)
    held[order] = np.arange(len(rows)) - counts.matrix.indptr[rows] < wanted[rows]
    return held


def listed(counts: Counts, source: Source) -> Split:
    """Hold out the pairs of a file or frame. One that `counts` lacks is a test pair too, with the value given there."""
    table, roles, cells = _cells_of(counts, source)
    known = cells >= 0
    if not known.any():
        raise InputError(
            f"No pair of {table.source} has a user and an item of the data. Check that both use the same ids, "
            f"such as the users {listing(counts.users[:3])}."
        )
    if not known.all():
        message = f"Left out {(~known).sum():,} of the rows of {table.source}, whose user or item is not in the data."
        warnings.warn(message, InputWarning, stacklevel=2)
    stored = cell_numbers(counts.matrix)
    train, test = split_at(counts, among(stored, cells))
    new = known & ~among(cells, stored)
    if not new.any():
        return Split(train, test)
    if counts.kind == "ratings" and "value" not in roles:
        raise InputError(
            f"The pair in {table.row(int(new.argmax()))} has no rating in the data. Add a column of ratings there, "
            "or read the data with --kind binary."
        )
    values = read_amounts(table, roles["value"])[new] if "value" in roles else np.ones(new.sum())
    rows, columns = np.unravel_index(np.append(cell_numbers(test.matrix), cells[new]), counts.shape)
    both = sparse.coo_array((np.append(test.matrix.data, values), (rows, columns)), shape=counts.shape)
    return Split(train, replace(test, matrix=Counts.from_sparse(both, kind=counts.kind, repeats="last").matrix))


def timed_rows(counts: Counts, source: Source, column: str | None = None, spelling: str | None = None) -> pd.DataFrame:
    """The rows of a file or frame that make up the stored pairs, the earliest first.

    Columns user and item hold ids, time a number, and value what the pair amounted to once that row was added.
    """
    table, roles, cells = _cells_of(counts, source, column)
    times = read_times(table, time_column(table, column, taken=roles), spelling)
    amounts = read_amounts(table, roles["value"]) if "value" in roles else np.ones(len(cells))
    stored = pd.Series(counts.matrix.data, index=cell_numbers(counts.matrix))
    rows = pd.DataFrame({"cell": cells, "time": times, "amount": amounts}).sort_values("time", kind="stable")
    rows = rows[rows["cell"].isin(stored.index) & ((rows["amount"] > 0) | (counts.kind == "ratings"))]
    by_pair, whole = rows.groupby("cell")["amount"], rows["cell"].map(stored)
    values, is_repeat = whole, by_pair.transform("size") > 1
    unexplained = stored.index.difference(rows["cell"])
    if counts.kind == "counts":
        values = by_pair.cumsum().where(is_repeat, whole)
        unexplained = unexplained.union(rows["cell"][is_repeat & ~np.isclose(by_pair.transform("sum"), whole)])
    elif counts.kind == "ratings" and (by_pair.transform("first") != whole).any():  # they do not keep the first
        values = rows["amount"].where(is_repeat, whole)
    if len(unexplained):
        row, item = divmod(unexplained[0], counts.shape[1])
        raise InputError(
            f"The rows of {table.source} for user {counts.users[row]!r} and item {counts.items[item]!r} do not add up "
            "to that pair's value. Take the times from the table that the counts came from."
        )
    users, items = np.divmod(rows["cell"].to_numpy(), counts.shape[1])
    ids = {
        "user": pd.Categorical.from_codes(users, counts.users),
        "item": pd.Categorical.from_codes(items, counts.items),
    }
    return pd.DataFrame({**ids, "time": rows["time"], "value": values})


def in_time(counts: Counts, rows: pd.DataFrame, share: float) -> Split:
    """Hold out the `share` of the pairs that began last. The others keep only what their `timed_rows` held by then."""
    users, items = rows["user"].cat, rows["item"].cat
    cells = _cell_numbers(counts, (users.codes, users.categories), (items.codes, items.categories))
    began = rows["time"].groupby(cells).first().loc[cell_numbers(counts.matrix)].to_numpy()
    held = latest(began, share)
    train, test = split_at(counts, held)
    is_past = rows["time"].to_numpy() < began[held].min()
    train.matrix.data[:] = rows["value"][is_past].groupby(cells[is_past]).last().loc[cell_numbers(train.matrix)]
    return Split(train, test)


def without_rare(counts: Counts, min_user_pairs: int = 0, min_item_pairs: int = 0) -> Counts:
    """Drop users and items with too few pairs, again and again until all that remain have enough."""
    require_whole("min_user_pairs", min_user_pairs, least=0)
    require_whole("min_item_pairs", min_item_pairs, least=0)
    while True:
        rows = np.flatnonzero(np.diff(counts.matrix.indptr) >= min_user_pairs)
        columns = np.flatnonzero(np.bincount(counts.matrix.indices, minlength=counts.shape[1]) >= min_item_pairs)
        if (len(rows), len(columns)) == counts.shape:
            return counts
        if not len(rows) or not len(columns):
            raise InputError(
                f"Nothing is left once every user needs {min_user_pairs} pairs and every item {min_item_pairs}. "
                "Lower --min-user-pairs or --min-item-pairs."
            )
        counts = subtable(counts, rows, columns)


def _keeping(counts: Counts, kept: Mask) -> Counts:
    pairs = counts.matrix.tocoo()
    matrix = sparse.csr_array((pairs.data[kept], (pairs.row[kept], pairs.col[kept])), shape=counts.shape)
    return replace(counts, matrix=matrix)


def _cells_of(
    counts: Counts, source: Source, time: str | None = None
) -> tuple[Table, dict[str, Hashable], NDArray[np.int64]]:
    """A table of pairs, its columns' roles, and each row's cell number in `counts`: -1 if an id is not there."""
    table, roles = pair_table(counts, source, time)
    if time is not None and roles.get("value") == table.column(time):
        del roles["value"]
    return table, roles, _cell_numbers(counts, *(read_ids(table, roles[side], side) for side in ("user", "item")))


def _cell_numbers(counts: Counts, *sides: tuple[Positions, pd.Index]) -> NDArray[np.int64]:
    """From each row's code, and the ids behind the codes, of the users and of the items."""
    rows, columns = (
        find(own, ids)[codes] for own, (codes, ids) in zip((counts.users, counts.items), sides, strict=True)
    )
    return np.where((rows >= 0) & (columns >= 0), rows.astype(np.int64) * counts.shape[1] + columns, -1)
