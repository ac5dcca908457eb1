"""How the loops are compiled, and kept on disk."""

import hashlib
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import overload, register_jitable

from zipfact.errors import InputError
from zipfact.writing import atomic_write

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Reordering sums lets loops vectorise. The flags that assume away NaN and infinity stay off, so a fit can see them.
# Serial loops that release the GIL, run from a thread pool, survive a fork; numba's own `parallel` does not.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}, "no_cfunc_wrapper": True}


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


# Loops inline helpers from other files, so all of the kernels' source decides whether a kept loop is fresh.
_SOURCE = _digest(numba.__version__.encode(), *map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))


class _KeptLoops:
    """Stands in for Numba's index of one function's compiled forms, which goes stale and fails on a broken file.

    Each form has a file that is named for the source and the signature, so processes share no index to race over.
    """

    def __init__(self, folder: str, function: str) -> None:
        self._folder, self._function = Path(folder), function

    def _path(self, key: object) -> Path:
        return self._folder / f"{self._function}.{_SOURCE}.{_digest(repr(key).encode())}.nbc"

    def load(self, key: object) -> Any:
        """None, which has the loop compiled and kept anew, if the file is missing or fails its checksum."""
        with suppress(OSError, zlib.error):
            return pickle.loads(zlib.decompress(self._path(key).read_bytes()))
        return None

    def save(self, key: object, loop: object) -> None:
        with suppress(OSError, InputError):  # a full disk only costs the next process some time
            for earlier in self._folder.glob(f"{self._function}.*.nbc"):
                if _SOURCE not in earlier.name:
                    earlier.unlink(missing_ok=True)
            with atomic_write(self._path(key)) as stream:
                stream.write(zlib.compress(dumps(loop), 1))


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _KeptLoops(self.cache_path, self._impl.filename_base)

    def load_overload(self, signature: object, context: object) -> Any:
        """Numba's own imports all that compiling needs, for a third of a second. Loading needs only the runtime."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)


def compiled(function: Loop) -> Loop:
    """Compile on first use. Numba picks the folder: NUMBA_CACHE_DIR, beside the source, or the user's cache folder."""
    loop = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # it can write to none, so each process compiles anew
        loop._cache = _Cache(function)
    return cast(Loop, loop)


def inlined(function: Loop) -> Loop:
    """A helper of compiled loops. Only they get its compiled form, which spares compiling a wrapper for Python."""
    return cast(Loop, register_jitable(forceinline=True, **_OPTIONS)(function))


def by_precision(in_float32: Callable[[Any], Any], in_float64: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A helper of compiled loops with a form for each precision of its argument. Only the one needed is compiled."""

    def either(x: Any) -> Any:
        return (in_float32 if isinstance(x, np.float32) else in_float64)(x)

    @overload(either, jit_options={"forceinline": True, **_OPTIONS}, strict=False)  # type: ignore[untyped-decorator]
    def _(x: Any) -> Callable[[Any], Any]:
        return in_float32 if x == numba.float32 else in_float64

    return either
