"""Poisson factorization models for sparse counts, fitted by closed-form kernels and by NumPyro and Pyro."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zipfact.counts.errors import InputError, InputWarning

if TYPE_CHECKING:
    from zipfact import experimental, methods, models
    from zipfact.comparisons.comparing import Comparison, compare
    from zipfact.counts.table import Counts, read
    from zipfact.inference.fit import Fit
    from zipfact.inference.fitting import fit
    from zipfact.inference.saving import load
    from zipfact.models.base import Model
    from zipfact.models.simulation import simulate, simulate_cities
    from zipfact.serving.predicting import predict
    from zipfact.serving.recommending import recommend
    from zipfact.serving.regression import coefficients

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Counts",
    "Fit",
    "InputError",
    "InputWarning",
    "Model",
    "coefficients",
    "compare",
    "experimental",
    "fit",
    "load",
    "methods",
    "models",
    "predict",
    "read",
    "recommend",
    "simulate",
    "simulate_cities",
]

# Loaded on first use, so that `zipfact --help` does not wait for pandas and numba.
_HOMES = {
    "Comparison": "comparisons.comparing",
    "compare": "comparisons.comparing",
    "Counts": "counts.table",
    "read": "counts.table",
    "Fit": "inference.fit",
    "fit": "inference.fitting",
    "load": "inference.saving",
    "Model": "models.base",
    "simulate": "models.simulation",
    "simulate_cities": "models.simulation",
    "predict": "serving.predicting",
    "recommend": "serving.recommending",
    "coefficients": "serving.regression",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"zipfact.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"zipfact.{name}")
    raise AttributeError(f"module 'zipfact' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
