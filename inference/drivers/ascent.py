"""Sweeps of coordinate ascent over one table, in this process. `device` and `cluster` run them elsewhere."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from zipfact.inference.drivers.annealing import Heat
from zipfact.inference.drivers.steps import assigning, climbing
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.posterior.families import Moments, cooled
from zipfact.inference.posterior.kinds import Factorised
from zipfact.inference.protocol import Blocks, State, Updates
from zipfact.models.core.base import Model


class CoordinateAscent:
    def __init__(self, updates: Updates[Any], shards: Sequence[Shard]) -> None:
        self.updates, self.shards = updates, shards
        self.heats: Iterator[Heat] = iter(())  # of the next sweeps, if they are annealed

    def sweeps(self, start: State) -> Iterator[State]:
        return ascending(self.updates, self.shards, start.map(assigning(self.updates.kernels)), self.heats)

    def objective(self, state: State) -> float:
        return float(self.updates.objective(self.shards, state))

    def gathered(self, state: State) -> State:
        """A state that `sweeps` gave, with all of its blocks in this process."""
        return state

    def parameters(self, state: State) -> Blocks:
        """The model's sites without their expectations, which `sweeps` works out again."""
        blocks = state.sites()
        return {site: replace(blocks[site]) for site in self.updates.model.sites}

    def settled(self, start: State, sweeps: int) -> tuple[float, State]:
        """The objective and the state after so many sweeps."""
        state = next(islice(self.sweeps(start), sweeps - 1, None))
        return self.objective(state), self.gathered(state)


def ascending(
    updates: Updates[Any], shards: Sequence[Shard], state: State, heats: Iterable[Heat] = ()
) -> Iterator[State]:
    """The state after each sweep, without end."""
    for heat in chain(heats, repeat(None)):
        # If the caller has let go of it too, the next state can have the memory of these parameters.
        state = state.map(lambda site, block: Moments.of(block) if site in updates.overshot_sites else block)
        state = updates.sweep(shards, state, climbing(updates, state, heat))
        yield state


def factorised(state: State, model: Model) -> Factorised:
    blocks = state.sites()
    return Factorised({site: cooled(blocks[site]).map(np.asarray) for site in model.sites})
