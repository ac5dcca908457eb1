import io
import os
import pickle
import struct
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.registry import ZOO

from support import MODELS, ROOT, each_model, expected_counts, masked_counts, table
from support.archives import rewrite, rewrite_array, rewrite_manifest

pytestmark = pytest.mark.usefixtures("short_sampler", "short_search")

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("*.zipfact"))


@pytest.fixture
def saved(tmp_path):
    zf.fit(MODELS["bpf"], masked_counts()).save(tmp_path / "m.zipfact")
    return tmp_path / "m.zipfact"


@each_model()
def test_a_fit_comes_back_whole(model, tmp_path):
    fit = zf.fit(model, masked_counts(), seed=3)
    fit.save(tmp_path / "m")
    back = zf.load(tmp_path / "m")
    for name in ("model", "method", "objective_name", "converged", "seconds", "seed"):
        assert getattr(back, name) == getattr(fit, name)
    assert np.array_equal(back.objective, fit.objective)
    assert (back.counts.unknown != fit.counts.unknown).nnz == 0
    assert zf.recommend(back).equals(zf.recommend(fit))
    assert zf.predict(back, [(1, 1)]).equals(zf.predict(fit, [(1, 1)]))


def test_ids_and_attributes_come_back_as_they_were(tmp_path):
    ids = [np.int64(3), -1, 2**53 + 1, 2**70, "NA", "a much longer id\0"]
    items = pd.DataFrame({"item": [0, 1], "region": ["Leeds", None], "lat": [None, 53.8]})
    zf.fit(MODELS["bpf"], zf.Counts.from_sparse(table(), user_ids=ids, items=items)).save(tmp_path / "m")
    back = zf.load(tmp_path / "m")
    assert zf.recommend(back, ids, n=1, include_seen=True)["user"].tolist() == ids
    assert back.counts.item_attributes.stack().dropna().to_dict() == {(0, "region"): "Leeds", (1, "lat"): 53.8}


def test_a_file_object_serves_as_well_as_a_path(saved):
    fit, buffer = zf.load(saved), io.BytesIO()
    fit.save(buffer)
    buffer.seek(0)
    assert zf.recommend(zf.load(buffer)).equals(zf.recommend(fit))
    with saved.open("rb") as stream:
        assert np.array_equal(zf.load(stream).objective, fit.objective)
    with pytest.raises(zf.InputError, match="The file is damaged"):
        zf.load(io.BytesIO(b"PK"))
    for call in (fit.save, zf.load):
        with pytest.raises(zf.InputError, match="binary mode, not StringIO"):
            call(io.StringIO())


def test_ids_that_would_not_come_back_are_refused(tmp_path):
    fit = zf.fit(MODELS["bpf"], zf.Counts.from_sparse(table(), user_ids=[(0, u) for u in range(6)]))
    with pytest.raises(zf.InputError, match="tuple"):
        fit.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_fits_saved_by_earlier_releases_give_the_answers_they_gave(path):
    np.testing.assert_allclose(expected_counts(zf.load(path)), np.loadtxt(path.with_suffix(".txt"), ndmin=2), rtol=1e-5)


@pytest.mark.parametrize("name", ["bpf", "gr-zipf"])
def test_ratings_are_predicted_as_they_were_when_the_fit_was_saved(name, tmp_path):
    path = ROOT / "tests" / "fixtures" / f"v3-rated-{name}-default.zipfact"
    zf.load(path).save(tmp_path / "m")
    old = zf.load(tmp_path / "m")
    pairs, wanted = old.counts.to_frame(), np.loadtxt(path.with_suffix(".values"))
    np.testing.assert_allclose(zf.predict(old, pairs)["prediction"], wanted, rtol=1e-5)
    assert not np.allclose(zf.predict(replace(old, on_scale=True), pairs)["prediction"], wanted)


def test_every_model_has_such_a_fixture():
    assert {type(zf.load(path).model) for path in FIXTURES} == {*ZOO, zf.models.Stack}


def test_a_cut_or_flipped_file_is_refused_or_harmless(saved):
    whole, wanted = saved.read_bytes(), expected_counts(zf.load(saved))
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(zf.InputError, match="damaged"):
            zf.load(saved)
    for at in range(0, len(whole), 23):
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            back = zf.load(saved)
        except zf.InputError:
            continue
        assert np.array_equal(expected_counts(back), wanted)


