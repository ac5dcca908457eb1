"""`compare`: one model, several methods, one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from zipfact.comparisons.agreement import Moments, agreement, held_out_density, moments
from zipfact.comparisons.plain import plain_rows
from zipfact.comparisons.verdicts import judge
from zipfact.counts.holdout import dense_core, hold_out_cells
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_between, require_whole
from zipfact.inference.api import checked_request, fit, require_counts
from zipfact.inference.elementwise.ascent import bound_request
from zipfact.inference.elementwise.model import Custom, ProgramModel
from zipfact.inference.elementwise.programs import open_program
from zipfact.inference.methods import CAVI, NUTS, Method, as_method
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import Mixing, mixing
from zipfact.inference.registry import methods_of
from zipfact.models.core.base import FactorModel, Model, require_model

CORE_SHAPE = (120, 80)  # smaller cores of real data have too many modes to compare on
MAX_NUTS_TERMS = 12_000
SMALL_TABLE_RESTARTS = 10
_SMALL_TABLE_SWEEPS = 2_000
_CUSTOM_DRAWS = 4_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison:
    """What `compare` returns. Printing it shows the table, the verdicts and the notes.

    Attributes:
        table: one row per method. docs/comparing.md explains the columns.
        reference: the last method, which the others are measured against.
        quantity: what was compared in each cell.
        verdicts: a sentence for each method that could be judged; empty if the reference's chains disagree.
        notes: whatever limits the comparison, such as that it ran on a core.
        core: the (users, items) of the dense core, or None if all the data was used.
        fits: each method's fit, made without the held-out cells.
        moments: each method's posterior mean and sd of what was compared.
        counts: the table or its core, before any cell was hidden. None for a `Custom` program.
    """

    table: pd.DataFrame
    reference: str
    quantity: str
    verdicts: Mapping[str, str]
    notes: Sequence[str]
    core: tuple[int, int] | None
    fits: Mapping[str, Fit]
    moments: Mapping[str, Moments] = field(default_factory=dict)
    counts: Counts | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for a figure that does not apply."""
        return {
            "reference": self.reference,
            "quantity": self.quantity,
            "methods": plain_rows(self.table),
            "verdicts": dict(self.verdicts),
            "notes": list(self.notes),
            "core": None if self.core is None else dict(zip(("users", "items"), self.core, strict=True)),
        }

    def __repr__(self) -> str:
        digits = {"held_out_lpd": 4, "seconds": 1, "ess": 0, "divergences": 0}
        formats = {name: f"{{:.{digits.get(name, 3)}f}}".format for name in self.table}
        table = self.table.rename_axis(None).to_string(formatters=formats, na_rep="-")
        where = "entry" if any(isinstance(one.model, ProgramModel) for one in self.fits.values()) else "cell"
        heading = f"Posterior of the quantity {self.quantity!r} in each {where}, against {self.reference}"
        return "\n".join([heading, "", table, "", *self.verdicts.values(), *self.notes])


