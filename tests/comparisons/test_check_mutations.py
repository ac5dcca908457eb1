"""Right updates pass and mutated ones fail, in every family, on little data and on a lot, under any prior."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import expit, softmax

import zipfact as zf
from zipfact.comparisons.checking.trials import Trials
from zipfact.inference.elementwise.problem import Problem

from support.programs import FRAMEWORKS, Case


class Mutation(NamedTuple):
    """The default is no mistake."""

    first_prior: float = 1.0  # the weight of the prior's first parameter
    second_prior: float = 1.0
    scale: float = 1.0  # of a term of the data
    stale: bool = False  # the other sites are read as they were at the start
    swapped: bool = False

    def swap(self, array):
        """Transposed if it is a square, and otherwise with its last axis reversed."""
        return array if not self.swapped else array.T if array.shape == (2, 2) else array[..., ::-1]


MUTATIONS = {
    "no prior": Mutation(first_prior=0, second_prior=0),
    "half of the prior left out": Mutation(second_prior=0),
    "scaled term": Mutation(scale=1.001),
    "stale mean": Mutation(stale=True),
    "swapped axis": Mutation(swapped=True),
}


def factorization(ppl, dist, xp, array, rng, rows, size, prior):
    """Gamma factors and a split."""
    a, b = prior, 1.7 * prior

    def program(r):
        theta = ppl.sample("theta", dist.Gamma(a, b).expand([len(r), 2]).to_event(2))
        beta = ppl.sample("beta", dist.Gamma(a, b).expand([2, 2]).to_event(2))
        ppl.sample("x", dist.Poisson(theta[:, None] * beta).to_event(3))

    def gamma(own, other, axis, m, q, data):
        reach = np.broadcast_to(q[other].mean.sum(0), q[own].mean.shape)
        return zf.Gamma(m.first_prior * a + m.scale * m.swap(q["x"].mean.sum(axis)), m.second_prior * b + reach)

    def x(m, q, data):
        logits = m.second_prior * q["theta"].log_mean[:, None] + m.scale * m.swap(q["beta"].log_mean)
        return zf.Multinomial(data["r"], softmax(logits, -1))

    r = rng.poisson(size * rng.uniform(1, 2, (rows, 2))) + 1
    q = {"theta": zf.Gamma(size * rng.uniform(1, 2, (rows, 2)), 1), "beta": zf.Gamma(rows * size, rows * size)}
    updates = {"theta": partial(gamma, "theta", "beta", 1), "beta": partial(gamma, "beta", "theta", 0), "x": x}
    return Case(program, {"r": array(r)}, q | {"x": zf.Multinomial(r, [0.5, 0.5])}, updates, {"x": "r"})


def mixture(ppl, dist, xp, array, rng, rows, size, prior):
    """Dirichlet, Normal, Gamma and categorical factors. `tally` is a count of more points of each kind."""

    def program(y, tally):
        weights = ppl.sample("weights", dist.Dirichlet(prior * xp.ones(2)))
        centres = ppl.sample("centres", dist.Normal(0.5, prior**-0.5).expand([2]).to_event(1))
        precision = ppl.sample("precision", dist.Gamma(prior, 2 * prior).expand([2]).to_event(1))
        ppl.factor("tally", (tally * xp.log(weights)).sum())
        with ppl.plate("points", len(y)):
            z = ppl.sample("z", dist.Categorical(weights))
            ppl.sample("y", dist.Normal(centres[z], precision[z] ** -0.5), obs=y)

    def squares(q, data):
        return (data["y"][:, None] - q["centres"].mean) ** 2 + q["centres"].variance

    def weights(m, q, data):
        return zf.Dirichlet(m.second_prior * prior + data["tally"] + m.scale * m.swap(q["z"].probs.sum(0)))

    def centres(m, q, data):
        pull = m.first_prior * prior * 0.5 + m.scale * q["precision"].mean * m.swap(data["y"] @ q["z"].probs)
        precision = m.second_prior * prior + q["precision"].mean * q["z"].probs.sum(0)
        return zf.Normal(pull / precision, precision**-0.5)

    def precision(m, q, data):
        rate = m.second_prior * 2 * prior + m.scale * m.swap((q["z"].probs * squares(q, data)).sum(0)) / 2
        return zf.Gamma(m.first_prior * prior + q["z"].probs.sum(0) / 2, rate)

    def z(m, q, data):
        fit = (q["precision"].log_mean - m.scale * q["precision"].mean * m.swap(squares(q, data))) / 2
        return zf.Categorical(softmax(m.second_prior * q["weights"].log_mean + fit, -1))

    data = {"y": array(rng.normal(size * rng.choice([1, 2], rows))), "tally": array(size * np.array([1.0, 2]))}
    q = {
        "weights": zf.Dirichlet([size, 2 * size]),
        "centres": zf.Normal([size, 2 * size], rows**-0.5),
        "precision": zf.Gamma(rows, rows),
        "z": zf.Categorical([0.4, 0.6]),
    }
    return Case(program, data, q, {"weights": weights, "centres": centres, "precision": precision, "z": z})


def switches(ppl, dist, xp, array, rng, rows, size, prior):
    """Beta factors, and Bernoulli ones that all the rows bear on."""

    def program(hits, tries, y):
        p = ppl.sample("p", dist.Beta(prior, 3 * prior).expand([2]).to_event(1))
        on = ppl.sample("on", dist.Bernoulli(p).to_event(1))
        with ppl.plate("rows", len(y)):
            ppl.sample("hits", dist.Binomial(tries, p).to_event(1), obs=hits)
            ppl.sample("y", dist.Poisson(1 + 0.5 * on).to_event(1), obs=y)

    def p(m, q, data):
        yes = m.first_prior * prior + m.scale * data["hits"].sum(0) + m.swap(q["on"].mean)
        return zf.Beta(yes, m.second_prior * 3 * prior + (data["tries"] - data["hits"]).sum(0) + 1 - q["on"].mean)

    def on(m, q, data):
        fit = m.scale * m.swap(data["y"].sum(0)) * 0.4054651081081644 - len(data["y"]) / 2  # log 1.5
        return zf.Bernoulli(expit(m.second_prior * (q["p"].log_mean - q["p"].log_complement) + fit))

    tries, y = rng.poisson(size, (rows, 2)) + 2, rng.poisson(size, (rows, 2)) * np.array([1, 10]) + [1, 30]
    data = {"hits": rng.binomial(tries, [0.3, 0.6]), "tries": tries, "y": y}
    data = {name: array(values.astype(float)) for name, values in data.items()}
    return Case(
        program, data, {"p": zf.Beta(rows * size, 2 * rows * size), "on": zf.Bernoulli(0.5)}, {"p": p, "on": on}
    )


def update_of(one, start, site, mutation, dtype):
    def update(q, data):
        if mutation.stale:
            q = {name: factor if name == site else start[name] for name, factor in q.items()}
        q = {name: factor.map(lambda parameter: parameter.astype(dtype)) for name, factor in q.items()}
        return one.updates[site](mutation, q, {name: values.astype(dtype) for name, values in data.items()})

    return update


def sizes(rows, size, prior):
    return [("pyro", rows, size, prior), pytest.param("numpyro", rows, size, prior, marks=pytest.mark.slow)]


@pytest.mark.parametrize(
    ("framework", "rows", "size", "prior"),
    [
        *sizes(1, 1, 0.3),
        *sizes(1, 100_000, 1e-3),
        *sizes(200, 5, 1e-3),
        pytest.param("pyro", 11, 3, 2.0, marks=pytest.mark.slow),
        pytest.param("pyro", 3_000, 100_000, 0.3, marks=pytest.mark.slow),
        pytest.param("numpyro", 100_000, 3, 1e-3, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("maker", [factorization, mixture, switches], ids=lambda maker: maker.__name__)
def test_right_updates_pass_and_every_mutation_fails(maker, framework, rows, size, prior):
    rng = np.random.default_rng([rows, size])
    one = maker(**vars(FRAMEWORKS[framework]), rng=rng, rows=rows, size=size, prior=prior)
    problem, wrong = Problem(one.program, one.data, one.q, one.splits), []
    with np.errstate(all="ignore"):
        trials = Trials(problem, None, rng)
        for site in one.updates:
            for dtype in (np.float64, np.float32):
                for name, mutation in {"right": Mutation(), **MUTATIONS}.items():
                    if rows > 10_000 and name not in ("right", "half of the prior left out"):
                        continue  # the others are no harder to see on more rows
                    found = trials.update_finding(site, update_of(one, problem.q, site, mutation, dtype), draws=1)
                    if found.outcome != ("passed" if name == "right" else "failed"):
                        wrong.append((name, dtype.__name__, found))
    assert not wrong
