"""New users without a refit. The work follows their counts and the catalogue, whatever the number of fitted users."""

import warnings
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.files import FilePath
from zipfact.counts.ids import as_index, find
from zipfact.counts.sources import is_table
from zipfact.counts.table import Counts, as_binary, read_like, subtable
from zipfact.errors import InputError, InputWarning, listing, require_whole
from zipfact.inference.cold_start.frozen import given_the_rest
from zipfact.inference.cold_start.grown import Grown, joined, parts_of
from zipfact.inference.fit import Fit, lead_of, require_servable
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.posterior.quantities import sites_of
from zipfact.inference.registry import FOLD_IN, QUICK_FOLD_IN, row_of
from zipfact.models.core.base import RegressionModel

_FEW_USERS = 1_000  # enough to average for a start, and few enough to copy


def fold_in(
    fit: Fit,
    new_counts: Counts | pd.DataFrame | FilePath,
    *,
    returning: bool = False,
    threads: int | None = None,
    seed: int = 0,
) -> Fit:
    """A fit that also knows the users of `new_counts`. The items, the other users and `fit` itself stay as they are.

    Pairs with an item that the fit does not know are left out, with a warning; `add_items` makes such items known.

    Args:
        new_counts: `Counts`, or a table or a matrix, which is read as the fitted one was. The rows of a matrix
            without ids are new users, numbered on from the fit's.
        returning: also take users whom the fit knows. Their new counts are added to the old, or a newer rating wins.
        threads: by default one per core. The result is the same for any number.
        seed: matters only where the posterior is a set of draws.
    """
    require_whole("seed", seed, least=0)
    require_servable(fit)
    base, earlier = parts_of(fit)
    newcomers, new = Newcomers(base), _as_counts(new_counts, base.counts)
    if returning or not new.has_user_ids:
        base, earlier = fit, None
    old = base.counts
    new = _on_catalogue(new if new.has_user_ids else _numbered_after(new, old, returning), old)
    rows = find(old.users, new.users)
    known = (rows >= 0) | (find(earlier.counts.users, new.users) >= 0 if earlier else False)
    if known.any():
        if not returning:
            raise InputError(
                f"The fit already has {known.sum():,} of these users: {listing(new.users[known], most=5)}. Leave "
                "them out, or add these counts to theirs with --returning (returning=True in Python)."
            )
        before = subtable(old, np.unique(rows[known]), np.arange(old.shape[1]))
        new = replace(before.merge(new), item_attributes=old.item_attributes)
    with thread_pool(threads) as pool:
        found = newcomers.fitted(new, seed, pool)
    found = joined(earlier, found) if earlier else found
    return joined(base, found) if known.any() or old.shape[0] <= _FEW_USERS else Grown.of(base, found)


class Newcomers:
    """Infers users from the items of a fit. It is built once, and threads may share it.

    Attributes:
        quick: a faster way to the same result, if the model has one.
    """

    def __init__(self, fit: Fit) -> None:
        if isinstance(fit.model, RegressionModel):
            raise InputError(f"{fit.model.name} has no users to fold in. Give new rows to predict.")
        self._sites, few = sites_of(fit.model, "user"), np.arange(min(fit.counts.shape[0], _FEW_USERS))
        self._fit = replace(fit, posterior=fit.posterior.take(dict.fromkeys(self._sites, few)))
        self._lead = lead_of(self._fit)
        quick = row_of(QUICK_FOLD_IN, self._lead.model, inherited=False)
        self.quick = quick and quick.of(self._lead)

    def fitted(self, new: Counts, seed: int = 0, pool: Executor | None = None) -> Fit:
        """The fit with the users of `new` in place of its own. `new` has the fit's items and their attributes."""
        fit, model, posterior, rows = self._fit, self._fit.model, self._fit.posterior, np.arange(new.shape[0])
        new = model.for_newcomers(fit.counts, new)
        require_same_axes(fit, new, "users")
        if self._sites:
            lead, quick = self._lead, self.quick
            seen = new if lead is fit else model.for_newcomers(fit.counts, as_binary(new))
            if own_way := row_of(FOLD_IN, model):
                found = own_way(fit, new, seed, pool)
            else:
                found = quick.posterior(seen, pool) if quick else given_the_rest(lead, "user", seen, rows, seed, pool)
            posterior = posterior.take(dict.fromkeys(self._sites, rows[:0])).extended(found)
        affinity = fit.affinity and fit.affinity.of_newcomers(model, new, posterior)
        return replace(fit, counts=new, posterior=posterior, affinity=affinity)


