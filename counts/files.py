"""Files in and out: delimited text as a grid of cells, and writes that leave no partial file."""

import csv
import gzip
import io
import os
import secrets
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
import pandas as pd

from zipfact.counts.errors import InputError

FilePath = str | os.PathLike[str]

# On a tie the earlier wins: a comma may be a decimal mark, and a bar may join tags.
_SEPARATORS = ("\t", ";", ",", "|")
_SAMPLE_CHARACTERS = 60_000


def read_cells(path: FilePath) -> tuple[pd.DataFrame, str]:
    """Every non-empty row of a delimited file as stripped text, indexed by row number, and the separator."""
    text = _read_text(Path(path))
    sample = text[:_SAMPLE_CHARACTERS]
    widths = {separator: _row_widths(sample, separator) for separator in _SEPARATORS}
    separator = max(_SEPARATORS, key=lambda mark: max((n for w, n in widths[mark].items() if w > 1), default=0))
    try:
        cells = pd.read_csv(
            io.StringIO(text, newline=None),
            sep=separator,
            names=range(max(widths[separator], default=0) or 1),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise InputError(f"{path} is not a regular table ({cause}). Check its separators and quotes there.") from None
    cells = cells.map(str.strip).astype(object)
    cells.index += 1
    cells = cells[(cells != "").any(axis="columns")]
    if cells.empty:
        raise InputError(f"{path} is empty. It should hold a table with one row per line.")
    return cells, separator


def _row_widths(sample: str, separator: str) -> Counter[int]:
    rows = csv.reader(io.StringIO(sample, newline=None), delimiter=separator, skipinitialspace=True)
    return Counter(len(row) for row in rows)


def _read_text(path: Path) -> str:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Compress or copy it again.") from None
    except OSError as error:
        raise unreadable(path, error) from None
    readings = charset_normalizer.from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    # Bytes are hardly ever valid UTF-8 by chance, however much likelier another reading's letters look.
    decoded = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    text = "\0" if decoded is None else str(decoded)
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as CSV or TSV, with a name ending in .gz if it is gzipped.")
    return text


def unreadable(path: FilePath, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path.")


def require_writable(path: FilePath) -> None:
    """Refuse a hopeless destination before the work that would be saved there is done."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is missing or read-only. Choose another.")


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Write beside the target and rename at the end, so a failure leaves any earlier file whole."""
    require_writable(path)
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Free some space or choose another place.") from None
    finally:
        partial.unlink(missing_ok=True)
