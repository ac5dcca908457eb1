"""A regional fit in a file that grows with its data, and not with users × areas or users × tags.

A user's exposure to an area that they never visited follows from the rest of the posterior. A large fit ends by setting
it so, and its file then holds only the visited areas. The tags' affinity follows from the posterior and the counts.
Whatever differs from what is implied is written out too, so nothing is lost. `_implied` is part of the file format.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.inference.kernels.blocks import blocks_of_rows
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.limits import latent_size, require_memory
from zipfact.inference.posterior.families import Bernoulli, Factor, Gamma, Point
from zipfact.inference.posterior.kinds import Factorised, Fitted, Posterior
from zipfact.inference.protocol import Condenser, State
from zipfact.inference.updates.regional.affinity import Affinity
from zipfact.inference.updates.regional.rates import Rates
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats
from zipfact.models.regional.model import Regional

_MIN_CELLS = 50_000  # of users × places, below which there is little to save
_MAX_SHARE = 0.25  # of the entries, beyond which listing them saves little
_PASSES = 3
_BLOCK_CELLS = 200_000
_READ = ("user_taste", "item_taste", "item_popularity", "item_pull")


class _Visited(NamedTuple):
    """The entries of one level's site that nothing else implies."""

    places: NDArray[Any]  # ascending, in the flattened site
    shape: Floats
    rate: Floats


class RegionalCondenser(Condenser):
    @staticmethod
    def condensed(model: Model, counts: Counts, posterior: Posterior) -> Posterior:
        assert isinstance(model, Regional)
        if not (isinstance(posterior, Factorised) and (visited := _visited(model, counts, posterior.factors))):
            return posterior
        # These load Numba, which the fit has done, and opening a file must not.
        from zipfact.inference.kernels.compiled import CompiledKernels
        from zipfact.inference.updates.regional.compiled_rates import CompiledRates

        rates = CompiledRates(model.layout(counts), CompiledKernels(float))
        return Factorised({**posterior.factors, **_implied(model, counts, posterior.factors, visited, rates)})

    @staticmethod
    def shrink(fit: Fitted, arrays: dict[str, NDArray[Any]]) -> list[str]:
        model, counts, posterior = fit.model, fit.counts, fit.posterior
        assert isinstance(model, Regional)
        if not (isinstance(posterior, Factorised) and (visited := _visited(model, counts, posterior.factors))):
            return []
        implied = _as_arrays(_implied(model, counts, posterior.factors, visited))
        if isinstance(fit.affinity, Affinity) and "matrix/data" in arrays:
            implied["affinity"] = fit.affinity.of_newcomers(model, counts, posterior).values
        arrays |= {f"visited/{site}/{name}": part for site in visited for name, part in visited[site]._asdict().items()}
        names = []
        for name, values in implied.items():
            places = _places(arrays[name] != values)
            if len(places) <= _MAX_SHARE * values.size and arrays[name].dtype == values.dtype:
                arrays |= {f"{name}/places": places, f"{name}/values": arrays.pop(name).flat[places]}
                names.append(name)
        return names

    @staticmethod
    def restored(
        model: Model, counts: Counts, manifest: Mapping[str, Any], read: Callable[[str], NDArray[Any]]
    ) -> dict[str, NDArray[Any]]:
        assert isinstance(model, Regional)
        require_memory(8 * latent_size(model, counts), "This fit", "Open it on a machine with more memory.")
        factors: dict[str, Factor] = {
            site: Gamma(read(f"factors/{site}/shape"), read(f"factors/{site}/rate"))
            for site in _READ
            if site in model.sites
        }
        if model.gate:
            factors["user_gate"] = Bernoulli(read("factors/user_gate/probs"))
        sites = (f"user_{level.block}" for level in model.layout(counts).levels)
        visited = {site: _Visited(*(read(f"visited/{site}/{name}") for name in _Visited._fields)) for site in sites}
        with np.errstate(all="ignore"):  # damaged values are refused afterwards
            implied = _as_arrays(_implied(model, counts, factors, visited))
            if "affinity" in manifest["implied"]:
                blank = Affinity.of(manifest["affinity"], np.empty(0))
                implied["affinity"] = blank.of_newcomers(model, counts, Factorised(factors)).values
        for name in manifest["implied"]:
            implied[name].flat[read(f"{name}/places")] = read(f"{name}/values")
        return {name: implied[name] for name in manifest["implied"]}


