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
from numpyro.distributions import Independent, Poisson, Unit
from numpyro.primitives import Messenger

from zipfact.errors import InputError
from zipfact.inference.elementwise.atoms import Unreadable
from zipfact.inference.elementwise.from_jaxpr import interpret
from zipfact.inference.elementwise.programs import Program, Run, Values, converted
from zipfact.inference.elementwise.statements import Conditions, Site, conditions_of, placeholder, unwrapped
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array

# Raised where a program turns a site's value into a Python or NumPy one.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
# These programs are small and run a few thousand times at most, so compiling is most of their cost.
_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
_MAX_RATE = 1e18  # that NumPy can draw a count from


class _Handler(Messenger):  # type: ignore[misc]
    """Gives the sample statements their values, and notes or refuses the other statements."""

    def __init__(self, program: Program, value_of: Callable[[Site], Array]) -> None:
        super().__init__(program.__call__)
        self.program, self.value_of = program, value_of

    def process_message(self, site: Site) -> None:
        kind = site["type"]
        if kind == "sample" and (value := self.value_of(site)) is not None:
            site["value"] = value
        elif kind == "param" and site["value"] is None:
            self.program.parameters.add(site["name"])
        elif kind == "plate" and site["value"] is None:
            self.program.note_subsample(site["name"])
            site["value"] = jnp.arange(site["args"][1])
        elif kind == "prng_key" and site["kwargs"]["rng_key"] is None:
            self.program.noise = "a call of prng_key, as by a module, a param with a random start or a blocked site"
            site["kwargs"]["rng_key"] = jax.random.key(0)
        elif kind == "control_flow":
            construct = site["fn"].__name__.removesuffix("_wrapper")
            site["kwargs"]["substitute_stack"].append(("substitute", partial(_refuse_latent, construct)))
        elif kind == "mutable":
            raise InputError(
                f"mutable is not supported: {site['name']!r} would change from run to run. Pass it as data."
            )


def _refuse_latent(construct: str, site: Site) -> None:
    if not site["is_observed"]:
        raise InputError(
            f"A latent site inside {construct} is not supported. Sample {site['name']!r} outside it, as one array or "
            "in a Python loop with a name for each step."
        )


