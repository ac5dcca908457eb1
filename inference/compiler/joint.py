"""The log joint as terms that are linear in each site's statistics, with auxiliary variables where those make it so."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod
from typing import Literal, NamedTuple

from zipfact.errors import InputError
from zipfact.inference.compiler.contraction import Sum
from zipfact.inference.compiler.functions import Algebra, all_positive, is_positive, sparse_in
from zipfact.inference.compiler.terms import (
    LOG_ZERO,
    Atom,
    Call,
    Data,
    Index,
    Poly,
    Shift,
    Statistic,
    Subscript,
    Symbol,
    Term,
    UnreadableError,
    Variable,
    add,
    alone,
    atoms_in,
    free_in,
    indices_in,
    indices_of,
    is_known,
    latents_in,
    mapped,
    multiply,
    normalised,
    renamed,
    scaled,
    signature,
    subtract,
    summed_over,
)
from zipfact.inference.compiler.tracing import Statement, Traced

NODES = 64  # of a quadrature rule
_MAX_INTEGRATED = 2  # sites in one function, since their rules multiply
_MAX_BLOCK = 2_000  # jointly Normal entries


class NotConjugateError(Exception):
    """`why` completes "The site ...". The statement and the term are filled in on the way up."""

    def __init__(self, variable: Variable, why: str, term: Term | None = None, statement: str = "") -> None:
        self.variable, self.why, self.term, self.statement = variable, why, term, statement


class Part(NamedTuple):
    """`score` is free in the variable's indices and in these. `symbol` is its coefficient in the log joint."""

    indices: tuple[Index, ...]
    score: Poly
    symbol: Symbol


@dataclass(frozen=True, eq=False)
class Auxiliary:
    """Σ weight × F(scores), for a convex F: a variable at each value of `indices` makes it linear in the scores.

    split: F = log Σ exp(score), by a multinomial. positive: F = log(exp(Σ exp(score)) − 1), by Poisson counts that are
    not all 0. scale: F = −log(−score), by a Gamma. logistic: F = −log 2cosh(√(−score / 2)), by a Pólya-Gamma.

    Attributes:
        argument: the sum that is split, one term for each part; or else the scale's sum, or the logit.
    """

    kind: Literal["split", "positive", "scale", "logistic"]
    statement: str
    indices: tuple[Index, ...]
    weight: Poly
    argument: Poly
    parts: tuple[Part, ...]
    value: Symbol = field(default_factory=lambda: Symbol("F"))

    @property
    def inner(self) -> Poly:
        """Its terms in the log joint, given the variable."""
        terms = []
        for part in self.parts:
            indices = (*self.indices, *part.indices)
            terms += [_with(term, Atom(part.symbol, indices), indices) for term in part.score]
        return tuple(terms)

    @property
    def outer(self) -> Poly:
        """Its terms with the variable summed out."""
        return tuple(_with(term, Atom(self.value, self.indices), self.indices) for term in self.weight)

    @property
    def shown(self) -> tuple[Index, ...]:
        """Its indices, less those of any quadrature nodes."""
        return tuple(index for index in self.indices if not index.is_of_nodes)

    @property
    def is_mixture(self) -> bool:
        return self.kind == "split" and all(any(atom.is_a("exp") for atom in term.atoms) for term in self.argument)

    def renamed(self, changes: dict[object, object], indices: tuple[Index, ...]) -> "Auxiliary":
        def changed(poly: Poly) -> Poly:
            return tuple(renamed(term, changes) for term in poly)

        parts = tuple(part._replace(score=changed(part.score)) for part in self.parts)
        return replace(self, indices=indices, weight=changed(self.weight), argument=changed(self.argument), parts=parts)


def _with(term: Term, atom: Atom, indices: tuple[Index, ...]) -> Term:
    return term._replace(atoms=(*term.atoms, atom), summed=term.summed | {*indices})


@dataclass(frozen=True, eq=False)
class Joint:
    """Attributes:
    terms: by statement.
    block_axes: of the sites that are jointly Normal, or a Markov chain, along an axis.
    """

    variables: tuple[Variable, ...]
    terms: dict[str, Poly]
    auxiliaries: tuple[Auxiliary, ...]
    block_axes: dict[str, int]

    @property
    def plain(self) -> Poly:
        return tuple(term for poly in self.terms.values() for term in poly)

    def sites_by_statistic(self) -> set[tuple[str, str]]:
        return {(atom.variable.name, atom.name) for _, term in self.every_term() for atom in statistics_in(term)}

    def every_term(self) -> Iterator[tuple[str, Term]]:
        yield from ((statement, term) for statement, poly in self.terms.items() for term in poly)
        yield from ((one.statement, term) for one in self.auxiliaries for term in (*one.inner, *one.outer))


