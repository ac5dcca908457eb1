"""One run of a program on abstract values, which leaves a jaxpr of each statement's log density."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import product
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.compiler.densities import Law, is_fraction, log_gates
from zipfact.inference.compiler.from_jaxpr import LEAF, Reader, Tensor
from zipfact.inference.compiler.functions import Algebra
from zipfact.inference.compiler.terms import Poly, Support, UnreadableError, Variable
from zipfact.inference.elementwise.programs import converted, mentions_pyro
from zipfact.inference.elementwise.statements import unwrapped
from zipfact.models.core.namespace import Array, has_pyro

_SUPPORTS: dict[str, Support] = {
    "Real": "real",
    "Simplex": "simplex",
    "PositiveDefinite": "matrix",
    "Boolean": "finite",
}
_TAKE_FRACTIONS = ("Poisson",)  # as the zoo's variational methods do


class Statement(NamedTuple):
    """Arrays of JAX during the run, and tensors after it.

    Attributes:
        outside: how many of each batch entry's values the distribution cannot have, where they are not masked.
        parameters: of an observed table's distribution, as `tables` reads them.
    """

    log_density: Any
    outside: Any
    value: Any
    parameters: dict[str, Any]


@dataclass
class Traced:
    framework: str
    algebra: Algebra
    arrays: dict[str, Array]
    variables: dict[str, Variable]
    statements: dict[str, Statement]
    families: dict[str, str]  # of the observed statements
    keeps_counts: bool
    _densities: dict[str, Poly] = field(default_factory=dict)

    def density(self, statement: str) -> Poly:
        if statement not in self._densities:
            self._densities[statement] = self.statements[statement].log_density.total()
        return self._densities[statement]

    def readable(self) -> Iterator[Poly]:
        for statement in self.statements:
            with suppress(UnreadableError, IndexError):
                yield self.density(statement)


@dataclass
class Run(ABC):
    """Attributes:
    form: how the arrays are handed over. A program that fails on one form is run on the next.
    """

    framework: ClassVar[str]
    forms: ClassVar[tuple[str, ...]]

    function: Callable[..., Any]
    data: Mapping[str, Any]
    arrays: Mapping[str, Array]
    form: str
    keeps_counts: bool
    seed: Array = None  # any tracer, which keeps a leaf from being evaluated
    tables: dict[str, Array] = field(default_factory=dict)
    latent: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)  # shape, and the name of the support
    bounds: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    observed: dict[str, str] = field(default_factory=dict)

    @abstractmethod
    def statements(self) -> dict[str, Statement]:
        """Run the program."""

    @abstractmethod
    def law(self, distribution: Any) -> Law: ...

    @abstractmethod
    def to_jax(self, value: Any) -> Array: ...

    def leaf(self, kind: str, name: str, shape: Any, dtype: Any = float) -> Array:
        return LEAF.bind(self.seed, kind=kind, name=name, shape=tuple(map(int, shape)), dtype=np.dtype(dtype))

    def arguments(self, dense: Callable[[Array], Any], abstract: Callable[[Array], Any]) -> dict[str, Any]:
        """A table stays a `Counts` for a zoo model's own program, which reads its stored pairs itself."""
        for name, array in self.arrays.items():
            if sparse.issparse(array):
                self.tables[name] = self.leaf("table", name, array.shape, array.dtype)
        given = converted(self.data, dense, keeps_numpy=self.form == "numpy")
        if self.keeps_counts:
            return dict(given)
        return {name: abstract(self.tables[name]) if name in self.tables else value for name, value in given.items()}

    def site(self, name: str, distribution: Any, shape: tuple[int, ...]) -> Array:
        """Declare a latent site."""
        if name in self.latent:
            raise InputError(f"Two sample statements are named {name!r}. Give each a name of its own.")
        law, support = self.law(distribution).base, _support_of(distribution)
        kind = type(support).__name__.strip("_")
        if law.family == "Delta":
            raise InputError(f"The latent site {name!r} is a Delta, which has no density. Use deterministic.")
        self.latent[name], self.bounds[name] = (shape, kind), self._bounds(support)
        return self.leaf("site", name, shape, int if kind == "Boolean" or kind.startswith("Integer") else float)

    def _bounds(self, support: Any) -> tuple[Array, Array]:
        kind = type(support).__name__.strip("_")
        low, high = (0.0, 1.0) if kind in ("Boolean", "Simplex") else (-np.inf, np.inf)
        if kind == "Multinomial":
            return jnp.zeros(()), jnp.full((), np.inf)
        low, high = getattr(support, "lower_bound", low), getattr(support, "upper_bound", high)
        return self.to_jax(low) * 1.0, self.to_jax(high) * 1.0

    def statement(self, name: str, distribution: Any, value: Any, is_observed: bool, weight: Array = 1.0) -> Statement:
        law, value = self.law(distribution), self.to_jax(value)
        if law.base.family == "Unit":
            return Statement(weight * law.through_wrappers(lambda unit: unit.log_factor), jnp.zeros(()), None, {})
        if not is_observed:
            return Statement(weight * law.log_density(value), jnp.zeros(()), None, {})
        unknown = next((f"{key} unknown" for key, table in self.tables.items() if table is value), "")
        if unknown in self.tables:
            while type(distribution).__name__ == "Independent":
                distribution = distribution.base_dist
            if distribution.event_shape:
                raise InputError(f"{name!r} observes counts with unknown cells, which need a density for each cell.")
            law, weight = self.law(distribution), weight * ~self.tables[unknown]
        self.observed[name] = law.base.kind

        def outside(base: Law) -> Array:
            support = _support_of(base.distribution)
            (low, high), kind = self._bounds(support), type(support).__name__
            faults = [~jnp.isfinite(value), value < low, value > high]
            if any(word in kind for word in ("Integer", "Boolean", "Multinomial")) and base.kind not in _TAKE_FRACTIONS:
                faults.append(is_fraction(value * 1.0))
            count = sum((fault * 1.0 for fault in faults), jnp.zeros(()))
            return count.sum(tuple(range(-len(base.distribution.event_shape), 0)))

        parameters = _parameters(law.base)
        if parameters:
            parameters["known"] = jnp.expand_dims(weight != 0, tuple(range(-len(distribution.event_shape), 0))) * 1.0
            for layer in (one for one in unwrapped(distribution) if getattr(one, "_mask", None) is not None):
                parameters["known"] *= jnp.expand_dims(
                    self.to_jax(layer._mask).astype(bool), tuple(range(-len(layer.event_shape), 0))
                )
        return Statement(weight * law.log_density(value), weight * law.through_wrappers(outside), value, parameters)


