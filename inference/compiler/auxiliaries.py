"""Auxiliary variables in a sweep. None is stored: each is worked out, or drawn, when a site needs its sums."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, Protocol

import numpy as np
from scipy import sparse, special

from zipfact.errors import InputError
from zipfact.inference.compiler.contraction import Sum, blocks_of, log_expm1
from zipfact.inference.compiler.expectations import Expectations, Messages, Natural, Request, total
from zipfact.inference.compiler.joint import Auxiliary, statistics_in
from zipfact.inference.compiler.terms import (
    Atom,
    Data,
    Index,
    Lookup,
    Poly,
    Term,
    atoms_in,
    indices_in,
    is_known,
)
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.namespace import Array
from zipfact.models.core.observations import Poisson

_GAMMA_TERMS = 8  # of a Pólya-Gamma's series; one more Gamma has the mean and the variance of the rest
_KEPT_BLOCKS = 8


class Local(Protocol):
    inside: set[str]  # the sites that it is conditioned on
    outside: set[str]  # those in its weight, whose updates sum it out

    def release(self) -> None:
        """Let it follow the state again. Until then it keeps what it was when it was first asked."""

    def add_to(self, natural: Natural, request: Request, read: Expectations, state: Expectations) -> None:
        """`read` is `state`, perhaps with a site at other nodes."""

    def bound(self, read: Expectations) -> float: ...


def require_whole_counts(auxiliary: Auxiliary, kernels: Kernels) -> None:
    if isinstance(kernels, DrawingKernels) and auxiliary.kind in ("split", "positive"):
        known = tuple(term.without(*statistics_in(term)) for term in auxiliary.weight)
        if len(auxiliary.indices) == 1 and is_known(known) and (Sum(known, auxiliary.indices)() % 1).any():
            raise InputError(
                f"Gibbs sampling splits whole counts, and {auxiliary.statement!r} has fractions. Use cavi."
            )


def stored_cells(poly: Poly, indices: Sequence[Index]) -> tuple[Sequence[Any], Sequence[Array]] | None:
    """If each term has a sparse table on the same two of the indices: those two, and the cells that any stores."""

    def table_in(term: Term) -> Atom | None:
        tables = (atom for atom in term.atoms if isinstance(atom.source, Data) and atom.source.is_sparse)
        return next(
            (atom for atom in tables if {*atom.subscripts} <= {*indices} and len({*atom.subscripts}) == 2), None
        )

    tables: list[Any] = list(map(table_in, poly))
    if not all(tables) or len({frozenset(atom.subscripts) for atom in tables}) != 1:
        return None
    own, each = tables[0].subscripts, [atom.data.values.astype(bool) for atom in tables]
    each = [one if atom.subscripts == own else one.T for one, atom in zip(each, tables, strict=True)]
    return own, sparse.coo_array(sum(each[1:], each[0])).coords


def on_stored_cells(auxiliary: Auxiliary) -> Auxiliary:
    """In long form, over the cells that have a weight, if those are known to be few."""
    indices, weight = auxiliary.indices, auxiliary.weight
    found = stored_cells(weight, indices)
    is_count = auxiliary.kind in ("split", "positive") and not any(
        atom.is_a("exp") for atom in atoms_in(auxiliary.argument)
    )
    is_dense = is_known(weight) and not any(
        atom.source.is_sparse for atom in atoms_in(weight) if isinstance(atom.source, Data)
    )
    if not found and not (len(indices) > 1 and is_count and is_dense):
        return auxiliary
    own, places = found or (indices, np.nonzero(Sum(weight, indices).whole()))
    cell = Index(len(places[0]))
    changes: dict[object, object] = {
        one: Lookup(Data(at), (cell,), one.size) for one, at in zip(own, places, strict=True)
    }
    return auxiliary.renamed(changes, (cell, *(index for index in indices if index not in own)))


def entries_of(auxiliary: Auxiliary) -> int:
    return prod(one.size for one in auxiliary.indices) * sum(
        prod(i.size for i in part.indices) for part in auxiliary.parts
    )


class _Block:
    def __init__(self, auxiliary: Auxiliary, block_axes: Mapping[str, int], kernels: Kernels) -> None:
        self.auxiliary, self.ndim = auxiliary, len(auxiliary.indices)
        self.weight = Sum(auxiliary.weight, auxiliary.indices)
        self.scores = [Sum(part.score, (*auxiliary.indices, *part.indices)) for part in auxiliary.parts]
        self.inner, self.outer = (Messages(poly, block_axes, kernels) for poly in (auxiliary.inner, auxiliary.outer))

    def flat_scores(self, read: Expectations, weight: Array) -> Array:
        """Shape (*indices, the number of terms). An axis of nodes has whatever length the state gives it."""
        scores = [one(read) for one in self.scores]
        own = np.broadcast_shapes(weight.shape, *(one.shape[: self.ndim] for one in scores))
        whole = (
            np.broadcast_to(one, (*own, *plan.shape[self.ndim :]))
            for one, plan in zip(scores, self.scores, strict=True)
        )
        flat = [one.reshape(*own, prod(one.shape[self.ndim :])) for one in whole]
        return flat[0] if len(flat) == 1 else np.concatenate(flat, -1)

    def give(self, read: Expectations, flat: Array) -> None:
        shapes = [plan.shape[self.ndim :] for plan in self.scores]
        parts = np.split(flat, np.cumsum([prod(shape) for shape in shapes])[:-1], -1)
        for part, values, shape in zip(self.auxiliary.parts, parts, shapes, strict=True):
            read.symbols[part.symbol] = values.reshape((*flat.shape[:-1], *shape))


class Streamed:
    """Any auxiliary variable, a block of its cells at a time."""

    def __init__(self, auxiliary: Auxiliary, block_axes: Mapping[str, int], kernels: Kernels) -> None:
        self._kind, self._kernels, self.is_mixture = auxiliary.kind, kernels, auxiliary.is_mixture
        parts = [auxiliary]
        if longest := max(auxiliary.shown, key=lambda one: one.size, default=None):
            runs = blocks_of(longest, 2 * entries_of(auxiliary))
            parts = [
                auxiliary.renamed(
                    {longest: run},
                    tuple(next(indices_in([run])) if one == longest else one for one in auxiliary.indices),
                )
                for run in runs
            ]
        self._blocks = [_Block(part, block_axes, Kernels()) for part in parts]
        self.inside, self.outside = self._blocks[0].inner.sites, self._blocks[0].outer.sites
        self._pretended: list[Array] = []
        self.release()

    def release(self) -> None:
        self._state: Expectations | None = None
        self._held: dict[int, Array] = {}

    def pretend(self, state: Expectations, seeding: Callable[[Array], Array] | None) -> None:
        """Hold a mixture's shares at `seeding` of those that it has now; or, with None, let them go."""
        self._pretended = []
        for block in self._blocks if seeding else ():
            assert seeding
            weight = block.weight(state)
            shares = special.softmax(block.flat_scores(state, weight), -1)
            self._pretended.append(np.asarray(weight)[..., None] * seeding(shares))

    def add_to(self, natural: Natural, request: Request, read: Expectations, state: Expectations) -> None:
        is_outside = request.site in self.outside
        if not is_outside and self._state is None:
            self._state = state.copy()
            self._seed = int(self._kernels.rng.integers(2**63)) if isinstance(self._kernels, DrawingKernels) else None
        if not any(
            request.is_on_nodes == (key[0] == "weights")
            for key in (self._blocks[0].outer if is_outside else self._blocks[0].inner).to(
                request.site, request.partner
            )
        ):
            return
        own: Natural = {}
        for number, block in enumerate(self._blocks):
            if is_outside:
                read.symbols[block.auxiliary.value] = bound(
                    self._kind, block.flat_scores(read, np.ones([1] * block.ndim))
                )
            else:
                block.give(read, self._coefficients(number))
            (block.outer if is_outside else block.inner).add_to(own, request, read)
            own = {key: [(total(own, *key),)] for key in own}
        read.symbols.clear()
        for key, parts in own.items():
            natural.setdefault(key, []).extend(parts)

    def _coefficients(self, number: int) -> Array:
        """The same at each call until `release`, even where they are drawn and too many to keep."""
        if self._pretended or number in self._held:
            return (self._pretended or self._held)[number]
        block = self._blocks[number]
        assert self._state
        weight = np.maximum(block.weight(self._state), 0)
        scores = block.flat_scores(self._state, weight)
        weight = np.broadcast_to(weight, scores.shape[:-1])
        if self._seed is None:
            found = expected(self._kind, weight, scores)
        else:
            found = drawn(self._kind, weight, scores, np.random.default_rng([self._seed, number]))
        if number < _KEPT_BLOCKS:
            self._held[number] = found
        return found

    def bound(self, read: Expectations) -> float:
        weights = ((block, block.weight(read)) for block in self._blocks)
        return sum(
            float(np.sum(weight * bound(self._kind, block.flat_scores(read, weight)))) for block, weight in weights
        )


