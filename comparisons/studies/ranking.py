"""The held-out comparisons that the paper leaves to future work."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.evaluating import Models, evaluate_on
from zipfact.comparisons.evaluation.lists import Recommender, score
from zipfact.comparisons.evaluation.tasks import Task, make_task
from zipfact.comparisons.studies.geography import row_correlations
from zipfact.comparisons.studies.study import WITH_REGIONAL, Options, Setup, Study
from zipfact.counts.table import Counts
from zipfact.inference.drivers.warm_start import as_factors
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.families import Point
from zipfact.inference.posterior.kinds import Factorised
from zipfact.models.regional.places import has

_MAX_USERS = 500  # whose whole rankings are correlated


def ranking(counts: Counts, models: Models = WITH_REGIONAL, **options: Unpack[Options]) -> Study:
    """NDCG@20 on held-out trips and on a random hold-out, against that of the first model."""
    setup = Setup(models, counts, options, reads_loadings=False)
    reference, tables = next(iter(setup.models)), {}
    for split in ("trips", "random") if has(setup.counts, "region") else ("random",):
        task = make_task(setup.counts, split, seed=setup.seed)
        found = evaluate_on(task, setup.models, **setup.options)
        by_taste = {label: score(Recommender.of(one, "taste"), task).ndcg for label, one in found.fits.items()}
        means, errors = found.differences(reference)
        more = {"difference": means["ndcg"], "standard_error": errors["ndcg"], "ndcg_by_taste": pd.Series(by_taste)}
        tables[split] = found.table[["ndcg"]].assign(**more).join(found.table.filter(regex="^(log_lik|tau|sec)"))
        setup.notes += [note for note in found.notes if note not in setup.notes]
    table = pd.concat(tables, names=["split"])
    return setup.study(table, lambda plots: plots.intervals(table, "difference", f"NDCG@20 minus that of {reference}"))


def item_means(counts: Counts, models: Models = WITH_REGIONAL, **options: Unpack[Options]) -> Study:
    """Whether latent factors are personal, or only say how good an item is: the worry in the paper's conclusion.

    Each user's factors are swapped for the average of those with the same home, and the rest of the fit is kept. gain
    is the NDCG@20 that this loses. like_... correlates a user's preferences with that average, popularity and so on.
    """
    setup = Setup(models, counts, options)
    task, rows = make_task(setup.counts, "random", seed=setup.seed), {}
    for label, model in setup.models.items():
        own = setup.fit(label, model, task.train)
        average = _with_average_factors(own, task)
        personal, impersonal = (score(Recommender.of(one), task).per_user["ndcg"] for one in (own, average))
        gains = personal.to_numpy() - impersonal
        figures = {"ndcg": personal.mean(), "gain": gains.mean(), "standard_error": gains.sem()}
        rows[label] = figures | _likeness(own, average, task)
    table = pd.DataFrame(rows).T.rename_axis("model")
    return setup.study(table, lambda plots: plots.intervals(table, "gain", "NDCG@20 gained by a user's own factors"))


def _with_average_factors(own: Fit, task: Task) -> Fit:
    """A user keeps the size of θ, which says how active they are, and loses its direction."""
    factors = as_factors(own)
    theta = np.asarray(factors["user_taste"].mean, float)
    average = pd.DataFrame(theta).groupby(task.places.home).transform("mean").to_numpy()
    scale = theta.sum(axis=1, keepdims=True) / np.maximum(average.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    return replace(own, posterior=Factorised({**factors, "user_taste": Point(scale * average)}))


def _likeness(own: Fit, average: Fit, task: Task) -> dict[str, float]:
    """Mean Spearman correlations of a user's θ·β, over the visited items of their home, with three item means."""
    train, places = task.train, task.places
    pairs = np.bincount(train.matrix.indices, minlength=train.shape[1])
    mean_value = train.matrix.sum(axis=0) / np.maximum(pairs, 1)
    sample, parts = np.random.default_rng(task.seed).permutation(train.shape[0])[:_MAX_USERS], []
    for home in np.unique(places.home[sample]):
        users, items = sample[places.home[sample] == home], np.flatnonzero((places.region == home) & (pairs > 0))
        if len(items) > 1:
            personal, averaged = (Recommender.of(one, "taste").among(items)(users) for one in (own, average))
            others = {"like_average": averaged, "like_popularity": pairs[items], "like_mean_value": mean_value[items]}
            parts.append(pd.DataFrame({name: row_correlations(personal, other) for name, other in others.items()}))
    return dict(pd.concat(parts).mean()) if parts else {}
