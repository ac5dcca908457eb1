"""Runs of rows of a dense array, for threads to share. They never depend on the thread count."""

from zipfact.models.core.namespace import Array

BLOCK_ENTRIES = 65_536


def row_blocks(array: Array, entries: int = BLOCK_ENTRIES) -> list[tuple[slice]]:
    return blocks_of_rows(len(array), array.size // max(len(array), 1), entries)


def long_blocks(array: Array) -> list[tuple[slice]]:
    """For work that makes no arrays along the way, so that threads seldom wait for the GIL."""
    return row_blocks(array, min(max(array.size // 2 + 1, 2 * BLOCK_ENTRIES), 4 * BLOCK_ENTRIES))


def light_blocks(array: Array) -> list[tuple[slice]]:
    """For one sum an entry, where a shorter block would be done before another thread is awake."""
    return row_blocks(array, 6 * BLOCK_ENTRIES)


def blocks_of_rows(n_rows: int, width: int, entries: int = BLOCK_ENTRIES) -> list[tuple[slice]]:
    """Of equal length, and one or an even number of them, since on a small table an odd one leaves a thread idle."""
    n_blocks = 1 if n_rows * width <= entries else 2 * -(-n_rows * width // (2 * entries))
    step = max(1, -(-n_rows // n_blocks))
    return [(slice(first, first + step),) for first in range(0, max(n_rows, 1), step)]
