"""How alike two items are, by the members of a stack."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.inference.loops import Loops, narrow
from zipfact.inference.stack.blend import Blended
from zipfact.models.core.cells import Floats

_PAIRS_TO_BELIEVE = 5.0  # an item with so many is given half of the likeness that its pairs suggest
_OF_LABELS = 0.25

Likeness = Callable[[Positions], Floats]  # from some items to their likeness with all, shape (n_asked, n_items)


def likeness(blended: Blended, of_lead: Likeness) -> Likeness:
    """From 0 to 1. The members count by their shares of the lists' scores, and tags or words for a quarter."""
    blend, catalogue, n_items = blended.blend, blended.catalogue, blended.counts.shape[1]
    shares, parts = blend.report["validation"]["home"]["weights"], {}
    if blend.factors:
        tokens = narrow(blend.factors.by_item[:, :-2] / blend.factors.per_token.ravel())
        parts["factors"] = _cosines(tokens, n_items, blended.loops)
    if blend.least_squares:
        parts["least-squares"] = _signed_cosines(blend.least_squares.items, n_items)
    if "item-item" in blend.tables:
        parts["item-item"] = _mutual_links(blend.tables["item-item"], blended.by_item("item-item"), n_items)
    if "regional" in blend.members or not parts:
        parts["regional"] = of_lead
    weights = np.array([max(shares.get(name, 0), 0.01) for name in parts])
    by_labels = _cosines(catalogue.labels, n_items, blended.loops) if catalogue.labels.nnz else None
    belief = catalogue.pairs / (catalogue.pairs + _PAIRS_TO_BELIEVE)

    def alike(items: Positions) -> Floats:
        found = np.zeros((len(items), n_items), np.float32)
        for part, weight in zip(parts.values(), weights / weights.sum(), strict=True):
            found += np.float32(weight) * part(items)
        found *= belief
        if by_labels is None:
            return found
        # Many items share their labels exactly, and then the better known should come first.
        found *= 1 - _OF_LABELS
        found += by_labels(items) * (_OF_LABELS * (1 + belief) / 2)
        return found

    return alike


def _padded(table: sparse.csr_array, n_rows: int) -> sparse.csr_array:
    starts = np.pad(table.indptr, (0, n_rows - table.shape[0]), "edge")
    return sparse.csr_array((table.data, table.indices, starts), (n_rows, table.shape[1]))


def _cosines(rows: sparse.csr_array, n_items: int, loops: Loops) -> Likeness:
    units = _padded(narrow(rows / np.maximum(np.sqrt(rows.power(2).sum(axis=1)), 1e-12)[:, None]), n_items)
    columns = narrow(units.T)
    return lambda items: loops.dense_product(units[items], columns)


def _signed_cosines(vectors: Floats, n_items: int) -> Likeness:
    """Opposed items are merely unlike."""
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    units = np.pad(units, ((0, n_items - len(units)), (0, 0)))
    return lambda items: np.maximum(units[items] @ units.T, 0)


def _mutual_links(links: sparse.csr_array, back: sparse.csr_array, n_items: int) -> Likeness:
    """The geometric mean of two items' links, which is their partial correlation, over the item's largest."""
    mutual = _padded(narrow(links.maximum(0).multiply(back.maximum(0)).sqrt()), n_items)

    def alike(items: Positions) -> Floats:
        found: Floats = np.pad(mutual[items].toarray(), ((0, 0), (0, n_items - mutual.shape[1])))
        found /= np.maximum(found.max(axis=1, keepdims=True), 1e-12)
        return found

    return alike
