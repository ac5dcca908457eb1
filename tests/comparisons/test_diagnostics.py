import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import zipfact as zf
from zipfact.comparisons.checking.exact_zip import ExactZIP
from zipfact.comparisons.diagnostics import findings, importance, predictive
from zipfact.inference.posterior import families as factors
from zipfact.inference.posterior.kinds import Draws, Factorised
from zipfact.inference.posterior.mixing import Mixing
from zipfact.inference.posterior.outcomes import Outcome, draw_stored
from zipfact.inference.posterior.picking import picking
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.observations import Poisson

from support import MODELS, as_counts, each_model, expected_counts, small_counts, table

d = zf.diagnostics
ZIP, BPF = MODELS["zip"], MODELS["bpf"]
SHORT_GIBBS = zf.methods.Gibbs(chains=2, draws=250, warmup=50)


def at_the_truth(name, shape=(60, 50)):
    """Counts drawn by hand from known sites, with those sites in the place of a posterior."""
    rng, model = np.random.default_rng(0), MODELS[name]
    truth = {site: rng.gamma(2, 0.3, size) for site, size in model.site_shapes(small_counts(*shape)).items()}
    if name == "zip":
        truth = {"gate": np.float64(0.3), "rate": np.float64(2)}
        values = rng.poisson(2, shape) * (rng.random(shape) > 0.3)
    elif name == "nnm":
        truth = {site: rng.dirichlet(np.full(like.shape[-1], 0.5), like.shape[:-1]) for site, like in truth.items()}
        answers = rng.multinomial(1, np.einsum("uk,ikz->uiz", truth["user_taste"], truth["item_taste"]))
        values = answers @ model.answers * (rng.random(shape) < 0.6)
    else:
        values = rng.poisson(taste := truth["user_taste"] @ truth["item_taste"].T)
        if name == "gr-zipf":
            weights = np.outer(truth["user_weight"], truth["item_weight"])
            meetings = rng.poisson(weights * taste + truth["user_community"] @ truth["item_community"].T)
            values = (1 + values) * (meetings > 0)
    fit = zf.fit(model, as_counts(values), sweeps=1)
    return replace(fit, posterior=Factorised({site: factors.Point(value) for site, value in truth.items()}))


def missed(fit):
    return {found.missed for found in findings.replication(d.predictive_check(fit)) if found.grade == "problem"}


def peak_megabytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["zip", "bpf", "gr-zipf", "nnm"])
def test_the_truth_passes_the_predictive_checks_and_its_intervals_cover(name):
    fit = at_the_truth(name)
    assert not missed(fit)
    found = d.coverage(fit, levels=[0.5, 0.9], draws=300)
    for column in ["stored"] + ["cells"] * (name != "nnm"):
        assert ((found[column] - found.index).abs() < 3.5 * found[f"{column}_se"]).all()
        assert found[f"{column}_se"].max() < 0.015


def test_each_predictive_check_catches_its_own_misfit():
    rng = np.random.default_rng(0)
    inflated = as_counts(table(40, 30, rate=5, density=0.5))
    assert not missed(zf.fit(ZIP, inflated))
    assert "the share of zeros" in missed(zf.fit(BPF, inflated))
    uneven = rng.poisson(5, (40, 30)) * (rng.random((40, 30)) < np.linspace(0.1, 0.9, 40)[:, None])
    assert missed(zf.fit(ZIP, as_counts(uneven))) == {"the degrees"}
    assert missed(zf.fit(ZIP, as_counts(4 * (table(40, 30) > 0)))) == {"the stored values"}


def test_the_rootogram_holds_the_counts_and_the_probabilities_of_the_known_cells():
    counts = d.hold_out(small_counts(30, 20), 0.3)
    fit = zf.fit(ZIP, counts, method="em")
    bars = d.predictive_check(fit).values.summary()
    known = counts.matrix.toarray()[~counts.unknown.toarray()].astype(int)
    assert bars["observed"].tolist() == [*np.bincount(known), 0]
    gate, rate = (fit.posterior.factors[site].value for site in ("gate", "rate"))
    chances = (1 - gate) * stats.poisson.pmf(range(4), rate) + [gate, 0, 0, 0]
    assert bars["predicted"].iloc[:4].tolist() == pytest.approx(len(known) * chances, rel=0.03)
    assert bars["predicted"].sum() == pytest.approx(counts.known_cells)


