"""A NumPyro program: run by JAX, and read from its jaxpr."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import Literal
from numpyro import handlers
from numpyro.distributions import Independent, Unit

from zipfact.inference.custom import operations
from zipfact.inference.custom.atoms import Unreadable
from zipfact.inference.custom.functions import elementwise, whole
from zipfact.inference.custom.operations import RULES, rearranged
from zipfact.inference.custom.programs import Program, Run, SiteReached, Values, converted, declared, placeholder
from zipfact.inference.custom.terms import Terms
from zipfact.models.namespace import Array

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
            results = _interpret(closed, [symbols[name] for name in sorted(self.latent)])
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


def _interpret(closed: Any, arguments: Sequence[Array]) -> list[Array]:
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))

    def value_of(variable: Any) -> Array:
        value = variable.val if isinstance(variable, Literal) else known[variable]
        return value if isinstance(value, Terms) else np.asarray(value).astype(variable.aval.dtype)

    for equation in jaxpr.eqns:
        results = _apply(equation, [value_of(variable) for variable in equation.invars])
        results = results if isinstance(results, list | tuple) else [results]
        for variable, result in zip(equation.outvars, results, strict=True):
            known[variable] = operations.settled(result)
    return [value_of(variable) for variable in jaxpr.outvars]


_SYNONYMS = {"max": "maximum", "min": "minimum", "logistic": "sigmoid", "add_any": "add"}
_REDUCTIONS: dict[str, Any] = {"reduce_max": np.max, "reduce_min": np.min, "reduce_prod": np.prod}
_REDUCTIONS |= {"reduce_and": np.all, "reduce_or": np.any, "argmax": np.argmax, "argmin": np.argmin}
# By name, how many of the first arguments hold entries. The others are positions.
_MOVES = {"slice": 1, "rev": 1, "split": 1, "unstack": 1, "tile": 1, "gather": 1, "dynamic_slice": 1, "pad": 2}
_MOVES |= {"dynamic_update_slice": 2, "concatenate": 10**6, "stack": 10**6}


def _apply(equation: Any, inputs: list[Array]) -> Any:
    name, options, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    is_symbolic = [isinstance(value, Terms) for value in inputs]

    def bind(*values: Array) -> Any:
        cast = (np.asarray(value, variable.aval.dtype) for value, variable in zip(values, equation.invars, strict=True))
        with _scope():
            return equation.primitive.bind(*cast, **options)

    if (inner := options.get("call_jaxpr", options.get("jaxpr") if name in ("jit", "pjit") else None)) is not None:
        # Their guards would hide that these are linear in the first argument.
        if (called := getattr(inner, "jaxpr", inner).debug_info.func_name) in ("xlogy", "xlog1py") and any(is_symbolic):
            return RULES[called](*inputs[-2:])
        return _interpret(inner, inputs)
    if (arrange := _arrangement(name, options, shape)) is not None:
        return rearranged(inputs[0], arrange)
    if not any(is_symbolic):
        return bind(*inputs)
    kinds = [variable.aval.dtype.kind for variable in (equation.invars[0], equation.outvars[0])]
    if name == "convert_element_type":
        if kinds[1] == "f" or kinds[0] == "b" or kinds[0] == kinds[1] or "".join(kinds) in ("iu", "ui"):
            return inputs[0]
        return elementwise(np.trunc if kinds[1] != "b" else lambda value: value != 0, inputs[0])
    if name == "div" and kinds[1] != "f":
        return elementwise(lambda left, right: np.trunc(left / right), *inputs)
    if name == "rem":
        return elementwise(np.fmod, *inputs)
    if (rule := RULES.get(_SYNONYMS.get(name, name))) is not None:
        return rule(*inputs)
    if name == "integer_pow":
        return operations.power(inputs[0], options["y"])
    if name == "select_n" and equation.invars[0].aval.dtype == bool:
        return operations.where(inputs[0], inputs[2], inputs[1])
    if name == "reduce_sum":
        return inputs[0].sum(options["axes"])
    if name in _REDUCTIONS:
        return operations.reduced(_REDUCTIONS[name], inputs[0], options["axes"])
    if name == "dot_general":
        return operations.contracted(*inputs, *options["dimension_numbers"])
    if name in _MOVES and not any(is_symbolic[_MOVES[name] :]):
        return _move(equation, inputs[: _MOVES[name]], inputs[_MOVES[name] :])
    if name in ("gather", "dynamic_slice"):
        return _index(equation, inputs)
    return [_unknown(bind, inputs, output, equation) for output in range(len(equation.outvars))]


def _arrangement(name: str, options: dict[str, Any], shape: tuple[int, ...]) -> Callable[[Array], Array] | None:
    """The commonest moves in NumPy, since JAX would compile each."""
    if name == "broadcast_in_dim":
        new = tuple(axis for axis in range(len(shape)) if axis not in options["broadcast_dimensions"])
        return lambda array: np.broadcast_to(np.expand_dims(array, new), shape)
    if name == "transpose":
        return lambda array: array.transpose(options["permutation"])
    if name in ("squeeze", "copy", "stop_gradient") or (name == "reshape" and options["dimensions"] is None):
        return lambda array: array.reshape(shape)
    return None


def _move(equation: Any, entries: list[Array], positions: list[Array]) -> list[Terms]:
    source, numbers = operations.moved(
        lambda *arrays: equation.primitive.bind(*arrays, *positions, **equation.params), *entries
    )
    results = [np.asarray(part) for part in (numbers if equation.primitive.multiple_results else [numbers])]
    if any(np.isnan(part).any() for part in results):
        raise Unreadable("it indexes an array out of bounds")
    return [source.take(part.astype(int)) for part in results]


def _index(equation: Any, inputs: list[Array]) -> Terms:
    """Indexing by a discrete site: the positions at index 0, plus each index times its axis's stride."""
    source, *indices = inputs
    zeros = [np.zeros(variable.aval.shape, variable.aval.dtype) for variable in equation.invars[1:]]
    shape = equation.invars[0].aval.shape
    origin = equation.primitive.bind(np.arange(math.prod(shape), dtype=float).reshape(shape), *zeros, **equation.params)
    axes: Sequence[int] = range(len(shape))
    if equation.primitive.name == "gather":
        numbers = equation.params["dimension_numbers"]
        axes = numbers.start_index_map
        components = [rearranged(indices[0], partial(np.take, indices=at, axis=-1)) for at in range(len(axes))]
        indices = [rearranged(one, partial(np.expand_dims, axis=numbers.offset_dims)) for one in components]
    offsets = [index * math.prod(shape[axis + 1 :]) for index, axis in zip(indices, axes, strict=True)]
    return operations.indexed(source, origin, offsets)


def _unknown(bind: Callable[..., Any], inputs: list[Array], output: int, equation: Any) -> Terms:
    def function(*values: Array) -> Array:
        given = iter(values)
        results = bind(*(next(given) if isinstance(value, Terms) else value for value in inputs))
        return np.asarray(results[output] if equation.primitive.multiple_results else results)

    return whole(function, [value for value in inputs if isinstance(value, Terms)], equation.outvars[output].aval.shape)


PROGRAM = NumPyroProgram
