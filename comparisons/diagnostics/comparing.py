"""`compare`: one model, several methods, one table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from zipfact.comparisons.diagnostics.agreement import DRAWS, Gaps, Moments, agreement, moments
from zipfact.comparisons.diagnostics.elpd import held_out_scores
from zipfact.comparisons.diagnostics.subjects import chains_of, generator
from zipfact.comparisons.diagnostics.verdicts import Chains, Entries, Grade, doubts, verdict
from zipfact.comparisons.fitter import convergence_notes, quiet_fit
from zipfact.comparisons.plain import plain_rows
from zipfact.counts.holdout import dense_core, hold_out_cells
from zipfact.counts.ids import printable
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_between
from zipfact.inference.custom.binding import call_of, program_request
from zipfact.inference.custom.model import Custom, ProgramModel
from zipfact.inference.fit import Fit
from zipfact.inference.methods import CAVI, NUTS, Gibbs, Method
from zipfact.inference.posterior.mixing import mixing, probe_cells
from zipfact.inference.registry import as_method, closed_forms, methods_of
from zipfact.inference.request import as_counts, completed_request, require_counts
from zipfact.models.core.base import FactorModel, Model, RegressionModel, require_model
from zipfact.models.core.cells import Cells, Floats, Sites

CORE_SHAPE = (120, 80)  # for a model of two sites; one of more gets as many times fewer cells, which NUTS can afford
MAX_NUTS_TERMS = 12_000
SMALL_TABLE_RESTARTS = 10
_SMALL_TABLE_SWEEPS = 2_000
_HELD_OUT_DRAWS = 200
_GIBBS_BUDGET = 4_000
# Deep trees go to the ridges along which factors trade scale, which no quantity sees. From this many terms × sites
# they would take minutes.
_DEAR_GRADIENT, _TREE_DEPTH, _NUTS_DRAWS = 8_000, 6, 300
_MIN_DRAWS_TO_POOL = 50


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison:
    """What `compare` returns. Printing it shows the table, the verdicts and the notes.

    Attributes:
        table: one row per method. correlation is of the posterior means; error_in_sds and worst_error are their median
            and largest distance, in the reference's sds; sd_ratio and worst_ratio compare the sds; held_out_lpd is the
            log predictive density of a hidden cell; r_hat and ess are the worst over the rates and expected counts.
        reference: the last method, which the others are measured against.
        quantity: what was compared in each cell.
        verdicts: a sentence for each method that could be judged; empty if the reference's chains disagree.
        grades: "good", "caution" or "problem" for each of those methods, by its worst entries.
        notes: whatever limits the comparison, such as that it ran on a core.
        doubts: those of the notes that bear on the verdicts.
        core: the (users, items) of the dense core, or None if all the data was used.
        fits: each method's fit, made without the held-out cells.
        moments: each method's posterior mean and sd of what was compared.
        counts: the table or its core, before any cell was hidden. None for a `Custom` program.
    """

    table: pd.DataFrame
    reference: str
    quantity: str
    verdicts: Mapping[str, str]
    grades: Mapping[str, Grade] = field(default_factory=dict)
    notes: Sequence[str]
    doubts: Sequence[str] = ()
    core: tuple[int, int] | None = None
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
            "grades": dict(self.grades),
            "notes": list(self.notes),
            "core": None if self.core is None else dict(zip(("users", "items"), self.core, strict=True)),
        }

    def __repr__(self) -> str:
        digits = {"held_out_lpd": 4, "seconds": 1, "ess": 0, "divergences": 0}
        formats = {name: f"{{:.{digits.get(name, 3)}f}}".format for name in self.table}
        table = self.table.rename_axis(None).to_string(formatters=formats, na_rep="-")
        where = "cell" if all(self.quantity in one.model.quantities for one in self.fits.values()) else "entry"
        heading = f"Posterior of the quantity {self.quantity!r} in each {where}, against {self.reference}"
        return "\n".join([heading, "", table, "", *self.verdicts.values(), *self.notes])


def compare(
    model: Model | Custom,
    counts: Any,
    *,
    methods: Sequence[str | Method] | None = None,
    quantity: str = "expected",
    held_out: float = 0.1,
    threads: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Comparison:
    """Fit a model by several methods and measure each against the last.

    Beyond Monte Carlo error, means differ from an error of 0.5 sds or a correlation under 0.9, and widths from 10%.
    Sites that far off are named, and single cells from 2 sds or 3 times. Chains that have not mixed allow no verdict,
    unless their means still correlate 0.9: then they are pooled, with the distance between them as their error.

    If a method is NUTS and a factor model's likelihood has more than 12,000 terms, all run on a dense core of at most
    120 × 80. On all but tiny tables, NUTS has 300 draws and trees of depth 6, since deeper ones only trade scale.

    Args:
        methods: names or `zipfact.methods` objects. By default the model's best, numpyro-svi and numpyro-nuts.
        quantity: which of the model's `quantities` to compare. Of a `Custom` program all continuous sites are
            compared entry by entry, unless this names one of them or a deterministic site.
        held_out: the share of cells hidden from every fit, to score predictions on. 0 hides none, as does `Custom`.
    """
    rng = generator(seed)
    options: dict[str, Any] = {"threads": threads, "seed": seed, "progress": progress}
    if isinstance(model, Custom):
        return _compare_custom(model, counts, methods, quantity, rng, options)
    require_model(model)
    counts = model.read(counts) if isinstance(model, RegressionModel) else as_counts(counts)
    require_counts(counts)
    assert isinstance(counts, Counts)
    if held_out != 0:
        require_between("held_out", held_out, high=1)
    model.quantity(quantity)
    chosen = _chosen(default_methods(model) if methods is None else methods)

    notes, core = [], None
    has_nuts = any(isinstance(method, NUTS) for method in chosen)
    if has_nuts and isinstance(model, FactorModel) and model.likelihood_terms(counts) > MAX_NUTS_TERMS:
        shrunk = np.multiply(CORE_SHAPE, np.sqrt(2 / len(model.for_counts(counts).sites)))
        whole, counts = counts, dense_core(counts, *shrunk.round().astype(int).tolist())
        core = counts.shape
        notes.append(
            f"{whole.shape[0]:,} users × {whole.shape[1]:,} items are too many for NUTS, so every method ran on a "
            f"dense core of {core[0]} × {core[1]} with {counts.nonzeros:,} pairs: what is left after dropping, again "
            "and again, the tenth of the users and of the items that have the fewest pairs."
        )
    model, is_small = model.for_counts(counts), model.likelihood_terms(counts) <= MAX_NUTS_TERMS
    train, test = hold_out_cells(counts, held_out, rng) if held_out else (counts, None)
    if isinstance(model, FactorModel) and is_small:
        chosen = [_for_small_table(method, model.likelihood_terms(counts) * len(model.sites)) for method in chosen]
    for method in chosen:
        completed_request(model, train, method)

    fits = {}
    for method in chosen:
        thorough = isinstance(method, CAVI) and is_small
        # A model's own search tries several starts already.
        restarts = 2 if thorough and closed_forms(model)["cavi"].needs_search else SMALL_TABLE_RESTARTS
        effort: dict[str, Any] = {"restarts": restarts, "sweeps": _SMALL_TABLE_SWEEPS} if thorough else {}
        fits[method.name] = quiet_fit(model, train, method=method, **options, **effort)
        if thorough:
            notes.append(f"cavi is the best of {restarts} starts, and its time covers them all.")

    names = _cell_names(train)
    groups = [Entries(names, {name: moments(one, quantity, rng) for name, one in fits.items()}, are_cells=True)]
    # Factors can swap places and trade scale. A regression's coefficients cannot, and its cells may hide their faults.
    shared = [site for site, axes in model.sites.items() if not {"user", "item"} & {*axes}]
    if shared and quantity == "expected" and not isinstance(model, FactorModel):
        names = entry_names(fits[chosen[-1].name], shared)
        groups.append(_entries(fits, names, lambda sites: np.concatenate([np.ravel(sites[s]) for s in shared]), rng))
    scores = {
        name: test.mean(held_out_scores(one, test, _HELD_OUT_DRAWS, rng))[0] for name, one in fits.items() if test
    }
    return replace(_tabulated(fits, groups, scores, quantity, notes), core=core, counts=counts)


def _for_small_table(method: Method, size: int) -> Method:
    """A sampler whose length was left to its defaults, with a length that mixes in about a minute."""
    if isinstance(method, Gibbs) and not (method.budget or method.draws) and size > _DEAR_GRADIENT:
        return replace(method, budget=_GIBBS_BUDGET + (method.warmup or 0))
    if isinstance(method, NUTS) and method.max_tree_depth == NUTS.max_tree_depth and size > _DEAR_GRADIENT:
        warmup = _NUTS_DRAWS if method.warmup is None else method.warmup
        return replace(method, max_tree_depth=_TREE_DEPTH, warmup=warmup, draws=method.draws or _NUTS_DRAWS)
    return method


def _compare_custom(
    custom: Custom, data: Any, methods: Any, quantity: str, rng: np.random.Generator, options: Mapping[str, Any]
) -> Comparison:
    """Sites are compared entry by entry, so the other methods start from cavi's fit, to share its order of labels."""
    call = call_of(custom, data)
    if methods is None:
        framework = call.opened.framework if custom.q else call.compiled.traced.framework
        methods = ["cavi", f"{framework}-svi", f"{framework}-nuts"]
    chosen = _chosen(methods)
    bound = [program_request(call, method) for method in chosen]
    is_of_cells = all(quantity in one.quantities for one in bound)
    entries = (
        _at_cells(bound[0], quantity) if is_of_cells else bound[0].entries(None if quantity == "expected" else quantity)
    )
    first = {one.name: quiet_fit(custom, data, method=one, **options) for one in chosen if isinstance(one, CAVI)}
    fits = {
        one.name: first.get(one.name) or quiet_fit(custom, data, method=one, init=first.get("cavi"), **options)
        for one in chosen
    }
    last = fits[chosen[-1].name]
    if is_of_cells:
        names = _cell_names(last.counts)
    elif quantity == "expected" or quantity in bound[0].compared:
        names = entry_names(last, bound[0].compared if quantity == "expected" else [quantity])
    else:
        names = [f"{quantity}[{at}]" for at in range(len(entries(next(last.posterior.for_means()))))]
    notes = ["The other methods started from cavi's fit, so they may not have seen other modes."] * len(first)
    groups = [_entries(fits, names, entries, rng)]
    return _tabulated(fits, groups, {}, "sites" if quantity == "expected" and not is_of_cells else quantity, notes)


