"""Regression of counts: Poisson or negative binomial, with zero inflation (Lambert), a hurdle (Mullahy) or neither."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.cells import read_amounts
from zipfact.counts.columns import Table, plain
from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_choice
from zipfact.models.core.base import Model, RegressionModel
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.data import Data
from zipfact.models.core.designs import INTERCEPT, Design, Term, coded, filled, unscaling
from zipfact.models.core.formulas import Parsed, Part, has_dot, parse, part_of, with_dot_as
from zipfact.models.core.likelihoods import generate_gated_counts
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.observations import NegativeBinomial, Poisson, ZeroInflated, ZeroModified
from zipfact.models.core.special import expit, gammaln, logsumexp, softmax, xlogy

NEW_GROUP = "new_group_score"  # beside the sites: the score of any group that the fit has not seen, by default 0

_MAX_OFFSET = 100  # the logarithm of 3e43
_CLEARLY_BETTER = 20  # a fall in deviance, in units of the dispersion
_OFFSET_ROWS = 20_000  # that an offset is doubted on
_EXAMPLE_ROWS = 300
# Pyro runs the program at every step, and a comparison of fits asks for the same designs again.
_BUILT: WeakKeyDictionary[Counts, dict[object, Any]] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class ZIPRegression(RegressionModel):
    """The log rate of a row's count, and the chance of a zero, are each linear in its covariates.

    Fit it to a table with one count a row, and read `zipfact.coefficients` or `zipfact.summarise_regression`.

    Attributes:
        formula: such as "art ~ fem * mar + log(phd) + offset(log(years)) + (1 | school) | ment". The part after the
            bar is the zero model.
        family: "poisson", or "negbin", whose variance is rate + dispersion × rate².
        zeros: "inflated" models the log odds of a structural zero; "hurdle" those of a count above zero, whose size
            is then a truncated count. By default "inflated", or "none" for a formula with no zero model.
        link: for a hurdle, "logit" as in R's pscl, or "cloglog" as in statsmodels.
        weights: a column with the number of observations that each row stands for.
        rate_on, zero_on: in place of a formula, the columns of each part beside its intercept.
        offset: a column added to the log rate, such as the log of the time observed.
        categorical: numeric columns to take as categories, as text is.
        intercept_sd, slope_sd: of the Normal priors on the coefficients of centred and scaled columns.
        dispersion_mean, group_sd_mean: of their exponential priors. EM ignores all priors.
        rate_terms, zero_terms, references: filled in by a fit. The last has the first level of each pandas Categorical.
    """

    name: ClassVar[str] = "zip-regression"
    quantities: ClassVar[tuple[str, ...]] = (*Model.quantities, "exposure")

    formula: str | None = None
    family: Literal["poisson", "negbin"] = "poisson"
    zeros: Literal["inflated", "hurdle", "none"] | None = None
    link: Literal["logit", "cloglog"] = "logit"
    weights: str | None = None
    rate_on: Sequence[str] = ()
    zero_on: Sequence[str] = ()
    offset: str | None = None
    categorical: Sequence[str] = ()
    intercept_sd: float = 10.0
    slope_sd: float = 2.5
    dispersion_mean: float = 5.0
    group_sd_mean: float = 2.0
    rate_terms: Sequence[Term] = field(default=(), repr=False)
    zero_terms: Sequence[Term] = field(default=(), repr=False)
    references: Sequence[tuple[str, str]] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        self._require_positive("intercept_sd", "slope_sd", "dispersion_mean", "group_sd_mean")
        require_choice("family", self.family, ("poisson", "negbin"))
        require_choice("link", self.link, ("logit", "cloglog"))
        if self.zeros is not None:
            require_choice("zeros", self.zeros, ("inflated", "hurdle", "none"))
        for name in ("rate_on", "zero_on", "categorical"):
            columns = getattr(self, name)
            object.__setattr__(self, name, (columns,) if isinstance(columns, str) else tuple(map(str, columns)))
        for name in ("rate_terms", "zero_terms"):
            object.__setattr__(self, name, Term.listed(getattr(self, name)))
        object.__setattr__(self, "references", tuple(dict(self.references).items()))
        if not isinstance(self.formula, str | None):
            raise InputError(f'formula must be text, such as "count ~ a * b | c", not {self.formula!r}.')
        if self.formula is not None and (self.rate_on or self.zero_on):
            raise InputError("A formula names the covariates, so leave out --rate-on and --zero-on.")
        if self.zero_model == "none" and (self.zero_on or (self.formula is not None and parse(self.formula).zero)):
            raise InputError("With zeros none there is no zero model. Leave out its covariates, or choose other zeros.")
        if self.link != "logit" and self.zero_model != "hurdle":
            raise InputError(f"The link {self.link} is for a hurdle. Add --zeros hurdle, or leave it out.")
        if not has_dot(self.formula or "") and (unused := set(self.categorical) - set(self.columns)):
            raise InputError(f"categorical names {min(unused)!r}, which is not among the covariates.")

    @property
    def zero_model(self) -> str:
        return self.zeros or ("none" if self.formula is not None and not parse(self.formula).zero else "inflated")

    @property
    def group(self) -> str | None:
        """The column that has a random intercept."""
        return None if self.formula is None else parse(self.formula).group

    @property
    def parts(self) -> tuple[str, ...]:
        return ("rate",) if self.zero_model == "none" else ("rate", "zero")

    def _part(self, name: str) -> Part:
        if self.formula is None:
            return part_of(self.rate_on, self.offset) if name == "rate" else part_of(self.zero_on)
        parsed: Parsed = parse(self.formula)
        if name == "zero":  # with no covariates of its own it has the rate's, as in pscl
            return parsed.zero or parsed.rate._replace(offsets=())
        more = part_of((), self.offset)
        columns = tuple(dict.fromkeys(parsed.rate.columns + more.columns))
        return parsed.rate._replace(offsets=parsed.rate.offsets + more.offsets, columns=columns)

    def terms(self, part: str) -> Sequence[Term]:
        return (self.rate_terms if part == "rate" else self.zero_terms) or (Term(INTERCEPT, 0.0, 1.0),)

    @property
    def columns(self) -> list[str]:
        if self.formula is None:  # which needs no parser
            named = [*self.rate_on, *self.zero_on, self.offset, self.weights]
        else:
            named = [*(name for part in self.parts for name in self._part(part).columns), self.group, self.weights]
        return list(dict.fromkeys(name for name in named if name is not None))

    @property
    def if_overdispersed(self) -> str:
        if self.family == "negbin":
            return "Try more covariates, or another --zeros."
        return "Its standard errors are too small. Use a negative binomial: --family negbin."

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        sites: dict[str, tuple[str, ...]] = {f"{part}_standardised": (f"{part}_term",) for part in self.parts}
        sites |= {"dispersion": ()} if self.family == "negbin" else {}
        return sites | ({} if self.group is None else {"group_sd": (), "group_score": ("group",)})

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        labels = {f"{part}_term": pd.Index([term.label for term in self.terms(part)]) for part in self.parts}
        return {**super().axes(counts), **labels, **({} if self.group is None else {"group": self._groups(counts)[1]})}

    def reported(self, sites: Sites) -> dict[str, tuple[tuple[str, ...], Floats]]:
        found = {
            part: ((f"{part}_term",), sites[f"{part}_standardised"] @ unscaling(self.terms(part)).T)
            for part in self.parts
        }
        numbers = {site: (axes, sites[site]) for site, axes in self.sites.items() if not axes}
        if self.group is not None:
            numbers["group_effect"] = ("group",), np.expand_dims(sites["group_sd"], -1) * sites["group_score"]
        return {**found, **numbers}

    def read(self, table: Any, value: str | None = None) -> Counts:
        if isinstance(table, Counts):
            return table
        if (value := value or (self.formula and parse(self.formula).response)) is None:
            raise InputError("Name the column of counts: in a formula, with --value, or through Counts.from_rows.")
        counts = Counts.from_rows(table, value=value, covariates=None if has_dot(self.formula or "") else self.columns)
        for name, cells in table.items() if isinstance(table, pd.DataFrame) else ():
            if isinstance(cells.dtype, pd.CategoricalDtype) and str(name) in counts.user_attributes:
                counts.user_attributes[str(name)] = (
                    cells.cat.remove_unused_categories().cat.rename_categories(str).array
                )
        return counts

    def for_counts(self, counts: Counts) -> Self:
        if counts.shape[1] != 1:
            raise InputError("A regression takes one count a row. Give it the table, or use Counts.from_rows.")
        ordered = counts.user_attributes.select_dtypes("category").items()
        first = {name: level for name, cells in ordered for level in cells.cat.categories[:1]}
        model = replace(self, references=tuple((dict(self.references) | first).items()))
        if self.formula is not None:
            response, taken = parse(self.formula).response, counts.columns.get("value")
            if taken is not None and plain(taken) != plain(response):
                raise InputError(f"The formula explains {response!r}, but the counts are those of {taken!r}.")
            apart = {*map(plain, filter(None, (self.group, self.weights, self.offset)))}
            others = [name for name in counts.user_attributes if plain(name) not in apart]
            model = replace(model, formula=with_dot_as(others, self.formula))
        designs = {part: model._design(counts, part) for part in model.parts}
        if (largest := np.abs(designs["rate"].offset).max()) > _MAX_OFFSET:
            raise InputError(f"The offset {model._offset_name!r} reaches {largest:g}. {model._log_scale_advice}")
        if self.group is not None and len(self._groups(counts)[1]) < 2:
            raise InputError(f"Column {self.group!r} has one group, and a random intercept needs several.")
        return replace(model, rate_terms=designs["rate"].terms, zero_terms=getattr(designs.get("zero"), "terms", ()))

    def doubts(self, counts: Counts) -> list[str]:
        """An offset is suspect if its logarithm explains the counts far better."""
        design, values = self._design(counts, "rate"), counts.matrix.toarray()[:, 0]
        rows = np.flatnonzero((design.offset > 0) & ~counts.unknown.toarray()[:, 0])
        rows = rows[:: 1 + len(rows) // _OFFSET_ROWS]
        if design.offset.min() < 0 or not values[rows].any():
            return []
        matrix, offset, values = design.matrix[rows], design.offset[rows], values[rows]
        given, logged = (_least_deviance(matrix, one, values) for one in (offset, np.log(offset)))
        if given - logged <= _CLEARLY_BETTER * max(logged / len(values), 1):
            return []
        return [
            f"The logarithm of the offset {self._offset_name!r} fits far better than it does. {self._log_scale_advice}"
        ]

    @property
    def _offset_name(self) -> str:
        names = (str(term) for term in self._part("rate").offsets)
        return " + ".join(name[len("offset(") : -1] if name.startswith("offset(") else name for name in names)

    @property
    def _log_scale_advice(self) -> str:
        return f"An offset is on the log scale, so give log({self._offset_name})."

    def example_table(self, rng: np.random.Generator) -> Counts:
        if self.group is not None:
            raise InputError("em integrates a random intercept out, so it cannot be checked. Compare it with NUTS.")
        rows = pd.DataFrame(rng.uniform(0.5, 1.5, (_EXAMPLE_ROWS, len(self.columns))), columns=self.columns)
        spread = rng.gamma(2, 1 / 2, len(rows)) if self.family == "negbin" else 1
        values = rng.poisson(2 * spread * np.exp((rows - 1).sum(axis=1))) * (rng.random(len(rows)) < 0.7)
        for column in (*self.categorical, *(name for part in self.parts for name in self._part(part).factors)):
            rows[column] = rng.integers(3, size=len(rows))
        name = parse(self.formula).response if self.formula else "count" + "_" * max(map(len, ["", *self.columns]))
        rows[name] = values if self.family == "negbin" else values.clip(max=5)
        return Counts.from_rows(rows, value=name, covariates=self.columns)

    def _design(self, counts: Counts, name: str) -> Design:
        built, part = _BUILT.setdefault(counts, {}), self._part(name)
        if (key := (part, self.categorical, self.references)) not in built:
            built[key] = Design(part, Table(counts.user_attributes), self.categorical, dict(self.references))
        design: Design = built[key]
        return design

    def _groups(self, counts: Counts) -> tuple[NDArray[Any], pd.Index]:
        if self.group not in (built := _BUILT.setdefault(counts, {})):
            built[self.group] = coded(filled(Table(counts.user_attributes), str(self.group)))
        codes, labels = built[self.group]
        return codes, labels

    def row_weights(self, counts: Counts) -> Floats:
        """0 for a hidden row. Shape (n_rows,)."""
        table, known = Table(counts.user_attributes), ~counts.unknown.toarray()[:, 0]
        return np.where(known, 1.0 if self.weights is None else read_amounts(table, table.column(self.weights)), 0.0)

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        inputs = {} if self.group is None else {"user_group": self._groups(counts)[0]}
        for part in self.parts:
            design = self._design(counts, part)
            inputs |= {f"user_{part}_design": design.matrix, f"user_{part}_offset": design.offset}
        return inputs

    def designs(self, fitted: Counts, table: Table) -> dict[str, NDArray[Any]]:
        inputs: dict[str, NDArray[Any]] = {}
        if self.group is not None:
            codes, labels = coded(filled(table, self.group))
            inputs["user_group"] = self._groups(fitted)[1].get_indexer(labels)[codes]
        for part in self.parts:
            inputs[f"user_{part}_design"], inputs[f"user_{part}_offset"] = self._design(fitted, part).of(table)
        return inputs

    def declare(self, ppl: Namespace, data: Data) -> None:
        inputs = self.inputs(data.counts)

        def linear(part: str) -> Array:
            sds = np.array([self.intercept_sd if one.label == INTERCEPT else self.slope_sd for one in self.terms(part)])
            coefficients = ppl.normal(f"{part}_standardised", 0.0, sds, sds.shape)
            return ppl.array(inputs[f"user_{part}_design"]) @ coefficients + ppl.array(inputs[f"user_{part}_offset"])

        log_rate, zero = linear("rate"), linear("zero") if "zero" in self.parts else None
        dispersion = ppl.gamma("dispersion", 1.0, 1 / self.dispersion_mean) if self.family == "negbin" else None
        if self.group is not None:
            sd = ppl.gamma("group_sd", 1.0, 1 / self.group_sd_mean)
            scores = ppl.normal("group_score", 0.0, 1.0, (len(self._groups(data.counts)[1]),))
            log_rate = log_rate + sd * ppl.take(scores, inputs["user_group"])
        is_zip = (self.family, self.zero_model, self.weights) == ("poisson", "inflated", None)
        if data.observed and not (data.augmented and is_zip):
            terms = self._log_probabilities(ppl, data.counts.matrix.toarray()[:, 0], log_rate, zero, dispersion)
            ppl.factor("counts", ppl.array(self.row_weights(data.counts)) @ terms)
            return
        if self.zero_model == "hurdle":
            raise InputError("The program of a hurdle regression only conditions on counts, and draws none.")
        rate = ppl.xp.exp(log_rate)[:, None]
        if dispersion is not None:
            rate = rate * ppl.gamma("frailty", 1 / dispersion, 1 / dispersion, data.shape)
        if zero is None:
            ppl.sample("counts", ppl.dist.Poisson(rate), data.shape)
        else:
            generate_gated_counts(ppl, data, ppl.dist.Bernoulli(logits=zero[:, None]), rate)

    def _log_probabilities(self, ppl: Namespace, values: Floats, log_rate: Array, zero: Array, spread: Array) -> Array:
        xp, counts, rate, is_zero = ppl.xp, ppl.array(values), ppl.xp.exp(log_rate), ppl.array(values) == 0
        terms, log_zero = counts * log_rate - ppl.array(gammaln(values + 1)), -rate
        if spread is not None:
            log_zero = -xp.log1p(spread * rate) / spread
            rising = ppl.log_gamma(counts + 1 / spread) - ppl.log_gamma(1 / spread)
            terms = terms + rising + counts * (xp.log(spread) + spread * log_zero)
        terms = terms + log_zero
        if self.zero_model == "none":
            return terms
        if self.zero_model == "inflated":
            return xp.where(is_zero, xp.logaddexp(zero, terms), terms) + ppl.log_sigmoid(-zero)
        absent = ppl.log_sigmoid(-zero) if self.link == "logit" else -xp.exp(zero)
        present = ppl.log_sigmoid(zero) if self.link == "logit" else xp.log(-xp.expm1(absent))
        return xp.where(is_zero, absent, present + terms - xp.log(-xp.expm1(log_zero)))

    def _linear(self, sites: Sites, cells: Cells, part: str) -> Floats:
        linear = sites[f"user_{part}_design"] @ sites[f"{part}_standardised"] + sites[f"user_{part}_offset"]
        if part == "rate" and self.group is not None:
            scores = np.append(sites["group_score"], sites.get(NEW_GROUP, 0.0))  # which a code of -1 picks
            linear = linear + sites["group_sd"] * scores[sites["user_group"].astype(np.int64)]
        return cells.everywhere(cells.of_users(np.minimum(linear, 700)))

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        """The chance that a row is no structural zero, or that it clears the hurdle."""
        if self.zero_model == "none":
            return cells.everywhere(1.0)
        zero = self._linear(sites, cells, "zero")
        if self.zero_model == "inflated":
            return np.asarray(expit(-zero))
        return np.asarray(expit(zero) if self.link == "logit" else -np.expm1(-np.exp(zero)))

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        rate = np.exp(self._linear(sites, cells, "rate"))
        count = NegativeBinomial(rate, cells.everywhere(1 / sites["dispersion"])) if "dispersion" in sites else None
        if self.zero_model == "none":
            return count or Poisson(rate)
        exposure = self.exposure_at(sites, cells)
        if self.zero_model == "inflated":
            if count is None:
                return ZeroInflated(rate, exposure)
            exposure = exposure * -np.expm1(-count.bursts)
        return ZeroModified(rate, -np.log1p(-np.minimum(exposure, 1 - 1e-16)), count or Poisson(rate))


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
