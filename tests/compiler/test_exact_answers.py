"""Programs whose posterior can be had by enumeration or integration, and constructs that people write."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import integrate, special, stats

import zipfact as zf
from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.engine import Engine
from zipfact.inference.compiler.rules import first_block
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Point

Y = np.array([0.3, 2.5, 1.9, -0.4, 1.1])
COUNTS = np.array([0, 5, 3, 1, 7])
LONG_RUN = zf.methods.Gibbs(chains=1, warmup=50, draws=3000)


def test_a_chain_with_known_parameters_is_exact():
    moves, means = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0.0, 2.0])

    def program(y):
        def step(state, value):
            state = sample("z", dist.Categorical(jnp.asarray(moves)[state]))
            sample("y", dist.Normal(jnp.asarray(means)[state]), obs=value)
            return state, None

        scan(step, 1, y)

    paths = np.array(list(product((0, 1), repeat=5)))
    weights = (moves[np.c_[np.ones(32, int), paths[:, :-1]], paths] * stats.norm.pdf(Y, means[paths])).prod(1)
    fit = zf.fit(zf.Custom(program), {"y": Y})
    assert fit.objective[-1] == pytest.approx(np.log(weights.sum()), rel=1e-12)
    assert fit.to_frames()["z"][1].tolist() == pytest.approx(weights @ paths / weights.sum())
    draws = zf.fit(zf.Custom(program), {"y": Y}, method=LONG_RUN).posterior.sites["z"][0]
    same = weights @ (paths[:, 1:] == paths[:, :-1]) / weights.sum()
    assert (draws[:, 1:] == draws[:, :-1]).mean(0) == pytest.approx(same, abs=0.035)


@pytest.mark.slow
@pytest.mark.parametrize("is_summed", [False, True])
def test_a_mixtures_sampler_has_the_exact_posterior(is_summed):
    shapes = np.array([1.0, 6.0])

    def program(counts):
        rate, choice = sample("rate", dist.Gamma(shapes)), dist.Categorical(jnp.array([0.4, 0.6]))
        with plate("rows", 5):
            law = (
                dist.MixtureSameFamily(choice, dist.Poisson(rate))
                if is_summed
                else dist.Poisson(rate[sample("z", choice)])
            )
            sample("counts", law, obs=counts)

    members = np.eye(2)[np.array(list(product((0, 1), repeat=5)))]
    shape, rate = shapes + COUNTS @ members, 1 + members.sum(1)
    weights = special.softmax((special.gammaln(shape) - shape * np.log(rate) + (rate - 1) * np.log([0.4, 0.6])).sum(1))
    draws = zf.fit(zf.Custom(program), {"counts": COUNTS}, method=LONG_RUN).posterior.sites["rate"][0]
    assert draws.mean(0) == pytest.approx(weights @ (shape / rate), abs=0.1)


@pytest.mark.parametrize(
    ("prior", "known"),
    [
        (dist.HalfCauchy(2.0), stats.halfcauchy(0, 2)),
        pytest.param(dist.Uniform(0.5, 2.0), stats.uniform(0.5, 1.5), marks=pytest.mark.slow),
        pytest.param(dist.LogNormal(0.0), stats.lognorm(1), marks=pytest.mark.slow),
    ],
)
def test_a_scalar_with_no_rule_has_the_evidence_and_the_moments_of_its_integral(prior, known):
    def program(y):
        sample("y", dist.Normal(0.0, sample("sd", prior)), obs=y)

    evidence, first, second = (
        integrate.quad(lambda sd, p=p: sd**p * known.pdf(sd) * stats.norm.pdf(Y, 0, sd).prod(), *known.support())[0]
        for p in range(3)
    )
    mean, sd = first / evidence, np.sqrt(second / evidence - (first / evidence) ** 2)
    fit = zf.fit(zf.Custom(program), {"y": Y})
    assert fit.objective[-1] == pytest.approx(np.log(evidence), abs=1e-4)
    assert [fit.to_frames(moment)["sd"].iloc[0, 0] for moment in ("mean", "sd")] == pytest.approx([mean, sd], rel=1e-3)
    draws = zf.fit(zf.Custom(program), {"y": Y}, method=LONG_RUN).posterior.sites["sd"]
    assert draws.mean() == pytest.approx(mean, abs=0.1 * sd)


@pytest.mark.slow
def test_the_sampler_goes_down_the_neck_of_a_funnel():
    noise = np.array([2.0, 3, 2, 4, 3])

    def program(y):
        effects = sample("effects", dist.Normal(0.0, sample("tau", dist.HalfCauchy(5.0))).expand([5]))
        sample("y", dist.Normal(effects, noise), obs=y)

    grid = np.linspace(-12, 6, 4000)
    chances = special.softmax(
        grid
        + stats.halfcauchy.logpdf(np.exp(grid), 0, 5)
        + stats.norm.logpdf(Y, 0, np.hypot(np.exp(grid)[:, None], noise)).sum(1)
    )
    draws = zf.fit(zf.Custom(program), {"y": Y}, method=LONG_RUN).posterior.sites["tau"]
    for edge in (-2, 0, 1):
        assert (np.log(draws) < edge).mean() == pytest.approx(chances[grid < edge].sum(), abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_finds_all_of_six_clusters(seed):
    rng, centres = np.random.default_rng(seed), 6.0 * np.array(list(product(range(3), range(2))))
    points = rng.normal(centres[rng.integers(6, size=1500)], 0.7)

    def program(points):
        shares, means = (
            sample("shares", dist.Dirichlet(jnp.ones(6))),
            sample("means", dist.Normal(0, 100).expand([6, 2])),
        )
        sd = sample("sd", dist.HalfCauchy(1.0).expand([6, 1]))
        with plate("rows", len(points)):
            z = sample("z", dist.Categorical(shares))
            sample("points", dist.Normal(means[z], sd[z]).to_event(1), obs=points)

    found = zf.fit(zf.Custom(program), {"points": points}).to_frames()["means"].to_numpy()
    assert np.linalg.norm(centres[:, None] - found, axis=-1).min(1).max() < 0.3


def normal(name, *shape):
    return sample(name, dist.Normal().expand(shape))


def gamma(name, *shape):
    return sample(name, dist.Gamma(2.0).expand(shape))


def autoregression():
    slopes = normal("slopes", 2)
    sample("y", dist.Normal(slopes[0] * Y[1:-1] + slopes[1] * Y[:-2], gamma("sd")), obs=Y[2:])


def contests():
    skill = normal("skill", 3)
    sample("won", dist.Bernoulli(1 / (1 + jnp.exp(skill[COUNTS % 3] - skill[COUNTS // 3]))), obs=1 * (Y > 0))


def change_point():
    is_early = jnp.arange(5) < sample("when", dist.DiscreteUniform(0, 4))
    sample("counts", dist.Poisson(jnp.where(is_early, gamma("before"), gamma("after"))), obs=COUNTS)


def mixture_by_logsumexp():
    each = dist.Normal(normal("mu", 2), jnp.sqrt(sample("v", dist.InverseGamma(2.0).expand([2])))).log_prob(Y[:, None])
    numpyro.factor("y", jax.nn.logsumexp(jnp.log(sample("w", dist.Dirichlet(jnp.ones(2)))) + each, -1))


def mixture_by_logaddexp():
    share, (low, high) = sample("share", dist.Beta(2.0, 2.0)), dist.Normal(normal("mu", 2, 1)).log_prob(Y)
    numpyro.factor("y", jnp.logaddexp(jnp.log(share) + low, jnp.log1p(-share) + high))


def normal_inverse_wishart():
    covariance = sample("covariance", dist.InverseWishart(5.0, jnp.eye(2)))
    mean = sample("mean", dist.MultivariateNormal(jnp.zeros(2), covariance / 0.1))
    sample("y", dist.MultivariateNormal(mean, covariance), obs=np.c_[Y, COUNTS])


def state_space():
    def step(level, value):
        level = sample("level", dist.Normal(0.9 * level))
        sample("y", dist.Normal(level), obs=value)
        return level, None

    scan(step, 0.0, Y)


def gate_by_logits():
    sample(
        "counts", dist.ZeroInflatedDistribution(dist.Poisson(gamma("rate")), gate_logits=normal("w") * Y), obs=COUNTS
    )


def reparameterised_and_scaled():
    with numpyro.handlers.reparam(config={"effect": numpyro.infer.reparam.LocScaleReparam(0)}):
        effect = sample("effect", dist.Normal(normal("mu"), sample("tau", dist.TruncatedCauchy(0.0, 5.0, low=0.0))))
    with numpyro.handlers.scale(scale=2.5):
        sample("y", dist.Normal(effect), obs=Y)


def overdispersed_by_logits():
    mean = gamma("theta", 5, 2) @ gamma("beta", 2)
    sample("counts", dist.NegativeBinomialLogits(2.0, jnp.log(mean) - np.log(2)), obs=COUNTS)


def scalar_cauchy():
    sample("y", dist.Normal(sample("mean", dist.Cauchy())), obs=Y)


def joined_and_reshaped():
    rates = jnp.concatenate([gamma("a", 2), gamma("b", 3)[::-1]]) * gamma("c", 5, 2).reshape(2, 5).sum(0)
    sample("counts", dist.Poisson(rates), obs=COUNTS)


CONSTRUCTS = [
    autoregression,
    contests,
    change_point,
    mixture_by_logsumexp,
    mixture_by_logaddexp,
    normal_inverse_wishart,
]
CONSTRUCTS += [state_space, gate_by_logits, reparameterised_and_scaled, joined_and_reshaped, scalar_cauchy]
CONSTRUCTS += [overdispersed_by_logits]


@pytest.mark.parametrize("program", CONSTRUCTS)
def test_a_construct_is_read_as_numpyro_reads_it(program):
    compiled, rng = Compiled(program, {}), np.random.default_rng(0)
    joint, rules = compiled.joint, compiled.rules
    values = {
        one.name: first_block(one, rules[one.name], joint.block_axes.get(one.name, 0), rng).draw(rng)
        for one in joint.variables
    }
    engine = Engine(joint, rules, Kernels())
    with jax.enable_x64(True):
        expected = float(jax.jit(lambda given: log_density(program, (), {}, given)[0])(values))
    assert engine.objective(engine.expectations({site: Point(one) for site, one in values.items()})) == pytest.approx(
        expected, rel=1e-9
    )
    assert np.diff(zf.fit(zf.Custom(program), {}, sweeps=10, tol=0).objective).min() > -1e-6
