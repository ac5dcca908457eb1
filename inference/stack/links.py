"""The member "item-item": each item regressed on the others, as in EASE (Steck, 2019), with the weak links cut.

With Z the stored pairs, scaled by user and by item, and P = (ZᵀZ + I)⁻¹, the link from item i to item j is −P_ij / P_jj
in Z's units. The scales make busy users count less, and popular items pay a larger penalty.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from zipfact.counts.table import Positions
from zipfact.errors import InputError
from zipfact.inference.loops import COMPILED, narrow
from zipfact.inference.stack.least_squares import typical
from zipfact.models.core.cells import Floats

MAX_DENSE = 10_000  # users or items in a dense inverse, which then takes 400 MB
# Past that, so many related items at a time are regressed on so many, themselves and their nearest.
BLOCK_TARGETS, BLOCK_SOURCES = 256, 1024
_FEW_PAIRS = 50  # an item with so many gets half of its link from outside a block, and one with 4 times as many none
_ALL_LINKS, _LINKS_AN_ITEM = 4_000_000, (100, 1000)  # about so many are kept, within these bounds for each item
_BLOCK = 256
_SAMPLE = 100_000  # of a block's links, to find the cut
# Of one core, roughly. They only set estimates.
_INVERSE_FLOPS, _PRODUCT_FLOPS = 4e10, 2e9

# Some targets, their sources, and P_ij / P_jj of shape (n_sources, n_targets), whatever it holds where i is j.
Block = tuple[Positions, Positions, Floats]


def usual_penalty(stored: sparse.csr_array) -> float:
    """Where a search starts: it grows with the popularity of a typical pair's item."""
    return 3 * typical(np.bincount(stored.indices, minlength=1) + 1.0)


def seconds_for_links(stored: sparse.csr_array) -> float:
    """An estimate for one core."""
    n_users, n_items = stored.shape
    if min(stored.shape) > MAX_DENSE:
        each = 2 * BLOCK_SOURCES**3 / _INVERSE_FLOPS + 60 * stored.nnz / _PRODUCT_FLOPS
        return float(n_items / BLOCK_TARGETS * each)
    products = stored.nnz * (n_users + n_items) if _is_by_users(stored) else np.sum(np.diff(stored.indptr) ** 2.0)
    size = n_users if _is_by_users(stored) else n_items
    return float(size**3 / _INVERSE_FLOPS + (products + 8 * n_items**2) / _PRODUCT_FLOPS)


