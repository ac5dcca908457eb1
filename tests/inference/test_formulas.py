"""Regression by formula, against statsmodels, quadrature and NUTS."""

import json
import warnings

import numpy as np
import pandas as pd
import patsy
import pytest
from scipy import integrate, stats
from statsmodels.discrete import count_model, discrete_model, truncated_model
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import zipfact as zf
from zipfact.inference.updates.regression_likelihood import Rows
from zipfact.serving.regression import estimate_of

from support import ROOT
from support.archives import rewrite_manifest

REAL = ROOT.parent / "shared" / "data" / "zip"
KINDS = [(family, zeros) for family in ("poisson", "negbin") for zeros in ("none", "inflated", "hurdle")]


def planted(n=600, dispersion=0.6, gate=-0.8, group_sd=0.0, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.normal(size=n), "size": rng.uniform(1, 9, n), "days": rng.integers(1, 4, n)})
    rows["town"], rows["school"] = rng.choice(["Hull", "Leeds", "York"], n), rng.integers(40, size=n)
    effects = group_sd * rng.normal(size=40)[rows["school"]]
    rate = rows["days"] * np.exp(0.3 + 0.4 * rows["x"] + 0.5 * (rows["town"] == "York") + effects)
    rate *= rng.gamma(1 / dispersion, dispersion, n) if dispersion else 1
    return rows.assign(y=rng.poisson(rate) * (rng.logistic(size=n) > gate + 0.5 * rows["x"]))


def regress(formula, rows=None, method=None, **settings):
    return zf.fit(
        zf.models.ZIPRegression(formula=formula, **settings), planted() if rows is None else rows, method=method
    )


def by_statsmodels(rows, response, rate, zero, family, zeros):
    """The log-likelihood, and the coefficients by part in no set order."""
    y, x, w = rows[response].to_numpy(), *(np.asarray(patsy.dmatrix(terms, rows)) for terms in (rate, zero))

    def best(model, start=None, first="bfgs"):
        with warnings.catch_warnings(action="ignore"):
            rough = model.fit(start, method=first, maxiter=5000, disp=0)
            return model.fit(rough.params, method="bfgs", maxiter=2000, gtol=1e-10, disp=0)

    is_poisson = family == "poisson"
    found = best((discrete_model.Poisson if is_poisson else discrete_model.NegativeBinomialP)(y, x))
    value, of_count, of_zero = found.llf, found.params, []
    if zeros == "inflated":
        kind = count_model.ZeroInflatedPoisson if is_poisson else count_model.ZeroInflatedNegativeBinomialP
        found = best(kind(y, x, w), np.append(np.zeros(w.shape[1]), of_count))
        value, (of_zero, of_count) = found.llf, np.split(found.params, [w.shape[1]])
    if zeros == "hurdle":
        kind = truncated_model.TruncatedLFPoisson if is_poisson else truncated_model.TruncatedLFNegativeBinomialP
        found, cleared = best(kind(y, x), of_count, "nm"), best(discrete_model.Logit(y > 0, w))
        value, of_count, of_zero = found.llf + cleared.llf, found.params, cleared.params
    return value, {"rate": of_count[: x.shape[1]], "zero": of_zero, "dispersion": of_count[x.shape[1] :]}


def assert_like_statsmodels(rows, response, rate, zero, family, zeros):
    formula = f"{response} ~ {rate}" + f" | {zero}" * (zeros != "none")
    fit = regress(formula, rows, family=family, zeros=zeros)
    value, parts = by_statsmodels(rows, response, rate, zero, family, zeros)
    if not fit.converged:  # the dispersion of the truncated counts grows without end, and statsmodels stops sooner
        assert (family, zeros, rate) == ("negbin", "hurdle", "child + camper")
        assert value <= fit.objective[-1] < value + 0.01
        return
    assert fit.objective[-1] == pytest.approx(value, abs=1e-4)
    for part, ours in zf.coefficients(fit)["estimate"].groupby("part"):
        np.testing.assert_allclose(np.sort(ours), np.sort(parts[part]), atol=1e-3)


@pytest.mark.parametrize(("family", "zeros"), KINDS)
def test_every_family_is_statsmodels(family, zeros):
    assert_like_statsmodels(planted(), "y", "x * C(town, Treatment('York')) + np.log(size)", "x", family, zeros)


