"""What `fit` does for a `Custom`: coordinate ascent on given or derived updates, and the start of every method."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing
from zipfact.inference.drivers.cavi import levelled_off
from zipfact.inference.drivers.context import RunContext, RunResult, require_finite
from zipfact.inference.drivers.warm_start import as_factors
from zipfact.inference.elementwise.model import Custom, ProgramModel
from zipfact.inference.elementwise.problem import Problem, conformed
from zipfact.inference.methods import CAVI, GENERIC, Method, PyroNUTS, PyroSVI, as_method
from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.posterior.kinds import Factorised

_METHODS = [CAVI.name, *(method.name for method in GENERIC)]
_SWEEPS = 1000
_TOLERANCE = 1e-10


def bound_request(custom: Custom, data: Any, method: str | Method | None) -> tuple[ProgramModel, Counts, Method]:
    """As `checked_request`. It reads the program, and refuses a method that cannot fit it."""
    method = as_method(method or "cavi")
    if method.name not in _METHODS:
        raise InputError(f"A Custom program cannot be fitted by {method.name}. Its methods are {listing(_METHODS)}.")
    problem = Problem(custom.program, data, custom.q, custom.splits)
    model = ProgramModel(custom=custom, problem=problem, summed_out=not isinstance(method, CAVI))
    if isinstance(method, CAVI):
        problem.require_updates(custom.updates or {})
        for site in problem.q.keys() - (custom.updates or {}).keys():
            problem.require_exact(site)
    else:
        model.program("pyro" if isinstance(method, PyroSVI | PyroNUTS) else "numpyro")
    return model, model.placeholder(), method


def custom_start(model: ProgramModel, earlier: Fit | None) -> Mapping[str, Factor]:
    """The program's own q, with the sites of any earlier fit laid over it."""
    if earlier is None:
        return model.problem.q
    continuous = {site: model.shapes[site] for site in model.compared}
    if not (isinstance(earlier, Fit) and isinstance(earlier.model, ProgramModel)) or any(
        earlier.model.shapes.get(site) != shape for site, shape in continuous.items()
    ):
        raise InputError(f"init must be an earlier Fit of this program, of the same size, not {earlier!r}.")
    start = dict(model.problem.q)
    for site, factor in as_factors(earlier).items():
        if earlier.model.shapes[site] == model.shapes.get(site):
            start[site] = factor if type(factor) is type(start[site]) else start[site].centred_on(factor.mean)
    return start


def run_cavi(model: ProgramModel, job: RunContext) -> RunResult:
    problem, given = model.problem, model.custom.updates or {}
    elbo, rng = problem.elbo, np.random.default_rng(job.seed)
    q = elbo.allowed(job.start or problem.q)
    if job.seed.spawn_key[-1]:  # the first restart keeps the start as it is
        q = problem.shaken(q, rng)
    sweeps, tolerance = job.sweeps or _SWEEPS, _TOLERANCE if job.tol is None else job.tol
    objective: list[float] = []
    with job.progress(sweeps) as advance, np.errstate(all="ignore"):
        for sweep in range(1, sweeps + 1):
            for site in dict.fromkeys([*given, *q]):
                if site in given:
                    q[site] = conformed(problem.latents[site], problem.call(given[site], q))
                else:
                    q[site] = elbo.optimum(site, q, elbo.weights(q), passes=1)
            advance(1)
            if sweep % job.objective_every == 0 or sweep == sweeps:
                objective.append(elbo.value(q).value)
                require_finite(objective[-1], "Hold the updates against the program with zipfact.check_updates.")
                if tolerance and levelled_off(objective, tolerance * job.objective_every):
                    break
    converged = levelled_off(objective, (tolerance or _TOLERANCE) * job.objective_every)
    return RunResult(Factorised(q), np.array(objective), "elbo" if elbo.exact else "elbo_estimate", converged)
