import numpy as np
import pandas as pd
import pytest
from statsmodels.discrete.count_model import ZeroInflatedPoisson
from statsmodels.tools.numdiff import approx_hess3

import zipfact as zf

from support import REGRESSION, assert_never_falls, small_rows


def fitted(rows, model=REGRESSION, **options):
    return zf.fit(model, zf.Counts.from_rows(rows, value="count"), **options)


def test_estimates_errors_and_predictions_are_statsmodels():
    rows = small_rows()
    design = np.column_stack([np.ones(len(rows)), rows["age"], rows["town"] == "Leeds", rows["town"] == "York"])
    peer = ZeroInflatedPoisson(rows["count"].to_numpy(), design, design[:, :2], offset=rows["log_days"].to_numpy())
    theirs = peer.fit(peer.fit(maxiter=500, disp=0).params, method="newton", maxiter=500, tol=1e-12, disp=0)
    fit = fitted(rows)
    ours = zf.coefficients(fit).loc[["zero", "rate"]]
    assert list(ours.loc["rate"].index) == ["intercept", "age", "town[Leeds]", "town[York]"]
    assert fit.converged
    assert fit.objective[-1] == pytest.approx(theirs.llf, abs=1e-8)
    np.testing.assert_allclose(ours["estimate"], theirs.params, atol=1e-6)
    # Its analytic Hessian leaves out the terms between the two parts, so differentiate its likelihood.
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess3(theirs.params, peer.loglike))))
    np.testing.assert_allclose(ours["standard_error"], errors, rtol=1e-3)
    np.testing.assert_allclose(zf.predict(fit, rows[7:9])["prediction"], theirs.predict()[7:9], rtol=1e-5)
    assert_never_falls(fit.objective, 0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["numpyro-nuts", "numpyro-svi", "pyro-svi"])
def test_generic_methods_land_near_the_maximum(method):
    wanted, found = (zf.coefficients(fitted(small_rows(), method=name)) for name in ("em", method))
    assert ((found["estimate"] - wanted["estimate"]).abs() < 0.4 * wanted["standard_error"]).all()
    np.testing.assert_allclose(found["standard_error"], wanted["standard_error"], rtol=0.3)


@pytest.mark.slow
def test_a_regression_can_be_compared_and_saved(tmp_path):
    counts = zf.Counts.from_rows(small_rows(), value="count")
    comparison = zf.compare(REGRESSION, counts, methods=["em", zf.methods.PyroNUTS(chains=1, draws=60, warmup=100)])
    assert comparison.table.loc["em", "correlation"] > 0.99
    comparison.fits["pyro-nuts"].save(tmp_path / "m")
    assert zf.coefficients(zf.load(tmp_path / "m")).equals(zf.coefficients(comparison.fits["pyro-nuts"]))


def test_huge_counts_and_covariates_give_a_stable_fit():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"size": rng.normal(1e4, 300, 500)})
    rows["count"] = rng.poisson(np.exp(1.5 + 1e-3 * rows["size"])) * (rng.random(500) < 0.7)
    fit = fitted(rows, zf.models.ZIPRegression(rate_on="size", zero_on="size"))
    slope = zf.coefficients(fit).loc["rate", "size"]
    assert fit.converged
    assert abs(slope["estimate"] - 1e-3) < 4 * slope["standard_error"] < 1e-5


def test_a_covariate_that_separates_the_zeros_loses_its_errors_and_the_rate_keeps_its_own():
    rows = small_rows()
    fit = fitted(rows.assign(count=(rows["count"] + 1) * (rows["age"] < 45)))
    table = zf.coefficients(fit)
    assert not fit.converged
    assert np.isfinite(table["estimate"]).all()
    assert table["standard_error"].isna().tolist() == [False] * 4 + [True] * 2


def test_numbers_can_be_categories_and_a_hidden_row_is_left_out():
    rows = small_rows()
    model = zf.models.ZIPRegression(rate_on=["town"], categorical=["town"])
    coded = rows.assign(town=rows["town"].map({"Hull": 1, "Leeds": 2, "York": 3}))
    hidden = zf.fit(model, zf.Counts.from_rows(coded, value="count").hide([(0, "count")]))
    np.testing.assert_allclose(zf.coefficients(hidden), zf.coefficients(fitted(rows[1:], model)), atol=1e-7)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.drop(columns="age"), "no column 'age'"),
        (lambda rows: rows.assign(age=rows["age"].mask(rows.index == 3)), "blank in row 3"),
        (lambda rows: rows.assign(age=rows["age"].astype(object).mask(rows.index == 3, "4O")), "'4O' in row 3"),
        (lambda rows: rows.assign(age=rows["age"] * 1e-200), "'age' spans"),
        (lambda rows: rows.assign(age=5), "same in every row"),
        (lambda rows: rows.assign(age=rows["town"] == "York"), "follows from the other columns"),
        (lambda rows: rows.assign(count=0), "Every count is zero"),
    ],
)
def test_a_table_that_cannot_be_fitted_is_refused(spoil, message):
    with pytest.raises(zf.InputError, match=message):
        fitted(spoil(small_rows()))


def test_a_new_category_is_refused_by_name():
    with pytest.raises(zf.InputError, match="'Paris' in row 0"):
        zf.predict(fitted(small_rows()), small_rows().assign(town="Paris"))


def with_days(days):
    """Counts in proportion to the days observed."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(40, 10, 60), "days": rng.integers(*days, 60)})
    values = rng.poisson(5 * rows["days"] / rows["days"].mean()) * (rng.random(60) < 0.7)
    return rows.assign(count=values, log_days=np.log(rows["days"]))


@pytest.mark.parametrize("days", [(10, 31), (1, 8), (30, 100)])
def test_an_offset_without_its_logarithm_gets_a_warning_and_one_with_it_none(days, recwarn):
    fitted(with_days(days), zf.models.ZIPRegression(rate_on="age", offset="log_days"))
    assert not recwarn
    with pytest.warns(zf.FitWarning, match="'days'.*log scale"):
        fitted(with_days(days), zf.models.ZIPRegression(rate_on="age", offset="days"))


def test_an_offset_that_can_be_no_logarithm_is_refused():
    with pytest.raises(zf.InputError, match=r"'days'.*log scale"):
        fitted(with_days((5_000, 15_000)), zf.models.ZIPRegression(offset="days"))


def test_a_zero_far_beyond_the_other_rows_gives_a_finite_fit(capfd):
    rows = pd.DataFrame({"size": [*np.linspace(0, 2, 40), 1e5]})
    rows["count"] = np.exp(2 * rows["size"][:40]).round() * (np.arange(40) % 4 > 0)
    fit = fitted(rows.fillna(0), zf.models.ZIPRegression(rate_on="size"))
    assert zf.coefficients(fit).loc[("rate", "size"), "estimate"] == pytest.approx(2, abs=0.1)
    assert capfd.readouterr() == ("", "")