def _support_of(distribution: Any) -> Any:
    support = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def _parameters(law: Law) -> dict[str, Array]:
    """What predictions need of the distribution of a cell."""
    match law.kind:
        case "Poisson":
            return {"rate": law.rate}
        case "ZeroInflatedPoisson" if law.base_dist.base.kind == "Poisson":
            return {"rate": law.base_dist.base.rate, "exposure": jnp.exp(log_gates(law)[1])}
        case "GammaPoisson":
            return {"rate": law.concentration / law.rate, "shape": law.concentration}
        case "Multinomial" if law.given("probs"):
            return {"rate": law.probs}
        case "Bernoulli":
            return {"rate": law.probs if law.given("probs") else jax.nn.sigmoid(law.logits)}
        case "Normal":
            return {"rate": law.loc, "scale": law.scale}
    return {}


def arrays_in(data: Mapping[str, Any]) -> dict[str, Array]:
    """The arguments that are arrays of numbers, as NumPy's or as CSR with no stored zero."""
    arrays = {}
    for name, value in data.items():
        if isinstance(value, Counts):
            if value.unknown.nnz:
                arrays[f"{name} unknown"] = sparse.csr_array(value.unknown, dtype=bool)
            value = value.matrix
        if getattr(value, "is_sparse", False) or getattr(value, "is_sparse_csr", False):
            raise InputError(f"{name!r} is a sparse tensor. Give a SciPy matrix: the program still sees a tensor.")
        if sparse.issparse(value):
            if value.ndim != 2:
                raise InputError(f"The sparse argument {name!r} must have two axes.")
            table = sparse.csr_array(value, dtype=bool if value.dtype == bool else float)
            if not (table.has_canonical_format and table.data.all()):
                table = table.copy()
                table.sum_duplicates()
                table.eliminate_zeros()
            arrays[name] = table
        elif isinstance(array := converted(value, np.asarray), np.ndarray) and array.dtype.kind in "biuf":
            arrays[name] = array
    return arrays


