"""An update that has no exact one to be held against, and a value of the ELBO, which may need Monte Carlo too."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from zipfact.comparisons.checking.gaps import Precision, compared, gap, is_finite
from zipfact.comparisons.checking.results import Finding
from zipfact.inference.elementwise.atoms import IMPOSSIBLE, incidence
from zipfact.inference.elementwise.elbo import Elbo, Q
from zipfact.inference.elementwise.problem import why_inexact
from zipfact.inference.posterior.families import Beta, Dirichlet, Factor, Gamma
from zipfact.models.core.namespace import Array

FALSE_ALARMS = 1e-4  # the chance that a Monte-Carlo test fails something that is right
POWER_MARGIN = 2.0  # standard errors beyond the threshold, at which an error is seen 98 times in 100
SEEN_TO_PASS = 0.01
DRAWS = 20_000
_BATCHES = 40
_UNREAD_SHARE = 20  # a program that could not be read runs once for each draw, so it gets fewer
_MIN_CHANGES = 200
_MAX_REPEATS = 300


def threshold(n_tests: int, freedom: int) -> float:
    return float(stats.t.isf(FALSE_ALARMS / 2 / n_tests, freedom))


def sampled_finding(
    elbo: Elbo,
    site: str,
    q: Q,
    weights: Array,
    given: Factor,
    again: Callable[[Factor], Factor] | None,
    tolerance: float,
    draws: int,
    rng: np.random.Generator,
) -> Finding:
    """Test by Monte Carlo that the ELBO is level where the update comes to rest.

    `again` applies the update to another factor of the site. An update that is not conjugate is often a step toward
    the optimum, so it is repeated first.
    """
    reason = why_inexact(elbo, site)
    if not elbo.can_sample(elbo.uses(site).rough):
        return Finding(site, "inconclusive", f"{reason}; nor can Monte Carlo stand in, since it involves summed sites")
    draws = max(draws // (_UNREAD_SHARE if elbo.joint.unread else 1), 10 * _BATCHES)
    with np.errstate(all="ignore"):
        if not is_finite(given):
            return Finding(site, "failed", "the update has parameters that are not finite")
        rested = given if again is None else _at_rest(given, again)
        try:
            right, errors = _regression(elbo, site, q if rested is None else {**q, site: rested}, weights, draws, rng)
        except (ValueError, np.linalg.LinAlgError):
            return Finding(site, "inconclusive", f"{reason}; and q draws values whose log density is not finite")
        level = threshold(sum(error.size for error in errors.values()), _BATCHES - 1)
        found = gap(rested or given, right, tolerance, {name: level * one for name, one in errors.items()}, True)
        scales = {name: np.abs(getattr(right, name)) + getattr(right, "sd", 0) * (name == "mean") for name in errors}
        shares = [np.where(errors[name] > 0, errors[name] / scales[name], 0).max() for name in compared(right)]
    seen = float(np.nan_to_num((level + POWER_MARGIN) * np.max(shares), nan=np.inf, posinf=np.inf))
    power = f"errors of {100 * seen:.2g}% or more" if seen < 1 else "only gross errors"
    test = f"{reason}. Monte Carlo with {draws:,} draws can see {power}"
    if found.excess > 1 and rested is None:
        return Finding(site, "inconclusive", f"{test}, but repeating the update does not bring it to rest")
    if found.excess > 1:
        return Finding(site, "failed", f"{found.words}. Not exact: {test}")
    if seen <= SEEN_TO_PASS:
        return Finding(site, "passed", f"not exact: {test}, and saw none")
    return Finding(site, "inconclusive", f"{test}, and saw none. To pass it must see {SEEN_TO_PASS:.0%}: add draws")


def _at_rest(factor: Factor, again: Callable[[Factor], Factor]) -> Factor | None:
    for _ in range(_MAX_REPEATS):
        before, factor = factor, again(factor)
        if gap(before, factor, 1e-9).excess <= 1:
            return factor
    return None


def _regression(
    elbo: Elbo, site: str, q: Q, weights: Array, draws: int, rng: np.random.Generator
) -> tuple[Factor, dict[str, Array]]:
    """The site's target and its standard errors, the rough terms being regressed on its sufficient statistics.

    The slopes are their gradient in the expected statistics. Draws come in pairs that differ only in this site.
    """
    atoms, latent, rough = elbo.atoms, elbo.latents[site], elbo.uses(site).rough
    own, sufficient = atoms.numbers[site], atoms.numbers[site][:, latent.natural_columns]
    units = incidence(np.repeat(np.arange(latent.size), own.shape[1]), own.ravel(), (latent.size, atoms.n_statistics))
    spread = (units @ rough.term_basis().T).tocsc()
    width = sufficient.shape[1]
    grams, pulls = np.zeros((_BATCHES, latent.size, width, width)), np.zeros((_BATCHES, latent.size, width, 1))
    changes = np.zeros(sufficient.shape)
    for batch in range(_BATCHES):
        for size in elbo.batches(draws // _BATCHES):
            drawn = elbo.draws(q, size, rng)
            first, second = atoms.table(drawn), atoms.table({**drawn, site: latent.draws(q[site], size, rng)})
            densities = np.array([rough.values(first, spread), rough.values(second, spread)])
            steps, rises = first[sufficient] - second[sufficient], densities[0] - densities[1]
            if not (np.abs(densities) < -IMPOSSIBLE).all() or not np.isfinite(steps).all():
                raise ValueError("q draws values that the program rules out")
            grams[batch] += steps @ steps.swapaxes(1, 2)
            pulls[batch] += steps @ rises[..., None]
            changes += (steps != 0).sum(axis=2)
    exact = elbo.natural(site, q, weights)

    def solved(gram: Array, pull: Array) -> Factor:
        scale = np.sqrt(np.einsum("ucc->uc", gram))[..., None] + 1e-100
        slopes = np.linalg.pinv(gram / scale / scale.swapaxes(1, 2), 1e-13, hermitian=True) @ (pull / scale) / scale
        return latent.from_natural(exact + slopes[..., 0], q[site])

    right = solved(grams.sum(axis=0), pulls.sum(axis=0))
    others = [
        solved(grams.sum(axis=0) - gram, pulls.sum(axis=0) - pull) for gram, pull in zip(grams, pulls, strict=True)
    ]
    # A state that was hardly ever drawn says nothing of its weight.
    blind = (spread.sum(axis=1) > 0) & ((changes < _MIN_CHANGES) & np.isfinite(exact)).any(axis=1)
    blind &= np.ravel(getattr(right, "total", 1)) > 0
    errors = {}
    for name in [*compared(right), *["mean"] * isinstance(right, Gamma | Beta | Dirichlet)]:
        jackknife = np.sqrt((_BATCHES - 1) * np.var([getattr(one, name) for one in others], axis=0))
        unknown = np.repeat(blind, jackknife.size // len(blind)).reshape(jackknife.shape) | np.isnan(jackknife)
        errors[name] = np.where(unknown, np.inf, jackknife)
    return right, errors


def elbo_finding(elbo: Elbo, trials: Sequence[tuple[Q, float]], precision: Precision) -> Finding:
    """From some q, each with the value that was given for it."""
    with np.errstate(all="ignore"):
        right, errors, magnitudes = np.transpose([elbo.value(q) for q, _ in trials])
        given = np.array([value for _, value in trials])
        level, scale = threshold(len(trials), 1000), np.maximum(np.abs(right), 1)
        allowed = precision.tolerance * scale + precision.rounding * magnitudes + level * errors
        differences = np.nan_to_num(given - right, nan=np.inf, posinf=np.inf, neginf=-np.inf)
    if not np.isfinite(errors).all():
        return Finding("elbo", "inconclusive", f"{why_inexact(elbo)}; nor can Monte Carlo stand in")
    seen = (level + POWER_MARGIN) * errors.max()
    test = "" if elbo.exact else f"{why_inexact(elbo)}. Monte Carlo can see errors of {seen:.2g}"
    if not np.isfinite(right).all():
        return Finding("elbo", "failed", "q gives probability to states that the program rules out")
    if (np.abs(differences) > allowed).any():
        at = int(np.argmax(np.abs(differences) / allowed))
        steady = len(trials) > 1 and np.isfinite(differences).all() and np.ptp(differences) <= 2 * allowed.max()
        constant = ": the same difference at every q, so a constant is off" if steady else ""
        return Finding(
            "elbo", "failed", f"is {given[at]:.12g}, derived {right[at]:.12g}{constant}{test and '. Not exact: '}{test}"
        )
    if elbo.exact:
        return Finding(
            "elbo", "passed", f"the program's ELBO, to {max((np.abs(differences) / scale).max(), 1e-16):.0e}"
        )
    return Finding("elbo", "inconclusive", f"{test}, and saw none")
