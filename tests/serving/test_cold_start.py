"""New users and new items."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from scipy import io, sparse, stats

import zipfact as zf
from zipfact.inference.cold_start import frozen
from zipfact.inference.posterior.families import Beta, Dirichlet, Gamma, LogitNormal, LogNormal, Normal
from zipfact.inference.posterior.moments import matched, moments

from support import REGRESSION, small_rows
from support.served import ITEMS, MODELS, each_fit, each_served_model, fitted, scores, visits

pytestmark = pytest.mark.usefixtures("short_sampler")

NEW = pd.DataFrame({"user": ["ana", "ana", "bo"], "item": [1, 3, 4], "value": [2, 1, 3]})
OPENED = pd.DataFrame(
    {"item": ["club", "cafe"], "region": ["York", "Leeds"], "tags": ["jazz", "tea|cake"], "lat": [53.97, 53.81]}
).assign(lon=[-1.08, -1.55])


@pytest.fixture(autouse=True)
def few_sweeps(monkeypatch):
    monkeypatch.setattr(frozen, "_WARMUP", 10)
    monkeypatch.setattr(frozen, "_SWEEPS_PER_DRAW", (3, 3))


def has_intervals(fit):
    """A guide's would be too narrow, and NMF has no sampler to give others."""
    return fit.model.name != "nmf" or fit.posterior.is_point


def rows(**values_by_user):
    return zf.Counts.from_sparse(np.array(list(values_by_user.values())), user_ids=values_by_user)


def old_lists(fit):
    return zf.recommend(fit, range(6)).to_dict("list")


def assert_axes_stay(before, after):
    for axis, labels in before.model.axes(before.counts).items():
        assert after.model.axes(after.counts)[axis][: len(labels) if axis in ("user", "item") else None].equals(labels)


@each_fit()
def test_new_users_are_served_and_nothing_else_changes(fit):
    before = deepcopy(fit)
    grown = zf.fold_in(fit, NEW)
    assert grown.counts.users.tolist() == [*range(6), "ana", "bo"]
    assert fit.counts.shape == (6, 8)
    assert np.array_equal(scores(fit), scores(before))
    assert old_lists(grown) == old_lists(before)
    assert_axes_stay(fit, grown)
    assert set(zf.recommend(grown, "ana")["item"]) == {0, 2, 4, 5, 6, 7}
    assert np.isfinite(scores(grown)).all()
    value, rate = (zf.predict(grown, [("ana", 0), ("bo", 1)], of=of, level=0.99, draws=50) for of in ("value", "rate"))
    assert (value["low"] <= value["high"]).all() == has_intervals(fit)
    assert (rate["low"] <= rate["high"]).all() == (has_intervals(fit) and not fit.posterior.is_point)


@each_fit()
def test_a_reloaded_fit_grows_alike_and_can_be_saved_again(fit, tmp_path):
    def grow(fit):
        more = zf.add_items(fit, OPENED) if hasattr(fit.model, "factors") else fit
        return zf.fold_in(more, NEW)

    fit.save(tmp_path / "m")
    grow(zf.load(tmp_path / "m")).save(tmp_path / "m")
    assert zf.recommend(zf.load(tmp_path / "m")).equals(zf.recommend(grow(fit)))


@each_fit()
def test_unknown_items_get_a_counted_warning(fit):
    strays = pd.DataFrame({"user": ["ana", "cy", "cy"], "item": ["x", "x", "y"], "value": 1})
    with pytest.warns(zf.InputWarning, match="3 of 6 new pairs, for 2 unknown items: 'x', 'y'. That leaves 1 user "):
        grown = zf.fold_in(fit, pd.concat([NEW, strays]))
    with pytest.warns(zf.InputWarning, match="2 of 2 new pairs"):
        alone = zf.fold_in(fit, strays[1:])
    for result in (grown, alone):
        assert result.counts.items.equals(fit.counts.items)
        assert old_lists(result) == old_lists(fit)
        assert np.isfinite(zf.recommend(result, "cy")["score"].to_numpy()).sum() == 8


@each_served_model(factor_models=True)
def test_a_copy_of_a_user_gets_that_users_scores_whoever_comes_along(model):
    fit = fitted(model)
    alone = scores(zf.fold_in(fit, rows(copy=visits()[2])))
    together = scores(zf.fold_in(fit, rows(other=visits()[1], copy=visits()[2], nothing=visits()[5])))
    np.testing.assert_allclose(together[6:], scores(fit)[[1, 2, 5]], rtol=0.005, atol=1e-3)
    np.testing.assert_allclose(together[-2], alone[-1], rtol=1e-3, atol=1e-4)
    assert np.abs(alone[-1] - scores(fit)[2]).max() < np.abs(alone[-1] - scores(fit)[1]).max() / 10


