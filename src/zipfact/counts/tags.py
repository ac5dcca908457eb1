"""The items' tags, as a table."""

import numpy as np
import pandas as pd
from scipy import sparse


def item_tags(attributes: pd.DataFrame) -> tuple[sparse.csr_array, pd.Index]:
    """1 where an item has a tag, shape (n_items, n_tags), and the tags' names in order."""
    cells = attributes["tags"].fillna("").tolist() if "tags" in attributes else [""] * len(attributes)
    items = np.repeat(np.arange(len(cells)), [cell.count("|") + 1 for cell in cells])
    # Spellings are far fewer than tags given, so only they are trimmed.
    spelled, spellings = pd.factorize(np.array("|".join(cells).split("|")[: len(items)], dtype=object))
    codes, names = pd.factorize(np.array([name.strip() or None for name in spellings], dtype=object), sort=True)
    named = codes[spelled] >= 0
    pairs = np.ones(named.sum(), bool), (items[named], codes[spelled][named])
    return sparse.csr_array(pairs, shape=(len(cells), len(names))).astype(float), pd.Index(names, dtype=object)


def tags_in(cell: str) -> list[str]:
    return [name for part in cell.split("|") if (name := part.strip())]
