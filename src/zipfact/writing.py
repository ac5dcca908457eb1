"""Writes that leave no partial file, expose nothing, and do not race each other."""

import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from zipfact.errors import InputError

FilePath = str | os.PathLike[str]

_ALLOWED_MODE = ContextVar("allowed_mode", default=0o777)


def stay_as_private_as(path: Path) -> None:
    """From now on in this context, close what is written to the group and to others if they cannot read `path`."""
    mode = path.stat().st_mode if path.is_file() else 0o777
    closed = (0 if mode & stat.S_IRGRP else stat.S_IRWXG) | (0 if mode & stat.S_IROTH else stat.S_IRWXO)
    _ALLOWED_MODE.set(_ALLOWED_MODE.get() & ~closed)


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
    """Write beside the target and rename at the end, so a failure leaves any earlier file whole. Its mode stays."""
    require_writable(path)
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        earlier = target.stat() if target.exists() else None
        # Whoever opens a file may go on reading it, so it starts closed to all who might not have the target.
        mode = (0o600 & earlier.st_mode if earlier else 0o666) & _ALLOWED_MODE.get()
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if earlier and os.name == "posix":
                _take_over(stream.fileno(), earlier)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Free some space or choose another place.") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def sole_writer(path: FilePath, wait: float = 0) -> Iterator[None]:
    """Hold a lock from reading a file to replacing it. A second writer waits so many seconds, and is then refused."""
    from filelock import FileLock, Timeout

    target = Path(path).resolve()
    lock = target.with_name(f".{target.name}.lock")
    try:
        held = FileLock(lock).acquire(timeout=wait)
    except Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it to end, or choose another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror} for {lock}. Choose another name.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, where filelock removes it
                lock.unlink()  # while it is held, which is safe: filelock lets go of a file that has no name


def _take_over(file: int, earlier: os.stat_result) -> None:
    """Give a new file the owner, group and mode of the one that it replaces, as far as this user may."""
    for owner, group in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
        with suppress(OSError):
            os.fchown(file, owner, group)
    other_group = 0 if os.fstat(file).st_gid == earlier.st_gid else stat.S_IRWXG
    with suppress(OSError):  # some disks have no modes
        os.fchmod(file, earlier.st_mode & _ALLOWED_MODE.get() & ~other_group)
