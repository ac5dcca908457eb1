"""Draws of only those entries of a site that some cells read.

A site with the axes ("user", X), where the input item_X gives each item's X, is read at one entry per cell. With a
thousand neighbourhoods, drawing whole rows would be nearly all waste.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter

import numpy as np

from zipfact.counts.table import Positions
from zipfact.inference.posterior.kinds import Factorised
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Grid, Sites

_NARROW_SITE = 32  # columns, up to which whole rows cost little


@dataclass(frozen=True, eq=False)
class _Picked(Factorised):
    entries: Mapping[str, tuple[Positions | slice, Positions]]

    def draws(self, most: int, rng: np.random.Generator) -> Iterator[Sites]:
        """Other entries stay at their means, and each draw overwrites the last."""
        whole = {site: np.array(self.factors[site].mean, dtype=float) for site in self.entries}
        picked = {site: self.factors[site].map(itemgetter(at)) for site, at in self.entries.items()}
        for sites in Factorised({**self.factors, **picked}).draws(most, rng):
            for site, at in self.entries.items():
                whole[site][at] = sites[site]
            yield {**sites, **whole}


def picking(model: Model, view: CellPosterior) -> CellPosterior:
    """The same view, with cheaper draws."""
    posterior, cells = view.posterior, view.cells
    if not isinstance(posterior, Factorised):
        return view
    entries: dict[str, tuple[Positions | slice, Positions]] = {}
    for site, axes in model.sites.items():
        codes = view.inputs.get(f"item_{axes[1]}") if len(axes) == 2 and axes[0] == "user" else None
        if codes is not None and np.shape(posterior.factors[site].mean)[1] > _NARROW_SITE:
            columns = codes[cells.items].astype(np.int64)
            entries[site] = (slice(None), np.unique(columns)) if isinstance(cells, Grid) else (cells.users, columns)
    return replace(view, posterior=_Picked(posterior.factors, entries)) if entries else view
