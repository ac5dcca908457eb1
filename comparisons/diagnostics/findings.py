"""The diagnostics in plain words."""

from typing import NamedTuple, get_args

import numpy as np
import pandas as pd

from zipfact.comparisons.diagnostics import predictive
from zipfact.comparisons.diagnostics.comparing import Comparison
from zipfact.comparisons.diagnostics.factor_summary import FactorSummary
from zipfact.comparisons.diagnostics.matching import SAME_FACTOR, Matching
from zipfact.comparisons.diagnostics.predictive import PredictiveCheck, Replicated
from zipfact.comparisons.diagnostics.subjects import OBJECTIVES
from zipfact.comparisons.diagnostics.verdicts import NO_VERDICT, Grade, joined
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.mixing import LARGEST_R_HAT, Mixing

# A large table makes any misfit detectable, so one is reported only if it is both beyond chance and this large.
_DOUBTFUL, _BEYOND_CHANCE = 0.05, 0.01  # p-values
_RELATIVE_GAP = 0.1
_MISPLACED_VALUES = 0.05
_COVERAGE_GAP = 0.03
_VAGUE_COVERAGE = 0.1  # a margin of error within which nearly any intervals would pass
_UNRELIABLE = 0.1  # a share of cells with a high Pareto k
_MIN_ESS = 100


class Finding(NamedTuple):
    grade: Grade
    text: str
    missed: str = ""  # what of the data the model fails to reproduce, for the headline


def number(value: float) -> str:
    """Three significant figures, or all of those before the point."""
    if not np.isfinite(value):
        return "–" if np.isnan(value) else "∞" if value > 0 else "−∞"
    return (f"{value + 0.0:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}").replace("-", "−")


def share(value: float, like: float) -> str:
    """With the places that `like` needs, so that 99.76% can be told from 99.81%."""
    places = int(np.clip(-np.log10(min(like, 1 - like)), 1, 7)) if 0 < like < 1 else 1
    return f"{value:.{places}%}"


def settled(fit: Fit) -> Finding:
    what = f"The {OBJECTIVES.get(fit.objective_name, 'objective')} of {fit.method}"
    if fit.converged:
        return Finding("good", f"{what} has settled.")
    return Finding("problem", f"{what} had not settled when it stopped. Run more sweeps.")


def mixed(method: str, mixing: Mixing) -> Finding:
    """For Markov chains only: R-hat and ESS say nothing of independent draws from an approximation."""
    figures = f"R-hat is {mixing.r_hat:.3f}, and the least effective sample size {number(mixing.ess)}"
    if np.isnan(mixing.r_hat):
        return Finding("problem", f"The chains of {method} are too short or stuck. Take more draws.")
    if not mixing.agree:
        remedy = f"It should be at most {LARGEST_R_HAT}; try more draws or a smaller model."
        how = "sit in different modes" if mixing.has_modes else "disagree"
        return Finding("problem", f"The chains of {method} {how}: R-hat is {mixing.r_hat:.3f}. {remedy}")
    if mixing.divergences or mixing.ess < _MIN_ESS:
        doubt = f"{mixing.divergences:,} transitions diverged" if mixing.divergences else "they need more draws"
        return Finding("caution", f"The chains of {method} agree, but {doubt}. {figures}.")
    return Finding("good", f"The chains of {method} agree: {figures}.")


def closeness(method: str, k: float, good_k: float) -> Finding:
    if k <= good_k:
        return Finding("good", f"Reweighting could make {method} match the joint posterior: its Pareto k is {k:.2f}.")
    return Finding(
        "caution",
        f"{method} is not close to the joint posterior: its Pareto k is {number(k)}, above {good_k:.2g}. "
        "Its means may still be good, which a comparison with a sampler would show.",
    )


def verdicts(comparison: Comparison) -> list[Finding]:
    judged = [Finding(comparison.grades[method], text) for method, text in comparison.verdicts.items()]
    notes = comparison.doubts
    return judged + [Finding("problem" if note.startswith(NO_VERDICT) else "caution", note) for note in notes]


def on_the_methods(comparison: Comparison) -> list[str]:
    """A headline, which is the worst verdict, and then what could not be judged."""
    unjudged = [note for note in comparison.notes if note.startswith(NO_VERDICT)]
    if not comparison.verdicts:
        return unjudged
    return [comparison.verdicts[max(comparison.grades, key=lambda one: _severity(comparison.grades[one]))], *unjudged]


def replication(check: PredictiveCheck) -> list[Finding]:
    table = check.statistics.summary()
    findings = [_zeros(table.loc[predictive.ZEROS])] if predictive.ZEROS in table.index else []
    if not np.isnan(table.loc[predictive.MEAN, "observed"]):
        findings.append(_values(check.values, table))
    if check.user_degrees is not None:
        findings += _degrees({"users": table.loc[predictive.USER_SPREAD], "items": table.loc[predictive.ITEM_SPREAD]})
    return findings


def _severity(grade: Grade) -> int:
    return get_args(Grade).index(grade)


def _grade(p_value: float, is_large: bool) -> Grade:
    return "good" if not is_large or p_value >= _DOUBTFUL else "caution" if p_value >= _BEYOND_CHANCE else "problem"


def _misfit(row: pd.Series, scale: float) -> Grade:
    return _grade(row["p_value"], abs(row["predicted"] - row["observed"]) > _RELATIVE_GAP * scale)


def _both(row: pd.Series) -> str:
    return f"{number(row['predicted'])}, against {number(row['observed'])} in the data"


