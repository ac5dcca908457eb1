"""The users × items table of a program, if it has one, and the distribution of any of its cells."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from zipfact.counts.table import Counts, Kind
from zipfact.inference.compiler.auxiliaries import stored_cells
from zipfact.inference.compiler.axes import Axes, Axis
from zipfact.inference.compiler.contraction import BLOCK, FUNCTIONS, Sum, lookups_by, positions_of
from zipfact.inference.compiler.expectations import Expectations
from zipfact.inference.compiler.functions import StraddleError
from zipfact.inference.compiler.terms import (
    ONE,
    Atom,
    Call,
    Data,
    Index,
    Lookup,
    Poly,
    Statistic,
    Term,
    UnreadableError,
    atoms_in,
    free_in,
    indices_in,
    indices_of,
    multiply,
    renamed,
    substituted,
    subtract,
)
from zipfact.inference.compiler.tracing import Statement, Traced
from zipfact.inference.posterior.families import Point
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.observations import NegativeBinomial, Poisson, UnitNormal, ZeroInflated


@dataclass(frozen=True)
class Gaussian(UnitNormal):
    scale: Floats

    def draw(self, rng: np.random.Generator) -> Floats:
        return rng.normal(self.rate, self.scale)

    def log_probability(self, values: Floats, stored: Any) -> Floats:
        return UnitNormal(self.rate / self.scale).log_probability(values / self.scale, stored) - np.log(self.scale)


@dataclass(frozen=True)
class Presence(Poisson):
    """1 with the probability `rate`, else 0."""

    @property
    def positive_mean(self) -> Floats:
        return np.ones_like(self.rate)

    def draw(self, rng: np.random.Generator) -> Floats:
        return (rng.random(self.rate.shape) < self.rate).astype(float)

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        return self.positive_mean

    def log_probability(self, values: Floats, stored: Any) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(np.where(values > 0, self.rate, 1 - self.rate))


_OBSERVATIONS: dict[str, type[Poisson]] = {
    **{"Poisson": Poisson, "ZeroInflatedPoisson": ZeroInflated},
    **{"GammaPoisson": NegativeBinomial, "Bernoulli": Presence, "Normal": Gaussian},
}


@dataclass(frozen=True, eq=False)
class Table:
    """Attributes:
    parameters: of the distribution of the cell (user, item).
    arguments: the names of the data that hold the values and, in long form, each value's user and item.
    """

    family: str
    user: Index
    item: Index
    parameters: dict[str, Poly]
    counts: Counts
    arguments: tuple[str | None, ...]
    axes: Axes

    def side_of(self, member: Any) -> str | None:
        """Whether an axis is that of the users or the items. Where those are one, it is called neither."""
        sides = [side for side, own in self._sides.items() if own == self.axes.of(member)]
        return sides[0] if len(sides) == 1 else None

    @property
    def _sides(self) -> dict[str, Axis]:
        return {"user": self.axes.of(self.user), "item": self.axes.of(self.item)}

    @property
    def of_users(self) -> list[Data]:
        """The data that a user's cells depend on."""
        atoms = list(atoms_in(*self.parameters.values()))
        found = [atom.source for atom in atoms if isinstance(atom.source, Data) and self.user in indices_of(atom)]
        found += [
            one.table for atom in atoms for one in lookups_by(self.user, atom.subscripts) if isinstance(one, Lookup)
        ]
        return list(dict.fromkeys(found))

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        """`sites` may hold only some users and items. Its inputs user_row and item_row say which."""
        reading = _Reading(self, sites, cells)
        if self.family == "Multinomial":
            return Poisson(reading.value(self.parameters["rate"]) * cells.of_users(sites["user_total"]))
        return _OBSERVATIONS[self.family](**{name: reading.value(poly) for name, poly in self.parameters.items()})


