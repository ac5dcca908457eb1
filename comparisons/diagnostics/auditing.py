"""`audit`: which of a fit's answers can be trusted. It judges by runs of its own: a sampler's, and other seeds'."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from zipfact.comparisons.diagnostics import findings
from zipfact.comparisons.diagnostics.agreement import Gaps, Moments, agreement
from zipfact.comparisons.diagnostics.comparing import MAX_NUTS_TERMS
from zipfact.comparisons.diagnostics.intervals import LEVELS
from zipfact.comparisons.diagnostics.matching import SAME_FACTOR
from zipfact.comparisons.diagnostics.predictive import PredictiveCheck, predictive_check
from zipfact.comparisons.diagnostics.subjects import generator, is_of_table
from zipfact.comparisons.diagnostics.verdicts import joined
from zipfact.counts.withheld import Withheld
from zipfact.errors import FitWarning, InputError, require_between
from zipfact.inference import api
from zipfact.inference.fit import Fit, require_fit
from zipfact.inference.methods import NumPyroNUTS
from zipfact.inference.placement import for_cluster
from zipfact.inference.posterior.kinds import Posterior
from zipfact.inference.posterior.mixing import has_cells, has_latent_users, monitored, probe_cells
from zipfact.inference.posterior.outcomes import Outcome, outcome_of
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import FactorModel, RegressionModel
from zipfact.models.core.cells import Floats
from zipfact.serving import sampled
from zipfact.serving.dispersion import overdispersion
from zipfact.serving.latent_factors import factor_health, factor_weights, matched_orders, signatures
from zipfact.serving.predicting import predict
from zipfact.serving.recommending import recommend
from zipfact.serving.regression import draws_for_rows

MIN_COVERAGE, MIN_OVERLAP = 0.85, 0.8
_MIN_CORRELATION, _MAX_ERROR, _SLIGHT_ERROR = 0.9, 0.5, 0.1  # errors are in the sampler's sds
_MIN_SWEEPS = 40  # of a chain that is cut short to keep to the budget
_DRAWS, _LIST, _USERS, _PAIRS = 400, 10, 500, 4_000
QUESTIONS = {
    "means": "Are its predictions right?",
    "intervals": "Do its intervals hold the truth?",
    "lists": "Does a top ten survive another seed?",
    "factors": "Can its factors be interpreted?",
}


class Answer(NamedTuple):
    """To one of an audit's questions. What could not be checked is not trusted; what the model lacks is."""

    trusted: bool
    finding: str
    remedy: str = ""
    figures: Mapping[str, Any] = {}
    exhibit: Any = None  # what the report draws

    def to_dict(self) -> dict[str, Any]:
        figures = {name: None if one != one else one for name, one in self.figures.items()}
        return {"trusted": bool(self.trusted), **figures, "finding": self.finding, "remedy": self.remedy or None}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Audit:
    """What `audit` returns. Each answer has `trusted`, a `finding` and a `remedy` in words, and its `figures`.

    Attributes:
        means: trusted if in 2,000 cells they have a correlation of 0.9 with a sampler's and a median error_in_sds
            under 0.5, and no posterior predictive check finds large misfits.
        intervals: trusted if the 90% intervals of `predict` hold over 85% of the sampler's draws, which is their
            coverage if the model is right. own_coverage is that of the fit's own posterior.
        lists: trusted at an overlap of 80%, the share of a top ten that another seed gives too, over 500 users.
        factors: trusted if all are recurring, with a match of cosine 0.8 under other seeds, and none is unstable, dead
            or among the duplicates. Those of a `Custom` program are not matched.
        check: the posterior predictive check behind `means`.
    """

    means: Answer
    intervals: Answer
    lists: Answer
    factors: Answer
    fit: Fit
    check: PredictiveCheck | None

    @property
    def answers(self) -> dict[str, Answer]:
        return {name: getattr(self, name) for name in QUESTIONS}

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for a figure that could not be had."""
        return {name: answer.to_dict() for name, answer in self.answers.items()}

    def __repr__(self) -> str:
        return "\n\n".join(
            f"{name}: {'trusted' if one.trusted else 'NOT TRUSTED'}\n  {one.finding}"
            + f"\n  {one.remedy}" * bool(one.remedy)
            for name, one in self.answers.items()
        )


def audit(fit: Fit, *, budget: float = 60, threads: int | None = None, seed: int = 0) -> Audit:
    """Whether the fit's means, intervals, lists and factors can be trusted, and what to do where they cannot.

    It runs a sampler on the fit's model and table, and fits them again from other seeds with default options.
    Without Gibbs the sampler is NUTS, up to 12,000 terms. A stack has none: its means are held against another seed's,
    and its intervals against the values that it saw. What could not be checked is not trusted.

    Args:
        budget: about the most seconds of one core for that sampler, estimated from the table's size.
    """
    require_fit(fit)
    require_between("budget", budget)
    if isinstance(fit.counts.matrix, Withheld):
        raise InputError("An audit fits the table again, and this fit was saved without it. Audit the whole fit.")
    if (counts := for_cluster(None, fit.model, fit.counts, None, "cpu")) is not fit.counts:
        fit = replace(fit, counts=counts)
    rng = generator(seed)
    seeds = (fit.seed + 1 + rng.integers(2**31, size=3)).tolist()
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        reference = _reference(fit, budget, seeds.pop(), threads)
        others, check = _other_fits(fit, reference, seeds, threads), None
        if fit.model.is_ensemble:
            means, intervals = _stack_means(fit, others[0]), _stack_intervals(fit, rng)
        else:
            if is_of_table(fit) and outcome_of(fit) is not Outcome.REAL:
                check = predictive_check(fit, seed=seed)
            means, intervals = _means(fit, reference, check, rng), _intervals(fit, reference, threads, rng)
        lists, factors = _lists(fit, others, threads, rng), _factors(fit, others)
    return Audit(means=means, intervals=intervals, lists=lists, factors=factors, fit=fit, check=check)


def _reference(fit: Fit, budget: float, seed: int, threads: int | None) -> Fit | str:
    """A sampler's run that shares no draw with the fit or with its intervals; or why there is none."""
    if fit.model.is_ensemble:
        return "A stack has no sampler."
    if (reason := sampled.why_no_gibbs(fit)) is None:
        method, each = sampled.short_run(fit), sampled.sweep_seconds(fit)
        if (sweeps := int(min(budget / each / method.chains, method.budget or 0))) >= _MIN_SWEEPS:
            sweeps = _MIN_SWEEPS if overdispersion(fit) else sweeps  # no length would change those verdicts
            return sampled.gibbs_run(fit, replace(method, budget=sweeps), seed, threads)
        return f"A sampler needs a larger budget: give --budget {math.ceil(sampled.estimated_seconds(fit))}."
    is_posterior = not fit.posterior.is_point or isinstance(fit.model, RegressionModel)
    if is_posterior and fit.model.likelihood_terms(fit.counts) <= MAX_NUTS_TERMS:
        method_ = NumPyroNUTS(chains=2, max_tree_depth=8)
        return api.fit(fit.model, fit.counts, method=method_, init=fit, seed=seed, threads=threads)
    return reason


