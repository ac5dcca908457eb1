"""Vectors whose dot product is the score, for a nearest-neighbour index or another system."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.errors import FitWarning, InputError, listing, require_whole
from zipfact.inference.fit import Fit, require_servable, served_inputs
from zipfact.inference.limits import require_memory
from zipfact.inference.posterior.kinds import Draws
from zipfact.models.core.cells import Floats, Sites
from zipfact.serving.filters import Ids, at_destination, eligible_items, positions
from zipfact.serving.scores import scores_of
from zipfact.serving.scoring import Product, product_of
from zipfact.writing import FilePath, atomic_write

_DEFAULT_ENTRIES = 64_000_000  # of the two arrays together


@dataclass(frozen=True, eq=False, repr=False)
class Vectors:
    """What `vectors` returns.

    Attributes:
        users, items: float32, shapes (n_users, width) and (n_items, width). `users @ items.T` are the scores.
        user_ids, item_ids: of their rows.
        left_out: the terms of the score that these lack. With none, the scores are exact.
    """

    users: NDArray[np.float32]
    items: NDArray[np.float32]
    user_ids: pd.Index
    item_ids: pd.Index
    left_out: tuple[str, ...]

    def save(self, path: FilePath) -> None:
        """As .npz, with the arrays users, items, user_ids and item_ids; or .parquet, with columns side, id, vector."""
        suffix = vector_format(path)
        with atomic_write(path) as stream:
            if suffix == ".npz":
                ids = {"user_ids": _plain(self.user_ids), "item_ids": _plain(self.item_ids)}
                np.savez(stream, allow_pickle=False, users=self.users, items=self.items, **ids)
                return
            import pyarrow.parquet

            rows = np.vstack([self.users, self.items])
            columns = {
                "side": np.repeat(["user", "item"], [len(self.users), len(self.items)]),
                "id": _plain(self.user_ids.append(self.item_ids)),
                "vector": pyarrow.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]),
            }
            pyarrow.parquet.write_table(pyarrow.table(columns), stream)

    def __repr__(self) -> str:
        lacking = f", without {listing(self.left_out)}" if self.left_out else ""
        return f"Vectors({len(self.users):,} users, {len(self.items):,} items, width {self.items.shape[1]:,}{lacking})"


def vector_format(path: FilePath) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".npz", ".parquet"):
        raise InputError(f"Vectors are saved as .npz or .parquet, and {path} is neither. End its name in one of them.")
    return suffix


def vectors(
    fit: Fit, users: Ids | None = None, *, by: str = "expected", region: str | None = None, max_width: int | None = None
) -> Vectors:
    """A vector for each user and each item, whose dot product is the score of `recommend`.

    A score with terms for places or tags gets a block of the factors for each combination of them that an item has, and
    a sampled fit a block for each draw. What would pass `max_width` is left out, widest first, with a warning.
    A stack gives those of its member "least-squares", likewise.

    Args:
        users: one id, several, or None for everyone.
        by: the quantity, as in `recommend`. One that a link bends has no such vectors, and is refused.
        region: only this region's items, whose vectors are narrower.
        max_width: by default as many columns as fit in 256 MB. The factors themselves are always kept.
    """
    require_servable(fit)
    counts, posterior, inputs = fit.counts, fit.posterior, served_inputs(fit)
    rows = positions(counts.users, users, "user")
    columns = at_destination(counts, eligible_items(counts, None, None), region, None, None)
    if max_width is not None:
        require_whole("max_width", max_width)
    if own := scores_of(fit).own_vectors(by, rows, columns):
        return Vectors(*own[:2], counts.users[rows], counts.items[columns], own[2])
    most = max_width or _DEFAULT_ENTRIES // (len(rows) + len(columns))

    def of(sites: Sites) -> tuple[Floats, Floats, list[str]]:
        return _expanded(_product(fit, by, sites := {**sites, **inputs}), sites, rows, columns, most)

    left, right, left_out = of(next(posterior.for_means()))
    if isinstance(posterior, Draws):
        room, draws = max(most // right.shape[1], 1), posterior.chains * posterior.length
        chosen = set(np.linspace(0, draws - 1, min(room, draws)).round().tolist())
        parts = [of(sites) for at, sites in enumerate(posterior.for_means()) if at in chosen]
        left, right = np.hstack([part[0] for part in parts]) / len(parts), np.hstack([part[1] for part in parts])
        left_out += [f"{draws - room:,} of {draws:,} draws"] * (room < draws)
    if left_out:
        message = (
            f"To stay within {most:,} columns these vectors leave out {listing(left_out)}, so their dot product is "
            "only near the score. Rank what they find with Ranker.top(user, pool=), or give region= or max_width=."
        )
        warnings.warn(message, FitWarning, stacklevel=2)
    return Vectors(left, right, counts.users[rows], counts.items[columns], tuple(left_out))


def _product(fit: Fit, by: str, sites: Sites) -> Product:
    model = fit.model

    def traced(name: str) -> Product | None:
        return None if name in model.blended else product_of(model.lead.quantity(name), sites)

    model.quantity(by)
    if (product := traced(by)) is None:
        others = [name for name in model.quantities if traced(name) is not None]
        remedy = f"Choose one that is with --by (by= in Python): {listing(others)}." if others else "Use Ranker."
        raise InputError(f"The quantity {by!r} of this fit of {model.name} is not a dot product. {remedy}")
    return product


class _Term(NamedTuple):
    """The term Σ_j of_users[u, j] of_items[i, j]."""

    name: str
    of_users: Floats
    of_items: sparse.csr_array


def _terms(product: Product, sites: Sites, rows: Positions, columns: Positions) -> list[_Term]:
    def named(values: object) -> str:
        return next((site for site in sites if sites[site] is values), "a term")

    def one_each(at: Positions, width: int, values: Any = 1.0) -> sparse.csr_array:
        return sparse.csr_array((np.full(len(at), values), at, np.arange(len(at) + 1)), (len(at), width))

    terms = [_Term(named(own), own[rows], one_each(at[columns], own.shape[1])) for own, at in product.picks]
    terms += [_Term(named(own), own[rows], weights[at[columns]]) for own, at, weights in product.mixes]
    for user_key, item_key, same, different in product.eithers:
        keys, at = np.unique(item_key[columns], return_inverse=True)
        matches, either = user_key[rows, None] == keys, [one_each(at, len(keys), x[columns]) for x in (same, different)]
        terms.append(_Term(named(user_key), np.hstack([matches, ~matches]), sparse.hstack(either, format="csr")))
    return sorted(terms, key=lambda term: len(np.unique(term.of_items.indices)))


def _expanded(
    product: Product, sites: Sites, rows: Positions, columns: Positions, most: int
) -> tuple[Floats, Floats, list[str]]:
    """Row by row, the Kronecker product of the factors with every term that there is room for."""
    left, right, left_out = product.left(rows), product.right(columns), []
    of_users: Floats = np.ones((len(rows), 1), np.float32)
    of_items = sparse.coo_array(np.ones((len(columns), 1)))
    for term in _terms(product, sites, rows, columns):
        pairs = term.of_items[of_items.row].tocoo()  # each entry so far, with each of its item's in this term
        width = term.of_users.shape[1]
        used, at = np.unique(of_items.col[pairs.row].astype(np.int64) * width + pairs.col, return_inverse=True)
        if len(used) > 1 and len(used) * right.shape[1] > most:
            left_out.append(term.name)
            continue
        size = 4 * math.prod((len(rows) + len(columns), len(used), right.shape[1]))
        require_memory(size, "These vectors", "Lower max_width, or ask for one region or fewer users.")
        of_users = of_users[:, used // width] * term.of_users[:, used % width]
        entries = of_items.data[pairs.row] * pairs.data, (of_items.row[pairs.row], at)
        of_items = sparse.coo_array(entries, (len(columns), len(used)))

    def blocks(weights: Floats, factors: Floats) -> Floats:
        both = np.multiply(weights[:, :, None], factors[:, None, :], dtype=np.float32, order="C")
        return both.reshape(len(both), weights.shape[1] * factors.shape[1])

    return blocks(of_users, left), blocks(of_items.toarray(), right), left_out


def _plain(ids: pd.Index) -> NDArray[Any]:
    """Whole numbers if all are, and otherwise text."""
    is_whole = ids.inferred_type == "integer" and ids.infer_objects().dtype.kind in "iu"
    values: NDArray[Any] = ids.infer_objects().to_numpy() if is_whole else np.array([str(id_) for id_ in ids])
    return values
