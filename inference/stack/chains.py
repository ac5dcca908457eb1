"""The member "factors": Poisson factorization, averaged over the posterior by short chains of a collapsed sampler.

θ_uk ~ Gamma(r_k, b), each factor's item weights φ_k ~ Dirichlet(η), and a pair is stored if Poisson(θ_u·φ_i) > 0. The
priors r, η and b are learnt too, from table counts (Zhou and Carin, 2015).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.inference.kernels.sparse_products import narrow
from zipfact.inference.kernels.tokens import LANES, move_tokens, seat
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.posterior.kinds import Factorised
from zipfact.models.bpf import BPF
from zipfact.models.core.cells import Floats

_SWEEPS_BEFORE_PRIORS = 8
_SWEEPS_PER_PRIORS = 4
_SWEEPS_PER_DRAW = 3
_MIN_SHAPE = 1e-4
_MIN_TOKENS = 0.02  # a newcomer's smaller counts are dropped, which keeps them sparse
_FOLD_IN_SWEEPS = 12


class Means(NamedTuple):
    """One chain's averages. Factors keep their places within a short chain, so counts can be averaged."""

    of_users: sparse.csr_array  # n_uk, shape (n_users, K)
    of_items: sparse.csr_array  # n_ik, shape (K, n_items)
    user_shape: Floats  # r, shape (K,)
    item_shape: Floats  # η, shape (n_items,)
    user_rate: float  # b

    @property
    def totals(self) -> Floats:
        """n_k + Σ η."""
        totals: Floats = self.of_items.sum(axis=1) + self.item_shape.sum()
        return totals

    def as_bpf(self) -> tuple[BPF, Factorised]:
        """The nearest model of the zoo, and its posterior. A Dirichlet is a set of Gammas over their sum."""
        users = Gamma(self.of_users.toarray() + self.user_shape, np.float32(self.user_rate + 1))
        items = Gamma(self.of_items.T.toarray(order="C") + self.item_shape[:, None], self.totals)
        shapes = {"user_shape": float(self.user_shape.mean()), "item_shape": float(self.item_shape.mean())}
        rates = {"user_rate": self.user_rate, "item_rate": float(self.item_shape.sum())}
        model = BPF(factors=len(self.user_shape), **shapes, **rates)
        return model, Factorised({"user_taste": users.map(np.array), "item_taste": items.map(np.array)})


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


@dataclass(frozen=True, eq=False)
class Factors:
    """The mean rate over chains, as a user's features times a sparse table.

    The features are the user's n_uk in every chain, then what the user spreads by η, then 1 for what r spreads.
    """

    table: sparse.csr_array  # (n_chains × K + 2, n_items)
    user_shape: Floats  # r, shape (n_chains, K)
    per_token: Floats  # 1 / (n_chains (b + 1) (n_k + Σ η)), likewise

    @classmethod
    def of(cls, chains: Sequence[Means]) -> tuple["Factors", sparse.csr_array]:
        """With the features of the chains' own users."""
        per_token = np.array([1 / (len(chains) * (one.user_rate + 1) * one.totals) for one in chains], np.float32)
        user_shape, item_shape = (
            np.array([one.user_shape for one in chains]),
            np.mean([c.item_shape for c in chains], 0),
        )
        rates = sparse.vstack([one.of_items for one in chains], format="csr")
        rates.data *= np.repeat(per_token.ravel(), np.diff(rates.indptr))
        priors = np.array([item_shape, user_shape.ravel() @ rates + np.vdot(user_shape, per_token) * item_shape])
        factors = cls(narrow(sparse.vstack([rates, sparse.csr_array(priors)])), user_shape, per_token)
        return factors, factors._features(sparse.hstack([one.of_users for one in chains], format="csr"))

    def of_newcomers(self, stored: sparse.csr_array) -> sparse.csr_array:
        """The features of users with these pairs."""
        counts = (self.tokens(items).sum(axis=0) for items in np.split(stored.indices, stored.indptr[1:-1]))
        return self._features(sparse.vstack([sparse.csr_array(own[None] * (own > _MIN_TOKENS)) for own in counts]))

    def tokens(self, items: Positions) -> Floats:
        """The expected tokens of a user's pairs in each factor, shape (n_pairs, n_chains × K).

        The sampler's moves are made on expected counts (CVB0). An item that was added after the fit has none.
        """
        is_fitted, (chains, factors) = items < self.table.shape[1], self.user_shape.shape
        columns = self.by_item[items[is_fitted]].toarray()
        rates = (columns[:, :-2] + columns[:, -2:-1] * self.per_token.ravel()).reshape(-1, chains, factors) * chains
        tokens = np.zeros_like(rates)
        for _ in range(_FOLD_IN_SWEEPS):
            tokens = (np.maximum(tokens.sum(axis=0) - tokens, 0) + self.user_shape) * rates
            tokens /= -np.expm1(-tokens.sum(axis=2, keepdims=True))
        of_all = np.zeros((len(items), chains * factors), np.float32)
        of_all[is_fitted] = tokens.reshape(-1, chains * factors)
        return of_all

    def _features(self, counts: sparse.csr_array) -> sparse.csr_array:
        priors = np.column_stack([counts @ self.per_token.ravel(), np.ones(counts.shape[0], np.float32)])
        return narrow(sparse.hstack([counts.tocsr(), sparse.csr_array(priors)], format="csr"))

    @cached_property
    def by_item(self) -> sparse.csr_array:
        return narrow(self.table.T)