def _zeros(row: pd.Series) -> Finding:
    predicted, observed = (share(row[name], like=row["observed"]) for name in ("predicted", "observed"))
    figures = f"{predicted} of the cells, against {observed} in the data"
    if (grade := _misfit(row, min(row["observed"], 1 - row["observed"]))) == "good":
        how = "reproduces" if row["p_value"] >= _DOUBTFUL else "comes close to"
        return Finding(grade, f"It {how} the share of zeros: {figures}.")
    side = "many" if row["predicted"] > row["observed"] else "few"
    return Finding(grade, f"It predicts too {side} zeros: {figures}.", "the share of zeros")


def _values(bars: Replicated, table: pd.DataFrame) -> Finding:
    """The worst of the rootogram's bars taken together, the mean and the spread."""
    has_zeros = predictive.ZEROS in table.index
    tables = np.vstack([bars.observed, bars.replicates])[:, int(has_zeros) :]
    shares = tables / np.maximum(tables.sum(axis=1, keepdims=True), 1)
    predicted = shares[1:].mean(axis=0)
    misplaced = np.abs(shares - predicted).sum(axis=1) / 2
    at = int(np.abs(shares[0] - predicted).argmax())
    figures = f"{predicted[at]:.0%} of the stored pairs, against {shares[0, at]:.0%} in the data"
    grade = _grade(np.mean(misplaced[1:] >= misplaced[0]), misplaced[0] > _MISPLACED_VALUES)
    found = [Finding(grade, f"It gives the value {bars.observed.index[at + has_zeros]} to {figures}.")]
    for name, words in ((predictive.MEAN, "mean"), (predictive.SPREAD, "standard deviation")):
        row = table.loc[name]
        scale = max(row["observed"], table.loc[predictive.MEAN, "observed"])
        found.append(Finding(_misfit(row, scale), f"Its stored values have a {words} of {_both(row)}."))
    worst = max(found, key=lambda finding: _severity(finding.grade))
    if worst.grade == "good":
        return Finding("good", "It reproduces how often each value is stored.")
    return worst._replace(missed="the stored values")


def _degrees(spreads: dict[str, pd.Series]) -> list[Finding]:
    found = []
    for side, row in spreads.items():
        if (grade := _misfit(row, row["observed"])) != "good":
            amount = "much" if row["predicted"] > row["observed"] else "little"
            text = f"Its {side} differ too {amount} in their numbers of pairs: the sd is {_both(row)}."
            found.append(Finding(grade, text, "the degrees"))
    return found or [Finding("good", "It reproduces how much users and items differ in their numbers of pairs.")]


def intervals(table: pd.DataFrame, cells: str) -> list[Finding]:
    """From the table of `coverage`. `cells` says which were tried, such as "held-out"."""
    found, se, unreliable = table.loc[0.9, ["stored", "stored_se", "unreliable"]]
    if np.isnan(found):
        return []
    figures = f"{found:.1%} ± {100 * se:.1f} of the {cells} stored values"
    is_near, doubt = abs(found - 0.9) <= max(3 * se, _COVERAGE_GAP), ""
    if unreliable > _UNRELIABLE:
        doubt = f"{unreliable:.0%} of those cannot be left out reliably. Hold cells out to be sure"
    elif is_near and cells == "fitted":
        doubt = "the fit has seen those. Hold cells out to be sure"
    elif is_near and 3 * se > _VAGUE_COVERAGE:
        doubt = "those are too few to tell"
    if doubt:
        return [Finding("caution", f"Its 90% predictive intervals seem to hold {figures}, but {doubt}.")]
    if is_near:
        return [Finding("good", f"Its 90% predictive intervals hold {figures}.")]
    if found > 0.9:
        return [Finding("caution", f"Its 90% predictive intervals are wider than they need be: they hold {figures}.")]
    return [Finding("problem", f"Its 90% predictive intervals hold only {figures}.", "the spread of single values")]


def same_factors(matching: Matching) -> Finding:
    least = matching.similarity.min()
    if (alike := int((least >= SAME_FACTOR).sum())) < len(least):
        text = f"{alike} of the {len(least)} factors recur in every fit and chain. Do not interpret the others."
        return Finding("caution", text)
    return Finding("good", f"Every fit and chain finds the same factors: the least correlation is {least.min():.2f}.")


def geography(summaries: list[FactorSummary]) -> list[Finding]:
    local = sum(summary.region is not None for summary in summaries)
    which = "Each" if local == len(summaries) else f"Each of {local}"
    text = f"{which} of the {len(summaries)} strongest factors lies mostly in one region, so it partly means place."
    return [Finding("caution", text)] if local > max(len(summaries) / 2, 1) else []


def ranking(table: pd.DataFrame) -> Finding:
    """From the table of `compare_fits`, on held-out cells."""
    behind = table.index[~(table["difference"] >= -2 * table["difference_se"])]
    if behind.empty:
        return Finding("good", "No method predicts the held-out cells clearly better than another.")
    return Finding("caution", f"{table.index[0]} predicts the held-out cells clearly better than {joined([*behind])}.")


def on_the_fit(fit: Fit, checks: list[Finding]) -> list[str]:
    """A headline, given the checks of the model against the data."""
    if not fit.converged:
        return ["The fit has not converged, so its results may change.", on_the_model(checks)]
    if any(check.grade == "problem" for check in checks):
        return ["The fit has converged, but the data does not look as the model says it should.", on_the_model(checks)]
    return ["The fit has converged, and the checks found no serious misfit." if checks else "The fit has converged."]


def on_the_model(checks: list[Finding]) -> str:
    if missed := list(dict.fromkeys(check.missed for check in checks if check.grade == "problem")):
        return f"The model does not reproduce {joined(missed, 'or')}."
    return "The checks found no serious misfit between the model and the data." if checks else ""
