"""A regression's table of coefficients, in the units of its data, and what else an analyst reads beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtr, ndtri

from zipfact.counts.ids import printable
from zipfact.errors import InputError, require_between
from zipfact.inference.fit import Fit, require_fit
from zipfact.inference.posterior.kinds import Draws, Posterior
from zipfact.inference.updates.regression_likelihood import DISPERSION, ZERO, Rows
from zipfact.inference.updates.zip_regression import Estimate
from zipfact.models.core.designs import unscaling
from zipfact.models.zip_regression import NEW_GROUP, ZIPRegression

SIGNIFICANT = 0.05
_DRAWS = 10_000
_STEPS = 100
_ON_FLAT = 1e-3  # how much of a coefficient may lie along a direction in which the likelihood has no peak
_ZERO_PARTS = {
    ("inflated", "logit"): "the log odds of a structural zero",
    ("hurdle", "logit"): "the log odds of a count above zero",
    ("hurdle", "cloglog"): "the complementary log-log of the chance of a count above zero",
}
_ESTIMATES: WeakKeyDictionary[Fit, Estimate] = WeakKeyDictionary()


def regression_of(fit: Fit) -> ZIPRegression:
    require_fit(fit)
    if not isinstance(fit.model, ZIPRegression):
        raise InputError(
            f"Only a fit of ZIPRegression has coefficients, and this is {fit.model.name}. Try to_frames()."
        )
    return fit.model


def estimate_of(fit: Fit) -> Estimate:
    """The likelihood at the fit's point, or at its posterior mean."""
    if fit not in _ESTIMATES:
        rows = Rows.of(regression_of(fit), fit.counts)
        _ESTIMATES[fit] = Estimate.of(rows, np.mean([*map(rows.point, fit.posterior.for_means())], axis=0))
    return _ESTIMATES[fit]


def coefficients(fit: Fit, *, level: float = 0.95) -> pd.DataFrame:
    """A row for each term of the parts "rate" and "zero", and for any "dispersion" and "group" sd.

    The columns are estimate, standard_error, the interval low to high, p_value, and ratio with its own interval: e to
    the estimate, a rate ratio or an odds ratio. For a point estimate they come from the observed information, and are
    NaN for a term in which the likelihood has no peak. For a posterior they are its mean, sd and quantiles, and twice
    the smaller of its shares on either side of 0.
    """
    require_between("level", level, high=1)
    model = regression_of(fit)
    labels = [(part, term.label) for part in model.parts for term in model.terms(part)]
    is_term = np.arange(len(labels) + (model.family == "negbin") + (model.group is not None)) < len(labels)
    labels += [("dispersion", "alpha")] * (model.family == "negbin") + [("group", "sd")] * (model.group is not None)
    tails = np.array([(1 - level) / 2, (1 + level) / 2])
    columns = (_of_point if fit.posterior.is_point else _of_posterior)(fit, tails)
    index = pd.MultiIndex.from_tuples(labels, names=["part", "term"])
    table = pd.DataFrame(np.transpose(columns), index, ["estimate", "standard_error", "low", "high", "p_value"])
    table["p_value"] = table["p_value"].where(is_term)  # 0 is on the boundary of the others
    with np.errstate(over="ignore"):
        for ratio, column in {"ratio": "estimate", "ratio_low": "low", "ratio_high": "high"}.items():
            table[ratio] = np.exp(table[column]).where(is_term & table["standard_error"].notna())
    return table


def _of_point(fit: Fit, tails: Any) -> list[Any]:
    estimate, model = estimate_of(fit), regression_of(fit)
    (covariance, flat), places, unscale = estimate.covariance(), estimate.rows.places, np.eye(estimate.rows.size)
    for part in model.parts:
        unscale[places[part], places[part]] = unscaling(model.terms(part))
    values, errors = unscale @ estimate.point, np.sqrt(np.diag(unscale @ covariance @ unscale.T))
    errors[np.linalg.norm(unscale @ flat, axis=1) > _ON_FLAT * np.linalg.norm(unscale, axis=1)] = np.nan
    for block in estimate.vanished():
        errors[places[block]] = np.nan
    ends, p_values = values + ndtri(tails)[:, None] * errors, 2 * ndtr(-np.abs(values / errors))
    if (place := places.get(DISPERSION)) is not None:  # which is estimated as a logarithm
        values[place], ends[:, place] = np.exp(values[place]), np.exp(np.minimum(ends[:, place], 700))
        errors[place] *= values[place]
    if (place := places.get("group")) is not None:
        ends[:, place] = np.maximum(ends[:, place], 0)
    return [values, errors, *ends, p_values]


def _of_posterior(fit: Fit, tails: Any) -> list[Any]:
    reported = map(fit.model.reported, fit.posterior.draws(_DRAWS, np.random.default_rng(0)))
    drawn = np.array([np.hstack([one[name][1] for name in one if name != "group_effect"]) for one in reported])
    beyond = np.minimum((drawn <= 0).mean(axis=0), (drawn >= 0).mean(axis=0))
    return [drawn.mean(axis=0), drawn.std(axis=0), *np.quantile(drawn, tails, axis=0), 2 * beyond]


