"""The Jaakkola-Jordan bound, put in place of every softplus of a linear function that a log density subtracts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from zipfact.inference.elementwise.atoms import N_PROBES, incidence
from zipfact.inference.elementwise.functions import linear_in_statistics, merged
from zipfact.inference.elementwise.terms import Terms
from zipfact.models.core.namespace import Array


class Bounds(NamedTuple):
    """softplus(l) ≤ l/2 + ω (l² − t²)/2 + log(2 cosh(t/2)), with an atom for ω and one for the part without l."""

    squares: Terms  # l²
    numbers: Array  # the atoms, shape (2, n_bounds)

    def tightest(self, expectations: Array) -> Array:
        """The atoms' values at t² = E[l²]."""
        root = np.sqrt(self.squares.values(expectations[:, None])[:, 0])
        curvature = np.tanh(root / 2) / (2 * root)
        return np.array([curvature, np.logaddexp(root / 2, -root / 2) - curvature * root**2 / 2])


def bounded(part: Terms) -> tuple[Terms, Bounds | None]:
    """Each case of the discrete sites in each entry gets a bound of its own."""
    if not part.opaque.any():
        return part, None
    atoms, together = part.atoms, merged(part.only(part.opaque))
    opaque = together.slots[:, 0]
    with np.errstate(all="ignore"):
        fitting, logits = linear_in_statistics(atoms, np.log(np.expm1(-atoms.probes[opaque])), atoms.basis[opaque])
    if not fitting.all():
        return part, None
    size, nothing = len(opaque), np.zeros(0, int)
    numbers = atoms.add(
        lambda table: np.zeros((2 * size, table.shape[1])),
        incidence(nothing, nothing, (2 * size, atoms.n_statistics)),
        np.zeros((2 * size, N_PROBES)),
    ).reshape(2, size)
    squares = logits * logits
    bound = (logits + squares * Terms.of_atoms(atoms, numbers[0])) * 0.5 + Terms.of_atoms(atoms, numbers[1])
    cases = replace(
        together, shape=(size,), entry=np.arange(size), keys=together.keys * (together.slots != opaque[:, None])
    )
    lowered = part.only(~part.opaque) - (cases * bound).sum_into(together.entry, part.shape)
    return lowered, Bounds(squares.in_statistics(), numbers)
