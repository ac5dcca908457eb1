"""Functions of sums of products: taken apart where an identity allows, and worked out where they are of data alone."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import log

import numpy as np
from scipy import sparse

from zipfact.inference.compiler.contraction import FUNCTIONS, Sum, positions_of
from zipfact.inference.compiler.terms import (
    LOG_ZERO,
    ONE,
    Atom,
    Call,
    Data,
    Index,
    Lookup,
    Poly,
    Shift,
    Statistic,
    Subscript,
    Subscripts,
    Term,
    UnreadableError,
    add,
    alone,
    atom_signature,
    atoms_in,
    constant,
    entry,
    free_in,
    indices_in,
    indices_of,
    is_known,
    latents_in,
    mapped,
    multiply,
    normalised,
    number_in,
    of_atom,
    renamed,
    replaced,
    same_state,
    scaled,
    shifted,
    signature,
    subtract,
    summed_over,
)
from zipfact.inference.limits import require_memory
from zipfact.models.core.namespace import Array

_LOGS = {"value": "log", "complement": "log_complement"}


class StraddleError(Exception):
    """An index runs over several parts of a concatenation, which begin at `cuts`. The sum over it takes each alone."""

    def __init__(self, index: Index, cuts: Sequence[int]) -> None:
        self.index, self.cuts = index, cuts


def sum_of(sizes: Sequence[int], body: Callable[..., Poly]) -> Poly:
    """Σ body(i, j, ...) over axes of these sizes."""

    def over(first: int, size: int, inner: Callable[[Subscript], Poly], whole: bool) -> Poly:
        if size <= 1:
            return inner(first) if size else ()
        index = Index(size)
        try:
            return summed_over(inner(index if whole else Shift(index, first)), [index])
        except StraddleError as straddle:
            if straddle.index != index:
                raise
            ends = [0, *straddle.cuts, size]
            return add(*(over(first + low, high - low, inner, False) for low, high in pairwise(ends)))

    if not sizes:
        return body()
    return over(0, sizes[0], lambda index: sum_of(sizes[1:], lambda *rest: body(index, *rest)), True)


def is_positive(atom: Atom) -> bool:
    """Or at least never negative."""
    source = atom.source
    if isinstance(source, Data):
        return not source.is_negative_anywhere or atom.power % 2 == 0
    if atom.is_a("value", "nodes"):
        return atom.power % 2 == 0 or bool(np.all(atom.variable.low >= 0))
    if atom.is_a("wrap"):
        return atom.power % 1 != 0 or all_positive(*atom.arguments)
    return atom.is_a("complement", "indicator", "weights", "exp", "abs")


def all_positive(poly: Poly) -> bool:
    return all(term.coefficient > 0 and all(map(is_positive, term.atoms)) for term in poly)


def with_complements(poly: Poly) -> Poly:
    """t − t x becomes t (1 − x), for an x between 0 and 1."""
    for term in (term for term in poly if term.coefficient < 0):
        for atom in term.atoms:
            if atom.is_a("value") and atom.power == 1 and atom.variable.support == "unit":
                rest = scaled(normalised(term.without(atom)), -1)
                if any(signature(one) == signature(rest[0]) and one.coefficient > 0 for one in poly):
                    other = Atom(Statistic(atom.variable, "complement"), atom.subscripts)
                    joined = Term(-term.coefficient, (*term.without(atom).atoms, other), term.summed)
                    return with_complements(add(poly, scaled((term,), -1), scaled(rest, -1), normalised(joined)))
    return poly


def by_cases(polys: Sequence[Poly], build: Callable[..., Poly]) -> Poly:
    """build(*polys), for each state of a discrete site or `where` in them: f(table[z]) = Σ_k [z = k] f(table_k)."""
    free = [atom for poly in polys for term in poly for atom in term.atoms if _is_case(atom, term)]
    if not free or is_known(*polys):
        return build(*polys)
    first = free[0]
    if isinstance(first.source, Data):
        flags = [first, first._replace(source=first.source.opposite)]  # type: ignore[arg-type]

        def under(flag: Atom, poly: Poly) -> Poly:
            return mapped(poly, lambda atom: constant(atom == flag) if atom in flags else alone(atom))

        return add(*(multiply(alone(flag), by_cases([under(flag, one) for one in polys], build)) for flag in flags))
    place, states = first.subscripts[:-1], first.variable.states

    def is_same(atom: Atom) -> bool:
        return atom.source == first.source and atom.subscripts[:-1] == place

    def given(term: Term, state: Subscript) -> Poly:
        atom = next(filter(is_same, term.atoms), None)
        return same_state(term.without(atom), atom.subscripts[-1], state, states) if atom else (term,)

    def case(state: Subscript) -> Poly:
        conditioned = [add(*(given(term, state) for term in poly)) for poly in polys]
        return multiply(
            entry(first.source, (*first.variable.shape, states), (*place, state)), by_cases(conditioned, build)
        )

    if all(isinstance(atom.subscripts[-1], Index) for atom in free if is_same(atom)):
        return sum_of([states], case)
    return add(*map(case, range(states)))


def _is_case(atom: Atom, term: Term) -> bool:
    if isinstance(atom.source, Data):
        return atom.source.opposite is not None and not term.summed & {*indices_of(atom)}
    return atom.is_a("indicator") and not term.summed & {*indices_in(atom.subscripts[:-1])}


def _call(name: str, *arguments: Poly, power: float = 1.0) -> Poly:
    return of_atom(Atom(Call(name, arguments), (), power))


class Algebra:
    """For one program. Equal arrays become one `Data`, so that two uses of a table are seen to be the same."""

    def __init__(self) -> None:
        self._data: dict[object, Data] = {}

    def data(self, values: Array, name: str | None = None) -> Data:
        is_sparse = sparse.issparse(values)
        digest = hashlib.blake2b(digest_size=16)
        for part in (values.indptr, values.indices, values.data) if is_sparse else (values,):
            digest.update(np.ascontiguousarray(part, bool if part.dtype == bool else float).data)
        return self._data.setdefault((digest.digest(), values.shape, is_sparse), Data(values, name))

    def array(self, values: Array, subscripts: Subscripts, recipe: tuple[Poly, Sequence[Index]] | None = None) -> Poly:
        """Entries of a dense array, less any axes along which it is constant."""
        for axis in reversed(range(values.ndim)):
            first = values[(slice(None),) * axis + (slice(1),)]
            if values.size and (
                not values.strides[axis] or np.array_equal(values, np.broadcast_to(first, values.shape))
            ):
                values, subscripts = first.squeeze(axis), subscripts[:axis] + subscripts[axis + 1 :]
                if recipe:
                    recipe = replaced(recipe[0], {recipe[1][axis]: 0}), [*recipe[1][:axis], *recipe[1][axis + 1 :]]
        if not values.ndim:
            return constant(float(np.clip(values, LOG_ZERO, -LOG_ZERO)))
        return entry(self._derived(values, recipe), values.shape, subscripts)

    def _derived(self, values: Array, recipe: tuple[Poly, Sequence[Index]] | None) -> Data:
        before = len(self._data)
        data = self.data(values)
        if recipe and len(self._data) > before:
            data.recipe = recipe[0], tuple(recipe[1])
        return data

    def call(self, name: str, *arguments: Poly) -> Poly:
        if is_known(*arguments):
            return self.folded(name, *arguments)
        return by_cases(arguments, lambda *polys: self._call(name, *polys))

    def _call(self, name: str, *arguments: Poly) -> Poly:
        first = arguments[0]
        if is_known(*arguments):
            return self.folded(name, *arguments)
        if name in ("log", "log1p"):
            return self._log(first if name == "log" else add(ONE, first))
        if name in ("exp", "expm1"):
            return subtract(exp(first), constant(name == "expm1"))
        if name == "logistic":
            return self.power(add(ONE, exp(scaled(first, -1))), -1)
        if name == "logaddexp":
            return self._log(add(*map(exp, arguments)))
        if name == "pow" and (exponent := number_in(arguments[1])) is not None:
            return self.power(first, exponent)
        if name in ("abs", "gt", "ge", "ne", "lt", "le", "eq") and not any(arguments[1:]):
            whole = with_complements(first)
            may_be_zero = all(any(isinstance(atom.source, Data) for atom in term.atoms) for term in whole)
            if all_positive(whole) and (name == "abs" or not may_be_zero):
                return first if name == "abs" else constant(name in ("gt", "ge", "ne"))
        return ONE if name == "is_finite" else _call(name, *arguments)

    def select(self, condition: Poly, otherwise: Callable[[], Poly], chosen: Callable[[], Poly]) -> Poly:
        return by_cases([condition], lambda case: self._select(case, otherwise, chosen))

    def _select(self, condition: Poly, otherwise: Callable[[], Poly], chosen: Callable[[], Poly]) -> Poly:
        if (number := number_in(condition)) is not None:
            return chosen() if number else otherwise()
        branches = otherwise(), chosen()
        if is_known(condition, *branches) or not is_known(condition):
            return self.call("select", condition, *branches)
        rest = subtract(ONE, condition)
        if not sparse_in(condition) and free_in(condition):
            condition, rest = self.folded("ne", condition, ()), self.folded("not", condition)
            if flags := [atom.source for atom in atoms_in(condition, rest) if isinstance(atom.source, Data)]:
                flags[0].opposite, flags[1].opposite = flags[1], flags[0]
        return add(multiply(rest, branches[0]), multiply(condition, branches[1]))

    def power(self, base: Poly, exponent: float) -> Poly:
        if exponent >= 0 and exponent % 1 == 0 and (len(base) == 1 or not is_known(base)):
            return multiply(*[base] * int(exponent))
        return by_cases([base], lambda poly: self._power(poly, exponent))

    def _power(self, base: Poly, exponent: float) -> Poly:
        outside, inside = _factored(base, lambda atom: is_positive(atom) or exponent % 1 == 0)
        raised = normalised(Term(1.0, tuple(atom._replace(power=atom.power * exponent) for atom in outside)))
        if is_known(inside):
            return multiply(raised, self.folded("pow", inside, constant(exponent)))
        return multiply(raised, _call("wrap", inside, power=exponent))

    def _log(self, poly: Poly) -> Poly:
        outside, inside = _factored(with_complements(poly), is_positive)
        return add(
            *(scaled(self._log_of(atom._replace(power=1.0)), atom.power) for atom in outside), self._log_sum(inside)
        )

    def _log_of(self, atom: Atom) -> Poly:
        if atom.is_a("exp"):
            return atom.arguments[0]
        if atom.is_a("wrap"):
            return self.call("log", *atom.arguments)
        if atom.is_a(*_LOGS) and is_positive(atom):
            return alone(Atom(Statistic(atom.variable, _LOGS[atom.name]), atom.subscripts))
        size = alone(atom) if is_positive(atom) else _call("abs", alone(atom))
        # The log of a sparse table is dense, so it waits for the cells that need it.
        return self.folded("log", size) if is_known(size) and not sparse_in(size) else _call("log", size)

    def _log_sum(self, poly: Poly) -> Poly:
        if is_known(poly) and not any(atom.is_a("exp") for atom in atoms_in(poly)):
            return self.folded("log", poly)
        if len(poly) == 2 and ONE[0] in poly:
            (other,) = (term for term in poly if term != ONE[0])
            if other.coefficient == -1 and not other.summed:
                if all(atom.is_a("exp") for atom in other.atoms):  # 1 − e^−r = (e^r − 1) e^−r
                    rate = scaled(self._log(scaled((other,), -1)), -1)
                    return subtract(_call("log_expm1", rate), rate)
                if len(other.atoms) == 1 and other.atoms[0].is_a("wrap") and other.atoms[0].power == -1:
                    (whole,) = other.atoms[0].arguments
                    return subtract(self.call("log", subtract(whole, ONE)), self.call("log", whole))
        return _call("log", poly)

    def log_of_term(self, term: Term) -> Poly:
        """Of the product itself, with its summed indices left free."""
        logs = (scaled(self._log_of(atom._replace(power=1.0)), atom.power) for atom in term.atoms)
        return add(constant(log(term.coefficient)), *logs)

    def folded(self, name: str, *arguments: Poly) -> Poly:
        """A function of data alone. Of a sparse table it is a constant, corrected on the stored cells."""
        atoms, indices = list(atoms_in(*arguments)), free_in(*arguments)
        subscripts: Subscripts = indices
        shapes = {(atom.subscripts, atom.source.shape) for atom in atoms if isinstance(atom.source, Data)}
        if indices and len(shapes) == 1 and not any(term.summed for poly in arguments for term in poly):
            # The same entries of each array: f(x[user[n]]) is f(x)[user[n]].
            ((subscripts, shape),) = shapes
            indices = tuple(map(Index, shape))
            arguments = tuple(_with_subscripts(poly, indices) for poly in arguments)
        recipe = alone(Atom(Call(name, arguments)))
        tables = sparse_in(*arguments)
        if len(indices) != 2 or not tables or any({*atom.subscripts} != {*indices} for atom in tables):
            require_memory(24 * np.prod([float(one.size) for one in indices]), f"The {name} of the data", "Use less.")
            shape = tuple(index.size for index in indices)
            return self.array(np.broadcast_to(_values(name, arguments, indices), shape), subscripts, (recipe, indices))
        stored = self.stored_cells(tables, indices)
        cell, (rows, columns, _) = Index(stored.values.nnz), stored.cells
        places = {one: Lookup(table, (cell,), one.size) for one, table in zip(indices, (rows, columns), strict=True)}
        values = _values(name, [tuple(renamed(term, places) for term in poly) for poly in arguments], (cell,))
        table = stored.values.astype(values.dtype)
        table.data[:] = values
        table.eliminate_zeros()
        flag = alone(Atom(stored, indices))
        elsewhere = self.folded(name, *(tuple(one for one in poly if not sparse_in((one,))) for poly in arguments))
        recipe = multiply(recipe, flag) if elsewhere else recipe
        part = alone(Atom(self._derived(table, (recipe, indices)), indices)) if table.nnz else ()
        if elsewhere == ONE and table.nnz == cell.size and (table.data == 1).all():
            return ONE
        whole = add(part, multiply(elsewhere, subtract(ONE, flag)))
        return replaced(whole, dict(zip(indices, subscripts, strict=True)))

    def stored_cells(self, tables: Sequence[Atom], indices: Sequence[Index]) -> Data:
        """Where any of these tables is not 0."""
        each = [atom.data.values.astype(bool) for atom in tables]
        each = [one if atom.subscripts == tuple(indices) else one.T for one, atom in zip(each, tables, strict=True)]
        pattern = sparse.csr_array(sum(each[1:], each[0]))
        sizes = add(*(alone(Atom(Call("abs", (alone(atom._replace(power=1.0)),)))) for atom in tables))
        size = alone(tables[0]._replace(power=1.0)) if len({atom.source for atom in tables}) == 1 else sizes
        return self._derived(pattern, (alone(Atom(Call("ne", (size, ())))), indices))

    def position(self, poly: Poly, size: int) -> Subscript:
        """Known whole numbers as a subscript of an axis of this size."""
        if not is_known(poly):
            raise UnreadableError(f"indexes an array by a function of {latents_in(poly)[0].name!r}")
        atom = next(atoms_in(poly), None)
        if (
            atom is None
            or poly != alone(atom._replace(power=1.0))
            or isinstance(atom.source, Call)
            or not free_in(poly)
        ):
            poly = self.folded("wrap", poly)
            atom = next(atoms_in(poly), None)
        if atom is None:
            return _in_range(np.array(number_in(poly)), size, None).item()  # type: ignore[no-any-return]
        table = atom.source
        assert isinstance(table, Data)
        if table.is_sparse or table.values.dtype.kind != "i":
            whole = table.values.toarray() if table.is_sparse else table.values
            if table.is_sparse or not np.isfinite(whole).all() or (whole % 1).any():
                table = Data(whole, table.name, table.recipe)
            table.values = np.nan_to_num(whole).astype(np.int64)
        found = Lookup(table, atom.subscripts, size)
        _in_range(positions_of(found, indices_of(atom)), size, table.name)
        if table.values.ndim == 1 and not table.name and (np.diff(table.values) == 1).all():
            return shifted(atom.subscripts[0], int(table.values[0]))
        return found


def _in_range(positions: Array, size: int, name: str | None) -> Array:
    if positions.size and not 0 <= positions.min() <= positions.max() < size:
        worst = positions.max() if positions.max() >= size else positions.min()
        raise IndexError(f"{name or 'An index'} holds {worst:.0f}, and picks from an axis of {size:,}")
    return positions.astype(int)


def exp(poly: Poly) -> Poly:
    """A product with a factor for each term. None is worked out here, since a logarithm may yet undo it."""

    def of_term(term: Term) -> Atom:
        match term.atoms:
            case [Atom(Statistic(variable, "log" | "log_complement" as name), subscripts, 1)] if not term.summed:
                return Atom(
                    Statistic(variable, "value" if name == "log" else "complement"), subscripts, term.coefficient
                )
            case [Atom(Call("log", arguments), _, 1)] if not term.summed and latents_in(*arguments):
                return Atom(Call("wrap", arguments), (), term.coefficient)
        return Atom(Call("exp", ((term._replace(coefficient=1.0),),)), (), term.coefficient)

    return normalised(Term(1.0, tuple(map(of_term, poly))))


def _factored(poly: Poly, may_leave: Callable[[Atom], bool]) -> tuple[list[Atom], Poly]:
    """The atoms that all terms share, outside their sums, and what is left."""

    def shared(term: Term) -> dict[object, Atom]:
        atoms = (atom for atom in term.atoms if not term.summed & {*indices_of(atom)} and may_leave(atom))
        return {(atom_signature(atom), atom.power): atom for atom in atoms if not sparse_in(alone(atom))}

    each = list(map(shared, poly))
    keys = [key for key in (each[0] if each else ()) if all(key in one for one in each)]
    rest = (normalised(term.without(*(own[key] for key in keys))) for term, own in zip(poly, each, strict=True))
    return [each[0][key] for key in keys], add(*rest)


def sparse_in(*polys: Poly) -> list[Atom]:
    return [atom for atom in atoms_in(*polys) if isinstance(atom.source, Data) and atom.source.is_sparse]


def _with_subscripts(poly: Poly, indices: Subscripts) -> Poly:
    def changed(atom: Atom) -> Atom:
        if isinstance(atom.source, Call):
            inner = tuple(_with_subscripts(one, indices) for one in atom.arguments)
            return atom._replace(source=Call(atom.source.name, inner))
        return atom._replace(subscripts=indices)

    return tuple(term._replace(atoms=tuple(map(changed, term.atoms))) for term in poly)


def _values(name: str, arguments: Sequence[Poly], indices: Sequence[Index]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(FUNCTIONS[name](*(Sum(poly, tuple(indices), keeps_missing=True)() for poly in arguments)))
