"""One site's update, or one value of the ELBO, held against what the program implies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from zipfact.comparisons.checking.results import Finding, entry_name
from zipfact.inference.elementwise.atoms import IMPOSSIBLE, incidence
from zipfact.inference.elementwise.elbo import Elbo, Q
from zipfact.inference.elementwise.problem import why_inexact
from zipfact.inference.posterior.families import Beta, Dirichlet, Factor, Gamma, Multinomial, Normal
from zipfact.models.core.namespace import Array

FALSE_ALARMS = 1e-4  # the chance that a Monte-Carlo test fails something that is right
POWER_MARGIN = 2.0  # standard errors beyond the threshold, at which an error is seen 98 times in 100
SEEN_TO_PASS = 0.01
DRAWS = 20_000
_BATCHES = 40
_UNREAD_SHARE = 20  # a program that could not be read runs once for each draw, so it gets fewer
_MIN_CHANGES = 200
_MAX_REPEATS = 300
SINGLE_PRECISION = 1e-4


class Gap(NamedTuple):
    """How far a given factor is from the right one."""

    excess: float  # the largest difference, in units of what is allowed; above 1 it is an error
    relative: float  # the largest relative difference
    words: str


def threshold(n_tests: int, freedom: int) -> float:
    return float(stats.t.isf(FALSE_ALARMS / 2 / n_tests, freedom))


def _compared(factor: Any) -> dict[str, Array]:
    return {"mean": factor.mean, "sd": factor.sd} if isinstance(factor, Normal) else dict(factor.parameters)


def _scale(name: str, right: Any) -> Array:
    """What a difference in this parameter is measured against."""
    if isinstance(right, Normal) and name == "mean":
        return np.abs(right.mean) + right.sd / 10
    value = np.abs(getattr(right, name))
    return np.minimum(value, 1 - value) if name == "probs" else value


def gap(given: Factor, right: Factor, tolerance: float, margins: Mapping[str, Array] | None = None) -> Gap:
    """`margins` widen what is allowed for a right factor that is an estimate, and may add its "mean"."""
    excess, relative, words = 0.0, 0.0, []
    for name in margins or _compared(right):
        mine, wanted = np.asarray(getattr(given, name)), np.asarray(getattr(right, name))
        single = mine == mine.astype(np.float32)  # perhaps worked out in float32
        allowed = np.where(single, max(tolerance, SINGLE_PRECISION), tolerance) * _scale(name, right) + 1e-300
        difference = np.nan_to_num(np.abs(mine - wanted), nan=1e100, posinf=1e100)
        if name == "probs":
            allowed = allowed + np.where(single, 1e-6, 1e-11)
            if isinstance(right, Multinomial):
                difference = difference * (right.total[..., None] > 0)
        ratios = difference / (np.nan_to_num(allowed) + (margins[name] if margins else 0))
        excess = max(excess, float(ratios.max(initial=0)))
        relative = max(relative, float(np.max(difference / (np.abs(wanted) + allowed / tolerance), initial=0)))
        if (wrong := int((ratios > 1).sum())) > 0:
            at = np.unravel_index(np.argmax(ratios), ratios.shape)
            margin = f" ± {margins[name][at]:.2g}" if margins else ""
            count = f" ({wrong} of {ratios.size} entries differ)" if ratios.size > 1 else ""
            words.append(f"{entry_name(name, at)} is {mine[at]:.8g}, derived {wanted[at]:.8g}{margin}{count}")
    return Gap(excess, relative, "; ".join(words))


def exact_gap(elbo: Elbo, site: str, q: Q, weights: Array, given: Factor, tolerance: float) -> Gap:
    """Where the site's entries share terms, they may be updated all at once, in turn, or until they settle."""
    with np.errstate(all="ignore"):
        targets = [elbo.target(site, q, weights)]
        if elbo.neighbours(site).nnz:
            targets += [elbo.target(site, q, weights, given, order) for order in (1, -1)]
            targets.append(elbo.target(site, {**q, site: given}, weights))
        gaps = [gap(given, target, tolerance) for target in targets]
        if len(gaps) > 1 and min(gaps).excess > 1:
            gaps.append(gap(given, elbo.optimum(site, q, weights), tolerance))
    return min(gaps)


def exact_finding(site: str, found: Gap) -> Finding:
    if found.excess <= 1:
        return Finding(site, "passed", f"the derived update, to {max(found.relative, 1e-16):.0e}")
    return Finding(site, "failed", found.words)


def sampled_finding(
    elbo: Elbo,
    site: str,
    q: Q,
    weights: Array,
    given: Factor,
    again: Callable[[Factor], Factor] | None,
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
        if not all(np.isfinite(parameter).all() for parameter in given.parameters.values()):
            return Finding(site, "failed", "the update has parameters that are not finite")
        rested = given if again is None else _at_rest(given, again)
        try:
            right, errors = _regression(elbo, site, q if rested is None else {**q, site: rested}, weights, draws, rng)
        except (ValueError, np.linalg.LinAlgError):
            return Finding(site, "inconclusive", f"{reason}; and q draws values whose log density is not finite")
        level = threshold(sum(error.size for error in errors.values()), _BATCHES - 1)
        found = gap(rested or given, right, 1e-6, {name: level * error for name, error in errors.items()})
        scales = {name: np.abs(getattr(right, name)) + getattr(right, "sd", 0) * (name == "mean") for name in errors}
        shares = [np.where(errors[name] > 0, errors[name] / scales[name], 0).max() for name in _compared(right)]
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
    for name in [*_compared(right), *["mean"] * isinstance(right, Gamma | Beta | Dirichlet)]:
        jackknife = np.sqrt((_BATCHES - 1) * np.var([getattr(one, name) for one in others], axis=0))
        unknown = np.repeat(blind, jackknife.size // len(blind)).reshape(jackknife.shape) | np.isnan(jackknife)
        errors[name] = np.where(unknown, np.inf, jackknife)
    return right, errors


def elbo_finding(elbo: Elbo, trials: Sequence[tuple[Q, float]], tolerance: float) -> Finding:
    """From some q, each with the value that was given for it."""
    with np.errstate(all="ignore"):
        right, errors = np.transpose([elbo.value(q) for q, _ in trials])
        given = np.array([value for _, value in trials])
        level, scale = threshold(len(trials), 1000), np.maximum(np.abs(right), 1)
        allowed = np.where(given == given.astype(np.float32), max(tolerance, 1e-5), tolerance) * scale + level * errors
        differences = np.nan_to_num(given - right, nan=np.inf, posinf=np.inf, neginf=-np.inf)
    if not np.isfinite(errors).all():
        return Finding("elbo", "inconclusive", f"{why_inexact(elbo)}; nor can Monte Carlo stand in")
    test = (
        ""
        if elbo.exact
        else f"{why_inexact(elbo)}. Monte Carlo can see errors of {(level + POWER_MARGIN) * errors.max():.2g}"
    )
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
