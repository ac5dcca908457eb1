"""How large a count is, given that its pair is present: a user's effect times an item's, times a residual."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.models.core.cells import Cells, Floats

_PRIOR_PAIRS = (1.0, 5.0)  # a user's and an item's effect shrink as if they had so many more pairs, all average
_MAX_RESIDUALS = 2_001


class Sizes(NamedTuple):
    of_users: Floats
    of_items: Floats
    residuals: Floats  # evenly spaced quantiles
    least: float
    is_whole: bool

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> "Sizes":
        """Each residual comes from effects that leave its own pair out, so it is as wide as a new pair's."""
        pairs = matrix.tocoo()
        logs = np.log(np.maximum(pairs.data, 1e-9)) if pairs.nnz else np.zeros(1)
        left, effects = logs - logs.mean(), []
        for places, size, prior in zip(pairs.coords, matrix.shape, _PRIOR_PAIRS, strict=True):
            sums, number = np.bincount(places, left[: pairs.nnz], size), np.bincount(places, minlength=size) + prior
            effects.append(np.exp(sums / number))
            left = left - (sums[places] - left) / (number[places] - 1) if pairs.nnz else left
        shares = (np.arange(_MAX_RESIDUALS) + 0.5) / _MAX_RESIDUALS
        residuals = np.exp(logs.mean() + np.quantile(left, shares))
        return cls(effects[0], effects[1], residuals, float(np.exp(logs.min())), not (pairs.data % 1).any())

    def at(self, cells: Cells) -> "SizesAt":
        return SizesAt(self, cells.of_users(self.of_users) * cells.of_items(self.of_items))


class SizesAt(NamedTuple):
    """The distribution of the size in some cells, as `Positives`."""

    sizes: Sizes
    effects: Floats

    @property
    def positive_mean(self) -> Floats:
        mean: Floats = np.maximum(self.effects * self.sizes.residuals.mean(), self.sizes.least)
        return mean

    def quantile(self, shares: Floats | float) -> Floats:
        places = np.clip(np.multiply(shares, _MAX_RESIDUALS), 0, _MAX_RESIDUALS - 1).astype(int)
        sizes: Floats = np.maximum(self.effects * self.sizes.residuals[places], self.sizes.least)
        return sizes.round() if self.sizes.is_whole else sizes

    def draw_positive(self, rng: np.random.Generator) -> Floats:
        return self.quantile(rng.random(self.effects.shape))

    def log_positive(self, values: Floats) -> Floats:
        """Of the unit about each value. Beyond the residuals it is that of half of one of them."""
        shares = np.linspace(0, 1, _MAX_RESIDUALS)
        low, high = (np.interp((values + half) / self.effects, self.sizes.residuals, shares) for half in (-0.5, 0.5))
        logs: Floats = np.log(np.maximum(high - low * (values > self.sizes.least), 0.5 / _MAX_RESIDUALS))
        return logs
