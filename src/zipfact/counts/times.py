"""A column of dates or times, however they are spelled, as numbers that keep their order."""

import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from zipfact.counts.columns import Table, is_time_name
from zipfact.errors import InputError, listing

_NUMBER = r"-?\d+([.,]\d+)?([eE][+-]?\d+)?"
_YEAR_LAST = r"(\d{3,4}|\d{1,2}\.)(19|20)\d\d"
_DAY_AND_MONTH = r"^(\d{1,2})[/.\- ] ?(\d{1,2})[/.\- ] ?(?:\d{4}|\d{2})(?!\d)"
# Without a year, the parser would fill in this one or the year 1.
_WITH_YEAR = r"\d{4}|\d{1,2}[/.\- ]+\w+[/.\-, ]+\d{2}(?![\d:])|[^\W\d]{3,}\.? \d{1,2}, ?\d{2}(?![\d:])"
_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")


def time_column(table: Table, given: str | None, taken: Mapping[str, Hashable]) -> Hashable:
    """The column asked for, else the only one named like a time, else the only one that has no other role."""
    if given is not None:
        return table.column(given)
    spare: list[Hashable] = [name for name in table.frame.columns if name not in taken.values()]
    candidates = [name for name in spare if is_time_name(name)] or [name for name in spare if _is_bare(name)]
    if len(candidates) != 1:
        raise InputError(
            f"Cannot tell which column of {table.source} holds the time: it has {listing(table.frame.columns)}. "
            "Name one with --time-column (time_column= in Python), or choose another split."
        )
    return candidates[0]


def read_times(table: Table, column: Hashable, spelling: str | None = None) -> NDArray[np.float64]:
    """Shape (n_rows,). Dates become seconds, in UTC unless they name a zone; plain numbers stay as they are.

    Args:
        spelling: a `strptime` format, for dates that cannot be read without one.
    """
    codes, distinct = pd.factorize(table.frame[column], use_na_sentinel=False)
    text = pd.Series([str(cell).strip() for cell in distinct], dtype=object)

    def example(among: pd.Series) -> str:
        at = int(among.to_numpy().argmax())
        return f"{text[at]!r} in {table.row(int((codes == at).argmax()))}"

    is_number = text.str.fullmatch(_NUMBER).astype(bool)
    if spelling is not None:
        try:
            times = _seconds(text, spelling)
        except ValueError as error:
            raise InputError(f"{spelling!r} is no time format ({error}). Give one such as %d/%m/%Y.") from None
    elif text.str.fullmatch(_YEAR_LAST).all():
        times = pd.Series(np.nan, index=text.index)  # as numbers, 31012024 and 01.2024 would sort by day or month
    elif is_number.mean() > 0.5:
        times = text.where(is_number).str.replace(",", ".").astype(float)
    else:
        first, second = (part.astype(float) for _, part in text.str.extract(_DAY_AND_MONTH).items())
        day_first, month_first = (first > 12).any(), (second > 12).any()
        if day_first and month_first:
            raise InputError(
                f"{example(first > 12)} has the day first, and {example(second > 12)} the month. Spell all dates alike."
            )
        if not (day_first or month_first) and (unsure := first.notna() & (first != second)).any():
            raise InputError(
                f"{example(unsure)} could have the day or the month first. Say which with --time-format, "
                "such as %d/%m/%Y or %m/%d/%Y (time_format= in Python)."
            )
        times = _seconds(text.where(text.str.contains(_WITH_YEAR) & first.isna()), "ISO8601")
        times = times.fillna(_any_spelling(text[first.notna()], day_first))
        times = times.fillna(_any_spelling(text[times.isna() & first.isna() & text.str.contains(_WITH_YEAR)], False))
    if times.isna().any():
        raise InputError(
            f"Column {column!r} has {example(times.isna())}, which cannot be read as a date with a year. Correct it, "
            "or give its spelling with --time-format, such as %d/%m/%Y (time_format= in Python)."
        )
    seconds: NDArray[np.float64] = times.to_numpy(float)[codes]
    return seconds


def _is_bare(name: Hashable) -> bool:
    """The columns of a file without a header are numbered."""
    return str(name).isdigit()


def _any_spelling(text: pd.Series, day_first: bool) -> pd.Series:
    """Those that are spelled like the first are read quickly, and the rest one by one."""
    if text.empty:
        return pd.Series(dtype=float)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # pandas advises on dayfirst, which is settled by now
        times = _seconds(text, guess_datetime_format(text.iloc[0], dayfirst=bool(day_first)) or "mixed", day_first)
        return times.fillna(_seconds(text[times.isna()], "mixed", day_first))


def _seconds(text: pd.Series, spelling: str, day_first: bool = False) -> pd.Series:
    moments = pd.to_datetime(text, format=spelling, dayfirst=bool(day_first), utc=True, errors="coerce")
    return (moments - _EPOCH).dt.total_seconds()