def _other_fits(fit: Fit, reference: Fit | str, seeds: list[int], threads: int | None) -> list[Fit]:
    if not (has_cells(fit.model) and has_latent_users(fit.model)):
        return []
    if fit.model.is_ensemble:
        return [api.fit(fit.model, fit.counts, seed=seeds[0], threads=threads)]
    if sampled.is_sampled(fit) and isinstance(reference, Fit):
        return [reference]
    return [api.fit(fit.model, fit.counts, method=fit.method, seed=seed, threads=threads) for seed in seeds]


def _drawn(fit: Fit, posterior: Posterior, quantity: str, rng: np.random.Generator) -> Floats:
    """At the probed cells, shape (n_draws, n_cells). A program without a table gives entries of its sites."""
    if not has_cells(fit.model):
        return np.array([*map(monitored(fit.model, fit.counts), posterior.draws(_DRAWS, rng))])
    view = CellPosterior.of_pairs(fit.model, posterior, fit.model.inputs(fit.counts), *probe_cells(fit.counts))
    return np.concatenate(picking(fit.model, view).draws(fit.model.quantity(quantity), _DRAWS, rng))


def _means(fit: Fit, reference: Fit | str, check: PredictiveCheck | None, rng: np.random.Generator) -> Answer:
    said, remedies, figures, both = [], [], {"correlation": math.nan, "error_in_sds": math.nan}, None
    if isinstance(reference, Fit):
        own, theirs = both = [Moments.of(_drawn(fit, one.posterior, "expected", rng)) for one in (fit, reference)]
        correlation, error, _ = agreement(own, theirs)
        figures = {"correlation": correlation, "error_in_sds": error}
        # Cells that are nearly alike cannot correlate, however close the two are.
        is_off = error >= _MAX_ERROR or (correlation < _MIN_CORRELATION and error > _SLIGHT_ERROR)
        is_sure = error > 3 * np.median(Gaps.of(own, theirs).error_se)
        how = "agree with" if not is_off else "differ from" if is_sure else "are not confirmed by"
        said.append(
            f"Its means {how} a sampler's: they "
            + f"correlate {correlation:.3f} and " * (not math.isnan(correlation))
            + f"lie a median {error:.2f} of the sampler's sds away."
            + " The sampler's chains had not mixed, so these figures are rough." * (not reference.converged)
        )
        if is_off and sampled.is_sampled(fit):
            remedies.append("Take more --chains and --draws.")
        elif is_off:
            remedies.append("Fit with --method gibbs, or try --restarts." if fit.converged else "Run more --sweeps.")
    elif fit.posterior.is_point:
        said.append("It is a point estimate, with no sampler to be held against.")
        remedies += ["It has not converged: run more --sweeps."] * (not fit.converged)
    else:
        said.append("Its means were not held against a sampler's.")
        remedies.append(reference)
    if check is not None:
        checks = findings.replication(check)
        misfits = [check for check in checks if check.grade == "problem"]
        said.append(" ".join(check.text for check in misfits) or "Tables drawn from it look like the data.")
        figures |= {"misfits": [*dict.fromkeys(check.missed for check in misfits)]}  # type: ignore[dict-item]
        if too_wide := overdispersion(fit):  # which a better method would not mend
            remedies = [str(too_wide)]
        elif misfits:
            remedies.append(_for_misfit(fit, {check.missed for check in misfits}))
    return Answer(not remedies, " ".join(said), " ".join(remedies), figures, both)


