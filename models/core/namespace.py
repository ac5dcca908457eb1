"""The small vocabulary that programs are written in, bound to NumPyro or to Pyro."""

from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import Any

import numpy as np

from zipfact.errors import InputError, require_choice

Array = Any  # of NumPy, JAX or PyTorch


class Namespace(ABC):
    """What a program may use. `dist` holds the framework's distributions and `xp` its array functions.

    Pass numbers through `array`, and name a distribution's arguments where the frameworks order them differently.
    """

    dist: Any
    xp: Any
    _primitives: Any

    def sample(self, name: str, distribution: Any, shape: tuple[int, ...] = ()) -> Array:
        """Declare a site of independent entries. `shape` leaves out the distribution's own event axes."""
        return self._primitives.sample(name, distribution.expand(shape).to_event(len(shape)))

    def gamma(self, name: str, shape: Array, rate: Array, size: tuple[int, ...] = ()) -> Array:
        return self.sample(name, self.dist.Gamma(self.array(shape), self.array(rate)), size)

    def beta(self, name: str, yes: float, no: float, size: tuple[int, ...] = ()) -> Array:
        return self.sample(name, self.dist.Beta(self.array(yes), self.array(no)), size)

    def normal(self, name: str, mean: Array, sd: Array, size: tuple[int, ...] = ()) -> Array:
        return self.sample(name, self.dist.Normal(self.array(mean), self.array(sd)), size)

    def sigmoid(self, logits: Array) -> Array:
        return self.xp.exp(self.log_sigmoid(logits))

    def log_sigmoid(self, logits: Array) -> Array:
        return -self.xp.logaddexp(self.array(0.0), -logits)

    def factor(self, name: str, log_density: Array) -> None:
        self._primitives.factor(name, log_density)

    def deterministic(self, name: str, value: Array) -> Array:
        return self._primitives.deterministic(name, value)

    @abstractmethod
    def array(self, value: Any) -> Array:
        """Numbers as floats of the framework."""

    @abstractmethod
    def log_gamma(self, values: Array) -> Array: ...

    @abstractmethod
    def take(self, array: Array, positions: Any) -> Array:
        """Rows of an array at NumPy positions."""

    @abstractmethod
    def sum_groups(self, values: Array, group: Any, n_groups: int) -> Array:
        """The rows of `values`, shape (n, ...), summed by their NumPy codes. Shape (n_groups, ...)."""


class _NumPyro(Namespace):
    def __init__(self) -> None:
        import jax.numpy
        import numpyro

        self.dist, self.xp, self._primitives = numpyro.distributions, jax.numpy, numpyro

    def array(self, value: Any) -> Array:
        return self.xp.asarray(value, dtype=float)

    def log_gamma(self, values: Array) -> Array:
        from jax.scipy.special import gammaln

        return gammaln(values)

    def take(self, array: Array, positions: Any) -> Array:
        return array[positions]

    def sum_groups(self, values: Array, group: Any, n_groups: int) -> Array:
        return self.xp.zeros((n_groups, *values.shape[1:]), values.dtype).at[group].add(values)


class _Pyro(Namespace):
    def __init__(self) -> None:
        require_pyro()
        import pyro
        import torch

        self.dist, self.xp, self._primitives = pyro.distributions, torch, pyro

    def array(self, value: Any) -> Array:
        # Left alone, torch would round Python's floats to float32.
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            value = value.copy()
        return self.xp.as_tensor(value, dtype=self.xp.float64)

    def log_gamma(self, values: Array) -> Array:
        return self.xp.lgamma(values)

    def take(self, array: Array, positions: Any) -> Array:
        return array.index_select(0, self.xp.from_numpy(np.asarray(positions, dtype=np.int64)))

    def sum_groups(self, values: Array, group: Any, n_groups: int) -> Array:
        places = self.xp.from_numpy(np.array(group, dtype=np.int64))
        return values.new_zeros((n_groups, *values.shape[1:])).index_add(0, places, values)


def has_pyro() -> bool:
    return find_spec("pyro") is not None


def require_pyro() -> None:
    if not has_pyro():
        raise InputError(
            'Pyro is not installed. Add the pyro extra with pip install ".[pyro]" in the zipfact folder, or with '
            "pip install pyro-ppl anywhere; or use a method of NumPyro."
        )


def bind(framework: str) -> Namespace:
    require_choice("framework", framework, ("numpyro", "pyro"))
    return _NumPyro() if framework == "numpyro" else _Pyro()
