"""Terms from a JAX computation, by interpreting its jaxpr."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from zipfact.inference.elementwise import operations
from zipfact.inference.elementwise.atoms import Unreadable
from zipfact.inference.elementwise.functions import elementwise, whole
from zipfact.inference.elementwise.operations import RULES, rearranged
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array


def interpret(closed: Any, arguments: Sequence[Array]) -> list[Array]:
    """The outputs of a jaxpr, at arguments that are `Terms` or arrays."""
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
        with jax.enable_x64(True):
            return equation.primitive.bind(*cast, **options)

    if (inner := options.get("call_jaxpr", options.get("jaxpr") if name in ("jit", "pjit") else None)) is not None:
        # Their guards would hide that these are linear in the first argument.
        if (called := getattr(inner, "jaxpr", inner).debug_info.func_name) in ("xlogy", "xlog1py") and any(is_symbolic):
            return RULES[called](*inputs[-2:])
        return interpret(inner, inputs)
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
