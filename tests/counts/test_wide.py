import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import zipfact as zf

WIDE = "user,tea,jazz,007\nbo,,0,2.5\nana,3,1,\ncy,0,NA,0\n"
PAIRS = {("ana", "tea"): 3, ("ana", "jazz"): 1, ("bo", "007"): 2.5}


def pairs(counts):
    return {(user, item): value for user, item, value in counts.to_frame().itertuples(index=False)}


def as_frame(**options):
    return pd.read_csv(io.StringIO(WIDE), **options)


@pytest.mark.parametrize(
    "content",
    [
        WIDE,
        WIDE.replace("user", ""),
        "Visits;by place\n\n" + WIDE.replace(",", ";").replace(".", ","),
        as_frame().iloc[:, ::-1].to_csv(index=False),
        as_frame().to_csv(),
        WIDE.replace("user,", "").replace(",\n", ",0\n"),
        as_frame(index_col=0).to_parquet(),
        as_frame(index_col=0).rename_axis(None).to_parquet(),
    ],
    ids=["plain", "blank corner", "title", "users last", "row numbers", "R", "parquet", "parquet's index"],
)
def test_a_wide_file_is_recognised(write, content):
    counts = zf.read(write(content))
    assert pairs(counts) == PAIRS
    assert (list(counts.users), counts.columns["item"]) == (["ana", "bo", "cy"], "each column")
    assert counts.hide(write(content)).unknown.nnz == 3


def test_a_wide_frame_is_recognised():
    indexed = as_frame(index_col=0)
    for frame in (
        as_frame(),
        indexed,
        indexed.rename_axis(None),
        indexed.rename_axis("who"),
        pl.from_pandas(as_frame()),
    ):
        assert pairs(zf.Counts.from_frame(frame)) == PAIRS


def test_a_frame_of_bare_numbers_has_its_index_for_users():
    cells = np.array([[1, 0, 2, 0], [0, 3, 0, 0], [1, 1, 0, 0]])
    assert np.array_equal(zf.read(pd.DataFrame(cells), wide=True).matrix.toarray(), cells)


def test_ticks_count_one_in_a_frame_and_are_refused_in_a_file(write):
    ticks = pd.get_dummies(pd.Series([*"abca"], index=[*"wxyz"]))
    assert pairs(zf.read(ticks)) == dict.fromkeys(zip("wxyz", "abca", strict=True), 1)
    with pytest.raises(zf.InputError, match="'True' in the cell of user 'w'"):
        zf.read(write(ticks.to_csv(index_label="user")))


def test_among_ratings_a_zero_is_data_and_a_blank_is_not(write):
    zeros = {("bo", "jazz"): 0, ("cy", "tea"): 0, ("cy", "007"): 0}
    assert pairs(zf.read(write(WIDE), kind="ratings")) == PAIRS | zeros


@pytest.mark.parametrize("items", ["id1,id2,id3", "week 1,week 2,week 3", "7,8,9"])
def test_items_may_be_named_like_ids_times_or_numbers(write, items):
    assert list(zf.read(write(f"user,{items}\n1,1,2,3\n2,0,0,1\n")).items) == items.split(",")


def test_words_that_name_roles_are_items_among_many(write):
    words = [*"abcdefghijk", "book", "customer", "time"]
    counts = zf.read(write(f"doc,{','.join(words)}\n" + "".join(f"{doc}{',1' * len(words)}\n" for doc in range(3))))
    assert (counts.shape, counts.total) == ((3, 14), 42)


@pytest.mark.parametrize(
    ("content", "wide", "long"),
    [
        ("user,tea,jazz\nana,3,1\nbo,4,2\n", 10, 3),
        ("user,10,20\nana,3,1\nbo,4,2\n", 10, 3),
        ("customer,book,toy,game\nana,3,1,1\nbo,4,2,1\n", 12, None),
        (",who,what,times\n0,5,7,1\n1,5,8,2\n", 28, 3),
        ("date,who,what,times\n2024-01-01,5,7,1\n2024-01-02,5,8,2\n", 28, 3),
        ("who,1,2,3\nana,4,5,6\n", 15, None),
    ],
)
def test_a_table_that_could_be_either_is_asked_about(write, content, wide, long):
    path = write(content)
    with pytest.raises(zf.InputError, match="--wide or --long"):
        zf.read(path)
    assert zf.read(path, wide=True).total == wide
    if long is not None:
        assert zf.read(path, wide=False).total == long