def item_links(stored: sparse.csr_array, penalty: float, pool: Executor | None = None) -> sparse.csr_array:
    """Shape (n_items, n_items): a user's scores are their row of `stored` times this."""
    n_items = stored.shape[1]
    degrees, popularity = np.diff(stored.indptr) + 1.0, np.bincount(stored.indices, minlength=n_items) + 1.0
    item_scale = (penalty**-0.5 * (popularity / typical(popularity)) ** -0.25).astype(np.float32)
    scaled = narrow(stored * ((degrees / typical(degrees)) ** -0.25)[:, None] * item_scale)
    by_item, most = scaled.T.tocsr(), np.clip(_ALL_LINKS // n_items, *_LINKS_AN_ITEM)
    # A link's part in the error of the scores grows with how often its source is stored.
    reach = (item_scale * np.sqrt(popularity)).astype(np.float32)

    outside = _Outside(scaled, by_item) if min(stored.shape) > MAX_DENSE else None

    def strongest(solve: Callable[[], Block]) -> tuple[Floats, Positions, Positions]:
        targets, sources, ratios = solve()
        ratios[np.searchsorted(sources, targets), np.arange(len(targets))] = 0
        more = outside(targets, sources, ratios) if outside else sparse.coo_array((len(targets), n_items))
        more.data /= item_scale[targets[more.row]]
        kept = np.argsort(-more.data * reach[more.col])[: most * len(targets)]
        ratios /= item_scale[targets]
        merit = np.abs(ratios).ravel()
        merit.reshape(ratios.shape)[:] *= reach[sources, None]
        sample = merit[np.random.default_rng(0).integers(len(merit), size=min(len(merit), _SAMPLE))]
        cut = np.quantile(sample, 1 - most / len(sources)) if most < len(sources) else 0
        rows, columns = np.divmod(np.flatnonzero(merit > cut), len(targets))
        sources, targets = np.append(sources[rows], more.col[kept]), targets[np.append(columns, more.row[kept])]
        return np.append(-ratios[rows, columns], more.data[kept]) * item_scale[sources], sources, targets

    solver = _in_blocks if outside else _by_users if _is_by_users(stored) else _by_items
    found = (pool.map if pool else map)(strongest, solver(scaled, by_item))
    weights, *cells = map(np.concatenate, zip(*found, strict=True))
    return narrow(sparse.csr_array((weights, tuple(cells)), (n_items, n_items)))


def ridge_inverse(rows: sparse.csr_array, penalty: float = 1.0) -> Floats:
    """(R Rᵀ + penalty I)⁻¹, worked out in the memory of one dense matrix."""
    gram, size = COMPILED.dense_product(rows, rows.T.tocsr()), rows.shape[0]
    gram[np.diag_indices(size)] += penalty
    factor, failed = lapack.spotrf(gram.T, overwrite_a=True)
    if failed:
        raise InputError("This table is too dense for an item-item model in single precision. Leave that model out.")
    inverse: Floats = lapack.spotri(factor, overwrite_c=True)[0].T  # only its lower triangle is filled
    for first in range(0, size, _BLOCK):
        inverse[first : first + _BLOCK] += np.triu(inverse[:, first : first + _BLOCK].T, first + 1)
    return inverse


def _is_by_users(stored: sparse.csr_array) -> bool:
    """The way through the users' inverse has larger products to pay for."""
    return bool(stored.shape[1] > min(1.5 * stored.shape[0], MAX_DENSE))


def _strided(n_items: int) -> list[Positions]:
    """Blocks of items that are alike in popularity, whatever the catalogue's order, so that their cuts agree."""
    n_blocks = math.ceil(n_items / _BLOCK)
    return [np.arange(first, n_items, n_blocks, dtype=np.int32) for first in range(n_blocks)]


def _by_items(scaled: sparse.csr_array, by_item: sparse.csr_array) -> Iterator[Callable[[], Block]]:
    precision, everything = ridge_inverse(by_item), np.arange(scaled.shape[1], dtype=np.int32)

    def solve(targets: Positions) -> Block:
        return targets, everything, np.divide(precision[targets].T, precision[targets, targets], order="C")

    return (partial(solve, targets) for targets in _strided(scaled.shape[1]))


def _by_users(scaled: sparse.csr_array, by_item: sparse.csr_array) -> Iterator[Callable[[], Block]]:
    """P = I − Zᵀ (Z Zᵀ + I)⁻¹ Z, a few columns at a time."""
    inverse, everything = ridge_inverse(scaled), np.arange(scaled.shape[1], dtype=np.int32)

    def solve(targets: Positions) -> Block:
        explained = by_item @ np.ascontiguousarray((by_item[targets] @ inverse).T)
        explained /= explained[targets, np.arange(len(targets))] - 1
        return targets, everything, explained

    return (partial(solve, targets) for targets in _strided(scaled.shape[1]))


def _in_blocks(scaled: sparse.csr_array, by_item: sparse.csr_array) -> Iterator[Callable[[], Block]]:
    """A sparse inverse. The most popular item that is left gathers a block of those that share its users."""
    norms = np.sqrt(by_item.multiply(by_item).sum(axis=1)) + np.float32(1e-6)

    def nearness(items: Positions) -> Floats:
        near: Floats = by_item @ (by_item[items].T @ (1 / norms[items])) / norms
        return near

    def solve(targets: Positions) -> Block:
        near = nearness(targets)
        near[targets] = np.inf
        sources = np.sort(np.argsort(-near, kind="stable")[:BLOCK_SOURCES]).astype(np.int32)
        precision, places = ridge_inverse(by_item[sources]), np.searchsorted(sources, targets)
        return targets, sources, np.divide(precision[places].T, precision[places, places], order="C")

    left = np.argsort(-norms, kind="stable").astype(np.int32)
    while len(left):
        closest = np.argsort(-nearness(left[:1])[left], kind="stable")[:BLOCK_TARGETS]
        yield partial(solve, left[closest])
        left = np.delete(left, closest)


class _Outside:
    """Links from the rare items that a block has no room for: one step of coordinate descent on the block's residuals.

    In a sparse table those are most of what matters. All take the step at once, which only rare items can bear.
    """

    def __init__(self, scaled: sparse.csr_array, by_item: sparse.csr_array) -> None:
        self._by_item, pairs = by_item, np.diff(by_item.indptr)
        self._rare = narrow(scaled * (pairs < 4 * _FEW_PAIRS))
        self._rare.eliminate_zeros()
        self._lengths, self._activity = scaled.power(2).sum(axis=1), scaled.sum(axis=1)
        self._by_chance = by_item @ self._activity / max(self._activity @ self._activity, 1e-30)
        self._curvature = 1 + by_item.power(2).sum(axis=1) + (pairs / _FEW_PAIRS) ** 2

    def __call__(self, targets: Positions, sources: Positions, ratios: Floats) -> sparse.coo_array:
        """In Z's units, shape (n_targets, n_items). Only the residuals of the targets' own users are worked out."""
        residuals, inside = self._by_item[targets], narrow(self._by_item[sources].T)
        cells = residuals.tocoo()
        users, among = np.unique(cells.col, return_inverse=True)
        inside = inside[users]
        # The more of a user's items take the step together, the less falls to each.
        crowd = 1 + np.maximum(self._lengths[users] - inside.power(2).sum(axis=1), 0)
        residuals.data = (residuals.data + (inside @ ratios)[among, cells.row]) / crowd[among]
        steps = (residuals @ self._rare).tocoo()
        steps.data -= (residuals @ self._activity)[steps.row] * self._by_chance[steps.col]
        steps.data /= self._curvature[steps.col]
        steps.data[(steps.data < 0) | np.isin(steps.col, sources, kind="table")] = 0
        steps.eliminate_zeros()
        return steps
