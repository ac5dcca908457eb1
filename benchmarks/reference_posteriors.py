"""Compiled Gibbs samplers against reference posteriors from posteriordb (Magnusson and others).

    python benchmarks/reference_posteriors.py FOLDER

Each JSON file in the folder has a model's `data`, and the `reference` mean and sd of each parameter.
"""

import argparse
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

import zipfact as zf


def eight_schools(y, sigma, J):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", J):
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def regression(y, X, D, N):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([D]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    with numpyro.plate("rows", N):
        numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def normal_mixture(y, N):
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    with numpyro.plate("components", 2):
        mu, sigma = numpyro.sample("mu", dist.Normal(0, 2)), numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("rows", N):
        z = numpyro.sample("z", dist.Categorical(jnp.stack([theta, 1 - theta])))
        numpyro.sample("y", dist.Normal(mu[z], sigma[z]), obs=y)


def hidden_markov(y, N, K):
    rows = [numpyro.sample(name, dist.Dirichlet(jnp.ones(K))) for name in ("theta1", "theta2")]
    mu = numpyro.sample("mu", dist.Normal(jnp.array([3.0, 10.0]), 1).to_event(1))

    def step(chances, value):
        state = numpyro.sample("z", dist.Categorical(chances))
        numpyro.sample("y", dist.Normal(mu[state], 1), obs=value)
        return jnp.stack(rows)[state], None

    scan(step, jnp.ones(K) / K, y)


def in_order(sites):
    """The reference has the mixture's lower component first."""
    is_swapped = sites["mu"][..., 0] > sites["mu"][..., 1]
    pairs = {name: np.where(is_swapped[..., None], sites[name][..., ::-1], sites[name]) for name in ("mu", "sigma")}
    return {**pairs, "theta": np.where(is_swapped, 1 - sites["theta"], sites["theta"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("model | seed | worst mean, in sds | worst sd | sweeps a chain | converged | seconds")
    for program in (eight_schools, regression, normal_mixture, hidden_markov):
        given = json.loads((options.folder / f"{program.__name__.replace('_', '-')}.json").read_text())
        data = {name: np.array(value) if isinstance(value, list) else value for name, value in given["data"].items()}
        for seed in range(options.seeds):
            fit = zf.fit(zf.Custom(program), data, method="gibbs", seed=seed)
            sites = in_order(fit.posterior.sites) if program is normal_mixture else fit.posterior.sites
            errors = []
            for label, reference in given["reference"].items():
                site, _, place = label.rstrip("]").partition("[")
                draws = sites[site][..., int(place) - 1] if place else sites[site]
                errors.append([(draws.mean() - reference["mean"]) / reference["sd"], draws.std() / reference["sd"] - 1])
            mean, sd = np.abs(errors).max(axis=0)
            length = fit.posterior.monitor["sweeps"][1]
            print(
                f"{program.__name__} | {seed} | {mean:.3f} | {sd:.1%} | {length} | {fit.converged} | {fit.seconds:.1f}"
            )


if __name__ == "__main__":
    main()
