"""Stochastic inference for a compiled program: a step updates one minibatch's own sites, and then the shared ones.

A shared site's natural parameters are the sum of what each minibatch last said, scaled up until all have spoken
(memoised inference: Hughes and Sudderth, 2013). So the noise dies out by itself, and no step size is needed.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.engine import Engine, Group
from zipfact.inference.compiler.expectations import Key, Natural, total
from zipfact.inference.drivers.records import Position, UnsuitedRecordError
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.methods import SVI
from zipfact.inference.protocol import Blocks, State, Updates
from zipfact.models.core.namespace import Array

_MAX_BATCHES = 32  # each keeps a copy of the shared sites' statistics


class _Batch(NamedTuple):
    engine: Engine
    places: dict[str, Array]  # in each of its own sites


class Minibatches:
    shard = None

    def __init__(
        self,
        updates: Updates[Any],
        compiled: Compiled,
        whole: Engine,
        method: SVI,
        state: State,
        rng: np.random.Generator,
    ) -> None:
        self.updates, self.rng, self._whole, self._step = updates, rng, whole, assigning(updates.kernels)
        self.state, self._batches = state.map(self._step), list[_Batch]()
        rows, size = compiled.rows or (None, 0)
        n_batches = min(-(-size // method.batch), _MAX_BATCHES)
        if rows is None or n_batches < 2:
            return
        engine = partial(Engine, rules=compiled.rules, kernels=updates.kernels)
        for part in np.array_split(np.random.default_rng(0).permutation(size), n_batches):
            joint, places = rows.restricted(np.sort(part))
            self._batches.append(_Batch(engine(joint), places))
        self._own, self._rest = rows.own, engine(rows.shared)
        self._local, others = parted(compiled, self._own)
        # The terms that have a site inside a function are no sum of statistics, so it waits for the end of the sweep.
        self._late = [group for group in others if group[0] in whole.on_nodes]
        self._shared = [group for group in others if group not in self._late]
        self._memory: dict[str, Array] = {}

    def sweep(self) -> State:
        if not self._batches:
            self.state = self.updates.sweep([], self.state, self._step)
            return self.state
        blocks, parts, is_first = dict(self.state.shared), {}, not self._memory
        for done, number in enumerate(self.rng.permutation(len(self._batches)).tolist(), 1):
            engine, places = self._batches[number]
            own = rows_of(blocks, places, self._own)
            state = engine.expectations(blocks | {site: self._step(site, block) for site, block in own.items()})
            for group in self._local:
                engine.update(group, state, self._step)
            engine.release()
            for group in self._shared:
                natural = self._rest.natural(group, state)
                for key, part in self._remembered(number, group, engine.natural(group, state)).items():
                    natural.setdefault(key, []).append((len(self._batches) / done if is_first else 1, part))
                self._rest.update(group, state, self._step, natural)
                self._rest.release()
                if any(local.outside.intersection(group) for local in engine.locals):
                    engine.release()
            engine.release()
            parts[number] = {site: state.blocks.pop(site) for site in places}
            blocks |= state.blocks
        whole = rejoined(list(parts.values()), [self._batches[number].places for number in parts], self._own)
        blocks |= {site: self._step(site, block) for site, block in whole.items()}
        state = self._whole.expectations(blocks)
        for group in self._late:
            self._whole.update(group, state, self._step)
        self._whole.release()
        self.state = State({}, {}, state.blocks)
        return self.state

    def _remembered(self, number: int, group: Group, natural: Natural) -> dict[Key, Array]:
        """The sum over the minibatches, with this one's part renewed."""
        sums, memory = {}, self._memory
        for key in natural:
            name = f"{self._shared.index(group)}/{key[0]}/{key[1]}"
            fresh = np.array(total(natural, *key))
            change = np.subtract(fresh, memory.get(f"{name}/{number}", 0), dtype=float)
            memory[f"{name}/{number}"] = fresh
            sums[key] = memory[name] = memory.get(name, 0) + change
        return sums

    def running_sums(self) -> dict[str, Array]:
        return {f"memory/{name}": values for name, values in self._memory.items()} if self._batches else {}

    def resume(self, position: Position) -> None:
        self._memory = {name.removeprefix("memory/"): one for name, one in position.arrays.items() if "memory/" in name}
        if bool(self._memory) != bool(self._batches and self._shared):
            raise UnsuitedRecordError
        position.rewind(self.rng, "steps")


def parted(compiled: Compiled, own: Mapping[str, int]) -> tuple[list[Group], list[Group]]:
    """The updates of the rows' own sites, and those of the shared ones, each in the order of a sweep."""
    groups = [group for phase in compiled.phases for group in phase]
    local, shared = (
        [part for group in groups if (part := tuple(site for site in group if (site in own) == is_own))]
        for is_own in (True, False)
    )
    return local, shared


def rows_of(blocks: Blocks, places: Mapping[str, Array], axes: Mapping[str, int]) -> Blocks:
    return {site: blocks[site].map(partial(np.take, indices=at, axis=axes[site])) for site, at in places.items()}


def rejoined(parts: Sequence[Blocks], places: Sequence[Mapping[str, Array]], axes: Mapping[str, int]) -> Blocks:
    """Undo `rows_of`."""
    whole = {}
    for site, axis in axes.items():
        order = np.argsort(np.concatenate([own[site] for own in places]))
        each = zip(*(part[site].parameters.values() for part in parts), strict=True)
        whole[site] = type(parts[0][site])(*(np.concatenate(one, axis).take(order, axis) for one in each))
    return whole
