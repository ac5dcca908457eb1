"""Which axes of a program's arrays are the same, found from how they are indexed and never from their sizes."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from zipfact.inference.compiler.joint import Auxiliary, Joint
from zipfact.inference.compiler.terms import (
    Atom,
    Data,
    Index,
    Lookup,
    Poly,
    Shift,
    Statistic,
    Subscript,
    Term,
    Variable,
    atoms_in,
    indices_in,
    renamed,
)
from zipfact.models.core.namespace import Array

Axis = Hashable
# In place of the number of a site's axis: that of its states or nodes, and the second of an outer product.
STATES, _BLOCK = "states", "block"


class Axes:
    """`of` takes an index, (an array, the number of an axis), or (a lookup's table, "range")."""

    def __init__(self, polys: Iterable[Poly]) -> None:
        self._sets, self._cut = DisjointSet(), list[Hashable]()
        self.tables: dict[Data, None] = {}
        for atom in atoms_in(*polys):
            source = atom.source
            for number, subscript in enumerate(atom.subscripts):
                if isinstance(source, Statistic):
                    is_own = number < len(source.variable.shape)
                    self._join(
                        subscript, (source.variable, number if is_own else _BLOCK if source.name == "outer" else STATES)
                    )
                elif isinstance(source, Data):
                    self._join(subscript, (source, number))

    @classmethod
    def of_joint(cls, joint: Joint, *more: Poly) -> "Axes":
        axes = cls([tuple(term for _, term in joint.every_term()), *more])
        for variable in joint.variables:
            if variable.support == "real" and variable.name in joint.block_axes:
                axes._merge((variable, joint.block_axes[variable.name]), (variable, _BLOCK))
        return axes

    def _merge(self, first: Hashable, second: Hashable) -> None:
        self._sets.add(first)
        self._sets.add(second)
        self._sets.merge(first, second)

    def _join(self, subscript: Subscript, place: Hashable) -> None:
        if isinstance(subscript, Lookup):
            self.tables[subscript.table] = None
            self._merge((subscript.table, "range"), place)
            for number, inner in enumerate(subscript.subscripts):
                self._join(inner, (subscript.table, number))
        elif isinstance(subscript, Index):
            self._merge(subscript, place)
        else:
            self._cut += [place, subscript.base] if isinstance(subscript, Shift) else [place]

    def of(self, member: Hashable) -> Axis:
        self._sets.add(member)
        found: Axis = self._sets[member]
        return found

    def of_subscript(self, subscript: Subscript) -> Axis:
        return self.of((subscript.table, "range") if isinstance(subscript, Lookup) else subscript)

    def of_extra(self, atom: Atom) -> Axis:
        """The axis that a statistic has after those of its site."""
        return self.of((atom.variable, _BLOCK if atom.is_a("outer") else STATES))

    def of_site(self, variable: Variable) -> list[Axis]:
        return [self.of((variable, number)) for number in range(len(variable.shape))]

    def is_cut(self, axis: Axis) -> bool:
        """Whether some term takes a slice of it, or a single entry."""
        return any(self.of(member) == axis for member in self._cut)


class Rows:
    """An axis whose rows are independent given the sites that lack it, so that some of them make a smaller problem.

    Attributes:
        own: for each site that has the axis, or one that hangs from it as a user's pairs do, that axis's number.
        shared: the terms that belong to no row.
    """

    def __init__(self, joint: Joint, axes: Axes, axis: Axis) -> None:
        """Raises ValueError if the rows are not independent."""
        self._joint, self._axes, self._axis = joint, axes, axis
        self._through: dict[Axis, Data] = {}
        while found := [one for one in axes.tables if self._has((one, "range")) and one not in self._through.values()]:
            _require(len(found[0].shape) == 1 and not self._has((found[0], 0)))
            self._through[axes.of((found[0], 0))] = found[0]
        _require(not any(map(axes.is_cut, [axis, *self._through])))
        self.own: dict[str, int] = {}
        for variable in joint.variables:
            numbers = [number for number in range(len(variable.shape)) if self._has((variable, number))]
            whole = len(variable.shape) - {"simplex": 1, "matrix": 2}.get(variable.support, 0)
            _require(
                not numbers or (len(numbers) == 1 and numbers[0] < whole and np.ndim(variable.low + variable.high) == 0)
            )
            if numbers:
                self.own[variable.name] = numbers[0]
        self._terms = {name: tuple(filter(self._is_anchored, poly)) for name, poly in joint.terms.items()}
        self._auxiliaries = tuple(filter(self._is_of_rows, joint.auxiliaries))
        terms = {name: tuple(one for one in poly if not self._is_anchored(one)) for name, poly in joint.terms.items()}
        others = tuple(one for one in joint.auxiliaries if one not in self._auxiliaries)
        self.shared = replace(joint, terms=terms, auxiliaries=others)

    def _has(self, member: Hashable) -> bool:
        return (axis := self._axes.of(member)) == self._axis or axis in self._through

    def _anchors(self, *polys: Poly) -> set[Index]:
        atoms = list(atoms_in(*polys))
        _require(not any(atom.source in self._through.values() for atom in atoms if isinstance(atom.source, Data)))
        found = {index for atom in atoms for index in indices_in(atom.subscripts) if self._has(index)}
        _require(len(found) <= 1)
        return found

    def _is_anchored(self, term: Term) -> bool:
        found = self._anchors((term,)) | {*filter(self._has, term.spent)}
        _require(len(found) <= 1 and found <= term.summed | term.spent)
        return bool(found)

    def _is_of_rows(self, auxiliary: Auxiliary) -> bool:
        found = self._anchors(auxiliary.weight, *(part.score for part in auxiliary.parts))
        _require(found <= {*auxiliary.indices})
        return bool(found)

    def restricted(self, rows: Array) -> tuple[Joint, dict[str, Array]]:
        """The terms of these rows, which are in order; and the places that they have in each of `own`."""
        axes, kept = self._axes, {self._axis: rows}
        for axis, table in self._through.items():
            kept[axis] = np.flatnonzero(np.isin(table.values, kept[axes.of((table, "range"))]))
        changes: dict[Any, Any] = {}
        places = {}
        for variable in self._joint.variables:
            if (number := self.own.get(variable.name)) is not None:
                places[variable.name] = taken = kept[axes.of((variable, number))]
                changes[variable] = replace(
                    variable, shape=(*variable.shape[:number], len(taken), *variable.shape[number + 1 :])
                )
        part = replace(self._joint, terms=self._terms, auxiliaries=self._auxiliaries)
        atoms = list(
            atoms_in(tuple(term for _, term in part.every_term()), *(one.argument for one in part.auxiliaries))
        )
        indices = {index for atom in atoms for index in indices_in(atom.subscripts)}
        for index in filter(self._has, indices.union(*(term.spent for term in part.plain))):
            changes[index] = Index(len(kept[axes.of(index)]))
        for data in {*axes.tables, *(atom.source for atom in atoms if isinstance(atom.source, Data))}:
            values = data.values
            for number in (number for number in range(values.ndim) if self._has((data, number))):
                values = values[(slice(None),) * number + (kept[axes.of((data, number))],)]
            if data in self._through.values():
                onto = kept[axes.of((data, "range"))]
                values, changes[data, "size"] = np.searchsorted(onto, values), len(onto)
            if values is not data.values:
                changes[data] = Data(values, data.name)
        terms = {name: tuple(renamed(term, changes) for term in poly) for name, poly in part.terms.items()}
        auxiliaries = tuple(
            one.renamed(changes, tuple(changes.get(i, i) for i in one.indices)) for one in part.auxiliaries
        )
        variables = tuple(changes.get(variable, variable) for variable in part.variables)
        return Joint(variables, terms, auxiliaries, part.block_axes), places


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("the rows of this axis are not independent")
