"""The split of counts over the terms of a factorization, lowered to the allocation kernel."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from zipfact.inference.compiler.contraction import Sum, in_order, log_expm1, lookups_by, positions_of
from zipfact.inference.compiler.expectations import Expectations, Messages, Natural, Request
from zipfact.inference.compiler.joint import Auxiliary
from zipfact.inference.compiler.terms import Atom, Data, Index, Statistic, Symbol, Term, indices_of, is_known, renamed
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels
from zipfact.inference.kernels.tiles import tiled
from zipfact.models.core.namespace import Array

_MAX_CELL_TERMS = 16  # that belong to a cell and to neither side, since they are held for every pair
_TINY = 1e-300


class _Columns:
    """Some products over the same rows, side by side, and what the counts that fall to them say to their sites."""

    def __init__(self, row: Index, products: Iterable[tuple[Term, tuple[Index, ...]]], kernels: Kernels) -> None:
        self._sums, self._symbols, terms = list[Sum](), list[Symbol](), list[Term]()
        for term, indices in products:
            out, symbol = (row, *indices), Symbol("split")
            geometric = Term(term.coefficient, tuple(_as_logarithm(atom, "exp_") for atom in term.atoms))
            self._sums.append(Sum((geometric,), out, kernels=kernels))
            self._symbols.append(symbol)
            logs = [_as_logarithm(atom) for atom in term.atoms if isinstance(atom.source, Statistic)]
            terms += [Term(one.power, (one._replace(power=1.0), Atom(symbol, out)), frozenset(out)) for one in logs]
        self._messages, self.widths = Messages(tuple(terms), {}, kernels), [prod(one.shape[1:]) for one in self._sums]
        self.sites, self._kernels = self._messages.sites, kernels

    def __call__(self, read: Expectations) -> Array:
        """exp E[log product], shape (n_rows, n_columns)."""
        parts = [one.whole(read).reshape(one.shape[0], n) for one, n in zip(self._sums, self.widths, strict=True)]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, 1, self._kernels.empty((len(parts[0]), sum(self.widths))))

    def add_to(self, natural: Natural, request: Request, read: Expectations, counts: Array) -> None:
        parts = np.split(counts, np.cumsum(self.widths)[:-1], axis=1)
        read.symbols |= {
            key: part.reshape(one.shape) for key, part, one in zip(self._symbols, parts, self._sums, strict=True)
        }
        self._messages.add_to(natural, request, read)
        read.symbols.clear()


def _as_logarithm(atom: Atom, prefix: str = "") -> Atom:
    if not isinstance(atom.source, Statistic):
        return atom
    return atom._replace(source=Statistic(atom.variable, prefix + ("log" if atom.is_a("value") else "log_complement")))


class Split:
    """Its terms are each a row's factor times a column's, but for a few such as a covariate of the cell."""

    outside: set[str] = frozenset()  # type: ignore[assignment]

    @classmethod
    def of(cls, auxiliary: Auxiliary, kernels: Kernels) -> "Split | None":
        atoms = [atom for term in auxiliary.argument for atom in term.atoms]
        if auxiliary.kind not in ("split", "positive") or len(auxiliary.indices) != 1 or not is_known(auxiliary.weight):
            return None
        if not all(isinstance(atom.source, Data) or atom.is_a("value", "complement") for atom in atoms):
            return None
        (cell,), widths = auxiliary.indices, [prod(one.size for one in part.indices) for part in auxiliary.parts]
        reach = [[lookups_by(cell, atom.subscripts) for atom in term.atoms] for term in auxiliary.argument]
        ends: list[Any] = []
        is_factored = [False] * len(reach)
        for number in np.argsort(np.negative(widths), kind="stable"):
            more = list(dict.fromkeys([*ends, *(one for found in reach[number] for one in found)]))
            if all(len(found) < 2 for found in reach[number]) and (
                len(more) < 2 or (len(more) == 2 and cell not in more)
            ):
                ends, is_factored[number] = more, True
        left = sum(width for width, is_in in zip(widths, is_factored, strict=True) if not is_in)
        if not ends or left > _MAX_CELL_TERMS * (auxiliary.kind == "split"):
            return None
        split = cls(auxiliary, ends, is_factored, kernels)
        # A site on both sides needs one draw's sums by rows and by columns, and the kernel draws afresh for each.
        if isinstance(kernels, DrawingKernels) and split._sides[0].sites & split._sides[1].sites:
            return None
        return None if auxiliary.kind == "positive" and (split._pairs[0].values != 1).any() else split

    def __init__(self, auxiliary: Auxiliary, ends: list[Any], is_factored: list[bool], kernels: Kernels) -> None:
        self._kernels, self._count = kernels, Count.VALUE if auxiliary.kind == "split" else Count.POSITIVE
        (cell,), rows = auxiliary.indices, [*(Index(end.size) for end in ends), Index(1)][:2]
        products: list[list[tuple[Term, tuple[Index, ...]]]] = [[], [], []]
        for term, part, is_in in zip(auxiliary.argument, auxiliary.parts, is_factored, strict=True):
            if is_in:
                whole = renamed(term, dict(zip(ends, rows, strict=False)))
                own = tuple(atom for atom in whole.atoms if rows[0] in indices_of(atom))
                products[0].append((Term(1.0, own), part.indices))
                products[1].append((whole.without(*own), part.indices))
            else:
                products[2].append((term, part.indices))
        self._sides = [_Columns(row, own, kernels) for row, own in zip((*rows, cell), products, strict=True)]
        self.inside = {site for side in self._sides for site in side.sites}
        places = [*(positions_of(end, (cell,)) for end in ends), np.zeros(cell.size, int)][:2]
        self._counts = Sum(auxiliary.weight, (cell,)).whole()
        if products[2]:
            # Only some of each count is the factors' to split, so the pairs keep their places, to be given new values.
            self._orders: list[Any] = [np.argsort(one, kind="stable") for one in places]
            self._pairs = [
                in_order(places[side], places[1 - side], self._orders[side], (rows[side].size, rows[1 - side].size))
                for side in (0, 1)
            ]
            self._unsorting: Any = np.argsort(self._orders[0])
            if (np.diff(places[0]) >= 0).all():  # as a sparse table's cells are
                self._orders[0] = self._unsorting = slice(None)
        else:
            table = sparse.csr_array((self._counts, tuple(places)), (rows[0].size, rows[1].size))
            table.eliminate_zeros()
            row_bytes, self._orders, self._counts = sum(self._sides[0].widths) * kernels.dtype.itemsize, [], None
            self._pairs = [tiled(Pairs.of(one, kernels.dtype), row_bytes) for one in (table, table.T.tocsr())]
        self.release()

    def release(self) -> None:
        self._held: dict[int, Array] = {}

    def _rates(self, factors: tuple[Array, Array], read: Expectations) -> tuple[Array, Array]:
        """Of each pair: the factors' rate, shape (n_pairs,), and the cell's own terms, shape (n_pairs, n_terms)."""
        return self._kernels.rates(self._pairs[0], *factors)[self._unsorting] + _TINY, self._sides[2](read)

    def _hold(self, sides: list[int], state: Expectations) -> None:
        kernels, pairs, self._held = self._kernels, list(self._pairs), {}
        factors = self._sides[0](state), self._sides[1](state)
        if self._orders:
            rate, own = self._rates(factors, state)
            whole = rate + kernels.row_totals(own)
            if isinstance(kernels, DrawingKernels):
                parts = kernels.rng.multinomial(self._counts.astype(int), np.column_stack([rate, own]) / whole[:, None])
                of_factors, of_cell = parts[:, 0], parts[:, 1:]
            else:
                each = np.divide(self._counts, whole, out=whole)
                of_factors, of_cell = rate * each, own * each[:, None]
            self._held[2] = kernels.cast(of_cell)
            for side in {0, 1} & {*sides}:
                pairs[side] = replace(pairs[side], values=kernels.cast(of_factors)[self._orders[side]])
        for side in sorted({0, 1} & {*sides}):
            self._held[side] = self._kernels.allocate(pairs[side], factors[side], factors[1 - side], self._count)

    def add_to(self, natural: Natural, request: Request, read: Expectations, state: Expectations) -> None:
        if request.is_on_nodes or request.partner:
            return
        sides = [number for number, side in enumerate(self._sides) if request.site in side.sites]
        if not self._held.keys() >= {*sides}:
            self._hold(sides, state)
        for side in sides:
            self._sides[side].add_to(natural, request, read, self._held[side])

    def bound(self, read: Expectations) -> float:
        kernels, pairs, factors = self._kernels, self._pairs[0], (self._sides[0](read), self._sides[1](read))
        if self._orders:
            rate, own = self._rates(factors, read)
            return float(self._counts @ np.log(rate + kernels.row_totals(own)))
        if self._count == Count.VALUE:
            return float(kernels.count_terms(pairs, *factors) + pairs.tally.log_factorials)
        return float(kernels.sum_terms(pairs, *factors, lambda _, rates: log_expm1(rates.astype(float) + _TINY)))
