"""The ELBO of a log joint under a factorised q, and the update of each site that it implies.

The expectation of a term is the product of its atoms' expectations, provided that they belong to different units
and each is known. Any other term is *rough*, and left to Monte Carlo.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.inference.elementwise.atoms import incidence
from zipfact.inference.elementwise.bounds import bounded
from zipfact.inference.elementwise.joint import Joint
from zipfact.inference.elementwise.latents import Discrete, NormalLatent, SplitLatent
from zipfact.inference.elementwise.locals import VIOLATED, Locals, Totals
from zipfact.inference.elementwise.terms import Terms
from zipfact.inference.posterior.families import Bernoulli, Factor, Normal
from zipfact.models.core.namespace import Array

Q = Mapping[str, Factor]
_MAX_PASSES = 1000
_VALUE_DRAWS = 1000
_TABLE_VALUES = 5_000_000


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error; 0 if the value is exact
    magnitude: float = 0.0  # the sum of its terms' sizes, which its rounding follows


class _Uses(NamedTuple):
    """Where the terms are linear in one site's sufficient statistics: once for each slot that holds one."""

    term: Array
    atom: Array
    others: Array  # the term's slots, with this one emptied
    rough: Terms  # the other terms that depend on the site


class Elbo:
    """
    Args:
        summed: discrete sites that q lacks, and that are held jointly at their optimum, with the totals of splits.
        gates: {site: gate}. The site's factor is then the one given an open gate; given a shut one it is the prior.
        bound: put the Jaakkola-Jordan bound in place of each softplus.
    """

    def __init__(
        self,
        joint: Joint,
        summed: Mapping[str, Totals | None],
        gates: Mapping[str, str] | None = None,
        bound: bool = False,
    ) -> None:
        self.joint, self.atoms, self.summed, self.gates = joint, joint.atoms, summed, dict(gates or {})
        atoms, parts = self.atoms, dict(joint.parts)
        self.latents = atoms.latents
        for site, gate in self.gates.items():
            is_open = Terms.of_site(atoms, gate)
            parts[site] = parts[site] * is_open
        self.bounds = []
        for name in parts if bound else ():
            parts[name], bounds = bounded(parts[name])
            self.bounds += [bounds] if bounds else []
        # A multinomial's entropy holds E[Σ log x!], which is counted here so that it can cancel.
        splits = [one for one in self.latents.values() if isinstance(one, SplitLatent)]
        factorials = [atoms.kinds(one.name)[1][np.broadcast_to(one.known, one.size)] for one in splits]
        terms = (
            Terms.joined([*parts.values(), *(Terms.of_atoms(atoms, one) for one in factorials)]).sum().in_statistics()
        )

        known = np.arange(len(atoms)) < atoms.n_statistics
        for numbers in factorials:
            known[numbers] = False
        for bounds in self.bounds:
            known[bounds.numbers] = True
        units = np.sort(self._units(terms.slots), axis=1)
        shared_unit = ((units[:, 1:] == units[:, :-1]) & (units[:, 1:] >= 0)).any(axis=1)
        is_rough = shared_unit | ~(known[terms.slots] & (terms.powers == 1)).all(axis=1)
        self.terms, self.rough = terms.only(~is_rough), terms.only(is_rough)
        self.forbidden = self.terms.forbidden
        self.locals = Locals(atoms, self.terms.slots, self.forbidden, summed) if summed else None
        self._uses: dict[str, _Uses] = {}

    @property
    def exact(self) -> bool:
        return not len(self.rough.entry)

    def can_sample(self, rough: Terms) -> bool:
        """Whether Monte Carlo can take these terms: it draws from q, which lacks the summed sites."""
        return not self.gates and not self.bounds and not self._depends(rough, list(self.summed)).any()

    def can_sum(self, sites: list[str]) -> bool:
        """Whether, at given values of the other sites, the rough terms too are linear in these discrete ones."""
        atoms, rough = self.atoms, self.rough
        opaque = np.arange(len(atoms)) >= atoms.n_statistics
        hidden = opaque & (atoms.basis @ atoms.of_sites(sites)[: atoms.n_statistics])
        hidden[atoms.log_factorial[atoms.log_factorial > 0]] = True
        return not (hidden[rough.slots] | (atoms.of_sites(sites)[rough.slots] & (rough.powers != 1))).any()

    def _units(self, slots: Array) -> Array:
        return self.atoms.unit[np.where(slots < self.atoms.n_statistics, slots, 0)]

    def _depends(self, terms: Terms, sites: list[str]) -> Array:
        return terms.term_basis() @ self.atoms.of_sites(sites)[: self.atoms.n_statistics]

    def uses(self, site: str) -> _Uses:
        if site not in self._uses:
            slots, in_site = self.terms.slots, self.atoms.of_sites([site])[self.terms.slots]
            sufficient = np.zeros(len(self.atoms), bool)
            sufficient[self.atoms.numbers[site][:, self.latents[site].natural_columns]] = True
            strange = (in_site & ~sufficient[slots]).any(axis=1)
            term, at = np.nonzero(in_site & ~strange[:, None])
            others = slots[term]
            others[np.arange(len(term)), at] = 0
            rough = Terms.joined([self.rough.only(self._depends(self.rough, [site])), self.terms.only(strange)])
            self._uses[site] = _Uses(term, slots[term, at], others, rough)
        return self._uses[site]

    def is_conjugate(self, site: str) -> bool:
        return not len(self.uses(site).rough.entry)

    def neighbours(self, site: str) -> sparse.csr_array:
        """Which of the site's units share a term."""
        uses, first = self.uses(site), self.atoms.unit[self.atoms.numbers[site][0, 0]]
        use, at = np.nonzero(self.atoms.of_sites([site])[uses.others])
        rows, columns = self.atoms.unit[uses.atom[use]] - first, self.atoms.unit[uses.others[use, at]] - first
        return incidence(rows, columns, (self.latents[site].size,) * 2)

    def _expectations(self, q: Q) -> tuple[Array, Array]:
        """Of every atom, and then with the bounds tightened too."""
        plain = self.atoms.expectations({site: factor for site, factor in q.items() if site not in self.summed})
        tightened = plain.copy()
        for bounds in self.bounds:
            tightened[bounds.numbers] = bounds.tightest(plain)
        return plain, tightened

    def weights(self, q: Q) -> Array:
        """For each term, what the summed sites and the bounds contribute when they are at their optimum for q."""
        plain, tightened = self._expectations(q)
        slots = self.terms.slots
        weights = np.where(slots >= self.atoms.n_statistics, tightened[slots], 1).prod(axis=1)
        if self.locals is None:
            return weights
        return weights * self.locals.weights(self.terms.coefficient * plain[slots].prod(axis=1) * weights)

    def value(self, q: Q) -> Estimate:
        values = self.terms.coefficient * self._expectations(q)[1][self.terms.slots].prod(axis=1)
        plain = np.ones(len(values), bool) if self.locals is None else ~self.locals.involved
        if values[plain & self.forbidden].sum() > VIOLATED:
            return Estimate(-np.inf, 0.0)
        total = values[plain & ~self.forbidden].sum() + (0 if self.locals is None else self.locals.log_sum(values))
        for site in self.latents.keys() - self.summed.keys():
            share = np.ravel(q[self.gates[site]].mean) if site in self.gates else 1
            total += np.sum(share * self.latents[site].entropy(q[site]))
        magnitude = float(np.abs(values[~self.forbidden]).sum())
        if self.exact:
            return Estimate(float(total), 0.0, magnitude)
        if not self.can_sample(self.rough):
            return Estimate(np.nan, np.inf)
        rng = np.random.default_rng(0)  # the same draws for every q, so that two estimates can be compared
        tables = (self.atoms.table(self.draws(q, size, rng)) for size in self.batches(_VALUE_DRAWS))
        rough = np.concatenate([self.rough.values(table)[0] for table in tables])
        return Estimate(float(total + rough.mean()), float(rough.std() / np.sqrt(len(rough))), magnitude)

    def batches(self, n_draws: int) -> Iterator[int]:
        """Sizes that add up to `n_draws` and keep a table small."""
        size = max(_TABLE_VALUES // len(self.atoms), 1)
        return (min(size, n_draws - done) for done in range(0, n_draws, size))

    def draws(self, q: Q, n_draws: int, rng: np.random.Generator) -> dict[str, Array]:
        return {
            site: np.zeros((n_draws, *one.shape)) if site in self.summed else one.draws(q[site], n_draws, rng)
            for site, one in self.latents.items()
        }

    def natural(self, site: str, q: Q, weights: Array, earlier: Factor | None = None, order: int = 1) -> Array:
        """The weight of each sufficient statistic in the terms that are not rough; −∞ for a state that is ruled out.

        With `earlier`, a unit sees that factor in the units before it (after it, if `order` is −1), q in the rest.
        """
        values, forbidden = self._pulls(site, q, weights, earlier, order), self.forbidden[self.uses(site).term]
        natural = self._by_statistic(site, np.where(forbidden, 0, values))
        if not self.latents[site].continuous:
            barred = self._by_statistic(site, np.where(forbidden, values, 0))
            natural[barred > barred.min(axis=1, keepdims=True) + VIOLATED] = -np.inf
        return natural

    def magnitude(self, site: str, q: Q, weights: Array) -> Array:
        """As `natural` with the size of each term, whatever its sign. Rounding follows this."""
        forbidden = self.forbidden[self.uses(site).term]
        return self._by_statistic(site, np.where(forbidden, 0, np.abs(self._pulls(site, q, weights))))

    def _pulls(self, site: str, q: Q, weights: Array, earlier: Factor | None = None, order: int = 1) -> Array:
        """For each use of the site, the expectation of the rest of its term."""
        uses = self.uses(site)
        if site in self.gates:
            # Every term holds the gate once, and those of splits hold it through `weights`, where it is surely open.
            q = {**q, self.gates[site]: Bernoulli(np.ones(self.latents[site].shape))}
        expected = self._expectations(q)[0][uses.others]
        if earlier is not None:
            before = order * self._units(uses.others) < order * self.atoms.unit[uses.atom, None]
            expected = np.where(before, self._expectations({**q, site: earlier})[0][uses.others], expected)
        return self.terms.coefficient[uses.term] * weights[uses.term] * expected.prod(axis=1)

    def _by_statistic(self, site: str, pulls: Array) -> Array:
        numbers = self.atoms.numbers[site]
        by_atom = np.bincount(self.uses(site).atom - numbers[0, 0], pulls, numbers.size)
        return by_atom.reshape(numbers.shape)[:, self.latents[site].natural_columns].astype(float)

    def target(self, site: str, q: Q, weights: Array, earlier: Factor | None = None, order: int = 1) -> Factor:
        """Each unit's optimum given everything else. A gate's is that with its gated site at its own optimum."""
        behind = {gated: self.target(gated, q, weights) for gated, gate in self.gates.items() if gate == site}
        natural = self.natural(site, {**q, **behind}, weights, earlier, order)
        for gated, factor in behind.items():
            natural[:, 1] += self.latents[gated].entropy(factor)
        return self.latents[site].from_natural(natural, q[site])

    def optimum(self, site: str, q: Q, weights: Array, passes: int = _MAX_PASSES) -> Factor:
        """The site's optimum given the other sites. Units that share terms are updated in turn until they settle."""
        neighbours, latent = self.neighbours(site), self.latents[site]
        if not neighbours.nnz:
            return self.target(site, q, weights)
        if isinstance(latent, NormalLatent) and (solved := self._solved(site, q, weights)) is not None:
            return solved
        colours, factor = _colours(neighbours), q[site]
        natural = self.natural(site, q, weights)
        for done in range(passes):
            before = natural.copy()
            for colour in range(colours.max() + 1):
                chosen = colours == colour
                natural[chosen] = self.natural(site, {**q, site: factor}, weights)[chosen]
                factor = _mixed(factor, latent.from_natural(natural, factor), chosen)
            if done and np.allclose(natural, before, 1e-13, 1e-13):
                break
        return factor

    def _solved(self, site: str, q: Q, weights: Array) -> Factor | None:
        """Where the log joint is a quadratic form in a Normal site, the means solve a linear system."""
        uses, values = self.uses(site), self.atoms.kinds(site)[0].ravel()
        in_site = self.atoms.of_sites([site])[uses.others]
        pairs = np.flatnonzero(in_site.any(axis=1))
        own, partner = uses.atom[pairs], (uses.others * in_site).max(axis=1)[pairs]
        if in_site.sum(axis=1).max() > 1 or not np.isin([own, partner], values).all():
            return None
        rest = self._expectations(q)[0][uses.others[pairs] * ~in_site[pairs]].prod(axis=1)
        strength = self.terms.coefficient[uses.term[pairs]] * weights[uses.term[pairs]] * rest
        places = np.searchsorted(values, own), np.searchsorted(values, partner)
        coupling = sparse.csr_array((strength, places), shape=(len(values), len(values)))
        pull, precision = (self.natural(site, q, weights) * [1, -2]).T
        means = sparse.linalg.spsolve(
            (sparse.diags_array(precision) - coupling).tocsc(), pull - coupling @ np.ravel(q[site].mean)
        )
        return Normal(*np.reshape([means, precision**-0.5], (2, *self.latents[site].shape)))

    def allowed(self, q: Q) -> dict[str, Factor]:
        """q without any probability on states that the program rules out."""
        q = dict(q)
        for site in q if self.forbidden.any() else ():
            if isinstance(latent := self.latents[site], Discrete):
                possible = self.natural(site, q, self.weights(q)) != -np.inf
                chances = latent.chances(q[site]) * possible
                chances = np.where(chances.any(axis=1, keepdims=True), chances, possible)
                q[site] = latent.with_chances(chances / chances.sum(axis=1, keepdims=True), q[site])
        return q


def _colours(neighbours: sparse.csr_array) -> Array:
    """Units of one colour share no term, so they can be updated at once."""
    colours = np.full(neighbours.shape[0], -1)
    for unit in range(len(colours)):
        taken = set(colours[neighbours.indices[neighbours.indptr[unit] : neighbours.indptr[unit + 1]]].tolist())
        colours[unit] = next(colour for colour in range(len(taken) + 1) if colour not in taken)
    return colours


def _mixed(old: Factor, new: Factor, chosen: Array) -> Factor:
    """`new` in the chosen units."""
    pairs = zip(old.parameters.values(), new.parameters.values(), strict=True)
    return type(old)(*(np.where(np.repeat(chosen, a.size // len(chosen)).reshape(a.shape), b, a) for a, b in pairs))
