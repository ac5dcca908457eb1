"""From a table's columns to the design matrix of a regression, which formulaic builds."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.cells import read_covariate, read_numbers
from zipfact.counts.columns import Table
from zipfact.errors import InputError, listing
from zipfact.models.core.cells import Floats
from zipfact.models.core.formulas import Part, functions

INTERCEPT = "intercept"
MAX_LEVELS = 500
_MAX_SPREAD = 1e100


class Term(NamedTuple):
    """One column of a design matrix is (what `label` names − centre) / scale."""

    label: str
    centre: float
    scale: float

    @classmethod
    def listed(cls, saved: Sequence[Sequence[Any]]) -> tuple["Term", ...]:
        """Formats 3 and 4 leave out the intercept, and give a column, a level and a baseline for the label."""
        if all(len(term) == len(cls._fields) for term in saved):
            return tuple(cls(*term) for term in saved)
        others = (cls(name if level is None else f"{name}[{level}]", *rest) for name, level, _, *rest in saved)
        return (cls(INTERCEPT, 0.0, 1.0), *others)


def unscaling(terms: Sequence[Term]) -> Floats:
    """The matrix that takes coefficients of centred and scaled columns to those of the columns as given."""
    matrix = np.diag([1 / term.scale for term in terms])
    matrix[0] -= [term.centre / term.scale for term in terms]
    return matrix


class Design:
    """One linear predictor on the fitted rows, with what it learnt from them: levels, knots, centres and scales.

    Attributes:
        matrix: shape (n_rows, n_terms).
        offset: shape (n_rows,).
    """

    def __init__(self, part: Part, table: Table, categorical: Collection[str], first: Mapping[str, str]) -> None:
        """`first` gives the reference level of any column of text."""
        self._part, self._first, self._levels = part, first, dict[str, pd.Index]()
        frame = pd.DataFrame({name: self._learnt(table, name, name in categorical) for name in part.columns})
        frame = frame.reindex(pd.RangeIndex(len(table.frame)))
        matrix, self._spec, labels = _evaluated(list(part.terms), frame, table)
        self.offset, self._offset_spec = self._offsets(list(part.offsets), frame, table)
        self.terms = _standardised(matrix, labels)
        self.matrix = self._scaled(matrix)
        _refuse_collinear(self.matrix, labels)

    def of(self, table: Table) -> tuple[Floats, Floats]:
        """The matrix and the offset of other rows."""
        frame = pd.DataFrame({name: self._known(table, name) for name in self._part.columns})
        frame = frame.reindex(pd.RangeIndex(len(table.frame)))
        if frame.index.empty:
            return np.zeros((0, len(self.terms))), np.zeros(0)
        return self._scaled(_evaluated(self._spec, frame, table)[0]), self._offsets(self._offset_spec, frame, table)[0]

    def _scaled(self, matrix: Floats) -> Floats:
        matrix -= [term.centre for term in self.terms]
        matrix /= [term.scale for term in self.terms]
        return matrix

    def _offsets(self, spec: Any, frame: pd.DataFrame, table: Table) -> tuple[Floats, Any]:
        if not self._part.offsets:
            return np.zeros(len(frame)), None
        matrix, spec, labels = _evaluated(spec, frame, table)
        if len(labels) != len(self._part.offsets) or any(label.endswith("]") for label in labels):
            raise InputError(f"An offset must be numbers, and {listing(map(str, self._part.offsets))} has categories.")
        return matrix.sum(axis=1), spec

    def _learnt(self, table: Table, name: str, is_category: bool) -> Any:
        cells = filled(table, name)
        if cells.dtype == object or is_category or name in self._part.factors:
            codes, levels = coded(cells) if cells.dtype == object or is_category else pd.factorize(cells, sort=True)
            if cells.dtype == object and not (is_category or name in self._part.factors):
                _refuse_mixed(table, name, codes, levels)
            if len(levels) > MAX_LEVELS:
                raise InputError(
                    f"Column {name!r} has over {MAX_LEVELS} categories. Merge some, leave it out, or give each a "
                    f"random intercept with (1 | {name})."
                )
            if len(levels) == 1:
                raise _constant(name)
            if self._first.get(str(table.column(name))) in levels:
                order = np.argsort(levels != self._first[str(table.column(name))], kind="stable")
                codes, levels = np.argsort(order)[codes], levels[order]
            self._levels[name] = pd.Index(levels)
            if cells.dtype == object or is_category:
                return pd.Categorical.from_codes(codes, levels)
        return cells

    def _known(self, table: Table, name: str) -> Any:
        if (levels := self._levels.get(name)) is None:
            return read_numbers(table, table.column(name))
        is_text = levels.dtype.kind != "f"
        cells = as_labels(filled(table, name)) if is_text else read_numbers(table, table.column(name))
        if (new := (codes := levels.get_indexer(cells)) < 0).any():
            where, level = table.row(int(new.argmax())), cells[new].tolist()[0]
            raise InputError(f"Column {name!r} has {level!r} in {where}; the fit knows {listing(levels.tolist())}.")
        return pd.Categorical.from_codes(codes, levels) if is_text else cells


def filled(table: Table, column: str) -> NDArray[Any]:
    """Numbers or text, with no blank."""
    cells = table.frame[table.column(column)]
    if cells.dtype.kind == "O" and table.separator is None:  # each distinct cell is read once
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        read = read_covariate(Table(pd.DataFrame({column: distinct})), column)
        cells, blank = read[codes], pd.isna(read)[codes]
    else:
        blank = pd.isna(cells := read_covariate(table, table.column(column)))
    if blank.any():
        where = table.row(int(blank.argmax()))
        raise InputError(f"Column {column!r} is blank in {where}. Fill it in or remove the row.")
    return np.asarray(cells)


def as_labels(cells: NDArray[Any]) -> NDArray[Any]:
    return cells if cells.dtype == object else np.array([f"{cell:.15g}" for cell in cells], dtype=object)


def coded(cells: NDArray[Any]) -> tuple[NDArray[Any], pd.Index]:
    """The place of each cell among the distinct ones, which are text and in alphabetical order."""
    codes, distinct = pd.factorize(cells)
    places, levels = pd.factorize(as_labels(distinct), sort=True)
    return places[codes], pd.Index(levels, dtype=object)


def _evaluated(spec: Any, frame: pd.DataFrame, table: Table) -> tuple[Floats, Any, list[str]]:
    """From terms, or from the spec that they gave on the fitted rows, to a matrix, that spec and the labels."""
    from formulaic import Formula
    from formulaic.errors import DataMismatchWarning, FormulaicError

    source, options = (Formula(spec), {"na_action": "ignore"}) if isinstance(spec, list) else (spec, {})
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="error", category=DataMismatchWarning):
            made = source.get_model_matrix(frame, context=functions(), output="numpy", **options)
            matrix = np.array(made, dtype=float, order="F")
    except (FormulaicError, DataMismatchWarning, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"The formula does not suit {table.source}: {str(error).splitlines()[0]}") from None
    names = [re.sub(r"\[(?:T\.)?(?:(-?\d+)\.0|([^]]*))]", r"[\1\2]", name) for name in made.model_spec.column_names]
    labels = [INTERCEPT if name == "Intercept" else name for name in names]
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise InputError(
            f"The term {labels[column]} is {matrix[row, column]} in {table.row(row)}. Change it, or remove the row."
        )
    return matrix, made.model_spec, labels


def _standardised(matrix: Floats, labels: list[str]) -> tuple[Term, ...]:
    """Only an intercept can take up the centres."""
    terms, is_centred = [], labels[0] == INTERCEPT
    for at, (label, column) in enumerate(zip(labels, matrix.T, strict=True)):
        if is_centred and not at:
            terms.append(Term(label, 0.0, 1.0))
            continue
        if (spread := np.ptp(column) if is_centred else np.abs(column).max()) == 0:
            raise _constant(label)
        if not 1 / _MAX_SPREAD < spread < _MAX_SPREAD:
            raise InputError(f"Column {label!r} spans {spread:g}, too extreme to compute with. Change its units.")
        centre = float(column.mean()) if is_centred else 0.0
        terms.append(Term(label, centre, float(np.sqrt(np.mean((column - centre) ** 2)))))
    return tuple(terms)


def _constant(label: str) -> InputError:
    return InputError(f"Column {label!r} is the same in every row, so its effect cannot be learnt. Leave it out.")


def _refuse_mixed(table: Table, column: str, codes: NDArray[Any], levels: pd.Index) -> None:
    """A slip in a column of numbers must not turn it into hundreds of categories."""
    text = pd.to_numeric(pd.Series(levels).str.replace(",", "."), errors="coerce").isna().to_numpy()[codes]
    if 0 < text.mean() < 0.5:
        at = int(text.argmax())
        raise InputError(
            f"Column {column!r} is mostly numbers but has {levels[codes[at]]!r} in {table.row(at)}. "
            f"Correct it, or make it a category with C({column}) or --categorical."
        )


def _refuse_collinear(matrix: Floats, labels: list[str]) -> None:
    from scipy.linalg.lapack import dpotrf

    if len(matrix) < matrix.shape[1]:
        raise InputError(f"{len(matrix)} rows cannot determine {matrix.shape[1]} coefficients. Use fewer columns.")
    # On the diagonal is what is left of each column once those before it are taken out.
    root, failed = dpotrf(matrix.T @ matrix / len(matrix))
    lost = [*np.flatnonzero(np.diag(root)[: failed - 1 if failed else None] < 1e-6), *[failed - 1] * bool(failed)]
    if lost:
        raise InputError(f"{labels[lost[0]]!r} follows from the other columns. Leave one out.")
