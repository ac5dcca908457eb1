"""The regional model's passes over users × areas and over stored pairs. `updates.regional.rates` has their array forms.

A pass over users takes a block of their rows. The places of a region are consecutive, so a user is a local in one span
of them, and a visitor before and after it. What places offer or are asked for has shape (2, K, n_places), by role.
"""

import numpy as np

from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.loops import row_of
from zipfact.inference.kernels.pairs import Runs
from zipfact.inference.kernels.scalar import digamma_and_log_gamma, log
from zipfact.models.core.namespace import Array

AT_ONCE = 4  # factors, or users, that share a pass over a row. For `appeal` and `reach`, K must be a multiple


@inlined
def _span(home: Array, n_places: int, part: int) -> tuple[Array, Array, Array]:
    """The role, the first place and the one after the last: before the home region, within it, and after it."""
    begin, end = (0, home[0], home[1])[part], (home[0], home[1], n_places)[part]
    return np.int64(part != 1), np.uint64(begin), np.uint64(end)


@inlined
def _fill_presence(above: Array, parent: Array, own: Array, out: Array) -> None:
    for place in range(len(out)):
        out[place] = above[parent[place]] * own[place]


@inlined
def _add_four(weights: Array, rows: Array, begin: Array, end: Array, out: Array) -> None:
    a, b, c, d = weights[0], weights[1], weights[2], weights[3]
    for at in range(begin, end):
        out[at] += a * rows[0, at] + b * rows[1, at] + c * rows[2, at] + d * rows[3, at]


@compiled
def add_offer(taste: Array, pull: Array, place: Array, out: Array) -> None:
    """Over items, into shape (2, n_places, K)."""
    for item in range(len(taste)):
        for role in range(len(out)):
            weight, sums = np.float64(pull[item, role]), out[role, place[item]]
            for k in range(len(sums)):
                sums[k] += weight * taste[item, k]


@compiled
def appeal(taste: Array, homes: Array, out: Array, offer: Array) -> None:
    for user in range(len(out)):
        row = out[user]
        row[:] = 0
        for part in range(3):
            role, begin, end = _span(homes[user], len(row), part)
            for k in range(0, taste.shape[1], AT_ONCE):
                _add_four(taste[user, k:], offer[role, k:], begin, end, row)


@compiled
def reach(above: Array, own: Array, homes: Array, out: Array, parent: Array, offer: Array) -> None:
    there = np.empty(own.shape[1], own.dtype)
    for user in range(len(out)):
        _fill_presence(above[user], parent, own[user], there)
        out[user] = 0
        for part in range(3):
            role, begin, end = _span(homes[user], len(there), part)
            for k in range(0, out.shape[1], AT_ONCE):
                a = b = c = d = own.dtype.type(0)
                four = offer[role, k : k + AT_ONCE]
                for at in range(begin, end):
                    a += there[at] * four[0, at]
                    b += there[at] * four[1, at]
                    c += there[at] * four[2, at]
                    d += there[at] * four[3, at]
                out[user, k] += a
                out[user, k + 1] += b
                out[user, k + 2] += c
                out[user, k + 3] += d


@compiled
def add_demand(users: Array, above: Array, own: Array, homes: Array, taste: Array, parent: Array, out: Array) -> None:
    """Of these users. Those in a row who have one home share a pass over the sums."""
    there, weights = np.zeros((AT_ONCE, own.shape[1]), own.dtype), np.zeros((AT_ONCE, taste.shape[1]), own.dtype)
    taken = 0
    while taken < len(users):
        home, weights[:] = homes[users[taken]], 0
        for slot in range(AT_ONCE):
            if taken < len(users) and homes[users[taken], 1] == home[1]:
                user, taken = users[taken], taken + 1
                _fill_presence(above[user], parent, own[user], there[slot])
                for k in range(taste.shape[1]):
                    weights[slot, k] = taste[user, k]
        for part in range(3):
            role, begin, end = _span(home, len(parent), part)
            for k in range(taste.shape[1]):
                _add_four(weights[:, k], there, begin, end, out[role, k])


@compiled
def summed_up(appeal: Array, exposure: Array, out: Array, firsts: Array) -> None:
    """`firsts` has each parent's first area, and then the number of areas."""
    for user in range(len(out)):
        for parent in range(out.shape[1]):
            total = out.dtype.type(0)
            for area in range(firsts[parent], firsts[parent + 1]):
                total += appeal[user, area] * exposure[user, area]
            out[user, parent] = total


@compiled
def handed_down(above: Array, own: Array, out: Array, parent: Array, plus: Array) -> None:
    for user in range(len(out)):
        for area in range(out.shape[1]):
            out[user, area] = plus + above[user, parent[area]] * own[user, area]


@compiled
def divergence(shape: Array, rate: Array, prior_shape: float, prior_rate: float) -> float:
    """Σ KL from the prior over flat Gamma factors, most of which have its shape, and so need no special function."""
    total, prior_log_gamma = 0.0, digamma_and_log_gamma(prior_shape)[1]
    for at in range(len(shape)):
        ratio = prior_rate / np.float64(rate[at])
        total += shape[at] * (ratio - 1) - prior_shape * log(ratio)
    unvisited = shape.dtype.type(prior_shape)
    for at in range(len(shape)):
        if shape[at] != unvisited:
            digamma, log_gamma = digamma_and_log_gamma(np.float64(shape[at]))
            total += (shape[at] - prior_shape) * digamma - log_gamma + prior_log_gamma
    return total


@compiled
def multipliers(
    runs: Runs, by_user: bool, home: Array, areas: Array, exposures: tuple[Array, ...], pull: Array, out: Array
) -> None:
    """`areas` has shape (n_items, n_levels)."""
    first, last, starts, rows, columns = runs
    for run in range(first, last):
        row = np.uint64(row_of(rows, run))
        for pair in range(starts[run], starts[run + 1]):
            column = np.uint64(columns[pair])
            user, item = (row, column) if by_user else (column, row)
            product = pull[item, np.uint64(home[user] != areas[item, 0])]
            for level in range(len(exposures)):
                product *= exposures[level][user, areas[item, level]]
            out[pair] = product


@compiled
def visits_by_area(runs: Runs, visits: Array, area: Array, plus: Array, out: Array) -> None:
    first, last, starts, rows, columns = runs
    for run in range(first, last):
        sums = out[row_of(rows, run)]
        if run < len(out):  # a row's first run starts its sums
            sums[:] = plus
        for pair in range(starts[run], starts[run + 1]):
            sums[area[columns[pair]]] += visits[pair]


@compiled
def add_visits_by_role(runs: Runs, visits: Array, home: Array, region: Array, out: Array) -> None:
    first, last, starts, rows, columns = runs
    for run in range(first, last):
        item = row_of(rows, run)
        for pair in range(starts[run], starts[run + 1]):
            out[item, np.uint64(home[columns[pair]] != region[item])] += visits[pair]
