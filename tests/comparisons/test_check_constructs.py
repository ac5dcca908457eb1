"""Each construct of NumPyro and Pyro is honoured or refused by name, and never taken for something else."""

from importlib import import_module
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import numpyro
import pyro
import pytest
import torch
from numpyro.contrib.control_flow import cond, scan
from scipy import integrate, stats

import zipfact as zf

from support import programs
from support.programs import FRAMEWORKS

Y = np.array([3.0, 0, 5, 2])
SEEN = np.array([True, False, True, True])
Q = {"rate": zf.Gamma(2, 1)}


@pytest.fixture(params=["pyro", pytest.param("numpyro", marks=pytest.mark.slow)])
def f(request):
    return framework(request.param)


def framework(name):
    handlers, reparam = numpyro.handlers if name == "numpyro" else pyro.poutine, import_module(f"{name}.infer.reparam")
    return SimpleNamespace(**vars(FRAMEWORKS[name]), name=name, handlers=handlers, reparam=reparam)


def with_a_rate(f, rest):
    return lambda y, seen: rest(f, f.ppl.sample("rate", f.dist.Gamma(2.0, 1.0)), y, seen)


def observe(f, rate, y, seen=None, **options):
    with f.ppl.plate("rows", len(y)):
        f.ppl.sample("y", f.dist.Poisson(rate), obs=y, **options)


def under(handler):
    def rest(f, rate, y, seen):
        with handler(f, y, seen):
            observe(f, rate, y)

    return rest


def subsampled(f, rate, y, seen):
    with f.ppl.plate("rows", len(y), subsample_size=2):
        f.ppl.sample("y", f.dist.Poisson(rate), obs=f.ppl.subsample(y, event_dim=0))


def with_a_param(f, rate, y, seen):
    observe(f, rate * f.xp.exp(f.ppl.param("log_time", f.xp.zeros(()))), y)


def conditioned(f, rate, y, seen):
    with f.handlers.condition(data={"y": y}), f.ppl.plate("rows", len(y)):
        f.ppl.sample("y", f.dist.Poisson(rate))


def intervened(f, rate, y, seen):
    with f.handlers.do(data={"time": 2 * f.xp.ones(())}), f.handlers.condition(data={"time": f.xp.ones(())}):
        time = f.ppl.sample("time", f.dist.Gamma(1.0, 1.0))
    observe(f, rate * time, y)


def by_method(f, rate, y, seen):
    f.ppl.sample("y", f.dist.Poisson(rate).mask(seen).to_event(1), obs=y)


def in_a_loop(f, rate, y, seen):
    for row in pyro.markov(range(len(y))) if f.name == "pyro" else range(len(y)):
        f.ppl.sample(f"y.{row}", f.dist.Poisson(rate), obs=y[row])


MASKED = under(lambda f, y, seen: f.handlers.mask(mask=seen))
HONOURED = {
    "mask handler": (MASKED, 12, 4),
    "mask method": (by_method, 12, 4),
    "scale": (under(lambda f, y, seen: f.handlers.scale(scale=0.5)), 7, 3),
    "condition": (conditioned, 12, 5),
    "do": (intervened, 12, 9),
    "block of an observation": (under(lambda f, y, seen: f.handlers.block(hide=["y"])), 2, 1),
    "param": (with_a_param, 12, 5),
    "loop, markov and dotted names": (in_a_loop, 12, 5),
    "factor": (lambda f, rate, y, seen: f.ppl.factor("y", y.sum() * f.xp.log(rate) - 4 * rate), 12, 5),
}


@pytest.mark.parametrize("construct", HONOURED)
def test_what_is_honoured_gives_the_right_update(f, construct):
    rest, shape, rate = HONOURED[construct]
    y = np.where(SEEN, Y, np.nan) if "mask" in construct else Y
    derived = zf.derive(with_a_rate(f, rest), {"y": y, "seen": SEEN}, Q, "rate")
    assert (derived.shape, derived.rate) == pytest.approx((shape, rate))


