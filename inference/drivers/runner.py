"""The one loop over a driver's states. It owns stopping, progress, checkpoints and Ctrl-C, for every method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.checkpointer import Checkpointer
from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Position, Record, RunResult, Snapshot, UnsuitedRecordError
from zipfact.inference.drivers.search import searched_start
from zipfact.inference.limits import require_finite
from zipfact.inference.posterior.kinds import Posterior


@dataclass
class Runner:
    record: Record
    checkpointer: Checkpointer
    label: str | None  # of the progress bar, if there is to be one

    def restart(self, kind: type[Driver[Any, Any]], method: object, context: RunContext) -> None:
        """Make or finish one more restart, and put the best so far on record."""
        record = self.record
        search = partial(searched_start, context, record, self.checkpointer)
        objective = list((record.position or Position()).objective)
        # An overflow shows in the objective, where it gets a message of its own.
        with kind.setting(context), np.errstate(all="ignore"):
            result = self._follow(kind(method, context, search, record.take_position(), record.chains), objective)
        self.record = Record(record.restarts + 1, max(record.best or result, result, key=lambda r: r.final_objective))

    def _follow(self, driver: Driver[Any, Any], objective: list[float]) -> RunResult:
        rule, states, sweep = driver.stopping, driver.states(), driver.done
        if sweep >= driver.sweeps:
            raise UnsuitedRecordError

        def is_due(sweep: int) -> bool:
            return bool(rule.every and sweep > 0 and sweep % rule.every == 0)

        def evaluated(state: Any) -> float:
            require_finite(value := driver.objective(state), driver.remedy)
            return value

        def posterior(state: Any) -> Posterior:
            return driver.result(driver.gathered(state), objective).posterior

        def snapshot(sweep: int, state: Any) -> Snapshot:
            history = [*objective, evaluated(state)] if rule.every and not is_due(sweep) else objective
            state = driver.gathered(state)
            if position := driver.position(sweep, state):
                position = position._replace(objective=objective, arrays={**position.arrays, **rule.memory})
            record = replace(self.record, chains=driver.chains, position=position)
            return Snapshot(driver.result(state, history), record)

        with _progress(self.label, driver.warm_up + driver.sweeps) as show:
            while True:
                state, sweep = next(states), min(sweep + driver.stride, driver.sweeps)
                show(driver.warm_up + sweep)
                is_over = sweep == driver.sweeps
                if rule.every and (is_over or is_due(sweep)):
                    objective.append(evaluated(state))
                    is_over |= rule.is_met(sweep, objective, partial(posterior, state))
                if is_over:
                    break
                self.checkpointer.offer(snapshot, sweep, state)
                del state  # which frees memory for the next
        state = driver.gathered(state)
        result = driver.result(state, objective)
        return result._replace(converged=rule.has_converged(result) and driver.at_optimum(state))


@contextmanager
def _progress(label: str | None, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of sweeps made."""
    if label is None:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
