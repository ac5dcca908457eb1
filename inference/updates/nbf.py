"""NBF: HPF's updates on each count's tables, with the weight −E[log(1 − p_u)] on a user's rates.

Then p_u ← Beta(a + Σ_i r_ui, b + Σ_i E[θ_u·β_i]).
"""

from weakref import WeakKeyDictionary

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count
from zipfact.inference.kernels.table_counts import allocate_tables, log_rising_factorials
from zipfact.inference.posterior.families import Beta
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step
from zipfact.inference.updates.hpf import HPFUpdates
from zipfact.models.core.namespace import Array
from zipfact.models.nbf import NBF

_ROW_TOTALS: WeakKeyDictionary[Pairs, Array] = WeakKeyDictionary()


class NBFUpdates(HPFUpdates[NBF]):
    start_count = Count.ONE  # or one huge count would choose the optimum for all users

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        state = super().start(counts, rng)
        state.users["dispersion"] = Beta(np.full(counts.shape[0], 10.0), np.full(counts.shape[0], 10.0))
        return state

    def _weights(self, users: Blocks) -> Array:
        return self.kernels.cast(-users["dispersion"].log_complement)

    def totals(self, side: Side, own: Blocks) -> Statistics:
        return {"taste": self.kernels.column_totals(own["taste"].mean, self._weights(own) if side == "user" else None)}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        means = other["taste"].mean
        if side == "item" and pairs.unknown is not None:
            means = self._weights(other)[:, None] * means
        return {
            "allocated": allocate_tables(
                self.kernels, pairs, own["taste"].geometric_mean, other["taste"].geometric_mean
            ),
            "reach": self.kernels.sum_known(pairs, means, totals["taste"]),
            **({"total": _row_totals(pairs)} if side == "user" else {}),
        }

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        if side == "item":
            return super().update(side, statistics, own, shared, step)
        reach, model = statistics["reach"], self.model
        weighted = {"allocated": statistics.pop("allocated"), "reach": self._weights(own)[:, None] * reach}
        blocks = super().update(side, weighted, own, shared, step)
        shapes = np.einsum("...k,...k->...", blocks["taste"].mean, reach).astype(float)
        target = Beta(model.repeat_shape + statistics["total"], model.stop_shape + shapes)
        return {**blocks, "dispersion": step("dispersion", target)}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        kernels, weighted = self.kernels, self._weights(users)[:, None] * users["taste"].mean
        return (
            log_rising_factorials(kernels, pairs, users["taste"].geometric_mean, items["taste"].geometric_mean)
            - pairs.tally.log_factorials
            + _row_totals(pairs) @ users["dispersion"].log_mean
            - kernels.total_rate(pairs, weighted, items["taste"].mean)
        )

    def divergence(self, side: Side, own: Blocks) -> Array:
        if side == "item":
            return super().divergence(side, own)
        dispersion = own["dispersion"].divergence_from_beta(self.model.repeat_shape, self.model.stop_shape)
        return super().divergence(side, own) + dispersion


def _row_totals(pairs: Pairs) -> Array:
    if pairs not in _ROW_TOTALS:
        _ROW_TOTALS[pairs] = np.bincount(pairs.rows, pairs.values, pairs.n_rows)
    return _ROW_TOTALS[pairs]
