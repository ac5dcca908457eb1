"""How well held-out ratings are predicted: MAE, RMSE, and the recall at N of Cremonesi, Koren and Turrin."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.lists import Recommender
from zipfact.comparisons.evaluation.result import Evaluation
from zipfact.comparisons.fitter import convergence_notes, quiet_fit, require_fittable
from zipfact.counts.splits import Split, split_at
from zipfact.counts.table import Counts, Positions
from zipfact.errors import InputError, require_whole
from zipfact.models.core.base import FactorModel, Model
from zipfact.models.core.cells import Floats
from zipfact.serving.ratings import predicted_ratings

RIVALS = 1_000  # the unrated items that a held-out top rating is ranked among
USUAL_FOLDS = 5
ALL_EQUAL, AS_BINARY = "All the ratings are equal", "If they are clicks or visits, read them with --kind binary."
_CHUNK_CELLS = 2_000_000


class Predictor(NamedTuple):
    """What was learned from a training part."""

    # From the rows and columns of some pairs to the predictions for MAE, on the scale, and for RMSE.
    predict: Callable[[Positions, Positions], tuple[Floats, Floats]] | None
    score: Callable[[Positions], Floats]  # from rows to a score for every item
    converged: bool = True


# From a training part and the scale of the whole data.
Learner = Callable[[Counts, Floats], Predictor]


def evaluate_ratings(
    models: Mapping[str, Model | str], counts: Counts, sizes: list[int], n: int, folds: int, options: Mapping[str, Any]
) -> Evaluation:
    """The number of factors is chosen anew within each training part, so that no tested rating has a say in it."""
    if counts.kind != "ratings":
        raise InputError(f"The split 'ratings' needs ratings, not {counts.kind}. Read the data with --kind ratings.")
    tried: dict[str, list[pd.Series]] = defaultdict(list)
    unconverged = []

    def learn(name: str, grid: Mapping[int, Learner], train: Counts, scale: Floats) -> Predictor:
        best = next(iter(grid))
        if len(grid) > 1:
            tried[name].append(cross_validate(grid, train, folds=1, seed=options["seed"])["mae"].rename_axis("factors"))
            best = tried[name][-1].idxmin()
        if not (predictor := grid[best](train, scale)).converged:
            unconverged.append(name)
        return predictor

    learners: dict[str, Learner] = {}
    for name, model in models.items():
        if isinstance(model, str):
            raise InputError(f"{name} predicts no ratings. Leave it out, or rank with --split random.")
        if isinstance(model, FactorModel) and sizes:
            grid = {size: model_learner(replace(model, factors=size), counts, **options) for size in sizes}
        else:
            grid = {0: model_learner(model, counts, **options)}
        learners[name] = partial(learn, name, grid)
    table = cross_validate(learners | BASELINES, counts, folds=folds, n=n, seed=options["seed"])
    validation = {name: pd.DataFrame(errors).mean().rename("mae").reset_index() for name, errors in tried.items()}
    how = f"in {folds} folds" if folds > 1 else "of which a fifth was held out"
    about = (
        f"Split ratings: {counts.nonzeros:,} ratings {how}. Recall is of held-out top ratings among the first {n}, "
        f"against up to {RIVALS:,} unrated items."
    )
    return Evaluation(
        table=table.rename_axis("model"),
        split="ratings",
        n=n,
        settings={name: {"factors": sizes[int(one["mae"].argmin())]} for name, one in validation.items()},
        validation=validation,
        notes=[about, *convergence_notes(unconverged)],
    )


def cross_validate(
    learners: Mapping[Any, Learner], counts: Counts, *, folds: int = 5, n: int = 10, seed: int = 0
) -> pd.DataFrame:
    """Columns mae, rmse and recall, each with its standard error over users, and the seconds that one fit takes.

    One fold stands for the first of five: a random hold-out of a fifth.
    """
    require_whole("folds", folds, most=100)
    require_whole("n", n)
    require_whole("seed", seed, least=0)
    scale = np.unique(counts.matrix.data)
    if counts.nonzeros < max(folds, USUAL_FOLDS):
        raise InputError(f"There are too few ratings for these folds: {counts.nonzeros:,}. Give more, or fewer folds.")
    if len(scale) < 2:
        raise InputError(f"{ALL_EQUAL}, so there is nothing to predict. {AS_BINARY}")
    records: dict[Any, list[pd.DataFrame]] = {label: [] for label in learners}
    seconds = dict.fromkeys(learners, 0.0)
    for train, test in splits(counts, folds, seed):
        held = test.matrix.tocoo()
        top = held.data == scale[-1]
        for label, learn in learners.items():
            began = time.perf_counter()
            predict, score, _ = learn(train, scale)
            seconds[label] += (time.perf_counter() - began) / folds
            answer, mean = predict(held.row, held.col) if predict else (np.nan, np.nan)
            hits = np.full(held.nnz, np.nan)
            hits[top] = _hits(score, counts, held.row[top], held.col[top], n, np.random.default_rng([seed, 1]))
            measures = {"mae": np.abs(answer - held.data), "rmse": (mean - held.data) ** 2, "recall": hits}
            records[label].append(pd.DataFrame(measures).groupby(held.row).agg(["sum", "count"]))
    rows = {label: {**_summary(pd.concat(parts)), "seconds": seconds[label]} for label, parts in records.items()}
    return pd.DataFrame.from_dict(rows, orient="index")


def splits(counts: Counts, folds: int, seed: int) -> Iterator[Split]:
    fold_of_pair = np.random.default_rng(seed).permutation(counts.nonzeros) % (folds if folds > 1 else USUAL_FOLDS)
    return (split_at(counts, fold_of_pair == fold) for fold in range(folds))


def model_learner(model: Model, counts: Counts, **fit_options: Any) -> Learner:
    """Whatever cannot be done with `counts` is refused here, before the first fit."""
    require_fittable(model, counts, fit_options.get("method"))

    def learn(train: Counts, scale: Floats) -> Predictor:
        fitted = quiet_fit(model, train, **fit_options)
        scores = Recommender.of(fitted).among(np.arange(train.shape[1]))
        return Predictor(partial(predicted_ratings, fitted), scores, fitted.converged)

    return learn


def on_scale(scale: Floats, means: Floats) -> tuple[Floats, Floats]:
    """The nearest answer to each mean, and the mean kept within the scale."""
    return scale[np.searchsorted((scale[:-1] + scale[1:]) / 2, means)], np.clip(means, scale[0], scale[-1])


def _by_item(summary: Callable[[Any], Any], train: Counts, scale: Floats) -> Predictor:
    """An item without ratings gets the summary of them all."""
    ratings = pd.Series(train.matrix.data)
    per_item = summary(ratings.groupby(train.matrix.indices))
    values = per_item.reindex(range(train.shape[1]), fill_value=summary(ratings)).to_numpy()
    return Predictor(lambda rows, columns: on_scale(scale, values[columns]), partial(_for_all, values))


def _popularity(train: Counts, scale: Floats) -> Predictor:
    return Predictor(None, partial(_for_all, np.bincount(train.matrix.indices, minlength=train.shape[1]).astype(float)))


def _for_all(scores: Floats, rows: Positions) -> Floats:
    return np.broadcast_to(scores, (len(rows), len(scores)))


BASELINES: dict[str, Learner] = {
    "item median": partial(_by_item, lambda ratings: ratings.median()),
    "item mean": partial(_by_item, lambda ratings: ratings.mean()),
    "popularity": _popularity,
}


def _hits(
    score: Callable[[Positions], Floats],
    counts: Counts,
    rows: Positions,
    columns: Positions,
    n: int,
    rng: np.random.Generator,
) -> Floats:
    """Whether each pair is in the top `n` among its user's rivals; a tie counts in part. `rows` is in order."""
    hits, size = np.empty(len(rows)), max(_CHUNK_CELLS // counts.shape[1], 1)
    users, firsts, lengths = np.unique(rows, return_index=True, return_counts=True)
    for chunk in (slice(first, first + size) for first in range(0, len(users), size)):
        unrated = ~counts.unknown[users[chunk]].toarray()
        unrated[counts.matrix[users[chunk]].tocoo().coords] = False
        each_user = zip(score(users[chunk]), unrated, firsts[chunk], lengths[chunk], strict=True)
        for scores, free, first, length in each_user:
            others, own = scores[free], slice(first, first + length)
            rivals = np.sort(rng.choice(others, min(RIVALS, len(others)), replace=False))
            below, not_above = (np.searchsorted(rivals, scores[columns[own]], side) for side in ("left", "right"))
            hits[own] = np.clip((n - (len(rivals) - not_above)) / (not_above - below + 1), 0, 1)
    return hits


def _summary(sums: pd.DataFrame) -> dict[str, float]:
    """From each user's sum and count of each measure. A user's errors are not independent, so users are the units."""
    by_user = sums.groupby(level=0).sum()
    summary: dict[str, float] = {}
    for name in ("mae", "rmse", "recall"):
        total, count = by_user[name, "sum"], by_user[name, "count"]
        with np.errstate(invalid="ignore"):
            mean = total.sum() / count.sum()
            error = np.linalg.norm(total - mean * count) / count.sum()
            if name == "rmse":
                mean, error = np.sqrt(mean), error / (2 * np.sqrt(mean))
        summary |= {name: float(mean), f"{name}_se": float(error)}
    return summary
