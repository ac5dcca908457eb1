"""A call of each kernel, and arguments for it."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Count

from support import table

OVER_PAIRS = {
    **{f"allocate {c.name}": lambda k, pairs, own, other, c=c: k.allocate(pairs, own, other, c) for c in Count},
    "sum_over": lambda k, pairs, own, other: k.sum_over(pairs, other),
    "weighted sum_over": lambda k, pairs, own, other: k.sum_over(pairs, other, pairs.values),
    "rates": lambda k, pairs, own, other: k.rates(pairs, own, other),
    "sum_by_group": lambda k, pairs, own, other: k.sum_by_group(pairs, pairs.values, pairs.columns % 3, 3),
    "count_terms": lambda k, pairs, own, other: k.count_terms(pairs, own, other),
    "total_rate": lambda k, pairs, own, other: k.total_rate(pairs, own, other),
    "sum_known": lambda k, pairs, own, other: k.sum_known(pairs, other, k.column_totals(other)),
    "sum_terms": lambda k, pairs, own, other: k.sum_terms(pairs, own, other, lambda values, rates: values * rates),
    "allocate, mostly zeros": lambda k, pairs, own, other: k.allocate(mostly_zeros(pairs), own, other),
    "count_terms, mostly zeros": lambda k, pairs, own, other: k.count_terms(mostly_zeros(pairs), own, other),
}
CALLS = OVER_PAIRS | {
    "add": lambda k, pairs, own, other: k.add(own[:, :1], other[0]),
    "add a number": lambda k, pairs, own, other: k.add(0.3, own),
    "add_scaled": lambda k, pairs, own, other: k.add_scaled(0.3, own, own[:, :1], other[0]),
    "add_scaled, columns to spare": lambda k, pairs, own, other: k.add_scaled(0.3, own[:, :3], 1, own**2),
    "join_scaled": lambda k, pairs, own, other: k.join_scaled(own[:, :1], own, own[:, :2]),
    "overshot_moments": lambda k, pairs, own, other: k.overshot_moments(own + 0.1, own + 1, own**2, 0.8),
    "overshot_moments, annealed": lambda k, pairs, own, other: k.overshot_moments(own, own + 1, own**2, 0.8, 0.3, 0.5),
    "overshot_moments, one rate": lambda k, pairs, own, other: k.overshot_moments(own + 0.1, other[0], own, 0.8),
    "positive_counts": lambda k, pairs, own, other: k.positive_counts(own[:, 0] ** 4),
    "row_totals": lambda k, pairs, own, other: k.row_totals(own),
    "weighted column_totals": lambda k, pairs, own, other: k.column_totals(own, own[:, 0]),
    "gamma_moments": lambda k, pairs, own, other: k.gamma_moments(own + 0.1, other[0]),
    "gamma_divergence": lambda k, pairs, own, other: k.gamma_divergence(own, other[0], 0.3, own[:, :1]),
}


def mostly_zeros(pairs):
    return replace(pairs, values=pairs.values * (pairs.columns % 3 == 0))


def problem(users, items, factors, dtype):
    values = table(users, items)
    values[1] = 0
    unknown = sparse.csr_array((values == 0) & (table(users, items, seed=1) > 3))
    rng = np.random.default_rng(0)
    own, other = ((0.01 + rng.gamma(0.5, 1, (rows, factors))).astype(dtype) for rows in (users, items))
    return Pairs.of(sparse.csr_array(values), dtype, unknown), own, other
