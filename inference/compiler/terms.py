"""Sums of indexed products, such as Σ_k θ[u,k] β[i,k]: the form that every expression of a program is brought to."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, count, product
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from zipfact.models.core.namespace import Array

# Stands for log 0, so that a weight of 0 cancels it. As a power of two it also cancels itself exactly.
LOG_ZERO = -(2.0**100)
MAX_TERMS = 5_000

# From the clock, so that a cluster's worker makes no index that passes for one of its client's.
_serial = count(time.time_ns()).__next__


class UnreadableError(Exception):
    """An operation that has no place in a sum of products. Its message completes "The program ..."."""


@dataclass(frozen=True)
class Index:
    """It runs over a whole axis. Two are the same only if one is a copy of the other, whatever their sizes."""

    size: int
    number: int = field(default_factory=_serial)
    is_of_nodes: bool = False  # of a quadrature rule, whose length varies


class Shift(NamedTuple):
    """index + offset, which runs over part of an axis."""

    base: Index
    offset: int


class Lookup(NamedTuple):
    """table[subscripts] as a position on an axis of this size, as user[n] is in θ[user[n]]."""

    table: "Data"
    subscripts: "Subscripts"
    size: int


Subscript: TypeAlias = int | Index | Shift | Lookup
Subscripts: TypeAlias = tuple[Subscript, ...]


@dataclass(eq=False)
class Data:
    """A known array, dense or CSR.

    Attributes:
        name: of the program's argument that it is, if any.
        recipe: how it follows from other data: an expression, and the subscripts that stand for its axes.
        opposite: for the condition of a `where`, its negation.
    """

    values: Array
    name: str | None = None
    recipe: "tuple[Poly, tuple[Index, ...]] | None" = None
    opposite: "Data | None" = None
    order: int = field(default_factory=_serial)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def is_sparse(self) -> bool:
        return bool(sparse.issparse(self.values))

    @property
    def entries(self) -> Array:
        """Those that are stored."""
        return self.values.data if self.is_sparse else self.values

    @cached_property
    def is_negative_anywhere(self) -> bool:
        return bool((self.entries < 0).any())

    @cached_property
    def is_missing_anywhere(self) -> bool:
        return bool(np.isnan(self.entries).any())

    @cached_property
    def cells(self) -> "tuple[Data, Data, Data]":
        """A sparse table in long form: rows, columns and values."""
        rows = np.repeat(np.arange(self.shape[0], dtype=np.int32), np.diff(self.values.indptr))
        return Data(rows), Data(self.values.indices), Data(self.values.data)


Support = Literal["real", "positive", "unit", "interval", "simplex", "matrix", "finite"]


@dataclass(frozen=True, eq=False)
class Variable:
    """A latent site. `low` and `high` bound its entries; a finite one takes the whole numbers from 0 to `high`."""

    name: str
    shape: tuple[int, ...]
    support: Support
    low: Array = -np.inf
    high: Array = np.inf
    is_binary: bool = False
    order: int = field(default_factory=_serial)

    @property
    def states(self) -> int:
        return int(self.high) + 1


class Statistic(NamedTuple):
    """A function of a site whose expectation its factor gives. Some have axes after those of the site.

    Entry by entry: value, complement (1 − x), log, log_complement, and inverse (of a matrix). `indicator` adds an axis
    of states, and `pair` two: the previous step's and this one's. `outer` adds the second entry's place in its block.
    `nodes` and `weights` add the axis of a quadrature rule. `log_det` lacks the last two axes.
    """

    variable: Variable
    name: str

    @property
    def order(self) -> int:
        return self.variable.order


@dataclass(frozen=True, eq=False)
class Symbol:
    """An array that is worked out during a sweep, such as the expectation of an auxiliary variable."""

    name: str
    order: int = field(default_factory=_serial)


class Call(NamedTuple):
    """A function that no rule takes apart. "wrap" is the identity, which lets a sum be raised to a power."""

    name: str
    arguments: "tuple[Poly, ...]"

    @property
    def order(self) -> float:
        return np.inf


Source: TypeAlias = Data | Statistic | Symbol | Call


class Atom(NamedTuple):
    source: Source
    subscripts: Subscripts = ()
    power: float = 1.0

    def is_a(self, *names: str) -> bool:
        """Whether it is a statistic or a call with one of these names."""
        return isinstance(self.source, Statistic | Call) and self.source.name in names

    @property
    def variable(self) -> Variable:
        assert isinstance(self.source, Statistic)
        return self.source.variable

    @property
    def name(self) -> str:
        """Of a statistic or a call."""
        assert isinstance(self.source, Statistic | Call)
        return self.source.name

    @property
    def data(self) -> Data:
        assert isinstance(self.source, Data)
        return self.source

    @property
    def arguments(self) -> "tuple[Poly, ...]":
        return self.source.arguments if isinstance(self.source, Call) else ()


class Term(NamedTuple):
    """coefficient × Σ over `summed` of the product of the atoms.

    Attributes:
        spent: sums that its latents do not depend on, whose lengths are in the coefficient. A minibatch shortens them.
    """

    coefficient: float
    atoms: tuple[Atom, ...] = ()
    summed: frozenset[Index] = frozenset()
    spent: frozenset[Index] = frozenset()

    def without(self, *atoms: Atom) -> "Term":
        return self._replace(atoms=tuple(atom for atom in self.atoms if atom not in atoms))


Poly: TypeAlias = tuple[Term, ...]


def constant(value: float) -> Poly:
    return (Term(float(value)),) if value else ()


ONE = constant(1)


def number_in(poly: Poly) -> float | None:
    return None if any(term.atoms for term in poly) else sum(term.coefficient for term in poly)


def of_atom(atom: Atom) -> Poly:
    return normalised(Term(1.0, (atom,)))


def entry(source: Source, shape: tuple[int, ...], subscripts: Subscripts) -> Poly:
    return of_atom(Atom(source, spanning(subscripts, shape)))


def spanning(subscripts: Subscripts, shape: tuple[int, ...]) -> Subscripts:
    """As subscripts of an array of this shape: a plain index wherever the whole axis is run over."""

    def on_axis(one: Subscript, size: int) -> Subscript:
        if isinstance(one, Lookup):
            return one._replace(size=size)
        base, offset = one if isinstance(one, Shift) else (one, 0)
        return base if isinstance(base, int) or (base.size, offset) == (size, 0) else Shift(base, offset)

    return tuple(on_axis(one, size) for one, size in zip(subscripts, shape, strict=True))


def shifted(subscript: Subscript, offset: int) -> Subscript:
    if isinstance(subscript, Lookup):
        return subscript._replace(table=Data(subscript.table.values + offset)) if offset else subscript
    if isinstance(subscript, Shift):
        return Shift(subscript.base, subscript.offset + offset)
    return subscript + offset if isinstance(subscript, int) else Shift(subscript, offset)


def indices_in(subscripts: Iterable[Subscript]) -> Iterator[Index]:
    for one in subscripts:
        if isinstance(one, Lookup):
            yield from indices_in(one.subscripts)
        elif not isinstance(one, int):
            yield one.base if isinstance(one, Shift) else one


def indices_of(*atoms: Atom) -> tuple[Index, ...]:
    """Those that are not summed within a call, in order of appearance."""
    found = (index for atom in atoms for index in (*indices_in(atom.subscripts), *free_in(*atom.arguments)))
    return tuple(dict.fromkeys(found))


def free_in(*polys: Poly) -> tuple[Index, ...]:
    found = (one for poly in polys for term in poly for one in indices_of(*term.atoms) if one not in term.summed)
    return tuple(dict.fromkeys(found))


def atoms_in(*polys: Poly) -> Iterator[Atom]:
    """At any depth."""
    for atom in (atom for poly in polys for term in poly for atom in term.atoms):
        yield atom
        yield from atoms_in(*atom.arguments)


def is_known(*polys: Poly) -> bool:
    return all(isinstance(atom.source, Data | Call) for atom in atoms_in(*polys))


def latents_in(*polys: Poly) -> list[Variable]:
    """Those that still stand as statistics, and not as the nodes of a quadrature rule."""
    atoms = (atom for atom in atoms_in(*polys) if isinstance(atom.source, Statistic) and not atom.is_a("nodes"))
    return list(dict.fromkeys(atom.variable for atom in atoms))


def alone(atom: Atom) -> Poly:
    return (Term(1.0, (atom,)),)


def substituted(subscripts: Subscripts, changes: Mapping[Any, Any], shape: tuple[int, ...] | None = None) -> Subscripts:
    """`changes` maps indices or lookups to subscripts, a lookup's table to another, and (table, "size") to a size."""

    def changed(one: Subscript) -> Subscript:
        if isinstance(one, Shift):
            return shifted(changed(one.base), one.offset)
        if isinstance(one, Lookup) and one not in changes:
            table = changes.get(one.table, one.table)
            inner = substituted(one.subscripts, changes, table.shape)
            size = changes.get((one.table, "size"), one.size)
            return Lookup(table, inner, size) if any(indices_in(inner)) else int(table.values[inner])
        found: Subscript = changes.get(one, one)
        return found

    new = tuple(map(changed, subscripts))
    return new if shape is None else spanning(new, shape)


