import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.comparisons.agreement import Moments, agreement, held_out_density
from zipfact.comparisons.verdicts import judge
from zipfact.counts.holdout import hold_out_cells
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import mixing

from support import MODELS, each_model, oracles, small_counts

PLANTED = {"bpf": zf.models.BPF(factors=2), "gr-zipf": zf.models.GRZIPF(factors=2, communities=2)}


# The quick run has the demo's comparison, which is held to the same thresholds.
@pytest.mark.slow
@pytest.mark.parametrize("name", PLANTED)
@pytest.mark.parametrize("methods", [["cavi", "svi", "numpyro-svi"], ["pyro-svi", "pyro-nuts"]], ids=str)
def test_on_planted_data_every_method_agrees_with_nuts(name, methods):
    counts = zf.simulate(PLANTED[name], users=30, items=20).counts
    comparison = zf.compare(PLANTED[name], counts, methods=[*methods, "numpyro-nuts"])
    assert comparison.table["correlation"].min() >= 0.9
    assert comparison.table["error_in_sds"].max() < 0.5
    assert comparison.core is None


@pytest.mark.slow
@each_model("gibbs", without=["zip", "zipf-user", "zipf-constant"])
def test_gibbs_and_nuts_agree(model):
    methods = [zf.methods.Gibbs(draws=3000, warmup=500), zf.methods.NumPyroNUTS(warmup=300)]
    found = zf.compare(model, small_counts(12, 10, rate=4), methods=methods, quantity="rate").table.loc["gibbs"]
    assert found["correlation"] > 0.995
    assert found["sd_ratio"] == pytest.approx(1, abs=0.1)


def test_agreement_measures_what_it_says():
    reference = Moments(np.array([1.0, 2.0, 3.0]), np.full(3, 0.5))
    assert agreement(Moments(reference.mean + 1, reference.sd / 2), reference) == pytest.approx((1, 2, 0.5))
    assert agreement(Moments(reference.mean[::-1], reference.sd), reference).correlation == pytest.approx(-1)
    assert np.isnan(agreement(Moments(np.ones(3), reference.sd), reference).correlation)


def test_the_held_out_density_of_a_point_is_its_likelihood():
    train, held = hold_out_cells(small_counts(20, 20), 0.2, np.random.default_rng(0))
    fit = zf.fit(MODELS["zip"], train, method="em")
    gate, rate = (fit.posterior.factors[site].value for site in ("gate", "rate"))
    wanted = oracles.zero_inflated(held.values, 1 - gate, rate) @ held.weights
    assert held_out_density(fit, held, np.random.default_rng(0)) == pytest.approx(wanted)


def test_chains_are_judged_on_rates_not_on_the_order_or_scale_of_factors():
    rng, counts = np.random.default_rng(0), small_counts()
    users, items = (rng.gamma(50, [0.02, 0.2], (2, 500, rows, 2)) for rows in counts.shape)
    users[1], items[1] = 7 * users[1, ..., ::-1], items[1, ..., ::-1] / 7
    assert mixing(MODELS["bpf"], counts, Draws({"user_taste": users, "item_taste": items})).agree
    users[1, :, 0] *= 1.5
    assert not mixing(MODELS["bpf"], counts, Draws({"user_taste": users, "item_taste": items})).agree


def figures(r_hat=1.01, **fast):
    good = {"correlation": 0.99, "error_in_sds": 0.1, "sd_ratio": 1.0, "r_hat": np.nan, "divergences": np.nan}
    return pd.DataFrame({"cavi": good | fast, "nuts": good | {"r_hat": r_hat, "divergences": 0}}).T


@pytest.mark.parametrize("r_hat", [1.06, np.nan])
def test_there_is_no_verdict_against_chains_that_disagree(r_hat):
    verdicts, notes = judge(figures(r_hat), "nuts")
    assert not verdicts
    assert notes[0].startswith("No verdict")


@pytest.mark.parametrize(
    ("fast", "words"),
    [
        ({}, "agree with"),
        ({"sd_ratio": 0.8}, "20% narrower"),
        ({"correlation": 0.8}, "differ"),
        ({"error_in_sds": 1}, "differ"),
    ],
)
def test_a_verdict_follows_the_figures(fast, words):
    assert words in judge(figures(**fast), "nuts")[0]["cavi"]


def test_a_large_table_is_cut_to_its_core_for_nuts_only_and_the_output_says_so():
    model, counts = replace(MODELS["bpf"], factors=1), small_counts(300, 150)
    nuts = zf.methods.PyroNUTS(chains=1, draws=10, warmup=5, max_tree_depth=2)
    comparison = zf.compare(model, counts, methods=["cavi", nuts])
    assert comparison.core == (120, 80)
    assert {fit.counts.shape for fit in comparison.fits.values()} == {(120, 80)}
    assert "dense core of 120 × 80" in str(comparison)
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["methods"]["cavi"]["r_hat"] is None
    assert zf.compare(model, counts, methods=["cavi", zf.methods.Gibbs(draws=10, warmup=5)]).core is None


@pytest.mark.parametrize("methods", [["cavi"], ["cavi", "cavi"], "cavi", ["cavi", "em"]], ids=str)
def test_a_bad_list_of_methods_is_refused(methods):
    with pytest.raises(zf.InputError, match="methods"):
        zf.compare(MODELS["bpf"], small_counts(), methods=methods)
