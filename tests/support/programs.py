"""Six models as plain NumPyro and plain Pyro programs, with updates derived by hand. The programs use no zipfact."""

from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import pyro
import torch
from scipy.special import expit, softmax

import zipfact as zf

FRAMEWORKS = {
    "numpyro": SimpleNamespace(ppl=numpyro, dist=numpyro.distributions, xp=jnp, array=np.asarray),
    "pyro": SimpleNamespace(ppl=pyro, dist=pyro.distributions, xp=torch, array=torch.tensor),
}


class Case(NamedTuple):
    program: object
    data: dict
    q: dict
    updates: dict
    splits: dict | None = None


def hierarchy(ppl, dist, xp, array):
    def program(y, t):
        scale = ppl.sample("scale", dist.Gamma(0.7, 1.3))
        with ppl.plate("pumps", len(y)):
            rate = ppl.sample("rate", dist.Gamma(1.8, scale))
            ppl.sample("y", dist.Poisson(ppl.deterministic("means", rate * t)), obs=y)

    data = {"y": array([5.0, 1, 0, 14, 3, 19]), "t": array([9.4, 1.5, 6.3, 12.6, 0.5, 3.1])}
    updates = {
        "rate": lambda q, data: zf.Gamma(1.8 + data["y"], q["scale"].mean + data["t"]),
        "scale": lambda q, data: zf.Gamma(0.7 + 1.8 * len(data["y"]), 1.3 + q["rate"].mean.sum()),
    }
    return Case(program, data, {"rate": zf.Gamma([2.0] * 6, 1), "scale": zf.Gamma(1.0, 1.0)}, updates)


def _factorization(array, exposed):
    """The data, q and updates that BPF and ZIPF share. `exposed(q)` is the weight of each cell."""
    rng = np.random.default_rng(0)
    r = rng.poisson(2, (5, 4)) * (rng.random((5, 4)) < 0.7)
    q = {"theta": zf.Gamma(1 + rng.random((5, 3)), 1), "beta": zf.Gamma(1 + rng.random((4, 3)), 1)}
    updates = {
        "theta": lambda q, data: zf.Gamma(0.3 + q["x"].mean.sum(1), 0.5 + exposed(q) @ q["beta"].mean),
        "beta": lambda q, data: zf.Gamma(0.8 + q["x"].mean.sum(0), 1.1 + exposed(q).T @ q["theta"].mean),
        "x": lambda q, data: zf.Multinomial(data["r"], softmax(q["theta"].log_mean[:, None] + q["beta"].log_mean, -1)),
    }
    return {"r": array(r)}, {**q, "x": zf.Multinomial(r, np.full(3, 1 / 3))}, updates


def bpf(ppl, dist, xp, array):
    def program(r):
        theta = ppl.sample("theta", dist.Gamma(0.3, 0.5).expand([5, 3]).to_event(2))
        beta = ppl.sample("beta", dist.Gamma(0.8, 1.1).expand([4, 3]).to_event(2))
        ppl.sample("x", dist.Poisson(xp.einsum("uk,ik->uik", theta, beta)).to_event(3))

    return Case(program, *_factorization(array, lambda q: np.ones((5, 4))), {"x": "r"})


def zipf(ppl, dist, xp, array):
    def program(r):
        theta = ppl.sample("theta", dist.Gamma(0.3, 0.5).expand([5, 3]).to_event(2))
        with ppl.plate("items", 4):
            beta = ppl.sample("beta", dist.Gamma(0.8, 1.1).expand([3]).to_event(1))
            p = ppl.sample("p", dist.Beta(2.0, 1.5))
            with ppl.plate("users", 5):
                seen = ppl.sample("seen", dist.Bernoulli(p))
                ppl.sample("x", dist.Poisson(seen[..., None] * theta[:, None] * beta).to_event(1))

    def seen(q, data):
        logits = q["p"].log_mean - q["p"].log_complement - q["theta"].mean @ q["beta"].mean.T
        return zf.Bernoulli(np.where(data["r"] > 0, 1, expit(logits)))

    data, q, updates = _factorization(array, lambda q: q["seen"].mean)
    updates |= {"seen": seen, "p": lambda q, _: zf.Beta(2 + q["seen"].mean.sum(0), 6.5 - q["seen"].mean.sum(0))}
    return Case(program, data, {**q, "p": zf.Beta(1, 1), "seen": zf.Bernoulli(0.5)}, updates, {"x": "r"})


