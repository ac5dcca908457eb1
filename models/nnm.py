"""Normalized nonnegative models (Stark): a user is a mixture of types, and each type answers each item its own way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd

from zipfact.counts.table import Counts, Kind, Positions
from zipfact.errors import InputError, listing, require_between, require_choice
from zipfact.models.core.base import FactorModel
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import CellList, Data
from zipfact.models.core.likelihoods import rates_at
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import Answers

MAX_ANSWERS = 101
_STARS = (1.0, 2.0, 3.0, 4.0, 5.0)
_LIKED_SHARE = 0.25  # of the scale
_COMMON_SHARE = 0.1  # of the items' shrinkage, for what all types have in common
# Below this, exp E[log p] underflows for a type or an answer that a row does not use.
_MIN_CONCENTRATION = 0.004


@dataclass(frozen=True, kw_only=True)
class NNM(FactorModel):
    """Ratings from a mixture of types: user u gives item i the answer z with probability Σ_d p_ud E_idz.

    Only the stored pairs are data. "expected" is the mean answer and "taste" the chance of a like.

    Attributes:
        factors: the number of types.
        answers: the scale, by default the distinct values of the data.
        like_from: the least answer that is a like, by default the first in the top quarter of the scale.
        user_concentration, item_concentration: of the Dirichlet priors, for every method but em.
        loss: for em. "ordinal" is the squared error of the cumulative chances, "squared" that of the chances.
        user_shrinkage, item_shrinkage: for em, the pull toward an even mixture and toward each type's usual answers.
    """

    name: ClassVar[str] = "nnm"
    simulated_kind: ClassVar[Kind] = "ratings"
    reads_as: ClassVar[Kind | None] = "ratings"

    factors: int = 8  # D
    answers: Sequence[float] | None = None
    like_from: float | None = None
    user_concentration: float = 1.0  # α
    item_concentration: float = 0.5  # γ
    loss: Literal["ordinal", "squared"] = "ordinal"
    user_shrinkage: float = 2.0
    item_shrinkage: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("user_concentration", "item_concentration"):
            require_between(name, getattr(self, name), _MIN_CONCENTRATION)
        require_choice("loss", self.loss, ("ordinal", "squared"))
        self._require_positive(*(name for name in ("user_shrinkage", "item_shrinkage") if getattr(self, name) != 0))
        if self.like_from is not None:
            require_between("like_from", self.like_from)
        if self.answers is not None:
            object.__setattr__(self, "answers", _as_scale(self.answers))
            if self.liked.all() or not self.liked.any():
                raise InputError(
                    f"like_from is {self.like_from:g}, which does not divide the answers {_spelled(self.scale)}. "
                    "Choose one of them, above the lowest."
                )

    @property
    def scale(self) -> Floats:
        """The answers in ascending order, shape (n_answers,). With no data to go by, 1 to 5."""
        return np.array(self.answers or _STARS)

    @property
    def liked(self) -> Floats:
        """1 for each answer that is a like, else 0."""
        scale = self.scale
        return (scale >= (self.like_from or scale[-1] - _LIKED_SHARE * (scale[-1] - scale[0]))).astype(float)

    @property
    def metric(self) -> Floats:
        """W, shape (n_answers, n_answers): em's loss for an error δ in the chances of the answers is ½ δᵀWδ."""
        size = len(self.scale)
        cumulate = np.triu(np.ones((size, size)))
        # The ordinal loss is the ranked probability score, which stays about the same on a finer scale.
        return centred(cumulate @ cumulate.T / (size - 1) if self.loss == "ordinal" else np.eye(size))

    def penalty(self, side: str) -> Floats:
        """A, shape (n_types, n_types): under em, a "user" or an "item" pays ½ δᵀAδ for being δ from the usual."""
        identity = np.eye(self.factors)
        if side == "user":
            return self.user_shrinkage * identity
        # That all types like an item better than usual takes far less evidence than that they differ over it.
        return self.item_shrinkage * (centred(identity) + _COMMON_SHARE * identity)

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {"user_taste": ("user", "factor"), "item_taste": ("item", "factor", "answer")}  # p, E

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return {**super().axes(counts), "answer": pd.Index(self.scale)}

    def for_counts(self, counts: Counts) -> Self:
        values = np.unique(counts.matrix.data)
        if self.answers is not None:
            self.places(values)
            return self
        if len(values) == 1:
            raise InputError(
                f"nnm needs at least two different answers, and every value is {values[0]:g}. If 0 stands for a "
                "dislike, read the data with --kind ratings (kind= in Python), which keeps it."
            )
        if len(values) > MAX_ANSWERS:
            raise InputError(
                f"nnm is for ratings on a scale of up to {MAX_ANSWERS} answers, and the data has {len(values):,} "
                "different values. Round them, or use a model of counts such as hpf."
            )
        return replace(self, answers=values.tolist() or _STARS)

    def places(self, values: Floats) -> Positions:
        """The place of each value on the scale."""
        if (strange := ~np.isin(values, self.scale)).any():
            raise InputError(
                f"The data has the value {values[strange][0]:g}, and the model's answers are {_spelled(self.scale)}. "
                "Round the values to these, or fit afresh with every answer listed in the setting answers."
            )
        return np.searchsorted(self.scale, values)

    def declare(self, ppl: Namespace, data: Data) -> None:
        n_users, n_items = data.shape
        n_answers = len(self.scale)
        mixture = ppl.dist.Dirichlet(ppl.array(np.full(self.factors, self.user_concentration)))
        table = ppl.dist.Dirichlet(ppl.array(np.full(n_answers, self.item_concentration)))
        users = ppl.sample("user_taste", mixture, (n_users,))
        items = ppl.sample("item_taste", table, (n_items, self.factors))
        if not data.observed:
            self._generate(ppl, data, users, items)
            return
        outcomes = by_outcome(items)
        given = CellList(data.stored.rows, data.stored.columns * n_answers + self.places(data.values))
        if data.augmented:
            # The type that the user is when giving each stored answer.
            types = ppl.sample("pair_type", ppl.dist.Categorical(probs=ppl.take(users, given.rows)), given.rows.shape)
            chances = outcomes[given.columns, types]
            ppl.deterministic("negative_loss", -self._loss(ppl, data, users, items))
        else:
            chances = rates_at(ppl, given, users, outcomes)
        ppl.factor("counts", ppl.xp.log(chances).sum())

    def _loss(self, ppl: Namespace, data: Data, users: Array, items: Array) -> Array:
        """What em minimises. It adds nothing to the density, and is declared so that em can be checked against it."""
        chances = (ppl.take(users, data.stored.rows)[..., None] * ppl.take(items, data.stored.columns)).sum(1)
        errors, metric = chances - ppl.array(data.values[:, None] == self.scale), ppl.array(self.metric)
        mixtures, tables = users - 1 / self.factors, items - items.mean(0)
        return (
            (errors @ metric * errors).sum()
            + (mixtures @ ppl.array(self.penalty("user")) * mixtures).sum()
            + (ppl.array(self.penalty("item")) @ tables @ metric * tables).sum()
        ) / 2

    def _generate(self, ppl: Namespace, data: Data, users: Array, items: Array) -> None:
        """Who rates what is outside the model, so every user answers every item."""
        if data.augmented:
            types = ppl.sample("pair_type", ppl.dist.Categorical(probs=users[:, None, :]), data.shape)
            chances = items[np.arange(len(items)), types]
        else:
            chances = ppl.xp.einsum("ud,idz->uiz", users, items)
        places = ppl.sample("answer", ppl.dist.Categorical(probs=chances), data.shape)
        ppl.deterministic("present", ppl.array(np.ones(data.shape)))
        ppl.deterministic("counts", ppl.array(self.scale)[places])

    def like_chances(self, item_taste: Floats) -> Floats:
        """The chance that each type likes each item, shape (n_items, n_types)."""
        return _weighted(item_taste, self.liked)

    def taste_at(self, sites: Sites, cells: Cells) -> Floats:
        """The chance of a like, if the user rates the item."""
        return cells.dot(sites["user_taste"], self.like_chances(sites["item_taste"]))

    def chances_at(self, sites: Sites, cells: Cells) -> Floats:
        """The chance of each answer, along a last axis."""
        users, items = cells.of_users(sites["user_taste"]), cells.of_items(sites["item_taste"])
        chances: Floats = (users[..., None, :] @ items)[..., 0, :]
        return chances

    def observation(self, sites: Sites, cells: Cells) -> Answers:
        mean = cells.dot(sites["user_taste"], _weighted(sites["item_taste"], self.scale))
        return Answers(mean, self.scale, lambda: self.chances_at(sites, cells))


