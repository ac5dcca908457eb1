"""Coordinate ascent on a q of the user's own: by the given updates, and by updates derived entry by entry."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zipfact.counts.table import Counts
from zipfact.inference.custom.model import ProgramModel
from zipfact.inference.elementwise.problem import conformed
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.protocol import State, Step, Updates
from zipfact.models.core.namespace import Array


class GivenUpdates(Updates[ProgramModel]):
    sweeps = 1000
    tolerance = 1e-10
    if_out_of_range = "Hold the updates against the program with zipfact.check_updates."

    @property
    def objective_name(self) -> str:  # type: ignore[override]
        return "elbo" if self.model.call.problem.elbo.exact else "elbo_estimate"

    @classmethod
    def precision(cls, model: Any) -> DTypeLike:
        return np.float64

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        return []

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        return State({}, {}, dict(self.model.call.problem.q))

    def from_earlier(self, state: State, restart: int, rng: np.random.Generator) -> State:
        """The first restart keeps the start as it is."""
        problem = self.model.call.problem
        q = problem.elbo.allowed(state.shared)
        return State({}, {}, dict(problem.shaken(q, rng) if restart else q))

    def sweep(self, shards: Sequence[Shard], state: State, step: Step) -> State:
        problem, given, q = self.model.call.problem, self.model.call.custom.updates or {}, dict(state.shared)
        for site in dict.fromkeys([*given, *q]):
            if site in given:
                q[site] = conformed(problem.latents[site], problem.call(given[site], q))
            else:
                q[site] = problem.elbo.optimum(site, q, problem.elbo.weights(q), passes=1)
        return State({}, {}, q)

    def objective(self, shards: Sequence[Shard], state: State) -> Array:
        return self.model.call.problem.elbo.value(state.shared).value
