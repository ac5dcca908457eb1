"""Workbooks, Parquet, frames, matrices and wide tables give the counts of the clean file."""

import gzip
import io
from datetime import datetime

import anndata
import h5py
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy import sparse
from scipy.io import mmwrite

import zipfact as zf
from zipfact.counts import splits
from zipfact.counts.sources import as_table
from zipfact.counts.times import read_times

ROWS = {"user": ["ana", "bo", "ana", "NA"], "item": [7, 2**53 + 1, 2**53 + 1, 7], "count": [2, 1, 3.5, 4]}
TYPED = {(user, item): value for user, item, value in zip(*ROWS.values(), strict=True)}
AS_TEXT = {(user, str(item)): value for (user, item), value in TYPED.items()}
CELLS = np.array([[2, 0, 0, 1.5], [0, 0, 0, 0], [0, 3, 0, 4]])
MARKET = (
    "%%MatrixMarket matrix coordinate integer general\n% a note, with commas\n3 4 4\n1 1 2\n1 4 1.5\n3 2 3\n3 4 4\n"
)


def pairs(counts):
    return {(user, item): value for user, item, value in counts.to_frame().itertuples(index=False)}


def workbook(**sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def test_a_sheet_with_a_title_a_margin_and_typed_cells(write):
    rows = [["Visits"], [], [None, " User", "Item ", "Count", "Date"], [None, "ana", 7.0, 1.234, datetime(2024, 1, 2)]]
    path = write(workbook(visits=[*rows, [], [None, "bo", "007", "2", datetime(2024, 1, 1, 12)]]), "named wrongly.csv")
    counts = zf.read(path)
    assert pairs(counts) == {("ana", "7"): 1.234, ("bo", "007"): 2}
    assert np.diff(read_times(as_table(path), "Date")) == -12 * 3600


def test_a_number_shown_with_leading_zeros_keeps_them(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(workbook(visits=[["user", "item"], ["ana", 7]])))
    book["visits"]["B2"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert list(zf.read(tmp_path / "t.xlsx").items) == ["007"]


def test_sheets_that_are_not_read_are_named(write):
    path = write(
        workbook(Notes=[["From the shop"]], May=[["user", "item"], ["a", "x"]], June=[["user", "item"], ["b", "y"]])
    )
    with pytest.warns(zf.InputWarning, match="only the sheet 'May' .* not 'June', 'Notes'"):
        assert zf.read(path).total == 1


FRAMES = {
    "pandas": pd.DataFrame,
    "categories": lambda rows: pd.DataFrame(rows).astype({"user": "category", "item": "category"}),
    "arrow-backed": lambda rows: pa.table(rows).to_pandas(types_mapper=pd.ArrowDtype),
    "grouped": lambda rows: pd.DataFrame(rows).groupby(["user", "item"]).sum(),
    "polars": pl.DataFrame,
    "polars categories": lambda rows: pl.DataFrame(rows).cast({"user": pl.Categorical}),
    "polars with a struct": lambda rows: pl.DataFrame(rows).with_columns(notes=pl.struct(by=pl.lit("me"))),
    "lazy": pl.LazyFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
}


@pytest.mark.parametrize("make", FRAMES.values(), ids=FRAMES)
def test_a_frame_keeps_the_type_of_its_ids_wherever_it_is_given(make):
    frame = make({**ROWS, "count": [2.0, 1.0, 3.5, 4.0]})
    counts = zf.read(frame)
    assert pairs(counts) == pairs(zf.Counts.from_frame(frame)) == TYPED
    assert counts.hide(frame).unknown.nnz == 4
    assert pairs(splits.listed(counts, frame).test) == TYPED


def test_attributes_come_from_any_form(tmp_path):
    items = pa.table({"item": [7, 8], "tags": [["jazz", "bar"], None], "region": [3, None]})
    parquet.write_table(items, tmp_path / "items.parquet")
    homes = pl.DataFrame({"user": ["ana"], "home": ["3"]})
    for given in (items, tmp_path / "items.parquet", pl.from_arrow(items)):
        counts = zf.read(pd.DataFrame(ROWS), items=given, users=homes)
        assert counts.item_attributes.loc[7].to_dict() == {"region": "3", "tags": "jazz|bar"}
        assert counts.shape == (3, 3)
        assert counts.user_attributes.loc["ana", "home"] == "3"


def test_parquet_ids_are_text(tmp_path):
    pd.DataFrame(ROWS).set_index("user").to_parquet(tmp_path / "t.parquet")
    assert pairs(zf.read(tmp_path / "t.parquet")) == AS_TEXT
    pd.DataFrame({"user": [1.0, None], "item": [b"x", b"y"]}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(zf.InputError, match="no user in row 2"):
        zf.read(tmp_path / "t.parquet")
    pd.DataFrame({"user": [1.0], "item": [b"x"]}).to_parquet(tmp_path / "t.parquet")
    assert pairs(zf.read(tmp_path / "t.parquet")) == {("1", "x"): 1}


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path, partition_cols=["user"])
    (tmp_path / "_SUCCESS").touch()
    assert pairs(zf.read(tmp_path)) == AS_TEXT
    parquet.write_table(pa.table({"count": [5], "item": [7], "user": ["007"]}), tmp_path / "late")
    (tmp_path / "more.csv").touch()
    with pytest.warns(zf.InputWarning, match=r"not Parquet .* 'more\.csv'"):
        assert pairs(zf.read(tmp_path)) == {**AS_TEXT, ("007", "7"): 5}


@pytest.mark.parametrize(
    ("other", "message"), [({"item": [1], "title": ["x"]}, "parts of one table"), ({**ROWS, "item": [*"wxyz"]}, "type")]
)
def test_a_folder_of_different_tables_is_refused(tmp_path, other, message):
    with pytest.raises(zf.InputError, match="it is a folder"):
        zf.read(tmp_path)
    for name, rows in (("a", ROWS), ("b", other)):
        pd.DataFrame(rows).to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(zf.InputError, match=message):
        zf.read(tmp_path)


@pytest.mark.parametrize("content", [MARKET, MARKET.replace("\n", "\r\n").encode("utf-16"), MARKET.strip()])
def test_matrix_market_keeps_empty_rows_and_cuts_no_fraction(write, content):
    counts = zf.read(write(content, "m.mtx"))
    assert np.array_equal(counts.matrix.toarray(), CELLS)
    assert list(counts.users) == ["1", "2", "3"]


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.dia_array])
def test_a_sparse_matrix_and_its_npz(tmp_path, layout):
    sparse.save_npz(tmp_path / "m.npz", layout(CELLS))
    for given, users in ((layout(CELLS), [0, 1, 2]), (tmp_path / "m.npz", ["0", "1", "2"])):
        counts = zf.read(given)
        assert np.array_equal(counts.matrix.toarray(), CELLS)
        assert list(counts.users) == users


