"""A request to fit, completed from the data and checked before any time or memory is spent on it."""

from typing import Any

import numpy as np

from zipfact.counts.sources import is_table
from zipfact.counts.table import Counts, read
from zipfact.errors import InputError, listing, require_between, require_choice, require_whole
from zipfact.inference.limits import draws_that_fit, latent_size, require_memory, sweep_size
from zipfact.inference.methods import (
    CAVI,
    MAX_STEPS,
    MCMC,
    NUTS,
    GenericSVI,
    Gibbs,
    Method,
    PyroNUTS,
    PyroSVI,
)
from zipfact.inference.registry import ON_GPU, as_method, closed_forms, methods_of
from zipfact.models.core.base import Model, RegressionModel, require_model
from zipfact.models.core.namespace import require_pyro
from zipfact.models.core.simulation import MAX_SEED

MAX_LATENT_VALUES = 2_000_000_000
MAX_SWEEPS = 1_000_000_000
MAX_RESTARTS = 10_000
# The least that a sweep holds for each latent value is four float32 numbers, so a fit that could run is never refused.
_BYTES_PER_VALUE = 16
# Roughly what one core takes per cell and sweep; it only sets the estimate in a message.
_SECONDS_PER_CELL = 1e-7


def completed_request(
    model: Model, counts: Any, method: str | Method | None, sweeps: int | None = None
) -> tuple[Model, Counts, Method]:
    """With whatever was left to the data or to the defaults filled in."""
    require_model(model)
    counts = model.read(counts) if isinstance(model, RegressionModel) else as_counts(counts)
    require_counts(counts)
    if model.is_ensemble:
        model.program("numpyro")  # which refuses
    model = model.for_counts(counts)
    method, methods = as_method(methods_of(model)[0] if method is None else method), methods_of(model)
    if method.name not in methods:
        raise InputError(f"{model.name} cannot be fitted by {method.name}. Its methods are {listing(methods)}.")
    if isinstance(method, PyroSVI | PyroNUTS):
        require_pyro()
    counts = model.completed(counts)
    if isinstance(method, Gibbs):
        method = method.for_size(sweep_size(model, counts), sweeps)
    require_room(model, counts, method, sweeps)
    return model, counts, method


def as_counts(data: Any) -> Any:
    """A table or a matrix read with no options, and anything else as it is."""
    if isinstance(data, np.ndarray) and data.ndim == 2:
        return Counts.from_sparse(data)
    return read(data) if is_table(data) else data


def require_counts(counts: object) -> None:
    if not isinstance(counts, Counts):
        raise InputError(
            f"The data must be Counts, not {type(counts).__name__}. "
            "Make them with zipfact.read, or Counts.from_frame, from_sparse or from_values."
        )


def require_options(*, sweeps: Any, tol: Any, restarts: Any, objective_every: Any, seed: Any) -> None:
    require_whole("restarts", restarts, most=MAX_RESTARTS)
    if objective_every is not None:
        require_whole("objective_every", objective_every)
    require_whole("seed", seed, least=0, most=MAX_SEED)
    if sweeps is not None:
        require_whole("sweeps", sweeps, most=MAX_SWEEPS)
    if tol not in (None, 0):
        require_between("tol", tol)


def require_for_ensemble(model: Model, method: Any, init: Any = None, **unsuited: object) -> None:
    """Refuse the options of `zipfact.fit` that only a single model has."""
    unsuited["method"] = method not in (None, model.name)
    unsuited["init from another model"] = init is not None and not isinstance(getattr(init, "model", None), type(model))
    if given := [name for name, value in unsuited.items() if value or (name == "tol" and value is not None)]:
        raise InputError(f"A {model.name} takes no {listing(given)}. Leave that out, or choose one model with --model.")


def require_room(model: Model, counts: Counts, method: Method, sweeps: int | None = None) -> None:
    if (size := latent_size(model, counts)) > MAX_LATENT_VALUES:
        raise InputError(f"This fit has {size:,} latent values; the limit is {MAX_LATENT_VALUES:,}. Use fewer factors.")
    _require_time(model, counts, method)
    require_memory_for(model, counts, method, sweeps)


def require_memory_for(model: Model, counts: Counts, method: Method, sweeps: int | None) -> None:
    size = latent_size(model, counts)
    require_memory(_BYTES_PER_VALUE * size, "This fit", "Use fewer factors.")
    if isinstance(method, MCMC | GenericSVI) and sweeps is not None:
        require_whole(f"sweeps, which {method.name} runs to the last,", sweeps, most=2 * MAX_STEPS)
    if isinstance(method, GenericSVI):
        terms = model.likelihood_terms(counts)
        require_memory(8 * method.particles * (size + terms), "A gradient step", "Use fewer particles.")
    if isinstance(method, MCMC):
        draws = method.lengths(sweeps)[1]
        each = 4 * draws_that_fit(model, counts, draws, method.chains) if isinstance(method, Gibbs) else 8 * draws
        require_memory(method.chains * each * size, "The draws", "Use fewer chains, draws or factors.")


def _require_time(model: Model, counts: Counts, method: Method) -> None:
    if isinstance(method, NUTS | GenericSVI) and (terms := model.likelihood_terms(counts)) > method.size_limit:
        closed_form = "svi" if "svi" in methods_of(model) and terms > counts.known_cells else methods_of(model)[0]
        raise InputError(
            f"The data is too large for {method.name}: its likelihood has {terms:,} terms and size_limit is "
            f"{method.size_limit:,}. Use {closed_form}, or compare with NUTS, which runs on a dense core."
        )
    if isinstance(method, CAVI | Gibbs) and closed_forms(model)[method.name].visits_zeros:
        cells = counts.shape[0] * counts.shape[1]
        if cells > method.size_limit:
            raise InputError(
                f"{model.name} by {method.name} visits all {cells:,} user and item pairs in every sweep, an estimated "
                f"{200 * cells * _SECONDS_PER_CELL / 60:,.0f} minutes of one core for 200 sweeps, and size_limit is "
                f"{method.size_limit:,}. Use svi (--method svi), which samples the zeros."
            )


def require_device(model: Model, method: Method, device: str) -> None:
    require_choice("device", device, ("cpu", "gpu"))
    if device == "gpu" and not (isinstance(method, CAVI) and type(model) in ON_GPU):
        raise InputError(
            f"The device gpu is for cavi on {listing(one.name for one in ON_GPU)}, not {method.name} on {model.name}."
        )
