"""The log-likelihood of a count regression, with its exact gradient and information.

A point is one vector: the coefficients of the rate, those of the zero model, the log dispersion, and the sd of the
random intercept. The last has either sign, so that 0 is no boundary.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import digamma, gammaln, logsumexp, polygamma

from zipfact.counts.table import Counts
from zipfact.models.core.cells import Floats, Sites
from zipfact.models.zip_regression import ZIPRegression

RATE, ZERO, DISPERSION = "rate", "zero", "dispersion"

# A row that is zero may have any rate at all. Capped here, its square is still finite.
_MAX_LOG = 300
_CHUNK_ROWS = 16_384  # whose intermediate arrays stay in the cache
# Of the adaptive Gauss-Hermite rule for a group's intercept. Among many counts its posterior is nearly Normal.
_NODES, _FEW_NODES, _MANY_COUNTS = 21, 5, 100
_MODE_STEPS = 100


class RowTerms(NamedTuple):
    """Each row's log probability, and its derivatives in its log rate, its zero predictor and the log dispersion."""

    value: Floats
    first: dict[str, Any]
    second: dict[tuple[str, str], Any]


class Evaluation(NamedTuple):
    log_likelihood: float
    gradient: Floats
    information: Floats  # observed: minus the Hessian


class Groups(NamedTuple):
    """The posterior of each group's score, which is its intercept in sds, given a point."""

    mean: Floats
    sd: Floats
    slopes: Floats  # of the mean in the point's entries, shape (n_groups, n_parameters)
    log_likelihoods: Floats


