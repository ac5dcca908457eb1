"""`fit`: check the request, choose the driver, and keep the best restart."""

import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from contextvars import Context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from zipfact.counts.table import Counts
from zipfact.errors import FitWarning, InputError, require_between
from zipfact.inference.backends.indicators import with_indicators
from zipfact.inference.drivers import cavi, gibbs, svi
from zipfact.inference.drivers.context import RunContext, RunResult
from zipfact.inference.drivers.placement import for_cluster, kept, spread
from zipfact.inference.drivers.runner import Checkpointer
from zipfact.inference.drivers.warm_start import carried_over, sized_like
from zipfact.inference.elementwise.ascent import bound_request, custom_start, run_cavi
from zipfact.inference.elementwise.model import Custom, ProgramModel
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.threads import thread_count, thread_pool
from zipfact.inference.limits import require_device, require_options, require_room
from zipfact.inference.methods import MCMC, NUTS, SVI, Ascent, GenericSVI, Gibbs, Method, PyroNUTS, PyroSVI, as_method
from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.registry import closed_forms, methods_of, require_method
from zipfact.inference.storage.checkpoints import describe_request, read_checkpoint, write_checkpoint
from zipfact.inference.updates.regional.affinity import learnt_affinity
from zipfact.models.core.base import Model, require_model
from zipfact.models.core.namespace import require_pyro
from zipfact.writing import FilePath, require_writable

_SETTLING_SWEEPS = 20


def fit(
    model: Model | Custom,
    counts: Counts | Mapping[str, Any] | FilePath,
    *,
    method: str | Method | None = None,
    sweeps: int | None = None,
    tol: float | None = None,
    restarts: int = 1,
    init: Fit | None = None,
    objective_every: int = 1,
    threads: int | None = None,
    device: Literal["cpu", "gpu"] = "cpu",
    client: Any = None,
    seed: int = 0,
    progress: bool | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: float | None = None,
    resume: bool = False,
) -> Fit:
    """Fit a model to counts, or a `Custom` program to a dict of its arguments.

    Args:
        method: a name such as "cavi", or an object of `zipfact.methods` with its options. By default the model's best.
        sweeps: the most passes over the data, 200 for CAVI on factor models. For generic SVI, the number of gradient
            steps; for MCMC, the length of each chain, half of which is warm-up.
        tol: stop once a sweep gains less than this share of the objective, by default 1e-5. 0 runs every sweep.
        restarts: fit from this many starts and keep the highest objective.
        init: an earlier fit to start from. Users and items are matched by id, so the counts may have new ones.
        objective_every: sweeps between evaluations of the objective, which is always evaluated after the last.
        threads: by default one per core. Closed-form methods give the same result for any number.
        device: "gpu" runs cavi on the first GPU that JAX finds.
        client: a Dask client, to run cavi for BPF, HPF, GR-ZIPF or Regional on its workers. `counts` may then come
            from `read_shards`, or be the path of a table, which the workers read if it is Parquet.
        progress: show a bar on standard error. By default only on a terminal.
        checkpoint: a file that keeps up with the fit. `load` opens it at any time as the fit so far.
        checkpoint_every: seconds between checkpoints. By default 10, or more if writing one takes over half a second.
        resume: go on from the checkpoint if there is one, to the very result of an unbroken run.

    Raises:
        Interrupted: on Ctrl-C, with the fit so far.
    """
    began = time.perf_counter()
    options = {"sweeps": sweeps, "tol": tol, "restarts": restarts, "objective_every": objective_every, "seed": seed}
    require_options(**options)
    threads = thread_count(threads)
    given = for_cluster(client, model, counts, method, device)
    if isinstance(model, Custom):
        model, placed, method = bound_request(model, given, method)
    else:
        model, placed, method = _completed_request(sized_like(init, model), given, method, sweeps)
    counts = kept(placed)
    require_device(model, method, device)
    if restarts > 1 and isinstance(method, MCMC):
        raise InputError(f"{method.name} has chains, not restarts. Set the number of chains instead.")
    start = _start(model, counts, init)
    label = f"{model.name} by {method.name}" if (sys.stderr.isatty() if progress is None else progress) else None

    def as_fit(outcome: RunResult) -> Fit:
        seconds = time.perf_counter() - began
        return Fit(model=model, counts=counts, method=method.name, seconds=seconds, seed=int(seed), **outcome._asdict())

    keeper = Checkpointer(model, as_fit)
    if checkpoint is not None:
        path = _checkpoint_path(model, method, checkpoint, checkpoint_every)
        request = describe_request(model, counts, method, start, device=device, **options)
        keeper = Checkpointer(model, as_fit, path, partial(write_checkpoint, path, request), checkpoint_every)
        if resume and path.exists():
            earlier_seconds, keeper.record = read_checkpoint(path, request, model.site_shapes(counts))
            began -= earlier_seconds
    elif resume or checkpoint_every is not None:
        raise InputError("resume and checkpoint_every need a checkpoint. Name its file with checkpoint=.")
    for doubt in model.doubts(placed):
        warnings.warn(doubt, FitWarning, stacklevel=2)

    placed, seeds = spread(placed, client), np.random.SeedSequence(int(seed)).spawn(restarts)
    with thread_pool(threads) as pool, keeper.watching() if keeps_work(model, method) else nullcontext():
        for own in seeds[keeper.record.restarts :]:
            job = RunContext(
                model, placed, sweeps, tol, objective_every, start, threads, pool, own, label, device, keeper
            )
            keeper.end_restart(_run(method, job))
        best = keeper.record.best
        assert best is not None
        affinity = learnt_affinity(model, placed, best.posterior)
        keeper.keep(fitted := replace(as_fit(best), affinity=affinity), keeper.record)
    return fitted


