"""Matching latent factors across regions, through the users who visit more than one."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.counts.blocks import each_block
from zipfact.counts.table import Positions
from zipfact.models.core.cells import Floats

_TRUSTED_VISITS = 5  # more visits than this earn a user's profile no more weight
_REVISIONS = 3


class _Travellers(NamedTuple):
    """Of a block of users, those who visit several regions. The lists have an entry for each region."""

    n_users: int
    visitors: list[Positions]
    profiles: list[Floats]  # (n_visitors, K): how a visitor's mix of factors there departs from an even one
    totals: list[float]  # the visits of all users


def matched_orders(visits: sparse.csr_array, item_taste: Floats, region: Positions) -> Positions:
    """Shape (n_regions, K): in region c, factor k should be what is now factor orders[c, k]."""
    from scipy.optimize import linear_sum_assignment

    n_users, n_factors = visits.shape[0], item_taste.shape[1]
    # The users' own factors carry the wrong matching, so a visit is read through the item's alone.
    regional = np.zeros((region.max() + 1, n_factors))
    np.add.at(regional, region, item_taste)
    shares = item_taste / regional[region]
    blocks = each_block(visits, _travellers, shares / shares.sum(axis=1, keepdims=True), region)
    firsts, regions = np.cumsum([0, *(block.n_users for block in blocks)]), range(len(regional))
    visitors = [
        np.concatenate([first + b.visitors[c] for first, b in zip(firsts, blocks, strict=False)]) for c in regions
    ]
    profiles = [np.concatenate([block.profiles[c] for block in blocks]) for c in regions]
    totals = np.sum([block.totals for block in blocks], axis=0)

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


def _travellers(visits: sparse.csr_array, item_mix: Floats, region: Positions) -> _Travellers:
    by_item, n_factors = visits.tocsc(), item_mix.shape[1]
    visitors, profiles, totals = [], [], []
    for items in (np.flatnonzero(region == c) for c in range(region.max() + 1)):
        local = by_item[:, items].tocsr()
        counts = local.sum(axis=1)
        users = np.flatnonzero(counts)
        mix = local[users] @ item_mix[items] / counts[users, None]
        visitors.append(users)
        profiles.append((mix - 1 / n_factors) * np.sqrt(np.minimum(counts[users, None], _TRUSTED_VISITS)))
        totals.append(counts.sum())
    travels = np.bincount(np.concatenate(visitors)) > 1
    profiles = [profile[travels[users]] for users, profile in zip(visitors, profiles, strict=True)]
    return _Travellers(visits.shape[0], [users[travels[users]] for users in visitors], profiles, totals)
