"""Programs as a textbook writes them, each with small data. They are bound to NumPyro or Pyro by `Kit`."""

from functools import cache

import numpy as np
from scipy import sparse

U, I, K, N = 9, 7, 3, 40  # noqa: E741


class Kit:
    """The few names by which the two frameworks differ."""

    def __init__(self, framework):
        self.framework = framework
        if framework == "numpyro":
            import jax
            import numpyro

            self.ppl, self.dist, self.xp, self.sigmoid = numpyro, numpyro.distributions, jax.numpy, jax.nn.sigmoid
            self.mask = numpyro.handlers.mask
        else:
            import pyro
            import torch

            self.ppl, self.dist, self.xp, self.sigmoid = pyro, pyro.distributions, torch, torch.sigmoid
            self.mask = pyro.poutine.mask
        self.sample, self.plate = self.ppl.sample, self.ppl.plate

    def array(self, name, distribution, *shape):
        return self.sample(name, distribution.expand(shape).to_event(len(shape)))

    def gamma(self, name, *shape):
        return self.array(name, self.dist.Gamma(1.3, 0.9), *shape)

    def normal(self, name, *shape):
        return self.array(name, self.dist.Normal(0.0, 2.0), *shape)

    def observe(self, name, distribution, value):
        self.sample(name, distribution.to_event(len(distribution.batch_shape)), obs=value)


GALLERY = {}


def program(function):
    GALLERY[function.__name__] = function
    return function


@cache
def data_of_gallery():
    rng = np.random.default_rng(0)
    r = rng.poisson(rng.gamma(1, 1, (U, K)) @ rng.gamma(1, 0.5, (K, I))).astype(float)
    x = rng.normal(size=(N, K)) + 0.5
    known = rng.random((U, I)) < 0.8
    user, item = rng.integers(U, size=N), rng.integers(I, size=N)
    z = rng.integers(2, size=N)
    return {
        "r": r,
        "s": rng.poisson(1.0, (I, I)).astype(float),
        "present": (r > 0).astype(float),
        "gaps": np.where(known, r, np.nan),
        "known": known,
        "days": rng.uniform(1, 3, U),
        "shown": np.maximum(rng.uniform(0.5, 2, (U, I)) - 1, 0),
        "traits": rng.random((I, 2)),
        "group": rng.integers(K, size=U),
        "user": user,
        "item": item,
        "counts": rng.poisson(np.where(z, 9.0, 1.0)).astype(float),
        "x": x,
        "y": x @ [1.0, -1.0, 0.5] + 2 + rng.normal(size=N),
        "yes": (rng.random(N) < 1 / (1 + np.exp(-x[:, 0]))).astype(float),
        "two": rng.normal(np.where(z, 3.0, -3.0)),
        "points": rng.normal(np.where(z, 3.0, -3.0)[:, None], size=(N, 2)),
        "ratings": rng.normal(3, 1, (U, I)).clip(0.5, 5),
    }


def bound(name, framework="numpyro", as_sparse=False):
    """A program of the gallery, and the data that it takes."""
    function, kit = GALLERY[name], Kit(framework)
    wanted = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    data = {key: data_of_gallery()[key] for key in wanted}
    if as_sparse:
        data |= {key: sparse.csr_array(data[key]) for key in data.keys() & {"r", "s", "present", "shown"}}
    return (lambda **given: function(kit, **given)), data


def moments_of(fit):
    return np.concatenate([np.ravel(one) for moment in ("mean", "sd") for one in fit.to_frames(moment).values()])


@program
def factorization(m, r):
    m.observe("r", m.dist.Poisson(m.gamma("theta", U, K) @ m.gamma("beta", I, K).T), r)


@program
def hierarchy_in_plates(m, r):
    users, items = m.plate("users", U, dim=-2), m.plate("items", I, dim=-1)
    with users:
        activity = m.sample("activity", m.dist.Gamma(2.0, 2.0))
        theta = m.sample("theta", m.dist.Gamma(0.6, activity[..., None]).expand([U, 1, K]).to_event(1))
    with items:
        beta = m.sample("beta", m.dist.Gamma(0.6, 1.0).expand([K]).to_event(1))
    with users, items:
        m.sample("r", m.dist.Poisson((theta * beta).sum(-1)), obs=r)


@program
def offsets_and_exposures(m, r, days):
    rate = m.gamma("theta", U, K) @ m.gamma("beta", K, I) + m.gamma("u", U)[:, None] + m.gamma("v", I) + 0.1
    m.observe("r", m.dist.Poisson(days[:, None] * rate * m.gamma("level")), r)


@program
def covariates_and_groups(m, r, traits, group):
    theta = m.gamma("theta", U, K) * m.gamma("by_group", K, K)[group]
    rate = m.xp.einsum("uk,k,ik->ui", theta, m.gamma("w", K), m.gamma("beta", I, K))
    m.observe("r", m.dist.Poisson(rate + m.gamma("liking", U, 2) @ traits.T), r)


