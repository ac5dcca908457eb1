"""Top-N lists."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from zipfact.counts.frames import is_frame
from zipfact.counts.ids import find
from zipfact.counts.withheld import seen_pairs
from zipfact.errors import require_whole
from zipfact.inference.cold_start.grown import parts_of
from zipfact.inference.fit import Fit, require_servable
from zipfact.inference.loops import loops_for
from zipfact.serving.filters import (
    Block,
    Ids,
    Near,
    Region,
    blocked,
    by_destination,
    eligible_items,
    positions,
    several,
)
from zipfact.serving.labels import labelled
from zipfact.serving.ranking import best
from zipfact.serving.scores import scores_of


def recommend(
    fit: Fit,
    users: Ids | None = None,
    *,
    n: int = 10,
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
    threads: int | None = None,
) -> pd.DataFrame:
    """The best items for each user, as columns user, rank, item, score, and title if the items have one.

    A user with fewer than `n` eligible items gets a shorter list. Tied items keep the order of the catalogue.
    For one list at a time, as in a server, `Ranker` is far quicker.

    Args:
        users: one id, several, or None for everyone.
        region: keep to the items of this region; or one region (or None) for each of `users`.
        near, radius: keep to the items within `radius` kilometres of (latitude, longitude); or of one point (or
            None) for each of `users`.
        tags: keep to the items that have any of these tags.
        by: what to rank by: "expected" count, "taste", or another of the model's `quantities`.
        pool: choose only among these items.
        block: never choose these items. For each user's own, a DataFrame of pairs, or a dict from user to items
            in which None stands for everyone.
        include_seen: also offer items that the user has a stored pair with.
        explore: rank by one draw from the posterior and not by its mean (Thompson sampling).
        seed: of that draw. By default each call makes a new one.
        threads: by default one per core. The lists are the same for any number.
    """
    require_servable(fit)
    require_whole("n", n)
    if seed is not None:
        require_whole("seed", seed, least=0)
    users, newcomers = None if users is None else several(users), parts_of(fit)[1]
    if newcomers and users is not None and not is_by_user(block) and (find(newcomers.counts.users, users) >= 0).all():
        fit = newcomers
    counts = fit.counts
    rows = positions(counts.users, users, "user")
    eligible = eligible_items(counts, pool, tags)
    for_all, barred = blocked(counts, block)
    eligible[for_all] = False

    # Only the users who were asked for take part from here on.
    asked, among_asked = np.unique(rows, return_inverse=True)
    barred = barred[asked] if include_seen else barred[asked] + seen_pairs(counts, asked)
    scorer = scores_of(fit, loops_for(len(asked))).scorer(by, asked, np.random.default_rng(seed) if explore else None)
    groups = by_destination(counts, len(rows), eligible, region, near, radius)
    found = best(scorer, among_asked, groups, barred, n, threads)
    result = labelled(counts, rows[found.places], found.columns, score=found.scores)
    result.insert(1, "rank", found.ranks)
    return result


def is_by_user(block: Block) -> bool:
    return isinstance(block, Mapping) or is_frame(block)
