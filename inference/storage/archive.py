"""A zip archive of one JSON manifest and NumPy arrays of plain numbers. Reading one trusts nothing that it says."""

import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from zipfact.counts.files import unreadable
from zipfact.counts.limits import FREE_BYTES, MAX_GROWTH
from zipfact.errors import InputError
from zipfact.writing import FilePath, atomic_write

Arrays = dict[str, NDArray[Any]]
Manifest = dict[str, Any]
File = FilePath | BinaryIO

_MANIFEST = "zipfact.json"
# What zipfile, json and NumPy raise on bytes that are not what they should be.
_UNPARSED = (zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, EOFError, OSError, RuntimeError)
# What our own code raises on values of the wrong kind.
_UNSUITED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def _most_unpacked(packed_bytes: int) -> int:
    """Only the manifest is compressed, so a file that unpacks to more than this was made to exhaust the memory."""
    return max(FREE_BYTES, MAX_GROWTH * packed_bytes)


def as_json(manifest: object) -> bytes:
    def plain(value: object) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise unsavable(value)

    return json.dumps(manifest, default=plain).encode()


def unsavable(value: object) -> InputError:
    return InputError(f"Cannot save the {type(value).__name__} {value!r}. Ids and attributes must be text or numbers.")


def write_archive(path: File, manifest: Manifest, arrays: Arrays) -> None:
    text, array_bytes = as_json(manifest), sum(array.nbytes for array in arrays.values())
    may_shrink = len(text) + array_bytes <= _most_unpacked(array_bytes)
    target = atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(_binary(path))
    with target as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_MANIFEST, text, zipfile.ZIP_DEFLATED if may_shrink else zipfile.ZIP_STORED, compresslevel=1)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


class Archive:
    """An open file. Arrays are read when they are asked for, each against its checksum."""

    def __init__(self, members: zipfile.ZipFile, packed_bytes: int) -> None:
        entries = members.infolist()
        require(sum(entry.file_size for entry in entries) <= _most_unpacked(packed_bytes))
        # zipfile's other codecs unpack without bound, whatever size is asked for.
        require(all(entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries))
        self._members = members
        self.implied: Arrays = {}  # worked out from the members, and read as if they were among them
        with members.open(_MANIFEST) as member:
            self.manifest: Manifest = json.loads(member.read(members.getinfo(_MANIFEST).file_size))

    def array(self, name: str) -> NDArray[Any]:
        if name in self.implied:
            return self.implied[name]
        entry = self._members.getinfo(f"{name}.npy")
        with self._members.open(entry) as member:
            require(npy.read_magic(member) == (1, 0))
            shape, _, dtype = npy.read_array_header_1_0(member)
            require(dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize in (4, 8)))
            # NumPy takes the memory that the header claims before it reads.
            require(member.tell() + math.prod(shape) * dtype.itemsize == entry.file_size)
            member.seek(0)
            array: NDArray[Any] = npy.read_array(member, allow_pickle=False)
        return array.astype(dtype.newbyteorder("="), copy=False)


@contextmanager
def opened(path: File) -> Iterator[Archive]:
    """Whatever goes wrong in making sense of the file becomes an InputError that names it."""
    try:
        stream = Path(path).open("rb") if isinstance(path, str | os.PathLike) else io.BytesIO(_binary(path).read())  # noqa: SIM115
    except OSError as error:
        raise unreadable(name_of(path), error) from None
    try:
        with stream, zipfile.ZipFile(stream) as members:
            yield Archive(members, stream.seek(0, os.SEEK_END))
    except InputError:
        raise
    except _UNPARSED + _UNSUITED as error:
        raise damaged(path) from error


def _binary(stream: BinaryIO) -> BinaryIO:
    if isinstance(stream, io.TextIOBase) or not (hasattr(stream, "read") or hasattr(stream, "write")):
        raise InputError(f"Give a path, or a file that is open in binary mode, not {type(stream).__name__}.")
    return stream


def name_of(path: File) -> str:
    return str(path if isinstance(path, str | os.PathLike) else getattr(path, "name", "The file"))


def damaged(path: File) -> InputError:
    return InputError(f"{name_of(path)} is damaged, or is not a zipfact model file. Restore it, or fit again.")


def require(is_sound: object) -> None:
    """For use within `opened`."""
    if not is_sound:
        raise ValueError("the file's parts do not suit each other")


def require_version(path: FilePath, found: object, newest: int) -> None:
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        raise damaged(path)
    if found > newest:
        raise InputError(f"{path} was saved by a newer zipfact (format {found}). Upgrade.")
