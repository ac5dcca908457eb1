"""Finding the regions, districts and neighbourhoods that the items table does not give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.blocks import each_block, mapped
from zipfact.counts.table import Counts, Positions
from zipfact.models.core.cells import Floats
from zipfact.models.core.earth import points_at

_REGION_LINK_KM = 30.0  # items this close, directly or through others, are in one region
_MAX_FOUND_REGIONS = 32
_MIN_SEPARATION = 0.75  # a singular value above this marks a group of items that keeps most of its users
_BISECTION_STEPS = 8


def has(counts: Counts, *attributes: str) -> bool:
    """Whether some item has all of these attributes."""
    table = counts.item_attributes
    return all(name in table for name in attributes) and bool(table[list(attributes)].notna().all(axis=1).any())


def has_place(counts: Counts) -> bool:
    return has(counts, "region") or has(counts, "lat", "lon")


def with_regions(counts: Counts) -> Counts:
    """Give each item that has coordinates but no region that of an item nearby, or else a new one."""
    if not has(counts, "lat", "lon"):
        return counts
    points, regions = points_at(counts.item_attributes[["lat", "lon"]]), _column(counts, "region")
    _copy_from_nearest(points, regions, _REGION_LINK_KM)
    if len(blank := np.flatnonzero(pd.isna(regions) & np.isfinite(points[:, 0]))):
        regions[blank] = _names("region", _linked_groups(points[blank]), taken=regions)
    return _with_column(counts, "region", regions)


def with_found_regions(counts: Counts) -> Counts:
    """As `with_regions`; and where the items have no place at all, regions of items that share their users."""
    if has_place(counts):
        return with_regions(counts)
    return _with_column(counts, "region", _names("region", _visited_together(counts.matrix)))


def with_areas(counts: Counts, attribute: str, within: Sequence[str], size: int) -> Counts:
    """Cut each area of the attributes `within` into groups of at most `size` nearby items, named in `attribute`.

    In an area that has such groups already, an item with none joins that of the nearest item.
    """
    if not has(counts, "lat", "lon"):
        return counts
    points, labels = points_at(counts.item_attributes[["lat", "lon"]]), _column(counts, attribute)
    areas = counts.item_attributes[list(within)].fillna("").groupby(list(within)).indices.values()
    located, is_blank, undivided = np.isfinite(points[:, 0]), pd.isna(labels), []
    for items in (items[located[items]] for items in areas):
        if not is_blank[items].all():
            _copy_from_nearest(points[items], local := labels[items])
            labels[items] = local
        elif len(items):
            undivided.append(items)
    groups = _bisected(points, undivided, size)
    for items in undivided:
        labels[items] = _names(attribute, groups[items])
    return _with_column(counts, attribute, labels)


def _column(counts: Counts, name: str) -> NDArray[Any]:
    values: NDArray[Any] = counts.item_attributes.reindex(columns=[name])[name].to_numpy(dtype=object, copy=True)
    return values


def _with_column(counts: Counts, name: str, values: NDArray[Any]) -> Counts:
    column = pd.Series(values, index=counts.item_attributes.index, dtype=object)
    return replace(counts, item_attributes=counts.item_attributes.assign(**{name: column}))


def _names(kind: str, groups: Positions, taken: Any = ()) -> NDArray[Any]:
    """kind-1 for the largest group, and so on, passing over names that are taken."""
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    used = set(taken)
    free = [name for number in range(1, len(sizes) + len(used) + 1) if (name := f"{kind}-{number}") not in used]
    return np.array(free, dtype=object)[np.argsort(np.argsort(-sizes, kind="stable"))[codes]]


def _copy_from_nearest(points: Floats, labels: NDArray[Any], within: float = np.inf) -> None:
    located, is_blank = np.isfinite(points[:, 0]), pd.isna(labels)
    known, blank = np.flatnonzero(located & ~is_blank), np.flatnonzero(located & is_blank)
    if len(known) and len(blank):
        from scipy.spatial import KDTree

        distance, nearest = KDTree(points[known]).query(points[blank])
        labels[blank[distance <= within]] = labels[known[nearest[distance <= within]]]


def _linked_groups(points: Floats) -> Positions:
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    # A city's items would all link to each other, so they are first rounded to a grid.
    spacing = _REGION_LINK_KM / 6
    corners, corner_of = np.unique(np.round(points / spacing) * spacing, axis=0, return_inverse=True)
    links = KDTree(corners).query_pairs(_REGION_LINK_KM, output_type="ndarray")
    graph = sparse.coo_array((np.ones(len(links)), links.T), shape=(len(corners), len(corners)))
    groups: Positions = connected_components(graph, directed=False)[1][corner_of]
    return groups


def _bisected(points: Floats, areas: Sequence[Positions], size: int) -> Positions:
    """Split these groups of points in two until they are small or stand on one spot. A group's first point names it."""
    groups, members = np.zeros(len(points), np.intp), np.concatenate([np.zeros(0, np.intp), *areas])
    sizes = np.array([len(area) for area in areas], np.intp)
    while len(members):  # all groups at once, each a run of `members`
        firsts, centred = np.cumsum(sizes) - sizes, points[members].T.copy()
        groups[members] = np.repeat(members[firsts], sizes)
        centred -= np.repeat(np.add.reduceat(centred, firsts, axis=1) / sizes, sizes, axis=1)
        splits = (sizes > size) & (np.maximum.reduceat(np.abs(centred).max(axis=0), firsts) >= 1e-6)
        kept = np.repeat(splits, sizes)
        members, sizes = members[kept], sizes[splits]
        halves = 2 * np.repeat(np.arange(len(sizes)), sizes) + _two_means(centred.compress(kept, axis=1), sizes)
        members, sizes = members[np.argsort(halves, kind="stable")], np.bincount(halves)
    return groups


