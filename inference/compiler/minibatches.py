"""Stochastic inference for a compiled program: a step updates one minibatch's own sites, and then the shared ones.

A shared site's natural parameters are the sum of what each minibatch last said, scaled up until all have spoken
(memoised inference: Hughes and Sudderth, 2013). So the noise dies out by itself, and no step size is needed.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.engine import Engine, Group
from zipfact.inference.compiler.expectations import Key, Natural, total
from zipfact.inference.drivers.records import Position, UnsuitedRecordError
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.methods import SVI
from zipfact.inference.posterior.families import Factor
from zipfact.inference.protocol import State, Updates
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
        groups = [group for phase in compiled.phases for group in phase]
        groups = [part for one in groups for part in (_if(one, self._own, True), _if(one, self._own, False)) if part]
        self._local = [group for group in groups if group[0] in self._own]
        # The terms that have a site inside a function are no sum of statistics, so it waits for the end of the sweep.
        self._late = [group for group in groups if group not in self._local and group[0] in whole.on_nodes]
        self._shared = [group for group in groups if group not in self._local + self._late]
        self._memory: dict[str, Array] = {}

    def sweep(self) -> State:
        if not self._batches:
            self.state = self.updates.sweep([], self.state, self._step)
            return self.state
        blocks, parts, is_first = dict(self.state.shared), {}, not self._memory
        for done, number in enumerate(self.rng.permutation(len(self._batches)).tolist(), 1):
            engine, places = self._batches[number]
            own = {
                site: blocks[site].map(partial(np.take, indices=at, axis=self._own[site]))
                for site, at in places.items()
            }
            state = engine.expectations(blocks | {site: self._step(site, block) for site, block in own.items()})
            for group in self._local:
                engine.update(group, state, self._step)
            engine.release()
            for group in self._shared:
                natural = self._rest.natural(group, state)
                for key, part in self._remembered(number, group, engine.natural(group, state)).items():
                    natural.setdefault(key, []).append(part * len(self._batches) / done if is_first else part)
                self._rest.update(group, state, self._step, natural)
                self._rest.release()
                if any(local.outside.intersection(group) for local in engine.locals):
                    engine.release()
            engine.release()
            parts[number] = {site: state.blocks.pop(site) for site in places}
            blocks |= state.blocks
        for site, axis in self._own.items():
            order = np.argsort(np.concatenate([self._batches[number].places[site] for number in parts]))
            blocks[site] = self._step(site, _joined([part[site] for part in parts.values()], axis, order))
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


def _if(group: Group, own: dict[str, int], is_own: bool) -> Group:
    return tuple(site for site in group if (site in own) == is_own)


def _joined(blocks: list[Factor], axis: int, order: Array) -> Factor:
    each = zip(*(block.parameters.values() for block in blocks), strict=True)
    return type(blocks[0])(*(np.concatenate(parts, axis).take(order, axis) for parts in each))
