"""Starts for mixtures. Each maps the components' shares of the rows to those that a start pretends to have."""

from collections.abc import Callable

import numpy as np

from zipfact.models.core.namespace import Array

Seeding = Callable[[Array], Array]  # shape (..., n_components), whose rows need not add up to 1 afterwards

_SEEDED = 0.8  # of a component's weight; the rest keeps its spread from collapsing


def evenly(shares: Array) -> Array:
    return np.full(shares.shape, 1 / shares.shape[-1])


def on_few_rows(breadth: float, rng: np.random.Generator, shares: Array) -> Array:
    """Most of a component's weight lies on rows drawn at random: one, or at a breadth of 1 its share of all."""
    rows = (1 - _SEEDED) * evenly(shares).reshape(-1, shares.shape[-1])
    each = len(rows) / rows.shape[1]
    for column in rows.T:
        chosen = rng.integers(len(rows), size=max(round(each**breadth), 1))
        np.add.at(column, chosen, _SEEDED * each / len(chosen))
    return rows.reshape(shares.shape)


def merged_and_split(attempt: int, rng: np.random.Generator, shares: Array) -> Array:
    """The two components that overlap most become one, and the freed one takes a part of another, the largest first."""
    rows = np.array(shares, float).reshape(-1, shares.shape[-1])
    if rows.shape[1] < 3:
        return shares
    sizes = rows.sum(0) + 1e-9
    overlaps = (rows.T @ rows + 0.5) / sizes[:, None] - np.diag(np.full(len(sizes), np.inf))
    freed, kept = np.unravel_index(overlaps.argmax(), overlaps.shape)
    others = [one for one in np.argsort(-sizes) if one not in (freed, kept)]
    split = others[attempt % len(others)]
    rows[:, kept] += rows[:, freed]
    rows[:, split] /= 2
    rows[:, freed] = (1 - _SEEDED) * rows[:, split]
    chances = rows[:, split] + 1e-300
    rows[rng.choice(len(rows), p=chances / chances.sum()), freed] += _SEEDED * sizes[split] / 2
    return rows.reshape(shares.shape)
