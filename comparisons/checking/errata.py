"""The misprints of Simchowitz's "Zero-Inflated Poisson Factorization for Recommendation Systems", as wrong updates.

Each is a subclass of the real updates with that one mistake. The paper bounds AMP-ZIPF's ELBO in another way than
we do, so its equations 41 to 46 are planted as their counterparts in our bound.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from zipfact.comparisons.checking.models import examine
from zipfact.comparisons.checking.results import Check
from zipfact.errors import InputError, listing
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.posterior.families import Factor, Gamma, Normal, Point
from zipfact.inference.protocol import Blocks, Side, Statistics, Step, Updates
from zipfact.inference.updates.amp_zipf import AMPZIPFUpdates
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.inference.updates.gr_zipf import GRZIPFUpdates
from zipfact.inference.updates.zip import ZIPMaximumLikelihood
from zipfact.inference.updates.zipf import ZIPFUpdates
from zipfact.models.core.base import Model
from zipfact.models.core.namespace import Array


def _dense(pairs: Pairs) -> Array:
    table = np.zeros((pairs.n_rows, pairs.n_columns))
    table[pairs.rows, pairs.columns] = pairs.values
    return table


class _NoGateTerm(ZIPMaximumLikelihood):
    def _update(self, structural: float, exposed: float, total: float, step: Step) -> Blocks:
        return {**super()._update(structural, exposed, total, step), "gate": step("gate", Point(1.0))}


class _UsersPriorForItems(BPFUpdates[Any]):
    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        return super().update("user", statistics, own, shared, step)


class _SumOverItems(BPFUpdates[Any]):
    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        if side == "item":
            allocated = statistics["allocated"]
            statistics = {**statistics, "allocated": np.tile(allocated.sum(axis=0), (len(allocated), 1))}
        return super().update(side, statistics, own, shared, step)


class _NoLogarithm(BPFUpdates[Any]):
    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, *rest: Any) -> Statistics:
        shares = softmax(own["taste"].geometric_mean[:, None] * other["taste"].geometric_mean, axis=-1)
        allocated = np.einsum("rc,rck->rk", _dense(pairs), shares)
        return {**super().gather(side, pairs, own, other, *rest), "allocated": allocated}


class _RateAdded(ZIPFUpdates[Any]):
    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, *rest: Any) -> Statistics:
        wrong = self.plug_in.gather(side, pairs, {**own, "taste": Point(-own["taste"].mean)}, other, rest[-1])
        return {**super().gather(side, pairs, own, other, *rest), **wrong}


class _MembershipsInTheBound(AMPZIPFUpdates):
    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        def swapped(blocks: Blocks) -> Blocks:
            return {**blocks, "propensity": Normal(blocks["community"].concentration[:, 0], blocks["propensity"].sd)}

        return super().log_likelihood(pairs, swapped(users), swapped(items), shared)


class _Picks(AMPZIPFUpdates):
    """The memberships' statistics in dense form, with a place for each of two mistakes."""

    counts_lone_picks = True
    averages_the_strength = False

    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, *rest: Any) -> Statistics:
        strength, spread = (np.append(0, part) for part in rest[-1]["community_strength"].parameters.values())
        mine, theirs = own["propensity"], other["propensity"]
        mean = np.add.outer(mine.mean, theirs.mean)[..., None] + strength
        root = np.sqrt(mean**2 + np.add.outer(mine.variance, theirs.variance)[..., None] + spread**2)
        zero, rate = (_dense(pairs) == 0)[..., None], (own["taste"].mean @ other["taste"].mean.T)[..., None]
        evidence = np.exp((root - mean) / 2 - np.logaddexp(0, root)) * (zero + np.exp(mean - rate))
        if self.averages_the_strength:
            exposed = np.where(zero, expit(mean - rate), 1)
            evidence *= (exposed * np.exp(strength) + 1 - exposed) / np.exp(exposed * strength)
        rows, columns = own["community"].geometric_mean[:, None], other["community"].geometric_mean
        together = rows * columns * evidence[..., 1:]
        alone = rows * (columns.sum(axis=1, keepdims=True) - columns) * evidence[..., :1]
        picks = (together + self.counts_lone_picks * alone) / (together + alone).sum(axis=-1, keepdims=True)
        if pairs.unknown is not None:
            picks[pairs.unknown.rows, pairs.unknown.columns] = 0
        return {**super().gather(side, pairs, own, other, *rest), "picks": picks.sum(axis=1)}


class _DiagonalOnly(_Picks):
    counts_lone_picks = False


class _MeanOfTheExponential(_Picks):
    averages_the_strength = True


class _UsersPropensityForItems(AMPZIPFUpdates):
    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, *rest: Any) -> Statistics:
        statistics = super().gather(side, pairs, own, other, *rest)
        if side == "item":
            mistake = own["propensity"].mean - other["propensity"].mean.mean()
            statistics["pull"][:, 0] += mistake / self.model.propensity_sd**2
        return statistics


class _StrengthsVariance(AMPZIPFUpdates):
    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, *rest: Any) -> Statistics:
        sd = np.mean(rest[-1]["community_strength"].sd)
        own, other = ({**blocks, "propensity": Normal(blocks["propensity"].mean, sd)} for blocks in (own, other))
        return super().gather(side, pairs, own, other, *rest)