def test_with_one_factor_a_new_users_posterior_is_known():
    model, counts = replace(MODELS["bpf"], factors=1), zf.Counts.from_sparse(visits())
    new = rows(ana=[2, 0, 0, 5, 0, 0, 0, 0])
    fit = zf.fold_in(zf.fit(model, counts), new).posterior.factors
    assert fit["user_taste"].shape[-1] == pytest.approx(model.user_shape + 7)
    assert fit["user_taste"].rate[-1] == pytest.approx(model.user_rate + fit["item_taste"].mean.sum())

    drawn = zf.fold_in(zf.fit(model, counts, method=zf.methods.Gibbs(chains=2, draws=300, warmup=20)), new).posterior
    scaled = drawn.sites["user_taste"][:, :, -1, 0] * (model.user_rate + drawn.sites["item_taste"].sum(axis=(2, 3)))
    assert stats.kstest(scaled.ravel(), stats.gamma(model.user_shape + 7).cdf).pvalue > 0.01
    assert stats.kstest(scaled.ravel(), stats.gamma(model.user_shape + 6).cdf).pvalue < 0.01


def test_fractions_fold_into_a_fit_by_gibbs_sampling():
    fit = fitted(form="gibbs")
    little, much = scores(zf.fold_in(fit, rows(ana=np.full(8, 0.01), bo=np.full(8, 0.99))))[-2:].sum(axis=1)
    assert 2 * little < much


def test_a_known_user_is_refused_unless_returning():
    fit, more = fitted(), pd.DataFrame({"user": ["0", "ana"], "item": [1, 1], "value": [4, 4]})
    with pytest.raises(zf.InputError, match="already has 1 of these users: '0'"):
        zf.fold_in(fit, more)
    grown = zf.fold_in(fit, more, returning=True)
    fresh = zf.fold_in(fit, rows(both=[3, 4, 0, 0, 0, 0, 0, 0]))
    assert grown.counts.users.tolist() == [*range(6), "ana"]
    np.testing.assert_allclose(scores(grown)[:6], scores(fresh)[[6, 1, 2, 3, 4, 5]], rtol=1e-3)


def as_file(values, path):
    (io.mmwrite if path.suffix == ".mtx" else sparse.save_npz)(path, sparse.coo_array(values))
    return path


@pytest.mark.parametrize("form", ["sparse", "array", "mtx", "npz"])
def test_the_rows_of_a_matrix_without_ids_are_new_users(form, tmp_path):
    def given(values):
        if form in ("mtx", "npz"):
            return as_file(values, tmp_path / f"table.{form}")
        return sparse.csr_array(values) if form == "sparse" else values

    old, new = np.array([[3, 0, 1, 0], [0, 2, 0, 5], [1, 1, 4, 0]]), np.array([[0, 7, 0, 2]])
    fit = zf.fit(MODELS["bpf"], zf.Counts.from_sparse(old) if form == "array" else zf.read(given(old)))
    grown = zf.fold_in(zf.fold_in(fit, given(new)), given(new))
    assert np.array_equal(grown.counts.matrix.toarray(), np.vstack([old, new, new]))
    assert np.diff([int(user) for user in grown.counts.users]).tolist() == [1] * 4
    with pytest.raises(zf.InputError, match="need ids"):
        zf.fold_in(fit, given(new), returning=True)


def test_rows_whose_numbers_would_pass_for_known_users_need_ids(tmp_path):
    fits = zf.fold_in(fitted(), NEW), zf.fit(MODELS["bpf"], zf.read(as_file(visits(), tmp_path / "from-1.mtx")))
    for fit in fits:
        with pytest.raises(zf.InputError, match="need ids"):
            zf.fold_in(fit, sparse.csr_array(visits()[:1]))


def test_new_counts_are_read_as_the_fitted_ones_were(write):
    fit = zf.fit(
        MODELS["bpf"],
        zf.read(write("a,b,c\n3,x,ana\n2,y,bo\n"), user_column="c", item_column="b", value="a", kind="binary"),
    )
    newer = write("b,c,a\nx,cy,9\ny,cy,0\n", "new.csv")
    for given in (
        newer,
        pd.read_csv(newer),
        zf.read(newer, user_column="c", item_column="b", value="a", kind="ratings"),
    ):
        assert zf.fold_in(fit, given).counts.to_frame().iloc[2:].to_numpy().tolist() == [["cy", "x", 1]]


