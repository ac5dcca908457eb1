"""Whether a fit can be trusted: predictive checks, scores, coverage, calibration, matched factors, and the report."""

from zipfact.comparisons.diagnostics.calibration import Calibration, calibrate
from zipfact.comparisons.diagnostics.elpd import LOO, compare_fits, loo
from zipfact.comparisons.diagnostics.importance import pareto_k
from zipfact.comparisons.diagnostics.intervals import coverage
from zipfact.comparisons.diagnostics.matching import Matching, match_factors
from zipfact.comparisons.diagnostics.predictive import PredictiveCheck, Replicated, predictive_check
from zipfact.comparisons.diagnostics.report import report
from zipfact.comparisons.diagnostics.samples import hold_out

__all__ = [
    "LOO",
    "Calibration",
    "Matching",
    "PredictiveCheck",
    "Replicated",
    "calibrate",
    "compare_fits",
    "coverage",
    "hold_out",
    "loo",
    "match_factors",
    "pareto_k",
    "predictive_check",
    "report",
]
