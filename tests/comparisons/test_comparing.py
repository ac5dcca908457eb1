import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import zipfact as zf
from zipfact.comparisons.diagnostics.agreement import Moments, agreement
from zipfact.comparisons.diagnostics.verdicts import Chains, Entries, doubts, verdict
from zipfact.counts.holdout import hold_out_cells
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import Mixing, mixing

from support import MODELS, each_model, oracles, small_counts

PLANTED = {"bpf": zf.models.BPF(factors=2), "gr-zipf": zf.models.GRZIPF(factors=2, communities=2)}


# The quick run has the demo's comparison, which is held to the same thresholds.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "methods"), [*((name, ["cavi", "svi", "numpyro-svi"]) for name in PLANTED), ("bpf", ["pyro-svi"])], ids=str
)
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
    comparison = zf.compare(model, small_counts(12, 10, rate=4), methods=methods, quantity="rate")
    found = comparison.table.loc["gibbs"]
    assert found["correlation"] > 0.995
    assert found["sd_ratio"] == pytest.approx(1, abs=0.1)
    assert set(comparison.grades.values()) <= {"good"}


def test_agreement_measures_what_it_says():
    reference = Moments(np.array([1.0, 2.0, 3.0]), np.full(3, 0.5))
    assert agreement(Moments(reference.mean + 1, reference.sd / 2), reference) == pytest.approx((1, 2, 0.5))
    assert agreement(Moments(reference.mean[::-1], reference.sd), reference).correlation == pytest.approx(-1)
    assert np.isnan(agreement(Moments(np.ones(3), reference.sd), reference).correlation)


def test_the_held_out_density_of_a_point_is_its_likelihood():
    counts = small_counts(20, 20)
    held = hold_out_cells(counts, 0.1, np.random.default_rng(0))[1]
    comparison = zf.compare(MODELS["zip"], counts, methods=["em", "cavi"])
    fit = comparison.fits["em"]
    gate, rate = (fit.posterior.factors[site].value for site in ("gate", "rate"))
    wanted = oracles.zero_inflated(held.values, 1 - gate, rate) @ held.weights / 400
    assert comparison.table.loc["em", "held_out_lpd"] == pytest.approx(wanted)


def test_chains_are_judged_on_rates_not_on_the_order_or_scale_of_factors():
    rng, counts = np.random.default_rng(0), small_counts()
    users, items = (rng.gamma(50, [0.02, 0.2], (2, 500, rows, 2)) for rows in counts.shape)
    users[1], items[1] = 7 * users[1, ..., ::-1], items[1, ..., ::-1] / 7
    assert mixing(MODELS["bpf"], counts, Draws({"user_taste": users, "item_taste": items})).agree
    users[1, :, 0] *= 1.5
    assert not mixing(MODELS["bpf"], counts, Draws({"user_taste": users, "item_taste": items})).agree


@pytest.mark.parametrize(
    ("r_hat", "alike", "words"),
    [(1.3, 0.5, "No verdict: the chains of nuts sit in"), (np.nan, 1, "No verdict"), (1.3, 0.98, "different modes")],
)
def test_chains_that_disagree_give_a_verdict_only_if_their_means_are_alike(r_hat, alike, words):
    table = pd.DataFrame({"sd_ratio": 1.0, "held_out_lpd": -1.0, "divergences": [np.nan, 0]}, index=["cavi", "nuts"])
    methods, notes = doubts(table, {"nuts": Chains(Mixing(r_hat, 10, 0, 0.5, agree=False, has_modes=True), alike)})
    assert methods == ["cavi"] * (alike == 0.98)
    assert words in notes[0]


def test_the_distance_between_chains_that_lie_apart_counts_as_error():
    rng = np.random.default_rng(0)
    values = np.repeat(np.arange(50) + rng.normal(size=(4, 50)), 500, axis=0) + rng.normal(size=(2000, 50))
    pooled = Moments.of(values, apart=4)
    assert np.mean(pooled.mean_se**2) == pytest.approx(1 / 4, rel=0.25)
    assert np.mean(Moments.of(values).mean_se ** 2) < 1 / 16
    assert 0.98 < pooled.between_chains < 1


def judged(fast, reference, are_cells=False):
    names = [f"w[{at}]" for at in range(len(fast.mean))]
    return verdict("fast", "nuts", [Entries(names, {"fast": fast, "nuts": reference}, are_cells)])


MEANS, ONE = np.linspace(0, 1, 9), np.eye(9)[3]


