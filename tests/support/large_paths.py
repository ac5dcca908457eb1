"""The code that a large program runs, on a small one."""

from contextlib import contextmanager

import pytest

from zipfact.inference.compiler import contraction
from zipfact.inference.kernels import broadcasts, multiway


@contextmanager
def taking_large_paths():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contraction, "_TINY_SUM", 0)
        patch.setattr(contraction, "BLOCK_ENTRIES", 1)
        patch.setattr(broadcasts, "BLOCK_ENTRIES", 1)
        patch.setattr(multiway, "_LANES_FROM_CELLS", 0)
        yield
