"""Where items lie, where users live and which tags items have, as numbers."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.models.places import has


def has_regions(counts: Counts) -> bool:
    return has(counts, "region")


def item_regions(counts: Counts) -> tuple[NDArray[np.intp], pd.Index]:
    """Each item's region, shape (n_items,), and the regions' names. Items with none share one, named ""."""
    codes, names = pd.factorize(counts.item_attributes["region"].fillna(""), sort=True)
    return codes, pd.Index(names, dtype=object)


def regional_pairs(counts: Counts) -> sparse.csr_array:
    """How many stored pairs each user has in each region, shape (n_users, n_regions)."""
    (region, names), pairs = item_regions(counts), counts.matrix.tocoo()
    return sparse.csr_array((np.ones(pairs.nnz), (pairs.row, region[pairs.col])), shape=(counts.shape[0], len(names)))


def user_homes(counts: Counts) -> NDArray[np.intp]:
    """Shape (n_users,): the home that was given, or else the region of most pairs. -1 is a visitor everywhere."""
    pairs = regional_pairs(counts)
    homes = np.where(np.diff(pairs.indptr) > 0, pairs.argmax(axis=1), -1)
    if "home" in counts.user_attributes:
        given = counts.user_attributes["home"]
        homes = np.where(given.notna(), item_regions(counts)[1].get_indexer(given), homes)
    return homes


def separate_groups(counts: Counts) -> list[NDArray[np.intp]]:
    """The regions that have visits, in groups that no user links, the busiest group first."""
    from scipy.sparse.csgraph import connected_components

    pairs = regional_pairs(counts)
    group, visits = connected_components(pairs.T @ pairs, directed=False)[1], pairs.sum(axis=0)
    groups = [np.flatnonzero(group == one) for one in np.unique(group[visits > 0])]
    return sorted(groups, key=lambda regions: -visits[regions].sum())
