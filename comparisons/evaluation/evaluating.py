"""`evaluate`: hold pairs out, choose settings on what is left, and score models beside baselines."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation import ratings
from zipfact.comparisons.evaluation.baselines import PEERS, popularity, require_peer, visitor_popularity
from zipfact.comparisons.evaluation.lists import Recommender, score
from zipfact.comparisons.evaluation.result import Evaluation
from zipfact.comparisons.evaluation.tasks import SHARES, Task, make_task
from zipfact.comparisons.fitter import convergence_notes, quiet_fit, require_fittable
from zipfact.counts.splits import Source, timed_rows, without_rare
from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing, require_choice, require_whole
from zipfact.inference.fit import Fit
from zipfact.inference.methods import Method
from zipfact.inference.request import require_counts
from zipfact.models.core.base import FactorModel, Model, require_model
from zipfact.serving.ratings import predicted_ratings

Models = Model | str | Iterable[Model | str] | Mapping[str, Model | str]
_BASELINES = {"popularity", "visitor popularity", *ratings.BASELINES}


class _Entrant(NamedTuple):
    train: Callable[..., Recommender]  # takes a task, and one of the settings as keywords
    grid: Sequence[Mapping[str, Any]] = ({},)


def evaluate(
    models: Models,
    counts: Counts,
    *,
    split: str | None = None,
    held_out: Source | None = None,
    share: float | None = None,
    times: Source | None = None,
    time_column: str | None = None,
    time_format: str | None = None,
    min_user_pairs: int = 0,
    min_item_pairs: int = 0,
    factors: Sequence[int] | None = None,
    n: int = 20,
    by: str = "expected",
    folds: int | None = None,
    method: str | Method | None = None,
    sweeps: int | None = None,
    threads: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Evaluation:
    """Measure how well models recommend pairs that they have not seen, beside popularity and visitor popularity.

    Args:
        models: a list, or a mapping from your own labels. "ease" and "als" stand for those baselines.
        split: "trips", "random", "time" or "location"; or "ratings", to cross-validate predicted ratings. By default
            "ratings" where data and models are of ratings, else "random", or "trips" if `held_out` holds trips.
        held_out: a file or DataFrame of the pairs to hold out. `split` then says only how they are ranked.
        share: how much to hold out: by default half of the travellers for trips, else a fifth of the pairs.
        times: for the time split, the file or DataFrame that the counts came from. `time_column` and `time_format`,
            such as "%d/%m/%Y", are needed only where it leaves them open.
        min_user_pairs, min_item_pairs: first drop users and items with fewer pairs; for the time split, before the cut.
        factors: numbers of factors to choose among, on a second split cut from the training part.
        n: the length of the lists.
        by: the quantity that models rank by.
        folds: for the split "ratings", by default 5.
        method, sweeps, threads, progress: as for `fit`.
    """
    require_counts(counts)
    require_whole("n", n)
    named = labelled_models(models)
    sizes = _sizes(factors)
    options: dict[str, Any] = {"method": method, "sweeps": sweeps, "threads": threads, "progress": progress}
    if split is None and held_out is None and counts.kind == "ratings" and any(map(_models_ratings, named.values())):
        split = "ratings"
    if split is not None:
        require_choice("split", split, [*SHARES, "ratings"])
    if split != "time" and (times is not None or time_column or time_format):
        raise InputError("Times are only for the time split. Add --split time, or leave them out.")
    if split == "ratings":
        if held_out is not None or share is not None or by != "expected":
            raise InputError("--held-out, --share and --by do not apply to the split 'ratings'. Use --split random.")
    elif folds is not None:
        raise InputError("--folds is only for --split ratings. Add that, or leave it out.")

    rows = None if times is None else timed_rows(counts, times, time_column, time_format)
    drawn = partial(make_task, split=split, held_out=held_out, share=share, times=rows, seed=seed)
    # To drop the rare before a cut in time would be to choose users and items by their future.
    task = drawn(counts) if split == "time" and held_out is None else None
    whole = task.train if task else counts
    kept = without_rare(whole, min_user_pairs, min_item_pairs)
    notes = [] if kept is whole else [f"Without rare users and items, {_size(kept)} remain of {_size(whole)}."]
    if split == "ratings":
        folds = ratings.USUAL_FOLDS if folds is None else folds
        result = ratings.evaluate_ratings(named, kept, sizes, n, folds, options | {"seed": seed})
    else:
        result = evaluate_on(task.among(kept) if task else drawn(kept), named, sizes=sizes, n=n, by=by, **options)
    return replace(result, notes=[*notes, *result.notes])


def evaluate_on(
    task: Task,
    models: Mapping[str, Model | str],
    *,
    sizes: Sequence[int] = (),
    n: int = 20,
    by: str = "expected",
    **fit_options: Any,
) -> Evaluation:
    """The lists of these models and of the popularities, on a hold-out that is already drawn."""
    entrants = {name: _entrant(model, task, sizes, by, fit_options) for name, model in models.items()}
    (task, cold), notes = task.by_past(), []
    entrants["popularity"] = _Entrant(popularity)
    if len(task.places.names) > 1:
        entrants["visitor popularity"] = _Entrant(visitor_popularity)
    else:
        notes.append("There is no visitor popularity, since the items are not in several regions.")
    notes += _about(task, n)
    inner = task.validation() if any(len(grid) > 1 for _, grid in entrants.values()) else task
    if inner.split != task.split:
        notes.append(f"The training part allows no second {task.split} split, so a random one chose the settings.")

    rows, per_user, cold_start, settings, validation, fits = {}, {}, {}, {}, {}, {}
    for name, (train, grid) in entrants.items():
        if len(grid) > 1:
            tried = [score(train(inner, **setting), inner, n).ndcg for setting in grid]
            validation[name], settings[name] = pd.DataFrame(grid).assign(ndcg=tried), grid[int(np.argmax(tried))]
        began = time.perf_counter()
        recommender = train(task, **settings.get(name, grid[0]))
        seconds = time.perf_counter() - began
        per_user[name], coverage, personalisation = score(recommender, task, n)
        rows[name] = {**per_user[name].mean(), "coverage": coverage, "personalisation": personalisation}
        if recommender.fit is not None:
            fits[name] = recommender.fit
            rows[name] |= _rating_errors(recommender.fit, task) if _has_scale(task) else {}
        rows[name]["seconds"] = seconds
        if cold is not None:
            cold_start[name] = score(recommender, cold, n).per_user[["ndcg", "recall", "precision"]].mean()
    if task.train.kind == "ratings" and not _has_scale(task):
        notes.append(f"{ratings.ALL_EQUAL}, so there is no mae or rmse. {ratings.AS_BINARY}")
    if cold is not None:
        notes.append(f"{_held_out(cold)} with no past were scored apart, as a cold start.")
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")
    return Evaluation(
        table=table[[*table.columns.drop("seconds"), "seconds"]],
        split=task.split,
        n=n,
        reference=str(table["ndcg"].drop(list(fits)).idxmax()),
        per_user=per_user,
        cold_start=pd.DataFrame(cold_start).T.rename_axis("model") if cold else None,
        settings=settings,
        validation=validation,
        fits=fits,
        notes=notes + convergence_notes(name for name, one in fits.items() if not one.converged),
    )


def labelled_models(models: Models) -> dict[str, Model | str]:
    """Each under its name, followed by the settings that tell it from others of that name."""
    if isinstance(models, Mapping):
        labels, entries = [str(label) for label in models], list(models.values())
    else:
        labels, entries = [], list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    for entry in entries:
        if not (isinstance(entry, str) and entry in PEERS):
            require_model(entry)
    labels = labels or [_label(entry, entries) for entry in entries]
    if clashes := [label for label, times in Counter([*labels, *_BASELINES]).items() if times > 1]:
        raise InputError(f"{listing(clashes)} would be in the table twice. Give each model once, under its own label.")
    return dict(zip(labels, entries, strict=True))


def _label(entry: Model | str, entries: Sequence[Model | str]) -> str:
    if isinstance(entry, str):
        return entry
    alike = [other for other in entries if type(other) is type(entry)]
    settings = {field.name: getattr(entry, field.name) for field in fields(entry) if field.repr}
    telling = [f"{key}={value}" for key, value in settings.items() if any(getattr(m, key) != value for m in alike)]
    return " ".join([entry.name, *telling])


def _sizes(factors: Sequence[int] | None) -> list[int]:
    sizes = [] if factors is None else list(factors) if isinstance(factors, Iterable) else [factors]
    for size in sizes:
        require_whole("factors", size)
    return sorted({int(size) for size in sizes})


def _models_ratings(model: Model | str) -> bool:
    return isinstance(model, Model) and model.simulated_kind == "ratings"


def _entrant(model: Model | str, task: Task, sizes: Sequence[int], by: str, options: Mapping[str, Any]) -> _Entrant:
    """Whatever cannot be done is refused here, before the first fit."""
    if isinstance(model, str):
        require_peer(model, task.train)
        return _Entrant(*PEERS[model])
    grid = [{"factors": size} for size in sizes if isinstance(model, FactorModel)] or [{}]
    require_fittable(replace(model, **grid[-1]), task.train, options.get("method"))
    model.quantity(by)
    return _Entrant(partial(_fitted, model, by, options), grid)


def _fitted(model: Model, by: str, options: Mapping[str, Any], task: Task, **settings: Any) -> Recommender:
    return Recommender.of(quiet_fit(replace(model, **settings), task.train, seed=task.seed, **options), by)


def _has_scale(task: Task) -> bool:
    return task.train.kind == "ratings" and np.ptp(np.append(task.train.matrix.data, task.test.matrix.data)) > 0


def _rating_errors(fit: Fit, task: Task) -> dict[str, float]:
    held = task.test.matrix.tocoo()
    answer, mean = predicted_ratings(fit, held.row, held.col)
    return {"mae": np.abs(answer - held.data).mean(), "rmse": np.sqrt(np.mean((mean - held.data) ** 2))}


def _about(task: Task, n: int) -> list[str]:
    scored, known = (np.diff(part.matrix.indptr) > 0 for part in (task.test, task.train))
    among = "the destination's items" if task.split == "trips" else "the whole catalogue"
    notes = [
        f"Split {task.split}: {_held_out(task)} were held out, and {task.train.nonzeros:,} pairs fitted. "
        f"Lists of {n} were drawn from {among}."
    ]
    if newcomers := int((scored & ~known).sum()):
        notes.append(f"{newcomers:,} of those users have no fitted pair, so no model knows them.")
    return notes


def _held_out(task: Task) -> str:
    return f"{task.test.nonzeros:,} pairs of {np.count_nonzero(np.diff(task.test.matrix.indptr)):,} users"


def _size(counts: Counts) -> str:
    return f"{counts.shape[0]:,} users × {counts.shape[1]:,} items"
