"""How the loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Reordering sums lets loops vectorise. The flags that assume away NaN and infinity stay off, so a fit can see them.
# Serial loops that release the GIL, run from a thread pool, survive a fork; numba's own `parallel` does not.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def compiled(function: Loop) -> Loop:
    """Compile on first use and keep on disk. The copy goes stale only when the function's own file changes.

    Numba keeps it in NUMBA_CACHE_DIR, beside the source or in the user's cache folder, whichever it can write first.
    """
    try:
        return cast(Loop, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # it can write to none, so each process compiles anew
        return cast(Loop, numba.njit(**_OPTIONS)(function))


def inlined(function: Loop) -> Loop:
    """A helper of compiled loops. A change to it does not refresh the cached loops of other files."""
    return cast(Loop, numba.njit(forceinline=True, **_OPTIONS)(function))
