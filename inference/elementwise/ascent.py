"""What `fit` does for a `Custom`: coordinate ascent on given or derived updates, and the start of every method."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zipfact.errors import InputError, listing
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.drivers.stopping import Plateau
from zipfact.inference.drivers.warm_start import as_factors
from zipfact.inference.elementwise.model import Custom, ProgramModel
from zipfact.inference.elementwise.problem import Problem, conformed
from zipfact.inference.methods import CAVI, GENERIC, Method, PyroNUTS, PyroSVI
from zipfact.inference.posterior.families import Factor, as_floats
from zipfact.inference.posterior.kinds import Factorised, Fitted
from zipfact.inference.protocol import State
from zipfact.models.core.namespace import Array

Q = Mapping[str, Factor]

_METHODS = [CAVI.name, *(method.name for method in GENERIC)]
_SWEEPS = 1000
_TOLERANCE = 1e-10


def program_request(custom: Custom, data: Any, method: Method) -> ProgramModel:
    """Read the program, and refuse a method that cannot fit it."""
    if method.name not in _METHODS:
        raise InputError(f"A Custom program cannot be fitted by {method.name}. Its methods are {listing(_METHODS)}.")
    problem = Problem(custom.program, data, custom.q, custom.splits)
    model = ProgramModel(custom=custom, problem=problem, summed_out=not isinstance(method, CAVI))
    model.require_method(method.name)
    if isinstance(method, CAVI):
        problem.require_updates(custom.updates or {})
        for site in problem.q.keys() - (custom.updates or {}).keys():
            problem.require_exact(site)
    else:
        model.program("pyro" if isinstance(method, PyroSVI | PyroNUTS) else "numpyro")
    return model


def custom_start(model: ProgramModel, earlier: Fitted | None) -> Mapping[str, Factor]:
    """The program's own q, with the sites of any earlier fit laid over it."""
    if earlier is None:
        return model.problem.q
    continuous = {site: model.shapes[site] for site in model.compared}
    if not (isinstance(earlier, Fitted) and isinstance(earlier.model, ProgramModel)) or any(
        earlier.model.shapes.get(site) != shape for site, shape in continuous.items()
    ):
        raise InputError(f"init must be an earlier Fit of this program, of the same size, not {earlier!r}.")
    start = dict(model.problem.q)
    for site, factor in as_factors(earlier).items():
        if earlier.model.shapes[site] == model.shapes.get(site):
            start[site] = factor if type(factor) is type(start[site]) else start[site].centred_on(factor.mean)
    return start


def numbers_in(model: ProgramModel) -> dict[str, Array]:
    """The program's arguments that are numbers or arrays, by which a checkpoint knows its data."""
    data = model.problem.program.data
    arrays = {key: as_floats(value) if hasattr(value, "detach") else np.asarray(value) for key, value in data.items()}
    return {key: array for key, array in arrays.items() if array.dtype.kind in "biuf"}


class ProgramDriver(Driver[CAVI, Q]):
    """Coordinate ascent on the given updates, and on derived ones for the other sites."""

    remedy = "Hold the updates against the program with zipfact.check_updates."

    def begin(self, position: Position) -> None:
        context = self.context
        assert isinstance(context.model, ProgramModel)
        self._problem, self._given = context.model.problem, context.model.custom.updates or {}
        self.sweeps, self.stopping = context.sweeps or _SWEEPS, Plateau(context, _TOLERANCE, position)
        q = self._problem.elbo.allowed(context.start or self._problem.q)
        if context.seed.spawn_key[-1]:  # the first restart keeps the start as it is
            q = self._problem.shaken(q, np.random.default_rng(context.seed))
        self._first = position.restored(State({}, {}, q)).shared

    def states(self) -> Iterator[Q]:
        problem, elbo, q = self._problem, self._problem.elbo, self._first
        while True:
            for site in dict.fromkeys([*self._given, *q]):
                if site in self._given:
                    q[site] = conformed(problem.latents[site], problem.call(self._given[site], q))
                else:
                    q[site] = elbo.optimum(site, q, elbo.weights(q), passes=1)
            yield dict(q)

    def objective(self, state: Q) -> float:
        return self._problem.elbo.value(state).value

    def result(self, state: Q, objective: list[float]) -> RunResult:
        return RunResult(
            Factorised(state), np.array(objective), "elbo" if self._problem.elbo.exact else "elbo_estimate"
        )

    def position(self, sweep: int, state: Q) -> Position:
        return Position(sweep, sites=state)
