"""Gibbs sampling: a block's target, worked out at drawn values in place of expectations, is its full conditional."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from zipfact.errors import InputError
from zipfact.inference.drivers.cavi import starting_state
from zipfact.inference.drivers.context import RunContext, RunResult, draws_that_fit, require_finite
from zipfact.inference.drivers.runner import Position, Snapshot
from zipfact.inference.drivers.steps import drawing
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.methods import Gibbs
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import chains_outcome
from zipfact.inference.protocol import State, Updates
from zipfact.models.core.namespace import Array

_LOG_JOINT = "lp"


def run(closed_form: type[Updates[Any]], method: Gibbs, job: RunContext) -> RunResult:
    shards = closed_form(job.model, DrawingKernels(np.random.default_rng(job.seed))).whole_table(job.counts)
    if any((shard.by_user.values % 1).any() for shard in shards):
        raise InputError("Gibbs sampling splits whole counts, and this table has fractions. Round them, or use cavi.")
    warmup, draws = method.lengths(job.sweeps)
    kept = draws_that_fit(job.model, job.counts, draws, method.chains)
    places = {int(at) + 1: place for place, at in enumerate(np.linspace(warmup + draws - 1, warmup, kept)[::-1])}
    shapes = job.model.site_shapes(job.counts)
    # Each has the shape (n_chains, n_kept, ...).
    stored: dict[str, Array] = {
        site: np.empty((method.chains, kept, *shape), np.float32) for site, shape in shapes.items()
    }
    stored[_LOG_JOINT] = np.empty((method.chains, kept))
    record, ended = job.keeper.record, 0
    if record.chains is not None:
        ended = record.chains.posterior.chains
        assert isinstance(record.chains.posterior, Draws)
        for name, values in {**record.chains.posterior.sites, **record.chains.posterior.statistics}.items():
            stored[name][:ended] = values

    done = ended * (warmup + draws) + (record.position.sweep if record.position else 0)
    with job.progress(method.chains * (warmup + draws), done) as advance:
        for chain, rng in list(enumerate(np.random.default_rng(job.seed).spawn(method.chains)))[ended:]:
            job.keeper.record.chains = _unfinished({name: v[:chain] for name, v in stored.items()}) if chain else None
            own = {name: values[chain] for name, values in stored.items()}
            _run_chain(closed_form, job, shards, rng, places, own, advance)
    log_joint = stored.pop(_LOG_JOINT)
    return chains_outcome(job, stored, {_LOG_JOINT: log_joint})


def _run_chain(
    closed_form: type[Updates[Any]],
    job: RunContext,
    shards: Sequence[Shard],
    rng: np.random.Generator,
    places: Mapping[int, int],
    stored: Mapping[str, Array],
    advance: Callable[[int], None],
) -> None:
    """Fill `stored`, of shapes (n_kept, ...), with the draw of each sweep that has a place."""
    keeper, sweeps = job.keeper, max(places)
    kernels = DrawingKernels(rng, job.pool)
    updates = closed_form(job.model, kernels)
    state = starting_state(updates, job, rng)
    position = keeper.take_position(before=sweeps + 1)
    filled = sum(sweep <= position.sweep for sweep in places)
    if position.sweep:
        keeper.rewind(rng, position, "chain")
        for name, values in stored.items():
            values[:filled] = keeper.array(position, name, values[:filled].shape)
    step = drawing(kernels)
    state = state.map(step)  # which leaves a Point as it is

    def draw_of(state: State) -> dict[str, Array]:
        require_finite(log_joint := updates.objective(shards, state), "Try prior shapes of 0.01 or more.")
        return {**{site: state.sites()[site].value for site in job.model.sites}, _LOG_JOINT: log_joint}

    def snapshot(sweep: int, state: State, filled: int) -> Snapshot:
        so_far = {name: values[:filled] for name, values in stored.items()}
        sites = {site: state.sites()[site] for site in job.model.sites}
        record = replace(keeper.record, position=Position(sweep, [], sites, so_far, {"chain": rng.bit_generator.state}))
        if record.chains is not None:
            return Snapshot(record.chains, record)
        shown = so_far if filled else {name: np.array([value]) for name, value in draw_of(state).items()}
        return Snapshot(_unfinished({name: values[None] for name, values in shown.items()}), record)

    for sweep in range(position.sweep + 1, sweeps + 1):
        state = updates.sweep(shards, state, step)
        advance(1)
        if sweep in places:
            for name, value in draw_of(state).items():
                stored[name][places[sweep]] = value
            filled += 1
        keeper.offer(snapshot, sweep, state, filled)


def _unfinished(stored: dict[str, Array]) -> RunResult:
    log_joint = stored.pop(_LOG_JOINT)
    return RunResult(Draws(stored, {_LOG_JOINT: log_joint}), log_joint.mean(axis=0), "log_joint", False)
