"""Whether a Gibbs sampler keeps the joint distribution of a plain program.

A draw from the program is also a draw from the posterior given its own data, and a right sampler leaves it one. So no
statistic of the sites and data may change on average. The draws are independent, which Geweke's chain is not.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import stats

from zipfact.comparisons.checking.results import Check, Finding, entry_name
from zipfact.comparisons.checking.sites import POWER_MARGIN, threshold
from zipfact.errors import InputError, listing, require_whole
from zipfact.inference.elementwise.atoms import IMPOSSIBLE
from zipfact.inference.elementwise.programs import Program, converted, open_program
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.posterior.families import Categorical, Factor, Multinomial, as_floats
from zipfact.models.core.namespace import Array

Conditional = Callable[[dict[str, Array], dict[str, Any], np.random.Generator], Any]
_MAX_ENTRIES = 200  # that are tested one by one; their average covers the rest
_MIN_MOVED = 0.05


def check_gibbs(
    program: Callable[..., Any],
    data: Mapping[str, Any],
    sampler: Conditional | Mapping[str, Conditional],
    *,
    splits: Mapping[str, str] | None = None,
    draws: int = 3000,
    seed: int = 0,
) -> Check:
    """Test that a sampler keeps the joint distribution of a plain NumPyro or Pyro program.

    Args:
        data: the program's arguments. Those that it observes are drawn anew each time, and only lend their shapes.
        sampler: by site, `conditional(values, data, rng)`, which returns the site's new value or a factor to draw it
            from. Each is tested alone, so a failure names its site. Or one function, which returns a dict of values.
        splits: {"x": "r"} says that the site x sums to data["r"] over its last axis.
    """
    require_whole("draws", draws, least=100, most=MAX_REPEATS)
    require_whole("seed", seed, least=0)
    opened, splits = open_program(program, data), splits or {}
    steps = sampler if isinstance(sampler, Mapping) else {"sweep": sampler}
    if not steps or not all(map(callable, steps.values())):
        raise InputError("sampler must be a function of (values, data, rng), or a dict of these by site.")
    if strange := [site for site in (*splits, *(steps if steps is sampler else ())) if site not in opened.latent]:
        raise InputError(f"The program has no latent site {listing(strange)}. It has {listing(opened.latent)}.")
    if factors := [name for name, site in opened.sites.items() if site.observed and name not in opened.observations]:
        reason = f"no data can be drawn for {listing(factors)}; it must be a distribution with obs= one of the data"
        return Check(subject="Sampler", findings=[Finding(name, "inconclusive", reason) for name in steps])

    plain = converted(data, np.asarray)
    sources, drawn = opened.observed_arguments(), opened.simulate(draws, seed)
    states = [{site: np.array(drawn[site][at])[()] for site in opened.sites} for at in range(draws)]
    before, rng, findings = _log_densities(opened, states), np.random.default_rng(seed), []

    def stepped(name: str, state: dict[str, Array]) -> dict[str, Array]:
        fresh = {key: state[site].astype(np.asarray(plain[key]).dtype) for key, site in sources.items()}
        fresh |= {key: state[site].sum(axis=-1) for site, key in splits.items()}
        values = {site: np.array(state[site])[()] for site in opened.latent}
        result = steps[name](values, {**plain, **fresh}, rng)
        if steps is not sampler and not (isinstance(result, Mapping) and result.keys() <= values.keys()):
            raise InputError(f"A sweep must return a dict of values for {listing(values)}, not {result!r}.")
        new = {name: result} if steps is sampler else result
        return {**state, **{site: _value(site, value, state[site], rng) for site, value in new.items()}}

    for name in steps:
        after = [stepped(name, state) for state in states]
        moved = {
            site: np.array([state[site] for state in after]) for site in ([name] if steps is sampler else opened.latent)
        }
        if broken := [site for site in splits.keys() & moved if (moved[site].sum(-1) != drawn[site].sum(-1)).any()]:
            findings.append(Finding(name, "failed", f"{broken[0]!r} no longer sums to data[{splits[broken[0]]!r}]"))
        else:
            rises = {site: new - before[site] for site, new in _log_densities(opened, after).items()}
            findings.append(_finding(name, drawn, moved, rises))
    return Check(subject="Sampler", findings=findings)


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


def _log_densities(program: Program, states: list[dict[str, Array]]) -> dict[str, Array]:
    runs = [program.run(state).log_densities for state in states]
    return {site: np.array([run[site].sum() for run in runs]) for site in program.sites}


def _finding(name: str, old: Mapping[str, Array], new: Mapping[str, Array], rises: Mapping[str, Array]) -> Finding:
    with np.errstate(invalid="ignore"):
        if not all((np.abs(rise) < -IMPOSSIBLE).all() for rise in rises.values()):
            return Finding(name, "failed", "it draws values whose log density is not finite")
    changes = {f"the log density of {site!r}": rise for site, rise in rises.items()}
    changes["the log joint"] = sum(rises.values())
    for site, values in new.items():
        if (values != old[site]).reshape(len(values), -1).any(axis=1).mean() < _MIN_MOVED:
            return Finding(name, "inconclusive", f"{site!r} hardly ever moves, which would keep any distribution")
        # Ranks, since a vague prior's draws have tails that would drown everything else.
        ranks = stats.rankdata(np.concatenate([old[site], values]), axis=0) / len(values) - 1
        for label, statistic in (("", ranks), ("the spread of ", ranks**2)):
            change = statistic[len(values) :] - statistic[: len(values)]
            changes[f"{label}{site}"] = change.reshape(len(values), -1).mean(axis=1)
            for index in list(np.ndindex(values.shape[1:]))[:_MAX_ENTRIES]:
                changes[label + entry_name(site, index)] = change[:, *index]
    n_draws = len(changes["the log joint"])
    scores = {label: change.mean() / (change.std() + 1e-12) * np.sqrt(n_draws) for label, change in changes.items()}
    level, label = threshold(len(scores), n_draws - 1), max(scores, key=lambda label: abs(scores[label]))
    if abs(scores[label]) > level:
        direction = "raises" if scores[label] > 0 else "lowers"
        return Finding(name, "failed", f"it {direction} {label}, by {abs(scores[label]):.1f} standard errors")
    seen = (level + POWER_MARGIN) * np.sqrt(2 / n_draws)
    return Finding(
        name, "passed", f"{n_draws:,} draws can see a shift of about {seen:.2f} conditional sds, and saw none"
    )
