"""Terms as a paper prints them, in plain text or in LaTeX."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import count
from types import MappingProxyType

from zipfact.inference.compiler.axes import Axes, Axis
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
    Symbol,
    Term,
    alone,
    indices_of,
    is_known,
    renamed,
    scaled,
)

# As an atom's source, [first subscript = second subscript].
MATCH = Symbol("=")

_LETTERS = {True: "nmjtsrpq", False: "kldcgh"}  # for long axes, and for short ones
_LONG_AXIS = 25
_LINE_WIDTH = 100
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_SIGNS = {"lt": "<", "le": "≤", "gt": ">", "ge": "≥", "eq": "=", "ne": "≠", "and": "∧", "or": "∨"}
_IN_LATEX = {
    "−": "-",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "∧": r"\wedge ",
    "∨": r"\vee ",
    "′": "'",
    "∞": r"\infty ",
}
_IN_LATEX |= {"Γ": r"\Gamma ", "∝": r"\propto ", "←": r"\leftarrow ", "~": r"\sim ", "|": r"\mid ", "·": r"\cdot "}
_IN_LATEX |= {"ψ": r"\psi ", "Σ": r"\sum ", "√": r"\surd ", "⁻¹": "^{-1}", "ᵀ": r"^\top ", "²": "^2"}
_IN_LATEX |= {"φ": r"\phi ", "ω": r"\omega ", "ξ": r"\xi ", "λ": r"\lambda "}

Names = Mapping[Index, str]


class Notation:
    """Attributes:
    labels: of the arrays that have no name of their own.
    """

    def __init__(
        self,
        axes: Axes,
        letters: Mapping[Axis, str],
        block_axes: Mapping[str, int],
        taken: Iterable[str] = (),
        is_latex: bool = False,
    ) -> None:
        """`letters` are those of some axes, and `taken` the program's own names, which no letter or label may be."""
        self._axes, self._block_axes, self.is_latex = axes, block_axes, is_latex
        self._taken = {*taken}
        self._letters = {axis: letter for axis, letter in letters.items() if letter not in self._taken}
        self.labels: dict[Source, str] = {}
        self.constants: list[Data] = []

    def label(self, symbol: Symbol, letter: str) -> None:
        number = next(n for n in count(1) if (letter + str(n) * (n > 1)) not in self._taken)
        self._taken.add(text := letter + str(number) * (number > 1))
        self.labels[symbol] = f"{letter}^{{({number})}}" if self.is_latex and number > 1 else text

    def finished(self, line: str) -> str:
        return (
            re.sub("|".join(map(re.escape, _IN_LATEX)), lambda found: _IN_LATEX[found[0]], line)
            if self.is_latex
            else line
        )

    def word(self, text: str) -> str:
        """Upright. A user's name stays text, whatever it holds."""
        if not self.is_latex:
            return "".join(letter if letter.isprintable() else " " for letter in text)
        if text in ("log", "exp", "det", "cosh"):
            return f"\\{text}"
        special = {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim ", " ": r"\ "}
        escaped = re.sub(
            r"[^A-Za-z0-9]", lambda m: special.get(m[0], "\\" * (m[0] in "_{}$%&#") + m[0] * m[0].isprintable()), text
        )
        return rf"\mathrm{{{escaped}}}"

    def name(self, text: str) -> str:
        if (
            self.is_latex
            and text.lower() in _GREEK.split()
            and (text.islower() or text in ("Lambda", "Sigma", "Omega", "Theta"))
        ):
            return f"\\{text}"
        return text if len(text) == 1 and (text.isalpha() or not self.is_latex) else self.word(text)

    def indexed(self, name: str, subscripts: Sequence[str]) -> str:
        if not (subscripts := [one for one in subscripts if one]):
            return name
        return f"{{{name}}}_{{{','.join(subscripts)}}}" if self.is_latex else f"{name}[{','.join(subscripts)}]"

    def raised(self, base: str, power: float) -> str:
        if power == 1:
            return base
        return (
            f"{{{base}}}^{{{number(power)}}}"
            if self.is_latex
            else f"{base}²"
            if power == 2
            else f"{base}^{number(power)}"
        )

    def expected(self, text: str) -> str:
        return rf"\mathbb{{E}}[{text}]" if self.is_latex else f"E[{text}]"

    def summed(self, letters: Sequence[str], body: str) -> str:
        if not (letters := [one for one in letters if one]):
            return body
        joined = ",".join(letters)
        return f"Σ_{{{joined}}} {body}" if self.is_latex or len(joined) > 1 else f"Σ_{joined} {body}"

    def named(
        self, indices: Iterable[Index], names: Names = MappingProxyType({}), axes: Sequence[Axis] | None = None
    ) -> Names:
        """With a letter for each of these too: its axis's own, primed if that is in use."""
        names = dict(names)
        for at, index in enumerate(indices):
            if index.size == 1 or index.is_of_nodes:
                names[index] = ""
                continue
            axis = axes[at] if axes else self._axes.of(index)
            if axis not in self._letters:
                pool = _LETTERS[index.size > _LONG_AXIS] + _LETTERS[index.size <= _LONG_AXIS]
                self._letters[axis] = next(
                    (one for one in pool if one not in (*self._letters.values(), *self._taken)), "v"
                )
            letter = self._letters[axis]
            while letter in names.values():
                letter += "′"
            names.setdefault(index, letter)
        return names

    def subscript(self, one: Subscript, names: Names) -> str:
        if isinstance(one, Lookup):
            return self._data(Atom(one.table, one.subscripts), names)
        if isinstance(one, Shift):
            return names[one.base] + f"+{one.offset}" * bool(one.offset)
        return str(one) if isinstance(one, int) else "" if one.is_of_nodes else names[one]

    def poly(self, poly: Poly, names: Names, expect: bool = False) -> str:
        """With `expect`, each statistic stands under an expectation."""
        ordered = sorted(poly, key=lambda term: (bool(term.summed), not is_known((term,)), len(term.atoms)))
        text = "".join(f" {'−' if one.coefficient < 0 else '+'} {self._term(one, names, expect)}" for one in ordered)
        return (text[3:] if text.startswith(" +") else f"−{text[3:]}") if text else "0"

    def _term(self, term: Term, names: Names, expect: bool) -> str:
        nodes = {index for index in term.summed if index.is_of_nodes}
        bound = [index for index in indices_of(*term.atoms) if index in term.summed - nodes]
        names = self.named(bound, names)
        atoms = [atom for atom in term.atoms if not atom.is_a("weights")]
        inside = [atom for atom in atoms if nodes & {*indices_of(atom)} and not isinstance(atom.source, Symbol)]
        factors = [self.atom(atom, names, expect) for atom in atoms if atom not in inside]
        if inside:
            together = self._times(self.atom(atom, names, False) for atom in inside)
            factors.append(self.expected(together) if expect else together)
        front = [number(abs(term.coefficient))] * (abs(term.coefficient) != 1 or not factors)
        return self._times([*front, self.summed([names[index] for index in bound], self._times(factors))])

    def _times(self, factors: Iterable[str]) -> str:
        return (r"\ " if self.is_latex else " ").join(filter(None, factors))

    def atom(self, atom: Atom, names: Names, expect: bool = False) -> str:
        source = atom.source
        if isinstance(source, Data):
            return self.raised(self._data(atom, names), atom.power)
        if isinstance(source, Call):
            return self._call(source, atom.power, names)
        places = [
            self.subscript(one, names) for one in (atom.subscripts[:-1] if atom.is_a("nodes") else atom.subscripts)
        ]
        if source is MATCH:
            return f"[{' = '.join(places)}]"
        if isinstance(source, Symbol):
            text = self.indexed(self.labels.get(source, source.name), places)
        else:
            text = self._statistic(source, places, atom.power)
        if expect and atom.is_a("indicator", "pair"):
            return f"q({text[1:-1]})"
        return self.expected(text) if expect and not atom.is_a("nodes") else text

    def _statistic(self, source: Statistic, places: list[str], power: float) -> str:
        name, ndim, log = self.name(source.variable.name), len(source.variable.shape), self.word("log")
        places = ["" if source.variable.shape[axis : axis + 1] == (1,) else one for axis, one in enumerate(places)]
        own, more = self.indexed(name, places[:ndim]), places[ndim:]
        match source.name:
            case "log" | "log_complement":
                text = f"{log} {own}" if source.name == "log" else f"{log}(1 − {own})"
                return text if power == 1 else self.raised(f"({text})", power)
            case "complement":
                return self.raised(f"(1 − {own})", power)
            case "log_det":
                return f"{log} {self.word('det')} {own}"
            case "inverse":
                return self.indexed(f"({name}⁻¹)", places)
            case "indicator":
                return f"[{own} = {more[0]}]"
            case "pair" | "outer":
                axis = self._block_axes.get(source.variable.name, 0)
                before = places[axis][:-2] if places[axis].endswith("+1") else f"{places[axis]}−1"
                other = self.indexed(
                    name, [*places[:axis], more[0] if len(more) == 1 else before, *places[axis + 1 : ndim]]
                )
                return self._times([own, other]) if len(more) == 1 else f"[{other} = {more[0]}, {own} = {more[1]}]"
        return self.raised(own, power)

    def _data(self, atom: Atom, names: Names) -> str:
        data = atom.source
        assert isinstance(data, Data)
        if data.recipe and not data.name:
            poly, indices = data.recipe
            poly = tuple(renamed(term, dict(zip(indices, atom.subscripts, strict=True))) for term in poly)
            return self.grouped(poly, names)
        if not data.name and data not in self.labels:
            self.constants.append(data)
            self.labels[data] = self.word(f"c{len(self.constants)}")
        label = self.name(data.name) if data.name else self.labels[data]
        return self.indexed(label, [self.subscript(one, names) for one in atom.subscripts])

    def grouped(self, poly: Poly, names: Names, expect: bool = False) -> str:
        is_single = len(poly) == 1 and len(poly[0].atoms) < 2 and poly[0].coefficient > 0 and not poly[0].summed
        is_single = is_single and (not poly[0].atoms or poly == alone(poly[0].atoms[0]))
        text = self.poly(poly, names, expect)
        return text if is_single or not poly else f"({text})"

    def _call(self, call: Call, power: float, names: Names) -> str:
        texts = [self.poly(poly, names) for poly in call.arguments]
        if call.name == "exp":
            return f"{self.word('exp')}({self.poly(scaled(call.arguments[0], power), names)})"
        if call.name == "wrap":
            text = self.grouped(call.arguments[0], names)
        elif call.name == "pow":
            text = (
                f"{{{self.grouped(call.arguments[0], names)}}}^{{{texts[1]}}}"
                if self.is_latex
                else "^".join(self.grouped(one, names) for one in call.arguments)
            )
        elif call.name in _SIGNS:
            text = f"[{f' {_SIGNS[call.name]} '.join(texts)}]"
        elif call.name == "log_expm1":
            text = f"{self.word('log')}({self.word('exp')}({texts[0]}) − 1)"
        else:
            text = (
                f"{self.word('log')} Γ" if call.name == "lgamma" else self.word(call.name)
            ) + f"({', '.join(texts)})"
        return self.raised(text, power)


def wrapped(formula: str) -> list[str]:
    """In lines that break before a sign, where no brace or bracket is open."""
    lines = [""]
    for part in re.split(r"(?= [+−] )", formula):
        is_open = any(lines[-1].count(left) != lines[-1].count(right) for left, right in ("{}", "[]"))
        if (
            len(lines[-1]) > _LINE_WIDTH / 3
            and not is_open
            and len(re.sub(r"\\[A-Za-z]+|[{}^]", "", lines[-1] + part)) > _LINE_WIDTH
        ):
            lines.append("")
        lines[-1] += part
    return [line.strip() for line in lines]


def number(value: float) -> str:
    if abs(value) >= -LOG_ZERO / 1e6:
        return "∞"
    near = Fraction(value).limit_denominator(12)
    is_ratio = abs(near - value) < 1e-12 and len(f"{value:.6g}") > 6 and near.denominator > 1
    return (str(near) if is_ratio else f"{value:.6g}").replace("-", "−")
