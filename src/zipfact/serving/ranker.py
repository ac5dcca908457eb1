"""`Ranker`: one list at a time, with everything that requests share worked out once."""

import warnings
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.blocks import extremes
from zipfact.counts.ids import as_index, find, locate
from zipfact.counts.table import Positions
from zipfact.counts.withheld import seen_pairs
from zipfact.errors import InputError, InputWarning, listing, require_whole
from zipfact.inference.cold_start.new_users import Newcomers, counted
from zipfact.inference.fit import Fit, require_servable
from zipfact.inference.loops import COMPILED
from zipfact.models.core.base import RegressionModel
from zipfact.models.core.cells import Floats
from zipfact.serving.filters import Block, Ids, Near, Region, at_destination, eligible_items, several
from zipfact.serving.ranking import best_of_one
from zipfact.serving.recommending import is_by_user, recommend
from zipfact.serving.scores import scores_of
from zipfact.serving.scoring import Scorer

_NOTHING = np.empty(0, np.int32)
# Gathering an item's factors costs several times its score, so it pays only for a small share of a large catalogue.
_FEW_OF, _MANY_ITEMS = 16, 50_000


class Top(NamedTuple):
    """One list, best first, in plain Python values: the items' ids and their scores."""

    items: list[Any]
    scores: list[float]


class Ranker:
    """Answers one request at a time from a fit, as `recommend`, `fold_in` and `similar_items` would.

    Build it once. It changes neither itself nor the fit, so threads may share it.
    """

    def __init__(self, fit: Fit) -> None:
        require_servable(fit)
        if isinstance(fit.model, RegressionModel):
            raise InputError(f"{fit.model.name} has no items to rank. Give new rows to predict.")
        self.fit, self._counts, self._scores = fit, fit.counts, scores_of(fit)
        self._users, self._items = _Places(fit.counts.users, "user"), _Places(fit.counts.items, "item")
        self._ids, self._all = fit.counts.items.to_numpy(), np.arange(fit.counts.shape[1])
        self._by: dict[str, _Rows] = {}
        self._newcomers = Newcomers(fit)
        # So that the first request does not wait for the compiler.
        if self._newcomers.quick or fit.model.is_ensemble:
            self._of_newcomer("expected", np.arange(1), np.ones(1))
        with suppress(InputError):  # a stack without any history serves only `top_for`
            self.top(fit.counts.users[0], n=1)

    def top(
        self,
        user: Hashable,
        n: int = 10,
        *,
        region: Region = None,
        near: Near = None,
        radius: float | None = None,
        tags: Ids | None = None,
        by: str = "expected",
        pool: Ids | None = None,
        block: Block = (),
        include_seen: bool = False,
        explore: bool = False,
        seed: int | None = None,
    ) -> Top:
        """The best items for a user of the fit. The options are those of `recommend`, and `explore` is as slow."""
        row = self._users.of(user)
        if explore or (block is not None and not isinstance(block, tuple | list) and is_by_user(block)):
            where: dict[str, Any] = {"region": region, "near": near, "radius": radius, "tags": tags, "pool": pool}
            how: dict[str, Any] = {"by": by, "include_seen": include_seen, "explore": explore, "seed": seed}
            found = recommend(self.fit, [user], n=n, block=block, **where, **how)
            return Top(found["item"].tolist(), found["score"].tolist())
        columns = self._offered(region, near, radius, tags, pool, block)
        if not isinstance(by, str) or by not in self._by:
            self._by[by] = _Rows(self._scores.scorer(by), self._all)
        seen = _NOTHING if include_seen else self._seen.indices[self._seen.indptr[row] : self._seen.indptr[row + 1]]
        return self._best(self._by[by].at(row, columns), columns, seen, n)

    def top_for(
        self,
        items: Ids | Mapping[Hashable, float],
        n: int = 10,
        *,
        region: Region = None,
        near: Near = None,
        radius: float | None = None,
        tags: Ids | None = None,
        by: str = "expected",
        pool: Ids | None = None,
        block: Ids = (),
        include_seen: bool = False,
    ) -> Top:
        """The best items for someone who is not in the fit. Items that it does not know are left out, with a warning.

        Args:
            items: the ids of what they have had, or a dict from each to its count or rating. A plain id counts 1,
                or in a fit of ratings has the highest rating.
        """
        if not isinstance(block, tuple | list) and is_by_user(block):
            raise InputError("top_for has no user to look up in a table of blocks. Give block a list of items.")
        columns, (had, values) = self._offered(region, near, radius, tags, pool, block), self._history(items)
        scores = self._of_newcomer(by, had, values)[None]
        scores = scores if columns is self._all else scores.take(columns, axis=1)
        return self._best(scores, columns, _NOTHING if include_seen else had, n)

    def similar_items(
        self,
        item: Hashable,
        n: int = 10,
        *,
        region: Region = None,
        near: Near = None,
        radius: float | None = None,
        tags: Ids | None = None,
        pool: Ids | None = None,
        block: Ids = (),
    ) -> Top:
        """The other items that are most like this one, with their similarities for scores."""
        row, columns = self._items.of(item), self._offered(region, near, radius, tags, pool, block)
        found = self._best(self._similarity.at(row, columns), columns, np.array([row], np.int32), n)
        return Top(found.items, [min(score, 1.0) for score in found.scores])

    def __contains__(self, user: Hashable) -> bool:
        """Whether the fit knows this user."""
        return self._users.get(user) >= 0

    @cached_property
    def _seen(self) -> sparse.csr_array:
        return seen_pairs(self._counts)

    @cached_property
    def _similarity(self) -> "_Rows":
        return _Rows(self._scores.similarity(), self._all)

    @cached_property
    def _plain_value(self) -> float:
        return extremes(self._counts.matrix)[1] if self._counts.kind == "ratings" else 1.0

    def _offered(
        self, region: Region, near: Near, radius: float | None, tags: Ids | None, pool: Ids | None, block: Any
    ) -> Positions:
        is_open = block is None or (isinstance(block, tuple | list) and not block)
        if is_open and region is None and near is None and radius is None and tags is None and pool is None:
            return self._all
        eligible = eligible_items(self._counts, None, tags)
        if pool is not None:
            eligible &= np.bincount(self._items.of_all(pool), minlength=len(eligible)) > 0
        if not is_open:
            eligible[self._items.of_all(block)] = False
        return at_destination(self._counts, eligible, region, near, radius)

    def _history(self, items: Any) -> tuple[Positions, Floats]:
        """Ascending columns and their values, by the rules for repeats and zeros of the fit's kind."""
        kind, has_values = self._counts.kind, isinstance(items, Mapping)
        ids = list(items) if has_values or isinstance(items, list) else several(items).tolist()
        columns = self._items.get_all(ids)
        values = _as_values(items) if has_values else np.full(len(ids), self._plain_value)
        if (unknown := columns < 0).any():
            strangers = listing((id_ for id_, is_unknown in zip(ids, unknown, strict=True) if is_unknown), most=5)
            message = f"Left out {counted(unknown.sum(), 'unknown item')} of {len(ids):,}: {strangers}."
            warnings.warn(message, InputWarning, stacklevel=3)
        kept = np.flatnonzero(~unknown if kind == "ratings" else ~unknown & (values > 0))
        kept = kept[columns[kept].argsort(kind="stable")]
        columns, values = columns[kept], values[kept]
        if (is_repeat := columns[1:] == columns[:-1]).any():
            firsts = np.flatnonzero(np.append(True, ~is_repeat))
            columns, values = columns[firsts], (np.add if kind == "counts" else np.maximum).reduceat(values, firsts)
        return columns, np.ones(len(columns)) if kind == "binary" else values

    def _of_newcomer(self, by: str, columns: Positions, values: Floats) -> Floats:
        """Every item's score, shape (n_items,), for someone who has these values. The columns ascend."""
        quick, model = self._newcomers.quick, self.fit.model
        if quick and by in model.quantities and not model.is_ensemble:  # each is θ·β, and all but "taste" are rescaled
            scores: Floats = COMPILED.dots(quick.taste(columns, values)[0], quick.item_taste)[0]
            return scores if by == "taste" else scores * self.fit.rescale
        shape, someone = (1, len(self._all)), as_index([0])
        new = replace(
            self._counts,
            matrix=sparse.csr_array((values, columns, [0, len(columns)]), shape),
            unknown=sparse.csr_array(shape, dtype=bool),
            hidden_pairs=0,
            users=someone,
            user_attributes=pd.DataFrame(index=someone),
        )
        tile = scores_of(self._newcomers.fitted(new)).scorer(by)(self._all)(np.arange(1))
        return tile(slice(None)).reshape(-1)

    def _best(self, scores: Floats, columns: Positions, barred: Positions, n: int) -> Top:
        require_whole("n", n)
        chosen, best_scores = best_of_one(scores, columns, barred, n)
        return Top(self._ids[chosen].tolist(), best_scores.tolist())


