"""The studies' figures."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.figure import Figure

from zipfact.comparisons.diagnostics import canvas

_MAX_REGIONS = 8
_SHARES = {"strength": "share of the region's strength", "largest": "share of items led by the factor"}
_CURVES = {"if_exposed": "stored pairs, if exposed", "stored": "stored pairs", "zeros": "zeros"}


def factors_by_region(shares: Mapping[str, pd.DataFrame]) -> Figure:
    """Two heat maps for each fit. Factors are sorted by the region that they favour, so geography shows as steps."""
    regions = {name: table.index.unique("region")[:_MAX_REGIONS] for name, table in shares.items()}
    figure = canvas.new_figure(2.1 * canvas.WIDTH, sum(0.65 + 0.17 * len(shown) for shown in regions.values()) + 0.4)
    grid = figure.subplots(len(shares), len(_SHARES), squeeze=False, sharey="row")
    colours = LinearSegmentedColormap.from_list("shares", ["white", canvas.MODEL, canvas.INK])
    for row, (name, table) in zip(grid, shares.items(), strict=True):
        maps = {column: table[column].unstack().loc[regions[name]].to_numpy() for column in _SHARES}
        order = np.lexsort((-maps["strength"].max(axis=0), maps["strength"].argmax(axis=0)))
        for axes, (column, meaning) in zip(row, _SHARES.items(), strict=True):
            image = axes.imshow(maps[column][:, order], cmap=colours, norm=PowerNorm(0.5, 0, 1), aspect="auto")
            canvas.styled(axes, f"{canvas.label(name)}: {meaning}", "factors" if row[0] is grid[-1, 0] else "")
            axes.grid(False)
            axes.set_xticks([])
        row[0].set_yticks(range(len(regions[name])), [canvas.label(region or "no region") for region in regions[name]])
    scale = figure.colorbar(image, ax=grid, ticks=[0, 0.03, 0.1, 0.25, 0.5, 1], aspect=40)
    canvas.plain_numbers(scale.ax.yaxis, percent=True)
    scale.ax.tick_params(labelsize=canvas.FONT - 0.5, labelcolor=canvas.MUTED)
    return canvas.finished(figure)


def curves(table: pd.DataFrame) -> Figure:
    figure = canvas.new_figure(2.1 * canvas.WIDTH, 1.7 * canvas.HEIGHT)
    grid = figure.subplots(2, len(_CURVES), sharex=True)
    for row, (prefix, part) in zip(grid, {"": "Fitted", "held_out_": "Held-out"}.items(), strict=True):
        for axes, (column, meaning) in zip(row, _CURVES.items(), strict=True):
            canvas.styled(axes, f"{part} {meaning}", "sweeps" * bool(prefix), "mean log-probability" * (axes is row[0]))
            for name, colour in canvas.coloured(table.index.unique("model")):
                axes.plot(table.xs(name)[prefix + column], color=colour, label=canvas.label(name))
            canvas.logarithmic(axes, "x")
    return canvas.finished(figure, legend="best")


def intervals(table: pd.DataFrame, column: str, title: str) -> Figure:
    table = table[table[column].notna()]
    return canvas.differences(table[column], table["standard_error"], title)