def renamed(term: Term, changes: Mapping[Any, Any]) -> Term:
    """With other subscripts, data or variables. A summed index gives way to the indices of what replaces it."""

    def changed(atom: Atom) -> Atom:
        source = atom.source
        if isinstance(source, Call):
            return atom._replace(source=Call(source.name, tuple(replaced(one, changes) for one in source.arguments)))
        if isinstance(source, Statistic):
            source = source._replace(variable=changes.get(source.variable, source.variable))
        else:
            source = changes.get(source, source)
        return Atom(source, substituted(atom.subscripts, changes), atom.power)

    summed = frozenset(indices_in(substituted(tuple(term.summed), changes)))
    spent = {one: new if isinstance(new := changes.get(one), Index) else one for one in term.spent}
    share = prod(new.size / old.size for old, new in spent.items())
    return Term(term.coefficient * share, tuple(map(changed, term.atoms)), summed, frozenset(spent.values()))


def replaced(poly: Poly, changes: Mapping[Any, Any]) -> Poly:
    return add(*(normalised(renamed(term, changes)) for term in poly))


def mapped(poly: Poly, change: Callable[[Atom], Poly]) -> Poly:
    """With each atom replaced by an expression in the same indices."""
    products = (multiply(*map(change, one.atoms), (Term(one.coefficient, spent=one.spent),)) for one in poly)
    return add(*(summed_over(changed, one.summed) for changed, one in zip(products, poly, strict=True)))