@pytest.mark.parametrize(
    ("name", "kind", "values", "bars"),
    [
        ("gr-zipf", "ratings", [0, 0, 2], {"absent": 6, "0": 2, "1": 0, "2": 1, "3+": 0}),
        ("bpf", "ratings", [0, 0, 2], {"0": 8, "1": 0, "2": 1, "3+": 0}),
        ("bpf", "counts", [0.33, 1, 1.5], {"0": 6, "1": 2, "2": 1, "3+": 0}),
        ("nnm", "ratings", [0.5, 1, 1], {"0.5": 1, "1": 2}),
    ],
)
def test_a_stored_zero_and_a_fraction_fall_in_the_bar_that_the_model_gives_them(name, kind, values, bars):
    counts = zf.Counts.from_sparse(sparse.coo_array((values, ([0, 1, 2], [0, 1, 2]))), kind=kind)
    model = zf.models.NNM(factors=2) if name == "nnm" else MODELS[name]
    assert d.predictive_check(zf.fit(model, counts), draws=5).values.observed.to_dict() == bars


def test_a_large_table_is_checked_on_whole_rows_and_columns_under_their_ids(monkeypatch):
    monkeypatch.setattr(predictive, "_MAX_CELLS", 300)
    values = table(40, 30)
    counts = zf.Counts.from_sparse(values, user_ids=[f"u{row}" for row in range(40)])
    check = d.predictive_check(zf.fit(ZIP, counts), draws=20)
    users, items = check.user_degrees.observed, check.item_degrees.observed
    assert (len(users), len(items), check.share) == (10, 7, 0.25)
    assert users.tolist() == [np.count_nonzero(values[int(user[1:])]) for user in users.index]
    assert items.tolist() == [np.count_nonzero(values[:, item]) for item in items.index]


@pytest.mark.slow
@pytest.mark.parametrize("view_of", [CellPosterior.of_pairs, CellPosterior.of_grid], ids=["pairs", "grid"])
def test_drawing_only_the_entries_that_cells_read_changes_no_distribution(view_of):
    items = pd.DataFrame({"item": range(80), "region": [f"town-{item // 2}" for item in range(80)]})
    fit = zf.fit(MODELS["regional"], zf.Counts.from_sparse(table(6, 80), items=items), sweeps=3)
    cells = np.array([0, 0, 3, 5]), np.array([8, 9, 9, 70])
    view = view_of(fit.model, fit.posterior, fit.model.inputs(fit.counts), *cells)
    assert picking(fit.model, view) is not view
    plain, picked = (
        one.draws(fit.model.exposure_at, 1500, np.random.default_rng(0)).reshape(1500, -1)
        for one in (view, picking(fit.model, view))
    )
    assert stats.ks_2samp(plain, picked).pvalue.min() > 1e-4
    assert np.corrcoef(picked.T) == pytest.approx(np.corrcoef(plain.T), abs=0.2)


@pytest.mark.parametrize("rate", [1e-9, 0.7, 800])
def test_a_stored_value_is_drawn_from_the_poisson_without_its_zero(rate):
    values, weights = draw_stored(Poisson(np.full(20_000, rate)), Outcome.COUNT, np.random.default_rng(0))
    assert values.min() >= 1
    assert values.mean() == pytest.approx(rate / -np.expm1(-rate), rel=0.02)
    assert weights == pytest.approx(-np.expm1(-rate))


def test_intervals_that_are_too_narrow_for_held_out_cells_are_found():
    counts = as_counts(np.random.default_rng(0).negative_binomial(2, 0.1, (50, 40)))
    found = d.coverage(zf.fit(ZIP, d.hold_out(counts, 0.3)), counts, draws=200)
    assert found.loc[0.9, "stored"] < 0.6
    assert findings.intervals(found, "held-out")[0].grade == "problem"


