"""The pass over all pairs of AMP-ZIPF: as array code for NumPy and JAX, and as a compiled loop over tiles of a row.

A pair is in class k if user and item both pick community k, and otherwise in class 0. Each class has its own
Jaakkola-Jordan bound on E[softplus], and (exposed, both picks) have one joint factor, so the locals have a closed form.
"""

import math
from typing import NamedTuple

import numpy as np

from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.pairs import Pairs, even_blocks
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.kernels.scalar import exp, log
from zipfact.models.core.namespace import Array

_TILE = 256  # columns whose locals are held at once, few enough to stay in the processor's cache


class Nodes(NamedTuple):
    """One side's expectations."""

    taste: Array  # E[θ], shape (n, K)
    membership: Array  # exp E[log π], shape (n, K')
    propensity: Array  # Λ, shape (n,)
    variance: Array  # v, shape (n,)


class Sums(NamedTuple):
    """For each row, sums over its known cells. q_h is the probability of class h and s_h that of exposure given h."""

    reach: Array  # s E[β], shape (n, K)
    picks: Array  # q(the row picks k), shape (n, K')
    curvature: Array  # q_h ω_h, shape (n, K' + 1)
    pull: Array  # q_h (s_h − ½ − ω_h Λ_column), shape (n, K' + 1)
    log_normaliser: Array  # log Z, shape (n,)


def community_sums(kernels: Kernels, pairs: Pairs, own: Nodes, other: Nodes, strength: Array, variance: Array) -> Sums:
    """`strength` and `variance` are those of ψ by class, shape (K' + 1,), both 0 for class 0."""
    if not isinstance(kernels, CompiledKernels):
        return _as_arrays(kernels, pairs, own, other, strength, variance)
    n_rows, classes, zeros = pairs.n_rows, len(strength), pairs.zeros
    sums = Sums(*(np.zeros((n_rows, *axis)) for axis in (own.taste.shape[1:], [classes - 1], [classes], [classes], [])))
    # The loop is given the zeros to visit; or, to visit them all, the unknown cells to leave out.
    listed = zeros or pairs.unknown or Pairs(np.zeros_like(pairs.starts), pairs.columns[:0], pairs.values[:0], 0)
    cells = np.arange(n_rows + 1) * pairs.n_columns if zeros is None else (pairs.starts + zeros.starts).astype(np.int64)
    arguments: tuple[Array, ...] = (
        (pairs.starts, pairs.columns),
        (listed.starts, listed.columns, listed.values.astype(float)),
        zeros is not None,
        *(tuple(np.require(part, float, ["C", "W"]) for part in side) for side in (own, other, (strength, variance))),
        tuple(sums),
    )
    kernels.each(lambda first, last: _loop(first, last, *arguments), even_blocks(cells))
    return sums


def _as_arrays(kernels: Kernels, pairs: Pairs, own: Nodes, other: Nodes, strength: Array, variance: Array) -> Sums:
    """Take every cell, or every sampled one, as a zero; then put the stored and the unknown cells right."""
    xp, psi = kernels.xp, (strength, variance)

    def row_of_zeros(row: Nodes) -> Sums:
        cells = _cells(kernels, row, other, psi, stored=False)
        return Sums(cells.reach @ other.taste, *(part.sum(axis=0) for part in cells[1:]))

    def listed(some: Pairs, weight: Array, stored: bool = False) -> Sums:
        mine, theirs = (
            Nodes(*(xp.asarray(part)[at] for part in side)) for side, at in ((own, some.rows), (other, some.columns))
        )
        cells = _cells(kernels, mine, theirs, psi, stored)
        parts = cells.reach[:, None] * theirs.taste, *cells[1:-1], cells.log_normaliser[:, None]
        *sums, logs = (kernels.sum_rows(some, xp.reshape(weight, (-1, 1)) * part) for part in parts)
        return Sums(*sums, logs[:, 0])  # type: ignore[call-arg]

    if (zeros := pairs.zeros) is not None:
        terms = [listed(zeros, zeros.values)]
    else:
        everywhere = kernels.each_row(row_of_zeros, own, len(other.taste) * len(strength))
        terms = [everywhere, *(listed(some, -1.0) for some in (pairs, pairs.unknown) if some is not None)]
    return Sums(*map(sum, zip(*terms, listed(pairs, 1.0, stored=True), strict=True)))


def _cells(kernels: Kernels, own: Nodes, other: Nodes, psi: tuple[Array, Array], stored: bool) -> Sums:
    """The terms of `Sums` for cells whose nodes broadcast together. `reach` holds s alone."""
    xp, (strength, variance) = kernels.xp, psi
    rate = xp.einsum("...k,...k->...", own.taste, other.taste)[..., None]  # ρ
    mean = (own.propensity + other.propensity)[..., None] + strength  # m
    root = xp.sqrt(mean**2 + (own.variance + other.variance)[..., None] + variance)  # t
    curvature = xp.tanh(root / 2) / (2 * root)  # ω
    bound = (mean - root) / 2 + xp.logaddexp(0, root)  # B
    evidence = xp.exp(-bound) * (xp.exp(mean) if stored else 1 + xp.exp(mean - rate))  # e
    alone = own.membership * (other.membership.sum(-1, keepdims=True) - other.membership)  # o
    joint = evidence * xp.concatenate([alone.sum(-1, keepdims=True), own.membership * other.membership], -1)
    normaliser = joint.sum(-1, keepdims=True)  # Z
    chance, exposed = joint / normaliser, 1.0 if stored else kernels.special.expit(mean - rate)  # q, s
    return Sums(
        (chance * exposed).sum(-1),
        chance[..., 1:] + alone * evidence[..., :1] / normaliser,
        chance * curvature,
        chance * (exposed - 0.5 - curvature * other.propensity[..., None]),
        (xp.log(normaliser) - stored * rate)[..., 0],
    )


