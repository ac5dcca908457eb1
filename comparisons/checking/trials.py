"""The q and the data at which a plain program's updates are tried, and what each trial counts for."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from zipfact.comparisons.checking.gaps import (
    Gap,
    Precision,
    exact_finding,
    exact_gap,
    gap,
    is_finite,
    is_single,
    naturals,
)
from zipfact.comparisons.checking.less_data import MISFITS, Cut, smaller_programs
from zipfact.comparisons.checking.monte_carlo import elbo_finding, sampled_finding
from zipfact.comparisons.checking.results import Finding
from zipfact.errors import InputError
from zipfact.inference.custom.model import Update
from zipfact.inference.elementwise.elbo import Elbo, Q
from zipfact.inference.elementwise.latents import Discrete
from zipfact.inference.elementwise.problem import Problem, conformed, ordinary, why_invalid
from zipfact.inference.elementwise.statements import Declared
from zipfact.inference.posterior.families import Categorical, Factor, Multinomial, as_floats

_NEAR_TRIALS = 3
_TOLERANCE = 1e-6
_SINGLE_TOLERANCE, _SINGLE_TOLERANCE_ON_LITTLE = 1e-4, 5e-6  # float32 loses more over long sums
_SINGLE_ROUNDING = 2e-7
_SURELY_NOT = 1e-5
_MAX_LOGIT = 10.0  # an error that a probability of 0 or 1 may hide
_LEEWAY = 10  # two broad q may show one error in sizes this far apart
_VISIBLE = 3e-14  # the share of a sum from which float64 shows that a term is missing


class _Misfit(Exception):
    """An update returned the wrong family or shape."""


class Trials:
    """Updates are tried near the given q, at a broad q, and at a broad q on little data.

    A narrow q hides a mistake in a variance or an E[log x], and a lot of data hides one in a prior.

    Attributes:
        not_on_little: the names of the checks that could not be made on little data.
    """

    def __init__(self, problem: Problem, tolerance: float | None, rng: np.random.Generator) -> None:
        self.problem, self.tolerance, self.rng = problem, tolerance, rng
        centre = problem.elbo.allowed(problem.q)
        self.near = [problem.shaken(centre, rng) for _ in range(_NEAR_TRIALS)]
        self.broad = self._broad(problem, centre)
        self.not_on_little: list[str] = []

    def _broad(self, problem: Problem, given: Q) -> dict[str, Factor]:
        """A discrete site is spread over its states, but for those that the program and `given` all but rule out."""
        elbo, sites = problem.elbo, problem.program.sites
        q = dict(elbo.allowed(problem.q))
        q |= {site: conformed(one, ordinary(sites[site])) for site, one in problem.latents.items() if one.continuous}
        weights, spread = elbo.weights(q), {}
        for site, factor in q.items():
            if isinstance(latent := problem.latents[site], Discrete) and elbo.is_conjugate(site):
                chances = latent.chances(elbo.target(site, q, weights))
                possible = np.maximum(chances, latent.chances(given[site]) if given else 0) > _SURELY_NOT
                spread[site] = latent.with_chances(possible / possible.sum(axis=1, keepdims=True), factor)
        return problem.shaken(q | spread, self.rng)

    @cached_property
    def little(self) -> tuple[Problem, dict[str, Factor]] | None:
        """The problem on little data, with a broad q."""
        whole = self.problem
        for cut, program in smaller_programs(whole.program, shrinks=True):
            if program is whole.program:
                return whole, self.broad
            q = {
                site: _broad_like(one, program.sites[site], cut)
                for site, one in whole.q.items()
                if site in program.sites
            }
            try:
                problem = Problem(program, program.data, q, whole.splits)
                return problem, self._broad(problem, {})
            except InputError:
                continue
        return None

    def _on_little(self, function: Callable[..., Any]) -> Any:
        """What the user's function returns there, or None if it cannot work on other data than its own."""
        try:
            return self.little and self.little[0].call(function, self.little[1])
        except MISFITS:
            return None

    def _precision(self, single: bool, on_little: bool = False) -> Precision:
        if self.tolerance is not None:
            return Precision(self.tolerance)
        wide = _SINGLE_TOLERANCE_ON_LITTLE if on_little else _SINGLE_TOLERANCE
        return Precision(wide if single else _TOLERANCE, _SINGLE_ROUNDING)

    def update_finding(self, site: str, update: Update, draws: int) -> Finding:
        try:
            if self.problem.elbo.is_conjugate(site):
                return self._exact_finding(site, update)
            problem, q = self.problem, self.near[0]

            def again(own: Factor) -> Factor:
                return _fitting(problem, site, problem.call(update, {**q, site: own}))

            elbo, tolerance = problem.elbo, self._precision(is_single([problem.call(update, q)])).tolerance
            return sampled_finding(elbo, site, q, elbo.weights(q), again(q[site]), again, tolerance, draws, self.rng)
        except _Misfit as error:
            return Finding(site, "failed", str(error))

    def _exact_finding(self, site: str, update: Update) -> Finding:
        problem, trials = self.problem, [*self.near, self.broad]
        returned, on_little = [problem.call(update, q) for q in trials], self._on_little(update)
        single = is_single([*returned, on_little])
        *near, broad = map(partial(_gap, problem, site, self._precision(single)), trials, returned)
        # Far from the given q, a right update may overflow. At some q, a moment that the update needs is infinite.
        latent, far = problem.latents[site], [broad] * is_finite(broad.given)
        near, far = ([one for one in gaps if not why_invalid(latent, one.right)] for gaps in (near, far))
        if not near + far:
            return Finding(site, "inconclusive", "its complete conditional is improper, so it has no right update")
        if near and (finding := exact_finding(site, near)).outcome == "failed":
            return finding
        if (finding := exact_finding(site, near + far)).outcome == "failed":
            return finding._replace(detail=f"at a broad q, {finding.detail}")

        small = self._little_gap(site, on_little, single, broad)
        if small is None:
            self.not_on_little.append(site)
        elif small.excess > 1:
            hidden = gap(broad.given, broad.right, broad.relative / 2).words
            return Finding(site, "failed", f"on little data, {small.words}{hidden and '. On all of it, '}{hidden}")
        if not single and (self.tolerance or 0) <= _TOLERANCE:
            for name in self._missing_prior(site, broad):
                words = gap(broad.given, broad.right, broad.relative / 2).words
                return Finding(site, "failed", f"the prior's share of the {name} is missing: {words}")
        return finding

    def _little_gap(self, site: str, returned: Any, single: bool, on_all: Gap) -> Gap | None:
        """None where it says nothing of the update.

        Less data magnifies an error and does not make one. So an error that all the data would have shown, and did
        not, comes from a size or a value that is written into the update, which may be right for its own data.
        """
        if self.little is None or site not in self.little[1] or not self.little[0].elbo.is_conjugate(site):
            return None
        precision = self._precision(single, on_little=True)
        try:
            found = _gap(self.little[0], site, precision, self.little[1], returned)
        except _Misfit:
            return None
        if found.excess <= 1:
            return found
        if isinstance(found.given, Multinomial) and (found.given.total != found.right.parameters["total"]).any():
            return None
        for (little_size, error), (size, hidden) in zip(_errors(found), _errors(on_all), strict=True):
            resolved = np.isfinite(size + hidden)
            allowed = _LEEWAY * np.max(
                hidden + size * np.finfo(np.float32 if single else float).eps, initial=0, where=resolved
            )
            if single:  # float32 could hide almost anything, but a term that is left out is no larger than its sum
                allowed = min(allowed, 2 * np.max(little_size, initial=1, where=np.isfinite(little_size)))
            if not np.max(error) <= max(allowed, 0 if resolved.all() else _MAX_LOGIT):
                return None
        return found

    def _missing_prior(self, site: str, found: Gap) -> Iterator[str]:
        """The natural parameters that fall short by just the prior's share, however small that is beside the data's."""
        joint, latent = self.problem.joint, self.problem.latents[site]
        if latent.continuous and site in joint.parts:
            alone = Elbo(joint._replace(parts={site: joint.parts[site]}), {})
            prior = naturals(alone.target(site, self.broad, alone.weights(self.broad)))
            given, right = naturals(found.given), naturals(found.right)
            for name, share in prior.items():
                visible = np.abs(share) > _VISIBLE * np.abs(right[name])
                if visible.any() and (np.abs(given[name] - right[name] + share) < np.abs(share) / 10)[visible].all():
                    yield name

    def elbo_finding(self, elbo: Callable[..., Any]) -> Finding:
        problem, trials = self.problem, [*self.near, self.broad]
        returned, on_little = [problem.call(elbo, q) for q in trials], self._on_little(elbo)
        values = [(q, float(as_floats(value))) for q, value in zip(trials, returned, strict=True)]
        precision = Precision(self.tolerance or _TOLERANCE / 10)
        if self.tolerance is None and is_single(returned):
            precision = Precision(_SINGLE_TOLERANCE / 10, _SINGLE_ROUNDING)
        usable = problem.elbo.exact and np.isfinite(values[-1][1])
        finding = elbo_finding(problem.elbo, values if usable else values[:-1], precision)
        if finding.outcome != "passed":
            return finding
        if self.little and on_little is not None and self.little[0].elbo.exact:
            (little, q), value, on_all = self.little, float(as_floats(on_little)), problem.elbo.value(self.broad)
            hidden = abs(values[-1][1] - on_all.value) + np.finfo(float).eps * on_all.magnitude
            small = elbo_finding(little.elbo, [(q, value)], precision)
            if small.outcome == "passed":
                return finding
            if abs(value - little.elbo.value(q).value) <= _LEEWAY * hidden:
                return small._replace(detail=f"on little data it {small.detail}")
        self.not_on_little.append("elbo")
        return finding


def _broad_like(factor: Factor, site: Declared, cut: Cut) -> Factor:
    """A factor of the same family, for the site as it is on less data."""
    if isinstance(factor, Multinomial):
        return ordinary(site, cut.of(factor.total) if site.total is None else site.total)
    return Categorical(1 / site.states) if isinstance(factor, Categorical) else ordinary(site)


def _fitting(problem: Problem, site: str, returned: Any) -> Factor:
    try:
        return conformed(problem.latents[site], returned)
    except InputError as error:
        raise _Misfit(str(error)) from None


def _gap(problem: Problem, site: str, precision: Precision, q: Q, returned: Any) -> Gap:
    return exact_gap(problem.elbo, site, q, problem.elbo.weights(q), _fitting(problem, site, returned), precision)


def _errors(found: Gap) -> list[tuple[Any, Any]]:
    """The size of each natural parameter, and of its error. A state that is ruled out in both has none."""
    pairs = zip(naturals(found.given).values(), naturals(found.right).values(), strict=True)
    return [(np.abs(right), np.where(given == right, 0, np.abs(given - right))) for given, right in pairs]
