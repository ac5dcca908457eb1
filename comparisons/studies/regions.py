"""Do the factors follow the map? The paper's section 3.1 and its figures 3 to 6, 9 and 10."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.baselines import popularity
from zipfact.comparisons.evaluation.evaluating import Models
from zipfact.comparisons.evaluation.lists import Recommender, score
from zipfact.comparisons.evaluation.tasks import SHARES, Task
from zipfact.comparisons.geography import loadings, spread
from zipfact.comparisons.studies.study import WITH_REGIONAL, Core, Study, prepared, require_plain_tastes
from zipfact.counts import splits
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_whole
from zipfact.inference.api import fit
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.posterior.fit import Fit
from zipfact.models import BPF
from zipfact.models.regional.places import has
from zipfact.models.regional.regions import item_regions, regional_pairs

_PAPER_BPF = BPF(factors=100)
_HOLD_OUTS = {"uniform": splits.from_each_user, "location": splits.by_location}


def geography(
    counts: Counts,
    models: Models = WITH_REGIONAL,
    *,
    factors: int | None = None,
    core: Core = None,
    sweeps: int | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Study:
    """How far each model's factors stand for regions. The details hold every factor's share of every region."""
    named, counts, notes = prepared(models, counts, factors, core)
    require_plain_tastes(named)
    _require_regions(counts)
    found = {
        label: _over_regions(fit(model, counts, sweeps=sweeps, threads=threads, seed=seed), counts)
        for label, model in named.items()
    }
    table = pd.DataFrame({label: figures for label, (figures, _) in found.items()}).T.rename_axis("model")
    largest = regional_pairs(counts).sum(axis=0).max() / counts.nonzeros
    notes.append(f"The largest region has {largest:.0%} of the pairs: the in_one_region of plain popularity.")
    return _with_shares(table, {label: shares for label, (_, shares) in found.items()}, notes)


def hold_outs(
    counts: Counts,
    models: Models = _PAPER_BPF,
    *,
    runs: int = 3,
    factors: int | None = None,
    core: Core = None,
    sweeps: int | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Study:
    """Whether factors grow more geographic when far visits are held out, and not as many uniformly.

    Figures are means over `runs` hold-outs and starts; the details and the plot are of the first.
    """
    require_whole("runs", runs, least=2, most=MAX_REPEATS)
    require_whole("seed", seed, least=0)
    named, counts, notes = prepared(models, counts, factors, core)
    require_plain_tastes(named)
    rows = {}
    shares: dict[str, pd.DataFrame] = {}
    for run in range(runs):
        tasks = {name: _task(counts, name, seed + run) for name in _HOLD_OUTS}
        _require_regions(counts)
        for name, task in tasks.items():
            baseline = score(popularity(task), task).ndcg
            for label, model in named.items():
                fitted = fit(model, task.train, sweeps=sweeps, threads=threads, seed=task.seed)
                figures, by_region = _over_regions(fitted, task.train)
                ndcg = score(Recommender.of(fitted), task).ndcg
                rows[label, name, run] = {**figures, "ndcg": ndcg, "popularity_ndcg": baseline}
                shares.setdefault(f"{label}, {name}", by_region)
    each = pd.DataFrame(rows).T.sort_index()
    table: dict[tuple[str, str], pd.Series] = {}
    for label in named:
        difference = each.loc[label, "location"] - each.loc[label, "uniform"]
        table |= {(label, name): each.loc[label, name].mean() for name in _HOLD_OUTS}
        table |= {(label, "difference"): difference.mean(), (label, "standard error"): difference.sem()}
    notes.append(f"Each hold-out has {task.test.nonzeros:,} pairs. The standard error is over {runs} runs.")
    return _with_shares(pd.DataFrame(table).T.rename_axis(["model", "hold_out"]), shares, notes)


def _task(counts: Counts, hold_out: str, seed: int) -> Task:
    share = SHARES["location"]
    train, test = splits.split_at(counts, _HOLD_OUTS[hold_out](counts, share, np.random.default_rng(seed)))
    return Task(split="location", train=train, test=test, share=share, seed=seed)


def _over_regions(fitted: Fit, counts: Counts) -> tuple[dict[str, float], pd.DataFrame]:
    """The overall figures, and the shares by region, largest first, and factor. Items without a pair are left out."""
    region, names = item_regions(counts)
    visited = np.unique(counts.matrix.indices)
    codes, used = pd.factorize(region[visited])
    strength, largest, figures = spread(loadings(fitted)[visited], codes)
    order = np.argsort(-regional_pairs(counts).sum(axis=0)[used], kind="stable")
    index = pd.MultiIndex.from_product([names[used[order]], range(strength.shape[1])], names=["region", "factor"])
    return figures, pd.DataFrame({"strength": strength[order].ravel(), "largest": largest[order].ravel()}, index=index)


def _with_shares(table: pd.DataFrame, shares: Mapping[str, pd.DataFrame], notes: list[str]) -> Study:
    def draw(plots: Any) -> Any:
        return plots.factors_by_region(shares)

    return Study(table=table, details={"shares": pd.concat(shares, names=["fit"])}, notes=notes, _draw=draw)


def _require_regions(counts: Counts) -> None:
    if not has(counts, "region") or len(item_regions(counts)[1]) < 2:
        raise InputError(
            "This study needs items in several regions. Give --items with a column region, or lat and lon."
        )
