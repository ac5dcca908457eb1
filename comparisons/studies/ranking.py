"""The held-out comparisons that the paper leaves to future work."""

from dataclasses import replace

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.evaluating import Models, evaluate_on
from zipfact.comparisons.evaluation.lists import Recommender, score
from zipfact.comparisons.evaluation.tasks import Task, make_task
from zipfact.comparisons.geography import row_correlations
from zipfact.comparisons.studies.study import WITH_REGIONAL, Core, Study, prepared, require_plain_tastes
from zipfact.counts.table import Counts
from zipfact.inference.api import fit
from zipfact.inference.drivers.warm_start import as_factors
from zipfact.inference.posterior.families import Point
from zipfact.inference.posterior.fit import Fit
from zipfact.inference.posterior.kinds import Factorised
from zipfact.models.regional.places import has

_MAX_USERS = 500  # whose whole rankings are correlated


def ranking(
    counts: Counts,
    models: Models = WITH_REGIONAL,
    *,
    factors: int | None = None,
    core: Core = None,
    sweeps: int | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Study:
    """NDCG@20 on held-out trips and on a random hold-out, against that of the first model."""
    named, counts, notes = prepared(models, counts, factors, core)
    reference, tables = next(iter(named)), {}
    for split in ("trips", "random") if has(counts, "region") else ("random",):
        task = make_task(counts, split, seed=seed)
        found = evaluate_on(task, named, sweeps=sweeps, threads=threads)
        by_taste = {label: score(Recommender.of(one, "taste"), task).ndcg for label, one in found.fits.items()}
        means, errors = found.differences(reference)
        more = {"difference": means["ndcg"], "standard_error": errors["ndcg"], "ndcg_by_taste": pd.Series(by_taste)}
        tables[split] = found.table[["ndcg"]].assign(**more).join(found.table.filter(regex="^(log_lik|tau|sec)"))
        notes += [note for note in found.notes if note not in notes]
    table = pd.concat(tables, names=["split"])
    title = f"NDCG@20 minus that of {reference}"
    return Study(table=table, notes=notes, _draw=lambda plots: plots.intervals(table, "difference", title))


def item_means(
    counts: Counts,
    models: Models = WITH_REGIONAL,
    *,
    factors: int | None = None,
    core: Core = None,
    sweeps: int | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> Study:
    """Whether tastes are personal, or only say how good an item is: the worry in the paper's conclusion.

    Each user's tastes are swapped for the average of those with the same home, and the rest of the fit is kept.
    """
    named, counts, notes = prepared(models, counts, factors, core)
    require_plain_tastes(named)
    task, rows = make_task(counts, "random", seed=seed), {}
    for label, model in named.items():
        own = fit(model, task.train, sweeps=sweeps, threads=threads, seed=seed)
        average = _with_average_tastes(own, task)
        personal, impersonal = (score(Recommender.of(one), task).per_user["ndcg"] for one in (own, average))
        gains = personal.to_numpy() - impersonal
        figures = {"ndcg": personal.mean(), "gain": gains.mean(), "standard_error": gains.sem()}
        rows[label] = figures | _likeness(own, average, task)
    table = pd.DataFrame(rows).T.rename_axis("model")
    title = "NDCG@20 gained by a user's own tastes"
    return Study(table=table, notes=notes, _draw=lambda plots: plots.intervals(table, "gain", title))


def _with_average_tastes(own: Fit, task: Task) -> Fit:
    """A user keeps the size of θ, which says how active they are, and loses its direction."""
    factors = as_factors(own)
    tastes = np.asarray(factors["user_taste"].mean, float)
    average = pd.DataFrame(tastes).groupby(task.places.home).transform("mean").to_numpy()
    scale = tastes.sum(axis=1, keepdims=True) / np.maximum(average.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return replace(own, posterior=Factorised({**factors, "user_taste": Point(scale * average)}))


def _likeness(own: Fit, average: Fit, task: Task) -> dict[str, float]:
    """Mean Spearman correlations of a user's tastes, over the visited items of their home, with three item means."""
    train, places = task.train, task.places
    pairs = np.bincount(train.matrix.indices, minlength=train.shape[1])
    mean_value = train.matrix.sum(axis=0) / np.maximum(pairs, 1)
    sample, parts = np.random.default_rng(task.seed).permutation(train.shape[0])[:_MAX_USERS], []
    for home in np.unique(places.home[sample]):
        users, items = sample[places.home[sample] == home], np.flatnonzero((places.region == home) & (pairs > 0))
        if len(items) > 1:
            tastes, averaged = (Recommender.of(one, "taste").among(items)(users) for one in (own, average))
            others = {"like_average": averaged, "like_popularity": pairs[items], "like_mean_value": mean_value[items]}
            parts.append(pd.DataFrame({name: row_correlations(tastes, other) for name, other in others.items()}))
    return dict(pd.concat(parts).mean()) if parts else {}
