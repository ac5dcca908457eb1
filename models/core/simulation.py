"""Counts whose truth is known: from a model's own program, or from planted cities."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_whole
from zipfact.models.core.base import MAX_FACTORS, Model, require_model
from zipfact.models.core.cells import Grid

MAX_CELLS = 50_000_000
MAX_VALUES = 200_000_000
MAX_SEED = 2**63 - 1


class Simulation(NamedTuple):
    counts: Counts
    truth: dict[str, NDArray[Any]]


def simulate(model: Model, *, users: int, items: int, seed: int = 0) -> Simulation:
    """Run the model's program forward.

    The truth holds each latent site, and under "expected" the expected counts, shape (users, items).
    """
    require_model(model)
    _require_size(users, items, seed)
    blank = model.blank_table(users, items)
    model = model.for_counts(blank)
    _require_values(sum(math.prod(shape) for shape in model.site_shapes(blank).values()), "factors")
    import jax
    from numpyro import handlers

    with jax.enable_x64(True):
        trace = handlers.trace(handlers.seed(model.program("numpyro"), seed)).get_trace(blank, observed=False)
    drawn = {name: np.asarray(site["value"]) for name, site in trace.items()}
    stored = np.nonzero(drawn.get("present", drawn["counts"]) > 0)
    matrix = sparse.coo_array((drawn["counts"][stored], stored), shape=blank.shape)
    truth = {site: drawn[site] for site in model.sites}
    expected = np.array(model.expected_at({**truth, **model.inputs(blank)}, Grid.whole(users, items)))
    attributes = {"item_attributes": blank.item_attributes, "user_attributes": blank.user_attributes}
    counts = replace(Counts.from_sparse(matrix, kind=model.simulated_kind), **attributes)
    return Simulation(counts, {**truth, "expected": expected})


def simulate_cities(
    *, users: int = 600, items: int = 200, cities: int = 4, tastes: int = 4, seed: int = 0
) -> Simulation:
    """Visits in which what people like has nothing to do with where they live.

    A user is exposed to 80% of the venues at home, and one user in ten to 40% of those in a second city. The truth
    holds "taste" and "exposure", shape (users, items), and the numbers of each user's "home" and each item's "city".
    """
    _require_size(users, items, seed)
    require_whole("cities", cities, least=2, most=items)
    require_whole("tastes", tastes, most=MAX_FACTORS)
    _require_values((users + items) * tastes, "tastes")
    rng = np.random.default_rng(seed)

    def factors(n_rows: int) -> NDArray[np.float64]:
        """How busy each row is, times a mixture that leans to one or two latent factors."""
        return rng.gamma(4, 1 / 4, (n_rows, 1)) * rng.dirichlet(np.full(tastes, 0.3), n_rows)

    taste = 0.56 * tastes * factors(users) @ factors(items).T
    home, city = np.arange(users) % cities, np.arange(items) % cities
    second = np.where(rng.random(users) < 0.1, (home + rng.integers(1, cities, users)) % cities, -1)
    exposure = 0.8 * (home[:, None] == city) + 0.4 * (second[:, None] == city)
    visits = rng.poisson(taste) * (rng.random(taste.shape) < exposure)
    venues = pd.DataFrame({"item": [f"venue-{i}" for i in range(items)], "region": [f"city-{c}" for c in city]})
    counts = Counts.from_sparse(
        visits, user_ids=[f"user-{u}" for u in range(users)], item_ids=venues["item"], items=venues
    )
    return Simulation(counts, {"taste": taste, "exposure": exposure, "home": home, "city": city})


def _require_size(users: int, items: int, seed: int) -> None:
    require_whole("users", users)
    require_whole("items", items)
    require_whole("seed", seed, least=0, most=MAX_SEED)
    if int(users) * int(items) > MAX_CELLS:
        raise InputError(f"Simulation draws every cell, up to {MAX_CELLS:,}. Ask for fewer users or items.")


def _require_values(size: int, setting: str) -> None:
    if size > MAX_VALUES:
        raise InputError(f"Simulation draws up to {MAX_VALUES:,} latent values, not {size:,}. Use fewer {setting}.")
