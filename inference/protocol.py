"""The seam between a model's closed-form updates and the drivers that run them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.kernels.pairs import Pairs, Shard, make_shards
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Factor, cooled
from zipfact.inference.posterior.kinds import Fitted, Posterior
from zipfact.models.core.base import FactorModel, Model
from zipfact.models.core.namespace import Array

Blocks = dict[str, Any]  # factors by name; under Gibbs sampling each is a Point
Statistics = dict[str, Array]
Side = Literal["user", "item"]
M = TypeVar("M", bound=Model)

# Handed a block's name and its target, the optimum given all other blocks, a step returns what the block becomes.
# Coordinate ascent assigns the target, Gibbs sampling draws from it.
Step = Callable[[str, Factor], Any]

# exp(digamma(shape)) underflows in float32 for shapes much below this.
MIN_FLOAT32_SHAPE = 0.05


class State(NamedTuple):
    """The block "taste" of `users` is the program's site "user_taste"; shared blocks have their sites' own names."""

    users: Blocks
    items: Blocks
    shared: Blocks

    @classmethod
    def of(cls, sites: Mapping[str, Any]) -> "State":
        state = cls({}, {}, {})
        for site, block in sites.items():
            side, _, name = site.partition("_")
            if side in ("user", "item") and name:
                state[side == "item"][name] = block
            else:
                state.shared[site] = block
        return state

    def sites(self) -> Blocks:
        users = {f"user_{name}": block for name, block in self.users.items()}
        return {**users, **{f"item_{name}": block for name, block in self.items.items()}, **self.shared}

    def map(self, function: Callable[[str, Any], Any]) -> "State":
        """Apply `function(site, block)` to every block."""
        prefixed = zip(("user_", "item_", ""), self, strict=True)
        return State(*({name: function(p + name, block) for name, block in part.items()} for p, part in prefixed))


# From a start and a number of sweeps of coordinate ascent, to the objective and the state after them.
Settle = Callable[[State, int], tuple[float, State]]
# What a search for a start is handed to make its short fits with: from updates and a table, to their `Settle`.
Trials = Callable[["Updates[Any]", Counts], Settle]


class Updates(ABC, Generic[M]):
    """A start, a sweep and an objective for one model. It runs no loop, and keeps only what is fixed about a table."""

    objective_name: ClassVar[str] = "elbo"
    sweeps: ClassVar[int] = 500  # the default limit
    tolerance: ClassVar[float] = 1e-5
    if_not_converged: ClassVar[str] = "More sweeps (--sweeps) may improve it."
    if_out_of_range: ClassVar[str] = (
        "A prior shape is too small or a count too large: try shapes of 0.01 or more, and dtype float64."
    )
    needs_search: ClassVar[bool] = False  # whether `best_start` finds a mode that a random start would miss
    visits_zeros: ClassVar[bool] = False  # whether a sweep costs time for every cell, not only the stored ones
    takes_tiles: ClassVar[bool] = False  # whether the stored pairs may come in any order, and not only row by row
    # Gamma sites that coordinate ascent may take past their targets. No other block's update may assume that it won't,
    # and a sweep may read only their mean and geometric mean.
    overshot_sites: ClassVar[tuple[str, ...]] = ()
    overshoot = 0.0  # by this share of each step, which the driver sets
    anneals: ClassVar[bool] = False  # whether a long fit begins with the warm-up of `drivers.annealing` on those sites

    def __init__(self, model: M, kernels: Kernels) -> None:
        self.model = model
        self.kernels = kernels

    @classmethod
    def precision(cls, model: M) -> DTypeLike:
        """The narrowest floats that this model's settings allow."""
        shapes = [value for name, value in vars(model).items() if name.endswith("_shape")]
        return np.float32 if min(shapes, default=1) >= MIN_FLOAT32_SHAPE else np.float64

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        return make_shards(counts, self.kernels.dtype, n_shards)

    def whole_table(self, counts: Counts) -> list[Shard]:
        """As `shards`, with the pairs in the order that is quickest for sweeps over all of them."""
        from zipfact.inference.kernels.tiles import tiled  # which loads Numba, and opening a fit must not

        if not (self.takes_tiles and isinstance(self.model, FactorModel)) or self.visits_zeros or self.kernels.traces:
            return self.shards(counts)
        (shard,), row_bytes = self.shards(counts), self.model.factors * self.kernels.dtype.itemsize
        return [replace(shard, by_user=tiled(shard.by_user, row_bytes), by_item=tiled(shard.by_item, row_bytes))]

    @abstractmethod
    def start(self, counts: Counts, rng: np.random.Generator) -> State: ...

    def best_start(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        """The start to use with no earlier fit, for a model that needs more than a random one."""
        return self.start(counts, rng)

    def from_earlier(self, state: State, restart: int, rng: np.random.Generator) -> State:
        """The start of this restart, numbered from 0, given the state of an earlier fit."""
        return state

    def minibatches(self, method: Any, state: State, rng: np.random.Generator) -> Any:
        """For updates that are not `TwoSided`: what svi runs, with the methods of `drivers.svi.Stochastic`."""
        raise InputError(f"svi needs updates that are TwoSided, and those of {self.model.name} are not.")

    def on_cluster(self, counts: Counts) -> Any:
        """For updates that are not `TwoSided`: a `CoordinateAscent` on the workers that hold these counts."""
        raise InputError(f"A cluster needs updates that are TwoSided, and those of {self.model.name} are not.")

    def at_optimum(self, shards: Sequence[Shard], state: State) -> bool:
        """A second opinion on a fit whose objective has stopped rising."""
        return True

    @abstractmethod
    def sweep(self, shards: Sequence[Shard], state: State, step: Step) -> State:
        """Pass every block through `step` once."""

    @abstractmethod
    def objective(self, shards: Sequence[Shard], state: State) -> Array:
        """The ELBO with the locals at their optimum. At a state of Points it is the log joint."""


class TwoSided(Updates[M]):
    """Updates that treat users and items alike: gather statistics over a row's pairs, then update the row.

    A sweep is locals, users, locals, items, shared. The locals are worked out afresh for each side, so they are
    never stored, and the same order is valid for coordinate ascent and for Gibbs sampling.
    """

    @abstractmethod
    def totals(self, side: Side, own: Blocks) -> Statistics:
        """What the other side needs summed over all of this side's rows."""

    @abstractmethod
    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        """Sums over the columns for each row of `side`; `totals` are the other side's. They add up over shards."""

    @abstractmethod
    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        """The new blocks of one side. It may remove from `statistics` what `pool` does not read."""

    def pool(self, statistics: Statistics, own: Blocks, shared: Blocks) -> Statistics:
        """What the blocks that belong to no user or item need, summed over these rows.

        The items give all of it. The users may give any part again, as a second estimate for stochastic inference.
        """
        return {}

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        return shared

    @abstractmethod
    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        """The objective's terms for the cells of these users."""

    @abstractmethod
    def divergence(self, side: Side, own: Blocks) -> Array:
        """KL from the prior, over one side's blocks."""

    def global_divergence(self, shared: Blocks) -> Array:
        return 0.0

    def prior(self, side: Side, *settings: str) -> Any:
        """This side's settings: for users, "shape" is the model's `user_shape`."""
        return tuple(getattr(self.model, f"{side}_{setting}") for setting in settings)

    def update_users(self, shard: Shard, state: State, step: Step) -> tuple[Blocks, Statistics]:
        """The new blocks of the shard's users, the only ones in `state`, and their share of the items' statistics."""
        users, items, shared = state
        statistics = self.gather("user", shard.by_user, users, items, self.totals("item", items), shared)
        users = self.update("user", statistics, users, shared, on_side("user", step))
        return users, self.gather("item", shard.by_item, items, users, self.totals("user", users), shared)

    def update_shared(self, statistics: Statistics, items: Blocks, shared: Blocks, step: Step) -> tuple[Blocks, Blocks]:
        items = self.update("item", statistics, items, shared, on_side("item", step))
        return items, self.update_globals(self.pool(statistics, items, shared), shared, step)

    def sweep(self, shards: Sequence[Shard], state: State, step: Step) -> State:
        results = [self.update_users(shard, self._part(state, shard, shards), step) for shard in shards]
        users, statistics = results[0]
        if len(shards) > 1:
            users = {name: block.prepared(self.kernels) for name, block in joined(*(r[0] for r in results)).items()}
            statistics = added(*(result[1] for result in results))
        return State(users, *self.update_shared(statistics, state.items, state.shared, step))

    def objective(self, shards: Sequence[Shard], state: State) -> Array:
        users = sum(self.user_terms(shard, self._part(state, shard, shards)) for shard in shards)
        return users + self.shared_terms(state.items, state.shared)

    def user_terms(self, shard: Shard, state: State) -> Array:
        """The objective's terms for the shard's users, the only ones in `state`, and for their cells."""
        state = state.map(lambda _, block: cooled(block))
        return self.log_likelihood(shard.by_user, *state) - self.divergence("user", state.users)

    def shared_terms(self, items: Blocks, shared: Blocks) -> Array:
        """The rest of the objective."""
        return -self.divergence("item", items) - self.global_divergence(shared)

    def _part(self, state: State, shard: Shard, shards: Sequence[Shard]) -> State:
        if len(shards) == 1:
            return state
        return state._replace(users=rows_of(state.users, shard.users, self.kernels))


class Condenser(ABC):
    """Keeps out of a model's files the arrays that follow from the rest, where they would outgrow the data."""

    @staticmethod
    @abstractmethod
    def condensed(model: Model, counts: Counts, posterior: Posterior) -> Posterior:
        """At the end of a fit, with such arrays set to what the rest implies."""

    @staticmethod
    @abstractmethod
    def shrink(fit: Fitted, arrays: dict[str, Array]) -> list[str]:
        """Replace some of a file's arrays by smaller ones, and name them for the manifest's "implied"."""

    @staticmethod
    @abstractmethod
    def restored(
        model: Model, counts: Counts, manifest: Mapping[str, Any], read: Callable[[str], Array]
    ) -> dict[str, Array]:
        """Those arrays again, exactly."""


def on_side(side: Side, step: Step) -> Step:
    return lambda name, target: step(f"{side}_{name}", target)


def rows_of(blocks: Mapping[str, Factor], rows: Array, kernels: Kernels) -> Blocks:
    return {name: block.take(rows).prepared(kernels) for name, block in blocks.items()}


def joined(*parts: Blocks) -> Blocks:
    """The users' blocks of successive shards, as one."""

    def stacked(*blocks: Factor) -> Factor:
        return type(blocks[0])(*map(np.concatenate, zip(*(block.parameters.values() for block in blocks), strict=True)))

    return {name: stacked(*(part[name] for part in parts)) for name in parts[0]}


def added(*parts: Statistics) -> Statistics:
    return {name: sum(part[name] for part in parts) for name in parts[0]}