@each_fit(factor_models=True)
def test_new_items_are_served_and_nothing_else_changes(fit):
    grown = zf.add_items(fit, OPENED)
    assert fit.counts.shape == (6, 8)
    assert grown.counts.items[8:].tolist() == ["club", "cafe"]
    np.testing.assert_allclose(scores(grown)[:, :8], scores(fit), rtol=1e-6)
    assert np.isfinite(scores(grown)).all()
    assert_axes_stay(fit, grown)
    assert set(zf.recommend(grown, 5, region="York", tags="jazz")["item"]) == {3, 5, 7, "club"}
    is_given = zf.predict(grown, [(0, "club")], draws=20).notna().iloc[0]
    assert is_given[["prediction", "low", "high"]].tolist() == [True, *[has_intervals(fit)] * 2]
    assert np.isfinite(scores(zf.fold_in(grown, NEW.assign(item=["club", 3, "cafe"])))).all()


@pytest.mark.parametrize("form", ["default", "gibbs", "guide", "point"])
def test_a_new_item_is_the_average_of_its_closest_kin(form):
    fit = fitted(form=form)
    new = pd.DataFrame({"item": list("abcde"), "region": ["York", "Leeds", "Leeds", "York", "Hull"]})
    with pytest.warns(zf.InputWarning) as caught:
        grown = zf.add_items(fit, new.assign(tags=["tea|jazz", "jazz", "cake|jazz", "polka", None]))
    assert ["1 tag" in str(caught[0].message), "2 items" in str(caught[1].message)] == [True, True]
    old = scores(fit)
    jazz = old[:, [3, 5, 7]].mean(axis=1)
    wanted = [(old[:, 1] + jazz) / 2, jazz, old[:, 4], old[:, 1::2].mean(axis=1), old.mean(axis=1)]
    np.testing.assert_allclose(scores(grown)[:, 8:].T, wanted, rtol=1e-5)


def test_a_new_item_is_less_certain_than_its_kin():
    variance = moments(zf.add_items(fitted(), OPENED).posterior.factors["item_taste"])[1]
    assert (variance[8] > variance[[3, 5, 7]].mean(axis=0)).all()


@pytest.mark.parametrize("name", ["bpf", "regional"])
def test_new_items_go_to_the_users_who_like_their_tags(name):
    rng, likes_jazz, is_jazz = np.random.default_rng(0), np.arange(60) % 2, np.arange(40) % 2
    items = pd.DataFrame({"item": range(40), "region": "York", "tags": np.where(is_jazz, "jazz", "tea")})
    counts = zf.Counts.from_sparse(rng.poisson(np.where(likes_jazz[:, None] == is_jazz, 1, 0.05)), items=items)
    fit = zf.fit(type(MODELS[name])(factors=2), counts)
    new = pd.DataFrame({"item": ["tea", "jazz"], "tags": ["tea", "jazz"]})
    found = scores(zf.add_items(fit, new))
    assert np.array_equal(found[:, 41] > found[:, 40], likes_jazz)
    # That no one has been there yet does not count against it.
    assert 0.3 < found[:, 40:].mean() / found[:, :40].mean() < 3


def test_a_model_with_tastes_for_tags_gives_a_new_item_its_update_from_them_alone():
    fit = fitted(MODELS["regional-placed"])
    with pytest.warns(zf.InputWarning, match="1 tag that the fit lacks: 'polka'"):
        grown = zf.add_items(fit, OPENED.assign(tags=["jazz|polka", "tea|cake"], lat=[53.96, 53.86]))
    assert_axes_stay(fit, grown)
    model, factors = fit.model, grown.posterior.factors
    taste, tags = factors["item_taste"].take(8), factors["tag_taste"]
    split = taste.geometric_mean * tags.geometric_mean[model.axes(fit.counts)["tag"].get_loc("jazz")]
    np.testing.assert_allclose(taste.shape, model.item_shape + model.tag_weight * split / split.sum(), rtol=1e-4)
    np.testing.assert_allclose(taste.rate, model.item_rate + tags.mean.sum(axis=0), rtol=1e-4)
    np.testing.assert_allclose(factors["item_popularity"].mean[8:], 1, rtol=1e-4)
    places = model.inputs(grown.counts)["item_neighbourhood"]
    assert places[8:].tolist() == places[[1, 6]].tolist()


