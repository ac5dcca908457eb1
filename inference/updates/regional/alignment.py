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
    """Of a block of users, the stays of those who visit several regions. A stay is a user's visits to one region."""

    n_users: int
    users: Positions  # (n_stays,)
    regions: Positions  # (n_stays,)
    profiles: Floats  # (n_stays, K): how the user's mix of factors there departs from an even one
    totals: Floats  # (n_regions,): the visits of all users


def matched_orders(visits: sparse.csr_array, item_taste: Floats, region: Positions) -> Positions:
    """Shape (n_regions, K): in region c, factor k should be what is now factor orders[c, k]."""
    from scipy.optimize import linear_sum_assignment

    n_users, n_factors = visits.shape[0], item_taste.shape[1]
    # The users' own factors carry the wrong matching, so a visit is read through the item's alone.
    n_regions = region.max() + 1
    shares = item_taste / (sparse.eye_array(n_regions, format="csr")[region].T @ item_taste)[region]
    blocks = each_block(visits, _travellers, shares / shares.sum(axis=1, keepdims=True), region)
    firsts = np.cumsum([0, *(block.n_users for block in blocks)])
    users = np.concatenate([first + block.users for first, block in zip(firsts, blocks, strict=False)])
    regions, totals = np.concatenate([block.regions for block in blocks]), sum(block.totals for block in blocks)
    stays = sparse.csr_array((np.ones(len(users)), (users, regions)), (n_users, n_regions))
    order, ends = np.argsort(regions, kind="stable"), np.cumsum(np.bincount(regions, minlength=n_regions))[:-1]
    visitors = np.split(users[order], ends)
    profiles = np.split(np.concatenate([block.profiles for block in blocks])[order], ends)

    orders = np.tile(np.arange(n_factors), (len(visitors), 1))
    placed = np.zeros((n_users, n_factors))  # each user's profile summed over the regions placed so far

    def place(c: int) -> None:
        evidence = placed[visitors[c]].T @ profiles[c]
        # Without a shared user, only rounding is left in `evidence`.
        if np.abs(evidence).max(initial=0) > 1e-9:
            orders[c] = linear_sum_assignment(evidence, maximize=True)[1]
        placed[visitors[c]] += profiles[c][:, orders[c]]

    # Next comes the region that shares most users with those placed, or else the busiest.
    reached, links = np.zeros(n_users, dtype=bool), np.zeros(n_regions)
    for _ in range(n_regions):
        place(c := int(np.where(links == links.max(), totals, -np.inf).argmax()))
        links += np.bincount(stays[visitors[c][~reached[visitors[c]]]].indices, minlength=n_regions)
        reached[visitors[c]], links[c] = True, -np.inf
    for c in list(range(len(visitors))) * _REVISIONS:
        placed[visitors[c]] -= profiles[c][:, orders[c]]
        place(c)
    return orders


def _travellers(visits: sparse.csr_array, item_mix: Floats, region: Positions) -> _Travellers:
    pairs, n_regions = visits.tocoo(), region.max() + 1
    cells, stay = np.unique(pairs.row.astype(np.int64) * n_regions + region[pairs.col], return_inverse=True)
    (users, regions), counts = np.divmod(cells, n_regions), np.bincount(stay, pairs.data)
    kept = (counts > 0) & (np.bincount(users, counts > 0)[users] > 1)
    mix = sparse.csr_array((pairs.data, (stay, pairs.col)), (len(cells), len(region)))[kept] @ item_mix
    profiles = (mix / counts[kept, None] - 1 / mix.shape[1]) * np.sqrt(np.minimum(counts[kept, None], _TRUSTED_VISITS))
    totals = np.bincount(regions, counts, n_regions).astype(float)
    return _Travellers(visits.shape[0], users[kept], regions[kept], profiles, totals)
