"""Where a model's quantities are evaluated: at listed pairs, or on a grid of users × items."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Positions

Floats = NDArray[np.floating[Any]]
Sites = Mapping[str, Floats]  # one value for each latent site of a program, and the model's fixed inputs

_CHUNK_PAIRS = 4096


@dataclass(frozen=True)
class Cells:
    """The pairs (users[j], items[j]). Results have shape (n_cells,)."""

    users: Positions
    items: Positions

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.users),)

    def dot(self, user_factors: Floats, item_factors: Floats) -> Floats:
        """θ_u·β_i, from factors of shape (n_users, K) and (n_items, K)."""
        products: Floats = np.einsum("ck,ck->c", user_factors[self.users], item_factors[self.items])
        return products

    def of_users(self, values: NDArray[Any]) -> NDArray[Any]:
        """Spread one value per user over the cells."""
        return values[self.users]

    def of_items(self, values: Floats) -> Floats:
        return values[self.items]

    def pick(self, per_user: Floats, column_of_item: NDArray[Any]) -> Floats:
        """per_user[u, column_of_item[i]] in each cell."""
        picked: Floats = per_user[self.of_users(np.arange(len(per_user))), column_of_item[self.items]]
        return picked

    def mix(self, per_user: Floats, row_of_item: NDArray[Any], weights: Any) -> Floats:
        """per_user[u] · weights[row_of_item[i]] in each cell, for sparse weights."""
        parts = weights[row_of_item[self.items]].tocoo()
        terms = parts.data * per_user[self.users[parts.row], parts.col]
        return np.bincount(parts.row, terms, len(self.users)).astype(per_user.dtype)

    def either(self, user_key: NDArray[Any], item_key: NDArray[Any], same: Floats, different: Floats) -> Floats:
        """same[i] where user_key[u] equals item_key[i], else different[i]."""
        return np.where(
            self.of_users(user_key) == self.of_items(item_key), self.of_items(same), self.of_items(different)
        )

    def in_chunks(self, function: Callable[["Cells"], Floats]) -> Floats:
        """Of listed pairs: `function` of a few at a time, whose sites then stay in the processor's cache."""
        cuts = np.arange(_CHUNK_PAIRS, len(self.users), _CHUNK_PAIRS)
        return np.concatenate([*map(function, map(Cells, np.split(self.users, cuts), np.split(self.items, cuts)))])

    def everywhere(self, value: Floats | float) -> Floats:
        return np.broadcast_to(value, self.shape)


class Grid(Cells):
    """Every one of `users` with every one of `items`. Results have shape (len(users), len(items))."""

    @classmethod
    def whole(cls, n_users: int, n_items: int) -> "Grid":
        return cls(np.arange(n_users), np.arange(n_items))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.users), len(self.items)

    def dot(self, user_factors: Floats, item_factors: Floats) -> Floats:
        return user_factors[self.users] @ item_factors[self.items].T

    def mix(self, per_user: Floats, row_of_item: NDArray[Any], weights: Any) -> Floats:
        mixed: Floats = per_user[self.users] @ weights[row_of_item[self.items]].T
        return mixed

    def of_users(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[self.users, None]
