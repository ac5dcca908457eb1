"""AMP-ZIPF: the plug-in of ZIPF that learns communities, and its start from regions."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike
from scipy import sparse

from zipfact.counts.table import Counts, Positions
from zipfact.inference.kernels.communities import Nodes, community_sums
from zipfact.inference.kernels.community_draws import drawn_sums
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.posterior.families import Dirichlet, Factor, Gamma, Normal, Point
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, Trials
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.inference.updates.regional.updates import RegionalUpdates
from zipfact.inference.updates.zipf import PlugIn, ZIPFUpdates, register_exposure
from zipfact.models import AMPZIPF, BPF, Regional
from zipfact.models.amp_zipf import Communities
from zipfact.models.core.namespace import Array
from zipfact.models.regional.model import PLAIN
from zipfact.models.regional.places import has
from zipfact.models.regional.regions import item_regions

_START_SD = 0.1
_NO_SD = 1e-9  # not 0, which the bound's curvature would divide by at a logit of 0
_EXPOSURE_SHAPE = 0.1
_MIN_TRADE = 2  # of exposure for rate. The sweeps make a smaller one as quickly
_FINDER_STARTS = 4
_TRIAL_SWEEPS = 80
_RIVAL_FALLS = (1, 1, 1, 1, 1, 1, 3, 30)  # for each random start, how many times as strong a factor is as the next
_MAX_CELLS_FOR_RIVALS = 20_000


class CommunityUpdates(PlugIn[Communities]):
    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        exposure = self.exposure

        def one_side(n_rows: int) -> Blocks:
            propensity = Normal(np.full(n_rows, float(exposure.propensity[0])), _START_SD)
            return {"community": Dirichlet(1 + rng.random((n_rows, exposure.size))), "propensity": propensity}

        strength = Normal(np.full(exposure.size, float(exposure.strength[0])), _START_SD)
        return State(one_side(counts.shape[0]), one_side(counts.shape[1]), {"community_strength": strength})

    def _moments(self, block: Normal | Point) -> tuple[Array, Array]:
        """The bound on softplus is tight without variance, so at Points the ELBO is the log joint."""
        sd = _NO_SD if isinstance(block, Point) else block.scale
        return block.mean, self.kernels.xp.zeros(np.shape(block.mean)) + sd**2

    def _given(self, own: Blocks, other: Blocks, shared: Blocks) -> tuple[Nodes, Nodes, Array, Array]:
        """Both sides, and the mean and the variance of ψ by class."""
        mine, theirs = (
            Nodes(side["taste"].mean, side["community"].geometric_mean, *self._moments(side["propensity"]))
            for side in (own, other)
        )
        mean, variance = (self.kernels.xp.append(0.0, part) for part in self._moments(shared["community_strength"]))
        return mine, theirs, mean, variance

    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, shared: Blocks) -> Statistics:
        given = self._given(own, other, shared)
        if isinstance(self.kernels, DrawingKernels):
            return drawn_sums(self.kernels, pairs, *given[:3])._asdict()
        return community_sums(self.kernels, pairs, *given)._asdict()

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        curvature = statistics["curvature"]
        pull = statistics["pull"].sum(axis=1) - curvature[:, 1:] @ shared["community_strength"].mean
        return {
            "community": step("community", Dirichlet(self.exposure.concentration + statistics["picks"])),
            "propensity": step("propensity", _posterior(self.exposure.propensity, pull, curvature.sum(axis=1))),
        }

    def pool(self, statistics: Statistics, own: Blocks) -> Statistics:
        curvature = statistics["curvature"][:, 1:]
        pull = statistics["pull"][:, 1:].sum(axis=0) - own["propensity"].mean @ curvature
        return {"pull": pull, "curvature": curvature.sum(axis=0)}

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        return {"community_strength": step("community_strength", _posterior(self.exposure.strength, **pooled))}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        return community_sums(self.kernels, pairs, *self._given(users, items, shared)).log_normaliser.sum()

    def divergence(self, side: Side | None, blocks: Blocks) -> Array:
        if side is None:
            return blocks["community_strength"].divergence_from_normal(*self.exposure.strength)
        membership = blocks["community"].divergence_from_dirichlet(self.exposure.concentration)
        return membership + blocks["propensity"].divergence_from_normal(*self.exposure.propensity)


def _posterior(prior: tuple[float, float], pull: Array, curvature: Array) -> Normal:
    mean, sd = prior
    return Normal.from_natural(mean / sd**2 + pull, 1 / sd**2 + curvature)


register_exposure(Communities, CommunityUpdates)


def _uneven(state: State, fall: float) -> State:
    """Factors that start alike share out a table of lower rank between them, and ascent cannot merge them again."""
    taste = state.users["taste"]
    strengths = np.maximum(float(fall) ** -np.arange(taste.shape.shape[1]), 1e-3)
    state.users["taste"] = Gamma(taste.shape, taste.rate * strengths.mean() / strengths)
    return state


class AMPZIPFUpdates(ZIPFUpdates[AMPZIPF]):
    needs_search: ClassVar[bool] = True

    @classmethod
    def precision(cls, model: AMPZIPF) -> DTypeLike:
        return np.float64

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        return super().update(side, statistics, own, shared, self._overshooting(own, step))

    def update_globals(self, pooled: Statistics, shared: Blocks, step: Step) -> Blocks:
        return super().update_globals(pooled, shared, self._overshooting(shared, step))

    def _overshooting(self, before: Blocks, step: Step) -> Step:
        """Take the logits past their targets too. The ELBO is quadratic in each, so it still rises.

        Their steps are short, since at a logit far from 0 the bound is many times as curved as softplus.
        """

        def overshot(name: str, target: Factor) -> Any:
            if self.overshoot and isinstance(target, Normal):
                target = Normal(target.mean + self.overshoot * (target.mean - before[name].mean), target.scale)
            return step(name, target)

        return overshot

    def best_start(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        """A small table without regions may have no geography to find, so there random starts compete too."""
        start = self._start_from_regions(counts, rng, trials)
        if has(counts, "region") or counts.known_cells > _MAX_CELLS_FOR_RIVALS:
            return start
        settle = trials(self, counts)
        starts = [start, *(_uneven(self.start(counts, rng), fall) for fall in _RIVAL_FALLS)]
        return max((settle(one, _TRIAL_SWEEPS) for one in starts), key=lambda result: result[0])[1]

    def _start_from_regions(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> State:
        """Communities from the regions, θ and β from an aligned regional fit. A random start keeps geography in θ."""
        exposure, (n_users, n_items) = self.model.plug_in, counts.shape
        if not has(counts, "region"):
            found = pd.DataFrame({"region": self._find_regions(counts, rng, trials).astype(str)}, index=counts.items)
            counts = replace(counts, item_attributes=found)
        region, names = item_regions(counts)
        settings = {name: getattr(self.model, name) for name in vars(BPF())}
        model = Regional(
            **settings, **PLAIN, exposure_shape=_EXPOSURE_SHAPE, exposure_rate=_EXPOSURE_SHAPE * len(names)
        )
        regional = RegionalUpdates(model, self.kernels).best_start(counts, rng, trials)

        visits = (counts.matrix @ sparse.eye_array(len(names), format="csr")[region]).toarray()
        shares = (visits + 1e-9) / (visits + 1e-9).sum(axis=1, keepdims=True)
        # With more regions than communities, the smallest share the last one.
        ranks = np.argsort(np.argsort(-visits.sum(axis=0), kind="stable"))
        community = np.arange(len(names)) if len(names) <= exposure.size else np.minimum(ranks, exposure.size - 1)
        membership = np.eye(exposure.size)[community]

        state, taste = self.start(counts, rng), regional.users["taste"]
        at_home = (shares * regional.users["exposure"].mean).sum(axis=1, keepdims=True)
        state.users["taste"] = Gamma(taste.shape, taste.rate / at_home)
        state.items["taste"] = regional.items["taste"]
        state.users["community"] = Dirichlet(exposure.concentration + n_items * shares @ membership)
        state.items["community"] = Dirichlet(exposure.concentration + n_users * membership[region])
        scale = self._understatement(counts, state)
        return self._less_exposed(state, scale) if scale >= _MIN_TRADE else state

    def _understatement(self, counts: Counts, state: State) -> float:
        """How many times as high the rates must be to explain the positive counts, given that they are positive."""
        from scipy.optimize import brentq

        pairs = Pairs.of(counts.matrix, float)
        tastes = (np.asarray(side["taste"].mean) for side in (state.users, state.items))
        kernels, is_positive = CompiledKernels(float), pairs.values > 0
        rates, total = kernels.rates(pairs, *tastes)[is_positive], pairs.values.sum()

        def excess(scale: float) -> float:
            return float(kernels.positive_counts(scale * rates).sum() - total)

        return float(brentq(excess, 1, 2 * total / rates.sum())) if excess(1) < 0 else 1.0

    def _less_exposed(self, state: State, scale: float) -> State:
        """Trade exposure for rate, which keeps the expected counts.

        The regional fit takes every zero at home as exposed. Sweeps undo that only slowly, since at a low rate a zero
        says next to nothing of its exposure.
        """
        exposure, taste = self.model.plug_in, state.users["taste"]
        logits = 2 * exposure.propensity[0] + np.array([0, exposure.strength[0]])
        apart, together = logits - np.logaddexp(np.log(scale), logits + np.log(scale - 1))
        state.users["taste"] = Gamma(taste.shape, taste.rate / scale)
        for side in (state.users, state.items):
            side["propensity"] = Normal(np.full_like(side["propensity"].mean, apart / 2), _START_SD)
        state.shared["community_strength"] = Normal(np.full(exposure.size, together - apart), _START_SD)
        return state

    def _find_regions(self, counts: Counts, rng: np.random.Generator, trials: Trials) -> Positions:
        """BPF spends its factors on geography, so with one factor for each community it finds the regions."""
        finder = BPFUpdates(BPF(factors=self.model.plug_in.size, user_rate=0.3), self.kernels)
        settle = trials(finder, counts)
        fits = (settle(finder.start(counts, rng), _TRIAL_SWEEPS) for _ in range(_FINDER_STARTS))
        best = max(fits, key=lambda result: result[0])[1]
        return np.asarray((best.items["taste"].mean * best.users["taste"].mean.sum(axis=0)).argmax(axis=1))
