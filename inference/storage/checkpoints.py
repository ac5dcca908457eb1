"""A checkpoint as a file: the fit so far, saved as any other, with the request and the record of how far it got."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.drivers.records import Position, Record, RunResult
from zipfact.inference.methods import Method
from zipfact.inference.posterior.block_families import ALL_FAMILIES
from zipfact.inference.posterior.families import Annealed, Factor
from zipfact.inference.posterior.kinds import Fitted
from zipfact.inference.storage.archive import (
    Archive,
    Arrays,
    Manifest,
    as_json,
    opened,
    require,
    require_version,
    write_archive,
)
from zipfact.inference.storage.saving import (
    FORMAT_VERSION,
    Shapes,
    pack_counts,
    pack_fit,
    pack_model,
    pack_result,
    unpack_result,
)
from zipfact.models.core.base import Model

CHECKPOINT_VERSION = 3
_FAMILIES = ALL_FAMILIES | {"Annealed": Annealed}
_FOLDER = "checkpoint/"
_ENDED = ("best", "chains")
_DIGESTS = {"counts": "other counts", "attributes": "other attributes of items or users", "init": "another init"}


def describe_request(
    model: Model, counts: Counts, method: Method, start: Mapping[str, Factor] | None, data: Arrays, **options: object
) -> Manifest:
    """All that decides the result, in plain values. What could not be saved is refused here, before the work.

    `data` is any that the counts do not hold.
    """
    arrays = dict(data)
    table = pack_counts(counts, arrays)
    parameters = [values for factor in (start or {}).values() for values in factor.parameters.values()]
    derived = [setting.name for setting in fields(model) if not setting.repr]  # from the data, whose digest is here
    request = {
        "counts": _digest([table[part] for part in ("kind", "users", "items")], *arrays.values()),
        "attributes": _digest([table["user_attributes"], table["item_attributes"]]),
        "model": model.name,
        "method": method.name,
        "init": _digest(None, *parameters),
        **{name: value for name, value in pack_model(model)["settings"].items() if name not in derived},
        **{f"the method's {name}": value for name, value in vars(method).items()},
        **options,
    }
    plain: Manifest = json.loads(as_json(request))
    return plain


def _digest(plain: object, *arrays: Any) -> str:
    digest = hashlib.sha256(as_json(plain))
    for array in arrays:
        # In pieces, and as one type, so that it needs no memory and does not depend on the width of an index.
        for piece in np.nditer(
            array, ["external_loop", "buffered", "zerosize_ok"], op_dtypes=["<f8"], order="C", buffersize=2**16
        ):
            digest.update(np.ascontiguousarray(piece).data)
    return digest.hexdigest()


def write_checkpoint(path: Path, request: Manifest, fit: Fitted, record: Record) -> None:
    arrays: Arrays = {}

    def ended(name: str, result: RunResult | None) -> Manifest | str | None:
        if result is None:
            return None
        return "the fit" if result.posterior is fit.posterior else pack_result(result, arrays, f"{_FOLDER}{name}/")

    checkpoint = {
        "version": CHECKPOINT_VERSION,
        "request": request,
        "restarts": record.restarts,
        **{name: ended(name, getattr(record, name)) for name in _ENDED},
        "trials": [_pack_position(trial, arrays, f"{_FOLDER}{at}/") for at, trial in enumerate(record.trials)],
        "position": record.position and _pack_position(record.position, arrays, f"{_FOLDER}position/"),
    }
    write_archive(path, {**pack_fit(fit, arrays), "checkpoint": checkpoint}, arrays)


def with_saved_defaults(model: Model, path: Path) -> Model:
    """Numbers that the model leaves to the data stay as the checkpoint's release worked them out."""
    with opened(path) as archive:
        saved = archive.manifest["settings"] if archive.manifest["model"] == model.name else {}
        left = [name for name, value in vars(model).items() if value is None and type(saved.get(name)) is float]
        return replace(model, **{name: saved[name] for name in left})


def saved_option(path: Path, name: str) -> int:
    """A whole number of the checkpoint's request. A file that is no checkpoint is refused when it is read."""
    with opened(path) as archive:
        value = archive.manifest.get("checkpoint", {}).get("request", {}).get(name, 1)
        require(type(value) is int and value > 0)
        return int(value)


