"""Closed-form stochastic inference: update a few users and items at a time, blending each block toward its target."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.table import Counts, Positions, cell_numbers
from zipfact.inference.drivers import annealing
from zipfact.inference.drivers.ascent import factorised
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.cavi import updates_for
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.drivers.stopping import Plateau
from zipfact.inference.drivers.zeros import likeliest_zeros, with_sampled_zeros
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.methods import SVI
from zipfact.inference.posterior.families import Beta, Dirichlet, Factor, Gamma, Normal
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, TwoSided, Updates
from zipfact.models.core.namespace import Array

_OPPOSITE: dict[Side, Side] = {"user": "item", "item": "user"}
# Up to this many cells the ELBO is exact. Beyond, it is estimated from one fixed sample of each user's zeros.
_EXACT_CELLS = 2_000_000
_OBJECTIVE_ZEROS = 128
# On such a large table the first sweeps have momentum. Steps then shrink fast enough for the users' lists to settle.
_MOMENTUM, _LARGE_HOLD = 0.9, 50
_SOFTENING = 2.0  # added to the latent factors' shapes as the warm-up begins
_FORGETTING, _LARGE_FORGETTING = 0.6, 0.8


class Stochastic:
    """A state that is updated in place, so that a step costs nothing for the users and items that it leaves alone."""

    def __init__(
        self,
        updates: TwoSided[Any],
        method: SVI,
        counts: Counts,
        state: State,
        rng: np.random.Generator,
        warm_up: int = 0,
    ) -> None:
        self.updates, self.method, self.counts, self.rng = updates, method, counts, rng
        self.state = state.map(lambda _, block: block.map(np.array).prepared(updates.kernels))
        self.shard = updates.shards(counts)[0]
        self.pairs: dict[Side, Pairs] = {"user": self.shard.by_user, "item": self.shard.by_item}
        self.blocks: dict[Side, Blocks] = {"user": self.state.users, "item": self.state.items}
        self.totals = {side: updates.totals(side, blocks) for side, blocks in self.blocks.items()}
        self.visits = {side: np.zeros(pairs.n_rows) for side, pairs in self.pairs.items()}
        self.steps, self.warm_up, self.sweeps = 0, warm_up, -warm_up
        self.samples_zeros = updates.visits_zeros and method.zeros != "all"
        self.heap = sparse.csr_array(counts.shape)
        self.likely: dict[Side, Pairs] = {}
        self.is_large = _is_estimated(updates, counts)
        self.earlier: dict[str, Array] = {}  # parameters by "site/name", as they were before the last sweep

    def sweep(self) -> State:
        """Visit every user and every item once, in a random order."""
        sizes = self.counts.shape
        # Steps that shrank from the first would die out before the slow drifts, such as of the factors' scale, end.
        if self.sweeps <= (self.method.hold or 0):
            self.steps = 0
            for visits in self.visits.values():
                visits[:] = 0
            if self.is_large:
                self._coast()
        else:
            self.earlier.clear()
        self.sweeps += 1
        n_steps = min(-(-max(sizes) // self.method.batch), *sizes)
        batches = (np.array_split(self.rng.permutation(size), n_steps) for size in sizes)
        for users, items in zip(*batches, strict=True):
            self.step(np.sort(users), np.sort(items))
        if self.samples_zeros and self.method.heap:
            self.refill_heap()
        return self.state

    def _coast(self) -> None:
        """Nesterov's momentum: carry every block on the way that the last sweep took it.

        Where exposure is latent, a target rests far more on the last state's guesses at the zeros than on the data,
        and so lies only about a hundredth of the way to the optimum.
        """
        share = min(1 - 3 / (self.warm_up + self.sweeps + 3), _MOMENTUM)

        def carried(site: str, block: Factor) -> Factor:
            if not isinstance(block, Normal | Gamma | Beta | Dirichlet):
                return block
            moved = {}
            for name, now in block.parameters.items():
                before, self.earlier[f"{site}/{name}"] = self.earlier.get(f"{site}/{name}", now), now
                if name == "location":
                    moved[name] = now + share * (now - before)
                else:  # it must stay positive, and clear of underflow
                    moved[name] = now * np.clip(now / before, 0.5, 2) ** share
            return type(block)(**moved).prepared(self.updates.kernels)

        for blocks, moved in zip(self.state, self.state.map(carried), strict=True):
            blocks.update(moved)

    def step(self, users: Positions, items: Positions) -> None:
        # Where both sides' rows estimate the same sum over the whole table, the two are averaged.
        by_users, by_items = self._update("user", users), self._update("item", items)
        pooled = {name: (by_users.get(name, value) + value) / 2 for name, value in by_items.items()}
        self.steps += 1
        shared = self.state.shared
        shared.update(self.updates.update_globals(pooled, shared, self._blending(shared, self.steps, noisy=True)))

    def estimate(self, side: Side, rows: Positions) -> tuple[Blocks, Statistics, Statistics]:
        """These rows' blocks, and unbiased estimates of their statistics and of the table's pooled ones."""
        pairs, other = self.pairs[side].take(rows), self.blocks[_OPPOSITE[side]]
        if self.samples_zeros:
            likely = self.likely[side].take(rows) if self.likely else None
            pairs = with_sampled_zeros(pairs, int(self.method.zeros), self.rng, likely)
        # With more cells than columns, picking out the other side's rows would cost more than it spares.
        is_few = len(pairs.columns) + len((pairs.zeros or pairs).columns) < pairs.n_columns
        if is_few and (self.samples_zeros or not self.updates.visits_zeros):
            pairs, other = _neighbours_only(pairs, other)
        own = {name: block.take(rows) for name, block in self.blocks[side].items()}
        statistics = self.updates.gather(side, pairs, own, other, self.totals[_OPPOSITE[side]], self.state.shared)
        scale = self.pairs[side].n_rows / len(rows)
        pooled = self.updates.pool(statistics, own, self.state.shared)
        return own, statistics, {name: scale * value for name, value in pooled.items()}

    def _update(self, side: Side, rows: Positions) -> Statistics:
        old, statistics, pooled = self.estimate(side, rows)
        self.visits[side][rows] += 1
        step = self._blending(old, self.visits[side][rows], noisy=self.samples_zeros)
        new = self.updates.update(side, statistics, old, self.state.shared, self._annealing(side, step))
        for name, block in self.blocks[side].items():
            block.put(rows, new[name])
        before, after = (self.updates.totals(side, blocks) for blocks in (old, new))
        self.totals[side] = {name: total + after[name] - before[name] for name, total in self.totals[side].items()}
        return pooled

    def _blending(self, blocks: Blocks, visits: Array, noisy: bool) -> Step:
        forgetting, default = self.method.forgetting, _LARGE_FORGETTING if self.is_large else _FORGETTING
        weight = (self.method.delay + visits) ** -(default * noisy if forgetting is None else float(forgetting))

        def step(name: str, target: Factor) -> Factor:
            blended: Factor = blocks[name].blend(target, weight)
            return blended.prepared(self.updates.kernels)

        return step

    def _annealing(self, side: Side, step: Step) -> Step:
        """In the warm-up, larger shapes at the same mean keep a row's weak factors alive, as in `annealing`."""

        def softened(name: str, target: Factor) -> Any:
            if f"{side}_{name}" in self.updates.overshot_sites and isinstance(target, Gamma):
                more = _SOFTENING * -self.sweeps / self.warm_up
                target = Gamma(target.shape + more, target.rate * (1 + more / target.shape))
            return step(name, target)

        return softened if self.sweeps < 0 else step

    def refill_heap(self) -> None:
        seen = with_sampled_zeros(self.shard.by_user, int(self.method.zeros), self.rng).zeros
        assert seen is not None
        means = {site: block.mean for site, block in self.state.sites().items()}
        self._set_heap(likeliest_zeros(self.updates.model, self.counts, means, self.heap, seen))

    def _set_heap(self, heap: sparse.csr_array) -> None:
        self.heap = heap
        self.likely = {"user": Pairs.of(heap, float), "item": Pairs.of(heap.T.tocsr(), float)}

    def running_sums(self) -> dict[str, Array]:
        """What a checkpoint needs beside the blocks. Totals that were summed afresh would round differently."""
        totals = {f"totals/{side}/{name}": total for side, part in self.totals.items() for name, total in part.items()}
        visits = {f"visits/{side}": visits for side, visits in self.visits.items()}
        earlier = {f"earlier/{name}": parameter for name, parameter in self.earlier.items()}
        return {**totals, **visits, **earlier, "steps": np.array(self.steps), "heap": cell_numbers(self.heap)}

    def resume(self, position: Position) -> None:
        self.state = position.restored(self.state)
        self.blocks = {"user": self.state.users, "item": self.state.items}
        for side, totals in self.totals.items():
            self.visits[side] = position.array(f"visits/{side}", self.visits[side].shape)
            for name, total in totals.items():
                totals[name] = position.array(f"totals/{side}/{name}", np.shape(total))
        for site, block in self.state.sites().items():
            for name, parameter in block.parameters.items():
                if f"earlier/{site}/{name}" in position.arrays:
                    self.earlier[f"{site}/{name}"] = position.array(f"earlier/{site}/{name}", parameter.shape)
        self.sweeps, self.steps = position.sweep, int(position.array("steps", ()))
        position.rewind(self.rng, "steps")
        if self.samples_zeros and self.method.heap:
            cells = position.arrays["heap"]
            self._set_heap(
                sparse.csr_array((np.ones(len(cells)), np.divmod(cells, self.counts.shape[1])), self.counts.shape)
            )


