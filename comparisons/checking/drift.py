"""The drift that a sampler's step gives to draws of a program's sites and data.

A draw from the program is also a draw from the posterior given its own data, and a right sampler leaves it one. So no
statistic of the sites and data may change on average. The draws are independent, which Geweke's chain is not.
"""

import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
from scipy import stats

from zipfact.comparisons.checking.monte_carlo import POWER_MARGIN, threshold
from zipfact.comparisons.checking.results import Finding, entry_name
from zipfact.errors import InputError, listing
from zipfact.inference.elementwise.atoms import IMPOSSIBLE
from zipfact.inference.elementwise.programs import Program, converted
from zipfact.inference.posterior.families import Categorical, Factor, Multinomial, as_floats
from zipfact.models.core.namespace import Array

Conditional = Callable[[dict[str, Array], dict[str, Any], np.random.Generator], Any]
_MAX_ENTRIES = 200  # that are tested one by one; their average covers the rest
_MIN_MOVED = 0.05
MIN_DRAWS = 100
_MAX_VALUES = 20_000_000  # that are simulated; large data gets fewer draws
# A vague prior draws values that underflow or overflow, and each library rounds those in its own way.
_TINY, _NEARLY_ONE, _HUGE = 1e-30, 1 - 1e-6, 1e12
_MAX_EXTREME = 0.05
_NOT_FINITE = "it draws values whose log density is not finite"


