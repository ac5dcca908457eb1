"""`fit`: from a model and its data to a `Fit`."""

import sys
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from zipfact.counts.table import Counts
from zipfact.errors import ConvergenceWarning, FitWarning, InputError, require_between
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.checkpointer import Checkpointer
from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Record, RunResult, UnsuitedRecordError
from zipfact.inference.drivers.runner import Runner
from zipfact.inference.drivers.stopping import LARGE_TABLE
from zipfact.inference.drivers.warm_start import carried_over, sized_like
from zipfact.inference.fit import Fit
from zipfact.inference.kernels.threads import thread_count, thread_pool
from zipfact.inference.limits import sweep_size
from zipfact.inference.methods import MCMC, Gibbs, Method
from zipfact.inference.placement import for_cluster, kept, spread
from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import how_it_ended
from zipfact.inference.posterior.rescaling import rescale_for
from zipfact.inference.protocol import Updates
from zipfact.inference.registry import (
    AFTER_FIT,
    FITTERS,
    as_method,
    binding_of,
    closed_forms,
    condenser_of,
    driver_of,
    row_of,
)
from zipfact.inference.request import (
    as_counts,
    completed_request,
    require_counts,
    require_device,
    require_for_ensemble,
    require_memory_for,
    require_options,
)
from zipfact.inference.storage.archive import Arrays, damaged
from zipfact.inference.storage.checkpoints import (
    describe_request,
    read_checkpoint,
    saved_option,
    with_saved_defaults,
    write_checkpoint,
)
from zipfact.models.core.base import Model
from zipfact.writing import FilePath, require_writable

if TYPE_CHECKING:
    from zipfact.inference.custom.model import Custom


