"""A fit as one file: a zip archive of NumPy arrays and one JSON manifest. docs/saving.md gives the format."""

import json
import zipfile
import zlib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.errors import InputError, listing
from zipfact.counts.files import FilePath, atomic_write, unreadable
from zipfact.counts.ids import as_index
from zipfact.counts.table import Counts
from zipfact.inference.factors import FAMILIES
from zipfact.inference.fit import Fit
from zipfact.inference.posterior import Draws, Factorised, Posterior
from zipfact.inference.zoo import ZOO
from zipfact.models.base import Model
from zipfact.models.regional import PLAIN

FORMAT_VERSION = 2
_MANIFEST = "zipfact.json"
_PLAIN_FIELDS = ("method", "objective_name", "converged", "seconds", "seed")
_PLAIN_TYPES = (str, int, float, tuple, list, dict, np.generic, type(None))
_CSR_PARTS = ("data", "indices", "indptr")
# What zipfile, json and NumPy raise on bytes that are not what they should be.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, LookupError, TypeError, ValueError)

Arrays = dict[str, NDArray[Any]]


def save(fit: Fit, path: FilePath) -> None:
    arrays: Arrays = {"objective": fit.objective}
    settings = {setting.name: getattr(fit.model, setting.name) for setting in fields(fit.model)}
    objects = [name for name, value in settings.items() if not isinstance(value, _PLAIN_TYPES)]
    manifest = {
        "format_version": FORMAT_VERSION,
        "model": fit.model.name,
        "settings": {name: value for name, value in settings.items() if name not in objects},
        "object_settings": objects,
        "counts": _pack_counts(fit.counts, arrays),
        "posterior": _pack_posterior(fit.posterior, arrays),
        **{name: getattr(fit, name) for name in _PLAIN_FIELDS},
    }
    text = json.dumps(manifest, default=_plain)
    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(_MANIFEST, text, zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def load(path: FilePath, *, model: Model | type[Model] | None = None) -> Fit:
    """Open a saved fit. Nothing in the file is run.

    Args:
        model: for a model from outside the zoo, its class or an instance. Settings come from the file, except those
            that are objects, such as an exposure model of your own: these need the instance.
    """
    try:
        stream = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was saved by a newer zipfact (format {manifest['format_version']}). Upgrade.")
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
            members = (name for name in archive.namelist() if name.endswith(".npy"))
            arrays = {name[:-4]: np.lib.format.read_array(archive.open(name), allow_pickle=False) for name in members}
        fitted, counts = _unpack_model(manifest, model, path), _unpack_counts(manifest["counts"], arrays)
        posterior = _unpack_posterior(manifest["posterior"], arrays, fitted.site_shapes(counts))
        plain = {name: manifest[name] for name in _PLAIN_FIELDS}
        return Fit(model=fitted, counts=counts, posterior=posterior, objective=arrays["objective"], **plain)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged, or is not a zipfact model file. Restore it, or fit again.") from error


def _plain(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(f"Cannot save the {type(value).__name__} {value!r}. Ids must be text or numbers.")


def _unpack_model(manifest: dict[str, Any], given: Model | type[Model] | None, path: FilePath) -> Model:
    name, settings = manifest["model"], manifest["settings"]
    if manifest["format_version"] == 1 and name == "regional":
        settings = {**PLAIN, **settings}  # format 1 knew no other parts
    model = given or next((member for member in ZOO if member.name == name), None)
    if model is None:
        raise InputError(f"{path} holds the model {name!r}, which this zipfact lacks. Pass it to load as model=.")
    if model.name != name:
        raise InputError(f"{path} holds the model {name!r}, not {model.name!r}.")
    if isinstance(model, Model):
        return replace(model, **settings)
    if manifest["object_settings"]:
        objects = listing(manifest["object_settings"])
        raise InputError(f"{path} was fitted with its own {objects}. Open it with load(path, model=that model).")
    return model(**settings)


def _pack_counts(counts: Counts, arrays: Arrays) -> dict[str, Any]:
    for name in ("matrix", "unknown"):
        arrays.update({f"{name}/{part}": getattr(getattr(counts, name), part) for part in _CSR_PARTS})
    for id_ in (*counts.users, *counts.items):
        if not isinstance(id_, str | int | float):
            _plain(id_)
    return {
        "kind": counts.kind,
        "columns": dict(counts.columns),
        "users": counts.users.tolist(),
        "items": counts.items.tolist(),
        "user_attributes": counts.user_attributes.to_dict("list"),
        "item_attributes": counts.item_attributes.to_dict("list"),
    }


def _unpack_counts(packed: dict[str, Any], arrays: Arrays) -> Counts:
    users, items = as_index(packed["users"]), as_index(packed["items"])

    def matrix(name: str) -> sparse.csr_array:
        unpacked = sparse.csr_array(tuple(arrays[f"{name}/{part}"] for part in _CSR_PARTS), (len(users), len(items)))
        unpacked.check_format()  # the compiled kernels trust these indices
        return unpacked

    return Counts(
        matrix=matrix("matrix"),
        unknown=matrix("unknown"),
        users=users,
        items=items,
        kind=packed["kind"],
        columns=packed["columns"],
        user_attributes=pd.DataFrame(packed["user_attributes"], index=users),
        item_attributes=pd.DataFrame(packed["item_attributes"], index=items),
    )


def _pack_posterior(posterior: Posterior, arrays: Arrays) -> dict[str, Any]:
    if isinstance(posterior, Draws):
        arrays.update({f"draws/{site}": values for site, values in posterior.sites.items()})
        arrays.update({f"statistics/{name}": values for name, values in posterior.statistics.items()})
        return {"form": "draws", "statistics": list(posterior.statistics)}
    assert isinstance(posterior, Factorised)
    for site, factor in posterior.factors.items():
        arrays.update({f"factors/{site}/{name}": np.array(v, order="C") for name, v in factor.parameters.items()})
    return {"form": "factorised", "families": {site: type(q).__name__ for site, q in posterior.factors.items()}}


def _unpack_posterior(packed: dict[str, Any], arrays: Arrays, shapes: dict[str, tuple[int, ...]]) -> Posterior:
    def checked(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
            raise ValueError(f"{name} does not suit the model")
        return arrays[name]

    if packed["form"] == "draws":
        leading = arrays[f"draws/{next(iter(shapes))}"].shape[:2]
        sites = {site: checked(f"draws/{site}", leading + shape) for site, shape in shapes.items()}
        return Draws(sites, {name: arrays[f"statistics/{name}"] for name in packed["statistics"]})
    factors = {}
    for site, shape in shapes.items():
        family = FAMILIES[packed["families"][site]]
        factors[site] = family(*(checked(f"factors/{site}/{field.name}", shape) for field in fields(family)))
    return Factorised(factors)
