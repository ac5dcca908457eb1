"""The member "least-squares": signed factors by alternating least squares (Hu, Koren and Volinsky, 2008).

They minimise Σ c_ui (stored_ui − x_u·y_i)² + λ (‖x‖² + ‖y‖²), where c_ui is c for a stored pair and otherwise 1.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from copy import copy
from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.inference.loops import COMPILED, Loops, narrow
from zipfact.models.core.cells import Cells, Floats

SWEEPS, MORE_SWEEPS, SWEEPS_WHEN_WIDENED = 10, 3, 6  # from a random start; on a larger table; with more factors
USUAL_STRENGTH = 0.4
USUAL_FACTORS, MAX_FACTORS, _MAX_VALUES = 128, 512, 100_000_000
_STEPS_A_SWEEP, _STEPS_TO_SOLVE = 3, 25
_CUT_OFF, _FULL = 1e-4, 0.1  # of a factor's size, which is its share of its own YᵀY + λ
_BLOCK_ROWS = 256
_SECONDS_A_VALUE = 3e-9  # of a pair's factor in one sweep, roughly, on one core


class LeastSquares(NamedTuple):
    """The items alone: a user's factors follow from their pairs."""

    items: Floats  # y in the basis where YᵀY + λI is I, shape (n_items, K)
    confidence: float  # c

    def users(self, stored: sparse.csr_array, loops: Loops = COMPILED) -> Floats:
        """Shape (n_rows, K). Items that were added after the fit count for nothing."""
        stored = stored if stored.shape[1] == len(self.items) else narrow(stored[:, : len(self.items)])
        found = np.zeros((stored.shape[0], self.items.shape[1]), np.float32)
        return _solved(narrow(stored), self.items, self.confidence, _STEPS_TO_SOLVE, found, None, loops)

    def of_all(self, stored: sparse.csr_array, loops: Loops = COMPILED) -> Floats:
        """The scores of every item, in the shape of `stored`."""
        scores: Floats = self.users(stored, loops) @ self.items.T
        return (
            scores if scores.shape == stored.shape else np.pad(scores, ((0, 0), (0, stored.shape[1] - len(self.items))))
        )

    def at(self, stored: sparse.csr_array, cells: Cells) -> Floats:
        """The scores of listed pairs."""
        users, is_fitted = self.users(stored), cells.items < len(self.items)
        return Cells(cells.users, cells.items * is_fitted).in_chunks(lambda few: few.dot(users, self.items)) * is_fitted

    def by_pair(self, had: Positions, item: int) -> Floats:
        """What each of a user's items adds to their score for this one."""
        vectors = self.items[np.minimum([*had, item], len(self.items) - 1)].astype(float)
        vectors[np.greater_equal([*had, item], len(self.items))] = 0
        own, target = vectors[:-1], vectors[-1]
        system = np.eye(len(target)) + (self.confidence - 1) * own.T @ own
        parts: Floats = self.confidence * own @ np.linalg.solve(system, target)
        return parts


class Alternation:
    """c rises as the table thins. λ cuts off small singular values, and so sets the rank.

    `strength` is λ over the largest singular value that noise alone would give. `is_full` says that λ has left
    room for more factors than there are.
    """

    def __init__(self, stored: sparse.csr_array, strength: float, rng: np.random.Generator) -> None:
        self.strength, self.is_full, factors = strength, False, affordable_factors(stored, USUAL_FACTORS)
        self.users = np.zeros((stored.shape[0], factors), np.float32)
        self.items: Floats = rng.standard_normal((stored.shape[1], factors), np.float32) / 10

    def widened(self, factors: int, rng: np.random.Generator) -> "Alternation":
        """Too few factors call for a weak penalty, so the wider fit's goes halfway back to a typical one."""
        wider, (n_items, had) = copy(self), self.items.shape
        wider.strength, wider.users = math.sqrt(self.strength * 0.3), np.pad(self.users, ((0, 0), (0, factors - had)))
        wider.items = np.hstack([self.items, rng.standard_normal((n_items, factors - had), np.float32) / 10])
        return wider

    def run(
        self, stored: sparse.csr_array, sweeps: int, pool: Executor | None, is_over: Callable[[], bool] = bool
    ) -> LeastSquares:
        by_item = narrow(stored.T)
        confidence = float(np.clip(0.8 * math.sqrt(math.prod(stored.shape) / (stored.nnz + 1)), 2, 50))
        noise = sum(math.sqrt(typical(np.diff(table.indptr) + 1.0)) for table in (stored, by_item))
        penalty = self.strength * confidence * noise

        def swept(table: sparse.csr_array, own: Floats, other: Floats) -> Floats:
            there, back = _whitening(other, penalty)
            return _solved(table, other @ there, confidence, _STEPS_A_SWEEP, own @ back, pool) @ there.T

        for _ in range(sweeps):
            self.users = swept(stored, self.users, self.items)
            self.items = swept(by_item, self.items, self.users)
            if is_over():
                break
        items = self.items @ _whitening(self.items, penalty)[0]
        sizes = np.square(items).sum(axis=0)
        self.is_full = bool(sizes.min() > _FULL)
        return LeastSquares(np.ascontiguousarray(items[:, sizes >= min(_CUT_OFF, sizes.max())]), confidence)


def seconds_for_sweep(stored: sparse.csr_array, factors: int) -> float:
    """An estimate for one core."""
    return float(_SECONDS_A_VALUE * factors * (stored.nnz + factors * sum(stored.shape) / 20))


def affordable_factors(stored: sparse.csr_array, most: int) -> int:
    return int(max(min(most, *stored.shape, _MAX_VALUES // sum(stored.shape)), 1))


def _whitening(other: Floats, penalty: float) -> tuple[Floats, Floats]:
    """W such that Wᵀ (YᵀY + λI) W = I, and the inverse of Wᵀ."""
    values, vectors = np.linalg.eigh((other.T @ other).astype(float))
    roots = np.sqrt(np.maximum(values, 0) + penalty)
    return (vectors / roots).astype(np.float32), (vectors * roots).astype(np.float32)


def _solved(
    table: sparse.csr_array,
    other: Floats,
    confidence: float,
    steps: int,
    own: Floats,
    pool: Executor | None,
    loops: Loops = COMPILED,
) -> Floats:
    def solve(first: int) -> None:
        starts, rows = table.indptr[first : first + _BLOCK_ROWS + 1], own[first : first + _BLOCK_ROWS]
        loops.solve_rows(starts, table.indices, table.data, other, np.float32(confidence), steps, rows)

    list((pool.map if pool else map)(solve, range(0, len(own), _BLOCK_ROWS)))
    return own


def typical(pairs: Floats) -> float:
    """The mean as a pair sees it."""
    return float(pairs @ pairs / pairs.sum())
