"""A plain program with its data, whichever framework it is written for."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from zipfact.errors import InputError, listing
from zipfact.inference.elementwise.statements import Conditions, Declared, Site, declared, placeholder, unwrapped
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array, has_pyro

Values = Mapping[str, Array]


class Run(NamedTuple):
    log_densities: dict[str, Array]  # by site, entry by entry where the entries are independent
    recorded: dict[str, Array]  # the deterministic sites

    @property
    def log_joint(self) -> float:
        return float(sum(np.sum(part) for part in self.log_densities.values()))


class _SiteReached(Exception):
    """Stops a trial run at the first sample statement."""


class Program(ABC):
    """Everything runs in float64, and leaves the framework's settings as they were.

    Attributes:
        observations: the value of each observed site that has a distribution, unlike a factor.
        parameters: the names of its `param` statements. A run holds them at their current values.
        noise: what makes its log density random, if anything does. Only its own framework's SVI can fit it then.
        subsampled, plates: the names of the plates with a subsample_size, and of those that each site is in.
        known: for each site under a fixed mask, which of its entries count.
        weighted: for each site under a scale, or under a mask that depends on a latent, which of these.
        truncated: the observed sites whose support depends on a continuous latent.
    """

    framework: ClassVar[str]
    traceable = True  # whether the framework can run it without the sites' values

    def __init__(self, function: Callable[..., Any], data: Mapping[str, Any], keeps_numpy: bool = False) -> None:
        self.function, self.data, self.keeps_numpy = function, data, keeps_numpy
        self.sites: dict[str, Declared] = {}
        self.observations: dict[str, Array] = {}
        self.parameters: set[str] = set()
        self.noise: str | None = None
        self.subsampled: set[str] = set()
        self.plates: dict[str, set[str]] = {}
        self.known: dict[str, Array] = {}
        self.weighted: dict[str, str] = {}
        self.truncated: list[str] = []
        self._bounded: list[str] = []  # the sites for which a factor rules out what their support does

    @property
    def latent(self) -> dict[str, Declared]:
        return {name: site for name, site in self.sites.items() if not site.observed}

    def require_fixed_density(self) -> None:
        if self.noise:
            raise InputError(
                f"The program has {self.noise}, so its log density is random. Only {self.framework}-svi can fit "
                "that: for anything else, write it on all the data and with no draws but its sample statements."
            )

    def why_not_generative(self) -> str | None:
        """Why running the program forward would not draw from its log density, if it would not."""
        for name, site in self.sites.items():
            if site.observed and name not in self.observations:
                return f"no data can be drawn for {name!r}; it must be a distribution with obs= one of the data"
            if name in self.weighted:
                return f"{name!r} cannot be drawn under its {self.weighted[name]}"
            if name in self.known and not site.observed and site.support != "counts":
                return f"the prior of {name!r} cannot be drawn from, since its mask makes it improper"
        return None

    def observed_arguments(self) -> dict[str, str]:
        """For each entry of the data that is observed, its site: by value, and by name where that leaves a choice."""
        data, sites = converted(self.data, np.asarray), {}
        for site, value in self.observations.items():
            keys = [key for key in data if key not in sites and _holds(data[key], value)]
            if site not in keys and len(keys) != 1:
                raise InputError(
                    f"Cannot tell which of {listing(data)} the site {site!r} observes. "
                    "Pass its values as one argument of that name, and give that to obs= whole and unchanged."
                )
            sites[site if site in keys else keys[0]] = site
        return sites

    def note_subsample(self, plate: str) -> None:
        self.subsampled.add(plate)
        self.noise = f"a subsample_size in the plate {plate!r}"

    def _note(self, site: Site, shape: tuple[int, ...]) -> Declared:
        """Add a sample statement to `sites`."""
        name, observed = site["name"], site["is_observed"]
        if not observed and site["value"] is not None:
            raise InputError(f"substitute or replay sets the latent site {name!r}. Use condition, or obs=.")
        if not observed and type(unwrapped(site["fn"])[-1]).__name__ == "Delta":
            raise InputError(f"The latent site {name!r} is a Delta, which has no density. Use deterministic.")
        if name.endswith("_unobserved") and name.replace("_unobserved", "_observed") in self.sites:
            raise InputError(
                f"obs_mask is not supported: it makes the latent site {name!r}, with no density where there is data. "
                "Leave the missing entries out with the mask handler or .mask()."
            )
        self.plates[name] = {plate.name for plate in site["cond_indep_stack"]}
        self.sites[name] = declared(shape, None if observed else site["fn"].support, observed)
        return self.sites[name]

    def _require_same_sites(self, names: Any) -> None:
        if changing := (set(names) ^ self.sites.keys()) - {f"{name} support" for name in self._bounded}:
            raise InputError(
                f"A branch on a latent decides whether the program samples {listing(sorted(changing))}. "
                "Make the same sample statements in every run, and choose among them with where or a mask."
            )

    def vet(self) -> None:
        """Find the masks, scales and supports, and which of them move with the latents. Refuse impossible data."""
        start = {name: placeholder(site) for name, site in self.latent.items()}
        moved = {name: placeholder(site, moved=True) for name, site in self.latent.items()}
        only_continuous = {name: (start if site.discrete else moved)[name] for name, site in self.latent.items()}
        runs = [self.conditions(values) for values in (start, only_continuous, moved)]
        for name in runs[0]:
            first, second, third = (run[name] for run in runs)
            fixed_mask = np.array_equal(first.known, second.known) and np.array_equal(first.known, third.known)
            fixed_support = first.same_support(second) and first.same_support(third)
            if not fixed_mask or np.any(first.scale != 1) or np.any(third.scale != 1):
                self.weighted[name] = "scale" if fixed_mask else "mask, which depends on a latent"
            if fixed_mask and not first.known.all():
                self.known[name] = first.known
            if not self.sites[name].observed:
                if not fixed_support:
                    raise InputError(
                        f"The support of the latent site {name!r} depends on another latent, and no factor of q has "
                        "such a support. Sample it on a fixed range, and shift or scale the value."
                    )
            elif fixed_support and (outside := ~(first.inside | second.inside | third.inside)).any():
                at = tuple(np.argwhere(outside)[0].tolist())
                raise InputError(
                    f"{name!r} observes {np.broadcast_to(first.value, outside.shape)[at]}{f' at {list(at)}' * bool(at)}"
                    ", which is outside the support of its distribution. Correct the data, or mask the entry."
                )
            elif not fixed_support or not (first.inside & second.inside & third.inside).all():
                self._bounded.append(name)
                self.truncated += [name] * (not first.same_support(second))
        self.run(start)  # shapes that do not match show only once a density is worked out

    def reaches_a_site(self) -> bool:
        """Whether it makes a sample statement of this framework. It is run up to the first."""

        def stop(site: Site) -> None:
            raise _SiteReached

        try:
            with self._scope():
                self._trace(stop)
        except _SiteReached:
            return True
        return False

    @abstractmethod
    def _scope(self) -> AbstractContextManager[None]:
        """Float64 and no validation, for as long as it lasts."""

    @abstractmethod
    def _trace(self, value_of: Callable[[Site], Array]) -> dict[str, Site]:
        """The statements of one run, in which a sample statement has `value_of(site)` unless that is None."""

    @abstractmethod
    def survey(self) -> None:
        """Fill in `sites`, `observations`, `parameters` and `noise`."""

    @abstractmethod
    def conditions(self, values: Values) -> dict[str, Conditions]:
        """Of each sample statement, at these values of the latent sites."""

    @abstractmethod
    def run(self, values: Values) -> Run:
        """At these values of the latent sites, and of any observed ones, by the framework's own arithmetic."""

    @abstractmethod
    def read(self, symbols: Mapping[str, Terms], example: Values) -> dict[str, Array]:
        """Each site's log density as `Terms`, or as an array if it is constant. May raise `Unreadable`."""

    def simulate(self, n_draws: int, seed: int, given: Values | None = None) -> dict[str, Array]:
        """Draws of every site, the observed ones too, shape (n_draws, ...). Those `given`, in that shape, are kept."""
        self.require_fixed_density()
        draws = self._simulate([{name: one[at] for name, one in (given or {}).items()} for at in range(n_draws)], seed)
        return {name: np.stack([one[name] for one in draws]) for name in draws[0]}

    @abstractmethod
    def _simulate(self, given: list[Values], seed: int) -> list[dict[str, Array]]: ...

    def _draw(self, site: Site, sample: Callable[[Any], Array]) -> Array:
        """A fresh value of a site, or None for a factor."""
        name, distribution = site["name"], site["fn"]
        if site["is_observed"] and name not in self.observations:
            return None
        shape = self.sites[name].shape
        try:
            return sample(distribution.expand(shape[: len(shape) - distribution.event_dim]))
        except NotImplementedError:
            raise InputError(
                f"The {'distribution' if site['is_observed'] else 'prior'} of {name!r} cannot be drawn from: "
                f"{type(unwrapped(distribution)[-1]).__name__} has no sampler. Use a proper one."
            ) from None

    @abstractmethod
    def __call__(self) -> None:
        """Make the program's sample statements, for the framework's own inference."""


