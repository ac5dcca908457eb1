"""SVI and NUTS in NumPyro, in float64."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import infer, optim
from numpyro.distributions import biject_to, constraints
from numpyro.infer import autoguide
from numpyro.infer.util import log_density

from zipfact.inference.backends.generic import Site, initialiser, start_of, with_indicators
from zipfact.inference.backends.guides import BETAS, DECAY, GradientStep, GuideDriver, family_on
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.chains import chains_result
from zipfact.inference.drivers.context import RunContext
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.drivers.stopping import ChainsAgree
from zipfact.inference.methods import NUTS
from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.mixing import LOG_JOINT
from zipfact.models.core.cells import Sites
from zipfact.models.core.namespace import Array, bind


class _InFloat64:
    @classmethod
    def setting(cls, context: RunContext) -> AbstractContextManager[object]:
        setting: AbstractContextManager[object] = jax.enable_x64(True)
        return setting


def _program_and_initialiser(driver: Driver[Any, Any]) -> tuple[Callable[[], None], Any]:
    def normal(site: Site, like: Any) -> Any:
        return jax.random.normal(site["kwargs"]["rng_key"], like.shape)

    context, start = driver.context, driver.context.start if driver.done else start_of(driver)
    program = partial(context.model.continuous().program("numpyro"), context.counts)
    return program, initialiser(context, start, bind("numpyro"), biject_to, normal)


def _is_key(leaf: Any) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _leaves(state: Any) -> dict[str, Array]:
    plain = (jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state))
    return {f"state/{at}": leaf for at, leaf in enumerate(plain)}


def _resumed(position: Position, fresh: Any) -> Any:
    """NumPyro's state as the checkpoint has it, if there is one."""
    if not position.sweep:
        return fresh
    likes, structure = jax.tree.flatten(fresh)
    saved = (position.array(name, like.shape) for name, like in _leaves(fresh).items())
    leaves = (jax.random.wrap_key_data(one) if _is_key(like) else one for one, like in zip(saved, likes, strict=True))
    return jax.tree.unflatten(structure, leaves)


class SVIDriver(_InFloat64, GuideDriver):
    def begin(self, position: Position) -> None:
        super().begin(position)
        method, (program, first_value) = self.method, _program_and_initialiser(self)
        self._guide = self.guide_class(autoguide)(program, init_loc_fn=first_value)
        adam = optim.Adam(lambda step: method.learning_rate * DECAY ** (step / self.sweeps), *BETAS)
        self._svi = infer.SVI(program, self._guide, adam, infer.Trace_ELBO(method.particles))
        fit_key, self._draw_key = jax.random.split(jax.random.key(self.context.integer_seed))
        # Outside jit, setting up compiles hundreds of operations one by one.
        self._first = _resumed(position, jax.jit(self._svi.init)(fit_key))

    def states(self) -> Iterator[GradientStep]:
        state, update = self._first, jax.jit(self._svi.update)
        while True:
            state, loss = update(state)
            yield GradientStep(float(loss), state)

    def position(self, sweep: int, state: GradientStep) -> Position:
        return Position(sweep, arrays=_leaves(state.state))

    def params(self, state: Any) -> Sites:
        learnt, sites = self._svi.get_params(state), self._guide.prototype_trace
        return {name: np.asarray(learnt[name]) for name, site in sites.items() if site["type"] == "param"}

    def median(self, state: Any) -> Sites:
        median: Sites = self._guide.median(self._svi.get_params(state))
        return median

    def normal(self, state: Any, site: str) -> tuple[type[Factor] | None, Array, Array]:
        parameters, support = self._svi.get_params(state), self._guide.prototype_trace[site]["fn"].support
        return family_on(support, constraints), parameters[f"{site}_auto_loc"], parameters[f"{site}_auto_scale"]

    def sample(self, state: Any, n_draws: int) -> Sites:
        sample = jax.jit(partial(self._guide.sample_posterior, sample_shape=(n_draws,)))
        drawn: Sites = sample(self._draw_key, self._svi.get_params(state))
        return drawn


class _Stretch(NamedTuple):
    states: list[Any]  # NumPyro's, of each chain
    kept: Any  # the sites and the statistics so far, each of shape (n_chains, n_draws, ...). The warm-up is not kept
    latest: Any  # the same for the last step alone


class NUTSDriver(_InFloat64, Driver[NUTS, _Stretch]):
    """The chains go side by side, on the fit's threads, a compiled stretch at a time."""

    stride = 25

    def begin(self, position: Position) -> None:
        context, method, (program, first_value) = self.context, self.method, _program_and_initialiser(self)
        self._warmup, draws = method.lengths(context.sweeps)
        self.sweeps, self.stopping = self._warmup + draws, ChainsAgree(context)
        kernel = infer.NUTS(
            program,
            target_accept_prob=method.target_accept,
            max_tree_depth=method.max_tree_depth,
            init_strategy=first_value,
        )
        keys = jax.random.split(jax.random.PRNGKey(context.integer_seed), method.chains)
        states = list(map(jax.jit(lambda key: kernel.init(key, self._warmup, None, (), {})), keys))

        def transition(state: Any, _: None) -> tuple[Any, Any]:
            state = kernel.sample(state, (), {})
            values = kernel.postprocess_fn((), {})(state.z)
            statistics = {
                LOG_JOINT: log_density(program, (), {}, values)[0],
                "diverging": state.diverging,
                "energy": state.energy,
                "n_steps": state.num_steps,
                "acceptance_rate": state.accept_prob,
            }
            return state, ({site: values[site] for site in context.model.continuous().sites}, statistics)

        def blank(like: Any) -> Array:
            return np.zeros((method.chains, draws, *like.shape[1:]), like.dtype)

        # Compile here, once: NumPyro's handlers must not be traced from several threads.
        stretch = jax.jit(lambda state: jax.lax.scan(transition, state, length=self.stride))
        self._stretch = stretch.lower(states[0]).compile()
        self._stored = jax.tree.map(blank, self._stretch.out_info[1])
        self._first, kept = _resumed(position, (states, self._kept(self.done)))
        jax.tree.map(np.copyto, self._kept(self.done), kept)

    def _kept(self, sweep: int) -> Any:
        return jax.tree.map(lambda values: values[:, : max(sweep - self._warmup, 0)], self._stored)

    def _run_stretch(self, state: Any) -> tuple[Any, Any]:
        with jax.enable_x64(True):
            state, made = self._stretch(state)
            return state, jax.device_get(made)

    def states(self) -> Iterator[_Stretch]:
        states, each = self._first, self.context.pool.map if self.context.pool else map
        for first in range(self.done, self.sweeps, self.stride):
            states, made = map(list, zip(*each(self._run_stretch, states), strict=True))
            latest, done = jax.tree.map(lambda *chains: np.stack(chains), *made), min(first + self.stride, self.sweeps)
            sampled = np.arange(max(first, self._warmup), done)
            for values, new in zip(jax.tree.leaves(self._stored), jax.tree.leaves(latest), strict=True):
                values[:, sampled - self._warmup] = new[:, sampled - first]
            yield _Stretch(states, self._kept(done), jax.tree.map(lambda values: values[:, -1:], latest))

    def result(self, state: _Stretch, objective: list[float]) -> RunResult:
        shown = state.kept if state.kept[1][LOG_JOINT].size else state.latest
        return with_indicators(chains_result(*shown), self.context)

    def position(self, sweep: int, state: _Stretch) -> Position:
        return Position(sweep, arrays=_leaves((state.states, state.kept)))