def _visited(model: Regional, counts: Counts, factors: Mapping[str, Factor]) -> dict[str, _Visited] | None:
    """Where a user has visits or unknown cells, by site. None if the fit is not worth condensing."""
    layout, unknown, found = model.layout(counts), sparse.coo_array(counts.unknown), {}
    cells = counts.shape[0] * len(layout.places.names)
    if cells < _MIN_CELLS or any(type(factors[site]) is not Gamma for site in model.gamma_priors):
        return None
    for level in layout.levels:
        shape, rate = factors[site := f"user_{level.block}"].parameters.values()
        is_given = shape != shape.dtype.type(model.gamma_priors[site][0])
        is_given[unknown.row, level.of_item[unknown.col]] = True
        found[site] = _Visited(_places(is_given), shape[is_given], rate[is_given])
    return found if len(found[site].places) <= _MAX_SHARE * cells else None


def _implied(
    model: Regional,
    counts: Counts,
    factors: Mapping[str, Factor],
    visited: Mapping[str, _Visited],
    rates: Rates | None = None,
) -> dict[str, Gamma]:
    """Each level's site after a few of its own updates from the prior, with the visited entries held.

    The work is in float64, so that a result in float32 is the same on any machine.
    """
    rates = rates or Rates(model.layout(counts), Kernels(float))
    layout, n_users, (regions, *finer) = rates.layout, counts.shape[0], rates.layout.levels
    means = {site: Point(np.asarray(factors[site].mean, float)) for site in (*_READ, "user_gate") if site in factors}
    users, items, _ = State.of(
        {**means, "user_home": Point(layout.home), "item_row": Point(np.arange(counts.shape[1]))}
    )
    offer, found = rates.offer(items), {}
    for level in layout.levels:
        given, size = visited[site := f"user_{level.block}"], (n_users, len(level.names))
        found[site] = Gamma(*(np.full(size, prior, given.shape.dtype) for prior in model.gamma_priors[site]))
        found[site].shape.flat[given.places], found[site].rate.flat[given.places] = given.shape, given.rate

    for (rows,) in blocks_of_rows(n_users, len(layout.places.names), _BLOCK_CELLS):
        own = {name: Point(block.value[rows]) for name, block in users.items()}
        of_places, held = rates.appeal(own, offer), {}
        for site, given in visited.items():
            width = found[site].shape.shape[1]
            run = slice(*np.searchsorted(given.places, [rows.start * width, rows.stop * width]))
            held[site] = given.places[run].astype(int) - rows.start * width, given.rate[run]
        for _ in range(_PASSES):
            appeals = [of_places]
            for level in reversed(finer):
                block = found[f"user_{level.block}"]
                appeals.append(rates.summed_up(level, appeals[-1], block.shape[rows] / block.rate[rows]))
            above = own["gate"].value if "gate" in own else 1.0
            for level in layout.levels:
                block, appeal = found[site := f"user_{level.block}"], appeals.pop()
                prior, rate = model.gamma_priors[site][1], block.rate[rows]
                rate[:] = prior + appeal if level is regions else rates.handed_down(level, above, appeal, prior)
                rate.put(*held[site])
                if appeals:
                    mean = np.divide(block.shape[rows], rate, dtype=float)
                    above = above * mean if level is regions else rates.handed_down(level, above, mean)
    return found


def _as_arrays(factors: Mapping[str, Gamma]) -> dict[str, Floats]:
    return {f"factors/{site}/{name}": getattr(q, name) for site, q in factors.items() for name in ("shape", "rate")}


def _places(chosen: NDArray[np.bool_]) -> NDArray[Any]:
    return np.flatnonzero(chosen).astype(np.min_scalar_type(chosen.size))