@dataclass(frozen=True)
class Rows:
    """The rows that have weight. Designs have the shape (n_rows, n_terms)."""

    model: ZIPRegression
    values: Floats
    weights: Floats
    designs: dict[str, Floats]  # by part, as are the offsets
    offsets: dict[str, Floats]
    groups: NDArray[Any] | None
    n_groups: int

    @classmethod
    def of(cls, model: ZIPRegression, counts: Counts) -> "Rows":
        inputs, weights = model.inputs(counts), model.row_weights(counts)
        designs, offsets = ({p: inputs[f"user_{p}_{what}"] for p in model.parts} for what in ("design", "offset"))
        groups, n_groups = inputs.get("user_group"), len(model.axes(counts).get("group", ()))
        rows = cls(model, counts.matrix.toarray()[:, 0], weights, designs, offsets, groups, n_groups)
        return rows if weights.all() else rows.take(weights > 0)

    def take(self, rows: Any) -> Self:
        designs, offsets = ({part: one[rows] for part, one in both.items()} for both in (self.designs, self.offsets))
        groups = None if self.groups is None else self.groups[rows]
        return replace(
            self, values=self.values[rows], weights=self.weights[rows], designs=designs, offsets=offsets, groups=groups
        )

    @cached_property
    def places(self) -> dict[str, slice]:
        """Of each block within a point."""
        sizes = {part: design.shape[1] for part, design in self.designs.items()}
        sizes |= {DISPERSION: 1} if self.model.family == "negbin" else {}
        sizes |= {} if self.groups is None else {"group": 1}
        ends = np.cumsum(list(sizes.values())).tolist()
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    @property
    def size(self) -> int:
        return int(max(place.stop for place in self.places.values()))

    def point(self, sites: Sites) -> Floats:
        blocks = [sites[f"{part}_standardised"] for part in self.designs]
        blocks += [np.log(sites["dispersion"])] if DISPERSION in self.places else []
        return np.hstack([*blocks, *([sites["group_sd"]] if "group" in self.places else [])]).astype(float)

    def sites(self, point: Floats) -> dict[str, Floats]:
        """All but the groups' scores. The point may have leading axes."""
        sites = {f"{part}_standardised": point[..., self.places[part]] for part in self.designs}
        if DISPERSION in self.places:
            sites["dispersion"] = np.exp(point[..., self.places[DISPERSION].start])
        return sites | ({"group_sd": np.abs(point[..., -1])} if "group" in self.places else {})

    def evaluate(self, point: Floats) -> Evaluation:
        if self.groups is not None:
            return self._integrated(point)[0]
        parts = [self._summed(point, chunk, chunk.terms(point), chunk.weights) for chunk in self._chunks]
        return self._with_constants(point, Evaluation(*(np.sum(part, axis=0) for part in zip(*parts, strict=True))))

    def groups_given(self, point: Floats) -> Groups:
        return self._integrated(point)[1]

    def pointwise(self, point: Floats) -> Floats:
        """The log probability of each row, if they have no groups."""
        return np.asarray(self.terms(point).value + self._constants(point)[0][self._distinct[1]])

    @cached_property
    def _chunks(self) -> list[Self]:
        return [self.take(slice(first, first + _CHUNK_ROWS)) for first in range(0, len(self.values), _CHUNK_ROWS)]

    @cached_property
    def _distinct(self) -> tuple[Floats, NDArray[Any], NDArray[Any]]:
        """The distinct values, each row's place among them, and their weights."""
        codes, values = pd.factorize(self.values)
        return values, codes, np.bincount(codes, self.weights)

    def _constants(self, point: Floats) -> Floats:
        """What depends on a distinct value and the dispersion alone, with its two derivatives. Shape (3, n_values)."""
        values = self._distinct[0]
        terms: Floats = np.zeros((3, len(values)))
        if DISPERSION in self.places:
            terms = _log_rising(values, np.exp(point[self.places[DISPERSION].start]))
        terms[0] -= gammaln(values + 1)
        return terms

    def _with_constants(self, point: Floats, found: Evaluation) -> Evaluation:
        value, first, second = self._constants(point) @ self._distinct[2]
        if (place := self.places.get(DISPERSION)) is not None:
            found.gradient[place] += first
            found.information[place, place] -= second
        return found._replace(log_likelihood=float(found.log_likelihood + value))

    def terms(self, point: Floats, shift: Floats | float = 0.0) -> RowTerms:
        """Less `_constants`. `shift` is added to the log rates."""
        linear = {part: self.designs[part] @ point[self.places[part]] + self.offsets[part] for part in self.designs}
        log_rate = np.clip(linear[RATE] + shift, -_MAX_LOG, _MAX_LOG)
        dispersion = np.exp(point[self.places[DISPERSION].start]) if DISPERSION in self.places else None
        count, at_zero = _count_terms(self.values, log_rate, dispersion)
        if ZERO not in linear:
            return count
        zero = np.clip(linear[ZERO], -_MAX_LOG, _MAX_LOG)
        if self.model.zero_model == "inflated":
            return _inflated(self.values == 0, count, zero)
        return _hurdled(self.values == 0, count, at_zero, zero, self.model.link)

    def _columns(self, rows: "Rows", scores: Floats | None) -> dict[str, tuple[str, Floats]]:
        """By block: the argument of a row's terms that it moves, and by how much in each row."""
        columns = {part: (part, design) for part, design in rows.designs.items()}
        columns |= {DISPERSION: (DISPERSION, np.ones((len(rows.values), 1)))} if DISPERSION in self.places else {}
        return columns if scores is None else columns | {"group": (RATE, scores[:, None])}

    def _summed(
        self, point: Floats, rows: "Rows", terms: RowTerms, weights: Floats, scores: Floats | None = None
    ) -> Evaluation:
        gradient, information = np.zeros(len(point)), np.zeros((len(point), len(point)))
        columns, places = self._columns(rows, scores), self.places
        for block, (argument, design) in columns.items():
            gradient[places[block]] = (weights * terms.first[argument]) @ design
        for (one, (mine, left)), (other, (theirs, right)) in combinations_with_replacement(columns.items(), 2):
            if (second := terms.second.get((mine, theirs), terms.second.get((theirs, mine)))) is not None:
                information[places[one], places[other]] = part = -left.T @ ((weights * second)[:, None] * right)
                information[places[other], places[one]] = part.T
        return Evaluation(float(weights @ terms.value), gradient, information)

    @cached_property
    def _by_group(self) -> sparse.csr_array:
        """Weighted sums over each group's rows. Shape (n_groups, n_rows)."""
        return sparse.csr_array(
            (self.weights, (self.groups, np.arange(len(self.values)))), (self.n_groups, len(self.values))
        )

    def _modes(self, point: Floats) -> tuple[Floats, Floats]:
        """Of the groups' scores, with the sds of the Normals that have the same curvature there."""
        sd, scores, precision = point[-1], np.zeros(self.n_groups), np.ones(self.n_groups)
        for _ in range(_MODE_STEPS):
            terms = self.terms(point, sd * scores[self.groups])
            precision = 1 + sd**2 * np.maximum(-self._by_group @ terms.second[RATE, RATE], 0)
            change = (sd * (self._by_group @ terms.first[RATE]) - scores) / precision
            scores += change / np.maximum(1, np.abs(change * sd))
            if not np.abs(change).max() > 1e-8:
                break
        return scores, precision**-0.5

    def _integrated(self, point: Floats) -> tuple[Evaluation, Groups]:
        """The derivatives are by Louis's identity: the mean of those given the scores, less their variance."""
        n_nodes = _FEW_NODES if (self._by_group @ (self.values > 0)).min() >= _MANY_COUNTS else _NODES
        (modes, widths), (nodes, shares) = self._modes(point), np.polynomial.hermite_e.hermegauss(n_nodes)
        scores, by_group = modes + widths * nodes[:, None], self._by_group  # (n_nodes, n_groups)
        logs = np.log(shares / shares.sum())[:, None] + (nodes[:, None] ** 2 - scores**2) / 2 + np.log(widths)
        logs += [by_group @ self.terms(point, point[-1] * one[self.groups]).value for one in scores]
        totals = logsumexp(logs, axis=0)
        chances, information = np.exp(logs - totals), np.zeros((len(point), len(point)))
        mean = (chances * scores).sum(axis=0)
        gradients, slopes = np.zeros((2, self.n_groups, len(point)))
        for one, chance in zip(scores, chances, strict=True):
            terms, of_rows = self.terms(point, point[-1] * one[self.groups]), one[self.groups]
            information += self._summed(point, self, terms, self.weights * chance[self.groups], of_rows).information
            columns = self._columns(self, of_rows).values()
            own = np.hstack([by_group @ (terms.first[argument][:, None] * design) for argument, design in columns])
            own[chance == 0] = 0
            gradients += chance[:, None] * own
            slopes += (chance * (one - mean))[:, None] * own
            information -= own.T @ (chance[:, None] * own)
        found = Evaluation(totals.sum(), gradients.sum(axis=0), information + gradients.T @ gradients)
        sds = np.sqrt((chances * (scores - mean) ** 2).sum(axis=0))
        each = totals + by_group @ self._constants(point)[0][self._distinct[1]]
        return self._with_constants(point, found), Groups(mean, sds, slopes, each)