class NumPyroProgram(Program):
    framework = "numpyro"

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with jax.enable_x64(True), numpyro.validation_enabled(False):
            yield

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        with self._scope(), jax.ensure_compile_time_eval():
            return dict(converted(self.data, jnp.asarray, self.keeps_numpy))

    def __call__(self) -> None:
        # At compile time, so that shapes may be worked out from the data.
        with jax.ensure_compile_time_eval(), handlers.trace() as trace:
            self.function(**self._arguments)
        for name in self._bounded:
            numpyro.factor(f"{name} support", jnp.where(conditions_of(trace[name], jnp.asarray).inside, 0.0, -np.inf))

    def _trace(self, value_of: Callable[[Site], Array]) -> dict[str, Site]:
        return dict(handlers.trace(_Handler(self, value_of)).get_trace())

    def survey(self) -> None:
        def note(site: Site, like: Array) -> Array:
            distribution, observed = site["fn"], site["is_observed"]
            shape = jnp.shape(site["value"]) if observed else distribution.shape(site["kwargs"]["sample_shape"])
            with jax.ensure_compile_time_eval():
                found = self._note(site, shape)
            if observed:
                is_data = not isinstance(site["value"], jax.core.Tracer) and not site.get("_control_flow_done")
                if is_data and not isinstance(unwrapped(distribution)[-1], Unit):
                    self.observations[site["name"]] = np.asarray(site["value"])
                return None
            value = self._cast(site["name"], placeholder(found))
            return value + like.astype(value.dtype)

        with self._scope():
            try:
                jax.eval_shape(lambda zero: self._trace(partial(note, like=zero)) and None, np.zeros(()))
            except _NEEDS_VALUES:
                self.traceable = False
                self._trace(partial(note, like=jnp.zeros(())))

    def _cast(self, name: str, value: Array) -> Array:
        if self.sites[name].observed:
            return value
        return np.asarray(value, dtype=int if self.sites[name].discrete else float)

    def _inputs(self, values: Values) -> dict[str, Array]:
        return {name: self._cast(name, value) for name, value in values.items()}

    def _trace_at(self, values: Values) -> dict[str, Site]:
        def value_of(site: Site) -> Array:
            self._require_same_sites([*self.sites, site["name"]])
            return jnp.asarray(values[site["name"]]) if site["name"] in values else None

        trace = self._trace(value_of)
        self._require_same_sites(name for name, site in trace.items() if site["type"] == "sample")
        return trace

    @cached_property
    def _conditions(self) -> Callable[[Values], dict[str, Conditions]]:
        def conditions(values: Values) -> dict[str, Conditions]:
            return {
                name: conditions_of(site, jnp.asarray)
                for name, site in self._trace_at(values).items()
                if name in self.sites
            }

        return _jit(conditions) if self.traceable else conditions

    def conditions(self, values: Values) -> dict[str, Conditions]:
        with self._scope():
            return dict(jax.device_get(self._conditions(self._inputs(values))))

    def evaluate(self, values: Values) -> Run:
        """`run` on JAX arrays, for tracing."""
        trace = self._trace_at(values)
        densities = {name: _log_density(site) for name, site in trace.items() if site["type"] == "sample"}
        return Run(densities, {name: site["value"] for name, site in trace.items() if site["type"] == "deterministic"})

    @cached_property
    def _compiled(self) -> Callable[[Values], Run]:
        return _jit(self.evaluate) if self.traceable else self.evaluate

    def run(self, values: Values) -> Run:
        with self._scope():
            result: Run = jax.device_get(self._compiled(self._inputs(values)))
        return result

    def gradient(self, of: Callable[[Run], Array]) -> Callable[[Values, Values], tuple[float, dict[str, Array]]]:
        """A function of (some sites, the others) that gives `of(run)` and its gradient in the first."""
        compiled = _jit(jax.value_and_grad(lambda free, held: of(self.evaluate({**free, **held}))))

        def gradient(free: Values, held: Values) -> Any:
            with self._scope():
                return jax.device_get(compiled(free, self._inputs(held)))

        return gradient

    def read(self, symbols: Mapping[str, Terms], example: Values) -> dict[str, Array]:
        if not self.traceable:
            raise Unreadable("it turns the value of a site into a Python or NumPy one")
        with self._scope():
            trace = jax.make_jaxpr(lambda values: self.evaluate(values).log_densities, return_shape=True)
            closed, shapes = trace(self._inputs(example))
            results = interpret(closed, [symbols[name] for name in sorted(self.latent)])
        return dict(zip(sorted(shapes), results, strict=True))

    def _simulate(self, given: list[Values], seed: int) -> list[dict[str, Array]]:
        def once(key: Array, held: Values) -> dict[str, Array]:
            keys = dict(zip(self.sites, jax.random.split(key, len(self.sites)), strict=True))

            def draw(site: Site) -> Array:
                name = site["name"]
                return jnp.asarray(held[name]) if name in held else self._draw(site, partial(_sample, keys.get(name)))

            trace = self._trace(draw)
            return {name: site["value"] for name, site in trace.items() if site["type"] in ("sample", "deterministic")}

        with self._scope():
            draw, keys = jax.jit(once) if self.traceable else once, jax.random.split(jax.random.key(seed), len(given))
            return [jax.device_get(draw(key, self._inputs(held))) for key, held in zip(keys, given, strict=True)]


def _sample(key: Array, distribution: Any) -> Array:
    """JAX draws Poisson counts in float32, which distorts large ones, so NumPy draws those."""
    if type(base := unwrapped(distribution)[-1]) is not Poisson:
        return distribution.sample(key)

    def counts(seed: Array, rates: Array) -> Array:
        rates = np.asarray(rates).view(float)[..., 0]
        drawn = np.random.default_rng(np.asarray(seed)).poisson(np.nan_to_num(rates).clip(0, _MAX_RATE))
        return np.asarray(drawn, np.int64)[..., None].view(np.uint32)

    # They travel as pairs of 32-bit words, since the callback's thread may lack 64-bit types.
    words = jax.lax.bitcast_convert_type(jnp.broadcast_to(base.rate, distribution.shape()).astype(float), np.uint32)
    return jax.lax.bitcast_convert_type(jax.pure_callback(counts, words, jax.random.key_data(key), words), np.int64)


def _log_density(site: Site) -> Array:
    distribution, scale = site["fn"], site["scale"]
    while isinstance(distribution, Independent) and np.ndim(scale) == 0:
        distribution = distribution.base_dist
    log_density = distribution.log_prob(site["value"])
    return log_density if scale is None else scale * log_density


PROGRAM = NumPyroProgram
