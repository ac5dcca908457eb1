"""Where items lie and where users live, as numbers."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.blocks import RowsElsewhere, WorkerRows, each_block
from zipfact.counts.table import Counts

_BUSIEST = "busiest_region"

Regions = tuple[NDArray[Any], pd.Index]


def item_regions(counts: Counts) -> Regions:
    """Each item's region, shape (n_items,), and the regions' names. Items with none share one, named ""."""
    codes, names = pd.factorize(counts.item_attributes["region"].fillna(""), sort=True)
    return codes, pd.Index(names, dtype=object)


def regional_pairs(counts: Counts, regions: Regions | None = None) -> sparse.csr_array:
    """How many stored pairs each user has in each region, shape (n_users, n_regions)."""
    region, names = regions or item_regions(counts)
    return sparse.vstack(each_block(counts.matrix, _pairs_by_region, region, len(names)), format="csr")


def _pairs_by_region(block: sparse.csr_array, region: NDArray[np.intp], n_regions: int) -> sparse.csr_array:
    pairs = block.tocoo()
    return sparse.csr_array((np.ones(pairs.nnz), (pairs.row, region[pairs.col])), shape=(block.shape[0], n_regions))


def user_homes(counts: Counts, regions: Regions | None = None) -> NDArray[np.intp]:
    """Shape (n_users,): the home that was given, or else the region of most pairs. -1 is a visitor everywhere."""
    regions, attributes = regions or item_regions(counts), counts.user_attributes
    names, is_noted = regions[1], isinstance(counts.matrix, RowsElsewhere) and _BUSIEST in attributes
    homes: NDArray[np.intp] = names.get_indexer(attributes[_BUSIEST]) if is_noted else _busiest_regions(counts, regions)
    if "home" in attributes:
        homes = np.where(attributes["home"].notna(), names.get_indexer(attributes["home"]), homes)
    return homes


def with_homes(counts: Counts) -> Counts:
    """Note each user's region of most pairs while workers hold the pairs, so that serving need not read them all."""
    return noting_homes(counts) if isinstance(counts.matrix, WorkerRows) else counts


def noting_homes(counts: Counts) -> Counts:
    if not isinstance(counts.matrix, sparse.csr_array | WorkerRows) and _BUSIEST in counts.user_attributes:
        return counts
    names = np.append(item_regions(counts)[1].to_numpy(), np.array([None]))
    busiest = pd.Series(names[_busiest_regions(counts)], counts.user_attributes.index, dtype=object)
    return replace(counts, user_attributes=counts.user_attributes.assign(**{_BUSIEST: busiest}))


def _busiest_regions(counts: Counts, regions: Regions | None = None) -> NDArray[np.intp]:
    """Of equals, the first. SciPy's argmax would loop over the rows in Python."""
    pairs, busiest = regional_pairs(counts, regions).tocoo(), np.full(counts.shape[0], -1)
    order = np.lexsort((pairs.col, -pairs.data, pairs.row))
    users, firsts = np.unique(pairs.row[order], return_index=True)
    busiest[users] = pairs.col[order[firsts]]
    return busiest


def separate_groups(counts: Counts) -> list[NDArray[np.intp]]:
    """The regions that have visits, in groups that no user links, the busiest group first."""
    from scipy.sparse.csgraph import connected_components

    pairs = regional_pairs(counts)
    group, visits = connected_components(pairs.T @ pairs, directed=False)[1], pairs.sum(axis=0)
    groups = [np.flatnonzero(group == one) for one in np.unique(group[visits > 0])]
    return sorted(groups, key=lambda regions: -visits[regions].sum())
