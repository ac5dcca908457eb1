"""Regressions of the same counts, side by side: likelihood ratios where they are nested, and else Vuong's test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from zipfact.comparisons.diagnostics.subjects import Fits, named
from zipfact.comparisons.plain import plain_rows
from zipfact.counts.ids import printable
from zipfact.errors import InputError
from zipfact.inference.updates.regression_likelihood import Rows
from zipfact.inference.updates.zip_regression import Estimate
from zipfact.models.core.cells import Floats
from zipfact.serving.regression import SIGNIFICANT, estimate_of, ratio_test, regression_of


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionComparison:
    """What `compare_regressions` returns. Printing it shows the table and the verdicts.

    Attributes:
        table: a row for each fit, with its parameters, log_likelihood, aic and bic; and its test, statistic and p_value
            against the fit before it.
        verdicts: a sentence for each of those tests.
    """

    table: pd.DataFrame
    verdicts: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for a figure that does not apply."""
        return {"fits": plain_rows(self.table), "verdicts": list(self.verdicts)}

    def __repr__(self) -> str:
        shown = self.table.rename(index=printable).rename_axis(None)
        table = shown.to_string(float_format="{:.2f}".format, formatters={"p_value": "{:.2g}".format}, na_rep="-")
        return "\n".join([table, "", *self.verdicts])


def compare_regressions(fits: Fits) -> RegressionComparison:
    """Test each maximum-likelihood fit, of a list or a dict by name, against the one before it.

    Where one is a special case of the other, the test is by their likelihood ratio. Otherwise it is Vuong's, with AIC's
    correction, and a positive statistic favours the later fit.
    """
    by_name = named(fits)
    if not isinstance(fits, Mapping):
        models = map(regression_of, by_name.values())
        names = (f"{at}: {model.family}, zeros {model.zero_model}" for at, model in enumerate(models, 1))
        by_name = dict(zip(names, by_name.values(), strict=True))
    if len(by_name) < 2:
        raise InputError("Give two or more regressions to compare.")
    estimates = {name: estimate_of(fit) for name, fit in by_name.items()}
    table, verdicts, before = {}, [], None
    for name, estimate in estimates.items():
        rows, value, first = estimate.rows, estimate.at.log_likelihood, next(iter(estimates.values())).rows
        if by_name[name].objective_name != "log_likelihood":
            raise InputError(f"{name} is no maximum-likelihood fit. Fit it by em, or use compare_fits.")
        if not (np.array_equal(rows.values, first.values) and np.array_equal(rows.weights, first.weights)):
            raise InputError(f"{name} has other counts or weights than the first. Fit all to the same rows.")
        table[name] = {
            "parameters": rows.size,
            "log_likelihood": value,
            "aic": 2 * rows.size - 2 * value,
            "bic": rows.size * np.log(rows.weights.sum()) - 2 * value,
        }
        if before is not None:
            figures, verdict = _tested({before: estimates[before], name: estimate})
            table[name] |= figures
            verdicts.append(verdict)
        before = name
    columns = ["parameters", "log_likelihood", "aic", "bic", "test", "statistic", "p_value"]
    frame = pd.DataFrame.from_dict(table, orient="index", columns=columns).rename_axis("fit")
    return RegressionComparison(table=frame, verdicts=verdicts)


def _tested(both: Mapping[str, Estimate]) -> tuple[dict[str, Any], str]:
    (smaller, small), (larger, large) = sorted(both.items(), key=lambda named: named[1].rows.size)
    if _contains(large.rows, small.rows):
        if not (extra := large.rows.size - small.rows.size):
            return {}, f"{smaller} and {larger} are the same model."
        gain = max(large.at.log_likelihood - small.at.log_likelihood, 0)
        p_value = ratio_test(gain, extra, is_on_boundary=large.rows.places.keys() != small.rows.places.keys())
        verdict = f"{larger} fits better than" if p_value < SIGNIFICANT else f"{larger} adds nothing clear to"
        figures = {"test": "likelihood ratio", "statistic": 2 * gain, "p_value": p_value}
        return figures, f"{verdict} {smaller}, which it contains (p = {p_value:.2g})."
    (earlier, first), (later, second) = both.items()
    if (units := _differences(first, second)) is None:
        return {}, f"{earlier} and {later} group the rows differently, so no test applies. Go by AIC."
    differences, weights = units
    spread = float(np.sqrt(weights @ (differences - np.average(differences, weights=weights)) ** 2))
    statistic = float((weights @ differences - second.rows.size + first.rows.size) / max(spread, 1e-9))
    p_value, (worse, better) = float(2 * ndtr(-abs(statistic))), (earlier, later)[:: 1 if statistic > 0 else -1]
    verdict = f"{better} fits better than {worse}" if p_value < SIGNIFICANT else f"{earlier} and {later} fit alike"
    figures = {"test": "Vuong", "statistic": statistic, "p_value": p_value}
    return figures, f"{verdict}; neither contains the other (p = {p_value:.2g})."


def _contains(large: Rows, small: Rows) -> bool:
    """By what their columns span, so that the spelling of a formula does not matter."""
    zeros = [(rows.model.zero_model, rows.model.link) for rows in (large, small)]
    if zeros[0] != zeros[1] and (zeros[0][0], zeros[1][0]) != ("inflated", "none"):
        return False
    if small.places.keys() - large.places.keys() or not _group_alike(small, large if small.n_groups else small):
        return False
    for part, design in small.designs.items():
        wanted = np.column_stack([design, small.offsets[part] - large.offsets[part]])
        if np.abs(wanted - large.designs[part] @ np.linalg.lstsq(large.designs[part], wanted)[0]).max() > 1e-6:
            return False
    return True


def _group_alike(one: Rows, other: Rows) -> bool:
    return one.groups is None or other.groups is None or np.array_equal(one.groups, other.groups)


def _differences(first: Estimate, second: Estimate) -> tuple[Floats, Floats] | None:
    """Of the log-likelihoods of each independent unit, a row or a group, with the units' weights."""
    if not _group_alike(first.rows, second.rows):
        return None
    grouped = max(first.rows, second.rows, key=lambda rows: rows.n_groups)

    def of_units(estimate: Estimate) -> Any:
        if estimate.rows.groups is not None:
            return estimate.rows.groups_given(estimate.point).log_likelihoods
        each = estimate.rows.pointwise(estimate.point)
        return each if grouped.groups is None else np.bincount(grouped.groups, grouped.weights * each, grouped.n_groups)

    return of_units(second) - of_units(first), np.ones(grouped.n_groups) if grouped.n_groups else grouped.weights
