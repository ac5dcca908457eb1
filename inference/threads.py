"""The threads that kernels run on."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

from zipfact.counts.errors import require_whole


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
    with _blas().limit(limits=1), ThreadPoolExecutor(threads) if threads > 1 else nullcontext() as pool:
        yield pool


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
