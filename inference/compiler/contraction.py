"""Terms as numbers. A sum is planned once: stored cells alone, sparse products for lookups, einsum for the rest."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple, cast

import numpy as np
import opt_einsum
from scipy import sparse, special

from zipfact.inference.compiler.terms import (
    LOG_ZERO,
    Atom,
    Call,
    Data,
    Index,
    Lookup,
    Poly,
    Shift,
    Source,
    Subscript,
    Subscripts,
    Term,
    alone,
    free_in,
    indices_in,
    indices_of,
    is_known,
    renamed,
    substituted,
)
from zipfact.inference.kernels import multiway
from zipfact.inference.kernels.blocks import BLOCK_ENTRIES
from zipfact.inference.kernels.broadcasts import Product, multiplied, sum_of_products, summed_along
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.namespace import Array

Read = Callable[[Source, float], Array]  # the expectation of a source's power

BLOCK = 1 << 21  # entries of a temporary array
_TINY_SUM = 5_000  # entries, below which choosing an order of contraction costs more than it saves
PLAIN = Kernels()


def log_expm1(values: Array) -> Array:
    return values + np.log(-np.expm1(-values))


def select(condition: Array, otherwise: Array, chosen: Array) -> Array:
    return np.where(condition, chosen, otherwise)


def is_fraction(values: Array) -> Array:
    return values % 1 != 0


# What calls mean, mostly under the names of JAX's primitives.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("log", "log1p", "exp", "expm1", "abs", "sign", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "sinh", "cosh")},
    **{"wrap": np.positive, "pow": np.power, "max": np.maximum, "min": np.minimum, "rem": np.fmod, "atan": np.arctan},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "round": np.round},
    **{"ne": np.not_equal, "and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor, "not": np.logical_not},
    **{"is_finite": np.isfinite, "lgamma": special.gammaln, "digamma": special.digamma, "erf": special.erf},
    **{"erfc": special.erfc, "trunc": np.trunc, "logistic": special.expit, "logaddexp": np.logaddexp},
    **{function.__name__: function for function in (log_expm1, select, is_fraction)},
}


def finite(values: Array) -> Array:
    """So that a weight of 0 cancels any value. Missing data that has a weight is refused beforehand."""
    if np.isfinite(values).all():
        return values
    return np.nan_to_num(values, posinf=-LOG_ZERO, neginf=LOG_ZERO)


class Sum:
    """result[out] += the expression, over all values of its indices. A list gives each term an `out` of its own.

    The result has length 1 along any axis that it does not depend on.

    Args:
        keeps_missing: NaN and infinities in the data stay as they are.
    """

    def __init__(
        self,
        poly: Poly,
        out: Subscripts | list[Subscripts],
        shape: tuple[int, ...] | None = None,
        kernels: Kernels = PLAIN,
        keeps_missing: bool = False,
    ) -> None:
        self.shape = tuple(index.size for index in indices_in(cast(Subscripts, out))) if shape is None else shape
        # Multiples of LOG_ZERO go first, to cancel before they can drown the rest.
        outs = out if isinstance(out, list) else [out] * len(poly)
        parts = sorted(zip(poly, outs, strict=True), key=lambda part: abs(part[0].coefficient) < 1e20)
        self._pieces = [one for term, at in parts for one in _planned(term, at, self.shape, kernels, keeps_missing)]
        is_ordered = any(abs(term.coefficient) >= 1e20 for term in poly) or any(one.cut for one in self._pieces)
        self._is_deferred, self._kernels = prod(self.shape) > BLOCK_ENTRIES and not is_ordered, kernels
        self._dtype = kernels.dtype if self.shape else float
        known = [piece for piece in self._pieces if piece.is_known]
        self._pieces = [piece for piece in self._pieces if not piece.is_known]
        self._known = self._added(np.zeros((1,) * len(self.shape), self._dtype), known, _nothing)

    def __call__(self, read: Read | None = None) -> Array:
        if self._is_deferred:
            return sum_of_products(self._kernels, self.products(read or _nothing))
        return self._added(self._known, self._pieces, read or _nothing)

    def products(self, read: Read) -> list[Product]:
        """They add up to it. Those of a large sum are left apart, so that one pass can add them to any others."""
        if not self._is_deferred:
            return [(self(read),)]
        known = [(self._known,)] * bool(not self._pieces or self._known.size > 1 or self._known.any())
        return known + [piece.factors(read) for piece in self._pieces]

    def whole(self, read: Read | None = None) -> Array:
        return np.broadcast_to(self(read), self.shape)

    def _added(self, total: Array, pieces: Sequence["_Piece"], read: Read) -> Array:
        is_own = False
        for piece in pieces:
            part = np.asarray(multiplied(piece.factors(read)), self._dtype)
            if not piece.cut:
                total = total + part if total.size != 1 or total.item() else part
                is_own = False
                continue
            sizes = [size if axis in piece.cut else 1 for axis, size in enumerate(self.shape)]
            shape = np.broadcast_shapes(
                total.shape, sizes, [1 if a in piece.cut else n for a, n in enumerate(part.shape)]
            )
            if not is_own or shape != total.shape:
                total, is_own = np.array(np.broadcast_to(total, shape)), True
            total[tuple(piece.cut.get(axis, slice(None)) for axis in range(len(shape)))] += part
        return total


def _nothing(source: Source, power: float) -> Array:
    raise AssertionError(f"{source} is not known")


class _Operand(NamedTuple):
    get: Callable[[Read], Array]
    indices: tuple[Index, ...]
    is_known: bool = False


def _known(values: Array, indices: Sequence[Index]) -> _Operand:
    return _Operand(lambda _: values, tuple(indices), True)


def blocks_of(index: Index, entries: float) -> list[Subscript]:
    """Runs of an index, so that an array with so many entries in all has about BLOCK in each."""
    step = max(int(index.size * BLOCK / max(entries, 1)), 1)
    if step >= index.size:
        return [index]
    return [Shift(Index(min(step, index.size - first)), first) for first in range(0, index.size, step)]


def _planned(
    term: Term, out: Subscripts, shape: tuple[int, ...], kernels: Kernels, keeps_missing: bool
) -> Iterator["_Piece"]:
    term, out = _on_stored_cells(term, out)
    atoms, links = list(term.atoms), list[_Operand]()
    for index in sorted({*term.summed, *indices_in(out)}, key=lambda index: (-index.size, index.number)):
        if linked := _linked(index, atoms, out, kernels, keeps_missing, links):
            atoms, out, link = linked
            links.append(link)
    made = [
        indices_of(atom) for atom in atoms if not all(isinstance(one, Index | Shift | int) for one in atom.subscripts)
    ]
    made += [indices_of(atom) for atom in atoms if isinstance(atom.source, Call)]
    made += [tuple(dict.fromkeys(indices_in(out)))] * any(isinstance(one, Lookup) for one in out)
    widest = max((one for one in made if len(one) > 1), key=_entries, default=())
    if not links and _entries(widest) > 2 * BLOCK:
        longest = max(widest, key=lambda index: index.size * (not index.is_of_nodes))
        if len(blocks := blocks_of(longest, _entries(widest))) > 1:
            for block in blocks:
                changes = {longest: block}
                yield from _planned(renamed(term, changes), substituted(out, changes), shape, kernels, keeps_missing)
            return
    operands = [*links, *(_operand(atom, kernels, keeps_missing) for atom in atoms)]
    unused = set() if links else term.summed - {*indices_of(*atoms), *indices_in(out)}
    yield _Piece(term.coefficient * _entries(unused), operands, out, shape, kernels)


def _entries(indices: Any) -> int:
    return prod(index.size for index in indices)


def _on_stored_cells(term: Term, out: Subscripts) -> tuple[Term, Subscripts]:
    """A product with a sparse table is 0 off its stored cells, so one index over those replaces its two."""
    tables = [atom for atom in term.atoms if isinstance(atom.source, Data) and atom.source.is_sparse]
    for atom in sorted(tables, key=lambda atom: atom.data.values.nnz):
        table, indices = atom.source, indices_of(atom)
        assert isinstance(table, Data)
        if len(indices) != 2 or any(isinstance(one, Lookup | int) for one in atom.subscripts):
            continue
        if any(isinstance(one, Shift) for one in atom.subscripts):
            table = Data(table.values[tuple(map(_slice_of, atom.subscripts))])
        cell, (*positions, values) = Index(table.values.nnz), table.cells
        changes = {one: Lookup(places, (cell,), one.size) for one, places in zip(indices, positions, strict=True)}
        rest = renamed(term.without(atom), changes)
        term = Term(rest.coefficient, (*rest.atoms, Atom(values, (cell,), atom.power)), rest.summed | {cell})
        return _on_stored_cells(term, substituted(out, changes))
    return term, out


def _slice_of(one: Subscript) -> slice:
    if isinstance(one, Shift):
        return slice(one.offset, one.offset + one.base.size)
    return slice(one, one + 1) if isinstance(one, int) else slice(None)


def positions_of(one: Subscript, indices: Sequence[Index]) -> Array:
    """The subscript's values, in a shape that broadcasts over these indices."""
    if isinstance(one, int):
        return np.array(one)
    if isinstance(one, Lookup):
        if len(one.subscripts) == len(indices) == 1 and not isinstance(one.subscripts[0], Lookup):
            return one.table.values[_slice_of(one.subscripts[0])]
        return one.table.values[tuple(positions_of(inner, indices) for inner in one.subscripts)]
    base, offset = one if isinstance(one, Shift) else (one, 0)
    return np.arange(offset, offset + base.size).reshape([-1 if index == base else 1 for index in indices])