class Experiment:
    """Draws of a program's sites and data, to which each step is applied."""

    def __init__(self, program: Program, splits: Mapping[str, str], draws: int, seed: int) -> None:
        self.program, self.splits, self.rng = program, splits, np.random.default_rng(seed)
        self.data, self.sources = converted(program.data, np.asarray), program.observed_arguments()
        size = sum(math.prod(site.shape) for site in program.sites.values())
        drawn = program.simulate(min(draws, max(_MAX_VALUES // size, MIN_DRAWS)), seed)
        self.drawn = {site: drawn[site] for site in program.sites}
        self.drawn |= {site: drawn[site] * program.known.get(site, True) for site in splits}
        self.extreme = {site: self._is_extreme(site, values) for site, values in self.drawn.items()}
        self._log_densities: dict[int, dict[str, float]] = {}
        self._require_data_only_observed()

    def _is_extreme(self, site: str, values: Array) -> Array:
        """For each draw."""
        flat = values.reshape(len(values), -1)
        underflows = (np.abs(flat) < _TINY) & (flat != 0)
        return ((self._rounded(site, flat) != flat) | underflows | ~(np.abs(flat) < _HUGE)).any(axis=1)

    def _rounded(self, site: str, values: Array) -> Array:
        """With the values at an edge of the support made equal. Those beyond it stay."""
        support = self.program.sites[site].support
        if support not in ("positive", "unit interval", "simplex"):
            return values
        values = np.where((values >= 0) & (values < _TINY), _TINY, values)
        return np.where((values > _NEARLY_ONE) & (values <= 1) & (support == "unit interval"), _NEARLY_ONE, values)

    def _state(self, at: int) -> dict[str, Array]:
        return {site: np.array(values[at])[()] for site, values in self.drawn.items()}

    def _data_of(self, state: Mapping[str, Array]) -> dict[str, Any]:
        """A masked entry keeps the user's value, so that a sampler which reads it is caught."""
        fresh, known = {key: state[site] for key, site in self.sources.items()}, self.program.known
        masks = {key: known.get(site, True) for key, site in self.sources.items()}
        for site, key in self.splits.items():
            fresh[key] = state[site].sum(-1)
            masks[key] = np.broadcast_to(known.get(site, True), state[site].shape)[..., 0]
        return {**self.data, **{key: _like(self.data[key], fresh[key], masks[key]) for key in fresh}}

    def _require_data_only_observed(self) -> None:
        """Data that also sets a prior or a covariate cannot be drawn anew, since the program would change with it."""
        state = self._state(int(np.argmin(np.sum(list(self.extreme.values()), axis=0))))
        again = type(self.program)(self.program.function, self._data_of(state), self.program.keeps_numpy)
        again.survey()
        theirs, ours = again.run(state).log_densities, self.program.run(state).log_densities
        if changed := [site for site in theirs if not np.allclose(theirs[site], ours[site], equal_nan=True)]:
            raise InputError(
                f"no data can be drawn, since the distribution of {listing(changed)} is made from the data"
            )

    def _densities(self, state: Mapping[str, Array]) -> dict[str, float]:
        run = self.program.run({site: self._rounded(site, value) for site, value in state.items()})
        return {site: part.sum() for site, part in run.log_densities.items()}

    def finding(self, name: str, step: Conditional, is_sweep: bool) -> Finding:
        sites = list(self.program.latent) if is_sweep else [name]
        # Leaving draws out by the values that the step is given, and does not change, keeps the test exact.
        given = [extreme for site, extreme in self.extreme.items() if site not in sites]
        kept = np.flatnonzero(~np.any([np.zeros(len(self.extreme[sites[0]]), bool), *given], axis=0))
        vague = [site for site in self.program.latent if self.extreme[site].any()] or self.program.latent
        doubt = f"the prior of {listing(vague)} draws values too extreme for float64. Try a narrower one"
        if len(kept) < MIN_DRAWS / 2:
            return Finding(name, "inconclusive", doubt)

        old = {site: self._rounded(site, self.drawn[site][kept]) for site in sites}
        moved, rises = zip(*(self._stepped(at, name, step, is_sweep) for at in kept.tolist()), strict=True)
        new = {site: self._rounded(site, np.array([state[site] for state in moved])) for site in sites}
        if broken := [site for site in self.splits if site in new and (new[site].sum(-1) != old[site].sum(-1)).any()]:
            return Finding(name, "failed", f"{broken[0]!r} no longer sums to data[{self.splits[broken[0]]!r}]")
        found = _finding(name, old, new, {site: np.array([rise[site] for rise in rises]) for site in rises[0]})
        # A sweep's later steps are handed extreme values, and a simplex is drawn wrongly once all its parts underflow.
        unsure = is_sweep or self.program.sites[name].support in ("unit interval", "simplex")
        share = max(self.extreme[site][kept].mean() for site in sites)
        if found.outcome != "passed" and unsure and share > (0 if found.detail == _NOT_FINITE else _MAX_EXTREME):
            return Finding(name, "inconclusive", f"{found.detail}; but {doubt}")
        return found

    def _stepped(
        self, at: int, name: str, step: Conditional, is_sweep: bool
    ) -> tuple[dict[str, Array], dict[str, float]]:
        """One draw's latent sites after the step, and the rise of each log density."""
        state, latent = self._state(at), self.program.latent
        result = step({site: np.array(state[site])[()] for site in latent}, self._data_of(state), self.rng)
        if is_sweep and not (isinstance(result, Mapping) and result.keys() <= latent.keys()):
            raise InputError(f"A sweep must return a dict of values for {listing(latent)}, not {result!r}.")
        after = dict(state)
        for site, value in (result if is_sweep else {name: result}).items():
            after[site] = np.where(self.program.known.get(site, True), _value(site, value, state[site], self.rng), 0)
        if at not in self._log_densities:
            self._log_densities[at] = self._densities(state)
        rises = {site: new - self._log_densities[at][site] for site, new in self._densities(after).items()}
        return {site: after[site] for site in latent}, rises


def _value(site: str, value: Any, old: Array, rng: np.random.Generator) -> Array:
    try:
        if isinstance(value, Factor):
            factor = value.map(as_floats)
            if isinstance(factor, Categorical):
                factor = Categorical(np.broadcast_to(factor.probs, np.shape(old) + factor.probs.shape[-1:]))
            elif not isinstance(factor, Multinomial):
                factor = factor.map(lambda parameter: np.broadcast_to(parameter, np.shape(old)))
            value = factor.draw(rng)
        return as_floats(value).reshape(np.shape(old))
    except ValueError as error:
        raise InputError(f"The new value of {site!r} must have the shape {np.shape(old)}: {error}") from None


def _like(given: Any, fresh: Array, known: Array) -> Array:
    """`fresh` where it is known and `given` elsewhere, in the type of `given` if that can hold it."""
    merged = np.where(known, fresh, given)
    narrowed = merged.astype(np.asarray(given).dtype)
    return narrowed if np.array_equal(narrowed, merged) else merged


def _finding(name: str, old: Mapping[str, Array], new: Mapping[str, Array], rises: Mapping[str, Array]) -> Finding:
    if not all((np.abs(rise) < -IMPOSSIBLE).all() for rise in rises.values()):
        return Finding(name, "failed", _NOT_FINITE)
    changes = {f"the log density of {site!r}": rise for site, rise in rises.items()}
    changes["the log joint"] = sum(rises.values())
    for site, values in new.items():
        # Ranks, since a vague prior's draws have tails that would drown everything else.
        ranks = stats.rankdata(np.concatenate([old[site], values]), axis=0) / len(values) - 1
        for label, statistic in (("", ranks), ("the spread of ", ranks**2)):
            change = statistic[len(values) :] - statistic[: len(values)]
            changes[f"{label}{site}"] = change.reshape(len(values), -1).mean(axis=1)
            for index in islice(np.ndindex(values.shape[1:]), _MAX_ENTRIES):
                changes[label + entry_name(site, index)] = change[:, *index]
    n_draws = len(changes["the log joint"])
    scores = {label: change.mean() / (change.std() + 1e-12) * np.sqrt(n_draws) for label, change in changes.items()}
    level, label = threshold(len(scores), n_draws - 1), max(scores, key=lambda label: abs(scores[label]))
    if abs(scores[label]) > level:
        direction = "raises" if scores[label] > 0 else "lowers"
        return Finding(name, "failed", f"it {direction} {label}, by {abs(scores[label]):.1f} standard errors")
    for site, values in new.items():
        if (values != old[site]).reshape(len(values), -1).any(axis=1).mean() < _MIN_MOVED:
            return Finding(name, "inconclusive", f"{site!r} hardly ever moves, which would keep any distribution")
    seen = (level + POWER_MARGIN) * np.sqrt(2 / n_draws)
    return Finding(
        name, "passed", f"{n_draws:,} draws can see a shift of about {seen:.2f} conditional sds, and saw none"
    )
