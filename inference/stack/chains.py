"""The member "factors": Poisson factorization, averaged over the posterior by short chains of a collapsed sampler.

θ_uk ~ Gamma(r_k, b), each factor's item weights φ_k ~ Dirichlet(η), and a pair is stored if Poisson(θ_u·φ_i) > 0. The
priors r, η and b are learnt too, from table counts (Zhou and Carin, 2015).
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from zipfact.inference.kernels.tokens import LANES, move_tokens, seat
from zipfact.inference.loops import narrow
from zipfact.inference.stack.factors import Means
from zipfact.models.core.cells import Floats

_SWEEPS_BEFORE_PRIORS = 8
_SWEEPS_PER_PRIORS = 4
_SWEEPS_PER_DRAW = 3
_MIN_SHAPE = 1e-4


class Chain:
    """Between runs it holds only its tokens and its priors."""

    def __init__(self, stored: sparse.csr_array, factors: int, seed: np.random.SeedSequence) -> None:
        self.rng, self.sweeps = np.random.default_rng(seed), 0
        self.sizes, self.tokens = np.zeros(stored.nnz, np.uint8), np.zeros(0, np.uint16)
        self.user_shape = np.full(factors, 0.1, np.float32)
        self.item_shape = np.full(stored.shape[1], 0.05, np.float32)
        self.user_rate = float(stored.shape[0] * self.user_shape.sum() / (stored.nnz + 1))

    def extend(self, is_old: NDArray[np.bool_]) -> None:
        """Go on with a table that has more pairs. `is_old` marks those among them that the chain has seen."""
        old, self.sizes = self.sizes, np.zeros(len(is_old), np.uint8)
        self.sizes[is_old] = old

    def run(self, stored: sparse.csr_array, warmup: int, sweeps: int, is_over: Callable[[], bool] = bool) -> Means:
        """The averages after the warm-up. Once time `is_over`, the state at hand is the last."""
        factors, tables = len(self.user_shape), self._tables(stored)
        sums, draws = [np.float32(0)] * 4, 0
        for left in reversed(range(warmup + sweeps)):
            self._sweep(stored, tables)
            is_late = is_over()
            if is_late or (left < sweeps and left % _SWEEPS_PER_DRAW == 0):
                state = *(table[:, :factors] for table in tables), self.user_shape, self.item_shape
                sums, draws = [total + part for total, part in zip(sums, state, strict=True)], draws + 1
            if is_late:
                break
        users, items, user_shape, item_shape = (np.asarray(total) / np.float32(draws) for total in sums)
        of_users, of_items = narrow(sparse.csr_array(users)), narrow(sparse.csr_array(items).T)
        return Means(of_users, of_items, user_shape, item_shape, self.user_rate)

    def _tables(self, stored: sparse.csr_array) -> tuple[Floats, Floats]:
        width, ones = -(-len(self.user_shape) // LANES) * LANES, np.ones(len(self.tokens), np.float32)
        users, items = (
            sparse.coo_array((ones, (np.repeat(rows, self.sizes), self.tokens)), (size, width)).toarray()
            for rows, size in zip(stored.tocoo().coords, stored.shape, strict=True)
        )
        return users, items

    def _sweep(self, stored: sparse.csr_array, tables: tuple[Floats, Floats]) -> None:
        priors = self.user_shape, self.item_shape, self.user_rate
        self.tokens = move_tokens(stored.indptr, stored.indices, self.sizes, self.tokens, tables, priors, self.rng)
        self.sweeps += 1
        if self.sweeps >= _SWEEPS_BEFORE_PRIORS and self.sweeps % _SWEEPS_PER_PRIORS == 0:
            self._draw_priors(*tables)

    def _draw_priors(self, of_users: Floats, of_items: Floats) -> None:
        """r_k ~ Gamma(1, 1), 1/(b + 1) is uniform, and each η_i is exponential, at the present mean of them all."""
        rng, n_users, factors = self.rng, len(of_users), len(self.user_shape)
        tables = seat(of_users, np.ones(n_users, np.float32), self.user_shape, rng)[1]
        shape = rng.standard_gamma(1 + tables) / (1 + n_users * math.log1p(1 / self.user_rate))
        self.user_shape = np.maximum(shape, _MIN_SHAPE).astype(np.float32)
        self.user_rate = float(rng.standard_gamma(1 + n_users * shape.sum()) / rng.standard_gamma(1 + len(self.tokens)))
        tables, totals = seat(of_items, self.item_shape, np.ones(factors, np.float32), rng)[0], of_items.sum(axis=0)
        spared = np.maximum(rng.beta(self.item_shape.sum(), totals[totals > 0]), 1e-300)
        shape = rng.standard_gamma(1 + tables) / (1 / self.item_shape.mean() - np.log(spared).sum())
        self.item_shape = np.clip(shape, _MIN_SHAPE, 1 / _MIN_SHAPE).astype(np.float32)
