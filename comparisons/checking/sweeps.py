"""A model's own updates, run as a fit runs them, against its program."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from zipfact.comparisons.checking.declared import Declaration
from zipfact.comparisons.checking.gaps import Precision, exact_finding, exact_gap, is_finite, narrowest
from zipfact.comparisons.checking.monte_carlo import DRAWS, elbo_finding, sampled_finding
from zipfact.comparisons.checking.results import Finding
from zipfact.errors import InputError, listing
from zipfact.inference.drivers.ascent import ascending
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.elementwise.atoms import IMPOSSIBLE, Unreadable
from zipfact.inference.elementwise.elbo import Elbo
from zipfact.inference.elementwise.problem import conformed
from zipfact.inference.elementwise.programs import Run
from zipfact.inference.elementwise.statements import placeholder
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.posterior.families import Factor
from zipfact.inference.protocol import State, Updates
from zipfact.models.core.namespace import Array

_TOLERANCE = 1e-8
_TRIALS = 2
_MONOTONE_SWEEPS = 40
_ROUNDS, _ROUND_SWEEPS = 16, 500
_REST = 1e-7  # the relative change over a round that counts as none
_LEVEL = 1e-5  # a slope of the likelihood that counts as none


class Sweeps:
    def __init__(self, closed_form: type[Updates[Any]], declaration: Declaration, rng: np.random.Generator) -> None:
        self.updates = updates = closed_form(declaration.model, CompiledKernels(np.float64))
        self.declaration, self.rng = declaration, rng
        self.shards: Sequence[Shard] = updates.shards(declaration.counts)
        self.assign = assigning(updates.kernels)
        # After one sweep, since a start may hold points where later states hold factors.
        self.first = updates.sweep(self.shards, updates.start(declaration.counts, rng).map(self.assign), self.assign)

    def objective(self, state: State) -> float:
        return float(self.updates.objective(self.shards, state))

    def monotone_finding(self) -> Finding:
        states = islice(ascending(self.updates, self.shards, self.first), _MONOTONE_SWEEPS)
        values = np.array([self.objective(state) for state in (self.first, *states)])
        falls, name = -np.diff(values), self.updates.objective_name
        if not np.isfinite(values).all():
            return Finding("monotone", "failed", f"the {name} is not finite")
        if falls.max() > _TOLERANCE / 100 * max(np.abs(values).max(), 1):
            return Finding("monotone", "failed", f"sweep {falls.argmax() + 2} lowers the {name} by {falls.max():.3g}")
        return Finding("monotone", "passed", f"the {name} never falls in {_MONOTONE_SWEEPS} sweeps")

    def variational_findings(self) -> list[Finding]:
        """At q near the first sweep's: the objective's value, and each block's target in the order of a sweep."""
        latents, broad = self.declaration.latents, self.declaration.broad
        try:
            held = {site: conformed(latents[site], one) for site, one in self.first.sites().items() if site in latents}
        except InputError as error:
            raise Unreadable(str(error).rstrip(".")) from None
        if missing := [site for site, latent in latents.items() if latent.continuous and site not in held]:
            raise Unreadable(f"the state has no block for {listing(missing)}")
        elbo, findings, values = self.declaration.elbo(held), [], []
        for _ in range(_TRIALS):
            near = {site: latents[site].shaken(one, self.rng) for site, one in held.items()}
            # A wrong sweep may leave parameters that no later block could be judged by.
            q = elbo.allowed(near | {site: broad[site] for site in near if not is_finite(near[site])})
            state = self._state_at(q)
            values.append((q, self.objective(state)))
            findings += self._block_findings(elbo, state, q)
        return [*findings, elbo_finding(elbo, values, Precision(_TOLERANCE / 10))]

    def _state_at(self, q: dict[str, Factor]) -> State:
        return self.first.map(lambda site, block: self.assign(site, q[site].map(np.array)) if site in q else block)

    def _block_findings(self, elbo: Elbo, state: State, q: dict[str, Factor]) -> list[Finding]:
        q, findings = dict(q), []
        # A block may use the locals of any earlier moment, but never older ones than the block before it did.
        moments = [elbo.weights(q)]

        def step(site: str, target: Factor) -> Any:
            if site in q:
                given = conformed(elbo.latents[site], target)
                if elbo.is_conjugate(site):
                    gaps = [exact_gap(elbo, site, q, weights, given, Precision(_TOLERANCE)) for weights in moments]
                    findings.append(exact_finding(site, [narrowest(gaps)]))
                    del moments[: next((at for at, found in enumerate(gaps) if found.excess <= 1), 0)]
                else:
                    findings.append(sampled_finding(elbo, site, q, moments[-1], given, None, 1e-6, DRAWS, self.rng))
                q[site] = given
                moments.append(elbo.weights(q))
            return self.assign(site, target)

        self.updates.sweep(self.shards, state, step)
        skipped = q.keys() - {finding.name for finding in findings}
        return findings + [Finding(site, "failed", "a sweep never hands it to `step`") for site in sorted(skipped)]

    def point_findings(self) -> list[Finding]:
        """Where the sweeps come to rest, the objective must be the program's, and level in every site."""
        sites, name = self.declaration.marginalised.latent, self.updates.objective_name
        program, held = self.declaration.augmented, {}
        values = {site: placeholder(one) for site, one in program.latent.items()}
        if name in program.run(values).recorded:
            held = {site: value for site, value in values.items() if site not in sites}
        else:
            program = self.declaration.marginalised

        def maximised(run: Run) -> Array:
            counted = (site for site in run.log_densities if name == "log_joint" or site not in sites)
            return (
                run.recorded[name] if name in run.recorded else sum(run.log_densities[site].sum() for site in counted)
            )

        def means(state: State) -> dict[str, Array]:
            return {site: np.asarray(state.sites()[site].mean, dtype=float) for site in sites}

        gradient, point = program.gradient(maximised), means(self.first)
        given, right = self.objective(self.first), float(gradient(point, held)[0])
        states = ascending(self.updates, self.shards, self.first)
        for _ in range(_ROUNDS):
            before, point = point, means(next(islice(states, _ROUND_SWEEPS, None)))
            value, gradients = gradient(point, held)
            slopes = {site: _free_slope(point[site], gradients[site], sites[site].support) for site in sites}
            if not value > IMPOSSIBLE:  # a site is to blame if moving it alone makes the data possible
                blamed = [site for site in sites if gradient({**point, site: values[site]}, held)[0] > IMPOSSIBLE]
                slopes = dict.fromkeys(blamed or sites, np.inf)
            at_rest = not any(
                (np.abs(point[site] - before[site]) > _REST * np.abs(point[site])).any() for site in sites
            )
            if at_rest or max(slopes.values()) <= _LEVEL:
                break
        findings = [_slope_finding(site, name, slope, at_rest) for site, slope in slopes.items()]
        if abs(given - right) <= _TOLERANCE * max(abs(right), 1):
            return [*findings, Finding(name, "passed", f"the program's, to {max(abs(given / right - 1), 1e-16):.0e}")]
        return [*findings, Finding(name, "failed", f"is {given:.12g}, and the program's is {right:.12g}")]


def _free_slope(value: Array, gradient: Array, support: str) -> float:
    """The steepest rise that the constraints allow: against an edge, only the way back in counts."""
    if support == "simplex":
        gradient = gradient - (value * gradient).sum(axis=-1, keepdims=True)
    room = {"real": 1, "unit interval": np.where(gradient > 0, 1 - value, value)}.get(
        support, np.where(gradient > 0, 1, np.minimum(value, 1))
    )
    return float(np.nan_to_num(np.abs(gradient * room), nan=np.inf, posinf=np.inf).max())


def _slope_finding(site: str, name: str, slope: float, at_rest: bool) -> Finding:
    if slope <= _LEVEL:
        return Finding(site, "passed", f"the {name} is level where the sweeps end, to {max(slope, 1e-16):.0e}")
    if slope == np.inf:
        return Finding(site, "failed", f"the sweeps take it where the program's {name} is not finite")
    if at_rest:
        return Finding(site, "failed", f"the sweeps come to rest where the {name} has a slope of {slope:.3g}")
    return Finding(site, "inconclusive", f"the {name} has a slope of {slope:.3g}, and the sweeps have not come to rest")
