"""`Custom`: a plain program as something to fit. With its data it is a `ProgramModel`, a model like any other."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing, require_choice
from zipfact.inference.elementwise.marginal import marginal_program
from zipfact.inference.elementwise.problem import Problem, stand_ins
from zipfact.inference.elementwise.programs import Program, open_program
from zipfact.inference.elementwise.statements import placeholder
from zipfact.inference.posterior.families import Factor
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.observations import Poisson

if TYPE_CHECKING:
    from zipfact.inference.compiler.compiling import Compiled
    from zipfact.inference.compiler.tables import Table

Update = Callable[[dict[str, Any], dict[str, Any]], Factor]

_COSTLY_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class Custom:
    """A plain NumPyro or Pyro program, for `fit` and `compare`. Their data is then a dict: `program(**data)`.

    With nothing else, its updates are derived by the compiler, and a table may be a sparse matrix or `Counts`.

    Attributes:
        q: a factor for each latent site, as every method's start. cavi then keeps to these families, entry by entry.
        updates: `update(q, data)` for some sites or all, run in this order. The other sites get derived updates.
        splits: {"x": "r"} says that the site x sums to data["r"] over its last axis.
    """

    program: Callable[..., Any]
    q: Mapping[str, Factor] | None = None
    updates: Mapping[str, Update] | None = None
    splits: Mapping[str, str] | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Call:
    """A `Custom` with its data, and the two readings of it. Each is made when it is first needed."""

    custom: Custom
    data: Mapping[str, Any]

    @cached_property
    def compiled(self) -> "Compiled":
        from zipfact.inference.compiler.compiling import Compiled  # which loads JAX

        return Compiled(self.custom.program, self.data)

    @cached_property
    def opened(self) -> Program:
        """Run on numbers by its own framework, and so with its tables dense."""

        def dense(name: str, value: Any) -> Any:
            if isinstance(value, Counts) and not self.compiled.traced.keeps_counts:
                if value.unknown.nnz:
                    raise InputError(
                        f"{name!r} has unknown cells, which only cavi, svi and gibbs pass over. Give a mask."
                    )
                value = value.matrix
            return value.toarray() if sparse.issparse(value) else value

        return open_program(self.custom.program, {name: dense(name, value) for name, value in self.data.items()})

    @cached_property
    def problem(self) -> Problem:
        q = stand_ins(self.opened) if self.custom.q is None else self.custom.q
        return Problem(self.opened, self.opened.data, q, self.custom.splits)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProgramModel(Model):
    """Read entry by entry, for a q of the user's own or a generic method. Its table is one empty row.

    Attributes:
        summed_out: the discrete sites are not among `sites`, as for the generic methods.
    """

    name: ClassVar[str] = "custom"
    is_traceable: ClassVar[bool] = False  # a trace would freeze any branch on a latent
    quantities: ClassVar[tuple[str, ...]] = ()

    call: Call
    summed_out: bool

    @cached_property
    def _latent(self) -> dict[str, tuple[tuple[int, ...], bool]]:
        """Each site's shape, and whether it is continuous."""
        if self.call.custom.q is None:
            return {name: (site.shape, not site.discrete) for name, site in self.call.opened.latent.items()}
        latents = self.call.problem.latents
        return {name: (latents[name].shape, latents[name].continuous) for name in self.call.problem.q}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {site: shape for site, (shape, is_kept) in self._latent.items() if is_kept or not self.summed_out}

    @property
    def compared(self) -> list[str]:
        """The continuous sites, which every method has."""
        return [site for site, (_, is_continuous) in self._latent.items() if is_continuous]

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {site: tuple(f"{site}_dim_{axis}" for axis in range(len(shape))) for site, shape in self.shapes.items()}

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        sizes = (zip(axes, self.shapes[site], strict=True) for site, axes in self.sites.items())
        return {axis: pd.RangeIndex(size) for pairs in sizes for axis, size in pairs}

    @property
    def counts(self) -> Counts:
        return self.blank_table(1, max(sum(math.prod(self.shapes[site]) for site in self.compared), 1))

    @property
    def has_factors(self) -> bool:
        return bool(self.quantities)

    def is_own(self, counts: Any) -> bool:
        """Whether these are the counts of the program's data, and no users have been folded in."""
        return isinstance(counts, Counts) and (counts.shape, counts.total) == (self.counts.shape, self.counts.total)

    def likelihood_terms(self, counts: Counts) -> int:
        shapes = (value.shape for value in self.call.data.values() if hasattr(value, "shape"))
        return max(sum(counts.shape), *map(math.prod, shapes), 0)

    def require_method(self, method: str) -> None:
        """Refuse, by name, what the program has that this method cannot honour."""
        program, (framework, _, kind) = self.call.opened, method.rpartition("-")
        as_written = framework == program.framework and len(self.compared) == len(program.latent)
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

    def entries(self, name: str | None = None) -> Callable[[Sites], Floats]:
        """From a draw to the entries of one continuous or deterministic site, or by default of all continuous ones."""
        if name is None or name in self.compared:
            return lambda sites: np.concatenate([np.ravel(sites[site]) for site in ([name] if name else self.compared)])
        program = self.call.opened
        program.require_fixed_density()
        first, second = (
            {site: placeholder(one, moved) for site, one in program.latent.items()} for moved in (False, True)
        )
        if self.call.custom.q is not None:
            problem, rngs = self.call.problem, np.random.default_rng(0).spawn(2)
            first, second = (
                {site: one.probes(problem.factors[site], 1, rng)[0] for site, one in problem.latents.items()}
                for rng in rngs
            )
        second |= {site: first[site] for site in self.compared}
        # The generic methods have no draws of the discrete sites, so it must not depend on them.
        recorded, again = program.run(first).recorded, program.run(second).recorded
        usable = [site for site, value in recorded.items() if np.array_equal(value, again[site], equal_nan=True)]
        require_choice("quantity", name, [*self.compared, *usable])
        return lambda sites: np.ravel(program.run(first | {site: sites[site] for site in self.compared}).recorded[name])

    def program(self, framework: str, *, form: str = "marginalised") -> Callable[..., None]:
        require_choice("form", form, ("marginalised",))
        program: Callable[[], None] = self.call.opened
        if framework != self.call.opened.framework or len(self.compared) < len(self.call.opened.latent):
            program = marginal_program(self.call.problem, framework)
        return lambda *_: program()

    def without_pairs(self, counts: Counts) -> Counts:
        raise InputError(
            "The fit of a Custom program is saved with all of its data, which the program is run on to open it."
        )

    def declare(self, *_: object) -> NoReturn:
        raise InputError("A Custom program draws no tables. Run the program itself, with its framework's Predictive.")

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        self._refuse("used to predict")

    def quantity(self, name: str) -> Callable[[Sites, Cells], Floats]:
        return super().quantity(name) if self.quantities else self._refuse(f"asked for {name!r}")

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(
            f"This fit of a Custom program has no users and items, so it cannot be {what}: that needs an observed "
            "table whose mean multiplies latents of its rows and of its columns, and no q. "
            "Take its posterior with to_frames() or to_arviz()."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledModel(ProgramModel):
    """Read by the compiler. If the program has a users × items table, it serves as the zoo's models do."""

    @property
    def compiled(self) -> "Compiled":
        return self.call.compiled

    @property
    def table(self) -> "Table | None":
        return self.compiled.table

    @cached_property
    def _latent(self) -> dict[str, tuple[tuple[int, ...], bool]]:
        return {name: (one.shape, one.support != "finite") for name, one in self.compiled.traced.variables.items()}

    @property
    def quantities(self) -> tuple[str, ...]:  # type: ignore[override]
        return Model.quantities if self.table else ()

    @cached_property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        table, variables = self.table, self.compiled.traced.variables

        def named(site: str, plain: tuple[str, ...]) -> tuple[str, ...]:
            sides = [table.side_of((variables[site], axis)) if table else None for axis in range(len(plain))]
            return tuple(
                side if side and sides.count(side) == 1 else own for side, own in zip(sides, plain, strict=True)
            )

        return {site: named(site, plain) for site, plain in super().sites.items()}

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return super().axes(counts) | (Model.axes(self, counts) if self.table else {})

    @cached_property
    def counts(self) -> Counts:
        return self.table.counts if self.table else self.blank_table(1, 1)

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        if not self.table:
            return {}
        names = [one.name for one in self.table.of_users if one.name and len(one.shape) == 1]
        own = {f"user_{name}": counts.user_attributes[name].to_numpy(float) for name in names}
        if self.table.family == "Multinomial":
            own["user_total"] = counts.matrix.sum(axis=1)
        return own | {"user_row": np.arange(counts.shape[0]), "item_row": np.arange(counts.shape[1])}

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        return self.table.observation(sites, cells) if self.table else super().observation(sites, cells)

    def likelihood_terms(self, counts: Counts) -> int:
        return super().likelihood_terms(counts) if self.summed_out else self.compiled.work

    def doubts(self, counts: Counts) -> list[str]:
        return [] if self.summed_out else [cost_of(*one) for one in self.compiled.dense_sums if one[1] > _COSTLY_CELLS]


def cost_of(statement: str, cells: int) -> str:
    return (
        f"The density of {statement!r} does not factorise, so each sweep visits all {cells:,} of its cells, a block at "
        f"a time: roughly {max(2e-7 * cells, 0.1):,.1f} s a sweep."
    )
