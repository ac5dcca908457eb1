"""Top-N lists."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.errors import InputError, listing, require_whole
from zipfact.counts.ids import as_index, locate
from zipfact.counts.table import Counts, Positions
from zipfact.inference.fit import Fit
from zipfact.inference.quantities import View
from zipfact.models.cells import Floats, Grid
from zipfact.serving.labels import labelled

# Scores are held for about this many cells at a time.
_CHUNK_CELLS = 2_000_000

Region = Hashable | Iterable[Hashable | None] | None


def recommend(
    fit: Fit,
    users: Hashable | Iterable[Hashable] | None = None,
    *,
    n: int = 10,
    region: Region = None,
    by: str = "expected",
    pool: Iterable[Hashable] | None = None,
    block: Iterable[Hashable] = (),
    include_seen: bool = False,
) -> pd.DataFrame:
    """The best items for each user, as columns user, rank, item, score, and title if the items have one.

    A user with fewer than `n` eligible items gets a shorter list. Tied items keep the order of the catalogue.

    Args:
        users: one id, several, or None for everyone.
        region: keep to the items of this region; or one region (or None) for each of `users`.
        by: the posterior mean to rank by: "expected" count, "taste", or another of the model's `quantities`.
        pool: choose only among these items.
        block: never choose these items.
        include_seen: also offer items that the user has a stored pair with.
    """
    require_whole("n", n)
    counts, quantity, inputs = fit.counts, fit.model.quantity(by), fit.model.inputs(fit.counts)
    rows = np.arange(counts.shape[0]) if users is None else locate(counts.users, _several(users), "user")
    eligible = np.full(counts.shape[1], pool is None)
    if pool is not None:
        eligible[locate(counts.items, _several(pool), "item")] = True
    eligible[locate(counts.items, _several(block), "item")] = False

    # One entry per recommendation: the place of its user in the request, its rank, its item and its score.
    found = [(np.empty(0, int), np.empty(0, int), np.empty(0, int), np.empty(0))]
    for places, columns in _chunks(counts, len(rows), region, eligible):
        scores = np.array(View(fit.posterior, inputs, Grid(rows[places], columns)).mean(quantity))
        if not include_seen:
            seen = counts.matrix[rows[places]][:, columns].tocoo()
            scores[seen.row, seen.col] = -np.inf
        at, ranks, best = _best(scores, n)
        found.append((places[at], ranks, columns[best], scores[at, best].astype(float)))
    places, ranks, columns, scores = (np.concatenate(part) for part in zip(*found, strict=True))
    order = np.argsort(places, kind="stable")
    result = labelled(counts, rows[places[order]], columns[order], score=scores[order])
    result.insert(1, "rank", ranks[order])
    return result


def _several(ids: object) -> pd.Index:
    return as_index(ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids])


def _chunks(
    counts: Counts, n_users: int, region: Region, eligible: NDArray[np.bool_]
) -> Iterator[tuple[Positions, Positions]]:
    """Groups of places in the request, each with the items that they may be offered."""
    if isinstance(region, Mapping):
        raise InputError("Give one region, or a list with one for each user in their order.")
    regions = _several(region)
    if len(regions) not in (1, n_users):
        raise InputError(f"There are {n_users} users but {len(regions)} regions. Give one region, or one for each.")
    codes, names = pd.factorize(regions, use_na_sentinel=False)
    for code, name in enumerate(names):
        places = np.flatnonzero(np.broadcast_to(codes, n_users) == code)
        columns = np.flatnonzero(eligible if pd.isna(name) or name == "" else eligible & _in_region(counts, str(name)))
        if len(columns):
            size = max(_CHUNK_CELLS // len(columns), 1)
            yield from ((places[first : first + size], columns) for first in range(0, len(places), size))


def _in_region(counts: Counts, name: str) -> NDArray[np.bool_]:
    if "region" not in counts.item_attributes:
        raise InputError("The items have no regions. Fit with an items table (--items) that has a column region.")
    regions = counts.item_attributes["region"]
    known = sorted(regions.dropna().unique())
    matches = [name] if name in known else [other for other in known if other.casefold() == name.strip().casefold()]
    if not matches:
        likeliest = sorted(known, key=lambda other: name.casefold() not in other.casefold())
        raise InputError(f"Unknown region {name!r}. The regions are {listing(likeliest)}.")
    inside: NDArray[np.bool_] = regions.isin(matches).to_numpy()
    return inside


def _best(scores: Floats, n: int) -> tuple[Positions, Positions, Positions]:
    """Row, rank and column of the `n` highest finite scores of each row, ties going to the earlier column."""
    n = min(n, scores.shape[1])
    cutoff = np.partition(scores, -n, axis=1)[:, -n, None]
    rows, columns = np.nonzero(scores >= np.maximum(cutoff, np.finfo(scores.dtype).min))
    columns = columns[np.lexsort((-scores[rows, columns], rows))]
    ranks = np.arange(1, len(rows) + 1) - np.searchsorted(rows, rows)
    kept = ranks <= n
    return rows[kept], ranks[kept], columns[kept]
