"""A fit with some new users, and the joining of the two, which waits until someone needs the whole."""

from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from zipfact.counts.ids import as_index, find
from zipfact.counts.withheld import history_of, stacked, withheld
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.kinds import Draws, Factorised, Posterior
from zipfact.inference.posterior.quantities import sites_of

_BY_USER = ("counts", "posterior", "affinity")


def joined(fit: Fit, newcomers: Fit) -> Fit:
    """The newcomers go last, but for those whom the fit knows, who replace their old selves."""
    old, new, sites = fit.counts, newcomers.counts, sites_of(fit.model, "user")
    history = history_of(old)
    new = new if history == "all" else withheld(fit.model.without_pairs(new), history)
    rows = find(old.users, new.users)
    matrix, unknown = stacked(old.matrix, new.matrix), stacked(old.unknown, new.unknown)
    order: Any = slice(None)
    if (rows >= 0).any():
        places = old.shape[0] + np.arange(len(rows))
        order = np.append(np.arange(old.shape[0]), places[rows < 0])
        order[rows[rows >= 0]] = places[rows >= 0]
        matrix, unknown = matrix[order], unknown[order]
    users = pd.Index(np.append(old.users, as_index(new.users[rows < 0])), dtype=object, tupleize_cols=False)
    people = pd.concat([old.user_attributes, new.user_attributes], ignore_index=True).iloc[order].set_axis(users)
    hidden = min(old.hidden_pairs + (0 if (rows >= 0).any() else new.hidden_pairs), unknown.nnz)
    counts = replace(old, matrix=matrix, unknown=unknown, users=users, user_attributes=people, hidden_pairs=hidden)
    posterior = fit.posterior.extended(_only(newcomers.posterior, sites)).take(dict.fromkeys(sites, order))
    affinity = fit.affinity and newcomers.affinity and fit.affinity.joined(newcomers.affinity, order)
    return replace(fit, counts=counts, posterior=posterior, affinity=affinity)


def _only(posterior: Posterior, sites: list[str]) -> Posterior:
    if isinstance(posterior, Draws):
        return Draws({site: posterior.sites[site] for site in sites})
    assert isinstance(posterior, Factorised)
    return Factorised({site: posterior.factors[site] for site in sites})


def _once_joined(name: str) -> Any:
    def read(self: "Grown") -> Any:
        if parts := self.parts:
            whole = joined(*parts)
            vars(self).update({field: getattr(whole, field) for field in _BY_USER}, parts=None)
        return vars(self)[name]

    return cached_property(read)


class Grown(Fit):
    """What `fold_in` makes of a large fit. Every user's rows are copied only when one of its tables is first read."""

    parts: tuple[Fit, Fit] | None = None  # the fit and the newcomers, until then
    counts, posterior, affinity = map(_once_joined, _BY_USER)

    @classmethod
    def of(cls, fit: Fit, newcomers: Fit) -> "Grown":
        grown = object.__new__(cls)
        same = {field.name: getattr(fit, field.name) for field in fields(fit) if field.name not in _BY_USER}
        vars(grown).update(same, parts=(fit, newcomers))
        return grown


def parts_of(fit: Fit) -> tuple[Fit, Fit | None]:
    """The fit less any newcomers that wait to be joined, and those."""
    return (isinstance(fit, Grown) and fit.parts) or (fit, None)
