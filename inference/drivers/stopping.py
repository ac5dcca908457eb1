"""When a run stops, and whether it has converged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.posterior.kinds import Draws, Posterior
from zipfact.inference.posterior.mixing import mixing
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import FactorModel

_LIST_LENGTH = 20
_WATCHED_USERS = (25, 200)  # the fewest and the most
_WATCHED_CELLS = 4_000_000
_SWEEPS_BETWEEN_LOOKS = 20
_MAX_CHANGED_SHARE = 0.01
_TIE = 1e-3  # an item that is this near to the last on a list has not left it
# A large table's ELBO creeps up for hundreds of sweeps as users and items trade scale, which changes no prediction.
LARGE_TABLE, _LARGE_TOLERANCE = 100_000, 1e-4


class StoppingRule(ABC):
    """By default a run goes on to its last sweep."""

    every: int | None = None  # sweeps between evaluations of the objective, if it is wanted

    def is_met(self, sweep: int, objective: Sequence[float], posterior: Callable[[], Posterior]) -> bool:
        """Asked after each evaluation of the objective."""
        return False

    @abstractmethod
    def has_converged(self, result: RunResult) -> bool: ...

    @property
    def memory(self) -> dict[str, NDArray[Any]]:
        """What a checkpoint must hold for a resumed run to stop at the same sweep."""
        return {}


class Plateau(StoppingRule):
    """An exact objective has levelled off and, unless the user has set `tol`, so have the users' lists.

    The ELBO of a large table is nearly flat along directions that still reorder the lists.
    """

    def __init__(self, context: RunContext, default_tolerance: float, position: Position) -> None:
        self.every = context.objective_every
        has_lists = isinstance(context.model, FactorModel) and context.counts.shape[1] > _LIST_LENGTH
        self._lists = _Lists(context, position) if has_lists and not context.tol else None
        self._is_large = context.counts.nonzeros >= LARGE_TABLE
        if self._lists and self._is_large:
            default_tolerance = max(default_tolerance, _LARGE_TOLERANCE)
        self._tolerance, self._stops = (context.tol or default_tolerance) * self.every, context.tol != 0
        self._is_level = False

    def is_met(self, sweep: int, objective: Sequence[float], posterior: Callable[[], Posterior]) -> bool:
        self._is_level = levelled_off(objective, self._tolerance)
        if self._lists and (self._is_level or self._is_large):  # where a look costs far less than the sweeps between
            self._is_level &= self._lists.have_settled(sweep, posterior)
        return self._is_level and self._stops

    def has_converged(self, result: RunResult) -> bool:
        return self._is_level

    @property
    def memory(self) -> dict[str, NDArray[Any]]:
        return self._lists.memory if self._lists else {}


def levelled_off(objective: Sequence[float], tolerance: float) -> bool:
    """The last three gains were small and not growing. Near a symmetric start they are small too, but they grow."""
    gains = np.diff(objective[-4:])
    if len(gains) < 3:
        return False
    small = tolerance * abs(objective[-1])
    return bool(np.abs(gains).max() <= small and gains[-1] <= max(gains[0], small / 100))


class _Lists:
    """The best items of a fixed sample of users, seen items included, as they were at the last look."""

    def __init__(self, context: RunContext, position: Position) -> None:
        self._model, self._counts = context.model, context.counts
        n_users, n_items = context.counts.shape
        size = min(int(np.clip(_WATCHED_CELLS // n_items, *_WATCHED_USERS)), n_users)
        self._users = np.linspace(0, n_users - 1, size).astype(int)
        self.memory: dict[str, NDArray[Any]] = {}
        if "lists/items" in position.arrays:
            shapes = {"lists/items": (size, _LIST_LENGTH), "lists/sweep": (), "lists/settled": ()}
            self.memory = {name: position.array(name, shape) for name, shape in shapes.items()}

    def have_settled(self, sweep: int, posterior: Callable[[], Posterior]) -> bool:
        if self.memory and sweep < self.memory["lists/sweep"] + _SWEEPS_BETWEEN_LOOKS:
            return bool(self.memory["lists/settled"])
        model, items = self._model, np.arange(self._counts.shape[1])
        cells = CellPosterior.of_grid(model, posterior(), model.inputs(self._counts), self._users, items)
        scores = cells.mean(model.expected_at)
        best, settled = np.argpartition(scores, -_LIST_LENGTH, axis=1)[:, -_LIST_LENGTH:], False
        if self.memory:
            last = np.take_along_axis(scores, best[:, :1], axis=1)
            earlier = np.take_along_axis(scores, self.memory["lists/items"].astype(int) % len(items), axis=1)
            settled = bool((earlier < (1 - _TIE) * last).mean() <= _MAX_CHANGED_SHARE)
        self.memory = {"lists/items": best.copy(), "lists/sweep": np.array(sweep), "lists/settled": np.array(settled)}
        return settled


class NoisyPlateau(StoppingRule):
    """The last tenth of the steps gained no more on the tenth before than noise and `tol` allow."""

    every = 1

    def __init__(self, context: RunContext) -> None:
        self._tolerance = context.tol or 1e-3

    def has_converged(self, result: RunResult) -> bool:
        objective, tenth = result.objective, len(result.objective) // 10
        if tenth < 10:
            return False
        before, last = objective[-2 * tenth : -tenth], objective[-tenth:]
        noise = np.sqrt(np.diff(objective[-2 * tenth :]).var() / tenth)
        return bool(last.mean() - before.mean() <= 2 * noise + self._tolerance * abs(last.mean()))


class ChainsAgree(StoppingRule):
    def __init__(self, context: RunContext) -> None:
        self._context = context

    def has_converged(self, result: RunResult) -> bool:
        assert isinstance(result.posterior, Draws)
        return mixing(self._context.model, self._context.counts, result.posterior).agree
