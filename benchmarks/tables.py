"""Synthetic tables for the benchmarks."""

import numpy as np
from scipy import sparse

from zipfact.counts.table import Counts


def heavy_tailed(users: int, items: int, pairs: int, tastes: int = 20, seed: int = 0) -> Counts:
    """About `pairs` distinct pairs from a Poisson factorization with log-normal activity and popularity."""
    rng = np.random.default_rng(seed)
    user_taste = rng.lognormal(0, 1.0, (users, 1)) * rng.gamma(0.2, 1, (users, tastes))
    item_taste = rng.lognormal(0, 1.5, (items, 1)) * rng.gamma(0.2, 1, (items, tastes))
    events = int(1.08 * pairs) // tastes  # repeats of a pair merge into counts above 1
    rows, columns = (
        np.concatenate([rng.choice(len(column), events, p=column / column.sum()) for column in taste.T])
        for taste in (user_taste, item_taste)
    )
    return Counts.from_sparse(sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(users, items)))
