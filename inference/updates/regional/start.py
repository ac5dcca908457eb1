"""A start for the regional model in which a latent factor means the same in every region.

Each region settles on its own order of the factors, which coordinate ascent cannot undo; only a jump can.
"""

import math
from typing import Any

import numpy as np

from zipfact.counts.blocks import at_hand
from zipfact.counts.table import Counts, Positions
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.protocol import State, Trials, Updates
from zipfact.inference.updates.regional.alignment import matched_orders
from zipfact.inference.updates.spectral import MIN_PAIRS, spectral_start
from zipfact.models.regional.model import Regional

_MAX_STARTS = 8
_PAIRS_FOR_ALL_STARTS = 100_000
_PAIRS_FOR_ONE_PROCESS = 1_000_000  # up to here a sweep takes less time than a cluster takes to arrange one
_ALIGNMENTS = 2
_SWEEPS = 80


def searched_start(updates: Updates[Regional], counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
    """The best of some random starts, fewer on a large table, each fitted and then aligned while the ELBO rises."""
    if counts.nonzeros <= _PAIRS_FOR_ONE_PROCESS:
        counts = at_hand(counts)
    settle, region = trials(updates, counts), updates.model.layout(counts).regions.of_item
    # Over-relaxation and a spectral start each get as far in half the sweeps.
    sweeps = math.ceil(_SWEEPS / (2 if updates.overshoot else 1) / (2 if counts.nonzeros >= MIN_PAIRS else 1))

    def one_start() -> tuple[float, State]:
        best = settle(spectral_start(updates, counts, rng, trials), sweeps)
        for _ in range(_ALIGNMENTS):
            orders = matched_orders(counts.matrix, np.asarray(best[1].items["taste"].mean), region)
            if (orders == np.arange(orders.shape[1])).all():
                break
            if (tried := settle(_reordered(best[1], orders[region]), sweeps))[0] <= best[0]:
                break
            best = tried
        return best

    starts = np.clip(_PAIRS_FOR_ALL_STARTS // (counts.nonzeros + 1), 1, _MAX_STARTS)
    return max((one_start() for _ in range(starts)), key=lambda result: result[0])[1]


def _reordered(state: State, orders: Positions) -> State:
    """Put each item's factors in its order, shape (n_items, K). The users and the tags must learn theirs afresh."""

    def moved(site: str, block: Any) -> Any:
        if site == "item_taste":
            return block.map(lambda parameter: np.take_along_axis(parameter, orders, axis=1))
        return Gamma(np.ones_like(block.mean), 1 / block.mean.mean()) if site.endswith("_taste") else block

    return state.map(moved)
