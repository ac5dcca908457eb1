"""Pairs that stay in Parquet files: reading them a piece at a time, and finding some users' pairs again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.blocks import RowsElsewhere, Sums
from zipfact.counts.cells import read_ids, read_values
from zipfact.counts.columns import Table
from zipfact.counts.formats.parquet import read_parquet, require_columns, stored_table
from zipfact.counts.roles import identified, time_columns
from zipfact.counts.table import Kind, Positions, Repeats, assemble
from zipfact.counts.times import read_times
from zipfact.errors import InputError

# Fold-in, a report and the like read the pairs back into one process, but no more than this many.
MAX_PAIRS_READ_BACK = 100_000_000


class Piece(NamedTuple):
    """A run of the row groups of one file."""

    file: str  # within the folder
    groups: list[int]
    first_row: int
    n_rows: int

    def table(self, folder: str) -> Table:
        path = Path(folder, self.file)
        if not path.is_file():
            raise InputError(f"There is no file {path}. Every worker must see the files under the same path.")
        table = stored_table(read_parquet(path, folder, groups=self.groups), str(path), self.first_row + 1)
        if len(table.frame) != self.n_rows:
            raise InputError(f"{path} has changed since it was first read. Read it again.")
        return table


class Triples(NamedTuple):
    """Rows of a long table, with positions for their ids. Each field has shape (n_rows,)."""

    rows: Positions
    columns: Positions
    values: NDArray[np.float64]
    times: NDArray[Any]  # single bytes of 0, unless they decide among repeated ratings

    @classmethod
    def joined(cls, parts: Iterable["Triples"]) -> "Triples":
        none = cls(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0), np.empty(0, np.int8))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))

    def where(self, chosen: NDArray[Any]) -> "Triples":
        return Triples(*(field[chosen] for field in self))


@dataclass(frozen=True)
class Files:
    """Where a long table lies, and how it is read."""

    folder: str
    pieces: Sequence[Piece]
    columns: Sequence[str]
    roles: Mapping[str, str]
    kind: Kind
    repeats: Repeats
    by_time: bool = False  # whether that, and not the order of the rows, decides among repeated ratings
    drop_missing_ids: bool = False

    def tables(self, numbers: Iterable[int]) -> Iterator[Table]:
        for piece in (self.pieces[number] for number in numbers):
            table = replace(piece.table(self.folder), drop_missing_ids=self.drop_missing_ids)
            require_columns(table.source, [*map(str, table.frame.columns)], self.columns)
            yield identified(table, self.roles["user"], self.roles["item"])

    def triples(self, numbers: Iterable[int], users: pd.Index, items: pd.Index) -> Triples:
        """What these pieces hold for these users."""
        parts = []
        for table in self.tables(numbers):
            user_codes, user_ids = read_ids(table, self.roles["user"], "user")
            item_codes, item_ids = read_ids(table, self.roles["item"], "item")
            rows, columns = users.get_indexer(user_ids).astype(np.int32), items.get_indexer(item_ids).astype(np.int32)
            if (columns < 0).any():
                raise InputError(f"{table.source} has changed since it was first read. Read it again.")
            times: NDArray[Any] = np.zeros(len(user_codes), np.int8)
            if self.by_time:
                times = read_times(table, time_columns(table, self.roles)[0])
            part = Triples(rows[user_codes], columns[item_codes], read_values(table, self.roles), times)
            parts.append(part.where(part.rows >= 0))
        return Triples.joined(parts)

    def matrix(self, triples: Triples, users: pd.Index, items: pd.Index) -> sparse.csr_array:
        order = triples.times if self.by_time else None
        return assemble(*triples[:3], users, items, self.kind, self.repeats, order).matrix


class FileRows(RowsElsewhere):
    """The matrix of a fit to shards. `matrix[rows]` reads those users' pairs, and any other use reads all of them.

    Attributes:
        spans: shape (n_users, 2): the first piece that has the user, and one after the last.
    """

    def __init__(self, files: Files, users: pd.Index, items: pd.Index, spans: Positions, sums: Sums) -> None:
        super().__init__(sums)
        self.files, self.users, self.items, self.spans = files, users, items, spans
        self._whole: sparse.csr_array | None = None

    def __getitem__(self, rows: Any) -> sparse.csr_array:
        if self._whole is not None or isinstance(rows, tuple) or np.isscalar(rows):
            return self.tocsr()[rows]
        distinct, order = np.unique(np.arange(self.shape[0])[rows], return_inverse=True)
        return self._read(distinct)[order]

    def tocsr(self) -> sparse.csr_array:
        if self._whole is None:
            self._whole = self._read(np.arange(self.shape[0]))
        return self._whole

    def _read(self, rows: Positions) -> sparse.csr_array:
        degrees = self.sums.degrees[rows]
        if not degrees.any():
            return sparse.csr_array((len(rows), self.shape[1]))
        if degrees.sum() > MAX_PAIRS_READ_BACK:
            raise InputError(
                f"This would read {degrees.sum():,} pairs from {self.files.folder} into one process; the limit is "
                f"{MAX_PAIRS_READ_BACK:,}. Ask for fewer users at a time, or fit again on the cluster with this fit "
                "as the start (--init)."
            )
        opened, closed = (np.bincount(ends, minlength=len(self.files.pieces) + 1) for ends in self.spans[rows].T)
        numbers, users = np.flatnonzero(np.cumsum(opened - closed)).tolist(), self.users[rows]
        try:
            matrix = self.files.matrix(self.files.triples(numbers, users, self.items), users, self.items)
        except InputError as error:
            raise self._lost() from error
        if not np.array_equal(Sums.of(matrix).checksums, self.sums.checksums[rows]):
            raise self._lost()
        return matrix

    def _lost(self) -> InputError:
        return InputError(
            f"This fit left its counts in {self.files.folder}, where they are now missing or changed, so it cannot "
            "tell what its users have seen. Put the files back there. Lists can also be made without them, by "
            "--include-seen with the seen pairs as --block (include_seen= and block= in Python)."
        )

    def packed(self, arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
        """For a saved fit: this adds to `arrays` and returns the rest."""
        own = {"degrees": self.sums.degrees, "checksums": self.sums.checksums, "spans": self.spans}
        arrays.update({f"files/{name}": array for name, array in own.items()})
        return {**asdict(self.files), "total": self.sums.total, "extremes": self.sums.extremes}

    @classmethod
    def unpacked(
        cls, plain: Mapping[str, Any], array: Callable[[str], NDArray[Any]], users: pd.Index, items: pd.Index
    ) -> "FileRows":
        """Parts that do not suit each other raise a ValueError, a TypeError or a KeyError."""
        pieces = [Piece(str(file), [*map(int, groups)], int(at), int(n)) for file, groups, at, n in plain["pieces"]]
        roles = {role: str(plain["roles"][role]) for role in ("user", "item", *plain["roles"])}
        rules = plain["kind"], plain["repeats"], bool(plain.get("by_time")), bool(plain.get("drop_missing_ids"))
        files = Files(str(plain["folder"]), pieces, [*map(str, plain["columns"])], roles, *rules)
        degrees, checksums = (array(f"files/{name}").reshape(len(users)) for name in ("degrees", "checksums"))
        spans, (least, greatest) = array("files/spans").reshape(len(users), 2), map(float, plain["extremes"])
        is_in_files = spans.dtype.kind == "i" and spans.min() >= 0 and spans.max() <= len(pieces)
        if not (is_in_files and {*roles.values()} <= {*files.columns}):
            raise ValueError("the spans or the roles do not suit the files")
        return cls(
            files, users, items, spans, Sums(degrees, checksums, len(items), float(plain["total"]), (least, greatest))
        )
