"""The statistics of a state's blocks, and the messages that terms send to them."""

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any

import numpy as np

from zipfact.inference.compiler.contraction import PLAIN, Sum
from zipfact.inference.compiler.joint import NODES, statistics_in
from zipfact.inference.compiler.terms import Atom, Poly, Source, Statistic, Subscripts, Term, Variable
from zipfact.inference.kernels.broadcasts import Product, sum_of_products, summed_along
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.block_families import InverseGamma, Tabulated, outer_products
from zipfact.inference.posterior.families import Bernoulli, Dirichlet, Factor, Point, cooled
from zipfact.models.core.namespace import Array

Key = tuple[str, float]  # a statistic's name, and its power
# The coefficient of each statistic in the log joint, as products that add up to it and broadcast against it.
Natural = dict[Key, list[Product]]
Kept = dict[object, tuple[list[Array], Array]]  # arrays that outlast a state, each after those that it was made from

ENTRYWISE: dict[str, Callable[[Array], Array]] = {
    "value": np.positive,
    "complement": lambda x: 1 - x,
    "log": np.log,
    "log_complement": lambda x: np.log1p(-x),
}


class Expectations:
    """Called with a source and a power, as a `Sum` reads them. At Points they are the values of the statistics."""

    def __init__(
        self,
        blocks: Mapping[str, Factor],
        block_axes: Mapping[str, int],
        kernels: Kernels = PLAIN,
        kept: Kept | None = None,
    ) -> None:
        self.blocks, self._axes, self._kernels = dict(blocks), block_axes, kernels
        self._kept = {} if kept is None else kept
        self._known: dict[str, dict[Key, Array]] = {name: {} for name in blocks}
        self.symbols: dict[Source, Array] = {}

    def __call__(self, source: Source, power: float) -> Array:
        if not isinstance(source, Statistic):
            return self.symbols[source]
        known = self._known[source.variable.name]
        if (key := (source.name, power)) not in known:
            with np.errstate(divide="ignore", over="ignore"):
                known[key] = np.asarray(self._of(source.variable, *key))
        return known[key]

    def remembered(self, key: object, inputs: list[Array], make: Callable[[], Array]) -> Array:
        """What was last made for this key, if it was from these very arrays."""
        if key not in self._kept or not all(map(is_, inputs, self._kept[key][0])):
            self._kept.pop(key, None)  # so that the new array can have its memory
            self._kept[key] = inputs, make()
        return self._kept[key][1]

    def set(self, name: str, block: Factor) -> None:
        self.blocks[name], self._known[name] = block, {}

    def pretend(self, name: str, shares: Array) -> None:
        """Have a discrete site's indicators read as these, which need not add up to 1."""
        self._known[name] = {("indicator", 1): shares}

    def copy(self) -> "Expectations":
        other = Expectations(self.blocks, self._axes, self._kernels)
        other._known = dict(self._known)
        return other

    def cooled(self) -> "Expectations":
        """With the true expectations of any blocks from an annealed sweep."""
        return Expectations(
            {name: cooled(one) for name, one in self.blocks.items()}, self._axes, self._kernels, self._kept
        )

    def at_nodes(self, name: str, nodes: Array) -> "Expectations":
        other = self.copy()
        other.set(name, Tabulated(nodes, np.ones(nodes.shape), np.ones(nodes.shape)))
        return other

    def _of(self, variable: Variable, name: str, power: float) -> Array:
        block: Any = self.blocks[variable.name]
        if name == "exp_log" and power == 1 and isinstance(block, Dirichlet):
            return self.remembered(variable, [block.concentration], lambda: self._geometric_shares(block.concentration))
        if name.startswith("exp_"):
            is_ready = name == "exp_log" and hasattr(block, "geometric_mean")
            mean = block.geometric_mean if is_ready else np.exp(self._of(variable, name.removeprefix("exp_"), 1))
            return mean if power == 1 else mean**power
        if name == "outer":
            return outer_products(block, self._axes[variable.name])
        if isinstance(block, Tabulated):
            if name in ENTRYWISE:
                return (block.probs * ENTRYWISE[name](block.nodes) ** power).sum(-1)
            return block.nodes**power if name == "nodes" else block.probs
        if isinstance(block, Point):
            return self._at_point(variable, block, name, power)
        if name == "indicator":
            return np.stack([1 - block.probs, block.probs], -1) if isinstance(block, Bernoulli) else block.probs
        if name == "value" and power == 2:
            return block.mean**2 + block.variance
        if name == "value" and isinstance(block, InverseGamma):
            return block.shape / block.rate
        if (
            name == "log" and np.min(vars(block).get("geometric_mean", 0), initial=1) > 1e-30
        ):  # quicker, where it is ready
            return np.broadcast_to(np.log(block.geometric_mean), variable.shape)
        names = {"value": "mean", "log": "log_mean", "pair": "pairs", "inverse": "precision"}
        found = getattr(block, names.get(name, name))
        return np.broadcast_to(found, variable.shape) if name in ENTRYWISE else found

    def _geometric_shares(self, concentration: Array) -> Array:
        """exp E[log x] of a Dirichlet is that of its Gammas over that of their sum."""
        parts, wholes = gammas_of(concentration, self._kernels)
        _, of_wholes = self._kernels.gamma_moments(wholes, 1.0)
        return self._kernels.gamma_moments(parts, of_wholes)[1].reshape(concentration.shape)

    def _at_point(self, variable: Variable, block: Point, name: str, power: float) -> Array:
        value = np.asarray(block.value)
        if name in ENTRYWISE:
            found = value if name == "value" else block.log_mean if name == "log" else ENTRYWISE[name](value)
            return found if power == 1 else found**power
        if name in ("nodes", "weights"):
            return value[..., None] ** (power if name == "nodes" else 0.0)
        if name in ("log_det", "inverse"):
            return np.linalg.slogdet(value)[1] if name == "log_det" else np.linalg.inv(value)
        flags = np.eye(variable.states)[value.astype(int)]
        if name == "indicator":
            return flags
        return np.roll(flags, 1, self._axes[variable.name])[..., :, None] * flags[..., None, :]


