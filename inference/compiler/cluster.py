"""A compiled program on a Dask cluster. Each worker keeps some users' terms, and sends sums for the shared sites."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from zipfact.counts.blocks import Future, WorkerRows, explained, reduced, sent
from zipfact.errors import InputError
from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.engine import Engine, Group
from zipfact.inference.compiler.expectations import Key, total
from zipfact.inference.compiler.joint import Joint
from zipfact.inference.compiler.minibatches import parted, rejoined, rows_of
from zipfact.inference.compiler.rules import RULES, TABULATED
from zipfact.inference.drivers.annealing import Heat
from zipfact.inference.drivers.ascent import CoordinateAscent
from zipfact.inference.drivers.cluster import SWEEPS_REMEMBERED, WorkerKernels, on_threads
from zipfact.inference.drivers.steps import assigning, climbing
from zipfact.inference.protocol import Blocks, State, Updates, added
from zipfact.models.core.namespace import Array


@dataclass(frozen=True)
class _Resident:
    """What a worker keeps for a whole climb. It has what `climbing` reads of updates."""

    engine: Engine
    kernels: WorkerKernels
    overshoot: float
    overshot_sites: tuple[str, ...]

    def __sizeof__(self) -> int:
        """Tells Dask to bring tasks here, and not to carry this to them."""
        return sum(8 * int(np.prod(one.shape)) for one in self.engine.joint.variables)

    def state(self, own: Blocks, shared: Blocks) -> Any:
        self.engine.release()
        return self.engine.expectations(own | {site: one.prepared(self.kernels) for site, one in shared.items()})


class _Spread(NamedTuple):
    own: list[Future]  # of each worker's blocks
    shared: Blocks
    sent: Future  # of those


class ProgramAscent(CoordinateAscent):
    def __init__(self, updates: Updates[Any], compiled: Compiled, table: WorkerRows) -> None:
        super().__init__(updates, [])
        rows = compiled.user_rows() if compiled.table else None
        if rows is None:
            raise InputError("A cluster shares out users, so the program needs a table whose rows are independent.")
        self._table, self._own, kernels = table, rows.own, updates.kernels
        self._rest = Engine(rows.shared, compiled.rules, kernels)
        parts = [rows.restricted(np.arange(users.start, users.stop)) for users in table.users]
        self._places, self._in_rows = [places for _, places in parts], parts[0][0].sites_by_statistic()
        if late := [site for site, name in self._in_rows if name == "weights" and site not in self._own]:
            raise InputError(f"A cluster adds up statistics, and the users' terms have {late[0]!r} inside a function.")
        self._local, self._shared = parted(compiled, self._own)
        settings = kernels.dtype, updates.overshoot, updates.overshot_sites
        rules = {site: rule.name for site, rule in compiled.rules.items()}
        with explained():
            self._residents = table.map(_resident, self._sent_each([joint for joint, _ in parts]), rules, settings)

    def _sent_each(self, parts: Sequence[object]) -> list[Future]:
        return [sent(self._table.client, part, worker) for part, worker in zip(parts, self._table.workers, strict=True)]

    def _with(self, own: list[Future], shared: Blocks) -> _Spread:
        bare = {site: replace(block) for site, block in shared.items()}  # expectations are quicker made than sent
        return _Spread(own, shared, sent(self._table.client, bare))

    def _spread(self, state: State) -> _Spread:
        self._table.rehouse()
        own = self._sent_each([rows_of(state.shared, places, self._own) for places in self._places])
        shared = {
            site: one.prepared(self.updates.kernels) for site, one in state.shared.items() if site not in self._own
        }
        return self._with(own, shared)

    def sweeps(self, start: State) -> Iterator[Any]:
        with explained():
            state = self._spread(start)
        for sweep in count(1):
            with explained():
                state = self._swept(state)
            yield state
            if sweep % SWEEPS_REMEMBERED == 0:
                with explained():
                    state = self._spread(self.gathered(state))

    def _swept(self, before: _Spread) -> _Spread:
        table, heat = self._table, next(self.heats, None)
        step = climbing(self.updates, State({}, {}, before.shared), heat)
        own = table.map(on_threads, _update_own, self._residents, before.own, before.sent, tuple(self._local), heat)
        state, spread = self._rest.expectations(before.shared), before._replace(own=own)
        is_sent = True
        for group in self._shared:
            self._rest.release()
            natural = self._rest.natural(group, state)
            if any(site in group for site, _ in self._in_rows):
                spread = spread if is_sent else self._with(own, dict(state.blocks))
                parts = table.map(on_threads, _natural, self._residents, own, spread.sent, group)
                for key, part in added(*table.client.gather(reduced(table.client, added, parts))).items():
                    natural.setdefault(key, []).append((part,))  # type: ignore[arg-type]
            self._rest.update(group, state, step, natural)
            is_sent = False
        return self._with(own, state.blocks)

    def objective(self, state: Any) -> float:
        with explained():
            terms = self._table.client.gather(
                self._table.map(on_threads, _own_terms, self._residents, state.own, state.sent)
            )
        return float(sum(terms) + self._rest.objective(self._rest.expectations(state.shared)))

    def gathered(self, state: Any) -> State:
        with explained():
            parts = self._table.client.gather(self._table.map(_bare, state.own))
        return State({}, {}, state.shared | rejoined(parts, self._places, self._own))


def _resident(joint: Joint, names: Mapping[str, str], settings: tuple[Any, ...]) -> _Resident:
    rules, kernels = {rule.name: rule for rule in (*RULES, TABULATED)}, WorkerKernels(settings[0])
    return _Resident(
        Engine(joint, {site: rules[name] for site, name in names.items()}, kernels), kernels, *settings[1:]
    )


def _ready(resident: _Resident, own: Blocks) -> Blocks:
    """Blocks that have just been swept have their expectations."""
    step = assigning(resident.kernels)
    return {site: block if "mean" in vars(block) else step(site, block) for site, block in own.items()}


def _update_own(resident: _Resident, own: Blocks, shared: Blocks, groups: Sequence[Group], heat: Heat | None) -> Blocks:
    state = resident.state(own := _ready(resident, own), shared)
    step = climbing(resident, State({}, {}, own), heat)  # type: ignore[arg-type]
    for group in groups:
        resident.engine.update(group, state, step)
    return {site: state.blocks[site] for site in own}


def _natural(resident: _Resident, own: Blocks, shared: Blocks, group: Group) -> dict[Key, Array]:
    natural = resident.engine.natural(group, resident.state(own, shared))
    return {key: total(natural, *key) for key in natural}


def _own_terms(resident: _Resident, own: Blocks, shared: Blocks) -> float:
    return resident.engine.objective(resident.state(own, shared), own.keys())


def _bare(own: Blocks) -> Blocks:
    return {site: replace(block) for site, block in own.items()}
