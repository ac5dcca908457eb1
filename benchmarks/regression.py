"""Regressions of a million rows, from a frame to a table with standard errors, against statsmodels.

python benchmarks/regression.py [ROWS] [CASE ...]
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import patsy
from statsmodels.discrete import count_model, discrete_model

import zipfact as zf

RATE, ZERO = "a * b + c + town", "a + c"
CASES = {
    "poisson": ("poisson", "none", discrete_model.Poisson),
    "negbin": ("negbin", "none", discrete_model.NegativeBinomialP),
    "zip": ("poisson", "inflated", count_model.ZeroInflatedPoisson),
    "zinb": ("negbin", "inflated", count_model.ZeroInflatedNegativeBinomialP),
}


def planted(n, family, zeros):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(n, 3)), columns=[*"abc"]).assign(town=rng.choice([*"vwxyz"], n))
    rate = np.exp(0.5 + 0.3 * rows.a - 0.2 * rows.b + 0.1 * rows.a * rows.b + 0.3 * (rows.town == "y"))
    counts = rng.poisson(rate * (rng.gamma(2, 1 / 2, n) if family == "negbin" else 1))
    return rows.assign(y=counts * (rng.logistic(size=n) > -1 + 0.5 * rows.c if zeros == "inflated" else 1))


def ours(rows, family, zeros, _):
    formula = f"y ~ {RATE}" + f" | {ZERO}" * (zeros != "none")
    fit = zf.fit(zf.models.ZIPRegression(formula=formula, family=family), rows)
    assert zf.coefficients(fit)["standard_error"].notna().all()
    return fit.objective[-1]


def theirs(rows, _, zeros, peer):
    designs = [np.asarray(patsy.dmatrix(terms, rows)) for terms in (RATE, ZERO)[: 1 + (zeros != "none")]]
    found = peer(rows["y"].to_numpy(), *designs).fit(maxiter=200, disp=0)
    assert np.isfinite(found.bse).all()
    return found.llf


warnings.simplefilter("ignore")
for name in sys.argv[2:] or CASES:
    rows, seconds, values = planted(int(sys.argv[1]) if sys.argv[1:] else 10**6, *CASES[name][:2]), [], []
    for way in (ours, theirs):
        way(rows[:2000], *CASES[name])  # which loads what it needs
        began = time.perf_counter()
        values.append(way(rows, *CASES[name]))
        seconds.append(time.perf_counter() - began)
    print(
        f"{name:8} {seconds[0]:.1f} s against {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.1f} times as fast; "
        f"log-likelihood higher by {values[0] - values[1]:.1e}",
        flush=True,
    )
