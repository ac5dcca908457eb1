"""A model's programs on one table: the augmented one as terms, and whether the forms and the frameworks agree."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Literal

import numpy as np

from zipfact.comparisons.checking.results import Finding
from zipfact.counts.table import Counts
from zipfact.inference.elementwise.atoms import IMPOSSIBLE, Unreadable
from zipfact.inference.elementwise.elbo import Elbo
from zipfact.inference.elementwise.in_numpyro import NumPyroProgram
from zipfact.inference.elementwise.joint import Joint, read_joint
from zipfact.inference.elementwise.latents import Latent, SplitLatent
from zipfact.inference.elementwise.locals import Locals, Totals
from zipfact.inference.elementwise.problem import conformed, latent_for, ordinary
from zipfact.inference.elementwise.programs import Program
from zipfact.inference.elementwise.statements import placeholder
from zipfact.inference.elementwise.terms import Terms
from zipfact.inference.posterior.families import Factor, Multinomial
from zipfact.models.core.base import Model
from zipfact.models.core.namespace import Array

Form = Literal["marginalised", "augmented"]
_POINTS = 3
_TOLERANCE = 1e-9


class Declaration:
    """
    Attributes:
        broad: a factor for each latent site of the augmented program, about which values are tried.
        totals: what the program's pins say that each split adds up to.
    """

    def __init__(self, model: Model, counts: Counts) -> None:
        self.model, self.counts = model, counts
        self.augmented = self._in_numpyro("augmented")
        self.latents: dict[str, Latent] = {}
        self.broad: dict[str, Factor] = {}
        self.totals: dict[str, Totals] = {}
        for name, site in self.augmented.latent.items():
            if site.support == "counts":
                width, self.totals[name] = self._pinned(name)
                latent: Latent = SplitLatent(name, site.shape, width)
                factor: Factor = Multinomial(self.totals[name].total.reshape(latent.factor_shape[:-1]), 1 / width)
            elif site.support == "other":
                raise Unreadable(f"no factor has the support of {name!r}")
            else:
                factor = ordinary(site)
                latent = latent_for(name, site, factor)
            self.latents[name], self.broad[name] = latent, conformed(latent, factor)

    def _in_numpyro(self, form: Form) -> NumPyroProgram:
        program = NumPyroProgram(partial(self.model.program("numpyro", form=form), self.counts), {})
        program.survey()
        return program

    @cached_property
    def marginalised(self) -> NumPyroProgram:
        return self._in_numpyro("marginalised")

    @cached_property
    def joint(self) -> Joint:
        return read_joint(self.augmented, self.latents, self.broad)

    def _pinned(self, name: str) -> tuple[int, Totals]:
        """Try each total in turn, and see where the program's factors rule it out."""
        sites = self.augmented.latent
        shape, others = sites[name].shape, {site: placeholder(one) for site, one in sites.items()}
        if sites[name].total is not None:
            total = np.broadcast_to(sites[name].total, shape[:-1]).ravel().astype(float)
            return shape[-1], Totals(total, np.zeros(len(total)))
        tried = np.arange(max(int(self.counts.matrix.data.max(initial=0)), 1) + 3)
        for rows, spread in ((shape[:-1], np.eye(1, shape[-1])[0]), (shape, 1)):
            runs = [self.augmented.run({**others, name: np.full(shape, total) * spread}) for total in tried]
            pins = [
                np.array([np.ravel(run.log_densities[pin] > IMPOSSIBLE) for run in runs])
                for pin, site in self.augmented.sites.items()
                if site.observed and runs[0].log_densities[pin].shape == rows
            ]
            if pins := [allowed for allowed in pins if (allowed != allowed[0]).any()]:
                allowed = np.all(pins, axis=0)
                least, at_least = allowed.argmax(axis=0), allowed[-1]
                if (
                    allowed != np.where(at_least & (least <= 1), tried[:, None] >= least, tried[:, None] == least)
                ).any():
                    break
                return shape[-1] if rows != shape else 1, Totals(least.astype(float), at_least)
        raise Unreadable(f"no pin says, cell by cell, that {name!r} adds up to a whole number or to at least 1")

    def elbo(self, held: Mapping[str, object]) -> Elbo:
        """With every site that is not `held` at its optimum."""
        summed = {site: self.totals.get(site) for site in self.latents if site not in held}
        # Nothing is observed of an unknown cell, so its indicators are integrated out exactly, and not by a factor.
        parts, unknown = dict(self.joint.parts), self.counts.unknown.toarray()
        for site in summed.keys() & parts.keys() - self.totals.keys():
            if parts[site].shape == unknown.shape:
                parts[site] = parts[site] * ~unknown - unknown * np.log(self.latents[site].width)
        gates = {site: gate for site, gate in self.model.conditional_on.items() if gate in held}
        return Elbo(self.joint._replace(parts=parts), summed, gates, bound=True)

    def _points(self, rng: np.random.Generator) -> dict[str, Array]:
        return {site: one.probes(self.broad[site], _POINTS, rng, reach=0.4) for site, one in self.latents.items()}

    def summing_finding(self, rng: np.random.Generator) -> Finding:
        """Summing the extra sites out of the augmented program must give the marginalised one."""
        extra, points = [site for site in self.latents if site not in self.marginalised.latent], self._points(rng)
        kept = [{site: points[site][at] for site in self.marginalised.latent} for at in range(_POINTS)]
        try:
            found = self._summed(extra, points) if extra else [self.augmented.run(one).log_joint for one in kept]
        except Unreadable as reason:
            return Finding("marginalised", "inconclusive", f"the augmented program cannot be summed: {reason}")
        wanted = [self.marginalised.run(one).log_joint for one in kept]
        return _agreement("marginalised", ("the augmented program, summed,", found), ("the marginalised one", wanted))

    def _summed(self, extra: list[str], points: Mapping[str, Array]) -> list[float]:
        if self.joint.unread or any(self.latents[site].continuous for site in extra):
            raise Unreadable(self.joint.unread or "it has continuous sites of its own")
        atoms, summed = self.joint.atoms, {site: self.totals.get(site) for site in extra}
        elbo, is_extra = Elbo(self.joint, summed), atoms.of_sites(extra)
        terms, table = Terms.joined([elbo.terms, elbo.rough]), atoms.table(points)
        if not elbo.can_sum(extra):
            raise Unreadable("it is not linear in its latent counts")
        table[is_extra], table[:2] = 1, 1
        summing = Locals(atoms, terms.slots, terms.forbidden, summed)
        return [values[~summing.involved].sum() + summing.log_sum(values) for values in terms.term_values(table).T]

    def frameworks_finding(self, rng: np.random.Generator) -> Finding:
        """Both forms must have the same log density in Pyro as in NumPyro, statement by statement."""
        from zipfact.inference.elementwise.in_pyro import PyroProgram

        points, found, wanted = self._points(rng), [], []
        forms: dict[Form, Program] = {"marginalised": self.marginalised, "augmented": self.augmented}
        for form, in_numpyro in forms.items():
            in_pyro = PyroProgram(partial(self.model.program("pyro", form=form), self.counts), {})
            in_pyro.survey()
            for at in range(_POINTS):
                values = {site: points[site][at] for site in in_numpyro.latent}
                ours, theirs = in_numpyro.run(values).log_densities, in_pyro.run(values).log_densities
                # Impossible entries count for a fixed amount, so that the others still show.
                wanted += [np.where(part <= IMPOSSIBLE, -1e3, part).sum() for _, part in sorted(ours.items())]
                found += [np.where(part <= IMPOSSIBLE, -1e3, part).sum() for _, part in sorted(theirs.items())]
        return _agreement("frameworks", ("a log density in Pyro", found), ("NumPyro", wanted))


def _agreement(name: str, first: tuple[str, list[float]], second: tuple[str, list[float]]) -> Finding:
    found, wanted = np.array(first[1]), np.array(second[1])
    if found.shape != wanted.shape:
        return Finding(name, "failed", "the two programs have different sample statements")
    differences = np.nan_to_num(np.abs(found - wanted) / np.maximum(np.abs(wanted), 1), nan=np.inf)
    if differences[at := differences.argmax()] > _TOLERANCE:
        return Finding(name, "failed", f"{first[0]} gives {found[at]:.12g} and {second[0]} {wanted[at]:.12g}")
    return Finding(name, "passed", f"{first[0]} agrees with {second[0]}, to {max(differences.max(), 1e-16):.0e}")