def test_coverage_that_rests_on_unreliable_weights_is_no_verdict():
    counts = small_counts(12, 10, rate=40)
    found = d.coverage(zf.fit(replace(BPF, factors=10), counts), draws=100)
    assert "cannot be left out reliably" in findings.intervals(found, "left-out")[0].text
    assert d.coverage(zf.fit(ZIP, counts), draws=1000).loc[0.9, "unreliable"] == 0


@pytest.mark.parametrize(
    ("se", "cells", "grade"), [(0.01, "held-out", "good"), (0.2, "held-out", "caution"), (0.01, "fitted", "caution")]
)
def test_coverage_is_good_only_on_enough_cells_that_the_fit_did_not_see(se, cells, grade):
    found = pd.DataFrame({"stored": 0.89, "stored_se": se, "unreliable": 0.0}, index=[0.9])
    assert findings.intervals(found, cells)[0].grade == grade


def test_chains_that_agree_on_few_effective_draws_are_not_called_good():
    assert [findings.mixed("gibbs", Mixing(1.01, ess, 0, 0, agree=True)).grade for ess in (30, 900)] == [
        "caution",
        "good",
    ]


def test_loo_is_arviz_s_own_where_every_cell_is_scored():
    import xarray as xr
    from arviz_stats import loo

    fit = zf.fit(BPF, small_counts(), method=SHORT_GIBBS)
    exported = fit.to_arviz(pointwise=True)
    tree = xr.DataTree.from_dict({group: exported[group] for group in ("posterior", "log_likelihood")})
    with pytest.warns(UserWarning, match="Pareto"):
        wanted = loo(tree, pointwise=True, reff=1.0)
    found = d.loo(fit)
    assert (found.elpd, found.p_loo) == pytest.approx((wanted.elpd, wanted.p))
    assert found.se == pytest.approx(np.sqrt(48) * wanted.elpd_i.to_numpy().std())  # ArviZ's ddof differs by version
    assert found.cells["pareto_k"].to_numpy() == pytest.approx(wanted.pareto_k.to_numpy().ravel())
    assert found.good_k == pytest.approx(wanted.good_k)


def test_loo_is_what_leaving_each_cell_out_would_give():
    counts = small_counts(6, 8)
    whole = ExactZIP(ZIP, counts).log_evidence
    cells = d.loo(zf.fit(ZIP, counts, method=zf.methods.Gibbs(chains=1, draws=2000, warmup=50)), draws=2000).cells
    for cell in cells.drop_duplicates("value").itertuples():
        wanted = whole - ExactZIP(ZIP, counts.hide([(cell.user, cell.item)])).log_evidence
        assert cell.elpd == pytest.approx(wanted, abs=0.06)


def test_a_sample_of_cells_with_weighted_zeros_stands_for_the_table():
    fit = zf.fit(BPF, small_counts(40, 30, density=0.15))
    whole, part = d.loo(fit, draws=100), d.loo(fit, cells=200, draws=100)
    assert part.cells["stored"].sum() == 100
    assert part.cells["weight"].sum() == pytest.approx(1200)
    assert abs(part.elpd - whole.elpd) < 3 * np.sqrt(part.se**2 - whole.se**2) < 0.15 * -whole.elpd


@pytest.mark.slow
def test_2000_by_2000_with_1000_draws_takes_no_array_of_draws_by_cells():
    counts = zf.Counts.from_sparse(sparse.random_array((2000, 2000), density=0.005, rng=0), kind="binary")
    fit = zf.fit(BPF, counts, sweeps=3)
    d.loo(fit, cells=10)  # loads ArviZ
    for check in (lambda: d.loo(fit, cells=600, draws=1000), lambda: d.predictive_check(fit, draws=3)):
        assert peak_megabytes(check)[1] < 200  # the whole array would be 32,000


