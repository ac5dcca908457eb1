"""Gibbs sampling: a block's target, worked out at drawn values in place of expectations, is its full conditional."""

from typing import Any

import numpy as np

from zipfact.counts.errors import InputError
from zipfact.inference.drivers.steps import drawing, first_state
from zipfact.inference.job import Job, Outcome, draws_that_fit, require_finite
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.methods import Gibbs
from zipfact.inference.mixing import chains_outcome
from zipfact.inference.protocol import Updates


def run(closed_form: type[Updates[Any]], method: Gibbs, job: Job) -> Outcome:
    shards = closed_form(job.model, DrawingKernels(np.random.default_rng(job.seed))).shards(job.counts)
    if any((shard.by_user.values % 1).any() for shard in shards):
        raise InputError("Gibbs sampling splits whole counts, and this table has fractions. Round them, or use cavi.")
    warmup, draws = method.lengths(job.sweeps)
    kept = draws_that_fit(job.model, job.counts, draws, method.chains)
    places = {int(sweep): place for place, sweep in enumerate(np.linspace(warmup + draws - 1, warmup, kept)[::-1])}
    shapes = job.model.site_shapes(job.counts)
    sites = {site: np.empty((method.chains, kept, *shape), np.float32) for site, shape in shapes.items()}
    log_joint = np.empty((method.chains, kept))

    with job.progress(method.chains * (warmup + draws)) as advance:
        for chain, rng in enumerate(np.random.default_rng(job.seed).spawn(method.chains)):
            updates, step = closed_form(job.model, DrawingKernels(rng, job.pool)), drawing(rng)
            state = first_state(updates, job, rng).map(step)
            for sweep in range(warmup + draws):
                state = updates.sweep(shards, state, step)
                advance(1)
                if sweep in places:
                    log_joint[chain, places[sweep]] = updates.objective(shards, state)
                    require_finite(log_joint[chain, places[sweep]], "Try prior shapes of 0.01 or more.")
                    blocks = state.sites()
                    for site, values in sites.items():
                        values[chain, places[sweep]] = blocks[site].value
    return chains_outcome(job, sites, {"lp": log_joint})
