"""`Compiled`: a program and its data, taken through each step of the compiler when that step is first needed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

from zipfact.errors import InputError
from zipfact.inference.compiler.auxiliaries import on_stored_cells
from zipfact.inference.compiler.axes import STATES, Axes, Axis, Rows
from zipfact.inference.compiler.contraction import lookups_by
from zipfact.inference.compiler.engine import Group, normal_groups
from zipfact.inference.compiler.expectations import Messages
from zipfact.inference.compiler.joint import Joint, NotConjugateError, joint_of
from zipfact.inference.compiler.notation import Notation
from zipfact.inference.compiler.rules import Rule, rules_of
from zipfact.inference.compiler.tables import Table, table_of
from zipfact.inference.compiler.terms import Data, Index, Term, UnreadableError, atoms_in, free_in, latents_in
from zipfact.inference.compiler.tracing import Traced, traced
from zipfact.inference.elementwise.programs import mentions_pyro, require_program
from zipfact.inference.kernels.reference import Kernels


class Compiled:
    def __init__(self, program: Callable[..., Any], data: Mapping[str, Any]) -> None:
        require_program(program, data)
        self.data, self._framework = data, "pyro" if mentions_pyro(program) else "numpyro"
        with self._refusing():
            self.traced: Traced = traced(program, data)
        self._framework = self.traced.framework
        if not self.traced.variables:
            raise InputError("The program has no latent site: every sample statement has obs=.")

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (UnreadableError, NotConjugateError) as error:
            remedy = f"Fit it by a generic method: {self._framework}-svi, or {self._framework}-nuts if it is small."
            if isinstance(error, UnreadableError):
                raise InputError(f"No updates can be derived: the program {error}. {remedy}") from error.__cause__
            poly = (error.term or Term(1.0),)
            notation = Notation(Axes([poly]), {}, {}, self.traced.variables)
            term = notation.poly(poly, notation.named(free_in(poly)))
            raise InputError(
                f"The site {error.variable.name!r} is not conjugate: the term {term}, in the density of "
                f"{error.statement!r}, {error.why}. {remedy}"
            ) from None

    @cached_property
    def joint(self) -> Joint:
        with self._refusing():
            return joint_of(self.traced)

    @cached_property
    def rules(self) -> dict[str, Rule]:
        joint = self.joint
        with self._refusing():
            return rules_of(joint)

    @cached_property
    def table(self) -> Table | None:
        return table_of(self.traced, self.data)

    @cached_property
    def axes(self) -> Axes:
        return Axes.of_joint(self.joint)

    @cached_property
    def _leading_axis(self) -> Axis | None:
        """The users': that of the table's rows, or else the first that a split has."""
        for variable in self.joint.variables if self.table else ():
            for number in range(len(variable.shape)):
                if self.table and self.table.side_of((variable, number)) == "user":
                    return self.axes.of((variable, number))
        for one in self.joint.auxiliaries:
            if one.kind in ("split", "positive") and one.indices and not one.is_mixture:
                ends = (end for atom in atoms_in(one.argument) for end in lookups_by(one.indices[0], atom.subscripts))
                return self.axes.of_subscript(next(ends, one.indices[0]))
        return None

    @cached_property
    def phases(self) -> list[list[Group]]:
        """The order of a sweep. Auxiliary variables are renewed for each phase: the users' sites, and then the rest.

        Discrete sites go first, then those that the data speak of, and then their priors' sites from the last declared.
        """
        variables, traced_ = self.joint.variables, self.traced
        near = latents_in(*(traced_.density(name) for name in traced_.statements if name not in traced_.variables))
        ordered = [one for one in variables if one in near] + [one for one in reversed(variables) if one not in near]
        together = {name: group for group in normal_groups(self.joint, self.rules) for name in group}
        phases: list[dict[Group, None]] = [{}, {}, {}]
        for one in ordered:
            phase = 0 if one.support == "finite" else 1 if self._leading_axis in self.axes.of_site(one) else 2
            if not any((group := together.get(one.name, (one.name,))) in earlier for earlier in phases):
                phases[phase][group] = None
        return [list(phase) for phase in phases if phase]

    @cached_property
    def rows(self) -> tuple[Rows, int] | None:
        """What minibatches are taken of, and how many there are: the users, or else the longest axis that allows it."""
        indices = {index for _, term in self.joint.every_term() for index in term.summed if not index.is_of_nodes}
        sizes = {self.axes.of(index): index.size for index in sorted(indices, key=lambda index: index.number)}
        for variable in self.joint.variables:
            sizes |= zip(self.axes.of_site(variable), variable.shape, strict=True)
        for variable in self.joint.variables:
            sizes.pop(self.axes.of((variable, STATES)), None)
        for axis in sorted(sizes, key=lambda axis: (axis != self._leading_axis, -sizes[axis])):
            with suppress(ValueError):
                return Rows(self.joint, self.axes, axis), sizes[axis]
        return None

    def user_rows(self) -> Rows | None:
        with suppress(ValueError):
            return Rows(self.joint, self.axes, self._leading_axis)
        return None

    @cached_property
    def work(self) -> int:
        """The stored values and the cells of the auxiliary variables: about the terms that a sweep goes through."""
        stored = max((array.size for array in self.traced.arrays.values()), default=0)
        return max(stored, *(cells for _, cells in self.dense_sums), 0)

    @cached_property
    def has_towering_count(self) -> bool:
        """Rounding a rate moves the ELBO by that share of its count, so one such count would drown the rest."""
        tables = [atom.source for one in self.joint.auxiliaries for atom in atoms_in(one.weight)]
        return any(one.entries.max(initial=0) > 10 * self.work for one in tables if isinstance(one, Data))

    @cached_property
    def least_prior_shape(self) -> float:
        """Of a program whose sites are all Gamma or Dirichlet."""
        own = (Messages(self.joint.terms.get(one.name, ()), {}, Kernels()).to(one.name) for one in self.joint.variables)
        return min(1 + float(sums["log", 1]().min()) if ("log", 1) in sums else 1.0 for sums in own)

    @cached_property
    def dense_sums(self) -> list[tuple[str, int]]:
        """The statements that need every cell of a table visited in each sweep, and how many cells that is."""
        found: dict[str, int] = {}

        def note(statement: str, indices: Any) -> None:
            if len(sizes := sorted(index.size for index in indices if isinstance(index, Index))) > 1:
                found[statement] = max(found.get(statement, 0), prod(sizes))

        lowered = replace(self.joint, auxiliaries=tuple(map(on_stored_cells, self.joint.auxiliaries)))
        for auxiliary in lowered.auxiliaries:
            note(auxiliary.statement, auxiliary.indices)
        for statement, term in lowered.every_term():
            is_on_stored = any(isinstance(atom.source, Data) and atom.source.is_sparse for atom in term.atoms)
            for atom in () if is_on_stored else term.atoms:
                if atom.arguments or atom.is_a("indicator"):
                    note(statement, free_in(*atom.arguments) or atom.subscripts[:-1])
        return list(found.items())
