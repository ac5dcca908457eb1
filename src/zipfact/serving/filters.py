"""Which items a request may be offered."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.frames import is_frame
from zipfact.counts.ids import as_index, locate
from zipfact.counts.table import Counts, Positions, locate_pairs
from zipfact.counts.tags import item_tags, tags_in
from zipfact.errors import InputError, listing, require_between
from zipfact.models.core.cells import Floats
from zipfact.models.core.earth import EARTH_RADIUS_KM, points_at
from zipfact.serving.ranking import Group

Ids = Hashable | Iterable[Hashable]
Region = Hashable | Iterable[Hashable | None] | None
Near = Sequence[float] | Iterable[Sequence[float] | None] | None
Block: TypeAlias = Ids | Mapping[Any, Ids] | pd.DataFrame
Mask = NDArray[np.bool_]


def several(ids: object) -> pd.Index:
    return as_index(ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids])


def positions(known: pd.Index, ids: Ids | None, what: str) -> Positions:
    """Of one id, of several, or for None of all."""
    return np.arange(len(known)) if ids is None else locate(known, several(ids), what)


def eligible_items(counts: Counts, pool: Ids | None, tags: Ids | None) -> Mask:
    """The items of the pool that have any of the tags."""
    eligible = np.full(counts.shape[1], pool is None)
    if pool is not None:
        eligible[positions(counts.items, pool, "item")] = True
    if tags is not None:
        eligible &= _catalogue(counts).tags.having(tag for given in several(tags) for tag in tags_in(str(given)))
    return eligible


def blocked(counts: Counts, block: Block) -> tuple[Positions, sparse.csr_array]:
    """The items that are blocked for everyone, and a table of those that are blocked for one user."""
    if is_frame(block):
        for_all, (rows, columns) = np.empty(0, int), locate_pairs(counts, block)
    else:
        by_user = block if isinstance(block, Mapping) else {None: () if block is None else block}
        for_all = locate(counts.items, several(by_user.get(None, ())), "item")
        pairs = as_index((user, item) for user, ids in by_user.items() if user is not None for item in several(ids))
        rows = locate(counts.users, (user for user, _ in pairs), "user")
        columns = locate(counts.items, (item for _, item in pairs), "item")
    return for_all, sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=counts.shape)


def by_destination(
    counts: Counts, n_asked: int, eligible: Mask, region: Region, near: Near = None, radius: float | None = None
) -> Iterator[Group]:
    """The places in a request that share a destination, with the eligible items there."""
    if isinstance(region, Mapping) or isinstance(near, Mapping):
        raise InputError("Give one destination, or a list with one for each user in their order.")
    if (near is None) != (radius is None):
        raise InputError("A point and a radius in kilometres go together. Give both near and radius, or neither.")
    region_codes, regions = _each(several(region), n_asked, "region")
    point_codes, points = _each(as_index(_points(near)), n_asked, "point")
    codes = region_codes * len(points) + point_codes
    order = np.argsort(codes, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if n_asked else ():
        name, point = regions[region_codes[places[0]]], points[point_codes[places[0]]]
        yield Group(places, np.flatnonzero(_there(counts, eligible, name, point, radius)))


def at_destination(counts: Counts, eligible: Mask, region: Region, near: Near, radius: float | None) -> Positions:
    """The eligible items for one list."""
    if near is None and radius is None and isinstance(region, str | None):
        return np.flatnonzero(_there(counts, eligible, region, None, None))
    return next(by_destination(counts, 1, eligible, region, near, radius)).columns


def _there(counts: Counts, eligible: Mask, region: Any, point: object, radius: float | None) -> Mask:
    if not pd.isna(region) and region != "":
        eligible = eligible & _catalogue(counts).regions.having([str(region)])
    return eligible & _within(counts, point, radius) if radius is not None and isinstance(point, tuple) else eligible


def _each(given: pd.Index, n_asked: int, what: str) -> tuple[Positions, pd.Index]:
    """A code for each place in the request, and the distinct values."""
    if len(given) not in (1, n_asked):
        raise InputError(
            f"There are {n_asked} lists to make but {len(given)} {what}s. Give one {what}, or one for each."
        )
    codes, distinct = pd.factorize(given, use_na_sentinel=False)
    return np.broadcast_to(codes, n_asked), distinct


def _points(near: Any) -> list[tuple[float, float] | None]:
    given = list(several(near.to_numpy() if isinstance(near, pd.DataFrame) else near))
    is_one = near is not None and any(isinstance(part, Real | str) for part in given)
    return [None if point is None else _point(point) for point in ([near] if is_one else given)]


def _point(given: object) -> tuple[float, float] | None:
    """None where both coordinates are blank."""
    parts = several(given)
    if len(parts) == 2 and all(isinstance(part, Real) for part in parts):
        if parts.isna().all():
            return None
        if abs(parts[0]) <= 90 and abs(parts[1]) <= 360:
            return float(parts[0]), float(parts[1])
    raise InputError(f"A point is a latitude and a longitude in degrees, such as (53.8, -1.55), not {given!r}.")


def _within(counts: Counts, point: tuple[float, ...], radius: float) -> Mask:
    """By the great circle. An item without coordinates is nowhere."""
    require_between("radius", radius)
    offsets = _catalogue(counts).points - points_at([point])
    chords = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
    inside: Mask = 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(chords / (2 * EARTH_RADIUS_KM), 1)) <= radius
    return inside


class _Labels:
    """Which items have each tag, or lie in each region."""

    def __init__(self, table: sparse.sparray, names: Iterable[str], what: str) -> None:
        self._table, self._what = sparse.csc_array(table), what
        self._columns = {name: column for column, name in enumerate(names)}

    def having(self, names: Iterable[str]) -> Mask:
        """The items that have any of these."""
        table, found = self._table, np.zeros(self._table.shape[0], bool)
        for column in (self._columns[match] for name in names for match in self._named(name)):
            found[table.indices[table.indptr[column] : table.indptr[column + 1]]] = True
        return found

    def _named(self, name: str) -> list[str]:
        """The label that is spelled so, or else those that differ from it only in case."""
        if name in self._columns:
            return [name]
        if matches := [other for other in self._columns if other.casefold() == name.strip().casefold()]:
            return matches
        likeliest = sorted(self._columns, key=lambda other: (name.casefold() not in other.casefold(), other))
        raise InputError(f"Unknown {self._what} {name!r}. The {self._what}s are {listing(likeliest)}.")


class _Catalogue:
    """What filters read of the items' attributes, each worked out once."""

    def __init__(self, attributes: pd.DataFrame) -> None:
        self._attributes = attributes

    @cached_property
    def tags(self) -> _Labels:
        return _Labels(*item_tags(self._columns("tags", "tags")), "tag")

    @cached_property
    def regions(self) -> _Labels:
        codes, names = pd.factorize(self._columns("regions", "region")["region"])
        (placed,) = np.nonzero(codes >= 0)
        table = sparse.coo_array((np.ones(len(placed)), (placed, codes[placed])), (len(codes), len(names)))
        return _Labels(table, map(str, names), "region")

    @cached_property
    def points(self) -> Floats:
        return points_at(self._columns("coordinates", "lat", "lon"))

    def _columns(self, what: str, *names: str) -> pd.DataFrame:
        if not all(name in self._attributes for name in names):
            columns = " and ".join(f"a column {name}" for name in names)
            raise InputError(f"The items have no {what}. Fit with an items table (--items) that has {columns}.")
        return self._attributes[list(names)]


_CATALOGUES: WeakKeyDictionary[Counts, _Catalogue] = WeakKeyDictionary()


def _catalogue(counts: Counts) -> _Catalogue:
    return _CATALOGUES.setdefault(counts, _Catalogue(counts.item_attributes))
