import json
import warnings
from dataclasses import replace

import numpy as np
import pytest

import zipfact as zf
from zipfact.comparisons.studies import likelihood, study
from zipfact.comparisons.studies.geography import spread
from zipfact.counts.holdout import hold_out_cells

from support import ROOT, expected_counts

BPF, ZIPF = zf.models.BPF(factors=4), zf.models.ZIPF(factors=4)
REGIONAL = zf.models.Regional(factors=4)
EXAMPLE = (ROOT / "examples" / "visits.csv", "--items", ROOT / "examples" / "venues.csv")


@pytest.fixture(scope="module")
def cities():
    return zf.simulate_cities().counts


def test_the_spread_of_factors_that_are_regions_and_of_factors_that_are_not():
    region = np.array([0, 0, 1, 1])
    regional, blind = spread(3 * np.eye(2)[region], region), spread(np.array([[3.0, 4], [4, 3]] * 2), region)
    assert regional.figures == {"leak": 1, "in_one_region": 1, "in_one_factor": 1, "l1": 3, "l2": 3, "sparsity": 1}
    assert blind.figures == pytest.approx(
        {"leak": 0, "in_one_region": 0.5, "in_one_factor": 0.5, "l1": 7, "l2": 5, "sparsity": 5 / 7}
    )
    np.testing.assert_array_equal([regional.largest, blind.largest], [np.eye(2), np.full((2, 2), 0.5)])


@pytest.mark.slow
def test_geography_tells_bpf_from_regional_and_draws_any_name_as_text(cities):
    names = cities.item_attributes["region"].replace("city-0", r"$\oops$")
    counts = replace(cities, item_attributes=cities.item_attributes.assign(region=names))
    found = zf.studies.geography(counts, [BPF, REGIONAL])
    assert found.table.loc["bpf", "leak"] > 0.9 > 0.1 > found.table.loc["regional", "leak"]
    np.testing.assert_allclose(found.details["shares"].groupby(["fit", "region"]).sum(), 1)
    figure = found.plot()
    figure.canvas.draw()
    assert r"$\oops$" in [label.get_text() for label in figure.axes[0].get_yticklabels()]


def test_far_visits_are_the_harder_to_predict(cities):
    lat = 10.0 * cities.item_attributes["region"].str[-1].astype(int)
    counts = replace(cities, item_attributes=cities.item_attributes.assign(lat=lat, lon=0.0))
    table = zf.studies.hold_outs(counts, BPF, sweeps=30).table.loc["bpf"]
    np.testing.assert_allclose(table.loc["difference"], table.loc["location"] - table.loc["uniform"], atol=1e-9)
    assert table.loc["difference", "ndcg"] < -3 * table.loc["standard error", "ndcg"]


@pytest.mark.slow
def test_one_factor_is_only_item_means_and_planted_tastes_are_more(cities):
    table = zf.studies.item_means(cities, {"one": replace(BPF, factors=1), "regional": REGIONAL}).table
    assert table.loc["one", ["gain", "like_average"]].tolist() == pytest.approx([0, 1], abs=1e-3)
    assert table.loc["regional", "gain"] > 3 * table.loc["regional", "standard_error"]
    assert table.loc["regional", "like_average"] < 0.8


@pytest.mark.slow
def test_ranking_is_measured_against_the_first_model(cities):
    table = zf.studies.ranking(cities, [BPF, REGIONAL]).table
    for split in ("trips", "random"):
        part = table.loc[split]
        assert part.loc["regional", "difference"] == pytest.approx(part["ndcg"]["regional"] - part["ndcg"]["bpf"])
    assert table.loc[("random", "regional"), "ndcg_by_taste"] < table.loc[("random", "regional"), "ndcg"] / 2


