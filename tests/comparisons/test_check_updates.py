"""The checker on plain programs: right updates pass, and each error fails at its own site."""

import runpy
from dataclasses import replace
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pyro
import pytest
import torch
from scipy import integrate, optimize, sparse, stats
from scipy.special import gammaln, xlogy

import zipfact as zf
from zipfact.inference.elementwise import operations
from zipfact.inference.elementwise.problem import Problem

from support import ROOT, programs
from support.programs import case


def check(one, **options):
    return zf.check_updates(*one[:4], splits=one.splits, **options)


def scaled(update, parameter, by):
    def wrong(q, data):
        right = update(q, data)
        return replace(right, **{parameter: by * np.asarray(getattr(right, parameter))})

    return wrong


@pytest.mark.parametrize("framework", [pytest.param("numpyro", marks=pytest.mark.slow), "pyro"])
@pytest.mark.parametrize(
    "maker", [programs.hierarchy, programs.zipf, programs.regression, programs.spike_and_slab], ids=lambda m: m.__name__
)
def test_right_updates_pass_and_an_error_of_one_percent_fails_at_its_site_alone(maker, framework):
    one = case(maker, framework)
    result = check(one)
    assert (result.passed, result.failed, result.inconclusive) == (True, [], [])
    for site in list(one.updates)[:2]:
        parameter = list(one.q[site].parameters)[-1]
        result = check(one._replace(updates=one.updates | {site: scaled(one.updates[site], parameter, 0.99)}))
        assert (bool(result), result.failed, result.inconclusive) == (False, [site], [])
        assert {"scale": "sd"}.get(parameter, parameter) in str(result)


def check_rate(update, y, prior=0.3, rows=None, **options):
    """Of a Poisson rate. With `rows`, the program takes no other number of them."""

    def program(y):
        rate = pyro.sample("rate", pyro.distributions.Gamma(prior, prior))
        with pyro.plate("rows", rows or len(y)):
            pyro.sample("y", pyro.distributions.Poisson(rate), obs=y)

    updates = {"rate": lambda q, data: zf.Gamma(*update(data["y"]))} if update else {}
    return zf.check_updates(program, {"y": np.array(y, float)}, {"rate": zf.Gamma(1, 1)}, updates, **options)


@pytest.mark.parametrize("tolerance", [None, 1e-12, 1e-3])
def test_whole_numbers_are_not_taken_for_float32(tolerance):
    result = check_rate(lambda y: (y.sum(), 1.3), [5000], tolerance=tolerance)
    assert result.failed == ["rate"]
    assert "shape is 5000, derived 5000.3, a relative error of 6.0e-05" in str(result)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_tolerance_is_obeyed_in_any_precision(dtype):
    def off(y):
        return dtype((0.3 + y.sum()) * (1 + 1e-5)), 1.3

    assert check_rate(off, [5000], tolerance=5e-6).failed == ["rate"]
    assert check_rate(off, [5000], tolerance=2e-5).findings[0][1:] == ("passed", "the derived update, to 1e-05")


MANY = np.random.default_rng(0).poisson(1e5, 2000)


@pytest.mark.parametrize("rows", [None, len(MANY)], ids=["in the update", "in the program too"])
def test_where_the_size_is_written_in_a_right_update_passes_and_a_dropped_prior_fails(rows):
    for dtype in (np.float64, np.float32):
        right = check_rate(lambda y, dtype=dtype: (dtype(1e-3 + MANY.sum()), dtype(2000.001)), MANY, 1e-3, rows)
        assert right.passed
        assert "could not be tried on less data" in right.notes[0]
    wrong = check_rate(lambda y: (MANY.sum(), 2000.001), MANY, 1e-3, rows)
    assert "the prior's share of the shape is missing" in wrong.findings[0].detail


