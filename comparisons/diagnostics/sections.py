"""The sections of a report. Each runs a diagnostic and says what it found, or raises the reason why it cannot."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from zipfact.comparisons.diagnostics import charts, findings
from zipfact.comparisons.diagnostics.comparing import Comparison, entry_names
from zipfact.comparisons.diagnostics.elpd import compare_fits, loo
from zipfact.comparisons.diagnostics.factor_summary import FactorSummary, item_names, strongest_factors
from zipfact.comparisons.diagnostics.findings import Finding, number, share
from zipfact.comparisons.diagnostics.importance import largest_good_k, pareto_k
from zipfact.comparisons.diagnostics.intervals import coverage
from zipfact.comparisons.diagnostics.matching import match_factors
from zipfact.comparisons.diagnostics.predictive import ZEROS, PredictiveCheck, predictive_check
from zipfact.comparisons.diagnostics.subjects import chains_of, continuous_sites, generator, is_of_table
from zipfact.counts.ids import printable
from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.fit import Fit
from zipfact.inference.limits import latent_size
from zipfact.inference.posterior.mixing import mixing
from zipfact.models.core.cells import Floats, Sites
from zipfact.serving.regression import summarise_regression

# Beyond these, Pareto k takes long to say what is already known.
_MAX_LATENT_VALUES, _MAX_TERMS = 5_000, 100_000
_CELLS, _DRAWS, _MANY_DRAWS = 2400, 400, 2000
_MAX_ENTRIES = 10


class Table(NamedTuple):
    caption: str
    cells: pd.DataFrame  # of text; the index heads the rows


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    findings: Sequence[Finding] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    summaries: Sequence[FactorSummary] = ()


def convergence(fit: Fit) -> Section:
    if (chains := chains_of(fit)) is not None:
        figures = mixing(fit.model, fit.counts, chains)
        finding = findings.mixed(fit.method, figures)
        text = "Chains that have converged wander over the same range, with no trend."
        facts = {
            "Chains × kept draws": f"{chains.chains} × {chains.length:,}",
            "Largest R-hat": "–" if np.isnan(figures.r_hat) else f"{figures.r_hat:.3f}",
            "Least effective sample size": number(figures.ess),
            **({"Divergences": f"{figures.divergences:,}"} if "diverging" in chains.statistics else {}),
        }
    else:
        finding = findings.settled(fit)
        text = "A level curve means that more sweeps would change little. Another start may still end higher."
        tenths = np.array_split(fit.objective, 10)
        gain = tenths[-1].mean() - tenths[-2].mean() if len(tenths[-1]) else np.nan
        facts = {
            "Evaluations": f"{len(fit.objective):,}",
            "Last value": number(fit.objective[-1]),
            "Gain over the last tenth": number(gain),
        }
    table = Table("", pd.DataFrame({"Value": facts}).rename_axis("Figure"))
    return Section("Convergence", text, [finding], [charts.objective(fit)], [table])


def progress(fits: Mapping[str, Fit]) -> Section:
    text = "Each method's own objective. They are different quantities, so their heights cannot be compared."
    unsettled = [findings.settled(fit) for fit in fits.values() if not fit.converged and chains_of(fit) is None]
    return Section("Convergence", text, unsettled, [charts.objective(fit) for fit in fits.values()])


def closeness(fit: Fit, seed: int) -> Section:
    size = latent_size(fit.model, fit.counts)
    if size > _MAX_LATENT_VALUES or fit.model.likelihood_terms(fit.counts) > _MAX_TERMS:
        raise InputError(
            f"It says nothing new of a fit this large ({size:,} latent values). The command compare measures a "
            "method against a sampler, on a dense core of the table."
        )
    k = pareto_k(fit, draws=_MANY_DRAWS, seed=seed)
    text = (
        f"The ratios of the posterior to its approximation, at {_MANY_DRAWS:,} draws of all {size:,} latent values, "
        f"have a tail of Pareto shape {number(k)}. Up to 0.7, reweighting the draws would correct them. The "
        "test is stern: with hundreds of latent values, a factorised approximation nearly always fails it."
    )
    return Section("Closeness to the posterior", text, [findings.closeness(fit.method, k, largest_good_k(_MANY_DRAWS))])


def agreement(comparison: Comparison) -> Section:
    reference, table = comparison.reference, comparison.table
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "correlation": ("Correlation", "{:.3f}".format),
        "error_in_sds": ("Error in sds", "{:.2f}".format),
        "sd_ratio": ("Ratio of sds", "{:.2f}".format),
        "worst_error": ("Worst error", "{:.2f}".format),
        "worst_ratio": ("Worst ratio", "{:.2f}".format),
        "r_hat": ("R-hat", "{:.3f}".format),
        "ess": ("ESS", "{:,.0f}".format),
        "divergences": ("Divergences", "{:,.0f}".format),
        "seconds": ("Seconds", "{:,.1f}".format),
    }
    shown = {title: table[name].map(spell, na_action="ignore") for name, (title, spell) in columns.items()}
    cells = pd.DataFrame(shown).dropna(axis="columns", how="all").fillna("–").rename_axis("Method")
    is_of_cells = is_of_table(comparison.fits[reference])
    dot = f"the quantity {comparison.quantity!r} in a cell" if is_of_cells else "an entry of a site"
    text = (
        f"Each dot is {dot}. On the dashed line a method agrees with {reference}; standard deviations below it mean "
        "intervals that are too narrow. The table has the median error and ratio, and the worst."
    )
    figures = [
        charts.agreement(comparison, method, of=of)
        for method in comparison.moments
        for of in ("mean", "sd")
        if method != reference and (of == "mean" or not np.isnan(table.loc[method, "sd_ratio"]))
    ]
    found = findings.verdicts(comparison)
    notes = " ".join(note for note in comparison.notes if note not in (finding.text for finding in found))
    return Section(f"Agreement with {reference}", text, found, figures, [Table(notes, cells)])


def held_out(fits: Mapping[str, Fit], counts: Counts, seed: int) -> Section:
    table = compare_fits(fits, counts, cells=_CELLS, draws=_DRAWS, seed=seed)
    cells = pd.DataFrame({"Score (elpd)": _with_error(table["elpd"], table["se"])}).rename_axis("Method")
    text = "The log predictive density of cells hidden from the fit, scaled to the whole table. Higher is better."
    if len(fits) == 1:
        return Section("Held-out score", text, tables=[Table("", cells)])
    cells["Behind the best"] = ["–", *_with_error(-table["difference"], table["difference_se"]).iloc[1:]]
    caption = "The differences are paired by cell, so their standard errors are smaller than those of the scores."
    return Section("Held-out score", text, [findings.ranking(table)], [charts.scores(table)], [Table(caption, cells)])


def matching(fits: Mapping[str, Fit]) -> Section:
    matched = match_factors(fits)
    text = (
        "Factors can swap places without changing a model, so they are matched before they are compared. Each "
        f"dot is the correlation of a factor's item loadings with its match in {matched.reference}."
    )
    others = matched.similarity.drop(index=matched.reference)
    shown = {"Median": others.median(axis="columns"), "Least": others.min(axis="columns")}
    table = Table("", pd.DataFrame(shown).map("{:.2f}".format).rename_axis("Fit"))
    return Section("Matched factors", text, [findings.same_factors(matched)], [charts.matching(matched)], [table])


def replication(fit: Fit, seed: int, check: PredictiveCheck | None = None) -> Section:
    check = check or predictive_check(fit, seed=seed)
    table = check.statistics.summary()
    rows = {}
    for name, row in table.iterrows():
        spell = partial(share, like=row["observed"]) if name == ZEROS else number
        interval = f"{spell(row['low'])} to {spell(row['high'])}"
        rows[str(name).capitalize().replace("Sd", "SD")] = (spell(row["observed"]), spell(row["predicted"]), interval)
    cells = pd.DataFrame.from_dict(rows, orient="index", columns=["Data", "Model", "90% interval"])
    figures = [charts.zeros(check)] if ZEROS in table.index else []
    figures.append(charts.rootogram(check))
    text = (
        f"{len(check.statistics.replicates):,} tables were drawn from the fit by {fit.method}. If the model is right, "
        "the data looks like one of them."
    )
    if check.user_degrees is not None:
        figures += [charts.degrees(check, of="user"), charts.degrees(check, of="item")]
        text += " A degree is a user's or an item's number of stored pairs."
    caption = ""
    if check.share < 1:
        part = f"a random {share(check.share, like=check.share)} of the table"
        if check.user_degrees is not None and check.item_degrees is not None:
            n_users, n_items = len(check.user_degrees.observed), len(check.item_degrees.observed)
            part = f"the rows of {n_users:,} sampled users and, for their degrees, the columns of {n_items:,} items"
        caption = f"The table is large, so the model and the data are both taken on {part}."
    shown = Table(caption, cells.rename_axis("Statistic"))
    return Section("Tables drawn from the model", text, findings.replication(check), figures, [shown])


def intervals(fits: Mapping[str, Fit], counts: Counts | None, seed: int) -> Section:
    """The finding is of the last fit."""
    tables = {name: coverage(fit, counts, cells=_CELLS, draws=_DRAWS, seed=seed) for name, fit in fits.items()}
    last = list(fits)[-1]
    if counts is not None:
        which, text = "held-out", "The cells were hidden from the fit."
    elif fits[last].posterior.is_point:
        which, text = "fitted", "A point estimate is judged on the cells that it saw, which flatters it."
    else:
        which, text = "left-out", "Each cell is left out in turn by importance sampling."
    at = pd.DataFrame({name: 100 * table.loc[0.9] for name, table in tables.items()}).T
    shown = {"Stored values": _with_error(at["stored"], at["stored_se"], "%")}
    if at["cells"].notna().any():
        shown["All cells"] = _with_error(at["cells"], at["cells_se"], "%")
        text += " Zeros are easy to cover and can hide much, so stored values are also judged alone."
    table = Table("The share inside the 90% interval.", pd.DataFrame(shown).rename_axis("Method"))
    figure = charts.coverage(tables if len(tables) > 1 else tables[last])
    return Section("Predictive intervals", text, findings.intervals(tables[last], which), [figure], [table])


def leave_one_out(fit: Fit, seed: int) -> Section:
    result = loo(fit, cells=_CELLS, draws=_DRAWS, seed=seed)
    text = (
        f"PSIS-LOO on {len(result.cells):,} cells puts the log predictive density of the table at "
        f"{number(result.elpd)} ± {number(result.se)}, with {number(result.p_loo)} effective parameters. That has no "
        "grade, since it means something only beside another model's score, as compare_fits gives it. In "
        f"{result.unreliable:.0%} of the cells Pareto k is too high for them to be left out by reweighting."
    )
    worst = result.cells.nsmallest(8, "elpd")
    shown = {
        "Item": item_names(worst, "item"),
        "Value": worst["value"].map("{:,.10g}".format),
        "Log probability": worst["elpd"].map(number),
    }
    cells = pd.DataFrame(shown).set_axis(pd.Index([*map(printable, worst["user"])], name="User"))
    if fit.counts.shape[1] == 1:
        cells = cells.drop(columns="Item").rename_axis("Row")
    table = Table("The scored cells that surprise the model most.", cells)
    return Section("Leave-one-out", text, figures=[charts.loo(result)], tables=[table])


def factors(fit: Fit) -> Section:
    text = f"The strongest factors of the fit by {fit.method}, each with its share of the whole and its leading items."
    summaries = strongest_factors(fit, 5)
    return Section("What the factors stand for", text, findings.geography(summaries), summaries=summaries)


def regression(fit: Fit) -> Section:
    table = (summary := summarise_regression(fit)).table[["estimate", "standard_error", "low", "high", "p_value"]]
    table = table.set_axis(["Estimate", "Standard error", "Low", "High", "p"], axis="columns")
    table.index = pd.Index([f"{part}: {term}" for part, term in table.index], name="Parameter")
    text, *advice = summary.notes
    return Section(
        "Estimates", text, [Finding("caution", note) for note in advice], tables=[Table("", table.map(number))]
    )


def estimates(fit: Fit) -> Section:
    sites, posterior = continuous_sites(fit), fit.posterior

    def leading(values: Sites) -> Floats:
        return np.concatenate([np.ravel(values[site])[:_MAX_ENTRIES] for site in sites])

    names = pd.Index([name for site in sites for name in entry_names(fit, [site])[:_MAX_ENTRIES]], name="Parameter")
    table = pd.DataFrame({"Estimate": np.mean([*map(leading, posterior.for_means())], axis=0)}, names)
    if not posterior.is_point:
        table["Posterior sd"] = np.std([*map(leading, posterior.draws(_MANY_DRAWS, generator(0)))], axis=0)
    text = f"As found by {fit.method}. A site shows its first {_MAX_ENTRIES} entries at most."
    return Section("Estimates", text, tables=[Table("", table.map(number))])


def _with_error(values: pd.Series, errors: pd.Series, unit: str = "") -> pd.Series:
    def spell(value: float, error: float) -> str:
        if not np.isfinite(value + error):
            return number(value)
        places = 0 if error >= 10 else 1 if error >= 0.1 else 2
        return f"{value:,.{places}f}{unit} ± {error:,.{places}f}".replace("-", "−")

    return values.combine(errors, spell)
