"""The items' regions, as numbers."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.table import Counts


def has_regions(counts: Counts) -> bool:
    return "region" in counts.item_attributes and bool(counts.item_attributes["region"].notna().any())


def item_regions(counts: Counts) -> tuple[NDArray[np.intp], pd.Index]:
    """Each item's region, shape (n_items,), and the regions' names. Items with none share one, named ""."""
    codes, names = pd.factorize(counts.item_attributes["region"].fillna(""), sort=True)
    return codes, pd.Index(names, dtype=object)
