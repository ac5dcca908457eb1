"""`Study`, which every experiment returns, and the preparations that they share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from zipfact.comparisons.evaluation.evaluating import Models, labelled_models
from zipfact.comparisons.plain import plain_rows
from zipfact.counts.holdout import dense_core
from zipfact.counts.splits import without_rare
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_whole
from zipfact.inference.api import checked_request, require_counts
from zipfact.models import AMPZIPF, BPF, GRZIPF, ZIPF, Regional
from zipfact.models.core.base import FactorModel
from zipfact.models.regional.places import with_regions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAPER_SHAPE = (4_734, 1_214)  # the table that the paper fitted AMP-ZIPF to, with 30 factors and 4 communities
PAPER_MODELS = (BPF(factors=30), ZIPF(factors=30), AMPZIPF(factors=30, communities=4), GRZIPF(factors=30))
WITH_REGIONAL = (*PAPER_MODELS, Regional())

Core = tuple[int, int] | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Study:
    """What a study found. Printing it shows the table and the notes. docs/studies.md explains the columns.

    Attributes:
        table: the findings.
        details: the longer tables behind them, by name.
        notes: how the study was run, such as that it used a core of the data.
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


class Setup(NamedTuple):
    models: dict[str, FactorModel]
    counts: Counts
    notes: list[str]


def prepared(models: Models, counts: Counts, factors: int | None, core: Core) -> Setup:
    """Label and check the models, and cut the table down if that is asked for or a model visits all its cells."""
    require_counts(counts)
    named = {}
    for label, model in labelled_models(models).items():
        if not isinstance(model, FactorModel):
            raise InputError(f"{label} has no tastes to study. Choose factor models, such as bpf and gr-zipf.")
        named[label] = model if factors is None else replace(model, factors=factors)
    if not named:
        raise InputError("Give at least one model to study.")
    counts, notes = with_regions(counts), []
    cells = counts.shape[0] * counts.shape[1]
    costly = [label for label, model in named.items() if model.likelihood_terms(counts) >= cells > 2 * counts.nonzeros]
    if core is None and costly and cells > PAPER_SHAPE[0] * PAPER_SHAPE[1]:
        core = PAPER_SHAPE
        notes.append(
            f"Every cell is visited by {' and '.join(costly)}, so the table was cut down. --core sets its size."
        )
    if core is not None:
        if not isinstance(core, tuple | list) or len(core) != 2:
            raise InputError(f"core takes the numbers of users and of items, such as 2000,500, not {core!r}.")
        for length in core:
            require_whole("core", length)
        counts = without_rare(dense_core(counts, *core), 1, 1)
    for model in named.values():
        checked_request(model, counts, None)
    size = f"{counts.shape[0]:,} users × {counts.shape[1]:,} items with {counts.nonzeros:,} pairs ({counts.kind})"
    return Setup(named, counts, [*notes, f"Run on {size}{'' if core is None else ': the busiest of each'}."])


def require_plain_tastes(models: Mapping[str, FactorModel]) -> None:
    for label, model in models.items():
        if len(model.sites["item_taste"]) != 2:
            raise InputError(
                f"This study reads one loading for each item and factor, which {label} lacks. Leave it out."
            )
