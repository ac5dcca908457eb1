"""What a run gives back, and what it must remember in order to go on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.kinds import Posterior
from zipfact.inference.protocol import State
from zipfact.models.core.base import Model


class RunResult(NamedTuple):
    posterior: Posterior
    objective: NDArray[np.float64]
    objective_name: str
    converged: bool = False
    params: Mapping[str, NDArray[Any]] = {}

    @property
    def final_objective(self) -> float:
        """What restarts are judged by."""
        tail = len(self.objective) // 10 if self.objective_name == "elbo_estimate" else 1
        return float(self.objective[-max(tail, 1) :].mean())


class UnsuitedRecordError(Exception):
    """What was read from a checkpoint does not suit the run that it claims to be of."""


class Position(NamedTuple):
    """Where a loop stands after a sweep. Whatever is read back from one is checked, since kernels trust shapes."""

    sweep: int = 0
    objective: Sequence[float] = ()
    sites: Mapping[str, Factor] = {}
    arrays: Mapping[str, NDArray[Any]] = {}  # whatever else the driver needs
    streams: Mapping[str, Any] = {}  # the states of random generators

    def restored(self, like: State) -> State:
        """`like` with these sites in place of its own."""

        def choose(site: str, fresh: Factor) -> Factor:
            block = self.sites.get(site, fresh)
            if _shape(block) != _shape(fresh):
                raise UnsuitedRecordError
            return block

        return like.map(choose)

    def array(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in self.arrays or self.arrays[name].shape != shape:
            raise UnsuitedRecordError
        return self.arrays[name]

    def rewind(self, rng: np.random.Generator, name: str) -> None:
        try:
            rng.bit_generator.state = self.streams[name]
        except (LookupError, TypeError, ValueError, OverflowError):
            raise UnsuitedRecordError from None


def _shape(block: Factor) -> tuple[int, ...]:
    return tuple(next(iter(block.parameters.values())).shape)


@dataclass
class Record:
    """What a fit has done. With the request, it decides all the rest."""

    restarts: int = 0  # that have ended
    best: RunResult | None = None  # of those
    chains: RunResult | None = None  # that have ended
    trials: list[Position] = field(default_factory=list)  # of the searches for the present starts, one after another
    position: Position | None = None  # of the main loop
    searched: list[Position] = field(default_factory=list)  # the trials of those searches that have ended in this run

    def take_position(self) -> Position:
        """Where the main loop begins. It is handed over once, so that its arrays can be freed."""
        position, self.position = self.position, None
        return position or Position()


class Snapshot(NamedTuple):
    result: RunResult  # to serve
    record: Record  # to go on from
    model: Model | None = None  # of the result, if it is a simpler one that the search for a start is fitting
