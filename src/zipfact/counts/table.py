"""`Counts`: a sparse users × items table with its ids and attributes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.attributes import item_attributes, user_attributes
from zipfact.counts.cells import read_amounts, read_covariate, read_ids, warn_of_twins
from zipfact.counts.columns import RATING_NAMES, Table, long_table_roles, plain
from zipfact.counts.files import FilePath
from zipfact.counts.frames import is_frame
from zipfact.counts.ids import find, in_order, joined, locate, matrix_ids
from zipfact.counts.matrices import ANNDATA_AXES, is_matrix
from zipfact.counts.sources import as_table, is_table
from zipfact.counts.wide import as_long
from zipfact.errors import InputError, require_choice

Kind = Literal["counts", "ratings", "binary"]
Repeats = Literal["error", "first", "last"]
Positions = NDArray[np.integer[Any]]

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
        columns: which column of the source was taken for what.
    """

    matrix: sparse.csr_array
    users: pd.Index
    items: pd.Index
    kind: Kind
    item_attributes: pd.DataFrame
    user_attributes: pd.DataFrame
    unknown: sparse.csr_array
    columns: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        items: FilePath | pd.DataFrame | None = None,
        users: FilePath | pd.DataFrame | None = None,
        kind: Kind | None = None,
        user_column: Hashable | None = None,
        item_column: Hashable | None = None,
        value: Hashable | None = None,
        repeats: Repeats = "error",
        wide: bool | None = None,
    ) -> "Counts":
        """From a pandas, Polars or Arrow frame, or AnnData. Ids keep their type. The options are those of `read`."""
        if not is_frame(frame) and not is_matrix(frame):
            raise InputError(f"from_frame takes a pandas DataFrame or the like, not {type(frame).__name__}. Try read.")
        columns = {"user_column": user_column, "item_column": item_column, "value": value}
        return read(frame, items=items, users=users, kind=kind, repeats=repeats, wide=wide, **columns)  # type: ignore[arg-type]

    @classmethod
    def from_sparse(
        cls,
        matrix: Any,
        *,
        user_ids: Iterable[Hashable] | None = None,
        item_ids: Iterable[Hashable] | None = None,
        items: FilePath | pd.DataFrame | None = None,
        users: FilePath | pd.DataFrame | None = None,
        kind: Kind = "counts",
        repeats: Repeats = "error",
    ) -> "Counts":
        """From a SciPy matrix or a 2-D array with users as rows. Ids default to 0, 1, 2 and so on."""
        if np.ndim(matrix) != 2:
            raise InputError("from_sparse takes a matrix of shape (users, items). For one column use from_values.")
        entries = sparse.coo_array(matrix)
        people = matrix_ids(user_ids, entries.shape[0], "user")
        catalogue = matrix_ids(item_ids, entries.shape[1], "item")
        values = entries.data.astype(float)
        if (bad := ~np.isfinite(values) | (values < 0)).any():
            at = bad.argmax()
            raise InputError(
                f"The matrix has {values[at]:g} in row {entries.row[at]}, column {entries.col[at]}. "
                "Counts and ratings are finite and not negative."
            )
        catalogue, attributes = item_attributes(catalogue, None if items is None else as_table(items))
        counts = assemble(entries.row, entries.col, values, people, catalogue, attributes, kind, repeats)
        return with_users(counts, users)

    @classmethod
    def from_values(cls, values: Any) -> "Counts":
        """From a plain sequence of counts, for `ZIP`: each becomes a user of the single item "value"."""
        if np.ndim(values) != 1:
            raise InputError("from_values takes one column of counts. For a matrix use from_sparse.")
        amounts = read_amounts(Table(pd.DataFrame({"value": values}), "the values"), "value")
        return cls.from_sparse(amounts[:, None], item_ids=["value"])

    @classmethod
    def from_rows(
        cls, rows: FilePath | pd.DataFrame, *, value: Hashable, covariates: Iterable[Hashable] | None = None
    ) -> "Counts":
        """From a table with one count a row, for `ZIPRegression`: each row becomes a user of a single item.

        The `covariates`, by default all other columns, become the users' attributes.
        """
        covariates = None if covariates is None else list(covariates)
        # A pandas frame keeps its index, which labels the rows.
        table = Table(rows) if isinstance(rows, pd.DataFrame) else as_table(rows, names=[value, *(covariates or ())])
        value = table.column(value)
        if table.frame.empty:
            raise InputError(f"There are no rows in {table.source}.")
        names = table.frame.columns.drop(value) if covariates is None else map(table.column, covariates)
        labels = table.frame.index if table.frame.index.is_unique else None
        counts = cls.from_sparse(read_amounts(table, value)[:, None], user_ids=labels, item_ids=[str(value)])
        attributes = pd.DataFrame({str(name): read_covariate(table, name) for name in names}, index=counts.users)
        for name in attributes.columns[attributes.dtypes.map(lambda dtype: dtype.kind == "O").to_numpy(bool)]:
            warn_of_twins(attributes[name].dropna().unique(), name)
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

    def hide(self, pairs: FilePath | pd.DataFrame) -> "Counts":
        """A copy in which these (user, item) cells are unknown, whatever they held."""
        return hide_cells(self, *locate_pairs(self, pairs))

    def merge(self, newer: "Counts") -> "Counts":
        """These counts with newer ones, whose new users and items go last. Counts add up; a newer rating wins."""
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

        catalogue = attributes(self.item_attributes, newer.item_attributes, items, new_columns)
        merged = assemble(*both(self.matrix.tocoo(), newer.matrix.tocoo()), users, items, catalogue, self.kind, "last")
        people = attributes(self.user_attributes, newer.user_attributes, users, new_rows)
        rows, columns, _ = both(self.unknown.tocoo(), newer.unknown.tocoo())
        unknown = ~np.isin(rows.astype(np.int64) * len(items) + columns, cell_numbers(merged.matrix))
        return hide_cells(
            replace(merged, user_attributes=people, columns=self.columns), rows[unknown], columns[unknown]
        )

    def __repr__(self) -> str:
        return f"Counts({len(self.users):,} users, {len(self.items):,} items, {self.nonzeros:,} pairs, {self.kind})"