class _Places:
    """Ids to positions. A dict answers in a hundredth of the time of an index, which is left the other spellings."""

    def __init__(self, ids: pd.Index, what: str) -> None:
        self._ids, self._what, self._exact = ids, what, {id_: place for place, id_ in enumerate(ids.tolist())}

    def get_all(self, ids: list[Any]) -> Positions:
        """−1 where unknown."""
        try:
            places = np.array([self._exact.get(id_, -1) for id_ in ids], np.int32)
        except TypeError:
            raise InputError(f"The id of one {self._what} is text or a number, not {listing(ids, most=3)}.") from None
        if -1 in places:
            places[places < 0] = find(self._ids, [id_ for id_ in ids if id_ not in self._exact])
        return places

    def get(self, id_: Hashable) -> int:
        return self._exact[id_] if isinstance(id_, str | int) and id_ in self._exact else int(self.get_all([id_])[0])

    def of(self, id_: Hashable) -> int:
        return place if (place := self.get(id_)) >= 0 else int(locate(self._ids, [id_], self._what)[0])

    def of_all(self, given: Ids) -> Positions:
        ids = given if isinstance(given, list) else several(given).tolist()
        return locate(self._ids, ids, self._what) if -1 in (places := self.get_all(ids)) else places


class _Rows:
    """A scorer, with its work on the whole catalogue done."""

    def __init__(self, scorer: Scorer, everything: Positions) -> None:
        self._scorer, self._whole, self._size = scorer, scorer(everything), len(everything)

    def at(self, row: int, columns: Positions) -> Floats:
        """Shape (1, n_columns)."""
        is_narrow = self._size >= _MANY_ITEMS and 0 < _FEW_OF * len(columns) < self._size
        scores = (self._scorer(columns) if is_narrow else self._whole)(np.array([row]))(slice(None))
        scores = scores if scores.shape[1] == len(columns) else scores.take(columns, axis=1)
        return scores if scores.flags.carray else scores.copy()


def _as_values(items: Mapping[Hashable, float]) -> Floats:
    try:
        values = np.fromiter(items.values(), float)
    except (TypeError, ValueError):
        values = np.array([np.nan])
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"Counts and ratings are finite and not negative, unlike {listing(items.values(), most=5)}.")
    return values
