"""What generic SVI does alike in both frameworks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zipfact.errors import InputError
from zipfact.inference.drivers.context import RunContext, RunResult, draws_that_fit, latent_size, require_finite
from zipfact.inference.methods import GenericSVI
from zipfact.inference.posterior.families import Factor, LogitNormal, LogNormal, Normal
from zipfact.inference.posterior.kinds import Draws, Posterior
from zipfact.models.core.cells import Sites
from zipfact.models.core.namespace import Array, Namespace

Site = dict[str, Any]  # a framework's record of one sample statement

STEPS = 3000
DECAY = 1 / 30  # of the learning rate, over the whole run
# Gradients shrink a thousandfold as a sparse table's rates come down from the prior, so Adam must forget quickly.
BETAS = (0.9, 0.99)
_RANK = 10
_INITIAL_SCALE = 0.1
_START_NOISE = 0.5
_MAX_FULL_RANK_SITES = 3_000


def require_guide_fits(method: GenericSVI, job: RunContext) -> None:
    size = latent_size(job.model, job.counts)
    if method.guide == "full-rank" and size > _MAX_FULL_RANK_SITES:
        raise InputError(
            f"A full-rank guide takes up to {_MAX_FULL_RANK_SITES:,} latent values and this fit has {size:,}. "
            "Use the low-rank guide."
        )


def guide_class(autoguide: Any, method: GenericSVI) -> Callable[..., Any]:
    """From either framework's `autoguide` module, which name their guides alike."""
    choices: dict[str, Callable[..., Any]] = {
        "mean-field": partial(autoguide.AutoNormal, init_scale=_INITIAL_SCALE),
        "low-rank": partial(autoguide.AutoLowRankMultivariateNormal, init_scale=_INITIAL_SCALE, rank=_RANK),
        "full-rank": partial(autoguide.AutoMultivariateNormal, init_scale=_INITIAL_SCALE),
        "point": autoguide.AutoDelta,
    }
    return choices[method.guide]


def initialiser(
    job: RunContext, ppl: Namespace, biject_to: Callable[[Any], Any], normal: Callable[[Site, Array], Array]
) -> Callable[[Site], Array]:
    """What gives a site its first value: an earlier fit's mean, or else the prior's with noise.

    `normal(site, like)` draws standard Normals. The frameworks' own strategies will not do: they either start all
    factors alike or compile a sampler for every site.
    """

    def first_value(site: Site) -> Array:
        if site["type"] != "sample" or site["name"] not in job.model.sites:
            return None
        if job.start:
            mean = np.asarray(job.start[site["name"]].mean, dtype=float)
            return ppl.array(np.where(mean == 0, 1e-12, np.where(mean == 1, 1 - 1e-12, mean)))  # off the range's edge
        transform = biject_to(site["fn"].support)
        centre = transform.inv(site["fn"].mean)
        return transform(centre + _START_NOISE * normal(site, centre))

    return partial(first_value)  # NumPyro takes anything else for a factory


def normal_family(support: object, constraints: object) -> type[Factor] | None:
    """The factor that a Normal on the unconstrained scale becomes, if it has a closed form."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    families: Mapping[str, type[Factor]] = {
        "positive": LogNormal,
        "nonnegative": LogNormal,
        "unit_interval": LogitNormal,
        "real": Normal,
    }
    return next((family for name, family in families.items() if support is getattr(constraints, name)), None)


def sampled(job: RunContext, sample: Callable[[int], Sites]) -> Draws:
    """A guide with no closed form is kept as draws. `sample(n)` gives arrays of shape (n, ...)."""
    n_draws = draws_that_fit(job.model, job.counts, 1000)
    drawn = sample(n_draws)
    shapes = job.model.site_shapes(job.counts)
    return Draws({site: np.asarray(drawn[site]).reshape(1, n_draws, *shape) for site, shape in shapes.items()})


def require_finite_loss(loss: float | NDArray[np.float64]) -> None:
    require_finite(loss, "Try a lower learning_rate or larger prior shapes, or start from a cavi fit with init.")


def svi_outcome(method: GenericSVI, job: RunContext, posterior: Posterior, losses: list[float]) -> RunResult:
    """It has converged if the last tenth of the steps gained no more on the tenth before than noise and `tol` allow."""
    objective = -np.array(losses)
    tenth, converged = len(objective) // 10, False
    if tenth >= 10:
        before, last = objective[-2 * tenth : -tenth], objective[-tenth:]
        noise = np.sqrt(np.diff(objective[-2 * tenth :]).var() / tenth)
        converged = bool(last.mean() - before.mean() <= 2 * noise + (job.tol or 1e-3) * abs(last.mean()))
    return RunResult(posterior, objective, "log_joint" if method.guide == "point" else "elbo_estimate", converged)
