"""A compiled program's CAVI as the text of a NumPy module."""

import inspect
import re
from collections.abc import Iterator, Sequence
from string import ascii_letters
from typing import Any

import numpy as np

from zipfact.inference.compiler import contraction, quadrature, standalone
from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.expectations import shape_of
from zipfact.inference.compiler.joint import NODES, Auxiliary, statistics_in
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
    Statistic,
    Subscript,
    Term,
    Variable,
    indices_in,
    indices_of,
    is_known,
)
from zipfact.inference.kernels import markov

_HEADER = '''"""Coordinate ascent for one program and its data. Sizes and single numbers are written into it.

    q, elbos = fit(data)           # `data` is the dict of the program's arguments
    q[site]("value")               # a posterior mean

The updates read the arrays in `d`, which `prepare` makes, and the expectations of the auxiliary variables in `aux`.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

Array = LogDensity = Any
'''
_FIT = '''
def fit(data, sweeps=1000, tol=1e-9, q=None, seed=0):
    """The factor of each site, and the ELBO after each sweep."""
    d, elbos = prepare(data), []
    q = q or start(np.random.default_rng(seed))
    while len(elbos) < sweeps and (len(elbos) < 5 or abs(elbos[-1] - elbos[-2]) >= tol * abs(elbos[-1])):
        q = sweep(q, d)
        elbos.append(elbo(q, d))
    return q, np.array(elbos)
'''
_CLASSES = {"TiltedDirichlet": "Dirichlet", "InverseWishart": "Wishart"}
_HELPERS: dict[str, tuple[Any, ...]] = {
    "TiltedDirichlet": (quadrature.tilted_dirichlet, standalone.tilted),
    "MarkovChain": (markov.transitions, markov.pairs),
    "Tabulated": (quadrature.constrained, quadrature.unconstrained, quadrature.on_the_line, quadrature.tabulated),
}


def source_of(compiled: Compiled) -> str:
    return _Writer(compiled).module()


def _text_of(thing: Any) -> str:
    return inspect.getsource(getattr(thing, "py_func", thing)).removeprefix("@compiled\n")


def _literal(values: Any) -> str:
    return f"np.array({np.asarray(values).tolist()!r})".replace("nan", "np.nan").replace("inf", "np.inf")


def _function(signature: str, body: Sequence[str]) -> str:
    return "\n    ".join([f"def {signature}:", *body]) + "\n"


