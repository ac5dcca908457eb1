"""`Model`: what every model declares, and the programs and quantities that follow from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.columns import Table
from zipfact.counts.table import Counts, Kind
from zipfact.errors import InputError, require_between, require_choice, require_whole
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.namespace import Namespace, bind
from zipfact.models.core.observations import Poisson

MAX_FACTORS = 10_000


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A generative program with its settings. Subclass it as a frozen dataclass; docs/own-model.md shows how."""

    name: ClassVar[str]
    # What can be asked of a cell, each by a method such as `rate_at`. None depends on the order or scale of factors.
    quantities: ClassVar[tuple[str, ...]] = ("expected", "rate")
    simulated_kind: ClassVar[Kind] = "counts"
    reads_as: ClassVar[Kind | None] = None  # what the command line takes a table for, whatever its columns are called
    # The program takes the same path whatever its sites hold, so Pyro may compile it.
    is_traceable: ClassVar[bool] = True
    # From a site to its gate. The site's posterior is that given an open gate.
    conditional_on: ClassVar[Mapping[str, str]] = {}
    # It fits and weighs other models, and so has no program, likelihood, methods or checkpoints of its own.
    is_ensemble: ClassVar[bool] = False
    # The quantities in which all of an ensemble's members have a part. The others are its lead's.
    blended: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        """The axes of each latent site of the marginalised program. "user" or "item" comes first where it appears."""

    @abstractmethod
    def declare(self, ppl: Namespace, data: Data) -> None:
        """The generative program."""

    @abstractmethod
    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        """The distribution of each cell."""

    @property
    def lead(self) -> "Model":
        """The model whose sites a fit holds: for an ensemble, one of its members."""
        return self

    @property
    def has_factors(self) -> bool:
        """Whether two fits may hold the same latent factors in another order."""
        return False

    @property
    def if_overdispersed(self) -> str | None:
        """How to make it a negative binomial, if that is better advice than another factor model."""
        return None

    def is_own(self, counts: Counts) -> bool:
        """Whether it can be fitted to these counts. A program is bound to its data."""
        return True

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        """The labels along every axis that `sites` names."""
        return {"user": counts.users, "item": counts.items}

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        """Fixed arrays that the quantities read beside the sites. Names begin with their first axis: user_ or item_."""
        return {}

    def blank_table(self, users: int, items: int) -> Counts:
        """An empty table with whatever attributes the program needs in order to simulate."""
        require_whole("users", users)
        require_whole("items", items)
        return Counts.from_sparse(sparse.coo_array((users, items)))

    def example_table(self, rng: np.random.Generator) -> Counts | None:
        """A small table for `check`, where a random one of users and items will not do."""
        return None

    def for_counts(self, counts: Counts) -> Self:
        """The model with any settings that depend on the data filled in. Their default is None."""
        return self

    def sized_like(self, earlier: "Model") -> Self:
        """The model with any sizes that it leaves to the data taken from the model whose fit it starts from."""
        return self

    def can_start_from(self, earlier: "Model") -> bool:
        """Whether a fit of `earlier` will do for `init`."""
        return earlier.sites == self.sites

    def completed(self, counts: Counts) -> Counts:
        """The counts with any attributes that the model finds for itself, so that a fit keeps what was found."""
        return counts

    def for_newcomers(self, fitted: Counts, new: Counts) -> Counts:
        """`completed`, for other users of the fitted items. It refuses values that the model cannot have."""
        self.for_counts(new)
        return self.completed(new)

    def without_pairs(self, counts: Counts) -> Counts:
        """The counts with whatever `inputs` reads from the stored pairs noted among the attributes."""
        return counts

    def doubts(self, counts: Counts) -> list[str]:
        """What a fit to these counts should warn of."""
        return []

    def reported(self, sites: Sites) -> dict[str, tuple[tuple[str, ...], Floats]]:
        """What an export shows of the sites, which may have leading axes: by name, its own axes and its values."""
        return {site: (axes, sites[site]) for site, axes in self.sites.items()}

    def continuous(self) -> "Model":
        """The model less any discrete sites, which its marginalised program sums out."""
        return self

    def indicator_chances(self, counts: Counts, sites: Sites) -> dict[str, Floats]:
        """For each site that `continuous` leaves out, the probability of a 1 given the other sites and the counts."""
        return {}

    def likelihood_terms(self, counts: Counts) -> int:
        """How many cells, users and items one evaluation of the program touches."""
        return counts.nonzeros + int(counts.unknown.nnz) + sum(counts.shape)

    def predictive(self, sites: Sites, cells: Cells) -> Poisson:
        """`observation`, corrected by any input "rescale" for the stored pairs that were hidden from the fit."""
        observation = self.observation(sites, cells)
        return observation.rescaled(float(sites["rescale"][0])) if "rescale" in sites else observation

    def expected_at(self, sites: Sites, cells: Cells) -> Floats:
        """The expected count, an absent pair being 0."""
        return self.predictive(sites, cells).expected

    def rate_at(self, sites: Sites, cells: Cells) -> Floats:
        """The Poisson rate of the value."""
        return self.predictive(sites, cells).rate

    def value_at(self, sites: Sites, cells: Cells) -> Floats:
        """The mean of the value that `predict` is asked for."""
        return self.predictive(sites, cells).mean

    def positive_at(self, sites: Sites, cells: Cells) -> Floats:
        """The mean of the value, given that it is not zero."""
        return self.predictive(sites, cells).positive_mean

    def quantity(self, name: str) -> Callable[[Sites, Cells], Floats]:
        require_choice(f"A quantity of {self.name}", name, self.quantities)
        function: Callable[[Sites, Cells], Floats] = getattr(self, f"{name}_at")
        return function

    def site_shapes(self, counts: Counts) -> dict[str, tuple[int, ...]]:
        axes = self.axes(counts)
        return {site: tuple(len(axes[axis]) for axis in names) for site, names in self.sites.items()}

    def program(
        self, framework: Literal["numpyro", "pyro"], *, form: Literal["marginalised", "augmented"] = "marginalised"
    ) -> Callable[..., None]:
        """A plain NumPyro or Pyro model.

        `program(counts)` conditions on the counts. `program(users=6, items=8)` draws a table at the site "counts",
        and so does `program(counts, observed=False)`, in the shape of the given one.
        """
        require_choice("form", form, ("marginalised", "augmented"))
        ppl = bind(framework)

        # Pyro runs the program at every step, on the same counts.
        @lru_cache(maxsize=1)
        def prepare(counts: Counts, observed: bool) -> tuple[Model, Data]:
            model = self.for_counts(counts)
            return model, Data(model.completed(counts), observed, form == "augmented")

        def program(counts: Counts | None = None, *, users: int = 0, items: int = 0, observed: bool = True) -> None:
            if counts is None:
                counts, observed = self.blank_table(users, items), False
            model, data = prepare(counts, observed)
            model.declare(ppl, data)

        return program

    def _require_positive(self, *settings: str) -> None:
        """None will do for a setting that is left to the data by default."""
        for setting in settings:
            if getattr(self, setting) is not None or getattr(type(self), setting, 0) is not None:
                require_between(setting, getattr(self, setting))

    def _filled(self, **defaults: Any) -> Self:
        """The model with these values for those of the settings that are None."""
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


