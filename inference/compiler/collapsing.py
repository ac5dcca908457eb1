"""A Metropolis step for the spread of a Normal prior, with the Normal sites integrated out.

Given the effects, their spread can hardly move, and given a small spread neither can they. Plain Gibbs sampling then
stays for long in the neck of that funnel, as it does for the eight schools.
"""

from math import prod

import numpy as np

from zipfact.inference.compiler.engine import Engine, Group, JointNormal
from zipfact.inference.compiler.expectations import Expectations
from zipfact.inference.compiler.quadrature import constrained, unconstrained
from zipfact.inference.compiler.terms import Variable, latents_in
from zipfact.inference.posterior.families import Point

_MAX_ENTRIES = 200  # since each step factorises their precision twice
_STEPS = (2.0, 0.5)  # in the log of the spread


def spreads_of(engine: Engine, group: Group) -> list[Variable]:
    """The positive scalars in the priors of these sites, if the sites can be integrated out."""
    is_normal = all(engine.rules[site].name.endswith("Normal") for site in group)
    is_small = sum(prod(engine.variables[site].shape) for site in group) <= _MAX_ENTRIES
    if not (is_normal and is_small) or any(local.inside.intersection(group) for local in engine.locals):
        return []
    parents = latents_in(*(engine.joint.terms.get(site, ()) for site in group))
    return [one for one in parents if one.support in ("positive", "interval") and prod(one.shape) == 1]


def move_spread(engine: Engine, group: Group, spread: Variable, state: Expectations, rng: np.random.Generator) -> None:
    """The sites of the group must be drawn afresh next."""
    values = np.concatenate([np.ravel(state.blocks[site].mean) for site in group])

    def log_marginal(free: float) -> tuple[float, Point]:
        value, log_slope = constrained(np.reshape(free, spread.shape), spread.low, spread.high)
        there = state.copy()
        there.set(spread.name, point := Point(value))
        conditional = JointNormal(*engine.gaussian(group, there))
        return engine.objective(there) + log_slope.item() - conditional.log_density(values), point

    free = unconstrained(np.asarray(state.blocks[spread.name].mean), spread.low, spread.high).item()
    (here, _), threshold = log_marginal(free), rng.standard_exponential()
    try:
        there, point = log_marginal(free + rng.choice(_STEPS) * rng.standard_normal())
    except np.linalg.LinAlgError:  # so far out that the precision has lost its digits
        return
    if there > here - threshold:
        state.set(spread.name, point)
