"""A regression's formula, parsed by formulaic.

formulaic evaluates a term as Python, and a formula may come from a saved fit. So a term may hold only columns,
constants, arithmetic and the functions that are listed here.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from zipfact.errors import InputError, listing

_ARITHMETIC = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "minimum", "maximum")
_CATEGORIES = ("C", "factor", "relevel")
_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly", "contr.treatment", "contr.sum", "contr.helmert")
_FUNCTIONS = (*_ARITHMETIC, "I", "offset", "center", "scale", "poly", "bs", "cr", *_CATEGORIES, *_CONTRASTS)
_QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
_GROUP = re.compile(r"(?:\+\s*)?\(\s*1\s*\|\s*(?:`([^`]+)`|([\w.]+))\s*\)")
_DOT = re.compile(rf"{_QUOTED}|(?<![\w.])(\.)(?![\w.])")
_EXAMPLE = '"count ~ a * b + log(c) | d"'


class Part(NamedTuple):
    """One linear predictor."""

    terms: tuple[Any, ...]  # formulaic's
    offsets: tuple[Any, ...]  # likewise
    columns: tuple[str, ...]  # that they read
    factors: tuple[str, ...] = ()  # those of the columns that a term takes as categories


class Parsed(NamedTuple):
    response: str | None
    rate: Part
    zero: Part | None
    group: str | None  # the column of (1 | group)


def functions() -> dict[str, Any]:
    """What a term may call beside formulaic's own functions."""
    from formulaic.transforms import TRANSFORMS

    category, contrasts = TRANSFORMS["C"], TRANSFORMS["contr"]
    return {
        **{name: getattr(np, name) for name in _ARITHMETIC},
        "offset": TRANSFORMS["I"],
        "factor": category,
        "relevel": lambda values, ref: category(values, contrasts.treatment(ref)),
    }


def has_dot(formula: str) -> bool:
    return any(found[1] for found in _DOT.finditer(formula))


def with_dot_as(columns: Iterable[str], formula: str) -> str:
    """A lone dot stands for all of these columns."""
    every = f"({' + '.join(name if name.isidentifier() else f'`{name}`' for name in columns) or 1})"
    return _DOT.sub(lambda found: every if found[1] else found[0], formula)


def part_of(columns: Iterable[str], offset: str | None = None) -> Part:
    """An intercept, and each column as it stands."""
    from formulaic.parser.types import Factor, Term

    def plain(names: Iterable[str]) -> tuple[Any, ...]:
        return tuple(Term([Factor(name, eval_method="lookup")]) for name in names)

    names, offsets = tuple(dict.fromkeys(columns)), () if offset is None else (offset,)
    return Part((Term([Factor("1", eval_method="literal")]), *plain(names)), plain(offsets), (*names, *offsets))