@pytest.mark.parametrize("held_out", [False, True])
def test_the_model_that_made_the_data_wins_the_comparison(held_out):
    counts = as_counts(table(30, 20, rate=5, density=0.5))
    train = d.hold_out(counts, 0.2) if held_out else counts
    ranked = d.compare_fits([zf.fit(BPF, train), zf.fit(ZIP, train)], counts if held_out else None, draws=100)
    assert list(ranked.index) == ["zip by cavi", "bpf by cavi"]
    assert ranked["difference"].tolist() == pytest.approx([0, ranked["elpd"].diff().iloc[1]])
    assert ranked["difference"].iloc[1] < -3 * ranked["difference_se"].iloc[1]


def test_the_held_out_score_of_a_point_is_its_likelihood_and_twins_get_two_names():
    counts = small_counts(20, 20)
    fit = zf.fit(MODELS["nmf-kl"], d.hold_out(counts, 0.25))
    hidden, values = fit.counts.unknown.toarray(), counts.matrix.toarray()
    scores = stats.poisson.logpmf(values, expected_counts(fit))
    wanted = sum(scores[hidden & part].mean() * part.sum() for part in (values > 0, values == 0))
    assert d.compare_fits([fit, fit], counts)["elpd"].to_dict() == pytest.approx(
        {"nmf by em (1)": wanted, "nmf by em (2)": wanted}, rel=1e-5
    )


def test_scores_that_would_mislead_are_refused():
    counts = small_counts()
    fit, stored_only = zf.fit(BPF, counts), counts.hide(counts.to_frame().head(3))
    for arguments, words in [
        (([fit, zf.fit(BPF, small_counts(seed=1))],), "different tables"),
        (([fit, zf.fit(MODELS["nnm"], counts)],), "cannot be compared"),
        (([zf.fit(MODELS["nmf-kl"], counts)],), "point estimate"),
        ((fit, counts), "hidden from the fit"),
        ((zf.fit(BPF, stored_only), counts), "Only stored pairs"),
        (([],), "at least one"),
        (("m.zipfact",), "needs a Fit"),
    ]:
        with pytest.raises(zf.InputError, match=words):
            d.compare_fits(*arguments)


def test_pareto_k_is_low_for_the_true_posterior_and_high_for_a_narrow_one():
    fit = zf.fit(ZIP, zf.Counts.from_values([3, 1, 4, 1, 5, 9, 2, 6]))  # without zeros, CAVI is exact
    assert d.pareto_k(fit, draws=200) == 0
    rate = fit.posterior.factors["rate"]
    narrow = Factorised({**fit.posterior.factors, "rate": factors.Gamma(rate.shape / 2, rate.rate / 4)})
    assert d.pareto_k(replace(fit, posterior=narrow), draws=1000) > 0.7
    for method, words in [("em", "point estimate"), (SHORT_GIBBS, "sampler")]:
        with pytest.raises(zf.InputError, match=words):
            d.pareto_k(zf.fit(ZIP, fit.counts, method=method))


