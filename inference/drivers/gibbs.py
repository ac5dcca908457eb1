"""Gibbs sampling: a block's target, at drawn values in place of expectations, is its complete conditional."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from zipfact.errors import InputError
from zipfact.inference.drivers.chains import LOG_JOINT, ChainDriver, Link
from zipfact.inference.drivers.records import Position
from zipfact.inference.drivers.steps import drawing
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.limits import draws_that_fit, require_finite
from zipfact.inference.methods import Gibbs
from zipfact.inference.protocol import Blocks, State
from zipfact.models.core.namespace import Array


class GibbsDriver(ChainDriver[Gibbs]):
    def begin(self, position: Position) -> None:
        context = self.context
        assert context.updates
        updates = context.updates(context.model, DrawingKernels(np.random.default_rng(context.seed)))
        self._shards = updates.whole_table(context.counts)
        if any((shard.by_user.values % 1).any() for shard in self._shards):
            raise InputError(
                "Gibbs sampling splits whole counts, and this table has fractions. Round them, or use cavi."
            )
        super().begin(position)

    def storage(self, draws: int) -> dict[str, Array]:
        model, counts, chains = self.context.model, self.context.counts, self.method.chains
        kept = (chains, draws_that_fit(model, counts, draws, chains))
        sites = {site: np.empty((*kept, *shape), np.float32) for site, shape in model.site_shapes(counts).items()}
        return {**sites, LOG_JOINT: np.empty(kept)}

    def chain(self, rng: np.random.Generator, position: Position) -> Iterator[Link]:
        assert self.context.updates
        model, kernels = self.context.model, DrawingKernels(rng, self.context.pool)
        updates, step = self.context.updates(model, kernels), drawing(kernels)

        def sites(state: State) -> Blocks:
            return {site: block for site, block in state.sites().items() if site in model.sites}

        def draw(state: State) -> dict[str, Array]:
            require_finite(log_joint := updates.objective(self._shards, state), self.remedy)
            return {**{site: point.value for site, point in sites(state).items()}, LOG_JOINT: log_joint}

        def here(state: State) -> Position:
            return Position(sites=sites(state), streams={"chain": rng.bit_generator.state})

        state = self.first_state(updates, rng, position)
        if position.sweep:
            position.rewind(rng, "chain")
        state = state.map(step)  # which leaves a Point as it is
        while True:
            state = updates.sweep(self._shards, state, step)
            yield Link(partial(draw, state), partial(here, state))