def mixture(ppl, dist, xp, array):
    def program(y):
        weights = ppl.sample("weights", dist.Dirichlet(1.5 * xp.ones(3)))
        with ppl.plate("components", 3):
            centres = ppl.sample("centres", dist.Normal(0.5, 4.0))
            precisions = ppl.sample("precisions", dist.Gamma(2.0, 1.5))
        with ppl.plate("points", len(y)):
            z = ppl.sample("z", dist.Categorical(weights))
            ppl.sample("y", dist.Normal(centres[z], 1 / xp.sqrt(precisions[z])), obs=y)

    def squares(q, data):
        return (data["y"][:, None] - q["centres"].mean) ** 2 + q["centres"].variance

    def centres(q, data):
        precision = 1 / 16 + q["precisions"].mean * q["z"].probs.sum(0)
        return zf.Normal((0.5 / 16 + q["precisions"].mean * (data["y"] @ q["z"].probs)) / precision, precision**-0.5)

    def z(q, data):
        tau = q["precisions"]
        return zf.Categorical(softmax(q["weights"].log_mean + (tau.log_mean - tau.mean * squares(q, data)) / 2, -1))

    rng = np.random.default_rng(0)
    q = {
        "z": zf.Categorical([1 / 3] * 3),
        "weights": zf.Dirichlet([1, 1, 1]),
        "centres": zf.Normal([-3, 0, 3], 1),
        "precisions": zf.Gamma(2, 2),
    }
    updates = {
        "z": z,
        "weights": lambda q, data: zf.Dirichlet(1.5 + q["z"].probs.sum(0)),
        "centres": centres,
        "precisions": lambda q, data: zf.Gamma(
            2 + q["z"].probs.sum(0) / 2, 1.5 + (q["z"].probs * squares(q, data)).sum(0) / 2
        ),
    }
    return Case(program, {"y": array(rng.normal(rng.choice([-5, 0, 5], 45), 0.7))}, q, updates)


def _regression_data(array):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 4)) + 0.5
    return {"x": array(x), "y": array(x @ [1.5, 0, -0.4, 0] + rng.normal(size=30))}


def _precision(data, mean, variance):
    squares = ((data["y"] - data["x"] @ mean) ** 2).sum() + (data["x"] ** 2).sum(0) @ variance
    return zf.Gamma(2 + len(data["y"]) / 2, 0.7 + squares / 2)


def regression(ppl, dist, xp, array):
    def program(x, y):
        w = ppl.sample("w", dist.Normal(xp.zeros(4), 2.0).to_event(1))
        tau = ppl.sample("tau", dist.Gamma(2.0, 0.7))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal(x @ w, tau**-0.5), obs=y)

    def w(q, data):
        precision = np.eye(4) / 4 + q["tau"].mean * data["x"].T @ data["x"]
        return zf.Normal(np.linalg.solve(precision, q["tau"].mean * data["y"] @ data["x"]), np.diag(precision) ** -0.5)

    updates = {"w": w, "tau": lambda q, data: _precision(data, q["w"].mean, q["w"].variance)}
    return Case(program, _regression_data(array), {"w": zf.Normal(0.2, 1), "tau": zf.Gamma(2, 2)}, updates)


def spike_and_slab(ppl, dist, xp, array):
    def program(x, y):
        share = ppl.sample("share", dist.Beta(1.2, 2.0))
        with ppl.plate("columns", 4):
            on = ppl.sample("on", dist.Bernoulli(share))
            w = ppl.sample("w", dist.Normal(0.0, 2.0))
        tau = ppl.sample("tau", dist.Gamma(2.0, 0.7))
        ppl.sample("y", dist.Normal(x @ (on * w), tau**-0.5).to_event(1), obs=y)

    def unexplained(data, effects):
        """For each column, its product with what the other columns leave of y."""
        return (data["y"] - data["x"] @ effects) @ data["x"] + (data["x"] ** 2).sum(0) * effects

    def on(q, data):
        """In turn."""
        chances, w, prior = q["on"].probs, q["w"], q["share"].log_mean - q["share"].log_complement
        for j in range(4):
            gain = w.mean * unexplained(data, chances * w.mean) - w.second_moment * (data["x"] ** 2).sum(0) / 2
            chances[j] = expit(prior + q["tau"].mean * gain[j])
        return zf.Bernoulli(chances)

    def w(q, data):
        """All at once."""
        weight = q["tau"].mean * q["on"].mean
        precision = 1 / 4 + weight * (data["x"] ** 2).sum(0)
        return zf.Normal(weight * unexplained(data, q["on"].mean * q["w"].mean) / precision, precision**-0.5)

    def tau(q, data):
        effects = q["on"].mean * q["w"].mean
        return _precision(data, effects, q["on"].mean * q["w"].second_moment - effects**2)

    q = {
        "w": zf.Normal([1, 0.2, -0.3, 0.1], 0.3),
        "on": zf.Bernoulli(0.5),
        "tau": zf.Gamma(2, 2),
        "share": zf.Beta(1, 1),
    }
    updates = {"w": w, "on": on, "tau": tau}
    updates["share"] = lambda q, data: zf.Beta(1.2 + q["on"].mean.sum(), 6 - q["on"].mean.sum())
    return Case(program, _regression_data(array), q, updates)


MAKERS = (hierarchy, bpf, zipf, mixture, regression, spike_and_slab)


def case(maker, framework="numpyro"):
    return maker(**vars(FRAMEWORKS[framework]))
