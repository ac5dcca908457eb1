import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.counts import splits
from zipfact.counts.columns import Table
from zipfact.counts.times import read_times


def pairs_of(counts):
    return {(user, item): value for user, item, value in counts.to_frame().itertuples(index=False)}


def on_a_line(positions, users):
    """Every user has visited every item."""
    items = pd.DataFrame({"item": range(len(positions)), "lat": 0.1, "lon": positions})
    return zf.Counts.from_sparse(np.ones((users, len(positions))), items=items)


def test_a_trip_is_all_of_one_stay_away_from_home():
    region = np.repeat([0, 1, 2, -1], [5, 3, 3, 3])
    stays = {
        "home only": [0, 1, 2, 3],
        "short": [0, 1, 2, 5],
        "two trips": range(11),
        "nowhere": [0, 1, 2, 3, 11, 12, 13],
    }
    stays["never at home"] = [5, 6, 7]
    counts = zf.Counts.from_sparse(np.array([np.isin(range(14), list(items)) for items in stays.values()]))
    found = set()
    for seed in range(12):
        held = splits.trips(counts, region, np.zeros(5, int), 1.0, np.random.default_rng(seed))
        found.add(tuple(pairs_of(splits.split_at(counts, held).test)))
    assert found == {((2, 5), (2, 6), (2, 7)), ((2, 8), (2, 9), (2, 10))}


def test_each_user_loses_a_fifth_but_none_of_fewer_than_three():
    degrees = [0, 2, 3, 9, 10, 15]
    counts = zf.Counts.from_sparse(np.arange(15) < np.array(degrees)[:, None])
    test = splits.split_at(counts, splits.from_each_user(counts, 0.2, np.random.default_rng(0))).test
    assert np.diff(test.matrix.indptr).tolist() == [0, 0, 1, 1, 2, 3]


@pytest.mark.parametrize("positions", [[0, 0, 0, 0, 10], [1, 2, 4, 8, 16], [0.1] * 5])
def test_far_items_are_held_out_with_the_papers_probabilities(positions):
    counts = on_a_line(positions, users=20_000)
    held = splits.by_location(counts, 0.2, np.random.default_rng(0)).reshape(counts.shape)
    distance = (np.array(positions) - np.mean(positions)) ** 2
    wanted = (distance / distance.sum() + 0.02) / 1.1 if np.ptp(positions) else 0.2
    np.testing.assert_allclose(held.mean(axis=0), wanted, atol=0.012)


def test_pairs_of_one_moment_stay_together():
    assert splits.latest(np.array([3.0, 1, 2, 2, 2, 3, 1, 1, 1, 1]), 0.3).tolist() == [1, 0, 0, 0, 0, 1, 0, 0, 0, 0]
    with pytest.raises(zf.InputError, match="same time"):
        splits.latest(np.ones(4), 0.2)


LOG = """user,item,amount,day
a,x,5,2024-06-01
a,x,2,2024-02-01
a,x,3,2024-01-01
b,x,4,2024-01-05
a,y,0,2023-01-01
b,y,1,2024-05-01
b,y,2,2024-07-01
b,x,1,2024-05-01
"""


@pytest.mark.parametrize(
    ("options", "train", "test"),
    [
        ({"kind": "counts"}, {"ax": 5, "bx": 4}, 3),
        ({"kind": "binary"}, {"ax": 1, "bx": 1}, 1),
        ({"kind": "ratings", "repeats": "last"}, {"ax": 2, "ay": 0, "bx": 4}, 2),
        ({"kind": "ratings", "repeats": "first"}, {"ax": 3, "ay": 0, "bx": 4}, 1),
    ],
)
def test_no_row_after_the_cut_reaches_the_training_part(write, options, train, test):
    header, *rows = LOG.splitlines()
    by_day = write("\n".join([header, *sorted(rows, key=lambda row: row[-10:])]), "sorted.csv")
    counts = zf.read(by_day, value="amount", **options)
    split = splits.in_time(counts, splits.timed_rows(counts, write(LOG)), 0.3)
    assert {"".join(pair): value for pair, value in pairs_of(split.train).items()} == train
    assert pairs_of(split.test) == {("b", "y"): test}


