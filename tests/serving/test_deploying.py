"""Vectors, fits without their history, and the size of a regional file."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference.updates.regional import condensing

from support import REGRESSION, small_rows
from support.served import MODELS, each_fit, fitted, scores, visits

NEW = pd.DataFrame({"user": "ana", "item": [1, 3]})


@each_fit(factor_models=True)
def test_the_dot_product_of_the_vectors_is_the_score_or_is_refused(fit):
    for by in ("expected", "taste"):
        try:
            found = zf.vectors(fit, by=by)
        except zf.InputError as error:
            is_bent = fit.model.name in ("gr-zipf", "amp-zipf", "hurdle") or fit.model.stars
            assert (by, is_bent, "'taste'" in str(error)) == ("expected", True, True)  # noqa: PT017
        else:
            np.testing.assert_allclose(found.users @ found.items.T, scores(fit, by=by), rtol=1e-5)


@pytest.fixture(scope="module")
def cities():
    """Three cities of 40 neighbourhoods. Each user keeps to a few of those, and to one tag."""
    rng, place, tag = np.random.default_rng(0), np.arange(480) // 4, np.arange(480) % 12
    items = {"region": place // 40, "district": place // 8, "neighbourhood": place, "tags": tag}
    near = abs(rng.integers(120, size=(450, 1)) - place) < 8
    rates = np.where(near, 0.3, 0.005) * np.where(np.arange(450)[:, None] % 12 == tag, 3, 0.2)
    counts = zf.Counts.from_sparse(rng.poisson(rates), items=pd.DataFrame({"item": range(480), **items}))
    return counts.hide([(0, 5), (7, 400)])


@pytest.fixture(scope="module")
def regional(cities):
    fit = zf.fit(zf.models.Regional(factors=2, gate=True), cities, sweeps=40)
    assert fit.affinity
    return fit


def test_wide_terms_are_kept_where_there_is_room_and_named_where_there_is_not(regional):
    whole, some = scores(regional), zf.vectors(regional, [7, 3], region="1")
    assert (some.user_ids.tolist(), some.item_ids.tolist()) == ([7, 3], list(range(160, 320)))
    np.testing.assert_allclose(some.users @ some.items.T, whole[[7, 3], 160:320], rtol=1e-5)
    with pytest.warns(zf.FitWarning, match="within 20 columns"):
        narrow = zf.vectors(regional, max_width=20)
    assert set(narrow.left_out) == {"user_affinity", "user_district", "user_neighbourhood"}
    plain = replace(regional, model=replace(regional.model, districts=False, neighbourhoods=False), affinity=None)
    np.testing.assert_allclose(narrow.users @ narrow.items.T, scores(plain), rtol=1e-5)
    with pytest.warns(zf.FitWarning, match="4 of 6 draws"):
        assert zf.vectors(fitted(form="gibbs"), max_width=5).items.shape == (8, 4)


def test_vectors_are_saved_with_their_ids(cli, tmp_path):
    fit = zf.fold_in(fitted(), NEW.assign(user="=ana"))
    fit.save(tmp_path / "m")
    assert [cli("vectors", tmp_path / "m", "-o", tmp_path / f"v.{end}")[0] for end in ("npz", "parquet")] == [0, 0]
    arrays, table = np.load(tmp_path / "v.npz"), pd.read_parquet(tmp_path / "v.parquet").set_index(["side", "id"])
    assert (arrays["user_ids"].tolist(), arrays["item_ids"].tolist()) == ([*"012345", "=ana"], list(range(8)))
    np.testing.assert_allclose(arrays["users"] @ arrays["items"].T, scores(fit), rtol=1e-5)
    assert table["vector"]["user", "=ana"] @ table["vector"]["item", "2"] == pytest.approx(scores(fit)[6, 2])
    status, _, complaint = cli("vectors", tmp_path / "m", "-o", tmp_path / "v.csv")
    assert (status, ".npz or .parquet" in complaint) == (2, True)


def saved(fit, **options):
    fit.save(file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


def assert_equal_fits(one, other):
    for site, factor in one.posterior.factors.items():
        for name, values in factor.parameters.items():
            np.testing.assert_array_equal(other.posterior.factors[site].parameters[name], values, strict=True)
    assert np.array_equal(one.affinity.values, other.affinity.values)


def test_a_regional_file_holds_only_the_areas_that_were_visited_and_loses_nothing(regional, monkeypatch):
    grown = zf.fold_in(regional, NEW)
    opened = zf.add_items(regional, pd.DataFrame({"item": ["new"], "tags": "3"} | dict.fromkeys(PLACE, "0")))
    for fit in (regional, grown, opened):
        assert_equal_fits(fit, zf.load(saved(fit)))
    sizes = [len(saved(fit).getvalue()) for fit in (regional, grown)]
    assert "affinity.npy" not in zipfile.ZipFile(saved(regional)).namelist()
    monkeypatch.setattr(condensing, "_MIN_CELLS", np.inf)
    assert max(sizes) < 0.45 * len(saved(regional).getvalue())


PLACE = ("region", "district", "neighbourhood")


@pytest.mark.slow
def test_condensing_hardly_moves_a_fit(cities, regional, monkeypatch):
    monkeypatch.setattr(condensing, "_MIN_CELLS", np.inf)
    plain = zf.fit(regional.model, cities, sweeps=40)
    assert 0 < np.abs(scores(regional) / scores(plain) - 1).max() < 0.02


@pytest.mark.parametrize("history", ["seen", "none"])
@pytest.mark.parametrize("name", ["hpf", "regional-stars", "large"])
def test_a_fit_without_its_history_gives_the_same_lists(name, history, request):
    fit = request.getfixturevalue("regional") if name == "large" else fitted(MODELS[name])
    file = saved(fit, history=history)
    members = {member.partition("/")[0] for member in zipfile.ZipFile(saved(fit, history=history)).namelist()}
    assert members & {"matrix", "seen"} == {history} - {"none"}
    wanted = zf.recommend(zf.fold_in(fit, NEW), [0, 2, "ana"], include_seen=history == "none")
    for lean in (zf.load(file), zf.load(saved(fit), history=history)):
        assert zf.recommend(zf.load(saved(zf.fold_in(lean, NEW))), [0, 2, "ana"]).equals(wanted)
        assert zf.Ranker(lean).top_for([1, 3]) == zf.Ranker(fit).top_for([1, 3])
        assert zf.Ranker(lean).top(2).items == wanted["item"][wanted["user"] == 2].tolist()


@pytest.mark.parametrize(
    "ask",
    [
        lambda fit: fit.counts.to_frame(),
        lambda fit: zf.explain(fit, 0, 1, into="items"),
        lambda fit: zf.fold_in(fit, NEW.assign(user=0), returning=True),
        lambda fit: zf.fit(fit.model, fit.counts),
    ],
)
def test_what_needs_the_counts_says_so(ask):
    with pytest.raises(zf.InputError, match="saved or loaded without them"):
        ask(zf.load(saved(fitted(), history="seen")))


def test_a_stripped_fit_takes_new_items_and_explains_by_factor(cli, tmp_path):
    fit, club = fitted(MODELS["regional-stars"]), pd.DataFrame({"item": ["club"], "region": "York", "tags": "jazz"})
    club = club.assign(lat=53.97, lon=-1.08)
    fit.save(tmp_path / "m")
    assert cli("strip", tmp_path / "m", "-o", tmp_path / "m")[0] == 2
    assert cli("strip", tmp_path / "m", "-o", tmp_path / "lean")[0] == 0
    lean = zf.load(tmp_path / "lean")
    assert zf.recommend(zf.add_items(lean, club)).equals(zf.recommend(zf.add_items(fit, club)))
    assert zf.explain(lean, 0, 1).equals(zf.explain(fit, 0, 1))


def test_bad_history_is_refused():
    with pytest.raises(zf.InputError, match="'seen', 'none'"):
        saved(fitted(), history="some")
    with pytest.raises(zf.InputError, match="no users"):
        saved(zf.fit(REGRESSION, zf.Counts.from_rows(small_rows(), value="count")), history="none")


def test_fit_takes_a_frame_or_a_matrix():
    values = visits()[:5, :7] + np.eye(5, 7, 2)
    counts = zf.Counts.from_sparse(values)
    wanted = zf.fit(MODELS["bpf"], counts, sweeps=3).objective
    for data in (values, sparse.csc_matrix(values), counts.to_frame()):
        assert np.array_equal(zf.fit(MODELS["bpf"], data, sweeps=3).objective, wanted)
