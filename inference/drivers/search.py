"""A model's search for a start: the short fits that it asks for, kept as they go."""

from dataclasses import replace
from typing import Any

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.drivers.ascent import CoordinateAscent, factorised
from zipfact.inference.drivers.cavi import ascent_for
from zipfact.inference.drivers.checkpointer import Checkpointer
from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Position, Record, RunResult, Snapshot
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.protocol import Settle, State, Updates


def searched_start(
    context: RunContext,
    record: Record,
    checkpointer: Checkpointer,
    updates: Updates[Any],
    rng: np.random.Generator,
    chains: RunResult | None = None,
) -> State:
    """A search asks for the same trials in the same order each time, so those on record need no second run."""
    ended: list[Position] = []

    def snapshot(ascent: CoordinateAscent, sweep: int, state: State) -> Snapshot:
        trials = [*ended, _trial(ascent, sweep, ascent.objective(state), ascent.gathered(state))]
        best, model = max(trials, key=lambda trial: trial.objective[-1]), ascent.updates.model
        result = RunResult(factorised(State.of(best.sites), model), np.array(best.objective), "elbo")
        return Snapshot(result, replace(record, chains=chains, trials=record.searched + trials), model)

    def kept(ascent: CoordinateAscent) -> Settle:
        def settle(start: State, sweeps: int) -> tuple[float, State]:
            trial = record.trials.pop(0) if record.trials else Position()
            state, kernels = trial.restored(start), ascent.updates.kernels
            if trial.sweep >= sweeps:
                ended.append(trial)
                return trial.objective[-1], state if kernels.traces else state.map(assigning(kernels))
            states = ascent.sweeps(state)
            for sweep in range(trial.sweep + 1, sweeps + 1):
                checkpointer.offer(snapshot, ascent, sweep, state := next(states))
            objective, state = ascent.objective(state), ascent.gathered(state)
            if checkpointer.write:
                ended.append(_trial(ascent, sweeps, objective, state))
            return objective, state

        return settle

    def trials_of(tried: Updates[Any], counts: Counts) -> Settle:
        ascent = ascent_for(tried, counts)
        # A trial of another kind of model could not be served as the fit so far.
        return kept(ascent) if type(tried) is type(updates) else ascent.settled

    start = updates.best_start(context.counts, rng, trials_of)
    record.searched += ended
    return start


def _trial(ascent: CoordinateAscent, sweep: int, objective: float, state: State) -> Position:
    return Position(sweep, [objective], ascent.parameters(state))
