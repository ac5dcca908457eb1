"""Users' own ids: their order, their look-up, and their spelling in a spreadsheet."""

import re
from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.errors import InputError, listing

_FORMULA = re.compile(r"[=+\-@\t\r]")
_PLAIN_NUMBER = re.compile(r"-\d+(\.\d+)?")


def as_index(ids: Iterable[Hashable]) -> pd.Index:
    """Hold ids as Python objects, so that none is rounded, cut short or taken for a missing value."""
    plain = [id_.item() if isinstance(id_, np.generic) else id_ for id_ in ids]
    return pd.Index(plain, dtype=object, tupleize_cols=False)


def in_order(ids: Iterable[Hashable]) -> pd.Index:
    """Sort distinct ids alike whether they came as numbers or as text, so a file and a frame give one fit."""

    def key(id_: Hashable) -> tuple[bool, int, str, str]:
        text = str(id_)
        return (not text.isdigit(), len(text) if text.isdigit() else 0, text, type(id_).__name__)

    return as_index(sorted(as_index(ids).unique(), key=key))


def as_cell(text: str) -> str:
    """Spell text so that a spreadsheet will not run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def find(known: pd.Index, wanted: Iterable[Hashable]) -> NDArray[np.intp]:
    """Positions of ids, -1 where unknown. An id also answers to its spelling in a file: 3 to "3"."""
    asked = as_index(wanted)
    positions: NDArray[np.intp] = known.get_indexer(asked)
    missed = np.flatnonzero(positions < 0)
    if missed.size:
        spelled = {spelling: at for at, id_ in enumerate(known) for spelling in (as_cell(str(id_)), str(id_))}
        positions[missed] = [spelled.get(str(id_), -1) for id_ in asked[missed]]
    return positions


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