def test_a_curve_ends_at_the_uninterrupted_fit_and_exposure_has_its_price():
    counts = zf.simulate_cities(users=60, items=20).counts
    found = zf.studies.likelihood_curves(counts, [BPF, ZIPF], sweeps=12)
    train, hidden = hold_out_cells(counts, likelihood._HIDDEN_SHARE, np.random.default_rng(0))
    rates = expected_counts(zf.fit(BPF, train, sweeps=12, tol=0))[hidden.rows, hidden.columns]
    assert found.table.loc["bpf", "held_out_zeros"] == pytest.approx(-rates[~hidden.stored].mean(), rel=1e-4)
    assert found.table.loc["bpf", "if_exposed"] == pytest.approx(found.table.loc["bpf", "stored"])
    assert found.table.loc["zipf", "if_exposed"] > found.table.loc["zipf", "stored"]
    assert len(found.plot().axes[0].lines) == 2


def test_ratings_of_what_users_chose_overrate_what_they_did_not():
    rng = np.random.default_rng(0)
    stars = (rng.uniform(1.5, 4.5, 30) + rng.normal(0, 1, (200, 30))).round().clip(1, 5)
    chosen = zf.Counts.from_sparse(stars * (rng.random(stars.shape) < (stars / 6) ** 2), kind="ratings")
    shown = zf.Counts.from_sparse(stars * (rng.random(stars.shape) < 0.3), kind="ratings").to_frame()
    found = zf.studies.random_ratings(chosen, zf.models.GRZIPF(), shown=shown, factors=1)
    assert (found.table["bias"] > 0.3).all()
    assert (found.table["tau"] > 0.3).all()
    assert f"the {len(shown) - len(shown.merge(chosen.to_frame())):,} shown" in " ".join(found.notes)
    with pytest.raises(zf.InputError, match="in the data already"):
        zf.studies.random_ratings(chosen, shown=chosen.to_frame())


def test_a_study_says_once_which_fits_did_not_converge_and_refuses_an_unknown_option(cities):
    with warnings.catch_warnings(action="error", category=zf.ConvergenceWarning):
        assert zf.studies.geography(cities, [BPF, ZIPF], sweeps=2).notes[-1].startswith("Not converged: bpf, zipf.")
    with pytest.raises(zf.InputError, match="'sweeps'"):
        zf.studies.geography(cities, sweep=2)


def test_a_model_of_all_pairs_runs_on_a_core_and_says_so(cities, monkeypatch):
    monkeypatch.setattr(study, "PAPER_SHAPE", (50, 40))
    assert study.Setup([BPF], cities, {}).counts.shape == cities.shape
    setup = study.Setup([BPF, ZIPF], cities, {})
    core, notes = setup.counts, setup.notes
    assert core.shape[0] == 50
    assert 30 < core.shape[1] <= 40  # items left without a pair go too
    assert "visited by zipf" in notes[0]


@pytest.mark.parametrize("name", ["geography", "ranking", "likelihood-curves", "item-means"])
def test_the_command_prints_json_and_draws(cli, tmp_path, name):
    flags = ("--models", "bpf,gr-zipf", "--factors", 2, "--sweeps", 3, "--json", "--plot", tmp_path / "a.png")
    status, printed, complaint = cli("study", name, *EXAMPLE, *flags)
    assert status == 0, complaint
    assert {"bpf", "gr-zipf"} <= {row["model"] for row in json.loads(printed)["table"]}
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("weather", "must be one of"),
        ("geography --models zip", "no latent factors"),
        ("geography --models ease", "no latent factors"),
        ("geography --core 5", "users and of items"),
        ("geography --plot a.txt", ".png"),
        ("geography --runs 2", "only for"),
        ("hold-outs", "lat and lon"),
        ("random-ratings", "--shown"),
    ],
)
def test_a_mistake_is_named(cli, flags, message):
    name, *more = flags.split()
    status, printed, complaint = cli("study", name, *EXAMPLE, *more)
    assert (status, printed) == (2, "")
    assert message in complaint
