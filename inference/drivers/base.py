"""`Driver`: what a method must supply. It yields states, and the runner does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Position, RunResult, UnsuitedRecordError
from zipfact.inference.drivers.stopping import StoppingRule
from zipfact.inference.posterior.families import Factor, Point
from zipfact.inference.protocol import State, Updates

M = TypeVar("M")
S = TypeVar("S")


class Search(Protocol):
    def __call__(self, updates: Updates[Any], rng: np.random.Generator, chains: RunResult | None = None) -> State:
        """The updates' `best_start`. It may be long, so the runner keeps its work, along with any ended chains."""


class Driver(ABC, Generic[M, S]):
    """One restart of a method M, whose states are S. It knows no model, and nothing of files, progress or Ctrl-C.

    Attributes:
        sweeps: the most that there may be.
        warm_up: further sweeps before those, which are numbered up to 0 and have no objective on record.
        done: the number of the last sweep before the first of `states`.
        chains: the Markov chains that have ended.
    """

    stride: ClassVar[int] = 1  # sweeps from one state to the next
    # Said if the objective leaves the range of floating-point numbers.
    remedy: str = "Try prior shapes of 0.01 or more."

    sweeps: int
    warm_up = 0
    stopping: StoppingRule

    def __init__(
        self, method: M, context: RunContext, search: Search, position: Position, chains: RunResult | None
    ) -> None:
        """`position` and `chains` are what a checkpoint holds, or else sweep 0 and none."""
        self.method, self.context, self.search = method, context, search
        self.done, self.chains = position.sweep, chains
        self.begin(position)
        if (position.sites or position.arrays) and position.sweep <= -self.warm_up:  # no sweep has that number
            raise UnsuitedRecordError

    @classmethod
    def setting(cls, context: RunContext) -> AbstractContextManager[object]:
        """What must hold while the driver lives, such as a framework's precision."""
        return nullcontext()

    @abstractmethod
    def begin(self, position: Position) -> None:
        """Set `sweeps` and `stopping`, and get ready to go on from the position."""

    @abstractmethod
    def states(self) -> Iterator[S]:
        """The state after each further stride, for as long as it is asked."""

    def objective(self, state: S) -> float:
        """Asked for as often as the stopping rule says."""
        raise NotImplementedError

    def gathered(self, state: S) -> S:
        """The state with all of its parts in this process, as `result` and `position` get it."""
        return state

    @abstractmethod
    def result(self, state: S, objective: list[float]) -> RunResult:
        """The fit so far."""

    @abstractmethod
    def position(self, sweep: int, state: S) -> Position | None:
        """All that the next sweep depends on. Without one, a resumed run begins after the ended `chains`."""

    def at_optimum(self, state: S) -> bool:
        """A second opinion on a run that the stopping rule has passed."""
        return True

    def begin_with_warm_up(self, sweeps: int, position: Position) -> None:
        """A run that is not resumed starts so many sweeps before 0."""
        self.warm_up, self.done = sweeps, position.sweep if position.sites else -sweeps

    def first_state(self, updates: Updates[Any], rng: np.random.Generator, position: Position) -> State:
        """Where a checkpoint left off; or the model's own start, with the sites of any earlier fit laid over it."""
        if position.sites:
            return position.restored(updates.start(self.context.counts, rng))
        if not (start := self.context.start):
            return self.search(updates, rng, self.chains)

        def choose(site: str, fresh: Factor) -> Factor:
            earlier = start.get(site, fresh)
            usable = type(earlier) is type(fresh) or (isinstance(fresh, Point) and not isinstance(earlier, Point))
            return earlier if usable else fresh.centred_on(earlier.mean)

        state = updates.start(self.context.counts, rng).map(choose)
        return updates.from_earlier(state, self.context.seed.spawn_key[-1], rng)
