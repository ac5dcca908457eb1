"""The items' tags, as a table."""

import numpy as np
import pandas as pd
from scipy import sparse


def item_tags(attributes: pd.DataFrame) -> tuple[sparse.csr_array, pd.Index]:
    """1 where an item has a tag, shape (n_items, n_tags), and the tags' names in order."""
    cells = attributes["tags"].fillna("") if "tags" in attributes else ()
    pairs = {(item, name) for item, cell in enumerate(cells) for name in tags_in(cell)}
    codes, names = pd.factorize(np.array([name for _, name in pairs], dtype=object), sort=True)
    items = np.array([item for item, _ in pairs], dtype=int)
    table = sparse.csr_array((np.ones(len(pairs)), (items, codes)), shape=(len(attributes), len(names)))
    return table, pd.Index(names, dtype=object)


def tags_in(cell: str) -> list[str]:
    return [name for part in cell.split("|") if (name := part.strip())]
