"""The kernels on JAX, so that a whole sweep compiles to one program for a GPU. Use them under `jax.enable_x64`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Kernels
from zipfact.models.core.data import Tally
from zipfact.models.core.namespace import Array

_BLOCK_ENTRIES = 2**26  # of each array in a pass over all cells


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DevicePairs:
    """What kernels read of `Pairs`, as arguments of a compiled program. As constants they would bloat it."""

    rows: Array
    columns: Array
    values: Array
    unknown: "DevicePairs | None"
    n_rows: int = field(metadata={"static": True})
    tally: Tally = field(metadata={"static": True})
    zeros: None = None

    @classmethod
    def of(cls, pairs: Pairs) -> "DevicePairs":
        rows, columns = (jnp.asarray(part.astype(np.int32)) for part in (pairs.rows, pairs.columns))
        unknown = None if pairs.unknown is None else cls.of(pairs.unknown)
        return cls(rows, columns, jnp.asarray(pairs.values), unknown, pairs.n_rows, pairs.tally)


class JaxKernels(Kernels):
    xp = jnp
    special = jax.scipy.special
    traces = True

    def sum_by_group(self, pairs: Pairs, weights: Array, group: Array, n_groups: int) -> Array:
        return jnp.zeros((pairs.n_rows, n_groups), self.dtype).at[pairs.rows, group].add(self.cast(weights))

    def sum_groups(self, array: Array, group: Array, n_groups: int, weights: Array = None) -> Array:
        return jax.ops.segment_sum(self.wide(array if weights is None else weights[:, None] * array), group, n_groups)

    def sum_runs(self, array: Array, group: Array) -> Array:
        return jax.ops.segment_sum(array.T, group, group[-1] + 1, indices_are_sorted=True).T

    def each_row(self, work: Callable[[Any], Any], rows: Any, width: int) -> Any:
        return jax.lax.map(work, rows, batch_size=max(_BLOCK_ENTRIES // width, 1))

    def sum_rows(self, pairs: Pairs, per_pair: Array) -> Array:
        return jax.ops.segment_sum(per_pair, pairs.rows, pairs.n_rows, indices_are_sorted=True)
