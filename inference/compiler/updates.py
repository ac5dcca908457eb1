"""A compiled program's updates, as the drivers take them."""

from collections.abc import Sequence
from functools import cached_property, partial
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zipfact.counts.table import Counts
from zipfact.inference.compiler.auxiliaries import Streamed, entries_of
from zipfact.inference.compiler.collapsing import move_spread, spreads_of
from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.engine import Engine, Group
from zipfact.inference.compiler.expectations import Kept
from zipfact.inference.compiler.minibatches import Minibatches
from zipfact.inference.compiler.rules import TABULATED, first_block
from zipfact.inference.compiler.seeding import Seeding, evenly, merged_and_split, on_few_rows
from zipfact.inference.compiler.splits import Split
from zipfact.inference.compiler.terms import Statistic, Variable
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.methods import SVI
from zipfact.inference.posterior.families import Gamma, Point
from zipfact.inference.protocol import MIN_FLOAT32_SHAPE, State, Step, Trials, Updates
from zipfact.inference.updates import spectral
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.models.bpf import BPF
from zipfact.models.core.base import MAX_FACTORS
from zipfact.models.core.namespace import Array

_LARGE = 30_000  # terms, from which the zoo's precision and tolerance serve
_BREADTHS = (0.0, 1.0, 0.0, 0.3)
_TRIALS, _TRIAL_WORK, _TRIAL_SWEEPS = 12, 3_000_000, 15


