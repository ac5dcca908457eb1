"""AMP-ZIPF's pass over all pairs, against the same formulas as a plain compiled loop, on one thread."""

import math
from functools import partial

import numba
import numpy as np

from zipfact.inference.kernels.communities import Nodes, community_sums
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs

from measuring import least_seconds
from tables import heavy_tailed


@numba.njit(error_model="numpy")
def plain_loop(stored, own, other, strength, variance):
    """One pair at a time. `stored` has shape (n_rows, n_columns)."""
    n_rows, classes = len(stored), len(strength)
    reach, picks, log_normaliser = np.zeros(own.taste.shape), np.zeros((n_rows, classes - 1)), np.zeros(n_rows)
    curvature, pull = np.zeros((n_rows, classes)), np.zeros((n_rows, classes))
    prior, evidence, exposed, omega = np.empty(classes), np.empty(classes), np.empty(classes), np.empty(classes)
    for u in range(n_rows):
        for i in range(stored.shape[1]):
            rate = members = normaliser = exposure = prior[0] = 0.0
            for k in range(own.taste.shape[1]):
                rate += own.taste[u, k] * other.taste[i, k]
            for k in range(classes - 1):
                members += other.membership[i, k]
            for k in range(classes - 1):
                prior[k + 1] = own.membership[u, k] * other.membership[i, k]
                prior[0] += own.membership[u, k] * (members - other.membership[i, k])
            for h in range(classes):
                mean = own.propensity[u] + other.propensity[i] + strength[h]
                root = math.sqrt(mean * mean + own.variance[u] + other.variance[i] + variance[h])
                omega[h] = math.tanh(root / 2) / (2 * root)
                bound = (mean + root) / 2 + math.log1p(math.exp(-root))
                odds = math.exp(mean if stored[u, i] else mean - rate)
                evidence[h] = math.exp(-bound) * (odds if stored[u, i] else 1 + odds)
                exposed[h] = 1.0 if stored[u, i] else odds / (1 + odds)
                normaliser += prior[h] * evidence[h]
            log_normaliser[u] += math.log(normaliser) - rate * stored[u, i]
            for h in range(classes):
                chance = prior[h] * evidence[h] / normaliser
                exposure += chance * exposed[h]
                curvature[u, h] += chance * omega[h]
                pull[u, h] += chance * (exposed[h] - 0.5 - omega[h] * other.propensity[i])
                if h:
                    alone = own.membership[u, h - 1] * (members - other.membership[i, h - 1])
                    picks[u, h - 1] += chance + alone * evidence[0] / normaliser
            for k in range(own.taste.shape[1]):
                reach[u, k] += exposure * other.taste[i, k]
    return reach, picks, curvature, pull, log_normaliser


if __name__ == "__main__":
    matrix, rng, communities = heavy_tailed(1200, 1214, 4_000).matrix, np.random.default_rng(0), 4
    for factors in (4, 30):
        sides = [
            Nodes(
                rng.gamma(0.3, 0.3, (n, factors)),
                rng.dirichlet([1] * communities, n),
                rng.normal(-1, 1, n),
                rng.random(n),
            )
            for n in matrix.shape
        ]
        psi = np.append(0, rng.normal(3, 1, communities)), np.append(0, rng.random(communities))
        works = {
            "plain": partial(plain_loop, matrix.toarray() > 0, *sides, *psi),
            "ours": partial(community_sums, CompiledKernels(float), Pairs.of(matrix, float), *sides, *psi),
        }
        for plain, ours in zip(*(work() for work in works.values()), strict=True):
            np.testing.assert_allclose(ours, plain, rtol=1e-9, atol=1e-9)
        plain, ours = (1e9 * seconds / math.prod(matrix.shape) for seconds in least_seconds(works).values())
        print(
            f"K = {factors}, K' = {communities}: plain {plain:.0f} ns a pair, ours {ours:.0f}, {plain / ours:.1f} times"
        )