def statistics_in(term: Term) -> list[Atom]:
    return [atom for atom in term.atoms if isinstance(atom.source, Statistic) and not atom.is_a("nodes")]


def joint_of(traced: Traced) -> Joint:
    builder = _Builder(traced.algebra)
    terms = {}
    for name, statement in traced.statements.items():
        try:
            _require_possible(name, statement, poly := traced.density(name))
            terms[name] = builder.augmented(name, poly)
        except NotConjugateError as error:
            error.statement = name
            raise
        except UnreadableError as error:
            raise UnreadableError(f"{error}, in the density of {name!r}") from None
        except IndexError as error:
            raise InputError(f"{error}, in the density of {name!r}. Number the entries from 0.") from None
    return Joint(tuple(traced.variables.values()), terms, tuple(builder.auxiliaries), builder.block_axes)


def _require_possible(name: str, statement: Statement, density: Poly) -> None:
    """Data outside its support is refused, and so is missing data, unless it is masked."""

    outside = statement.outside.total()
    if any(atom.is_a("lt", "gt") and latents_in(alone(atom)) for atom in atoms_in(outside)):
        raise UnreadableError("gives the observations a support that depends on a latent")
    if (count := float(Sum(tuple(term for term in outside if is_known((term,))), ())())) > 0.5:
        raise InputError(
            f"{name!r} observes {count:,.0f} of its values missing or outside the support of its distribution. "
            "Correct the data, or mask those entries."
        )
    if Sum(tuple(term for term in density if is_known((term,))), ())() < LOG_ZERO / 1e6:
        raise _impossible(name)
    for term in density:
        missing = [one for one in atoms_in((term,)) if isinstance(one.source, Data) and one.source.is_missing_anywhere]
        masks = [one for one in term.atoms if isinstance(one.source, Data) and one not in missing]
        for atom in missing:
            gaps = Atom(Data(atom.data.values != atom.data.values), atom.subscripts)
            atoms = (gaps, *(one._replace(power=2.0) for one in masks))
            if Sum((Term(1.0, atoms, frozenset(indices_of(*atoms))),), ())() > 0:
                raise InputError(
                    f"The density of {name!r} reads NaN from {atom.data.name or 'the data'}. "
                    "Fill in the missing values, or mask the entries that they bear on."
                )


def _impossible(statement: str) -> InputError:
    return InputError(
        f"Some values of {statement!r} are impossible whatever the latents are, as a count is at a rate of 0. "
        "Look for an exposure or a covariate that is 0 there, or mask those entries."
    )


