"""The bytes of a file that is to be read."""

import gzip
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zipfact.counts.limits import require_bytes, require_growth
from zipfact.errors import InputError
from zipfact.writing import FilePath as FilePath

_CHUNK_BYTES = 1 << 20


def read_bytes(path: FilePath) -> bytes:
    """What a file holds, unpacked if it is gzipped, whatever its name."""
    try:
        require_bytes(path, Path(path).stat().st_size)
        raw = Path(path).read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    if not raw.startswith(b"\x1f\x8b"):
        return raw
    packed, unpacked = io.BytesIO(raw), io.BytesIO()
    with parsing(path, "gzip"), gzip.GzipFile(fileobj=packed) as stream:
        while unpacked.write(stream.read(_CHUNK_BYTES)):
            require_growth(path, packed.tell(), unpacked.tell(), "unpack it with gunzip first")
    return unpacked.getvalue()


def zip_members(raw: bytes, path: FilePath) -> list[str]:
    """The names in a zip archive, which xlsx and npz files are, once its size is found to be within the limits."""
    if not zipfile.is_zipfile(io.BytesIO(raw)):
        raise InputError(f"{path} is not text, nor a whole xlsx or npz file. Save or copy it again.")
    with parsing(path, "zip"), zipfile.ZipFile(io.BytesIO(raw)) as archive:
        # zipfile never reads past a member's stated size.
        size = sum(member.file_size for member in archive.infolist())
        require_growth(path, len(raw), size, "save it as CSV or without compression")
        return archive.namelist()


@contextmanager
def parsing(path: FilePath, form: str) -> Iterator[None]:
    """Turn whatever a format's library raises on damaged bytes into a message that names the file."""
    try:
        yield
    except (InputError, MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(f"{path} is not a whole {form} file ({cause!r}). Save or copy it again.") from error


def unreadable(path: FilePath, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror}. Check the path.")