@pytest.mark.parametrize(("share", "passes"), [(1, True), (0, False)])
def test_an_elbo_that_lacks_a_small_term_of_the_prior_fails_on_any_data(share, passes):
    def elbo(q, data):
        rate, y = q["rate"], data["y"]
        prior = 1e-3 * np.log(1e-3) - gammaln(1e-3) + (1e-3 - 1) * rate.log_mean - share * 1e-3 * rate.mean
        entropy = stats.gamma.entropy(rate.shape, scale=1 / rate.rate)
        return (y * rate.log_mean - rate.mean - gammaln(y + 1)).sum() + prior + entropy

    assert check_rate(None, MANY, 1e-3, elbo=elbo).passed == passes


def test_a_narrow_q_hides_no_missing_variance_and_an_infinite_moment_fails_no_right_update():
    def program(y):
        mean = pyro.sample("mean", pyro.distributions.Normal(0.0, 1.0))
        precision = pyro.sample("precision", pyro.distributions.Gamma(1.0, 1.0))
        variance = pyro.sample("variance", pyro.distributions.Gamma(1.0, 1.0))
        pyro.sample("y", pyro.distributions.Normal(mean, (variance / precision) ** 0.5), obs=y)

    def precision(q, data, share=1):
        squares = (data["y"] - q["mean"].mean) ** 2 + share * q["mean"].variance
        return zf.Gamma(1.5, 1 + squares * q["variance"].rate / (q["variance"].shape - 1) / 2)

    data = {"y": np.array(3.0)}
    q = {"mean": zf.Normal(1, 1e-6), "precision": zf.Gamma(1, 1), "variance": zf.Gamma(0.5, 1)}
    assert zf.check_updates(program, data, q, {"precision": precision}).passed
    with pytest.raises(zf.InputError, match="no proper optimum"):
        zf.derive(program, data, q, "precision")
    wrong = zf.check_updates(
        program, data, q | {"variance": zf.Gamma(5, 1)}, {"precision": partial(precision, share=0)}
    )
    assert wrong.findings[0].detail.startswith("at a broad q, rate is")


def test_a_failure_shows_the_given_value_beside_the_derived_one():
    one = case(programs.hierarchy, "pyro")
    result = check(one._replace(updates={"scale": scaled(one.updates["scale"], "shape", 2)}))
    assert result.findings[0].detail == "shape is 23, derived 11.5"
    assert result.notes == ["No update was given for 'rate'."]


@pytest.mark.parametrize("maker", [programs.bpf, programs.regression], ids=lambda m: m.__name__)
def test_derive_gives_the_hand_written_update(maker):
    one = case(maker, "pyro")
    problem = Problem(one.program, one.data, one.q, one.splits)
    for site, update in one.updates.items():
        derived = zf.derive(one.program, one.data, one.q, site, splits=one.splits)
        for name, value in problem.call(update, problem.q).parameters.items():
            np.testing.assert_allclose(derived.parameters[name], value, rtol=1e-10)


def collapsed_elbo(q, data):
    theta, beta, r = q["theta"], q["beta"], data["r"]
    total = (xlogy(r, theta.geometric_mean @ beta.geometric_mean.T) - theta.mean @ beta.mean.T - gammaln(r + 1)).sum()
    for factor, shape, rate in ((theta, 0.3, 0.5), (beta, 0.8, 1.1)):
        prior = shape * np.log(rate) - gammaln(shape) + (shape - 1) * factor.log_mean - rate * factor.mean
        total += (prior + stats.gamma.entropy(factor.shape, scale=1 / factor.rate)).sum()
    return total


def test_a_split_that_q_leaves_out_is_held_at_its_optimum_and_an_elbo_is_checked():
    one = case(programs.bpf, "pyro")
    full = one.updates
    one = one._replace(
        q={site: one.q[site] for site in ("theta", "beta")},
        updates={"theta": lambda q, data: full["theta"]({**q, "x": full["x"](q, data)}, data)},
    )
    assert check(one, elbo=collapsed_elbo).passed
    result = check(one, elbo=lambda q, data: collapsed_elbo(q, data) + 0.01)
    assert result.failed == ["elbo"]
    assert "a constant is off" in str(result)
    assert zf.derive(*one[:3], "x", splits=one.splits).mean.sum(-1) == pytest.approx(one.data["r"].numpy())


