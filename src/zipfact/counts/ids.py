"""Users' own ids: their order, their look-up, and their spelling in files, spreadsheets and terminals."""

import re
import unicodedata
from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.errors import InputError, listing

# Apostrophes that are already there get one more, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")
_PLAIN_NUMBER = re.compile(r"-\d+(\.\d+)?")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_FEW_IDS = 1_000  # up to which all are spelled out for a look-up


def as_index(ids: Iterable[Hashable]) -> pd.Index:
    """Hold ids as Python objects, so that none is rounded, cut short or taken for a missing value."""
    if isinstance(ids, range | pd.RangeIndex):
        return pd.Index(ids).astype(object).rename(None)
    plain = [id_.item() if isinstance(id_, np.generic) else id_ for id_ in ids]
    return pd.Index(plain, dtype=object, tupleize_cols=False)


def in_order(ids: Iterable[Hashable]) -> pd.Index:
    """Sort distinct ids alike whether they came as numbers or as text, so a file and a frame give one fit."""

    def key(id_: Hashable) -> tuple[bool, int, str, str]:
        text = str(id_)
        return (not text.isdigit(), len(text) if text.isdigit() else 0, text, type(id_).__name__)

    return as_index(sorted(as_index(ids).unique(), key=key))


def matrix_ids(ids: Iterable[Hashable] | None, size: int, what: str) -> pd.Index:
    """The ids along one axis of a matrix, by default 0, 1, 2 and so on. `what` is "user" or "item"."""
    index = as_index(range(size) if ids is None else ids)
    if len(index) != size:
        raise InputError(f"The matrix has {size} {what}s but {len(index)} {what} ids were given.")
    if index.has_duplicates:
        repeated = listing(index[index.duplicated()].unique())
        raise InputError(f"The {what} ids {repeated} are given more than once. Give each {what} its own.")
    return index


def spelled(value: object) -> str:
    """A typed cell as a CSV file would have it."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def printable(text: object, longest: int | None = None) -> str:
    """A user's text on one line, with nothing in it that a terminal would obey."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return line if longest is None or len(line) <= longest else line[: longest - 1] + "…"


def as_cell(text: str) -> str:
    """Spell text so that a spreadsheet will not run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def find(known: pd.Index, wanted: Iterable[Hashable]) -> NDArray[np.intp]:
    """Positions of ids, -1 where unknown. An id also answers to its spelling in a file: 3 to "3"."""
    asked = as_index(wanted)
    positions: NDArray[np.intp] = known.get_indexer(asked)
    missed = np.flatnonzero(positions < 0)
    if missed.size and len(known) > _FEW_IDS and known.inferred_type in ("string", "integer", "mixed-integer"):
        guesses = as_index(guess for id_ in asked[missed] for guess in _spelled_so(id_))
        found = known.get_indexer(guesses).reshape(len(missed), -1)
        positions[missed] = found[np.arange(len(missed)), (found >= 0).argmax(axis=1)]
    elif missed.size:
        texts = [_composed(id_) for id_ in known]
        spellings = {as_cell(text): at for at, text in enumerate(texts)} | {text: at for at, text in enumerate(texts)}
        positions[missed] = [spellings.get(_composed(id_), -1) for id_ in asked[missed]]
    return positions


def _spelled_so(id_: Hashable) -> tuple[Hashable, ...]:
    """The texts and the whole number that a file would spell as this id, to look up among many."""
    text = _composed(id_)
    bare = text[1:] if as_cell(text[1:]) == text else text
    forms = (unicodedata.normalize(form, one) for one in (text, bare) for form in ("NFC", "NFD"))
    return int(text) if _WHOLE_NUMBER.fullmatch(text) else text, *forms


def _composed(id_: Hashable) -> str:
    """Some systems write é as e and an accent."""
    return unicodedata.normalize("NFC", str(id_))


def joined(known: pd.Index, more: pd.Index) -> tuple[pd.Index, NDArray[np.intp]]:
    """`known` followed by the new ones of `more`, and the position there of each of `more`."""
    both = as_index([*known, *more[find(known, more) < 0]])
    return both, find(both, more)


def locate(known: pd.Index, wanted: Iterable[Hashable], what: str) -> NDArray[np.intp]:
    """Positions of ids that must all be known. `what` is "user" or "item"."""
    asked = as_index(wanted)
    positions = find(known, asked)
    if (positions < 0).any():
        raise InputError(
            f"Unknown {what} {listing(asked[positions < 0].unique(), most=5)}. "
            f"Use ids from the data that was fitted, such as {listing(known[:3])}."
        )
    return positions
