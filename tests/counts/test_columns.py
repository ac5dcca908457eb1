"""Nothing is guessed. The files in published/ have the forms of public data sets, with invented values."""

from pathlib import Path

import pandas as pd
import pytest

import zipfact as zf
from zipfact.counts.table import read_like

PUBLISHED = Path(__file__).with_name("published")
FIRST_TWO = {"user_column": "1", "item_column": "2", "value": "none"}


def facts(counts):
    return *counts.shape, counts.total, counts.kind


@pytest.mark.parametrize(
    ("names", "options", "wanted"),
    [
        ("retail.csv", {}, (3, 5, 33, "counts")),
        ("atomic.inter atomic-item-first.inter amazon.jsonl yelp.jsonl", {}, (3, 4, 24, "ratings")),
        ("book-ratings.csv", {}, (4, 4, 21, "ratings")),
        ("cell-ranger-2.h5.gz anndata-0.6.h5ad.gz lda-c.dat docword.txt r-write-table.txt", {}, (3, 4, 17, "counts")),
        ("log-normalised.h5ad.gz", {"value": "counts"}, (3, 4, 17, "counts")),
        ("feature-barcoding", {"value": "Antibody Capture"}, (3, 1, 2500, "counts")),
        ("filmtrust.txt", {"kind": "ratings"}, (3, 4, 22, "ratings")),
        ("purchases.csv events.csv events-bought.csv", {}, (3, 3, 7, "counts")),
        ("rated-twice.csv", {"repeats": "last"}, (2, 3, 13, "ratings")),
        ("rated-twice.csv", {"repeats": "first"}, (2, 3, 10, "ratings")),
    ],
)
def test_a_published_form_is_read(names, options, wanted):
    for name in names.split():
        assert facts(zf.read(PUBLISHED / name, **options)) == wanted, name


@pytest.mark.parametrize(
    ("name", "message", "options", "wanted"),
    [
        ("retail-blank-customer.csv", "1 of 8 rows .* --drop-missing-ids", {"drop_missing_ids": True}, (3, 5, 33)),
        ("foursquare-city.tsv", "'40.7011'.* --value none", FIRST_TWO, (3, 3, 7)),
        ("foursquare-global.tsv", "'540'.* --value none", {"value": "none"}, (3, 3, 7)),
        ("gowalla.tsv", "--item-column .* --value none", {"item_column": "5", "value": "none"}, (3, 3, 7)),
    ],
)
def test_a_published_form_is_refused_with_the_options_that_read_it(name, message, options, wanted):
    with pytest.raises(zf.InputError, match=message):
        zf.read(PUBLISHED / name)
    assert facts(zf.read(PUBLISHED / name, **options)) == (*wanted, "counts")


def test_other_types_of_feature_are_left_out_by_name():
    with pytest.warns(zf.InputWarning, match="'Antibody Capture'"):
        assert facts(zf.read(PUBLISHED / "feature-barcoding")) == (3, 4, 17, "counts")


def test_hdf5_of_another_layout_is_not_called_damaged():
    with pytest.raises(zf.InputError, match="HDF5 of another layout"):
        zf.read(PUBLISHED / "implicit-plays.hdf5.gz")


CELLS = {"u": ["a", "a", "b"], "i": ["x", "y", "x"], "n": [2, 3, 4], "t": ["2024-01-02"] * 3, "f": [0.5, 1.5, 2.5]}


def table_of(header, cells):
    return pd.concat([pd.Series(CELLS[kind]) for kind in cells], axis="columns").set_axis(header.split(","), axis=1)


@pytest.mark.parametrize(
    ("header", "cells", "total"),
    [
        ("who,what,listens", "uin", 9),
        ("wer,was,anzahl,datum", "uint", 9),
        ("user,item,plays_per_day", "uin", 9),
        ("user,title,year,rating", "uifn", 9),
        ("user,movie,movieId,item,count,score", "uffinf", 9),
        ("name,what,count", "uin", 9),
        ("user,item,price", "uif", 3),
        ("user,item,tz_offset,TransactionID,note", "uinnu", 3),
        ("date,user,what", "tui", 3),
    ],
)
def test_names_decide_and_then_position_where_there_is_no_choice(header, cells, total):
    counts = zf.read(table_of(header, cells))
    assert (list(counts.users), list(counts.items), counts.total) == (["a", "b"], ["x", "y"], total)


@pytest.mark.parametrize(
    ("header", "cells", "flag"),
    [
        ("user,item,listens,skips", "uinn", "--value"),
        ("user,item,listens,price", "uinf", "--value"),
        ("user,item,date,zone", "uitn", "--value"),
        ("order,user,item", "nui", "--value"),
        ("user,item,count,rating", "uinn", "--value"),
        ("user,artist,song,plays", "uiin", "--item-column"),
        ("user,basket,what,count", "uiin", "--item-column"),
        ("user,stamp,count", "utn", "--item-column"),
        ("user,depth,count", "ufn", "--item-column"),
        ("item,count,note", "inu", "--user-column"),
        ("who,what,where", "uiu", "--user-column"),
    ],
)
def test_any_other_table_is_refused_with_its_columns_a_row_and_the_flags(header, cells, flag):
    with pytest.raises(zf.InputError, match=f"columns are '{header.split(',')[0]}', .* first row is .* {flag} NAME"):
        zf.read(table_of(header, cells))


def test_value_none_holds_for_later_tables_and_pairs_need_no_value():
    counts = zf.read(table_of("user,item,rating", "uin"), value="none")
    assert facts(counts) == facts(read_like(table_of("user,item,rating", "uin"), counts)) == (2, 2, 3, "counts")
    assert zf.read(table_of("user,item", "ui")).hide(table_of("user,item,low,high", "uiff")).nonzeros == 0


def test_times_that_cannot_be_read_leave_repeats_to_the_rows_with_a_warning(write):
    with pytest.warns(zf.InputWarning, match="goes by row"):
        assert zf.read(write("user,item,rating,date\na,x,1,01/02/2024\na,x,5,02/01/2024\n"), repeats="last").total == 5


def test_workers_follow_the_same_rules(tmp_path):
    from distributed import Client

    rows = {"user": ["a", "a", None, "b"], "item": [*"xxxy"], "rating": [5, 2, 1, 3], "time": [9, 1, 2, 3], "count": 7}
    for at in (0, 1):
        pd.DataFrame(rows)[at::2].to_parquet(tmp_path / f"{at}.parquet")
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "set_as_default": False}
    with Client(processes=False, **local) as client:
        for options, message in (({}, "--value"), ({"value": "none"}, "--drop-missing-ids")):
            with pytest.raises(zf.InputError, match=message):
                zf.read_shards(tmp_path, client=client, **options)
        for options, total in (({"value": "none"}, 3), ({"value": "rating", "repeats": "last"}, 8)):
            held = zf.read_shards(tmp_path, client=client, drop_missing_ids=True, **options)
            here = zf.read(tmp_path, drop_missing_ids=True, **options)
            assert (held.total, held.columns) == (here.total, here.columns)
            assert held.matrix.source.tocsr().sum() == total
