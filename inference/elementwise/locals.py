"""Discrete sites summed out exactly, which is also to hold them jointly at their optimum.

Units that share a term form a group. A group's finite variables are enumerated together, as its *worlds*; in each
world the counts of a split are a multinomial, whose sum has a closed form.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import gammaln, softmax

from zipfact.inference.elementwise.atoms import Atoms, Unreadable, incidence
from zipfact.models.core.namespace import Array

_MAX_WORLDS = 4096
_MAX_VALUES = 50_000_000
_RULED_OUT = -1e30
VIOLATED = 1e-9  # a weight on log 0 that is more than rounding

# The part of a `Namespace` that summing out needs.
_NUMPY = SimpleNamespace(
    xp=np,
    array=np.asarray,
    take=lambda array, positions: array[positions],
    sum_groups=lambda values, group, n_groups: incidence(group, np.arange(len(group)), (n_groups, len(group))) @ values,
)


class Totals(NamedTuple):
    """What each unit of a split adds up to: `total`, or where `at_least` is set, that (0 or 1) or more."""

    total: Array
    at_least: Array


class Locals:
    """`slots` and `forbidden` describe the terms; `sites` has the totals of each split and None for other sites."""

    def __init__(self, atoms: Atoms, slots: Array, forbidden: Array, sites: Mapping[str, Totals | None]) -> None:
        is_local = atoms.of_sites(sites)[slots]
        self.involved = is_local.any(axis=1)
        terms = np.flatnonzero(self.involved)
        slots = np.where(is_local, slots, 0)[terms]
        finite, counted = (slots > 0) & (slots < atoms.n_logical), slots >= atoms.n_logical
        if (counted.sum(axis=1) > 1).any():
            raise Unreadable("it multiplies one latent count by another")

        # Of each local unit, its first atom. The finite ones come first.
        firsts = np.concatenate([atoms.numbers[site][:, 0] for site in atoms.latents if site in sites])
        place = np.zeros(atoms.n_units + 1, int)
        place[atoms.unit[firsts]] = np.arange(len(firsts))
        units, n_finite = place[atoms.unit[slots]], int((firsts < atoms.n_logical).sum())
        lead = place[atoms.unit[slots.max(axis=1)]]
        edges = incidence(lead[np.nonzero(slots)[0]], units[slots > 0], (len(firsts), len(firsts)))
        self.n_groups, group = sparse.csgraph.connected_components(edges, directed=False)
        stride, self.n_states = _strides(group[:n_finite], atoms.width[firsts[:n_finite]], self.n_groups)
        self.n_worlds = int(self.n_states.max())

        splits = [totals for site in atoms.latents if (totals := sites.get(site)) is not None]
        self.total, self.at_least = (np.concatenate([[], *(split[at] for split in splits)]) for at in (0, 1))
        self.group_of_split, widths = group[n_finite:], atoms.width[firsts[n_finite:]]
        self.n_parts = int(widths.max(initial=1))
        if self.n_worlds * (len(terms) + len(widths) * self.n_parts) > _MAX_VALUES:
            raise Unreadable("its discrete sites have too many joint states")

        worlds = np.arange(self.n_worlds)
        holds = worlds < self.n_states[group[lead], None]
        for column in range(slots.shape[1]):
            rows = np.flatnonzero(finite[:, column])
            atom, step = slots[rows, column, None], stride[units[rows, column], None]
            holds[rows] &= worlds // step % atoms.width[atom] == atoms.part[atom]
        row, world = np.nonzero(holds)
        # Each (term, world) adds to the world's score, or to the log weight of one part of a split in that world.
        count, self.n_scores = (slots * counted).max(axis=1)[row], self.n_groups * self.n_worlds
        in_split = ((place[atoms.unit[count]] - n_finite) * self.n_worlds + world) * self.n_parts + atoms.part[count]
        self.target = np.where(count > 0, self.n_scores + in_split, group[lead[row]] * self.n_worlds + world)
        self.term, self.forbidden = terms[row], forbidden[terms[row]]
        no_part = np.repeat(np.arange(self.n_parts) >= widths[:, None], self.n_worlds, axis=0)
        self.padding = np.append(worlds >= self.n_states[:, None], no_part)

    def log_sum(self, values: Array, ppl: Any = _NUMPY) -> Array:
        """log Σ exp(the terms that involve locals), from each term's value with its local atoms at 1."""
        return _log_sum_exp(ppl.xp, self._scores(values, ppl)[0]).sum()

    def weights(self, values: Array) -> Array:
        """For each term, the expected product of its local atoms at their optimum."""
        scores, logs, means = self._scores(values, _NUMPY)
        chances = softmax(scores, axis=1)
        counts = (chances[self.group_of_split] * means)[..., None] * softmax(logs, axis=2)
        expected = np.bincount(self.term, np.append(chances, counts)[self.target], len(values))
        return np.where(self.involved, expected, 1)

    def _scores(self, values: Array, ppl: Any) -> tuple[Array, Array, Array]:
        """Each group's log weight in each world; and of each split there, its parts' log weights and its mean total."""
        xp, taken, size = ppl.xp, ppl.take(values, self.term), len(self.padding)
        barred = ppl.sum_groups(taken * ppl.array(self.forbidden), self.target, size) + ppl.array(self.padding)
        sums = xp.where(
            barred > VIOLATED, _RULED_OUT, ppl.sum_groups(taken * ppl.array(~self.forbidden), self.target, size)
        )
        logs = sums[self.n_scores :].reshape(len(self.total), self.n_worlds, self.n_parts)
        log_rate, means = _log_sum_exp(xp, logs), self.total[:, None]
        normalisers = ppl.array(means) * log_rate - ppl.array(gammaln(means + 1))
        if self.at_least.any():
            is_open, rate = self.at_least[:, None] > 0, np.exp(log_rate)
            reached = np.where(means > 0, -np.expm1(-rate), 1)  # the chance of so many, for a Poisson total
            opened = np.where(reached > 0, rate + np.log(reached + (reached == 0)), _RULED_OUT)
            normalisers = np.where(is_open, opened, normalisers)
            means = np.where(is_open & (reached > 0), rate / (reached + (reached == 0)), means)
        scores = sums[: self.n_scores].reshape(self.n_groups, self.n_worlds)
        return scores + ppl.sum_groups(normalisers, self.group_of_split, self.n_groups), logs, means


def _strides(group: Array, states: Array, n_groups: int) -> tuple[Array, Array]:
    """Number each group's worlds in mixed radix: each unit's place value, and each group's count."""
    stride, worlds = np.zeros(len(group), int), [1] * n_groups
    for unit, (own, size) in enumerate(zip(group.tolist(), states.tolist(), strict=True)):
        stride[unit] = worlds[own]
        worlds[own] *= size
        if worlds[own] > _MAX_WORLDS:
            raise Unreadable(f"some of its discrete variables have over {_MAX_WORLDS:,} joint states")
    return stride, np.array(worlds)


def _log_sum_exp(xp: Any, logs: Array) -> Array:
    peak = xp.amax(logs, -1)
    return peak + xp.log(xp.exp(logs - peak[..., None]).sum(-1))