def _log_rising(values: Floats, dispersion: float) -> Floats:
    """Σ log(1 + j α) over j below each value, and its derivatives in log α. Near Poisson it takes a series."""
    shape, pairs = 1 / dispersion, values * (values - 1) / 2
    first = values - shape * (digamma(values + shape) - digamma(shape))
    second = values - first + shape**2 * (polygamma(1, values + shape) - polygamma(1, shape))
    exact = [gammaln(values + shape) - gammaln(shape) + values * np.log(dispersion), first, second]
    powers = [dispersion * pairs, -(dispersion**2) * pairs * (2 * values - 1) / 6, dispersion**3 * pairs**2 / 3]
    series = np.array([[1, 1, 1], [1, 2, 3], [1, 4, 9]]) @ powers
    return np.where((values + 1) * dispersion < 1e-3, series, exact)


def _count_terms(values: Floats, log_rate: Floats, dispersion: float | None) -> tuple[RowTerms, RowTerms]:
    """Of the values, and of a zero."""
    rate = np.exp(log_rate)
    if dispersion is None:
        zero = RowTerms(-rate, {RATE: -rate}, {(RATE, RATE): -rate})
        return RowTerms(values * log_rate - rate, {RATE: values - rate}, zero.second), zero
    odds = dispersion * rate
    log_stop, stop = -np.log1p(odds), 1 / (1 + odds)
    damped, repeat = rate * stop, odds * stop
    by_dispersion, bend, own_bend = -log_stop / dispersion - damped, damped * repeat, values * repeat * stop
    zero = RowTerms(
        log_stop / dispersion,
        {RATE: -damped, DISPERSION: by_dispersion},
        {(RATE, RATE): -damped * stop, (RATE, DISPERSION): bend, (DISPERSION, DISPERSION): bend - by_dispersion},
    )
    first = {RATE: values * stop - damped, DISPERSION: by_dispersion - values * repeat}
    second = {pair: one - own_bend for pair, one in zero.second.items()}
    return RowTerms(zero.value + values * (log_rate + log_stop), first, second), zero


