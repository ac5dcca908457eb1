"""A start for the regional model in which a taste means the same in every region.

Each region settles on its own order of the tastes, which coordinate ascent cannot undo. So a few tastes are fitted
first and brought into line, and then each is split, so that its parts inherit the agreement.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.drivers.ascent import settled
from zipfact.inference.factors import Gamma
from zipfact.inference.protocol import State, Updates
from zipfact.inference.updates.alignment import matched_orders
from zipfact.models.regional import Regional

_FIRST_FACTORS = 1000
_MOST_STARTS = 4
_ALIGNMENTS = 2
_SWEEPS = 60
_NOISE = 0.1
_GROW = 2


def searched_start(
    updates_of: Callable[[Regional], Updates[Any]], model: Regional, counts: Counts, rng: np.random.Generator
) -> State:
    """A state with every site but the neighbourhoods', which cost most and matter least to the search."""

    def with_factors(factors: int) -> Updates[Any]:
        assert model.user_rate is not None
        rate = model.user_rate * factors / model.factors
        return updates_of(replace(model, factors=factors, user_rate=rate, neighbourhoods=False))

    updates = with_factors(min(_FIRST_FACTORS, model.factors))
    starts = (_aligned_fit(updates, counts, updates.start(counts, rng)) for _ in range(_MOST_STARTS))
    state = max(starts, key=lambda result: result[0])[1]
    while updates.model.factors < model.factors:
        updates = with_factors(min(_GROW * updates.model.factors, model.factors))
        updates.start(counts, rng)
        state = _aligned_fit(updates, counts, _split(state, updates.model.factors, rng))[1]
    return state


def _aligned_fit(updates: Updates[Any], counts: Counts, start: State) -> tuple[float, State]:
    shards, region = updates.shards(counts), updates.model.layout(counts).region
    best = settled(updates, shards, start, _SWEEPS)
    for _ in range(_ALIGNMENTS):
        orders = matched_orders(counts.matrix, best[1].items["taste"].mean, region)
        if (orders == np.arange(orders.shape[1])).all():
            break
        if (tried := settled(updates, shards, _reordered(best[1], orders[region]), _SWEEPS))[0] <= best[0]:
            break
        best = tried
    return best


def _reordered(state: State, orders: Any) -> State:
    """Put each item's tastes in its order, shape (n_items, K). The users and the tags must learn theirs afresh."""

    def moved(site: str, block: Any) -> Any:
        if site == "item_taste":
            return block.map(lambda parameter: np.take_along_axis(parameter, orders, axis=1))
        return Gamma(np.ones_like(block.mean), 1 / block.mean.mean()) if site.endswith("_taste") else block

    return state.map(moved)


def _split(state: State, factors: int, rng: np.random.Generator) -> State:
    """Copy the busiest tastes, with noise, until there are `factors`. Users and tags divide theirs among the copies."""
    mass = state.users["taste"].mean.sum(axis=0) * state.items["taste"].mean.sum(axis=0)
    parent = np.resize(np.argsort(-mass), factors)

    def copied(site: str, block: Any) -> Any:
        if not site.endswith("_taste"):
            return block
        shape, rate = (parameter[:, parent] for parameter in block.parameters.values())
        rate = rate * (1 if site == "item_taste" else np.bincount(parent)[parent])
        return Gamma(shape, rate * (1 + _NOISE * rng.random(shape.shape)))

    return state.map(copied)
