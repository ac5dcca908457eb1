"""The rating of a pair, given that the pair is rated, on the table's own scale.

A model of `Answers` gives its distribution, and a `Hurdle` its mean. Any other model reads an unrated pair as 0, so its
rate says mostly whether a pair is rated. Its latent factors then serve to say which of the known ratings are alike.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse
from scipy.special import softmax

from zipfact.counts.table import Positions
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.outcomes import first_cell
from zipfact.models.core.base import FactorModel
from zipfact.models.core.cells import Cells, Floats
from zipfact.models.core.observations import Answers, Hurdle, answer_at
from zipfact.serving.scoring import posterior_means

_PRIOR_RATINGS = 5.0  # an offset is shrunk as if it had this many more ratings, all average
_TRUST = 0.9  # an interval is centred this share of the way from the table's mean to the prediction, which has errors
_TILTS = np.linspace(-50, 50, 501)  # of the log odds, from one end of the scale to the other
_MAX_ANSWERS = 2_001


class Ratings(NamedTuple):
    mean: Floats  # (n_pairs,)
    quantiles: list[Floats]  # each of shape (n_pairs,), and an answer of the scale
    chances: dict[float, Floats]  # by answer, if the model itself gives them


def predicted_ratings(fit: Fit, rows: Positions, columns: Positions) -> tuple[Floats, Floats]:
    """For each pair the median answer, which suits the absolute error, and the mean, which suits the squared."""
    mean, (median,), _ = ratings_at(fit, rows, columns, [0.5])
    return median, mean


def has_ratings(fit: Fit) -> bool:
    is_rated = fit.counts.kind == "ratings" and fit.counts.nonzeros > 0
    return (is_rated and fit.on_scale) or isinstance(first_cell(fit), Answers)


def ratings_at(fit: Fit, rows: Positions, columns: Positions, quantiles: Sequence[float]) -> Ratings:
    model, observation = fit.model, first_cell(fit)
    if isinstance(observation, Answers):
        scale = observation.scale
        chances = posterior_means(fit, lambda *at: model.observation(*at).chances(), rows, columns)  # type: ignore[attr-defined]
        answers = [answer_at(scale, chances, quantile) for quantile in quantiles]
        return Ratings(chances @ scale, answers, dict(zip(scale.tolist(), chances.T, strict=True)))
    if fit not in _LEARNT:
        _LEARNT[fit] = _Scale.of(fit.counts.matrix.data), None if isinstance(observation, Hurdle) else _offsets(fit)
    table, offsets = _LEARNT[fit]
    if offsets is None:
        mean = posterior_means(fit, model.value_at, rows, columns)
    else:
        mean = table.mean + np.sum([part.at(rows, columns) for part in offsets], axis=0)
    mean = np.clip(mean, table.answers[0], table.answers[-1], dtype=float)
    return Ratings(mean, table.quantiles(mean, quantiles), {})


class _Scale(NamedTuple):
    """The table's ratings, and their distribution under each tilt, p(z) ∝ frequency(z) exp(tilt z).

    Of all the distributions on the scale that have some mean, the tilted one is the nearest to the table's own.
    """

    mean: float
    answers: Floats  # ascending
    chances: Floats  # (n_tilts, n_answers)

    @classmethod
    def of(cls, ratings: Floats) -> "_Scale":
        evenly = np.quantile(ratings, np.linspace(0, 1, _MAX_ANSWERS), method="inverted_cdf")
        answers, frequencies = np.unique(evenly, return_counts=True)
        logits = np.log(frequencies) + np.outer(_TILTS, answers / (np.ptp(answers) or 1))
        return cls(float(ratings.mean()), answers, softmax(logits, axis=1))

    def quantiles(self, means: Floats, quantiles: Sequence[float]) -> list[Floats]:
        tilts = np.searchsorted(self.chances[:-1] @ self.answers, self.mean + _TRUST * (means - self.mean))
        return [answer_at(self.answers, self.chances, quantile)[tilts] for quantile in quantiles]


class _Offsets(NamedTuple):
    """Σ_k φ_uik (a_uk + b_ik), where φ_uik ∝ θ_uk β_ik is the share of factor k in the pair."""

    factors: tuple[Floats, Floats]  # θ and β, shapes (n_users, K) and (n_items, K)
    weighted: tuple[Floats, Floats]  # θ ∘ a and β ∘ b

    @classmethod
    def of(cls, residuals: sparse.coo_array, users: Floats, items: Floats) -> "_Offsets":
        """An offset is the mean residual of an item's or a user's ratings, each weighted by φ. The items go first."""
        inverse = 1 / _dots(users, items, *residuals.coords)

        def weighted(own: Floats, other: Floats, values: Floats, cells: tuple[Positions, ...]) -> Floats:
            shape = len(own), len(other)
            sums, weights = (own * (sparse.coo_array((x * inverse, cells), shape) @ other) for x in (values, 1))
            offsets: Floats = sums / (weights + _PRIOR_RATINGS)
            return own * offsets

        of_items = weighted(items, users, residuals.data, residuals.coords[::-1])
        left = residuals.data - inverse * _dots(users, of_items, *residuals.coords)
        return cls((users, items), (weighted(users, items, left, residuals.coords), of_items))

    def at(self, rows: Positions, columns: Positions) -> Floats:
        (users, items), (of_users, of_items) = self
        sums = _dots(of_users, items, rows, columns) + _dots(users, of_items, rows, columns)
        return sums / _dots(users, items, rows, columns)


def _offsets(fit: Fit) -> list[_Offsets]:
    """First for each user and item as a whole, and then within each latent factor."""
    stages = [[np.ones((size, 1)) for size in fit.counts.shape]]
    if isinstance(fit.model, FactorModel):
        sites = next(fit.posterior.for_means())
        stages.append([np.abs(sites[site], dtype=float) + 1e-100 for site in ("user_taste", "item_taste")])
    residuals, found = fit.counts.matrix.tocoo(copy=True), []
    residuals.data -= residuals.data.mean()
    for users, items in stages:
        found.append(_Offsets.of(residuals, users, items))
        residuals.data -= found[-1].at(*residuals.coords)
    return found


def _dots(users: Floats, items: Floats, rows: Positions, columns: Positions) -> Floats:
    return Cells(rows, columns).in_chunks(lambda cells: cells.dot(users, items))


# Learning them takes a pass over the table, and a server predicts many times.
_LEARNT: WeakKeyDictionary[Fit, tuple[_Scale, list[_Offsets] | None]] = WeakKeyDictionary()
