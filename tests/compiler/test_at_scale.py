"""Large programs run on other kernels, on threads and in float32, and must come to the same answers."""

import numpy as np
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference import api
from zipfact.inference.compiler.engine import Engine
from zipfact.inference.drivers import annealing
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.updates import spectral

from support import slow_but
from support.gallery import GALLERY, Kit, bound
from support.large_paths import taking_large_paths

USERS, ITEMS, PAIRS, K = 24_000, 500, 150_000, 20


@pytest.mark.parametrize("name", slow_but(GALLERY, "offsets_and_exposures", "corrected_items"))
def test_the_kernels_of_large_programs_take_the_same_steps(name):
    program, data = bound(name, as_sparse=True)
    start = zf.fit(zf.Custom(program), data, sweeps=1)
    expected = zf.fit(zf.Custom(program), data, init=start, sweeps=3, tol=0).objective
    with taking_large_paths():
        found = zf.fit(zf.Custom(program), data, init=start, sweeps=3, tol=0).objective
    assert found == pytest.approx(expected, rel=1e-9)


def with_everything(m, r, days):
    theta = m.array("theta", m.dist.Gamma(0.3, m.gamma("activity", USERS)[:, None]), USERS, K)
    rate = theta @ (m.gamma("beta", K, ITEMS) + m.gamma("correction", K, ITEMS)) + m.gamma("u", USERS)[:, None]
    m.observe("r", m.dist.Poisson(days[:, None] * rate + m.gamma("w", USERS)[:, None] * (r > 1)), r)


def three_ways(m, counts, user, item):
    small = m.dist.Gamma(0.06, 1.0)
    theta, beta, season = (m.array(name, small, n, K) for name, n in zip("abc", (USERS, ITEMS, 2), strict=True))
    m.observe("counts", m.dist.Poisson((theta[user] * beta[item] * season[user * item % 2]).sum(-1)), counts)


def topics(m, r):
    theta = m.array("theta", m.dist.Dirichlet(m.xp.ones(K) * 0.3), USERS)
    beta = m.array("beta", m.dist.Dirichlet(m.xp.ones(ITEMS) * 0.1), K)
    m.observe("r", m.dist.Multinomial(r.sum(-1), probs=theta @ beta), r)


@pytest.mark.slow
@pytest.mark.parametrize("function", [with_everything, three_ways, topics])
def test_threads_change_nothing_and_float32_little(function):
    rng, kit = np.random.default_rng(0), Kit("numpyro")
    user, item, counts = rng.integers(USERS, size=PAIRS), rng.integers(ITEMS, size=PAIRS), rng.poisson(1.0, PAIRS) * 1.0
    data = {"r": sparse.csr_array((counts, (user, item)), (USERS, ITEMS)), "days": 1 + rng.random(USERS)}
    data |= {"counts": counts, "user": user, "item": item}
    data = {name: data[name] for name in function.__code__.co_varnames[1 : function.__code__.co_argcount]}

    def fitted(**options):
        return zf.fit(zf.Custom(lambda **given: function(kit, **given)), data, sweeps=8, tol=0, **options)

    one, three, exact = fitted(threads=1), fitted(threads=3), fitted(method=zf.methods.CAVI(dtype="float64"))
    assert all(factor.mean.dtype == np.float32 for factor in one.posterior.factors.values())
    assert one.objective.tolist() == three.objective.tolist()
    assert one.objective == pytest.approx(exact.objective, rel=1e-5)
    assert (np.diff(one.objective) > 0).all()


def sparse_factorization():
    rng, kit = np.random.default_rng(0), Kit("numpyro")
    rates = rng.gamma(0.3, 0.06, (2000, 12)) @ rng.gamma(0.3, 1, (12, 400))

    def program(r):
        theta, beta = (
            kit.array(name, kit.dist.Gamma(0.3, 1.0), *to) for name, to in [("a", (2000, 12)), ("b", (12, 400))]
        )
        kit.observe("r", kit.dist.Poisson(theta @ beta), r)

    return zf.Custom(program), {"r": sparse.csr_array(rng.poisson(rates))}


@pytest.mark.slow
def test_the_spectral_start_and_annealing_save_sweeps(monkeypatch):
    short, long = (zf.fit(*sparse_factorization(), sweeps=n, tol=0).objective for n in (10, 200))
    monkeypatch.setattr(annealing, "_MIN_PAIRS", np.inf)
    monkeypatch.setattr(spectral, "MIN_PAIRS", np.inf)
    plain = zf.fit(*sparse_factorization(), sweeps=200, tol=0).objective
    assert short[9] > plain[11]
    assert long[100 - annealing.SWEEPS] > plain[-1]


@pytest.mark.slow
def test_a_checkpoint_from_within_the_annealing_has_its_true_elbo_and_resumes_exactly(tmp_path, monkeypatch):
    write, path, (custom, data) = api.write_checkpoint, tmp_path / "checkpoint", sparse_factorization()

    def write_one(path, request, fit, record):
        if record.position and record.position.sweep == -7:
            write(path, request, fit, record)

    with monkeypatch.context() as patch:
        patch.setattr(api, "write_checkpoint", write_one)
        wanted = zf.fit(custom, data, tol=1e-4, checkpoint=path, checkpoint_every=0)
    so_far = zf.load(path, model=custom)
    engine = Engine(so_far.model.compiled.joint, so_far.model.compiled.rules, Kernels())
    elbo = engine.objective(engine.expectations(so_far.posterior.factors))
    assert so_far.objective.tolist() == [pytest.approx(elbo, rel=1e-6)]
    assert zf.fit(custom, data, tol=1e-4, checkpoint=path, resume=True).objective.tolist() == wanted.objective.tolist()


def test_an_improper_entry_of_a_large_site_is_refused():
    kit, known = Kit("numpyro"), np.arange(70_000) > 0

    def program(y):
        with kit.plate("rows", len(y)), kit.mask(mask=known):
            kit.sample("y", kit.dist.Poisson(kit.sample("rate", kit.dist.Gamma(2.0, 1.0))), obs=y)

    with pytest.raises(zf.InputError, match="improper posterior"):
        zf.fit(zf.Custom(program), {"y": np.ones(len(known))}, sweeps=2)