def _for_misfit(fit: Fit, missed: set[str]) -> str:
    if isinstance(fit.model, RegressionModel):
        return "Try another --family or --zeros, or more covariates."
    if fit.counts.kind == "ratings" and outcome_of(fit) is Outcome.COUNT:
        return "It reads ratings as counts, which may still rank well. To predict them use --model nnm or gr-zipf."
    if fit.counts.kind == "ratings" and "the stored values" in missed and fit.model.name != "nnm":
        return "For the ratings themselves use --model nnm."
    if fit.model.name != "hurdle":
        return "Try --model hurdle, which models a pair's presence and its size apart."
    return "Try more --factors."


def _intervals(fit: Fit, reference: Fit | str, threads: int | None, rng: np.random.Generator) -> Answer:
    """The truth is one more draw from the posterior, so an interval holds it as often as an independent sampler's."""
    figures, is_regression = {"coverage": math.nan, "own_coverage": math.nan}, isinstance(fit.model, RegressionModel)
    if too_wide := overdispersion(fit):
        finding = f"The counts are overdispersed: 90% intervals would hold {too_wide.coverage:.0%} of them"
        figures["coverage"] = too_wide.coverage
        return Answer(False, f"{finding}, so predict gives none.", too_wide.remedy, figures)
    own = draws_for_rows(fit, fit.posterior, _DRAWS, rng) if is_regression else fit.posterior
    if own.is_point:
        remedy = "Fit a model with a posterior, such as bpf, or choose --method gibbs."
        remedy = "Its likelihood has no peak: simplify the formula." if is_regression else remedy
        return Answer(False, "It is a point estimate, with no intervals for its rates.", remedy, figures)
    if isinstance(reference, str):
        remedy = "Audit a fit to a sample of a few thousand rows." if is_regression else reference
        return Answer(False, "Its intervals were not held against a sampler's.", remedy, figures)
    truths, posteriors = _drawn(fit, reference.posterior, "rate", rng), {f"{fit.method}'s own": own}
    is_own = sampled.is_sampled(fit) or fit.posterior.is_point or not has_cells(fit.model)
    if (reason := None if is_own else sampled.why_no_sampler(fit)) is None and not is_own:
        posteriors["predict"] = sampled.sampled(fit, threads).posterior
    table = pd.DataFrame({name: _held(_drawn(fit, one, "rate", rng), truths) for name, one in posteriors.items()})
    of_own, coverage = float(table.loc[0.9].iloc[0]), float(table.loc[0.9].iloc[-1])
    figures = {"coverage": coverage, "own_coverage": of_own}
    if reason:
        finding = f"predict gives none unasked, and those of {fit.method} would hold about {of_own:.0%} of the rates."
        return Answer(False, finding, reason, figures, table)
    whose, what = ("predict", "rates") if has_cells(fit.model) else ("its sites", "values")
    finding = f"The 90% intervals of {whose} hold about {coverage:.0%} of the true {what}, if the model is right."
    if not is_own:
        finding += f" They come from a sampler; those of {fit.method}, as in to_arviz, would hold {of_own:.0%}."
    remedy = f"Fit with --method {'numpyro-nuts' if is_regression else 'gibbs, and more --chains and --draws'}."
    return Answer(coverage > MIN_COVERAGE, finding, remedy * (coverage <= MIN_COVERAGE), figures, table)


def _held(drawn: Floats, truths: Floats) -> pd.Series:
    """By level, the share of the truths inside the central intervals of the draws."""
    tails = (1 + np.outer([-1, 1], LEVELS)) / 2
    lows, highs = np.quantile(drawn, tails, axis=0, method="weibull")
    return pd.Series(
        [np.mean((low <= truths) & (truths <= high)) for low, high in zip(lows, highs, strict=True)], LEVELS
    )