@dataclass(frozen=True, kw_only=True)
class FactorModel(Model):
    """A model with the sites "user_taste" (θ) and "item_taste" (β), of `factors` columns each."""

    quantities: ClassVar[tuple[str, ...]] = (*Model.quantities, "taste")

    factors: int = 20  # K

    def __post_init__(self) -> None:
        require_whole("factors", self.factors, most=MAX_FACTORS)

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {"user_taste": ("user", "factor"), "item_taste": ("item", "factor")}

    @property
    def has_factors(self) -> bool:
        return True

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return {**super().axes(counts), "factor": pd.RangeIndex(self.factors)}

    def taste_at(self, sites: Sites, cells: Cells) -> Floats:
        """θ_u·β_i."""
        return cells.dot(sites["user_taste"], sites["item_taste"])

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        return Poisson(self.taste_at(sites, cells))


@dataclass(frozen=True, kw_only=True)
class RegressionModel(Model):
    """A model of one count a row, given the row's covariates. It predicts for new rows, and has no users to add."""

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """Those that it reads."""

    @abstractmethod
    def read(self, table: Any, value: str | None = None) -> Counts:
        """The rows of a frame or a file. `value` names the column of counts, unless the model does."""

    @abstractmethod
    def designs(self, fitted: Counts, table: Table) -> dict[str, NDArray[Any]]:
        """The inputs for any rows that have the model's columns."""

    def without_pairs(self, counts: Counts) -> Counts:
        raise InputError(f"{self.name} has rows, and no users whose history could be left out. Keep the whole fit.")


def mean_count(counts: Counts) -> float:
    """Over the known cells. It is 0 for the blank table of a simulation."""
    return counts.total / max(counts.known_cells, 1)


def require_model(model: object) -> None:
    if not isinstance(model, Model):
        raise InputError(f"Give a model with its settings, such as zipfact.models.BPF(factors=20), not {model!r}.")
