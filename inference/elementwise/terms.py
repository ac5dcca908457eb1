"""`Terms`: an array whose entries are polynomials in atoms, stored as one flat list of terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from zipfact.inference.elementwise.atoms import IMPOSSIBLE, LOG_ZERO, Atoms, Unreadable, incidence
from zipfact.inference.elementwise.latents import FiniteLatent
from zipfact.models.core.namespace import Array

MAX_TERMS = 12_000_000
MAX_POWER = 15
_CODES = 64  # a key is atom × 64 + 32 + twice the power; 0 fills the empty slots
_CANCELLED = 1e-13
_BLOCK_VALUES = 4_000_000


def keys_of(atoms: Array, powers: Array = 1) -> Array:
    return np.where((atoms > 0) & (powers != 0), atoms * _CODES + _CODES // 2 + np.rint(2 * powers).astype(int), 0)


def runs(first: Array, lengths: Array) -> tuple[Array, Array]:
    """The numbers first[j], first[j] + 1, ... for each run j in turn, after the j of each."""
    if lengths.sum() > MAX_TERMS:
        raise Unreadable(f"its log density expands to over {MAX_TERMS:,} terms")
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) + (first - (np.cumsum(lengths) - lengths))[owner]


@dataclass(frozen=True, eq=False)
class Terms:
    """Term t adds coefficient[t] × Π atom^power, over the slots of keys[t], to the flat position entry[t].

    Terms ascend by entry, and a term's keys descend. Powers are multiples of ½.
    """

    atoms: Atoms
    shape: tuple[int, ...]
    entry: Array  # (n_terms,)
    coefficient: Array  # (n_terms,)
    keys: Array  # (n_terms, n_slots)

    __array_ufunc__ = None  # so that NumPy leaves `array * terms` to the reflected operators

    @classmethod
    def collected(cls, atoms: Atoms, shape: tuple[int, ...], entry: Array, coefficient: Array, keys: Array) -> Self:
        """From terms in any order, with like ones merged and those that cancel dropped."""
        keys = -np.sort(-keys, axis=1)
        keys = keys[:, : max(int(keys.any(axis=0).sum()), 1)]
        order = np.lexsort([*keys.T, entry])
        entry, coefficient, keys = entry[order], coefficient[order].astype(float), keys[order]
        fresh = np.ones(len(entry), bool)
        fresh[1:] = (entry[1:] != entry[:-1]) | (keys[1:] != keys[:-1]).any(axis=1)
        # reduceat adds pairwise, so that rounding does not grow with the data.
        total, magnitude = (np.add.reduceat(part, np.flatnonzero(fresh)) for part in (coefficient, np.abs(coefficient)))
        kept = ~(np.abs(total) <= _CANCELLED * magnitude)
        return cls(atoms, shape, entry[fresh][kept], total[kept], keys[fresh][kept])

    @classmethod
    def constant(cls, atoms: Atoms, values: Array) -> Self:
        flat = np.ravel(values).astype(float)
        (entry,) = np.nonzero(flat)
        infinite = np.abs(flat[entry]) >= -IMPOSSIBLE
        coefficient = np.where(infinite, -np.sign(flat[entry]), flat[entry])
        return cls(atoms, np.shape(values), entry, coefficient, keys_of(infinite * LOG_ZERO)[:, None])

    @classmethod
    def of_atoms(cls, atoms: Atoms, numbers: Array) -> Self:
        return cls(
            atoms, numbers.shape, np.arange(numbers.size), np.ones(numbers.size), keys_of(numbers.reshape(-1, 1))
        )

    @classmethod
    def of_site(cls, atoms: Atoms, site: str) -> "Terms":
        """The site's value."""
        latent, values = atoms.latents[site], cls.of_atoms(atoms, atoms.kinds(site)[0])
        if isinstance(latent, FiniteLatent):
            values = (values * np.arange(latent.width)).sum([1])
        return values.reshape(latent.shape)

    @classmethod
    def joined(cls, parts: Sequence["Terms"]) -> Self:
        """One flat array of the parts' entries."""
        offsets = np.cumsum([0, *(part.size for part in parts)])
        entry = np.concatenate([part.entry + offset for part, offset in zip(parts, offsets, strict=False)])
        width = max(part.keys.shape[1] for part in parts)
        keys = np.vstack([np.pad(part.keys, [(0, 0), (0, width - part.keys.shape[1])]) for part in parts])
        return cls(parts[0].atoms, (int(offsets[-1]),), entry, np.concatenate([p.coefficient for p in parts]), keys)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def positions(self) -> Array:
        return np.arange(self.size).reshape(self.shape)

    @cached_property
    def slots(self) -> Array:
        """The atom in each slot."""
        return self.keys // _CODES

    @property
    def powers(self) -> Array:
        return np.where(self.keys > 0, (self.keys % _CODES - _CODES // 2) / 2, 1.0)

    @cached_property
    def lengths(self) -> Array:
        """The number of terms of each entry."""
        return np.bincount(self.entry, minlength=self.size)

    @property
    def first(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def opaque(self) -> Array:
        """Which terms hold an opaque atom."""
        return self.slots[:, 0] >= self.atoms.n_statistics

    @property
    def forbidden(self) -> Array:
        """Which terms hold log 0."""
        return (self.slots == LOG_ZERO).any(axis=1)

    def as_terms(self, other: Array) -> "Terms":
        return other if isinstance(other, Terms) else Terms.constant(self.atoms, other)

    def reshape(self, shape: Sequence[int]) -> Self:
        return replace(self, shape=tuple(shape))

    def only(self, chosen: Array) -> Self:
        """With these terms and no others."""
        return replace(self, entry=self.entry[chosen], coefficient=self.coefficient[chosen], keys=self.keys[chosen])

    def take(self, positions: Array) -> Self:
        """The entries at these flat positions, in their shape."""
        flat = np.ravel(positions)
        entry, chosen = runs(self.first[flat], self.lengths[flat])
        return type(self)(self.atoms, np.shape(positions), entry, self.coefficient[chosen], self.keys[chosen])

    def broadcast_to(self, shape: tuple[int, ...]) -> Self:
        return self if shape == self.shape else self.take(np.broadcast_to(self.positions, shape))

    def sum_into(self, places: Array, shape: tuple[int, ...]) -> Self:
        """Add each entry to the flat position that `places` has for it."""
        return self.collected(self.atoms, shape, np.ravel(places)[self.entry], self.coefficient, self.keys)

    def sum(self, axes: Sequence[int] | None = None) -> Self:
        summed = range(len(self.shape)) if axes is None else [axis % max(len(self.shape), 1) for axis in axes]
        kept = [1 if axis in summed else length for axis, length in enumerate(self.shape)]
        places = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), self.shape)
        return self.sum_into(places, tuple(length for axis, length in enumerate(self.shape) if axis not in summed))

    def _paired(self, other: Array) -> tuple["Terms", "Terms"]:
        other = self.as_terms(other)
        shape = np.broadcast_shapes(self.shape, other.shape)
        return self.broadcast_to(shape), other.broadcast_to(shape)

    def __add__(self, other: Array) -> "Terms":
        left, right = self._paired(other)
        return Terms.joined([left, right]).sum_into(np.tile(np.arange(left.size), 2), left.shape)

    def __neg__(self) -> Self:
        return replace(self, coefficient=-self.coefficient)

    def __sub__(self, other: Array) -> "Terms":
        return self + -self.as_terms(other)

    def __mul__(self, other: Array) -> "Terms":
        left, right = self._paired(other)
        mine, theirs = runs(right.first[left.entry], right.lengths[left.entry])
        keys, possible = self._merged(-np.sort(-np.hstack([left.keys[mine], right.keys[theirs]]), axis=1))
        coefficient = left.coefficient[mine] * right.coefficient[theirs]
        return self.collected(self.atoms, left.shape, left.entry[mine][possible], coefficient[possible], keys[possible])

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Array) -> "Terms":
        return self.as_terms(other) - self

    def _merged(self, keys: Array) -> tuple[Array, Array]:
        """Multiply out an atom that stands twice in a term. Also return which terms lack two states of one unit."""
        atoms, slots = self.atoms, keys // _CODES
        logical = np.where(slots < atoms.n_logical, slots, 0)
        unit = atoms.unit[logical]
        rivals = (unit[:, 1:] == unit[:, :-1]) & (logical[:, 1:] != logical[:, :-1]) & (unit[:, 1:] >= 0)
        terms, at = np.nonzero((slots[:, 1:] == slots[:, :-1]) & (slots[:, 1:] > 0))
        twice = slots[terms, at]
        powers = (keys[terms, at] % _CODES + keys[terms, at + 1] % _CODES - _CODES) / 2
        if np.abs(powers).max(initial=0) > MAX_POWER:
            raise Unreadable(f"it raises a site to a power above {MAX_POWER}")
        keys[terms, at], keys[terms, at + 1] = keys_of(twice, np.where(twice < atoms.n_logical, 1, powers)), 0
        return keys, ~rivals.any(axis=1)

    def in_statistics(self) -> Self:
        """With each power of a value, such as x², replaced by the statistic that stands for it, where there is one."""
        keys = self.keys.copy()
        for site, latent in self.atoms.latents.items():
            values = self.atoms.kinds(site)[0]
            for kind, power in list(enumerate(latent.powers))[1:]:
                found = np.isin(self.keys, keys_of(values, power))
                keys[found] = keys_of(self.slots[found] + kind * latent.width)
        return replace(self, keys=keys)

    def term_values(self, table: Array) -> Array:
        """Shape (n_terms, n_draws), from a table of the atoms."""
        values = np.repeat(self.coefficient[:, None], table.shape[1], axis=1)
        for slots, powers in zip(self.slots.T, self.powers.T, strict=True):
            factor, raised = table[slots], powers != 1
            factor[raised] **= powers[raised, None]
            values *= factor
        return values

    def values(self, table: Array, spread: sparse.csc_array | None = None) -> Array:
        """Shape (size, n_draws). Or the terms are added up by `spread`, of shape (n_sums, n_terms)."""
        if spread is None:
            spread = incidence(self.entry, np.arange(len(self.entry)), (self.size, len(self.entry))).tocsc()
        total, step = np.zeros((spread.shape[0], table.shape[1])), max(_BLOCK_VALUES // table.shape[1], 1)
        for block in (slice(first, first + step) for first in range(0, len(self.entry), step)):
            total += spread[:, block] @ self.only(block).term_values(table)
        return total

    def term_basis(self) -> sparse.csr_array:
        """What each term depends on, shape (n_terms, n_statistics)."""
        terms, at = np.nonzero(self.keys)
        return incidence(terms, self.slots[terms, at], (len(self.keys), len(self.atoms))) @ self.atoms.basis

    def basis(self) -> sparse.csr_array:
        """What each entry depends on, shape (size, n_statistics)."""
        return incidence(self.entry, np.arange(len(self.entry)), (self.size, len(self.entry))) @ self.term_basis()