def keeps_work(model: Model, method: Method) -> bool:
    """Whether the fit can write checkpoints, and hand over its work on Ctrl-C."""
    return not isinstance(method, PyroSVI | PyroNUTS) and not isinstance(model, ProgramModel)


def _checkpoint_path(model: Model, method: Method, checkpoint: FilePath, every: float | None) -> Path:
    if not keeps_work(model, method):
        what = "A Custom program" if isinstance(model, ProgramModel) else method.name
        raise InputError(f"{what} has no checkpoints. Leave them out, and go on from a shorter fit with init.")
    if every not in (None, 0):
        require_between("checkpoint_every", every)
    require_writable(checkpoint)
    return Path(checkpoint)


def checked_request(model: Model, counts: Any, method: str | Method | None) -> tuple[Model, Method]:
    """Refuse what cannot be done before any time or memory is spent on it."""
    model, _, method = _completed_request(model, counts, method, None)
    return model, method


def _completed_request(
    model: Model, counts: Any, method: str | Method | None, sweeps: int | None
) -> tuple[Model, Counts, Method]:
    require_model(model)
    require_counts(counts)
    model = model.for_counts(counts)
    method = as_method(methods_of(model)[0] if method is None else method)
    require_method(model, method.name)
    if isinstance(method, PyroSVI | PyroNUTS):
        require_pyro()
    counts = model.completed(counts)
    require_room(model, counts, method, sweeps)
    return model, counts, method


def require_counts(counts: object) -> None:
    if not isinstance(counts, Counts):
        raise InputError(
            f"The data must be Counts, not {type(counts).__name__}. "
            "Make them with zipfact.read, or Counts.from_frame, from_sparse or from_values."
        )


def _start(model: Model, counts: Counts, init: Fit | None) -> Mapping[str, Factor] | None:
    if isinstance(model, ProgramModel):
        return custom_start(model, init)
    return None if init is None else carried_over(init, model, counts)


def _run(method: Method, job: RunContext) -> RunResult:
    if isinstance(job.model, ProgramModel) and isinstance(method, Ascent):
        return run_cavi(job.model, job)
    if isinstance(method, SVI):
        return svi.run(closed_forms(job.model)[method.name], method, job)
    if isinstance(method, Ascent):
        return cavi.run(closed_forms(job.model)[method.name], method, job)
    if isinstance(method, Gibbs):
        return gibbs.run(closed_forms(job.model)[method.name], method, job)
    assert isinstance(method, GenericSVI | NUTS)
    if isinstance(method, PyroSVI | PyroNUTS):
        from zipfact.inference.backends.with_pyro import run_nuts, run_svi
    else:
        from zipfact.inference.backends.with_numpyro import run_nuts, run_svi
    # In a context of its own the search finds no keeper: it is short beside these methods, and so is not recorded.
    start = job.start or (None if job.keeper.record.position else Context().run(_searched_start, job))
    summed = replace(job, model=job.model.continuous(), start=start)
    return with_indicators(run_nuts(method, summed) if isinstance(method, NUTS) else run_svi(method, summed), job)


def _searched_start(job: RunContext) -> Mapping[str, Factor] | None:
    """Where a random start leaves geography in the tastes, the generic methods too begin from the model's search."""
    closed_form = closed_forms(job.model).get("cavi")
    if closed_form is None or not closed_form.needs_search:
        return None
    updates = closed_form(job.model, CompiledKernels(np.float64, job.pool))
    start = updates.best_start(job.counts, np.random.default_rng(job.seed))
    return cavi.CoordinateAscent(updates, updates.whole_table(job.counts)).settled(start, _SETTLING_SWEEPS)[1].sites()
