"""Similar items and similar users."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.errors import require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.loops import loops_for
from zipfact.serving.filters import Ids, Region, by_destination, eligible_items, positions
from zipfact.serving.labels import ids_at, titles
from zipfact.serving.latent_factors import require_factors
from zipfact.serving.ranking import Group, best
from zipfact.serving.scores import cosines, scores_of
from zipfact.serving.scoring import Scorer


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
    A stack's also counts its item-item links and the tags, and is shrunk for an item with few pairs.
    `items` is one id, several, or None for all. The other options are those of `recommend`.
    """
    require_factors(fit)
    counts = fit.counts
    rows = positions(counts.items, items, "item")
    groups = by_destination(counts, len(rows), eligible_items(counts, pool, tags), region)
    return _nearest(fit, "item", scores_of(fit, loops_for(len(rows))).similarity(), rows, groups, n, threads)


def similar_users(fit: Fit, users: Ids | None = None, *, n: int = 10, threads: int | None = None) -> pd.DataFrame:
    """The other users with the most alike latent factors, as columns user, rank, similar and similarity.

    The similarity, from 0 to 1, is the cosine between the two users' liking for all items, taken factor by factor.
    """
    require_factors(fit)
    rows = positions(fit.counts.users, users, "user")
    everyone = Group(np.arange(len(rows)), np.arange(fit.counts.shape[0]))
    return _nearest(fit, "user", cosines(fit, "user", loops_for(len(rows))), rows, [everyone], n, threads)


def _nearest(
    fit: Fit, side: str, scorer: Scorer, rows: Positions, groups: Iterable[Group], n: int, threads: int | None
) -> pd.DataFrame:
    require_whole("n", n)
    ids = fit.counts.users if side == "user" else fit.counts.items
    oneself = sparse.eye_array(len(ids), dtype=bool, format="csr")
    found = best(scorer, rows, groups, oneself, n, threads)
    columns = {side: ids_at(ids, rows[found.places]), "rank": found.ranks, "similar": ids_at(ids, found.columns)}
    named = titles(fit.counts, found.columns) if side == "item" else {}
    return pd.DataFrame({**columns, "similarity": np.minimum(found.scores, 1), **named})
