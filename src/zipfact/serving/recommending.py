"""Top-N lists."""

import numpy as np
import pandas as pd

from zipfact.errors import InputError, require_whole
from zipfact.inference.fit import Fit, require_servable, served_inputs
from zipfact.inference.posterior.families import Point
from zipfact.inference.posterior.kinds import Factorised, Posterior
from zipfact.inference.posterior.quantities import restricted
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Sites
from zipfact.serving.filters import (
    Block,
    Ids,
    Near,
    Region,
    blocked,
    by_destination,
    eligible_items,
    positions,
    stored_pairs,
)
from zipfact.serving.labels import labelled
from zipfact.serving.ranking import best
from zipfact.serving.scoring import scorer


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
    model, counts, posterior = fit.model, fit.counts, fit.posterior
    quantity = model.quantity(by)
    inputs: Sites = served_inputs(fit)
    rows = positions(counts.users, users, "user")
    eligible = eligible_items(counts, pool, tags)
    for_all, barred = blocked(counts, block)
    eligible[for_all] = False

    # Only the users who were asked for take part from here on.
    asked, among_asked = np.unique(rows, return_inverse=True)
    if len(asked) < counts.shape[0]:
        posterior, inputs = restricted(model, posterior, inputs, user=asked)
    barred = barred[asked] if include_seen else barred[asked] + stored_pairs(counts.matrix[asked])
    if explore:
        posterior = _drawn(model, posterior, np.random.default_rng(seed))

    groups = by_destination(counts, len(rows), eligible, region, near, radius)
    found = best(scorer(model, posterior, inputs, quantity), among_asked, groups, barred, n, threads)
    result = labelled(counts, rows[found.places], found.columns, score=found.scores)
    result.insert(1, "rank", found.ranks)
    return result


def _drawn(model: Model, posterior: Posterior, rng: np.random.Generator) -> Posterior:
    if posterior.is_point:
        raise InputError("A point estimate has no uncertainty to explore. Fit a posterior, such as by cavi.")
    sites = dict(posterior.one_draw(rng))
    # A shut gate would tie a whole region at zero, so gates stay at their mean.
    for gate in sites.keys() & model.conditional_on.values():
        sites[gate] = np.mean([values[gate] for values in posterior.for_means()], axis=0)
    return Factorised({site: Point(values) for site, values in sites.items()})
