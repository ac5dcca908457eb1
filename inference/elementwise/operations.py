"""The array operations that both frameworks share, on arguments of which at least one is `Terms`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add, mul, neg, sub

import numpy as np
from scipy import special

from zipfact.inference.elementwise.functions import elementwise, pick
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array

Rule = Callable[..., Terms]
_MAX_EXPANDED_POWER = 4


def symbolic(*arguments: Array) -> list[Terms]:
    model = next(argument for argument in arguments if isinstance(argument, Terms))
    return [model.as_terms(argument) for argument in arguments]


def settled(value: Array) -> Array:
    """A NumPy array in place of terms that are all plain constants."""
    if isinstance(value, Terms) and not value.keys.any():
        return np.bincount(value.entry, value.coefficient, value.size).reshape(value.shape)
    return value


def applied(function: Callable[..., Array], argument: Array) -> Array:
    """One argument of several, which may be the concrete one."""
    return elementwise(function, argument) if isinstance(argument, Terms) else function(np.asarray(argument, float))


def power(base: Array, exponent: Array) -> Array:
    exponents = [] if isinstance(exponent, Terms) else np.unique(exponent).tolist()
    if len(exponents) == 1 and exponents[0] in range(1, _MAX_EXPANDED_POWER + 1):
        return reduce(mul, [base] * int(exponents[0]) + [np.ones(np.shape(exponent))])
    return elementwise(np.power, base, exponent)


def where(condition: Array, yes: Array, no: Array) -> Terms:
    on, off, if_on, if_off = symbolic(condition, applied(np.logical_not, condition), yes, no)
    return on * if_on + off * if_off


def cross_entropy(logits: Array, value: Array) -> Array:
    return applied(partial(np.logaddexp, 0), logits) - logits * value


def reduced(function: Callable[..., Array], terms: Terms, axes: Sequence[int]) -> Terms:
    """`function(array, axis=0)` over the given axes."""
    positions = np.moveaxis(terms.positions, axes, range(len(axes)))
    slices = positions.reshape(-1, *positions.shape[len(axes) :])
    return elementwise(lambda *parts: function(np.stack(parts), axis=0), *map(terms.take, slices))


def contracted(left: Array, right: Array, summed: Sequence[Sequence[int]], batch: Sequence[Sequence[int]]) -> Terms:
    """A general matrix product. The result's axes are the batch's, then the left's others, then the right's."""
    sides = symbolic(left, right)
    free = [[a for a in range(len(side.shape)) if a not in (*summed[j], *batch[j])] for j, side in enumerate(sides)]
    first, second = (side.positions.transpose(*batch[j], *free[j], *summed[j]) for j, side in enumerate(sides))
    after = len(batch[0]) + len(free[0])
    first = np.expand_dims(first, tuple(range(after, after + len(free[1]))))
    second = np.expand_dims(second, tuple(range(len(batch[0]), after)))
    return (sides[0].take(first) * sides[1].take(second)).sum(range(-len(summed[0]), 0))


def moved(move: Callable[..., Array], *arrays: Array) -> tuple[Terms, Array]:
    """For an operation that only rearranges: all entries of `arrays` in a row, and what it makes of their numbers."""
    parts = symbolic(*arrays)
    starts = np.cumsum([0, *(part.size for part in parts)])
    numbers = [(part.positions + start).astype(float) for part, start in zip(parts, starts, strict=False)]
    return Terms.joined(parts), move(*numbers)


def indexed(source: Array, origin: Array, offsets: Sequence[Array]) -> Terms:
    """The entries of `source` at the flat positions `origin` + Σ `offsets`."""
    source, *parts = symbolic(source, np.asarray(origin), *offsets)
    return pick(source, reduce(add, parts))


def rearranged(value: Array, arrange: Callable[[Array], Array]) -> Array:
    return value.take(arrange(value.positions)) if isinstance(value, Terms) else arrange(np.asarray(value))


def scaled(value: Array, scale: float) -> Array:
    return value * scale if scale != 1 else value


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{
        name: getattr(np, name) for name in ("abs", "ceil", "cos", "exp", "expm1", "floor", "log", "log1p", "logaddexp")
    },
    **{name: getattr(np, name) for name in ("maximum", "minimum", "reciprocal", "sign", "sin", "sqrt", "tanh")},
    "digamma": special.digamma,
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
    "sigmoid": special.expit,
    "rsqrt": lambda x: x**-0.5,
    "is_finite": np.isfinite,
    "isnan": np.isnan,
    "not": np.logical_not,
    "or": np.logical_or,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# By the names that JAX and PyTorch share. Each framework maps its other names onto these.
RULES: dict[str, Rule] = {
    **{name: partial(elementwise, function) for name, function in _ELEMENTWISE.items()},
    "add": add,
    "sub": sub,
    "mul": mul,
    "and": mul,
    "neg": neg,
    "div": lambda left, right: left * applied(np.reciprocal, right),
    "pow": power,
    "square": lambda value: value * value,
    "xlogy": lambda left, right: left * applied(np.log, right),
    "xlog1py": lambda left, right: left * applied(np.log1p, right),
}
