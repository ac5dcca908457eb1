"""Writes that leave no partial file."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from zipfact.errors import InputError

FilePath = str | os.PathLike[str]


def require_writable(path: FilePath) -> None:
    """Refuse a hopeless destination before the work that would be saved there is done."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            what = "a folder" if target.is_dir() else "not a plain file"
            raise InputError(f"Cannot write {path}: it is {what}. Give a file name.")
        # Only trying tells: os.access says yes to root on any disk.
        tempfile.TemporaryFile(dir=target.resolve().parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another name, or a folder that is not missing or read-only."
        ) from None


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
