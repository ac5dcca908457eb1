"""Small models and tables that the tests share."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.registry import closed_forms

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = (zf, zf.models, zf.methods, zf.diagnostics, zf.plots, zf.studies, zf.experimental)

# No two priors are equal, so that a formula with the wrong one cannot pass.
TASTES = {"factors": 2, "user_shape": 0.7, "user_rate": 0.4, "item_shape": 1.3, "item_rate": 0.9}
HIERARCHY = {
    "factors": 2,
    "user_shape": 0.7,
    "user_rate_shape": 5.0,
    "user_rate_mean": 0.8,
    "item_shape": 1.3,
    "item_rate_shape": 6.0,
    "item_rate_mean": 1.5,
}
SIZES = {
    "user_size_shape": 2.2,
    "item_size_shape": 3.1,
    "hazard_shape": 1.6,
    "hazard_rate": 2.4,
    "edges": (1, 2, 3, 5),
    "unit": 1.0,
    "tail_index": 4.0,
}
PRESENCE = {
    "communities": 3,
    "user_community_shape": 0.5,
    "user_community_rate": 1.1,
    "item_community_shape": 0.8,
    "item_community_rate": 1.7,
    "user_weight_shape": 1.2,
    "user_weight_rate": 1.9,
    "item_weight_shape": 2.1,
    "item_weight_rate": 1.4,
}
REGIONAL = {
    "exposure_shape": 1.6,
    "exposure_rate": 1.2,
    "district_shape": 3.4,
    "neighbourhood_shape": 2.3,
    "popularity_shape": 3.1,
    "pull_shape": 2.7,
    "tag_shape": 1.5,
}
MODELS = {
    "zip": zf.models.ZIP(gate_shape=1.5, open_shape=2.5, rate_shape=2.0, rate_rate=0.7),
    "bpf": zf.models.BPF(**TASTES),
    "hpf": zf.models.HPF(**HIERARCHY),
    "nbf": zf.models.NBF(**HIERARCHY, repeat_shape=4.5, stop_shape=9.0),
    "hurdle": zf.models.Hurdle(**HIERARCHY, **SIZES),
    "gr-zipf": zf.models.GRZIPF(**TASTES, **PRESENCE),
    "gr-zipf-poisson": zf.models.GRZIPF(**TASTES, **PRESENCE, link="poisson"),
    **{
        f"zipf-{sharing}": zf.models.ZIPF(**TASTES, exposure=sharing, exposed_shape=2.2, hidden_shape=1.4)
        for sharing in ("item", "user", "constant")
    },
    "amp-zipf": zf.models.AMPZIPF(
        **TASTES, communities=2, concentration=0.8, propensity_mean=-0.4, propensity_sd=0.7, strength_mean=2.0
    ),
    "regional": zf.models.Regional(
        **TASTES, **REGIONAL, districts=False, neighbourhoods=False, tags=False, stars=False
    ),
    "nmf-kl": zf.models.NMF(**TASTES),
    "nmf-l2": zf.models.NMF(**TASTES, loss="l2"),
    "nnm": zf.models.NNM(
        factors=2,
        answers=range(1, 15),
        like_from=3,
        user_concentration=0.7,
        item_concentration=1.3,
        user_shrinkage=0.03,
        item_shrinkage=0.2,
    ),
}
# The same program or code path as another of MODELS, for tests that take seconds each.
VARIANTS = ["gr-zipf-poisson", "zipf-user", "zipf-constant", "nmf-kl"]


def each_model(method=None, *, having=None, without=(), slow=()):
    """Run a test for every model that has this closed-form method and this attribute; in the long run only, if slow."""
    names = [
        name
        for name, model in MODELS.items()
        if (method is None or method in closed_forms(model))
        and (having is None or hasattr(model, having))
        and name not in without
    ]
    cases = [pytest.param(MODELS[name], id=name, marks=[pytest.mark.slow] * (name in slow)) for name in names]
    return pytest.mark.parametrize("model", cases)


def slow_but(names, *quick):
    """The names as a test's cases, of which only these are in the quick suite."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def table(users=6, items=8, seed=0, rate=2.0, density=0.6):
    rng = np.random.default_rng(seed)
    return rng.poisson(rate, (users, items)) * (rng.random((users, items)) < density)


def as_counts(values, **options):
    """With the items in two regions by turns."""
    items = pd.DataFrame({"item": range(values.shape[1])})
    items["region"] = items["item"].map(lambda item: ("Leeds", "York")[item % 2])
    return zf.Counts.from_sparse(values, items=items, **options)


def small_counts(*arguments, **options):
    return as_counts(table(*arguments, **options))


def small_rows():
    """A table for ZIP regression, with a number, a category and an offset."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(40, 10, 400), "town": rng.choice(["Hull", "Leeds", "York"], 400)})
    rows["log_days"] = np.log(rng.integers(1, 4, 400))
    rate = np.exp(-0.5 + 0.03 * rows["age"] + 0.4 * (rows["town"] == "York") + rows["log_days"])
    return rows.assign(count=rng.poisson(rate) * (rng.random(400) > 1 / (1 + np.exp(3 - 0.05 * rows["age"]))))


REGRESSION = zf.models.ZIPRegression(rate_on=["age", "town"], zero_on=["age"], offset="log_days")


def masked_counts():
    """Three unknown cells, of which at least one held a count and one a zero."""
    return small_counts().hide([(0, 0), (0, 2), (3, 5)])


FULL_REGIONAL = zf.models.Regional(**TASTES, **REGIONAL, gate=True)
REGION, HOOD = np.array([0, 0, 0, 1, 1, 1, 2, 2]), np.array([0, 0, 1, 2, 2, 3, 4, 4])
DISTRICT = np.array([0, 0, 0, 1, 1, 2, 3, 3])
HOME = np.array([0, 1, 2, 0, 1, 2])
TAGS = np.array([[1, 0], [1, 1], [0, 0], [0, 1], [1, 0], [0, 1], [1, 1], [1, 0]])


def described_counts(kind):
    """With every column, two unknown cells, an item without tags and some regions that a user never visits."""
    values = table()
    values[0, 0], values[0, 3:], values[4, :3] = 2, 0, 0
    tags = ["|".join(np.array(["a", "b"])[row > 0]) for row in TAGS]
    items = pd.DataFrame(
        {"item": range(8), "region": REGION, "district": DISTRICT, "neighbourhood": HOOD, "tags": tags}
    )
    users = pd.DataFrame({"user": range(6), "home": HOME})
    return zf.Counts.from_sparse(values, items=items, users=users, kind=kind).hide([(0, 4), (3, 1)])


def expected_counts(fit):
    """Shape (n_users, n_items), through the public interface."""
    pairs = [(user, item) for user in fit.counts.users for item in fit.counts.items]
    if fit.model.name == "zip-regression":
        pairs = fit.counts.user_attributes
    return zf.predict(fit, pairs, of="expected", draws=1)["prediction"].to_numpy().reshape(fit.counts.shape)


def assert_never_falls(objective, relative):
    assert np.isfinite(objective).all()
    assert np.diff(objective).min(initial=0) >= -relative * max(np.abs(objective).max(), 1)
