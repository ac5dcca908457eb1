"""A Pyro program under the tracer: its latents are tensors with no entries, whose operations are passed on to JAX."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyro
import torch
from jax.scipy import special
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.utils._pytree import tree_flatten, tree_map

from zipfact.inference.compiler.densities import Law, logaddexp
from zipfact.inference.compiler.terms import UnreadableError
from zipfact.inference.compiler.tracing import Run, Statement
from zipfact.inference.elementwise.in_pyro import in_float64, is_random
from zipfact.inference.elementwise.statements import Site
from zipfact.models.core.namespace import Array

_DTYPES = {"f": torch.float64, "i": torch.int64, "u": torch.int64, "b": torch.bool}
_NEEDS_VALUES = "needs the value of a latent or a sparse table in Python or NumPy, as `if` and .item() do"
_IN_PLACE = {"__iadd__": torch.add, "__isub__": torch.sub, "__imul__": torch.mul, "__itruediv__": torch.div}
_IN_PLACE |= {"add_": torch.add, "sub_": torch.sub, "mul_": torch.mul, "div_": torch.div}


def _dtype(kind: Any) -> Any:
    return bool if kind == torch.bool else float if kind.is_floating_point else int


def to_jax(value: Any) -> Array:
    if isinstance(value, Abstract):
        return value.array
    if not torch.is_tensor(value):
        return jnp.asarray(value)
    # An expanded tensor is taken at the size that it really has.
    whole = value.detach().cpu()
    own = whole[tuple(slice(None) if stride else slice(1) for stride in whole.stride())]
    return jnp.broadcast_to(own.numpy().astype(_dtype(value.dtype)), tuple(whole.shape))


def _over(dim: Any) -> Any:
    return None if dim in (None, [], ()) else tuple(np.atleast_1d(dim).tolist())


def _along(array: Array, dim: int, which: Any) -> Array:
    return array[(slice(None),) * (dim % array.ndim) + (which,)]


def _expand(array: Array, shape: Any, implicit: bool = False) -> Array:
    return jnp.broadcast_to(array, [array.shape[at - len(shape)] if n < 0 else n for at, n in enumerate(shape)])


def _log_sum_exp(array: Array, dim: Any, keepdim: bool = False) -> Array:
    return jnp.log(jnp.exp(array).sum(_over(dim), keepdims=keepdim))


def _squeeze(array: Array, dim: Any = None) -> Array:
    return array.squeeze(
        dim if dim is None else tuple(one for one in _over(dim) if array.ndim and array.shape[one] == 1)
    )


_SAME = (
    "exp expm1 log log1p sqrt square abs sign floor ceil sin cos tanh reciprocal maximum minimum matmul dot where "
    "isnan isfinite logical_and logical_or logical_not bitwise_and bitwise_or bitwise_not stack remainder"
)
_RENAMED = {"mul": "multiply", "neg": "negative", "pow": "power", "eq": "equal", "ne": "not_equal", "lt": "less"}
_RENAMED |= {"le": "less_equal", "gt": "greater", "ge": "greater_equal", "permute": "transpose", "t": "transpose"}
_RENAMED |= {
    "transpose": "swapaxes",
    "unsqueeze": "expand_dims",
    "cat": "concatenate",
    "repeat": "tile",
    "flip": "flip",
}
_RENAMED |= dict.fromkeys(("view", "_unsafe_view", "reshape"), "reshape") | dict.fromkeys(("mm", "bmm", "mv"), "matmul")
# ATen's operations. What they return is cast to the type that PyTorch would give.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME.split()},
    **{name: getattr(jnp, other) for name, other in _RENAMED.items()},
    **dict.fromkeys(("clone", "detach", "alias", "_to_copy", "lift_fresh", "contiguous"), lambda array, **_: array),
    **{"sigmoid": jax.nn.sigmoid, "lgamma": special.gammaln, "xlogy": lambda x, y: x * jnp.log(y), "erf": special.erf},
    **{
        "logaddexp": logaddexp,
        "rsqrt": jax.lax.rsqrt,
        "expand": _expand,
        "squeeze": _squeeze,
        "logsumexp": _log_sum_exp,
    },
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "div": lambda x, y, rounding_mode=None: x // y if rounding_mode else x / y,
    "addmm": lambda bias, x, y, beta=1, alpha=1: beta * bias + alpha * x @ y,
    "softplus": lambda x, beta=1, threshold=20: logaddexp(0.0, beta * x) / beta,
    "sum": lambda x, dim=None, keepdim=False, dtype=None: (x * 1).sum(_over(dim), keepdims=keepdim),
    "mean": lambda x, dim=None, keepdim=False, dtype=None: x.mean(_over(dim), keepdims=keepdim),
    "_softmax": lambda x, dim, _: jnp.exp(x - _log_sum_exp(x, dim, True)),
    "_log_softmax": lambda x, dim, _: x - _log_sum_exp(x, dim, True),
    "select": _along,
    "index_select": _along,
    "slice": lambda x, dim=0, start=None, end=None, step=1: _along(x, dim, slice(start, end, step)),
    "index": lambda x, places: x[tuple(slice(None) if one is None else one for one in places)],
    "gather": lambda x, dim, places, sparse_grad=False: jnp.take_along_axis(x, places, dim, mode="promise_in_bounds"),
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "zeros_like": lambda x, **_: jnp.zeros(x.shape),
    "ones_like": lambda x, **_: jnp.ones(x.shape),
    "full_like": lambda x, value, **_: jnp.full(x.shape, value),
    "new_zeros": lambda x, shape, **_: jnp.zeros(shape),
    "new_ones": lambda x, shape, **_: jnp.ones(shape),
}
# PyTorch would take these apart into reshapes, or ask for an index's value.
_WHOLE = {"matmul": jnp.matmul, "__matmul__": jnp.matmul, "__rmatmul__": lambda x, y: y @ x}
_WHOLE |= {"__getitem__": lambda array, key: array[key]}
_WHOLE |= {"einsum": lambda equation, *arrays: jnp.einsum(equation, *jax.tree.leaves(arrays))}
_run: ContextVar[Run] = ContextVar("run")


def _as_jax(arguments: Any) -> Any:
    return tree_map(lambda one: to_jax(one) if torch.is_tensor(one) else one, arguments)


class Abstract(torch.Tensor):  # type: ignore[misc]
    array: Array

    def __new__(cls, array: Array) -> "Abstract":
        made: Abstract = torch.Tensor._make_wrapper_subclass(cls, array.shape, dtype=_DTYPES[array.dtype.kind])
        made.array = array
        return made

    def __repr__(self) -> str:
        return f"Abstract{tuple(self.shape)}"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _WHOLE:
            return Abstract(_WHOLE[name](*_as_jax(args)))
        if name in ("numpy", "tolist", "__array__", "__setitem__"):
            raise UnreadableError("assigns to part of a tensor" if name == "__setitem__" else _NEEDS_VALUES)
        with torch._C.DisableTorchFunctionSubclass():
            if name not in _IN_PLACE:
                return function(*args, **(kwargs or {}))
            result = _IN_PLACE[name](*args, **(kwargs or {}))
            if isinstance(args[0], Abstract) and not args[0]._is_view():
                args[0].array = result.array
                return args[0]
            # `total += x` takes the new tensor for the old. Any other name for the old one must not pass for known.
            if isinstance(args[0], Abstract) or not args[0].is_floating_point():
                raise UnreadableError("changes part of a tensor in place")
            args[0].fill_(np.nan)
            return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "nonzero"):
            raise UnreadableError(_NEEDS_VALUES)
        if name == "_linalg_check_errors":
            return None
        if name.endswith("_"):
            raise UnreadableError(f"changes a tensor in place by {name}")

        def hollow(one: Any) -> Any:
            return torch.empty(one.shape, dtype=one.dtype, device="meta") if torch.is_tensor(one) else one

        likes = function(
            *tree_map(hollow, args), **{key: hollow(one) for key, one in kwargs.items() if key != "device"}
        )
        flat, structure = tree_flatten(likes)
        if name in _OPERATIONS:
            results = jax.tree.leaves(_OPERATIONS[name](*_as_jax(args), **_as_jax(kwargs)))
        else:
            why = f"applies {name} to a latent or a sparse table"
            results = [_run.get().leaf("unknown", why, like.shape, _dtype(like.dtype)) for like in flat]
        return structure.unflatten(
            [Abstract(one.astype(_dtype(like.dtype))) for one, like in zip(results, flat, strict=True)]
        )


class _Handler(Messenger):  # type: ignore[misc]
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.sites = run, list[Site]()

    def _pyro_sample(self, site: Site) -> None:
        name, distribution = site["name"], site["fn"]
        if site_is_subsample(site) and (distribution.subsample_size or distribution.size) < distribution.size:
            raise UnreadableError(f"has a subsample_size in the plate {name!r} (take that out: svi draws its own)")
        if not is_random(site):
            return
        self.sites.append(site)
        if not site["is_observed"]:
            if site["value"] is not None or site["args"] or site["kwargs"]:
                raise UnreadableError(f"gives the latent site {name!r} a value or a sample_shape")
            value = self.run.site(name, distribution, tuple(distribution.shape()))
            is_number = self.run.law(distribution).base.kind != "Categorical"
            site["value"] = Abstract(value.astype(float) if is_number else value)

    def _pyro_param(self, site: Site) -> None:
        raise UnreadableError(f"has the param {site['name']!r} (give it a prior or a fixed value)")


class PyroRun(Run):
    framework = "pyro"
    forms = ("tensors", "numpy")

    def law(self, distribution: Any) -> Law:
        return Law(distribution, to_jax, Abstract)

    def to_jax(self, value: Any) -> Array:
        return to_jax(value)

    def statements(self) -> dict[str, Statement]:
        def of(site: Site) -> Statement:
            weight = to_jax(site["scale"]) * to_jax(True if site["mask"] is None else site["mask"])
            return self.statement(site["name"], site["fn"], site["value"], site["is_observed"], weight)

        token, handler = _run.set(self), _Handler(self)
        try:
            with in_float64(), torch.no_grad(), pyro.validation_enabled(False), torch.random.fork_rng(devices=[]):
                generator = torch.get_rng_state()
                with handler:
                    self.function(**self.arguments(torch.from_numpy, Abstract))
                if not torch.equal(generator, torch.get_rng_state()):
                    raise UnreadableError("draws random numbers of its own")
                return {site["name"]: of(site) for site in handler.sites}
        finally:
            _run.reset(token)


RUN = PyroRun