@pytest.mark.parametrize(
    "content",
    [
        "user,item,count,price,size\n1,5,2,9,9\n2,6,1,9,9\n",
        "who,what,count\n1,5,2\n2,6,1\n",
        "who,what,times\n1,5,2\n1,6,1\n",
        "1,5,2,881250949\n2,6,1,881250950\n",
    ],
)
def test_a_long_table_of_numbers_is_not_asked_about(write, content):
    assert zf.read(write(content)).total == 3


def test_a_small_long_frame_of_bare_numbers_is_not_asked_about():
    for frame in (pd.DataFrame([[1, 5, 1], [2, 6, 1]]), pd.DataFrame({"who": [1, 2], "what": [5, 6]})):
        assert pairs(zf.read(frame)) == {(1, 5): 1, (2, 6): 1}


def test_a_wide_table_with_a_user_twice_is_never_read_in_silence(write):
    path = write(WIDE.replace(",,", ",1,").replace("NA", "1").replace("1,\n", "1,1\n") + "ana,1,1,1\n")
    with pytest.raises(zf.InputError, match="--wide"):
        zf.read(path)
    with pytest.raises(zf.InputError, match="'ana' comes again in row 5"):
        zf.read(path, wide=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WIDE.replace("2.5", "many"), "'many' in the cell of user 'bo' and item '007'"),
        (WIDE.replace("jazz", "tea"), "'tea' .* comes twice"),
    ],
)
def test_a_bad_wide_table_is_refused(write, content, message):
    with pytest.raises(zf.InputError, match=message):
        zf.read(write(content), wide=True)


def test_totals_are_left_out_with_a_word(write):
    long = pd.DataFrame([(*pair, value) for pair, value in PAIRS.items()], columns=["user", "item", "count"])
    pivot = long.pivot_table("count", "user", "item", "sum", margins=True)
    for source in (
        pivot,
        pivot.rename_axis(None),
        write(pivot.to_csv(), "pivot"),
        write(pivot.iloc[::-1, ::-1].to_csv(), "totals first"),
        write(WIDE + "Grand Total,3,1,2.5\n", "row"),
        write(long.to_csv(index=False) + "Total,,412\n", "long"),
    ):
        with pytest.warns(zf.InputWarning, match="Left out the totals"):
            assert pairs(zf.read(source)) == PAIRS


def test_a_user_or_an_item_may_be_called_total(write):
    assert zf.read(write("user,a,b,total\nana,1,2,4\nall,0,4,1\n")).total == 12
    assert zf.read(write("user,item,count\nana,x,2\nTotal,y,2\n")).total == 4


@pytest.mark.parametrize("header", ["", "gene\tsymbol\t3\t4\t5\n"])
@pytest.mark.parametrize("wide", [None, True])
def test_genes_by_cells_are_transposed(write, header, wide):
    path = write(header + "E1\tA\t3\t0\t1\nE2\tB\t0\t2\t1\n")
    with pytest.raises(zf.InputError, match="--transpose"):
        zf.read(path, wide=wide)
    counts = zf.read(path, wide=wide, transpose=True)
    assert pairs(counts) == {("3", "E1"): 3, ("5", "E1"): 1, ("4", "E2"): 2, ("5", "E2"): 1}
    assert counts.item_attributes["title"].to_dict() == {"E1": "A", "E2": "B"}


def test_a_long_table_and_a_matrix_are_transposed_too(write):
    counts = zf.read(write(WIDE))
    assert pairs(zf.read(counts.to_frame(), transpose=True)) == {(i, u): value for (u, i), value in PAIRS.items()}
    assert np.array_equal(zf.read(counts.matrix, transpose=True).matrix.toarray(), counts.matrix.toarray().T)
