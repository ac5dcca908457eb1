"""From the cells of a column to ids and numbers, naming the row of any cell that will not do."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.columns import BLANKS, Table, as_numbers
from zipfact.counts.ids import as_index, spelled
from zipfact.errors import InputError, InputWarning

_SHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NULL!|NUM!|SPILL!)( \(cell \w+\))?")


def read_ids(table: Table, column: Hashable, what: str) -> tuple[NDArray[np.intp], pd.Index]:
    """A code for each row, and the id behind each code."""
    try:
        codes, distinct = pd.factorize(table.frame[column])
    except (TypeError, NotImplementedError):
        raise InputError(
            f"Column {column!r} of {table.source} holds lists or the like, not ids. Put one {what} on each row."
        ) from None
    ids = as_index(distinct.tolist())
    if table.is_file and table.separator is None:
        ids = as_index(map(spelled, ids))
    missing = np.append(ids == "", True)[codes]
    if missing.any():
        raise InputError(
            f"There is no {what} in {table.row(int(missing.argmax()))}: {missing.sum():,} of {len(codes):,} rows lack "
            "one. Fill them in, or leave them out with --drop-missing-ids (drop_missing_ids=True in Python)."
        )
    for code, id_ in enumerate(ids if table.separator is not None and table.layout is None else ()):
        if (spans := table.separator and "\n" in id_) or _SHEET_ERROR.fullmatch(id_):
            fault = "spans lines. Look for a stray quote" if spans else f"is the error {id_!r}. Correct that cell"
            raise InputError(f"The {what} in {table.row(int((codes == code).argmax()))} {fault}.")
    if table.is_file:
        # Ids that differ in case may well be two, but not those that differ only in how a letter is encoded.
        warn_of_twins((id_ for id_ in ids if not id_.isascii()), column, partial(unicodedata.normalize, "NFC"))
    return codes, ids


def read_labels(table: Table, column: Hashable) -> NDArray[np.object_]:
    """Text, with "" for a blank and bars between the parts of a list; shape (n_rows,)."""

    def as_text(cell: Any) -> str:
        if isinstance(cell, list | tuple | np.ndarray):
            return "|".join(map(str, cell))
        return "" if pd.isna(cell) else spelled(cell) if table.is_file else str(cell)

    cells = table.frame[column]
    labels = np.array(cells if table.separator is not None else [as_text(cell) for cell in cells], dtype=object)
    for at in np.flatnonzero([*map(bool, map(_SHEET_ERROR.fullmatch, labels))])[:1]:
        raise InputError(f"Column {column!r} has the error {labels[at]!r} in {table.row(at)}. Correct that cell.")
    return labels


def read_numbers(table: Table, column: Hashable, *, optional: bool = False) -> NDArray[np.float64]:
    """Finite numbers, shape (n_rows,). An `optional` column may have blanks, which become NaN."""
    cells = table.frame[column]
    if cells.dtype.kind in "mM":
        raise InputError(f"Column {column!r} of {table.source} holds times, not amounts. Choose another column.")
    if cells.dtype.kind in "biuf":
        numbers: NDArray[np.float64] = cells.to_numpy(dtype=float, na_value=np.nan)
        blank = np.isnan(numbers)
    else:
        codes, distinct = pd.factorize(cells)
        text = pd.Series([str(cell) for cell in distinct], dtype=object)
        if not optional:
            _refuse_ambiguous(table, text, codes)
        numbers = np.append(as_numbers(text), np.nan)[codes]
        blank = np.append(text.isin(BLANKS), True)[codes]
    bad = ~np.isfinite(numbers) & ~(blank & optional)
    if bad.any():
        at = int(bad.argmax())
        raise InputError(
            f"{_holder(table, column)} {str(cells.iloc[at])!r} in {table.row(at)}, which is not a finite number. "
            "Correct it or remove the row."
        )
    return numbers


def read_amounts(table: Table, column: Hashable) -> NDArray[np.float64]:
    """Counts or ratings, shape (n_rows,). Fractions are kept as they are."""
    amounts = read_numbers(table, column)
    if (amounts < 0).any():
        at = int((amounts < 0).argmax())
        raise InputError(
            f"{_holder(table, column)} the negative value {amounts[at]:g} in {table.row(at)}. "
            "Counts and ratings start at 0: correct it or remove the row."
        )
    return amounts


def read_values(table: Table, roles: Mapping[str, Hashable]) -> NDArray[np.float64]:
    return read_amounts(table, roles["value"]) if "value" in roles else np.ones(len(table.frame))


def read_covariate(table: Table, column: Hashable) -> NDArray[Any]:
    """Numbers, with NaN for a blank; or text, with None for a blank. A file's column is numbers if all of it is."""
    cells = table.frame[table.column(column)]
    if cells.dtype.kind in "biuf":
        return read_numbers(table, column, optional=True)
    text = cells.astype(object)
    if pd.api.types.infer_dtype(text) != "string":
        text = text.map(str, na_action="ignore").astype(object)
    blank = (text.isna() | text.isin(BLANKS)).to_numpy()
    codes, distinct = pd.factorize(text[~blank])
    if table.separator is None or np.isnan(as_numbers(distinct)).any():
        labels: NDArray[Any] = text.to_numpy(copy=True)
        labels[blank] = None
        return labels
    _refuse_ambiguous(replace(table, frame=table.frame[~blank]), pd.Series(distinct), codes)
    return read_numbers(table, column, optional=True)


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().strip(" .")


def warn_of_twins(labels: Iterable[str], column: Hashable, likeness: Callable[[str], str] = _folded) -> None:
    """Labels are taken as typed, but "York" beside "york" is more likely a slip than two places."""
    seen: dict[str, str] = {}
    for label in labels:
        twin = seen.setdefault(likeness(label), label)
        if twin != label:
            message = (
                f"Column {column!r} has both {twin!r} and {label!r}, which are kept apart. Spell them alike to merge."
            )
            warnings.warn(message, InputWarning, stacklevel=2)
            return


def _holder(table: Table, column: Hashable) -> str:
    return f"Column {column!r} has" if table.layout is None else "There is"


def _refuse_ambiguous(table: Table, text: pd.Series, codes: NDArray[np.intp]) -> None:
    """1,234 may be a thousand or a fraction, and so may 1.234 beside semicolons or decimal commas."""
    for mark in ",." if table.separator == ";" or text.str.contains(",").any() else ",":
        grouped = text.str.fullmatch(rf"[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+").to_numpy(dtype=bool)
        surely_decimal = text.str.contains(mark, regex=False).to_numpy(dtype=bool) & ~grouped
        if grouped.any() and not surely_decimal.any():
            at = int((codes == grouped.argmax()).argmax())
            raise InputError(
                f"{text[codes[at]]!r} in {table.row(at)} could hold a thousands separator or a decimal mark. "
                "Save the numbers without thousands separators."
            )


def warn_of_footer(table: Table, column: Hashable, without_counts: pd.Index, side: str) -> None:
    """A note below a file's table, such as its source, reads as one more id: the only one with no other cell."""
    frame = table.frame
    if not table.is_file or frame.shape[1] < 2 or (last := frame[column].iloc[-1]) not in without_counts:
        return
    is_bare = (frame.loc[:, frame.columns != column].tail(1000) == "").all(axis="columns")
    if is_bare.iloc[-1] and is_bare.sum() == 1:
        message = (
            f"Took {last!r}, alone in {table.row(len(frame) - 1)}, for one more {side}. If it is a note, remove it."
        )
        warnings.warn(message, InputWarning, stacklevel=2)
