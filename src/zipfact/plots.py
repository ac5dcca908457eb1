"""The diagnostics as matplotlib figures. None goes through pyplot or changes a setting; keep one with `savefig`."""

from zipfact.comparisons.diagnostics.charts import (
    agreement,
    calibration,
    coverage,
    degrees,
    factors,
    loo,
    matching,
    objective,
    rootogram,
    scores,
    zeros,
)
from zipfact.single_cell.picture import factor_choice

__all__ = [
    "agreement",
    "calibration",
    "coverage",
    "degrees",
    "factor_choice",
    "factors",
    "loo",
    "matching",
    "objective",
    "rootogram",
    "scores",
    "zeros",
]
