"""What a driver is handed."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.posterior.families import Factor
from zipfact.inference.protocol import Updates
from zipfact.models.core.base import Model


@dataclass(frozen=True)
class RunContext:
    """The request for one restart. `sweeps` and `tol` are None where the method's defaults apply."""

    model: Model
    counts: Counts
    updates: type[Updates[Any]] | None  # those that the method runs; for a generic method those of cavi, if any
    start: Mapping[str, Factor] | None  # by site, from an earlier fit
    sweeps: int | None
    tol: float | None
    objective_every: int
    seed: np.random.SeedSequence
    threads: int
    pool: Executor | None
    device: str

    @property
    def integer_seed(self) -> int:
        return int(self.seed.generate_state(1)[0])
