"""What a file may claim of its own size. Each claim is checked before the memory for it is taken."""

from zipfact.errors import InputError

MAX_BYTES = 16_000_000_000
MAX_PAIRS = 2_000_000_000
# Real tables unpack to 3 to 50 times their size, and deflate stops at about 1,000.
MAX_GROWTH = 200
FREE_BYTES = 32_000_000  # so much may be unpacked from a file of any size
# Unfiltered single-cell matrices have up to 7 million empty rows.
MAX_EMPTY = 10_000_000


def require_bytes(source: object, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{source} holds over {MAX_BYTES // 10**9} GB, which is the limit. Keep only the columns that you need, "
            "or save it as Parquet files."
        )


def require_growth(source: object, packed: int, unpacked: int, remedy: str) -> None:
    if unpacked > max(FREE_BYTES, MAX_GROWTH * packed):
        raise InputError(
            f"{source} unpacks to over {MAX_GROWTH} times its size ({unpacked:,} bytes from {packed:,}), which is the "
            f"limit. If it is a real table, {remedy}."
        )
    require_bytes(source, unpacked)


def require_pairs(source: object, pairs: int, room: int) -> None:
    """`room` is the most that a file of this size and form could hold."""
    if pairs > min(room, MAX_PAIRS):
        raise InputError(
            f"{source} claims {pairs:,} entries; the limit for its size is {min(room, MAX_PAIRS):,}. "
            "Check that it is whole, and save it again."
        )


def require_shape(source: object, shape: tuple[int, ...], pairs: int) -> None:
    """Every row and column takes memory for its id, even if it is empty."""
    if len(shape) != 2:
        raise InputError(f"{source} has the shape {shape}. It needs two axes: users and items.")
    if max(shape) > pairs + MAX_EMPTY:
        raise InputError(
            f"{source} claims {shape[0]:,} rows and {shape[1]:,} columns for {pairs:,} entries; the limit is "
            f"{MAX_EMPTY:,} more of either than entries. Correct its shape, or save the entries as a long table."
        )


def require_filled(source: object, rows: int, columns: int, filled: int) -> None:
    """Short rows are padded to the widest. `filled` is at least the number of cells that the file spells out."""
    if rows * columns > MAX_EMPTY + 2 * filled:
        raise InputError(
            f"{source} spans {rows:,} rows and {columns:,} columns, but is nearly empty; the limit is {MAX_EMPTY:,} "
            "empty cells. Delete its stray rows and columns."
        )
