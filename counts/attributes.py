"""Item attributes, from an items table or from the long table itself."""

import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd

from zipfact.counts.cells import read_ids, read_numbers, warn_of_twins
from zipfact.counts.columns import ATTRIBUTES, NAMES, Table
from zipfact.counts.errors import InputError, InputWarning, listing
from zipfact.counts.ids import as_index, find, in_order

_DEGREES = {"lat": 90, "lon": 360}


def item_attributes(
    items: pd.Index, listed: Table | None, inline: tuple[Table, Mapping[str, Hashable]] | None = None
) -> tuple[pd.Index, pd.DataFrame]:
    """The catalogue, which is `items` and then those found only in `listed`, and one row of attributes for each."""
    sources = [] if inline is None else [inline]
    if listed is not None:
        roles = listed.roles(dict.fromkeys(("item", *ATTRIBUTES)))
        roles.setdefault("item", listed.frame.columns[0])
        if len(roles) == 1 and listed.frame.shape[1] > 1:
            message = (
                f"No column of {listed.source} is named as an attribute: {listing(NAMES[a][0] for a in ATTRIBUTES)}."
            )
            warnings.warn(message, InputWarning, stacklevel=2)
        ids = read_ids(listed, roles["item"], "item")[1]
        new = find(items, ids) < 0
        if new.all():
            raise InputError(
                f"No item of {listed.source} ({listing(ids, most=3)}) is in the counts ({listing(items, most=3)}). "
                "Check that both use the same ids."
            )
        items = as_index([*items, *in_order(ids[new])])
        sources.append((listed, roles))

    attributes = pd.DataFrame(index=items)
    for name in ATTRIBUTES:
        parts = [_by_item(table, found, name, items) for table, found in sources if name in found]
        if parts:
            attributes[name] = _one_each(pd.concat(parts), name, items)
    if "region" in attributes:
        warn_of_twins(attributes["region"].dropna().unique(), "region")
    return items, attributes


def _by_item(table: Table, roles: Mapping[str, Hashable], name: str, items: pd.Index) -> pd.DataFrame:
    """The distinct (position, value) pairs of one attribute, without blanks."""
    codes, ids = read_ids(table, roles["item"], "item")
    if name in _DEGREES:
        values = read_numbers(table, roles[name], optional=True)
        if (outside := np.abs(values) > _DEGREES[name]).any():
            raise InputError(f"The {name} in {table.row(int(outside.argmax()))} is off the globe. Give it in degrees.")
    else:
        values = table.frame[roles[name]].map(_as_text, na_action="ignore").to_numpy(dtype=object)
    pairs = pd.DataFrame({"position": find(items, ids)[codes], "value": values})
    return pairs[pairs["value"].notna() & (pairs["value"] != "")].drop_duplicates()


def _as_text(cell: object) -> str:
    return "|".join(map(str, cell)) if isinstance(cell, list | tuple) else str(cell)


def _one_each(pairs: pd.DataFrame, name: str, items: pd.Index) -> pd.Series:
    pairs = pairs.drop_duplicates()
    clashes = pairs[pairs["position"].duplicated(keep=False)]
    if len(clashes):
        at = clashes["position"].iloc[0]
        raise InputError(
            f"Item {items[at]!r} has more than one {name}: {listing(clashes['value'][clashes['position'] == at])}. "
            "Give each item one, or rename the column if it does not describe the item."
        )
    column = pairs.set_index("position")["value"].reindex(range(len(items)))
    return pd.Series(column.to_numpy(), index=items, dtype=float if name in _DEGREES else object)