def test_updates_may_work_in_any_array_library_and_in_float32():
    one = case(programs.hierarchy, "pyro")
    updates = {
        "rate": lambda q, data: zf.Gamma(torch.add(torch.as_tensor(data["y"]), 1.8), data["t"] + q["scale"].mean),
        "scale": lambda q, data: zf.Gamma(11.5, 1.3 + jnp.asarray(q["rate"].mean, jnp.float32).sum()),
    }
    q = {"rate": zf.Gamma(torch.ones(6), jnp.ones(6)), "scale": zf.Gamma(1, 1)}
    assert check(one._replace(q=q, updates=updates)).passed
    assert torch.get_default_dtype() == torch.float32
    with pytest.raises(TypeError, match=r"use torch\.as_tensor"):
        check(one._replace(updates={"rate": lambda q, data: torch.add(data["y"], 1.8)}))


def test_a_pyro_program_may_take_numpy_data_and_hold_float32_tensors():
    design = torch.tensor([[1.0, 0.3], [0.7, 2.0], [1.0, 1.0]])

    def program(y):
        w = pyro.sample("w", pyro.distributions.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", pyro.distributions.Normal(design @ w, 1.0).to_event(1), obs=torch.from_numpy(y).float())

    x, y = design.double().numpy(), np.array([1.0, -2, 0.5])
    derived = zf.derive(program, {"y": y}, {"w": zf.Normal(0, 1)}, "w")
    np.testing.assert_allclose(derived.mean, np.linalg.solve(np.eye(2) + x.T @ x, y @ x), rtol=1e-12)


def test_a_certain_indicator_in_q_hides_no_error():
    one = case(programs.zipf, "pyro")
    forgetful = {"theta": case(programs.bpf).updates["theta"]}
    assert check(one._replace(q=one.q | {"seen": zf.Bernoulli(1)}, updates=forgetful)).failed == ["theta"]


def guarded_zipf(ppl, dist, xp, array):
    def program(r):
        theta = ppl.sample("theta", dist.Gamma(0.3, 0.5).expand([5, 1, 3]).to_event(3).expand([]))[:, 0]
        beta = ppl.sample("beta", dist.Gamma(0.8, 1.1).expand([4, 3]).to_event(2))
        p = ppl.sample("p", dist.Beta(2.0, 1.5).expand([4]).to_event(1))
        seen = ppl.sample("seen", dist.Bernoulli(logits=xp.log(p / (1 - p))).expand([5, 4]).to_event(2))
        rates = xp.where(seen[..., None] == 1, xp.exp(xp.log(theta)[:, None]) * xp.clip(beta, 1e-12, None), 0) + 1e-10
        x = ppl.sample("x", dist.Poisson(rates).to_event(3))
        ppl.factor("sums", xp.where(x.sum(-1) == r, 0.0, -np.inf).sum())

    one = programs.zipf(ppl, dist, xp, array)
    q = one.q | {
        "theta": zf.Gamma(one.q["theta"].shape[:, None], 1),
        "seen": zf.Bernoulli(np.where(np.asarray(one.data["r"]) > 0, 1, 0.5)),
    }
    return one._replace(program=program, q=q)


def respelled_mixture(ppl, dist, xp, array):
    def program(y):
        weights = ppl.sample("weights", dist.Dirichlet(1.5 * xp.ones(3)))
        centres = ppl.sample("centres", dist.MultivariateNormal(0.5 * xp.ones(3), 16 * xp.eye(3)))
        precisions = ppl.sample("precisions", dist.Gamma(2.0, 1.5).expand([3]).to_event(1))
        z = ppl.sample("z", dist.Categorical(logits=xp.log(weights)).expand([45]).to_event(1))
        chosen = torch.nn.functional.one_hot(z, 3).double() if xp is torch else z[:, None] == xp.arange(3)
        ppl.sample("first", dist.Normal(centres[z[0]], precisions[z[0]] ** -0.5), obs=y[0])
        ppl.factor("rest", (chosen * dist.Normal(centres, precisions**-0.5).log_prob(y[:, None]))[1:].sum())

    return programs.mixture(ppl, dist, xp, array)._replace(program=program)


def respelled_regression(ppl, dist, xp, array):
    def program(x, y):
        w = ppl.sample("w", dist.Normal(xp.zeros(4), 2.0).to_event(1))
        tau = ppl.sample("tau", dist.Gamma(2.0, 0.7))
        ppl.sample("y", dist.MultivariateNormal(xp.cumsum(x * w, 1)[:, -1], xp.eye(30) / tau), obs=y)

    return programs.regression(ppl, dist, xp, array)._replace(program=program)


@pytest.mark.parametrize("framework", [pytest.param("numpyro", marks=pytest.mark.slow), "pyro"])
@pytest.mark.parametrize(
    ("respelled", "plain"),
    [
        (guarded_zipf, programs.zipf),
        (respelled_mixture, programs.mixture),
        pytest.param(respelled_regression, programs.regression, marks=pytest.mark.slow),
    ],
    ids=["zipf", "mixture", "regression"],
)
def test_another_spelling_of_a_program_has_the_same_exact_elbo(respelled, plain, framework):
    values = []
    for one in (case(respelled, framework), case(plain, "pyro")):
        problem = Problem(one.program, one.data, one.q, one.splits)
        assert problem.elbo.exact
        values.append(problem.elbo.value(problem.elbo.allowed(problem.q)).value)
    assert values[0] == pytest.approx(values[1], rel=1e-9)


COUNTS = np.array([4, 7, 3, 5, 9, 6])


def lognormal(y):
    rate = numpyro.sample("rate", dist.LogNormal(0.0, 0.5))
    scale = numpyro.sample("scale", dist.Gamma(3.0, 2.0))
    numpyro.sample("y", dist.Poisson(rate * scale), obs=y)


@cache
def best_gamma(scale):
    """The optimum under that prior, by quadrature and search."""

    def loss(logs):
        one = stats.gamma(np.exp(logs[0]), scale=np.exp(-logs[1]))
        x = np.linspace(*one.ppf([1e-12, 1 - 1e-12]), 2000)
        joint = stats.lognorm.logpdf(x, 0.5) + COUNTS.sum() * np.log(x) - 6 * scale * x
        return -integrate.simpson(one.pdf(x) * joint, x=x) - one.entropy()

    return zf.Gamma(*np.exp(optimize.minimize(loss, [3.5, 2.5], tol=1e-7).x))


def test_outside_the_exact_method_monte_carlo_decides_and_states_its_power():
    q = {"rate": zf.Gamma(5, 2), "scale": zf.Gamma(3, 2)}
    scale = {"scale": lambda q, data: zf.Gamma(3 + data["y"].sum(), 2 + 6 * q["rate"].mean)}

    def result(update, **options):
        return zf.check_updates(lognormal, {"y": COUNTS}, q, {"rate": update, **scale}, **options)

    def best(q, data):
        return best_gamma(q["scale"].mean)

    right = result(best, draws=100_000)
    assert right.passed
    assert "the log density of 'rate' is not linear" in str(right)
    assert "Monte Carlo with 100,000 draws can see errors of 0." in str(right)
    assert result(scaled(best, "rate", 1.01)).failed == ["rate"]
    few = result(best, draws=400)
    assert (few.passed, few.failed, few.inconclusive) == (False, [], ["rate"])
    with pytest.raises(zf.InputError, match="No update of 'rate' can be derived"):
        zf.derive(lognormal, {"y": COUNTS}, q, "rate")


def test_the_augmented_updates_are_not_those_of_the_marginalised_program():
    def program(r):
        theta = numpyro.sample("theta", dist.Gamma(0.3, 0.5).expand([5, 3]))
        numpyro.sample("r", dist.Poisson(theta @ numpyro.sample("beta", dist.Gamma(0.8, 1.1).expand([4, 3])).T), obs=r)

    one = case(programs.bpf)
    update = {"theta": lambda q, data: one.updates["theta"]({**q, "x": one.updates["x"](q, data)}, data)}
    assert zf.check_updates(program, one.data, {s: one.q[s] for s in ("theta", "beta")}, update).failed == ["theta"]


@pytest.mark.slow
def test_a_program_that_branches_on_a_site_is_left_to_monte_carlo():
    def program(y):
        mean = pyro.sample("mean", pyro.distributions.Normal(0.0, 1.0))
        pyro.sample("y", pyro.distributions.Normal(mean if mean > 0 else -abs(mean), 1.0), obs=y)

    def result(mean):
        updates = {"mean": lambda q, data: zf.Normal(mean, 0.5**0.5)}
        return zf.check_updates(program, {"y": np.array(3.0)}, {"mean": zf.Normal(0, 1)}, updates, draws=400)

    assert "turns the value of a site into a Python one" in str(result(1.5))
    assert (result(1.5).failed, result(1.515).failed) == ([], ["mean"])


def test_a_misreading_is_caught_by_the_guard(monkeypatch):
    monkeypatch.setitem(operations.RULES, "xlogy", operations.RULES["mul"])
    one = case(programs.hierarchy, "pyro")
    assert "could not be reproduced" in Problem(one.program, one.data, one.q, None).joint.unread


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": {"rate": zf.Gamma(1, 1)}}, "no factor for 'scale'"),
        ({"q": {"rate": zf.Gamma(1, 1), "scale": zf.Gamma(1, 1), "y": zf.Gamma(1, 1)}}, "no latent site 'y'"),
        ({"q": {"rate": zf.Normal(1, 1), "scale": zf.Gamma(1, 1)}}, "Use Gamma"),
        ({"q": {"rate": zf.Gamma([1, 2], 1), "scale": zf.Gamma(1, 1)}}, r"shape \(2,\) and needs \(6,\)"),
        ({"q": {"rate": zf.Gamma(-1, 1), "scale": zf.Gamma(1, 1)}}, "positive"),
        ({"q": {"rate": 1.0, "scale": zf.Gamma(1, 1)}}, "must be one of 'Gamma'"),
        ({"updates": {}}, "nothing to check"),
        ({"updates": {"rates": print}}, "update for 'rates'"),
        ({"splits": {"rate": "y"}}, "cannot sum to"),
        ({"data": {"y": 1}}, "missing 1 required positional argument: 't'"),
        ({"data": [1]}, "dict of the program's arguments"),
        ({"program": lambda y, t: None}, "no sample statement"),
    ],
)
def test_a_mistake_in_the_request_names_its_cause(change, message):
    with pytest.raises(zf.InputError, match=message):
        check(case(programs.hierarchy, "pyro")._replace(**change))


@pytest.mark.parametrize("returned", [zf.Normal(0, 1), zf.Gamma([1, 2], 1), zf.Gamma(np.nan, 1), None], ids=str)
def test_an_update_of_the_wrong_kind_fails(returned):
    assert check(case(programs.hierarchy, "pyro")._replace(updates={"rate": lambda *_: returned})).failed == ["rate"]


@pytest.mark.slow
def test_the_tutorial_finds_its_error_mends_it_and_agrees_with_nuts():
    script = ROOT / "examples" / "own_model.py"
    names = runpy.run_path(str(script))
    assert (names["first"].failed, names["second"].passed) == (["rates"], True)
    assert "agree with" in names["comparison"].verdicts["cavi"]
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for excerpt in page.split("```py\n")[1:]:
        assert excerpt.partition("```")[0] in script.read_text()
    assert names["first"].findings[2].detail in page


def test_a_sparse_table_is_refused_with_the_remedy():
    def program(y):
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(1.0))).expand(y.shape).to_event(2), obs=y)

    with pytest.raises(zf.InputError, match="toarray"):
        zf.derive(program, {"y": sparse.eye_array(3).tocsr()}, {"rate": zf.Gamma(1, 1)}, "rate")
