"""The products of a factorization as a matrix for each side, such as the users or the items, with a column for each."""

from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from zipfact.inference.compiler.contraction import Sum
from zipfact.inference.compiler.expectations import Expectations, Messages, Natural, Request
from zipfact.inference.compiler.joint import statistics_in
from zipfact.inference.compiler.terms import (
    Atom,
    Index,
    Poly,
    Source,
    Statistic,
    Symbol,
    Term,
    indices_of,
    renamed,
    signature,
)
from zipfact.inference.kernels.broadcasts import sum_of_products
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.namespace import Array


class Group(NamedTuple):
    """A sum of products, which has a column for each value of the indices."""

    terms: Poly
    indices: tuple[Index, ...]

    @property
    def width(self) -> int:
        return prod(index.size for index in self.indices)


class Columns:
    """Some groups over the same rows, side by side, and what the counts that fall to them say to their sites."""

    def __init__(self, row: Index, groups: Iterable[Group], kernels: Kernels) -> None:
        self._kernels, self._groups, self._spans = kernels, list[dict[Symbol, Sum]](), list[slice]()
        self.shape, self._inputs, terms = (row.size, 0), list[Atom](), list[Term]()
        for group in groups:
            out, sums = (row, *group.indices), {}
            for term in group.terms:
                geometric = Term(term.coefficient, tuple(_as_logarithm(atom, "exp_") for atom in term.atoms))
                sums[symbol := Symbol("split")] = Sum((geometric,), out, kernels=kernels)
                self._inputs += statistics_in(geometric)
                logs = [_as_logarithm(atom) for atom in term.atoms if isinstance(atom.source, Statistic)]
                terms += [Term(one.power, (one._replace(power=1.0), Atom(symbol, out)), frozenset(out)) for one in logs]
            self._groups.append(sums)
            self._spans.append(slice(self.shape[1], self.shape[1] + group.width))
            self.shape = row.size, self._spans[-1].stop
        self._messages = Messages(tuple(terms), {}, kernels)
        self.sites = self._messages.sites

    def __call__(self, read: Expectations) -> Array:
        """Σ exp E[log product] in each group, shape (n_rows, n_columns)."""
        inputs = [read(atom.source, atom.power) for atom in self._inputs]
        return read.remembered(self, inputs, lambda: self._made(read))

    def _made(self, read: Expectations) -> Array:
        if [len(group) for group in self._groups] == [1]:
            (only,) = self._groups[0].values()
            return only.whole(read).reshape(self.shape)
        out = self._kernels.empty(self.shape)
        for group, span in zip(self._groups, self._spans, strict=True):
            products = [product for one in group.values() for product in one.products(read)]
            sum_of_products(self._kernels, products, _shaped(out[:, span], group))
        return out

    def shared_out(self, counts: Array, columns: Array, read: Expectations) -> dict[Source, Array]:
        """The columns' counts as those of each product."""
        found: dict[Source, Array] = {}
        for group, span in zip(self._groups, self._spans, strict=True):
            own = _shaped(counts[:, span], group)
            if len(group) == 1:
                found |= dict.fromkeys(group, own)
                continue
            each = own / np.maximum(_shaped(columns[:, span], group), np.finfo(own.dtype).tiny)
            for symbol, one in group.items():
                found[symbol] = sum_of_products(self._kernels, [(each, *product) for product in one.products(read)])
        return found

    def add_to(self, natural: Natural, request: Request, read: Expectations, counts: dict[Source, Array]) -> None:
        read.symbols |= counts
        self._messages.add_to(natural, request, read)
        read.symbols.clear()


def _shaped(columns: Array, group: dict[Symbol, Sum]) -> Array:
    """A view with an axis for each index."""
    return columns.reshape(next(iter(group.values())).shape, copy=False)


def _as_logarithm(atom: Atom, prefix: str = "") -> Atom:
    if not isinstance(atom.source, Statistic):
        return atom
    return atom._replace(source=Statistic(atom.variable, prefix + ("log" if atom.is_a("value") else "log_complement")))


def by_side(terms: Sequence[Group], rows: Sequence[Index]) -> list[list[Group]]:
    """Each product as its factor on each side. The last side has whatever is on none."""
    parts = []
    for (term,), indices in terms:
        own = [Term(1.0, tuple(atom for atom in term.atoms if row in indices_of(atom))) for row in rows[:-1]]
        rest = term.without(*(atom for one in own for atom in one.atoms))
        parts.append([Group((one,), indices) for one in (*own, rest)])
    return parts


def merged(parts: list[list[Group]]) -> list[list[Group]]:
    """Products that differ on one side alone share their columns: θ β + θ ε is θ (β + ε)."""
    for side in range(len(parts[0])):
        found: dict[Hashable, list[Group]] = {}
        for part in parts:
            key = tuple(_signature(group) for at, group in enumerate(part) if at != side)
            if (first := found.setdefault(key, part)) is not part:
                changes = dict(zip(part[side].indices, first[side].indices, strict=True))
                terms = *first[side].terms, *(renamed(term, changes) for term in part[side].terms)
                first[side] = Group(terms, first[side].indices)
        parts = list(found.values())
    return parts


def _signature(group: Group) -> Hashable:
    names = {index: (at, index.size) for at, index in enumerate(group.indices)}
    each = ((term.coefficient, signature(term._replace(summed=frozenset()), names)) for term in group.terms)
    return tuple(names.values()), tuple(each)