def fit(
    model: "Model | Custom",
    counts: Any,
    *,
    method: str | Method | None = None,
    sweeps: int | None = None,
    tol: float | None = None,
    restarts: int = 1,
    init: Fit | None = None,
    objective_every: int | None = None,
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
        counts: `Counts`, an array with users as rows, or whatever `read` takes: a frame, a sparse matrix, a file.
        method: a name such as "cavi", or an object of `zipfact.methods` with its options. By default the model's best.
        sweeps: the most passes over the data, by default 500 for most factor models. For generic SVI, the gradient
            steps; for MCMC, the length of each chain, half of which is warm-up.
        tol: stop once a sweep gains less than this share of the objective, or with 0 run every sweep. By default it
            is about 1e-5, and the users' lists must have settled too.
        restarts: fit from this many starts and keep the highest objective.
        init: an earlier fit to start from. Users and items are matched by id, so the counts may have new ones.
        objective_every: sweeps between evaluations of the objective, which is always evaluated after the last.
            By default 1; or 10 from 100,000 pairs, unless `sweeps` or `tol` is given.
        threads: by default one per core. Closed-form methods give the same result for any number.
        device: "gpu" runs cavi on the first GPU that JAX finds.
        client: a Dask client, to run cavi for BPF, HPF, GR-ZIPF, Regional or a `Custom` on its workers. `counts` may
            then come from `read_shards`, or be the path of a table, which the workers read if it is Parquet.
        progress: show a bar on standard error. By default only on a terminal.
        checkpoint: a file that keeps up with the fit. `load` opens it at any time as the fit so far.
        checkpoint_every: seconds between checkpoints. By default 10, or more if writing one takes over half a second.
        resume: go on from the checkpoint if there is one, to the very result of an unbroken run.

    Raises:
        Interrupted: on Ctrl-C, with the fit so far.

    Warns:
        ConvergenceWarning: if the fit stopped before it had converged.
    """
    began = time.perf_counter()
    options = {"sweeps": sweeps, "tol": tol, "restarts": restarts, "objective_every": objective_every, "seed": seed}
    require_options(**options)
    is_shown = sys.stderr.isatty() if progress is None else progress
    if isinstance(model, Model) and (fit_members := row_of(FITTERS, model)):
        unsuited = {"tol": tol, "restarts": restarts > 1, "checkpoint": checkpoint or resume}
        require_for_ensemble(model, method, init, **unsuited, device=device != "cpu", client=client)
        model = model.sized_like(init.model) if init else model
        table = for_cluster(None, model, as_counts(counts), method, device)
        require_counts(table)
        return Fit(
            **vars(fit_members(model, table, fit, sweeps=sweeps, seed=int(seed), threads=threads, shown=is_shown))
        )
    threads, path = thread_count(threads), _checkpoint_path(checkpoint, checkpoint_every, resume)
    resumed = path if resume and path and path.exists() else None
    given = for_cluster(client, model, counts, method, device)
    model, placed, method, driver, start, data = _plan(model, given, method, sweeps, init, resumed)
    counts = kept(placed)
    require_device(model, method, device)
    if restarts > 1 and isinstance(method, MCMC):
        raise InputError(f"{method.name} has chains, not restarts. Set the number of chains instead.")

    if objective_every is None:
        # An evaluation costs over half a sweep.
        is_open_ended = sweeps is None and tol is None and counts.nonzeros >= LARGE_TABLE
        objective_every = saved_option(resumed, "objective_every") if resumed else 10 if is_open_ended else 1
        options["objective_every"] = objective_every

    def as_fit(result: RunResult) -> Fit:
        seconds = time.perf_counter() - began
        return Fit(model=model, counts=counts, method=method.name, seconds=seconds, seed=int(seed), **result._asdict())

    record, checkpointer = Record(), Checkpointer(as_fit)
    if path:
        request = describe_request(model, counts, method, start, data(), device=device, **options)
        checkpointer = Checkpointer(as_fit, path, partial(write_checkpoint, path, request), checkpoint_every)
        if resumed:
            earlier_seconds, record = read_checkpoint(path, request, model.site_shapes(counts))
            began -= earlier_seconds
    for doubt in model.doubts(placed):
        warnings.warn(doubt, FitWarning, stacklevel=2)

    runner = Runner(record, checkpointer, f"{model.name} by {method.name}" if is_shown else None)
    placed, updates = spread(placed, client), closed_forms(model).get(method.updates or "cavi")
    with thread_pool(threads) as pool, checkpointer.watching():
        try:
            for own in np.random.SeedSequence(int(seed)).spawn(restarts)[record.restarts :]:
                context = RunContext(
                    model, placed, updates, start, sweeps, tol, objective_every, own, threads, pool, device
                )
                runner.restart(driver, method, context)
        except UnsuitedRecordError:
            raise damaged(str(path)) from None
        best = runner.record.best
        assert best
        if condenser := condenser_of(model):
            best = best._replace(posterior=condenser.condensed(model, placed, best.posterior))
        adjustment = row_of(AFTER_FIT, model)
        affinity = adjustment.learnt(model, placed, best.posterior) if adjustment else None
        fitted = replace(as_fit(best), affinity=affinity, rescale=rescale_for(model, counts, best.posterior))
        checkpointer.keep(fitted, runner.record)
    if not fitted.converged:
        cause = "it was still changing when it stopped"
        if isinstance(method, MCMC) and isinstance(fitted.posterior, Draws):
            cause = how_it_ended(model, counts, fitted.posterior)
        advice = (updates or Updates).if_not_converged
        message = f"The fit of {model.name} by {method.name} has not converged: {cause}. {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return fitted


class _Plan(NamedTuple):
    model: Model
    counts: Counts
    method: Method
    driver: type[Driver[Any, Any]]
    start: Mapping[str, Factor] | None
    data: Callable[[], Arrays]  # that the counts do not hold


def _plan(
    given: Any,
    data: Any,
    method: str | Method | None,
    sweeps: int | None,
    init: Fit | None,
    resumed: Path | None,
) -> _Plan:
    if binding := binding_of(given):
        program, counts = binding.bound(given, data, method := as_method(method or "cavi"))
        method = method.for_size(sweep_size(program, counts), sweeps) if isinstance(method, Gibbs) else method
        require_memory_for(program, counts, method, sweeps)
        return _Plan(
            program,
            counts,
            method,
            driver_of(method),
            binding.start_of(program, init),
            partial(binding.numbers_in, program),
        )
    if resumed and isinstance(given, Model):
        given = with_saved_defaults(given, resumed)
    model, counts, method = completed_request(sized_like(init, given), data, method, sweeps)
    start = None if init is None else carried_over(init, model, kept(counts))
    return _Plan(model, counts, method, driver_of(method), start, dict)


def _checkpoint_path(checkpoint: FilePath | None, every: float | None, resume: bool) -> Path | None:
    if checkpoint is None:
        if resume or every is not None:
            raise InputError("resume and checkpoint_every need a checkpoint. Name its file with checkpoint=.")
        return None
    if every not in (None, 0):
        require_between("checkpoint_every", every)
    require_writable(checkpoint)
    return Path(checkpoint)
