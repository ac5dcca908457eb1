"""`formulas`: what the compiler derives for a program, to read, to typeset, or to run without zipfact."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.expectations import Key, shape_of
from zipfact.inference.compiler.joint import Auxiliary, statistics_in
from zipfact.inference.compiler.notation import MATCH, Names, Notation, wrapped
from zipfact.inference.compiler.source import source_of
from zipfact.inference.compiler.terms import (
    ONE,
    Atom,
    Index,
    Poly,
    Statistic,
    Term,
    Variable,
    add,
    alone,
    indices_of,
    multiply,
    renamed,
    scaled,
)

_SYMBOLS = {"split": "z", "positive": "z", "scale": "g", "logistic": "ω"}


class Line(NamedTuple):
    """A heading, if it has no formula; or else a formula with an optional remark."""

    remark: str
    formula: str = ""
    depth: int = 0


@dataclass(frozen=True, repr=False)
class Formulas:
    """A program's complete conditionals, CAVI updates and ELBO. Print it, or show it in a notebook."""

    _compiled: Compiled

    def __str__(self) -> str:
        def printed(line: Line) -> str:
            if not line.formula:
                return f"\n{line.remark}"
            return "  " * (1 + line.depth) + line.formula + f"   ({line.remark})" * bool(line.remark)

        return "\n".join(map(printed, _in_lines(_Derivation(self._compiled, is_latex=False)))).strip()

    __repr__ = __str__

    def latex(self) -> str:
        """One `aligned` environment of amsmath, to be set as display math."""
        derivation = _Derivation(self._compiled, is_latex=True)

        def typeset(line: Line) -> str:
            if not line.formula:
                return rf"&\textbf{{{line.remark}}}"
            remark = rf" \qquad \text{{({line.remark})}}" * bool(line.remark)
            return "&" + r"\quad " * (1 + line.depth) + derivation.notation.finished(line.formula) + remark

        return "\\begin{aligned}\n" + " \\\\\n".join(map(typeset, _in_lines(derivation))) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$$\n{self.latex()}\n$$"

    def source(self) -> str:
        """A module that needs only NumPy and SciPy: `fit(data)`, `sweep`, `elbo`, and an update for each site.

        It is for reading and for small data, since it makes each table dense.
        """
        return source_of(self._compiled)


def formulas(program: Callable[..., Any], data: Mapping[str, Any]) -> Formulas:
    """Derive the updates of a plain NumPyro or Pyro program, or of a `Custom`, which is run as `program(**data)`.

    Raises:
        InputError: if the program is not conjugate, with the site and the term.
    """
    compiled = Compiled(getattr(program, "program", program), data)
    assert compiled.rules
    return Formulas(compiled)


def _in_lines(derivation: "_Derivation") -> Iterator[Line]:
    for line in derivation.lines():
        first, *others = wrapped(line.formula)
        yield line._replace(formula=first)
        yield from (Line("", text, line.depth + 2) for text in others)