class _Builder:
    def __init__(self, algebra: Algebra) -> None:
        self.algebra, self.auxiliaries, self.block_axes = algebra, list[Auxiliary](), dict[str, int]()

    def augmented(self, statement: str, poly: Poly) -> Poly:
        """The statement's plain terms. Its logarithms of sums become auxiliary variables."""
        plain, groups = list[Term](), dict[Hashable, tuple[Atom, Poly]]()
        for term in poly:
            calls = [atom for atom in term.atoms if latents_in(*atom.arguments)]
            if len(calls) != 1 or not calls[0].is_a("log", "log_expm1") or calls[0].power != 1:
                plain.append(term)
                continue
            own = indices_of(calls[0])
            key = signature(Term(1.0, (calls[0],), frozenset(own)))
            call, weight = groups.get(key, (calls[0], ()))
            rest = term.without(calls[0])._replace(summed=term.summed - {*own})
            groups[key] = call, add(weight, (renamed(rest, dict(zip(own, indices_of(call), strict=True))),))
        for call, weight in groups.values():
            whole = summed_over(multiply(weight, alone(call)), indices_of(call))
            try:
                left = self._auxiliary(statement, call, weight) if weight else ()
            except NotConjugateError as error:
                error.term = whole[0]
                raise
            plain += whole if left is None else left
        return add(*map(self._linear, plain))

    def _auxiliary(self, statement: str, call: Atom, weight: Poly) -> Poly | None:
        """The plain terms that are left beside a new auxiliary variable, or None if no kind applies."""
        (argument,), indices, sign = call.arguments, indices_of(call), self._sign(weight)
        inside = latents_in(argument)
        pinned = [variable for variable in inside if variable in latents_in(weight)]
        atoms = [atom for atom in atoms_in(argument) if isinstance(atom.source, Statistic)]
        # A scale in its own prior needs quadrature anyway, which is exact.
        is_scale = (
            sign < 0 and len(inside) == 1 and inside[0].support != "real" and any(one.power != 1 for one in atoms)
        )
        if not sign or pinned == inside or is_scale or (sign > 0 and not all_positive(argument)):
            return None
        if sign < 0 and call.is_a("log_expm1"):
            return None
        weight = scaled(weight, sign)
        for variable in pinned:
            (weight, argument), weights = _on_nodes(variable, weight, argument)
            weight, indices = multiply(weight, alone(weights)), (*indices, indices_of(weights)[-1])
        left: Poly = ()
        if sign > 0:
            _require_a_rate(statement, weight, argument, indices)
            kind = "split" if call.is_a("log") else "positive"
            scores = [(_in_order(term), self.algebra.log_of_term(term)) for term in argument]
        elif len(argument) == 2 and all_positive(argument) and _has_linear_exponent(argument):
            first, second = map(self.algebra.log_of_term, argument)
            left = summed_over(multiply(scaled(weight, -0.5), add(first, second)), indices)
            kind, argument = "logistic", subtract(second, first)
            scores = [((), scaled(multiply(argument, argument), -0.5))]
        else:
            kind, scores = "scale", [((), scaled(argument, -1))]
        for atom in (atom for _, score in scores for atom in atoms_in(score) if kind != "logistic" and sign > 0):
            if atom.is_a("indicator") and not any(one.is_a("exp") for one in atoms_in(argument)):
                raise NotConjugateError(atom.variable, "switches the terms of a sum on and off")
        parts = tuple(Part(own, add(*map(self._linear, score)), Symbol(kind)) for own, score in scores)
        weight = add(*map(self._linear, weight))
        self.auxiliaries.append(Auxiliary(kind, statement, indices, weight, argument, parts))  # type: ignore[arg-type]
        return left

    def _sign(self, weight: Poly) -> int:
        """1 if it is never negative, −1 if it is never positive, else 0."""

        def latent(term: Term) -> tuple[Atom, ...]:
            return tuple(atom for atom in term.atoms if not is_known(alone(atom)))

        if not all(is_positive(atom) for term in weight for atom in latent(term)):
            return 0
        known: dict[tuple[Atom, ...], Poly] = {}
        for term in weight:
            known[latent(term)] = (*known.get(latent(term), ()), term.without(*latent(term)))
        for sign in (1, -1):
            doubtful = [scaled(poly, sign) for poly in known.values() if not all_positive(scaled(poly, sign))]
            below = (self.algebra.folded("lt", add(poly, (Term(1e-9),)), ()) for poly in doubtful)
            if not any(Sum(summed_over(poly, free_in(poly)), ())() > 0.5 for poly in below):
                return sign
        return 0

    def _linear(self, term: Term) -> Poly:
        """With one statistic of each of its sites."""
        try:
            poly = mapped((term,), self._worked_out) if any(atom.arguments for atom in term.atoms) else (term,)
            return add(*map(self._one_statistic_each, poly))
        except NotConjugateError as error:
            error.term = error.term or term
            raise

    def _worked_out(self, atom: Atom) -> Poly:
        if isinstance(atom.source, Call) and is_known(alone(atom)) and not sparse_in(alone(atom)):
            return self.algebra.folded("wrap", alone(atom))
        return alone(atom)

    def _one_statistic_each(self, term: Term) -> Poly:
        pinned = latents_in(*(poly for atom in term.atoms for poly in atom.arguments))
        atoms = [atom for atom in statistics_in(term) if atom.variable not in pinned and not atom.is_a("weights")]
        for variable, group in groupby(atoms, lambda atom: atom.variable):
            first, *others = group
            if others and all(atom.subscripts == first.subscripts for atom in others):
                pinned.append(variable)
            elif others:
                term = term.without(first, *others)
                term = term._replace(atoms=(*term.atoms, self._joined(first, *others)))
        for variable in pinned:
            ((term,),), weights = _on_nodes(variable, (term,))
            term = _with(term, weights, indices_of(weights)[-1:])
        if len(pinned) > _MAX_INTEGRATED:
            raise NotConjugateError(pinned[0], f"shares a function with {len(pinned) - 1} other sites")
        return normalised(term)

    def _joined(self, first: Atom, second: Atom, *others: Atom) -> Atom:
        """One statistic for a product of two entries: of a jointly Normal block, or of two steps of a chain."""
        variable, ndim = first.variable, len(first.variable.shape)
        axes = [axis for axis in range(ndim) if first.subscripts[axis] != second.subscripts[axis]]
        if not others and len(axes) == 1 and self.block_axes.setdefault(variable.name, axes[0]) == axes[0]:
            (axis,) = axes
            if (
                variable.support == "real"
                and first.is_a("value")
                and second.is_a("value")
                and first.power == second.power == 1
            ):
                if variable.shape[axis] > _MAX_BLOCK:
                    raise NotConjugateError(variable, f"would be jointly Normal over more than {_MAX_BLOCK:,} entries")
                return Atom(Statistic(variable, "outer"), (*first.subscripts, second.subscripts[axis]))
            for before, after in ((first, second), (second, first)) if variable.support == "finite" else ():
                if _is_next(before.subscripts[axis], after.subscripts[axis]):
                    states = before.subscripts[-1], after.subscripts[-1]
                    return Atom(Statistic(variable, "pair"), (*after.subscripts[:-1], *states))
        raise NotConjugateError(variable, "multiplies its own entries")