@pytest.mark.slow
@pytest.mark.skipif(not REAL.is_dir(), reason="the real data sets may not be redistributed")
@pytest.mark.parametrize(("family", "zeros"), KINDS)
@pytest.mark.parametrize(
    "case",
    [
        ("fish", "count", "child + camper", "persons"),
        ("fish", "count", "C(persons) + child * camper", "child + livebait"),
        ("biochemists", "art", *["fem + mar + kid5 + phd + ment"] * 2),
        ("biochemists", "art", "fem * mar + np.log(phd)", "ment"),
    ],
)
def test_and_on_real_data(case, family, zeros):
    assert_like_statsmodels(pd.read_csv(REAL / f"{case[0]}.csv"), *case[1:], family, zeros)


def test_the_cloglog_hurdle_is_that_of_statsmodels():
    rows = planted()
    with warnings.catch_warnings(action="ignore"):
        theirs = truncated_model.HurdleCountModel(rows["y"], patsy.dmatrix("x", rows)).fit(disp=0, gtol=1e-9)
    fit = regress("y ~ x", zeros="hurdle", link="cloglog")
    assert fit.objective[-1] == pytest.approx(theirs.llf, abs=1e-5)
    np.testing.assert_allclose(zf.coefficients(fit)["estimate"][["zero", "rate"]], theirs.params, atol=1e-4)


@pytest.mark.parametrize("group", ["", " + (1 | school)"])
@pytest.mark.parametrize(("family", "zeros"), KINDS)
def test_the_derivatives_are_those_of_the_likelihood(family, zeros, group):
    model = zf.models.ZIPRegression(formula=f"y ~ x{group}", family=family, zeros=zeros, weights="days")
    counts = model.read(planted(200, group_sd=0.5))
    rows = Rows.of(model.for_counts(counts), counts)
    point = np.random.default_rng(0).uniform(0.1, 0.5, rows.size)
    found = rows.evaluate(point)
    slopes = approx_fprime(point, lambda at: np.append(*rows.evaluate(at)[:2]), 1e-5, centered=True)
    np.testing.assert_allclose(slopes, np.vstack([found.gradient, -found.information]), rtol=1e-3, atol=1e-2)


def test_the_table_is_that_of_statsmodels():
    rows = planted(gate=-30)
    peer = discrete_model.NegativeBinomialP(rows["y"], patsy.dmatrix("x + size", rows), exposure=rows["days"])
    theirs = peer.fit(peer.fit(disp=0).params, method="newton", disp=0)
    summary = zf.summarise_regression(regress("y ~ x + size + offset(log(days))", rows, family="negbin"), level=0.9)
    assert (summary.aic, summary.bic) == pytest.approx((theirs.aic, theirs.bic))
    np.testing.assert_allclose(summary.table["standard_error"], theirs.bse, rtol=1e-4)
    rate = summary.table.loc["rate"]
    np.testing.assert_allclose(rate["p_value"], theirs.pvalues[:3], rtol=1e-3)
    np.testing.assert_allclose(rate[["ratio_low", "ratio_high"]], np.exp(theirs.conf_int(0.1)[:3]), rtol=1e-5)


def test_a_weight_of_two_is_a_row_twice():
    rows = planted().assign(n=lambda rows: rows["days"] - 1)
    weighted = zf.summarise_regression(regress("y ~ x | x", rows, weights="n"))
    repeated = zf.summarise_regression(regress("y ~ x | x", rows.loc[rows.index.repeat(rows["n"])]))
    assert weighted.bic == pytest.approx(repeated.bic)
    np.testing.assert_allclose(weighted.table, repeated.table, atol=1e-5)


