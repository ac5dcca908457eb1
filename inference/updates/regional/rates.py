"""The sums over cells that the regional model's updates need, in time that does not grow with users × items.

They go through places. B_rz = Σ_{i in z} p_i v_ir β_i is what place z offers to a user in role r, and W_uz, the
product of the gate and of each level's exposure, is how much user u is there. Products of users and places are made
a block of users at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.protocol import Blocks, Side
from zipfact.models.core.namespace import Array
from zipfact.models.regional.layout import ROLES, Layout, Level


class Located(NamedTuple):
    """Some pairs. Each field has shape (n_pairs,), and there is one of `areas` for each level."""

    user: Array
    item: Array
    areas: list[Array]
    role: Array


@dataclass(frozen=True)
class Rates:
    """Users have the fixed block "home", and items "row": their position in the layout."""

    layout: Layout
    kernels: Kernels

    def areas(self, items: Blocks, level: Level) -> Array:
        return level.of_item[items["row"].value]

    def locate(self, side: Side, pairs: Pairs, users: Blocks, items: Blocks) -> Located:
        xp = self.kernels.xp
        user, item = (pairs.rows, pairs.columns) if side == "user" else (pairs.columns, pairs.rows)
        areas = [xp.take(self.areas(items, level), item) for level in self.layout.levels]
        return Located(user, item, areas, (xp.take(users["home"].value, user) != areas[0]).astype(np.int8))

    def pull(self, items: Blocks, moment: str = "mean") -> Array:
        """p v, shape (n_items, 2)."""
        ones = np.ones((len(items["row"].value), len(ROLES)), self.kernels.dtype)
        pull = getattr(items["pull"], moment) if "pull" in items else self.kernels.cast(ones)
        return pull * getattr(items["popularity"], moment)[:, None] if "popularity" in items else pull

    def exposures(self, users: Blocks) -> list[Array]:
        """The mean at each level, shape (n_users, n_areas). That of the regions includes the gate."""
        regional, *finer = (users[level.block].mean for level in self.layout.levels)
        return [regional * users["gate"].mean if "gate" in users else regional, *finer]

    def presence_at(self, pairs: Located, exposures: list[Array]) -> Array:
        """W at each pair."""
        return math.prod(exposure[pairs.user, area] for exposure, area in zip(exposures, pairs.areas, strict=True))

    def multipliers(self, pairs: Located, users: Blocks, items: Blocks) -> Array:
        """The geometric mean of all but θ·β, at stored pairs, where the gate is open."""
        exposures = [users[level.block].geometric_mean for level in self.layout.levels]
        return self.presence_at(pairs, exposures) * self.pull(items, "geometric_mean")[pairs.item, pairs.role]

    def offer(self, items: Blocks) -> Array:
        """B, shape (2, n_places, K)."""
        taste, place, n_places = (
            items["taste"].mean,
            self.areas(items, self.layout.places),
            len(self.layout.places.names),
        )
        return self.kernels.xp.stack(
            [self.kernels.sum_groups(taste, place, n_places, pull) for pull in self.pull(items).T]
        )

    def demand(self, users: Blocks) -> Array:
        """Σ_u W_uz θ_u over locals and over visitors, shape (2, n_places, K)."""

        def of(taste: Array, *presence: Array) -> Array:
            return self.kernels.xp.stack([there.T @ taste for there in self._by_role(*presence)])

        arrays = users["taste"].mean, users["home"].value, *self.exposures(users)
        return self.kernels.sum_row_blocks(of, *arrays, width=len(self.layout.places.names))

    def appeal(self, users: Blocks, offer: Array) -> Array:
        """R_uz = θ_u·B_z in the user's role there, shape (n_users, n_places)."""

        def of(taste: Array, home: Array) -> Array:
            is_local = home[:, None] == self.layout.region_of_place
            return self.kernels.xp.where(is_local, taste @ offer[0].T, taste @ offer[1].T)

        return self.by_users(of, users["taste"].mean, users["home"].value)

    def reach(self, users: Blocks, offer: Array) -> Array:
        """Σ_z W_uz B_z, shape (n_users, K)."""

        def of(*presence: Array) -> Array:
            local, visitor = self._by_role(*presence)
            return local @ offer[0] + visitor @ offer[1]

        return self.by_users(of, users["home"].value, *self.exposures(users))

    def summed_up(self, level: Level, appeal: Array, exposure: Array) -> Array:
        """From the appeal of each area of `level`, and the exposure to it, to the appeal of the level above."""
        return self.by_users(lambda one, other: self.kernels.sum_runs(one * other, level.parent), appeal, exposure)

    def handed_down(self, level: Level, above: Array, own: Array) -> Array:
        """Each area's `own`, times its parent's value in `above`."""
        return self.by_users(lambda parents, one: parents.take(level.parent, axis=1) * one, above, own)

    def by_users(self, work: Callable[..., Array], *arrays: Array) -> Array:
        return self.kernels.map_row_blocks(work, *arrays, width=len(self.layout.places.names))

    def _by_role(self, home: Array, there: Array, *finer: Array) -> tuple[Array, Array]:
        """W where the users are locals and where they are visitors, each of shape (n_users, n_places)."""
        for level, exposure in zip(self.layout.levels[1:], finer, strict=True):
            there = there.take(level.parent, axis=1) * exposure
        local = there * (home[:, None] == self.layout.region_of_place)
        return local, there - local
