"""The sums over cells that the regional model's updates need, in time that does not grow with users × items.

They go through places. B_rz = Σ_{i in z} p_i v_ir β_i is what place z offers to a user in role r, and W_uz, the
product of the gate and of each level's exposure, is how much user u is there. This is array code for NumPy and JAX,
against which `compiled_rates` is tested.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Gamma, Point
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

    def multipliers(self, side: Side, pairs: Pairs, users: Blocks, items: Blocks) -> Array:
        """The geometric mean of all but θ·β, at stored pairs, where the gate is open."""
        cells = self.locate(side, pairs, users, items)
        exposures = [users[level.block].geometric_mean for level in self.layout.levels]
        return self.presence_at(cells, exposures) * self.pull(items, "geometric_mean")[cells.item, cells.role]

    def visits_by_area(self, pairs: Pairs, visits: Array, items: Blocks, level: Level, plus: float = 0.0) -> Array:
        """`plus` + Σ visits over each user's pairs in each area, shape (n_users, n_areas)."""
        area = self.kernels.xp.take(self.areas(items, level), pairs.columns)
        return plus + self.kernels.sum_by_group(pairs, visits, area, len(level.names))

    def visits_by_role(self, pairs: Pairs, visits: Array, users: Blocks, items: Blocks) -> Array:
        """Σ visits over each item's pairs with locals and with visitors, shape (n_items, 2)."""
        return self.kernels.sum_by_group(pairs, visits, self.locate("item", pairs, users, items).role, len(ROLES))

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
        taste = users["taste"].mean
        return self.kernels.wide(self.kernels.xp.stack([there.T @ taste for there in self._by_role(users)]))

    def appeal(self, users: Blocks, offer: Array) -> Array:
        """R_uz = θ_u·B_z in the user's role there, shape (n_users, n_places)."""
        taste = users["taste"].mean
        return self.kernels.xp.where(self._is_local(users), taste @ offer[0].T, taste @ offer[1].T)

    def reach(self, users: Blocks, offer: Array) -> Array:
        """Σ_z W_uz B_z, shape (n_users, K)."""
        local, visitor = self._by_role(users)
        return local @ offer[0] + visitor @ offer[1]

    def summed_up(self, level: Level, appeal: Array, exposure: Array) -> Array:
        """From the appeal of each area of `level`, and the exposure to it, to the appeal of the level above."""
        return self.kernels.sum_runs(appeal * exposure, level.parent)

    def handed_down(self, level: Level, above: Array, own: Array, plus: float = 0.0) -> Array:
        """`plus` + each area's `own` × its parent's value in `above`."""
        return plus + above.take(level.parent, axis=1) * own

    def divergence(self, exposure: Gamma | Point, shape: float, rate: float) -> Array:
        """Of the users' exposure to the areas of one level, from its prior."""
        return exposure.divergence_from_gamma(self.kernels, shape, rate)

    def _is_local(self, users: Blocks) -> Array:
        return users["home"].value[:, None] == self.layout.region_of_place

    def _by_role(self, users: Blocks) -> tuple[Array, Array]:
        """W where the users are locals and where they are visitors, each of shape (n_users, n_places)."""
        there, *finer = self.exposures(users)
        for level, exposure in zip(self.layout.levels[1:], finer, strict=True):
            there = self.handed_down(level, there, exposure)
        local = there * self._is_local(users)
        return local, there - local