@pytest.mark.parametrize(
    "row", ["a,x,5,2024-06-01\n", "b,x,4,2024-01-05\na,y,0,2023-01-01\nb,y,1,2024-05-01\nb,y,2,2024-07-01\n"]
)
def test_times_from_rows_that_do_not_make_the_counts_are_refused(write, row):
    counts = zf.read(write(LOG), value="amount")
    with pytest.raises(zf.InputError, match="do not add up"):
        splits.timed_rows(counts, write(LOG.replace(row, ""), "other.csv"))


def test_a_listed_pair_that_the_counts_lack_is_tested_with_its_own_value(write):
    counts = zf.read(write("user,item,rating\na,x,0\na,y,4\nb,x,2\n"))
    with pytest.warns(zf.InputWarning, match="Left out 1 of the rows"):
        train, test = splits.listed(counts, write("item;user;rating\nx;a;0\nx;a;0\ny;b;5\ny;zed;1\n", "held.csv"))
    assert pairs_of(train) == {("a", "y"): 4, ("b", "x"): 2}
    assert pairs_of(test) == {("a", "x"): 0, ("b", "y"): 5}
    with pytest.raises(zf.InputError, match="has no rating"):
        splits.listed(counts, pd.DataFrame({"user": ["b"], "item": ["y"]}))
    with pytest.raises(zf.InputError, match="same ids"):
        splits.listed(counts, pd.DataFrame({"user": ["x"], "item": ["a"]}))


def test_dropping_rare_items_can_make_a_user_rare():
    counts = zf.Counts.from_sparse(np.array([[1, 1, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]]))
    kept = splits.without_rare(counts, 2, 2)
    assert (list(kept.users), list(kept.items)) == ([0, 1], [0, 1])
    with pytest.raises(zf.InputError, match="Nothing is left"):
        splits.without_rare(counts, 3)


def times_of(cells, spelling=None):
    return read_times(Table(pd.DataFrame({"time": cells})), "time", spelling)


DAYS = pd.to_datetime(["2024-02-01 09:05", "2024-01-02 21:30", "2023-12-31 00:00", "2024-05-05 12:00"])


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f", "%Y/%m/%d", "%Y.%m.%d %H:%M", "%Y-%m-%d %H:%M UTC"),
        *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%d-%m-%Y", "%d/%m/%y", "%m/%d/%y %I:%M %p", "%d.%m.%y"),
        *("%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%A, %d %B %Y", "%a %b %d %H:%M:%S +0000 %Y", "%b %d, %y"),
    ],
)
def test_dates_as_people_spell_them(spelling):
    wanted = DAYS if "%M" in spelling else DAYS.normalize()
    assert list(pd.to_datetime(times_of(DAYS.strftime(spelling)), unit="s")) == list(wanted)


@pytest.mark.parametrize(
    "cells",
    [
        ["20240201", "20240102", "20231231"],
        ["1706778300", "1704231000", "999999999"],
        ["45323,4", "45293,9", "45291"],
        ["2024-02-01", "2 Jan 2024", "31/12/2023"],
        ["1st Feb 2024", "January 2nd, 2024", "31. 12. 2023"],
        ["2024-01-01T09:00-05:00", "2024-01-01T13:00Z", "2024-01-01T14:00+02:00"],
        DAYS[:3],
        DAYS[:3].tz_localize("Asia/Tokyo"),
        DAYS[:3].date,
        [3, 2, 1],
    ],
)
def test_times_keep_their_order(cells):
    assert (np.diff(times_of(cells)) < 0).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "'01/02/2024' in row 0 .* --time-format"),
        (["13/02/2024", "02/13/2024"], "day first"),
        (["2024-01-02", ""], "'' in row 1"),
        ([pd.Timestamp("2024-01-02"), pd.NaT], "row 1"),
        (["2024-01-02", "2024-02-30"], "row 1"),
        (["31012024", "01022024"], "--time-format"),
        (["10:30", "11:45"], "with a year"),
        (["3 May", "4 May 10:30"], "with a year"),
        (["2024-01-02", "today"], "row 1"),
        (["1706778300", "1706778301", "2024-01-02"], "row 2"),
    ],
)
def test_a_doubtful_time_is_refused(cells, message):
    with pytest.raises(zf.InputError, match=message):
        times_of(cells)


def test_a_format_settles_day_and_month():
    cells = ["01/02/2024", "02/01/2024"]
    assert np.diff(times_of(cells, "%d/%m/%Y")) < 0 < np.diff(times_of(cells, "%m/%d/%Y"))
    with pytest.raises(zf.InputError, match="no time format"):
        times_of(cells, "%Q")
