"""From a table's columns to the design matrix of a regression."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.cells import read_covariate, read_numbers
from zipfact.counts.columns import Table
from zipfact.errors import InputError, listing

MAX_LEVELS = 500
_MAX_SPREAD = 1e100


class Term(NamedTuple):
    """One column of a design matrix: (a number, or whether a category is `level`, − centre) / scale."""

    column: str
    level: str | None
    baseline: str | None  # the category's level that has no term
    centre: float
    scale: float

    @property
    def label(self) -> str:
        return self.column if self.level is None else f"{self.column}[{self.level}]"


def find_terms(table: Table, columns: Sequence[str], categorical: Collection[str]) -> tuple[Term, ...]:
    """A term for each numeric column, and for each level but the alphabetically first of a text column."""
    terms = []
    for asked in columns:
        column = str(table.column(asked))
        cells = _filled(table, column)
        if cells.dtype == object and asked not in categorical:
            _refuse_mixed(table, column, cells)
        if cells.dtype == object or asked in categorical:
            labels = _labels(cells)
            baseline, *levels = sorted(set(labels))
            if len(levels) > MAX_LEVELS:
                raise InputError(f"Column {column!r} has over {MAX_LEVELS} categories. Merge some, or leave it out.")
            found = [(level, baseline, labels == level) for level in levels]
        else:
            found = [(None, None, cells)]
        if not found or (spread := np.ptp(found[0][2].astype(float))) == 0:
            raise InputError(f"Column {column!r} is the same in every row, as the intercept is. Leave it out.")
        if not 1 / _MAX_SPREAD < spread < _MAX_SPREAD:
            raise InputError(f"Column {column!r} spans {spread:g}, too extreme to compute with. Change its units.")
        terms += [Term(column, level, first, float(np.mean(x)), float(np.std(x))) for level, first, x in found]
    _refuse_collinear(design_matrix(table, terms), terms)
    return tuple(terms)


def design_matrix(table: Table, terms: Sequence[Term]) -> NDArray[np.float64]:
    """Shape (n_rows, 1 + n_terms), the intercept first."""
    matrix = np.ones((len(table.frame), 1 + len(terms)))
    for column in dict.fromkeys(term.column for term in terms):
        own = {at: term for at, term in enumerate(terms, start=1) if term.column == column}
        first = next(iter(own.values()))
        if first.level is None:
            cells: NDArray[Any] = read_numbers(table, table.column(column))
        else:
            cells = _labels(_filled(table, column))
            levels = [first.baseline, *(term.level for term in own.values())]
            if (new := ~pd.Index(cells).isin(levels)).any():
                where = table.row(int(new.argmax()))
                raise InputError(
                    f"Column {column!r} has {cells[new][0]!r} in {where}; the fit knows {listing(levels)}."
                )
        for at, term in own.items():
            matrix[:, at] = ((cells if term.level is None else cells == term.level) - term.centre) / term.scale
    return matrix


def _filled(table: Table, column: str) -> NDArray[Any]:
    cells = read_covariate(table, table.column(column))
    if (blank := pd.isna(cells)).any():
        raise InputError(
            f"Column {column!r} is blank in {table.row(int(blank.argmax()))}. Fill it in or remove the row."
        )
    return cells


def _labels(cells: NDArray[Any]) -> NDArray[Any]:
    return cells if cells.dtype == object else np.array([f"{cell:.15g}" for cell in cells], dtype=object)


def _refuse_mixed(table: Table, column: str, cells: NDArray[Any]) -> None:
    """A slip in a column of numbers must not turn it into hundreds of categories."""
    text = pd.to_numeric(pd.Series(cells).str.replace(",", "."), errors="coerce").isna().to_numpy()
    if 0 < text.mean() < 0.5:
        raise InputError(
            f"Column {column!r} is mostly numbers but has {cells[text][0]!r} in {table.row(int(text.argmax()))}. "
            "Correct it, or list the column as categorical."
        )


def _refuse_collinear(matrix: NDArray[np.float64], terms: Sequence[Term]) -> None:
    if len(matrix) < matrix.shape[1]:
        raise InputError(f"{len(matrix)} rows cannot determine {matrix.shape[1]} coefficients. Use fewer columns.")
    # Each is what is left of a column once those before it are taken out.
    left = np.abs(np.diag(np.linalg.qr(matrix, mode="r")))[1:] / np.sqrt(len(matrix))
    if (left < 1e-7).any():
        raise InputError(f"{terms[int((left < 1e-7).argmax())].label!r} follows from the other columns. Leave one out.")