class _Reading:
    def __init__(self, table: Table, sites: Sites, cells: Cells) -> None:
        self._table, self._sites, self._cells = table, sites, cells
        self._read = Expectations({name: Point(value) for name, value in sites.items()}, {})
        self._rows = {table.user: sites["user_row"].astype(int), table.item: sites["item_row"].astype(int)}

    def value(self, poly: Poly) -> Any:
        """A sum of products of a user's part and an item's is one matrix product, which ranks quickly."""
        products, others = list[tuple[Floats, Floats]](), []
        for term in poly:
            both = [atom for atom in term.atoms if self._rows.keys() <= {*indices_of(atom)}]
            if any(not isinstance(atom.source, Call) or term.summed & {*indices_of(atom)} for atom in both):
                others.append(self._cell_by_cell(term))
            elif both:
                calls = (FUNCTIONS[one.name](*map(self.value, one.arguments)) ** one.power for one in both)
                others.append(prod(calls, start=self._cells.dot(*self._sides(term.without(*both)))))
            else:
                products.append(self._sides(term))
        if products:
            others.append(
                self._cells.dot(*(one[0] if len(one) == 1 else np.hstack(one) for one in zip(*products, strict=True)))
            )
        return sum(others[1:], others[0]) if others else self._cells.everywhere(0.0)

    def _placed(self, term: Term, places: Mapping[Index, Any]) -> Term:
        """A site whose first axis is a side has the rows at hand. Any other array has all of them."""
        whole = {one: Lookup(Data(self._rows[one]), (place,), one.size) for one, place in places.items()}
        user = self._table.user
        # Data of users who were folded in comes with the inputs.
        given = {
            one: Data(self._sites[f"user_{one.name}"].astype(one.values.dtype))
            for one in self._table.of_users
            if f"user_{one.name}" in self._sites
        }

        def placed(atom: Atom) -> Atom:
            if isinstance(atom.source, Call):
                inner = tuple(tuple(self._placed(one, places) for one in poly) for poly in atom.arguments)
                return atom._replace(source=Call(atom.source.name, inner))
            changes: dict[Any, Any] = dict(whole)
            if isinstance(atom.source, Statistic) and atom.subscripts and self._table.side_of((atom.variable, 0)):
                (other,) = renamed(Term(1.0, (atom._replace(subscripts=atom.subscripts[1:]),)), changes).atoms
                first = atom.subscripts[0]
                if isinstance(first, Index) and first in places:
                    return other._replace(subscripts=(places[first], *other.subscripts))
            tables = [atom.source, *(one.table for one in lookups_by(user, atom.subscripts) if isinstance(one, Lookup))]
            if user in places and any(one in given for one in tables if isinstance(one, Data)):
                changes |= given | {user: places[user]}
            return renamed(Term(1.0, (atom,)), changes).atoms[0]

        return term._replace(atoms=tuple(map(placed, term.atoms)))

    def _sides(self, term: Term) -> tuple[Floats, Floats]:
        """Shapes (n_users, K) and (n_items, K)."""
        of_user = tuple(atom for atom in term.atoms if self._table.user in indices_of(atom))
        of_item = term.without(*of_user).atoms
        shared = [index for index in indices_of(*of_user) if index in term.summed and index in indices_of(*of_item)]
        found = []
        for (side, rows), atoms, times in zip(
            self._rows.items(), (of_user, of_item), (1.0, term.coefficient), strict=True
        ):
            row = Index(len(rows))
            own = self._placed(Term(times, atoms, term.summed & {*indices_of(*atoms)} - {*shared}), {side: row})
            found.append(
                Sum((own,), (row, *shared)).whole(self._read).reshape(len(rows), prod(one.size for one in shared))
            )
        return found[0], found[1]

    def _cell_by_cell(self, term: Term) -> Any:
        numbers = (np.arange(len(rows), dtype=float) for rows in self._rows.values())
        positions = [
            np.asarray(spread(one))
            for spread, one in zip((self._cells.of_users, self._cells.of_items), numbers, strict=True)
        ]
        positions = list(np.broadcast_arrays(*positions))
        cell = Index(positions[0].size)
        places = {
            side: Lookup(Data(at.ravel().astype(int)), (cell,), side.size)
            for side, at in zip(self._rows, positions, strict=True)
        }
        return Sum((self._placed(term, places),), (cell,)).whole(self._read).reshape(positions[0].shape)


def table_of(traced: Traced, data: Mapping[str, Any]) -> Table | None:
    """The first observed statement whose mean multiplies a latent of its rows by a latent of its columns."""
    for name, statement in traced.statements.items():
        ndim = len(statement.value.shape) if statement.parameters else 0
        if ndim in (1, 2) and all(len(one.shape) <= ndim for one in statement.parameters.values()):
            with suppress(UnreadableError, StraddleError):
                if found := _table(traced, data, name, statement):
                    return found
    return None


