"""New users of a compiled program. They take the places of the first fitted users, so that no size in it changes."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import reduce
from typing import Any, NoReturn

import numpy as np
from scipy import sparse

from zipfact.counts.table import Counts, subtable
from zipfact.errors import InputError, listing
from zipfact.inference.cold_start.frozen import HUGE_VALUE, TOLERANCE, along_draws
from zipfact.inference.compiler.engine import Engine
from zipfact.inference.compiler.minibatches import parted
from zipfact.inference.compiler.rules import first_block
from zipfact.inference.custom.model import Call, CompiledModel
from zipfact.inference.drivers.steps import assigning, drawing
from zipfact.inference.fit import Fit
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.limits import require_finite
from zipfact.inference.posterior.kinds import Draws, Factorised, Posterior
from zipfact.inference.posterior.quantities import sites_of
from zipfact.inference.protocol import Blocks

_MAX_SWEEPS = 1000
_WARMUP, _SWEEPS_PER_DRAW = 50, 3


def given_the_program(fit: Fit, new: Counts, seed: int, pool: Executor | None) -> Posterior:
    """The users' sites for `new`, which has the fit's items."""
    assert isinstance(fit.model, CompiledModel)
    room, items, rng = fit.model.counts.shape[0], np.arange(new.shape[1]), np.random.default_rng(seed)
    parts = (np.arange(first, min(first + room, new.shape[0])) for first in range(0, new.shape[0], room))
    found = (_inferred(fit, fit.model, subtable(new, rows, items), rng, pool) for rows in parts)
    return reduce(lambda earlier, later: earlier.extended(later), found)


def _refuse(why: str) -> NoReturn:
    raise InputError(f"Users cannot be folded into this Custom program, since {why}. Fit it again with them.")


def _inferred(
    fit: Fit, model: CompiledModel, new: Counts, rng: np.random.Generator, pool: Executor | None
) -> Posterior:
    compiled = Call(model.call.custom, _with_users(model, new)).compiled
    sites, posterior = sites_of(model, "user"), fit.posterior
    rows = compiled.user_rows()
    if rows is None or any("user" in axes[1:] for axes in model.sites.values()):
        _refuse("its users are not independent rows, on the first axis of each of their sites")
    if fit.method not in ("cavi", "svi", "gibbs") and not isinstance(posterior, Draws):
        _refuse(f"{fit.method} gave its sites other families than their updates have")
    joint, _ = rows.restricted(np.arange(new.shape[0]))
    kernels = DrawingKernels(rng, pool) if isinstance(posterior, Draws) else CompiledKernels(np.float64, pool)
    step = drawing(kernels) if isinstance(kernels, DrawingKernels) else assigning(kernels)
    engine = Engine(joint, compiled.rules, kernels)
    groups, _ = parted(compiled, rows.own)

    def first(name: str) -> Any:
        axis = joint.block_axes.get(name, 0)
        return step(name, first_block(engine.variables[name], compiled.rules[name], axis, np.random.default_rng(0)))

    def swept(shared: Mapping[str, Any], own: Blocks, sweeps: int) -> Blocks:
        state = engine.expectations({**shared, **own})
        for _ in range(sweeps):
            before = {site: state.blocks[site].mean for site in sites}
            engine.release()
            for group in groups:
                engine.update(group, state, step)
            if all(np.allclose(state.blocks[site].mean, old, TOLERANCE, 1e-12) for site, old in before.items()):
                break
        require_finite(sum(np.sum(state.blocks[site].mean) for site in sites), HUGE_VALUE)
        return {name: state.blocks[name] for name in own}

    def followed(points: Blocks, last: Blocks | None) -> Blocks:
        return swept(points, last or {name: first(name) for name in rows.own}, _SWEEPS_PER_DRAW if last else _WARMUP)

    if isinstance(posterior, Draws):
        return along_draws(posterior, sites, followed, rng)
    assert isinstance(posterior, Factorised)
    found = swept(posterior.factors, {name: first(name) for name in rows.own}, _MAX_SWEEPS)
    return Factorised({site: found[site].map(np.asarray) for site in sites})


def _with_users(model: CompiledModel, new: Counts) -> dict[str, Any]:
    table, arrays, size = model.table, model.compiled.traced.arrays, new.shape[0]
    assert table
    data, pairs = dict(model.call.data), new.matrix.tocoo()
    if None in table.arguments or (table.family == "Normal" and table.counts.kind == "binary"):
        _refuse("its table is not one of its arguments as it stands, or has values below 0")
    changed: dict[Any, Any] = {}
    names = [name for name in table.arguments if name]  # of the values, and in long form of their users and items
    if len(names) > 1:
        kept = arrays[names[1]] >= size
        for name, values in zip(names, (pairs.data, pairs.row, pairs.col), strict=True):
            data[name] = np.concatenate([values.astype(np.result_type(arrays[name], values)), arrays[name][kept]])
    elif isinstance(given := data[names[0]], Counts):
        matrix = sparse.vstack([new.matrix, given.matrix[size:]], "csr")
        data[names[0]] = replace(
            given, matrix=matrix, unknown=sparse.vstack([new.unknown, given.unknown[size:]], "csr")
        )
    else:
        changed[names[0]] = new.matrix
    for name, array in arrays.items():
        source = model.compiled.traced.algebra.data(array)
        if (
            name in table.arguments
            or name.endswith(" unknown")
            or "user" not in (table.side_of((source, axis)) for axis in range(array.ndim))
        ):
            continue
        if array.ndim == 1 and name in new.user_attributes:
            changed[name] = new.user_attributes[name].to_numpy(array.dtype)
        elif array.shape == table.counts.shape and array.dtype == bool and table.counts.nonzeros:
            seen = table.counts.matrix.tocoo()
            known = np.zeros(new.shape, bool) if table.counts.kind == "ratings" else ~new.unknown.toarray()
            known[pairs.row, pairs.col] = True
            changed[name] = known == array[seen.row[0], seen.col[0]]
        else:
            _refuse(
                f"it reads {name!r} for each user" + ", which the new counts' user attributes lack" * (array.ndim == 1)
            )
    if others := [one for one in table.of_users if not one.name or len(one.shape) > 1]:
        _refuse(f"their rates depend on {listing(one.name or 'data worked out in the program' for one in others)}")
    for name, head in changed.items():
        old = arrays[name]
        if sparse.issparse(old):
            data[name] = sparse.vstack([sparse.csr_array(head), old[size:]], "csr")
        else:
            data[name] = np.concatenate([head.toarray() if sparse.issparse(head) else head, old[size:]])
    return data
