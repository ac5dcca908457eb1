"""Coordinate ascent: CAVI and EM."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from zipfact.counts.blocks import WorkerRows, extremes
from zipfact.counts.table import Counts
from zipfact.inference.drivers import annealing
from zipfact.inference.drivers.ascent import CoordinateAscent, factorised
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.drivers.stopping import Plateau
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.methods import CAVI, Ascent
from zipfact.inference.protocol import State, TwoSided, Updates


class AscentDriver(Driver[Ascent, State]):
    @classmethod
    def setting(cls, context: RunContext) -> AbstractContextManager[object]:
        if context.device == "cpu":
            return nullcontext()
        from zipfact.inference.drivers.device import on_gpu

        return on_gpu()

    def begin(self, position: Position) -> None:
        context, method = self.context, self.method
        updates = updates_for(method, context)
        self.remedy = updates.if_out_of_range
        updates.overshoot = method.overshoot_for(context.counts.nonzeros) if isinstance(method, CAVI) else 0.0
        self.sweeps, self.stopping = context.sweeps or updates.sweeps, Plateau(context, updates.tolerance, position)
        warm_up = 0 if context.start else annealing.length(updates, context.counts.nonzeros, self.sweeps)
        self.begin_with_warm_up(warm_up, position)
        start = self.first_state(updates, np.random.default_rng(context.seed), position)
        self._ascent = ascent_for(updates, context.counts)  # only now, since a search has its own copy of the pairs
        self._ascent.heats = annealing.heats(-self.done)
        self._states = self._ascent.sweeps(start)

    def states(self) -> Iterator[State]:
        return self._states

    def objective(self, state: State) -> float:
        return self._ascent.objective(state)

    def gathered(self, state: State) -> State:
        return self._ascent.gathered(state)

    def result(self, state: State, objective: list[float]) -> RunResult:
        updates = self._ascent.updates
        return RunResult(factorised(state, updates.model), np.array(objective), updates.objective_name)

    def position(self, sweep: int, state: State) -> Position:
        return Position(sweep, sites=self._ascent.parameters(state))

    def at_optimum(self, state: State) -> bool:
        return self._ascent.updates.at_optimum(self._ascent.shards, state)


def updates_for(method: Ascent, context: RunContext) -> Updates[Any]:
    """The model's updates, on the kernels of the device and in the precision that the table needs."""
    assert context.updates
    # Rounding a rate moves the objective by that share of its count, so one towering count would drown the rest.
    towering = extremes(context.counts.matrix)[1] > 10 * context.counts.nonzeros
    dtype = method.dtype or (np.float64 if towering else context.updates.precision(context.model))
    if context.device == "cpu":
        return context.updates(context.model, CompiledKernels(dtype, context.pool))
    from zipfact.inference.kernels.jax_kernels import JaxKernels

    return context.updates(context.model, JaxKernels(dtype))


def ascent_for(updates: Updates[Any], counts: Counts) -> CoordinateAscent:
    """On the workers that hold the counts, on the device of the kernels, or here."""
    if isinstance(counts.matrix, WorkerRows):
        from zipfact.inference.drivers.cluster import ClusterAscent

        ascent: CoordinateAscent = (
            ClusterAscent(updates, counts) if isinstance(updates, TwoSided) else updates.on_cluster(counts)
        )
        return ascent
    if updates.kernels.traces:
        from zipfact.inference.drivers.device import DeviceAscent

        return DeviceAscent(updates, updates.whole_table(counts))
    return CoordinateAscent(updates, updates.whole_table(counts))
