"""Synthetic tables for the benchmarks."""

import numpy as np
from scipy import sparse

from zipfact import Counts, read


def heavy_tailed(users: int, items: int, pairs: int, tastes: int = 20, seed: int = 0, spread: float = 1.5) -> Counts:
    """About `pairs` distinct pairs from a Poisson factorization with log-normal activity and popularity."""
    rng = np.random.default_rng(seed)
    user_taste = rng.lognormal(0, 1.0, (users, 1)) * rng.gamma(0.2, 1, (users, tastes))
    item_taste = rng.lognormal(0, spread, (items, 1)) * rng.gamma(0.2, 1, (items, tastes))
    events = int(1.08 * pairs) // tastes  # repeats of a pair merge into counts above 1
    rows, columns = (
        np.concatenate([rng.choice(len(column), events, p=column / column.sum()) for column in taste.T])
        for taste in (user_taste, item_taste)
    )
    return Counts.from_sparse(sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(users, items)))


def table_named(path: str | None) -> Counts:
    """The file's values as counts or, with no file, the table that most figures are for."""
    return read(path, kind="counts") if path else heavy_tailed(50_000, 10_000, 2_000_000)