@program
def cell_covariate(m, r, shown):
    m.observe("r", m.dist.Poisson(m.gamma("theta", U, K) @ m.gamma("beta", I, K).T + m.gamma("w") * shown), r)


@program
def three_ways(m, counts, user, item, yes):
    rate = (
        m.gamma("theta", U, 20)[user] * m.gamma("beta", I, 20)[item] * m.gamma("season", 2, 20)[user * item % 2]
    ).sum(-1)
    m.observe("counts", m.dist.Poisson(rate * (1 + yes)), counts)


@program
def corrected_items(m, r):
    rate = m.gamma("theta", U, K) @ (m.gamma("beta", I, K) + 0.5 * m.gamma("correction", I, K)).T
    m.observe("r", m.dist.Poisson(rate + m.gamma("v", I) + 0.1), r)


@program
def pairwise_interactions(m, counts, user, item, yes):
    day, theta = user * item % 4, m.gamma("theta", U, 20)[user]
    rate = (theta * m.gamma("beta", I, 20)[item] + theta * m.gamma("season", 4, 20)[day]).sum(-1)
    m.observe("counts", m.dist.Poisson(rate + m.gamma("w", U)[user] * yes + m.gamma("v", 3)[item % 3]), counts)


@program
def shared_factors_and_a_square_table(m, r, s):
    beta = m.gamma("beta", I, K)
    m.observe("r", m.dist.Poisson(m.gamma("theta", U, K) @ beta.T), r)
    m.observe("s", m.dist.Poisson(m.gamma("gamma", I, K) @ beta.T), s)


@program
def masked(m, gaps, known):
    rate = m.gamma("theta", U, K) @ m.gamma("beta", I, K).T
    m.sample("r", m.dist.Poisson(rate).mask(known).to_event(2), obs=gaps)


@program
def long_form(m, counts, user, item):
    theta, beta = m.gamma("theta", U, K), m.gamma("beta", I, K)
    with m.plate("pairs", len(counts)):
        m.sample("counts", m.dist.Poisson((theta[user] * beta[item]).sum(-1)), obs=counts)


@program
def dirichlet_items(m, r):
    beta = m.array("beta", m.dist.Dirichlet(m.xp.ones(I) * 0.7), K)
    m.observe("r", m.dist.Poisson(m.gamma("theta", U, K) @ beta), r)


@program
def dirichlet_users(m, r):
    theta = m.array("theta", m.dist.Dirichlet(m.xp.ones(K) * 0.7), U)
    m.observe("r", m.dist.Poisson(theta @ m.gamma("beta", K, I)), r)


@program
def learnt_shape(m, r):
    theta = m.array("theta", m.dist.Gamma(m.sample("shape", m.dist.Exponential(1.0)), 1.0), U, K)
    m.observe("r", m.dist.Poisson(theta @ m.gamma("beta", K, I)), r)


@program
def bernoulli_link(m, present):
    m.observe("r", m.dist.Bernoulli(1 - m.xp.exp(-m.gamma("theta", U, K) @ m.gamma("beta", K, I))), present)


@program
def zero_inflated_factors(m, r):
    gate, rate = m.array("gate", m.dist.Beta(2.0, 3.0), I), m.gamma("theta", U, K) @ m.gamma("beta", K, I)
    m.observe("r", m.dist.ZeroInflatedPoisson(gate=gate, rate=rate), r)


@program
def zero_inflation_by_indicators(m, r):
    exposed = m.array("exposed", m.dist.Bernoulli(m.sample("p", m.dist.Beta(2.0, 2.0))), U, I)
    m.observe("r", m.dist.Poisson(exposed * (m.gamma("theta", U, K) @ m.gamma("beta", K, I))), r)


@program
def negative_binomial(m, r):
    mean, shape = m.gamma("theta", U, K) @ m.gamma("beta", K, I), m.gamma("shape")
    m.observe("r", m.dist.GammaPoisson(shape, shape / mean), r)


@program
def lda_of_counts(m, r):
    theta = m.array("theta", m.dist.Dirichlet(m.xp.ones(K)), U)
    beta = m.array("beta", m.dist.Dirichlet(m.xp.ones(I) / 2), K)
    total = r.sum(-1) if m.framework == "numpyro" else 100
    m.observe("r", m.dist.Multinomial(total, probs=theta @ beta), r)


@program
def lda_of_tokens(m, user, item):
    theta = m.array("theta", m.dist.Dirichlet(m.xp.ones(K)), U)
    beta = m.array("beta", m.dist.Dirichlet(m.xp.ones(I) / 2), K)
    with m.plate("tokens", N):
        m.sample("word", m.dist.Categorical(beta[m.sample("z", m.dist.Categorical(theta[user]))]), obs=item)


