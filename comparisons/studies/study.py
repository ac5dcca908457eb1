"""`Study`, which every experiment returns, and the preparations that they share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypedDict

import pandas as pd

from zipfact.comparisons.evaluation.evaluating import Models, labelled_models
from zipfact.comparisons.fitter import convergence_notes, quiet_fit
from zipfact.comparisons.plain import plain_rows
from zipfact.counts.holdout import dense_core
from zipfact.counts.splits import without_rare
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_choice, require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.request import completed_request, require_counts
from zipfact.models import AMPZIPF, BPF, GRZIPF, ZIPF, Regional
from zipfact.models.core.base import FactorModel
from zipfact.models.regional.places import with_regions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAPER_SHAPE = (4_734, 1_214)  # the table that the paper fitted AMP-ZIPF to, with 30 factors and 4 communities
PAPER_MODELS = (BPF(factors=30), ZIPF(factors=30), AMPZIPF(factors=30, communities=4), GRZIPF(factors=30))
WITH_REGIONAL = (*PAPER_MODELS, Regional())


class Options(TypedDict, total=False):
    """What every study takes."""

    factors: int | None
    core: tuple[int, int] | None
    sweeps: int | None
    threads: int | None
    seed: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Study:
    """What a study found. Printing it shows the table and the notes. Each study's docstring explains its columns.

    Attributes:
        table: the findings.
        details: the longer tables behind them, by name.
        notes: how the study was run, such as on the paper's 4,734 × 1,214 where a model visits every cell.
    """

    table: pd.DataFrame
    details: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    notes: Sequence[str]
    _draw: Callable[[Any], "Figure"]  # takes the module of plots, which loads matplotlib

    def plot(self) -> "Figure":
        """A matplotlib figure of the findings."""
        from zipfact.comparisons.studies import figures

        return self._draw(figures)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON: each table as a list of rows, with None for a figure that does not apply."""
        tables = {"table": self.table, **self.details}
        rows = {name: list(plain_rows(table.reset_index()).values()) for name, table in tables.items()}
        return {**rows, "notes": list(self.notes)}

    def __repr__(self) -> str:
        return "\n".join([self.table.to_string(float_format="{:.4f}".format, na_rep="-"), "", *self.notes])


class Setup:
    """A study's models by label, and its table, cut down if that is asked for or a model visits all its cells."""

    def __init__(self, models: Models, counts: Counts, options: Options, *, reads_loadings: bool = True) -> None:
        for name in options:
            require_choice("An option of a study", name, [*Options.__annotations__])
        require_counts(counts)
        self.seed, self.notes = options.get("seed", 0), list[str]()
        require_whole("seed", self.seed, least=0)
        self.options: dict[str, Any] = {"sweeps": options.get("sweeps"), "threads": options.get("threads")}
        self.models: dict[str, FactorModel] = {}
        for label, model in labelled_models(models).items():
            if not isinstance(model, FactorModel):
                raise InputError(f"{label} has no latent factors to study. Choose a model that has, such as bpf.")
            if reads_loadings and len(model.sites["item_taste"]) != 2:
                raise InputError(f"This study reads one loading for each item and factor. Leave out {label}.")
            self.models[label] = model if (size := options.get("factors")) is None else replace(model, factors=size)
        if not self.models:
            raise InputError("Give at least one model to study.")
        self.counts = self._cut_down(with_regions(counts), options.get("core"))
        for model in self.models.values():
            completed_request(model, self.counts, None)
        self._unconverged: list[str] = []

    def fit(self, label: str, model: FactorModel, counts: Counts, seed: int | None = None) -> Fit:
        fitted = quiet_fit(model, counts, seed=self.seed if seed is None else seed, **self.options)
        self._unconverged += [] if fitted.converged else [label]
        return fitted

    def study(self, table: pd.DataFrame, draw: Callable[[Any], "Figure"], *notes: str, **details: Any) -> Study:
        every = [*self.notes, *notes, *convergence_notes(self._unconverged)]
        return Study(table=table, details=details, notes=every, _draw=draw)

    def _cut_down(self, counts: Counts, core: tuple[int, int] | None) -> Counts:
        cells = math.prod(counts.shape)
        costly = [label for label, model in self.models.items() if model.likelihood_terms(counts) >= cells]
        if core is None and costly and cells > max(math.prod(PAPER_SHAPE), 2 * counts.nonzeros):
            core, names = PAPER_SHAPE, " and ".join(costly)
            self.notes.append(f"Every cell is visited by {names}, so the table was cut down. --core sets its size.")
        if core is not None:
            if not isinstance(core, tuple | list) or len(core) != 2:
                raise InputError(f"core takes the numbers of users and of items, such as 2000,500, not {core!r}.")
            for length in core:
                require_whole("core", length)
            counts = without_rare(dense_core(counts, *core), 1, 1)
        size = f"{counts.shape[0]:,} users × {counts.shape[1]:,} items with {counts.nonzeros:,} pairs ({counts.kind})"
        self.notes.append(f"Run on {size}{'' if core is None else ': the busiest of each'}.")
        return counts