def test_a_random_intercept_is_integrated_out():
    rows = planted(dispersion=0, gate=-30, group_sd=0.7)
    fit = regress("y ~ x + offset(log(days)) + (1 | school)", rows)
    table = zf.coefficients(fit)

    def log_likelihood(at):
        scores = np.linspace(-7, 7, 701)
        rates = np.outer(rows["days"] * np.exp(at[0] + at[1] * rows["x"]), np.exp(at[2] * scores))
        each = pd.DataFrame(stats.poisson.logpmf(rows[["y"]], rates)).groupby(rows["school"]).sum()
        return np.log(integrate.trapezoid(np.exp(each) * stats.norm.pdf(scores), scores)).sum()

    at = table["estimate"].to_numpy()
    assert fit.converged
    assert fit.objective[-1] == pytest.approx(log_likelihood(at), abs=1e-6)
    assert np.abs(approx_fprime(at, log_likelihood, 1e-5, centered=True)).max() < 1e-2
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess3(at, log_likelihood))))
    np.testing.assert_allclose(table["standard_error"], errors, rtol=1e-3)
    known, new = (zf.predict(fit, rows[:1].assign(school=name), of="rate").iloc[0] for name in (3, "new"))
    assert new["high"] / new["low"] > 3 * known["high"] / known["low"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        ("y ~ x + town + offset(log(days)) | x", {"family": "negbin", "weights": "days"}),
        ("y ~ x + (1 | school) | x", {"zeros": "hurdle", "link": "cloglog"}),
    ],
)
def test_nuts_on_the_same_program_agrees(formula, settings):
    # Dispersion that the formula leaves out blurs the two kinds of zero, and the posterior's mean then leaves its mode.
    rows, nuts = planted(1000, group_sd=0.5 * ("school" in formula)), zf.methods.NumPyroNUTS(chains=2)
    wanted, found = (zf.coefficients(regress(formula, rows, method, **settings)) for method in ("em", nuts))
    assert ((found["estimate"] - wanted["estimate"]).abs() < 0.5 * wanted["standard_error"]).all()
    np.testing.assert_allclose(found["standard_error"], wanted["standard_error"], rtol=0.25)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_on_plain_poisson_data_the_errors_of_the_rate_survive(seed, family):
    rows, rate = planted(dispersion=0, gate=-30, seed=seed), "y ~ x + town + offset(log(days))"
    fit, plain = regress(f"{rate} | 1", rows, family=family), zf.coefficients(regress(rate, rows))
    summary = zf.summarise_regression(fit)
    assert fit.converged
    np.testing.assert_allclose(summary.table.loc["rate", "standard_error"], plain["standard_error"], rtol=0.1)
    assert "zero part is not needed" in str(summary)


def test_the_summary_names_the_family_to_use_and_no_interval_misleads():
    rows = planted(dispersion=2)
    poisson, negbin = (regress("y ~ x | x", rows, family=family) for family in ("poisson", "negbin"))
    assert "--family negbin" in str(zf.summarise_regression(poisson))
    assert len(zf.summarise_regression(regress("y ~ x | x", planted(2000), family="negbin")).notes) == 1
    with pytest.warns(zf.FitWarning, match="overdispersed"):
        assert zf.predict(poisson, rows)["low"].isna().all()
    new = planted(3000, dispersion=2, seed=1).query("y > 0")
    found = zf.predict(negbin, new, of="positive")
    assert 0.9 < new["y"].between(found["low"].to_numpy(), found["high"].to_numpy()).mean() < 0.97


def test_nested_fits_get_a_likelihood_ratio_and_others_vuongs_test():
    small, large = regress("y ~ I(2 * x) | 1"), regress("y ~ x + size | x")
    wider, other = (
        regress("y ~ x + size | x", family="negbin"),
        regress("y ~ size | 1", family="negbin", zeros="hurdle"),
    )
    found = zf.compare_regressions([small, large, wider, other])
    assert found.table["test"].tolist()[1:] == ["likelihood ratio"] * 2 + ["Vuong"]
    gain = large.objective[-1] - small.objective[-1]
    assert found.table["p_value"].iloc[1] == pytest.approx(stats.chi2.sf(2 * gain, 2))
    differences = np.subtract(*(estimate_of(one).rows.pointwise(estimate_of(one).point) for one in (other, wider)))
    assert differences.sum() == pytest.approx(other.objective[-1] - wider.objective[-1])
    assert found.table["statistic"].iloc[3] == pytest.approx((differences.sum() + 2) / differences.std() / 600**0.5)
    assert found.verdicts[2].startswith("3: negbin, zeros inflated fits better")
    with pytest.raises(zf.InputError, match="same rows"):
        zf.compare_regressions([small, regress("y ~ x", planted(seed=1))])


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ relevel(town, ref='York') + I(x^2)", ["relevel(town, ref='York')[Hull]", "I(x ** 2)"]),
        ("y ~ 0 + as.factor(days) + sqrt(size)", ["factor(days)[1]", "sqrt(size)"]),
        ("y ~ log(a.b) + `c d` + poly(x, 2) + bs(size, df=4)", ["c d", "poly(x, 2)[2]"]),
        ("y ~ . - school - `c d` - a.b", ["x", "town[York]"]),
        ("y ~ C(town, contr.sum) + C(x > 0)", ["C(x > 0)[True]"]),
        ("Y ~ X:town", ["X:town[Hull]"]),
    ],
)
def test_a_saved_formula_predicts_for_any_rows_as_for_those_fitted(formula, terms, tmp_path):
    rows = planted().assign(**{"a.b": lambda rows: rows["days"] + 1, "c d": lambda rows: rows["school"] ** 2})
    fit = regress(formula, rows, family="negbin")
    assert set(terms) <= set(zf.coefficients(fit).loc["rate"].index)
    fit.save(tmp_path / "m")
    some = zf.predict(zf.load(tmp_path / "m"), rows[3:5].drop(columns="y"), intervals=False)["prediction"]
    np.testing.assert_allclose(some, zf.predict(fit, rows, intervals=False)["prediction"][3:5])


