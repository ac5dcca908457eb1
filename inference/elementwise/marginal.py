"""The program that the generic methods run: the user's own where that can be, or else one rebuilt from its terms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from zipfact.errors import InputError
from zipfact.inference.elementwise.elbo import Elbo
from zipfact.inference.elementwise.latents import Latent
from zipfact.inference.elementwise.problem import Problem, why_inexact
from zipfact.inference.posterior.families import Dirichlet, Normal
from zipfact.models.core.namespace import Array, Namespace, bind


def marginal_program(problem: Problem, framework: str) -> Callable[[], None]:
    """Rebuilding sums the discrete sites out, and lets either framework run a program of the other."""
    discrete = [site for site, latent in problem.latents.items() if not latent.continuous]
    if len(discrete) == len(problem.latents):
        raise InputError("The generic methods need a continuous site, and this program has none. Use cavi.")
    if not discrete and framework == problem.program.framework:
        return problem.program
    ppl, elbo = bind(framework), problem.summing(discrete)
    if not elbo.exact:
        remedy = "Sum them out in the program" if discrete else f"Use a method of {problem.program.framework}"
        task = "have its discrete sites summed out" if discrete else f"be run by {framework}"
        raise InputError(f"This program cannot {task}: {why_inexact(elbo)}. {remedy}.")

    def program() -> None:
        values = {site: _declare(ppl, latent) for site, latent in problem.latents.items() if latent.continuous}
        ppl.factor("log_joint", log_marginal(elbo, values, ppl))

    return program


def _declare(ppl: Namespace, latent: Latent) -> Array:
    """A site with the right support and no density of its own."""
    shape, family = latent.shape, getattr(ppl.dist, latent.family.__name__)
    if latent.family is Dirichlet:
        return ppl.sample(latent.name, family(ppl.array(np.ones(latent.width))).mask(False), shape[:-1])
    return ppl.sample(latent.name, family(ppl.array(latent.family is not Normal), ppl.array(1)).mask(False), shape)


def log_marginal(elbo: Elbo, values: dict[str, Array], ppl: Any) -> Array:
    """The log joint at these values of the continuous sites, summed over all the others. `elbo` must be exact."""
    statistics = [
        latent.statistics(values[site][None], ppl.xp).reshape(-1)
        if latent.continuous
        else ppl.array(np.ones(elbo.atoms.numbers[site].size))
        for site, latent in elbo.latents.items()
    ]
    table, terms = ppl.xp.concatenate([ppl.array(np.ones(2)), *statistics]), ppl.array(elbo.terms.coefficient)
    for slots in elbo.terms.slots.T:
        terms = terms * ppl.take(table, slots)
    if elbo.locals is None:
        return terms.sum()
    return (terms * ppl.array(~elbo.locals.involved)).sum() + elbo.locals.log_sum(terms, ppl)