def bound(kind: str, scores: Array) -> Array:
    """F, from the scores along the last axis."""
    if kind == "scale":
        return -np.log(np.maximum(-scores[..., 0], 1e-300))
    if kind == "logistic":
        size = np.sqrt(np.maximum(-2 * scores[..., 0], 0))
        return -size / 2 - np.log1p(np.exp(-size))
    top = scores.max(-1)
    log_total = top + np.log(np.exp(scores - top[..., None]).sum(-1))
    return log_total if kind == "split" else log_expm1(np.exp(log_total) + 1e-300)


def expected(kind: str, weight: Array, scores: Array) -> Array:
    """weight × the gradient of F, which is the auxiliary variable's mean."""
    if kind == "scale":
        return weight[..., None] / np.maximum(-scores, 1e-300)
    if kind == "logistic":
        size = np.sqrt(np.maximum(-2 * scores, 1e-16))
        return weight[..., None] * np.tanh(size / 2) / (2 * size)
    if kind == "positive":
        rate = np.exp(scores).sum(-1) + 1e-300
        weight = weight * rate / -np.expm1(-rate)
    return weight[..., None] * special.softmax(scores, -1)


def drawn(kind: str, weight: Array, scores: Array, rng: np.random.Generator) -> Array:
    if kind == "scale":
        return rng.standard_gamma(weight[..., None]) / np.maximum(-scores, 1e-300)
    if kind == "logistic":
        return polya_gamma(weight[..., None], np.sqrt(np.maximum(-2 * scores, 0)), rng)
    counts = weight.round().astype(np.int64)
    if kind == "positive":
        cells = np.repeat(np.arange(counts.size), counts.ravel())
        each = Poisson(np.exp(scores).sum(-1).ravel()[cells]).draw_positive(rng)
        counts = np.bincount(cells, each, counts.size).reshape(counts.shape).astype(np.int64)
    return rng.multinomial(counts, special.softmax(scores, -1)).astype(float)


def polya_gamma(trials: Array, tilt: Array, rng: np.random.Generator) -> Array:
    """PG(trials, tilt), from its series of Gammas."""
    tilt = np.maximum(tilt, 0.01)  # below which the variance loses its digits, and nothing changes by 1e-5
    mean, draws = np.tanh(tilt / 2) / (2 * tilt), np.zeros(tilt.shape)
    variance = (2 * np.tanh(tilt / 2) - tilt * (1 - np.tanh(tilt / 2) ** 2)) / (4 * tilt**3)
    for term in range(_GAMMA_TERMS):
        scale = 1 / (2 * np.pi**2 * (term + 0.5) ** 2 + tilt**2 / 2)
        draws += scale * rng.standard_gamma(trials, tilt.shape)
        mean, variance = mean - scale, variance - scale**2
    return draws + rng.standard_gamma(trials * mean**2 / variance) * variance / mean