class _Writer:
    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._joint = compiled, compiled.joint
        self._letters: dict[Index, str] = {}
        self._keys: dict[Source, str] = {}
        self._preparing: list[str] = []
        self._called: dict[Any, None] = dict.fromkeys((standalone.spread, standalone.product, standalone.at))
        for number, auxiliary in enumerate(self._joint.auxiliaries):
            self._keys |= {part.symbol: f"{auxiliary.kind} {number}.{at}" for at, part in enumerate(auxiliary.parts)}
            self._keys[auxiliary.value] = f"value {number}"
        words = (re.sub(r"\W", "_", one.name, flags=re.ASCII) for one in self._joint.variables)
        self._updates: dict[str, str] = {}
        for number, (one, word) in enumerate(zip(self._joint.variables, words, strict=True)):
            self._updates[one.name] = f"update_{word}" + f"_{number}" * (f"update_{word}" in self._updates.values())

    def module(self) -> str:
        rules, variables = self._compiled.rules, self._joint.variables
        own = [
            self._auxiliaries(),
            *map(self._update, variables),
            self._sweep(),
            self._elbo(),
            self._start(),
            _FIT.lstrip(),
        ]
        preparing = '@np.errstate(all="ignore")\n' + _function(
            "prepare(data)", ["d = {}", *self._preparing, "return d"]
        )
        names = dict.fromkeys(rule.name for rule in rules.values())
        helpers = [*self._called, *(one for name in names for one in _HELPERS.get(name, ()))]
        helpers += dict.fromkeys(getattr(standalone, _CLASSES.get(name, name)) for name in names)
        numbers = f"LOG_ZERO = {LOG_ZERO}\n" * (contraction.finite in helpers)
        numbers += f"DROP, ROUNDS = {quadrature.DROP}, {quadrature.ROUNDS}\n" * ("Tabulated" in names)
        return "\n\n".join([_HEADER + numbers, preparing, *own, *map(_text_of, helpers)])

    def _word(self, indices: Sequence[Index]) -> str:
        for index in indices:
            self._letters.setdefault(index, ascii_letters[len(self._letters)])
        return "".join(self._letters[index] for index in indices)

    def _data(self, data: Data) -> str:
        if data not in self._keys:
            if data.name:
                name = data.name if data.name in self._compiled.data else data.name.removesuffix(" unknown")
                given = f"data[{name!r}]" + ".unknown" * (name != data.name)
                made = f"dense({given})"
                self._called[standalone.dense] = None
            elif data.recipe:
                letters, self._letters = self._letters, {}
                made = f"np.broadcast_to({self._sum(*data.recipe, is_raw=True)}, {data.shape})"
                self._letters = letters
            else:
                values = data.values.toarray() if data.is_sparse else data.values
                made = _literal(values)
            self._keys[data] = data.name or f"derived {len(self._preparing)}"
            self._preparing.append(f"d[{self._keys[data]!r}] = {made}")
        return f"d[{self._keys[data]!r}]"

    def _over(self, body: str, indices: Sequence[Index]) -> str:
        """The letters are those of one line's indices. Their underscores keep them apart from d and q."""
        if not indices:
            return body
        letters = ", ".join(f"{self._word([one])}_" for one in indices)
        return f"at(lambda {letters}: {body}, {', '.join(str(one.size) for one in indices)})"

    def _places(self, subscripts: Sequence[Subscript]) -> str:
        def place(one: Subscript) -> str:
            if isinstance(one, Lookup):
                return f"{self._data(one.table)}[{', '.join(map(place, one.subscripts))}].astype(int)"
            base, offset = one if isinstance(one, Shift) else (one, 0)
            return str(base) if isinstance(base, int) else f"{self._word([base])}_" + f" + {offset}" * bool(offset)

        return ", ".join(map(place, subscripts))

    def _atom(self, atom: Atom, is_raw: bool) -> str:
        source, indices, power = atom.source, indices_of(atom), f" ** {atom.power:g}" * (atom.power != 1)
        if isinstance(source, Call):
            function = contraction.FUNCTIONS[source.name]
            library = "np." if hasattr(np, function.__name__) else "special."
            if inspect.getmodule(function) is contraction:
                library, self._called[function] = "", None
            arguments = ", ".join(self._sum(poly, indices, is_raw) for poly in source.arguments)
            values = f"(1.0 * {library}{function.__name__}({arguments})){power}"
            if is_raw or not is_known(*source.arguments):
                return values
            self._called[contraction.finite] = None
            return f"finite({values})"
        if isinstance(source, Statistic):
            array = f"q[{source.variable.name!r}]({source.name!r}{f', {atom.power:g}' * (atom.power != 1)})"
        elif isinstance(source, Data):
            array = self._data(source) + power
            if not is_raw and (not np.isfinite(source.entries).all() or atom.power < 0):
                array, self._called[contraction.finite] = f"finite({array})", None
            array = f"({array})" if array.endswith(power) and power else array
        else:
            array = f"aux[{self._keys[source]!r}]"
        return array if atom.subscripts == indices else self._over(f"{array}[{self._places(atom.subscripts)}]", indices)

    def _term(self, term: Term, out: Sequence[Index], is_raw: bool, is_whole: bool) -> str:
        if not term.atoms:
            return f"np.full({(1,) * len(out)}, {term.coefficient:.15g})" if is_whole else f"{term.coefficient:.15g}"
        equation = ",".join(self._word(indices_of(atom)) for atom in term.atoms) + "->" + self._word(out)
        arrays = ", ".join(self._atom(atom, is_raw) for atom in term.atoms)
        is_as_it_is = len(term.atoms) == 1 and indices_of(*term.atoms) == tuple(out)
        return f"{term.coefficient:.15g} * " * (term.coefficient != 1) + (
            arrays if is_as_it_is else f"product({equation!r}, {arrays})"
        )

    def _sum(self, poly: Poly, out: Sequence[Index], is_raw: bool = False) -> str:
        is_whole = not any(term.atoms for term in poly) and bool(out)  # so that a number has the axes of an array
        return " + ".join(self._term(term, out, is_raw, is_whole) for term in poly or (Term(0.0),))

    def _line(self, poly: Poly, out: Sequence[Index]) -> str:
        self._letters = {}
        self._word(out)
        return self._sum(poly, out)

    def _auxiliaries(self) -> str:
        body = [
            '"""The value of the function that each auxiliary variable stands for, and its mean."""',
            "aux = {}",
        ]
        for auxiliary in self._joint.auxiliaries:
            body += self._auxiliary(auxiliary)
        return '@np.errstate(divide="ignore")\n' + _function("auxiliaries(q, d, means=True)", [*body, "return aux"])

    def _auxiliary(self, one: Auxiliary) -> Iterator[str]:
        value, ndim = f"aux[{self._keys[one.value]!r}]", len(one.indices)
        yield f"# in the density of {one.statement!r}"
        yield "scores = ["
        for part in one.parts:
            indices = (*one.indices, *part.indices)
            yield f"    np.zeros({tuple(index.size for index in indices)}) + {self._line(part.score, indices)},"
        yield "]"
        if one.kind == "scale":
            yield f"{value}, slopes = -np.log(-scores[0]), [-1 / scores[0]]"
        elif one.kind == "logistic":
            yield "size = np.sqrt(np.maximum(-2 * scores[0], 1e-16))"
            yield f"{value}, slopes = -np.logaddexp(size / 2, -size / 2), [np.tanh(size / 2) / (2 * size)]"
        else:
            self._called[standalone.split] = None
            yield f"{value}, slopes = split(scores, {ndim})"
        yield "if means:"
        yield f"    weight = {self._line(one.weight, one.indices)}"
        if one.kind == "positive":
            yield f"    weight = weight * np.exp({value}) / -np.expm1(-np.exp({value}))"
        for at, part in enumerate(one.parts):
            spread = f"np.asarray(weight)[...{', None' * len(part.indices)}]"
            yield f"    aux[{self._keys[part.symbol]!r}] = {spread} * slopes[{at}]"
        if one.kind == "positive":
            self._called[contraction.log_expm1] = None
            yield f"{value} = log_expm1(np.exp({value}))"

    def _is_outside(self, variable: Variable) -> bool:
        weights = (term for one in self._joint.auxiliaries for term in one.weight)
        return any(atom.variable is variable for term in weights for atom in statistics_in(term))

    def _update(self, variable: Variable) -> str:
        name, rule, axis = (
            variable.name,
            self._compiled.rules[variable.name].name,
            self._joint.block_axes.get(variable.name),
        )
        body, shapes = ["aux = aux | auxiliaries(q, d, means=False)"] * self._is_outside(variable), dict[str, None]()
        body.append(f"natural = defaultdict(lambda: np.zeros({variable.shape}))")
        for _, term in self._joint.every_term():
            for atom in (atom for atom in statistics_in(term) if atom.variable is variable):
                key, indices = (
                    f"natural[{atom.name!r}, {atom.power:g}]",
                    tuple(dict.fromkeys(indices_in(atom.subscripts))),
                )
                if key not in shapes and (shape := shape_of(atom, self._joint.block_axes)) != variable.shape:
                    body.append(f"{key} = np.zeros({shape})")
                shapes[key], values = None, self._line((rest := term.without(atom),), indices if rest.atoms else ())
                if atom.subscripts == indices:
                    body.append(f"{key} += {values}")
                else:
                    body.append(
                        f"np.add.at({key}, {self._over(f'({self._places(atom.subscripts)},)', indices)}, {values})"
                    )
        if rule == "Tabulated":
            inner = [f"    {line}" for line in [f"q = state | {{{name!r}: at_nodes}}", *body, "return natural"]]
            bounds = ", ".join(map(_literal, (variable.low, variable.high)))
            lines = [
                "def coefficients(at_nodes, state=q, aux=aux):",
                *inner,
                "",
                f"return Tabulated.target(coefficients, q[{name!r}], {bounds})",
            ]
            return _function(f"{self._updates[name]}(q, d, aux)", lines)
        more = {"MultivariateNormal": axis, "MarkovChain": axis, "Wishart": 1, "InverseWishart": -1}.get(rule)
        target = f"{_CLASSES.get(rule, rule)}.target(natural{'' if more is None else f', {more}'})"
        return _function(
            f"{self._updates[name]}(q, d, aux)",
            [*body, f"return {f'tilted(natural, q[{name!r}])' if rule == 'TiltedDirichlet' else target}"],
        )

    def _sweep(self) -> str:
        body, variables = ["q = dict(q)"], {one.name: one for one in self._joint.variables}
        for phase in self._compiled.phases:
            is_stale = True
            for site in (site for group in phase for site in group):
                body += ["aux = auxiliaries(q, d)"] * is_stale + [f"q[{site!r}] = {self._updates[site]}(q, d, aux)"]
                is_stale = self._is_outside(variables[site])
        return _function("sweep(q, d)", [*body, "return q"])

    def _elbo(self) -> str:
        body = ["aux, total = auxiliaries(q, d, means=False), 0.0"]
        terms = [*self._joint.plain, *(term for one in self._joint.auxiliaries for term in one.outer)]
        body += [
            f"total += {self._line((term,), ())}" for term in sorted(terms, key=lambda one: abs(one.coefficient) < 1e20)
        ]
        return _function(
            "elbo(q, d)", [*body, "return float(total + sum(np.sum(factor.entropy()) for factor in q.values()))"]
        )

    def _start(self) -> str:
        def first(variable: Variable) -> str:
            rule, shape, axis = (
                self._compiled.rules[variable.name].name,
                variable.shape,
                self._joint.block_axes.get(variable.name),
            )
            near_one, noise = f"1 + rng.random({shape})", f"rng.standard_normal({shape})"
            if variable.support == "finite":
                weights = (
                    f"rng.dirichlet(np.ones({variable.states}), {(*shape, *[variable.states] * (axis is not None))})"
                )
                return f"Categorical({weights})" if axis is None else f"MarkovChain({weights}, {axis})"
            if variable.support == "matrix":
                rate, sign = f"np.zeros({shape}) + np.eye({shape[-1]})", 1 if rule == "Wishart" else -1
                return f"Wishart(np.full({shape}, {shape[-1] + 2.0}), {rate}, {sign})"
            if rule == "MultivariateNormal":
                assert axis is not None
                matrices = f"np.zeros({(*shape[:axis], *shape[axis + 1 :], 1, 1)}) + np.eye({shape[axis]})"
                return f"MultivariateNormal({noise}, np.moveaxis({matrices}, -2, {axis}), {axis})"
            if rule == "Tabulated":
                bounds = ", ".join(_literal(np.expand_dims(one, -1)) for one in (variable.low, variable.high))
                nodes = f"constrained(np.zeros({(*shape, 1)}) + np.linspace(-0.1, 0.1, {NODES}), {bounds})[0]"
                return f"Tabulated({nodes}, np.full({(*shape, NODES)}, 1 / {NODES}), 1.0)"
            arguments = {
                "Normal": [noise, near_one],
                "InverseGamma": [f"1 + {near_one}", near_one],
                "Dirichlet": [near_one],
            }
            family = _CLASSES.get(rule, rule)
            return f"{family}({', '.join(arguments.get(family, [near_one, near_one]))})"

        return _function(
            "start(rng)", ["return {", *(f"    {one.name!r}: {first(one)}," for one in self._joint.variables), "}"]
        )
