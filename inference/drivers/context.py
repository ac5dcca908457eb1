"""What `fit` hands to a method, and what it gets back."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.kinds import Posterior
from zipfact.models.core.base import Model

if TYPE_CHECKING:
    from zipfact.inference.drivers.runner import Checkpointer

# Draws are thinned to about this many numbers in all.
MAX_STORED_VALUES = 100_000_000
_MIN_DRAWS = 8


@dataclass(frozen=True)
class RunContext:
    """One run, of one restart. `sweeps` and `tol` are None where the method's defaults apply."""

    model: Model
    counts: Counts
    sweeps: int | None
    tol: float | None
    objective_every: int
    start: Mapping[str, Factor] | None  # by site, from an earlier fit
    threads: int
    pool: Executor | None
    seed: np.random.SeedSequence
    label: str | None  # of the progress bar, if there is to be one
    device: str
    keeper: "Checkpointer"

    @property
    def integer_seed(self) -> int:
        return int(self.seed.generate_state(1)[0])

    @contextmanager
    def progress(self, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes the number of steps just made."""
        if self.label is None:
            yield lambda steps: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        columns = TextColumn(self.label, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda steps: bar.advance(task, steps)


class RunResult(NamedTuple):
    posterior: Posterior
    objective: NDArray[np.float64]
    objective_name: str
    converged: bool


def final_objective(outcome: RunResult) -> float:
    """What restarts are judged by."""
    tail = len(outcome.objective) // 10 if outcome.objective_name == "elbo_estimate" else 1
    return float(outcome.objective[-max(tail, 1) :].mean())


def latent_size(model: Model, counts: Counts) -> int:
    return sum(math.prod(shape) for shape in model.site_shapes(counts).values())


def draws_that_fit(model: Model, counts: Counts, wanted: int, chains: int = 1) -> int:
    """How many draws of each chain to keep."""
    return min(wanted, max(MAX_STORED_VALUES // (latent_size(model, counts) * chains), _MIN_DRAWS))


def require_finite(objective: float | NDArray[np.float64], remedy: str) -> None:
    if not np.isfinite(objective).all():
        raise InputError(f"The fit left the range of floating-point numbers. {remedy}")
