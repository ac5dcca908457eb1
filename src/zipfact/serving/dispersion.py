"""Whether a table's counts are spread more widely than its fit says: overdispersion."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from zipfact.counts.holdout import Sample, n_zeros
from zipfact.counts.table import Counts
from zipfact.inference.posterior.kinds import Fitted
from zipfact.inference.posterior.outcomes import Outcome, outcome_of
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.inference.registry import OVERDISPERSED
from zipfact.models.core.cells import Floats

_CELLS = 2_000  # of the stored pairs, and as many of the zeros
_REPLICATES, _TAIL = 99, 4  # a value with no more than so many replicates beyond it is outside the central 90%
_LEAST_COVERAGE = 0.85
_STANDARD_ERRORS = 2.5
_SPARSE = 0.1  # the share of stored cells below which presence deserves a model of its own


class Overdispersion(NamedTuple):
    coverage: float  # the share of the fitted counts that their 90% intervals hold
    model: str  # the one to use
    remedy: str

    def __str__(self) -> str:
        held = f"this fit's 90% intervals hold {self.coverage:.0%} of them"
        return f"The counts are overdispersed: {held}. {self.remedy}"


def overdispersion(fit: Fitted) -> Overdispersion | None:
    """A posterior predictive check on a sample of the fitted cells, or None if the fit passes it.

    It fails if its 90% intervals hold clearly under 85% of all cells, or of the counts above 0 given that they are.
    The fit has seen those counts, so it would hold still fewer of any new ones. Ratings and binary data always pass.
    """
    if fit not in _JUDGED:
        _JUDGED[fit] = _judged(fit)
    return _JUDGED[fit]


def _judged(fit: Fitted) -> Overdispersion | None:
    counts, rng = fit.counts, np.random.default_rng(0)
    if counts.kind != "counts" or not isinstance(counts.matrix, sparse.csr_array) or not counts.nonzeros:
        return None
    if (outcome := outcome_of(fit)) not in (Outcome.COUNT, Outcome.HURDLE):
        return None
    sample = Sample.drawn(counts, min(counts.nonzeros, _CELLS), min(n_zeros(counts), _CELLS), rng)
    # Without a count's fraction, since intervals end at whole numbers.
    whole = np.maximum(sample.values.round(), sample.values > 0)

    def replicated(method: str, chosen: Sample) -> Floats:
        view = CellPosterior.of_pairs(fit.model, fit.posterior, fit.model.inputs(counts), chosen.rows, chosen.columns)
        observation = fit.model.observation({**next(view.posterior.for_means()), **view.inputs}, view.cells)
        return np.array([getattr(observation, method)(rng) for _ in range(_REPLICATES)])

    failing = []
    for method, kept in {"draw_positive": whole > 0, "draw": np.full(len(whole), outcome is Outcome.COUNT)}.items():
        if not kept.any():
            continue
        replicates, values = replicated(method, sample.take(kept)), whole[kept]
        beyond = np.minimum((replicates.round() <= values).sum(axis=0), (replicates.round() >= values).sum(axis=0))
        coverage = float(np.average(beyond > _TAIL, weights=sample.weights[kept]))
        if (
            coverage + _STANDARD_ERRORS * np.sqrt(_LEAST_COVERAGE * (1 - _LEAST_COVERAGE) / len(values))
            < _LEAST_COVERAGE
        ):
            failing.append(coverage)
    return Overdispersion(min(failing), *_remedy(fit, counts)) if failing else None


def _remedy(fit: Fitted, counts: Counts) -> tuple[str, str]:
    model = fit.model
    if model.if_overdispersed:
        return "negbin", model.if_overdispersed
    is_sparse = counts.nonzeros < _SPARSE * counts.known_cells
    best, *others = (kind.name for kind in OVERDISPERSED[:: 1 if is_sparse else -1] if kind is not type(model))
    return best, f"Use --model {best}{''.join(f', or try {other}' for other in others)}."


# A server asks at every prediction.
_JUDGED: WeakKeyDictionary[Fitted, Overdispersion | None] = WeakKeyDictionary()
