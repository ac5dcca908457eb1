"""One fit from several seeds: each factor starts from its median over them, in the manner of cNMF (Kotliar, 2019)."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zipfact.comparisons.diagnostics.matching import reordered
from zipfact.counts.table import Counts, Positions
from zipfact.errors import ConvergenceWarning, require_whole
from zipfact.inference import api
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.posterior.kinds import Factorised
from zipfact.models.core.cells import Floats
from zipfact.models.hpf import HPF
from zipfact.serving.latent_factors import factor_stability, factor_weights, matched_orders, signatures

_TASTES = ("user_taste", "item_taste")
_MATCHING_ROUNDS = 3


class Consensus(NamedTuple):
    fit: Fit  # with its factors from the largest to the smallest
    stability: Floats  # (K,): the cosine between a factor's signatures from two seeds, on average. NaN for one seed


def consensus(model: HPF, counts: Counts, seeds: int, seed: int, threads: int | None) -> Consensus:
    require_whole("seeds", seeds)
    require_whole("seed", seed, least=0)
    fitted = partial(api.fit, model, counts, tol=1e-5, objective_every=5, threads=threads)
    if seeds == 1:
        return Consensus(_largest_first(fitted(seed=seed)), np.full(model.factors, np.nan))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the last fit speaks for all
        runs = [fitted(seed=seed * seeds + run) for run in range(seeds)]
    best = int(np.argmax([run.objective[-1] for run in runs]))
    found = np.array([signatures(*factor_weights(run)) for run in runs])
    centre = found[best]
    for _ in range(_MATCHING_ROUNDS):
        orders = matched_orders(centre, found)
        centre = np.median(np.take_along_axis(found, orders[:, None], axis=2), axis=0)

    # A shape is the prior's plus the counts that fall to the factor, which do not depend on the factor's scale.
    ordered = [_factors(run, order) for run, order in zip(runs, orders, strict=True)]
    medians = {site: np.median([run[site].shape for run in ordered], axis=0) for site in _TASTES}
    start = ordered[best] | {site: Gamma(medians[site], ordered[best][site].rate) for site in _TASTES}
    final = _largest_first(fitted(init=replace(runs[best], posterior=Factorised(start)), seed=seed))
    return Consensus(final, factor_stability(final, runs))


def _factors(fit: Fit, order: Positions) -> dict[str, Any]:
    posterior = reordered(fit, "factor", order[None, None]).posterior
    assert isinstance(posterior, Factorised)
    return dict(posterior.factors)


def _largest_first(fit: Fit) -> Fit:
    return reordered(fit, "factor", np.argsort(-factor_weights(fit)[1], kind="stable")[None, None])
