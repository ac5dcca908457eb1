"""A log joint made ready for sweeps: each site's target given the others, and the ELBO."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from math import prod

import networkx as nx
import numpy as np
from scipy import linalg, special

from zipfact.inference.compiler.auxiliaries import Local, Streamed, on_stored_cells, require_whole_counts
from zipfact.inference.compiler.contraction import Sum
from zipfact.inference.compiler.expectations import Expectations, Kept, Messages, Natural, Request, gammas_of, total
from zipfact.inference.compiler.joint import Joint, statistics_in
from zipfact.inference.compiler.rules import Given, Rule, covariance_of, entropy, precision_of
from zipfact.inference.compiler.splits import split_of
from zipfact.inference.compiler.terms import Index, Term, Variable
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Dirichlet, Factor, Gamma, Point
from zipfact.inference.protocol import Step
from zipfact.models.core.namespace import Array

Group = tuple[str, ...]  # sites that are updated at once

_MAX_JOINT = 500  # entries of Normal sites that are solved for together


def normal_groups(joint: Joint, rules: Mapping[str, Rule]) -> list[Group]:
    """Normal sites that are jointly Normal too, as an intercept and slopes are. One at a time they would crawl."""
    sizes = {one.name: prod(one.shape) for one in joint.variables if rules[one.name].name.endswith("Normal")}
    graph, products = nx.Graph(), set[str]()
    for _, term in joint.every_term():
        atoms = [atom for atom in statistics_in(term) if atom.variable.name in sizes]
        graph.add_edges_from(combinations([atom.variable.name for atom in atoms], 2))
        if sum(atom.power + atom.is_a("outer") for atom in atoms) > 2:
            products |= {atom.variable.name for atom in atoms}
    groups = [tuple(name for name in sizes if name in part) for part in nx.connected_components(graph)]
    return [one for one in groups if not products & {*one} and sum(map(sizes.__getitem__, one)) <= _MAX_JOINT]


@dataclass(eq=False)
class JointNormal(Factor):
    pull: Array
    precision: Array

    @cached_property
    def mean(self) -> Array:
        return linalg.cho_solve((self._root, True), self.pull, check_finite=False)

    @cached_property
    def _root(self) -> Array:
        return np.linalg.cholesky(self.precision)

    def log_density(self, values: Array) -> float:
        """Up to a constant that depends only on their number."""
        return float(np.log(np.diag(self._root)).sum() - np.sum((self._root.T @ (values - self.mean)) ** 2) / 2)

    def draw(self, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal(len(self.pull))
        return self.mean + linalg.solve_triangular(self._root, noise, lower=True, trans="T", check_finite=False)


class Engine:
    def __init__(self, joint: Joint, rules: Mapping[str, Rule], kernels: Kernels) -> None:
        self.joint, self.rules, self.kernels = joint, rules, kernels
        self.variables = {variable.name: variable for variable in joint.variables}
        self._messages = Messages(joint.plain, joint.block_axes, kernels)
        self.locals: list[Local] = []
        for auxiliary in map(on_stored_cells, joint.auxiliaries):
            require_whole_counts(auxiliary, kernels)
            self.locals.append(split_of(auxiliary, kernels) or Streamed(auxiliary, joint.block_axes, kernels))
        self.on_nodes = {site for site, name in joint.sites_by_statistic() if name == "weights"}

    def expectations(self, blocks: Mapping[str, Factor], kept: Kept | None = None) -> Expectations:
        return Expectations(blocks, self.joint.block_axes, self.kernels, kept)

    def release(self) -> None:
        for local in self.locals:
            local.release()

    def _gathered(self, request: Request, read: Expectations, state: Expectations) -> Natural:
        natural: Natural = {}
        self._messages.add_to(natural, request, read)
        for local in self.locals:
            if request.site in local.inside or request.site in local.outside:
                local.add_to(natural, request, read, state)
        return natural

    def _given(self, site: str, natural: Natural, state: Expectations) -> Given:
        def on_nodes(nodes: Array) -> Array:
            return total(self._gathered(Request(site, None, True), state.at_nodes(site, nodes), state), "weights")

        axis = self.joint.block_axes.get(site, 0)
        return Given(
            self.variables[site],
            natural,
            state.blocks[site],
            axis,
            on_nodes if site in self.on_nodes else None,
            self.kernels,
        )

    def natural(self, group: Group, state: Expectations) -> Natural:
        """It adds up over minibatches. Of several Normal sites it is one vector and one matrix."""
        if len(group) == 1:
            return self._gathered(Request(group[0]), state, state)
        pull, matrix = self.gaussian(group, state)
        return {("value", 1): [(pull,)], ("outer", 1): [(matrix,)]}

    def gaussian(self, group: Group, state: Expectations) -> tuple[Array, Array]:
        """Precision × mean, and the precision, of all the entries of some Normal sites given the other sites."""
        each = [self._gathered(Request(site), state, state) for site in group]
        givens = list(map(partial(self._given, state=state), group, each))
        pull, spans = np.concatenate([given.whole("value").ravel() for given in givens]), self._spans(group)
        matrix = np.zeros((len(pull), len(pull)))
        for given, span in zip(givens, spans.values(), strict=True):
            matrix[span, span] = _as_matrix(given, given.variable.name in self.joint.block_axes)
        for first, second in combinations(group, 2):
            if found := self._gathered(Request(first, second), state, state):
                shape = (*self.variables[first].shape, *self.variables[second].shape)
                rows, columns = spans[first], spans[second]
                cross = np.broadcast_to(total(found, "value"), shape).reshape(rows.stop - rows.start, -1)
                matrix[rows, columns], matrix[columns, rows] = -cross, -cross.T
                pull[rows] -= cross @ np.ravel(state.blocks[second].mean)
                pull[columns] -= cross.T @ np.ravel(state.blocks[first].mean)
        return pull, matrix

    def _spans(self, group: Group) -> dict[str, slice]:
        ends = np.cumsum([0, *(prod(self.variables[site].shape) for site in group)]).tolist()
        return {site: slice(low, high) for site, low, high in zip(group, ends[:-1], ends[1:], strict=True)}

    def update(self, group: Group, state: Expectations, step: Step, natural: Natural | None = None) -> None:
        """Pass the sites through the step, given the state or else given their natural parameters."""
        natural = self.natural(group, state) if natural is None else natural
        if len(group) == 1:
            (site,) = group
            state.set(site, step(site, self.rules[site].target(self._given(site, natural, state))))
        else:
            self._update_together(group, state, step, total(natural, "value"), total(natural, "outer"))
        for local in self.locals:
            if local.outside.intersection(group):
                local.release()

    def _update_together(self, group: Group, state: Expectations, step: Step, pull: Array, precision: Array) -> None:
        """A joint draw; or under a q that keeps the sites apart, their best means and each one's own precision."""
        covariance_of(precision, ", ".join(group))
        found = step("+".join(group), JointNormal(pull, precision))
        for site, span in self._spans(group).items():
            variable = self.variables[site]
            if isinstance(found, Point):
                state.set(site, Point(found.value[span].reshape(variable.shape)))
                continue
            own, axis = precision[span, span], self.joint.block_axes.get(site)
            natural: Natural = {("value", 1): [((own @ found.mean[span]).reshape(variable.shape),)]}
            if axis is None:
                natural["value", 2] = [(-0.5, np.diag(own).reshape(variable.shape))]
            else:
                rows, columns = _block_places(variable, axis)
                natural["outer", 1] = [(-0.5, np.moveaxis(own[rows, columns], -2, axis))]
            state.set(site, step(site, self.rules[site].target(self._given(site, natural, state))))

    @cached_property
    def _objective(self) -> tuple[Sum, dict[str, float]]:
        """The plain terms, less any (a − 1) Σ log x of a Gamma or Dirichlet site, which goes with its entropy."""

        def site_of(term: Term) -> str | None:
            atom = term.atoms[0] if len(term.atoms) == 1 else None
            if atom and atom.is_a("log") and not atom.arguments and term.coefficient > -1:
                is_whole = all(isinstance(one, Index) for one in atom.subscripts) and len({*atom.subscripts}) == len(
                    atom.subscripts
                )
                has_kernel = self.rules[atom.variable.name].name in ("Gamma", "Dirichlet")
                return atom.variable.name if is_whole and has_kernel else None
            return None

        shapes, terms = dict[str, float](), []
        for term in self.joint.plain:
            if (site := site_of(term)) and site not in shapes:
                shapes[site] = term.coefficient + 1
            else:
                terms.append(term)
        return Sum(tuple(terms), (), kernels=self.kernels), shapes

    def objective(self, state: Expectations, own: Collection[str] | None = None) -> float:
        """With the entropies of all the state's sites, or else of `own`."""
        (terms, shapes), state = self._objective, state.cooled()
        value = float(terms(state)) + sum(local.bound(state) for local in self.locals)
        for site, block in state.blocks.items():
            shape, size = shapes.get(site, 1.0), prod(self.variables[site].shape)
            is_own = own is None or site in own
            if is_own and isinstance(block, Gamma):
                means = np.broadcast_to(block.mean, self.variables[site].shape)
                whole = self.kernels.column_totals(means.reshape(len(means), -1)) if means.ndim > 1 and size else means
                value += np.sum(whole, dtype=np.float64) + size * special.gammaln(shape)
                value -= block.divergence_from_gamma(self.kernels, shape, 1.0)
            elif is_own and isinstance(block, Dirichlet):
                parts, wholes = gammas_of(block.concentration, self.kernels)
                for own_shapes, prior, sign in (parts, shape, 1), (wholes, shape * parts.shape[1], -1):
                    divergence = self.kernels.gamma_divergence(own_shapes, 1.0, prior, 1.0)
                    value += sign * (own_shapes.size * special.gammaln(prior) - divergence)
            elif site in shapes:
                value += (shape - 1) * np.sum(block.log_mean, dtype=np.float64)  # type: ignore[attr-defined]
            elif is_own:
                value += entropy(block)
        return float(value)


def _block_places(variable: Variable, axis: int) -> tuple[Array, Array]:
    places = np.moveaxis(np.arange(prod(variable.shape)).reshape(variable.shape), axis, -1)
    return places[..., :, None], places[..., None, :]


def _as_matrix(given: Given, has_blocks: bool) -> Array:
    """The precision of all of a Normal site's entries."""
    if not has_blocks:
        return np.diag(given.whole("value", 2, times=-2).ravel())
    matrix = np.zeros((prod(given.variable.shape),) * 2)
    matrix[_block_places(given.variable, given.axis)] = precision_of(given)
    return matrix
