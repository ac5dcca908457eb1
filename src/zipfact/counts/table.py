"""`Counts`: a sparse users × items table with its ids and attributes."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.attributes import item_attributes, user_attributes
from zipfact.counts.cells import read_amounts, read_covariate, read_ids, read_values, warn_of_twins
from zipfact.counts.columns import Table, is_rating_name
from zipfact.counts.files import FilePath
from zipfact.counts.frames import is_frame
from zipfact.counts.friends import with_friends
from zipfact.counts.ids import find, in_order, joined, locate, matrix_ids
from zipfact.counts.matrices import ANNDATA_AXES, entries_of, is_matrix
from zipfact.counts.roles import NO_VALUE, identified, long_table_roles, time_columns
from zipfact.counts.sources import as_table, is_table
from zipfact.counts.times import read_times
from zipfact.counts.wide import SWAPPED, as_long
from zipfact.errors import InputError, InputWarning, require_choice

Kind = Literal["counts", "ratings", "binary"]
Repeats = Literal["error", "first", "last"]
Positions = NDArray[np.integer[Any]]
Source: TypeAlias = FilePath | pd.DataFrame

_COLUMN_OPTIONS = {"user": "user_column", "item": "item_column", "value": "value"}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Counts:
    """A sparse table of what users did with items. Make one with `read` or a `from_` method.

    Attributes:
        matrix: the stored pairs, shape (n_users, n_items), sorted and without repeats.
        users, items: the user's own ids, in the order of the rows and of the columns.
        kind: "counts" (repeats add up, a zero is absent), "ratings" (a zero is data) or "binary" (each pair is 1).
        item_attributes, user_attributes: one row per item or user, in the same order.
        unknown: cells that were not observed, which a fit reads neither as stored nor as zero.
        hidden_pairs: how many of those held a stored pair until it was hidden.
        columns: which column of the source was taken for what.
        has_user_ids: False where the users are only the row numbers of a matrix.
        opened_with: the `encoding` and `drop_missing_ids` of `read`, which also hold for later tables of pairs.
    """

    matrix: sparse.csr_array
    users: pd.Index
    items: pd.Index
    kind: Kind
    item_attributes: pd.DataFrame
    user_attributes: pd.DataFrame
    unknown: sparse.csr_array
    hidden_pairs: int = 0
    columns: Mapping[str, str] = field(default_factory=dict)
    has_user_ids: bool = True
    opened_with: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, **options: Any) -> "Counts":
        """From a pandas, Polars or Arrow frame, or AnnData. Ids keep their type. The options are those of `read`."""
        if not is_frame(frame) and not is_matrix(frame):
            raise InputError(f"from_frame takes a pandas DataFrame or the like, not {type(frame).__name__}. Try read.")
        return read(frame, **options)

    @classmethod
    def from_sparse(
        cls,
        matrix: Any,
        *,
        user_ids: Iterable[Hashable] | None = None,
        item_ids: Iterable[Hashable] | None = None,
        items: Source | None = None,
        tags: Source | None = None,
        users: Source | None = None,
        friends: Source | None = None,
        kind: Kind = "counts",
        repeats: Repeats = "error",
    ) -> "Counts":
        """From a SciPy matrix or a 2-D array with users as rows. Ids default to 0, 1, 2 and so on."""
        if np.ndim(matrix) != 2:
            raise InputError("from_sparse takes a matrix of shape (users, items). For one column use from_values.")
        entries = entries_of(matrix)
        people = matrix_ids(user_ids, entries.shape[0], "user")
        catalogue = matrix_ids(item_ids, entries.shape[1], "item")
        values = entries.data.astype(float)
        if (bad := ~np.isfinite(values) | (values < 0)).any():
            at = bad.argmax()
            raise InputError(
                f"The matrix has {values[at]:g} in row {entries.row[at]}, column {entries.col[at]}. "
                "Counts and ratings are finite and not negative."
            )
        counts = assemble(entries.row, entries.col, values, people, catalogue, kind, repeats)
        return with_attributes(replace(counts, has_user_ids=user_ids is not None), items, tags, users, friends)

    @classmethod
    def from_values(cls, values: Any) -> "Counts":
        """From a plain sequence of counts, for `ZIP`: each becomes a user of the single item "value"."""
        if np.ndim(values) != 1:
            raise InputError("from_values takes one column of counts. For a matrix use from_sparse.")
        amounts = read_amounts(Table(pd.DataFrame({"value": values}), "the values"), "value")
        return cls.from_sparse(amounts[:, None], item_ids=["value"])

    @classmethod
    def from_rows(
        cls, rows: Source, *, value: Hashable, covariates: Iterable[Hashable] | None = None, encoding: str | None = None
    ) -> "Counts":
        """From a table with one count a row, for `ZIPRegression`: each row becomes a user of a single item.

        The `covariates`, by default all other columns, become the users' attributes.
        """
        covariates = None if covariates is None else list(covariates)
        # A pandas frame keeps its index, which labels the rows.
        asked = [value, *(covariates or ())]
        table = Table(rows) if isinstance(rows, pd.DataFrame) else as_table(rows, names=asked, encoding=encoding)
        value = table.column(value)
        if table.frame.empty:
            raise InputError(f"There are no rows in {table.source}.")
        names = table.frame.columns.drop(value) if covariates is None else map(table.column, covariates)
        labels = table.frame.index if table.frame.index.is_unique else None
        counts = cls.from_sparse(read_amounts(table, value)[:, None], user_ids=labels, item_ids=[str(value)])
        attributes = pd.DataFrame({str(name): read_covariate(table, name) for name in names}, index=counts.users)
        for name in attributes.columns[attributes.dtypes.map(lambda dtype: dtype.kind == "O").to_numpy(bool)]:
            warn_of_twins(attributes[name].dropna().unique(), name)
        table.report({"value": value}, f"counts, {len(attributes):,} rows", f"covariates {list(attributes)}")
        return replace(counts, user_attributes=attributes, columns={"value": str(value)})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users), len(self.items)

    @property
    def nonzeros(self) -> int:
        """The number of stored pairs, a rating of zero included."""
        return int(self.matrix.nnz)

    @property
    def total(self) -> float:
        return float(self.matrix.sum())

    @property
    def known_cells(self) -> int:
        return len(self.users) * len(self.items) - int(self.unknown.nnz)

    def to_frame(self) -> pd.DataFrame:
        """The stored pairs as columns user, item and value."""
        pairs = self.matrix.tocoo()
        frame = pd.DataFrame({"user": self.users[pairs.row], "item": self.items[pairs.col], "value": pairs.data})
        return frame.infer_objects()

    def hide(self, pairs: Source) -> "Counts":
        """A copy in which these (user, item) cells are unknown, whatever they held."""
        return hide_cells(self, *locate_pairs(self, pairs))

    def merge(self, newer: "Counts", *, overlap: Literal["add", "max"] = "add") -> "Counts":
        """These counts with newer ones, whose new users and items go last. A newer rating wins.

        Args:
            overlap: whether the counts of a pair on both sides add up, or the larger is kept.
        """
        require_choice("overlap", overlap, ("add", "max"))
        if newer.kind != self.kind:
            raise InputError(f"Cannot merge {newer.kind} into {self.kind}. Read both with the same kind.")
        users, new_rows = joined(self.users, newer.users)
        items, new_columns = joined(self.items, newer.items)

        def both(old: sparse.coo_array, new: sparse.coo_array) -> tuple[Positions, Positions, NDArray[np.float64]]:
            rows, columns = np.append(old.row, new_rows[new.row]), np.append(old.col, new_columns[new.col])
            return rows, columns, np.append(old.data, new.data)

        def attributes(old: pd.DataFrame, new: pd.DataFrame, ids: pd.Index, places: Positions) -> pd.DataFrame:
            known = new.set_axis(places).combine_first(old.reset_index(drop=True))
            return known.reindex(range(len(ids))).set_axis(ids)

        rows, columns, values = both(self.matrix.tocoo(), newer.matrix.tocoo())
        sizes = values if (overlap, self.kind) == ("max", "counts") else None
        merged = replace(
            assemble(rows, columns, values, users, items, self.kind, "last", order=sizes),
            item_attributes=attributes(self.item_attributes, newer.item_attributes, items, new_columns),
            user_attributes=attributes(self.user_attributes, newer.user_attributes, users, new_rows),
            columns=self.columns,
        )
        rows, columns, _ = both(self.unknown.tocoo(), newer.unknown.tocoo())
        unknown = ~among(rows.astype(np.int64) * len(items) + columns, cell_numbers(merged.matrix))
        hidden_pairs = round((self.hidden_pairs + newer.hidden_pairs) * unknown.sum() / max(len(unknown), 1))
        return hide_cells(replace(merged, hidden_pairs=hidden_pairs), rows[unknown], columns[unknown])

    def __repr__(self) -> str:
        return f"Counts({len(self.users):,} users, {len(self.items):,} items, {self.nonzeros:,} pairs, {self.kind})"


def read(
    path: Source,
    *,
    items: Source | None = None,
    tags: Source | None = None,
    users: Source | None = None,
    friends: Source | None = None,
    kind: Kind | None = None,
    user_column: Hashable | None = None,
    item_column: Hashable | None = None,
    value: Hashable | None = None,
    repeats: Repeats = "error",
    header: bool | None = None,
    wide: bool | None = None,
    transpose: bool = False,
    encoding: str | None = None,
    drop_missing_ids: bool = False,
) -> Counts:
    """Read a table of counts. Ids from a file stay text, and those from Python keep their type.

    Columns are found by name, or by position where there is nothing to choose. Any other table is refused.

    Args:
        path: delimited text, JSON lines, xlsx, Parquet, Matrix Market, npz, h5ad, 10x, LDA-C or a UCI bag of words,
            gzipped or not; or a pandas, Polars or Arrow frame, a sparse matrix or an AnnData object.
        items: a table of item attributes. An item that appears only there joins the catalogue.
        tags: a table of items and their tags, with one tag a row.
        users: a table with a column home, the region where each user lives. A user who appears only there joins too.
        friends: a table of pairs of users, with the columns user and friend.
        kind: by default "ratings" if the value column is named like a rating, else "counts".
        user_column, item_column, value: name the columns. With `value="none"` each row counts 1. For AnnData and 10x,
            `value` names the layer, the feature type or the genome.
        repeats: which rating to keep where a pair has several: by their time if the table has one, else by row.
        header: whether the file has one, for the rare file where that cannot be told.
        wide: whether each user is one row and each item one column, for a table where that cannot be told.
        transpose: swap users and items, as for a matrix of genes by cells.
        encoding: of those of the files that are not Unicode. By default only Windows-1252 is read.
        drop_missing_ids: leave out the rows that lack an id, which are otherwise refused.
    """
    given: dict[str, Any] = {"user": user_column, "item": item_column, "value": value}
    opening: dict[str, Any] = {"encoding": encoding, "drop_missing_ids": drop_missing_ids}
    table = as_table(path, names=given.values(), header=header, wide=wide, layer=value, **opening)
    table = as_long(table, wide, zeros=kind == "ratings", transpose=transpose, **given)
    roles, layout = long_table_roles(table, **given), table.layout
    if transpose and layout is None and user_column is None and item_column is None:
        roles = {SWAPPED[role]: name for role, name in roles.items() if role in SWAPPED}
    table = identified(table, roles["user"], roles["item"])
    if table.frame.empty and layout is None:
        raise InputError(f"There are no rows in {table.source}. It needs one row for each user and item pair.")
    kind = kind_of(table, roles, kind)
    user_codes, user_ids = read_ids(table, roles["user"], "user")
    item_codes, item_ids = read_ids(table, roles["item"], "item")
    values, times = read_values(table, roles), rating_times(table, roles, kind, repeats)
    people, catalogue = (in_order(user_ids), in_order(item_ids)) if layout is None else (layout.users, layout.items)
    rows, columns = find(people, user_ids)[user_codes], find(catalogue, item_ids)[item_codes]
    counts = assemble(rows, columns, values, people, catalogue, kind, repeats, times)
    taken = {role: str(name) for role, name in (layout.origins if layout else roles).items()}
    taken |= {} if value is None or "value" in taken else {"value": NO_VALUE}
    counts = replace(counts, columns=taken, has_user_ids=not (layout and layout.is_numbered), opened_with=opening)
    report(table, counts)
    counts = with_attributes(counts, items, tags, users, friends, inline=(table, roles))
    if layout is not None and "item" in layout.titles and "title" not in counts.item_attributes:
        counts.item_attributes["title"] = layout.titles["item"]
    return counts


def report(table: Table, counts: Counts) -> None:
    roles = {role: name for role, name in counts.columns.items() if (role, name) != ("value", NO_VALUE)}
    size = f"{counts.kind}, {counts.shape[0]:,} users, {counts.shape[1]:,} items, {counts.nonzeros:,} pairs"
    table.report(roles, *["each row counts 1"] * ("value" not in roles), size)


def read_like(source: object, fitted: Counts, **options: Any) -> Counts:
    """Read more counts of the kind of `fitted`, from the same columns where it has them. `options` are `read`'s."""
    options = {"kind": fitted.kind, **fitted.opened_with, **options}
    given = {role: options.pop(option, None) for role, option in _COLUMN_OPTIONS.items()}
    hints = {name: options[name] for name in options.keys() & {"header", "wide", "encoding", "drop_missing_ids"}}
    table, found = _opened_like(source, fitted, given, **hints)
    found = {} if options.get("wide") or options.get("transpose") else found
    options |= {option: given[role] or found.get(role) for role, option in _COLUMN_OPTIONS.items()}
    return read(table, **options)


