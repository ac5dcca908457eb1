"""New items from their tags, without a refit."""

import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.attributes import listed_items
from zipfact.counts.files import FilePath
from zipfact.counts.ids import as_index, find
from zipfact.counts.sources import as_table
from zipfact.counts.table import Counts, hide_cells, subtable
from zipfact.counts.tags import item_tags, tags_in
from zipfact.counts.withheld import widened
from zipfact.errors import InputError, InputWarning, listing, require_whole
from zipfact.inference.cold_start.frozen import given_the_rest
from zipfact.inference.cold_start.new_users import counted, require_same_axes
from zipfact.inference.fit import Fit, lead_of, require_servable
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.kinds import Draws, Factorised, Posterior
from zipfact.inference.posterior.moments import matched, moments
from zipfact.inference.posterior.quantities import sites_of
from zipfact.models.core.base import FactorModel
from zipfact.models.core.namespace import Array


def add_items(fit: Fit, items: FilePath | pd.DataFrame, *, threads: int | None = None, seed: int = 0) -> Fit:
    """A fit that also knows the new items of a table, judged by their tags. All else, and `fit` itself, stays.

    A model that has latent factors for tags infers each item from them. Under any other, an item is an average of the
    fitted items that share its tags, in its own region where there are any.

    Args:
        items: a table with a column item, and any of tags, region, lat, lon and title.
        threads: by default one per core. The result is the same for any number.
        seed: matters only where the posterior is a set of draws.
    """
    require_whole("seed", seed, least=0)
    require_servable(fit)
    model, n_old = fit.model, fit.counts.shape[1]
    if not isinstance(model, FactorModel):
        raise InputError(f"{model.name} learns nothing about single items. Fit a factor model, such as bpf.")
    counts = _with_items(fit, _new_attributes(items, fit.counts))
    if counts.shape[1] == n_old:
        return fit
    counts = model.completed(counts)
    require_same_axes(fit, counts, "items")
    with thread_pool(threads) as pool:
        if sites_of(model, "tag"):
            found = _inferred(lead_of(fit), counts, seed, pool)
        else:
            found = _averaged(fit, _kin_average(counts.item_attributes, n_old))
    return replace(fit, counts=counts, posterior=fit.posterior.extended(found))


def _new_attributes(items: FilePath | pd.DataFrame, fitted: Counts) -> pd.DataFrame:
    attributes = listed_items(as_table(items, names=[fitted.columns.get("item")]))
    if (known := find(fitted.items, ids := attributes.index) >= 0).any():
        message = f"Left out {counted(known.sum(), 'item')} that the fit already has: {listing(ids[known], most=5)}."
        warnings.warn(message, InputWarning, stacklevel=3)
    return attributes[~known]


def _with_items(fit: Fit, new: pd.DataFrame) -> Counts:
    """The counts with these items appended, described by the attributes that the fitted ones have."""
    old, axes = fit.counts, fit.model.axes(fit.counts)
    known = set(axes["tag"] if "tag" in axes else item_tags(old.item_attributes)[1])
    given = [tags_in(cell) for cell in new.reindex(columns=["tags"])["tags"].fillna("")]
    if strange := sorted(set().union(*given) - known):
        message = f"Learnt nothing from {counted(len(strange), 'tag')} that the fit lacks: {listing(strange, most=5)}."
        warnings.warn(message, InputWarning, stacklevel=3)
    if (untagged := np.array([known.isdisjoint(tags) for tags in given], bool)).any():
        message = f"Took {counted(untagged.sum(), 'item')} with no known tag for average"
        warnings.warn(f"{message}: {listing(new.index[untagged], most=5)}.", InputWarning, stacklevel=3)
    if "tag" in axes:
        new = new.assign(tags=["|".join(filter(known.__contains__, tags)) or np.nan for tags in given])

    items, types = as_index([*old.items, *new.index]), old.item_attributes.dtypes.to_dict()
    types |= {"title": object} if "title" in new else {}
    attributes = pd.concat([old.item_attributes, new], ignore_index=True).reindex(columns=list(types)).set_axis(items)
    attributes = attributes.astype(types)
    is_located = old.item_attributes.reindex(columns=["lat", "lon"]).notna().all(axis=1).any()
    if len(axes.get("region", ())) == 1 and not is_located:
        attributes["region"] = attributes["region"].fillna(axes["region"][0])  # there is nowhere else to be
    matrix, unknown = (widened(part, len(items)) for part in (old.matrix, old.unknown))
    return replace(old, matrix=matrix, unknown=unknown, items=items, item_attributes=attributes)