@pytest.mark.parametrize(("prefix", "genes", "end"), [("", "features", ".gz"), ("GSM1_", "genes", "")])
def test_in_a_10x_folder_cells_are_the_users(write, tmp_path, prefix, genes, end):
    parts = {"matrix.mtx": MARKET, "barcodes.tsv": "T-1\nA-1\nC-1\nG-1\n", f"{genes}.tsv": "g1\tA\ng2\tB\ng3\tB\n"}
    paths = [write(gzip.compress(text.encode()) if end else text, prefix + name + end) for name, text in parts.items()]
    for counts in (zf.read(tmp_path), zf.read(paths[0])):
        assert np.array_equal(counts.matrix.toarray(), CELLS.T)
        assert list(counts.users) == ["T-1", "A-1", "C-1", "G-1"]
        assert counts.item_attributes["title"].to_dict() == {"g1": "A", "g2": "B", "g3": "B"}
    paths[1].write_text("T-1\n")
    with pytest.raises(zf.InputError, match="4 columns, but 3 features and 1 barcodes"):
        zf.read(tmp_path)
    paths[1].unlink()
    with pytest.raises(zf.InputError, match="no barcodes"):
        zf.read(tmp_path)


def test_10x_h5(tmp_path):
    matrix = sparse.csc_array(CELLS)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        for part in ("data", "indices", "indptr", "shape"):
            file[f"matrix/{part}"] = getattr(matrix, part)
        for name, ids in {"barcodes": "ACGT", "features/id": "xyz", "features/name": "XYZ"}.items():
            file[f"matrix/{name}"] = np.array([*ids], dtype="S")
    counts = zf.read(tmp_path / "m.h5")
    assert np.array_equal(counts.matrix.toarray(), CELLS.T)
    assert counts.item_attributes["title"].to_dict() == {"x": "X", "y": "Y", "z": "Z"}


def annotated(values, index=object, **parts):
    obs, var = (pd.DataFrame(index=pd.Index([*ids], dtype=object)) for ids in ("cab", "wxyz"))
    cells = anndata.AnnData(values, obs=obs, var=var, **parts)
    cells.obs.index = cells.obs.index.astype(index)
    return cells


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
def test_anndata_that_is_normalised_names_its_other_layers(tmp_path, layout):
    cells = annotated(layout(CELLS / 2), layers={"counts": layout(CELLS * 2)}, raw=annotated(layout(CELLS * 4)))
    cells.write_h5ad(tmp_path / "m.h5ad", compression="gzip")
    for source in (cells, tmp_path / "m.h5ad", anndata.read_h5ad(tmp_path / "m.h5ad", backed="r")):
        counts = zf.read(source, value="counts")
        assert (list(counts.users), list(counts.items)) == ([*"cab"], [*"wxyz"])
        assert np.array_equal(counts.matrix.toarray(), CELLS * 2)
        assert np.array_equal(zf.read(source, value="raw").matrix.toarray(), CELLS * 4)
        with pytest.warns(zf.InputWarning, match="not counts.*--value counts"):
            assert np.array_equal(zf.read(source).matrix.toarray(), CELLS / 2)
        with pytest.raises(zf.InputError, match=r"no layer 'spliced' .* 'X', .*'counts'"):
            zf.read(source, value="spliced")