def _opened_like(source: object, fitted: Counts, given: dict[str, Any], **hints: Any) -> tuple[Table, dict[str, Any]]:
    """A table, and by their role those of the columns that `fitted` was read from which it has too."""
    has_layers = fitted.columns.get("user") in (ANNDATA_AXES[0], "barcodes")
    layer = given.get("value") or (fitted.columns.get("value") if has_layers else None)
    layer = None if layer == "entries" else layer
    table = as_table(source, names=[*fitted.columns.values(), *given.values()], layer=layer, **hints)
    shared = () if table.layout is not None else (*table.frame.columns, NO_VALUE)
    return table, {role: name for role, name in fitted.columns.items() if name in shared}


def with_attributes(counts: Counts, *sources: Source | None, inline: Any = None) -> Counts:
    """Fresh counts, grown by what the `sources` have: tables of items, tags, users and friends, or None."""
    hints = {"names": [counts.columns.get("user"), counts.columns.get("item"), "tag", "friend"], **counts.opened_with}
    listed, tags, homes, friends = (None if source is None else as_table(source, **hints) for source in sources)
    catalogue, attributes = item_attributes(counts.items, listed, inline, tags)
    of_people = counts.user_attributes if homes is None else user_attributes(counts.users, homes)
    of_people = of_people if friends is None else with_friends(of_people, friends)
    for part in (counts.matrix, counts.unknown):
        part.resize((len(of_people), len(catalogue)))
    return replace(
        counts, users=of_people.index, items=catalogue, user_attributes=of_people, item_attributes=attributes
    )


