"""`check_updates` and `derive`, for a plain NumPyro or Pyro program."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from zipfact.comparisons.checking.results import Check, Finding
from zipfact.comparisons.checking.sites import (
    DRAWS,
    SINGLE_PRECISION,
    elbo_finding,
    exact_finding,
    exact_gap,
    sampled_finding,
)
from zipfact.errors import InputError, listing, require_between, require_choice, require_whole
from zipfact.inference.elementwise.elbo import Q
from zipfact.inference.elementwise.latents import Discrete
from zipfact.inference.elementwise.model import Update
from zipfact.inference.elementwise.problem import Problem, conformed
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.posterior.families import Factor, as_floats

_TRIALS = 3
_SURELY_NOT = 1e-5


def derive(
    program: Callable[..., Any],
    data: Mapping[str, Any],
    q: Mapping[str, Factor],
    site: str,
    *,
    splits: Mapping[str, str] | None = None,
) -> Factor:
    """The factor of `site` that maximises the ELBO given the rest of q, read off `program(**data)`.

    Where the site's entries depend on each other, as a regression's weights do, this is their joint optimum.
    """
    problem = Problem(program, data, q, splits)
    require_choice("site", site, problem.latents)
    problem.require_exact(site)
    elbo = problem.elbo
    with np.errstate(all="ignore"):
        at = elbo.allowed(problem.q)
        if site in problem.omitted:
            elbo = problem.summing([other for other in problem.omitted if other != site])
            at[site] = problem.omitted[site]
        right = elbo.optimum(site, at, elbo.weights(at))
    return right.map(lambda parameter: np.array(parameter)[()])


def check_updates(
    program: Callable[..., Any],
    data: Mapping[str, Any],
    q: Mapping[str, Factor],
    updates: Mapping[str, Update],
    *,
    splits: Mapping[str, str] | None = None,
    elbo: Callable[[dict[str, Any], dict[str, Any]], Any] | None = None,
    tolerance: float = 1e-6,
    draws: int = DRAWS,
    seed: int = 0,
) -> Check:
    """Hold coordinate updates against those that a plain NumPyro or Pyro program implies, at several q near this one.

    Args:
        data: the program's arguments, as in `program(**data)`.
        q: a factor for each latent site. A split may be left out, and is then held at its optimum.
        updates: by site, `update(q, data)`, which returns the site's new factor. It is handed NumPy arrays.
        splits: {"x": "r"} says that the site x sums to data["r"] over its last axis.
        elbo: `elbo(q, data)`, to be checked too, constants included.
        tolerance: the relative difference that is put down to rounding.
        draws: for a site that is outside the exact method and is tested by Monte Carlo.
    """
    require_between("tolerance", tolerance, high=1)
    require_whole("draws", draws, most=MAX_REPEATS)
    require_whole("seed", seed, least=0)
    problem, rng = Problem(program, data, q, splits), np.random.default_rng(seed)
    problem.require_updates(updates)
    if not updates and elbo is None:
        raise InputError("There is nothing to check. Give an update for at least one site, or elbo.")
    tolerance = max(tolerance, SINGLE_PRECISION * problem.has_float32)
    centre = _softened(problem)
    trials = [problem.shaken(centre, rng) for _ in range(_TRIALS)]
    findings = [_finding(problem, site, update, trials, tolerance, draws, rng) for site, update in updates.items()]
    if elbo is not None:
        values = [(trial, float(as_floats(problem.call(elbo, trial)))) for trial in trials]
        findings.append(elbo_finding(problem.elbo, values, tolerance / 10))

    notes = []
    if unchecked := [site for site in problem.q if site not in updates]:
        notes.append(f"No update was given for {listing(unchecked)}.")
    if coupled := [site for site in updates if problem.elbo.neighbours(site).nnz]:
        notes.append(
            f"The entries of {listing(coupled)} depend on each other. Updates all at once, in turn and to the joint "
            "optimum all pass, but all at once can lower the ELBO."
        )
    return Check(subject="Updates", findings=findings, notes=notes)


def _softened(problem: Problem) -> dict[str, Factor]:
    """A probability of 0 could hide an error, so it is raised unless the program all but rules the state out."""
    elbo, q = problem.elbo, problem.elbo.allowed(problem.q)
    weights, softened = elbo.weights(q), dict(q)
    for site, factor in q.items():
        if isinstance(latent := problem.latents[site], Discrete) and elbo.is_conjugate(site):
            chances = latent.chances(factor)
            chances = chances + 0.2 * (chances == 0) * (latent.chances(elbo.target(site, q, weights)) > _SURELY_NOT)
            softened[site] = latent.with_chances(chances / chances.sum(axis=1, keepdims=True), factor)
    return softened


class _Misfit(Exception):
    """An update returned the wrong family or shape."""


def _finding(
    problem: Problem,
    site: str,
    update: Update,
    trials: list[dict[str, Factor]],
    tolerance: float,
    draws: int,
    rng: np.random.Generator,
) -> Finding:
    elbo = problem.elbo

    def updated(q: Q, own: Factor) -> Factor:
        returned = problem.call(update, {**q, site: own})
        try:
            return conformed(problem.latents[site], returned)
        except InputError as error:
            raise _Misfit(str(error)) from None

    try:
        if not elbo.is_conjugate(site):
            q = trials[0]
            return sampled_finding(elbo, site, q, elbo.weights(q), updated(q, q[site]), partial(updated, q), draws, rng)
        gaps = [exact_gap(elbo, site, q, elbo.weights(q), updated(q, q[site]), tolerance) for q in trials]
        return exact_finding(site, max(gaps))
    except _Misfit as error:
        return Finding(site, "failed", str(error))
