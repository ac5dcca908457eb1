"""A NumPyro program, run by JAX."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.distributions import Independent, Unit

from zipfact.inference.elementwise.atoms import Unreadable
from zipfact.inference.elementwise.from_jaxpr import interpret
from zipfact.inference.elementwise.programs import Program, Run, SiteReached, Values, converted, declared, placeholder
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array

# Raised where a program turns a site's value into a Python or NumPy one.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
# These programs are small and run a few thousand times at most, so compiling is most of their cost.
_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@contextmanager
def _scope() -> Iterator[None]:
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        yield


class NumPyroProgram(Program):
    framework = "numpyro"
    _traceable = True

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        with _scope(), jax.ensure_compile_time_eval():
            return dict(converted(self.data, jnp.asarray, self.keeps_numpy))

    def __call__(self) -> None:
        with jax.ensure_compile_time_eval():  # so that shapes may be worked out from the data
            self.function(**self._arguments)

    def _trace(self, value_of: Callable[[dict[str, Any]], Array]) -> dict[str, Any]:
        def substitute(site: dict[str, Any]) -> Array:
            return value_of(site) if site["type"] == "sample" else None

        return dict(handlers.trace(handlers.substitute(self, substitute_fn=substitute)).get_trace())

    def reach_a_site(self) -> None:
        def stop(site: dict[str, Any]) -> None:
            raise SiteReached

        with _scope():
            self._trace(stop)

    def survey(self) -> None:
        def note(site: dict[str, Any], like: Array) -> Array:
            distribution, observed = site["fn"], site["is_observed"]
            shape = jnp.shape(site["value"]) if observed else distribution.shape(site["kwargs"]["sample_shape"])
            with jax.ensure_compile_time_eval():
                self.sites[site["name"]] = found = declared(shape, None if observed else distribution.support, observed)
            if observed:
                if not isinstance(distribution, Unit) and not isinstance(site["value"], jax.core.Tracer):
                    self.observations[site["name"]] = np.asarray(site["value"])
                return None
            value = self._cast(site["name"], placeholder(found))
            return value + like.astype(value.dtype)

        self.sites, self.observations = {}, {}
        with _scope():
            try:
                jax.eval_shape(lambda zero: self._trace(partial(note, like=zero)) and None, np.zeros(()))
            except _NEEDS_VALUES:
                self._traceable = False
                self._trace(partial(note, like=jnp.zeros(())))

    def _cast(self, name: str, value: Array) -> Array:
        if self.sites[name].observed:
            return value
        return np.asarray(value, dtype=int if self.sites[name].support in ("finite", "counts") else float)

    def _inputs(self, values: Values) -> dict[str, Array]:
        return {name: self._cast(name, value) for name, value in values.items()}

    def evaluate(self, values: Values) -> Run:
        """`run` on JAX arrays, for tracing."""
        trace = self._trace(lambda site: jnp.asarray(values[site["name"]]) if site["name"] in values else None)
        densities = {name: _log_density(site) for name, site in trace.items() if site["type"] == "sample"}
        return Run(densities, {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"})

    @cached_property
    def _compiled(self) -> Callable[[Values], Run]:
        return _jit(self.evaluate) if self._traceable else self.evaluate

    def run(self, values: Values) -> Run:
        with _scope():
            result: Run = jax.device_get(self._compiled(self._inputs(values)))
        return result

    def gradient(self, of: Callable[[Run], Array]) -> Callable[[Values, Values], tuple[float, dict[str, Array]]]:
        """A function of (some sites, the others) that gives `of(run)` and its gradient in the first."""
        compiled = _jit(jax.value_and_grad(lambda free, held: of(self.evaluate({**free, **held}))))

        def gradient(free: Values, held: Values) -> Any:
            with _scope():
                return jax.device_get(compiled(free, self._inputs(held)))

        return gradient

    def read(self, symbols: Mapping[str, Terms], example: Values) -> dict[str, Array]:
        if not self._traceable:
            raise Unreadable("it turns the value of a site into a Python or NumPy one")
        with _scope():
            trace = jax.make_jaxpr(lambda values: self.evaluate(values).log_densities, return_shape=True)
            closed, shapes = trace(self._inputs(example))
            results = interpret(closed, [symbols[name] for name in sorted(self.latent)])
        return dict(zip(sorted(shapes), results, strict=True))

    def simulate(self, n_draws: int, seed: int) -> dict[str, Array]:
        def once(key: Array) -> dict[str, Array]:
            def draw(site: dict[str, Any]) -> Array:
                if site["name"] not in self.observations:
                    return None
                fresh = jax.random.fold_in(key, list(self.sites).index(site["name"]) + 1)
                shape = self.sites[site["name"]].shape
                return site["fn"].expand(shape[: len(shape) - site["fn"].event_dim]).sample(fresh)

            with handlers.seed(rng_seed=jax.random.fold_in(key, 0)):
                trace = self._trace(draw)
            return {name: site["value"] for name, site in trace.items() if site["type"] in ("sample", "deterministic")}

        with _scope():
            keys = jax.random.split(jax.random.key(seed), n_draws)
            draw = jax.jit(once) if self._traceable else once
            draws = [jax.device_get(draw(key)) for key in keys]
        return {name: np.stack([one[name] for one in draws]) for name in draws[0]}


def _log_density(site: dict[str, Any]) -> Array:
    distribution, scale = site["fn"], site["scale"]
    while isinstance(distribution, Independent) and np.ndim(scale) == 0:
        distribution = distribution.base_dist
    log_density = distribution.log_prob(site["value"])
    return log_density if scale is None else scale * log_density


PROGRAM = NumPyroProgram
