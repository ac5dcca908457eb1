"""The posterior mean of a quantity, at listed pairs or on tiles of users × items.

A tile takes matrix products where the quantity has that form. The model's own code shows its form when it is run on
`_Tracer`, whose methods give terms in place of numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from zipfact.counts.table import Positions
from zipfact.inference.fit import Fit, served_inputs
from zipfact.inference.loops import COMPILED, Loops
from zipfact.inference.posterior.kinds import Factorised, Posterior
from zipfact.inference.posterior.quantities import CellPosterior, Quantity
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Grid, Sites
from zipfact.models.core.observations import Hurdle

# Narrowed in three steps, so that work on the items, and on a block of users, is done once for all of its tiles.
TileScores = Callable[[slice], Floats]  # from a run of the chosen columns to the scores, shape (n_rows, n_run)
BlockScores = Callable[[Positions], TileScores]  # from some rows
Scorer = Callable[[Positions], BlockScores]  # from the columns to choose among


def posterior_means(fit: Fit, quantity: Quantity, rows: Positions, columns: Positions) -> Floats:
    """At each pair, along the first axis."""
    inputs = served_inputs(fit)
    if len(rows) < sum(fit.counts.shape):
        view = CellPosterior.of_pairs(fit.model, fit.posterior, inputs, rows, columns)
    else:
        view = CellPosterior(fit.posterior, inputs, Cells(rows, columns))
    if fit.model.is_ensemble and quantity != fit.model.quantity("taste"):  # which takes each user's pairs together
        return view.mean(quantity)
    return view.mean(lambda sites, cells: cells.in_chunks(partial(quantity, sites)))


def scorer(model: Model, posterior: Posterior, inputs: Sites, quantity: Quantity, loops: Loops) -> Scorer:
    """On tiles."""
    if isinstance(posterior, Factorised):
        fast = fast_scorer(model, {**next(posterior.for_means()), **inputs}, quantity, loops)
        if fast is not None:
            return fast

    def tile(rows: Positions, columns: Positions) -> Floats:
        return CellPosterior.of_grid(model, posterior, inputs, rows, columns).mean(quantity)

    return lambda columns: lambda rows: lambda run: tile(rows, columns[run])


def fast_scorer(model: Model, sites: Sites, quantity: Quantity, loops: Loops = COMPILED) -> Scorer | None:
    """For a quantity that is a product, or the mean of a hurdle whose two rates are products; else None."""
    try:
        is_expected = getattr(quantity, "__func__", None) is Model.expected_at
        if is_expected and type(hurdle := model.predictive(sites, _Tracer())) is Hurdle:
            return partial(_hurdle_among, _whole(hurdle.rate), _whole(hurdle.presence_rate), hurdle.offset, loops)
    except _NotAProductError:
        return None
    product = product_of(quantity, sites)
    return None if product is None else partial(product.among, loops)


def product_of(quantity: Quantity, sites: Sites) -> "Product | None":
    try:
        return _whole(quantity(sites, _Tracer()))
    except _NotAProductError:
        return None


class _NotAProductError(Exception):
    """A quantity asked of its terms what only numbers can do. Any other error in it is a fault, and is not caught."""


def _not_a_product(*_: object, **__: object) -> NoReturn:
    raise _NotAProductError


def _whole(term: object) -> "Product":
    """A product has one matrix product among its terms."""
    return term if isinstance(term, Product) and len(term.dots) == 1 else _not_a_product()


def _hurdle_among(
    value: "Product", presence: "Product", offset: float, loops: Loops, columns: Positions
) -> BlockScores:
    among = value.among(loops, columns), presence.among(loops, columns)

    def block(rows: Positions) -> TileScores:
        values, rates = (part(rows) for part in among)

        def tile(run: slice) -> Floats:
            scores = values(run)
            loops.weigh_by_presence(scores.reshape(-1), offset, rates(run).reshape(-1))
            return scores

        return tile

    return block


@dataclass(frozen=True, eq=False)
class Product(NDArrayOperatorsMixin):
    """A product of terms, each kept as the arguments of the method of `Cells` that made it."""

    dots: tuple[tuple[Floats, Floats], ...] = ()
    constants: tuple[Any, ...] = ()
    of_users: tuple[Floats, ...] = ()
    of_items: tuple[Floats, ...] = ()
    picks: tuple[tuple[Floats, Positions], ...] = ()
    mixes: tuple[tuple[Floats, Positions, Any], ...] = ()
    eithers: tuple[tuple[Positions, Positions, Floats, Floats], ...] = ()

    __array__ = __array_function__ = __bool__ = __float__ = __len__ = _not_a_product
    __getattr__ = __getitem__ = __setitem__ = _not_a_product

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *terms: Any, **options: Any) -> "Product":
        """Every operator comes here."""
        if ufunc not in (np.multiply, np.add) or method != "__call__" or options:
            _not_a_product()
        one, other = map(_as_product, terms)
        if ufunc is np.multiply:
            return Product(*(getattr(one, kind.name) + getattr(other, kind.name) for kind in fields(self)))
        # Two matrix products add up to one with the columns of both.
        if any(term.picks or term.mixes or term.eithers for term in map(_whole, terms)):
            _not_a_product()
        users, items = (np.arange(len(factors)) for factors in one.dots[0])
        left, right = np.hstack([one.left(users), other.left(users)]), [one.right(items), other.right(items)]
        return Product(dots=((left, np.hstack(right)),))

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.result_type(*self.dots[0], np.float32)

    def left(self, rows: Positions) -> Floats:
        return _scaled(self.dots[0][0], self.of_users, rows, self._dtype)

    def right(self, columns: Positions) -> Floats:
        right = self.dots[0][1]
        if len(columns) == len(right) and not (self.of_items or self.constants) and (columns[:-1] < columns[1:]).all():
            return np.ascontiguousarray(right, self._dtype)  # all of them, as they are
        right = _scaled(right, self.of_items, columns, self._dtype)
        right *= math.prod(self.constants)
        return right

    def among(self, loops: Loops, columns: Positions) -> BlockScores:
        right, dtype = self.right(columns), self._dtype
        # Items that pick the same columns share one weight for each user.
        group, members = _groups([column_of_item[columns] for _, column_of_item in self.picks], columns)
        eithers = [
            (user_key, item_key[columns].astype(np.int32), same[columns].astype(dtype), other[columns].astype(dtype))
            for user_key, item_key, same, other in self.eithers
        ]
        mixes = []
        for per_user, row_of_item, shares in self.mixes:
            row, firsts = _groups([row_of_item[columns]], columns)
            mixes.append((per_user, row, shares[row_of_item[firsts]]))

        def block(rows: Positions) -> TileScores:
            mixed = [(np.ascontiguousarray(per_user[rows] @ shares.T, dtype), row) for per_user, row, shares in mixes]
            left, weights = self.left(rows), np.ones((len(rows), len(members)), dtype)
            for per_user, column_of_item in self.picks:
                weights *= per_user[rows].take(column_of_item[members], axis=1)

            def tile(run: slice) -> Floats:
                scores: Floats = loops.dots(left[0], right[run]) if len(left) == 1 else left @ right[run].T
                if self.picks:
                    loops.weigh(scores, weights, group[run])
                for by_row, row in mixed:
                    loops.weigh(scores, by_row, row[run])
                for user_key, item_key, same, other in eithers:
                    loops.weigh_by_match(scores, user_key[rows].astype(np.int32), item_key[run], same[run], other[run])
                return scores

            return tile

        return block


def _as_product(term: Any) -> Product:
    if isinstance(term, Product):
        return term
    return _not_a_product() if np.ndim(term) else Product(constants=(term,))


class _Tracer(Grid):
    """Cells that give a quantity's terms in place of its values."""

    users = items = property(_not_a_product)

    def __init__(self) -> None:
        pass

    def dot(self, user_factors: Floats, item_factors: Floats) -> Any:
        return Product(dots=((user_factors, item_factors),))

    def of_users(self, values: NDArray[Any]) -> Any:
        return Product(of_users=(values,))

    def of_items(self, values: Floats) -> Any:
        return Product(of_items=(values,))

    def pick(self, per_user: Floats, column_of_item: NDArray[Any]) -> Any:
        return Product(picks=((per_user, column_of_item),))

    def mix(self, per_user: Floats, row_of_item: NDArray[Any], weights: Any) -> Any:
        return Product(mixes=((per_user, row_of_item, weights),))

    def either(self, user_key: NDArray[Any], item_key: NDArray[Any], same: Floats, different: Floats) -> Any:
        return Product(eithers=((user_key, item_key, same, different),))

    def everywhere(self, value: Floats | float) -> Any:
        return _as_product(value)


def _scaled(factors: Floats, scales: tuple[Floats, ...], rows: Positions, dtype: np.dtype[Any]) -> Floats:
    scaled: Floats = factors.take(rows, axis=0).astype(dtype, copy=False)
    for scale in scales:
        scaled *= scale[rows, None]
    return scaled


def _groups(keys: list[Positions], columns: Positions) -> tuple[NDArray[np.uint32], Positions]:
    """A number for each of `columns`, shared by those whose keys all agree; and one column of each number."""
    group, firsts = np.zeros(len(columns), np.int64), np.empty(0, int)
    for key in keys:
        _, firsts, group = np.unique(group * (np.ptp(key) + 1) + key, return_index=True, return_inverse=True)
    return group.astype(np.uint32), columns[firsts]