def require_same_axes(fit: Fit, counts: Counts, side: str) -> None:
    """The sites keep their columns, so regions, tags and the like must keep their labels."""
    old_axes = fit.model.axes(fit.counts)
    for axis, labels in fit.model.axes(counts).items():
        if axis not in ("user", "item") and not labels.equals(old_axes[axis]):
            raise InputError(
                f"The new {side} bring the {axis} {listing(labels.difference(old_axes[axis]), most=5)}, and the "
                f"fit has only {listing(old_axes[axis], most=5)}. Give each a known place, or fit again with them."
            )


def _as_counts(given: object, fitted: Counts) -> Counts:
    if isinstance(given, np.ndarray) and given.ndim == 2:
        return Counts.from_sparse(given, kind=fitted.kind)
    if is_table(given):
        return read_like(given, fitted)
    if not isinstance(given, Counts):
        raise InputError(f"The new counts must be Counts, a DataFrame, a matrix or a file, not {type(given).__name__}.")
    if fitted.kind == "binary":
        return replace(given, kind="binary", matrix=(given.matrix > 0).astype(float))
    if given.kind != fitted.kind:
        raise InputError(f"Cannot fold {given.kind} into a fit of {fitted.kind}. Read both with the same kind.")
    return given


def _numbered_after(new: Counts, fitted: Counts, returning: bool) -> Counts:
    """A row's number says nothing of who it is. Files count from 0 or from 1, and a fit's columns as its rows do."""
    ends, size, first = [str(fitted.users[0]), str(fitted.users[-1])], fitted.shape[0], int(new.users[0])
    fitted_first = next((start for start in (0, 1) if ends == [str(start), str(start + size - 1)]), None)
    if fitted_first is None and (find(fitted.users, new.users) < 0).all():
        return new
    if returning or fitted_first != first:
        raise InputError(
            "The new rows need ids, since their numbers do not say which users they are. Give a table with a user "
            "column, or Counts.from_sparse(matrix, user_ids=...)."
        )
    numbers = range(first + size, first + size + new.shape[0])
    users = as_index(map(str, numbers) if isinstance(fitted.users[0], str) else numbers)
    return replace(new, users=users, user_attributes=new.user_attributes.set_axis(users))


def _on_catalogue(new: Counts, fitted: Counts) -> Counts:
    """The new users' pairs with the fitted items as columns."""
    places = find(fitted.items, new.items)

    def moved(matrix: sparse.csr_array) -> sparse.csr_array:
        entries = matrix.tocoo()
        kept = places[entries.col] >= 0
        cells = entries.row[kept], places[entries.col[kept]]
        return sparse.csr_array((entries.data[kept], cells), shape=(new.shape[0], fitted.shape[1]))

    matrix = moved(new.matrix)
    if lost := new.nonzeros - matrix.nnz:
        strangers = new.items[np.intersect1d(np.flatnonzero(places < 0), new.matrix.indices)]
        emptied = int(np.sum((np.diff(matrix.indptr) == 0) & (np.diff(new.matrix.indptr) > 0)))
        message = (
            f"Left out {lost:,} of {new.nonzeros:,} new pairs, for {counted(len(strangers), 'unknown item')}: "
            f"{listing(strangers, most=5)}."
        )
        nothing_left = f" That leaves {counted(emptied, 'user')} with no new counts." if emptied else ""
        warnings.warn(message + nothing_left, InputWarning, stacklevel=3)
    catalogue = {"items": fitted.items, "item_attributes": fitted.item_attributes}
    return replace(new, matrix=matrix, unknown=moved(new.unknown), **catalogue)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
