"""New users of BPF and HPF, each by one call of a compiled loop. It finds what the models' own updates would."""

from concurrent.futures import Executor

import numpy as np

from zipfact.counts.table import Counts, Positions
from zipfact.inference.cold_start.frozen import HUGE_VALUE, TOLERANCE
from zipfact.inference.fit import Fit
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.single_rows import settle
from zipfact.inference.limits import require_finite
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.posterior.kinds import Factorised
from zipfact.inference.protocol import Updates
from zipfact.models import BPF, HPF
from zipfact.models.core.cells import Floats


class PoissonUsers:
    def __init__(self, model: BPF | HPF, factors: dict[str, Gamma]) -> None:
        self._dtype = dtype = np.dtype(Updates.precision(model))
        kernels = CompiledKernels(dtype)
        self._items = factors["item_taste"].prepared(kernels)
        self._totals = kernels.column_totals(self._items.mean)
        self._reach, self.item_taste = kernels.cast(self._totals), self._items.mean
        if isinstance(model, HPF):
            pooled_shape = model.user_rate_shape + model.factors * model.user_shape
            prior, rate = (pooled_shape, model.user_rate_shape / model.user_rate_mean), factors["user_rate"]
            typical_rate = np.divide(*(part.mean(dtype=float) for part in rate.parameters.values()))
        else:
            assert model.user_rate
            prior, typical_rate = (0, model.user_rate), model.user_rate
        self._prior = np.array([model.user_shape, *prior], dtype)
        shapes = factors["user_taste"].parameters["shape"].mean(axis=0, dtype=float)
        self._start = np.append(shapes, typical_rate).astype(dtype)

    @classmethod
    def of(cls, fit: Fit) -> "PoissonUsers | None":
        """None for any other form of posterior than Gammas."""
        model, posterior = fit.model, fit.posterior
        if not (isinstance(model, BPF | HPF) and isinstance(posterior, Factorised)):
            return None
        factors = {site: factor for site, factor in posterior.factors.items() if type(factor) is Gamma}
        return cls(model, factors) if len(factors) == len(posterior.factors) else None

    def taste(self, columns: Positions, values: Floats) -> Floats:
        """E[θ] of one user, shape (1, K)."""
        found = self._settled(columns, values, self._reach)
        require_finite(float(found.sum()), HUGE_VALUE)
        taste: Floats = found[None, :-1] / (found[-1] + self._reach)
        return taste

    def posterior(self, counts: Counts, pool: Executor | None) -> Factorised:
        """The sites of all the users of `counts`."""
        kernels, pairs = CompiledKernels(self._dtype, pool), Pairs.of(counts.matrix, self._dtype, counts.unknown)
        found = np.empty((pairs.n_rows, len(self._start)), self._dtype)
        reach = np.broadcast_to(kernels.sum_known(pairs, self._items.mean, self._totals), found[:, 1:].shape)

        def fill(first: int, last: int) -> None:
            for row in range(first, last):
                own = slice(pairs.starts[row], pairs.starts[row + 1])
                found[row] = self._settled(pairs.columns[own], pairs.values[own], reach[row].copy())

        kernels.each(fill, pairs.blocks)
        require_finite(found, HUGE_VALUE)
        taste, (_, shape, rate) = Gamma(found[:, :-1], found[:, -1:] + reach), self._prior
        return Factorised(
            {"user_taste": taste} | ({"user_rate": Gamma(shape, rate + taste.mean.sum(1))} if shape else {})
        )

    def _settled(self, columns: Positions, values: Floats, reach: Floats) -> Floats:
        pairs = columns.astype(np.uint32), np.asarray(values, float)
        found: Floats = settle(*pairs, self._items.geometric_mean, reach, self._prior, self._start, TOLERANCE)
        return found
