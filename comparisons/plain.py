"""Tables as plain values for JSON."""

import math
from typing import Any

import pandas as pd


def plain_rows(frame: pd.DataFrame) -> dict[Any, dict[str, Any]]:
    """Each row by its label, with None for a figure that is not finite."""
    return {
        label: {
            name: None if isinstance(cell, float) and not math.isfinite(cell) else cell for name, cell in row.items()
        }
        for label, row in frame.to_dict("index").items()
    }
