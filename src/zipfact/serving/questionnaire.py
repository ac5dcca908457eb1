"""A few questions that place a new user among the types of an NNM fit."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
from scipy.special import entr, softmax

from zipfact.counts.ids import find
from zipfact.counts.table import Counts
from zipfact.counts.withheld import stored_pairs
from zipfact.errors import InputError, listing, require_choice, require_whole
from zipfact.inference.fit import Fit
from zipfact.models.core.cells import Floats
from zipfact.serving.filters import positions
from zipfact.serving.hierarchy import EPSILON, MAX_TAGS, TagHierarchy, tag_hierarchy
from zipfact.serving.labels import ids_at, titles
from zipfact.serving.user_types import Types, item_names

Answer = str | float | None

_SUPPORT = 0.5  # a tag's support is the types that like it at least this share as much as any does
_MAX_MIXTURES = 2_000
_MAX_ITEMS = 300
_RIDGE = 1.0  # in users


@dataclass(frozen=True, kw_only=True)
class Question:
    """One question. Its answer is one of `options`, or None for "none of these" and "I don't know this item".

    Attributes:
        kind: "choice" among tags, "yes-no" about one tag, or a "rating" of an item.
        about: the tag or the item's id; None for a choice.
    """

    kind: Literal["choice", "yes-no", "rating"]
    text: str
    options: tuple[str, ...] | tuple[float, ...]
    about: Hashable | None = None


History = Sequence[tuple[Question, Answer]]


class Questionnaire:
    """Show `question`, pass the reply to `answer`, repeat until `question` is None, then `recommend`.

    Args:
        fit: of `NNM`.
        by: "information" asks for the rating that is expected to tell most about the user's mixture. "hierarchy"
            walks down the `tag_hierarchy`, which takes `epsilon` and `max_tags`.
        questions: the most to ask.
    """

    def __init__(
        self,
        fit: Fit,
        *,
        by: Literal["information", "hierarchy"] = "information",
        questions: int = 5,
        epsilon: float = EPSILON,
        max_tags: int = MAX_TAGS,
    ) -> None:
        require_choice("by", by, ("information", "hierarchy"))
        require_whole("questions", questions, least=0)
        types = Types.of(fit)
        self._counts, self._likes, self._most = fit.counts, types.likes, questions
        self._reach = _reach(fit.counts, types.mixtures)
        self._guide: _Guide = (
            _ByInformation(fit, types, self._reach)
            if by == "information"
            else _ByHierarchy(tag_hierarchy(fit, epsilon=epsilon, max_tags=max_tags))
        )
        self._move_to(())

    @property
    def question(self) -> Question | None:
        """What to ask now, or None at the end."""
        return self._question

    @property
    def answers(self) -> list[tuple[Question, Answer]]:
        """Each question so far, with its answer."""
        return list(self._history)

    @property
    def mixture(self) -> pd.Series:
        """The user's share of each type, given the answers so far."""
        return pd.Series(self._guide.mixture(self._history), name="share").rename_axis("type")

    def answer(self, answer: Answer) -> Question | None:
        """Take the answer to `question` and return the next. Any other reply than an option or None changes nothing."""
        if self._question is None:
            raise InputError("There are no more questions. Call recommend, or begin again with fresh.")
        self._move_to((*self._history, (self._question, _option(self._question, answer))))
        return self._question

    def fresh(self) -> Self:
        """The same questionnaire with no answers, for another user. It shares all that was worked out from the fit."""
        other = copy(self)
        other._move_to(())
        return other

    def recommend(self, *, n: int = 10, by: str = "likes", block: Iterable[Hashable] | None = ()) -> pd.DataFrame:
        """The best items given the answers so far, as columns rank, item, score, and title if the items have one.

        Args:
            by: "taste" is the chance of a like if the user rates the item, which favours little-known items.
                "likes" is that times the chance that such a user rates it at all.
            block: never choose these items. Those that the user has just rated are left out too.
        """
        require_whole("n", n)
        require_choice("by", by, ("likes", "taste"))
        mixture = self._guide.mixture(self._history)
        scores = self._likes @ mixture * (np.clip(self._reach @ mixture, 0, 1) if by == "likes" else 1)
        rated = [asked.about for asked, answer in self._history if asked.kind == "rating" and answer is not None]
        items = self._counts.items
        barred = np.append(positions(items, () if block is None else block, "item"), find(items, rated))
        order = np.argsort(-scores, kind="stable")
        best = order[~np.isin(order, barred)][:n]
        columns = {"rank": np.arange(len(best)) + 1, "item": ids_at(items, best), "score": scores[best]}
        return pd.DataFrame({**columns, **titles(self._counts, best)})

    def _move_to(self, history: History) -> None:
        self._history = history
        self._question = self._guide.question(history) if len(history) < self._most else None


def _option(question: Question, answer: object) -> Answer:
    """The option that a reply stands for. 4 and "4.0" are alike; so are True, "Yes" and the upper of two ratings."""
    if answer is None:
        return None
    text = ("yes" if answer else "no") if isinstance(answer, bool | np.bool_) else str(answer).strip()
    spellings: dict[object, Answer] = {str(option).casefold(): option for option in question.options}
    spellings |= {option: option for option in question.options}
    readings: list[object] = [text, text.casefold()]
    if question.kind == "rating":
        with suppress(ValueError):
            readings.append(float(text))
        if len(question.options) == 2:
            spellings |= dict(zip(("no", "yes"), question.options, strict=True))
    for reading in readings:
        if reading in spellings:
            return spellings[reading]
    raise InputError(f"The answer must be one of {listing(question.options, most=30)} or None, not {answer!r}.")


