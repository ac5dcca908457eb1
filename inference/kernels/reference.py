"""The kernels as plain array code. This class defines what each one means; the others are tested against it."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from zipfact.inference.kernels.pairs import Pairs
from zipfact.models.core import special
from zipfact.models.core.namespace import Array

Result = TypeVar("Result")
Term = Callable[[Array, Array], Array]  # from the values and the rates of some pairs to one number each
MIN_DRAW = 1e-150  # a small shape can give exactly 0, which has no logarithm


class Count(IntEnum):
    """The count of a stored pair that is split over the columns."""

    VALUE = 0
    ONE = 1
    POSITIVE = 2  # latent: Poisson with the pair's rate, given that it is at least 1


class Kernels:
    """`own` has shape (n_rows, K), `other` (n_columns, K), and a pair's rate is z = own_row·other_column."""

    xp: Any = np
    special: Any = special
    traces = False  # whether a sweep is to be compiled whole, and not run call by call

    def __init__(self, dtype: DTypeLike = np.float64) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def each(self, work: Callable[..., Result], blocks: Sequence[tuple[object, ...]]) -> list[Result]:
        """Run `work(*block)` for every block; the results come in the order of the blocks."""
        return [work(*block) for block in blocks]

    def indicators(self, n_blocks: int) -> list[Callable[[Array], Array]]:
        """For each block, what turns the probabilities of local indicators into what an update sums."""
        return [lambda probabilities: probabilities] * n_blocks

    def plain(self) -> "Kernels":
        """These kernels, taking expectations even if these draw."""
        return self

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Array:
        return self.xp.empty(shape, dtype or self.dtype)

    def cast(self, array: Array) -> Array:
        return self.xp.asarray(array, dtype=self.dtype)

    def add(self, by_row: Array, array: Array) -> Array:
        """A number or shape (n_rows, 1), plus shape (K,) or (n_rows, K). Unlike +, it lets threads share the work."""
        return by_row + array

    def add_scaled(self, number: float, array: Array, by_row: Array, other: Array) -> Array:
        """number + array + by_row × other, in the shape of `array`. `other` may have one row, or columns to spare."""
        return number + array + by_row * other[..., : array.shape[1]]

    def join_scaled(self, by_row: Array, left: Array, right: Array) -> Array:
        """The columns of by_row × left, then those of `right`."""
        return self.xp.hstack([by_row * left, right])

    def allocate(self, pairs: Pairs, own: Array, other: Array, count: Count = Count.VALUE) -> Array:
        """Split each pair's count in proportion to own ∘ other, and sum over each row's pairs. Shape (n_rows, K)."""
        rates = self.rates(pairs, own, other) + np.finfo(self.dtype).tiny
        if count == Count.POSITIVE:
            weights = -1 / self.xp.expm1(-rates)
        else:
            weights = (pairs.values if count == Count.VALUE else 1) / rates
        return own * self.sum_rows(pairs, weights[:, None] * other[pairs.columns])

    def sum_over(self, pairs: Pairs, other: Array, weights: Array = None) -> Array:
        """Σ other_column over each row's pairs, shape (n_rows, K), with a weight for each pair if any are given."""
        return self.sum_rows(pairs, other[pairs.columns] * (1 if weights is None else weights[:, None]))

    def rates(self, pairs: Pairs, own: Array, other: Array) -> Array:
        """z for each pair, shape (n_pairs,)."""
        return (own[pairs.rows] * other[pairs.columns]).sum(axis=1)

    def positive_counts(self, rates: Array) -> Array:
        """The mean of a Poisson count that is known to be at least 1."""
        rates = rates + np.finfo(self.dtype).tiny
        return self.cast(-rates / self.xp.expm1(-rates))

    def sum_by_group(self, pairs: Pairs, weights: Array, group: Array, n_groups: int) -> Array:
        """Σ weight over each row's pairs in each group, shape (n_rows, n_groups). A pair has a weight and a group."""
        sums = np.zeros(pairs.n_rows * n_groups, self.dtype)
        np.add.at(sums, pairs.rows * n_groups + group, self.cast(weights))
        return sums.reshape(-1, n_groups)

    def sum_groups(self, array: Array, group: Array, n_groups: int, weights: Array = None) -> Array:
        """Σ weight × row over the rows of each group, shape (n_groups, n_columns), in float64."""
        weights = np.ones(len(group)) if weights is None else self.wide(weights)
        return sparse.csc_array((weights, group, np.arange(len(group) + 1)), (n_groups, len(group))) @ array

    def sum_runs(self, array: Array, group: Array) -> Array:
        """Σ over the columns of each group, where the groups 0, 1, 2 and so on follow one another."""
        return np.add.reduceat(array, np.flatnonzero(np.diff(group, prepend=-1)), axis=1)

    def sum_terms(self, pairs: Pairs, own: Array, other: Array, term: Term) -> Array:
        """Σ term(value, z) over all pairs, in float64."""
        return term(self.wide(pairs.values), self.wide(self.rates(pairs, own, other))).sum()

    def column_totals(self, array: Array, weights: Array = None) -> Array:
        """Shape (K,), in float64, with a weight for each row if any are given."""
        return self.wide(array if weights is None else weights[:, None] * array).sum(axis=0)

    def row_totals(self, array: Array) -> Array:
        """Shape (n_rows,). On short rows einsum is several times quicker than sum."""
        return self.xp.einsum("rk->r", array)

    def gamma_moments(self, shape: Array, rate: Array) -> tuple[Array, Array]:
        """E[x] and exp E[log x]. `rate` broadcasts against `shape`."""
        return shape / rate, self.xp.exp(self.special.digamma(shape)) / rate

    def overshot_moments(
        self, shape: Array, rate: Array, before: Array, share: float, softening: float = 0, lead: float = 0
    ) -> tuple[Array, Array, Array]:
        """A new rate, which may overwrite the given one, and `gamma_moments` with it.

        It takes the mean past shape / rate, by `share` of its step from `before`, or less.
        With the shape right, a mean that is r times the target's costs the ELBO shape × g(r), for g(r) = r − 1 − log r.
        If the old mean was x times the target's, g(2 − x) ≤ g(x) below 1 and g(1 / x) ≤ g(x) above. So for a share up
        to 1, no entry ends worse than it began.

        For annealing, the geometric mean is that of shape + `softening`, and goes on by a further share `lead`.
        """
        gap = before * rate / shape - 1  # x − 1
        stretch, push = (1 + part * self.xp.minimum(abs(gap), 1) for part in (share, lead))
        rate = self.cast(self.xp.where(gap < 0, rate / stretch, rate * stretch))
        softened = self.gamma_moments(shape + softening, rate)[1]
        return rate, shape / rate, self.xp.where(gap < 0, softened * push, softened / push)

    def gamma_divergence(self, shape: Array, rate: Array, prior_shape: float, prior_rate: Array) -> Array:
        """Σ KL(Gamma(shape, rate) ‖ Gamma(prior_shape, prior_rate)), in float64."""
        return self.gamma_divergences(shape, rate, prior_shape, prior_rate).sum()

    def gamma_divergences(self, shape: Array, rate: Array, prior_shape: float, prior_rate: Array) -> Array:
        """The same for each entry."""
        shape, ratio = self.wide(shape), self.wide(prior_rate) / self.wide(rate)
        entropic = (shape - prior_shape) * self.special.digamma(shape) - self.special.gammaln(shape)
        return entropic + special.gammaln(prior_shape) - prior_shape * self.xp.log(ratio) + shape * (ratio - 1)

    def gamma_log_density(self, values: Array, shape: float, rate: Array) -> Array:
        """Σ log Gamma(value; shape, rate). `rate` broadcasts against `values`."""
        return np.sum(
            special.xlogy(shape, rate) - special.gammaln(shape) + special.xlogy(shape - 1, values) - rate * values
        )

    def sum_known(self, pairs: Pairs, other: Array, totals: Array) -> Array:
        """Σ other_column over each row's known cells, given the column totals. Shape (K,) if all cells are known."""
        if pairs.unknown is None:
            return self.cast(totals)
        return self.cast(self.xp.maximum(totals - self.sum_over(pairs.unknown, other), 0))

    def total_rate(self, pairs: Pairs, own: Array, other: Array) -> Array:
        """Σ z over every known cell, in float64."""
        total = (self.column_totals(own) * self.column_totals(other)).sum()
        if pairs.unknown is None:
            return total
        return total - self.sum_terms(pairs.unknown, own, other, lambda _, rates: rates)

    def count_terms(self, pairs: Pairs, own: Array, other: Array) -> Array:
        """A(y) = Σ (y log z − log y!) over stored pairs."""
        tiny = np.finfo(float).tiny
        return self.sum_terms(pairs, own, other, lambda y, z: y * self.xp.log(z + tiny)) - pairs.tally.log_factorials

    def wide(self, array: Array) -> Array:
        return self.xp.asarray(array, dtype=float)

    def each_row(self, work: Callable[[Any], Any], rows: Any, width: int) -> Any:
        """Stack `work(row)` over the rows of a named tuple of arrays. It makes arrays of up to `width` entries."""
        results = [work(type(rows)(*row)) for row in zip(*rows, strict=True)]
        return type(results[0])(*map(np.stack, zip(*results, strict=True)))

    def sum_rows(self, pairs: Pairs, per_pair: Array) -> Array:
        """Σ over each row's pairs, from shape (n_pairs, K) to (n_rows, K)."""
        sums = np.zeros((pairs.n_rows, per_pair.shape[1]), self.dtype)
        np.add.at(sums, pairs.rows, per_pair)
        return sums
