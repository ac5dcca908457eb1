"""Terms from a PyTorch computation, by following each operation as it is dispatched."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import special
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from zipfact.inference.elementwise import operations
from zipfact.inference.elementwise.atoms import Unreadable
from zipfact.inference.elementwise.functions import elementwise, whole
from zipfact.inference.elementwise.operations import RULES, rearranged, scaled
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array


class Reader(TorchDispatchMode):  # type: ignore[misc]
    """Runs each operation, and repeats it on terms if an argument depends on a site. It also widens float32."""

    def __init__(self, followed: dict[int, tuple[Array, Terms]]) -> None:
        super().__init__()
        self.followed = followed  # by id. Holding the tensor keeps its id from being used again.
        self.widened = False

    def _widen(self, value: Any) -> Any:
        if not torch.is_tensor(value) or value.dtype != torch.float32:
            return value
        self.widened = True
        return value.double()

    def value_of(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return self.followed[id(value)][1] if id(value) in self.followed else value.detach().numpy().copy()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options = operation.overloadpacket.__name__, options or {}
        is_symbolic = any(id(leaf) in self.followed for leaf in tree_leaves((arguments, options)))
        in_place = name.endswith("_") and not name.endswith("__")
        if not in_place:
            arguments = tree_map(self._widen, arguments)
        if not is_symbolic or name in _SHAPE_ONLY:
            return operation(*arguments, **options)
        call = _Call(
            operation, tree_map(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf, arguments), options
        )
        inputs = tree_map(self.value_of, arguments)
        result = operation(*arguments, **options)
        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        if not all(map(torch.is_tensor, outputs)):
            raise Unreadable("it turns the value of a site into a Python one")
        found = _apply(name.strip("_").removeprefix("special_"), call, inputs, outputs)
        for tensor, terms in zip(outputs, found if isinstance(found, list) else [found], strict=False):
            self.followed.pop(id(tensor), None)
            if isinstance(operations.settled(terms), Terms):
                fitted = terms.reshape(tensor.shape) if terms.size == tensor.numel() else terms
                self.followed[id(tensor)] = tensor, fitted.broadcast_to(tuple(tensor.shape))
        return result


class InTensors(TorchFunctionMode):  # type: ignore[misc]
    """Rewrites the calls in which PyTorch itself would turn a site's value into a Python number."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def is_lone(index: Any) -> bool:
            return id(index) in self.reader.followed and index.dim() == 0

        if function is torch.nn.functional.one_hot and id(arguments[0]) in self.reader.followed:
            classes = (*arguments[1:], (options or {}).get("num_classes", -1))[0]
            if classes > 0:
                return (arguments[0].unsqueeze(-1) == torch.arange(classes)).long()
        if function is torch.Tensor.__getitem__:
            array, index = arguments[0], arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            if any(map(is_lone, index)):
                shape = array[tuple(0 if is_lone(one) else one for one in index)].shape
                return array[tuple(one[None] if is_lone(one) else one for one in index)].reshape(shape)
        return function(*arguments, **(options or {}))


class _Call:
    """An operation with the tensors that it was called with, to be run again on other values."""

    def __init__(self, operation: Any, arguments: Any, options: dict[str, Any]) -> None:
        self.operation, self.arguments, self.options = operation, arguments, options

    def named(self, name: str, default: Any = None) -> Any:
        names = [argument.name for argument in self.operation._schema.arguments]
        value = {**dict(zip(names, self.arguments, strict=False)), **self.options}.get(name)
        return default if value is None else value

    def with_values(self, values: Mapping[int, Array], dtype: Any = None) -> list[Array]:
        """The outputs, with these of the arguments' leaves replaced."""
        places = iter(range(len(tree_leaves(self.arguments))))

        def leaf(old: Any) -> Any:
            if (place := next(places)) in values:
                return torch.tensor(np.array(values[place])).to(dtype or old.dtype)
            return old.clone() if torch.is_tensor(old) else old

        return [
            output.numpy() for output in tree_leaves(self.operation(*tree_map(leaf, self.arguments), **self.options))
        ]


