"""The parts of the regional model that the shared tests leave off, and the places that it finds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import zipfact as zf
from zipfact.comparisons.diagnostics.agreement import agreement, moments
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.updates.regional.updates import RegionalUpdates
from zipfact.models.regional import model as regional

from support import (
    DISTRICT,
    FULL_REGIONAL,
    HOME,
    HOOD,
    REGION,
    ROOT,
    TAGS,
    assert_never_falls,
    described_counts,
    expected_counts,
    oracles,
    table,
)

each_kind = pytest.mark.parametrize("kind", ["counts", "ratings"])


def log_joint(m, s, counts):
    """Written densely, with the gates summed out."""
    values, known, taste = counts.matrix.toarray(), ~counts.unknown.toarray(), s["user_taste"] @ s["item_taste"].T
    rate = (
        s["user_exposure"][:, REGION]
        * s["user_district"][:, DISTRICT]
        * s["user_neighbourhood"][:, HOOD]
        * s["item_popularity"]
        * taste
    )
    rate = rate * np.where(HOME[:, None] == REGION, *s["item_pull"].T)
    if m.stars:
        stars = stats.poisson.logpmf(values - 1, s["star_scale"] * taste)
        cells = np.where(values > 0, np.log(1 - np.exp(-rate)) + stars, -rate)
    else:
        cells = stats.poisson.logpmf(values, rate)
    opened, visited = (cells * known) @ np.eye(3)[REGION], values @ np.eye(3)[REGION] > 0
    total = np.log(s["gate_chance"] * np.exp(opened) + (1 - s["gate_chance"]) * ~visited).sum()
    total += stats.poisson.logpmf(m.tag_weight * TAGS, s["item_taste"] @ s["tag_taste"].T)[TAGS.any(axis=1)].sum()
    total += oracles.log_prior(m, s) + oracles.gamma(s["tag_taste"], m.tag_shape, m.tag_shape)
    return (
        total
        + oracles.gamma(s["user_district"], 3.4, 3.4)
        + oracles.gamma(s["user_neighbourhood"], 2.3, 2.3)
        + (-s["star_scale"] if m.stars else 0)
    )


@each_kind
def test_the_program_is_the_model_in_both_frameworks(kind):
    import jax
    import torch
    from numpyro.infer.util import log_density
    from pyro import poutine

    counts, rng = described_counts(kind), np.random.default_rng(0)
    model = FULL_REGIONAL.for_counts(counts)
    sites = {site: rng.uniform(0.2, 0.9, shape) for site, shape in model.continuous().site_shapes(counts).items()}
    with jax.enable_x64(True):
        first = jax.jit(lambda sites: log_density(model.program("numpyro"), (counts,), {}, sites)[0])(sites)
    given = poutine.condition(model.program("pyro"), {site: torch.tensor(value) for site, value in sites.items()})
    second = poutine.trace(given).get_trace(counts).log_prob_sum()
    np.testing.assert_allclose([float(first), float(second)], log_joint(model, sites, counts), rtol=1e-9)


@each_kind
@pytest.mark.parametrize("method", [zf.methods.CAVI(dtype="float64"), zf.methods.SVI(dtype="float64")], ids=str)
@pytest.mark.usefixtures("short_search")
def test_the_elbo_never_falls_and_the_fit_comes_back_whole(kind, method, tmp_path):
    fit = zf.fit(FULL_REGIONAL, described_counts(kind), method=method, sweeps=30, tol=0)
    assert (fit.model.tags, fit.model.neighbourhoods, fit.model.stars) == (True, True, kind == "ratings")
    assert_never_falls(fit.objective, 1e-12)
    gates = fit.to_frames()["user_gate"].to_numpy()
    assert gates[0, 0] == 1
    assert 0 < gates[0, 1] < 1
    fit.save(tmp_path / "m")
    np.testing.assert_array_equal(expected_counts(zf.load(tmp_path / "m")), expected_counts(fit))


@each_kind
def test_shards_of_users_give_the_same_sweep(kind):
    counts = described_counts(kind)
    updates = RegionalUpdates(FULL_REGIONAL.for_counts(counts), CompiledKernels(float))
    step = assigning(updates.kernels)
    start = updates.start(counts, np.random.default_rng(0)).map(step)
    whole, parts = (updates.sweep(updates.shards(counts, n), start, step).sites() for n in (1, 3))
    for site, block in whole.items():
        np.testing.assert_allclose(parts[site].mean, block.mean, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["mean-field", "point"])
def test_a_generic_method_gets_its_gates_back(guide):
    fit = zf.fit(FULL_REGIONAL, described_counts("counts"), method=zf.methods.PyroSVI(guide=guide), sweeps=20)
    gates = fit.to_frames()["user_gate"].to_numpy()
    assert gates[0, 0] == 1
    assert gates[0, 1] < 1


@pytest.mark.slow
@each_kind
def test_gibbs_agrees_with_nuts_with_every_part_on(kind):
    methods = zf.methods.Gibbs(draws=4000, warmup=500), zf.methods.NumPyroNUTS(draws=1000, warmup=500)
    fits = [zf.fit(FULL_REGIONAL, described_counts(kind), method=method) for method in methods]
    found = agreement(*(moments(fit, "expected", np.random.default_rng(0)) for fit in fits))
    assert found.correlation > 0.995
    assert abs(found.sd_ratio - 1) < 0.1


def cities(columns):
    """Planted cities, one of them across the date line, with only these columns."""
    counts, truth = zf.simulate_cities(users=200, items=80)
    lat, lon = np.array([[53.8, -1.5], [54.0, -0.4], [-16.8, 180.0], [40.0, -75.0]])[truth["city"]].T
    noise = np.random.default_rng(0).normal(0, 0.03, (2, 80))
    attributes = counts.item_attributes.assign(lat=lat + noise[0], lon=(lon + noise[1] + 180) % 360 - 180)
    return replace(counts, item_attributes=attributes[columns]), truth["city"]


@pytest.mark.parametrize("columns", [["lat", "lon"], []], ids=["from coordinates", "from the counts"])
def test_regions_are_found_and_kept_with_the_fit(columns):
    counts, city = cities(columns)
    found = zf.fit(zf.models.Regional(factors=1), counts, sweeps=1).counts.item_attributes["region"]
    assert found.nunique() == len(set(zip(found, city, strict=True))) == 4
    assert list(counts.item_attributes) == columns


def test_counts_without_geography_make_one_region():
    counts = zf.Counts.from_sparse(table(60, 40, density=0.3))
    assert zf.models.Regional().completed(counts).item_attributes["region"].nunique() == 1


def test_neighbourhoods_lie_within_regions_and_grow_where_they_would_cost_too_much(monkeypatch):
    counts, city = cities(["region", "lat", "lon"])
    model = zf.models.Regional(neighbourhood_size=6).for_counts(counts)
    place = model.layout(model.completed(counts)).places.of_item
    assert np.bincount(place).max() <= 6
    assert len(set(zip(place, city, strict=True))) == len(set(place))
    monkeypatch.setattr(regional, "MAX_NEIGHBOURHOOD_CELLS", 1000)
    assert len(model.layout(model.completed(counts)).places.names) == 4


def test_items_on_one_spot_stay_together_and_those_without_coordinates_share_a_neighbourhood():
    items = pd.DataFrame({"item": range(8), "region": "Leeds", "lat": [53.8] * 6 + [None] * 2, "lon": -1.5})
    counts = zf.Counts.from_sparse(table(), items=items)
    model = zf.models.Regional(neighbourhood_size=2).for_counts(counts)
    assert model.layout(counts).places.of_item.tolist() == [1] * 6 + [0] * 2


def test_a_home_that_is_given_wins_and_a_listed_user_joins(write):
    visits = write("user,item,region\nana,a,Leeds\nana,b,Leeds\nana,c,York\nbo,c,York\n")
    users = write("User;Home\nana;York\nbo;\ncy;Leeds\ndi;Paris\n", "users.csv")
    with pytest.warns(zf.FitWarning, match="1 users' homes .*'Paris'"):
        fit = zf.fit(zf.models.Regional(factors=2), zf.read(visits, users=users))
    assert fit.model.inputs(fit.counts)["user_home"].tolist() == [1, 1, 0, -1]
    assert zf.recommend(fit, "cy", n=3)["score"].gt(0).all()
    with pytest.raises(zf.InputError, match="no column home"):
        zf.read(visits, users=write("user,age\nana,3\n", "ages.csv"))


def test_regions_that_share_no_users_are_named():
    items = pd.DataFrame({"item": range(4), "region": ["Leeds", "York", "Hull", "Bath"]})
    counts = zf.Counts.from_sparse(np.array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]), items=items)
    with pytest.warns(zf.FitWarning, match="No user links 'Hull' to 'Leeds', 'York', even"):
        zf.fit(zf.models.Regional(factors=2), counts)
    assert not FULL_REGIONAL.doubts(described_counts("counts"))


@pytest.mark.parametrize("part", ["tags", "districts", "neighbourhoods"])
def test_a_part_that_is_asked_for_needs_its_column(part):
    with pytest.raises(zf.InputError, match=f"With {part} on.*--items"):
        zf.fit(zf.models.Regional(**{part: True}), zf.Counts.from_sparse(table()))


def test_a_plain_fit_starts_the_full_model_and_takes_new_users():
    old = zf.fit(zf.models.Regional(factors=2, **regional.PLAIN), described_counts("counts"), sweeps=2)
    assert set(old.model.sites) == {"user_taste", "item_taste", "user_exposure"}
    assert "item_pull" in zf.fit(zf.models.Regional(), old.counts, init=old).to_frames()
    new = zf.Counts.from_frame(pd.DataFrame({"user": ["new"], "item": [1]}))
    assert len(zf.recommend(zf.fold_in(old, new), "new", n=2)) == 2


def test_the_default_number_of_factors_follows_the_regions_or_an_earlier_fit():
    counts = cities(["region"])[0]  # 20 items in each
    assert zf.models.Regional().for_counts(counts).factors == 4
    earlier = zf.fit(zf.models.Regional(factors=1), counts, sweeps=1)
    assert zf.fit(zf.models.Regional(), counts, init=earlier, sweeps=1).model.factors == 1


def test_a_setting_of_regional_chooses_it_where_items_have_a_place(cli):
    visits, venues = ROOT / "examples" / "visits.csv", ROOT / "examples" / "venues.csv"
    status, out, _ = cli("fit", visits, "--items", venues, "--factors", 2, "--set", "gate=true")
    assert (status, out.split()[:2]) == (0, ["model", "regional"])
    status, _, complaint = cli("fit", visits, "--set", "gate=true")
    assert status == 2
    assert "--model" in complaint
