"""A ranking task: what a recommender may learn from, what it is asked, and what would be right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts import splits
from zipfact.counts.ids import find
from zipfact.counts.table import Counts, Positions, subtable
from zipfact.errors import InputError, require_between, require_choice, require_whole
from zipfact.models.regional.places import has, with_regions
from zipfact.models.regional.regions import item_regions, regional_pairs, user_homes

# The share held out by default: of the travellers for trips, else of the pairs.
SHARES = {"trips": 0.5, "random": 0.2, "time": 0.2, "location": 0.2}


class Places(NamedTuple):
    """Where items and users are. Without regions, all are in one."""

    region: Positions  # (n_items,)
    home: Positions  # (n_users,), −1 for none
    names: pd.Index  # of the regions; "" gathers the items that have none
    visits: sparse.csr_array  # each user's pairs in each region, (n_users, n_regions)

    @classmethod
    def of(cls, counts: Counts) -> "Places":
        if not has(counts, "region"):
            counts = replace(counts, item_attributes=counts.item_attributes.assign(region=""))
        region, names = item_regions(counts)
        return cls(region, user_homes(counts), names, regional_pairs(counts))


class Question(NamedTuple):
    """Users who are each to be given a list from the same items."""

    users: Positions
    items: Positions


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """On trips a list is drawn from the region of the held-out visits, and otherwise from the whole catalogue."""

    split: str
    train: Counts
    test: Counts
    share: float
    seed: int
    times: pd.DataFrame | None = None  # from `timed_rows`, for the time split

    @cached_property
    def places(self) -> Places:
        return Places.of(self.train)

    def questions(self) -> Iterator[Question]:
        """Items come in one shuffled order, so that a tie in a list does not go to the earlier id."""
        items = np.random.default_rng(self.seed).permutation(self.train.shape[1])
        pairs = self.test.matrix.tocoo()
        if self.split != "trips":
            yield Question(np.unique(pairs.row), items)
            return
        region = self.places.region
        for destination in np.unique(region[pairs.col]):
            yield Question(np.unique(pairs.row[region[pairs.col] == destination]), items[region[items] == destination])

    def validation(self) -> "Task":
        """A task cut from the training part alone: of the same kind, or a random one if that leaves none."""
        try:
            return _drawn(self.train, self.split, self.share, self.seed + 1, self.times).by_past()[0]
        except InputError:
            return _drawn(self.train, "random", SHARES["random"], self.seed + 1, None)

    def by_past(self) -> tuple["Task", "Task | None"]:
        """Of a time split, the task of the users who have a past, and that of any who have none."""
        is_new = np.diff(self.train.matrix.indptr)[self.test.matrix.tocoo().row] == 0
        if self.split != "time" or not is_new.any():
            return self, None
        if is_new.all():
            raise InputError(
                "No user has pairs both before and after the cut. Choose a larger --share or another split."
            )
        known, new = splits.split_at(self.test, is_new)
        return replace(self, test=known), replace(self, test=new)

    def among(self, train: Counts) -> "Task":
        """With a training part that has only some of the users and items."""
        test = subtable(self.test, find(self.test.users, train.users), find(self.test.items, train.items))
        return _checked(replace(self, train=train, test=test))


def make_task(
    counts: Counts,
    split: str | None = None,
    *,
    held_out: splits.Source | None = None,
    share: float | None = None,
    times: pd.DataFrame | None = None,
    seed: int = 0,
) -> Task:
    """Draw a hold-out, or take the one given."""
    require_whole("seed", seed, least=0)
    if split is not None:
        require_choice("split", split, SHARES)
    if share is not None and not (share == 1 and split == "trips"):
        require_between("share", share, high=1)
    counts = with_regions(counts)
    if held_out is None:
        split = split or "random"
        return _drawn(counts, split, share or SHARES[split], seed, times)
    train, test = splits.listed(counts, held_out)
    split = split or ("trips" if _are_trips(train, test) else "random")
    if split == "trips":
        _require_regions(counts)
    return _checked(Task(split=split, train=train, test=test, share=share or SHARES[split], seed=seed, times=times))


def _drawn(counts: Counts, split: str, share: float, seed: int, times: pd.DataFrame | None) -> Task:
    rng = np.random.default_rng(seed)
    if split == "trips":
        _require_regions(counts)
        places = Places.of(counts)
        region = np.where((places.names == "")[places.region], -1, places.region)
        train, test = splits.split_at(counts, splits.trips(counts, region, places.home, share, rng))
        if not test.nonzeros:
            raise InputError("No user has pairs in two regions, so there is no trip to hold out. Choose another split.")
    elif split == "time":
        if times is None:
            raise InputError("The time split needs times=, the file or DataFrame that has each pair's time.")
        train, test = splits.in_time(counts, times, share)
    else:
        choose = splits.at_random if split == "random" else splits.by_location
        train, test = splits.split_at(counts, choose(counts, share, rng))
    return _checked(Task(split=split, train=train, test=test, share=share, seed=seed, times=times))


def _checked(task: Task) -> Task:
    if not task.test.nonzeros or not task.train.nonzeros:
        raise InputError(
            f"The {task.split} split leaves {task.train.nonzeros:,} pairs to fit and {task.test.nonzeros:,} to test. "
            "Give more data, or hold out another share."
        )
    return task


def _are_trips(train: Counts, test: Counts) -> bool:
    """Whether no user has pairs of one region on both sides."""
    return has(train, "region") and not Places.of(train).visits.multiply(Places.of(test).visits).nnz


def _require_regions(counts: Counts) -> None:
    if not has(counts, "region"):
        raise InputError("The trips split needs an items table (--items) with a column region, or lat and lon.")