def _two_means(centred: Floats, sizes: Positions) -> NDArray[np.bool_]:
    """Each point's side, started across its group's longest axis. Groups are runs of `centred`, shape (3, n_points)."""
    firsts = np.cumsum(sizes) - sizes

    def totals(values: Floats) -> Floats:
        return np.add.reduceat(values, firsts, axis=-1)

    def along(directions: Floats) -> Floats:
        lengths: Floats = np.einsum("dp,dp->p", centred, np.repeat(directions, sizes, axis=1))
        return lengths

    beyond = along(np.linalg.eigh(totals(centred[:, None] * centred).T)[1][..., -1].T) > 0
    for _ in range(_BISECTION_STEPS):
        moment, n_beyond = totals(centred * beyond), totals(beyond.astype(float))
        far, near = moment / n_beyond, -moment / (sizes - n_beyond)
        beyond = along(far - near) > np.repeat((far**2 - near**2).sum(axis=0) / 2, sizes)
    return beyond


def _visited_together(matrix: sparse.csr_array) -> Positions:
    """Spectral clustering of the items, with one group for each singular value of the normalised table near 1."""
    from scipy.linalg import qr
    from scipy.sparse.linalg import LinearOperator, eigsh

    rank, n_items = min(_MAX_FOUND_REGIONS, min(matrix.shape) - 1), matrix.shape[1]
    if rank < 2 or not matrix.nnz:
        return np.zeros(n_items, np.intp)
    # One more link for each user and each item keeps a few stray pairs from passing for a region.
    scale = (sum(each_block(matrix, _links_of_items)) + 1) ** -0.5
    walks = mapped(matrix, _normalised, scale)
    gram = LinearOperator((n_items, n_items), lambda x: sum(each_block(walks, _there_and_back, x)), dtype=float)
    squares, vectors = eigsh(gram, rank, v0=np.random.default_rng(0).standard_normal(n_items))
    directions = vectors.T[squares >= _MIN_SEPARATION**2 * squares.max()]
    # Damle, Minden and Ying: pivoting picks one typical item of each group, with no random start.
    typical = qr(directions, mode="r", pivoting=True)[1][: len(directions)]
    left, _, right = np.linalg.svd(directions[:, typical])
    # An item that no group reaches has only rounding errors here, which must not choose its region.
    groups: Positions = np.abs((left @ right).T @ directions).round(10).argmax(axis=0)
    return groups


def _links_of_items(block: sparse.csr_array) -> Positions:
    return np.bincount(block.indices, minlength=block.shape[1])


def _normalised(block: sparse.csr_array, item_scale: Floats) -> sparse.csr_array:
    links = np.diff(block.indptr)
    weights = np.repeat((links + 1) ** -0.5, links) * item_scale[block.indices]
    return sparse.csr_array((weights, block.indices, block.indptr), shape=block.shape)


def _there_and_back(block: sparse.csr_array, vector: Floats) -> Floats:
    product: Floats = block.T @ (block @ vector)
    return product
