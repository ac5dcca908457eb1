"""The correction of a fit from which stored pairs were hidden without their share of the zeros.

Such a fit sees a thinner table than the true one, and so expects too little everywhere. Hiding as many zeros would cost
each sweep a share of all the cells, so its predictions are scaled up instead.
"""

from itertools import islice

import numpy as np
from scipy.special import bdtrc

from zipfact.counts.table import Counts
from zipfact.inference.posterior.kinds import Posterior
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells
from zipfact.models.core.observations import Answers, Hurdle

# Fewer pairs than this, or as many as chance could give, say nothing of how the cells were chosen.
_MIN_PAIRS = 10
_CHANCE = 1e-6
_MAX_CELLS = 50_000
_MAX_DRAWS = 20


def rescale_for(model: Model, counts: Counts, posterior: Posterior) -> float:
    """The total that the whole table should have, over what the fit expects of it. Hidden values are not used."""
    hidden, unknown = counts.hidden_pairs, counts.unknown.tocoo()
    all_pairs = counts.nonzeros + hidden
    density = all_pairs / (counts.shape[0] * counts.shape[1])
    if hidden < _MIN_PAIRS or not counts.total or bdtrc(hidden - 1, unknown.nnz, density) > _CHANCE:
        return 1.0
    chosen = np.random.default_rng(0).choice(unknown.nnz, min(unknown.nnz, _MAX_CELLS), replace=False)
    cells, inputs = Cells(unknown.row[chosen], unknown.col[chosen]), model.inputs(counts)
    drawn = [model.observation({**sites, **inputs}, cells) for sites in islice(posterior.for_means(), _MAX_DRAWS)]
    if isinstance(drawn[0], Answers):  # which takes no absent pair for a zero
        return 1.0
    # A hurdle's values are given presence, so only its presence is too low.
    known = counts.nonzeros if isinstance(drawn[0], Hurdle) else counts.total
    in_hidden = [-np.expm1(-one.presence_rate) if isinstance(one, Hurdle) else one.expected for one in drawn]
    return float(known * all_pairs / counts.nonzeros / (known + unknown.nnz * np.mean(in_hidden)))