def _require_a_rate(statement: str, weight: Poly, argument: Poly, indices: tuple[Index, ...]) -> None:
    data = [tuple(atom for atom in term.atoms if isinstance(atom.source, Data)) for term in argument]
    if all(data) and is_known(weight):
        rate = tuple(
            Term(1.0, atoms, term.summed & {*indices_of(*atoms)}) for term, atoms in zip(argument, data, strict=True)
        )
        if Sum(summed_over(multiply(weight, alone(Atom(Call("eq", (rate, ()))))), indices), ())() > 0:
            raise _impossible(statement)


def _is_next(before: Subscript, after: Subscript) -> bool:
    if isinstance(before, Shift):
        return after == Shift(before.base, before.offset + 1)
    return isinstance(before, int) and after == before + 1


def _in_order(term: Term) -> tuple[Index, ...]:
    return tuple(index for index in indices_of(*term.atoms) if index in term.summed)


def _has_linear_exponent(argument: Poly) -> bool:
    return not any(term.summed for term in argument) and any(
        atom.is_a("exp") and latents_in(*atom.arguments) for term in argument for atom in term.atoms
    )


def _on_nodes(variable: Variable, *polys: Poly) -> tuple[list[Poly], Atom]:
    """With one entry of a site at each node of its quadrature rule, and the atom of the nodes' weights."""
    atoms = [atom for atom in atoms_in(*polys) if isinstance(atom.source, Statistic) and atom.variable is variable]
    place, inner = atoms[0].subscripts, [poly for atom in atoms_in(*polys) for poly in atom.arguments]
    if len(polys) > 1:  # an auxiliary variable's weight and argument, whose own sums are closed too
        inner += polys
    bound = {index for poly in inner for term in poly for index in term.summed}
    if (
        variable.support in ("simplex", "matrix", "finite")
        or any(atom.subscripts != place for atom in atoms)
        or bound & {*indices_in(place)}
    ):
        several = "several of its entries" if prod(variable.shape) > 1 else "it"
        raise NotConjugateError(variable, f"has {several} inside a function that no rule takes apart")
    node = alone(Atom(Statistic(variable, "nodes"), place := (*place, Index(NODES, is_of_nodes=True))))
    rest = subtract((Term(1.0),), node)
    values = {"value": node[0].atoms[0], "complement": Atom(Call("wrap", (rest,)))}
    values |= {"log": Atom(Call("log", (node,))), "log_complement": Atom(Call("log", (rest,)))}

    def change(atom: Atom) -> Atom:
        if isinstance(atom.source, Statistic) and atom.variable is variable:
            return values[atom.name]._replace(power=atom.power)
        return atom

    return [_deep(poly, change) for poly in polys], Atom(Statistic(variable, "weights"), place)


def _deep(poly: Poly, change: Callable[[Atom], Atom]) -> Poly:
    def changed(atom: Atom) -> Atom:
        if isinstance(atom.source, Call):
            return atom._replace(source=Call(atom.source.name, tuple(_deep(one, change) for one in atom.arguments)))
        return change(atom)

    return tuple(term._replace(atoms=tuple(map(changed, term.atoms))) for term in poly)
