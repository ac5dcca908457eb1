"""Factors from their means and variances, to carry a distribution from one family or one row to another."""

import numpy as np
from scipy.special import digamma, polygamma

from zipfact.inference.posterior.block_families import MarkovChain
from zipfact.inference.posterior.families import (
    Bernoulli,
    Beta,
    Categorical,
    Dirichlet,
    Factor,
    Gamma,
    LogitNormal,
    LogNormal,
    Multinomial,
    Normal,
)
from zipfact.models.core.namespace import Array

_TINY = 1e-300


def moments(factor: Factor) -> tuple[Array, Array]:
    """The mean and the variance of each entry, in float64. That of a LogitNormal is right to first order."""
    factor = factor.map(lambda parameter: parameter.astype(float))
    mean = factor.mean
    match factor:
        case Categorical() | MarkovChain():
            return mean, mean * (1 - mean)
        case Multinomial(_, probs):
            return mean, mean * (1 - probs)
        case LogNormal(_, scale):
            return mean, mean**2 * np.expm1(scale**2)
        case Dirichlet(concentration):
            return mean, mean * (1 - mean) / (concentration.sum(-1, keepdims=True) + 1)
        case LogitNormal(_, scale):
            return mean, (mean * (1 - mean) * np.minimum(scale, 0.9)) ** 2
    return mean, getattr(factor, "variance", np.zeros_like(mean))


def matched(like: Factor, mean: Array, variance: Array) -> Factor:
    """A factor of the same family as `like` with this mean and, as nearly as the family allows, this variance."""
    variance = np.maximum(variance, _TINY)
    match like:
        case Gamma():
            # A shape below any that was fitted could underflow in a later update.
            shape = np.maximum(mean**2 / variance, np.min(like.shape))
            return Gamma(shape, shape / mean)
        case LogNormal():
            spread = np.log1p(variance / mean**2)
            return LogNormal(np.log(mean) - spread / 2, np.sqrt(spread))
        case Normal():
            return Normal(mean, np.sqrt(variance))
        case Bernoulli():
            return Bernoulli(mean)
        case Dirichlet():
            size = (mean * (1 - mean)).sum(-1, keepdims=True) / variance.sum(-1, keepdims=True) - 1
            return Dirichlet(mean * np.maximum(size, like.concentration.sum(-1).min()))
        case Beta() | LogitNormal():
            size = np.maximum(mean * (1 - mean) / variance - 1, 1.0)
            yes, no = size * mean, size * (1 - mean)
            if isinstance(like, Beta):
                return Beta(yes, no)
            return LogitNormal(digamma(yes) - digamma(no), np.sqrt(polygamma(1, yes) + polygamma(1, no)))
    return like.centred_on(mean)
