"""A fit as one file. docs/saving.md gives the format."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.files import FilePath
from zipfact.counts.ids import as_index
from zipfact.counts.stored import FileRows
from zipfact.counts.table import Counts, Kind
from zipfact.counts.withheld import History, Withheld, withheld
from zipfact.errors import InputError, listing
from zipfact.inference.drivers.records import RunResult
from zipfact.inference.posterior.block_families import ALL_FAMILIES, Blocked, Tabulated
from zipfact.inference.posterior.families import Categorical, Factor
from zipfact.inference.posterior.kinds import Draws, Factorised, Fitted, Posterior
from zipfact.inference.registry import AFTER_FIT, binding_of, condenser_of, models_by_name, row_of
from zipfact.inference.storage.archive import (
    Archive,
    Arrays,
    File,
    Manifest,
    damaged,
    name_of,
    opened,
    require,
    require_version,
    unsavable,
    write_archive,
)
from zipfact.models.core.base import Model, require_model

FORMAT_VERSION = 5
_SETTING_TYPES = (str, int, float, tuple, list, dict, np.generic, type(None))
_ID_TYPES: set[type] = {str, int, float, bool}
# Of the attributes that models and filters read.
_ATTRIBUTE_TYPES: dict[str, dict[str, set[type]]] = {
    "user_attributes": {"home": _ID_TYPES},
    "item_attributes": {
        **dict.fromkeys(("region", "district", "neighbourhood", "tags", "title"), _ID_TYPES),
        **{name: {int, float} for name in ("lat", "lon")},
    },
}
_CSR_PARTS = ("data", "indices", "indptr")
# Of a factor's parameters, by name. The others may be any finite number.
_POSITIVE = ("shape", "rate", "yes", "no", "concentration")
_RANGES = {**dict.fromkeys(_POSITIVE, (np.nextafter(0, 1), np.inf)), "scale": (0, np.inf), "probs": (0, 1)}
_FURTHER_AXES = {"covariance": 1, "transitions": 2}  # after those of the site

Shapes = dict[str, tuple[int, ...]]


def save(fit: Fitted, path: File, history: History = "all") -> None:
    arrays: Arrays = {}
    manifest = pack_fit(with_history(fit, history), arrays)
    if (binding := binding_of(fit.model)) and "program" not in manifest:
        binding.packed(fit.model, {})  # which refuses data that no file can hold
    if condenser := condenser_of(fit.model):
        manifest["implied"] = condenser.shrink(fit, arrays)
    write_archive(path, manifest, arrays)


def with_history(fit: Fitted, history: History) -> Fitted:
    if history == "all":
        return fit
    fit = replace(fit, counts=withheld(fit.model.without_pairs(fit.counts), history))
    if history == "none" and fit.affinity:
        return replace(fit, affinity=fit.affinity.without_pairs())
    return fit


def read_fit(file: File, model: object) -> Fitted:
    with opened(file) as archive:
        manifest, path = archive.manifest, name_of(file)
        require_version(path, manifest["format_version"], FORMAT_VERSION)
        if manifest["format_version"] == 3:  # which knew neither correction, and keeps its answers
            manifest |= {"rescale": 1.0, "on_scale": False}
            manifest["counts"]["hidden_pairs"] = 0
        binding = binding_of(model, manifest["model"])
        fitted = (
            binding.unpacked(manifest, archive.array, model, path) if binding else _unpack_model(manifest, model, path)
        )
        counts = _unpack_counts(manifest["counts"], archive)
        if manifest.get("implied"):
            if (condenser := condenser_of(fitted)) is None:
                raise damaged(path)
            archive.implied = condenser.restored(fitted, counts, manifest, archive.array)
        result = unpack_result(manifest, archive, fitted.site_shapes(counts))
        method, seconds, seed = manifest["method"], float(manifest["seconds"]), manifest["seed"]
        require(method.isprintable() and 0 <= seconds < np.inf and isinstance(seed, int) and seed >= 0)
        rescale, on_scale = float(manifest["rescale"]), manifest["on_scale"]
        require(0 < rescale < np.inf and isinstance(on_scale, bool))
        fit = Fitted(model=fitted, counts=counts, method=method, seconds=seconds, seed=seed, **result._asdict())
        fit = replace(fit, rescale=rescale, on_scale=on_scale)
        if "affinity" not in manifest:
            return fit
        if (kind := row_of(AFTER_FIT, fitted)) is None:
            raise damaged(path)
        return replace(fit, affinity=kind.unpacked(manifest["affinity"], archive.array("affinity"), fitted, counts))


def pack_fit(fit: Fitted, arrays: Arrays) -> Manifest:
    """Like every `pack_` function, this adds to `arrays` and returns the rest."""
    manifest = {
        "format_version": FORMAT_VERSION,
        **pack_model(fit.model),
        "counts": pack_counts(fit.counts, arrays),
        **pack_result(fit, arrays),
        **{name: getattr(fit, name) for name in ("method", "seconds", "seed", "rescale", "on_scale")},
    }
    if binding := binding_of(fit.model):
        with suppress(InputError):  # a checkpoint needs no data in order to be resumed
            manifest["program"] = binding.packed(fit.model, arrays)
    if fit.affinity:
        manifest["affinity"], arrays["affinity"] = fit.affinity.packed()
    return manifest


def pack_model(model: Model) -> Manifest:
    settings = {setting.name: getattr(model, setting.name) for setting in fields(model)}
    objects = [name for name, value in settings.items() if not isinstance(value, _SETTING_TYPES)]
    plain = {name: value for name, value in settings.items() if name not in objects}
    return {"model": model.name, "settings": plain, "object_settings": objects}


def _unpack_model(manifest: Manifest, given: Any, path: FilePath) -> Model:
    name, settings = manifest["model"], manifest["settings"]
    require(isinstance(name, str) and isinstance(settings, dict))
    if given is not None and not isinstance(given, Model | type):
        require_model(given)
    model = given or models_by_name().get(name)
    if model is None:
        raise InputError(f"{path} holds the model {name[:80]!r}, which this zipfact lacks. Pass it to load as model=.")
    if model.name != name:
        raise InputError(f"{path} holds the model {name[:80]!r}, not {model.name!r}.")
    if unknown := sorted(settings.keys() - {setting.name for setting in fields(model)}):
        raise InputError(f"{path} gives {name} the setting {listing(unknown)}, as a newer release may. Upgrade.")
    if manifest["object_settings"] and not isinstance(model, Model):
        objects = listing(manifest["object_settings"])
        raise InputError(f"{path} was fitted with its own {objects}. Open it with load(path, model=that model).")
    try:
        return replace(model, **settings) if isinstance(model, Model) else model(**settings)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error} Restore it, or fit again.") from None


def pack_counts(counts: Counts, arrays: Arrays) -> Manifest:
    matrix, elsewhere = counts.matrix, {}
    tables = {"matrix": matrix, "unknown": counts.unknown}
    if isinstance(matrix, FileRows):
        elsewhere["files"] = tables.pop("matrix").packed(arrays)
    elif isinstance(matrix, Withheld):
        tables = {"unknown": counts.unknown} | ({} if matrix.seen is None else {"seen": matrix.seen})
        elsewhere["withheld"] = {"seen": "seen" in tables, "sums": [matrix.nnz, matrix.sum(), *matrix.sums.extremes]}
    arrays.update({f"{name}/{part}": getattr(table, part) for name, table in tables.items() for part in _CSR_PARTS})
    users, items = counts.users.tolist(), counts.items.tolist()
    for id_ in (*users, *items):
        if not isinstance(id_, str | int | float | np.generic):
            raise unsavable(id_)
    return {
        "kind": counts.kind,
        "hidden_pairs": counts.hidden_pairs,
        "columns": dict(counts.columns),
        "users": users,
        "items": items,
        "user_attributes": counts.user_attributes.to_dict("list"),
        "item_attributes": counts.item_attributes.to_dict("list"),
        **elsewhere,
    }


def _unpack_counts(packed: Manifest, archive: Archive) -> Counts:
    def ids(name: str) -> pd.Index:
        require(isinstance(packed[name], list) and set(map(type, packed[name])) <= _ID_TYPES)
        index = as_index(packed[name])
        require(index.is_unique)
        return index

    def matrix(name: str, dtype: type) -> sparse.csr_array:
        values, *places = (archive.array(f"{name}/{part}") for part in _CSR_PARTS)
        require(all(part.dtype.kind == "i" for part in places) and _within(values, 0, np.inf))
        unpacked = sparse.csr_array((values.astype(dtype, copy=False), *places), (len(users), len(items)))
        # The compiled kernels trust these indices. SciPy passes over the rows' starts if the last is not above 0.
        unpacked.check_format()
        require(unpacked.nnz == len(values) and (np.diff(unpacked.indptr) >= 0).all() and unpacked.has_canonical_format)
        return unpacked

    def attributes(name: str, index: pd.Index) -> pd.DataFrame:
        for attribute, column in packed[name].items():
            require(isinstance(column, list) and len(column) == len(index))
            allowed = _ATTRIBUTE_TYPES[name].get(attribute)
            require(allowed is None or set(map(type, column)) <= {*allowed, type(None)})
        return pd.DataFrame(packed[name], index=index)

    def pairs() -> Any:
        if "files" in packed:
            return FileRows.unpacked(packed["files"], archive.array, users, items)
        if "withheld" not in packed:
            return matrix("matrix", float)
        nnz, total, least, most = map(float, packed["withheld"]["sums"])
        require(min(nnz, total, least, most) >= 0 and np.isfinite(total + most))
        seen = matrix("seen", bool) if packed["withheld"]["seen"] else None
        return Withheld(unknown.shape, seen, int(nnz), total, (least, most))

    users, items = ids("users"), ids("items")
    require(packed["kind"] in get_args(Kind) and isinstance(packed["columns"], dict))
    unknown = matrix("unknown", bool)
    require(isinstance(packed["hidden_pairs"], int) and 0 <= packed["hidden_pairs"] <= unknown.nnz)
    return Counts(
        matrix=pairs(),
        unknown=unknown,
        hidden_pairs=packed["hidden_pairs"],
        users=users,
        items=items,
        kind=packed["kind"],
        columns=packed["columns"],
        user_attributes=attributes("user_attributes", users),
        item_attributes=attributes("item_attributes", items),
    )


def pack_result(result: RunResult | Fitted, arrays: Arrays, folder: str = "") -> Manifest:
    posterior, arrays[f"{folder}objective"] = result.posterior, result.objective
    if isinstance(posterior, Draws):
        arrays.update({f"{folder}draws/{site}": values for site, values in posterior.sites.items()})
        arrays.update({f"{folder}statistics/{name}": values for name, values in posterior.statistics.items()})
        arrays.update({f"{folder}monitor/{name}": values for name, values in posterior.monitor.items()})
        form: Manifest = {"form": "draws", "statistics": list(posterior.statistics), "monitor": list(posterior.monitor)}
    else:
        assert isinstance(posterior, Factorised)
        for site, factor in posterior.factors.items():
            arrays.update({f"{folder}factors/{site}/{name}": values for name, values in factor.parameters.items()})
        form = {"form": "factorised", "families": {site: type(q).__name__ for site, q in posterior.factors.items()}}
    if result.params:  # only a Custom program has any, so they are in checkpoints alone
        arrays.update({f"{folder}params/{name}": values for name, values in result.params.items()})
        form["params"] = list(result.params)
    return {"posterior": form, "objective_name": result.objective_name, "converged": result.converged}


def unpack_result(packed: Manifest, archive: Archive, shapes: Shapes, folder: str = "") -> RunResult:
    objective, name, converged = archive.array(f"{folder}objective"), packed["objective_name"], packed["converged"]
    require(objective.ndim == 1 and len(objective) and not np.isnan(objective).any())
    require(name.isprintable() and isinstance(converged, bool))
    params = {param: archive.array(f"{folder}params/{param}") for param in packed["posterior"].get("params", ())}
    posterior = _unpack_posterior(packed["posterior"], archive, shapes, folder)
    return RunResult(posterior, objective, name, converged, params)


def _unpack_posterior(packed: Manifest, archive: Archive, shapes: Shapes, folder: str) -> Posterior:
    def factor(site: str) -> Factor:
        family = ALL_FAMILIES[packed["families"][site]]
        parameters = {field.name: archive.array(f"{folder}factors/{site}/{field.name}") for field in fields(family)}
        for name, values in parameters.items():
            # A categorical's probabilities have one more axis than its site, and a multinomial's total one less.
            shape = values.shape[:-1] if family is Categorical else values.shape
            if more := _FURTHER_AXES.get(name, 0) + (family is Tabulated):
                require(len({*values.shape[-more:]}) == 1)
                shape = shape[:-more]
            require(shape == (shapes[site][:-1] if name == "total" else shapes[site]))
            require(_within(values, *({} if issubclass(family, Blocked) else _RANGES).get(name, (-np.inf, np.inf))))
        return family(**parameters)

    if packed["form"] == "factorised":
        return Factorised({site: factor(site) for site in shapes})
    sites = {site: archive.array(f"{folder}draws/{site}") for site in shapes}
    statistics = {name: archive.array(f"{folder}statistics/{name}") for name in packed["statistics"]}
    chains, length = next(iter(sites.values())).shape[:2]
    require(packed["form"] == "draws" and chains and length)
    require(all(sites[site].shape == (chains, length, *shape) for site, shape in shapes.items()))
    require(all(_within(values, -np.inf, np.inf) for values in sites.values()))
    require(all(values.shape == (chains, length) for values in statistics.values()))
    monitor = {name: archive.array(f"{folder}monitor/{name}") for name in packed.get("monitor", ())}
    moments = {f"{name}/{site}": (chains, *shape) for name in ("mean", "variance") for site, shape in shapes.items()}
    wanted = {"sweeps": (3,), "trace": (chains, *np.shape(monitor.get("trace", []))[1:3]), **moments}
    require(all(values.shape == wanted[name] and _within(values, -np.inf, np.inf) for name, values in monitor.items()))
    require(len(moments.keys() & monitor.keys()) in (0, len(moments)) and np.ndim(monitor.get("trace", [[[]]])) == 3)
    return Draws(sites, statistics, monitor)


def _within(values: NDArray[Any], low: float, high: float) -> bool:
    """Finite, and from `low` to `high`."""
    ends = (float(values.min()), float(values.max())) if values.size else ()
    return all(np.isfinite(end) and low <= end <= high for end in ends)