def sometimes(f, rate, y, seen):
    if rate > 1:
        f.ppl.sample("extra", f.dist.Normal(0.0, 1.0))


def twice(f, rate, y, seen):
    f.ppl.sample("rate", f.dist.Gamma(2.0, 1.0))


def hidden(f, rate, y, seen):
    with f.handlers.block():
        time = f.ppl.sample("time", f.dist.Gamma(2.0, 1.0))
    observe(f, rate * time, y)


def in_scan(f, rate, y, seen):
    scan(lambda last, _: (numpyro.sample("level", f.dist.Normal(last, 1.0)), None), 0.0, y)


def in_cond(f, rate, y, seen):
    def branch(_):
        return numpyro.sample("level", f.dist.Normal(0.0, 1.0))

    cond(rate > 1, branch, branch, None)


def substituted(f, rate, y, seen):
    with numpyro.handlers.substitute(data={"time": 2.0}):
        numpyro.sample("time", f.dist.Gamma(2.0, 1.0))


BOTH = ("numpyro", "pyro")
REFUSED = [
    (subsampled, BOTH, "subsample_size in the plate 'rows'"),
    (lambda f, rate, y, seen: observe(f, rate, y, obs_mask=seen), BOTH, "obs_mask"),
    (lambda f, rate, y, seen: observe(f, rate, y + 0.5), BOTH, r"'y' observes 3.5 at \[0\].* outside the support"),
    (lambda f, rate, y, seen: observe(f, rate, y * np.nan), BOTH, "'y' observes nan"),
    (lambda f, rate, y, seen: f.ppl.sample("y", f.dist.Bernoulli(0.5), obs=y[3]), BOTH, "'y' observes 2"),
    (lambda f, rate, y, seen: f.ppl.sample("x", f.dist.Uniform(0.0, 2 * rate)), BOTH, "support of the latent site 'x'"),
    (lambda f, rate, y, seen: f.ppl.sample("x", f.dist.Delta(rate)), BOTH, "'x' is a Delta"),
    (sometimes, BOTH, "branch on a latent decides whether the program samples 'extra'"),
    (twice, BOTH, "unique names|Multiple sample sites"),
    (hidden, BOTH, "blocked site"),
    (in_scan, ["numpyro"], "inside scan"),
    (in_cond, ["numpyro"], "inside cond"),
    (substituted, ["numpyro"], "substitute"),
    (lambda *_: numpyro.primitives.mutable("state", 0.0), ["numpyro"], "mutable"),
    (lambda *_: numpyro.module("net", (lambda *_: (None, 1.0), print), (1,)), ["numpyro"], "module"),
    (lambda f, rate, y, seen: observe(f, rate, y[torch.randperm(4)[:2]]), ["pyro"], "random draws"),
    (lambda f, *_: pyro.sample("x", f.dist.Normal(0.0, 1.0), (3,)), ["pyro"], "sample_shape"),
]


@pytest.mark.parametrize(
    ("name", "rest", "message"),
    [
        pytest.param(name, rest, words, id=f"{name}: {words}", marks=[pytest.mark.slow] * (name != names[-1]))
        for rest, names, words in REFUSED
        for name in names
    ],
)
def test_what_is_not_is_refused_by_name(name, rest, message):
    with pytest.raises(zf.InputError, match=message):
        zf.derive(with_a_rate(framework(name), rest), {"y": Y, "seen": SEEN}, Q, "rate")


@pytest.mark.parametrize("rest", [subsampled, sometimes], ids=lambda rest: rest.__name__)
def test_every_checker_and_method_refuses_alike(rest):
    program, data = with_a_rate(framework("pyro"), rest), {"y": Y, "seen": SEEN}
    attempts = [
        lambda: zf.check_updates(program, data, Q, {"rate": print}),
        lambda: zf.check_gibbs(program, data, {"rate": print}),
        *(
            lambda method=method: zf.fit(zf.Custom(program, Q), data, method=method)
            for method in ("cavi", "pyro-nuts", "numpyro-svi", "numpyro-nuts")
        ),
    ]
    for attempt in attempts:
        with pytest.raises(zf.InputError, match=r"subsample_size|branch on a latent"):
            attempt()