def _inferred(fit: Fit, counts: Counts, seed: int, pool: Executor | None) -> Posterior:
    """No one has had the chance to visit a new item. One user, whose cells are unknown and not zeros, says as much."""
    columns, one = np.arange(counts.shape[1]), np.zeros(1, int)
    new = columns[fit.counts.shape[1] :]
    table = hide_cells(
        subtable(replace(counts, matrix=sparse.csr_array(counts.shape)), one, columns), np.zeros_like(new), new
    )
    posterior = fit.posterior.take(dict.fromkeys(sites_of(fit.model, "user"), one))
    return given_the_rest(replace(fit, posterior=posterior), "item", table, new, seed, pool)


def _kin_average(attributes: pd.DataFrame, n_old: int) -> Callable[[Array], Array]:
    """What takes values of the fitted items, shape (n_old, ...), to each new item's average over its kin.

    Kin share a tag, and each tag counts alike. Factors may stand for places, so kin within the region come first.
    """
    tags = item_tags(attributes)[0].tocoo()
    region = pd.factorize(attributes.reindex(columns=["region"])["region"], use_na_sentinel=False)[0]
    everyone = np.arange(len(attributes))
    # From the closest kind of kin to the loosest, as (item, family) pairs.
    kinds = [
        (tags.row, pd.factorize(tags.col.astype(np.int64) * len(region) + region[tags.row])[0]),
        (tags.row, tags.col),
        (everyone, region),
        (everyone, np.zeros_like(region)),
    ]
    belongs, members, unplaced = [], [], np.ones(len(attributes) - n_old)
    for item, family in kinds:
        table = sparse.csr_array((np.ones(len(item)), (item, family)), (len(attributes), family.max(initial=0) + 1))
        belongs.append((table[n_old:] * (table[:n_old].sum(axis=0) > 0) * unplaced[:, None]).tocsr())
        members.append(table[:n_old].T)
        unplaced = unplaced * (belongs[-1].sum(axis=1) == 0)
    by_family, by_member = _shares(sparse.hstack(belongs)), _shares(sparse.vstack(members))
    return lambda values: (by_family @ (by_member @ values.reshape(n_old, -1))).reshape(-1, *values.shape[1:])


def _shares(table: sparse.sparray) -> sparse.csr_array:
    return sparse.csr_array(table / np.maximum(table.sum(axis=1), 1)[:, None])


def _averaged(fit: Fit, average: Callable[[Array], Array]) -> Posterior:
    posterior, sites = fit.posterior, sites_of(fit.model, "item")
    if isinstance(posterior, Draws):
        by_item = (np.moveaxis(posterior.sites[site], 2, 0) for site in sites)
        return Draws({site: np.moveaxis(average(values), 0, 2) for site, values in zip(sites, by_item, strict=True)})
    assert isinstance(posterior, Factorised)
    return Factorised({site: _mixture(average, posterior.factors[site]) for site in sites})


def _mixture(average: Callable[[Array], Array], factor: Factor) -> Factor:
    """A new item may be like any of its kin, so its variance includes that among them."""
    mean, variance = moments(factor)
    centre = average(mean)
    return matched(factor, centre, average(variance + mean**2) - centre**2)