def by_outcome(tables: Array) -> Array:
    """From shape (n_items, n_types, n_answers) to (n_items × n_answers, n_types): a row for each answer to each item.

    A rating is then one event in a factorization of users × outcomes, with the chance p_u·row.
    """
    return tables.swapaxes(1, 2).reshape(-1, tables.shape[1])


def centred(matrices: Floats) -> Floats:
    """The same quadratic forms on vectors that sum to 0, and 0 along (1, ..., 1)."""
    centring: Floats = np.eye(matrices.shape[-1]) - 1 / matrices.shape[-1]
    return centring @ matrices @ centring


def _weighted(tables: Floats, weights: Floats) -> Floats:
    """Σ_z weight_z E_idz, as one matrix product."""
    return (tables.reshape(-1, len(weights)) @ weights).reshape(tables.shape[:2])


def _as_scale(answers: Sequence[float] | str) -> tuple[float, ...]:
    try:
        scale = sorted({float(answer) for answer in (answers.split(",") if isinstance(answers, str) else answers)})
    except (TypeError, ValueError):
        scale = []
    if not 2 <= len(scale) <= MAX_ANSWERS or not all(0 <= answer < np.inf for answer in scale):
        raise InputError(
            f"answers must be 2 to {MAX_ANSWERS} different numbers, none negative, such as 1,2,3,4,5, not {answers!r}."
        )
    return tuple(scale)


def _spelled(scale: Floats) -> str:
    return listing(int(answer) if answer.is_integer() else answer for answer in scale.tolist())
