"""Gibbs sampling: a block's target, at drawn values in place of expectations, is its complete conditional.

The chains take turns, a stretch of sweeps at a time, and after each stretch the run decides whether to go on.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zipfact.errors import InputError
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.cavi import ascent_for, updates_for
from zipfact.inference.drivers.kept_draws import KeptDraws
from zipfact.inference.drivers.records import Position, RunResult, UnsuitedRecordError
from zipfact.inference.drivers.steps import drawing
from zipfact.inference.drivers.stopping import ChainsAgree
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.limits import require_finite, sweep_size
from zipfact.inference.methods import CAVI, Gibbs
from zipfact.inference.posterior.families import Factor, Gamma, Point
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import LOG_JOINT, MIN_DRAWS, mixing
from zipfact.inference.protocol import State, Step, Updates
from zipfact.models.core.namespace import Array

# Factors begin alike, and Gibbs moves mass between such factors only by a random walk. Over-relaxed CAVI is quicker.
_CAVI_SWEEPS, _CAVI_SHARE, _OVERSHOOT = (30, 600), 0.25, 0.8  # the share is of a chain's most sweeps
_PLAIN_SWEEPS = 20  # before over-relaxation, which is slow to leave a poor start
_WORK, _MAX_BUDGET = 14_000_000, 10_000  # on small data the budget is by sweeps × the size of one
_STRETCHES = 12  # in a budget
_LONG_STRETCH, _MAX_STRETCH = 150, 300
_WARMUP_STRETCHES, _DRAW_STRETCHES = 3, 2  # at least
_MAX_WARMUP = 0.6  # of the budget
_LONG_ENOUGH_FOR_MODES = 600  # draws, after which a chain that is steady is not expected to find the others


def overrelaxing(updates: Updates[Any], before: State) -> Step:
    """The step of Gibbs sampling from this state. Over-relaxed, the latent factors mix in about half the sweeps."""
    kernels, sites = updates.kernels, before.sites()
    assert isinstance(kernels, DrawingKernels)
    plain = drawing(kernels)

    def step(site: str, target: Factor) -> Point:
        if site in updates.overshot_sites and isinstance(target, Gamma) and np.ndim(target.shape):
            return Point(kernels.gamma_draws(target.parameters["shape"], target.rate, sites[site].value))
        drawn: Point = plain(site, target)
        return drawn

    return step


class _Plan(NamedTuple):
    """In sweeps of each chain."""

    budget: int  # 0 if the length is set
    warmup: int
    end: int  # of the present stretch


def _stretch(budget: int) -> int:
    return int(np.clip(budget // _STRETCHES, MIN_DRAWS // 2, max(_MAX_STRETCH, budget // 100)))


@dataclass
class _Chain:
    state: State
    rng: np.random.Generator
    sweep: int = 0


class GibbsDriver(Driver[Gibbs, None]):
    def begin(self, position: Position) -> None:
        context, self._size = self.context, sweep_size(self.context.model, self.context.counts)
        self.method = method = self.method.for_size(self._size, context.sweeps)
        assert context.updates
        self._kernels = DrawingKernels(np.random.default_rng(context.seed), context.pool)
        self._updates = context.updates(context.model, self._kernels)
        self._shards = self._updates.whole_table(context.counts)
        if any((shard.by_user.values % 1).any() for shard in self._shards):
            raise InputError(
                "Gibbs sampling splits whole counts, and this table has fractions. Round them, or use cavi."
            )
        self._like = self._updates.start(context.counts, np.random.default_rng(0))
        self._rngs = np.random.default_rng(context.seed).spawn(method.chains)
        is_resumed = "plan" in position.arrays
        self._plan = _Plan(*map(int, position.array("plan", (3,)))) if is_resumed else self._first_plan(position)
        budget, warmup, end = self._plan
        if not 0 <= warmup < end <= (budget or sum(method.lengths(context.sweeps))):
            raise UnsuitedRecordError
        self._chains = self._resumed(position) if is_resumed else self._started(position)
        self.chains, self.stopping = None, ChainsAgree(context)
        self.sweeps = method.chains * (budget or end)
        self.done = min(sum(chain.sweep for chain in self._chains), self.sweeps - 1)

    def _first_plan(self, position: Position) -> _Plan:
        method, context = self.method, self.context
        # A checkpoint without a plan is of chains that ran one after another, to a set length.
        if method.draws or context.sweeps or position.sweep or self.chains:
            warmup, draws = method.lengths(context.sweeps)
            return _Plan(0, warmup, warmup + draws)
        by_sites, by_work = Gibbs.sweeps_per_site * len(context.model.sites), min(_WORK // self._size, _MAX_BUDGET)
        budget = method.budget or max(by_sites, by_work) + (method.warmup or 0)
        warmup = min(_WARMUP_STRETCHES * _stretch(budget), budget // 2) if method.warmup is None else method.warmup
        return _Plan(budget, warmup, min(warmup + _DRAW_STRETCHES * _stretch(budget), budget))

    def _make_room(self, state: State) -> None:
        budget, warmup, end = self._plan
        most = budget or end - warmup
        self._kept = KeptDraws(self.context.model, self.context.counts, self._sites(state), self.method.chains, most)
        self._kept.plan(end - warmup, is_all=not budget)

    def _started(self, position: Position) -> list[_Chain]:
        ended = self.chains.posterior if self.chains else None
        n_ended, ascent = ended.chains if ended else 0, None
        if n_ended >= self.method.chains or position.sweep > self._plan.end:
            raise UnsuitedRecordError
        if not self.context.start:
            updates = updates_for(CAVI(), self.context)
            updates.overshoot = _OVERSHOOT
            ascent = ascent_for(updates, self.context.counts)

        cavi_sweeps = int(np.clip(_CAVI_SHARE * (self._plan.budget or self._plan.end), *_CAVI_SWEEPS))

        def start(rng: np.random.Generator) -> _Chain:
            state = self.first_state(ascent.updates if ascent else self._updates, rng, Position())
            if ascent:
                objective, state = ascent.settled(state, cavi_sweeps)
                require_finite(objective, self.remedy)
            self._kernels.rng = rng
            return _Chain(state.map(drawing(self._kernels)), rng)

        chains = [self._restored(n_ended, position)] if position.sweep else []
        chains += map(start, self._rngs[n_ended + len(chains) :])
        self._make_room(chains[0].state)
        if position.sweep or ended:
            self._kept.monitor.clear()
            self._refill(n_ended, position)
        if isinstance(ended, Draws):
            for name, values in self._kept.arrays(slice(n_ended), self._plan.end).items():
                values[:] = Position(arrays={**ended.sites, **ended.statistics}).array(name, values.shape)
        return [replace(chains[0], sweep=self._plan.end) for _ in range(n_ended)] + chains

    def _resumed(self, position: Position) -> list[_Chain]:
        sweeps = position.array("sweeps", (self.method.chains,)).astype(int).tolist()
        if sum(sweeps) != position.sweep or not 0 <= min(sweeps) <= max(sweeps) <= self._plan.end:
            raise UnsuitedRecordError

        def under(folder: str, named: Mapping[str, Any]) -> dict[str, Any]:
            return {name.removeprefix(folder): value for name, value in named.items() if name.startswith(folder)}

        named = position.sites, position.arrays, position.streams
        parts = [Position(sweep, (), *(under(f"{at}/", one) for one in named)) for at, sweep in enumerate(sweeps)]
        chains = [self._restored(at, part) for at, part in enumerate(parts)]
        self._make_room(chains[0].state)
        if "monitor/trace" not in parts[0].arrays:
            self._kept.monitor.clear()
        for at, part in enumerate(parts):
            self._refill(at, part)
        return chains

    def _restored(self, at: int, position: Position) -> _Chain:
        position.rewind(self._rngs[at], "chain")
        return _Chain(position.restored(self._like), self._rngs[at], position.sweep)

    def _refill(self, at: int, position: Position) -> None:
        for name, values in self._kept.arrays(at, self._made(position.sweep)).items() if position.sweep else ():
            values[...] = position.array(name, values.shape)

    def _made(self, sweep: int) -> int:
        """The draws of a chain that has made so many sweeps."""
        return max(sweep - self._plan.warmup, 0)

    def _sites(self, state: State) -> dict[str, Array]:
        return {site: block.value for site, block in state.sites().items() if site in self.context.model.sites}

    def _log_joint(self, state: State) -> float:
        require_finite(log_joint := float(self._updates.objective(self._shards, state)), self.remedy)
        return log_joint

    def states(self) -> Iterator[None]:
        while True:
            at = next((at for at, chain in enumerate(self._chains) if chain.sweep < self._plan.end), None)
            if at is not None:
                self._sweep(at)
            if self._plan.budget and self._chains[-1].sweep == self._plan.end:
                self._next_stretch()
            yield None

    def _sweep(self, at: int) -> None:
        chain, updates = self._chains[at], self._updates
        self._kernels.rng = chain.rng
        step = drawing(self._kernels) if chain.sweep < _PLAIN_SWEEPS else overrelaxing(updates, chain.state)
        chain.state, chain.sweep = updates.sweep(self._shards, chain.state, step), chain.sweep + 1
        if made := self._made(chain.sweep):
            self._kept.add(at, made, self._sites(chain.state), partial(self._log_joint, chain.state))

    def _next_stretch(self) -> None:
        """Plan it, or end the run here."""
        budget, warmup, end = self._plan
        stretch, found = _stretch(budget), mixing(self.context.model, self.context.counts, self._posterior())
        # Where sweeps are cheap a stretch is long, and then they should buy precision too.
        is_precise = found.agree and (stretch < _LONG_STRETCH or found.ess >= stretch)
        is_stuck = found.has_modes and end - warmup >= _LONG_ENOUGH_FOR_MODES
        if end == budget or (self.context.tol != 0 and (is_precise or is_stuck)):
            self.sweeps = self.method.chains * end
            return
        # A chain whose log joint lay lower was still leaving a poor mode, so all so far was warm-up.
        if not found.is_level and self.method.warmup is None and end <= _MAX_WARMUP * budget:
            warmup, stretch, self._kept.places = end, _DRAW_STRETCHES * stretch, []
        self._plan = _Plan(budget, warmup, min(end + max(stretch, (end - warmup) // 3), budget))
        self._kept.plan(self._made(self._plan.end), is_all=False)

    def _posterior(self) -> Draws:
        """Before there is any draw, the first chain's present state stands in."""
        first, (budget, warmup, _) = self._chains[0], self._plan
        sweeps = np.array([min(warmup, first.sweep), first.sweep, budget])
        return self._kept.posterior([self._made(chain.sweep) for chain in self._chains], sweeps) or Draws(
            {site: np.asarray(value, float)[None, None] for site, value in self._sites(first.state).items()},
            {LOG_JOINT: np.full((1, 1), self._log_joint(first.state))},
        )

    def result(self, state: None, objective: list[float]) -> RunResult:
        posterior = self._posterior()
        return RunResult(posterior, posterior.statistics[LOG_JOINT].mean(axis=0), "log_joint")

    def position(self, sweep: int, state: None) -> Position:
        sweeps = np.array([chain.sweep for chain in self._chains])
        sites, arrays = dict[str, Factor](), {"plan": np.array(self._plan), "sweeps": sweeps}
        for at, chain in enumerate(self._chains):
            sites |= {f"{at}/{site}": block for site, block in chain.state.sites().items()}
            arrays |= {f"{at}/{name}": one for name, one in self._kept.arrays(at, self._made(chain.sweep)).items()}
        streams = {f"{at}/chain": chain.rng.bit_generator.state for at, chain in enumerate(self._chains)}
        return Position(sweep, (), sites, arrays, streams)
