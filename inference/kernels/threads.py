"""The threads that kernels run on."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from zipfact.errors import require_whole


class _Pool(ThreadPoolExecutor):
    """Futures cost too much beside the blocks of a kernel, so `map` makes one a thread, and the caller works too."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._others = threads - 1

    def map(self, work: Callable[..., Any], *arguments: Iterable[Any], **_: Any) -> Iterator[Any]:  # type: ignore[override]
        calls = list(zip(*arguments, strict=True))
        places, results = iter(range(len(calls))), [None] * len(calls)

        def drain() -> None:
            for place in places:
                results[place] = work(*calls[place])

        others = [self.submit(drain) for _ in range(min(self._others, len(calls) - 1))]
        try:
            drain()
        finally:
            deque(places, maxlen=0)  # after an error or Ctrl-C, nothing more is begun
        for other in others:
            other.cancel() or other.result()
        return iter(results)


def thread_count(threads: int | None) -> int:
    """The number asked for, by default one per core."""
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    require_whole("threads", threads, most=1024)
    return threads


@contextmanager
def thread_pool(threads: int | None) -> Iterator[Executor | None]:
    """A pool, or None for a single thread. Each thread multiplies its own block, so BLAS must not start more."""
    threads = thread_count(threads)
    with _blas().limit(limits=1), _Pool(threads) if threads > 1 else nullcontext() as pool:
        yield pool


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
