"""The members "tags", "words" and "price": an item scores by its likeness to those that the user has had."""

import math
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.tags import item_tags
from zipfact.inference.loops import narrow

_BANDS_A_DOUBLING = 2


def _words(text: str) -> str:
    return "|".join(re.findall(r"\w{2,}", text.casefold()))


def _price_band(price: str) -> str:
    """Each is about 40% dearer than the last. A price that is no number, such as $$, is its own band."""
    if not (number := re.search(r"\d[\d,. ]*", price)):
        return price
    whole, cents = re.fullmatch(r"(.*?)(?:[.,](\d{1,2}|\d{4,}))?[,. ]*", number[0]).groups()  # type: ignore[union-attr]
    amount = float(re.sub(r"\D", "", whole) + "." + (cents or "0"))
    return str(round(_BANDS_A_DOUBLING * math.log2(amount))) if 0 < amount < math.inf else "free"


# By member: the attributes that it reads, and how a cell of theirs becomes labels with bars between them.
DESCRIPTIONS: dict[str, tuple[list[str], Callable[[str], str]]] = {
    "tags": (["tags"], str),
    "words": (["title", "text"], _words),
    "price": (["price"], _price_band),
}


def has_description(name: str, attributes: pd.DataFrame) -> bool:
    return bool(attributes.reindex(columns=DESCRIPTIONS[name][0]).notna().any(axis=None))


def described(name: str, attributes: pd.DataFrame, n_fitted: int) -> sparse.csr_array:
    """Each item's labels as a tf-idf vector of length 1, shape (n_items, n_labels).

    Only the first `n_fitted` items say how rare a label is, so adding items changes nothing for those.
    """
    columns, labels = DESCRIPTIONS[name]
    cells = attributes.reindex(columns=columns).astype(object).fillna("")
    joined = ["|".join(labels(str(cell)) for cell in row) for row in cells.to_numpy().tolist()]
    table = item_tags(pd.DataFrame({"tags": joined}, dtype=object))[0]
    uses = table[:n_fitted].sum(axis=0)
    table = narrow(table * np.where(uses > 0, np.log(n_fitted / np.maximum(uses, 1)), 0))
    table.eliminate_zeros()
    return narrow(table / np.maximum(np.sqrt(table.multiply(table).sum(axis=1)), 1e-9)[:, None])
