"""A Pyro program, run by PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from zipfact.inference.elementwise.from_torch import InTensors, Reader
from zipfact.inference.elementwise.programs import Program, Run, SiteReached, Values, converted, declared, placeholder
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array


@contextmanager
def _in_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _scope() -> Iterator[None]:
    store, generator = pyro.get_param_store().scope(), torch.random.fork_rng(devices=[])
    with _in_float64(), torch.no_grad(), pyro.validation_enabled(False), store, generator:
        yield


class _Substitute(Messenger):  # type: ignore[misc]
    def __init__(self, value_of: Callable[[dict[str, Any]], Array]) -> None:
        super().__init__()
        self.value_of = value_of

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        if _is_random(site) and (value := self.value_of(site)) is not None:
            site["value"] = value


def _is_random(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site_is_subsample(site) and not site["infer"].get("_deterministic")


class PyroProgram(Program):
    framework = "pyro"
    _mode: Callable[[], Any] = nullcontext

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return dict(converted(self.data, torch.from_numpy, self.keeps_numpy))

    def __call__(self) -> None:
        with _in_float64():
            self.function(**self._arguments)

    def _trace(self, value_of: Callable[[dict[str, Any]], Array]) -> dict[str, Any]:
        nodes = poutine.trace(_Substitute(value_of)(self.__call__)).get_trace().nodes
        return {name: site for name, site in nodes.items() if site["type"] == "sample" and not site_is_subsample(site)}

    def reach_a_site(self) -> None:
        def stop(site: dict[str, Any]) -> None:
            raise SiteReached

        with _scope():
            self._trace(stop)

    def survey(self) -> None:
        def note(site: dict[str, Any]) -> Array:
            name, distribution, observed = site["name"], site["fn"], site["is_observed"]
            shape = site["value"].shape if observed else distribution.batch_shape + distribution.event_shape
            self.sites[name] = found = declared(shape, None if observed else distribution.support, observed)
            if observed:
                self._dtypes[name] = site["value"].dtype
                if not isinstance(distribution, Unit):
                    self.observations[name] = site["value"].numpy()
                return None
            self._dtypes[name] = distribution.sample().dtype if found.support == "finite" else torch.float64
            return self._tensor(name, placeholder(found))

        self.sites, self.observations = {}, {}
        self._dtypes: dict[str, Any] = {}
        with _scope(), Reader({}) as reader:
            self._trace(note)
        if reader.widened:
            self._mode = partial(Reader, {})

    def _tensor(self, name: str, value: Array) -> Array:
        return torch.tensor(np.array(value, dtype=float)).to(self._dtypes[name])

    def _evaluate(self, tensors: Values) -> Run:
        trace = self._trace(lambda site: tensors.get(site["name"]))
        densities = {name: _log_density(site) for name, site in trace.items() if _is_random(site)}
        return Run(densities, {name: site["value"] for name, site in trace.items() if not _is_random(site)})

    def run(self, values: Values) -> Run:
        with _scope(), self._mode():
            run = self._evaluate({name: self._tensor(name, value) for name, value in values.items()})
        return Run(*({name: np.asarray(value) for name, value in part.items()} for part in run))

    def read(self, symbols: Mapping[str, Terms], example: Values) -> dict[str, Array]:
        tensors = {name: self._tensor(name, example[name]) for name in self.latent}
        reader = Reader({id(tensor): (tensor, symbols[name]) for name, tensor in tensors.items()})
        with _scope(), InTensors(reader), reader:
            densities = self._evaluate(tensors).log_densities
        return {name: reader.value_of(density) for name, density in densities.items()}

    def simulate(self, n_draws: int, seed: int) -> dict[str, Array]:
        def draw(site: dict[str, Any]) -> Array:
            if site["name"] not in self.observations:
                return None
            shape = self.sites[site["name"]].shape
            return site["fn"].expand(shape[: len(shape) - site["fn"].event_dim]).sample()

        with _scope():
            torch.default_generator.manual_seed(seed)
            traces = (self._trace(draw) for _ in range(n_draws))
            draws = [{name: np.asarray(site["value"]) for name, site in trace.items()} for trace in traces]
        return {name: np.stack([one[name] for one in draws]) for name in draws[0]}


def _log_density(site: dict[str, Any]) -> Array:
    distribution, scale, mask = site["fn"], site["scale"], site["mask"]
    while isinstance(distribution, torch.distributions.Independent) and mask is None and not torch.is_tensor(scale):
        distribution = distribution.base_dist
    return pyro.distributions.util.scale_and_mask(distribution.log_prob(site["value"]), scale, mask)


PROGRAM = PyroProgram
