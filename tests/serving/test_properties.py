"""What must hold of saving and serving for any table, ids and request."""

import json
import zipfile
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import zipfact as zf

from support import expected_counts
from support.archives import rewrite_manifest
from support.served import ITEMS, MODELS, fitted, scores, visits

pytestmark = pytest.mark.usefixtures("short_sampler")

IDS = st.one_of(st.text(min_size=1).filter(str.strip), st.integers(), st.sampled_from(["NA", "007", "=1", 2**53 + 1]))
TABLES = arrays(int, st.tuples(st.integers(1, 5), st.integers(2, 6)), elements=st.integers(0, 4)).filter(np.any)
FITS = st.sampled_from([*((name, "default") for name in MODELS), ("hpf", "gibbs"), ("zipf-item", "guide")]).map(
    lambda case: fitted(MODELS[case[0]], case[1])
)
SOME_ITEMS = st.lists(st.integers(0, 7), unique=True)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "m"


def ids(n):
    return st.lists(IDS, min_size=n, max_size=n, unique_by=lambda id_: str(id_).strip().casefold())


@st.composite
def any_counts(draw):
    values = draw(TABLES)
    users, items = (draw(ids(n)) for n in values.shape)
    counts = zf.Counts.from_sparse(
        values, user_ids=users, item_ids=items, kind=draw(st.sampled_from(["counts", "binary"]))
    )
    titles = draw(st.lists(st.none() | st.text(), min_size=len(items), max_size=len(items)))
    return replace(counts, item_attributes=pd.DataFrame({"title": titles}, index=counts.items))


@pytest.mark.slow
@given(any_counts(), st.sampled_from(["zip", "bpf", "hpf", "gr-zipf", "zipf-item", "nmf-kl", "nnm"]))
def test_any_fit_comes_back_with_its_ids_and_its_answers(path, counts, name):
    fit = zf.fit(MODELS[name], counts, sweeps=3)
    fit.save(path)
    back = zf.load(path)
    for side in ("users", "items"):
        assert list(map(repr, getattr(back.counts, side))) == list(map(repr, getattr(counts, side)))
    assert back.counts.to_frame().equals(counts.to_frame())
    lists = zf.recommend(back, list(counts.users), n=9, include_seen=True)
    assert lists.equals(zf.recommend(fit, n=9, include_seen=True))
    assert set(lists["item"]) == set(counts.items)


@settings(max_examples=40)
@given(FITS, st.data())
def test_a_file_with_any_bytes_changed_is_refused_or_unharmed(path, fit, data):
    fit.save(path)
    content = bytearray(path.read_bytes())
    first = data.draw(st.integers(0, len(content) - 1))
    content[first : first + data.draw(st.integers(0, 9))] = data.draw(st.binary(max_size=9))
    path.write_bytes(content)
    with suppress(zf.InputError):
        assert np.array_equal(scores(zf.load(path)), scores(fit))


def places_in(part, keys=()):
    entries = part.items() if isinstance(part, dict) else enumerate(part[:1]) if isinstance(part, list) else ()
    return [place for key, inner in entries for place in [(*keys, key), *places_in(inner, (*keys, key))]]


@pytest.mark.slow
@settings(max_examples=200)
@given(FITS, st.data(), JSON)
def test_a_manifest_with_any_value_changed_is_refused_or_can_be_served(path, fit, data, value):
    fit.save(path)
    with zipfile.ZipFile(path) as archive:
        places = places_in(json.loads(archive.read("zipfact.json")))
    rewrite_manifest(path, data.draw(st.sampled_from(places)), value)
    try:
        back = zf.load(path)
    except zf.InputError as error:
        assert str(path) in str(error)  # noqa: PT017
        return
    assert repr(back)
    assert np.isfinite(zf.recommend(back)["score"]).all()


@settings(max_examples=100)
@given(FITS, st.integers(0, 5), st.integers(1, 10), st.none() | SOME_ITEMS, SOME_ITEMS, st.data())
def test_a_list_is_the_best_of_what_the_request_allows(fit, user, n, pool, block, data):
    region, include_seen = data.draw(st.sampled_from([None, "Leeds", "York"])), data.draw(st.booleans())
    allowed = [
        item
        for item in sorted(range(8) if pool is None else pool)
        if item not in block and region in (None, ITEMS["region"][item]) and (include_seen or not visits()[user, item])
    ]
    found = zf.recommend(fit, user, n=n, pool=pool, block=block, region=region, include_seen=include_seen)
    expected = expected_counts(fit)[user]
    assert set(found["item"]) <= set(allowed)
    assert found["item"].is_unique
    assert found["rank"].tolist() == list(range(1, min(n, len(allowed)) + 1))
    np.testing.assert_allclose(found["score"], np.sort(expected[allowed])[::-1][:n], rtol=1e-5)
    np.testing.assert_allclose(found["score"], expected[found["item"].to_numpy(int)], rtol=1e-5)


@given(FITS, st.lists(st.integers(0, 5), min_size=1, max_size=8))
def test_a_users_list_does_not_depend_on_who_else_is_asked_for(fit, users):
    alone = pd.concat([zf.recommend(fit, user, n=3) for user in users])
    together = zf.recommend(fit, users, n=3)
    assert together["user"].tolist() == alone["user"].tolist()
    np.testing.assert_allclose(together["score"], alone["score"], rtol=1e-5)


@given(FITS, st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7)), min_size=1), st.floats(0.01, 0.9))
def test_predictions_keep_the_order_asked_and_a_surer_interval_is_wider(fit, pairs, level):
    narrow, wide = (zf.predict(fit, pairs, level=one, draws=20) for one in (level, level + 0.09))
    assert list(zip(wide["user"], wide["item"], strict=True)) == pairs
    assert (np.diff([wide["low"], narrow["low"], narrow["high"], wide["high"]], axis=0) >= 0).all()
    assert (wide.groupby(["user", "item"])["prediction"].agg(np.ptp) < 1e-5).all()