def _is_estimated(updates: Updates[Any], counts: Counts) -> bool:
    return updates.visits_zeros and counts.known_cells > _EXACT_CELLS


def _neighbours_only(pairs: Pairs, other: Blocks) -> tuple[Pairs, Blocks]:
    """Renumber the columns that these pairs involve, and keep only their rows of the other side."""
    parts = {"stored": pairs, "unknown": pairs.unknown, "zeros": pairs.zeros}
    lists = {name: part for name, part in parts.items() if part is not None}
    # Column 0 keeps the other side from being empty.
    places, kept = pd.factorize(np.concatenate([*(part.columns for part in lists.values()), np.zeros(1, np.uint32)]))
    pieces = np.split(places.astype(np.uint32), np.cumsum([len(part.columns) for part in lists.values()]))
    new: dict[str, Any] = {
        name: replace(part, columns=columns, n_columns=len(kept))
        for (name, part), columns in zip(lists.items(), pieces[:-1], strict=True)
    }
    return replace(new.pop("stored"), **new), {name: block.take(kept) for name, block in other.items()}


class StochasticDriver(Driver[SVI, State]):
    def begin(self, position: Position) -> None:
        context, rng = self.context, np.random.default_rng(self.context.seed)
        updates = updates_for(self.method, context)
        self.remedy = updates.if_out_of_range
        is_estimated = _is_estimated(updates, context.counts)
        self.sweeps = context.sweeps or updates.sweeps
        self.stopping = Plateau(context, updates.tolerance, position)
        warms_up = is_estimated and updates.anneals and not context.start and self.sweeps >= updates.sweeps
        self.begin_with_warm_up(annealing.SWEEPS if warms_up else 0, position)
        hold = min(self.sweeps // 2, _LARGE_HOLD - self.warm_up) if is_estimated else self.sweeps // 2
        method = replace(self.method, hold=hold) if self.method.hold is None else self.method
        state = self.first_state(updates, rng, position)
        self._walk: Stochastic = (
            Stochastic(updates, method, context.counts, state, rng, self.warm_up)
            if isinstance(updates, TwoSided)
            else updates.minibatches(method, state, rng)
        )
        self._shard = self._walk.shard  # that the objective is worked out on
        self._streams: dict[str, Any] = {}
        if is_estimated:
            if position.sites:
                position.rewind(rng, "objective")
            self._streams["objective"] = rng.bit_generator.state
            self._shard = replace(self._shard, by_user=with_sampled_zeros(self._shard.by_user, _OBJECTIVE_ZEROS, rng))
        if position.sites:
            self._walk.resume(position)

    def states(self) -> Iterator[State]:
        return iter(self._walk.sweep, None)

    def objective(self, state: State) -> float:
        return float(self._walk.updates.objective([self._shard], state))

    def result(self, state: State, objective: list[float]) -> RunResult:
        name = "elbo_estimate" if self._streams else self._walk.updates.objective_name
        return RunResult(factorised(state, self.context.model), np.array(objective), name)

    def position(self, sweep: int, state: State) -> Position:
        sites = {site: state.sites()[site] for site in self.context.model.sites}
        streams = {**self._streams, "steps": self._walk.rng.bit_generator.state}
        return Position(sweep, [], sites, self._walk.running_sums(), streams)

    def at_optimum(self, state: State) -> bool:
        return self._walk.updates.at_optimum([self._shard], state)