@compiled
def _loop(
    first: int,
    last: int,
    stored: Array,
    listed: Array,
    sampled: bool,
    own: Array,
    other: Array,
    psi: Array,
    sums: Array,
) -> None:
    (starts, stored_columns), (listed_starts, listed_columns, listed_weights) = stored, listed
    n_columns, classes = len(other[2]), len(psi[0])
    most = n_columns + (np.diff(listed_starts[first : last + 1].astype(np.int64)).max() if sampled else 0)
    columns, weights, is_zero = np.arange(most), np.empty(most), np.empty(most)
    work = np.empty((8, _TILE)), np.empty((4, classes, _TILE))
    for row in range(first, last):
        length = 0 if sampled else n_columns
        weights[:length], is_zero[:length] = 1.0, 1.0
        for pair in range(starts[row], starts[row + 1]):
            at = length if sampled else np.int64(stored_columns[pair])
            columns[at], weights[at], is_zero[at] = stored_columns[pair], 1.0, 0.0
            length += sampled
        for pair in range(listed_starts[row], listed_starts[row + 1]):
            at = length if sampled else np.int64(listed_columns[pair])
            columns[at], weights[at], is_zero[at] = listed_columns[pair], listed_weights[pair] * sampled, 1.0
            length += sampled
        for begin in range(0, length, _TILE):
            end = min(begin + _TILE, length)
            _add_tile(row, columns[begin:end], weights[begin:end], is_zero[begin:end], own, other, psi, sums, work)


@inlined
def _add_tile(
    row: int,
    columns: Array,
    weights: Array,
    is_zero: Array,
    own: Array,
    other: Array,
    psi: Array,
    sums: Array,
    work: Array,
) -> None:
    """Every loop over `j` runs along contiguous arrays without branches, so that it vectorises."""
    (taste, membership, propensity, variance), (strength, strength_variance) = other, psi
    (reach, picks, curvature, pull, log_normaliser), (flat, by_class) = sums, work
    rate, their_propensity, their_variance, survival = flat[0], flat[1], flat[2], flat[3]
    total, share, exposure, apart = flat[4], flat[5], flat[6], flat[7]
    theirs, hidden, exposed, omega = by_class[0], by_class[1], by_class[2], by_class[3]
    mine, my_taste, size, classes = own[1][row], own[0][row], len(columns), len(strength)

    for j in range(size):
        column, product, members, together = np.uint64(columns[j]), 0.0, 0.0, 0.0
        for k in range(len(my_taste)):
            product += my_taste[k] * taste[column, k]
        rate[j], their_propensity[j], their_variance[j] = product, propensity[column], variance[column]
        for k in range(classes - 1):
            theirs[k + 1, j] = membership[column, k]
            members += membership[column, k]
        total[j] = members
        for k in range(classes - 1):
            together += mine[k] * (members - membership[column, k])
        theirs[0, j] = together  # w_0, which already has the row's part in it

    for j in range(size):
        survival[j], share[j], exposure[j] = exp(-rate[j] * is_zero[j]), 0.0, 0.0
    for h in range(classes):
        base, spread, part = own[2][row] + strength[h], own[3][row] + strength_variance[h], mine[h - 1] if h else 1.0
        for j in range(size):
            mean = base + their_propensity[j]
            root = math.sqrt(mean * mean + spread + their_variance[j])
            no, yes = exp(-0.5 * (root + mean)), exp(-0.5 * (root - mean))  # their product is e^−t
            inverse = 1 / ((1 + no * yes) * root)
            omega[h, j] = 0.5 * (1 - no * yes) * inverse
            hidden[h, j], exposed[h, j] = no * is_zero[j] * inverse * root, yes * survival[j] * inverse * root
        for j in range(size):
            share[j] += part * theirs[h, j] * (hidden[h, j] + exposed[h, j])

    logs = 0.0
    for j in range(size):
        logs += weights[j] * (log(share[j]) - (1 - is_zero[j]) * rate[j])
        share[j] = weights[j] / share[j]
        apart[j] = (hidden[0, j] + exposed[0, j]) * share[j]
    log_normaliser[row] += logs

    for h in range(classes):
        part, chosen, curved, pulled = mine[h - 1] if h else 1.0, 0.0, 0.0, 0.0
        for j in range(size):
            scale = part * theirs[h, j] * share[j]
            chance, seen = scale * (hidden[h, j] + exposed[h, j]), scale * exposed[h, j]
            exposure[j] += seen
            chosen += chance + part * (total[j] - theirs[h, j]) * apart[j]
            curved += chance * omega[h, j]
            pulled += seen - chance * (0.5 + omega[h, j] * their_propensity[j])
        curvature[row, h] += curved
        pull[row, h] += pulled
        if h:
            picks[row, h - 1] += chosen

    my_reach = reach[row]
    for j in range(size):
        column, seen = np.uint64(columns[j]), exposure[j]
        for k in range(len(my_reach)):
            my_reach[k] += seen * taste[column, k]
