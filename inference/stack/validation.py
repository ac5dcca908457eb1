"""The pairs that a stack holds out, and what it learns from them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from zipfact.counts import splits
from zipfact.counts.table import Counts, Positions
from zipfact.inference.kernels.selection import offer, sort_heaps
from zipfact.inference.stack.blend import BLOCK_CELLS, Blend, Block, Mask, Mix
from zipfact.inference.stack.weights import MIN_LISTS, Candidates, Sample, Weight, learnt_link, learnt_weights
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats, Grid, Sites
from zipfact.models.regional.places import has
from zipfact.models.regional.regions import item_regions, user_homes

LIST_LENGTH = 20
_SHARE, _SHARE_OF_TRAVELLERS = 0.15, 0.35
_CANDIDATES, _ABSENT = 150, 60  # of each list, for the weights and for the link
_DISCOUNTS = 1 / np.log2(np.arange(2, LIST_LENGTH + 2))

# Before any evidence. An optional member starts small, and is dropped unless it clearly helps.
_MAIN, _OPTIONAL = Weight(1.0), Weight(0.2)
_AT_HOME = dict.fromkeys(("factors", "least-squares", "item-item", "regional"), _MAIN) | {
    "popularity": Weight(0.02, 1.0)
}
_AWAY = {"regional": _MAIN, "popularity": Weight(0.5, 1.0)}
_OF_LIKENESS = ("tags", "words", "price")  # away, these scale an item's visitors

T = TypeVar("T")


class Trial(NamedTuple):
    """Members as they were fitted to the training part."""

    blend: Blend
    lead: Model
    sites: Sites  # the lead's means and inputs, if it is regional


class Question(NamedTuple):
    """For a block of lists. The masks have shape (n_lists, n_items)."""

    block: Block
    is_unseen: Mask
    is_offered: Mask
    is_held: Mask

    def ideal(self) -> Floats:
        """The best possible gain of each list."""
        hits = np.minimum((self.is_held & self.is_offered).sum(axis=1), LIST_LENGTH)
        ideal: Floats = np.append(np.nan, np.cumsum(_DISCOUNTS))[hits]
        return ideal

    def top(self, scores: Floats, n: int) -> Positions:
        """Each list's best columns, or −1 where it has too few. Ties go to the earlier column."""
        scores, size = np.where(self.is_offered, scores, np.float32(-np.inf)).astype(np.float32), len(self.is_held)
        best, columns, nowhere = np.full((size, n), -np.inf), np.full((size, n), -1), np.zeros(size, np.int32)
        offer(scores, np.arange(scores.shape[1]), nowhere, nowhere, nowhere[:0], best, columns)
        sort_heaps(best, columns)
        return columns

    def ndcg(self, scores: Floats) -> Floats:
        """NaN for a list that has nothing to find."""
        columns = self.top(scores, LIST_LENGTH)
        ndcg: Floats = (np.take_along_axis(self.is_held, columns, 1) & (columns >= 0)) @ _DISCOUNTS / self.ideal()
        return ndcg


