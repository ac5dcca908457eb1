"""Keeping the work of a running fit: when to write it down, and Ctrl-C."""

import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zipfact.errors import FitWarning, InputError
from zipfact.inference.drivers.records import Record, RunResult, Snapshot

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


@dataclass
class Checkpointer:
    """It is offered the work after every sweep, and takes it when a checkpoint is due or Ctrl-C has been pressed."""

    as_fit: Callable[[RunResult], Fit]
    path: Path | None = None
    write: Callable[[Fit, Record], None] | None = None
    every: float | None = None

    def __post_init__(self) -> None:
        self._due = time.monotonic() + (_MIN_SECONDS if self.every is None else self.every)
        self._has_work = self._has_warned = False
        self._stop_asked_at: float | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Put Ctrl-C off until the sweep ends, unless the program handles it itself. A second one is not put off."""
        is_ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        try:
            if is_ours:
                signal.signal(signal.SIGINT, self._on_interrupt)
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_interrupt(self, *_: object) -> None:
        if self._has_work and self._stop_asked_at is None:
            self._stop_asked_at = time.monotonic()
        elif self._stop_asked_at is None or time.monotonic() >= self._stop_asked_at + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def offer(self, snapshot: Callable[..., Snapshot], *arguments: object) -> None:
        """`snapshot(*arguments)` is called only if the work is taken."""
        self._has_work = True
        began = time.monotonic()
        if self._stop_asked_at is None and not (self.write and began >= self._due):
            return
        result, record, model = snapshot(*arguments)
        # A search for a start has less to show than anything that has ended.
        ended = record.best or (record.chains if model else None)
        if ended and (model or ended.final_objective >= result.final_objective):
            result, model = ended, None
        fit = replace(self.as_fit(result), model=model, method="cavi") if model else self.as_fit(result)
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
