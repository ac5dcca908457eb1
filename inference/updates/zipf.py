"""ZIPF: BPF's updates with each cell weighted by s_ui = q(exposed), and a plug-in that learns exposure from s."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.kernels.all_pairs import LogExposure, exposed_sums, exposure_terms
from zipfact.inference.kernels.pairs import Pairs, Shard
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Beta
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.models.core.cells import Cells
from zipfact.models.core.namespace import Array
from zipfact.models.zipf import BetaExposure, ExposedFactors, Exposure

E = TypeVar("E", bound=Exposure)
M = TypeVar("M", bound=ExposedFactors)


class PlugIn(ABC, Generic[E]):
    """The updates of an exposure model. The methods mean what those of `TwoSided` do, for its own blocks."""

    def __init__(self, exposure: E, kernels: Kernels) -> None:
        self.exposure = exposure
        self.kernels = kernels

    @abstractmethod
    def start(self, counts: Counts, rng: np.random.Generator) -> State: ...

    @abstractmethod
    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, shared: Blocks) -> Statistics:
        """Its own statistics, and "reach": Σ s E[the column's factors], shape (n_rows, K)."""

    @abstractmethod
    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks: ...

    def pool(self, statistics: Statistics, own: Blocks) -> Statistics:
        return {}

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        return shared

    @abstractmethod
    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> float:
        """All of the cells' terms but A(r)."""

    @abstractmethod
    def divergence(self, side: Side | None, blocks: Blocks) -> float:
        """KL from the prior, over the blocks of one side or, for None, the shared ones."""


class ExposureUpdates(PlugIn[E]):
    """A plug-in with no locals of its own. It supplies `start`, `log_exposure`, `update` and `divergence`.

    `update` finds in the statistics "exposed" and "hidden": each row's Σ s and Σ (1 − s), times `features`.
    """

    @abstractmethod
    def log_exposure(self, sites: Blocks, cells: Cells) -> tuple[Array, Array]:
        """E[log p] and E[log(1 − p)], or lower bounds, in shapes that broadcast to the cells'. Factors go by site."""

    def features(self, side: Side, other: Blocks) -> Array:
        """What the sums for `side` weight each row of the other side by, shape (n_other, F)."""
        return np.ones((len(other["taste"].mean), 1))

    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, shared: Blocks) -> Statistics:
        mine, theirs = own["taste"].mean, other["taste"].mean
        features = self.kernels.cast(np.hstack([theirs, self.features(side, other)]))
        logs = self._by_rows(side, own, other, shared)
        exposed, hidden = exposed_sums(self.kernels, pairs, mine, theirs, logs, features)
        n_factors = mine.shape[1]
        counted = {"exposed": exposed[:, n_factors:].astype(float), "hidden": hidden[:, n_factors:].astype(float)}
        return {"reach": exposed[:, :n_factors], **counted}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> float:
        logs = self._by_rows("user", users, items, shared)
        return exposure_terms(self.kernels, pairs, users["taste"].mean, items["taste"].mean, logs)

    def _by_rows(self, side: Side, own: Blocks, other: Blocks, shared: Blocks) -> LogExposure:
        if side == "user":
            return lambda cells: self.log_exposure(State(own, other, shared).sites(), cells)

        def transposed(cells: Cells) -> tuple[Array, Array]:
            swapped = type(cells)(cells.items, cells.users)
            yes, no = self.log_exposure(State(other, own, shared).sites(), swapped)
            return swapped.everywhere(yes).T, swapped.everywhere(no).T

        return transposed


class BetaExposureUpdates(ExposureUpdates[BetaExposure]):
    """q(p) = Beta(prior + Σ s, prior + Σ (1 − s)), over the cells that share p."""

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        state, sharing = State({}, {}, {}), self.exposure.sharing
        part = ("user", "item", "constant").index(sharing)
        state[part]["exposure"] = self._target(*np.zeros((2, *counts.shape[part : part + 1])))
        return state

    def _target(self, exposed: Array, hidden: Array) -> Beta:
        return Beta(self.exposure.exposed_shape + exposed, self.exposure.hidden_shape + hidden)

    def log_exposure(self, sites: Blocks, cells: Cells) -> tuple[Array, Array]:
        block, spread = sites[self.exposure.site], self.exposure.spread
        return spread(block.log_mean, cells), spread(block.log_complement, cells)

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        if side != self.exposure.sharing:
            return {}
        return {"exposure": step("exposure", self._target(statistics["exposed"][:, 0], statistics["hidden"][:, 0]))}

    def pool(self, statistics: Statistics, own: Blocks) -> Statistics:
        return {name: statistics[name].sum() for name in ("exposed", "hidden")}

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        return {name: step(name, self._target(**pooled)) for name in shared}

    def divergence(self, side: Side | None, blocks: Blocks) -> float:
        if "exposure" not in blocks:
            return 0.0
        return float(blocks["exposure"].divergence_from_beta(self.exposure.exposed_shape, self.exposure.hidden_shape))


_PLUG_INS: dict[type[Exposure], type[PlugIn[Any]]] = {BetaExposure: BetaExposureUpdates}


def register_exposure(exposure: type[Exposure], updates: type[PlugIn[Any]]) -> None:
    """Give an exposure model of your own the closed-form methods."""
    _PLUG_INS[exposure] = updates


class ZIPFUpdates(BPFUpdates[M]):
    visits_zeros: ClassVar[bool] = True
    sweeps: ClassVar[int] = 200  # since each visits every cell

    def __init__(self, model: M, kernels: Kernels) -> None:
        super().__init__(model, kernels)
        if type(model.plug_in) not in _PLUG_INS:
            raise InputError(
                f"{type(model.plug_in).__name__} has no closed-form updates. "
                "Use a generic method, or give it some with zipfact.experimental.register_exposure."
            )
        self.plug_in = _PLUG_INS[type(model.plug_in)](model.plug_in, kernels)

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        # A rating of zero is no more proof of exposure than any other zero.
        positive = counts.matrix.copy()
        positive.eliminate_zeros()
        return super().shards(replace(counts, matrix=positive), n_shards)

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        # At rates far above the data's, every zero would at once be put down to exposure.
        scale = np.sqrt(max(counts.total, 1) / max(counts.known_cells, 1) / self.model.factors)
        tastes = super().start(counts, rng).map(lambda _, block: replace(block, rate=block.rate / scale))
        return State(*(ours | theirs for ours, theirs in zip(tastes, self.plug_in.start(counts, rng), strict=True)))

    def totals(self, side: Side, own: Blocks) -> Statistics:
        return {}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        allocated = self.kernels.allocate(pairs, own["taste"].geometric_mean, other["taste"].geometric_mean)
        return {"allocated": allocated, **self.plug_in.gather(side, pairs, own, other, shared)}

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        tastes = super().update(side, statistics, own, shared, step)
        return tastes | self.plug_in.update(side, statistics, own, shared, step)

    def pool(self, statistics: Statistics, own: Blocks, shared: Blocks) -> Statistics:
        return self.plug_in.pool(statistics, own)

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        return self.plug_in.update_globals(pooled, shared, step)

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        stored = self.kernels.count_terms(pairs, users["taste"].geometric_mean, items["taste"].geometric_mean)
        return stored + self.plug_in.log_likelihood(pairs, users, items, shared)

    def divergence(self, side: Side, own: Blocks) -> Array:
        return super().divergence(side, own) + self.plug_in.divergence(side, own)

    def global_divergence(self, shared: Blocks) -> Array:
        return self.plug_in.divergence(None, shared)