def _reach(counts: Counts, mixtures: Floats) -> Floats:
    """The chance that each type rates each item at all, shape (n_items, n_types), by ridge regression on the mixtures.

    The model itself says only how an item is rated.
    """
    rated = stored_pairs(counts.matrix)
    overall = rated.sum(axis=0)[:, None] / counts.shape[0]
    gram = mixtures.T @ mixtures + _RIDGE * np.eye(mixtures.shape[1])
    return np.linalg.solve(gram, (rated.T @ mixtures + _RIDGE * overall).T).T


class _Guide(ABC):
    """A way to ask. It keeps no answers, so any number of users can share it."""

    @abstractmethod
    def question(self, history: History) -> Question | None: ...

    @abstractmethod
    def mixture(self, history: History) -> Floats: ...


class _ByHierarchy(_Guide):
    """Stark's walk: offer the roots, then the children of the chosen tag, until there are none or none is liked."""

    def __init__(self, hierarchy: TagHierarchy) -> None:
        graph, vectors = hierarchy.graph, hierarchy.vectors

        def tags_of(nodes: Iterable[str]) -> tuple[str, ...]:
            return tuple(sorted(tag for node in nodes for tag in graph.nodes[node]["tags"]))

        self.roots = tags_of(hierarchy.roots)
        self.children = {tag: tags_of(graph[node]) for node, tags in graph.nodes(data="tags") for tag in tags}
        self.support = {tag: (row >= _SUPPORT * row.max()).to_numpy() for tag, row in vectors.iterrows()}

    def question(self, history: History) -> Question | None:
        if not history:
            offered = self.roots
        else:
            accepted = _accepted(*history[-1])
            offered = () if accepted is None else self.children[accepted]
        if len(offered) == 1:
            return Question(kind="yes-no", text=f"Do you like {offered[0]}?", options=("yes", "no"), about=offered[0])
        return Question(kind="choice", text="Which of these do you like most?", options=offered) if offered else None

    def mixture(self, history: History) -> Floats:
        """Even over the support of the last accepted tag, less those of rejected tags as long as a type is left."""
        support = np.ones_like(self.support[self.roots[0]])
        for question, answer in history:
            if (accepted := _accepted(question, answer)) is not None:
                support = self.support[accepted]
                continue
            for rejected in question.options if question.kind == "choice" else [question.about]:
                if (rest := support & ~self.support[rejected]).any():
                    support = rest
        mixture: Floats = support / support.sum()
        return mixture


def _accepted(question: Question, answer: Answer) -> str | None:
    tag = answer if question.kind == "choice" else question.about if answer == "yes" else None
    return None if tag is None else str(tag)


class _ByInformation(_Guide):
    """Bayes' rule over the fitted users' mixtures, which stand for the prior. An item may be rated, or unknown."""

    def __init__(self, fit: Fit, types: Types, reach: Floats) -> None:
        users = np.flatnonzero(np.diff(fit.counts.matrix.indptr))
        if not len(users):
            raise InputError("The fit has no ratings to base questions on. Fit it to a table that has some.")
        self.mixtures = types.mixtures[users[:: -(-len(users) // _MAX_MIXTURES)]]
        items = np.argsort(-types.ratings, kind="stable")[: min(_MAX_ITEMS, np.count_nonzero(types.ratings))]
        # Someone new may have missed any item, even one that all the fitted users rated.
        known = np.clip(self.mixtures @ reach[items].T, 0.01, 0.99)[..., None]
        answers = np.tensordot(self.mixtures, types.tables[items], (1, 1))
        # Shape (n_mixtures, n_items, n_answers + 1), the last being "unknown".
        self.chances = np.concatenate([known * answers, 1 - known], axis=2)
        self.entropies = entr(self.chances).sum(axis=2)
        scale, names = tuple(types.model.scale.tolist()), item_names(fit)
        opening = "Do you like" if len(scale) == 2 else "How do you rate"
        self.questions = [
            Question(kind="rating", text=f"{opening} {names[item]}?", options=scale, about=fit.counts.items[item])
            for item in items
        ]
        self.places = {question: place for place, question in enumerate(self.questions)}

    def weights(self, history: History) -> Floats:
        log_weights = np.zeros(len(self.mixtures))
        for question, answer in history:
            chances = self.chances[:, self.places[question], (*question.options, None).index(answer)]
            log_weights += np.log(chances + np.finfo(float).tiny)
        weights: Floats = softmax(log_weights)
        return weights

    def question(self, history: History) -> Question | None:
        """The item whose answer has the most mutual information with the mixture."""
        if len(history) == len(self.questions):
            return None
        weights = self.weights(history)
        gains = entr(np.tensordot(weights, self.chances, 1)).sum(axis=1) - weights @ self.entropies
        gains[[self.places[question] for question, _ in history]] = -np.inf
        return self.questions[int(gains.argmax())]

    def mixture(self, history: History) -> Floats:
        return self.weights(history) @ self.mixtures