def assert_refused(path, message="damaged"):
    with pytest.raises(zf.InputError, match=f"{path}.*{message}"):
        zf.load(path)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ("format_version", 99, "newer"),
        ("format_version", 0, "damaged"),
        ("format_version", 1.5, "damaged"),
        ("model", "mine", "model="),
        ("model", "os.system", "model="),
        ("settings sharpness", 1, "'sharpness'.*Upgrade"),
        ("settings __class__", "int", "'__class__'"),
        ("settings factors", 10**9, "damaged: factors"),
        ("settings factors", 3, "damaged"),
        ("posterior families user_taste", "eval", "damaged"),
        ("posterior form", "pickle", "damaged"),
        ("counts users", [0] * 6, "damaged"),
        ("counts users", "abcdef", "damaged"),
        ("counts users", [[user] for user in range(6)], "damaged"),
        ("counts kind", "stars", "damaged"),
        ("counts item_attributes region", ["Leeds"], "damaged"),
        ("counts item_attributes lat", ["north"] * 8, "damaged"),
        ("method", "\x1b[2J", "damaged"),
        ("converged", "yes", "damaged"),
    ],
    ids=str,
)
def test_a_manifest_that_is_newer_foreign_or_wrong_is_refused_by_name(saved, keys, value, message):
    rewrite_manifest(saved, keys.split(), value)
    assert_refused(saved, message)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("factors/user_taste/shape", np.ones((3, 3))),
        ("factors/user_taste/shape", np.full((6, 2), "1")),
        ("factors/user_taste/shape", lambda old: old.astype(complex)),
        ("factors/user_taste/shape", lambda old: old * np.nan),
        ("factors/item_taste/rate", lambda old: old * np.inf),
        ("factors/item_taste/rate", lambda old: old * 0),
        ("objective", np.ones(0)),
        ("objective", lambda old: old * np.nan),
        ("matrix/data", lambda old: -old),
        ("matrix/indices", lambda old: old + 1),
        ("matrix/indices", lambda old: old * 0),
        ("matrix/indptr", lambda old: np.r_[0, 10**6, old[2:]]),
        ("unknown/indptr", np.array([0, 10**6, 0, 0, 0, 0, 0])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_that_is_not_what_it_should_be_is_refused(saved, name, array):
    rewrite_array(saved, name, array)
    assert_refused(saved)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: rewrite_array(path, "affinity", lambda old: old[1:]),
        lambda path: rewrite_array(path, "affinity", lambda old: old * np.nan),
        lambda path: rewrite_manifest(path, ["affinity", "shape"], 0),
        lambda path: rewrite_manifest(path, ["affinity", "tags", 0], "a tag that no item has"),
        lambda path: rewrite_manifest(path, ["affinity"], None),
        lambda path: rewrite_manifest(path, ["settings", "tags"], False),
    ],
)
def test_an_affinity_that_does_not_suit_its_fit_is_refused(saved, harm):
    saved.write_bytes((ROOT / "tests" / "fixtures" / "v3-regional-affinity-default.zipfact").read_bytes())
    assert zf.load(saved).affinity is not None
    harm(saved)
    assert_refused(saved)


def test_a_file_from_a_machine_of_the_other_byte_order_opens(saved):
    wanted = zf.recommend(zf.load(saved))
    for name in ("matrix/indices", "factors/user_taste/shape"):
        rewrite_array(saved, name, lambda old: old.astype(old.dtype.newbyteorder()))
    assert zf.recommend(zf.load(saved)).equals(wanted)


def test_loading_runs_nothing(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    rewrite_array(saved, "objective", np.array([Trap()]))
    assert_refused(saved)
    saved.write_bytes(pickle.dumps(Trap()))
    assert_refused(saved)
    assert not (tmp_path / "sprung").exists()
    pickle.loads(saved.read_bytes())
    assert (tmp_path / "sprung").exists()


def test_files_of_other_programs_are_refused_by_name(tmp_path):
    np.savez(tmp_path / "m.npz", factors=np.ones(3))
    for path in (tmp_path / "m.npz", ROOT / "examples" / "visits.csv"):
        assert_refused(path, "not a zipfact model")
    assert_refused(tmp_path, "Check the path")


def padded(path, compression=zipfile.ZIP_DEFLATED):
    rewrite(path, "zipfact.json", lambda old: old + b" " * 40_000_000, compression)


def padded_in_secret(path):
    padded(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, 1000)  # the unpacked size of the first member
    path.write_bytes(content)


def with_a_huge_header(path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**9,)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    rewrite(path, "objective.npy", lambda _: buffer.getvalue())


@pytest.mark.parametrize(
    "inflate",
    [
        padded,
        padded_in_secret,
        with_a_huge_header,
        lambda path: rewrite(path, "zipfact.json", bytes, zipfile.ZIP_BZIP2),
        lambda path: rewrite(path, "zipfact.json", lambda _: b"[" * 100_000),
    ],
)
def test_a_small_file_that_would_take_much_memory_is_refused_in_little(saved, inflate):
    inflate(saved)
    tracemalloc.start()
    assert_refused(saved)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


def test_a_fit_whose_attributes_would_shrink_like_that_still_comes_back(tmp_path):
    items = pd.DataFrame({"item": range(8), "title": "a" * 5_000_000})
    zf.fit(MODELS["bpf"], zf.Counts.from_sparse(table(), items=items)).save(tmp_path / "m")
    assert zf.load(tmp_path / "m").counts.item_attributes["title"].str.len().sum() == 40_000_000