def traced(function: Callable[..., Any], data: Mapping[str, Any]) -> Traced:
    """The framework is the first whose sample statements the program makes."""
    arrays, errors = arrays_in(data), dict[str, Exception]()
    has_counts = any(isinstance(value, Counts) for value in data.values())
    frameworks = sorted(["pyro"] * (has_pyro() and "pyro" in sys.modules) + ["numpyro"], reverse=True)
    for framework in frameworks:
        kind: type[Run] = import_module(f"zipfact.inference.compiler.in_{framework}").RUN
        for keeps_counts, form in product([False, True][: 1 + has_counts], kind.forms):
            run = kind(function, data, arrays, form, keeps_counts)
            try:
                found = _read(run)
            except InputError:
                raise
            except Exception as error:  # a program fails in any number of ways under the other framework
                errors.setdefault(framework, error)
                if run.latent or run.observed:
                    if isinstance(error, UnreadableError):
                        raise
                    frameworks[frameworks.index(framework) + 1 :] = []
            else:
                if found.statements:
                    return found
                break
    if not errors:
        raise InputError("The program makes no sample statement of NumPyro or of Pyro.")
    failure = errors.get("pyro" if mentions_pyro(function) else frameworks[-1], next(iter(errors.values())))
    if isinstance(failure, UnreadableError):
        raise failure
    if isinstance(failure, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        raise UnreadableError(
            "needs the value of a latent or a sparse table in Python or NumPy, as `if` and np.sum do"
        ) from failure
    raise InputError(f"program(**data) failed: {failure!r}") from failure


def _read(run: Run) -> Traced:
    order: list[str] = []

    def outputs(seed: Array) -> Any:
        run.seed = seed
        statements = run.statements()
        order.extend(statements)
        return statements, run.bounds

    with jax.enable_x64(True):
        closed, shapes = jax.make_jaxpr(outputs, return_shape=True)(np.zeros(()))
    jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    reader = Reader(algebra := Algebra(), run.arrays)
    tensors = reader.read(jaxpr, closed.consts, [reader.known(np.zeros(()))])
    statements, bounds = jax.tree.unflatten(jax.tree.structure(shapes), tensors)
    reader.variables |= {name: _variable(name, *about, *bounds[name]) for name, about in run.latent.items()}
    in_order = {name: statements[name] for name in order}
    return Traced(run.framework, algebra, dict(run.arrays), reader.variables, in_order, run.observed, run.keeps_counts)


def _variable(name: str, shape: tuple[int, ...], kind: str, *bounds: Tensor) -> Variable:
    if not all(bound.is_known for bound in bounds):
        raise UnreadableError(f"gives {name!r} a support that depends on another latent")
    low, high = (
        np.unique(bound.value).item() if np.ptp(np.nan_to_num(bound.value)) == 0 else bound.value for bound in bounds
    )
    is_from_zero = np.ndim(low) == np.ndim(high) == 0 and low == 0
    if kind in _SUPPORTS or (kind == "IntegerInterval" and is_from_zero):
        return Variable(name, shape, _SUPPORTS.get(kind, "finite"), low, high, kind == "Boolean")
    if kind.startswith("Integer") or kind == "Multinomial":
        raise UnreadableError(f"has the latent counts {name!r} (sum them out: the splits of a Poisson are derived)")
    if not (np.isfinite(low).all() or np.isfinite(high).all()):
        raise UnreadableError(f"gives {name!r} the support {kind}, for which there is no closed-form family")
    supports: dict[float, Support] = {np.inf: "positive", 1: "unit"}
    return Variable(name, shape, supports.get(high, "interval") if is_from_zero else "interval", low, high)