@pytest.mark.parametrize(
    ("mean", "sd", "are_cells", "grade", "words"),
    [
        (MEANS, 1, False, "good", "agree with those of nuts; its intervals are about as wide."),
        (MEANS, 0.8, True, "caution", "agree with those of nuts; its intervals are 20% narrower."),
        (MEANS, np.nan, True, "caution", "agree with those of nuts; it has no intervals."),
        (MEANS + 1, 1, True, "problem", "differ from those of nuts;"),
        (1 - MEANS / 9 - 0.45, 1, True, "problem", "differ from those of nuts;"),
        (MEANS + ONE, 1, False, "problem", "differ from those of nuts by 1.0 sds at w[3];"),
        (MEANS, 1 + 0.3 * ONE, False, "caution", "its intervals are 30% wider at w[3]."),
        (MEANS, 1 / (1 + 18 * ONE), False, "problem", "its intervals are 19 times narrower at w[3]."),
        (MEANS, 1 / (1 + 18 * ONE), True, "caution", "its intervals are 19 times narrower at w[3]."),
        (MEANS, 1 + 0.3 * ONE, True, "good", "about as wide"),
    ],
)
def test_a_verdict_follows_the_worst_entries(mean, sd, are_cells, grade, words):
    found = judged(Moments(mean, sd * np.ones(9)), Moments(MEANS, np.ones(9)), are_cells)
    assert found[0] == grade
    assert words in found[1]


@pytest.mark.slow
@pytest.mark.parametrize("n_entries", [2, 100])
@pytest.mark.parametrize("law", [stats.norm(), stats.gamma(0.3), stats.t(5)], ids=["normal", "skewed", "heavy"])
def test_two_right_samplers_seldom_differ_by_chance(law, n_entries):
    rng = np.random.default_rng(0)

    def sticky_chain():
        """Each value is kept for ten draws, so 200 of the 2,000 are effective."""
        return Moments.of(np.repeat(law.rvs((200, n_entries), random_state=rng), 10, axis=0))

    assert sum(judged(sticky_chain(), sticky_chain())[0] != "good" for _ in range(100)) <= 2


def test_an_entry_that_is_constant_does_not_make_the_reference_a_point():
    both = Moments.of(np.column_stack([np.random.default_rng(0).normal(size=100), np.zeros(100), np.full(100, 0.1)]))
    assert judged(both, both)[0] == "good"


def test_the_sites_of_a_model_without_factors_are_judged_beside_its_cells():
    """A higher gate can make up for a higher rate, which the expected count does not show."""
    counts = small_counts(30, 20, rate=0.7)
    comparison = zf.compare(MODELS["zip"], counts, methods=["cavi", zf.methods.Gibbs(chains=2, draws=1500, warmup=50)])
    assert comparison.table.loc["cavi", "sd_ratio"] == pytest.approx(1, abs=0.1)
    assert comparison.table.loc["cavi", "worst_ratio"] < 0.5
    assert "times narrower at gate" in comparison.verdicts["cavi"]


@pytest.mark.slow
def test_collinear_coefficients_are_named_though_the_median_entry_is_right():
    import numpyro
    from numpyro import distributions

    def program(x, y):
        w = numpyro.sample("w", distributions.Normal(np.zeros(5), 2.0).to_event(1))
        numpyro.sample("y", distributions.Normal(x @ w, 1.0).to_event(1), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 5))
    x[:, 1] = x[:, 0] + 0.04 * x[:, 1]
    exact = 1 / np.sqrt(np.diag(precision := x.T @ x + np.eye(5) / 4) * np.diag(np.linalg.inv(precision)))
    data, nuts = {"x": x, "y": x.sum(axis=1) + rng.normal(size=200)}, zf.methods.NumPyroNUTS(chains=2, draws=1000)
    comparison = zf.compare(zf.Custom(program, {"w": zf.Normal(0, 1)}), data, methods=["cavi", nuts])
    assert comparison.table.loc["cavi", "sd_ratio"] == pytest.approx(1, abs=0.1)
    assert comparison.table.loc["cavi", "worst_ratio"] == pytest.approx(exact.min(), rel=0.15)
    assert comparison.grades == {"cavi": "problem"}
    assert [f"narrower at w[{at}]" in comparison.verdicts["cavi"] for at in range(5)] == [True] * 2 + [False] * 3


def test_chains_that_disagree_are_reported_in_the_notes_and_not_as_warnings():
    with warnings.catch_warnings(action="error", category=zf.ConvergenceWarning):
        comparison = zf.compare(MODELS["bpf"], small_counts(), methods=["cavi", zf.methods.Gibbs(draws=10, warmup=0)])
    assert comparison.notes[0].startswith("No verdict")


@pytest.mark.slow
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
