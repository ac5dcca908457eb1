"""`Custom`: a plain program as something to fit. `ProgramModel` makes it a `Model` for methods that need one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing, require_choice
from zipfact.inference.elementwise.marginal import marginal_program
from zipfact.inference.elementwise.problem import Problem
from zipfact.inference.posterior.families import Factor
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Sites

Update = Callable[[dict[str, Any], dict[str, Any]], Factor]


@dataclass(frozen=True, eq=False)
class Custom:
    """A plain NumPyro or Pyro program, for `fit` and `compare`. Their data is then a dict: `program(**data)`.

    Attributes:
        q: a factor for each latent site. It gives the site's family and every method's start.
        updates: `update(q, data)` for some sites or all, run in this order. The other sites get derived updates.
        splits: {"x": "r"} says that the site x sums to data["r"] over its last axis.
    """

    program: Callable[..., Any]
    q: Mapping[str, Factor]
    updates: Mapping[str, Update] | None = None
    splits: Mapping[str, str] | None = field(default=None, kw_only=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProgramModel(Model):
    """A `Custom` with its data. Its table is one empty row, whose cells stand for the entries of the continuous sites.

    Attributes:
        summed_out: the discrete sites are not among `sites`, as for the generic methods.
    """

    name: ClassVar[str] = "custom"
    is_traceable: ClassVar[bool] = False  # a trace would freeze any branch on a latent

    custom: Custom
    problem: Problem
    summed_out: bool

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        latents = self.problem.latents
        return {site: latents[site].shape for site in self.problem.q if latents[site].continuous or not self.summed_out}

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {site: tuple(f"{site}_dim_{axis}" for axis in range(len(shape))) for site, shape in self.shapes.items()}

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        sizes = (zip(self.sites[site], shape, strict=True) for site, shape in self.shapes.items())
        return {axis: pd.RangeIndex(size) for pairs in sizes for axis, size in pairs}

    @property
    def compared(self) -> list[str]:
        """The continuous sites, which every method has."""
        return [site for site in self.problem.q if self.problem.latents[site].continuous]

    def require_method(self, method: str) -> None:
        """Refuse, by name, what the program has that this method cannot honour."""
        program, (framework, _, kind) = self.problem.program, method.rpartition("-")
        as_written = framework == program.framework and len(self.compared) == len(self.problem.latents)
        if not (as_written and kind == "svi"):
            program.require_fixed_density()
            if program.parameters and not (as_written and kind == "nuts"):
                raise InputError(
                    f"{method} would leave the param {listing(sorted(program.parameters))} at its start. Give it a "
                    f"prior or a fixed value; or use {program.framework}-svi, which learns it if no site is discrete."
                )
        elif program.truncated:
            raise InputError(
                f"The support of {listing(program.truncated)} depends on a latent, which the guides of {method} "
                f"cannot keep to. Use {framework}-nuts, or give the latent a prior on the range that the data allows."
            )
        elif local := [site for site in self.compared if program.plates[site] & program.subsampled]:
            raise InputError(f"The latent {listing(local)} is in a plate with a subsample_size. Take that out.")
        if as_written and not program.traceable:
            raise InputError(
                f"{method} cannot trace a program that branches in Python on a latent, or hands one to NumPy. "
                "Use jnp.where and JAX's functions."
            )

    def require_savable(self) -> None:
        self.refuse("saved")

    def placeholder(self) -> Counts:
        return self.blank_table(1, max(sum(math.prod(self.shapes[site]) for site in self.compared), 1))

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        return {"item_entry": np.arange(counts.shape[1])}

    def entries(self, name: str | None = None) -> Callable[[Sites], Floats]:
        """From a draw to the entries of one continuous or deterministic site, or by default of all continuous ones."""
        if name is None or name in self.compared:
            return lambda sites: np.concatenate([np.ravel(sites[site]) for site in ([name] if name else self.compared)])
        program = self.problem.program
        program.require_fixed_density()
        first, second = (
            {site: one.probes(self.problem.factors[site], 1, rng)[0] for site, one in self.problem.latents.items()}
            for rng in np.random.default_rng(0).spawn(2)
        )
        second |= {site: first[site] for site in self.compared}
        # The generic methods have no draws of the discrete sites, so it must not depend on them.
        recorded, again = program.run(first).recorded, program.run(second).recorded
        usable = [site for site, value in recorded.items() if np.array_equal(value, again[site])]
        require_choice("quantity", name, [*self.compared, *usable])
        return lambda sites: np.ravel(program.run(first | {site: sites[site] for site in self.compared}).recorded[name])

    def rate_at(self, sites: Sites, cells: Cells) -> Floats:
        """The entries themselves, which is what chains are then asked to agree on."""
        return cells.of_items(self.entries()(sites)[sites["item_entry"].astype(int)])

    def expected_at(self, sites: Sites, cells: Cells) -> Floats:
        return self.rate_at(sites, cells)

    def program(self, framework: str, *, form: str = "marginalised") -> Callable[..., None]:
        require_choice("form", form, ("marginalised",))
        program = marginal_program(self.problem, framework)
        return lambda *_: program()

    def declare(self, *_: object) -> NoReturn:
        self.refuse("declared anew")

    def observation(self, *_: object) -> NoReturn:
        self.refuse("used to predict")

    def quantity(self, name: str) -> NoReturn:
        self.refuse(f"asked for {name!r}")

    def refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"The fit of a Custom program has no users and items, so it cannot be {what}. "
            "Take its posterior with to_frames() or to_arviz(), or write the program as a zipfact.Model."
        )