@lru_cache(maxsize=32)
def parse(formula: str) -> Parsed:
    """RESPONSE ~ RATE | ZERO, as in R's pscl, with lme4's (1 | group) among the terms of the rate."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError

    groups = list(_GROUP.finditer(formula))
    if len(groups) > 1 or (groups and "|" in re.sub(_QUOTED, "", formula[: groups[0].start()])):
        raise InputError("A formula may have one random intercept, (1 | group), among the terms of the rate.")
    text = _GROUP.sub(lambda found: "" if found[0][0] == "+" else "1", with_dot_as((), formula))
    if re.search(r"\([^()]*\|", re.sub(_QUOTED, "", text)):
        raise InputError(f"The formula {formula!r} has a random effect other than (1 | group), which is the only kind.")
    try:
        parsed = Formula(_in_python(text))
    except (FormulaicError, SyntaxError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot read the formula {formula!r}: {cause}. Write it like {_EXAMPLE}.") from None
    left, right = getattr(parsed, "lhs", ()), getattr(parsed, "rhs", ())
    named = [factor for term in left for factor in term.factors] if not isinstance(left, tuple) else []
    if len(named) != 1 or named[0].eval_method.value != "lookup":
        raise InputError(f"The formula {formula!r} must begin with the column of counts and ~, like {_EXAMPLE}.")
    rate, *zero = map(_part, right if isinstance(right, tuple) else (right,))
    if len(zero) > 1:
        raise InputError(f"The formula {formula!r} has more than two parts. Write it like {_EXAMPLE}.")
    if named[0].expr in (name for part in (rate, *zero) for name in part.columns):
        raise InputError(f"The formula explains {named[0].expr!r} by itself. Leave it out after ~.")
    return Parsed(named[0].expr, rate, next(iter(zero), None), groups[0][1] or groups[0][2] if groups else None)


def _in_python(text: str) -> str:
    """R's spellings: a power by ^, as.factor, and dots in the name of a column."""

    def respelled(found: re.Match[str]) -> str:
        return "**" if found["power"] else "" if found["cast"] else f"`{found[0]}`" if found["dotted"] else found[0]

    dotted = r"\b(?!contr\.)[A-Za-z_]\w*(?:\.\w+)+\b(?![.\w]|\s*\()"
    return re.sub(rf"{_QUOTED}|(?P<power>\^)|(?P<cast>\bas\.(?=factor\())|(?P<dotted>{dotted})", respelled, text)


def _part(formula: Any) -> Part:
    from formulaic.utils.code import sanitize_variable_names

    terms, offsets, columns, factors = list[Any](), list[Any](), list[str](), list[str]()
    for term in formula:
        is_offset = any(factor.expr.startswith("offset(") for factor in term.factors)
        if is_offset and len(term.factors) > 1:
            raise InputError(f"An offset has no coefficient, so it cannot be in the interaction {term}. Add it with +.")
        (offsets if is_offset else terms).append(term)
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                columns.append(factor.expr)
            elif factor.eval_method.value == "python":
                aliases: dict[str, str] = {}
                code = ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval").body
                names = [aliases.get(name, name) for name in _columns_in(code, factor.expr)]
                columns += names
                if isinstance(code, ast.Call) and ast.unparse(code.func) in _CATEGORIES and code.args:
                    factors += names if isinstance(code.args[0], ast.Name) else []
    if not terms:
        raise InputError("Each part of a formula needs a term. Write 1 for an intercept alone.")
    return Part(tuple(terms), tuple(offsets), tuple(dict.fromkeys(columns)), tuple(factors))


def _columns_in(node: ast.expr, term: str) -> Iterator[str]:
    """It refuses whatever is not plain arithmetic on them."""
    match node:
        case ast.Name(name) if not name.startswith("__") and name != "np":
            yield from () if name in _CONTRASTS else (name,)
        case ast.Attribute() if ast.unparse(node) in _CONTRASTS:
            pass
        case ast.Constant(value) if not re.search(r"""["'`\\\n]""", str(value)):
            pass
        case ast.List(parts) | ast.Tuple(parts):
            for part in parts:
                yield from _columns_in(part, term)
        case ast.UnaryOp(_, operand):
            yield from _columns_in(operand, term)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            names = [*_columns_in(left, term), *_columns_in(right, term)]
            if not names and not isinstance(operator, ast.Div):  # whole numbers can grow without end
                raise InputError(f"The term {term} does arithmetic on constants alone. Write the result.")
            yield from names
        case ast.Call(function, arguments, keywords) if _is_allowed(ast.unparse(function)):
            for argument in (*arguments, *(keyword.value for keyword in keywords)):
                yield from _columns_in(argument, term)
        case _:
            raise InputError(
                f"A formula cannot hold {ast.unparse(node)}. A term is arithmetic on columns, with "
                f"{listing(_FUNCTIONS, most=len(_FUNCTIONS))}. Make anything else a column of the table."
            )


def _is_allowed(function: str) -> bool:
    return function in _FUNCTIONS or function.removeprefix("np.") in _ARITHMETIC
