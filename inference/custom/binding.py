"""A `Custom` and its data as the model that a method needs, with its start, and as a file holds it.

This module is the `Binding` of programs.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing
from zipfact.inference.custom.model import Call, CompiledModel, Custom, ProgramModel, cost_of
from zipfact.inference.drivers.warm_start import as_factors
from zipfact.inference.elementwise.programs import converted, require_program
from zipfact.inference.methods import CAVI, EM, GENERIC, Gibbs, Method, PyroNUTS, PyroSVI
from zipfact.inference.posterior.families import Factor
from zipfact.inference.posterior.kinds import Fitted
from zipfact.models.core.namespace import Array

_PLAIN = (str, int, float, bool, type(None))


def call_of(custom: Custom, data: Any) -> Call:
    require_program(custom.program, data)
    if custom.q is None and (custom.updates or custom.splits):
        raise InputError("updates and splits need a q. Give one, or leave them out and have everything derived.")
    return Call(custom, dict(data))


def bound(given: Custom | ProgramModel, data: Any, method: Method) -> tuple[ProgramModel, Counts]:
    if isinstance(given, Custom):
        model = program_request(call_of(given, data), method)
        return model, model.counts
    if not (model := program_request(given.call, method)).is_own(data):
        raise InputError("This model is bound to the data of its fit. For other data, give fit the Custom and a dict.")
    return model, data


def model_for(call: Call, method: str) -> ProgramModel:
    custom, is_generic = call.custom, method in (one.name for one in GENERIC)
    is_sparse = any(sparse.issparse(value) or isinstance(value, Counts) for value in call.data.values())
    if custom.updates or custom.splits:
        if not is_generic and method != CAVI.name:
            raise InputError(
                f"A Custom program with updates or splits cannot be fitted by {method}. Leave them out, or use cavi."
            )
    elif not is_generic and (custom.q is None or is_sparse or method != CAVI.name):
        return CompiledModel(call=call, summed_out=False)
    elif custom.q is None:
        with suppress(InputError):  # then the program is run on numbers, which names any fault of its own
            if call.compiled.table:
                return CompiledModel(call=call, summed_out=True)
    return ProgramModel(call=call, summed_out=is_generic)


def program_request(call: Call, method: Method) -> ProgramModel:
    """Read the program, and refuse a method that cannot fit it."""
    if isinstance(method, EM):
        raise InputError(
            f"A Custom program cannot be fitted by {method.name}. Use cavi, svi, gibbs or a generic method."
        )
    model = model_for(call, method.name)
    if model.summed_out:
        cells = (
            np.prod(one.shape, dtype=float)
            for one in call.data.values()
            if sparse.issparse(one) or isinstance(one, Counts)
        )
        if (most := max(cells, default=0)) > (limit := getattr(method, "size_limit", np.inf)):
            raise InputError(
                f"{method.name} runs the program on its tables made dense, and one has {most:,.0f} cells where "
                f"size_limit is {limit:,}. Use cavi, svi or gibbs, or take a small core of the table."
            )
        model.require_method(method.name)
        model.program("pyro" if isinstance(method, PyroSVI | PyroNUTS) else "numpyro")
    elif isinstance(model, CompiledModel):
        assert model.compiled.rules
        limit = method.size_limit if isinstance(method, CAVI | Gibbs) else CAVI.size_limit
        for statement, cells_ in model.compiled.dense_sums:
            if cells_ > limit:
                raise InputError(
                    f"{cost_of(statement, cells_)} To go ahead, give cavi or gibbs a size_limit of that many."
                )
    else:
        model.require_method(method.name)
        problem, given = call.problem, call.custom.updates or {}
        problem.require_updates(given)
        for site in problem.q.keys() - given.keys():
            problem.require_exact(site)
    return model


def start_of(model: ProgramModel, earlier: Fitted | None) -> Mapping[str, Factor] | None:
    """The program's own q, if it has one, with the sites of any earlier fit laid over it."""
    continuous, given = {site: model.shapes[site] for site in model.compared}, model.call.custom.q
    if earlier is not None and (
        not (isinstance(earlier, Fitted) and isinstance(earlier.model, ProgramModel))
        or any(earlier.model.site_shapes(earlier.counts).get(site) != shape for site, shape in continuous.items())
    ):
        raise InputError(f"init must be an earlier Fit of this program, of the same size, not {earlier!r}.")
    later = as_factors(earlier) if earlier else {}
    if given is not None and not isinstance(model, CompiledModel):
        start = dict(model.call.problem.q)
        for site, factor in later.items():
            if earlier and site in start and earlier.model.site_shapes(earlier.counts)[site] == model.shapes.get(site):
                start[site] = factor if type(factor) is type(start[site]) else start[site].centred_on(factor.mean)
        return start
    if strange := [site for site in given or () if site not in model.shapes]:
        raise InputError(f"The program has no latent site {listing(strange)}. It has {listing(model.shapes)}.")
    # A sweep begins with the discrete sites, so they need no start.
    start = {site: _in_shape(site, one, continuous[site]) for site, one in (given or {}).items() if site in continuous}
    return start | {site: factor for site, factor in later.items() if site in continuous} or None


