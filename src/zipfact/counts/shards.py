"""Parquet files read by a cluster's workers: once for the ids, and once to bring each user's pairs to one worker."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts import blocks
from zipfact.counts import table as reading
from zipfact.counts.attributes import item_attributes
from zipfact.counts.blocks import Client, WorkerRows, explained, sent, submitted
from zipfact.counts.cells import read_ids, read_values
from zipfact.counts.columns import ATTRIBUTES, Table
from zipfact.counts.files import FilePath, parsing
from zipfact.counts.formats.market import ten_x_matrix
from zipfact.counts.formats.parquet import parquet_files
from zipfact.counts.ids import in_order
from zipfact.counts.roles import NO_VALUE, long_table_roles
from zipfact.counts.stored import FileRows, Files, Piece, Triples
from zipfact.counts.table import Counts, Kind, Positions, Repeats, Source
from zipfact.counts.wide import as_long
from zipfact.errors import InputError

_ROWS_A_PIECE = 1_000_000
_ROWS_A_TASK = 4_000_000
_OF_PIECES = {"rows": "sum", "first": "min", "after": "max"}


class _Survey(NamedTuple):
    users: pd.DataFrame  # by id: how many rows, the first piece that has any, and one after the last
    items: pd.DataFrame  # the distinct rows of item ids with their attributes


def read_shards(
    path: FilePath,
    *,
    client: Client,
    items: Source | None = None,
    tags: Source | None = None,
    users: Source | None = None,
    friends: Source | None = None,
    kind: Kind | None = None,
    user_column: Hashable | None = None,
    item_column: Hashable | None = None,
    value: Hashable | None = None,
    repeats: Repeats = "error",
    encoding: str | None = None,
    drop_missing_ids: bool = False,
) -> Counts:
    """Have a Dask cluster's workers read a long table from Parquet, for `fit` with the same client.

    The result is what `read` would give, except that its pairs stay on the workers: this process gets only the ids
    and the attributes. The options are those of `read`.

    Args:
        path: a Parquet file or a folder of them, which every worker sees under the same path. The rows may be
            partitioned in any way.
        client: a `distributed.Client`.
    """
    blocks.require_client(client)
    if not (found := parquet_files(path)):
        raise InputError(f"{path} is neither a Parquet file nor a folder of them. Read it with zipfact.read.")
    folder = Path(path).absolute() if Path(path).is_dir() else Path(path).absolute().parent
    pieces = [piece for file in found for piece in _pieces(folder, file.absolute())]
    if not pieces:
        raise InputError(f"There are no rows in {path}. It needs one row for each user and item pair.")
    given = {"user": user_column, "item": item_column, "value": value}
    with explained():
        n_workers = len(blocks.ready_workers(client))
        files = submitted(client, _described, str(folder), pieces, kind, repeats, given).result()
        shared = sent(client, files := replace(files, drop_missing_ids=drop_missing_ids))
        surveys = [submitted(client, _surveyed, shared, numbers) for numbers in _batches(files, n_workers)]
        survey = submitted(client, _merged, *blocks.reduced(client, _merged, surveys)).result()

    ids = in_order(survey.users.index), in_order(survey.items["item"])
    empty = reading.assemble(*Triples.joined([])[:3], *ids, files.kind, repeats)
    taken = {**({} if value is None else {"value": NO_VALUE}), **files.roles}
    empty = replace(empty, columns=taken, opened_with={"encoding": encoding, "drop_missing_ids": drop_missing_ids})
    inline = Table(survey.items, str(path)), {name: name for name in survey.items}
    counts = reading.with_attributes(empty, items, tags, users, friends, inline=inline)
    found_rows = survey.users.reindex(counts.users, fill_value=0)
    spans = found_rows[["first", "after"]].to_numpy(np.int32)
    rows = _regrouped(client, files, counts.users, counts.items, found_rows["rows"].to_numpy())
    rows.source = FileRows(files, counts.users, counts.items, spans, rows.sums)
    lacking = sum(piece.n_rows for piece in pieces) - found_rows["rows"].sum()
    notes = (f"left out {lacking:,} rows, which lack an id",) if lacking else ()
    reading.report(replace(inline[0], is_file=True, notes=notes), counts := replace(counts, matrix=rows))
    return counts


def read_for(client: Client, path: FilePath, **options: Any) -> Counts:
    """Parquet is left to the workers, unless it is said to be wide or transposed. Any other table is read here."""
    # A pipe is not looked into, which would take its first bytes.
    is_parquet = not ten_x_matrix(Path(path)) if Path(path).is_dir() else Path(path).is_file() and parquet_files(path)
    shape = {name: options.pop(name, None) for name in ("header", "wide", "transpose")}
    is_long = is_parquet and not (shape["wide"] or shape["transpose"])
    return read_shards(path, client=client, **options) if is_long else reading.read(path, **shape, **options)


def read_again(client: Client, stored: FileRows) -> WorkerRows:
    rows = _regrouped(client, stored.files, stored.users, stored.items, stored.sums.degrees)
    if not np.array_equal(rows.sums.checksums, stored.sums.checksums):
        raise InputError(f"The files in {stored.files.folder} have changed since they were fitted. Read them again.")
    rows.source = stored
    return rows


def _pieces(folder: Path, path: Path) -> Iterator[Piece]:
    from pyarrow import parquet

    with parsing(path, "Parquet"):
        about = parquet.read_metadata(path)
    sizes, first = [about.row_group(group).num_rows for group in range(about.num_row_groups)], 0
    for groups in _runs(sizes, _ROWS_A_PIECE):
        if n_rows := sum(sizes[group] for group in groups):
            yield Piece(path.relative_to(folder).as_posix(), groups, first, n_rows)
        first += n_rows


def _batches(files: Files, n_workers: int) -> list[list[int]]:
    """The pieces that each task reads. No task takes much more than a worker's share."""
    sizes = [piece.n_rows for piece in files.pieces]
    return _runs(sizes, min(_ROWS_A_TASK, sum(sizes) // n_workers))


def _runs(sizes: Sequence[int], most: int) -> list[list[int]]:
    """Consecutive positions whose sizes add up to no more than `most`, unless one alone does."""
    runs: list[list[int]] = []
    held = 0
    for at, size in enumerate(sizes):
        if not runs or held + size > most:
            runs.append([])
            held = 0
        runs[-1].append(at)
        held += size
    return runs


def _described(folder: str, pieces: list[Piece], kind: Kind | None, repeats: Repeats, given: dict[str, Any]) -> Files:
    table = pieces[0].table(folder)
    if as_long(replace(table, frame=table.frame.head(1000)), None, zeros=False, **given).layout is not None:
        raise InputError(
            f"{table.source} has a column for each item, and workers read only one pair a row. If it has pairs after "
            "all, name its --item-column (item_column= in Python). If not, give --wide, or use zipfact.read."
        )
    roles = {role: str(name) for role, name in long_table_roles(table, **given).items()}
    kind = reading.kind_of(table, roles, kind)
    by_time = reading.rating_times(table, roles, kind, repeats) is not None
    return Files(folder, pieces, [*map(str, table.frame.columns)], roles, kind, repeats, by_time)


def _surveyed(files: Files, numbers: list[int]) -> _Survey:
    surveys = []
    for number, table in zip(numbers, files.tables(numbers), strict=True):
        read_values(table, files.roles)  # a bad value is found before any pairs are moved
        codes, users = read_ids(table, files.roles["user"], "user")
        items = read_ids(table, files.roles["item"], "item")[1].unique()
        attributes = item_attributes(items, None, (table, files.roles))[1]
        found = pd.DataFrame({"rows": np.bincount(codes), "first": number, "after": number + 1}, users)
        surveys.append(_Survey(found, attributes.filter(ATTRIBUTES).rename_axis("item").reset_index()))
    return _merged(*surveys)


def _merged(*surveys: _Survey) -> _Survey:
    users, items = (pd.concat(parts) for parts in zip(*surveys, strict=True))
    return _Survey(users.groupby(level=0, sort=False).agg(_OF_PIECES), items.drop_duplicates(ignore_index=True))


def _regrouped(client: Client, files: Files, users: pd.Index, items: pd.Index, degrees: Positions) -> WorkerRows:
    with explained():
        shares = blocks.shares_of(client, degrees)
        shared, ids = sent(client, files), sent(client, (users, items))
        firsts = np.array([share.start for share in shares.values()])
        dealt = [submitted(client, _dealt, shared, numbers, ids, firsts) for numbers in _batches(files, len(shares))]
        held = []
        for at, (worker, share) in enumerate(shares.items()):
            hands = [submitted(client, itemgetter(at), one) for one in dealt]
            held.append(submitted(client, _block, shared, ids, share, *hands, worker=worker))
    del dealt, hands, ids  # so that the workers let go of them once the blocks are made
    return WorkerRows(client, held, list(shares))


def _dealt(files: Files, numbers: list[int], ids: tuple[pd.Index, pd.Index], firsts: Positions) -> list[Triples]:
    """The rows of some pieces for each block, given each block's first user."""
    # Copies, since an Index builds its look-up table on first use, which threads must not race to do.
    triples = files.triples(numbers, *(pd.Index(index.to_numpy(), dtype=object) for index in ids))
    block = np.searchsorted(firsts, triples.rows, side="right") - 1
    order = np.argsort(block.astype(np.uint16), kind="stable")
    return [triples.where(part) for part in np.split(order, np.bincount(block, minlength=len(firsts)).cumsum()[:-1])]


def _block(files: Files, ids: tuple[pd.Index, pd.Index], share: slice, *hands: Triples) -> sparse.csr_array:
    triples = Triples.joined(hands)
    return files.matrix(triples._replace(rows=triples.rows - share.start), ids[0][share], ids[1])
