"""A jaxpr read as tensors whose entries are sums of products. Nothing is worked out until an entry is asked for."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend import core
from scipy import sparse

from zipfact.inference.compiler.contraction import BLOCK, FUNCTIONS, Sum
from zipfact.inference.compiler.functions import Algebra, StraddleError, by_cases, sum_of
from zipfact.inference.compiler.terms import (
    ONE,
    Atom,
    Call,
    Data,
    Index,
    Lookup,
    Poly,
    Shift,
    Statistic,
    Subscript,
    Subscripts,
    UnreadableError,
    Variable,
    add,
    alone,
    entry,
    free_in,
    indices_of,
    is_known,
    multiply,
    normalised,
    replaced,
    scaled,
    shifted,
    spanning,
    subtract,
)
from zipfact.models.core.namespace import Array

# Stands in a jaxpr for a latent site, a sparse table, or the result of an operation that JAX cannot express.
LEAF = core.Primitive("zipfact_leaf")
LEAF.def_abstract_eval(lambda _, *, kind, name, shape, dtype: jax.core.ShapedArray(shape, dtype))

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "cbrt": 1 / 3}
_UNCHANGED = ("copy", "copy_p", "real", "reduce_precision", "device_put", "optimization_barrier")
_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "remat", "checkpoint")
_SPARSE_SHARE = 0.2


class Tensor:
    """`at(subscripts)` is an entry. `value` is the whole array, if it follows from the data alone."""

    def __init__(
        self, shape: Sequence[int], at: Callable[[Subscripts], Poly], value: Callable[[], Array] | None = None
    ) -> None:
        self.shape, self._at, self._value = tuple(shape), cache(at), value

    @property
    def is_known(self) -> bool:
        return self._value is not None

    @cached_property
    def value(self) -> Array:
        assert self._value
        return np.asarray(self._value())

    def at(self, subscripts: Sequence[Subscript]) -> Poly:
        """Subscripts broadcast: those of axes that it lacks, or that have length 1, are passed over."""
        own = subscripts[len(subscripts) - len(self.shape) :]
        own = [0 if size == 1 else one for one, size in zip(own, self.shape, strict=True)]
        return self._at(spanning(tuple(own), self.shape))

    def total(self) -> Poly:
        return sum_of(self.shape, lambda *indices: self.at(indices))


def _unreadable(shape: Sequence[int], what: str) -> Tensor:
    def at(_: Subscripts) -> Poly:
        raise UnreadableError(what)

    return Tensor(shape, at)


class Reader:
    """Attributes:
    variables: by name. They may be filled in after `read`, before any entry is asked for.
    """

    def __init__(self, algebra: Algebra, arrays: Mapping[str, Array]) -> None:
        """`arrays` are the program's arguments, by name: NumPy's or CSR."""
        self.algebra, self._arrays, self.variables = algebra, arrays, dict[str, Variable]()

    def read(self, jaxpr: Any, constants: Sequence[Array], inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(zip(jaxpr.invars, inputs, strict=True))
        tensors |= {var: self.known(np.asarray(value)) for var, value in zip(jaxpr.constvars, constants, strict=True)}

        def of(var: Any) -> Tensor:
            return self.known(np.asarray(var.val)) if isinstance(var, core.Literal) else tensors[var]

        for equation in jaxpr.eqns:
            tensors |= zip(equation.outvars, self._applied(equation, list(map(of, equation.invars))), strict=True)
        return list(map(of, jaxpr.outvars))

    def known(self, values: Array) -> Tensor:
        @cache
        def argument() -> Tensor | None:
            squeezed = values.squeeze()
            for name, given in self._arrays.items() if values.size > 1 else ():
                if not sparse.issparse(given) and np.array_equal(given.squeeze(), squeezed, equal_nan=True):
                    return self._reshaped(self._argument(name), values.shape)
            return None

        def at(subscripts: Subscripts) -> Poly:
            found = argument()
            return found.at(subscripts) if found else self.algebra.array(values, subscripts)

        return Tensor(values.shape, at, lambda: values)

    def _argument(self, name: str) -> Tensor:
        """A large dense table is read as the sparse one that it is, and a mask that hides little as 1 − such a one."""
        values, is_inverted = self._arrays[name], False
        if not sparse.issparse(values) and values.ndim == 2 and values.size > BLOCK // 2 and min(values.shape) > 100:
            share = np.count_nonzero(values) / values.size
            is_inverted = values.dtype == bool and share > 1 - _SPARSE_SHARE
            if is_inverted or share < _SPARSE_SHARE:
                values = sparse.csr_array(~values if is_inverted else values)
        data, indices = self.algebra.data(values, None if is_inverted else name), tuple(map(Index, values.shape))
        if is_inverted:
            data.recipe = alone(Atom(Call("not", (alone(Atom(Data(self._arrays[name], name), indices)),)))), indices
        data.name = data.name or (None if is_inverted else name)

        def at(subscripts: Subscripts) -> Poly:
            found = entry(data, values.shape, subscripts)
            return subtract(ONE, found) if is_inverted else found

        return Tensor(values.shape, at)

    def _leaf(self, kind: str, name: str, shape: tuple[int, ...], **_: Any) -> Tensor:
        if kind == "table":
            return self._argument(name)

        def at(subscripts: Subscripts) -> Poly:
            variable = self.variables[name]
            if variable.support != "finite":
                return entry(Statistic(variable, "value"), shape, subscripts)
            states = variable.states

            def state(one: Subscript) -> Poly:
                indicator = entry(Statistic(variable, "indicator"), (*shape, states), (*subscripts, one))
                return multiply(indicator, self.algebra.array(np.arange(states), (one,)))

            return state(1) if variable.is_binary else sum_of([states], state)

        return Tensor(shape, at) if kind == "site" else _unreadable(shape, name)

    def _applied(self, equation: Any, inputs: list[Tensor]) -> list[Tensor]:
        name, options = equation.primitive.name, equation.params
        if equation.primitive is LEAF:
            return [self._leaf(**options)]
        meaning = None
        if name in _CALLS:
            inner = options.get("jaxpr", options.get("call_jaxpr"))
            jaxpr = getattr(inner, "jaxpr", inner)
            if not (meaning := _meaning_of(jaxpr, len(inputs))):
                return self.read(jaxpr, getattr(inner, "consts", ()), inputs)

        @cache
        def values() -> Sequence[Array]:
            with jax.enable_x64(True):
                given = [
                    np.asarray(one.value, var.aval.dtype) for one, var in zip(inputs, equation.invars, strict=True)
                ]
                found = equation.primitive.bind(*given, **options)
            return found if equation.primitive.multiple_results else [found]

        def output(number: int, shape: tuple[int, ...]) -> Tensor:
            value = (lambda: values()[number]) if all(one.is_known for one in inputs) else None
            if meaning:
                return Tensor(shape, partial(meaning, self, *inputs), value)
            if at := self._rule(equation, inputs, shape, number):
                return Tensor(shape, at, value)
            if value is None:
                return _unreadable(shape, f"applies {name} to a latent or a sparse table")
            whole = cache(lambda: self.known(np.asarray(value())))
            return Tensor(shape, lambda subscripts: whole().at(subscripts), value)

        return [output(number, tuple(var.aval.shape)) for number, var in enumerate(equation.outvars)]

    def _rule(
        self, equation: Any, inputs: list[Tensor], shape: tuple[int, ...], number: int
    ) -> Callable[[Subscripts], Poly] | None:
        """The entries of one output of an operation, if they can be said in terms of the inputs' entries."""
        name, options, algebra = equation.primitive.name, equation.params, self.algebra
        if not inputs:
            return None
        first, kinds = inputs[0], [np.dtype(var.aval.dtype).kind for var in (equation.invars[0], equation.outvars[0])]

        def each(function: Callable[..., Poly]) -> Callable[[Subscripts], Poly]:
            return lambda at: function(*(one.at(at) for one in inputs))

        def divided(top: Poly, bottom: Poly) -> Poly:
            quotient = multiply(top, algebra.power(bottom, -1))
            return quotient if kinds[1] == "f" else algebra.call("trunc", scaled(quotient, 1 + 1e-15))

        match name:
            case "add" | "add_any":
                return each(add)
            case "sub":
                return each(subtract)
            case "neg":
                return each(partial(scaled, times=-1))
            case "mul":
                return each(multiply)
            case "and" if kinds[0] == "b" and not all(one.is_known for one in inputs):
                return each(multiply)
            case "and" | "or" | "xor" | "not" if kinds[0] != "b":
                return None
            case "div":
                return each(divided)
            case "integer_pow" | "sqrt" | "rsqrt" | "square" | "cbrt":
                return each(partial(algebra.power, exponent=_POWERS.get(name, options.get("y"))))
            case "convert_element_type" if kinds[0] != kinds[1] == "b":
                return each(lambda poly: algebra.call("ne", poly, ()))
            case "convert_element_type":
                return each(partial(algebra.call, "trunc")) if kinds[0] == "f" != kinds[1] else first.at
            case "stop_gradient":
                return partial(_unless_a_maximum, first)
            case "select_n" if len(inputs) == 3:
                return lambda at: algebra.select(first.at(at), *(partial(one.at, at) for one in inputs[1:]))
            case "broadcast_in_dim":
                return lambda at: first.at([at[axis] for axis in options["broadcast_dimensions"]])
            case "transpose":
                return lambda at: first.at([at[axis] for axis in np.argsort(options["permutation"])])
            case "reshape" | "squeeze" | "expand_dims" if not options.get("dimensions") or name != "reshape":
                return self._reshaped(first, shape).at
            case "reduce_sum":
                return partial(_reduced, first, options["axes"])
            case "dot_general":
                return partial(_dot, first, inputs[1], *options["dimension_numbers"])
            case "slice":
                strides = options["strides"] or [1] * len(shape)
                return partial(self._sliced, first, options["start_indices"], strides, shape)
            case "dynamic_slice" if not all(one.is_known for one in inputs):
                return partial(self._picked, first, inputs[1:], shape)
            case "split":
                starts = [0] * len(shape)
                starts[options["axis"]] = sum(options["sizes"][:number])
                return partial(self._sliced, first, starts, [1] * len(shape), shape)
            case "unstack":
                axis = options["axis"]
                return lambda at: first.at([*at[:axis], number, *at[axis:]])
            case "rev":
                strides = [-1 if axis in options["dimensions"] else 1 for axis in range(len(shape))]
                starts = [(size - 1) * (stride < 0) for size, stride in zip(shape, strides, strict=True)]
                return partial(self._sliced, first, starts, strides, shape)
            case "tile":
                places = [np.arange(size) % own for size, own in zip(shape, first.shape, strict=True)]
                return lambda at: first.at(list(map(self._through, places, at, first.shape)))
            case "concatenate":
                return partial(self._joined, inputs, options["dimension"])
            case "stack":
                axis = options["axis"]
                parts = [self._reshaped(one, (*shape[:axis], 1, *shape[axis + 1 :])) for one in inputs]
                return partial(self._joined, parts, axis)
            case "gather" if options["mode"].name != "CLIP" or not all(one.is_known for one in inputs):
                return self._gathered(first, inputs[1], options["dimension_numbers"], options["slice_sizes"], shape)
        if name in _UNCHANGED:
            return inputs[number].at
        return each(partial(algebra.call, name)) if name in FUNCTIONS else None

    def _through(self, table: Array, subscript: Subscript, size: int) -> Subscript:
        return self.algebra.position(self.algebra.array(table, (subscript,)), size)

    def _sliced(
        self, tensor: Tensor, starts: Sequence[int], strides: Sequence[int], shape: Sequence[int], at: Subscripts
    ) -> Poly:
        def place(one: Subscript, start: int, stride: int, size: int, whole: int) -> Subscript:
            if stride == 1 and not (start and isinstance(one, Lookup)):
                return shifted(one, int(start))
            return self._through(start + stride * np.arange(size), one, whole)

        return tensor.at(list(map(place, at, starts, strides, shape, tensor.shape)))

    def _picked(self, tensor: Tensor, starts: Sequence[Tensor], shape: tuple[int, ...], at: Subscripts) -> Poly:
        def from_starts(*polys: Poly) -> Poly:
            places = [self.algebra.position(poly, size) for poly, size in zip(polys, tensor.shape, strict=True)]
            if any(size > 1 and not isinstance(place, int) for place, size in zip(places, shape, strict=True)):
                raise UnreadableError("takes a slice that begins at a latent")
            return tensor.at([p if n == 1 else shifted(one, p) for p, n, one in zip(places, shape, at, strict=True)])  # type: ignore[arg-type]

        return by_cases([one.at(()) for one in starts], from_starts)

    def _reshaped(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        def at(subscripts: Subscripts) -> Poly:
            places: list[Subscript] = [0] * len(tensor.shape)
            for old, new in _matching_axes(tensor.shape, shape):
                given, sizes = tuple(subscripts[axis] for axis in new), [shape[axis] for axis in new]
                if len(old) == len(new) == 1:
                    places[old[0]] = given[0]
                    continue
                flat = np.arange(prod(sizes)).reshape(sizes)
                for axis, table in zip(old, np.unravel_index(flat, [tensor.shape[one] for one in old]), strict=True):
                    # Lookups of lookups are worked out, so that a flat list of cells is seen as its rows and columns.
                    poly = self.algebra.array(table, given)
                    if any(isinstance(one, Lookup) for one in given):
                        poly = self.algebra.array(Sum(poly, free_in(poly)).whole(), free_in(poly))
                    places[axis] = self.algebra.position(poly, tensor.shape[axis])
            return tensor.at(places)

        return Tensor(shape, at)

    def _joined(self, parts: Sequence[Tensor], axis: int, at: Subscripts) -> Poly:
        ends, one = [0, *accumulate(part.shape[axis] for part in parts)], at[axis]
        spans = [(part, low, high) for part, (low, high) in zip(parts, pairwise(ends), strict=True) if high > low]
        if isinstance(one, Lookup):
            places, found = np.arange(ends[-1]), []
            for part, low, high in spans:
                inner = self._through(np.clip(places - low, 0, high - low - 1), one, high - low)
                inside = self.algebra.array((low <= places) & (places < high), (one,))
                found.append(self.algebra.select(inside, tuple, partial(part.at, [*at[:axis], inner, *at[axis + 1 :]])))
            return add(*found)
        base, first = one if isinstance(one, Shift) else (None, one) if isinstance(one, int) else (one, 0)
        if base and (cuts := [low - first for _, low, _ in spans if first < low < first + base.size]):
            raise StraddleError(base, cuts)
        part, low, _ = next(span for span in spans if first < span[2])
        return part.at([*at[:axis], shifted(one, -low), *at[axis + 1 :]])

    def _gathered(
        self, table: Tensor, starts: Tensor, axes: Any, sizes: Sequence[int], shape: tuple[int, ...]
    ) -> Callable[[Subscripts], Poly]:
        dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
        windows = dict(zip((axis for axis in range(len(sizes)) if axis not in dropped), axes.offset_dims, strict=True))

        def at(subscripts: Subscripts) -> Poly:
            batch = [one for axis, one in enumerate(subscripts) if axis not in axes.offset_dims]

            def from_starts(*polys: Poly) -> Poly:
                places: dict[int, Subscript] = {axis: subscripts[own] for axis, own in windows.items()}
                places |= zip(
                    axes.operand_batching_dims, (batch[a] for a in axes.start_indices_batching_dims), strict=True
                )
                for axis, poly in zip(axes.start_index_map, polys, strict=True):
                    start = self.algebra.position(poly, table.shape[axis])
                    if sizes[axis] > 1 and not isinstance(start, int):
                        raise UnreadableError("takes slices that begin at places given by an array")
                    places[axis] = start if sizes[axis] == 1 else shifted(places[axis], start)  # type: ignore[arg-type]
                return table.at([places.get(axis, 0) for axis in range(len(sizes))])

            return by_cases([starts.at([*batch, part]) for part in range(starts.shape[-1])], from_starts)

        return at

    def _of_matrix(self, inverse: bool, matrix: Tensor, at: Subscripts) -> Poly:
        """An entry of the inverse, or the log determinant, of a site or of data, times any scalars."""
        size, batch = matrix.shape[-1], at[:-2] if inverse else at
        row, column = Index(size), Index(size)

        def of_case(poly: Poly) -> Poly:
            if size == 1:
                return self.algebra.power(poly, -1) if inverse else self.algebra.call("log", poly)
            inner = [atom for term in poly for atom in term.atoms if {row, column} & {*indices_of(atom)}]
            times, whole = (
                (normalised(poly[0].without(*inner)), alone(inner[0])) if len(poly) == len(inner) == 1 else (ONE, poly)
            )
            if is_known(whole):
                indices = (*(one for one in free_in(whole) if one not in (row, column)), row, column)
                values = Sum(whole, indices).whole()
                found = (
                    self.algebra.array(np.linalg.inv(values), indices)
                    if inverse
                    else self.algebra.array(np.linalg.slogdet(values)[1], indices[:-2])
                )
            elif len(poly) == len(inner) == 1 and inner[0].is_a("value") and inner[0].variable.support == "matrix":
                name, subscripts = (
                    ("inverse", inner[0].subscripts) if inverse else ("log_det", inner[0].subscripts[:-2])
                )
                found = alone(Atom(Statistic(inner[0].variable, name), subscripts))
            else:
                raise UnreadableError("builds a covariance matrix from latents (a Wishart site or Normals will do)")
            if not inverse:
                return add(found, scaled(self.algebra.call("log", times), size))
            return multiply(replaced(found, {row: at[-2], column: at[-1]}), self.algebra.power(times, -1))

        try:
            return by_cases([matrix.at([*batch, row, column])], of_case)
        except StraddleError as straddle:
            if straddle.index not in (row, column):
                raise
            if not matrix.is_known:
                raise UnreadableError("builds a covariance matrix from latents (a Wishart site will do)") from None
            return self._of_matrix(inverse, self.known(matrix.value), at)


def _unless_a_maximum(tensor: Tensor, at: Subscripts) -> Poly:
    """softmax and logsumexp take off a maximum that has no gradient, and any other number would do as well."""
    try:
        return tensor.at(at)
    except UnreadableError as error:
        if "reduce_max" not in str(error):
            raise
        return ()


def _reduced(tensor: Tensor, axes: Sequence[int], at: Subscripts) -> Poly:
    def body(*indices: Subscript) -> Poly:
        summed, kept = dict(zip(axes, indices, strict=True)), iter(at)
        return tensor.at([summed[axis] if axis in summed else next(kept) for axis in range(len(tensor.shape))])

    return sum_of([tensor.shape[axis] for axis in axes], body)


def _dot(left: Tensor, right: Tensor, contracted: Any, batched: Any, at: Subscripts) -> Poly:
    def body(*indices: Subscript) -> Poly:
        free, factors = iter(at[len(batched[0]) :]), []
        for tensor, summed, shared in zip((left, right), contracted, batched, strict=True):
            given = dict(zip((*summed, *shared), (*indices, *at), strict=False))
            factors.append(
                tensor.at([given[axis] if axis in given else next(free) for axis in range(len(tensor.shape))])
            )
        return multiply(*factors)

    return sum_of([left.shape[axis] for axis in contracted[0]], body)


def _matching_axes(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, before and after a reshape, that hold the same entries."""
    left, right = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    runs = []
    while left and right:
        before, after = [left.pop(0)], [right.pop(0)]
        while gap := prod(old[axis] for axis in before) - prod(new[axis] for axis in after):
            (after if gap > 0 else before).append((right if gap > 0 else left).pop(0))
        runs.append((before, after))
    return runs


def _calling(name: str) -> Callable[..., Poly]:
    return lambda reader, *given: reader.algebra.call(name, *(tensor.at(given[-1]) for tensor in given[:-1]))


def _times(name: str) -> Callable[..., Poly]:
    return lambda reader, x, y, at: multiply(x.at(at), reader.algebra.call(name, y.at(at)))


def _meaning_of(jaxpr: Any, n_inputs: int) -> Callable[..., Poly] | None:
    """A function of the user's own may have any of these names, so the file where it stands counts too."""
    name, _, place = jaxpr.debug_info.func_src_info.partition(" at ")
    is_known = any(folder in place.replace("\\", "/") for folder in ("/jax/_src/", "/compiler/densities.py"))
    arity = 1 if name in ("is_fraction", "softplus", "matrix_inverse", "log_determinant") else 2
    return _NAMED.get(name) if is_known and n_inputs == arity else None


# Jitted functions that are read by their meaning, since their bodies guard against rounding.
_NAMED: dict[str, Callable[..., Poly]] = {
    "logaddexp": _calling("logaddexp"),
    "is_fraction": _calling("is_fraction"),
    "softplus": lambda reader, x, at: reader.algebra.call("logaddexp", (), x.at(at)),
    "xlogy": _times("log"),
    "xlog1py": _times("log1p"),
    "matrix_inverse": lambda reader, matrix, at: reader._of_matrix(True, matrix, at),
    "log_determinant": lambda reader, matrix, at: reader._of_matrix(False, matrix, at),
}
