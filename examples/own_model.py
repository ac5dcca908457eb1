"""A model that is not in the zoo, from its program to a comparison with NUTS. docs/tutorial.md walks through it."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import softmax

import zipfact as zf


def program(visits, weeks):
    """Each guest is an occasional or a regular one, and each kind has its own weekly rate of visits."""
    shares = numpyro.sample("shares", dist.Dirichlet(np.ones(2)))
    with numpyro.plate("kinds", 2):
        rates = numpyro.sample("rates", dist.Gamma(2.0, 1.0))
    with numpyro.plate("guests", len(visits)):
        kind = numpyro.sample("kind", dist.Categorical(shares))
        numpyro.sample("visits", dist.Poisson(rates[kind] * weeks), obs=visits)


rng = np.random.default_rng(0)
weeks = rng.uniform(1, 4, 200)
data = {"visits": rng.poisson(rng.choice([0.5, 2.5], 200, p=[0.7, 0.3]) * weeks), "weeks": weeks}
q = {"kind": zf.Categorical([0.5, 0.5]), "shares": zf.Dirichlet([1, 1]), "rates": zf.Gamma([1, 3], 1)}


def update_kind(q, data):
    fit = np.outer(data["visits"], q["rates"].log_mean) - np.outer(data["weeks"], q["rates"].mean)
    return zf.Categorical(softmax(q["shares"].log_mean + fit, axis=1))


def update_shares(q, data):
    return zf.Dirichlet(1 + q["kind"].probs.sum(axis=0))


def update_rates(q, data):
    return zf.Gamma(2 + data["visits"] @ q["kind"].probs, 1 + q["kind"].probs.sum(axis=0))


updates = {"kind": update_kind, "shares": update_shares, "rates": update_rates}
first = zf.check_updates(program, data, q, updates)
print(first)


def mended_rates(q, data):
    return zf.Gamma(2 + data["visits"] @ q["kind"].probs, 1 + data["weeks"] @ q["kind"].probs)


updates["rates"] = mended_rates
second = zf.check_updates(program, data, q, updates)
print(second)

comparison = zf.compare(zf.Custom(program, q, updates), data, methods=["cavi", "numpyro-nuts"])
print(comparison)
print(comparison.fits["cavi"].to_frames()["rates"])