def test_a_new_users_home_is_the_one_given_or_else_where_the_visits_are():
    fit = fitted(MODELS["regional-placed"])
    homes = pd.DataFrame({"user": ["ana"], "home": ["Leeds"]})
    for users, wanted in ((None, [1, 0]), (homes, [0, 0])):
        grown = zf.fold_in(fit, zf.Counts.from_frame(NEW, users=users))
        assert grown.model.inputs(grown.counts)["user_home"][6:].tolist() == wanted
        np.testing.assert_allclose(scores(grown)[:6], scores(fit), rtol=1e-6)


def test_items_that_the_fit_has_are_left_as_they_are():
    with pytest.warns(zf.InputWarning, match="8 items that the fit already has"):
        grown = zf.add_items(fitted(), pd.concat([ITEMS.assign(title="changed"), OPENED]))
    assert grown.counts.item_attributes["title"].fillna("").tolist() == [*"ABCDEFGH", "", ""]


@pytest.mark.parametrize(
    "factor",
    [
        Gamma(np.array([0.5, 9.0]), np.array([2.0, 0.1])),
        LogNormal(np.array([-1.0, 2.0]), np.array([0.5, 0.1])),
        Normal(np.array([-1.0, 2.0]), np.array([0.5, 3.0])),
        Beta(np.array([0.7, 20.0]), np.array([2.0, 3.0])),
        Dirichlet(np.array([[0.7, 2.0, 4.0]])),
        LogitNormal(np.array([-1.0, 2.0]), np.array([0.1, 0.1])),
    ],
    ids=lambda factor: type(factor).__name__,
)
def test_moments_are_those_of_the_draws_and_give_the_factor_back(factor):
    many = factor.map(lambda parameter: np.broadcast_to(parameter, (100_000, *parameter.shape)))
    drawn, (mean, variance) = many.draw(np.random.default_rng(0)), moments(factor)
    np.testing.assert_allclose([mean, variance], [drawn.mean(axis=0), drawn.var(axis=0)], rtol=0.05)
    back = matched(factor, mean, variance)
    np.testing.assert_allclose([*back.parameters.values()], [*factor.parameters.values()], rtol=0.02)


@dataclass(frozen=True, kw_only=True)
class OnlyAProgram(zf.models.BPF):
    pass


@pytest.mark.parametrize(
    ("grow", "message"),
    [
        (lambda: zf.fold_in(fitted(), visits()[0]), "must be Counts"),
        (lambda: zf.fold_in(fitted(), zf.Counts.from_frame(NEW, kind="ratings")), "same kind"),
        (lambda: zf.fold_in(fitted(), NEW.assign(value=1e300)), "huge value"),
        (lambda: zf.fold_in(fitted(MODELS["nnm"]), NEW.assign(value=2.5)), "value 2.5"),
        (lambda: zf.fold_in(fitted(MODELS["gr-zipf"]), NEW.assign(value=0.5)), "value 0.5"),
        (lambda: zf.fold_in(replace(fitted(), model=OnlyAProgram(factors=2)), NEW), "closed-form"),
        (lambda: zf.fold_in(zf.fit(REGRESSION, zf.Counts.from_rows(small_rows(), value="count")), NEW), "predict"),
        (lambda: zf.add_items(fitted(MODELS["regional"]), OPENED.assign(region="Hull")), "region 'Hull'"),
        (lambda: zf.add_items(fitted(MODELS["zip"]), OPENED), "factor model"),
        (lambda: zf.add_items(fitted(), OPENED[:0]), "no rows"),
    ],
)
def test_what_cannot_be_added_is_refused(grow, message):
    with pytest.raises(zf.InputError, match=message):
        grow()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bpf", "regional-gated", "nnm"])
@pytest.mark.parametrize("method", ["numpyro-svi", zf.methods.NumPyroNUTS(chains=1, draws=50, warmup=50)], ids=str)
def test_fits_by_generic_methods_grow(name, method):
    fit = zf.fit(MODELS[name], fitted().counts, method=method, sweeps=500)
    found = scores(zf.fold_in(zf.add_items(fit, OPENED), rows(copy=visits()[2])))
    assert np.corrcoef(found[-1, :8], found[2, :8])[0, 1] > 0.8