def _table(traced: Traced, data: Mapping[str, Any], name: str, statement: Statement) -> Table | None:
    indices = tuple(map(Index, statement.value.shape))
    parameters = {key: tensor.at(indices) for key, tensor in statement.parameters.items()}
    known, value = parameters.pop("known"), statement.value.at(indices)
    arguments = [next((atom.source.name for atom in atoms_in(value) if isinstance(atom.source, Data)), None)]
    ends: list[Any] = list(indices)
    if len(indices) == 1:
        atoms = list(atoms_in(*parameters.values()))
        ends = list(dict.fromkeys(one for atom in atoms for one in lookups_by(indices[0], atom.subscripts)))
        if len(ends) != 2 or indices[0] in ends:
            return None
        ends.sort(key=lambda end: ("item" in str(end.table.name).lower()) - ("user" in str(end.table.name).lower()))
        arguments += [end.table.name for end in ends]
    user, item = (Index(end.size) for end in ends)
    changes = dict(zip(ends, (user, item), strict=True))
    parameters = {key: tuple(renamed(term, changes) for term in poly) for key, poly in parameters.items()}
    atoms = list(atoms_in(*parameters.values()))
    if any(atom.is_a("indicator") for atom in atoms) or not _has_product(parameters["rate"], user, item):
        return None
    family, given = traced.families[name], data.get(arguments[0] or "")
    if not isinstance(given, Counts) or len(known) > 1 + bool(given.unknown.nnz) or ONE[0] not in known:
        counts = _counts(family, value, known, indices, ends)
        given = replace(given, matrix=counts.matrix, unknown=counts.unknown) if isinstance(given, Counts) else counts
    axes = Axes([*traced.readable(), *parameters.values()])
    table = Table(family, user, item, parameters, given, tuple(arguments), axes)
    columns = {one.name: one.values for one in table.of_users if one.name and len(one.shape) == 1}
    return replace(table, counts=replace(given, user_attributes=given.user_attributes.assign(**columns)))


def _has_product(rate: Poly, user: Index, item: Index) -> bool:
    for term in (*rate, *(term for atom in atoms_in(rate) for poly in atom.arguments for term in poly)):
        each = [
            {*indices_in(atom.subscripts)} & {user, item} for atom in term.atoms if isinstance(atom.source, Statistic)
        ]
        if {user} in each and {item} in each:
            return True
    return False


def _counts(family: str, value: Poly, known: Poly, indices: tuple[Index, ...], ends: list[Any]) -> Counts:
    """What is masked is left out. It is listed as unknown where that is a small part of the table."""
    shape = (ends[0].size, ends[1].size)

    def entries(poly: Poly, *more: Poly) -> list[sparse.csr_array]:
        """At the cells where the first is not 0."""
        own, places = stored_cells(poly, indices) or (indices, np.nonzero(Sum(poly, indices).whole()))
        cell = Index(len(places[0]))
        changes = {one: Lookup(Data(at), (cell,), one.size) for one, at in zip(own, places, strict=True)}
        found = [Sum(tuple(renamed(term, changes) for term in one), (cell,)).whole() for one in (poly, *more)]
        kept = found[0] != 0
        at = [positions_of(end, [cell])[kept] for end in substituted(tuple(ends), changes)]
        return [sparse.csr_array((values[kept], tuple(at)), shape) for values in found]

    hidden = subtract(ONE, known)
    is_rated = family == "Normal" and bool(hidden or len(indices) == 1)
    matrix = entries(known, value)[1] if is_rated else entries(multiply(value, known))[0]
    kind: Kind = "binary" if family == "Bernoulli" else "ratings" if is_rated else "counts"
    if (matrix.data < 0).any():  # which no table of counts can hold, so it only says what was observed
        matrix.data[:], kind = 1, "binary"
    counts = replace(Counts.from_sparse(sparse.coo_array(shape)), matrix=matrix, kind=kind)
    is_listed = (
        hidden
        and not is_rated
        and (stored_cells(hidden, indices) or prod(one.size for one in free_in(hidden)) <= 16 * BLOCK)
    )
    return replace(counts, unknown=entries(hidden)[0].astype(bool)) if is_listed else counts