class _WeightOfTheStoredPairs(AMPZIPFUpdates):
    def gather(self, side: Side, pairs: Pairs, *rest: Any) -> Statistics:
        if (zeros := pairs.zeros) is not None:
            pairs = replace(pairs, zeros=replace(zeros, values=(pairs.degrees / zeros.degrees)[zeros.rows]))
        return super().gather(side, pairs, *rest)


class _WeightsMisplaced(GRZIPFUpdates):
    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, *rest: Any) -> Statistics:
        statistics, taste = super().gather(side, pairs, own, other, *rest), other["taste"].mean
        if side == "user":
            printed = taste.sum(axis=0) + self.kernels.sum_over(pairs, other["weight"].mean[:, None] * taste)
            right = statistics["reach"][..., : self.model.factors]
            statistics["stored_reach"] = own["weight"].mean[:, None] * (printed - right)
        return statistics


class _CommunitiesFirst(GRZIPFUpdates):
    def update(self, side: Side, statistics: Statistics, *rest: Any) -> Blocks:
        meetings = np.roll(statistics["meetings"], self.model.communities, axis=1)
        return super().update(side, {**statistics, "meetings": meetings}, *rest)


class _WrongCountsForTheWeight(GRZIPFUpdates):
    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        counts = statistics["meetings"][:, self.model.factors :].sum(axis=1) + statistics["allocated"].sum(axis=1)

        def printed(name: str, target: Any) -> Factor:
            wrong = (side, name) == ("user", "weight")
            factor: Factor = step(name, Gamma(self.model.user_weight_shape + counts, target.rate) if wrong else target)
            return factor

        return super().update(side, statistics, own, shared, printed)


class _SplitNotDrawn(BPFUpdates[Any]):
    """No misprint of the paper's, but the slip of turning CAVI into Gibbs by drawing only the sites."""

    def gather(self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, *rest: Any) -> Statistics:
        shares = own["taste"].mean[:, None] * other["taste"].mean
        allocated = np.einsum("rc,rck->rk", _dense(pairs), shares / shares.sum(axis=-1, keepdims=True))
        return {**super().gather(side, pairs, own, other, *rest), "allocated": allocated}


class Erratum(NamedTuple):
    model: str
    name: str
    updates: type[Updates[Any]]
    printed: str
    right: str
    method: str = "cavi"


ERRATA = [
    Erratum("zip", "eq8", _NoGateTerm, "ι log p + (1−ι) log Poisson", "also (1−ι) log(1−p)", "em"),
    Erratum("bpf", "eq10", _UsersPriorForItems, "β has the prior (a, b)", "(c, d)"),
    Erratum("bpf", "eq25", _SumOverItems, "an item's shape sums over items", "over users"),
    Erratum("bpf", "eq26", _NoLogarithm, "target − log φ", "log target − log φ"),
    Erratum("bpf", "gibbs", _SplitNotDrawn, "a count's split is its expectation", "a multinomial draw", "gibbs"),
    Erratum("zipf", "eq36", _RateAdded, "logit s = E[logit p] + ρ", "− ρ"),
    Erratum("amp-zipf", "eq41", _MembershipsInTheBound, "Γ in the bound", "Λ"),
    Erratum("amp-zipf", "eq44-membership", _DiagonalOnly, "Γ = α + Σ Φ[k, k]", "α + Σ Φ[k, l] over all l"),
    Erratum("amp-zipf", "eq44-propensity", _UsersPropensityForItems, "−Λ_u / σ² for an item", "−Λ_i / σ²"),
    Erratum("amp-zipf", "eq45", _StrengthsVariance, "the variance of ψ", "the variances of ξ"),
    Erratum("amp-zipf", "eq46", _MeanOfTheExponential, "Φ[k, k] ∝ s exp(μ) + 1 − s", "exp(s μ)"),
    Erratum("amp-zipf", "eq53", _WeightOfTheStoredPairs, "sampled zeros weigh M − zeros", "M − stored pairs", "svi"),
    Erratum("gr-zipf", "eq61", _WeightsMisplaced, "θ's rate is b + α Σ (1 + o η) β", "b + Σ (o + α η) β"),
    Erratum("gr-zipf", "eq62", _CommunitiesFirst, "the community block comes first", "the taste block"),
    Erratum("gr-zipf", "eq65", _WrongCountsForTheWeight, "α's shape counts communities and values", "taste's meetings"),
]


def check_planted(model: Model, name: str, seed: int = 0) -> Check:
    """`check` with one of the model's errata in place of its updates."""
    own = {erratum.name: erratum for erratum in ERRATA if erratum.model == model.name}
    if name not in own:
        known = f"Its errata are {listing(own)}" if own else "It has none"
        raise InputError(f"{model.name} has no erratum {name!r}. {known}; zipfact check --list-errata lists all.")
    erratum = own[name]
    result = examine(model, {erratum.method: erratum.updates}, seed)
    return replace(result, subject=f"{model.name} with {name} planted ({erratum.printed})")
