"""Limits on memory and on numbers, which every part of inference keeps to. docs/limits.md states them."""

import math
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.models.core.base import Model

MAX_REPEATS = 1_000_000  # of a check's or a diagnostic's draws, simulations or runs
MAX_STORED_VALUES = 100_000_000  # draws are thinned to about this many numbers in all
_MIN_DRAWS = 8
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def latent_size(model: Model, counts: Counts) -> int:
    return sum(math.prod(shape) for shape in model.site_shapes(counts).values())


def sweep_size(model: Model, counts: Counts) -> int:
    """The terms and the latent values that a sweep goes through."""
    return model.likelihood_terms(counts) + latent_size(model, counts)


def draws_that_fit(model: Model, counts: Counts, wanted: int, chains: int = 1) -> int:
    """How many draws of each chain to keep."""
    return min(wanted, max(MAX_STORED_VALUES // (latent_size(model, counts) * chains), _MIN_DRAWS))


def require_finite(objective: float | NDArray[np.float64], remedy: str) -> None:
    if not np.isfinite(objective).all():
        raise InputError(f"The fit left the range of floating-point numbers. {remedy}")


def require_memory(needed: int, what: str, remedy: str) -> None:
    if needed > (memory := machine_memory()):
        raise InputError(
            f"{what} would take at least {needed / 1e9:,.1f} GB, and this process may use {memory / 1e9:,.1f} GB. "
            f"{remedy}"
        )


def machine_memory() -> float:
    """In bytes, with any swap space, and within a container's limits. Infinite where the system does not say."""
    memory, swap = math.inf, 0.0
    with suppress(AttributeError, LookupError, ValueError, OSError):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        swap = 1024 * int((_PROC / "meminfo").read_text().partition("SwapTotal:")[2].split()[0])
    groups = _control_groups()
    memory = min(memory, _least(groups, "memory.max"), _least(groups, "memory.limit_in_bytes"))
    return min(memory + min(swap, _least(groups, "memory.swap.max")), _least(groups, "memory.memsw.limit_in_bytes"))


def _control_groups() -> list[Path]:
    """The folders of this process's control groups, of version 2 or 1, and of those above them, which bind it too."""
    folders = []
    with suppress(OSError):
        for line in (_PROC / "self" / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                own = Path(group.lstrip("/"))
                folders += [_CGROUPS / controllers / part for part in (own, *own.parents)]
    return folders


def _least(groups: list[Path], name: str) -> float:
    least = math.inf
    for group in groups:
        with suppress(OSError, ValueError):  # a group without this limit lacks the file, or says "max"
            least = min(least, int((group / name).read_text()))
    return least
