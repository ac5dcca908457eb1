"""A Pyro program, run by PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.utils._pytree import tree_map

from zipfact.errors import InputError
from zipfact.inference.elementwise.from_torch import InTensors, Reader
from zipfact.inference.elementwise.programs import Program, Run, Values, converted
from zipfact.inference.elementwise.statements import Conditions, Site, conditions_of, placeholder, unwrapped
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array


@contextmanager
def in_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Handler(Messenger):  # type: ignore[misc]
    """Gives the sample statements their values, and notes the other statements."""

    def __init__(self, program: Program, value_of: Callable[[Site], Array]) -> None:
        super().__init__()
        self.program, self.value_of = program, value_of

    def _pyro_sample(self, site: Site) -> None:
        if is_random(site) and (value := self.value_of(site)) is not None:
            site["value"] = value
        elif site_is_subsample(site) and site["value"] is None:
            plate = site["fn"]
            if (plate.subsample_size or plate.size) < plate.size:
                self.program.note_subsample(site["name"])
                site["value"] = torch.arange(plate.subsample_size)

    def _pyro_param(self, site: Site) -> None:
        if site["value"] is None:
            self.program.parameters.add(site["name"])


def is_random(site: Site) -> bool:
    """Pyro records a plate's indices, a deterministic value and a reparameterised site as sample statements too."""
    return not site_is_subsample(site) and not (site["is_observed"] and _is_masked_delta(site["fn"]))


def _is_masked_delta(distribution: Any) -> bool:
    *wrappers, base = unwrapped(distribution)
    return isinstance(base, Delta) and any(getattr(wrapper, "_mask", None) is False for wrapper in wrappers)


class PyroProgram(Program):
    framework = "pyro"
    _mode: Callable[[], Any] = nullcontext

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return dict(converted(self.data, torch.from_numpy, self.keeps_numpy))

    @cached_property
    def _store(self) -> dict[str, Any]:
        """The user's parameter store, to which the program's own starting values are added in this copy alone."""
        return dict(pyro.get_param_store().get_state())

    @contextmanager
    def _scope(self) -> Iterator[None]:
        store, generator = pyro.get_param_store().scope(self._store), torch.random.fork_rng(devices=[])
        with in_float64(), torch.no_grad(), pyro.validation_enabled(False), store, generator:
            yield

    def __call__(self) -> None:
        # A fit has an empty store of its own. A module's parameters are in the module.
        for name in self.parameters & self._store["params"].keys() - set(pyro.get_param_store()):
            value, constraint = self._store["params"][name], self._store["constraints"][name]
            if not isinstance(value, torch.nn.Parameter):
                start = torch.distributions.transform_to(constraint)(value.detach().double().clone())
                pyro.get_param_store().setdefault(name, start, constraint)
        tracer = poutine.trace()
        with in_float64(), tracer if self._bounded else nullcontext():
            self.function(**self._arguments)
            for name in self._bounded:
                inside = conditions_of(tracer.trace.nodes[name], torch.as_tensor).inside
                pyro.factor(f"{name} support", torch.where(inside, 0.0, -np.inf))

    def _trace(self, value_of: Callable[[Site], Array]) -> dict[str, Site]:
        nodes = poutine.trace(_Handler(self, value_of)(self.__call__)).get_trace().nodes
        return {name: site for name, site in nodes.items() if site["type"] == "sample" and not site_is_subsample(site)}

    def survey(self) -> None:
        def note(site: Site) -> Array:
            name, distribution, observed = site["name"], site["fn"], site["is_observed"]
            shape = site["value"].shape if observed else distribution.batch_shape + distribution.event_shape
            if not observed and (site["args"] or site["kwargs"]):
                raise InputError(f"A sample_shape is not supported. Give {name!r} its shape by a plate or by expand.")
            found = self._note(site, shape)
            if observed:
                self._dtypes[name] = site["value"].dtype
                if not isinstance(unwrapped(distribution)[-1], Unit):
                    self.observations[name] = site["value"].numpy()
                return None
            self._dtypes[name] = distribution.sample().dtype if found.support == "finite" else torch.float64
            return self._tensor(name, placeholder(found))

        self._dtypes: dict[str, Any] = {}
        with self._scope(), Reader({}) as reader:
            self._trace(note)
        if reader.widened:
            self._mode = partial(Reader, {})

    def _tensor(self, name: str, value: Array) -> Array:
        return torch.tensor(np.array(value, dtype=float)).to(self._dtypes[name])

    def _trace_at(self, tensors: Values) -> dict[str, Site]:
        trace = self._trace(lambda site: tensors.get(site["name"]))
        self._require_same_sites(name for name, site in trace.items() if is_random(site))
        return trace

    def conditions(self, values: Values) -> dict[str, Conditions]:
        with self._scope(), self._mode():
            generator = torch.get_rng_state()
            trace = self._trace_at({name: self._tensor(name, value) for name, value in values.items()})
            if not torch.equal(generator, torch.get_rng_state()):
                self.noise = "random draws of its own, as for a subsample, for dropout or at a blocked site"
            found = {name: conditions_of(trace[name], torch.as_tensor) for name in self.sites}
            return dict(tree_map(lambda tensor: tensor.numpy(), found))

    def _evaluate(self, tensors: Values) -> Run:
        trace = self._trace_at(tensors)
        densities = {name: _log_density(site) for name, site in trace.items() if is_random(site)}
        return Run(densities, {name: site["value"] for name, site in trace.items() if not is_random(site)})

    def run(self, values: Values) -> Run:
        with self._scope(), self._mode():
            run = self._evaluate({name: self._tensor(name, value) for name, value in values.items()})
            return Run(*({name: np.asarray(value) for name, value in part.items()} for part in run))

    def read(self, symbols: Mapping[str, Terms], example: Values) -> dict[str, Array]:
        tensors = {name: self._tensor(name, example[name]) for name in self.latent}
        reader = Reader({id(tensor): (tensor, symbols[name]) for name, tensor in tensors.items()})
        with self._scope(), InTensors(reader), reader:
            densities = self._evaluate(tensors).log_densities
        return {name: reader.value_of(density) for name, density in densities.items()}

    def _simulate(self, given: list[Values], seed: int) -> list[dict[str, Array]]:
        def draw(held: Values, site: Site) -> Array:
            name = site["name"]
            return self._tensor(name, held[name]) if name in held else self._draw(site, lambda one: one.sample())

        with self._scope(), self._mode():
            torch.default_generator.manual_seed(seed)
            traces = (self._trace(partial(draw, held)) for held in given)
            return [{name: np.asarray(site["value"]) for name, site in trace.items()} for trace in traces]


def _log_density(site: Site) -> Array:
    distribution, scale, mask = site["fn"], site["scale"], site["mask"]
    while isinstance(distribution, torch.distributions.Independent) and mask is None and not torch.is_tensor(scale):
        distribution = distribution.base_dist
    return pyro.distributions.util.scale_and_mask(distribution.log_prob(site["value"]), scale, mask)


PROGRAM = PyroProgram
