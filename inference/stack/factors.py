"""What is kept of the chains of the member "factors", and how it scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.counts.table import Positions
from zipfact.inference.loops import narrow
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.posterior.kinds import Factorised
from zipfact.models.bpf import BPF
from zipfact.models.core.cells import Floats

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
