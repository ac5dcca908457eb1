"""Fits made on the user's behalf. Their result says once which did not converge, in place of a warning for each."""

import warnings
from collections.abc import Iterable
from typing import Any

from zipfact.errors import ConvergenceWarning
from zipfact.inference.api import fit
from zipfact.inference.fit import Fit
from zipfact.inference.request import completed_request, require_for_ensemble
from zipfact.models.core.base import Model


def is_stack(model: Model) -> bool:
    """Whether it blends several recommenders, and so has no program, sampler or single posterior."""
    return model.is_ensemble


def require_fittable(model: Model, counts: Any, method: Any) -> None:
    """Refuse now what `fit` would refuse, before other fits have taken their time."""
    if is_stack(model):
        require_for_ensemble(model, method)
    else:
        completed_request(model, counts, method)


def quiet_fit(model: Any, counts: Any, **options: Any) -> Fit:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return fit(model, counts, **options)


def convergence_notes(unconverged: Iterable[str]) -> list[str]:
    """One note that names these labels, or none."""
    names = ", ".join(dict.fromkeys(unconverged))
    return [f"Not converged: {names}. More sweeps may change the figures."] if names else []
