"""Memory for large arrays that each sweep makes anew."""

import math
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zipfact.inference.kernels.lanes import CACHE_LINE_BYTES
from zipfact.models.core.namespace import Array

# From about this size the allocator may hand freed memory back to the system, which must clear it for its next use.
_MIN_BYTES = 1 << 16
_MAX_SIZES = 32  # a sweep asks for fewer, but each minibatch has sizes of its own


class Recycler:
    """Hands out an array's memory again once nothing refers to the array or to any view of it."""

    def __init__(self) -> None:
        self._spares: defaultdict[int, list[Array]] = defaultdict(list)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no spares."""
        return Recycler, ()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _MIN_BYTES:
            return np.empty(shape, dtype)
        if len(self._spares) > _MAX_SIZES:
            self._spares.clear()
        try:
            memory = self._spares[size].pop()
        except IndexError:
            memory = _aligned(size)
        # NumPy bases a view on the last array in the chain of bases, which the memoryview makes this one.
        lent = np.frombuffer(memory.data, dtype)
        weakref.finalize(lent, _give_back, weakref.ref(self), memory)
        return lent.reshape(shape)


def _aligned(size: int) -> Array:
    """Bytes that begin with a cache line, so that fewer rows straddle two."""
    memory = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:size]


def _give_back(lender: "weakref.ref[Recycler]", memory: Array) -> None:
    """The reference is weak so that a fit's own arrays do not keep the spares alive."""
    if (recycler := lender()) is not None:
        recycler._spares[len(memory)].append(memory)
