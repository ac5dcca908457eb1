"""Positions back to the user's own ids."""

import pandas as pd

from zipfact.counts.table import Counts, Positions
from zipfact.models.cells import Floats


def labelled(counts: Counts, rows: Positions, columns: Positions, **values: Floats) -> pd.DataFrame:
    """Columns user, item, then `values`, then title if the items have one."""
    frame = pd.DataFrame({"user": _ids(counts.users)[rows], "item": _ids(counts.items)[columns], **values})
    if "title" in counts.item_attributes:
        frame["title"] = counts.item_attributes["title"].to_numpy()[columns]
    return frame


def _ids(ids: pd.Index) -> pd.Index:
    """Whole numbers get an integer column; a mix of types stays as it is, so that none is rounded."""
    return ids.infer_objects() if ids.inferred_type == "integer" else ids