class CompiledUpdates(Updates[Any]):
    """Its model has the attribute `compiled`."""

    sweeps = 1000
    anneals = True
    if_not_converged = "More sweeps may improve it."

    def __init__(self, model: Any, kernels: Kernels) -> None:
        super().__init__(model, kernels)
        self._compiled: Compiled = model.compiled
        self._best: State | None = None
        self._kept: Kept = {}  # a side's columns are read after its update, and again before its next one

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._compiled.joint, self._compiled.rules, self.kernels)

    @cached_property
    def _spreads(self) -> dict[Group, list[Variable]]:
        return {group: spreads_of(self._engine, group) for phase in self._compiled.phases for group in phase}

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        """Factors trade scale so slowly that their ELBO creeps up long after their products have settled."""
        has_factors = self._compiled.table or any(isinstance(local, Split) for local in self._engine.locals)
        return 1e-9 if not has_factors else 1e-5 if self._compiled.work >= _LARGE else 1e-7

    @cached_property
    def overshot_sites(self) -> tuple[str, ...]:  # type: ignore[override]
        """Gamma factors, where nothing reads their logarithms but the allocation kernel."""
        rules, locals_ = self._compiled.rules, self._engine.locals
        if TABULATED in rules.values():
            return ()
        factors = {
            one.name for one in self._compiled.joint.variables if len(one.shape) > 1 and rules[one.name].name == "Gamma"
        }
        others = {site for local in locals_ if isinstance(local, Streamed) for site in local.inside}
        return tuple(
            {site for local in locals_ if isinstance(local, Split) for site in local.inside} & factors - others
        )

    @classmethod
    def precision(cls, model: Any) -> DTypeLike:
        """float32 is for large factorizations of counts, whose sums have no terms that cancel."""
        compiled: Compiled = model.compiled
        is_plain = (
            all(rule.name in ("Gamma", "Dirichlet") for rule in compiled.rules.values()) and compiled.work >= _LARGE
        )
        kinds = {"mixture" if one.is_mixture else one.kind for one in compiled.joint.auxiliaries}
        if not (is_plain and kinds and kinds <= {"split", "positive"}) or compiled.has_towering_count:
            return np.float64
        return np.float32 if compiled.least_prior_shape >= MIN_FLOAT32_SHAPE else np.float64

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        """The engine holds the data."""
        return []

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        joint, rules = self._compiled.joint, self._compiled.rules
        blocks = {
            one.name: first_block(one, rules[one.name], joint.block_axes.get(one.name, 0), rng)
            for one in joint.variables
        }
        if isinstance(self.kernels, DrawingKernels):
            blocks = {name: Point(block.draw(rng)) for name, block in blocks.items()}
        return State({}, {}, blocks)

    def best_start(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        """A mixture's components start near a few observations each, and the best of several short fits is kept.

        Further fits try to move a spare component to where one is lacking. The chains of a sampler share that
        start, and so the order of the components.
        """
        joint = self._compiled.joint
        if not any(one.support == "finite" for one in joint.variables) and not any(
            one.is_mixture for one in joint.auxiliaries
        ):
            return self._tilted(self.start(counts, rng), counts, rng, trials)
        if self._best is None:
            size = self._compiled.work + sum(np.prod(one.shape) for one in joint.variables)
            settle, n_trials = trials(self, counts), int(np.clip(_TRIAL_WORK // size, 3, _TRIALS))
            found = []
            for trial in range(n_trials):
                pooled = self._seeded(self.start(counts, rng), evenly)
                breadth = _BREADTHS[trial % len(_BREADTHS)]
                found.append(settle(self._seeded(pooled, partial(on_few_rows, breadth, rng)), _TRIAL_SWEEPS))
            best = max(found, key=itemgetter(0))
            widths = [one.states for one in joint.variables if one.support == "finite"]
            widths += [
                entries_of(one) // prod(i.size for i in one.indices) for one in joint.auxiliaries if one.is_mixture
            ]
            for attempt in range(min(2 * (max(widths) - 2), n_trials)):
                tried = settle(self._seeded(best[1], partial(merged_and_split, attempt, rng)), _TRIAL_SWEEPS)
                best = max(best, tried, key=itemgetter(0))
            self._best = best[1]
        return self._best

    def _tilted(self, start: State, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        """A large table's latent factors lean as those of the zoo's spectral start do."""
        table, found = self._compiled.table, {}
        if not table or counts.nonzeros < spectral.MIN_PAIRS:
            return start
        for one in self._compiled.joint.variables:
            axes = [axis for axis, size in enumerate(one.shape) if size > 1]
            sides = [table.side_of((one, axis)) for axis in axes]
            is_factors = one.name in self.overshot_sites and len(sides) == 2 and sides.count(None) == 1
            if is_factors and isinstance(start.shared[one.name], Gamma):
                is_item, axis = "item" in sides, axes[sides.index(None)]
                if prod(one.shape) == counts.shape[is_item] * one.shape[axis]:  # and not longer than the table
                    found[one] = is_item, axis
        if not found:
            return start
        plain = BPF(factors=min(max(one.shape[axis] for one, (_, axis) in found.items()), MAX_FACTORS))
        leaning = BPFUpdates(plain, self.kernels).best_start(counts, rng, trials)
        for one, (is_item, axis) in found.items():
            tilts = leaning[is_item]["taste"].mean.take(range(one.shape[axis]), axis=1, mode="wrap")
            block, is_transposed = start.shared[one.name], prod(one.shape[:axis]) == 1
            start.shared[one.name] = Gamma(
                block.shape, block.rate / (tilts.T if is_transposed else tilts).reshape(one.shape)
            )
        return start

    def _seeded(self, start: State, seeding: Seeding) -> State:
        """After a few updates of the continuous sites, with each mixture's shares held where `seeding` puts them."""
        engine, step = self._engine, assigning(self.kernels)
        state = engine.expectations(start.map(step).shared)
        discrete = [one for one in engine.joint.variables if one.support == "finite"]
        mixtures = [local for local in engine.locals if isinstance(local, Streamed) and local.is_mixture]
        for one in discrete:
            state.pretend(one.name, seeding(state(Statistic(one, "indicator"), 1)))
        for local in mixtures:
            local.pretend(state, seeding)
        for group in 3 * [group for phase in self._compiled.phases for group in phase]:
            if engine.variables[group[0]] not in discrete:
                engine.release()
                engine.update(group, state, step)
        for local in mixtures:
            local.pretend(state, None)
        return State({}, {}, state.blocks)

    def sweep(self, shards: Sequence[Shard], state: State, step: Step) -> State:
        engine = self._engine
        current = engine.expectations(state.shared, self._kept)
        for phase in self._compiled.phases:
            engine.release()
            for group in phase:
                if isinstance(self.kernels, DrawingKernels):
                    for spread in self._spreads[group]:
                        move_spread(engine, group, spread, current, self.kernels.rng)
                engine.update(group, current, step)
        engine.release()
        return State({}, {}, current.blocks)

    def objective(self, shards: Sequence[Shard], state: State) -> Array:
        return self._engine.objective(self._engine.expectations(state.shared, self._kept))

    def on_cluster(self, counts: Counts) -> Any:
        from zipfact.inference.compiler.cluster import ProgramAscent  # which loads Dask

        return ProgramAscent(self, self._compiled, counts.matrix)

    def minibatches(self, method: SVI, state: State, rng: np.random.Generator) -> Minibatches:
        return Minibatches(self, self._compiled, self._engine, method, state, rng)