def _in_shape(site: str, factor: Factor, shape: tuple[int, ...]) -> Factor:
    try:
        return factor.map(lambda parameter: np.broadcast_to(np.asarray(parameter, float), shape))
    except (AttributeError, ValueError):
        raise InputError(
            f"q must give {site!r} a factor, such as zf.Gamma(1, 1), that suits the shape {shape}."
        ) from None


def numbers_in(model: ProgramModel) -> dict[str, Array]:
    """The program's arguments that are numbers or arrays, by which a checkpoint knows its data."""
    arrays: dict[str, Array] = {}
    for name, value in model.call.data.items():
        if sparse.issparse(value) or isinstance(value, Counts):
            _packed(value, arrays, name)
        else:
            with suppress(ValueError):  # a ragged list
                arrays[name] = np.asarray(converted(value, np.asarray))
    return {key: array for key, array in arrays.items() if array.dtype.kind in "biuf"}


def packed(model: ProgramModel, arrays: dict[str, Array]) -> dict[str, Any]:
    data = {name: _packed(one, arrays, f"data/{at}", name) for at, (name, one) in enumerate(model.call.data.items())}
    return {"data": data, "sites": {site: list(shape) for site, shape in model.shapes.items()}}


def unpacked(manifest: Mapping[str, Any], read: Callable[[str], Array], given: object, path: str) -> ProgramModel:
    if manifest["model"] != ProgramModel.name:
        raise InputError(f"{path} holds the model {manifest['model'][:80]!r}, not a Custom program.")
    if "program" not in manifest:
        if isinstance(given, ProgramModel):
            return given
        raise InputError(f"{path} is the checkpoint of a Custom program. Give it to fit, with resume=True.")
    custom = given.call.custom if isinstance(given, ProgramModel) else given
    if not isinstance(custom, Custom):
        raise InputError(f"{path} is the fit of a program. Open it with load(path, model=zipfact.Custom(program)).")
    model = model_for(call_of(custom, _unpacked_data(manifest["program"]["data"], read)), manifest["method"])
    if (saved := manifest["program"]["sites"]) != {site: list(shape) for site, shape in model.shapes.items()}:
        sites = listing(f"{site} {tuple(shape)}" for site, shape in saved.items())
        raise InputError(f"{path} is the fit of another program, with the sites {sites}. Give that one as model=.")
    return model


def _packed(value: Any, arrays: dict[str, Array], key: str, name: str = "") -> Any:
    if isinstance(value, Counts):
        parts = {part: _packed(getattr(value, part), arrays, f"{key}/{part}") for part in ("matrix", "unknown")}
        return {"counts": parts, "kind": value.kind}
    if sparse.issparse(value):
        table = sparse.coo_array(value)
        arrays |= {f"{key}/{part}": getattr(table, part) for part in ("data", "row", "col")}
        return {"sparse": key, "shape": list(table.shape)}
    if isinstance(value, Mapping) and all(isinstance(one, str) for one in value):
        return {
            "dict": {one: _packed(part, arrays, f"{key}/{at}", name) for at, (one, part) in enumerate(value.items())}
        }
    if type(value) in (list, tuple):
        return {type(value).__name__: [_packed(part, arrays, f"{key}/{at}", name) for at, part in enumerate(value)]}
    value = converted(value, np.asarray)
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if is_array or (isinstance(value, float) and not np.isfinite(value)):
        arrays[key] = np.asarray(value)
        return {"array": key}
    if not isinstance(value, _PLAIN):
        raise InputError(
            f"A fit is saved with its data, and {name!r} holds a {type(value).__name__}, which a file cannot. "
            "Bind it to the program with functools.partial, or pass it as arrays and numbers."
        )
    return {"value": value}


def _unpacked_data(packed: Mapping[str, Any], read: Callable[[str], Array]) -> dict[str, Any]:
    def unpacked(one: Mapping[str, Any]) -> Any:
        match one:
            case {"counts": parts, "kind": kind}:
                counts = Counts.from_sparse(unpacked(parts["matrix"]), kind=kind)
                return Counts(**vars(counts) | {"unknown": unpacked(parts["unknown"])})
            case {"sparse": key, "shape": shape}:
                return sparse.csr_array((read(f"{key}/data"), (read(f"{key}/row"), read(f"{key}/col"))), tuple(shape))
            case {"dict": parts}:
                return _unpacked_data(parts, read)
            case {"list": parts} | {"tuple": parts}:
                return (list if "list" in one else tuple)(map(unpacked, parts))
            case {"array": key}:
                return read(key)
        return one["value"]

    return {name: unpacked(one) for name, one in packed.items()}
