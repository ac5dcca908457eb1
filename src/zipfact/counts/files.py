"""A file that is to be read: its bytes, its text, and what the caller said about it."""

import gzip
import io
import re
import zipfile
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from zipfact.counts.limits import require_bytes, require_growth
from zipfact.errors import InputError, listing
from zipfact.writing import FilePath as FilePath

_CHUNK_BYTES = 1 << 20
# Almost any bytes decode as Windows-1252. Text in another encoding then shows rare signs, accents after Â or Ã, or runs
# of accented letters, none of which Western words have.
_ACCENT = "[¡-ª¬-º¼-ÿ]"
_NOT_WESTERN = re.compile(
    r"[^\0-\x7f\xa0¡£§©ª«®°²´µ·º»½¿À-ÏÑ-Üß-ïñ-üŒœ€‘’“”„–—…•™]|[ÂÃ][^\0-\x7f]|[ÄÅâ][^\0-\x7fÀ-ü]"
    rf"|({_ACCENT})(?!\1){_ACCENT}(?:{_ACCENT}|(?<![A-Za-z]..)(?![A-Za-z]))"
)


@dataclass
class File:
    """What a format's reader is given. The fields after `path` are the options of `as_table`."""

    path: FilePath
    names: Iterable[Hashable | None] = ()
    header: bool | None = None
    wide: bool | None = None
    layer: Hashable | None = None
    encoding: str | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def raw(self) -> bytes:
        """Unpacked if it is gzipped, whatever its name."""
        try:
            require_bytes(self.path, Path(self.path).stat().st_size)
            raw = Path(self.path).read_bytes()
        except OSError as error:
            raise unreadable(self.path, error) from None
        if not raw.startswith(b"\x1f\x8b"):
            return raw
        packed, unpacked = io.BytesIO(raw), io.BytesIO()
        with parsing(self.path, "gzip"), gzip.GzipFile(fileobj=packed) as stream:
            while unpacked.write(stream.read(_CHUNK_BYTES)):
                require_growth(self.path, packed.tell(), unpacked.tell(), "unpack it with gunzip first")
        return unpacked.getvalue()

    @cached_property
    def members(self) -> list[str]:
        """The names in it, if it is a zip archive as xlsx and npz files are."""
        if not self.raw.startswith(b"PK\x03\x04"):
            return []
        with parsing(self.path, "zip, xlsx or npz"), zipfile.ZipFile(io.BytesIO(self.raw)) as archive:
            size = sum(member.file_size for member in archive.infolist())  # zipfile never reads past a stated size
            require_growth(self.path, len(self.raw), size, "save it as CSV or without compression")
            return archive.namelist()

    @cached_property
    def text(self) -> str:
        """With \\n for every line end. Unicode stays Unicode, so that one `encoding` serves all files of a command."""
        from charset_normalizer import from_bytes

        if self.members:
            raise InputError(f"{self.path} is an archive of {listing(self.members, most=3)}, not a table. Unpack it.")
        known = ["utf_8", "utf_16", "cp1252"]
        readings = from_bytes(self.raw, cp_isolation=known, threshold=1.0, preemptive_behaviour=False)
        # Bytes are hardly ever valid UTF-8 by chance, however much likelier another reading's letters look.
        best = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
        is_unicode = best is not None and best.encoding != "cp1252" and not self.raw.isascii()
        encoding = self.encoding if self.encoding and not is_unicode else best.encoding if best else "utf-8"
        remedy = "Name its encoding with --encoding, such as cp1252, cp1251 or gbk (encoding= in Python)"
        try:
            text = self.raw.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise InputError(f"{self.path} is not text in {encoding} ({error}). {remedy}.") from None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            raise InputError(f"{self.path} is not text, nor a known form of table. {remedy}, or save it as CSV.")
        if encoding == "cp1252" and not self.encoding and (odd := _NOT_WESTERN.search(text)):
            line = text.count("\n", 0, odd.start()) + 1
            raise InputError(f"{self.path} is not UTF-8, and line {line} is not like Windows-1252. {remedy}.")
        self.notes = () if encoding.lower().startswith("utf") else (f"encoding {encoding}",)
        return text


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
