"""Positions back to the user's own ids."""

from typing import Any

import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.table import Counts, Positions
from zipfact.models.core.cells import Floats


def labelled(counts: Counts, rows: Positions, columns: Positions, **values: Floats) -> pd.DataFrame:
    """Columns user, item, then `values`, then title if the items have one."""
    ids = {"user": ids_at(counts.users, rows), "item": ids_at(counts.items, columns)}
    return pd.DataFrame({**ids, **values, **titles(counts, columns)})


def ids_at(ids: pd.Index, places: Positions) -> pd.Index:
    """Whole numbers get an integer column; a mix of types stays as it is, so that none is rounded."""
    return (ids.infer_objects() if ids.inferred_type == "integer" else ids)[places]


def titles(counts: Counts, columns: Positions) -> dict[str, NDArray[Any]]:
    """The column title for these items, or no column."""
    return {name: counts.item_attributes[name].to_numpy()[columns] for name in {"title"} & {*counts.item_attributes}}
