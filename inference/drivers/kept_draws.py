"""The draws of a Gibbs run. Where they are too many to keep, every one still counts in a trace and in the moments."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from zipfact.counts.table import Counts
from zipfact.inference.kernels.row_loops import add_to_moments
from zipfact.inference.limits import draws_that_fit
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import LOG_JOINT, has_cells, monitored
from zipfact.models.core.base import Model
from zipfact.models.core.namespace import Array

_MAX_TRACED = 20_000  # draws of a chain


class KeptDraws:
    """Draws are numbered from 1 within a chain, and there will be `most` of them at most.

    Attributes:
        places: the numbers of those that are kept, out of the draws that are planned so far.
    """

    def __init__(self, model: Model, counts: Counts, like: Mapping[str, Array], chains: int, most: int) -> None:
        """`like` is any value of the sites."""
        self._room, self.places = draws_that_fit(model, counts, most, chains), list[int]()
        # A program's own sites may lie far from 0, with a spread that float32 would lose.
        dtype, shapes = np.float32 if has_cells(model) else np.float64, model.site_shapes(counts)
        self._draws = {site: np.empty((chains, self._room, *shape), dtype) for site, shape in shapes.items()}
        self._log_joint = np.empty((chains, self._room))
        self._watch, self._stride = monitored(model, counts), -(-most // _MAX_TRACED)
        self.monitor: dict[str, Array] = {}
        if self._room < most:
            self.monitor["trace"] = np.empty((chains, -(-most // self._stride), len(self._watch(like)) + 1), dtype)
            for site, shape in shapes.items():
                self.monitor |= {f"{name}/{site}": np.zeros((chains, *shape), dtype) for name in ("mean", "variance")}

    def plan(self, draws: int, is_all: bool) -> None:
        """Choose which to keep of so many. Unless those are all, every second one goes whenever room runs out."""
        if is_all:
            self.places = [int(at) + 1 for at in np.linspace(draws - 1, 0, self._room)[::-1]]
            return
        spacing = 1 << (draws // (self._room + 1)).bit_length()
        if self.places and (ratio := spacing // self.places[0]) > 1:
            for values in (*self._draws.values(), self._log_joint):
                for place, old in enumerate(range(ratio - 1, len(self.places), ratio)):
                    values[:, place] = values[:, old]
        self.places = list(range(spacing, draws + 1, spacing))

    def add(self, chain: int, number: int, sites: Mapping[str, Array], log_joint: Callable[[], float]) -> None:
        place = bisect_right(self.places, number) - 1
        is_kept = place >= 0 and self.places[place] == number
        is_traced = bool(self.monitor) and (number - 1) % self._stride == 0
        value = log_joint() if is_kept or is_traced else np.nan
        if is_kept:
            self._log_joint[chain, place] = value
            for site, values in self._draws.items():
                values[chain, place] = sites[site]
        if is_traced:
            self.monitor["trace"][chain, (number - 1) // self._stride] = np.append(self._watch(sites), value)
        for site in self._draws if self.monitor else ():
            mean, variance = (self.monitor[f"{name}/{site}"][chain, ...] for name in ("mean", "variance"))
            values = np.broadcast_to(np.asarray(sites[site], float), mean.shape)
            add_to_moments(values.ravel(), number, mean.reshape(-1), variance.reshape(-1))

    def arrays(self, chain: int | slice, made: int) -> dict[str, Array]:
        """Views of all that is held of chains that have made so many draws."""
        kept = slice(bisect_right(self.places, made))
        held = {name: values[chain, kept] for name, values in {**self._draws, LOG_JOINT: self._log_joint}.items()}
        for name, values in self.monitor.items():
            held[f"monitor/{name}"] = (
                values[chain, : -(-made // self._stride)] if name == "trace" else values[chain, ...]
            )
        return held

    def posterior(self, made: Sequence[int], sweeps: Array) -> Draws | None:
        """The most draws that chains of equal length can give, if any. No chain has `made` more than an earlier one."""
        sizes = [chains * bisect_right(self.places, number) for chains, number in enumerate(made, 1)]
        if not max(sizes):
            return None
        chains = int(np.argmax(sizes)) + 1
        held = self.arrays(slice(chains), made[chains - 1])
        monitor = {name: held[f"monitor/{name}"] for name in self.monitor}
        return Draws(
            {site: held[site] for site in self._draws}, {LOG_JOINT: held[LOG_JOINT]}, monitor | {"sweeps": sweeps}
        )