def _operand(atom: Atom, kernels: Kernels, keeps_missing: bool) -> _Operand:
    source, indices = atom.source, indices_of(atom)
    if isinstance(source, Call):
        sums = [Sum(one, indices, kernels=kernels, keeps_missing=keeps_missing) for one in source.arguments]

        def called(read: Read) -> Array:
            with np.errstate(all="ignore"):
                values = np.asarray(FUNCTIONS[source.name](*(one(read) for one in sums)), float) ** atom.power
            return values if keeps_missing else finite(values)

        return _known(called(_nothing), indices) if is_known(alone(atom)) else _Operand(called, indices)
    picking, indices = _picking(atom.subscripts, isinstance(source, Data) and source.is_sparse)
    if not isinstance(source, Data):
        return _Operand(lambda read: picking(read(source, atom.power)), indices)

    def known(_: Read) -> Array:
        with np.errstate(all="ignore"):
            values = np.asarray(picking(source.values), float)
            values = values if atom.power == 1 else values**atom.power
        return values if keeps_missing else finite(values)

    # A wide gather is made afresh each time, a block at a time, since all of its blocks might not fit.
    is_kept = len(indices) < 2 or _entries(indices) <= max(source.entries.size, BLOCK // 8)
    return _known(known(_nothing), indices) if is_kept else _Operand(known, indices)


def _picking(subscripts: Subscripts, is_sparse: bool) -> tuple[Callable[[Array], Array], tuple[Index, ...]]:
    """What takes these subscripts from an array, and the indices of the result's axes."""
    gathered = _gathered_axes(subscripts) if not is_sparse else [0, 1]
    rest = [axis for axis, one in enumerate(subscripts) if axis not in gathered]
    kept = tuple(indices_in(subscripts[axis] for axis in rest))
    basic = tuple(one if isinstance(one := subscripts[axis], int) else _slice_of(one) for axis in rest)
    if not gathered:
        is_whole = all(isinstance(one, Index) for one in subscripts)
        return (lambda array: array) if is_whole else (lambda array: array[basic]), kept
    indices = tuple(dict.fromkeys(indices_in(subscripts[axis] for axis in gathered)))
    places = [positions_of(subscripts[axis], indices) for axis in gathered]

    def from_sparse(table: Array) -> Array:
        rows, columns = np.broadcast_arrays(*places)
        return table[rows.flatten(), columns.flatten()].reshape(rows.shape) if rows.size else np.zeros(rows.shape)

    def from_dense(array: Array) -> Array:
        array = array.transpose(*gathered, *rest)[(..., *basic)]
        return array.take(places[0], axis=0) if len(places) == 1 else array[tuple(places)]

    return from_sparse if is_sparse else from_dense, (*indices, *kept)


def _gathered_axes(subscripts: Subscripts) -> list[int]:
    """Those that a slice cannot take: the lookups, and any that share an index with another axis."""
    each = [{*indices_in([one])} for one in subscripts]
    return [
        axis
        for axis, one in enumerate(subscripts)
        if isinstance(one, Lookup) or any(each[axis] & other for at, other in enumerate(each) if at != axis)
    ]


def lookups_by(index: Index, subscripts: Subscripts) -> list[Subscript]:
    """How the subscripts reach an index: by lookups in it alone, or as the index itself."""
    found: list[Subscript] = []
    for one in subscripts:
        if index not in indices_in([one]):
            continue
        if not isinstance(one, Lookup):
            found.append(index)
        elif {*indices_in([one])} == {index} and not any(isinstance(inner, Lookup) for inner in one.subscripts):
            found.append(one)
        else:
            found += lookups_by(index, one.subscripts)
    return list(dict.fromkeys(found))


def _linked(
    index: Index, atoms: list[Atom], out: Subscripts, kernels: Kernels, keeps_missing: bool, links: list[_Operand]
) -> tuple[list[Atom], Subscripts, _Operand] | None:
    """Σ_n w[n] f[a[n], …] g[b[n], …] is a pass over the stored cells (a[n], b[n]), and likewise with more factors."""

    def reach(atom: Atom) -> list[Subscript]:
        return [index] if index in free_in(*atom.arguments) else lookups_by(index, atom.subscripts)

    wide = [reach(atom) for atom in atoms if indices_of(atom) != (index,)]
    in_out = lookups_by(index, out)
    ends: list[Any] = list(dict.fromkeys([*in_out, *(one for found in wide for one in found)]))
    if not ends and len(latent := {one for atom in atoms if not is_known(alone(atom)) for one in reach(atom)}) == 1:
        ends = [*latent]  # as in Σ_n y[n] log f[a[n]], whose data is then summed once
    is_used = any(index in link.indices for link in links)
    if is_used or index in ends or not ends or len(in_out) > 1 or any(len(one) > 1 for one in wide):
        return None
    changes = {end: Index(end.size) for end in ends}
    near, *fars = changes.values()

    def is_weight(atom: Atom) -> bool:
        found = reach(atom)
        return bool(found) and (len(found) > 1 or found[0] not in ends)

    others = list(renamed(Term(1.0, tuple(atom for atom in atoms if not is_weight(atom))), changes).atoms)
    weight, out = Term(1.0, tuple(filter(is_weight, atoms))), substituted(out, changes)
    places = [positions_of(end, [index]) for end in ends]
    if not fars:
        weights = Sum((weight,), (index,), None, kernels, keeps_missing)
        by_place = _summing_by(places[0], near.size)
        link = _Operand(lambda read: by_place(weights.whole(read)), (near,))
        return others, out, _known(link.get(_nothing), (near,)) if is_known((weight,)) else link
    groups = [tuple(atom for atom in others if far in indices_of(atom)) for far in fars]
    others = [atom for atom in others if not any(atom in group for group in groups)]
    uses = Counter(one for group in groups for one in indices_of(*group))
    uses.update({*indices_of(*others), *indices_in(out), *(one for link in links for one in link.indices)})
    carried = [one for one in indices_of(*chain(*groups)) if uses[one] > 1]
    sizes = [one.size for one in changes.values()]
    if max(sizes) * _entries(carried) > max(index.size * _entries(carried), 64 * BLOCK):
        return None
    inners = [
        Sum((Term(1.0, group, frozenset(indices_of(*group)) - {far, *carried}),), (far, *carried), None, kernels)
        for far, group in zip(fars, groups, strict=True)
    ]
    cells = multiway.Cells.along(0, places, sizes)
    in_order = renamed(weight, {index: Lookup(Data(cells.order), (index,), index.size)})
    weights = Sum((in_order,), (index,), None, kernels, keeps_missing)
    pairs = cells.pairs(np.empty(0)) if len(fars) == 1 else None

    def product(read: Read) -> Array:
        matrices, values = [one(read) for one in inners], weights.whole(read)
        tail = np.broadcast_shapes(*(matrix.shape[1:] for matrix in matrices))
        flat = [np.broadcast_to(one, (n, *tail)).reshape(n, -1) for one, n in zip(matrices, sizes[1:], strict=True)]
        if not pairs:
            summed = multiway.sum_over(kernels, cells, flat, values)
        elif kernels is PLAIN:
            summed = sparse.csr_array((values, pairs.columns, pairs.starts.astype(np.int64)), sizes) @ flat[0]
        else:
            summed = kernels.sum_over(pairs, flat[0], values)
        return summed.reshape(near.size, *tail)

    link = _Operand(product, (near, *carried))
    return (
        others,
        out,
        _known(product(_nothing), link.indices) if is_known((weight,), *map(alone, chain(*groups))) else link,
    )


def _summing_by(places: Array, size: int) -> Callable[[Array], Array]:
    """What adds up the values at each place."""
    steps = np.diff(places.astype(np.int64), prepend=-1)
    if (steps < 0).any() or not len(places):
        return lambda values: np.bincount(places, values, size)
    firsts = np.flatnonzero(steps)  # bincount is at its slowest on runs, since each addition waits for the last
    return lambda values: np.bincount(places[firsts], np.add.reduceat(values, firsts), size)


def _aligned(operand: _Operand, axes: Sequence[Index | None]) -> Callable[[Read], Array]:
    """Its values along these axes, with a length of 1 along any that it lacks."""
    order = [operand.indices.index(index) for index in axes if index in operand.indices]
    spread = tuple(slice(None) if index in operand.indices else None for index in axes)
    if operand.indices == tuple(axes):
        return operand.get
    return lambda read: np.asarray(operand.get(read)).transpose(order)[spread]


def _einsum(operands: Sequence[_Operand], result: Sequence[Index], kernels: Kernels) -> _Operand:
    """Σ of the product, over every index that is not in the result."""
    letters = dict(zip(dict.fromkeys(index for one in operands for index in one.indices), ascii_letters, strict=False))
    words = ["".join(letters[index] for index in indices) for indices in (*(one.indices for one in operands), result)]
    equation, getters = f"{','.join(words[:-1])}->{words[-1]}", [one.get for one in operands]
    matrix = next((one.indices for one in operands if len(one.indices) == 2), ())
    contract: Callable[..., Array]
    if _entries(letters) <= _TINY_SUM or len(letters) == len(result):
        contract = lambda *arrays: np.einsum(equation, *arrays)  # noqa: E731
    elif len(letters) == 2 and matrix and kernels is not PLAIN:
        getters, axis = [_aligned(one, matrix) for one in operands], int(tuple(result) == matrix[:1])

        def contract(*arrays: Array) -> Array:
            sums = summed_along(kernels, arrays, axis)
            return sums if result else sums.sum()

    elif len(operands) == 1:
        contract = lambda array: np.einsum(equation, array, dtype=float)  # noqa: E731
    else:
        shapes = [[index.size for index in one.indices] for one in operands]
        expression = opt_einsum.contract_expression(equation, *shapes)
        contract = lambda *arrays: expression(*(np.asarray(array, float) for array in arrays))  # noqa: E731
    operand = _Operand(lambda read: contract(*[get(read) for get in getters]), tuple(result))
    return _known(operand.get(_nothing), result) if all(one.is_known for one in operands) else operand


def _contracted(operands: list[_Operand], result: Sequence[Index], kernels: Kernels) -> list[_Operand]:
    """Factors of the result, with nothing left to sum.

    First comes each sum that leaves no more than it takes: that factorises a sum over all cells, and sums data once.
    """
    while _entries({index for one in operands for index in one.indices}) > _TINY_SUM:
        steps: list[tuple[bool, int, int, list[_Operand], list[Index]]] = []
        for index in dict.fromkeys(index for one in operands for index in one.indices if index not in result):
            group = [one for one in operands if index in one.indices]
            left = list(dict.fromkeys(other for one in group for other in one.indices if other != index))
            is_known = all(one.is_known for one in group)
            if len(group) < len(operands) and _entries(left) <= max(_entries(one.indices) for one in group):
                steps.append((not is_known, _entries(left), len(steps), group, left))
        if not steps:
            break
        *_, group, left = min(steps)
        operands = [one for one in operands if one not in group]
        needed = {*result, *(index for one in operands for index in one.indices)}
        operands.append(_einsum(group, [index for index in left if index in needed], kernels))
    if not all(index in result for one in operands for index in one.indices):
        return [_einsum(operands, result, kernels)]
    known = [one for one in operands if one.is_known]
    indices = [index for index in result if any(index in one.indices for one in known)]
    if len(known) > 1 and _entries(indices) <= max(_entries(one.indices) for one in known):
        return [_einsum(known, indices, kernels), *(one for one in operands if not one.is_known)]
    return operands or [_known(np.array(1.0), ())]


class _Piece:
    """One product, summed and laid out as a part of the result.

    Attributes:
        cut: for each axis of the result that it fills only in part, which part.
    """

    def __init__(
        self, coefficient: float, operands: list[_Operand], out: Subscripts, shape: tuple[int, ...], kernels: Kernels
    ) -> None:
        self._coefficient, scattered = coefficient, _gathered_axes(out)
        rest = [axis for axis in range(len(out)) if axis not in scattered]
        self.cut = {axis: _slice_of(out[axis]) for axis in rest if not isinstance(out[axis], Index) and shape[axis] > 1}
        present = {index for one in operands for index in one.indices}
        through = tuple(dict.fromkeys(indices_in(out[axis] for axis in scattered)))
        wanted = [*through, *(next(indices_in([out[axis]]), None) for axis in rest)]
        factors = _contracted(operands, [index for index in wanted if index and index in present], kernels)
        self.is_known, self._dtype = all(one.is_known for one in factors), kernels.dtype if shape else float
        if not self.is_known:
            factors = [
                _known(np.asarray(one.get(_nothing), self._dtype), one.indices) if one.is_known else one
                for one in factors
            ]
        self._getters = [_aligned(one, wanted) for one in factors]
        self._order, self._scatter = tuple(np.argsort([*scattered, *rest]).tolist()), None
        if scattered:
            self._from, self._to = [index.size for index in through], [shape[axis] for axis in scattered]
            places = np.broadcast_arrays(*(positions_of(out[axis], through) for axis in scattered))
            flat = np.broadcast_to(np.ravel_multi_index(tuple(places), self._to), self._from).ravel()
            self._scatter = sparse.csc_array(
                (np.ones(len(flat)), flat, np.arange(len(flat) + 1)), (prod(self._to), len(flat))
            )

    def factors(self, read: Read) -> Product:
        factors = [np.asarray(get(read), self._dtype) for get in self._getters]
        if self._scatter is not None:
            values = multiplied(tuple(factors))
            tail = values.shape[len(self._from) :]
            flat = np.broadcast_to(values, (*self._from, *tail)).reshape(-1, prod(tail))
            factors = [(self._scatter @ flat).reshape(*self._to, *tail).transpose(self._order).astype(self._dtype)]
        return self._coefficient, *factors
