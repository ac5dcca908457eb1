"""How well fits predict cells that they did not see: by PSIS-LOO, or on held-out cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from zipfact.comparisons.diagnostics.importance import largest_good_k, smoothed
from zipfact.comparisons.diagnostics.samples import scored_cells
from zipfact.comparisons.diagnostics.subjects import Fits, generator, named, require_table_fit
from zipfact.counts.holdout import Sample, n_zeros
from zipfact.counts.table import Counts, cell_numbers
from zipfact.errors import InputError
from zipfact.inference.fit import Fit
from zipfact.inference.posterior.outcomes import Outcome, in_chunks, log_likelihood, outcome_of
from zipfact.models.core.cells import Floats
from zipfact.serving.labels import labelled


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LOO:
    """Leave-one-cell-out cross-validation, estimated from one fit.

    Attributes:
        elpd, se: the log predictive density summed over the table, and its standard error, sampling of cells included.
        p_loo: the effective number of parameters.
        good_k: the Pareto k above which a cell's estimate is unreliable.
        unreliable: the share of the scored cells that are above it.
        cells: a row for each scored cell, with user, item, value, stored, weight, elpd and pareto_k.
    """

    elpd: float
    se: float
    p_loo: float
    good_k: float
    unreliable: float
    cells: pd.DataFrame

    def __repr__(self) -> str:
        return (
            f"LOO(elpd {self.elpd:,.1f} ± {self.se:,.1f}, p_loo {self.p_loo:,.1f}, "
            f"Pareto k above {self.good_k:.2f} in {self.unreliable:.1%} of {len(self.cells):,} cells)"
        )


def loo(fit: Fit, *, cells: int = 4000, draws: int = 1000, seed: int = 0) -> LOO:
    """PSIS-LOO. Of a table with more than `cells` cells it scores a sample, half of them zeros, and weights them."""
    require_table_fit(fit)
    rng = generator(seed)
    return _loo(fit, scored_cells(fit, None, cells, rng), draws, rng)


def compare_fits(
    fits: Fits, counts: Counts | None = None, *, cells: int = 4000, draws: int = 1000, seed: int = 0
) -> pd.DataFrame:
    """Rank fits of any models to one table by how well they predict the same cells, the best first.

    Args:
        fits: a list, or a dict by name.
        counts: the original table, if the fits were made to `hold_out(counts)`. Without it the score is PSIS-LOO,
            which suits factor models less: one count can sway their fit too much for reweighting.

    Returns:
        Columns elpd and se, scaled to the whole table; difference from the best, and its paired difference_se. For
        PSIS-LOO also p_loo, and unreliable: the share of the scored cells whose Pareto k is too high.
    """
    by_name, rng = named(fits), generator(seed)
    first = _require_comparable(by_name)
    sample, extra = scored_cells(first, counts, cells, rng), {}
    if counts is None:
        results = {name: _loo(fit, sample, draws, rng) for name, fit in by_name.items()}
        scores = {name: result.cells["elpd"].to_numpy() for name, result in results.items()}
        extra = {key: {name: getattr(one, key) for name, one in results.items()} for key in ("p_loo", "unreliable")}
    elif sample.stored.all() and outcome_of(first) is not Outcome.ANSWER and n_zeros(counts):
        raise InputError(
            "Only stored pairs were held out, so a fit would win by predicting too much everywhere. "
            "Hide zeros too, as zipfact.diagnostics.hold_out does."
        )
    else:
        scores = {name: held_out_scores(fit, sample, draws, rng) for name, fit in by_name.items()}

    ranked = sorted(scores, key=lambda name: -sample.total(scores[name])[0])
    with np.errstate(invalid="ignore"):
        rows = [(*sample.total(scores[name]), *sample.total(scores[name] - scores[ranked[0]])) for name in ranked]
    return pd.DataFrame(rows, pd.Index(ranked, name="fit"), ["elpd", "se", "difference", "difference_se"]).assign(
        **extra
    )


def held_out_scores(fit: Fit, sample: Sample, draws: int, rng: np.random.Generator) -> Floats:
    """The log of each cell's posterior predictive probability, shape (n_cells,)."""
    chunks = in_chunks(fit, sample, log_likelihood, 1 if fit.posterior.is_point else draws, rng, is_hidden=True)
    return np.concatenate([np.zeros(0), *(_log_mean_exp(log_likelihoods) for _, log_likelihoods in chunks)])


def _loo(fit: Fit, sample: Sample, draws: int, rng: np.random.Generator) -> LOO:
    if fit.posterior.is_point:
        raise InputError(
            f"PSIS-LOO needs a posterior, and {fit.model.name} by {fit.method} is a point estimate. "
            "Fit to zipfact.diagnostics.hold_out(counts), and give the original counts to compare_fits."
        )
    figures = []
    for _, log_likelihoods in in_chunks(fit, sample, log_likelihood, draws, rng):
        n_draws = len(log_likelihoods)
        for column, within in zip(log_likelihoods.T, _log_mean_exp(log_likelihoods), strict=True):
            log_weights, k = smoothed(-column)
            figures.append((np.logaddexp.reduce(log_weights + column), within, k))
    elpd, within, k = np.transpose(figures)
    total, se = sample.total(elpd)
    columns = {"value": sample.values, "stored": sample.stored, "weight": sample.weights, "elpd": elpd, "pareto_k": k}
    return LOO(
        elpd=total,
        se=se,
        p_loo=sample.total(within)[0] - total,
        good_k=largest_good_k(n_draws),
        unreliable=float(np.mean(k > largest_good_k(n_draws))),
        cells=labelled(fit.counts, sample.rows, sample.columns, **columns),
    )


def _log_mean_exp(log_values: Floats) -> Floats:
    means: Floats = logsumexp(log_values, axis=0) - np.log(len(log_values))
    return means


def _require_comparable(fits: dict[str, Fit]) -> Fit:
    """The first, if all were fitted to its table and take a cell to be what it does."""
    (first_name, first), *others = fits.items()
    counts, outcome = first.counts, outcome_of(first)
    # A hurdle gives the probability of the same events as a count does, unless the table has stored zeros.
    alike = {Outcome.COUNT, Outcome.HURDLE} if counts.matrix.data.all() else set()
    for name, fit in others:
        if not _same_table(counts, fit.counts):
            raise InputError(f"{first_name} and {name} were fitted to different tables. Fit both to the same counts.")
        if (other := outcome_of(fit)) is not outcome and {outcome, other} != alike:
            raise InputError(
                f"The scores of {first_name} and {name} cannot be compared: one takes a cell as {outcome.value}; the "
                f"other as {other.value}. Use zipfact.evaluate, which compares their rankings."
            )
    return first


def _same_table(one: Counts, other: Counts) -> bool:
    def contents(counts: Counts) -> tuple[Any, ...]:
        return counts.shape, cell_numbers(counts.matrix), counts.matrix.data, cell_numbers(counts.unknown)

    return all(np.array_equal(*pair) for pair in zip(contents(one), contents(other), strict=True))
