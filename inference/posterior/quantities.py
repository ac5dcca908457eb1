"""The posterior of a model's quantities at chosen cells."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from zipfact.counts.table import Positions
from zipfact.inference.posterior.kinds import Posterior
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Grid, Sites

Quantity = Callable[[Sites, Cells], Floats]


@dataclass(frozen=True)
class CellPosterior:
    """A posterior, the model's fixed inputs, and the cells in question."""

    posterior: Posterior
    inputs: Sites
    cells: Cells

    @classmethod
    def of_pairs(
        cls, model: Model, posterior: Posterior, inputs: Sites, rows: Positions, columns: Positions
    ) -> "CellPosterior":
        """Keep only the users and items that these pairs involve, which are cheaper to draw."""
        users, rows = np.unique(rows, return_inverse=True)
        items, columns = np.unique(columns, return_inverse=True)
        return cls(*restricted(model, posterior, inputs, user=users, item=items), Cells(rows, columns))

    @classmethod
    def of_grid(
        cls, model: Model, posterior: Posterior, inputs: Sites, rows: Positions, columns: Positions
    ) -> "CellPosterior":
        """Every one of these users with every one of these items."""
        return cls(*restricted(model, posterior, inputs, user=rows, item=columns), Grid.whole(len(rows), len(columns)))

    def mean(self, quantity: Quantity) -> Floats:
        """For a factorised posterior this is the value at the means, which is exact for sums of products."""
        values = (quantity({**sites, **self.inputs}, self.cells) for sites in self.posterior.for_means())
        total, terms = next(values), 1
        for value in values:
            total, terms = np.add(total, value, dtype=float), terms + 1
        return total if terms == 1 else total / terms

    def each_draw(self, quantity: Quantity, most: int, rng: np.random.Generator) -> Iterator[Floats]:
        return (quantity({**sites, **self.inputs}, self.cells) for sites in self.posterior.draws(most, rng))

    def draws(self, quantity: Quantity, most: int, rng: np.random.Generator) -> Floats:
        """Shape (n_chains, n_draws, n_cells)."""
        values = np.array(list(self.each_draw(quantity, most, rng)), dtype=float)
        return values.reshape(self.posterior.chains, -1, *self.cells.shape)


def restricted(model: Model, posterior: Posterior, inputs: Sites, **kept: Positions) -> tuple[Posterior, Sites]:
    """The posterior and the inputs for only these rows of the axis `user`, the axis `item`, or both."""
    by_site = {site: kept[axes[0]] for site, axes in model.sites.items() if axes and axes[0] in kept}
    by_input = {name: kept.get(name.partition("_")[0], slice(None)) for name in inputs}
    return posterior.take(by_site), {name: values[by_input[name]] for name, values in inputs.items()}


def sites_of(model: Model, axis: str) -> list[str]:
    return [site for site, axes in model.sites.items() if axes[:1] == (axis,)]
