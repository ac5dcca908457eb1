"""Matching tastes across regions, through the users who visit more than one."""

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from zipfact.counts.table import Positions
from zipfact.models.cells import Floats

_TRUSTED_VISITS = 5  # more visits than this earn a user's profile no more weight
_REVISIONS = 3


def matched_orders(visits: sparse.csr_array, item_taste: Floats, region: Positions) -> Positions:
    """Shape (n_regions, K): in region c, taste k should be what is now taste orders[c, k]."""
    n_users, n_factors = visits.shape[0], item_taste.shape[1]
    by_item = visits.tocsc()
    visitors, profiles, totals = [], [], []
    for items in (np.flatnonzero(region == c) for c in range(region.max() + 1)):
        # The users' own tastes carry the wrong matching, so a visit is read through the item's alone.
        shares = item_taste[items] / item_taste[items].sum(axis=0, dtype=float)
        local = by_item[:, items].tocsr()
        counts = local.sum(axis=1)
        users = np.flatnonzero(counts)
        mix = local[users] @ (shares / shares.sum(axis=1, keepdims=True)) / counts[users, None]
        visitors.append(users)
        profiles.append((mix - 1 / n_factors) * np.sqrt(np.minimum(counts[users, None], _TRUSTED_VISITS)))
        totals.append(counts.sum())

    orders = np.tile(np.arange(n_factors), (len(visitors), 1))
    placed = np.zeros((n_users, n_factors))  # each user's profile summed over the regions placed so far
    reached = np.zeros(n_users, dtype=bool)

    def place(c: int) -> None:
        evidence = placed[visitors[c]].T @ profiles[c]
        # Without a shared user, only rounding is left in `evidence`.
        if np.abs(evidence).max(initial=0) > 1e-9:
            orders[c] = linear_sum_assignment(evidence, maximize=True)[1]
        placed[visitors[c]] += profiles[c][:, orders[c]]
        reached[visitors[c]] = True

    waiting = list(range(len(visitors)))
    while waiting:
        waiting.remove(c := max(waiting, key=lambda c: (reached[visitors[c]].sum(), totals[c])))
        place(c)
    for c in list(range(len(visitors))) * _REVISIONS:
        placed[visitors[c]] -= profiles[c][:, orders[c]]
        place(c)
    return orders
