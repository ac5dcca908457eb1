"""The plot for choosing the number of factors."""

import pandas as pd
from matplotlib.figure import Figure

from zipfact.comparisons.diagnostics import canvas
from zipfact.errors import InputError


def factor_choice(table: pd.DataFrame) -> Figure:
    """Held-out likelihood and stability, from `single_cell.choose_factors`. Choose where both are still high."""
    if not (isinstance(table, pd.DataFrame) and {"held_out", "stability", "least_stable", "spare"} <= {*table}):
        raise InputError("factor_choice takes the table that zipfact.single_cell.choose_factors returns.")
    figure, line = canvas.new_figure(2 * canvas.WIDTH), {"marker": "o", "markersize": 4.5, "linewidth": 2}
    left, right = figure.subplots(1, 2)
    canvas.styled(left, "Held-out likelihood", "Factors", "Nats a molecule, above one factor")
    canvas.styled(right, "Stability over seeds", "Factors", "Cosine between two seeds' factors")
    left.plot(table["held_out"], color=canvas.MODEL, **line)
    right.plot(table["stability"], color=canvas.MODEL, label="Mean", **line)
    right.plot(table["least_stable"], color=canvas.SERIES[1], label="Least stable factor", **line)
    if len(spare := table[table["spare"] > 0]):
        left.plot(spare["held_out"], "x", color=canvas.ALARM, markersize=9, label="Has dead or duplicate factors")
    right.set_ylim(min(table["least_stable"].min() - 0.03, 0), 1.03)
    for axes in (left, right):
        canvas.round_ticks(axes.xaxis, 10, whole=True)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize=canvas.FONT - 1, labelcolor=canvas.INK)
    return canvas.finished(figure)
