"""Sweeps and objectives as compiled JAX programs, with the pairs and the state kept on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp

from zipfact.errors import InputError
from zipfact.inference.drivers.ascent import CoordinateAscent
from zipfact.inference.drivers.steps import assigning, climbing
from zipfact.inference.kernels.jax_kernels import DevicePairs
from zipfact.inference.kernels.pairs import Shard
from zipfact.inference.posterior.families import Factor, Point
from zipfact.inference.protocol import State, Updates
from zipfact.models.core.namespace import Array

Parameters = dict[str, list[Array]]


def first_gpu() -> Any:
    try:
        return jax.devices("gpu")[0]
    except RuntimeError:
        raise InputError(
            'JAX finds no GPU. If this machine has one, install JAX for it, as with pip install "jax[cuda13]"; '
            "otherwise use the device cpu."
        ) from None


@contextmanager
def on_gpu() -> Iterator[None]:
    # By default a GPU rounds the operands of a float32 product to 10 bits, which would let the ELBO fall.
    with jax.default_device(first_gpu()), jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


class DeviceAscent(CoordinateAscent):
    """It compiles once, however many starts it is given. Blocks that are Points are fixed inputs: constants."""

    def __init__(self, updates: Updates[Any], shards: Sequence[Shard]) -> None:
        super().__init__(updates, shards)
        self._pairs = [(DevicePairs.of(shard.by_user), DevicePairs.of(shard.by_item)) for shard in shards]
        self._sweep = jax.jit(lambda *given: self._swept(*self._read(*given)))
        self._objective = jax.jit(lambda *given: updates.objective(*self._read(*given)))

    def sweeps(self, start: State) -> Iterator[State]:
        self._fixed = {site: block for site, block in start.sites().items() if isinstance(block, Point)}
        self._families = {site: type(block) for site, block in start.sites().items() if site not in self._fixed}
        # In the shapes that a sweep gives back.
        parameters = jax.jit(self._whole)(self._parameters(start))
        while True:
            parameters = self._sweep(self._pairs, parameters)
            yield self._state(parameters)

    def objective(self, state: State) -> float:
        return float(self._objective(self._pairs, self._parameters(state)))

    def _swept(self, shards: Sequence[Shard], state: State) -> Parameters:
        return self._whole(self._parameters(self.updates.sweep(shards, state, climbing(self.updates, state))))

    def _parameters(self, state: State) -> Parameters:
        blocks = state.sites()
        return {
            site: [getattr(blocks[site], one.name) for one in fields(kind)] for site, kind in self._families.items()
        }

    def _whole(self, parameters: Parameters) -> Parameters:
        cast = self.updates.kernels.cast
        return {site: list(map(cast, jnp.broadcast_arrays(*values))) for site, values in parameters.items()}

    def _state(self, parameters: Parameters) -> State:
        blocks: dict[str, Factor] = {site: self._families[site](*values) for site, values in parameters.items()}
        return State.of(blocks | self._fixed)

    def _read(self, pairs: Any, parameters: Parameters) -> tuple[list[Shard], State]:
        shards = [replace(shard, by_user=one[0], by_item=one[1]) for shard, one in zip(self.shards, pairs, strict=True)]
        return shards, self._state(parameters).map(assigning(self.updates.kernels))
