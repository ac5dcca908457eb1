"""A program's log joint as terms, trusted only once it reproduces the framework's own numbers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from zipfact.errors import listing
from zipfact.inference.elementwise.atoms import IMPOSSIBLE, Atoms, Unreadable
from zipfact.inference.elementwise.functions import merged, opaque
from zipfact.inference.elementwise.latents import Latent
from zipfact.inference.elementwise.programs import Program
from zipfact.inference.elementwise.terms import Terms
from zipfact.inference.posterior.families import Factor
from zipfact.models.core.namespace import Array

_GUARD_POINTS = 6
_GUARD_TOLERANCE = 1e-6


class Joint(NamedTuple):
    atoms: Atoms
    parts: dict[str, Terms]  # each sample statement's log density
    unread: str | None  # why the program is one opaque atom, if it is


def read_joint(program: Program, latents: Mapping[str, Latent], q: Mapping[str, Factor]) -> Joint:
    """`q` says where the sites' values are likely to be, and holds the totals of splits."""
    program.require_fixed_density()
    rng = np.random.default_rng(0)
    points = {site: _guard_points(latent, q[site], rng) for site, latent in latents.items()}
    with np.errstate(all="ignore"):
        try:
            if program.truncated:
                raise Unreadable(f"the support of {listing(program.truncated)} depends on a latent")
            atoms = Atoms(latents, q, rng)
            symbols = {site: Terms.of_site(atoms, site) for site in latents}
            read = program.read(symbols, {site: values[0] for site, values in points.items()})
            any_terms = next(iter(symbols.values()))
            parts = {name: _resolved(any_terms.as_terms(part)) for name, part in read.items()}
            _guard(program, parts, atoms.table(points), points)
            return Joint(atoms, parts, None)
        except Exception as error:  # whatever stops the reading, the program can still be run
            reason = str(error) if isinstance(error, Unreadable) else f"reading it failed with {error!r}"
            atoms = Atoms(latents, q, rng)
            return Joint(atoms, {"program": _unread(program, atoms)}, reason)


def _unread(program: Program, atoms: Atoms) -> Terms:
    """The whole log joint as one atom."""
    sites = {site: Terms.of_site(atoms, site) for site in atoms.latents}
    flat, ends = Terms.joined(list(sites.values())), np.cumsum([one.size for one in sites.values()])[:-1]

    def log_joint(column: Array) -> float:
        parts = zip(sites.items(), np.split(column, ends), strict=True)
        return program.run({site: part.reshape(one.shape) for (site, one), part in parts}).log_joint

    def each(inputs: Array) -> Array:
        return np.array([[log_joint(column) for column in inputs.T]])

    return opaque(each, flat, each(flat.values(atoms.probes))).reshape(())


def _guard_points(latent: Latent, factor: Factor, rng: np.random.Generator) -> Array:
    """Fresh values near q. Half of the discrete ones are drawn from it, since others may all be impossible."""
    points = latent.probes(factor, _GUARD_POINTS, rng, reach=0.5)
    if not latent.continuous:
        points[::2] = latent.draws(factor, len(points[::2]), rng)
    return points


def _resolved(part: Terms) -> Terms:
    """An entry's opaque terms may add up to something plain, as the pieces of a log-sum-exp do."""
    if not part.opaque.any():
        return part
    together = merged(part.only(part.opaque))
    plain = np.bincount(together.entry, together.opaque, part.size) == 0
    return part.only(~(part.opaque & plain[part.entry])) + together.only(plain[together.entry])


def _guard(program: Program, parts: Mapping[str, Terms], table: Array, points: Mapping[str, Array]) -> None:
    runs = [program.run({site: values[at] for site, values in points.items()}) for at in range(_GUARD_POINTS)]
    for name, part in parts.items():
        wanted = np.column_stack([np.ravel(run.log_densities[name]) for run in runs])
        found, wanted = np.maximum(part.values(table), IMPOSSIBLE), np.maximum(wanted, IMPOSSIBLE)
        if found.shape != wanted.shape or not np.allclose(found, wanted, _GUARD_TOLERANCE, _GUARD_TOLERANCE):
            raise Unreadable(f"the log density of {name!r} could not be reproduced term by term")