@dataclass(frozen=True, eq=False)
class Validation:
    """A share of some users' pairs, and where there are regions some whole trips."""

    train: Counts
    is_kept: Mask  # of each stored pair of the whole table
    held: tuple[sparse.csr_array, sparse.csr_array]  # the pairs at random, and those of trips
    users: tuple[Positions, Positions]  # who may have lost such pairs
    share: float  # of the true pairs of those users that are held out at random
    pool: Executor | None

    @classmethod
    def drawn(cls, counts: Counts, most: int, rng: np.random.Generator, pool: Executor | None) -> "Validation":
        """At `most` so many users lose pairs at random, and so many a trip."""
        rows, on_trip = counts.matrix.tocoo().row, np.zeros(counts.nonzeros, bool)
        if has(counts, "region") and counts.nonzeros:
            region, names = item_regions(counts)
            region = np.where((names == "")[region], -1, region)
            on_trip = splits.trips(counts, region, user_homes(counts), _SHARE_OF_TRAVELLERS, rng)
        travellers, users = (np.sort(rng.permutation(np.unique(own))[:most]) for own in (rows[on_trip], rows))
        on_trip &= np.isin(rows, travellers)
        at_random = np.isin(rows, users) & ~on_trip & (rng.random(len(rows)) < _SHARE)
        train = splits.split_at(counts, at_random | on_trip).train
        random, trips = (splits.split_at(counts, held).test.matrix for held in (at_random, on_trip))
        share = _SHARE * (counts.nonzeros + 1) / (counts.nonzeros + counts.hidden_pairs + 1)
        return cls(train, ~(at_random | on_trip), (random, trips), (users, travellers), share, pool)

    def ndcg_of(self, trial: Trial, name: str) -> float:
        """Of one member by itself, at home."""
        return _mean(self._each(trial, False, lambda question: question.ndcg(question.block.scores(name))))

    def mixed(self, trial: Trial, members: Sequence[str]) -> tuple[tuple[Mix, ...], list[dict[str, Any]]]:
        """The mixes, and for each its figures in plain values."""
        is_divided = trial.blend.scores(self.train).catalogue.n_regions > 1
        learnt = [self._weights(trial, members, is_away) for is_away in (False, True)[: 1 + is_divided]]
        trial = trial._replace(blend=replace(trial.blend, mixes=tuple(Mix(weights) for weights, _ in learnt)))
        ndcg, *samples = zip(*self._each(trial, False, self._sampled), strict=True)
        learnt[0][1]["ndcg"] = _mean(ndcg)
        if is_divided:
            learnt[1][1]["ndcg"] = _mean(self._each(trial, True, lambda question: question.ndcg(question.block.sums())))
        density = (self.train.nonzeros + 1) / (self.train.known_cells + 1)
        links = [
            learnt_link(Sample(*map(np.concatenate, zip(*parts, strict=True))), density * rarity)
            for parts, rarity in zip(samples, (1, 0.1), strict=False)
        ]
        return tuple(map(Mix, (weights for weights, _ in learnt), links)), [figures for _, figures in learnt]

    def _weights(
        self, trial: Trial, members: Sequence[str], is_away: bool
    ) -> tuple[Mapping[str, Weight], dict[str, Any]]:
        main = _AWAY if is_away else _AT_HOME
        priors = {
            name: main.get(name, _OPTIONAL._replace(of_item=float(is_away and name in _OF_LIKENESS)))
            for name in members
        }

        log_popularity = trial.blend.scores(self.train).catalogue.log_popularity[int(is_away)]

        def candidates(question: Question) -> tuple[Any, ...]:
            block, shape = question.block, question.is_held.shape
            logs = np.broadcast_to(log_popularity, shape)
            scores, alone = {name: np.broadcast_to(block.scores(name), shape) for name in priors}, []
            rough = np.zeros(shape, np.float32)
            for name, prior in priors.items():
                own = scores[name] * np.exp(prior.of_item * logs[0]) if prior.of_item else scores[name]
                alone.append(question.ndcg(own))
                highest = own.max(axis=1, initial=0, where=question.is_offered, keepdims=True)
                rough += own * (prior.size / np.where(highest > 0, highest, np.inf))
            columns = question.top(rough, min(_CANDIDATES, shape[1]))
            at = np.arange(shape[0])[:, None], columns
            return (
                np.stack([own[at] for own in scores.values()], axis=1),
                np.column_stack(alone),
                columns >= 0,
                question.is_held[at] & (columns >= 0),
                logs[at],
                block.log_pairs,
                np.nan_to_num(1 / question.ideal())[:, None],
            )

        scores, alone, *rest = map(np.concatenate, zip(*self._each(trial, is_away, candidates), strict=True))
        found = Candidates(dict(zip(priors, scores.swapaxes(0, 1), strict=True)), *rest)
        optional = [name for name in priors if name not in main]
        if is_away and found.is_held.any(axis=1).sum() < MIN_LISTS:
            priors = {name: prior for name, prior in priors.items() if name not in optional}
        weights, shares = learnt_weights(found, priors, optional)
        figures = {
            "lists": int(np.isfinite(alone[:, 0]).sum()),
            "weights": {name: shares.get(name, 0.0) for name in members},
            "alone": {name: _mean([own]) for name, own in zip(members, alone.T, strict=True)},
        }
        return weights, figures

    def _sampled(self, question: Question) -> tuple[Any, ...]:
        """The blend's NDCG, and a sample of the unseen cells at home and of those away."""
        block, sums = question.block, question.block.sums()
        n_lists, n_items = sums.shape
        drawn = np.random.default_rng(block.rows).integers(n_items, size=n_lists * _ABSENT)
        held = np.nonzero(question.is_held)
        at = np.append(held[0], np.repeat(np.arange(n_lists), _ABSENT)), np.append(held[1], drawn)
        is_held = np.arange(len(at[0])) < len(held[0])
        is_used = question.is_unseen[at] & (is_held == question.is_held[at])
        is_away = ~question.is_offered[at]
        offset = np.log(self.share) + np.where(is_away, np.log(block.usual_visitors[at[1]]), 0)
        cells = sums[at], is_held, np.where(is_held, 1, n_items / _ABSENT), block.log_pairs[at[0], 0], offset
        samples = (Sample(*(part[is_used & (is_away == away)] for part in cells)) for away in (False, True))
        return question.ndcg(sums), *samples

    def _each(self, trial: Trial, is_away: bool, answer: Callable[[Question], T]) -> list[T]:
        """The answers for the lists at home, or for those of the trips. There is always one block, maybe empty."""
        sites, n_items = {**trial.sites, **trial.blend.inputs(self.train)}, self.train.shape[1]
        blended, users = trial.blend.scores(self.train), self.users[is_away]
        region = blended.catalogue.region

        def ask(rows: Positions) -> T:
            block, held = Block(blended, trial.lead, sites, Grid(rows, np.arange(n_items))), self.held[is_away][rows]
            is_unseen, is_held = np.ones((len(rows), n_items), bool), np.zeros((len(rows), n_items), bool)
            is_unseen[block.seen.tocoo().coords], is_held[held.tocoo().coords] = False, True
            if is_away:
                is_offered = region == region[held.indices[held.indptr[:-1]], None]
            else:
                is_offered = is_unseen if block.is_away is None else is_unseen & ~block.is_away
            return answer(Question(block, is_unseen, is_offered, is_held))

        blocks = np.array_split(users, int(np.clip(len(users) * n_items // BLOCK_CELLS, 1, max(len(users), 1))))
        return list((self.pool.map if self.pool else map)(ask, blocks))


def _mean(parts: Sequence[Floats]) -> float:
    """Of the lists that have something to find, or 0 if none has."""
    values = np.concatenate(parts)
    return float(np.nansum(values) / max(np.isfinite(values).sum(), 1))
