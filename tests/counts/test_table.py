import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import zipfact as zf
from zipfact.counts.holdout import dense_core, hold_out_cells

from support import masked_counts, small_counts, table


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, np.asarray])
def test_every_layout_gives_the_same_table(layout):
    assert np.array_equal(zf.Counts.from_sparse(layout(table())).matrix.toarray(), table())


def test_repeats_add_up_zeros_go_and_the_matrix_is_untouched():
    values, columns = np.array([1.0, 0, 2, 0.33]), np.array([2, 1, 2, 0], np.int64)
    matrix = sparse.csr_array((values.copy(), columns.copy(), [0, 4]), shape=(1, 3))
    counts = zf.Counts.from_sparse(matrix)
    assert (counts.matrix.indices.tolist(), counts.matrix.data.tolist()) == ([0, 2], [0.33, 3])
    assert counts.matrix.indices.dtype == zf.read(counts.to_frame()).matrix.indices.dtype == np.int32
    assert np.array_equal(matrix.data, values)
    assert np.array_equal(matrix.indices, columns)


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
def test_a_bad_value_is_refused_by_its_place(bad):
    with pytest.raises(zf.InputError, match="row 1, column 0"):
        zf.Counts.from_sparse(np.array([[1], [bad]]))
    with pytest.raises(zf.InputError, match="row 1 of"):
        zf.Counts.from_frame(pd.DataFrame({"user": [1, 2], "item": [1, 1], "count": [1, bad]}))


def test_ids_must_suit_the_matrix():
    with pytest.raises(zf.InputError, match="6 users but 2"):
        zf.Counts.from_sparse(table(), user_ids="ab")
    with pytest.raises(zf.InputError, match="more than once"):
        zf.Counts.from_sparse(table(), user_ids="abcdea")


def test_a_file_and_a_frame_in_any_row_order_give_one_table(tmp_path):
    counts = small_counts(15, 12)
    frame = counts.to_frame().sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "t.csv", index=False)
    for other in (zf.Counts.from_frame(frame), zf.read(tmp_path / "t.csv")):
        assert np.array_equal(other.matrix.toarray(), counts.matrix.toarray())


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0.1, 0.9), st.integers(0, 99))
def test_training_and_held_out_cells_make_up_the_table(users, items, share, seed):
    counts = small_counts(users, items, seed)
    train, held = hold_out_cells(counts, share, np.random.default_rng(seed))
    whole = train.matrix.toarray()
    assert not whole[held.rows, held.columns].any()
    assert train.unknown.nnz == len(held.rows)
    assert np.array_equal(held.stored, held.values > 0)
    whole[held.rows, held.columns] = held.values
    assert np.array_equal(whole, counts.matrix.toarray())


def test_held_out_cells_are_weighted_as_in_the_table_and_never_unknown():
    counts = zf.Counts.from_sparse(sparse.random_array((1000, 1000), density=0.001, rng=0))
    held = hold_out_cells(counts, 0.1, np.random.default_rng(0))[1]
    assert held.weights[held.stored].sum() / held.weights.sum() == pytest.approx(0.001)
    held = hold_out_cells(masked_counts(), 0.99, np.random.default_rng(0))[1]
    assert not masked_counts().unknown.toarray()[held.rows, held.columns].any()


@pytest.mark.parametrize(("kind", "repeated"), [("counts", 5), ("ratings", 3), ("binary", 1)])
def test_merging_keeps_positions_and_follows_the_kind(kind, repeated):
    def make(rows):
        return zf.Counts.from_frame(pd.DataFrame(rows, columns=["user", "item", "value", "region"]), kind=kind)

    older = make([(7, "x", 2, "Leeds"), (8, "y", 1, "York")]).hide([(7, "y"), (8, "x")])
    merged = older.merge(make([("7", "x", 3, "Leeds"), ("7", "y", 1, "York"), ("1", "a", 1, "Hull")]))
    assert (list(merged.users), list(merged.items)) == ([7, 8, "1"], ["x", "y", "a"])
    assert merged.matrix.toarray().tolist() == [[repeated, 1, 0], [0, 1, 0], [0, 0, 1]]
    assert np.argwhere(merged.unknown.toarray()).tolist() == [[1, 0]]
    assert merged.item_attributes["region"].tolist() == ["Leeds", "York", "Hull"]


def test_the_core_is_the_dense_block():
    values = table(60, 50, density=0.05)
    values[20:32, 5:13] = 1
    core = dense_core(zf.Counts.from_sparse(values), 12, 8)
    assert (list(core.users), list(core.items)) == (list(range(20, 32)), list(range(5, 13)))


@pytest.mark.parametrize(("kind", "repeated"), [("counts", 4), ("ratings", 3), ("binary", 1)])
def test_merging_may_keep_the_larger_count(kind, repeated):
    older, newer = (zf.Counts.from_sparse(np.array([row]), kind=kind) for row in ([4, 1, 0], [3, 1, 1]))
    assert older.merge(newer, overlap="max").matrix.toarray().tolist() == [[repeated, 1, 1]]
    assert newer.merge(older, overlap="max").total == (3 if kind == "binary" else 6)


def test_a_stored_zero_is_a_rating_and_no_count():
    matrix = sparse.csr_array(([0.0, 2], [0, 1], [0, 2]))
    assert [zf.read(matrix, kind=kind).nonzeros for kind in ("counts", "ratings")] == [1, 2]


def test_any_id_comes_back_whole():
    ids = [np.int64(3), -1, "NA", 2**53 + 1, 2**70]
    counts = zf.read(pd.DataFrame({"user": pd.Series(ids, dtype=object), "item": "x"}))
    merged = counts.merge(zf.read(pd.DataFrame({"user": [3, "a much longer id"], "item": "x"})))
    assert dict(merged.to_frame()[["user", "value"]].to_numpy()) == dict.fromkeys([*ids, "a much longer id"], 1) | {
        3: 2
    }
