"""A plain program with its data, whichever framework it is written for."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np

from zipfact.errors import InputError, listing
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array, has_pyro

Values = Mapping[str, Array]


class Declared(NamedTuple):
    """A sample statement. `support` is real, positive, unit interval, simplex, finite, counts or other."""

    shape: tuple[int, ...]
    support: str
    states: int  # of a finite support
    observed: bool
    total: Array = None  # of a Multinomial


class Run(NamedTuple):
    log_densities: dict[str, Array]  # by site, entry by entry where the entries are independent
    recorded: dict[str, Array]  # the deterministic sites

    @property
    def log_joint(self) -> float:
        return float(sum(np.sum(part) for part in self.log_densities.values()))


class SiteReached(Exception):
    """Stops a trial run at the first sample statement."""


class Program(ABC):
    """Everything runs in float64, and leaves the framework's settings as they were."""

    framework: ClassVar[str]
    sites: dict[str, Declared]
    observations: dict[str, Array]  # the value of each observed site that has a distribution, unlike a factor

    def __init__(self, function: Callable[..., Any], data: Mapping[str, Any], keeps_numpy: bool = False) -> None:
        self.function, self.data, self.keeps_numpy = function, data, keeps_numpy

    @property
    def latent(self) -> dict[str, Declared]:
        return {name: site for name, site in self.sites.items() if not site.observed}

    def observed_arguments(self) -> dict[str, str]:
        """For each entry of the data that is observed, its site: by value, and by name where that leaves a choice."""
        data, sites = converted(self.data, np.asarray), {}
        for site, value in self.observations.items():
            keys = [key for key in data if key not in sites and np.array_equal(data[key], value)]
            if site not in keys and len(keys) != 1:
                raise InputError(
                    f"Cannot tell which of {listing(data)} the site {site!r} observes. "
                    "Pass its values as one argument of that name."
                )
            sites[site if site in keys else keys[0]] = site
        return sites

    @abstractmethod
    def reach_a_site(self) -> None:
        """Run until the first sample statement of this framework, and raise `SiteReached` there."""

    @abstractmethod
    def survey(self) -> None:
        """Fill in `sites` and `observations`."""

    @abstractmethod
    def run(self, values: Values) -> Run:
        """At these values of the latent sites, and of any observed ones, by the framework's own arithmetic."""

    @abstractmethod
    def read(self, symbols: Mapping[str, Terms], example: Values) -> dict[str, Array]:
        """Each site's log density as `Terms`, or as an array if it is constant. May raise `Unreadable`."""

    @abstractmethod
    def simulate(self, n_draws: int, seed: int) -> dict[str, Array]:
        """Draws of every site, the observed ones too, shape (n_draws, ...)."""

    @abstractmethod
    def __call__(self) -> None:
        """Make the program's sample statements, for the framework's own inference."""


def open_program(function: Callable[..., Any], data: Mapping[str, Any]) -> Program:
    """Find the framework by running up to the first sample statement in each, those already imported first."""
    if not callable(function):
        raise InputError(f"The program must be a NumPyro or Pyro model, which is a function, not {function!r}.")
    if not isinstance(data, Mapping):
        raise InputError(f"The data must be a dict of the program's arguments, not {type(data).__name__}.")
    # Pyro goes first: a NumPyro program stops at once without its key, where a Pyro one would run to its end.
    frameworks = sorted(["pyro"] * has_pyro() + ["numpyro"], key=lambda name: name not in sys.modules)
    errors: dict[str, Exception | None] = {}
    for framework in frameworks:
        kind = import_module(f"zipfact.inference.elementwise.in_{framework}").PROGRAM
        # NumPy data becomes the framework's own, unless the program then fails: it may do that conversion itself.
        candidates: list[Program] = [kind(function, data, keeps_numpy) for keeps_numpy in (False, True)]
        errors[framework] = _error_of(candidates[0].reach_a_site)
        if any(isinstance(error, SiteReached) for error in (errors[framework], _error_of(candidates[1].reach_a_site))):
            if (error := _error_of(candidates[0].survey)) is None:
                return candidates[0]
            if _error_of(candidates[1].survey) is None:
                return candidates[1]
            raise InputError(f"program(**data) failed: {error!r}") from error
    # With no sample statement to go by, the names in the function's code suggest whose error matters.
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    error = errors["pyro" if {"pyro", "torch"} & set(names) and has_pyro() else "numpyro"]
    if error is None:
        raise InputError("The program makes no sample statement of NumPyro or of Pyro.")
    raise InputError(f"program(**data) failed: {error!r}") from error


def _error_of(attempt: Callable[[], None]) -> Exception | None:
    try:
        attempt()
    except Exception as error:  # a program fails in any number of ways under the other framework
        return error
    return None


def declared(shape: Any, support: Any, observed: bool) -> Declared:
    """The two frameworks name their constraints alike."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    kind, shape = type(support).__name__.strip("_"), tuple(map(int, shape))
    if observed:
        return Declared(shape, "other", 0, True)
    low, high = (np.unique(np.asarray(getattr(support, end, np.nan))) for end in ("lower_bound", "upper_bound"))
    from_zero = low.tolist() == [0]
    if kind == "Boolean" or (kind == "IntegerInterval" and from_zero and len(high) == 1):
        return Declared(shape, "finite", 2 if kind == "Boolean" else int(high[0]) + 1, False)
    if kind == "Multinomial" or (kind.startswith("Integer") and from_zero):
        return Declared(shape, "counts", 0, False, np.asarray(support.upper_bound) if kind == "Multinomial" else None)
    if from_zero and not kind.startswith("Integer") and (high.tolist() == [1] or np.isnan(high).all()):
        return Declared(shape, "unit interval" if high[0] == 1 else "positive", 0, False)
    return Declared(shape, kind.lower() if kind in ("Real", "Simplex") else "other", 0, False)


def placeholder(site: Declared) -> Array:
    """Some value in the site's support."""
    if site.support == "simplex":
        return np.full(site.shape, 1 / site.shape[-1])
    return np.full(site.shape, 0.0 if site.support in ("finite", "counts") else 0.5)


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
