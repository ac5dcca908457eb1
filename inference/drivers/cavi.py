"""Coordinate ascent: CAVI and EM."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zipfact.counts.blocks import WorkerRows, extremes
from zipfact.counts.table import Counts
from zipfact.inference.drivers.context import RunContext, RunResult, require_finite
from zipfact.inference.drivers.runner import Position, Snapshot, keeper_of
from zipfact.inference.drivers.steps import assigning, climbing, first_state
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.methods import CAVI, Ascent
from zipfact.inference.posterior.families import Moments
from zipfact.inference.posterior.kinds import Factorised
from zipfact.inference.protocol import State, TwoSided, Updates
from zipfact.models.core.base import Model

OUT_OF_RANGE = "A prior shape is too small or a count too large: try shapes of 0.01 or more, and dtype float64."
_NO_STATE = State({}, {}, {})


def kernels_for(closed_form: type[Updates[Any]], method: Ascent, job: RunContext) -> CompiledKernels:
    # Rounding a rate moves the objective by that share of its count, so one towering count would drown the rest.
    towering = extremes(job.counts.matrix)[1] > 10 * job.counts.nonzeros
    return CompiledKernels(method.dtype or (np.float64 if towering else closed_form.precision(job.model)), job.pool)


def run(closed_form: type[Updates[Any]], method: Ascent, job: RunContext) -> RunResult:
    kernels = kernels_for(closed_form, method, job)
    if job.device == "cpu":
        return _run(closed_form(job.model, kernels), method, job)
    from zipfact.inference.drivers.device import on_gpu
    from zipfact.inference.kernels.jax_kernels import JaxKernels

    with on_gpu():
        return _run(closed_form(job.model, JaxKernels(kernels.dtype)), method, job)


def _run(updates: Updates[Any], method: Ascent, job: RunContext) -> RunResult:
    updates.overshoot = method.overshoot_for(job.counts.nonzeros) if isinstance(method, CAVI) else 0.0
    climber = climber_for(updates, job.counts)
    return climb(climber, climber.sweeps(starting_state(updates, job, np.random.default_rng(job.seed))), job)


def starting_state(updates: Updates[Any], job: RunContext, rng: np.random.Generator) -> State:
    """Where a checkpoint left the main loop, or else a first state."""
    if (position := job.keeper.record.position) is not None:
        return job.keeper.restored(position, updates.start(job.counts, rng))
    state = first_state(updates, job, rng)
    job.keeper.end_search()
    return state


def climber_for(updates: Updates[Any], counts: Counts) -> "CoordinateAscent":
    if not isinstance(counts.matrix, WorkerRows):
        return CoordinateAscent(updates, updates.whole_table(counts))
    from zipfact.inference.drivers.cluster import ClusterClimber

    assert isinstance(updates, TwoSided)
    return ClusterClimber(updates, counts)


class CoordinateAscent:
    """Sweeps and objectives over one table. On a GPU it compiles each once, however many starts it is given."""

    def __init__(self, updates: Updates[Any], shards: Sequence[Shard]) -> None:
        self.updates, self.shards = updates, shards
        self._traced: Any = None

    @property
    def objective_name(self) -> str:
        return self.updates.objective_name

    def sweeps(self, start: State) -> Iterator[State]:
        if not self.updates.kernels.traces:
            return ascending(self.updates, self.shards, start.map(assigning(self.updates.kernels)))
        from zipfact.inference.drivers.device import Traced

        self._traced = self._traced or Traced(self.updates, self.shards, start)
        states: Iterator[State] = self._traced.sweeps(start)
        return states

    def objective(self, state: State) -> float:
        return float(self._traced.objective(state) if self._traced else self.updates.objective(self.shards, state))

    def gathered(self, state: State) -> State:
        """A state that `sweeps` gave, with all of its blocks in this process."""
        return state

    def position(self, sweep: int, objective: list[float], state: State) -> Position:
        """All that the next sweep depends on, given a whole state."""
        blocks = state.sites()
        # Without their expectations, which `sweeps` works out again.
        return Position(sweep, objective, {site: replace(blocks[site]) for site in self.updates.model.sites})

    def settled(self, start: State, sweeps: int) -> tuple[float, State]:
        """The objective and the state after so many sweeps, for a start that is itself a fit."""
        model, done = self.updates.model, 0
        keeper = keeper_of(model)
        if keeper and (known := keeper.next_trial()):
            start, done = keeper.restored(known, start), known.sweep
            if done >= sweeps:
                is_traced = self.updates.kernels.traces
                return known.objective[-1], start if is_traced else start.map(assigning(self.updates.kernels))

        def snapshot(sweep: int, state: State) -> Snapshot:
            assert keeper
            record = keeper.with_trial(self.position(sweep, [self.objective(state)], self.gathered(state)))
            best = max(record.trials, key=lambda trial: trial.objective[-1])
            posterior = factorised(State.of(best.sites), model)
            return Snapshot(RunResult(posterior, np.array(best.objective), "elbo", False), record, model)

        states = self.sweeps(start)
        for sweep in range(done + 1, sweeps + 1):
            state = next(states)
            if keeper:
                keeper.offer(snapshot, sweep, state)
        objective, state = self.objective(state), self.gathered(state)
        if keeper and keeper.write:
            keeper.record = keeper.with_trial(self.position(sweeps, [objective], state))
        return objective, state


def ascending(updates: Updates[Any], shards: Sequence[Shard], state: State) -> Iterator[State]:
    """The state after each sweep, without end."""
    while True:
        # If the caller has let go of it too, the next state can have the memory of these parameters.
        state = state.map(lambda site, block: Moments.of(block) if site in updates.overshot_sites else block)
        state = updates.sweep(shards, state, climbing(updates, state))
        yield state


def climb(climber: CoordinateAscent, states: Iterator[State], job: RunContext) -> RunResult:
    """Follow the states of successive sweeps until the objective levels off."""
    updates, keeper = climber.updates, job.keeper
    sweeps = job.sweeps or updates.sweeps
    tolerance = updates.tolerance if job.tol is None else job.tol
    done, objective = keeper.take_position(before=sweeps)[:2]

    def evaluated(state: State) -> float:
        require_finite(value := climber.objective(state), OUT_OF_RANGE)
        return value

    def snapshot(sweep: int, state: State) -> Snapshot:
        history = [*objective, evaluated(state)] if sweep % job.objective_every else objective
        state = climber.gathered(state)
        outcome = RunResult(factorised(state, job.model), np.array(history), climber.objective_name, False)
        return Snapshot(outcome, replace(keeper.record, position=climber.position(sweep, objective, state)))

    # An overflow shows in the objective, where it gets a message of its own.
    with job.progress(sweeps, done) as advance, np.errstate(all="ignore"):
        for sweep in range(done + 1, sweeps + 1):
            state = next(states)
            advance(1)
            if sweep % job.objective_every == 0 or sweep == sweeps:
                objective.append(evaluated(state))
                if sweep == sweeps or (tolerance and levelled_off(objective, tolerance * job.objective_every)):
                    break
            keeper.offer(snapshot, sweep, state)
            state = _NO_STATE  # which frees memory for the next
    state = climber.gathered(state)
    converged = levelled_off(objective, (tolerance or updates.tolerance) * job.objective_every)
    converged = converged and updates.at_optimum(climber.shards, state)
    return RunResult(factorised(state, job.model), np.array(objective), climber.objective_name, converged)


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