def gammas_of(concentration: Array, kernels: Kernels) -> tuple[Array, Array]:
    """The shapes of the Gammas behind a Dirichlet, (n_rows, size), and those of their sums, (n_rows, 1)."""
    parts = kernels.cast(concentration.reshape(-1, concentration.shape[-1]))
    return parts, summed_along(kernels, (parts,), 1)[:, None]


def shape_of(atom: Atom, block_axes: Mapping[str, int]) -> tuple[int, ...]:
    """Of the array of a statistic."""
    variable = atom.variable
    if atom.is_a("outer"):
        return (*variable.shape, variable.shape[block_axes[variable.name]])
    if atom.is_a("log_det"):
        return variable.shape[:-2]
    more = len(atom.subscripts) - len(variable.shape)
    return (*variable.shape, *[variable.states if variable.support == "finite" else NODES] * more)


class Messages:
    """The coefficients of each site's statistics in some terms, planned when they are first asked for."""

    def __init__(self, poly: Poly, block_axes: Mapping[str, int], kernels: Kernels) -> None:
        self._poly, self._axes, self._kernels = poly, block_axes, kernels
        self._sums: dict[tuple[str, str | None], dict[Key, Sum]] = {}
        self.sites = {atom.variable.name for term in poly for atom in statistics_in(term)}

    def to(self, site: str, partner: str | None = None) -> dict[Key, Sum]:
        """With a partner, the coefficient of the product of the two sites' values, with the axes of both."""
        if (site, partner) not in self._sums:
            found: dict[Key, tuple[list[Term], list[Subscripts], tuple[int, ...]]] = {}
            for term in self._poly:
                own = {atom.variable.name: atom for atom in statistics_in(term)}
                if site in own and (partner is None or partner in own):
                    atoms = [own[name] for name in (site, partner) if name]
                    shape = tuple(size for atom in atoms for size in shape_of(atom, self._axes))
                    terms, outs, _ = found.setdefault((atoms[0].name, atoms[0].power), ([], [], shape))
                    terms.append(term.without(*atoms))
                    outs.append(tuple(one for atom in atoms for one in atom.subscripts))
            sums = {key: Sum(tuple(terms), outs, shape, self._kernels) for key, (terms, outs, shape) in found.items()}
            self._sums[site, partner] = sums
        return self._sums[site, partner]

    def add_to(self, natural: Natural, request: "Request", read: Expectations) -> None:
        for key, total in self.to(request.site, request.partner).items():
            if request.is_on_nodes == (key[0] == "weights"):
                natural.setdefault(key, []).extend(total.products(read))


class Request:
    """Which messages are wanted: to a site, or to a pair of them; and either those at its nodes or the rest."""

    def __init__(self, site: str, partner: str | None = None, is_on_nodes: bool = False) -> None:
        self.site, self.partner, self.is_on_nodes = site, partner, is_on_nodes


def total(
    natural: Natural, name: str, power: float = 1, plus: float = 0.0, times: float = 1, kernels: Kernels = PLAIN
) -> Array:
    """times × (the coefficient + plus)."""
    products = [(plus,)] * bool(plus) + natural.get((name, power), [])
    return sum_of_products(kernels, [(times, *product) for product in products])
