"""Where a model's quantities are evaluated: at listed pairs, or on a grid of users × items."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Counts, Positions

Floats = NDArray[np.floating[Any]]
Sites = Mapping[str, Floats]  # one value for each latent site of a program


@dataclass(frozen=True)
class Cells:
    """The pairs (users[j], items[j]) of `counts`. Results have shape (n_cells,)."""

    counts: Counts
    users: Positions
    items: Positions

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.users),)

    def dot(self, user_factors: Floats, item_factors: Floats) -> Floats:
        """θ_u·β_i, from factors of shape (n_users, K) and (n_items, K)."""
        products: Floats = np.einsum("ck,ck->c", user_factors[self.users], item_factors[self.items])
        return products

    def of_users(self, values: Floats) -> Floats:
        """Spread one value per user over the cells."""
        return values[self.users]

    def of_items(self, values: Floats) -> Floats:
        return values[self.items]

    def everywhere(self, value: Floats | float) -> Floats:
        return np.broadcast_to(value, self.shape)


class Grid(Cells):
    """Every one of `users` with every one of `items`. Results have shape (len(users), len(items))."""

    @classmethod
    def whole(cls, counts: Counts) -> "Grid":
        return cls(counts, np.arange(counts.shape[0]), np.arange(counts.shape[1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.users), len(self.items)

    def dot(self, user_factors: Floats, item_factors: Floats) -> Floats:
        return user_factors[self.users] @ item_factors[self.items].T

    def of_users(self, values: Floats) -> Floats:
        return values[self.users, None]
