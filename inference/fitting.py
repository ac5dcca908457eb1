"""`fit`: check the request, choose the driver, and keep the best restart."""

import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from zipfact.counts.errors import FitWarning, InputError, require_between, require_whole
from zipfact.counts.table import Counts
from zipfact.inference.custom.fitting import bound_request, custom_start, run_cavi
from zipfact.inference.custom.model import Bound, Custom
from zipfact.inference.drivers import ascent, gibbs, stochastic
from zipfact.inference.factors import Factor
from zipfact.inference.fit import Fit
from zipfact.inference.generic.indicators import with_indicators
from zipfact.inference.job import Job, Outcome
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.limits import require_device, require_room
from zipfact.inference.methods import MCMC, NUTS, SVI, Ascent, GenericSVI, Gibbs, Method, PyroNUTS, PyroSVI, as_method
from zipfact.inference.starts import carried_over, sized_like
from zipfact.inference.threads import thread_count, thread_pool
from zipfact.inference.zoo import closed_forms, methods_of, require_method
from zipfact.models.base import Model, require_model
from zipfact.models.namespace import require_pyro
from zipfact.models.simulation import MOST_SEED

_SETTLING_SWEEPS = 20


def fit(
    model: Model | Custom,
    counts: Counts | Mapping[str, Any],
    *,
    method: str | Method | None = None,
    sweeps: int | None = None,
    tol: float | None = None,
    restarts: int = 1,
    init: Fit | None = None,
    objective_every: int = 1,
    threads: int | None = None,
    device: Literal["cpu", "gpu"] = "cpu",
    seed: int = 0,
    progress: bool | None = None,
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
        progress: show a bar on standard error. By default only on a terminal.
    """
    began = time.perf_counter()
    if isinstance(model, Custom):
        model, counts, method = bound_request(model, counts, method)
    else:
        model, method = checked_request(sized_like(init, model), counts, method)
    assert isinstance(counts, Counts)
    require_device(model, method, device)
    counts = model.completed(counts)
    threads = thread_count(threads)
    require_whole("restarts", restarts)
    require_whole("objective_every", objective_every)
    require_whole("seed", seed, least=0, most=MOST_SEED)
    if sweeps is not None:
        require_whole("sweeps", sweeps)
    if tol not in (None, 0):
        require_between("tol", tol)
    if restarts > 1 and isinstance(method, MCMC):
        raise InputError(f"{method.name} has chains, not restarts. Set the number of chains instead.")
    start = _start(model, counts, init)
    for doubt in model.doubts(counts):
        warnings.warn(doubt, FitWarning, stacklevel=2)
    label = f"{model.name} by {method.name}" if (sys.stderr.isatty() if progress is None else progress) else None

    with thread_pool(threads) as pool:
        jobs = (
            Job(model, counts, sweeps, tol, objective_every, start, threads, pool, restart_seed, label, device)
            for restart_seed in np.random.SeedSequence(int(seed)).spawn(restarts)
        )
        best = max((_run(method, job) for job in jobs), key=_final_objective)
    seconds = time.perf_counter() - began
    return Fit(model=model, counts=counts, method=method.name, seconds=seconds, seed=int(seed), **best._asdict())


def checked_request(model: Model, counts: Any, method: str | Method | None) -> tuple[Model, Method]:
    """Refuse what cannot be done before any time or memory is spent on it."""
    require_model(model)
    require_counts(counts)
    model = model.for_counts(counts)
    method = as_method(methods_of(model)[0] if method is None else method)
    require_method(model, method.name)
    if isinstance(method, PyroSVI | PyroNUTS):
        require_pyro()
    require_room(model, counts, method)
    return model, method


def require_counts(counts: object) -> None:
    if not isinstance(counts, Counts):
        raise InputError(
            f"The data must be Counts, not {type(counts).__name__}. "
            "Make them with zipfact.read, or Counts.from_frame, from_sparse or from_values."
        )


def _start(model: Model, counts: Counts, init: Fit | None) -> Mapping[str, Factor] | None:
    if isinstance(model, Bound):
        return custom_start(model, init)
    return None if init is None else carried_over(init, model, counts)


def _run(method: Method, job: Job) -> Outcome:
    if isinstance(job.model, Bound) and isinstance(method, Ascent):
        return run_cavi(job.model, job)
    if isinstance(method, SVI):
        return stochastic.run(closed_forms(job.model)[method.name], method, job)
    if isinstance(method, Ascent):
        return ascent.run(closed_forms(job.model)[method.name], method, job)
    if isinstance(method, Gibbs):
        return gibbs.run(closed_forms(job.model)[method.name], method, job)
    assert isinstance(method, GenericSVI | NUTS)
    if isinstance(method, PyroSVI | PyroNUTS):
        from zipfact.inference.generic.with_pyro import run_nuts, run_svi
    else:
        from zipfact.inference.generic.with_numpyro import run_nuts, run_svi
    summed = replace(job, model=job.model.continuous(), start=job.start or _searched_start(job))
    outcome = run_nuts(method, summed) if isinstance(method, NUTS) else run_svi(method, summed)
    return outcome if summed.model is job.model else with_indicators(outcome, job)


def _searched_start(job: Job) -> Mapping[str, Factor] | None:
    """Where a random start leaves geography in the tastes, the generic methods too begin from the model's search."""
    closed_form = closed_forms(job.model).get("cavi")
    if closed_form is None or not closed_form.needs_search:
        return None
    updates = closed_form(job.model, CompiledKernels(np.float64, job.pool))
    start = updates.best_start(job.counts, np.random.default_rng(job.seed))
    return ascent.Climber(updates, updates.shards(job.counts)).settled(start, _SETTLING_SWEEPS)[1].sites()


def _final_objective(outcome: Outcome) -> float:
    tail = len(outcome.objective) // 10 if outcome.objective_name == "elbo_estimate" else 1
    return float(outcome.objective[-max(tail, 1) :].mean())
