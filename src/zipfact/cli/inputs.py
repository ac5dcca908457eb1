"""The files that a command reads: opening them, saying what was taken from them, and keeping outputs off them."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zipfact as zf
from zipfact.cli.options import Opening, Rows, given
from zipfact.writing import require_writable, stay_as_private_as

if TYPE_CHECKING:
    from zipfact.counts.columns import Table

LOG = logging.getLogger("zipfact.read")


class ReadingLog(logging.Handler):
    """Gathers what the reader took from each file, and prints it as one line when flushed."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, str] = {}
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        source, about = map(str, record.args or ())
        self.files[source] = max(self.files.get(source, ""), about, key=len)  # a file may be taken twice

    def flush(self) -> None:
        if new := [source for source in self.files if source not in self.said]:
            from zipfact.counts.ids import printable

            line = " and ".join(f"{source} ({self.files[source]})" for source in new)
            print(printable(f"Read {line}."), file=sys.stderr)
            self.said.update(new)


def say_what_was_read() -> None:
    """For a command to call before its long work. Any other says it at its end."""
    for handler in LOG.handlers:
        handler.flush()


def opened(path: Path, options: Opening, *names: Any) -> "Table":
    """A table for the library to take, opened as the flags say. `names` are columns that it may have."""
    from zipfact.counts.sources import as_table

    return as_table(path, names=names, encoding=options.encoding, drop_missing_ids=options.drop_missing_ids)


def opened_data(path: Path, options: Rows, *names: Any) -> "Table":
    """DATA, for a command that looks at it more than once. A pipe can be read only once."""
    from zipfact.counts.sources import as_table

    hints = {name: getattr(options, name) for name in ("header", "wide", "encoding", "drop_missing_ids")}
    asked = options.user_column, options.item_column, options.value, *names
    return as_table(path, names=asked, layer=options.value, **hints)


def read_counts(
    data: Any, options: Rows, like: "zf.Counts | None" = None, client: Any = None, **defaults: Any
) -> "zf.Counts":
    """With `like`, of the same kind as those counts, and from the same columns where the table has them."""
    from zipfact.counts.shards import read_for
    from zipfact.counts.table import read_like

    keywords = given(options, **defaults)
    if like is not None:
        return read_like(data, like, **keywords)
    return zf.read(data, **keywords) if client is None else read_for(client, data, **keywords)


def load_fit(path: Path, *outputs: Path | None) -> "zf.Fit":
    """A fit holds its table, so what the command writes from now on is no more open to others than the fit is."""
    fitted = zf.load(path)
    stay_as_private_as(path)
    if (shards := getattr(fitted.counts.matrix, "files", None)) is not None:
        for output in outputs:
            require_output(output, *{Path(shards.folder, piece.file) for piece in shards.pieces})
    return fitted


def require_output(output: Path | None, *inputs: Path | None) -> None:
    """Check the destination before the work is done. It may be no input, nor lie in one, by any link."""
    if output is None:
        return
    from zipfact.counts.formats.market import lists_beside

    require_writable(output)
    folders = {*output.resolve().parents, *(output.parent.resolve() / output.name).parents}
    for source in filter(None, inputs):
        if source.resolve() in folders:
            raise zf.InputError(f"{output} lies inside the input {source}, and would be read with it. Write elsewhere.")
        parts = [source, *(source.rglob("*") if source.is_dir() else lists_beside(source).values())]
        if output.exists() and any(part.exists() and part.samefile(output) for part in parts):
            raise zf.InputError(f"{output} is also an input, and would be lost. Choose another name.")