def draws_for_rows(fit: Fit, posterior: Posterior, most: int, rng: np.random.Generator) -> Posterior:
    """To predict from: the posterior, or the Normal that a peak of the likelihood implies; with a score for new groups.

    A point estimate with no peak stays as it is.
    """
    if not posterior.is_point:
        drawn = list(posterior.draws(most, rng))
        sites = {site: np.array([one[site] for one in drawn]) for site in fit.model.sites}
    elif (estimate := estimate_of(fit)).is_peak():
        covariance, rows = estimate.covariance()[0], estimate.rows
        for place in map(rows.places.__getitem__, estimate.vanished()):
            covariance[place] = covariance[:, place] = 0
        changes = rng.multivariate_normal(np.zeros(rows.size), covariance, most, "ignore", method="eigh")
        sites = rows.sites(estimate.point + changes)
        if rows.groups is not None:
            groups = rows.groups_given(estimate.point)
            scores = rng.normal(groups.mean + changes @ groups.slopes.T, groups.sd)
            sites["group_score"] = scores * np.sign(estimate.point + changes)[:, -1:]
    else:
        return posterior
    sites[NEW_GROUP] = rng.standard_normal(len(sites["rate_standardised"]))
    return Draws({site: values[None] for site, values in sites.items()})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionSummary:
    """What `summarise_regression` returns. Printing it shows all of it.

    Attributes:
        table: that of `coefficients`.
        observations: the number of rows, or the sum of their weights.
        log_likelihood, aic, bic: at the estimate or the posterior mean, with any random intercept integrated out.
        notes: what the zero part means, what the model does not need, and what it lacks.
    """

    family: str
    zeros: str
    table: pd.DataFrame
    observations: float
    log_likelihood: float
    aic: float
    bic: float
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, by part and term, with None for a figure that does not apply."""
        plain = self.table.astype(object).where(np.isfinite(self.table), None)
        names = {"estimate": "coefficients", "standard_error": "standard_errors", "p_value": "p_values"}
        parts = plain.index.unique("part")
        columns = {names.get(name, name): {part: plain[name][part].to_dict() for part in parts} for name in plain}
        return {**{name: value for name, value in vars(self).items() if name != "table"}, **columns}

    def __repr__(self) -> str:
        shown = self.table.drop(columns=["ratio_low", "ratio_high"]).rename(index=printable)
        table = shown.to_string(float_format="{:.5g}".format, formatters={"p_value": "{:.2g}".format}, na_rep="-")
        figures = f"log-likelihood {self.log_likelihood:.3f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}"
        heading = f"Family {self.family}, zeros {self.zeros}, {self.observations:,.10g} observations: {figures}"
        return "\n".join([heading, "", table, "", *self.notes])


def summarise_regression(fit: Fit, *, level: float = 0.95) -> RegressionSummary:
    """The coefficients, AIC and BIC, and whether a simpler or a wider model is called for, by likelihood ratios."""
    table, model, estimate = coefficients(fit, level=level), regression_of(fit), estimate_of(fit)
    observations, value, size = float(estimate.rows.weights.sum()), estimate.at.log_likelihood, estimate.rows.size
    meaning = f", and the zero part is {_ZERO_PARTS[model.zero_model, model.link]}" if ZERO in model.parts else ""
    notes = [f"The rate part is the log rate{meaning}. Intervals are {100 * level:g}%."]
    with np.errstate(all="ignore"):
        notes += _on_the_model(estimate if fit.posterior.is_point else estimate.settled(_STEPS))
    return RegressionSummary(
        family=model.family,
        zeros=model.zero_model,
        table=table,
        observations=observations,
        log_likelihood=value,
        aic=2 * size - 2 * value,
        bic=float(size * np.log(observations) - 2 * value),
        notes=notes,
    )


def ratio_test(gain: float, extra: int, is_on_boundary: bool) -> float:
    """The p-value of a gain in log-likelihood from so many more parameters.

    If the smaller model lies on the boundary of the larger, the statistic is an even mixture of two chi-squares.
    """
    statistic = max(2 * gain, 0)
    fewer = chdtrc(extra - 1, statistic) if extra > 1 else float(statistic < 1e-6)
    return float((chdtrc(extra, statistic) + fewer) / 2 if is_on_boundary else chdtrc(extra, statistic))


def _on_the_model(estimate: Estimate) -> list[str]:
    rows, model, notes = estimate.rows, estimate.rows.model, []

    def without(block: str, simpler: Rows) -> float:
        other = Estimate.of(simpler, np.delete(estimate.point, rows.places[block])).settled(_STEPS)
        return ratio_test(estimate.at.log_likelihood - other.at.log_likelihood, rows.size - simpler.size, True)

    if model.zero_model == "inflated":
        designs = {"rate": rows.designs["rate"]}
        if (p_value := without(ZERO, replace(rows, designs=designs))) > SIGNIFICANT:
            notes.append(f"The zero part is not needed (p = {p_value:.2g}): fit with --zeros none, and no zero model.")
    if model.family == "negbin":
        if (p_value := without(DISPERSION, replace(rows, model=replace(model, family="poisson")))) > SIGNIFICANT:
            notes.append(f"The dispersion is not needed (p = {p_value:.2g}): --family poisson will do.")
    elif (gain := gain_from_dispersion(estimate)) is not None:
        notes.append(
            f"The counts are overdispersed: a negative binomial gains {gain:,.1f} in log-likelihood, so these standard "
            "errors are too small. Use --family negbin."
        )
    return notes


def gain_from_dispersion(estimate: Estimate) -> float | None:
    """What a Poisson fit would gain as a negative binomial, if that is clearly beyond chance."""
    rows = replace(estimate.rows, model=replace(estimate.rows.model, family="negbin"))
    wider = Estimate.of(rows, np.insert(estimate.point, rows.places[DISPERSION].start, np.log(0.3))).settled(_STEPS)
    gain = wider.at.log_likelihood - estimate.at.log_likelihood
    return gain if ratio_test(gain, 1, True) < SIGNIFICANT / 5 else None
