"""The split of counts over the terms of a factorization, lowered to the allocation kernels."""

from abc import ABC, abstractmethod
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from zipfact.inference.compiler.columns import Columns, Group, by_side, merged
from zipfact.inference.compiler.contraction import Sum, log_expm1, lookups_by, positions_of
from zipfact.inference.compiler.expectations import Expectations, Natural, Request
from zipfact.inference.compiler.joint import Auxiliary
from zipfact.inference.compiler.terms import (
    Data,
    Index,
    Lookup,
    Source,
    Statistic,
    Term,
    indices_of,
    is_known,
    renamed,
)
from zipfact.inference.kernels import multiway
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count, Kernels
from zipfact.inference.kernels.tiles import tiled
from zipfact.models.core.namespace import Array

_MAX_CELL_TERMS = 16  # that belong to a cell and to no side, since they are held for every cell
_TINY = 1e-300


def split_of(auxiliary: Auxiliary, kernels: Kernels) -> "Split | None":
    """None if the kernels cannot take it."""
    atoms = [atom for term in auxiliary.argument for atom in term.atoms]
    if auxiliary.kind not in ("split", "positive") or len(auxiliary.indices) != 1 or not is_known(auxiliary.weight):
        return None
    if not all(isinstance(atom.source, Data) or atom.is_a("value", "complement") for atom in atoms):
        return None
    is_drawn, is_plain = isinstance(kernels, DrawingKernels), auxiliary.kind == "split"
    ends, factored, loose = _sorted_out(auxiliary, many_ways=is_plain and not is_drawn)
    if not ends or sum(group.width for group in loose) > _MAX_CELL_TERMS * is_plain:
        return None
    (cell,), counts = auxiliary.indices, Sum(auxiliary.weight, auxiliary.indices).whole()
    # The users, who are usually in order, go first, so that a site of no side is on the items', in whose phase it is.
    ends.sort(key=lambda end: bool((np.diff(positions_of(end, (cell,))) < 0).any()))
    rows, places = [Index(end.size) for end in ends], [positions_of(end, (cell,)) for end in ends]
    if len(ends) == 1:
        rows, places = [*rows, Index(1)], [*places, np.zeros(cell.size, int)]
    changes = dict(zip(ends, rows, strict=False))
    parts = by_side([Group((renamed(term, changes),), indices) for (term,), indices in factored], rows)
    parts = parts if is_drawn else merged(parts)  # whose counts would need a second draw
    sides = [Columns(row, [part[side] for part in parts], kernels) for side, row in enumerate(rows)]
    # A site on both sides needs one draw's sums by rows and by columns, and the kernel draws afresh for each.
    if is_drawn and sides[0].sites & sides[1].sites:
        return None
    if loose or len(sides) > 2:
        return _OverCells(sides, places, counts, kernels, cell, loose, ends)
    table = sparse.csr_array((counts, tuple(places)), (rows[0].size, rows[1].size))
    table.eliminate_zeros()
    if not is_plain and (table.data != 1).any():
        return None
    return _OverPairs(sides, table, Count.VALUE if is_plain else Count.POSITIVE, kernels)


def _sorted_out(auxiliary: Auxiliary, many_ways: bool) -> tuple[list[Any], list[Group], list[Group]]:
    """The lookups that stand for sides, the terms that are products over those, and the loose terms of a cell."""
    (cell,), ends = auxiliary.indices, list[Any]()
    groups = [Group((term,), part.indices) for term, part in zip(auxiliary.argument, auxiliary.parts, strict=True)]
    factored, loose = list[Group](), list[Group]()
    for group in sorted(groups, key=lambda group: -group.width):
        reach = [lookups_by(cell, atom.subscripts) for atom in group.terms[0].atoms]
        more = list(dict.fromkeys([*ends, *chain(*reach)]))
        # A third side costs a pass over all the columns, so a narrow term stays loose.
        is_wide = not ends or sum(one.width for one in (group, *loose)) > _MAX_CELL_TERMS
        is_within = len(more) <= max(2, len(ends)) or (many_ways and is_wide)
        if is_within and all(len(found) < 2 for found in reach) and (len(more) < 2 or cell not in more):
            ends = more
            factored.append(group)
        else:
            loose.append(group)
    return ends, factored, loose


class Split(ABC):
    """Its terms are each a product with a factor for each side, as users and items are."""

    outside: set[str] = frozenset()  # type: ignore[assignment]

    def __init__(self, sides: list[Columns], kernels: Kernels) -> None:
        self._sides, self._kernels = sides, kernels
        self.inside = {site for side in sides for site in side.sites}
        self.release()

    @abstractmethod
    def _allocated(self, sides: list[int], columns: list[Array], site: str) -> dict[int, Array]:
        """The counts that fall to the columns of at least these sides, for this site."""

    @abstractmethod
    def bound(self, read: Expectations) -> float: ...

    def release(self) -> None:
        self._given: tuple[Expectations, list[Array]] | None = None
        self._held: dict[int, dict[Source, Array]] = {}

    def add_to(self, natural: Natural, request: Request, read: Expectations, state: Expectations) -> None:
        if request.is_on_nodes or request.partner:
            return
        sides = [number for number, side in enumerate(self._sides) if request.site in side.sites]
        if not self._held.keys() >= {*sides}:
            if isinstance(self._kernels, DrawingKernels):  # a new draw must be given the newest sites
                self.release()
            self._given = given, columns = self._given or (state.copy(), [side(state) for side in self._sides])
            wanted = [side for side in sides if side not in self._held]
            for side, counts in self._allocated(wanted, columns, request.site).items():
                self._held[side] = self._sides[side].shared_out(counts, columns[side], given)
        for side in sides:
            self._sides[side].add_to(natural, request, read, self._held[side])


