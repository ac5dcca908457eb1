"""`Rates` by compiled loops, which make no array of users × places but their result."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from zipfact.inference.kernels import place_loops
from zipfact.inference.kernels.blocks import BLOCK_ENTRIES, blocks_of_rows
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.posterior.families import Gamma, Point
from zipfact.inference.protocol import Blocks, Side
from zipfact.inference.updates.regional.rates import Rates
from zipfact.models.core.namespace import Array
from zipfact.models.regional.layout import ROLES, Level

_BLOCK_CELLS = 4 * BLOCK_ENTRIES
_USERS_A_SUM = 256  # whose demand is added up in the kernels' precision
_MAX_SUMS = 16


class CompiledRates(Rates):
    kernels: CompiledKernels

    def multipliers(self, side: Side, pairs: Pairs, users: Blocks, items: Blocks) -> Array:
        dense, levels, out = self.kernels.dense, self.layout.levels, self.kernels.empty(pairs.values.shape)
        areas = np.stack([self.areas(items, level) for level in levels], axis=1).astype(np.uint32)
        exposures = tuple(_writable(dense(users[level.block].geometric_mean)) for level in levels)
        given = side == "user", _writable(users["home"].value), areas, exposures
        self.kernels.each_tile(pairs, place_loops.multipliers, *given, dense(self.pull(items, "geometric_mean")), out)
        return out

    def visits_by_area(self, pairs: Pairs, visits: Array, items: Blocks, level: Level, plus: float = 0.0) -> Array:
        kernels, area = self.kernels, self.areas(items, level).astype(np.uint32)
        out = kernels.empty((pairs.n_rows, len(level.names)))
        self.kernels.each_tile(
            pairs, place_loops.visits_by_area, kernels.dense(visits), area, kernels.dtype.type(plus), out
        )
        return out

    def visits_by_role(self, pairs: Pairs, visits: Array, users: Blocks, items: Blocks) -> Array:
        out = np.zeros((pairs.n_rows, len(ROLES)), self.kernels.dtype)
        places = _writable(users["home"].value), self.areas(items, self.layout.regions)
        self.kernels.each_tile(pairs, place_loops.add_visits_by_role, self.kernels.dense(visits), *places, out)
        return out

    def offer(self, items: Blocks) -> Array:
        dense, taste, places = self.kernels.dense, items["taste"].mean, self.layout.places
        out = np.zeros((len(ROLES), len(places.names), taste.shape[1]))
        place_loops.add_offer(dense(taste), dense(self.pull(items)), self.areas(items, places), out)
        return out

    def demand(self, users: Blocks) -> Array:
        kernels, taste, places = self.kernels, self.kernels.dense(users["taste"].mean), self.layout.places
        arrays, parent = (*self._presence(users), self._homes(users), taste), places.parent.astype(np.uint32)
        by_home = np.argsort(users["home"].value, kind="stable")

        def total(firsts: range) -> Array:
            sums = np.zeros((len(ROLES), taste.shape[1], len(parent)))
            for first in firsts:
                part = np.zeros(sums.shape, kernels.dtype)
                place_loops.add_demand(by_home[first : first + _USERS_A_SUM], *arrays, parent, part)
                sums += part
            return sums

        firsts, tasks = range(0, len(taste), _USERS_A_SUM), min(len(self._blocks(len(taste))), _MAX_SUMS)
        return np.swapaxes(sum(kernels.each(total, [(firsts[task::tasks],) for task in range(tasks)])), 1, 2)

    def appeal(self, users: Blocks, offer: Array) -> Array:
        by_user = self._padded(users["taste"].mean), self._homes(users)
        return self._by_users(place_loops.appeal, by_user, offer.shape[1], self._by_factor(offer))

    def reach(self, users: Blocks, offer: Array) -> Array:
        by_user, by_factor = (*self._presence(users), self._homes(users)), self._by_factor(offer)
        parent = self.layout.places.parent.astype(np.uint32)
        return self._by_users(place_loops.reach, by_user, by_factor.shape[1], parent, by_factor)[:, : offer.shape[2]]

    def summed_up(self, level: Level, appeal: Array, exposure: Array) -> Array:
        firsts = np.searchsorted(level.parent, np.arange(level.parent[-1] + 2)).astype(np.uint64)
        by_user = self.kernels.dense(appeal), self.kernels.dense(exposure)
        return self._by_users(place_loops.summed_up, by_user, len(firsts) - 1, firsts)

    def handed_down(self, level: Level, above: Array, own: Array, plus: float = 0.0) -> Array:
        kernels, parent = self.kernels, level.parent.astype(np.uint32)
        by_user = kernels.dense(above), kernels.dense(own)
        return self._by_users(place_loops.handed_down, by_user, len(parent), parent, kernels.dtype.type(plus))

    def divergence(self, exposure: Gamma | Point, shape: float, rate: float) -> Array:
        if isinstance(exposure, Point):
            return super().divergence(exposure, shape, rate)

        def of_block(rows: slice) -> float:
            own_shape, own_rate = (self.kernels.dense(part[rows]).ravel() for part in exposure.parameters.values())
            return place_loops.divergence(own_shape, own_rate, float(shape), float(rate))

        return sum(self.kernels.each(of_block, self._blocks(len(exposure.mean))))

    def _presence(self, users: Blocks) -> tuple[Array, Array]:
        """The two factors of W: the product of the levels above the places, and the exposure to the places."""
        *upper, own = self.exposures(users)
        above = upper[0] if upper else np.ones((len(own), 1))
        for level, exposure in zip(self.layout.levels[1:], upper[1:], strict=False):
            above = self.handed_down(level, above, exposure)
        return self.kernels.dense(above), self.kernels.dense(own)

    def _homes(self, users: Blocks) -> Array:
        """The span of each user's home among the places, shape (n_users, 2)."""
        return self._spans.take(users["home"].value, axis=0)

    @cached_property
    def _spans(self) -> Array:
        """Of each region. The last is empty, for the home −1."""
        regions = np.append(np.arange(len(self.layout.regions.names)), -1)
        return np.searchsorted(self.layout.region_of_place, np.stack([regions, regions + 1], axis=1))

    def _padded(self, array: Array) -> Array:
        """With factors of zeros, up to the number that the loops need."""
        *rows, factors = array.shape
        out = np.zeros((*rows, factors + -factors % place_loops.AT_ONCE), self.kernels.dtype)
        out[..., :factors] = array
        return out

    def _by_factor(self, offer: Array) -> Array:
        return self.kernels.dense(np.swapaxes(self._padded(offer), 1, 2))

    def _blocks(self, n_users: int) -> list[tuple[slice]]:
        return blocks_of_rows(n_users, len(self.layout.places.names), _BLOCK_CELLS)

    def _by_users(self, loop: Callable[..., None], by_user: tuple[Array, ...], width: int, *rest: Array) -> Array:
        out = self.kernels.empty((len(by_user[0]), width))
        self.kernels.each(lambda rows: loop(*(part[rows] for part in (*by_user, out)), *rest), self._blocks(len(out)))
        return out


def _writable(array: Array) -> Array:
    """Numba gives a read-only array a type of its own."""
    return np.require(array, requirements=["C", "W"])
