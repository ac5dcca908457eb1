"""Keeping the work of a running fit: what has been done, when to write it down, and Ctrl-C."""

import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.errors import FitWarning, InputError
from zipfact.inference.drivers.context import RunResult, final_objective
from zipfact.inference.posterior.families import Factor
from zipfact.inference.protocol import State
from zipfact.inference.storage.archive import damaged
from zipfact.models.core.base import Model

Fit = Any  # the class would bring the zoo with it, of which the drivers must know nothing

# By default checkpoints are this far apart, or further where that keeps writing to a twentieth of the time.
_MIN_SECONDS = 10.0
_WORK_PER_WRITE = 20
# A launcher may pass on a signal that its child has already had, and that is not a second Ctrl-C.
_ECHO_SECONDS = 0.3


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped `fit`. Its attribute `fit` is the work so far, which can be served and saved like any other.

    `checkpoint` is the file that now holds that work too, or None.
    """

    def __init__(self, fit: Fit, checkpoint: Path | None) -> None:
        super().__init__(f"The fit so far is this exception's .fit{f', and in {checkpoint}' if checkpoint else ''}.")
        self.fit, self.checkpoint = fit, checkpoint


class Position(NamedTuple):
    """Where a loop stands after a sweep."""

    sweep: int
    objective: list[float]
    sites: Mapping[str, Factor]
    arrays: Mapping[str, NDArray[Any]] = {}  # whatever else the driver needs
    streams: Mapping[str, Any] = {}  # the states of random generators


@dataclass
class Record:
    """What a fit has done. With the request, it decides all the rest."""

    restarts: int = 0  # that have ended
    best: RunResult | None = None  # of those
    chains: RunResult | None = None  # that have ended
    trials: list[Position] = field(default_factory=list)  # of the search for the present start
    position: Position | None = None  # of the main loop


class Snapshot(NamedTuple):
    outcome: RunResult  # to serve
    record: Record  # to go on from
    model: Model | None = None  # of the outcome, if it is a simpler one that the search for a start is fitting


@dataclass
class Checkpointer:
    """Drivers read the `record` to see where to begin, and `offer` their work after every sweep."""

    model: Model
    as_fit: Callable[[RunResult], Fit]
    path: Path | None = None
    write: Callable[[Fit, Record], None] | None = None
    every: float | None = None
    record: Record = field(default_factory=Record)

    def __post_init__(self) -> None:
        self._due = time.monotonic() + (_MIN_SECONDS if self.every is None else self.every)
        self._has_work = self._has_warned = False
        self._stop_asked_at: float | None = None
        self._replayed = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Put Ctrl-C off until the sweep ends, unless the program handles it itself. A second one is not put off."""
        is_ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        token = _WATCHING.set(self)
        try:
            if is_ours:
                signal.signal(signal.SIGINT, self._on_interrupt)
            yield
        finally:
            _WATCHING.reset(token)
            if is_ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_interrupt(self, *_: object) -> None:
        if self._has_work and self._stop_asked_at is None:
            self._stop_asked_at = time.monotonic()
        elif self._stop_asked_at is None or time.monotonic() >= self._stop_asked_at + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def offer(self, snapshot: Callable[..., Snapshot], *arguments: object) -> None:
        """`snapshot` is called only if a checkpoint is due or the user has asked to stop."""
        self._has_work = True
        began = time.monotonic()
        if self._stop_asked_at is None and not (self.write and began >= self._due):
            return
        outcome, record, model = snapshot(*arguments)
        # A search for a start has less to show than anything that has ended.
        ended = record.best or (record.chains if model else None)
        if ended and (model or final_objective(ended) >= final_objective(outcome)):
            outcome, model = ended, None
        fit = replace(self.as_fit(outcome), model=model, method="cavi") if model else self.as_fit(outcome)
        self.keep(fit, record)
        cost = time.monotonic() - began
        self._due = began + cost + (max(_MIN_SECONDS, _WORK_PER_WRITE * cost) if self.every is None else self.every)

    def keep(self, fit: Fit, record: Record) -> None:
        """Write a checkpoint if there is a file for it, and stop if the user has asked to."""
        is_written = self._written(fit, record)
        if self._stop_asked_at is not None:
            raise Interrupted(fit, self.path if is_written else None)

    def _written(self, fit: Fit, record: Record) -> bool:
        if self.write is None:
            return False
        try:
            self.write(fit, record)
        except InputError as error:  # a full disk is no reason to lose the fit as well
            if not self._has_warned:
                warnings.warn(f"A checkpoint was not written. {error}", FitWarning, stacklevel=2)
            self._has_warned = True
            return False
        return True

    def next_trial(self) -> Position | None:
        """A search asks for the same trials in the same order each time, so those on record need no second run."""
        self._replayed += 1
        return self.record.trials[self._replayed - 1] if self._replayed <= len(self.record.trials) else None

    def with_trial(self, trial: Position) -> Record:
        trials = self.record.trials.copy()
        trials[self._replayed - 1 : self._replayed] = [trial]
        return replace(self.record, trials=trials)

    def end_search(self) -> None:
        self.record.trials, self._replayed = [], 0

    def take_position(self, *, before: int) -> Position:
        """Where the main loop begins. It is handed over once, so that its arrays can be freed."""
        position, self.record.position = self.record.position, None
        if position and position.sweep >= before:
            raise damaged(self.path)
        return position or Position(0, [], {})

    def end_restart(self, outcome: RunResult) -> None:
        best = max(self.record.best or outcome, outcome, key=final_objective)
        self.record = Record(self.record.restarts + 1, best)

    def restored(self, position: Position, like: State) -> State:
        """`like` with the position's sites in place of its own. The kernels trust their shapes."""

        def choose(site: str, fresh: Factor) -> Factor:
            block = position.sites.get(site, fresh)
            if _shape(block) != _shape(fresh):
                raise damaged(self.path)
            return block

        return like.map(choose)

    def array(self, position: Position, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if name not in position.arrays or position.arrays[name].shape != shape:
            raise damaged(self.path)
        return position.arrays[name]

    def rewind(self, rng: np.random.Generator, position: Position, name: str) -> None:
        try:
            rng.bit_generator.state = position.streams[name]
        except (LookupError, TypeError, ValueError, OverflowError):
            raise damaged(self.path) from None


def _shape(block: Factor) -> tuple[int, ...]:
    return tuple(next(iter(block.parameters.values())).shape)


# A search for a start lies in a model's own updates, which know nothing of jobs.
_WATCHING: ContextVar[Checkpointer | None] = ContextVar("keeper", default=None)


def keeper_of(model: Model) -> Checkpointer | None:
    """That of the running fit, if it is a fit of this kind of model."""
    keeper = _WATCHING.get()
    return keeper if keeper and type(keeper.model) is type(model) else None
