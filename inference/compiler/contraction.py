"""Terms as numbers. A sum is planned once: stored cells alone, sparse products for lookups, einsum for the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
from zipfact.inference.kernels.blocks import BLOCK_ENTRIES
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.namespace import Array

Read = Callable[[Source, float], Array]  # the expectation of a source's power

BLOCK = 1 << 21  # entries of a temporary array
_TINY_SUM = 5_000  # entries, below which choosing an order of contraction costs more than it saves
_PLAIN = Kernels()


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
        kernels: Kernels = _PLAIN,
        keeps_missing: bool = False,
    ) -> None:
        self.shape = tuple(index.size for index in indices_in(cast(Subscripts, out))) if shape is None else shape
        # Multiples of LOG_ZERO go first, to cancel before they can drown the rest.
        outs = out if isinstance(out, list) else [out] * len(poly)
        parts = sorted(zip(poly, outs, strict=True), key=lambda part: abs(part[0].coefficient) < 1e20)
        self._pieces = [one for term, at in parts for one in _planned(term, at, self.shape, kernels, keeps_missing)]
        self._is_ordered = any(abs(term.coefficient) >= 1e20 for term in poly)
        self._dtype = kernels.dtype if self.shape else float
        known = [piece for piece in self._pieces if piece.is_known]
        self._pieces = [piece for piece in self._pieces if not piece.is_known]
        self._known = self._added(np.zeros((1,) * len(self.shape), self._dtype), known, _nothing)

    def __call__(self, read: Read | None = None) -> Array:
        return self._added(self._known, self._pieces, read or _nothing)

    def parts(self, read: Read) -> list[Array]:
        """Arrays that add up to it. Those of a row and of a column stay apart, since their sum is far larger."""
        if self._is_ordered or any(piece.cut for piece in self._pieces) or prod(self.shape) <= BLOCK_ENTRIES:
            return [self(read)]
        return [self._known, *(np.asarray(piece(read), self._dtype) for piece in self._pieces)]

    def whole(self, read: Read | None = None) -> Array:
        return np.broadcast_to(self(read), self.shape)

    def _added(self, total: Array, pieces: Sequence["_Piece"], read: Read) -> Array:
        is_own = False
        for piece in pieces:
            part = np.asarray(piece(read), self._dtype)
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


def in_order(rows: Array, columns: Array, order: Array, shape: tuple[int, int]) -> Pairs:
    """These pairs, repeats and all, in an order that sorts the rows. They have no values yet."""
    starts = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=shape[0]))]).astype(np.uint64)
    return Pairs(starts, columns[order].astype(np.uint32), np.empty(0), shape[1])


def _linked(
    index: Index, atoms: list[Atom], out: Subscripts, kernels: Kernels, keeps_missing: bool, links: list[_Operand]
) -> tuple[list[Atom], Subscripts, _Operand] | None:
    """Σ_n w[n] f[a[n], …] g[b[n], …] is a product with the sparse matrix of the weights at (a[n], b[n])."""

    def reach(atom: Atom) -> list[Subscript]:
        return [index] if index in free_in(*atom.arguments) else lookups_by(index, atom.subscripts)

    wide = [reach(atom) for atom in atoms if indices_of(atom) != (index,)]
    in_out = lookups_by(index, out)
    ends: list[Any] = list(dict.fromkeys([*in_out, *(one for found in wide for one in found)]))
    is_used = any(index in link.indices for link in links)
    if is_used or index in ends or not 0 < len(ends) <= 2 or len(in_out) > 1 or any(len(one) > 1 for one in wide):
        return None
    changes = {end: Index(end.size) for end in ends}
    near, far = [*changes.values(), None][:2]

    def is_weight(atom: Atom) -> bool:
        found = reach(atom)
        return bool(found) and (len(found) > 1 or found[0] not in ends)

    others = list(renamed(Term(1.0, tuple(atom for atom in atoms if not is_weight(atom))), changes).atoms)
    weights = Sum((Term(1.0, tuple(filter(is_weight, atoms))),), (index,), None, kernels, keeps_missing)
    places, out = [positions_of(end, [index]) for end in ends], substituted(out, changes)
    is_fixed = is_known(*(alone(atom) for atom in atoms if is_weight(atom)))
    assert near
    if far is None:
        link = _Operand(lambda read: np.bincount(places[0], weights.whole(read), near.size), (near,))
        return others, out, _known(link.get(_nothing), (near,)) if is_fixed else link
    across = [atom for atom in others if far in indices_of(atom)]
    others = [atom for atom in others if atom not in across]
    outside = {*indices_of(*others), *indices_in(out), *(one for link in links for one in link.indices)}
    carried = [one for one in indices_of(*across) if one in outside]
    if max(near.size, far.size) * _entries(carried) > max(index.size * _entries(carried), 64 * BLOCK):
        return None
    inner = Sum(
        (Term(1.0, tuple(across), frozenset(indices_of(*across)) - {far, *carried}),), (far, *carried), None, kernels
    )
    order = np.argsort(places[0], kind="stable")
    pairs = in_order(places[0], places[1], order, (near.size, far.size))
    fixed = replace(pairs, values=kernels.cast(weights.whole()[order])) if is_fixed else None

    def product(read: Read) -> Array:
        matrix = inner(read)
        flat = np.broadcast_to(matrix, (far.size, *matrix.shape[1:])).reshape(far.size, -1)
        values = fixed.values if fixed else weights.whole(read)[order]
        if kernels is _PLAIN:
            summed = (
                sparse.csr_array((values, pairs.columns, pairs.starts.astype(np.int64)), (near.size, far.size)) @ flat
            )
        else:
            summed = kernels.sum_over(fixed or pairs, flat, values)
        return summed.reshape(near.size, *matrix.shape[1:])

    is_fixed = is_fixed and is_known(*map(alone, across))
    return others, out, _known(product(_nothing), (near, *carried)) if is_fixed else _Operand(product, (near, *carried))


def _einsum(operands: Sequence[_Operand], result: Sequence[Index], kernels: Kernels) -> _Operand:
    """Σ of the product, over every index that is not in the result."""
    letters = dict(zip(dict.fromkeys(index for one in operands for index in one.indices), ascii_letters, strict=False))
    words = ["".join(letters[index] for index in indices) for indices in (*(one.indices for one in operands), result)]
    equation, getters = f"{','.join(words[:-1])}->{words[-1]}", [one.get for one in operands]
    contract: Callable[..., Array]
    if _entries(letters) <= _TINY_SUM or len(letters) == len(result):
        contract = lambda *arrays: np.einsum(equation, *arrays)  # noqa: E731
    elif equation in ("ab->b", "ab,a->b"):
        contract = kernels.column_totals
    elif equation == "a,ab->b":
        contract = lambda weights, array: kernels.column_totals(array, weights)  # noqa: E731
    elif len(operands) == 1:
        contract = lambda array: np.einsum(equation, array, dtype=float)  # noqa: E731
    else:
        shapes = [[index.size for index in one.indices] for one in operands]
        expression = opt_einsum.contract_expression(equation, *shapes)
        contract = lambda *arrays: expression(*(np.asarray(array, float) for array in arrays))  # noqa: E731
    operand = _Operand(lambda read: contract(*[get(read) for get in getters]), tuple(result))
    return _known(operand.get(_nothing), result) if all(one.is_known for one in operands) else operand


def _contracted(operands: list[_Operand], result: Sequence[Index], kernels: Kernels) -> _Operand:
    """First each sum that leaves no more than it takes: that factorises a sum over all cells, and sums data once."""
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
    if len(operands) == 1 and operands[0].indices == tuple(result):
        return operands[0]
    return _einsum(operands or [_known(np.array(1.0), ())], result, kernels)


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
        result = _contracted(operands, [index for index in wanted if index and index in present], kernels)
        self._get, self.is_known = result.get, result.is_known
        self._spread = tuple(slice(None) if index in present else None for index in wanted)
        self._order, self._scatter = tuple(np.argsort([*scattered, *rest]).tolist()), None
        if scattered:
            self._from, self._to = [index.size for index in through], [shape[axis] for axis in scattered]
            places = np.broadcast_arrays(*(positions_of(out[axis], through) for axis in scattered))
            flat = np.broadcast_to(np.ravel_multi_index(tuple(places), self._to), self._from).ravel()
            self._scatter = sparse.csc_array(
                (np.ones(len(flat)), flat, np.arange(len(flat) + 1)), (prod(self._to), len(flat))
            )

    def __call__(self, read: Read) -> Array:
        values = np.asarray(self._get(read))[self._spread]
        if self._scatter is not None:
            tail = values.shape[len(self._from) :]
            flat = np.broadcast_to(values, (*self._from, *tail)).reshape(-1, prod(tail))
            values = (self._scatter @ flat).reshape(*self._to, *tail).transpose(self._order)
        return values if self._coefficient == 1 else self._coefficient * values
