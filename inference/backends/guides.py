"""Generic SVI, as far as it is the same in both frameworks."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zipfact.errors import InputError
from zipfact.inference.backends.generic import with_indicators
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.drivers.stopping import NoisyPlateau
from zipfact.inference.limits import draws_that_fit, latent_size
from zipfact.inference.methods import GenericSVI
from zipfact.inference.posterior.families import Factor, LogitNormal, LogNormal, Normal, Point
from zipfact.inference.posterior.kinds import Draws, Factorised, Posterior
from zipfact.models.core.cells import Sites
from zipfact.models.core.namespace import Array

DECAY = 1 / 30  # of the learning rate, over the whole run
# Gradients shrink a thousandfold as a sparse table's rates come down from the prior, so Adam must forget quickly.
BETAS = (0.9, 0.99)
_STEPS = 3000
_RANK = 10
_INITIAL_SCALE = 0.1
_MAX_FULL_RANK_SITES = 3_000
# What a Normal on the unconstrained scale becomes, by the name that both frameworks give the support.
_FAMILIES: Mapping[str, type[Factor]] = {
    "positive": LogNormal,
    "nonnegative": LogNormal,
    "unit_interval": LogitNormal,
    "real": Normal,
}


class GradientStep(NamedTuple):
    loss: float
    state: Any  # the framework's own


class GuideDriver(Driver[GenericSVI, GradientStep]):
    """Adam on an automatic guide. A subclass sets the framework up in `begin`, and reads its guide."""

    remedy = "Try a lower learning_rate or larger prior shapes, or start from a cavi fit with init."

    def begin(self, position: Position) -> None:
        self.model = self.context.model.continuous()
        self.sweeps, self.stopping = self.context.sweeps or _STEPS, NoisyPlateau(self.context)
        size = latent_size(self.model, self.context.counts)
        if self.method.guide == "full-rank" and size > _MAX_FULL_RANK_SITES:
            raise InputError(
                f"A full-rank guide takes up to {_MAX_FULL_RANK_SITES:,} latent values and this fit has {size:,}. "
                "Use the low-rank guide."
            )

    def guide_class(self, autoguide: Any) -> Callable[..., Any]:
        """From either framework's `autoguide` module, which name their guides alike."""
        choices: dict[str, Callable[..., Any]] = {
            "mean-field": partial(autoguide.AutoNormal, init_scale=_INITIAL_SCALE),
            "low-rank": partial(autoguide.AutoLowRankMultivariateNormal, init_scale=_INITIAL_SCALE, rank=_RANK),
            "full-rank": partial(autoguide.AutoMultivariateNormal, init_scale=_INITIAL_SCALE),
            "point": autoguide.AutoDelta,
        }
        return choices[self.method.guide]

    @abstractmethod
    def median(self, state: Any) -> Sites: ...

    @abstractmethod
    def normal(self, state: Any, site: str) -> tuple[type[Factor] | None, Array, Array]:
        """A site of the mean-field guide: its `family_on` its support, its location and its scale."""

    @abstractmethod
    def sample(self, state: Any, n_draws: int) -> Sites:
        """Arrays of shape (n_draws, ...)."""

    @abstractmethod
    def params(self, state: Any) -> Sites:
        """Those of the program itself, and not of the guide."""

    def objective(self, state: GradientStep) -> float:
        return -state.loss

    def result(self, state: GradientStep, objective: list[float]) -> RunResult:
        name = "log_joint" if self.method.guide == "point" else "elbo_estimate"
        result = RunResult(self._posterior(state.state), np.array(objective), name, params=self.params(state.state))
        return with_indicators(result, self.context)

    def _posterior(self, state: Any) -> Posterior:
        shapes = self.model.site_shapes(self.context.counts)
        if self.method.guide == "point":
            median = self.median(state)
            return Factorised({site: Point(np.asarray(median[site])) for site in shapes})
        if self.method.guide == "mean-field":
            normals = {site: self.normal(state, site) for site in shapes}
            factors = {site: family(*map(np.asarray, both)) for site, (family, *both) in normals.items() if family}
            if len(factors) == len(shapes):
                return Factorised(factors)
        # A guide with no closed form is kept as draws.
        n_draws = draws_that_fit(self.model, self.context.counts, 1000)
        drawn = self.sample(state, n_draws)
        return Draws({site: np.asarray(drawn[site]).reshape(1, n_draws, *shape) for site, shape in shapes.items()})


def family_on(support: object, constraints: object) -> type[Factor] | None:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return next((family for name, family in _FAMILIES.items() if support is getattr(constraints, name)), None)
