"""Each diagnostic as a matplotlib figure. Where a plot takes a result or a `Fit`, a fit is checked first."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from zipfact.comparisons.diagnostics import canvas as c
from zipfact.comparisons.diagnostics import elpd, intervals
from zipfact.comparisons.diagnostics.calibration import GRID, Calibration, band
from zipfact.comparisons.diagnostics.comparing import Comparison
from zipfact.comparisons.diagnostics.factor_summary import strongest_factors
from zipfact.comparisons.diagnostics.matching import SAME_FACTOR, Matching, match_factors
from zipfact.comparisons.diagnostics.predictive import ZEROS, PredictiveCheck, predictive_check
from zipfact.comparisons.diagnostics.subjects import OBJECTIVES, chains_of
from zipfact.errors import InputError, require_choice
from zipfact.inference.fit import Fit, require_fit

Result = TypeVar("Result")

_TALLEST_ZEROS = 25  # times the next bar, beyond which the zeros would flatten a rootogram


def objective(fit: Fit) -> Figure:
    """The objective as the fit went on; for a sampler, the log joint of each chain."""
    require_fit(fit)
    chains = chains_of(fit)
    name = OBJECTIVES.get(fit.objective_name, fit.objective_name)
    figure, axes = c.panel(f"Progress of {fit.method}", "evaluation" if chains is None else "kept draw", name)
    traces = np.atleast_2d(fit.objective if chains is None else chains.statistics["lp"])
    width = 0.5 if chains is not None or fit.objective_name == "elbo_estimate" else 1.8
    for trace, colour in c.coloured(traces):
        axes.plot(1 + np.arange(len(trace)), trace, color=colour, marker="o" * (len(trace) < 3), linewidth=width)
    # The first steps gain so much that they would hide whether the last ones still do.
    later = traces[:, traces.shape[1] // 20 :]
    if chains is None and (span := np.ptp(later)) > 1e-6 * np.abs(later).max():
        axes.set_ylim(later.min() - 0.05 * span, later.max() + 0.08 * span)
    c.round_ticks(axes.xaxis, 6, whole=True)
    return c.finished(figure)


def zeros(check: PredictiveCheck | Fit) -> Figure:
    """The share of zeros in tables drawn from the fit, and in the data."""
    statistics = _result(check, PredictiveCheck, predictive_check).statistics
    if ZEROS not in statistics.observed:
        raise InputError("This model reads stored pairs only, so it says nothing of zeros. Try the rootogram.")
    figure, axes = c.panel("Share of zeros", "cells that are zero", "drawn tables")
    drawn = statistics.replicates[ZEROS]
    steps = np.diff(np.unique(drawn))
    # Shares are multiples of one step, and bins that cut across steps would show a comb.
    step = steps.min() if len(steps) else 1e-3
    width = step * np.ceil((np.ptp(drawn) / step + 1) / 20)
    bins = np.arange(drawn.min() - step / 2, drawn.max() + width, width)
    axes.hist(drawn, list(bins), color=c.MODEL, alpha=0.75, edgecolor=c.MODEL, linewidth=0.6, label="model")
    axes.axvline(statistics.observed[ZEROS], ymax=0.8, color=c.INK, linewidth=2, label="data")
    c.round_ticks(axes.xaxis, 5)
    c.round_ticks(axes.yaxis, 5, whole=True)
    axes.margins(x=0.1, y=0.25)
    c.plain_numbers(axes.xaxis, percent=True)
    return c.finished(figure, "best")


def rootogram(check: PredictiveCheck | Fit) -> Figure:
    """How many cells hold each value, on a square-root scale, with the model's 90% intervals."""
    bars = _result(check, PredictiveCheck, predictive_check).values.summary()
    first, *rest = bars["observed"]
    dwarfs = bars.index[0] in ("0", "absent") and first > _TALLEST_ZEROS * max(rest)
    bars = bars.iloc[int(dwarfs) :]
    figure, axes = c.panel("Rootogram", "value (zeros left out)" if dwarfs else "value", "cells (square-root scale)")
    places, roots = np.arange(len(bars)), np.sqrt(bars)
    axes.bar(places, roots["observed"], color=c.DATA, label="data")
    axes.vlines(places, roots["low"], roots["high"], color=c.MODEL, linewidth=2)
    axes.plot(places, roots["predicted"], "o", color=c.MODEL, ms=4.5, clip_on=False, label="model, 90% interval")
    shown = places[:: -(-len(bars) * (2 + max(map(len, bars.index))) // 50)]
    axes.set_xticks(shown, list(bars.index[shown]))
    top = 1.15 * axes.get_ylim()[1]
    axes.set_ylim(0, top)
    heights = np.unique([round(float(f"{root**2:.1g}")) for root in np.linspace(0, top, 6)])
    heights = heights[heights <= top**2]
    axes.set_yticks(np.sqrt(heights), [f"{height:,}" for height in heights])
    return c.finished(figure, "best")


def degrees(check: PredictiveCheck | Fit, *, of: Literal["user", "item"] = "user") -> Figure:
    """The share of the users, or items, that have at least so many pairs, with the model's 90% band."""
    require_choice("of", of, ("user", "item"))
    found = getattr(_result(check, PredictiveCheck, predictive_check), f"{of}_degrees")
    if found is None:
        raise InputError("Degrees need a table of users and items, and a model of which pairs are stored.")
    tables = np.sort(np.vstack([found.observed, found.replicates]), axis=1)
    sizes = np.unique(np.geomspace(1, max(tables.max(), 1) + 1, 200).round())
    shares = np.array([1 - np.searchsorted(table, sizes) / len(table) for table in tables])
    low, middle, high = np.quantile(shares[1:], [0.05, 0.5, 0.95], axis=0)

    figure, axes = c.panel(f"Degrees of {of}s", "pairs", f"{of}s with at least so many")
    axes.fill_between(sizes, low, high, color=c.MODEL, alpha=0.22, linewidth=0, step="post")
    axes.step(sizes, middle, where="post", color=c.MODEL, linewidth=1.4, label="model, 90% band")
    axes.step(sizes, shares[0], where="post", color=c.INK, linewidth=1.6, label="data")
    axes.set(xlim=(1, sizes[-1]), ylim=(0.7 / tables.shape[1], 1.2))
    c.logarithmic(axes, "x")
    c.logarithmic(axes, "y", percent=True)
    return c.finished(figure, "lower left")


def coverage(tables: pd.DataFrame | Fit | Mapping[str, pd.DataFrame | Fit]) -> Figure:
    """How many stored values fall in their predictive intervals, against how many should: of one fit or several."""
    by_name = tables if isinstance(tables, Mapping) else {"found, ± 2 standard errors": tables}
    figure, axes = c.panel("Coverage of stored values", "level of the interval", "share of values inside")
    axes.plot([0, 1], [0, 1], **c.GUIDE, label="as claimed")
    for name, colour in c.coloured(by_name):
        table = _table(_result(by_name[name], pd.DataFrame, intervals.coverage), "stored_se", "coverage").sort_index()
        found, low, high = (table["stored"] + errors * table["stored_se"] for errors in (0, -2, 2))
        axes.fill_between(table.index, low, high, color=colour, alpha=0.2 / len(by_name), linewidth=0)
        axes.plot(table.index, found, "o-", color=colour, markersize=3.5, linewidth=1.4, label=c.label(name))
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    c.plain_numbers(axes.xaxis, axes.yaxis, percent=True)
    return c.finished(figure, "best")


def loo(result: elpd.LOO | Fit) -> Figure:
    """The Pareto k of each scored cell, against how surprising the cell is."""
    result = _result(result, elpd.LOO, elpd.loo)
    figure, axes = c.panel(
        "Reliability of leave-one-out", "surprise when left out (−log probability)", "Pareto k of the cell"
    )
    finite = result.cells[["elpd", "pareto_k"]].replace([np.inf, -np.inf], np.nan)
    edge = finite.abs().max().fillna(1)  # an infinite figure is drawn at the edge
    for stored, cells in result.cells.groupby("stored"):
        x, y = (-cells["elpd"]).clip(upper=edge["elpd"]), cells["pareto_k"].clip(upper=max(edge["pareto_k"], 1))
        colour, name = (c.MODEL, "stored pairs") if stored else (c.SERIES[1], "zeros")
        axes.scatter(x, y, s=9, linewidths=0, alpha=0.5, color=colour, label=name)
    axes.axhline(result.good_k, **c.GUIDE, label="unreliable above")
    return c.finished(figure, "best")


def scores(table: pd.DataFrame) -> Figure:
    """The table of `compare_fits`: each fit's distance from the best, with two standard errors."""
    table = _table(table, "difference_se", "compare_fits")
    return c.differences(table["difference"], table["difference_se"], "elpd less the best")


def agreement(comparison: Comparison, method: str, *, of: Literal["mean", "sd"] = "mean") -> Figure:
    """A method's posterior means, or standard deviations, against those of the comparison's reference."""
    moments = _result(comparison, Comparison).moments
    require_choice("method", method, moments)
    require_choice("of", of, ("mean", "sd"))
    x, y = (getattr(moments[name], of) for name in (comparison.reference, method))
    if np.isnan(x).all() or np.isnan(y).all():
        raise InputError("A point estimate has no standard deviations. Plot the means.")
    title = f"Posterior {'means' if of == 'mean' else 'standard deviations'}"
    return against(f"{title}: {method}", (comparison.reference, method), x, y)


def against(title: str, names: tuple[str, str], x: Any, y: Any) -> Figure:
    """Two sets of figures that should be equal."""
    figure, axes = c.panel(title, *names)
    low, high = np.nanmin([x, y]), np.nanmax([x, y])
    is_wide = low > 0 and high > 30 * low
    margin = 0.08 * (high - low) + 0.05 * abs(high) or 1
    ends = (max(low, high / 1e6) / 1.3, high * 1.3) if is_wide else (low - margin, high + margin)
    few = len(np.unique(x)) < 50
    axes.plot(ends, ends, **c.GUIDE)
    axes.scatter(x, y, s=30 if few else 8, alpha=0.9 if few else 0.4, color=c.MODEL, linewidths=0)
    axes.set(xlim=ends, ylim=ends)
    c.round_ticks(axes.xaxis, 6)
    c.logarithmic(axes, "xy" if is_wide else "")
    return c.finished(figure)


def calibration(result: Calibration) -> Figure:
    """How far each quantity's ranks are from even. A calibrated method stays inside the band.

    A curve that is high on the left and low on the right means intervals that are too narrow.
    """
    ranks = _result(result, Calibration).ranks
    figure, axes = c.panel(
        "Calibration", "rank of the truth among the draws", "excess share at or below", c.HEIGHT + 0.5
    )
    places = np.array([0, *GRID, 1])
    low, high = (np.pad(edge - GRID, 1) for edge in band(*ranks.shape))
    axes.fill_between(places, low, high, color=c.DATA, alpha=0.45, linewidth=0)
    for name, colour in c.coloured(ranks):
        below = (ranks[name].to_numpy()[:, None] <= places).mean(axis=0)
        axes.plot(places, below - places, color=colour, linewidth=1.5, label=c.label(name))
    c.plain_numbers(axes.xaxis, axes.yaxis, percent=True)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=c.FONT - 1, labelcolor=c.INK)
    return c.finished(figure)


def matching(result: Matching | Fit) -> Figure:
    """How like the reference's each matched factor is, in each fit or chain."""
    result = _result(result, Matching, match_factors)
    table = result.similarity.drop(index=result.reference if len(result.similarity) > 1 else [])
    height = max(c.HEIGHT, 1 + 0.25 * len(table))
    figure, axes = c.panel("Matched factors", f"correlation with {c.label(result.reference)}", "", height)
    axes.axvline(SAME_FACTOR, **c.GUIDE)
    for place, (_, row) in enumerate(table.iterrows()):
        colours = np.where(row >= SAME_FACTOR, c.MODEL, c.ALARM)
        axes.scatter(row, place + np.linspace(-0.2, 0.2, len(row) + 2)[1:-1], s=26, c=colours, alpha=0.7, linewidths=0)
    axes.set_yticks(range(len(table)), [c.label(name) for name in table.index])
    axes.set(xlim=(min(table.min(axis=None), 0) - 0.03, 1.03), ylim=(len(table) - 0.5, -0.5))
    return c.finished(figure)


def factors(fit: Fit, *, n: int = 6) -> Figure:
    """The `n` leading items of each of the strongest factors, by title or id."""
    summaries = strongest_factors(fit, n)
    columns = min(len(summaries), 3)
    rows = -(-len(summaries) // columns)
    figure = c.new_figure(3.4 * columns, (0.6 + 0.25 * n) * rows)
    for place, summary in enumerate(summaries, 1):
        axes = c.styled(figure.add_subplot(rows, columns, place), f"Factor {summary.factor}: {summary.share:.0%}")
        axes.barh(range(len(summary.items)), summary.items, color=c.MODEL, alpha=0.25)
        for row, name in enumerate(summary.items.index):
            axes.text(0.015, row, c.label(name), va="center", fontsize=c.FONT - 0.5, color=c.INK)
        axes.set(xlim=(0, 1.05), ylim=(n - 0.5, -0.5))
        axes.set_axis_off()
    return c.finished(figure)


def _result(source: Any, kind: type[Result], check: Callable[[Fit], Result] | None = None) -> Result:
    if check is not None and isinstance(source, Fit):
        return check(source)
    if not isinstance(source, kind):
        wanted = f"a {kind.__name__}{' or a Fit' if check else ''}"
        raise InputError(f"This plot takes {wanted}, not {type(source).__name__}.")
    return source


def _table(table: pd.DataFrame, column: str, maker: str) -> pd.DataFrame:
    if column not in getattr(table, "columns", ()):
        raise InputError(f"This plot takes the table that zipfact.diagnostics.{maker} gives.")
    return table