def _at_cells(model: ProgramModel, quantity: str) -> Callable[[Sites], Floats]:
    """Factors trade places and scale, so a program with a table is compared on its cells."""
    cells, inputs, at = Cells(*probe_cells(model.counts)), model.inputs(model.counts), model.quantity(quantity)
    return lambda sites: at({**sites, **inputs}, cells)


def _cell_names(counts: Counts) -> list[str]:
    cells = zip(*probe_cells(counts), strict=True)
    return [f"cell ({printable(counts.users[row])}, {printable(counts.items[column])})" for row, column in cells]


def entry_names(fit: Fit, sites: Sequence[str]) -> list[str]:
    """Such as w[0, 2], for each entry of these sites in turn."""
    labels, axes = fit.model.axes(fit.counts), fit.model.sites
    places = ((site, place) for site in sites for place in product(*(labels[axis] for axis in axes[site])))
    return [f"{site}[{', '.join(map(printable, place))}]" if place else site for site, place in places]


def _entries(
    fits: Mapping[str, Fit], names: list[str], values: Callable[[Sites], Floats], rng: np.random.Generator
) -> Entries:
    drawn = {name: one.posterior.draws(1 if one.posterior.is_point else 2 * DRAWS, rng) for name, one in fits.items()}
    return Entries(names, {name: Moments.of(np.array([*map(values, draws)])) for name, draws in drawn.items()})


