"""How far a given factor is from the right one, and how much of that rounding can explain."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from zipfact.comparisons.checking.results import Finding, entry_name
from zipfact.inference.elementwise.elbo import Elbo, Q
from zipfact.inference.elementwise.latents import Discrete
from zipfact.inference.posterior.families import Bernoulli, Categorical, Factor, Multinomial, Normal, as_floats
from zipfact.models.core.namespace import Array

_DOUBLE_ROUNDING = 1e-13
_MIN_PROBABILITY = 1e-11


class Precision(NamedTuple):
    """A sum may be off by `tolerance` of its value, and by `rounding` of the summed sizes of its terms."""

    tolerance: float
    rounding: float = _DOUBLE_ROUNDING


class Gap(NamedTuple):
    excess: float  # the largest difference, in units of what is allowed; above 1 it is an error
    relative: float  # the largest relative difference
    words: str
    given: Factor
    right: Factor


def narrowest(gaps: Iterable[Gap]) -> Gap:
    return min(gaps, key=lambda found: found.excess)


def compared(factor: Any) -> dict[str, Array]:
    return {"mean": factor.mean, "sd": factor.sd} if isinstance(factor, Normal) else dict(factor.parameters)


def naturals(factor: Factor) -> dict[str, Array]:
    """The parameters to which each term of a log joint adds its own share, and which stochastic inference blends."""
    numbers = {name: as_floats(value) for name, value in factor.parameters.items()}
    with np.errstate(all="ignore"):
        if isinstance(factor, Normal):
            return {
                "precision × mean": numbers["location"] / numbers["scale"] ** 2,
                "precision": numbers["scale"] ** -2,
            }
        if isinstance(factor, Bernoulli):
            return {"logit": np.log(numbers["probs"]) - np.log1p(-numbers["probs"])}
        if isinstance(factor, Categorical | Multinomial):
            logs, possible = np.log(numbers["probs"]), numbers["probs"] > 0
            return {"logits": logs - logs.mean(axis=-1, keepdims=True, where=possible)}
    return numbers


def is_finite(factor: Factor) -> bool:
    return all(np.isfinite(parameter).all() for parameter in factor.parameters.values())


def is_single(results: Iterable[Any]) -> bool:
    """Whether any was worked out in float32, by its type or by numbers that float32 holds and that are not round."""
    for result in results:
        parts: Mapping[str, Any] = vars(result) if isinstance(result, Factor) else {"value": result}
        for part in (part for part in parts.values() if isinstance(part, float) or hasattr(part, "dtype")):
            values = as_floats(part)
            holds = (values == values.astype(np.float32)).all() and (values * 256 % 1 != 0).any()
            if holds or str(getattr(part, "dtype", "")).endswith("float32"):
                return True
    return False


def _scale(name: str, right: Any) -> Array:
    """What a difference in this parameter is measured against."""
    if isinstance(right, Normal) and name == "mean":
        return np.abs(right.mean) + right.sd / 10
    value = np.abs(getattr(right, name))
    return np.minimum(value, 1 - value) if name == "probs" else value


def gap(
    given: Factor, right: Factor, tolerance: float, margins: Mapping[str, Array] | None = None, sampled: bool = False
) -> Gap:
    """`margins` widen what is allowed. If `right` is `sampled`, they are shown, and may add its "mean"."""
    excess, relative, words, margins = 0.0, 0.0, [], margins or {}
    for name in margins if sampled else compared(right):
        mine, wanted = np.asarray(getattr(given, name)), np.asarray(getattr(right, name))
        difference = np.nan_to_num(np.abs(mine - wanted), nan=1e100, posinf=1e100)
        if name == "probs" and isinstance(right, Multinomial):
            difference = difference * (right.total[..., None] > 0)
        scale, floor = np.nan_to_num(_scale(name, right)), _MIN_PROBABILITY if name == "probs" else 1e-100
        ratios = difference / (tolerance * scale + floor + margins.get(name, 0))
        shares = difference / np.maximum(np.maximum(scale, np.nan_to_num(np.abs(wanted))), floor)
        excess, relative = max(excess, float(ratios.max(initial=0))), max(relative, float(shares.max(initial=0)))
        if (wrong := int((ratios > 1).sum())) > 0:
            at = np.unravel_index(np.argmax(ratios), ratios.shape)
            digits, size = (
                8 if shares[at] > 1e-6 else 16,
                f", a relative error of {shares[at]:.1e}" * (float(shares[at]) < 1e-3),
            )
            margin = f" ± {margins[name][at]:.2g}" if sampled else size
            count = f" ({wrong} of {ratios.size} entries differ)" if ratios.size > 1 else ""
            words.append(
                f"{entry_name(name, at)} is {mine[at]:.{digits}g}, derived {wanted[at]:.{digits}g}{margin}{count}"
            )
    return Gap(excess, relative, "; ".join(words), given, right)


def exact_gap(elbo: Elbo, site: str, q: Q, weights: Array, given: Factor, precision: Precision) -> Gap:
    """Where the site's entries share terms, they may be updated all at once, in turn, or until they settle."""

    def gap_to(target: Factor, at: Q = q) -> Gap:
        return gap(given, target, precision.tolerance, _margins(elbo, site, at, weights, target, precision.rounding))

    with np.errstate(all="ignore"):
        gaps = [gap_to(elbo.target(site, q, weights))]
        if elbo.neighbours(site).nnz:
            settled = {**q, site: given}
            gaps += [gap_to(elbo.target(site, q, weights, given, order)) for order in (1, -1)]
            gaps.append(gap_to(elbo.target(site, settled, weights), settled))
            if narrowest(gaps).excess > 1:
                gaps.append(gap_to(elbo.optimum(site, q, weights)))
    return narrowest(gaps)


def _margins(elbo: Elbo, site: str, q: Q, weights: Array, target: Factor, rounding: float) -> dict[str, Array]:
    """How far each parameter moves if each term of the natural parameters is off by the share `rounding`."""
    latent, slack = elbo.latents[site], rounding * np.nan_to_num(elbo.magnitude(site, q, weights), posinf=0)
    if isinstance(latent, Discrete):
        # Only the states that have a chance count: a remote one has large terms, and no effect on the others.
        logit = (slack * (latent.chances(target) > _MIN_PROBABILITY)).max(axis=1)
        scale = _scale("probs", target).reshape(latent.size, -1)
        return {"probs": (scale * np.expm1(np.minimum(2 * logit, 1))[:, None] + rounding).reshape(latent.factor_shape)}
    natural = elbo.natural(site, q, weights)
    plain, up, across = (
        compared(latent.from_natural(natural + signs * slack, target))
        for signs in (0, 1, (-1) ** np.arange(slack.shape[1]))
    )
    return {
        name: np.nan_to_num(np.maximum(abs(up[name] - one), abs(across[name] - one))) for name, one in plain.items()
    }


def exact_finding(site: str, gaps: list[Gap]) -> Finding:
    widest = max(gaps, key=lambda found: found.excess)
    if widest.excess > 1:
        return Finding(site, "failed", widest.words)
    return Finding(site, "passed", f"the derived update, to {max(1e-16, *(found.relative for found in gaps)):.0e}")