class _OverPairs(Split):
    """Two sides and nothing else, which the zoo's kernels take."""

    def __init__(self, sides: list[Columns], table: sparse.csr_array, count: Count, kernels: Kernels) -> None:
        super().__init__(sides, kernels)
        row_bytes, self._count = sides[0].shape[1] * kernels.dtype.itemsize, count
        self._pairs = [tiled(Pairs.of(one, kernels.dtype), row_bytes) for one in (table, table.T.tocsr())]

    def _allocated(self, sides: list[int], columns: list[Array], site: str) -> dict[int, Array]:
        allocate = self._kernels.allocate
        return {side: allocate(self._pairs[side], columns[side], columns[1 - side], self._count) for side in sides}

    def bound(self, read: Expectations) -> float:
        kernels, pairs, columns = self._kernels, self._pairs[0], (self._sides[0](read), self._sides[1](read))
        if self._count == Count.VALUE:
            return float(kernels.count_terms(pairs, *columns) + pairs.tally.log_factorials)
        return float(kernels.sum_terms(pairs, *columns, lambda _, rates: log_expm1(rates.astype(float) + _TINY)))


class _OverCells(Split):
    """More sides than two, or loose terms such as a covariate of the cell. Those come last, as if they were a side."""

    def __init__(
        self,
        sides: list[Columns],
        places: list[Array],
        counts: Array,
        kernels: Kernels,
        cell: Index,
        loose: list[Group],
        ends: list[Any],
    ) -> None:
        # A sparse covariate is 0 in most cells. The others come first, and only they have the loose terms.
        has_terms, sizes = np.zeros(cell.size, bool), [side.shape[0] for side in sides]
        for (term,), _ in loose:
            known = (atom for atom in term.atoms if isinstance(atom.source, Data) and indices_of(atom) == (cell,))
            has_terms |= Sum((Term(1.0, tuple(known)),), (cell,)).whole() != 0
        marked, plain = (np.flatnonzero(flags & (counts != 0)) for flags in (has_terms, ~has_terms))
        order, some = np.concatenate([marked, plain]), Index(len(marked))
        places, counts = [one[order] for one in places], kernels.cast(counts[order])
        self._cells = [multiway.Cells.along(side, places, sizes, some.size) for side in range(len(sides))]
        self._counts = [counts[cells.order] for cells in self._cells]
        atoms = [atom for (term,), _ in loose for atom in term.atoms]
        lookups: list[Any] = [cell, *(one for atom in atoms for one in lookups_by(cell, atom.subscripts))]
        changes = {
            end: Lookup(Data(positions_of(end, (cell,))[marked].astype(np.intp)), (some,), end.size) for end in lookups
        }
        groups = [Group((renamed(term, changes),), indices) for (term,), indices in loose]
        super().__init__([*sides, Columns(some, groups, kernels)], kernels)
        # Any side's pass can serve the loose terms too, so a site waits for the one that its phase is likely to make.
        self._passes = {
            atom.variable.name: 0 if ends[0] in atom.subscripts else len(sides) - 1
            for atom in atoms
            if isinstance(atom.source, Statistic)
        }
        if isinstance(kernels, DrawingKernels):
            self._whole_counts = counts
            self._loose_cells = multiway.Cells.along(0, [one[: some.size] for one in places], sizes)

    def _rates(self, side: int, columns: list[Array], extra: Array) -> multiway.Rates:
        return multiway.Rates(columns[side], [one for at, one in enumerate(columns[:-1]) if at != side], extra)

    def _extra(self, loose: Array) -> Array:
        return loose[:, 0] if loose.shape[1] == 1 else self._kernels.row_totals(loose)

    def _allocated(self, sides: list[int], columns: list[Array], site: str) -> dict[int, Array]:
        last, found = len(self._cells), {}
        passes = [side for side in sides if side != last]
        if isinstance(self._kernels, DrawingKernels):
            return self._drawn(passes, columns, self._kernels)
        extra = self._extra(columns[last])
        for side in sorted({*passes, self._passes[site]}) if last in sides else passes:
            weights = self._kernels.empty((len(extra) * (side in self._passes.values()),))
            rates = self._rates(side, columns, extra)
            found[side] = multiway.allocate(self._kernels, self._cells[side], self._counts[side], rates, weights)
            if len(weights) == len(extra):
                found[last] = columns[last] * weights[:, None]
        return found

    def _drawn(self, sides: list[int], columns: list[Array], kernels: DrawingKernels) -> dict[int, Array]:
        """The loose terms take their part of each count, and the factors split the rest."""
        (*factors, loose), counts, some = columns, self._whole_counts.copy(), self._loose_cells.order
        rates = np.empty(len(some))
        rates[some] = kernels.rates(self._loose_cells.pairs(counts[some]), *factors) + _TINY
        chances = np.column_stack([rates, loose]) / (rates + self._extra(loose))[:, None]
        parts = kernels.rng.multinomial(counts[: len(some)].astype(int), chances)
        counts[: len(some)], found = parts[:, 0], {2: kernels.cast(parts[:, 1:])}
        for side in sides:
            cells = self._cells[side]
            found[side] = kernels.allocate(cells.pairs(counts[cells.order]), factors[side], factors[1 - side])
        return found

    def bound(self, read: Expectations) -> float:
        columns = [side(read) for side in self._sides]
        rates = self._rates(0, columns, self._extra(columns[-1]))
        return multiway.log_rates(self._kernels, self._cells[0], self._counts[0], rates)