class _Derivation:
    def __init__(self, compiled: Compiled, is_latex: bool) -> None:
        self._compiled, self._joint, table, axes = compiled, compiled.joint, compiled.table, compiled.axes
        places = [(one, number) for one in self._joint.variables for number in range(len(one.shape))]
        letters = {axes.of(place): side[0] for place in places if table and (side := table.side_of(place))}
        taken = {*compiled.traced.variables, *compiled.traced.arrays}
        self.notation = notation = Notation(axes, letters, self._joint.block_axes, taken, is_latex)
        for auxiliary in self._joint.auxiliaries:
            for part in auxiliary.parts:
                notation.label(part.symbol, _SYMBOLS[auxiliary.kind])
            notation.labels[auxiliary.value] = "F"

    def lines(self) -> Iterator[Line]:
        variables = {one.name: one for one in self._joint.variables}
        in_order = [variables[site] for phase in self._compiled.phases for group in phase for site in group]
        for expect, heading in enumerate(("Complete conditionals", "Updates of CAVI, in the order of a sweep")):
            yield Line(heading)
            for auxiliary in self._joint.auxiliaries:
                yield from self._auxiliary(auxiliary, bool(expect))
            for variable in in_order:
                yield from self._site(variable, bool(expect))
        yield Line("ELBO, the sum of")
        for statement, poly in self._joint.terms.items():
            bounds = [self._bound(one, {}) for one in self._joint.auxiliaries if one.statement == statement]
            text = " + ".join([self.notation.poly(poly, {}, True)] * bool(poly or not bounds) + bounds)
            yield Line("", f"{self.notation.name(statement)}:  {text.replace('+ −', '− ')}")
        entropies = (f"{self.notation.word('H')}[q({self.notation.name(one.name)})]" for one in in_order)
        yield Line("entropies", " + ".join(entropies))
        if self.notation.constants:
            yield Line("Arrays made in the program")
            yield from (Line(f"shape {one.shape}", self.notation.labels[one]) for one in self.notation.constants)

    def _law(self, target: str, family: str, arguments: list[str], expect: bool, remark: str = "") -> Line:
        law = f"{self.notation.word(family)}({', '.join(arguments)})"
        return Line(remark, f"q({target}) = {law}" if expect else f"{target} | {self.notation.word('rest')} ~ {law}")

    def _weights(self, auxiliary: Auxiliary, names: Names, expect: bool) -> list[tuple[Names, str]]:
        """Of each part of a split, exp E[its score]."""
        notation, found = self.notation, []
        for part, term in zip(auxiliary.parts, auxiliary.argument, strict=True):
            own = notation.named(part.indices, names)
            plain = notation.poly((term._replace(summed=frozenset()),), own)
            found.append((own, f"{notation.word('exp')}({notation.poly(part.score, own, True)})" if expect else plain))
        return found

    def _total(self, auxiliary: Auxiliary, names: Names, expect: bool) -> str:
        parts = zip(auxiliary.parts, self._weights(auxiliary, names, expect), strict=True)
        return " + ".join(self.notation.summed([own[one] for one in part.indices], text) for part, (own, text) in parts)

    def _auxiliary(self, auxiliary: Auxiliary, expect: bool) -> Iterator[Line]:
        notation, names = self.notation, self.notation.named(auxiliary.indices)
        weight, (first, *_) = notation.poly(auxiliary.weight, names, expect), auxiliary.parts
        if auxiliary.kind in ("scale", "logistic"):
            target = notation.atom(Atom(first.symbol, auxiliary.shown), names)
            if auxiliary.kind == "scale":
                yield self._law(
                    target, "Gamma", [weight, notation.poly(scaled(first.score, -1), names, expect)], expect
                )
                return
            logit = notation.poly(auxiliary.argument, names)
            tilt = f"√{notation.expected(f'({logit})²')}" if expect else logit
            yield self._law(target, "PolyaGamma", [weight, tilt], expect)
            return
        weights = self._weights(auxiliary, names, expect)
        targets = [
            notation.atom(Atom(part.symbol, (*auxiliary.indices, *part.indices)), own)
            for part, (own, _) in zip(auxiliary.parts, weights, strict=True)
        ]
        place = [names[index] for index in auxiliary.shown]
        if auxiliary.kind == "positive":
            count, total = notation.indexed("N", place), self._total(auxiliary, names, expect)
            yield self._law(count, "PositivePoisson", [total], expect, "a count of at least 1")
            weight = f"{notation.grouped(auxiliary.weight, names)} {notation.expected(count) if expect else count}"
        yield self._law(", ".join(targets), "Multinomial", [weight, notation.indexed("φ", place)], expect)
        for target, (_, text) in zip(targets, weights, strict=True):
            yield Line("", f"φ({target}) ∝ {text}", 1)

    def _bound(self, auxiliary: Auxiliary, names: Names, expect: bool = True, is_summed: bool = True) -> str:
        notation, word = self.notation, self.notation.word
        names = notation.named(auxiliary.indices, names)
        if auxiliary.kind == "scale":
            sign, value = "−", f"{word('log')}({notation.poly(scaled(auxiliary.parts[0].score, -1), names, expect)})"
        elif auxiliary.kind == "logistic":
            square = f"({notation.poly(auxiliary.argument, names)})²"
            sign, value = (
                "−",
                f"{word('log')}(2 {word('cosh')}(√{notation.expected(square) if expect else square} / 2))",
            )
        else:
            total = self._total(auxiliary, names, expect)
            total = total if auxiliary.kind == "split" else f"{word('exp')}({total}) − 1"
            sign, value = "", f"{word('log')}({total})"
        if not is_summed:
            return sign + value
        weight = "" if auxiliary.weight == ONE else notation.grouped(auxiliary.weight, names, expect)
        letters = [names[index] for index in auxiliary.shown]
        return sign + notation.summed(letters, f"{weight} {value}".strip())

    def _site(self, variable: Variable, expect: bool) -> Iterator[Line]:
        notation, word, rule = self.notation, self.notation.word, self._compiled.rules[variable.name].name
        indices = tuple(map(Index, variable.shape))
        names = notation.named(indices, {}, self._compiled.axes.of_site(variable))
        found, names = self._coefficients(variable, indices, names)
        target = notation.atom(Atom(Statistic(variable, "value"), indices), names)

        def of(name: str, power: float = 1, plus: float = 0, times: float = 1) -> str:
            poly = found.get((name, power), (None, ()))[1]
            return notation.poly(scaled(add(poly, scaled(ONE, plus)), times), names, expect)

        parameters = {
            "Gamma": lambda: {"shape": of("log", plus=1), "rate": of("value", times=-1)},
            "InverseGamma": lambda: {"shape": of("log", 1, 1, -1), "scale": of("value", -1, times=-1)},
            "Beta": lambda: {"a": of("log", plus=1), "b": of("log_complement", plus=1)},
            "Dirichlet": lambda: {"concentration": of("log", plus=1)},
            "Normal": lambda: {"precision": of("value", 2, times=-2), "pull": of("value")},
            "Wishart": lambda: {
                "degrees": of("log_det", 1, (variable.shape[-1] + 1) / 2, 2),
                "rate": of("value", times=-2),
            },
            "InverseWishart": lambda: {
                "degrees": of("log_det", 1, (variable.shape[-1] + 1) / 2, -2),
                "scale": of("inverse", times=-2),
            },
        }
        if rule in parameters:
            given = parameters[rule]()
            arguments = (
                [f"{word('pull')} / {word('precision')}", f"1 / {word('precision')}"]
                if rule == "Normal"
                else list(map(word, given))
            )
            yield self._law(target, rule, arguments, expect, "by its mean and variance" * (rule == "Normal"))
            yield from (Line("", f"{word(name)} {'←' if expect else '='} {text}", 1) for name, text in given.items())
        elif rule == "MultivariateNormal":
            (outer, products), axis = found["outer", 1], self._joint.block_axes[variable.name]
            first, second = indices[axis], outer.subscripts[-1]
            mirrored = tuple(renamed(term, {first: second, second: first}) for term in products)
            squares = multiply(alone(Atom(MATCH, (first, second))), found.get(("value", 2), (outer, ()))[1])
            precision = notation.poly(scaled(add(products, mirrored, scaled(squares, 2)), -1), names, expect)
            matrix, vector = word("precision"), word("pull")
            yield self._law(target, rule, [f"{matrix}⁻¹ {vector}", f"{matrix}⁻¹"], expect, "by its mean and covariance")
            places, sign = [names[one] for one in indices_of(outer)], "←" if expect else "="
            yield Line("", f"{notation.indexed(matrix, places)} {sign} {precision}", 1)
            yield Line("", f"{notation.indexed(vector, places[:-1])} {sign} {of('value')}", 1)
        else:
            yield from self._by_statistics(variable, target, found, names, expect)
        for auxiliary in self._joint.auxiliaries:
            if any(atom.variable is variable for term in auxiliary.weight for atom in statistics_in(term)):
                own = notation.named(auxiliary.indices)
                value = notation.atom(Atom(auxiliary.value, auxiliary.shown), own)
                yield Line("", f"{value} = {self._bound(auxiliary, own, expect, is_summed=False)}", 1)

    def _by_statistics(
        self, variable: Variable, target: str, found: dict[Key, tuple[Atom, Poly]], names: Names, expect: bool
    ) -> Iterator[Line]:
        """The log density, statistic by statistic, for the families whose usual parameters would hide more."""
        notation, rule = self.notation, self._compiled.rules[variable.name].name
        powers = {key[1] for key in found if key[0] == "value"}
        is_gig = found.keys() <= {("log", 1), *(("value", one) for one in powers)} and powers in ({1, -1}, {2, -2})
        how = "by quadrature" if expect else "by a slice step"
        remark = {
            "Tabulated": f"{'generalised inverse Gaussian' if is_gig else 'no standard family'}, {how}",
            "TiltedDirichlet": "nearest Dirichlet, by natural gradient"
            if expect
            else "Dirichlet, given Poisson counts",
            "MarkovChain": "a Markov chain, by "
            + ("forward-backward" if expect else "backward filtering, forward sampling"),
            "Categorical": "Bernoulli" if variable.is_binary else "categorical",
        }[rule]
        density = f"q({target})" if expect else f"p({target} | {notation.word('rest')})"
        yield Line(remark, f"{notation.word('log')} {density} = {notation.word('const')}")
        for (name, _), (atom, poly) in found.items():
            if name == "weights":
                yield Line("", f"+ {notation.poly(poly, names, expect)}".replace("+ −", "− "), 1)
            else:
                more = [names[index] for index in indices_of(atom)[len(variable.shape) :]]
                product = f"{notation.grouped(poly, names, expect)} {notation.atom(atom, names)}"
                yield Line("", f"+ {notation.summed(more, product)}", 1)

    def _coefficients(
        self, variable: Variable, indices: tuple[Index, ...], names: Names
    ) -> tuple[dict[Key, tuple[Atom, Poly]], Names]:
        """Each statistic at the entry `indices`, and its coefficient there."""
        found: dict[Key, tuple[Atom, Poly]] = {}
        for _, term in self._joint.every_term():
            for atom in (atom for atom in statistics_in(term) if atom.variable is variable):
                key = atom.name, atom.power
                if key not in found:
                    sizes = shape_of(atom, self._joint.block_axes)[len(indices) :]
                    more = tuple(Index(size, is_of_nodes=atom.is_a("weights")) for size in sizes)
                    axes = [self._compiled.axes.of_extra(atom)] * len(more)
                    names = self.notation.named(more, names, axes)
                    found[key] = atom._replace(subscripts=(*indices, *more)[: len(atom.subscripts)]), ()
                own, poly = found[key]
                found[key] = own, add(poly, (_at_entry(term, atom, own),))
        return found, names


def _at_entry(term: Term, atom: Atom, own: Atom) -> Term:
    """The rest of the term, where the atom's subscripts are those of `own`."""
    changes, matches = {}, []
    for theirs, ours in zip(atom.subscripts, own.subscripts, strict=True):
        if theirs in term.summed and theirs not in changes:
            changes[theirs] = ours
        elif not (isinstance(ours, Index) and ours.size == 1):
            matches.append(Atom(MATCH, (theirs, ours)))
    rest = term.without(atom)
    return renamed(Term(rest.coefficient, (*matches, *rest.atoms), term.summed - changes.keys()), changes)
