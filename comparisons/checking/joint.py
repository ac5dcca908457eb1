"""A joint-distribution test of a model's Gibbs sampler, after Geweke.

Sites and a table are drawn together from the program, so the sites are a draw from that table's posterior. A right
sampler leaves them one: no function of the sites and the table may change its mean. The trials are independent.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse, stats

from zipfact.comparisons.checking import samples
from zipfact.comparisons.checking.monte_carlo import threshold
from zipfact.comparisons.checking.results import Finding
from zipfact.counts.table import Counts, hide_cells
from zipfact.inference.drivers.gibbs import overrelaxing
from zipfact.inference.drivers.steps import drawing
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.reference import MIN_DRAW
from zipfact.inference.posterior.families import Point
from zipfact.inference.protocol import Updates
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats, Grid, Sites

_NAME = "gibbs"
_SHAPE = (4, 4)  # so little data that a wrong prior shows too
_TRIALS, _MIN_TRIALS, _SWEEPS = 600, 200, 4
_MAX_VALUE = 1_000  # tables are chosen by what they hold alone, which leaves their posteriors as they are


def joint_finding(model: Model, kind: type[Updates[Any]], rng: np.random.Generator) -> Finding:
    table = _table(model, rng)
    # Priors that follow a table make it likely that no pair is met twice, which a table could not record.
    for like in (replace(table, matrix=sparse.csr_array(table.shape)), table):
        settled = samples.unequal(model.for_counts(like), rng)
        blank = settled.completed(table)
        if len(trials := list(_simulated(settled, blank, rng))) >= _MIN_TRIALS:
            break
    else:
        return Finding(_NAME, "inconclusive", "its priors give too few tables that can be sampled; try less vague ones")
    updates = kind(settled, DrawingKernels(rng))
    first, inputs, cells = updates.start(table, rng), settled.inputs(blank), Grid.whole(*table.shape)
    pairs, log_likelihoods = [], []
    for sites, values, stored in trials:
        counts = replace(blank, matrix=sparse.csr_array((values[stored], np.nonzero(stored)), table.shape))
        shards, state = updates.shards(counts), first.map(_at(sites))
        for sweep in range(_SWEEPS):  # of both kinds that a run makes
            step = overrelaxing(updates, state) if sweep % 2 else drawing(updates.kernels)  # type: ignore[arg-type]
            state = updates.sweep(shards, state, step)
        pairs.append((sites, {site: np.asarray(state.sites()[site].mean, float) for site in sites}))
        each = (settled.observation({**one, **inputs}, cells).log_probability(values, stored) for one in pairs[-1])
        log_likelihoods.append([one[~table.unknown.toarray()].sum() for one in each])
    drawn = {site: np.array([[one[site] for one in both] for both in pairs]) for site in settled.sites}
    if lost := [site for site, values in drawn.items() if not np.isfinite(values).all()]:
        return Finding(_NAME, "failed", f"draws a {lost[0]} that is not finite")
    return _judged(_figures(settled, drawn, np.array([values for _, values, _ in trials]), np.array(log_likelihoods)))


def _at(sites: Sites) -> Callable[[str, Any], Any]:
    return lambda site, block: Point(sites[site]) if site in sites else block


def _table(model: Model, rng: np.random.Generator) -> Counts:
    """With one unknown cell, and with attributes that do not follow from the pairs, which will be drawn anew."""
    table = model.example_table(rng)
    if table is None:
        blank, (n_users, n_items) = model.blank_table(*_SHAPE), _SHAPE
        regions = np.array(["north", "south"])
        places = {"region": regions[np.arange(n_items) % 2], "district": "centre", "neighbourhood": [*"aaab"]}
        least = min(getattr(model, "answers", None) or [getattr(model, "value_offset", None) or 1])
        values = np.diag(np.resize(getattr(model, "answers", None) or least + np.arange(3.0), n_users))
        table = replace(
            blank,
            matrix=sparse.csr_array(values.astype(float)),
            kind=model.simulated_kind,
            item_attributes=blank.item_attributes.drop(columns="tags", errors="ignore").assign(**places),
            user_attributes=blank.user_attributes.assign(home=regions[np.arange(n_users) % 2]),
        )
    return hide_cells(table, np.array([0]), np.array([table.shape[1] - 1]))


def _simulated(model: Model, blank: Counts, rng: np.random.Generator) -> Iterator[tuple[Sites, Floats, Any]]:
    """The sites, the table's values and which of them are stored."""
    import jax
    from numpyro import handlers

    def forward(key: Any) -> dict[str, Any]:
        trace = handlers.trace(handlers.seed(model.program("numpyro"), key)).get_trace(blank, observed=False)
        return {name: trace[name]["value"] for name in (*model.sites, "counts", "present") if name in trace}

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(int(rng.integers(2**31))), _TRIALS)
        if model.is_traceable:  # one after another in a compiled loop, which compiles sooner than all at once
            each = jax.device_get(jax.lax.map(forward, keys))
            drawn = [{name: values[at] for name, values in each.items()} for at in range(_TRIALS)]
        else:
            drawn = [*map(forward, keys)]
    known, whole = ~blank.unknown.toarray(), {site: np.array([one[site] for one in drawn]) for site in model.sites}
    # A vague prior goes below the floor that the sampler's draws have, which would pass for a fault of the sampler.
    positive = [site for site, values in whole.items() if values.min() >= 0 and (values % 1).any()]
    for one in drawn:
        one |= {site: np.maximum(one[site], MIN_DRAW) for site in positive}
        values = np.asarray(one["counts"], float) * known
        present = np.asarray(one.get("present", values > 0)) * known
        if values.max() <= _MAX_VALUE and present.max() <= 1:
            yield {site: np.asarray(one[site], float) for site in model.sites}, values, present > 0