def signature(term: Term, names: Mapping[Index, Hashable] = {}) -> Hashable:
    """Equal for terms that differ only in their coefficient and in the names of their summed indices."""
    bound = [index for index in indices_of(*term.atoms) if index in term.summed]
    names = {**names, **{index: (len(names) + at, index.size) for at, index in enumerate(bound)}}

    def of_subscript(one: Subscript) -> Hashable:
        if isinstance(one, Lookup):
            return one.table, *map(of_subscript, one.subscripts)
        if isinstance(one, Shift):
            return "+", of_subscript(one.base), one.offset
        return one if isinstance(one, int) else names.get(one, one)

    def of_source(source: Source) -> Hashable:
        if not isinstance(source, Call):
            return source
        sums = (frozenset((one.coefficient, signature(one, names)) for one in poly) for poly in source.arguments)
        return source.name, tuple(sums)

    return frozenset((of_source(one.source), tuple(map(of_subscript, one.subscripts)), one.power) for one in term.atoms)


def atom_signature(atom: Atom) -> Hashable:
    return signature(Term(1.0, (atom._replace(power=1.0),)))


def add(*polys: Poly) -> Poly:
    merged: dict[Hashable, Term] = {}
    for term in (term for poly in polys for term in poly):
        key = signature(term), tuple(sorted(index.size for index in term.spent))
        if (earlier := merged.pop(key, None)) is None:
            merged[key] = term
        elif abs(total := earlier.coefficient + term.coefficient) > 1e-14 * abs(term.coefficient):
            merged[key] = earlier._replace(coefficient=total)
    return tuple(merged.values())