def compare(
    model: Model | Custom,
    counts: Counts | Mapping[str, Any],
    *,
    methods: Sequence[str | Method] | None = None,
    quantity: str = "expected",
    held_out: float = 0.1,
    threads: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Comparison:
    """Fit a model by several methods and measure each against the last.

    If a method is NUTS and a factor model's likelihood has more than 12,000 terms, all run on a dense core of the data.

    Args:
        methods: names or `zipfact.methods` objects. By default the model's best, numpyro-svi and numpyro-nuts.
        quantity: which of the model's `quantities` to compare. Of a `Custom` program all continuous sites are
            compared entry by entry, unless this names one of them or a deterministic site.
        held_out: the share of cells hidden from every fit, to score predictions on. 0 hides none, as does `Custom`.
    """
    require_whole("seed", seed, least=0)
    if isinstance(model, Custom):
        chosen = _chosen(_default_custom_methods(model, counts) if methods is None else methods)
        return _compare_custom(model, counts, chosen, quantity, threads=threads, seed=seed, progress=progress)
    require_model(model)
    require_counts(counts)
    assert isinstance(counts, Counts)
    if held_out != 0:
        require_between("held_out", held_out, high=1)
    model.quantity(quantity)
    chosen = _chosen(default_methods(model) if methods is None else methods)

    notes, core = [], None
    has_nuts = any(isinstance(method, NUTS) for method in chosen)
    if has_nuts and isinstance(model, FactorModel) and model.likelihood_terms(counts) > MAX_NUTS_TERMS:
        whole, counts = counts, dense_core(counts, *CORE_SHAPE)
        core = counts.shape
        notes.append(
            f"{whole.shape[0]:,} users × {whole.shape[1]:,} items are too many for NUTS, so every method ran on a "
            f"dense core of {core[0]} × {core[1]} with {counts.nonzeros:,} pairs: what is left after dropping, again "
            "and again, the tenth of the users and of the items that have the fewest pairs."
        )
    model, is_small = model.for_counts(counts), model.likelihood_terms(counts) <= MAX_NUTS_TERMS
    rng = np.random.default_rng(seed)
    train, test = hold_out_cells(counts, held_out, rng) if held_out else (counts, None)
    for method in chosen:
        checked_request(model, train, method)

    fits = {}
    for method in chosen:
        thorough = isinstance(method, CAVI) and is_small
        effort: dict[str, Any] = {"restarts": SMALL_TABLE_RESTARTS, "sweeps": _SMALL_TABLE_SWEEPS} if thorough else {}
        fits[method.name] = fit(model, train, method=method, threads=threads, seed=seed, progress=progress, **effort)
        if thorough:
            notes.append(f"cavi is the best of {SMALL_TABLE_RESTARTS} starts, and its time covers them all.")

    summaries = {name: moments(one, quantity, rng) for name, one in fits.items()}
    scores = {name: np.nan if test is None else held_out_density(one, test, rng) for name, one in fits.items()}
    return replace(_tabulated(fits, summaries, scores, quantity, notes), core=core, counts=counts)


def _tabulated(
    fits: Mapping[str, Fit],
    summaries: Mapping[str, Moments],
    scores: Mapping[str, float],
    quantity: str,
    notes: list[str],
) -> Comparison:
    reference = list(fits)[-1]
    rows = {
        name: {
            **agreement(summaries[name], summaries[reference])._asdict(),
            "held_out_lpd": scores.get(name, np.nan),
            "seconds": one.seconds,
            **_chain_figures(one),
        }
        for name, one in fits.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    verdicts, doubts = judge(table, reference)
    return Comparison(
        table=table,
        reference=reference,
        quantity=quantity,
        verdicts=verdicts,
        notes=doubts + notes,
        core=None,
        fits=fits,
        moments=summaries,
    )


def _default_custom_methods(custom: Custom, data: Any) -> list[str]:
    framework = open_program(custom.program, data).framework
    return ["cavi", f"{framework}-svi", f"{framework}-nuts"]


def _compare_custom(custom: Custom, data: Any, chosen: list[Method], quantity: str, **options: Any) -> Comparison:
    """Sites are compared entry by entry, so the other methods start from cavi's fit, to share its order of labels."""
    bound = [bound_request(custom, data, method)[0] for method in chosen]
    entries = bound[0].entries(None if quantity == "expected" else quantity)
    first = {method.name: fit(custom, data, method=method, **options) for method in chosen if isinstance(method, CAVI)}
    fits = {
        method.name: first.get(method.name) or fit(custom, data, method=method, init=first.get("cavi"), **options)
        for method in chosen
    }
    rng, summaries = np.random.default_rng(options["seed"]), {}
    for name, one in fits.items():
        values = np.array([entries(sites) for sites in one.posterior.draws(_CUSTOM_DRAWS, rng)])
        summaries[name] = Moments(values.mean(axis=0), values.std(axis=0) + (np.nan if one.posterior.is_point else 0))
    notes = ["The other methods started from cavi's fit, so they may not have seen other modes."] * len(first)
    return _tabulated(fits, summaries, {}, "sites" if quantity == "expected" else quantity, notes)


def default_methods(model: Model) -> list[str]:
    return list(dict.fromkeys([methods_of(model)[0], "numpyro-svi", "numpyro-nuts"]))


def _chosen(methods: Sequence[str | Method]) -> list[Method]:
    chosen = [] if isinstance(methods, str | Method) else [as_method(method) for method in methods]
    if len(chosen) < 2 or len({method.name for method in chosen}) < len(chosen):
        raise InputError(
            "Give a list of two or more different methods, the reference last: cavi and numpyro-nuts, say."
        )
    return chosen


def _chain_figures(one: Fit) -> Mapping[str, float]:
    if isinstance(one.posterior, Draws) and one.posterior.statistics:
        return mixing(one.model, one.counts, one.posterior)._asdict()
    return dict.fromkeys(Mixing._fields, np.nan)
