"""Parts of programs that several models share."""

import numpy as np

from zipfact.models.core.data import CellList, Data
from zipfact.models.core.namespace import Array, Namespace
from zipfact.models.core.special import gammaln

# Stands for log 0, where infinity would turn gradients into NaN.
_LOG_ZERO = -1e30
# Above this share of the table, one matrix product is cheaper than gathering a row per cell.
_DENSE_SHARE = 0.1


def rates_at(ppl: Namespace, cells: CellList, user_factors: Array, item_factors: Array) -> Array:
    """θ_u·β_i at the given cells, shape (n_cells,), from factors of shape (n_users, K) and (n_items, K)."""
    n_users, n_items = len(user_factors), len(item_factors)
    if len(cells.rows) > _DENSE_SHARE * n_users * n_items:
        return ppl.take((user_factors @ item_factors.T).reshape(-1), cells.rows * n_items + cells.columns)
    return (ppl.take(user_factors, cells.rows) * ppl.take(item_factors, cells.columns)).sum(-1)


def total_rate(ppl: Namespace, data: Data, user_factors: Array, item_factors: Array) -> Array:
    """Σ θ_u·β_i over every known cell, from column totals."""
    total = user_factors.sum(0) @ item_factors.sum(0)
    if data.counts.unknown.nnz:
        total = total - rates_at(ppl, data.unknown, user_factors, item_factors).sum()
    return total


def count_terms(ppl: Namespace, values: Array, rates: Array) -> Array:
    """Σ (y log rate − log y!): the Poisson log-likelihood less its −Σ rate."""
    return (ppl.array(values) * ppl.xp.log(rates)).sum() - float(gammaln(values + 1).sum())


def safe_log(ppl: Namespace, probability: Array) -> Array:
    """A logarithm whose value and gradient stay finite at 0."""
    positive = probability > 0
    return ppl.xp.where(positive, ppl.xp.log(ppl.xp.where(positive, probability, 1.0)), _LOG_ZERO)


def log_zero_inflated_zero(ppl: Namespace, exposure: Array, rate: Array) -> Array:
    """log(1 − p + p e^−rate), without leaving log space."""
    return ppl.xp.logaddexp(safe_log(ppl, 1 - exposure), safe_log(ppl, exposure) - rate)


def split(ppl: Namespace, name: str, user_factors: Array, item_factors: Array, scale: Array) -> Array:
    """Declare x_uik ~ Poisson(scale_ui θ_uk β_ik) and return its sum over k, shape (n_users, n_items)."""
    rates = ppl.array(scale)[..., None] * user_factors[:, None, :] * item_factors[None, :, :]
    return ppl.sample(name, ppl.dist.Poisson(rates), tuple(rates.shape)).sum(-1)


def pin(ppl: Namespace, data: Data, name: str, implied: Array, observed: Array) -> None:
    """Record what the latent counts imply; given data, rule out those that disagree with it."""
    ppl.deterministic(name, implied)
    if data.observed:
        # The margin lets expected splits, which add up only to rounding, stand in for whole ones.
        disagrees = abs(ppl.array(implied) - ppl.array(observed)) > 1e-6 * ppl.array(np.maximum(observed, 1))
        ppl.factor(f"{name}_agree", ppl.array(disagrees) * _LOG_ZERO)


def generate_counts(ppl: Namespace, data: Data, user_factors: Array, item_factors: Array, scale: Array = 1.0) -> None:
    """r_ui ~ Poisson(scale_ui θ_u·β_i) over the whole table, for the augmented form and for simulation."""
    if data.augmented:
        totals = split(ppl, "allocation", user_factors, item_factors, scale * ppl.array(data.known()))
        pin(ppl, data, "counts", totals, data.counts.matrix.toarray())
    else:
        ppl.sample("counts", ppl.dist.Poisson(scale * (user_factors @ item_factors.T)), data.shape)


def poisson_factorization(ppl: Namespace, data: Data, user_factors: Array, item_factors: Array) -> None:
    """r_ui ~ Poisson(θ_u·β_i). Conditioned and marginalised, it costs O(n_stored K)."""
    if data.wants_likelihood:
        stored = count_terms(ppl, data.values, rates_at(ppl, data.stored, user_factors, item_factors))
        ppl.factor("counts", stored - total_rate(ppl, data, user_factors, item_factors))
    else:
        generate_counts(ppl, data, user_factors, item_factors)


def generate_gated_counts(ppl: Namespace, data: Data, gate: Array, rate: Array) -> None:
    """A structural zero where the Bernoulli distribution `gate` fires, else Poisson(rate), over the whole table."""
    structural = ppl.sample("structural", gate, data.shape)
    drawn = ppl.sample("drawn", ppl.dist.Poisson(ppl.array(data.known()) * (1 - structural) * rate), data.shape)
    pin(ppl, data, "counts", drawn, data.counts.matrix.toarray())


def presence_terms(ppl: Namespace, rates: Array) -> Array:
    """Σ log(1 − e^−rate) over the present pairs, less its −Σ rate."""
    return (rates + ppl.xp.log(-ppl.xp.expm1(-rates))).sum()


def values_if_present(
    ppl: Namespace, data: Data, offset: float, factors: tuple[Array, Array], scale: Array = 1.0, met: Array = None
) -> None:
    """A present pair's value is offset + Poisson(scale θ_u·β_i). With no counts to observe, those `met` are present."""
    if data.wants_likelihood:
        rates = scale * rates_at(ppl, data.stored, *factors)
        ppl.factor("counts", count_terms(ppl, data.values - offset, rates) - rates.sum())
        return
    present = ppl.array(data.present()) if data.observed else met
    if data.augmented:
        excess = split(ppl, "allocation", *factors, scale * present)
    else:
        excess = ppl.sample("excess", ppl.dist.Poisson(scale * (factors[0] @ factors[1].T)), data.shape)
    pin(ppl, data, "counts", present * (offset + excess), data.counts.matrix.toarray())
