"""One small table, fitted by every model and in every form of posterior, for the tests of serving."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.posterior.families import Beta, Gamma, LogitNormal, LogNormal, Point
from zipfact.inference.posterior.kinds import Draws, Factorised
from zipfact.inference.registry import closed_forms

import support

_PLACED = replace(support.MODELS["regional"], neighbourhoods=True, neighbourhood_size=2, tags=True)
MODELS = {
    **support.MODELS,
    "regional-placed": _PLACED,
    "regional-gated": replace(_PLACED, gate=True),
    "regional-stars": replace(_PLACED, stars=True),
}
# Served by the same code as another model, so left to the long run.
_REPEATING = {
    "gr-zipf-poisson",
    "zipf-user",
    "zipf-constant",
    "regional",
    "regional-placed",
    "regional-gated",
    "nmf-l2",
}

ITEMS = pd.DataFrame(
    {
        "item": range(8),
        "region": ["Leeds", "York"] * 4,
        "lat": [53.80, 53.96, 53.82, 53.97, 53.84, 53.98, 53.86, None],
        "lon": [-1.55, -1.08] * 3 + [-1.55, None],
        "tags": ["tea", "tea|cake", "tea room", "jazz", "cake | tea", "jazz|cake", None, "jazz"],
        "title": list("ABCDEFGH"),
    }
)


def visits():
    """User 0 has had only item 0. User 5 and item 7 have no counts."""
    values = support.table()
    values[0] = [3, 0, 0, 0, 0, 0, 0, 0]
    values[5], values[:, 7] = 0, 0
    return values


def fitted(model=MODELS["bpf"], form="default"):
    return _fitted(model, form)


@cache
def _fitted(model, form):
    """The forms that generic methods give are made from the default fit, which spares the tests JAX's compiling."""
    counts = zf.Counts.from_sparse(visits(), items=ITEMS)
    if form == "gibbs":
        return zf.fit(model, counts, method=zf.methods.Gibbs(chains=2, draws=3, warmup=20), init=fitted(model))
    if form in ("default", "cavi"):
        return zf.fit(model, counts, method=None if form == "default" else form, tol=1e-8, sweeps=300)
    fit, rng = fitted(model), np.random.default_rng(0)
    factors = fit.posterior.factors
    if form == "draws":
        posterior = Draws({site: np.array([[_guide(q).draw(rng) for _ in range(3)]]) for site, q in factors.items()})
    else:
        posterior = Factorised({site: (_guide(q) if form == "guide" else Point(q.mean)) for site, q in factors.items()})
    return replace(fit, posterior=posterior, method="numpyro-svi")


def _guide(factor):
    scale = np.full(np.shape(factor.mean), 0.3)
    if isinstance(factor, Beta):
        return LogitNormal(np.log(factor.yes / factor.no), scale)
    return LogNormal(np.log(factor.mean) - scale**2 / 2, scale) if isinstance(factor, Gamma | Point) else factor


def each_served_model(*, factor_models=False):
    models = {name: model for name, model in MODELS.items() if not factor_models or hasattr(model, "factors")}
    return pytest.mark.parametrize("model", models.values(), ids=models)


def each_fit(*, factor_models=False):
    """Run a test for every model by its default method and by Gibbs sampling, and for the other forms of posterior."""
    cases = [(name, "default") for name in MODELS]
    cases += [(name, "gibbs") for name, model in MODELS.items() if "gibbs" in closed_forms(model)]
    cases += [
        ("nnm", "cavi"),
        ("zipf-item", "guide"),
        ("regional-gated", "guide"),
        ("regional-stars", "point"),
        ("nmf-kl", "guide"),
        ("hpf", "point"),
    ]
    cases += [("amp-zipf", "draws"), ("amp-zipf", "point"), ("nmf-l2", "draws")]
    cases = [case for case in cases if not factor_models or hasattr(MODELS[case[0]], "factors")]
    marked = [pytest.param(case, marks=[pytest.mark.slow] * (case[0] in _REPEATING)) for case in cases]
    return pytest.mark.parametrize("fit", marked, ids="/".join, indirect=True)


def scores(fit, **options):
    """Every score of `recommend`, shape (n_users, n_items)."""
    lists = zf.recommend(fit, n=fit.counts.shape[1], include_seen=True, **options)
    found = np.full(fit.counts.shape, np.nan)
    found[fit.counts.users.get_indexer(lists["user"]), fit.counts.items.get_indexer(lists["item"])] = lists["score"]
    return found
