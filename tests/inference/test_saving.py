import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.zoo import ZOO

from support import MODELS, ROOT, each_model, expected_counts, masked_counts, table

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


def test_ids_that_would_not_come_back_are_refused(tmp_path):
    fit = zf.fit(MODELS["bpf"], zf.Counts.from_sparse(table(), user_ids=[(0, u) for u in range(6)]))
    with pytest.raises(zf.InputError, match="tuple"):
        fit.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_fits_saved_by_earlier_releases_give_the_answers_they_gave(path):
    np.testing.assert_allclose(expected_counts(zf.load(path)), np.loadtxt(path.with_suffix(".txt"), ndmin=2), rtol=1e-5)


def test_every_model_has_such_a_fixture():
    assert {type(zf.load(path).model) for path in FIXTURES} == set(ZOO)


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


def rewrite(path, name, content):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, old in members.items():
            archive.writestr(member, content(old) if member == name else old)


@pytest.mark.parametrize(("change", "message"), [({"format_version": 99}, "newer"), ({"model": "mine"}, "model=")])
def test_a_newer_or_foreign_file_is_refused_by_name(saved, change, message):
    rewrite(saved, "zipfact.json", lambda old: json.dumps(json.loads(old) | change))
    with pytest.raises(zf.InputError, match=message):
        zf.load(saved)


@pytest.mark.parametrize("array", [np.array([print], dtype=object), np.ones((3, 3))], ids=["pickle", "wrong shape"])
def test_a_member_that_is_not_what_it_should_be_is_refused(saved, array):
    np.save(buffer := io.BytesIO(), array)
    rewrite(saved, "factors/user_taste/shape.npy", lambda _: buffer.getvalue())
    with pytest.raises(zf.InputError, match="damaged"):
        zf.load(saved)
