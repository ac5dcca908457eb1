"""The kernels on JAX, so that a whole sweep can be traced by `jax.jit`."""

import jax
import jax.numpy as jnp
import jax.scipy.special

from zipfact.inference.factors import FAMILIES
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.namespace import Array

for family in FAMILIES.values():
    jax.tree_util.register_dataclass(family)


class JaxKernels(Kernels):
    """Sums are in float64 only inside `jax.enable_x64(True)`."""

    xp = jnp
    special = jax.scipy.special

    def sum_by_group(self, pairs: Pairs, weights: Array, group: Array, n_groups: int) -> Array:
        bins = pairs.rows * n_groups + group
        return jax.ops.segment_sum(self.cast(weights), bins, pairs.n_rows * n_groups).reshape(-1, n_groups)

    def _sum_rows(self, pairs: Pairs, per_pair: Array) -> Array:
        return jax.ops.segment_sum(per_pair, pairs.rows, pairs.n_rows, indices_are_sorted=True)