@pytest.mark.parametrize(
    ("factor", "exact"),
    [
        (factors.Gamma(2.5, 1.5), stats.gamma(2.5, scale=1 / 1.5).logpdf),
        (factors.Beta(2.5, 1.5), stats.beta(2.5, 1.5).logpdf),
        (factors.Normal(0.5, 1.5), stats.norm(0.5, 1.5).logpdf),
        (factors.LogNormal(0.5, 1.5), stats.lognorm(1.5, scale=np.exp(0.5)).logpdf),
        (factors.LogitNormal(0.5, 1.5), stats.johnsonsb(-0.5 / 1.5, 1 / 1.5).logpdf),
        (factors.Dirichlet(np.array([0.5, 2, 3])), stats.dirichlet([0.5, 2, 3]).logpdf),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_density_of_each_family(factor, exact):
    value = factor.draw(np.random.default_rng(0))
    assert importance._LOG_DENSITIES[type(factor)](factor, value) == pytest.approx(exact(value))


@pytest.mark.parametrize("ratios", [[0.0] * 30 + [5.0] * 70, [np.inf] + [0.0] * 99], ids=["stuck", "impossible"])
def test_ratios_that_cannot_be_smoothed_count_as_unreliable(ratios):
    log_weights, k = importance.smoothed(np.array(ratios))
    assert k == np.inf
    assert np.exp(log_weights).sum() == pytest.approx(1)


@each_model(having="factors", without=["zipf-user", "zipf-constant", "gr-zipf-poisson", "nmf-l2"], slow=["amp-zipf"])
def test_matching_undoes_a_shuffle_of_the_factors_and_keeps_the_predictions(model):
    fit = zf.fit(replace(model, factors=3), small_counts(12, 10), sweeps=20)

    def shuffled(site, axes):
        factor = fit.posterior.factors[site]
        return factor.map(lambda values: np.roll(values, 1, axes.index("factor"))) if "factor" in axes else factor

    other = replace(fit, posterior=Factorised({site: shuffled(site, axes) for site, axes in fit.model.sites.items()}))
    matching = d.match_factors({"other": other, "first": fit})
    assert matching.similarity.to_numpy() == pytest.approx(1)
    assert expected_counts(other) == pytest.approx(expected_counts(fit), rel=1e-4)
    for site, frame in fit.to_frames().items():
        pd.testing.assert_frame_equal(matching.fits["other"].to_frames()[site], frame)


def test_every_draw_of_every_chain_is_matched_whatever_its_scale_and_another_mode_shows():
    rng, fit = np.random.default_rng(0), zf.fit(replace(BPF, factors=3), small_counts(6, 40), sweeps=1)
    users, items = (rng.gamma(1, 1, (rows, 3)) * rng.gamma(400, 1 / 400, (3, 20, rows, 3)) for rows in (6, 40))
    items[2, :, :, 0] = rng.gamma(1, 1, 40)
    users[1], items[1] = users[1] * [9, 1, 1], items[1] / [9, 1, 1]
    orders = rng.permuted(np.tile([0, 1, 2], (3, 20, 1, 1)), axis=-1)
    orders[0, -1] = [0, 1, 2]
    sites = {"user_taste": np.take_along_axis(users, orders, -1), "item_taste": np.take_along_axis(items, orders, -1)}
    matching = d.match_factors({"gibbs": replace(fit, posterior=Draws(sites))})
    assert matching.fits["gibbs"].posterior.sites["user_taste"] == pytest.approx(users)
    assert matching.reference == "gibbs, chain 1"
    assert (matching.similarity < 0.99).to_numpy().tolist() == [[0, 0, 0], [0, 0, 0], [1, 0, 0]]
    assert findings.same_factors(matching).text.startswith("2 of the 3 factors")


def test_matching_pairs_items_by_id_and_refuses_what_it_cannot_match():
    values = table(12, 10)
    fit = zf.fit(BPF, zf.Counts.from_sparse(values))
    backwards = replace(
        fit,
        counts=zf.Counts.from_sparse(values[:, ::-1], item_ids=range(9, -1, -1)),
        posterior=fit.posterior.take({"item_taste": np.arange(10)[::-1]}),
    )
    assert d.match_factors([backwards, fit]).similarity.to_numpy() == pytest.approx(1)
    strangers = replace(fit, counts=zf.Counts.from_sparse(values, item_ids=list("abcdefghij")))
    for other, words in [
        (strangers, "by one id"),
        (zf.fit(replace(BPF, factors=3), fit.counts), "same number"),
        (zf.fit(ZIP, fit.counts), "nothing to match"),
    ]:
        with pytest.raises(zf.InputError, match=words):
            d.match_factors([other, fit])


@pytest.mark.parametrize(
    "ask",
    [
        zf.diagnostics.loo,
        zf.diagnostics.coverage,
        zf.diagnostics.predictive_check,
        zf.diagnostics.pareto_k,
        zf.diagnostics.compare_fits,
        zf.diagnostics.match_factors,
        zf.plots.objective,
        zf.plots.factors,
        zf.coefficients,
        zf.recommend,
        zf.similar_items,
        zf.describe_factors,
        zf.tag_hierarchy,
        lambda fit: zf.predict(fit, [(0, 0)]),
    ],
)
def test_a_model_in_place_of_its_fit_is_refused(ask):
    with pytest.raises(zf.InputError, match=r"a (Fit|fit of)"):
        ask(MODELS["bpf"])