def read(
    path: FilePath | pd.DataFrame,
    *,
    items: FilePath | pd.DataFrame | None = None,
    users: FilePath | pd.DataFrame | None = None,
    kind: Kind | None = None,
    user_column: Hashable | None = None,
    item_column: Hashable | None = None,
    value: Hashable | None = None,
    repeats: Repeats = "error",
    header: bool | None = None,
    wide: bool | None = None,
) -> Counts:
    """Read a table of counts. Ids from a file stay text, and those from Python keep their type.

    Args:
        path: delimited text, xlsx, Parquet, Matrix Market, SciPy's npz or h5ad, gzipped or not; a 10x folder or a
            folder of Parquet files; or a pandas, Polars or Arrow frame, a sparse matrix or an AnnData object.
        items: a table of item attributes. An item that appears only there joins the catalogue.
        users: a table with a column home, the region where each user lives. A user who appears only there joins too.
        kind: by default "ratings" if the value column is named like a rating, else "counts".
        user_column, item_column, value: override the columns found by name or position. For AnnData, `value` names
            a layer to read in place of X.
        repeats: which rating to keep where a pair has several.
        header: whether the file has one, for the rare file where that cannot be told.
        wide: whether each user is one row and each item one column, for a table where that cannot be told.
    """
    given = {"user": user_column, "item": item_column, "value": value}
    table = as_table(path, names=given.values(), header=header, wide=wide, layer=value)
    table = as_long(table, wide, zeros=kind == "ratings", **given)
    return with_users(_from_table(table, items, kind, repeats, **given), users)


def read_like(source: object, fitted: Counts, **options: Any) -> Counts:
    """Read more counts of the kind of `fitted`, from the same columns where it has them. `options` are `read`'s."""
    given = {role: options.pop(option, None) for role, option in _COLUMN_OPTIONS.items()}
    table, found = _opened_like(source, fitted, options.get("header"), options.get("wide"), **given)
    options |= {option: given[role] or found.get(role) for role, option in _COLUMN_OPTIONS.items()}
    return read(table, kind=fitted.kind, **options)


def _opened_like(
    source: object, fitted: Counts, header: bool | None = None, wide: bool | None = None, **given: Hashable | None
) -> tuple[Table, dict[str, Any]]:
    """A table, and by their role those of the columns that `fitted` was read from which it has too."""
    layer = given.get("value") or (fitted.columns["value"] if fitted.columns.get("user") == ANNDATA_AXES[0] else None)
    table = as_table(source, names=[*fitted.columns.values(), *given.values()], header=header, wide=wide, layer=layer)
    shared = () if table.layout is not None else table.frame.columns
    return table, {role: name for role, name in fitted.columns.items() if name in shared}


def with_users(counts: Counts, listed: FilePath | pd.DataFrame | None) -> Counts:
    if listed is None:
        return counts
    users, attributes = user_attributes(counts.users, as_table(listed, names=[counts.columns.get("user")]))
    matrix, unknown = counts.matrix.copy(), counts.unknown.copy()
    for part in (matrix, unknown):
        part.resize((len(users), len(counts.items)))
    return replace(counts, matrix=matrix, unknown=unknown, users=users, user_attributes=attributes)