_SHAPE_ONLY = {f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")}
_SHAPE_ONLY |= {f"new_{kind}" for kind in ("zeros", "ones", "full", "empty")}
_SYNONYMS = {"true_divide": "div", "clamp_min": "maximum", "clamp_max": "minimum"}
_SYNONYMS |= {f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("and", "or", "not")}
_RESHAPES = {"view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "detach", "alias", "lift_fresh"}
_MOVES = {"expand", "permute", "transpose", "t", "slice", "select", "unbind", "split", "split_with_sizes", "flip"}
_MOVES |= {"diagonal", "repeat", "roll", "index", "index_select", "gather"}
_REDUCTIONS = {"amax": np.max, "amin": np.min, "prod": np.prod, "logsumexp": special.logsumexp}
_REDUCTIONS |= {"all": np.all, "any": np.any}
_PRODUCTS: dict[str, Any] = {"dot": ([[0], [0]], [[], []]), "bmm": ([[2], [1]], [[0], [0]])}
_PRODUCTS |= dict.fromkeys(("mm", "mv"), ([[1], [0]], [[], []]))
_OWN_RULES: dict[str, Callable[..., Any]] = {
    "where": operations.where,
    "masked_fill": lambda value, mask, fill: operations.where(mask, fill, value),
    "copy": lambda old, new, *_: operations.symbolic(old, new)[1],
    "clamp": lambda value, low=None, high=None: elementwise(
        np.clip, value, -np.inf if low is None else low, np.inf if high is None else high
    ),
    "log_sigmoid_forward": partial(elementwise, special.log_expit),
    "softplus": lambda value, beta=1, *_: elementwise(lambda x: np.logaddexp(0, beta * x) / beta, value),
    "isinf": partial(elementwise, np.isinf),
}


def _apply(name: str, call: _Call, inputs: Any, outputs: list[Array]) -> Any:
    first, name = inputs[0], _SYNONYMS.get(name, name)
    later_symbolic = any(isinstance(leaf, Terms) for leaf in tree_leaves(inputs[1:]))
    if name in _RESHAPES:
        return first
    if name == "to_copy":
        if outputs[0].is_floating_point() or (
            outputs[0].dtype != torch.bool and not call.arguments[0].is_floating_point()
        ):
            return first
        return elementwise((lambda value: value != 0) if outputs[0].dtype == torch.bool else np.trunc, first)
    if name in ("add", "sub"):
        return RULES[name](first, scaled(inputs[1], call.named("alpha", 1)))
    if name == "rsub":
        return RULES["sub"](inputs[1], scaled(first, call.named("alpha", 1)))
    if name in RULES and not any(call.options.values()):
        return RULES[name](*inputs)
    if name in _OWN_RULES:
        return _OWN_RULES[name](*inputs)
    if name == "binary_cross_entropy_with_logits" and inputs[2:] == (None, None, 0):
        return operations.cross_entropy(*inputs[:2])
    if name in _PRODUCTS:
        return operations.contracted(first, inputs[1], *_PRODUCTS[name])
    if name in ("sum", "mean", "log_softmax", "softmax", *_REDUCTIONS):
        return _reduce(name, first, np.atleast_1d(call.named("dim", [])).tolist() or list(range(len(first.shape))))
    if name in ("cat", "stack") or (name in _MOVES and not later_symbolic):
        entries = first if name in ("cat", "stack") else [first]
        source, moved = operations.moved(
            lambda *parts: call.with_values(dict(enumerate(parts)), torch.float64), *entries
        )
        return [source.take(numbers.astype(int)) for numbers in moved]
    if name in ("index", "index_select", "gather"):
        return _index(name, call, inputs, len(outputs[0].shape))
    places = [place for place, leaf in enumerate(tree_leaves(inputs)) if isinstance(leaf, Terms)]

    def function(output: int, *values: Array) -> Array:
        return call.with_values(dict(zip(places, values, strict=True)))[output]

    arguments = [tree_leaves(inputs)[place] for place in places]
    return [whole(partial(function, at), arguments, tuple(output.shape)) for at, output in enumerate(outputs)]


def _reduce(name: str, terms: Terms, axes: list[int]) -> Terms:
    if not terms.shape:
        terms, axes = terms.reshape([1]), [0]
    if name in ("sum", "mean"):
        total = terms.sum(axes)
        return scaled(total, total.size / terms.size if name == "mean" else 1)  # type: ignore[no-any-return]
    if name in _REDUCTIONS:
        return operations.reduced(_REDUCTIONS[name], terms, axes)
    normaliser = operations.reduced(special.logsumexp, terms, axes)
    logs = terms - rearranged(normaliser, lambda array: np.expand_dims(array, axes[0]))
    return logs if name == "log_softmax" else elementwise(np.exp, logs)


def _index(name: str, call: _Call, inputs: Any, n_axes: int) -> Terms:
    """Indexing by a discrete site: the positions at index 0, plus each index times its axis's stride."""
    shape = tuple(call.arguments[0].shape)
    by_axis = dict(enumerate(inputs[1])) if name == "index" else {inputs[1] % len(shape): inputs[2]}
    axes = [axis for axis, index in by_axis.items() if index is not None]
    leaves = tree_leaves(inputs)
    zeros = {place: np.zeros(leaf.shape) for place, leaf in enumerate(leaves) if place and isinstance(leaf, Terms)}
    if any(tree_leaves(call.arguments)[place].dtype == torch.bool for place in zeros):
        raise Unreadable("it selects entries by a mask that depends on a site")
    numbered = _Call(call.operation, (call.arguments[0].double(), *call.arguments[1:]), call.options)
    (origin,) = numbered.with_values({0: np.arange(math.prod(shape)).reshape(shape), **zeros})
    # The indices' axes take the place of those that they index; if those are apart, they come first.
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    trailing = 0 if name == "gather" else n_axes - before - max(len(by_axis[a].shape) for a in axes)
    offsets = [
        index.reshape(index.shape + (1,) * trailing) * math.prod(shape[axis + 1 :])
        for axis, index in by_axis.items()
        if isinstance(index, Terms)
    ]
    return operations.indexed(inputs[0], origin, offsets)
