"""A small file that claims to be huge is refused before the memory is taken, and real sizes are not."""

import gzip
import io
import tracemalloc
import zipfile

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import zipfact as zf
from zipfact.counts import limits


def market(size, layout="coordinate"):
    return f"%%MatrixMarket matrix {layout} real general\n{size}\n1 1 1\n".encode()


def zipped(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def npy(value, shape=None):
    stream, value = io.BytesIO(), np.array(value)
    header = {"descr": value.dtype.str, "fortran_order": False, "shape": shape or value.shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + value.tobytes()


def npz(shape=(1, 1), entries=1):
    parts = {"format": npy(b"coo"), "shape": npy(shape), "data": npy([1], (entries,)), "row": npy([0]), "col": npy([0])}
    return zipped({f"{name}.npy": content for name, content in parts.items()})


def sheet_with(rows):
    stream = io.BytesIO()
    openpyxl.Workbook().save(stream)
    with zipfile.ZipFile(stream) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    space = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    sheet = f'<worksheet xmlns="{space}"><sheetData>{rows}</sheetData></worksheet>'
    return zipped({**members, "xl/worksheets/sheet1.xml": sheet})


def cell(column, row):
    return f'<row r="{row}"><c r="{column}{row}"><v>1</v></c></row>'


def h5ad():
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        file.create_dataset("X", (10**6, 10**6), "f4", chunks=(10, 10))
    return stream.getvalue()


def constant_parquet(millions, columns):
    stream, rows = io.BytesIO(), pa.table({str(at): pa.nulls(10**6, pa.int8()) for at in range(columns)})
    parquet.write_table(pa.concat_tables([rows] * millions), stream)
    return stream.getvalue()


BOMBS = {
    "matrix rows": (lambda: market(f"{10**12} 5 1"), "claims 1,000,000,000,000 rows .* Correct its shape"),
    "matrix entries": (lambda: market(f"5 5 {10**12}"), "claims 1,000,000,000,000 entries"),
    "dense matrix": (lambda: market(f"{10**6} {10**6}", "array"), "claims 1,000,000,000,000 entries"),
    "npz rows": (lambda: npz(shape=(10**12, 5)), "claims 1,000,000,000,000 rows"),
    "npz entries": (lambda: npz(entries=10**12), "claims 1,000,000,000,000 entries"),
    "gzip": (lambda: gzip.compress(b"a,x\n" * 2**20) * 2_000, "over 200 times its size .* gunzip"),
    "xlsx": (lambda: sheet_with(" " * 40_000_000), "over 200 times its size .* CSV"),
    "far corner": (
        lambda: sheet_with(cell("XFD", 1) + "".join(cell("A", row) for row in range(2, 5_000))),
        "nearly empty",
    ),
    "padding": (lambda: b"a," * 50_000 + b"\na" * 100_000, "nearly empty"),
    "h5ad": (h5ad, "over 200 times its size"),
    "parquet": (lambda: constant_parquet(40, 1), "claims 40,000,000 entries"),
    "wide parquet": (lambda: constant_parquet(1, 40), "over 200 times its size"),
}


@pytest.mark.parametrize(("make", "message"), BOMBS.values(), ids=BOMBS)
def test_a_claim_past_the_limits_is_refused_in_little_memory(write, make, message):
    path = write(make())
    tracemalloc.start()
    try:
        with pytest.raises(zf.InputError, match=message):
            zf.read(path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_sheet_is_not_searched_for_a_row_that_it_cannot_have(write):
    with pytest.raises(zf.InputError, match="limit of a sheet"):
        zf.read(write(sheet_with(cell("A", 10**12))))


def test_the_same_files_with_true_claims_are_read(write):
    assert [zf.read(write(content)).shape for content in (market("5 5 1"), npz(shape=(5, 5)))] == [(5, 5)] * 2


def test_a_file_past_the_limit_is_refused_unread(write, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 10)
    with pytest.raises(zf.InputError, match="GB, which is the limit"):
        zf.read(write("user,item\na,x\n"))


def test_the_limits_lie_above_real_use():
    plays = 48_373_586  # the Million Song Dataset's, which take 3 GB as text
    limits.require_growth("plays", 500_000_000, 3_000_000_000, "")
    limits.require_pairs("plays", plays, room=3_000_000_000)
    limits.require_filled("plays", plays, 3, 3_000_000_000)
    limits.require_shape("unfiltered cells", (36_601, 6_794_880), 1_000)
