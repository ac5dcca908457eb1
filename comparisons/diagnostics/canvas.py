"""The look that all plots share. It is set on each figure, so that matplotlib's settings and pyplot stay untouched."""

from collections.abc import Iterable
from io import BytesIO
from itertools import cycle
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from zipfact.counts.ids import printable

INK, MUTED, RULE = "#1c2430", "#5b6675", "#dfe3e9"
MODEL, DATA, ALARM = "#2a6fb5", "#b9c1cc", "#c8501e"
# Told apart with any common kind of colour blindness.
SERIES = (MODEL, "#e08a00", "#009e73", "#b5589a", "#56b4e9", ALARM, "#7a7a00", MUTED)
WIDTH, HEIGHT, FONT = 4.6, 3.2, 10.0
GUIDE: dict[str, Any] = {"color": INK, "linewidth": 1, "linestyle": (0, (4, 3))}  # a line to read the data against
_LONGEST_LABEL = 36


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain Figure only once pyplot has been loaded."""
        return as_png(self, dpi=120)


def new_figure(width: float = WIDTH, height: float = HEIGHT) -> Figure:
    figure = _Figure((width, height), layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    return figure


def panel(title: str, x: str, y: str, height: float = HEIGHT) -> tuple[Figure, Axes]:
    figure = new_figure(height=height)
    return figure, styled(figure.add_subplot(), title, x, y)


def styled(axes: Axes, title: str, x: str = "", y: str = "") -> Axes:
    axes.set_title(title, loc="left", fontsize=FONT + 1, fontweight="bold", color=INK, pad=9)
    axes.set_xlabel(x, fontsize=FONT, color=MUTED)
    axes.set_ylabel(y, fontsize=FONT, color=MUTED)
    axes.tick_params(length=0, pad=4, labelsize=FONT - 0.5, labelcolor=MUTED)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(DATA)
    axes.set(facecolor="white", axisbelow=True)
    axes.grid(axis="y", color=RULE, linewidth=0.7)
    plain_numbers(axes.xaxis, axes.yaxis)
    return axes


def plain_numbers(*axes: Axis, percent: bool = False) -> None:
    def spell(value: float, _: object) -> str:
        value = round(100 * value if percent else value, 12) + 0.0
        return f"{value:,.10g}".replace("-", "−") + "%" * percent

    for axis in axes:
        axis.set_major_formatter(FuncFormatter(spell))


def round_ticks(axis: Axis, most: int, whole: bool = False) -> None:
    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], integer=whole))


def logarithmic(axes: Axes, which: str, percent: bool = False) -> None:
    """Call it once the data is drawn."""
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,), numticks=6))
        axis.set_minor_locator(NullLocator())
        plain_numbers(axis, percent=percent)


def coloured(names: Iterable[Any]) -> list[tuple[Any, str]]:
    return list(zip(names, cycle(SERIES), strict=False))


def label(text: object) -> str:
    """A user's text on one line of bounded length."""
    line = printable(text, _LONGEST_LABEL)
    return f" {line}" if line.startswith("_") else line  # a legend would leave it out


def finished(figure: Figure, legend: Literal["best", "lower left"] | None = None) -> Figure:
    """Add the legend at this place, and keep every text from being read as mathtext or TeX."""
    if legend is not None:
        look = {"edgecolor": "white", "facecolor": "white", "framealpha": 0.85, "handlelength": 1.4}
        figure.axes[0].legend(loc=legend, fontsize=FONT - 1, labelcolor=INK, **look)
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
    return figure


def differences(values: pd.Series, errors: pd.Series, title: str) -> Figure:
    """A row for each label, with two standard errors to either side."""
    figure, axes = panel(title, "± 2 standard errors", "", max(HEIGHT, 0.3 * len(values)))
    axes.axvline(0, **GUIDE)
    axes.errorbar(values.replace(-np.inf, np.nan), range(len(values)), xerr=2 * errors, fmt="o", color=MODEL, lw=2)
    axes.set_yticks(
        range(len(values)), [label(", ".join(one) if isinstance(one, tuple) else one) for one in values.index]
    )
    axes.set_ylim(len(values) - 0.5, -0.5)
    round_ticks(axes.xaxis, 4)
    return finished(figure)


def as_png(figure: Figure, dpi: int) -> bytes:
    stream = BytesIO()
    figure.savefig(stream, format="png", dpi=dpi, metadata={"Software": None})
    return stream.getvalue()
