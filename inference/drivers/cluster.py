"""Coordinate ascent on a Dask cluster. Each worker keeps one shard's pairs and users, and only the items travel."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from distributed import get_worker
from scipy import sparse

from zipfact.counts.blocks import Future, WorkerRows, explained, reduced, sent, submitted
from zipfact.counts.table import Counts
from zipfact.inference.drivers.annealing import Heat
from zipfact.inference.drivers.ascent import CoordinateAscent
from zipfact.inference.drivers.steps import assigning, climbing
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.protocol import Blocks, State, Statistics, TwoSided, added, joined

# Dask remembers every task that led to a result, and runs them all again if the result is lost. So after this many
# sweeps the state is fetched and sent anew, which bounds both that memory and the cost of a dead worker.
SWEEPS_REMEMBERED = 20

_POOL: ContextVar[Any] = ContextVar("pool", default=None)


class Spread(NamedTuple):
    """A state on the workers."""

    shards: list[Future]  # of a `_Swept` each
    rest: Future  # of a State without users


class _Swept(NamedTuple):
    users: Blocks
    statistics: Statistics  # their share of the items'


@dataclass(frozen=True)
class _Resident:
    """What a worker keeps for a whole climb."""

    shard: Shard
    size: int

    def __sizeof__(self) -> int:
        """Tells Dask to bring tasks here, and not to carry this to them."""
        return self.size


class WorkerKernels(CompiledKernels):
    """Threads cannot be sent, so these kernels use those of the task that calls them."""

    @property
    def pool(self) -> Any:
        return _POOL.get()

    @pool.setter
    def pool(self, _: Any) -> None: ...


class ClusterAscent(CoordinateAscent):
    updates: TwoSided[Any]

    def __init__(self, updates: TwoSided[Any], counts: Counts) -> None:
        super().__init__(updates, [])
        self._rows: WorkerRows = counts.matrix
        self._client = self._rows.client
        self._sent = self._send_updates()
        outlines = self._send_each(partial(_outline, counts))
        self._residents = self._rows.map(_resident, self._sent, outlines, self._rows.blocks)

    def sweeps(self, start: State) -> Iterator[Any]:
        # Making a start may have given the updates their layout.
        self._sent = self._send_updates()
        state = self._spread(start)
        del start
        for sweep in count(1):
            state = self._swept(state)
            yield state
            if sweep % SWEEPS_REMEMBERED == 0:
                state = self._spread(self.gathered(state))

    def objective(self, state: Any) -> float:
        with explained():
            terms = self._rows.map(on_threads, _user_terms, self._sent, self._residents, *state)
            terms.append(submitted(self._client, on_threads, _shared_terms, self._sent, state.rest))
            return float(sum(self._client.gather(terms)))

    def gathered(self, state: Any) -> State:
        with explained():
            rest, *users = self._client.gather([state.rest, *self._rows.map(_bare_users, state.shards)])
        whole: State = rest._replace(users=joined(*users))
        return whole

    def _swept(self, state: Spread) -> Spread:
        heat = next(self.heats, None)
        with explained():
            shards = self._rows.map(on_threads, partial(_update_users, heat), self._sent, self._residents, *state)
            statistics = reduced(self._client, added, self._rows.map(itemgetter(1), shards))
            rest = submitted(self._client, on_threads, partial(_update_rest, heat), self._sent, state.rest, *statistics)
            if error := rest.exception():  # which waits for the sweep
                raise error
        return Spread(shards, rest)

    def _spread(self, state: State) -> Spread:
        def part(users: slice) -> _Swept:
            return _Swept({name: block.map(itemgetter(users)) for name, block in state.users.items()}, {})

        with explained():
            self._rows.rehouse()
            return Spread(self._send_each(part), sent(self._client, _bare(state._replace(users={}))))

    def _send_each(self, part: Callable[[slice], object]) -> list[Future]:
        places = zip(self._rows.users, self._rows.workers, strict=True)
        return [sent(self._client, part(users), worker) for users, worker in places]

    def _send_updates(self) -> Future:
        kernels = self.updates.kernels
        return sent(self._client, deepcopy(self.updates, {id(kernels): WorkerKernels(kernels.dtype)}))


def _outline(counts: Counts, users: slice) -> Counts:
    """All of these users' counts but the pairs."""
    own = {"users": counts.users[users], "user_attributes": counts.user_attributes.iloc[users]}
    return replace(counts, matrix=None, unknown=counts.unknown[users], **own)


def _resident(updates: TwoSided[Any], outline: Counts, block: sparse.csr_array) -> _Resident:
    (shard,) = updates.whole_table(replace(outline, matrix=block))
    return _Resident(shard, 2 * (block.data.nbytes + block.indptr.nbytes))


def on_threads(work: Callable[..., object], *arguments: object) -> object:
    # An overflow shows in the objective, where it gets a message of its own.
    with thread_pool(get_worker().state.nthreads) as pool, np.errstate(all="ignore"):
        token = _POOL.set(pool)
        try:
            return work(*arguments)
        finally:
            _POOL.reset(token)


def _update_users(heat: Heat | None, updates: TwoSided[Any], resident: _Resident, own: _Swept, rest: State) -> _Swept:
    before = _ready(updates, own, rest)
    return _Swept(*updates.update_users(resident.shard, before, climbing(updates, before, heat)))


def _update_rest(heat: Heat | None, updates: TwoSided[Any], rest: State, *statistics: Statistics) -> State:
    before = rest.map(assigning(updates.kernels))
    return _bare(State({}, *updates.update_shared(added(*statistics), *before[1:], climbing(updates, before, heat))))


def _user_terms(updates: TwoSided[Any], resident: _Resident, own: _Swept, rest: State) -> float:
    return float(updates.user_terms(resident.shard, _ready(updates, own, rest)))


def _shared_terms(updates: TwoSided[Any], rest: State) -> float:
    return float(updates.shared_terms(*rest.map(assigning(updates.kernels))[1:]))


def _ready(updates: TwoSided[Any], own: _Swept, rest: State) -> State:
    """A shard's state with its expectations. Users who have just been swept have theirs."""
    step = assigning(updates.kernels)
    return rest.map(step)._replace(users=own.users) if own.statistics else rest._replace(users=own.users).map(step)


def _bare(state: State) -> State:
    """Without the expectations, which are quicker to work out again than to send."""
    return state.map(lambda _, block: replace(block))


def _bare_users(own: _Swept) -> Blocks:
    return _bare(State(own.users, {}, {})).users
