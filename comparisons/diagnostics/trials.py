"""The experiments of a calibration: data drawn from a model or from a plain program, with the truth behind it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.custom.binding import call_of
from zipfact.inference.custom.model import Custom
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Grid, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.observations import UnitNormal
from zipfact.models.core.simulation import simulate


class Trial(NamedTuple):
    model: Model | Custom
    data: Any
    truth: Sites
    figures: Callable[[Sites], dict[str, float]]  # what is ranked, given one value of the sites


def table_trials(model: Model, users: int, items: int, seeds: list[int]) -> Iterator[Trial]:
    blank = model.blank_table(users, items)
    try:
        model = model.for_counts(blank)
    except InputError as error:
        raise InputError(f"Calibration needs a model that can draw {users} × {items} counts unaided. {error}") from None
    for seed in seeds:
        counts, truth = simulate(model, users=users, items=items, seed=seed)
        yield Trial(model, counts, truth, _table_figures(model, counts))


def _table_figures(model: Model, counts: Counts) -> Callable[[Sites], dict[str, float]]:
    """None of them depends on the order or scale of the factors."""
    grid, first, inputs = Grid.whole(*counts.shape), Cells(np.array([0]), np.array([0])), model.inputs(counts)
    values, stored = counts.matrix.toarray(), Data(counts, observed=True, augmented=False).present()
    numbers = [site for site, axes in model.sites.items() if not axes]
    quantities = {name: model.quantity(name) for name in model.quantities if name not in numbers}

    def figures(sites: Sites) -> dict[str, float]:
        sites = {**sites, **inputs}
        observation = model.observation(sites, grid)
        if isinstance(observation, UnitNormal):
            raise InputError(f"This {model.name} draws negative values, which a table cannot hold. Use the loss kl.")
        return {
            **{site: float(sites[site]) for site in numbers},
            **{name: quantity(sites, first)[0] for name, quantity in quantities.items()},
            "table mean": observation.expected.mean(),
            "log-likelihood": observation.log_probability(values, stored).sum(),
        }

    return figures


def program_trials(custom: Custom, data: Any, seeds: list[int]) -> Iterator[Trial]:
    """Each observed site is drawn afresh and put in the place of the entry of `data` that holds it."""
    program = call_of(custom, data).opened
    if custom.splits or not program.observations:
        raise InputError("Calibration draws new data, so the program must observe it with obs=, and have no splits.")
    if reason := program.why_not_generative():
        raise InputError(f"Calibration draws new data from the program, but {reason}.")
    sources = program.observed_arguments()
    figures = partial(
        _first_entries, [name for name in custom.q or program.latent if not program.latent[name].discrete]
    )
    drawn = program.simulate(len(seeds), seeds[0])
    for at in range(len(seeds)):
        fresh = {key: _like(data[key], drawn[site][at]) for key, site in sources.items()}
        yield Trial(custom, {**data, **fresh}, {site: values[at] for site, values in drawn.items()}, figures)


def _like(given: Any, values: Any) -> Any:
    """A tensor for a tensor, which is what a Pyro program expects."""
    return given.new_tensor(values) if hasattr(given, "new_tensor") else values


def _first_entries(names: list[str], sites: Sites) -> dict[str, float]:
    return {f"{name}[0]" if np.ndim(sites[name]) else name: float(np.ravel(sites[name])[0]) for name in names}