def _softplus(values: Floats) -> tuple[Floats, Floats, Floats]:
    """log(1 + e^x), its derivative, and 1 less that, each without cancellation."""
    small = np.exp(-np.abs(values))
    large = 1 / (1 + small)
    lesser, is_positive = small * large, values > 0
    softplus = np.maximum(values, 0) + np.log1p(small)
    return softplus, np.where(is_positive, large, lesser), np.where(is_positive, lesser, large)


def _inflated(is_zero: NDArray[Any], count: RowTerms, logits: Floats) -> RowTerms:
    normaliser, gate, open_ = _softplus(logits)
    gain, structural, drawn = _softplus(np.where(is_zero, logits - count.value, -np.inf))  # τ and 1 − τ
    doubt = structural * drawn
    first = {name: drawn * one for name, one in count.first.items()}
    second = {(a, b): drawn * one + doubt * count.first[a] * count.first[b] for (a, b), one in count.second.items()}
    second |= {(name, ZERO): -doubt * one for name, one in count.first.items()}
    # Where the gate explains a zero best, the count's term may be huge, and must not be added and taken away.
    value = np.where(structural > 0.5, logits - np.log(np.maximum(structural, 0.5)), count.value + gain) - normaliser
    return RowTerms(value, first | {ZERO: structural - gate}, second | {(ZERO, ZERO): doubt - gate * open_})


def _hurdled(is_zero: NDArray[Any], count: RowTerms, zero: RowTerms, linear: Floats, link: str) -> RowTerms:
    def positive(terms: RowTerms) -> RowTerms:
        """Of log(1 − P(0)), from those of log P(0)."""
        chance = -np.expm1(terms.value)
        odds = np.exp(terms.value) / chance
        first = {name: -odds * one for name, one in terms.first.items()}
        second = {(a, b): first[a] * terms.first[b] / chance - odds * one for (a, b), one in terms.second.items()}
        return RowTerms(np.log(chance), first, second)

    if link == "logit":
        normaliser, cleared, stopped = _softplus(linear)
        absent = RowTerms(-normaliser, {ZERO: -cleared}, {(ZERO, ZERO): -cleared * stopped})
    else:
        absent = RowTerms(exponent := -np.exp(linear), {ZERO: exponent}, {(ZERO, ZERO): exponent})
    present, truncation = positive(absent), positive(zero)

    def joined(counted: Any, truncated: Any, if_absent: Any, if_present: Any) -> Any:
        sizes = {key: np.where(is_zero, 0, one - truncated[key]) for key, one in counted.items()}
        return sizes | {key: np.where(is_zero, one, if_present[key]) for key, one in if_absent.items()}

    value = np.where(is_zero, absent.value, present.value + count.value - truncation.value)
    return RowTerms(value, *map(joined, count[1:], truncation[1:], absent[1:], present[1:]))
