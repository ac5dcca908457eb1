"""Similar items and similar users."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.errors import require_whole
from zipfact.inference.fit import Fit
from zipfact.models.core.cells import Floats
from zipfact.serving.filters import Ids, Region, by_destination, eligible_items, positions
from zipfact.serving.labels import ids_at, titles
from zipfact.serving.latent_factors import require_factors, shares, some_values, with_loadings
from zipfact.serving.ranking import Group, best
from zipfact.serving.scoring import Product


def similar_items(
    fit: Fit,
    items: Ids | None = None,
    *,
    n: int = 10,
    region: Region = None,
    tags: Ids | None = None,
    pool: Ids | None = None,
    threads: int | None = None,
) -> pd.DataFrame:
    """The other items with the most alike latent factors, as columns item, rank, similar, similarity, and any title.

    The similarity, from 0 to 1, is the cosine between the two items' appeal to all users, taken factor by factor.
    `items` is one id, several, or None for all. The other options are those of `recommend`.
    """
    require_factors(fit)
    counts = fit.counts
    rows = positions(counts.items, items, "item")
    groups = by_destination(counts, len(rows), eligible_items(counts, pool, tags), region)
    return _nearest(fit, "item", rows, groups, n, threads)


def similar_users(fit: Fit, users: Ids | None = None, *, n: int = 10, threads: int | None = None) -> pd.DataFrame:
    """The other users with the most alike latent factors, as columns user, rank, similar and similarity.

    The similarity, from 0 to 1, is the cosine between the two users' liking for all items, taken factor by factor.
    """
    require_factors(fit)
    rows = positions(fit.counts.users, users, "user")
    return _nearest(fit, "user", rows, [Group(np.arange(len(rows)), np.arange(fit.counts.shape[0]))], n, threads)


def _nearest(
    fit: Fit, side: Literal["user", "item"], rows: Positions, groups: Iterable[Group], n: int, threads: int | None
) -> pd.DataFrame:
    require_whole("n", n)
    directions, ids = _directions(fit, side), fit.counts.users if side == "user" else fit.counts.items
    oneself = sparse.eye_array(len(ids), dtype=bool, format="csr")
    found = best(Product(dots=((directions, directions),)).among, rows, groups, oneself, n, threads)
    columns = {side: ids_at(ids, rows[found.places]), "rank": found.ranks, "similar": ids_at(ids, found.columns)}
    named = titles(fit.counts, found.columns) if side == "item" else {}
    return pd.DataFrame({**columns, "similarity": np.minimum(found.scores, 1), **named})


def _directions(fit: Fit, side: str) -> Floats:
    """Rows whose dot product is the cosine, averaged over draws. Shape (n_rows, K × n_draws)."""
    parts = []
    for sites, loadings in with_loadings(fit, some_values(fit)):
        own, other = (sites["user_taste"], loadings) if side == "user" else (loadings, sites["user_taste"])
        # A factor's scale can move freely between the two sides, but their product cannot.
        amounts = own * other.sum(axis=0, dtype=float)
        parts.append((np.sign(amounts) * np.sqrt(shares(amounts**2, axis=1))).astype(np.float32))
    directions: Floats = np.hstack(parts) * len(parts) ** -0.5
    return directions
