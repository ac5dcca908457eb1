"""The public data sets open as their makers published them."""

import pytest

import zipfact as zf

from support import ROOT

DATA = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets may not be redistributed")


@pytest.mark.parametrize(
    ("name", "items", "shape", "nonzeros", "attributes"),
    [
        ("yelp/visits.csv.gz", "yelp/items.csv", (7_135, 16_621), 285_608, ["region", "lat", "lon", "tags"]),
        ("gowalla/visits.csv.gz", "gowalla/items.csv", (5_628, 31_803), 378_968, ["region", "lat", "lon"]),
        ("movielens-1m/ratings.csv.gz", "movielens-1m/movies.dat", (6_040, 3_883), 1_000_203, ["tags", "title"]),
        ("movielens-100k/u.data", "movielens-100k/items.csv", (943, 1_682), 100_000, ["tags", "title"]),
        ("lastfm/user_artists.dat", "lastfm/items.csv", (1_892, 17_632), 92_834, ["tags", "title"]),
        ("coat/chosen.csv", None, (290, 300), 6_960, []),
        ("coat/random.csv", None, (290, 300), 4_640, []),
        ("tenx", None, (1_107, 507), 23_866, ["title"]),
    ],
)
@pytest.mark.slow
def test_sizes_are_as_published(name, items, shape, nonzeros, attributes):
    counts = zf.read(DATA / name, items=items and DATA / items)
    assert (counts.shape, counts.nonzeros, list(counts.item_attributes)) == (shape, nonzeros, attributes)


def test_movies_dat_gives_the_titles_and_tags_of_its_clean_copy(write):
    one = write("user,item\na,1\n")
    published, clean = (zf.read(one, items=DATA / "movielens-1m" / name) for name in ("movies.dat", "items.csv"))
    assert published.item_attributes.loc[clean.items].equals(clean.item_attributes)


@pytest.mark.parametrize(("name", "value", "rows"), [("fish.csv", "count", 250), ("biochemists.csv", "art", 915)])
def test_tables_for_regression(name, value, rows):
    assert zf.Counts.from_rows(DATA / "zip" / name, value=value).user_attributes.shape == (rows, 5)
