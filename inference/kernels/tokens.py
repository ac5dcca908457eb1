"""The collapsed Gibbs sampler's passes over tokens, for Poisson factorization under the Bernoulli link.

A stored pair holds at least one token, and each token lies in one factor. With the factors integrated out, a token's
rate in factor k is (n_uk + r_k) (n_ik + η_i) / ((b + 1) (n_k + Σ η)), where the n count all the other tokens.
"""

import numpy as np

from zipfact.inference.kernels.jit import compiled
from zipfact.inference.kernels.lanes import (
    REGISTER_BYTES,
    load,
    plus_scaled,
    prefetch,
    store,
    sums_across,
    times,
    zeros,
)
from zipfact.models.core.namespace import Array

LANES = REGISTER_BYTES // 4  # tables of counts are float32, with whole registers in a row
MAX_TOKENS = 255  # of one pair. Its chance of being absent is then e^−255
_REGISTER = (0,) * LANES
_AHEAD = 4  # pairs between asking for an item's counts and using them
_ONE = np.float32(1)


@compiled
def move_tokens(
    starts: Array,
    columns: Array,
    sizes: Array,
    tokens: Array,
    tables: tuple[Array, Array],
    priors: tuple[Array, Array, float],
    rng: np.random.Generator,
) -> Array:
    """Move every token, propose a birth or a death in every pair, and return the new tokens.

    Args:
        starts, columns: the stored pairs, row by row.
        sizes: how many tokens each pair has, changed in place. A pair that has none is given its first.
        tokens: the factor of each token, pair by pair.
        tables: n_uk and n_ik, changed in place. Their rows are padded to a multiple of `LANES`.
        priors: r of shape (K,), η of shape (n_items,), and b.
    """
    (of_users, of_items), (user_shape, item_shape, user_rate) = tables, priors
    n_factors, width = len(user_shape), of_items.shape[1]
    depth, registers = width // LANES, of_items.reshape(-1, LANES)
    totals = np.full(width, item_shape.astype(np.float64).sum())
    for k in tokens:
        totals[k] += 1
    # own is the part of the rate that does not depend on the item.
    own, down = np.zeros(width, np.float32), np.empty((depth, LANES), np.float32)
    own_registers, across = own.reshape(-1, LANES), np.ones((1, LANES), np.float32)
    ones, spread = load(across, 0, _REGISTER), 1 / (user_rate + 1)
    moved, read, written = np.empty(len(tokens) + 2 * len(sizes), tokens.dtype), 0, 0

    def count(user: int, item: int, k: int, change: np.float32) -> None:
        of_users[user, k] += change
        of_items[item, k] += change
        totals[k] += change
        own[k] = (of_users[user, k] + user_shape[k]) * spread / totals[k]

    def rate_in(item: int, k: int) -> float:
        return float(own[k] * (of_items[item, k] + item_shape[item]))

    def drawn(item: int) -> tuple[int, float]:
        """A factor in proportion to its rate, and the sum of the rates. Sums run down each lane, then across."""
        sums = zeros(across, _REGISTER)
        for at in range(depth):
            counts = plus_scaled(load(registers, item * depth + at, _REGISTER), item_shape[item], ones)
            sums = plus_scaled(sums, _ONE, times(counts, load(own_registers, at, _REGISTER)))
            store(down, at, sums)
        store(across, 0, sums_across(sums))
        point = np.float32(rng.random()) * across[0, LANES - 1]
        lane = register = 0
        for at in range(LANES - 1):
            lane += across[0, at] < point
        rest = point - (across[0, lane - 1] if lane else np.float32(0))
        for at in range(depth - 1):
            register += down[at, lane] < rest
        # Rounding may reach the padding.
        return min(register * LANES + lane, n_factors - 1), float(across[0, LANES - 1])

    for user in range(len(starts) - 1):
        for k in range(n_factors):
            own[k] = (of_users[user, k] + user_shape[k]) * spread / totals[k]
        for pair in range(starts[user], starts[user + 1]):
            ahead = columns[min(pair + _AHEAD, len(columns) - 1)] * depth
            for at in range(0, depth, 2):
                prefetch(registers, ahead + at, _REGISTER)
            item, size, rate = columns[pair], max(int(sizes[pair]), 1), 0.0
            for at in range(size):
                if sizes[pair]:
                    count(user, item, tokens[read + at], -_ONE)
                k, rate = drawn(item)
                rate -= rate_in(item, k)
                count(user, item, k, _ONE)
                rate += rate_in(item, k)
                moved[written + at] = k
            read += sizes[pair]
            # One uniform picks the proposal and, doubled, decides it.
            chance = 2 * rng.random()
            if chance < 1:
                if chance * (size + 1) < rate and size < MAX_TOKENS:
                    moved[written + size] = k = drawn(item)[0]
                    count(user, item, k, _ONE)
                    size += 1
            elif size > 1:
                at = written + int(rng.random() * size)
                k = moved[at]
                rate -= rate_in(item, k)
                count(user, item, k, -_ONE)
                if (chance - 1) * (rate + rate_in(item, k)) < size:
                    size -= 1
                    moved[at] = moved[written + size]
                else:
                    count(user, item, k, _ONE)
            sizes[pair] = size
            written += size
    return moved[:written]


@compiled
def seat(table: Array, by_row: Array, by_column: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draw how many tables a Chinese restaurant needs for each count, and sum those by row and by column.

    The concentration of a cell is by_row × by_column.
    """
    rows, columns = np.zeros(len(by_row)), np.zeros(len(by_column))
    for row in range(len(by_row)):
        for column in range(len(by_column)):
            if table[row, column]:
                concentration, tables = by_row[row] * by_column[column], 1
                for seated in range(1, int(table[row, column])):
                    tables += rng.random() * (concentration + seated) < concentration
                rows[row] += tables
                columns[column] += tables
    return rows, columns
