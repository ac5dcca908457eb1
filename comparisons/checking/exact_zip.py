"""The exact posterior of ZIP, which every method can be held against."""

import numpy as np
from scipy import stats
from scipy.special import betaln, gammaln, softmax

from zipfact.counts.table import Counts
from zipfact.models.core.data import Tally
from zipfact.models.zip import ZIP


class ExactZIP:
    """A mixture of Beta × Gamma over the number of structural zeros.

    `mean` and `sd` have the keys "gate", "rate" and "expected", the last being (1 − gate) rate.
    """

    def __init__(self, model: ZIP, counts: Counts) -> None:
        model = model.for_counts(counts)
        tally = Tally.of(counts.matrix.data, counts.known_cells)
        structural = np.arange(tally.zeros + 1)
        exposed = counts.known_cells - structural
        yes, no = model.gate_shape + structural, model.open_shape + exposed
        shape, rate = model.rate_shape + tally.total, model.rate_rate + exposed

        ways = gammaln(tally.zeros + 1) - gammaln(structural + 1) - gammaln(tally.zeros - structural + 1)
        gates = betaln(yes, no) - betaln(model.gate_shape, model.open_shape)
        prior = model.rate_shape * np.log(model.rate_rate) - gammaln(model.rate_shape)
        log_weights = ways + gates + prior + gammaln(shape) - shape * np.log(rate) - tally.log_factorials
        self.log_evidence = float(np.logaddexp.reduce(log_weights))

        weights, rates = softmax(log_weights), stats.gamma(shape, scale=1 / rate)
        products = {"gate": [stats.beta(yes, no)], "rate": [rates], "expected": [stats.beta(no, yes), rates]}
        self.mean: dict[str, float] = {}
        self.sd: dict[str, float] = {}
        for name, parts in products.items():
            first, second = (weights @ np.prod([part.moment(n) for part in parts], axis=0) for n in (1, 2))
            self.mean[name], self.sd[name] = float(first), float(np.sqrt(second - first**2))
