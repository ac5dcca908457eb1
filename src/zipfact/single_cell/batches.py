"""HPF with a multiplier for each gene in each batch, and its updates.

The multiplier is the same for every factor, so counts are split over the factors just as in HPF.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing
from zipfact.inference.fit import Fit
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.posterior.families import Factor, Gamma, Point
from zipfact.inference.posterior.kinds import Factorised
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step
from zipfact.inference.registry import register
from zipfact.inference.updates.hpf import HPFUpdates
from zipfact.models.core.cells import Cells, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.likelihoods import count_terms, generate_counts, rates_at
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import Poisson
from zipfact.models.hpf import HPF

_PROJECTING_SWEEPS = 100


@dataclass(frozen=True, kw_only=True)
class BatchHPF(HPF):
    """r_ui ~ Poisson(γ_ib θ_u·β_i), where b is the user's attribute "batch". Give it to `load` to open such a fit.

    Attributes:
        batches: by default those of the data.
        batch_shape: γ ~ Gamma(batch_shape, batch_shape), whose mean is 1.
    """

    name: ClassVar[str] = "batch-hpf"

    batches: Sequence[str] | None = None
    batch_shape: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("batch_shape")
        object.__setattr__(self, "batches", None if self.batches is None else tuple(self.batches))

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {**super().sites, "item_batch": ("item", "batch")}

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return {**super().axes(counts), "batch": pd.Index(self.batches or sorted(set(_labels(counts))), dtype=object)}

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        known, labels = self.axes(counts)["batch"], _labels(counts)
        if (codes := known.get_indexer(labels)).min() < 0:
            raise InputError(f"The fit has no batch {listing(labels[codes < 0].unique())}. Use single_cell.project.")
        return {"user_batch": codes}

    def blank_table(self, users: int, items: int) -> Counts:
        blank = super().blank_table(users, items)
        return replace(blank, user_attributes=blank.user_attributes.assign(batch=np.resize(["a", "b"], users)))

    def for_counts(self, counts: Counts) -> Self:
        if counts.unknown.nnz:
            raise InputError(f"{self.name} takes no unknown cells. Hold out a share of each count instead.")
        return super().for_counts(counts)._filled(batches=self.axes(counts)["batch"].tolist())

    def declare(self, ppl: Namespace, data: Data) -> None:
        shapes, batch, tastes = self.site_shapes(data.counts), self.inputs(data.counts)["user_batch"], []
        for side in ("user", "item"):
            shape, rate_shape, rate_mean = (getattr(self, f"{side}_{x}") for x in ("shape", "rate_shape", "rate_mean"))
            rate = ppl.gamma(f"{side}_rate", rate_shape, rate_shape / rate_mean, shapes[f"{side}_rate"])
            tastes.append(ppl.gamma(f"{side}_taste", shape, rate[:, None], shapes[f"{side}_taste"]))
        users, items = tastes
        effect = ppl.gamma("item_batch", self.batch_shape, self.batch_shape, shapes["item_batch"])
        n_batches = shapes["item_batch"][1]
        if not data.wants_likelihood:
            generate_counts(ppl, data, users, items, ppl.take(effect.T, batch))
            return
        rates = ppl.take(effect.reshape(-1), data.stored.columns * n_batches + batch[data.stored.rows])
        total = (effect * (items @ ppl.sum_groups(users, batch, n_batches).T)).sum()
        ppl.factor("counts", count_terms(ppl, data.values, rates * rates_at(ppl, data.stored, users, items)) - total)

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        effect = sites["item_batch"]
        return Poisson(self.taste_at(sites, cells) * effect[cells.items, cells.of_users(sites["user_batch"])])


def _labels(counts: Counts) -> pd.Series:
    if "batch" not in counts.user_attributes:
        raise InputError("BatchHPF needs each user's batch. Use zipfact.single_cell.fit and project, with batch=.")
    return counts.user_attributes["batch"]


class BatchUpdates(HPFUpdates[BatchHPF]):
    """γ_ib ← Gamma(s + the gene's counts in the batch, s + β_i·Σ θ_u). Users have the fixed block "batch"."""

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        state, shape = super().start(counts, rng), self.model.batch_shape
        state.users["batch"] = Point(self.model.inputs(counts)["user_batch"])
        state.items["batch"] = Gamma(np.full(self.model.site_shapes(counts)["item_batch"], shape), shape)
        return state

    def totals(self, side: Side, own: Blocks) -> Statistics:
        """Shape (n_batches, K)."""
        if side == "item":
            return {"taste": self.kernels.wide(own["batch"].mean).T @ own["taste"].mean}
        return {"taste": self.kernels.sum_groups(own["taste"].mean, own["batch"].value, len(self.model.batches or ()))}

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        allocated = self.kernels.allocate(pairs, own["taste"].geometric_mean, other["taste"].geometric_mean)
        by_batch = self.kernels.cast(totals["taste"])
        if side == "user":
            return {"allocated": allocated, "reach": by_batch[own["batch"].value]}
        batch = other["batch"].value.astype(np.int32)[pairs.columns]
        counts = self.kernels.sum_by_group(pairs, pairs.values, batch, len(by_batch))
        return {"allocated": allocated, "counts": counts, "demand": by_batch}

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        batch, shape = own["batch"], self.model.batch_shape
        if side == "item":
            batch = step(
                "batch", Gamma(shape + statistics["counts"], shape + own["taste"].mean @ statistics["demand"].T)
            )
            statistics["reach"] = batch.mean @ statistics["demand"]
        return super().update(side, statistics, own, shared, step) | {"batch": batch}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        kernels, logs = self.kernels, items["batch"].log_mean[pairs.columns, users["batch"].value[pairs.rows]]
        stored = kernels.count_terms(pairs, users["taste"].geometric_mean, items["taste"].geometric_mean)
        total = (self.totals("user", users)["taste"] * self.totals("item", items)["taste"]).sum()
        return stored + (pairs.values * logs).sum(dtype=float) - total

    def divergence(self, side: Side, own: Blocks) -> Array:
        prior = [self.model.batch_shape] * 2
        of_batches = own["batch"].divergence_from_gamma(self.kernels, *prior) if side == "item" else 0.0
        return super().divergence(side, own) + of_batches


register(BatchHPF, cavi=BatchUpdates)


def with_batches(fit: Fit, new: Counts, pool: Executor | None) -> Fit:
    """The fit with a γ for each batch of `new` that it lacks, learnt from those cells while the factors are held."""
    model, posterior = fit.model, fit.posterior
    assert isinstance(model, BatchHPF)
    assert isinstance(posterior, Factorised)
    known = list(model.batches or ())
    if not (unseen := sorted(set(_labels(new)) - {*known})):
        return fit
    model = replace(model, batches=known + unseen)
    updates = BatchUpdates(model, CompiledKernels(BatchUpdates.precision(model), pool))
    held = {site: posterior.factors[site].prepared(updates.kernels) for site in ("item_taste", "item_rate")}

    def step(site: str, target: Factor) -> Factor:
        return held.get(site) or target.prepared(updates.kernels)

    state, shards = updates.start(new, np.random.default_rng(0)).map(step), updates.whole_table(new)
    for _ in range(_PROJECTING_SWEEPS):
        state = updates.sweep(shards, state, step)
    both = zip(
        posterior.factors["item_batch"].parameters.values(), state.items["batch"].parameters.values(), strict=True
    )
    effect = Gamma(*(np.hstack([old, found[:, len(known) :]]) for old, found in both))
    return replace(fit, model=model, posterior=Factorised({**posterior.factors, "item_batch": effect}))
