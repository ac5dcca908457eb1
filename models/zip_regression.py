"""Zero-inflated Poisson regression (Lambert)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit, logsumexp, softmax, xlogy

from zipfact.counts.cells import read_numbers
from zipfact.counts.columns import Table
from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.models.core.base import Model, RegressionModel
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.design import Term, design_matrix, find_terms
from zipfact.models.core.likelihoods import generate_gated_counts
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import ZeroInflated

PARTS = ("rate", "zero")

_MAX_OFFSET = 100  # the logarithm of 3e43
_CLEARLY_BETTER = 20  # a fall in deviance, in units of the dispersion
_EXAMPLE_ROWS = 300


@dataclass(frozen=True, kw_only=True)
class ZIPRegression(RegressionModel):
    """log rate and logit gate are each linear in a row's covariates. Make the data with `Counts.from_rows`.

    The sites are coefficients of centred and scaled columns; `zipfact.coefficients` gives them in the table's units.

    Attributes:
        rate_on, zero_on: the columns of each part, beside its intercept. Text columns are categories.
        offset: a column added to the log rate, such as the log of the time observed.
        categorical: numeric columns to take as categories.
        intercept_sd, slope_sd: of the Normal priors on the sites. EM ignores them.
        rate_terms, zero_terms: filled in by a fit.
    """

    name: ClassVar[str] = "zip-regression"
    quantities: ClassVar[tuple[str, ...]] = (*Model.quantities, "exposure")

    rate_on: Sequence[str] = ()
    zero_on: Sequence[str] = ()
    offset: str | None = None
    categorical: Sequence[str] = ()
    intercept_sd: float = 10.0
    slope_sd: float = 2.5
    rate_terms: Sequence[Term] = field(default=(), repr=False)
    zero_terms: Sequence[Term] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        self._require_positive("intercept_sd", "slope_sd")
        for name in ("rate_on", "zero_on", "categorical"):
            columns = getattr(self, name)
            object.__setattr__(self, name, (columns,) if isinstance(columns, str) else tuple(map(str, columns)))
        for part in PARTS:
            object.__setattr__(self, f"{part}_terms", tuple(Term(*term) for term in self.terms(part)))
        if unused := set(self.categorical) - set(self.columns):
            raise InputError(f"categorical names {min(unused)!r}, which is not in rate_on or zero_on.")

    def terms(self, part: str) -> Sequence[Term]:
        return self.rate_terms if part == "rate" else self.zero_terms

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.rate_on, *self.zero_on, *([] if self.offset is None else [self.offset])]))

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return {f"{part}_standardised": (f"{part}_term",) for part in PARTS}

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        labels = {f"{part}_term": pd.Index(["intercept", *(term.label for term in self.terms(part))]) for part in PARTS}
        return {**super().axes(counts), **labels}

    def for_counts(self, counts: Counts) -> Self:
        if counts.shape[1] != 1:
            raise InputError("ZIP regression takes one count a row. Make the data with Counts.from_rows.")
        table = Table(counts.user_attributes)
        if (largest := np.abs(self._offsets(table)).max()) > _MAX_OFFSET:
            raise InputError(f"The offset {self.offset!r} reaches {largest:g}. {self._log_scale_advice}")
        rate_terms, zero_terms = (find_terms(table, on, self.categorical) for on in (self.rate_on, self.zero_on))
        return replace(self, rate_terms=rate_terms, zero_terms=zero_terms)

    def doubts(self, counts: Counts) -> list[str]:
        """An offset is suspect if its logarithm explains the counts far better."""
        inputs, values = self.inputs(counts), counts.matrix.toarray()[:, 0]
        rows = (inputs["user_offset"] > 0) & ~counts.unknown.toarray()[:, 0]
        if inputs["user_offset"].min() < 0 or not values[rows].any():
            return []
        design, offset, values = inputs["user_rate_design"][rows], inputs["user_offset"][rows], values[rows]
        given, logged = (_least_deviance(design, one, values) for one in (offset, np.log(offset)))
        if given - logged <= _CLEARLY_BETTER * max(logged / len(values), 1):
            return []
        return [f"The logarithm of the offset {self.offset!r} fits far better than it does. {self._log_scale_advice}"]

    @property
    def _log_scale_advice(self) -> str:
        return f"An offset is on the log scale, so give a column that holds log({self.offset})."

    def _offsets(self, table: Table) -> Floats:
        return np.zeros(len(table.frame)) if self.offset is None else read_numbers(table, table.column(self.offset))

    def example_table(self, rng: np.random.Generator) -> Counts:
        rows = pd.DataFrame(rng.normal(0, 0.3, (_EXAMPLE_ROWS, len(self.columns))), columns=self.columns)
        values = rng.poisson(2 * np.exp(rows.sum(axis=1))).clip(max=5) * (rng.random(len(rows)) < 0.7)
        for column in self.categorical:
            rows[column] = rng.integers(3, size=len(rows))
        name = "count" + "_" * max(map(len, self.columns), default=0)  # longer than any column's
        return Counts.from_rows(rows.assign(**{name: values}), value=name, covariates=self.columns)

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        return _inputs(self, counts)

    def designs(self, table: Table) -> dict[str, NDArray[Any]]:
        designs = {f"user_{part}_design": design_matrix(table, self.terms(part)) for part in PARTS}
        return {"user_offset": self._offsets(table), **designs}

    def declare(self, ppl: Namespace, data: Data) -> None:
        inputs = self.inputs(data.counts)

        def linear(part: str) -> Array:
            sds = np.array([self.intercept_sd] + [self.slope_sd] * len(self.terms(part)))
            return ppl.array(inputs[f"user_{part}_design"]) @ ppl.normal(f"{part}_standardised", 0.0, sds, sds.shape)

        log_rate, logits = linear("rate") + ppl.array(inputs["user_offset"]), linear("zero")
        if data.wants_likelihood:
            exposed_zero = ppl.log_sigmoid(-logits) - ppl.xp.exp(log_rate)
            zeros = ppl.array(data.zeros[:, 0]) @ ppl.xp.logaddexp(ppl.log_sigmoid(logits), exposed_zero)
            rows, values = data.positives
            positives = ppl.take(exposed_zero, rows).sum() + ppl.array(values) @ ppl.take(log_rate, rows)
            ppl.factor("counts", zeros + positives - data.tally.log_factorials)
        else:
            generate_gated_counts(ppl, data, ppl.dist.Bernoulli(logits=logits[:, None]), ppl.xp.exp(log_rate)[:, None])

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """1 − gate."""
        return cells.everywhere(cells.of_users(expit(-sites["user_zero_design"] @ sites["zero_standardised"])))

    def observation(self, sites: Sites, cells: Cells) -> ZeroInflated:
        log_rate = sites["user_rate_design"] @ sites["rate_standardised"] + sites["user_offset"]
        rate = np.exp(np.minimum(log_rate, 700))
        return ZeroInflated(cells.everywhere(cells.of_users(rate)), self.exposure_at(sites, cells))


def _least_deviance(design: Floats, offset: Floats, values: Floats) -> float:
    """Of a Poisson regression. With the intercept at its best it is a matter of shares, which cannot overflow."""
    from scipy.optimize import minimize  # slow to load, and predictions do not need it

    shares = values / values.sum()

    def loss(coefficients: Floats) -> tuple[float, Floats]:
        linear = design @ coefficients + offset
        return logsumexp(linear) - shares @ linear, (softmax(linear) - shares) @ design

    return float(
        2 * values.sum() * (minimize(loss, np.zeros(design.shape[1]), jac=True).fun + xlogy(shares, shares).sum())
    )


# Pyro runs the program at every step.
@lru_cache(maxsize=1)
def _inputs(model: ZIPRegression, counts: Counts) -> dict[str, NDArray[Any]]:
    return model.designs(Table(counts.user_attributes))