def test_observations_may_be_inside_scan():
    def rest(f, rate, y, seen):
        scan(lambda last, one: (numpyro.sample("y", f.dist.Poisson(rate * (1 + last)), obs=one), None), 0.0, y)

    derived = zf.derive(with_a_rate(framework("numpyro"), rest), {"y": Y, "seen": SEEN}, Q, "rate")
    assert (derived.shape, derived.rate) == pytest.approx((12, 1 + 4 + 8))


def test_a_reparameterised_program_is_read_in_its_new_sites(f):
    def program(y):
        with f.handlers.reparam(config={"mean": f.reparam.LocScaleReparam(0.0)}):
            mean = f.ppl.sample("mean", f.dist.Normal(f.xp.ones(()), 2.0))
        f.ppl.sample("y", f.dist.Normal(mean, 1.0), obs=y)

    data, right = {"y": np.array(6.0)}, lambda values, data, rng: zf.Normal(0.4 * (data["y"] - 1), 5**-0.5)
    assert zf.derive(program, data, {"mean_decentered": zf.Normal(0, 1)}, "mean_decentered").mean == pytest.approx(2)
    assert zf.check_gibbs(program, data, {"mean_decentered": right}, draws=100).passed


def test_scope_and_enumeration_change_nothing(f):
    def program(y):
        with (
            numpyro.handlers.scope(prefix="a")
            if f.name == "numpyro"
            else import_module("pyro.contrib.autoname").scope(prefix="a")
        ):
            on = f.ppl.sample("on", f.dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        f.ppl.sample("y", f.dist.Normal(1.0 * on, 1.0), obs=y)

    derived = zf.derive(program, {"y": np.array(1.5)}, {"a/on": zf.Bernoulli(0.5)}, "a/on")
    assert derived.probs == pytest.approx(1 / (1 + np.exp(-1)))


def test_a_param_has_its_value_in_pyros_store_and_cavi_does_not_pretend_to_learn_it():
    program, data = with_a_rate(framework("pyro"), with_a_param), {"y": Y, "seen": SEEN}
    with pyro.get_param_store().scope():
        pyro.param("log_time", torch.tensor(np.log(3)))
        result = zf.check_updates(program, data, Q, {"rate": lambda q, data: zf.Gamma(12, 13)})
        assert (result.passed, result.notes) == (True, ["The param 'log_time' was held at its current value."])
        assert list(pyro.get_param_store()) == ["log_time"]
    with pytest.raises(zf.InputError, match="param 'log_time'"):
        zf.fit(zf.Custom(program, Q), data)


@pytest.mark.parametrize("hidden", [0, 99, np.nan])
def test_the_masked_cells_of_a_split_are_unknown(f, hidden):
    one, known = programs.case(programs.bpf, f.name), np.arange(20).reshape(5, 4) % 3 > 0

    def program(r, known):
        theta = f.ppl.sample("theta", f.dist.Gamma(0.3, 0.5).expand([5, 3]).to_event(2))
        beta = f.ppl.sample("beta", f.dist.Gamma(0.8, 1.1).expand([4, 3]).to_event(2))
        f.ppl.sample("x", f.dist.Poisson(theta[:, None] * beta).to_event(1).mask(known))

    r = np.where(known, one.data["r"], hidden)
    data, q = {"r": r, "known": known}, one.q | {"x": zf.Multinomial(r, 1 / 3)}
    updates = {
        "theta": lambda q, data: zf.Gamma(0.3 + q["x"].mean.sum(1), 0.5 + known @ q["beta"].mean),
        "beta": one.updates["beta"],  # which takes every cell for known
        "x": one.updates["x"],
    }
    assert zf.check_updates(program, data, q, updates, splits={"x": "r"}).failed == ["beta"]
    fit = zf.fit(zf.Custom(program, {site: q[site] for site in ("theta", "beta")}, splits={"x": "r"}), data)
    theta, beta = (fit.posterior.factors[site] for site in ("theta", "beta"))
    assert fit.converged
    np.testing.assert_allclose(theta.rate, 0.5 + known @ beta.mean, 1e-3)
    np.testing.assert_allclose(theta.shape.sum(1), 0.9 + np.where(known, r, 0).sum(1))


def test_a_masked_latent_with_no_data_has_no_update(f):
    def program(seen):
        f.ppl.sample("mean", f.dist.Normal(0.0, 1.0).mask(seen))

    with pytest.raises(zf.InputError, match="Under its mask"):
        zf.derive(program, {"seen": SEEN}, {"mean": zf.Normal(0, 1)}, "mean")


def bounded(f, rate, y, seen):
    f.ppl.sample("y", f.dist.Uniform(0.0, rate).expand([4]).to_event(1), obs=y)


def test_a_support_that_depends_on_a_latent_gives_no_conjugate_update(f):
    program, data, far = with_a_rate(f, bounded), {"y": Y, "seen": SEEN}, {"rate": zf.Gamma(1e6, 1)}
    with pytest.raises(zf.InputError, match="the support of 'y' depends on a latent"):
        zf.derive(program, data, far, "rate")
    with pytest.raises(zf.InputError, match="support of 'y' depends on a latent"):
        zf.fit(zf.Custom(program, far), data, method=f"{f.name}-svi")


def test_a_support_that_depends_on_an_indicator_rules_its_state_out(f):
    def program(y):
        wide = f.ppl.sample("wide", f.dist.Bernoulli(0.5).expand([4]).to_event(1))
        f.ppl.sample("y", f.dist.Uniform(-1.0, 2.5 + 3.5 * wide).to_event(1), obs=y)

    derived = zf.derive(program, {"y": Y}, {"wide": zf.Bernoulli(0.5)}, "wide")
    np.testing.assert_allclose(derived.probs, [1, 1 / 3, 1, 1 / 3])


def branching(f, rate, y, seen):
    observe(f, rate if rate < 2 else 3 * rate, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "rest", "start", "log_likelihood"),
    [
        ("numpyro-nuts", bounded, 7, lambda rate: np.where(rate > 5, -4 * np.log(rate), -np.inf)),
        (
            "pyro-nuts",
            branching,
            3,
            lambda rate: stats.poisson.logpmf(Y[:, None], np.where(rate < 2, rate, 3 * rate)).sum(0),
        ),
        ("pyro-svi", subsampled, 1, lambda rate: stats.poisson.logpmf(Y[:, None], rate).sum(0)),
        ("numpyro-svi", subsampled, 1, lambda rate: stats.poisson.logpmf(Y[:, None], rate).sum(0)),
    ],
    ids=["support", "branch", "subsample in Pyro", "subsample in NumPyro"],
)
@pytest.mark.filterwarnings("ignore::zipfact.FitWarning")
def test_a_generic_method_behaves_as_the_plain_library(method, rest, start, log_likelihood):
    rates = np.linspace(0.01, 30, 30_000)
    density = stats.gamma.pdf(rates, 2) * np.exp(log_likelihood(rates))
    wanted = integrate.trapezoid(rates * density) / integrate.trapezoid(density)
    custom = zf.Custom(with_a_rate(framework(method.split("-")[0]), rest), {"rate": zf.Gamma(start, 1)})
    chosen = zf.methods.PyroNUTS(chains=1, max_tree_depth=4) if method == "pyro-nuts" else method
    fit = zf.fit(custom, {"y": Y, "seen": SEEN}, method=chosen, sweeps=600)
    assert fit.to_frames()["rate"]["mean"].item() == pytest.approx(wanted, rel=0.1)


def test_numpyro_cannot_trace_a_branch_and_says_so():
    custom = zf.Custom(with_a_rate(framework("numpyro"), branching), Q)
    with pytest.raises(zf.InputError, match="branches in Python on a latent"):
        zf.fit(custom, {"y": jnp.asarray(Y), "seen": SEEN}, method="numpyro-nuts")