def _tabulated(
    fits: Mapping[str, Fit], groups: Sequence[Entries], scores: Mapping[str, float], quantity: str, notes: list[str]
) -> Comparison:
    reference, rows, chains = list(fits)[-1], {}, {}
    for name, one in fits.items():
        if drawn := chains_of(one):
            can_pool = isinstance(one.model, FactorModel) and drawn.length >= _MIN_DRAWS_TO_POOL
            alike = groups[0].moments[name].between_chains if can_pool else np.nan
            chains[name] = Chains(mixing(one.model, one.counts, drawn), alike)
        errors, _, log_ratios, _ = np.hstack(
            [Gaps.of(group.moments[name], group.moments[reference]) for group in groups]
        )
        rows[name] = {
            **agreement(groups[0].moments[name], groups[0].moments[reference])._asdict(),
            "worst_error": errors.max(),
            "worst_ratio": np.exp(max(log_ratios, key=abs)),
            "held_out_lpd": scores.get(name, np.nan),
            "seconds": one.seconds,
            **{key: getattr(chains[name].mixing, key) if drawn else np.nan for key in ("r_hat", "ess", "divergences")},
        }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    methods, doubted = doubts(table, chains)
    judged = {method: verdict(method, reference, groups) for method in methods}
    notes[:0] = convergence_notes(name for name, one in fits.items() if not one.converged and chains_of(one) is None)
    return Comparison(
        table=table,
        reference=reference,
        quantity=quantity,
        verdicts={method: text for method, (_, text) in judged.items()},
        grades={method: grade for method, (grade, _) in judged.items()},
        notes=doubted + notes,
        doubts=doubted,
        fits=fits,
        moments=groups[0].moments,
    )


def default_methods(model: Model) -> list[str]:
    return list(dict.fromkeys([methods_of(model)[0], "numpyro-svi", "numpyro-nuts"]))


def _chosen(methods: Sequence[str | Method]) -> list[Method]:
    chosen = [] if isinstance(methods, str | Method) else [as_method(method) for method in methods]
    if len(chosen) < 2 or len({method.name for method in chosen}) < len(chosen):
        raise InputError(
            "Give a list of two or more different methods, the reference last: cavi and numpyro-nuts, say."
        )
    return chosen