def pair_table(counts: Counts, source: object, time: str | None = None) -> tuple[Table, dict[str, Hashable]]:
    """Another table of the same users and items, with one pair a row, and its columns' roles."""
    table, found = _opened_like(source, counts, {"time": time}, **counts.opened_with)
    table = as_long(table, None, zeros=counts.kind == "ratings", **found)
    roles = long_table_roles(table, needs_value=False, **found)
    table = identified(table, roles["user"], roles["item"])
    table.report({role: roles[role] for role in ("user", "item")})
    return table, roles


def locate_pairs(counts: Counts, pairs: Any) -> tuple[Positions, Positions]:
    """Rows and columns of pairs given as a table in any form, or a sequence of (user, item)."""
    if not is_table(pairs):
        pairs = pd.DataFrame(list(pairs), columns=["user", "item"], dtype=object)
    table, roles = pair_table(counts, pairs)
    user_codes, users = read_ids(table, roles["user"], "user")
    item_codes, items = read_ids(table, roles["item"], "item")
    return locate(counts.users, users, "user")[user_codes], locate(counts.items, items, "item")[item_codes]


def hide_cells(counts: Counts, rows: Positions, columns: Positions) -> Counts:
    unknown = counts.unknown + sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape=counts.shape)
    stored = counts.matrix.tocoo()
    kept = ~among(cell_numbers(counts.matrix), cell_numbers(unknown))
    matrix = sparse.csr_array((stored.data[kept], (stored.row[kept], stored.col[kept])), shape=counts.shape)
    return replace(counts, matrix=matrix, unknown=unknown, hidden_pairs=counts.hidden_pairs + stored.nnz - matrix.nnz)