def scaled(poly: Poly, times: float) -> Poly:
    return tuple(term._replace(coefficient=term.coefficient * times) for term in poly) if times else ()


def subtract(first: Poly, second: Poly) -> Poly:
    return add(first, scaled(second, -1))


def multiply(*polys: Poly) -> Poly:
    def times(left: Term, right: Term) -> Poly:
        if shared := right.summed & {*left.summed, *indices_of(*left.atoms)}:
            right = renamed(right, {index: replace(index, number=_serial()) for index in shared})
        if shared := left.summed & {*indices_of(*right.atoms)}:
            left = renamed(left, {index: replace(index, number=_serial()) for index in shared})
        atoms, summed = left.atoms + right.atoms, left.summed | right.summed
        return normalised(Term(left.coefficient * right.coefficient, atoms, summed, left.spent | right.spent))

    result = ONE
    for poly in polys:
        if len(result) * len(poly) > MAX_TERMS:
            raise UnreadableError(f"multiplies out to more than {MAX_TERMS:,} terms (use arrays in place of loops)")
        result = add(*(times(left, right) for left, right in product(result, poly)))
    return result


def summed_over(poly: Poly, indices: Iterable[Index]) -> Poly:
    indices = frozenset(indices)
    return add(*(normalised(term._replace(summed=term.summed | indices)) for term in poly))


def same_state(term: Term, state: Subscript, other: Subscript, states: int) -> Poly:
    """The term where an indicator's `state` is `other`, and 0 elsewhere."""
    if state == other:
        return normalised(term)
    if state in term.summed:
        return normalised(renamed(term._replace(summed=term.summed - {state}), {state: other}))
    if other in term.summed:
        return same_state(term, other, state, states)
    return normalised(term._replace(atoms=(*term.atoms, Atom(Data(np.eye(states)), (state, other)))))


def normalised(term: Term) -> Poly:
    """Like atoms are merged, single numbers join the coefficient, and sums that come to 1 are gone."""
    coefficient, merged = term.coefficient, dict[Hashable, Atom]()
    for atom in term.atoms:
        if isinstance(atom.source, Data) and not atom.source.name and not any(indices_in(atom.subscripts)):
            coefficient *= float(atom.source.values[atom.subscripts]) ** atom.power
            continue
        earlier = merged.get(key := atom_signature(atom))
        is_flag = atom.is_a("indicator") or (isinstance(atom.source, Data) and atom.source.values.dtype == bool)
        power = 1.0 if is_flag else atom.power + (earlier.power if earlier else 0)
        is_whole = abs(power - round(power)) < 1e-14 * abs(atom.power)
        merged[key] = atom._replace(power=float(round(power)) if is_whole else power)
    atoms = sorted((atom for atom in merged.values() if atom.power), key=lambda atom: atom.source.order)
    unused = term.summed - {*indices_of(*atoms)}
    spent = frozenset() if is_known((Term(1.0, tuple(atoms)),)) else term.spent | unused
    term = Term(coefficient * prod(index.size for index in unused), tuple(atoms), term.summed - unused, spent)
    if not term.coefficient:
        return ()
    for first, second in combinations((atom for atom in atoms if atom.is_a("indicator")), 2):
        if first.source == second.source and first.subscripts[:-1] == second.subscripts[:-1]:
            return same_state(term.without(second), second.subscripts[-1], first.subscripts[-1], first.variable.states)
    for atom in atoms:
        rest = term.without(atom)
        if atom.is_a("wrap") and atom.power == 1:
            return summed_over(multiply((rest._replace(summed=frozenset()),), *atom.arguments), term.summed)
        if atom.power == 1 and (atom.is_a("indicator") or (atom.is_a("value") and atom.variable.support == "simplex")):
            last = atom.subscripts[-1]
            if last in term.summed and last not in (*indices_of(*rest.atoms), *indices_in(atom.subscripts[:-1])):
                return normalised(rest._replace(summed=term.summed - {last}))
    return (term,)