@program
def poisson_mixture(m, counts):
    shares, rate = m.sample("shares", m.dist.Dirichlet(m.xp.ones(2))), m.gamma("rate", 2)
    with m.plate("rows", N):
        m.sample("counts", m.dist.Poisson(rate[m.sample("z", m.dist.Categorical(shares))]), obs=counts)


@program
def mixture_by_where(m, two):
    p, low, high, sd = m.sample("p", m.dist.Beta(2.0, 2.0)), m.normal("low"), m.normal("high"), m.gamma("sd")
    with m.plate("rows", N):
        z = m.sample("z", m.dist.Bernoulli(p))
        m.sample("y", m.dist.Normal(m.xp.where(z == 1, high, low), m.xp.where(z == 1, sd, 1.0)), obs=two)


@program
def summed_mixture(m, two):
    p, mu, sd = m.sample("p", m.dist.Beta(5.0, 5.0)), m.normal("mu", 2), m.array("sd", m.dist.HalfNormal(2.0), 2)
    mixture = m.dist.MixtureSameFamily(m.dist.Categorical(m.xp.stack([p, 1 - p])), m.dist.Normal(mu, sd))
    with m.plate("rows", N):
        m.sample("y", mixture, obs=two)


@program
def wishart_mixture(m, points):
    shares, mu = m.sample("shares", m.dist.Dirichlet(m.xp.ones(2))), m.normal("mu", 2, 2)
    if m.framework == "numpyro":
        precision = m.array("precision", m.dist.Wishart(3.0, m.xp.eye(2)), 2)
    else:
        precision = m.sample("precision", m.dist.Wishart(3 * m.xp.ones(2), m.xp.eye(2).expand(2, 2, 2)).to_event(1))
    with m.plate("rows", N):
        z = m.sample("z", m.dist.Categorical(shares))
        m.sample("points", m.dist.MultivariateNormal(mu[z], precision_matrix=precision[z]), obs=points)


@program
def regression(m, x, y):
    variance = m.sample("variance", m.dist.InverseGamma(2.0, 2.0))
    m.observe("y", m.dist.Normal(m.normal("intercept") + x @ m.normal("w", K), m.xp.sqrt(variance)), y)


@program
def robust_regression(m, x, y):
    w, degrees = m.array("w", m.dist.Cauchy(0.0, 2.5), K), m.sample("degrees", m.dist.Gamma(2.0, 0.1))
    m.observe(
        "y", m.dist.StudentT(degrees, w[0] + w[1] * x[:, 1] + w[2] * x[:, 0], m.sample("sd", m.dist.HalfCauchy(2.0))), y
    )


@program
def varying_intercepts(m, x, y, user):
    tau, sd = m.sample("tau", m.dist.HalfCauchy(5.0)), m.sample("sd", m.dist.Uniform(0.0, 20.0))
    a = m.array("a", m.dist.Normal(m.normal("mu"), tau), U)
    m.observe("y", m.dist.Normal(a[user] + x @ m.normal("w", K), sd), y)


@program
def non_centred(m, y, user):
    a = m.normal("mu") + m.sample("tau", m.dist.HalfNormal(5.0)) * m.normal("raw", U)
    m.observe("y", m.dist.Normal(a[user], m.gamma("precision") ** -0.5), y)


@program
def logistic_regression(m, x, yes):
    m.observe("yes", m.dist.Bernoulli(logits=m.normal("intercept") + x @ m.normal("w", K)), yes)


@program
def logistic_by_probs(m, x, yes):
    m.observe("yes", m.dist.Binomial(3, probs=m.sigmoid(x @ m.normal("w", K))), 2 * yes)


@program
def normal_factorization(m, ratings, known):
    mean = m.normal("p", U, 2) @ m.normal("v", 2, I) + m.normal("bias", I)
    m.sample(
        "ratings", m.dist.Normal(mean, m.sample("sd", m.dist.HalfNormal(1.0))).mask(known).to_event(2), obs=ratings
    )


@program
def scalar_poisson_regression(m, x, counts):
    m.observe("counts", m.dist.Poisson(m.xp.exp(m.normal("a") + m.normal("b") * x[:, 0])), counts)


@program
def beta_binomial(m, yes, user):
    p = m.array("p", m.dist.Beta(m.gamma("a"), m.gamma("b")), U)
    m.observe("yes", m.dist.Bernoulli(p[user]), yes)


@program
def hidden_markov(m, two):
    from numpyro.contrib.control_flow import scan

    moves, mu = m.array("moves", m.dist.Dirichlet(m.xp.ones(2)), 2), m.normal("mu", 2)

    def step(carry, value):
        state, time = carry
        state = m.sample("z", m.dist.Categorical(moves[state]))
        with m.mask(mask=time < N - 2):
            m.sample("y", m.dist.Normal(mu[state], 1.0), obs=value)
        return (state, time + 1), None

    scan(step, (0, 0), two)


ONLY_NUMPYRO = ("hidden_markov",)
