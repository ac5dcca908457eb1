"""`check_updates` and `derive`, for a plain NumPyro or Pyro program."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from zipfact.comparisons.checking.less_data import untried_notes
from zipfact.comparisons.checking.monte_carlo import DRAWS
from zipfact.comparisons.checking.results import Check
from zipfact.comparisons.checking.trials import Trials
from zipfact.errors import InputError, listing, require_between, require_choice, require_whole
from zipfact.inference.custom.model import Update
from zipfact.inference.elementwise.problem import Problem, why_invalid
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.posterior.families import Factor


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
    if why_invalid(problem.latents[site], right):
        raise InputError(
            f"{site!r} has no proper optimum at this q. Give it a proper prior, and the other factors the moments "
            "that it needs: E[1 / x] is infinite under a Gamma whose shape is 1 or less."
        )
    return right.map(lambda parameter: np.array(parameter)[()])


def check_updates(
    program: Callable[..., Any],
    data: Mapping[str, Any],
    q: Mapping[str, Factor],
    updates: Mapping[str, Update],
    *,
    splits: Mapping[str, str] | None = None,
    elbo: Callable[[dict[str, Any], dict[str, Any]], Any] | None = None,
    tolerance: float | None = None,
    draws: int = DRAWS,
    seed: int = 0,
) -> Check:
    """Hold coordinate updates against those that a plain NumPyro or Pyro program implies.

    They are tried at several q near this one, at a broad q, and on a few rows and small values of the data.

    Args:
        data: the program's arguments, as in `program(**data)`.
        q: a factor for each latent site. A split may be left out, and is then held at its optimum.
        updates: by site, `update(q, data)`, which returns the site's new factor. It is handed NumPy arrays.
        splits: {"x": "r"} says that the site x sums to data["r"] over its last axis.
        elbo: `elbo(q, data)`, to be checked too, constants included.
        tolerance: the relative difference that is put down to rounding. By default 1e-6, or up to 1e-4 in float32.
        draws: for a site that is outside the exact method and is tested by Monte Carlo.
    """
    if tolerance is not None:
        require_between("tolerance", tolerance, high=1)
    require_whole("draws", draws, most=MAX_REPEATS)
    require_whole("seed", seed, least=0)
    problem, rng = Problem(program, data, q, splits), np.random.default_rng(seed)
    problem.require_updates(updates)
    if not updates and elbo is None:
        raise InputError("There is nothing to check. Give an update for at least one site, or elbo.")
    for site in updates:
        problem.require_proper(site)
    with np.errstate(all="ignore"):
        trials = Trials(problem, tolerance, rng)
        findings = [trials.update_finding(site, update, draws) for site, update in updates.items()]
        findings += [] if elbo is None else [trials.elbo_finding(elbo)]

    notes = []
    if unchecked := [site for site in problem.q if site not in updates]:
        notes.append(f"No update was given for {listing(unchecked)}.")
    if coupled := [site for site in updates if problem.elbo.neighbours(site).nnz]:
        notes.append(
            f"The entries of {listing(coupled)} depend on each other. Updates all at once, in turn and to the joint "
            "optimum all pass, but all at once can lower the ELBO."
        )
    notes += untried_notes(trials.not_on_little)
    if problem.program.parameters:
        notes.append(f"The param {listing(sorted(problem.program.parameters))} was held at its current value.")
    return Check(subject="Updates", findings=findings, notes=notes)
