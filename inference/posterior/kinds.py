"""The three forms of a posterior: factorised, a set of draws, or a point."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from zipfact.counts.table import Counts
from zipfact.inference.methods import Method
from zipfact.inference.posterior.families import Factor, Point
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats, Sites


class Posterior(ABC):
    @property
    def is_point(self) -> bool:
        return False

    @abstractmethod
    def for_means(self) -> Iterator[Sites]:
        """Values of the sites over which the average of a product θ·β is its posterior mean."""

    @abstractmethod
    def draws(self, most: int, rng: np.random.Generator) -> Iterator[Sites]:
        """Up to `most` draws, one at a time. Stored draws come chain by chain, as many from each."""

    @abstractmethod
    def take(self, rows: Mapping[str, NDArray[Any]]) -> Self:
        """Keep only these rows of the named sites."""

    @abstractmethod
    def extended(self, more: Self) -> Self:
        """With the rows of `more`, which has some of the sites in the same families, after the rows of each."""

    def one_draw(self, rng: np.random.Generator) -> Sites:
        """A single draw, taken at random."""
        return next(self.draws(1, rng))

    @property
    def chains(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Factorised(Posterior):
    """Independent factors, one per site. Where all are Points, this is a point estimate."""

    factors: Mapping[str, Factor]

    @property
    def is_point(self) -> bool:
        return all(isinstance(factor, Point) for factor in self.factors.values())

    def for_means(self) -> Iterator[Sites]:
        yield {site: np.asarray(factor.mean) for site, factor in self.factors.items()}

    def draws(self, most: int, rng: np.random.Generator) -> Iterator[Sites]:
        for _ in range(most):
            yield {site: np.asarray(factor.draw(rng)) for site, factor in self.factors.items()}

    def take(self, rows: Mapping[str, NDArray[Any]]) -> Self:
        return type(self)({site: q.take(rows[site]) if site in rows else q for site, q in self.factors.items()})

    def extended(self, more: Self) -> Self:
        def joined(old: Factor, new: Factor) -> Factor:
            return type(old)(*map(partial(_appended, axis=0), old.parameters.values(), new.parameters.values()))

        return type(self)({**self.factors, **{site: joined(self.factors[site], q) for site, q in more.factors.items()}})


@dataclass(frozen=True, eq=False)
class Draws(Posterior):
    """Each array has the shape (n_chains, n_draws, ...). Only Markov chains have `statistics`.

    Attributes:
        monitor: what a Gibbs run noted of all its sweeps. "sweeps" has each chain's warm-up, its length, and its budget
            or 0 for a set length. If the draws may have been thinned there is also "trace", the monitored quantities
            of every draw, and for each site the running "mean/SITE" and "variance/SITE" of each chain.
    """

    sites: Mapping[str, Floats]
    statistics: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    monitor: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def chains(self) -> int:
        return len(next(iter(self.sites.values())))

    @property
    def length(self) -> int:
        return int(next(iter(self.sites.values())).shape[1])

    def spread(self, most: int) -> NDArray[np.int64]:
        """Evenly spaced places along a chain, for about `most` draws in all."""
        return np.linspace(0, self.length - 1, min(self.length, max(most // self.chains, 1))).round().astype(np.int64)

    def thinned(self, most: int) -> "Draws":
        """To about `most` draws in all."""
        sites, statistics = (
            {name: one[:, self.spread(most)] for name, one in part.items()} for part in (self.sites, self.statistics)
        )
        return Draws(sites, statistics, self.monitor)

    def for_means(self) -> Iterator[Sites]:
        # Factors swap labels between draws, so their products are averaged, never the factors themselves.
        return self._at(np.arange(self.length))

    def draws(self, most: int, rng: np.random.Generator) -> Iterator[Sites]:
        return self._at(self.spread(most))

    def one_draw(self, rng: np.random.Generator) -> Sites:
        return self._draw(int(rng.integers(self.chains)), int(rng.integers(self.length)))

    def _at(self, places: NDArray[np.int64]) -> Iterator[Sites]:
        return (self._draw(chain, place) for chain in range(self.chains) for place in places)

    def _draw(self, chain: int, place: int) -> Sites:
        return {site: np.asarray(values[chain, place], dtype=float) for site, values in self.sites.items()}

    def take(self, rows: Mapping[str, NDArray[Any]]) -> Self:
        taken = {site: values[:, :, rows[site]] if site in rows else values for site, values in self.sites.items()}
        return self.with_sites(taken)

    def extended(self, more: Self) -> Self:
        joined = {site: _appended(self.sites[site], values, axis=2) for site, values in more.sites.items()}
        return self.with_sites({**self.sites, **joined})

    def with_sites(self, sites: Mapping[str, Floats]) -> Self:
        """The same run with other rows or labels, which its running moments would not match."""
        return type(self)(sites, self.statistics, {name: one for name, one in self.monitor.items() if "/" not in name})

    def moments(self, site: str, chains: slice = slice(None)) -> tuple[Floats, Floats]:
        """The mean and the variance over these chains, counting the draws that were thinned out."""
        if f"mean/{site}" not in self.monitor:
            values = self.sites[site][chains]
            return values.mean(axis=(0, 1), dtype=float), values.var(axis=(0, 1), dtype=float)
        means, variances = (self.monitor[f"{name}/{site}"][chains].astype(float) for name in ("mean", "variance"))
        return means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)


def _appended(old: Floats, new: Floats, axis: int) -> Floats:
    """In the precision of `old`, so that nothing worked out from its rows changes."""
    return np.concatenate([old, new.astype(old.dtype)], axis)


class Adjustment(ABC):
    """What a model learns in a step after the fit. It changes what is served, and is no part of the posterior."""

    @classmethod
    @abstractmethod
    def learnt(cls, model: Model, counts: Counts, posterior: Posterior) -> Self | None: ...

    @abstractmethod
    def inputs(self, counts: Counts) -> dict[str, Any]:
        """What the model's quantities read of it, beside their fixed inputs."""

    @abstractmethod
    def of_newcomers(self, model: Model, counts: Counts, posterior: Posterior) -> Self:
        """For the users of these counts alone."""

    @abstractmethod
    def joined(self, more: Self, order: NDArray[Any] | slice) -> Self:
        """For these users and then those of `more`, taken in this order."""

    @abstractmethod
    def packed(self) -> tuple[dict[str, Any], Floats]:
        """Plain values and one array, for a file."""

    @classmethod
    @abstractmethod
    def unpacked(cls, plain: dict[str, Any], values: Floats, model: Model, counts: Counts) -> Self:
        """Raises ValueError if the parts do not suit the fit."""

    def without_pairs(self) -> Self:
        """Less whatever tells which items the users have had."""
        return self

    @property
    def of_lead(self) -> "Adjustment | None":
        """What was learnt for the model's `lead`."""
        return self


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fitted:
    """What a `Fit` holds, for the code below it that exports and saves one."""

    model: Model
    counts: Counts
    method: str
    posterior: Posterior
    objective: NDArray[np.float64]
    objective_name: str
    converged: bool
    seconds: float
    seed: int
    params: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    affinity: Adjustment | None = None
    rescale: float = 1.0
    on_scale: bool = True

    @property
    def rescaling(self) -> dict[str, Floats]:
        """The input that `Model.predictive` reads, if there is anything to correct."""
        return {} if self.rescale == 1 else {"rescale": np.array([self.rescale])}


class Binding(Protocol):
    """How a program, whose data is more than counts, becomes a model, and how a file holds that data."""

    def bound(self, given: Any, data: Any, method: Method) -> tuple[Model, Counts]:
        """From what `fit` was given."""

    def start_of(self, model: Any, earlier: Fitted | None) -> Mapping[str, Factor] | None:
        """By site, given any `init`."""

    def numbers_in(self, model: Any) -> dict[str, NDArray[Any]]:
        """By which a checkpoint knows its data."""

    def packed(self, model: Any, arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
        """This adds to `arrays` and returns the rest. It refuses data that no file can hold."""

    def unpacked(
        self, manifest: Mapping[str, Any], read: Callable[[str], NDArray[Any]], given: object, path: str
    ) -> Model:
        """The file holds the data, and the user has `given` the code."""