def _holds(argument: Any, value: Array) -> bool:
    array = np.asarray(argument, dtype=object if isinstance(argument, list | tuple) else None)
    return array.shape == value.shape and bool(((array == value) | ((array != array) & (value != value))).all())


def require_program(function: object, data: object) -> None:
    if not callable(function):
        raise InputError(f"The program must be a NumPyro or Pyro model, which is a function, not {function!r}.")
    if not isinstance(data, Mapping):
        raise InputError(f"The data must be a dict of the program's arguments, not {type(data).__name__}.")


def mentions_pyro(function: Callable[..., Any]) -> bool:
    """With no sample statement to go by, the names in a function's code suggest its framework."""
    return not {"pyro", "torch"}.isdisjoint(getattr(getattr(function, "__code__", None), "co_names", ()))


def open_program(function: Callable[..., Any], data: Mapping[str, Any]) -> Program:
    """Surveyed and vetted. The framework is the first whose sample statement it reaches."""
    require_program(function, data)
    # Pyro goes first: a NumPyro program stops at once without its key, where a Pyro one would run to its end.
    frameworks = sorted(["pyro"] * has_pyro() + ["numpyro"], key=lambda name: name not in sys.modules)
    errors: dict[str, Exception] = {}
    for framework in frameworks:
        kind: type[Program] = import_module(f"zipfact.inference.elementwise.in_{framework}").PROGRAM
        # NumPy data becomes the framework's own, unless the program then fails: it may do that conversion itself.
        reached = False
        for program in (kind(function, data, keeps_numpy) for keeps_numpy in (False, True)):
            try:
                if program.reaches_a_site():
                    reached = True
                    program.survey()
                    program.vet()
                    return program
            except InputError:
                raise
            except Exception as error:  # a program fails in any number of ways under the other framework
                errors.setdefault(framework, error)
        if reached:
            break
    else:
        framework = "pyro" if mentions_pyro(function) and has_pyro() else "numpyro"
    if framework not in errors:
        raise InputError("The program makes no sample statement of NumPyro or of Pyro.")
    remedy = ". The checkers take dense arrays, so give a small table with .toarray()."
    has_sparse = any(sparse.issparse(getattr(value, "matrix", value)) for value in data.values())
    raise InputError(f"program(**data) failed: {errors[framework]!r}{remedy * has_sparse}") from errors[framework]


def converted(data: Any, convert: Callable[[Array], Array], keeps_numpy: bool = False) -> Any:
    """Arrays of numbers, from any library and at any depth, pass through `convert` as NumPy with float64 floats."""
    if isinstance(data, Mapping):
        return {name: converted(value, convert, keeps_numpy) for name, value in data.items()}
    if type(data) in (list, tuple):
        return type(data)(converted(value, convert, keeps_numpy) for value in data)
    if isinstance(data, np.generic):
        return data.item()
    if not hasattr(data, "__array__") or hasattr(data, "columns") or (keeps_numpy and isinstance(data, np.ndarray)):
        return data
    array = np.array(data.detach().cpu().numpy() if hasattr(data, "detach") else data)
    return convert(array.astype(float) if array.dtype.kind == "f" else array) if array.dtype.kind in "biuf" else data