@pytest.mark.parametrize(
    "parts",
    [
        {"values": (CELLS * 2).astype(np.float16)},
        {"values": CELLS * 2, "index": "category"},
        {"values": None, "layers": {"umis": sparse.csr_matrix(CELLS * 2)}},
    ],
    ids=["float16", "categorical index", "no X"],
)
def test_whatever_anndata_writes_is_read(tmp_path, parts):
    annotated(**parts).write_h5ad(tmp_path / "m.h5ad")
    for counts in (zf.read(annotated(**parts)), zf.read(tmp_path / "m.h5ad")):
        assert list(counts.users) == [*"cab"]
        assert np.array_equal(counts.matrix.toarray(), CELLS * 2)


def test_what_is_stored_in_an_unusual_type_is_read(tmp_path):
    mmwrite(tmp_path / "m.mtx", sparse.coo_array((CELLS * 2).astype(np.uint64)))
    assert np.array_equal(zf.read(tmp_path / "m.mtx").matrix.toarray(), CELLS * 2)
    padded = sparse.bsr_array(CELLS, blocksize=(3, 2))
    assert zf.read(padded, kind="ratings").nonzeros == zf.Counts.from_sparse(padded, kind="ratings").nonzeros == 4
    assert padded.nnz == 12
    huge = pl.DataFrame({"user": [2**100], "item": [1], "count": [2]}, schema=dict.fromkeys(ROWS, pl.Int128))
    assert pairs(zf.read(huge)) == {(2**100, 1): 2}


@pytest.mark.parametrize(
    ("row", "message"), [(["a", "x", "=1+1"], "formula in cell C3"), (["a", "#N/A", 2], r"item in row 3 .*cell B3")]
)
def test_a_cell_without_a_value_is_refused_by_name(write, row, message):
    with pytest.raises(zf.InputError, match=message):
        zf.read(write(workbook(visits=[["user", "item", "count"], ["a", "y", 1], row])))


def test_a_folder_that_keeps_old_versions_is_refused(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(zf.InputError, match="Delta Lake"):
        zf.read(tmp_path)


def test_only_row_numbers_are_no_ids():
    matrix = sparse.csr_array(CELLS)
    tables = zf.read(matrix), zf.Counts.from_sparse(matrix), zf.Counts.from_sparse(matrix, user_ids=range(3))
    assert [counts.has_user_ids for counts in (*tables, zf.read(pd.DataFrame(ROWS)))] == [False, False, True, True]


def as_npz(**arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


BAD = {
    "decimal comma": (MARKET.replace("1.5", "1,5"), "Line 5 .* ','"),
    "cut": (MARKET[:-6], "not a whole Matrix Market"),
    "too long": (MARKET + "2 2 2\n", "not a whole Matrix Market"),
    "outside": (MARKET.replace("3 2 3", "9 2 3"), "not a whole Matrix Market"),
    "negative": (MARKET.replace("3 2 3", "3 2 -3"), "negative value -3 in the cell of user '3' and item '2'"),
    "complex": ("%%MatrixMarket matrix coordinate complex general\n1 1 1\n1 1 2 3\n", "real numbers"),
    "plain npz": (as_npz(x=CELLS), "archive of 'x.npy'"),
    "indices": (as_npz(format=b"csr", shape=[1, 2], data=[1], indices=[10**6], indptr=[0, 1]), "not a whole SciPy"),
    "pickle": (as_npz(format=b"csr", shape=[1, 2], data=np.array([{}]), indices=[0], indptr=[0, 1]), "not a whole"),
    "parquet": (b"PAR1\0\0\0", "not a whole Parquet"),
    "hdf5": (b"\x89HDF\r\n\x1a\n\0", "not a whole h5ad"),
    "blank workbook": (workbook(), "empty"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_bad_file_of_another_form_is_refused_with_its_cause(write, content, message):
    with pytest.raises(zf.InputError, match=message):
        zf.read(write(content))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (CELLS, {}, "from_sparse"),
        (pl.Series([1]), {}, "not Series"),
        (pa.table({"user": ["a"], "item": [["x", "y"]]}), {}, "holds lists"),
        (sparse.csr_array(CELLS), {"user_column": "who"}, "is a matrix"),
    ],
)
def test_what_is_no_table_is_refused(source, options, message):
    with pytest.raises(zf.InputError, match=message):
        zf.read(source, **options)
