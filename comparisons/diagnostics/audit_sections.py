"""An audit's answers as sections of a report, each with its picture."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from zipfact.comparisons.diagnostics import canvas as c
from zipfact.comparisons.diagnostics import charts
from zipfact.comparisons.diagnostics.agreement import Moments
from zipfact.comparisons.diagnostics.auditing import MIN_OVERLAP, Audit
from zipfact.comparisons.diagnostics.findings import Finding
from zipfact.comparisons.diagnostics.matching import SAME_FACTOR
from zipfact.comparisons.diagnostics.sections import Section
from zipfact.comparisons.diagnostics.verdicts import joined


def headline(audit: Audit) -> list[str]:
    doubted = [name for name, answer in audit.answers.items() if not answer.trusted]
    if not doubted:
        return ["The audit found nothing to distrust."]
    trusted = [name for name, answer in audit.answers.items() if answer.trusted and answer.exhibit is not None]
    return [f"Do not trust its {joined(doubted, 'or')}.", f"Its {joined(trusted)} can be trusted." if trusted else ""]


def section(audit: Audit, name: str) -> Section:
    answer, draw = audit.answers[name], {"means": _means, "intervals": _intervals, "lists": _lists, "factors": _factors}
    finding = Finding("good" if answer.trusted else "problem", f"{answer.finding} {answer.remedy}".strip())
    figures = [] if answer.exhibit is None else [draw[name](answer.exhibit)]
    return Section(name.capitalize(), answer.finding, [finding], figures)


def _means(both: list[Moments]) -> Figure:
    other = "another seed" if np.isnan(both[1].sd).all() else "the sampler"
    return charts.against("Expected counts of some cells", (other, "this fit"), both[1].mean, both[0].mean)


def _intervals(table: pd.DataFrame) -> Figure:
    figure, axes = c.panel("Intervals of the rates", "the interval's level", "share of the truth inside")
    axes.plot([0, 1], [0, 1], **c.GUIDE)
    for name, colour in c.coloured(reversed(table.columns)):
        axes.plot(table.index, table[name], "o-", color=colour, ms=4, label=c.label(name))
    c.plain_numbers(axes.xaxis, axes.yaxis, percent=True)
    return c.finished(figure, "best")


def _lists(kept: pd.Series) -> Figure:
    figure, axes = c.panel("A top ten under another seed", "items that stay", "share of the lists")
    shares = np.bincount((10 * kept).round().astype(int), minlength=11) / len(kept)
    axes.bar(range(11), shares, color=np.where(np.arange(11) >= 10 * MIN_OVERLAP, c.MODEL, c.ALARM))
    axes.set_xticks(range(11))
    c.plain_numbers(axes.yaxis, percent=True)
    return c.finished(figure)


def _factors(table: pd.DataFrame) -> Figure:
    figure, axes = c.panel("Factors under another seed", "share of the table", "likeness to its match")
    is_sound = (table["similarity"] >= SAME_FACTOR) & ~table["dead"] & (table["duplicate_of"] < 0)
    axes.axhline(SAME_FACTOR, **c.GUIDE)
    axes.scatter(table["share"], table["similarity"], s=26, c=np.where(is_sound, c.MODEL, c.ALARM), linewidths=0)
    for factor, row in table.nlargest(30, "share").iterrows():
        place = row["share"], row["similarity"]
        axes.annotate(str(factor), place, (3, 3), textcoords="offset points", fontsize=c.FONT - 2, color=c.MUTED)
    axes.set(xlim=(0, 1.1 * table["share"].max()), ylim=(min(table["similarity"].min(), 0) - 0.03, 1.08))
    c.round_ticks(axes.xaxis, 6)
    c.plain_numbers(axes.xaxis, percent=True)
    return c.finished(figure)
