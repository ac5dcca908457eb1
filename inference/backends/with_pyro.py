"""SVI and NUTS in Pyro, in float64, leaving its parameter store and PyTorch's settings as they were."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pyro
import torch
from pyro import infer, poutine
from pyro.distributions import constraints
from pyro.infer import autoguide

from zipfact.inference.backends.generic import initialiser, start_of, with_indicators
from zipfact.inference.backends.guides import BETAS, DECAY, GradientStep, GuideDriver, family_on
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.chains import ChainDriver, Link
from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.methods import NUTS
from zipfact.inference.posterior.families import Factor, as_floats
from zipfact.inference.posterior.mixing import LOG_JOINT
from zipfact.models.core.cells import Sites
from zipfact.models.core.namespace import Array, bind

# On tensors smaller than this, PyTorch's threads cost more than they save.
_THREADS_FROM_TERMS = 50_000
_MOMENTS = ("exp_avg", "exp_avg_sq")  # Adam's


class _Isolated:
    @classmethod
    @contextmanager
    def setting(cls, context: RunContext) -> Iterator[None]:
        threads = torch.get_num_threads()
        is_large = context.model.likelihood_terms(context.counts) >= _THREADS_FROM_TERMS
        torch.set_num_threads(context.threads if is_large else 1)
        try:
            with (
                torch.random.fork_rng(devices=[]),
                pyro.get_param_store().scope(),
                pyro.validation_enabled(False),
                warnings.catch_warnings(),
            ):
                # Pyro traces the potential with torch.jit, which works but is deprecated.
                warnings.filterwarnings("ignore", message=".*torch.jit.*")
                torch.default_generator.manual_seed(context.integer_seed)
                yield
        finally:
            torch.set_num_threads(threads)


def _program_and_initialiser(driver: Driver[Any, Any], is_resumed: bool = False) -> tuple[Callable[[], None], Any]:
    context, start = driver.context, driver.context.start if is_resumed else start_of(driver)
    program = partial(context.model.continuous().program("pyro"), context.counts)
    biject_to = torch.distributions.biject_to
    return program, initialiser(context, start, bind("pyro"), biject_to, lambda _, like: torch.randn_like(like))


class SVIDriver(_Isolated, GuideDriver):
    """The state lies in the guide and the optimiser, which a step changes in place."""

    def begin(self, position: Position) -> None:
        super().begin(position)
        self._program, first_value = _program_and_initialiser(self, is_resumed=position.sweep > 0)
        self._guide = self.guide_class(autoguide)(self._program, init_loc_fn=first_value)
        self._loss = infer.Trace_ELBO(num_particles=self.method.particles).differentiable_loss
        with poutine.trace(param_only=True) as met:
            self._loss(self._program, self._guide)
        self._parameters = [site["value"].unconstrained() for site in met.trace.nodes.values()]
        self._adam = torch.optim.Adam(self._parameters, betas=BETAS)
        for parameter in self._parameters:
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            self._adam.state[parameter] = {"step": torch.tensor(float(position.sweep)), **moments}
        if position.sweep:
            saved = {name: torch.tensor(position.array(name, one.shape)) for name, one in self._tensors().items()}
            for name, tensor in self._tensors().items():
                tensor.copy_(saved[name])
            torch.set_rng_state(saved["stream"].to(torch.uint8))

    def _tensors(self) -> dict[str, Any]:
        tensors = {"stream": torch.get_rng_state()}
        for at, parameter in enumerate(self._parameters):
            moments = {f"{name}/{at}": self._adam.state[parameter][name] for name in _MOMENTS}
            tensors |= {f"parameter/{at}": parameter.detach(), **moments}
        return tensors

    def states(self) -> Iterator[GradientStep]:
        for step in range(self.done + 1, self.sweeps + 1):
            self._adam.param_groups[0]["lr"] = self.method.learning_rate * DECAY ** (step / self.sweeps)
            self._adam.zero_grad()
            (loss := self._loss(self._program, self._guide)).backward()
            self._adam.step()
            yield GradientStep(loss.item(), None)

    def position(self, sweep: int, state: GradientStep) -> Position:
        return Position(sweep, arrays={name: tensor.numpy() for name, tensor in self._tensors().items()})

    def params(self, state: None) -> Sites:
        own = (name for name in pyro.get_param_store() if not name.startswith(f"{type(self._guide).__name__}."))
        return {name: as_floats(pyro.param(name)).copy() for name in own}

    def median(self, state: None) -> Sites:
        return {site: as_floats(value).copy() for site, value in self._guide.median().items()}

    def normal(self, state: None, site: str) -> tuple[type[Factor] | None, Array, Array]:
        guide = self._guide
        location, scale = (as_floats(attrgetter(site)(part)).copy() for part in (guide.locs, guide.scales))
        return family_on(guide.prototype_trace.nodes[site]["fn"].support, constraints), location, scale

    def sample(self, state: None, n_draws: int) -> Sites:
        # A checkpoint's draws must not move the stream of the steps that follow it.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            drawn = [self._guide() for _ in range(n_draws)]
        return {site: np.array([as_floats(draw[site]) for draw in drawn]) for site in self.model.sites}


class NUTSDriver(_Isolated, ChainDriver[NUTS]):
    """Pyro's kernel keeps its adaptation to itself, so a chain that was cut short is resumed from its beginning."""

    def begin(self, position: Position) -> None:
        self._program, self._first_value = _program_and_initialiser(self)
        super().begin(position)

    def storage(self, draws: int) -> dict[str, Array]:
        kept, shapes = (self.method.chains, draws), self.context.model.continuous().site_shapes(self.context.counts)
        sites = {site: np.empty((*kept, *shape)) for site, shape in shapes.items()}
        return {**sites, LOG_JOINT: np.empty(kept), "diverging": np.empty(kept, bool)}

    def chain(self, rng: np.random.Generator) -> Iterator[Link]:
        # Pyro's own MCMC gives no state until it ends, and starts a process for each chain, which fails in notebooks.
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        kernel = infer.NUTS(
            self._program,
            target_accept_prob=self.method.target_accept,
            max_tree_depth=self.method.max_tree_depth,
            init_strategy=self._first_value,
            jit_compile=self.context.model.is_traceable,
            ignore_jit_warnings=True,
        )

        def draw(unconstrained: dict[str, Any], has_diverged: bool) -> dict[str, Array]:
            sites = {site: kernel.transforms[site].inv(value) for site, value in unconstrained.items()}
            with torch.random.fork_rng(devices=[]):
                log_joint = poutine.trace(poutine.condition(self._program, sites)).get_trace().log_prob_sum()
            drawn = {site: as_floats(sites[site]) for site in self.context.model.continuous().sites}
            return {**drawn, LOG_JOINT: as_floats(log_joint), "diverging": has_diverged}

        kernel.setup(self.method.lengths(self.context.sweeps)[0])
        unconstrained = kernel.initial_params
        while True:
            divergences = len(kernel._divergences)  # the public diagnostics() divides by the draws so far
            unconstrained = kernel.sample(unconstrained)
            yield partial(draw, unconstrained, len(kernel._divergences) > divergences)

    def kept(self, chains: slice, draws: slice) -> RunResult:
        return with_indicators(super().kept(chains, draws), self.context)
