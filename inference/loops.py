"""The loops that scores are worked out with: compiled, or in NumPy for a request that is over before Numba would load.

The two agree to rounding.
"""

from pkgutil import resolve_name
from typing import Any, cast

import numpy as np
from scipy import sparse

from zipfact.models.core.namespace import Array

_FEW_ROWS = 32
_SOLVED = 1e-10  # the squared residual, as a share of the squared right side
_MODULES = {
    "dots": "single_rows",
    "solve_rows": "ridge_rows",
    **dict.fromkeys(("transitions", "pairs", "path"), "markov"),
    **dict.fromkeys(("dense_product", "products_at"), "sparse_products"),
    **dict.fromkeys(("weigh", "weigh_by_match", "weigh_by_presence", "offer", "sort_heaps"), "selection"),
}


class Loops:
    """Each does what the kernel of its name does, whose docstring has the shapes."""

    @staticmethod
    def dots(own: Array, other: Array) -> Array:
        return np.einsum("ik,k->i", other, own)[None]

    @staticmethod
    def weigh(scores: Array, weights: Array, group: Array) -> None:
        scores *= weights.take(group, axis=1)

    @staticmethod
    def weigh_by_match(scores: Array, row_key: Array, column_key: Array, same: Array, different: Array) -> None:
        scores *= np.where(row_key[:, None] == column_key, same, different)

    @staticmethod
    def weigh_by_presence(scores: Array, offset: float, rates: Array) -> None:
        scores += offset
        scores *= -np.expm1(-rates)

    @staticmethod
    def dense_product(left: sparse.csr_array, right: sparse.csr_array, width: int = 0) -> Array:
        shared = min(left.shape[1], right.shape[0])
        product = narrow(left[:, :shared]) @ narrow(right[:shared] if shared < right.shape[0] else right)
        return np.pad(product.toarray(), ((0, 0), (0, max(width - right.shape[1], 0))))

    @staticmethod
    def solve_rows(
        starts: Array, columns: Array, weights: Array, other: Array, confidence: Array, steps: int, own: Array
    ) -> None:
        for x, pairs in zip(own, map(slice, starts[:-1], starts[1:]), strict=True):
            vectors, more = other[columns[pairs]], (confidence - 1) * weights[pairs]
            right = confidence * weights[pairs] @ vectors
            direction = residual = right - x - (vectors @ x * more) @ vectors
            for _ in range(steps):
                if (length := residual @ residual) <= max(_SOLVED * (right @ right), 1e-20):
                    break
                image = direction + (vectors @ direction * more) @ vectors
                x += (stride := length / (direction @ image)) * direction
                residual = residual - stride * image
                direction = residual + (residual @ residual) / length * direction


class _Kernels:
    """The compiled loops, each imported when it is first called for."""

    def __getattr__(self, name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(name)
        setattr(self, name, loop := resolve_name(f"zipfact.inference.kernels.{_MODULES[name]}:{name}"))
        return loop


KERNELS: Any = _Kernels()
COMPILED = cast(Loops, KERNELS)


def loops_for(n_rows: int) -> Loops:
    """For one request of so many lists."""
    return Loops() if n_rows <= _FEW_ROWS else COMPILED


def narrow(table: sparse.sparray) -> sparse.csr_array:
    """In the types that the compiled loops take without a copy."""
    table = table.tocsr()
    indices, starts = (part.astype(np.int32, copy=False) for part in (table.indices, table.indptr))
    return sparse.csr_array((table.data.astype(np.float32, copy=False), indices, starts), table.shape)
