"""Put a task's questions to one recommender, a block of users at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from zipfact.comparisons.evaluation.metrics import accuracy, overlap, rank_correlations, top_lists
from zipfact.comparisons.evaluation.tasks import Question, Task
from zipfact.counts.table import Positions
from zipfact.errors import InputError
from zipfact.inference.fit import Fit
from zipfact.models.core.cells import Floats
from zipfact.serving.ratings import predicted_ratings
from zipfact.serving.scores import scores_of
from zipfact.serving.scoring import posterior_means

# Scores are held for about this many cells at a time.
_CHUNK_CELLS = 2_000_000


UserScores = Callable[[Positions], Floats]  # from some users to their scores, shape (n_users, n_items)


class Recommender(NamedTuple):
    """Something that has learnt from a task's training part."""

    among: Callable[[Positions], UserScores]  # from the items to choose among
    gives_rates: bool  # its scores are in proportion to the expected counts, so they have a likelihood
    fit: Fit | None = None

    @classmethod
    def of(cls, fit: Fit, by: str = "expected") -> "Recommender":
        """With the scores that `recommend` ranks by."""
        served = scores_of(fit).scorer(by)

        def among(items: Positions) -> UserScores:
            block = served(items)
            return lambda users: block(users)(slice(None))

        return cls(among, True, fit)


class Scores(NamedTuple):
    per_user: pd.DataFrame  # one row for each list, indexed by its user
    coverage: float
    personalisation: float

    @property
    def ndcg(self) -> float:
        return float(self.per_user["ndcg"].mean())


def score(recommender: Recommender, task: Task, n: int = 20) -> Scores:
    """docs/evaluating.md defines the measures."""
    blocks, pairs, n_lists = [], [], 0
    offered, shared, compared = np.zeros(task.train.shape[1], bool), 0.0, 0
    questions = list(task.questions())
    for users, items in questions:
        scores_of, size, listed = recommender.among(items), max(_CHUNK_CELLS // len(items), 1), []
        for first in range(0, len(users), size):
            block = Question(users[first : first + size], items)
            measures, held, chosen = _answer(scores_of(block.users), recommender.gives_rates, task, block, n)
            pairs.append(held.assign(list=held["list"] + n_lists))
            blocks.append(measures)
            listed.append(chosen)
            n_lists += len(measures)
        offered[np.concatenate(listed)] = True
        # Lists for different destinations differ whatever the model, so only those for the same one are compared.
        if len(users) > 1:
            shared, compared = shared + len(users) * overlap(np.concatenate(listed), len(users)), compared + len(users)
    per_user = pd.concat(blocks).assign(**_agreement_with_values(recommender, task, pd.concat(pairs), n_lists))
    coverage = offered.sum() / sum(len(items) for _, items in questions)
    return Scores(per_user, float(coverage), 1 - shared / compared if compared else np.nan)


def _answer(
    scores: Floats, are_rates: bool, task: Task, question: Question, n: int
) -> tuple[pd.DataFrame, pd.DataFrame, Positions]:
    """The measures of each user's list, the held-out pairs with their scores, and all the items listed."""
    users, items = question
    scores = np.require(scores, requirements=["C", "W"])
    if not np.isfinite(scores).all():
        raise InputError("A model gave scores that are not finite, which cannot be ranked. Check its settings.")
    seen, held = (part.matrix[users][:, items].tocoo() for part in (task.train, task.test))
    found = scores[held.row, held.col]
    log_likelihood = np.full(len(users), np.nan)
    if are_rates:
        scores[seen.row, seen.col] = 0
        with np.errstate(divide="ignore", invalid="ignore"):
            terms = np.where(found > 0, np.log(found / scores.sum(axis=1, dtype=float)[held.row]), -np.inf)
        log_likelihood = np.bincount(held.row, terms) / np.bincount(held.row)
    scores[seen.row, seen.col] = -np.inf
    lists = top_lists(scores, n)
    measures = {**accuracy(lists, held.row, found, n), "log_likelihood": log_likelihood}
    pairs = {"list": held.row, "row": users[held.row], "column": items[held.col], "value": held.data, "score": found}
    chosen = items[lists.columns[lists.scores > -np.inf]]
    return pd.DataFrame(measures, index=task.train.users[users].rename("user")), pd.DataFrame(pairs), chosen


def _agreement_with_values(
    recommender: Recommender, task: Task, pairs: pd.DataFrame, n_lists: int
) -> dict[str, Floats]:
    """How well a user's held-out items are ordered by their stars or counts, at home and away if there are regions."""
    if pairs["value"].nunique() < 2:
        return {}
    lists, rows, columns, values, predicted = (pairs[name].to_numpy() for name in pairs)
    if (fit := recommender.fit) is not None and task.train.kind == "ratings":
        predicted = predicted_ratings(fit, rows, columns)[1]
    elif fit is not None:
        predicted = posterior_means(fit, fit.model.value_at, rows, columns)
    at_home = task.places.region[columns] == task.places.home[rows]
    parts, measures = {"_home": at_home, "_away": ~at_home} if len(task.places.names) > 1 else {"": at_home}, {}
    for suffix, part in parts.items():
        both = rank_correlations(lists[part], values[part], predicted[part], n_lists)
        measures[f"tau{suffix}"], measures[f"rho{suffix}"] = both
    return measures
