"""The atoms that a log density is a polynomial in: the sites' statistics, and opaque functions of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from zipfact.inference.elementwise.latents import FiniteLatent, Latent, SplitLatent
from zipfact.inference.posterior.families import Factor
from zipfact.models.core.namespace import Array

ONE, LOG_ZERO = 0, 1
# A log density below this rules a state out. LOG_ZERO is evaluated as a finite number, so that 0 × log 0 = 0.
IMPOSSIBLE, LOG_ZERO_VALUE = -1e25, -1e100
N_PROBES = 48

Recipe = Callable[[Array], Array]  # from a table of the earlier atoms to the rows of some new ones


class Unreadable(Exception):
    """The program does something that cannot be followed symbolically. The message says what."""


class Atoms:
    """Atoms are numbered: ONE, LOG_ZERO, the indicators of states, the other statistics, then the opaque atoms.

    A *table* holds every atom's value at some draws, shape (n_atoms, n_draws).

    Attributes:
        numbers: by site, the atom of each statistic, shape (n_units, n_statistics).
        unit: for each statistic, its unit, numbered over all sites. −1 for ONE and LOG_ZERO.
        probes: a table at values spread around q, by which an unfamiliar function is recognised.
        basis: for each atom, the statistics that stand for the variables it depends on, as a sparse matrix.
    """

    def __init__(self, latents: Mapping[str, Latent], q: Mapping[str, Factor], rng: np.random.Generator) -> None:
        self.latents = dict(sorted(latents.items(), key=lambda item: not isinstance(item[1], FiniteLatent)))
        self.numbers: dict[str, Array] = {}
        self.n_statistics = self.n_logical = 2  # the logical atoms equal their own squares
        for site, latent in self.latents.items():
            size = latent.size * latent.n_kinds * latent.width
            self.numbers[site] = self.n_statistics + np.arange(size).reshape(latent.size, -1)
            self.n_statistics += size
            if isinstance(latent, FiniteLatent):
                self.n_logical = self.n_statistics

        size = self.n_statistics
        self.unit, self.n_units = np.full(size, -1), 0
        self.part, self.width = np.zeros(size, int), np.ones(size, int)
        self.continuous = np.zeros(size, bool)
        self.exponential = np.zeros(size, int)  # of a logarithm, the atom of the value
        self.log_factorial = np.zeros(size, int)  # of a count, the atom of log x!
        rows, columns = [], []
        for site, latent in self.latents.items():
            numbers, kinds = self.numbers[site], self.kinds(site)
            self.unit[numbers] = self.n_units + np.arange(latent.size)[:, None]
            self.n_units += latent.size
            self.part[kinds], self.width[kinds] = np.arange(latent.width), latent.width
            self.continuous[numbers] = latent.continuous
            if latent.log_kind is not None:
                self.exponential[kinds[latent.log_kind]] = kinds[0]
            if isinstance(latent, SplitLatent):
                self.log_factorial[kinds[0]] = kinds[1]
            for kind in latent.additive_kinds:
                rows.append(kinds.ravel())
                columns.append(np.broadcast_to(kinds[kind], kinds.shape).ravel())
        self.basis = incidence(np.concatenate(rows), np.concatenate(columns), (size, size))
        self._recipes: list[Recipe] = []
        self.probes = self.table({site: one.probes(q[site], N_PROBES, rng) for site, one in self.latents.items()})

    def __len__(self) -> int:
        return len(self.probes)

    def kinds(self, site: str) -> Array:
        """The site's atoms, shape (n_kinds, n_units, width)."""
        latent = self.latents[site]
        return self.numbers[site].reshape(latent.size, latent.n_kinds, latent.width).swapaxes(0, 1)

    def of_sites(self, sites: Any) -> Array:
        """Which atoms are statistics of these sites."""
        chosen = np.zeros(len(self), bool)
        for site in sites:
            chosen[self.numbers[site]] = True
        return chosen

    def table(self, draws: Mapping[str, Array]) -> Array:
        """From each site's draws, shape (n_draws, *site's shape)."""
        n_draws = len(next(iter(draws.values())))
        with np.errstate(all="ignore"):
            parts = [latent.statistics(draws[site]).reshape(n_draws, -1).T for site, latent in self.latents.items()]
            table = np.vstack([np.ones(n_draws), np.full(n_draws, LOG_ZERO_VALUE), *parts])
            for recipe in self._recipes:
                table = np.vstack([table, recipe(table)])
        return table

    def expectations(self, q: Mapping[str, Factor]) -> Array:
        """Shape (n_atoms,). Atoms that q says nothing of get 1."""
        expectations = np.ones(len(self))
        for site in q.keys() & self.latents.keys():
            expectations[self.numbers[site]] = self.latents[site].expectations(q[site])
        return expectations

    def add(self, recipe: Recipe, basis: sparse.csr_array, probes: Array) -> Array:
        """Make opaque atoms, one for each row of `basis` and `probes`, and return their numbers."""
        numbers = len(self) + np.arange(len(probes))
        self._recipes.append(recipe)
        self.basis, self.probes = sparse.vstack([self.basis, basis], format="csr"), np.vstack([self.probes, probes])
        return numbers


def incidence(rows: Array, columns: Array, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)