def read_checkpoint(path: Path, request: Manifest, shapes: Shapes) -> tuple[float, Record]:
    """The seconds spent so far, and the record."""
    with opened(path) as archive:
        manifest = archive.manifest
        require_version(path, manifest["format_version"], FORMAT_VERSION)
        if "checkpoint" not in manifest:
            raise InputError(f"{path} is a saved fit, not a checkpoint. To go on from it, give it as init.")
        checkpoint = manifest["checkpoint"]
        require_version(path, checkpoint["version"], CHECKPOINT_VERSION)
        _require_same(path, checkpoint["request"], request)

        def ended(name: str) -> RunResult | None:
            if checkpoint[name] == "the fit":
                return unpack_result(manifest, archive, shapes)
            packed = checkpoint[name]
            return None if packed is None else unpack_result(packed, archive, shapes, f"{_FOLDER}{name}/")

        restarts, position = checkpoint["restarts"], checkpoint["position"]
        record = Record(
            restarts=restarts,
            best=ended("best"),
            chains=ended("chains"),
            trials=[_unpack_position(one, archive, f"{_FOLDER}{at}/") for at, one in enumerate(checkpoint["trials"])],
            position=None if position is None else _unpack_position(position, archive, f"{_FOLDER}position/"),
        )
        if checkpoint["version"] == 1 and record.position and request["method"] == "numpyro-svi":  # it kept losses
            record.position = record.position._replace(objective=[-loss for loss in record.position.objective])
        require(isinstance(restarts, int) and restarts >= 0 and (restarts > 0) == (record.best is not None))
        return float(manifest["seconds"]), record


def _require_same(path: Path, saved: Manifest, request: Manifest) -> None:
    # A later release may have more settings, whose defaults give the model as it was.
    for name in (name for name in request if name in saved and saved[name] != request[name]):
        then, now = ("the default" if value is None else repr(value) for value in (saved[name], request[name]))
        raise InputError(
            f"{path} is the checkpoint of a fit with {_DIGESTS.get(name) or f'{name} = {then}, not {now}'}. "
            "Resume with the same data and settings, or start a new fit, which may take the checkpoint as its init."
        )
    require(saved.keys() >= _DIGESTS.keys())


def _pack_position(position: Position, arrays: Arrays, folder: str) -> Manifest:
    """Blocks are kept just as they are, not broadcast and with what they have worked out, since rounding follows."""
    arrays[f"{folder}objective"] = np.array(position.objective, float)
    arrays.update({f"{folder}arrays/{name}": np.asarray(values) for name, values in position.arrays.items()})
    sites = {}
    for site, block in position.sites.items():
        parts = {name: part for name, part in vars(block).items() if _is_part(type(block), name)}
        # NumPy rounds to the other operand's precision for a Python number, but not for an array of one.
        numbers = {name: part for name, part in parts.items() if type(part) in (int, float)}
        stored = [name for name in parts if name not in numbers]
        arrays.update({f"{folder}sites/{site}/{name}": np.asarray(parts[name]) for name in stored})
        sites[site] = {"family": type(block).__name__, "numbers": numbers, "arrays": stored}
    return {"sweep": position.sweep, "sites": sites, "arrays": list(position.arrays), "streams": position.streams}


def _unpack_position(packed: Manifest, archive: Archive, folder: str) -> Position:
    def block(site: str, described: Manifest) -> Factor:
        parts = {name: archive.array(f"{folder}sites/{site}/{name}") for name in described["arrays"]}
        parts |= {name: float(number) for name, number in described["numbers"].items()}
        family = _FAMILIES[described["family"]]
        factor = family(*(parts.pop(field.name) for field in fields(family)))
        shape = next(iter(factor.parameters.values())).shape
        for name, part in parts.items():
            require(_is_part(family, name) and np.shape(part) == shape)
            setattr(factor, name, part)
        return factor

    objective = archive.array(f"{folder}objective")
    require(isinstance(packed["sweep"], int) and objective.ndim == 1)
    return Position(
        packed["sweep"],
        objective.tolist(),
        {site: block(site, described) for site, described in packed["sites"].items()},
        {name: archive.array(f"{folder}arrays/{name}") for name in packed["arrays"]},
        packed["streams"],
    )


def _is_part(family: type[Factor], name: str) -> bool:
    """A parameter, or an expectation that is kept once it is worked out."""
    return name in (field.name for field in fields(family)) or isinstance(getattr(family, name, None), cached_property)