def _stack_means(fit: Fit, other: Fit) -> Answer:
    rows, columns = probe_cells(fit.counts)
    cells = pd.DataFrame({"user": fit.counts.users[rows], "item": fit.counts.items[columns]})
    own, theirs = (predict(one, cells, of="expected", intervals=False)["prediction"].to_numpy() for one in (fit, other))
    both = [Moments(means, np.full(len(means), np.nan)) for means in (own, theirs)]
    correlation = agreement(*both).correlation
    finding = (
        f"A stack has no sampler. Its chances, set on held-out pairs, correlate {correlation:.3f} with another seed's."
    )
    is_trusted = not correlation < _MIN_CORRELATION
    figures = {"correlation": correlation, "error_in_sds": math.nan}
    return Answer(is_trusted, finding, "Average more runs: --set chains=24." * (not is_trusted), figures, both)


def _stack_intervals(fit: Fit, rng: np.random.Generator) -> Answer:
    pairs = fit.counts.to_frame()
    pairs = pairs.iloc[rng.choice(len(pairs), min(len(pairs), _PAIRS), replace=False)]
    found = predict(fit, pairs[["user", "item"]], of="positive")
    coverage = float(pairs["value"].between(found["low"].to_numpy(), found["high"].to_numpy()).mean())
    finding = (
        f"A stack has intervals of values only. Those of 90% hold {coverage:.0%} of the values that it was fitted to."
    )
    remedy = "For intervals use --model hurdle." * (coverage <= MIN_COVERAGE)
    return Answer(not remedy, finding, remedy, {"coverage": coverage, "own_coverage": math.nan})


def _lists(fit: Fit, others: list[Fit], threads: int | None, rng: np.random.Generator) -> Answer:
    if not others:
        return Answer(True, f"{fit.model.name} ranks no items, so this does not apply.", figures={"overlap": math.nan})
    users = fit.counts.users[np.sort(rng.permutation(fit.counts.shape[0])[:_USERS])]
    own, *theirs = (
        recommend(one, users, n=_LIST, threads=threads).set_index(["user", "item"]) for one in (fit, *others)
    )
    if own.empty:
        return Answer(True, "Every user has every item, so there are no lists.", figures={"overlap": math.nan})
    kept = pd.concat([pd.Series(own.index.isin(one.index), own.index).groupby("user").mean() for one in theirs])
    overlap = float(kept.mean())
    finding = f"Another seed gives {overlap:.0%} of a top ten again, over {len(users):,} users."
    if fit.model.is_ensemble:
        remedy = "Average more runs: --set chains=24."
    elif sampled.is_sampled(fit):
        remedy = "Average more runs, with more --chains and --draws."
    else:
        remedy = "Average over runs: fit with no --model, which gives a stack, or with --method gibbs."
    return Answer(overlap >= MIN_OVERLAP, finding, remedy * (overlap < MIN_OVERLAP), {"overlap": overlap}, kept)


def _factors(fit: Fit, others: list[Fit]) -> Answer:
    if others and not isinstance(fit.model, FactorModel):
        remedy = "Compare to_frames() under two seeds before you interpret them."
        return Answer(False, "A program does not say which of its sites are factors, so they were not matched.", remedy)
    if not others:
        return Answer(True, f"{fit.model.name} has no factors, so this does not apply.")
    table = factor_health(fit)
    own, *theirs = (
        signatures(*both) if len(table) > 1 else both[0] ** 0.5  # a lone factor departs from the whole in nothing
        for both in map(factor_weights, (fit, *others))
    )
    matches = np.take_along_axis(runs := np.array(theirs), matched_orders(own, runs)[:, None], axis=2)
    table["similarity"] = (own * matches).sum(axis=1).mean(axis=0)
    is_spare = table["dead"] | (table["duplicate_of"] >= 0)
    kinds = {
        "recurring": ~is_spare & (table["similarity"] >= SAME_FACTOR),
        "unstable": ~is_spare & (table["similarity"] < SAME_FACTOR),
        "dead": table["dead"],
        "duplicates": table["duplicate_of"] >= 0,
    }
    figures = {name: table.index[chosen].tolist() for name, chosen in kinds.items()}
    recurring, share = len(figures["recurring"]), table["share"][kinds["recurring"]].sum()
    finding = (
        f"Of its {len(table)} factors, {recurring} recur with another seed, and they hold {share:.0%} of the table."
    )
    for name in list(kinds)[1:]:
        finding += f" {name.capitalize()}: {joined([*map(str, figures[name])])}." if figures[name] else ""
    which = f"Interpret only {joined([*map(str, figures['recurring'])])}" if recurring else "Interpret none of them"
    remedy = f"{which}. Fewer --factors, and --restarts, make them steadier." * (recurring < len(table))
    return Answer(not remedy, finding, remedy, figures, table)