def test_the_first_level_of_a_pandas_categorical_is_the_reference(tmp_path):
    rows = planted()
    fit = regress("y ~ town", rows.assign(town=pd.Categorical(rows["town"], ["Paris", "York", "Hull", "Leeds"])))
    fit.save(tmp_path / "m")
    found, wanted = zf.load(tmp_path / "m"), regress("y ~ relevel(town, 'York')")
    assert list(zf.coefficients(found).loc["rate"].index) == ["intercept", "town[Hull]", "town[Leeds]"]
    np.testing.assert_allclose(zf.coefficients(found), zf.coefficients(wanted), atol=1e-6)
    np.testing.assert_allclose(*(zf.predict(one, rows, intervals=False) for one in (found, wanted)), atol=1e-6)


def test_exports_are_in_the_units_of_the_table():
    fit = regress("y ~ size + x | size")
    posterior, table = fit.to_arviz()["posterior"], zf.coefficients(fit)["estimate"]
    assert float(posterior["rate"].sel(rate_term="size").mean()) == pytest.approx(table["rate", "size"])
    np.testing.assert_allclose(fit.to_frames()["zero"]["mean"], table["zero"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x +", "Cannot read"),
        ("x + size", "must begin with"),
        ("log(y) ~ x", "must begin with"),
        ("y ~ x | x | x", "more than two parts"),
        ("y ~ y", "by itself"),
        ("y ~ 0", "needs a term"),
        ("y ~ z", "no column 'z'"),
        ("y ~ log(days - 1)", r"log\(days - 1\) is -inf in row"),
        ("y ~ log(town)", "does not suit"),
        ("y ~ C(x)", "over 500 categories"),
        ("y ~ x + I(2 * x)", "follows from"),
        ("y ~ C(town, Treatment('Paris'))", "does not suit"),
        ("y ~ offset(town)", "must be numbers"),
        ("y ~ x:offset(days)", "interaction"),
        ("y ~ (x | school)", "only kind"),
        ("y ~ x | (1 | school)", "one random intercept"),
        ("y ~ print(x)", "cannot hold"),
        ("y ~ I(x.mean())", "cannot hold"),
        ("y ~ I(x[0])", "cannot hold"),
        ("y ~ I(x * 9 ** 9)", "constants alone"),
    ],
)
def test_a_wrong_formula_is_refused(formula, message):
    with pytest.raises(zf.InputError, match=message):
        regress(formula)


def test_a_formula_in_a_saved_fit_is_not_run(tmp_path, capsys):
    regress("y ~ x").save(tmp_path / "m")
    rewrite_manifest(tmp_path / "m", ("settings", "formula"), "y ~ print('run')")
    with pytest.raises(zf.InputError, match="damaged"):
        zf.load(tmp_path / "m")
    assert not capsys.readouterr().out


def test_from_the_command_line(cli, tmp_path):
    planted().to_csv(rows := tmp_path / "rows.csv", index=False)
    flags = "--formula", "y ~ x * town | x", "--family", "negbin"
    for zeros in ("inflated", "hurdle"):
        found = json.loads(cli("fit", rows, *flags, "--zeros", zeros, "-o", tmp_path / zeros, "--json")[1])
        wanted = zf.summarise_regression(regress(flags[1], family="negbin", zeros=zeros))
        assert found["aic"] == pytest.approx(wanted.aic)
        assert found["p_values"]["rate"] == pytest.approx(wanted.table["p_value"]["rate"].to_dict())
    assert "Vuong" in cli("compare-regressions", tmp_path / "inflated", tmp_path / "hurdle")[1]
    assert cli("predict", tmp_path / "hurdle", rows, "--of", "positive")[1].count("\n") == 601
    assert "no zero model" in cli("fit", rows, *flags, "--zeros", "none")[2]
