"""AMP-ZIPF's pass over all pairs for Gibbs sampling: each cell's picks, exposure and Pólya-Gamma weight are drawn."""

import math

import numpy as np

from zipfact.inference.kernels.communities import Nodes, Sums
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.jit import compiled, inlined
from zipfact.inference.kernels.pairs import Pairs, even_blocks
from zipfact.inference.kernels.randomness import polya_gamma
from zipfact.models.core.namespace import Array

_ZERO, _STORED, _UNKNOWN = 0, 1, 2


def drawn_sums(kernels: DrawingKernels, pairs: Pairs, own: Nodes, other: Nodes, strength: Array) -> Sums:
    """One draw of what `community_sums` takes the expectation of, at nodes without variance. log Z is left at 0."""
    n_rows, classes = pairs.n_rows, len(strength)
    sums = Sums(*(np.zeros((n_rows, *axis)) for axis in (own.taste.shape[1:], [classes - 1], [classes], [classes], [])))
    unknown = pairs.unknown or Pairs(np.zeros_like(pairs.starts), pairs.columns[:0], pairs.values[:0], 0)
    mine, theirs = (tuple(np.require(part, float, ["C", "W"]) for part in side[:3]) for side in (own, other))
    arguments = (
        (pairs.starts, pairs.columns),
        (unknown.starts, unknown.columns),
        mine,
        theirs,
        np.array(strength, float),
        tuple(sums[:4]),
    )
    blocks = even_blocks(np.arange(n_rows + 1) * pairs.n_columns)
    runs = [(*block, rng) for block, rng in zip(blocks, kernels.streams(len(blocks)), strict=True)]
    kernels.each(lambda first, last, rng: _loop(first, last, *arguments, rng), runs)
    return sums


@compiled
def _loop(
    first: int,
    last: int,
    stored: Array,
    unknown: Array,
    own: Array,
    other: Array,
    strength: Array,
    sums: Array,
    rng: np.random.Generator,
) -> None:
    (taste, membership, propensity), (reach, picks, curvature, pull) = other, sums
    classes, kinds = len(strength), np.empty(len(taste), np.uint8)
    their_odds, class_odds = np.exp(propensity), np.exp(strength)
    joint, exposed, alone = np.empty(classes), np.empty(classes), np.empty(classes - 1)
    for row in range(first, last):
        kinds[:], my_odds = _ZERO, math.exp(own[2][row])
        kinds[stored[1][stored[0][row] : stored[0][row + 1]]] = _STORED
        kinds[unknown[1][unknown[0][row] : unknown[0][row + 1]]] = _UNKNOWN
        for column in range(len(taste)):
            if kinds[column] == _UNKNOWN:
                continue
            is_zero, rate, apart, total = kinds[column] == _ZERO, 0.0, 0.0, 0.0
            for k in range(taste.shape[1]):
                rate += own[0][row, k] * taste[column, k]
            for k in range(classes - 1):
                alone[k] = own[1][row, k] * max(1 - membership[column, k], 0.0)
                apart += alone[k]
            survival = math.exp(-rate) if is_zero else 1.0
            for h in range(classes):
                odds = my_odds * their_odds[column] * class_odds[h]
                share = (own[1][row, h - 1] * membership[column, h - 1] if h else apart) / (1 + odds)
                exposed[h] = share * odds * survival
                joint[h] = exposed[h] + share * is_zero
                total += joint[h]

            h = _chosen(joint, total * rng.random())
            is_exposed = not is_zero or joint[h] * rng.random() < exposed[h]
            omega = polya_gamma(own[2][row] + propensity[column] + strength[h], rng)
            picks[row, h - 1 if h else _chosen(alone, apart * rng.random())] += 1
            curvature[row, h] += omega
            pull[row, h] += is_exposed - 0.5 - omega * propensity[column]
            for k in range(taste.shape[1]):
                reach[row, k] += is_exposed * taste[column, k]


@inlined
def _chosen(weights: Array, point: float) -> int:
    """The place where the running sum of the weights passes the point."""
    place = 0
    for at in range(len(weights) - 1):
        point -= weights[at]
        place += point >= 0
    return place
