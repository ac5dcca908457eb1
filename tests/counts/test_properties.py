"""Whatever the ids, and however a table is saved or split, no pair is lost, added or changed."""

import contextlib
import csv
import gzip
import io
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.io import mmwrite

import zipfact as zf
from zipfact.counts import splits
from zipfact.counts.holdout import nth_free
from zipfact.counts.ids import as_cell

AWKWARD = ["NA", "nan", "null", "007", "7", "7.0", "-1", "1e5", "=1+1", "TRUE", "#1", str(2**63 + 1), "2024-01-02"]
ids = st.sampled_from(AWKWARD) | st.text("abé€0 ,;|\t\"'\\=", min_size=1, max_size=6).map(str.strip).filter(bool)
tables = st.lists(st.tuples(ids, ids, st.integers(1, 4000).map(lambda n: n / 4)), min_size=1, max_size=12)
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "table"


def pairs(counts):
    return {(user, item): value for user, item, value in counts.to_frame().itertuples(index=False)}


def summed(rows):
    totals = Counter()
    for user, item, value in rows:
        totals[user, item] += value
    return totals


def as_frame(rows):
    return pd.DataFrame(rows, columns=["user", "item", "count"])


def as_xlsx(rows):
    stream = io.BytesIO()
    with pd.ExcelWriter(stream, engine="openpyxl") as writer:
        as_frame(rows).to_excel(writer, index=False)
        for cell in (cell for row in writer.book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    return stream.getvalue()


def as_npz(rows):
    stream = io.BytesIO()
    sparse.save_npz(stream, zf.read(as_frame(rows)).matrix, compressed=False)
    return stream.getvalue()


def as_market(rows):
    stream = io.BytesIO()
    mmwrite(stream, zf.read(as_frame(rows)).matrix)
    return stream.getvalue()


@st.composite
def saved_texts(draw, rows):
    separator, order = draw(st.sampled_from(",;\t|")), draw(st.permutations(range(3)))
    mark = draw(st.sampled_from(".,")) if separator == ";" else "."
    names = [draw(st.sampled_from([name, name.upper(), f" {name.title()} "])) for name in ("user", "item", "count")]
    lines = [names, *([user, item, str(value).replace(".", mark)] for user, item, value in rows)]
    lines = [[line[at] for at in order] for line in lines]
    for extra in draw(st.lists(st.sampled_from([[], ["", "", ""]]), max_size=3)):
        lines.insert(draw(st.integers(0, len(lines))), extra)
    stream, quoting = io.StringIO(), draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    ending = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    stream.write(draw(st.sampled_from(["", f"Visits, by day; all shops{ending}"])))
    csv.writer(stream, delimiter=separator, quoting=quoting, lineterminator=ending).writerows(lines)
    raw = stream.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    return gzip.compress(raw) if draw(st.booleans()) else raw


@settings(max_examples=60)
@given(tables, st.data())
def test_text_saved_in_any_way_reads_back(path, rows, data):
    path.write_bytes(data.draw(saved_texts(rows)))
    assert pairs(zf.read(path)) == summed(rows)


@given(tables, st.sampled_from([as_xlsx, lambda rows: as_frame(rows).to_parquet()]))
def test_a_workbook_or_parquet_file_reads_back(path, rows, save):
    path.write_bytes(save(rows))
    assert pairs(zf.read(path)) == summed(rows)


@given(tables, st.sampled_from([None, 0]))
def test_a_wide_table_reads_back_or_is_asked_about(path, rows, fill):
    as_frame(rows).pivot_table("count", "user", "item", "sum", fill).to_csv(path)
    # A file with a semicolon or a tab on every line could as well be separated by those.
    assume(not any(all(mark in line for line in path.read_text("utf-8").splitlines()) for mark in ";\t"))
    assert pairs(zf.read(path, wide=True)) == summed(rows)
    if len({item for _, item, _ in rows}) > 1:  # with one item it is a long table too
        with contextlib.suppress(zf.InputError):
            assert pairs(zf.read(path)) == summed(rows)


@settings(max_examples=150)
@given(st.sampled_from(["csv", "gzip", "parquet", "xlsx", "npz", "market"]), st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(path, saved_forms, form, data):
    raw = saved_forms[form]
    at, lost = data.draw(st.integers(0, len(raw))), data.draw(st.sampled_from([0, 1, 2, len(raw)]))
    path.write_bytes(raw[:at] + data.draw(st.binary(max_size=2)) + raw[at + lost :])
    with warnings.catch_warnings(), contextlib.suppress(zf.InputError):
        warnings.simplefilter("ignore", zf.InputWarning)
        matrix = zf.read(path).matrix
        matrix.check_format(full_check=True)
        assert (np.isfinite(matrix.data) & (matrix.data >= 0)).all()


@pytest.fixture(scope="module")
def saved_forms():
    rows = [("ana", "x", 2), ("bo", "y", 1.5), ("ana", "y", 3)]
    text = as_frame(rows).to_csv(index=False).encode()
    forms = {"parquet": as_frame(rows).to_parquet(), "xlsx": as_xlsx(rows), "npz": as_npz(rows)}
    return {"csv": text, "gzip": gzip.compress(text, mtime=0), "market": as_market(rows), **forms}


@settings(max_examples=100)
@given(st.lists(st.text("'=+-@ \t\r1a", max_size=4), unique=True))
def test_no_two_ids_share_a_spelling_and_none_is_a_formula(texts):
    cells = [as_cell(text) for text in texts]
    assert len(set(cells)) == len(texts)
    assert all(not cell.lstrip().startswith(tuple("=+-@")) or float(cell) < 0 for cell in cells)


@given(tables, st.sampled_from(["counts", "ratings", "binary"]), st.floats(0.05, 0.95), seeds)
def test_every_split_parts_the_pairs_in_two(rows, kind, share, seed):
    rng, frame = np.random.default_rng(seed), as_frame(rows)
    names = frame["item"].unique()
    items = pd.DataFrame({"item": names, "lat": rng.uniform(size=len(names)), "lon": 0.0})
    counts = zf.read(frame, items=items, kind=kind, repeats="last")
    region, home = rng.integers(-1, 2, counts.shape[1]), rng.integers(0, 2, counts.shape[0])
    masks = [
        splits.at_random(counts, share, rng),
        splits.from_each_user(counts, share, rng),
        splits.by_location(counts, share, rng),
        splits.trips(counts, region, home, share, rng),
    ]
    for train, test in [*(splits.split_at(counts, mask) for mask in masks), splits.listed(counts, frame[:2])]:
        assert not pairs(train).keys() & pairs(test).keys()
        assert pairs(train) | pairs(test) == pairs(counts)
        assert train.shape == test.shape == counts.shape
    assert masks[0].sum() == round(share * counts.nonzeros)
    for mask in masks[1:]:
        assert np.diff(splits.split_at(counts, mask).train.matrix.indptr).all()  # no user loses every pair


@given(st.lists(st.integers(0, 5), min_size=2).filter(lambda times: len(set(times)) > 1), st.floats(0.05, 0.95))
def test_the_latest_pairs_all_follow_the_others(times, share):
    times = np.array(times, float)
    held = splits.latest(times, share)
    assert times[held].min() > times[~held].max()


@given(st.sets(st.integers(0, 30)))
def test_free_cells_are_counted_in_order(taken):
    free = sorted(set(range(40)) - taken)
    assert nth_free(np.array(sorted(taken), int), np.arange(len(free))).tolist() == free
