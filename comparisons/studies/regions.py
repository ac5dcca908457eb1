"""Do the factors follow the map? The paper's section 3.1 and its figures 3 to 6, 9 and 10."""

from collections.abc import Mapping
from typing import Unpack

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.baselines import popularity
from zipfact.comparisons.evaluation.evaluating import Models
from zipfact.comparisons.evaluation.lists import Recommender, score
from zipfact.comparisons.evaluation.tasks import SHARES, Task
from zipfact.comparisons.studies.geography import loadings, spread
from zipfact.comparisons.studies.study import WITH_REGIONAL, Options, Setup, Study
from zipfact.counts import splits
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.limits import MAX_REPEATS
from zipfact.models import BPF
from zipfact.models.regional.places import has
from zipfact.models.regional.regions import item_regions, regional_pairs

_PAPER_BPF = BPF(factors=100)
_HOLD_OUTS = {"uniform": splits.from_each_user, "location": splits.by_location}


def geography(counts: Counts, models: Models = WITH_REGIONAL, **options: Unpack[Options]) -> Study:
    """How far each model's factors stand for regions. The details hold every factor's share of every region.

    An item's loading is its β times the sum of θ. leak is the share of the variance in items' mixtures that lies
    between regions. in_one_region and in_one_factor are the shares of the loadings in each factor's main region, and on
    each region's main factor. l1, l2 and sparsity are the mean norms of an item's loadings, and their mean ratio.
    """
    setup = Setup(models, counts, options)
    counts = setup.counts
    _require_regions(counts)
    found = {label: _over_regions(setup.fit(label, model, counts)) for label, model in setup.models.items()}
    table = pd.DataFrame({label: figures for label, (figures, _) in found.items()}).T.rename_axis("model")
    largest = regional_pairs(counts).sum(axis=0).max() / counts.nonzeros
    note = f"The largest region has {largest:.0%} of the pairs: the in_one_region of plain popularity."
    return _with_shares(setup, table, {label: shares for label, (_, shares) in found.items()}, note)


def hold_outs(counts: Counts, models: Models = _PAPER_BPF, *, runs: int = 3, **options: Unpack[Options]) -> Study:
    """Whether factors grow more geographic when far visits are held out, and not as many uniformly.

    Figures are means over `runs` hold-outs and starts; the details and the plot are of the first.
    """
    require_whole("runs", runs, least=2, most=MAX_REPEATS)
    setup = Setup(models, counts, options)
    rows = {}
    shares: dict[str, pd.DataFrame] = {}
    for run in range(runs):
        tasks = {name: _task(setup.counts, name, setup.seed + run) for name in _HOLD_OUTS}
        _require_regions(setup.counts)
        for name, task in tasks.items():
            baseline = score(popularity(task), task).ndcg
            for label, model in setup.models.items():
                fitted = setup.fit(label, model, task.train, task.seed)
                figures, by_region = _over_regions(fitted)
                ndcg = score(Recommender.of(fitted), task).ndcg
                rows[label, name, run] = {**figures, "ndcg": ndcg, "popularity_ndcg": baseline}
                shares.setdefault(f"{label}, {name}", by_region)
    each = pd.DataFrame(rows).T.sort_index()
    table: dict[tuple[str, str], pd.Series] = {}
    for label in setup.models:
        difference = each.loc[label, "location"] - each.loc[label, "uniform"]
        table |= {(label, name): each.loc[label, name].mean() for name in _HOLD_OUTS}
        table |= {(label, "difference"): difference.mean(), (label, "standard error"): difference.sem()}
    note = f"Each hold-out has {task.test.nonzeros:,} pairs. The standard error is over {runs} runs."
    return _with_shares(setup, pd.DataFrame(table).T.rename_axis(["model", "hold_out"]), shares, note)


def _task(counts: Counts, hold_out: str, seed: int) -> Task:
    share = SHARES["location"]
    train, test = splits.split_at(counts, _HOLD_OUTS[hold_out](counts, share, np.random.default_rng(seed)))
    return Task(split="location", train=train, test=test, share=share, seed=seed)


def _over_regions(fitted: Fit) -> tuple[dict[str, float], pd.DataFrame]:
    """The overall figures, and the shares by region, largest first, and factor. Items without a pair are left out."""
    counts = fitted.counts
    region, names = item_regions(counts)
    visited = np.unique(counts.matrix.indices)
    codes, used = pd.factorize(region[visited])
    strength, largest, figures = spread(loadings(fitted)[visited], codes)
    order = np.argsort(-regional_pairs(counts).sum(axis=0)[used], kind="stable")
    index = pd.MultiIndex.from_product([names[used[order]], range(strength.shape[1])], names=["region", "factor"])
    return figures, pd.DataFrame({"strength": strength[order].ravel(), "largest": largest[order].ravel()}, index=index)


def _with_shares(setup: Setup, table: pd.DataFrame, shares: Mapping[str, pd.DataFrame], note: str) -> Study:
    every = pd.concat(shares, names=["fit"])
    return setup.study(table, lambda plots: plots.factors_by_region(shares), note, shares=every)


def _require_regions(counts: Counts) -> None:
    if not has(counts, "region") or len(item_regions(counts)[1]) < 2:
        raise InputError("This study needs several regions. Give --items with a column region, or lat and lon.")