def subtable(counts: Counts, rows: Positions, columns: Positions) -> Counts:
    """The given users and items only, both in ascending order of position."""
    unknown = counts.unknown[rows][:, columns].sorted_indices()
    return replace(
        counts,
        matrix=counts.matrix[rows][:, columns].sorted_indices(),
        unknown=unknown,
        hidden_pairs=round(counts.hidden_pairs * unknown.nnz / max(counts.unknown.nnz, 1)),
        users=counts.users[rows],
        items=counts.items[columns],
        user_attributes=counts.user_attributes.iloc[rows],
        item_attributes=counts.item_attributes.iloc[columns],
    )


def as_binary(counts: Counts) -> Counts:
    """Each stored pair counts 1, a rating of zero included."""
    matrix = counts.matrix
    ones = sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), shape=matrix.shape)
    return replace(counts, matrix=ones, kind="binary")


def cell_numbers(matrix: sparse.csr_array) -> NDArray[np.int64]:
    """Each entry's place when the table is read row by row."""
    entries = matrix.tocoo()
    numbers: NDArray[np.int64] = entries.row.astype(np.int64) * matrix.shape[1] + entries.col
    return numbers


def among(numbers: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
    """`np.isin` for cell numbers, which NumPy would hash, at a second or more for each million."""
    others = np.sort(others)
    return np.searchsorted(others, numbers, side="right") > np.searchsorted(others, numbers)


def kind_of(table: Table, roles: Mapping[str, Hashable], kind: Kind | None) -> Kind:
    if kind is None:
        return "ratings" if is_rating_name(roles.get("value", "")) else "counts"
    if kind == "ratings" and "value" not in roles:
        raise InputError(f"There is no column of ratings in {table.source}. Name it with --value (value= in Python).")
    return kind


def rating_times(table: Table, roles: Mapping[str, Hashable], kind: Kind, repeats: Repeats) -> NDArray[Any] | None:
    """Each row's time, if `repeats` has ratings to choose among and the table tells their order."""
    if kind != "ratings" or repeats == "error" or not (found := time_columns(table, roles)):
        return None
    try:
        if len(found) == 1:
            return read_times(table, found[0])
        cause = f"{table.source} has several columns of times: {found}."
    except InputError as error:
        cause = str(error).partition(". ")[0] + "."
    warnings.warn(f"{cause} So --repeats {repeats} goes by row, not by time.", InputWarning, stacklevel=2)
    return None


def assemble(
    rows: Positions,
    columns: Positions,
    values: NDArray[np.float64],
    users: pd.Index,
    items: pd.Index,
    kind: Kind,
    repeats: Repeats,
    order: NDArray[Any] | None = None,
) -> Counts:
    """Apply the rules of `kind` to repeats and zeros. With an `order` of the rows, any kind keeps one row a pair."""
    require_choice("kind", kind, get_args(Kind))
    require_choice("repeats", repeats, get_args(Repeats))
    shape = (len(users), len(items))
    if 0 in shape:
        raise InputError("The table needs at least one user and one item.")
    if order is not None:
        ranks = np.argsort(order, kind="stable")
        rows, columns, values = rows[ranks], columns[ranks], values[ranks]
    narrow = sparse.get_index_dtype(maxval=max(shape))  # the kernels share 32-bit indices, and copy wider ones
    rows, columns = rows.astype(narrow, copy=False), columns.astype(narrow, copy=False)

    def summed(kept: Any) -> sparse.csr_array:
        return sparse.csr_array((values[kept], (rows[kept], columns[kept])), shape=shape)

    if kind != "ratings" and order is None:
        matrix = summed(slice(None) if values.all() else values != 0)
    elif (matrix := summed(slice(None))).nnz < len(values):  # only then is it worth looking for the repeats
        cells = pd.Index(rows.astype(np.int64) * shape[1] + columns)
        dropped = cells.duplicated(keep="last" if repeats == "last" else "first")
        if repeats == "error":
            at = dropped.argmax()
            raise InputError(
                f"User {users[rows[at]]!r} rated item {items[columns[at]]!r} more than once. Choose the rating to keep "
                "with --repeats first or last (repeats= in Python), or add them up with --kind counts."
            )
        matrix = summed(~dropped)
    if kind == "binary":
        matrix.data[:] = 1.0
    return Counts(
        matrix=matrix,
        users=users,
        items=items,
        kind=kind,
        item_attributes=pd.DataFrame(index=items),
        user_attributes=pd.DataFrame(index=users),
        unknown=sparse.csr_array(shape, dtype=bool),
    )