def _figures(model: Model, drawn: Sites, tables: Floats, log_likelihoods: Floats) -> dict[str, Floats]:
    """Each of shape (n_trials, 2), before and after. They are of ranks, which no heavy tail can upset."""

    def ranked(values: Floats) -> Floats:
        ranks: Floats = stats.rankdata(values).reshape(values.shape) / (values.size + 1) - 0.5
        return ranks

    def averaged(values: Floats) -> Floats:
        means: Floats = values.reshape(len(values), 2, -1).mean(axis=2)
        return means

    totals = {"user": tables.sum(axis=2), "item": tables.sum(axis=1)}
    figures = {"the log-likelihood": ranked(np.nan_to_num(log_likelihoods))}
    for site, axes in model.sites.items():
        ranks, data = ranked(drawn[site]), ranked(totals.get(next(iter(axes), ""), tables.sum(axis=(1, 2))))[:, None]
        figures[site], figures[f"the spread of {site}"] = averaged(ranks), averaged(ranks**2)
        figures[f"{site} times the counts"] = averaged(ranks * np.expand_dims(data, [*range(data.ndim, ranks.ndim)]))
        if ranks.ndim > 3:
            figures[f"the spread within a row of {site}"] = averaged(ranks.var(axis=-1))
    return figures | {f"{one} times {other}": figures[one] * figures[other] for one, other in combinations(drawn, 2)}


def _judged(figures: dict[str, Floats]) -> Finding:
    changes = {name: both[:, 1] - both[:, 0] for name, both in figures.items()}
    if still := [name for name, change in changes.items() if " " not in name and not change.any()]:
        return Finding(_NAME, "failed", f"never moves {still[0]}")
    scores = {name: one.mean() / stats.sem(one) for name, one in changes.items() if one.std() > 1e-12}
    name, n_trials = max(scores, key=lambda name: abs(scores[name])), len(next(iter(changes.values())))
    if abs(scores[name]) > threshold(len(scores), n_trials - 1):
        way = "raises" if scores[name] > 0 else "lowers"
        return Finding(
            _NAME, "failed", f"{way} {name}, by {abs(scores[name]):.1f} standard errors in {n_trials} trials"
        )
    return Finding(_NAME, "passed", f"keeps the joint distribution, in {len(scores)} figures over {n_trials} trials")
