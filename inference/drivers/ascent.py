"""Coordinate ascent: CAVI and EM."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from zipfact.inference.drivers.steps import assigning, first_state
from zipfact.inference.job import Job, Outcome, require_finite
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.methods import Ascent
from zipfact.inference.posterior import Factorised
from zipfact.inference.protocol import State, Updates
from zipfact.models.base import Model

OUT_OF_RANGE = "A prior shape is too small or a count too large: try shapes of 0.01 or more, and dtype float64."


def kernels_for(closed_form: type[Updates[Any]], method: Ascent, job: Job) -> CompiledKernels:
    # Rounding a rate moves the objective by that share of its count, so one towering count would drown the rest.
    towering = job.counts.matrix.data.max(initial=0) > 10 * job.counts.nonzeros
    return CompiledKernels(method.dtype or (np.float64 if towering else closed_form.precision(job.model)), job.pool)


def run(closed_form: type[Updates[Any]], method: Ascent, job: Job) -> Outcome:
    kernels = kernels_for(closed_form, method, job)
    if job.device == "cpu":
        return _run(closed_form(job.model, kernels), job)
    from zipfact.inference.drivers.device import on_gpu
    from zipfact.inference.kernels.jax_kernels import JaxKernels

    with on_gpu():
        return _run(closed_form(job.model, JaxKernels(kernels.dtype)), job)


def _run(updates: Updates[Any], job: Job) -> Outcome:
    climber = Climber(updates, updates.shards(job.counts))
    return climb(climber, climber.sweeps(first_state(updates, job, np.random.default_rng(job.seed))), job)


class Climber:
    """Sweeps and objectives over one table. On a GPU it compiles each once, however many starts it is given."""

    def __init__(self, updates: Updates[Any], shards: Sequence[Shard]) -> None:
        self.updates, self.shards = updates, shards
        self._traced: Any = None

    def sweeps(self, start: State) -> Iterator[State]:
        if not self.updates.kernels.traces:
            return ascending(self.updates, self.shards, start.map(assigning(self.updates.kernels)))
        from zipfact.inference.drivers.device import Traced

        self._traced = self._traced or Traced(self.updates, self.shards, start)
        states: Iterator[State] = self._traced.sweeps(start)
        return states

    def objective(self, state: State) -> float:
        return float(self._traced.objective(state) if self._traced else self.updates.objective(self.shards, state))

    def settled(self, start: State, sweeps: int) -> tuple[float, State]:
        """The objective and the state after so many sweeps, for a start that is itself a fit."""
        state = next(islice(self.sweeps(start), sweeps - 1, None))
        return self.objective(state), state


def ascending(updates: Updates[Any], shards: Sequence[Shard], state: State) -> Iterator[State]:
    """The state after each sweep, without end."""
    step = assigning(updates.kernels)
    while True:
        state = updates.sweep(shards, state, step)
        yield state


def climb(climber: Climber, states: Iterator[State], job: Job) -> Outcome:
    """Follow the states of successive sweeps until the objective levels off."""
    updates = climber.updates
    sweeps = job.sweeps or updates.sweeps
    tolerance = updates.tolerance if job.tol is None else job.tol
    objective: list[float] = []
    # An overflow shows in the objective, where it gets a message of its own.
    with job.progress(sweeps) as advance, np.errstate(all="ignore"):
        for sweep in range(1, sweeps + 1):
            state = next(states)
            advance(1)
            if sweep % job.objective_every == 0 or sweep == sweeps:
                objective.append(climber.objective(state))
                require_finite(objective[-1], OUT_OF_RANGE)
                if tolerance and levelled_off(objective, tolerance * job.objective_every):
                    break
    converged = levelled_off(objective, (tolerance or updates.tolerance) * job.objective_every)
    converged = converged and updates.at_optimum(climber.shards, state)
    return Outcome(factorised(state, job.model), np.array(objective), updates.objective_name, converged)


def levelled_off(objective: Sequence[float], tolerance: float) -> bool:
    """The last three gains were small and not growing. Near a symmetric start they are small too, but they grow."""
    gains = np.diff(objective[-4:])
    if len(gains) < 3:
        return False
    small = tolerance * abs(objective[-1])
    return bool(np.abs(gains).max() <= small and gains[-1] <= max(gains[0], small / 100))


def factorised(state: State, model: Model) -> Factorised:
    blocks = state.sites()
    return Factorised({site: blocks[site].map(np.asarray) for site in model.sites})