def pair_table(counts: Counts, source: object, time: str | None = None) -> tuple[Table, dict[str, Hashable]]:
    """Another table of the same users and items, with one pair a row, and its columns' roles."""
    table, found = _opened_like(source, counts, time=time)
    table = as_long(table, None, zeros=counts.kind == "ratings", **found)
    return table, long_table_roles(table, **found)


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
    kept = ~np.isin(cell_numbers(counts.matrix), cell_numbers(unknown))
    matrix = sparse.csr_array((stored.data[kept], (stored.row[kept], stored.col[kept])), shape=counts.shape)
    return replace(counts, matrix=matrix, unknown=unknown)


def subtable(counts: Counts, rows: Positions, columns: Positions) -> Counts:
    """The given users and items only, both in ascending order of position."""
    return replace(
        counts,
        matrix=counts.matrix[rows][:, columns].sorted_indices(),
        unknown=counts.unknown[rows][:, columns].sorted_indices(),
        users=counts.users[rows],
        items=counts.items[columns],
        user_attributes=counts.user_attributes.iloc[rows],
        item_attributes=counts.item_attributes.iloc[columns],
    )


def cell_numbers(matrix: sparse.csr_array) -> NDArray[np.int64]:
    """Each entry's place when the table is read row by row."""
    entries = matrix.tocoo()
    numbers: NDArray[np.int64] = entries.row.astype(np.int64) * matrix.shape[1] + entries.col
    return numbers


def kind_of(table: Table, roles: Mapping[str, Hashable], kind: Kind | None) -> Kind:
    if kind is None:
        return "ratings" if plain(roles.get("value", "")) in RATING_NAMES else "counts"
    if kind == "ratings" and "value" not in roles:
        raise InputError(f"There is no column of ratings in {table.source}. Name it with --value (value= in Python).")
    return kind


def _from_table(
    table: Table, items: FilePath | pd.DataFrame | None, kind: Kind | None, repeats: Repeats, **given: Hashable | None
) -> Counts:
    roles, layout = long_table_roles(table, **given), table.layout
    if table.frame.empty and layout is None:
        raise InputError(f"There are no rows in {table.source}. It needs one row for each user and item pair.")
    kind = kind_of(table, roles, kind)
    user_codes, user_ids = read_ids(table, roles["user"], "user")
    item_codes, item_ids = read_ids(table, roles["item"], "item")
    values = read_amounts(table, roles["value"]) if "value" in roles else np.ones(len(table.frame))

    users, catalogue = (in_order(user_ids), in_order(item_ids)) if layout is None else (layout.users, layout.items)
    listed = None if items is None else as_table(items, names=[roles["item"]])
    catalogue, attributes = item_attributes(catalogue, listed, inline=(table, roles))
    if layout is not None and layout.titles is not None and "title" not in attributes:
        attributes["title"] = pd.Series(layout.titles, layout.items, dtype=object)
    rows, columns = find(users, user_ids)[user_codes], find(catalogue, item_ids)[item_codes]
    counts = assemble(rows, columns, values, users, catalogue, attributes, kind, repeats)
    return replace(counts, columns={role: str(name) for role, name in (layout.origins if layout else roles).items()})


def assemble(
    rows: Positions,
    columns: Positions,
    values: NDArray[np.float64],
    users: pd.Index,
    items: pd.Index,
    attributes: pd.DataFrame,
    kind: Kind,
    repeats: Repeats,
) -> Counts:
    """Apply the rules of `kind` to repeats and zeros."""
    require_choice("kind", kind, get_args(Kind))
    require_choice("repeats", repeats, get_args(Repeats))
    shape = (len(users), len(items))
    if 0 in shape:
        raise InputError("The table needs at least one user and one item.")
    if kind == "ratings":
        cells = pd.Index(rows.astype(np.int64) * shape[1] + columns)
        dropped = cells.duplicated(keep="last" if repeats == "last" else "first")
        if repeats == "error" and dropped.any():
            at = dropped.argmax()
            raise InputError(
                f"User {users[rows[at]]!r} rated item {items[columns[at]]!r} more than once. Choose the rating to keep "
                "with --repeats first or last (repeats= in Python), or add them up with --kind counts."
            )
    else:
        dropped = values == 0
    kept = ~dropped
    narrow = sparse.get_index_dtype(maxval=max(shape))  # the kernels share 32-bit indices, and copy wider ones
    matrix = sparse.csr_array((values[kept], (rows[kept].astype(narrow), columns[kept].astype(narrow))), shape=shape)
    if kind == "binary":
        matrix.data[:] = 1.0
    return Counts(
        matrix=matrix,
        users=users,
        items=items,
        kind=kind,
        item_attributes=attributes,
        user_attributes=pd.DataFrame(index=users),
        unknown=sparse.csr_array(shape, dtype=bool),
    )
