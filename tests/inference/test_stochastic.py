from dataclasses import replace

import numpy as np
import pytest

import zipfact as zf
from zipfact.inference.drivers import svi as stochastic
from zipfact.inference.drivers.ascent import CoordinateAscent, factorised
from zipfact.inference.drivers.cavi import ascent_for
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.registry import closed_forms
from zipfact.inference.updates.amp_zipf import AMPZIPFUpdates

from support import MODELS, assert_never_falls, each_model, small_counts

COUNTS = small_counts(14, 30, density=0.3).hide([(0, 0), (0, 1), (5, 7)])
REPEATS = 600


def begin(model, **options):
    updates, rng = (
        closed_forms(model)["svi"](model.for_counts(COUNTS), CompiledKernels(float)),
        np.random.default_rng(0),
    )
    state = CoordinateAscent(updates, updates.shards(COUNTS)).settled(updates.start(COUNTS, rng), 5)[1]
    return stochastic.Stochastic(updates, zf.methods.SVI(**options), COUNTS, state, rng)


def flat(statistics):
    return np.concatenate([np.ravel(values) for values in statistics.values()])


def largest_z(model, side, **options):
    """Of two fixed rows' statistics, and of the pooled ones from random rows, against the batch values."""
    walk, exact = begin(model, **options), begin(model, zeros="all")
    if options.get("heap"):
        for _ in range(10):
            walk.refill_heap()
        assert walk.heap.nnz == COUNTS.nonzeros
    rows, n_rows = np.array([0, 5]), walk.pairs[side].n_rows
    wanted = np.append(flat(exact.estimate(side, rows)[1]), flat(exact.estimate("user", np.arange(14))[2]))
    random_rows = (np.sort(walk.rng.choice(n_rows, 3, replace=False)) for _ in range(REPEATS))
    found = np.array(
        [np.append(flat(walk.estimate(side, rows)[1]), flat(walk.estimate(side, r)[2])) for r in random_rows]
    )
    return np.abs((found.mean(axis=0) - wanted) / (found.std(axis=0) / np.sqrt(REPEATS) + 1e-9)).max()


@pytest.mark.parametrize("name", [pytest.param("amp-zipf", marks=pytest.mark.slow), "zipf-constant"])
@pytest.mark.parametrize("side", ["user", pytest.param("item", marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [{"zeros": 3}, {"zeros": 3, "heap": True}, {"zeros": "all"}], ids=str)
def test_the_estimators_are_unbiased(name, side, options):
    assert largest_z(MODELS[name], side, **options) < 4


def test_that_test_sees_weights_that_are_a_tenth_too_small(monkeypatch):
    sample = stochastic.with_sampled_zeros

    def biased(*arguments):
        pairs = sample(*arguments)
        return replace(pairs, zeros=replace(pairs.zeros, values=0.9 * pairs.zeros.values))

    monkeypatch.setattr(stochastic, "with_sampled_zeros", biased)
    assert largest_z(MODELS["amp-zipf"], "user", zeros=3) > 4


@pytest.mark.parametrize("name", ["bpf", "hpf", "gr-zipf", "regional"])
@pytest.mark.parametrize("forgetting", [None, 0.6])
@pytest.mark.usefixtures("short_search")
def test_node_wise_steps_never_lower_the_elbo_and_keep_their_totals(name, forgetting):
    walk, objective = begin(MODELS[name], forgetting=forgetting), []
    for _ in range(100):
        walk.step(*(walk.rng.integers(size, size=1) for size in COUNTS.shape))
        objective.append(walk.updates.objective([walk.shard], walk.state))
    assert_never_falls(np.array(objective), 1e-12)
    for side, blocks in walk.blocks.items():
        np.testing.assert_allclose(flat(walk.totals[side]), flat(walk.updates.totals(side, blocks)), rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "zeros"), [("amp-zipf", 32), ("amp-zipf", "all"), ("gr-zipf", "all"), ("bpf", "all")])
def test_on_planted_cities_svi_closes_the_gap_to_the_batch_elbo(name, zeros):
    counts = zf.simulate_cities(users=300, items=120).counts
    settings = {} if name == "bpf" else {"communities": 4}
    model = type(MODELS[name])(factors=4, **settings).for_counts(counts)
    updates = closed_forms(model)["cavi"](model, CompiledKernels(float))
    state = updates.best_start(counts, np.random.default_rng(0), lambda *on: ascent_for(*on).settled).map(
        assigning(updates.kernels)
    )
    first = updates.objective(updates.shards(counts), state)
    start = replace(zf.fit(MODELS["bpf"], counts, sweeps=1), model=model, posterior=factorised(state, model))
    batch = zf.fit(model, counts, init=start).objective[-1]
    found = zf.fit(model, counts, init=start, method=zf.methods.SVI(batch=50, zeros=zeros)).objective[-1]
    assert (found - first) / (batch - first) > 0.95


@each_model("svi", slow=MODELS.keys() - {"hpf", "regional"})
@pytest.mark.usefixtures("short_search")
def test_a_fit_of_any_kind_goes_on_with_new_users_and_items(model):
    earlier = zf.fit(model, small_counts(), method="pyro-svi", sweeps=3)
    later = zf.fit(model, earlier.counts.merge(small_counts(9, 10, seed=1)), method="svi", init=earlier, sweeps=20)
    assert later.objective[-1] > later.objective[0]
    assert np.isfinite(zf.predict(later, [(8, 9)], intervals=False)["prediction"]).all()


def test_on_a_large_table_the_elbo_is_an_estimate_and_says_so(monkeypatch):
    model, counts = MODELS["zipf-item"], small_counts(60, 50, density=0.2)
    exact = zf.fit(model, counts, method=zf.methods.SVI(zeros="all"), sweeps=1)
    monkeypatch.setattr(stochastic, "_EXACT_CELLS", 10)
    estimated = zf.fit(model, counts, method=zf.methods.SVI(forgetting=0.6), sweeps=1)
    assert (exact.objective_name, estimated.objective_name) == ("elbo", "elbo_estimate")
    assert estimated.objective[0] == pytest.approx(exact.objective[0], rel=0.01)


@pytest.fixture(scope="module")
def ratings():
    """Planted cities whose stored values are far above what their density suggests."""
    counts = zf.simulate_cities(users=150, items=60).counts
    values, rng = counts.matrix.copy(), np.random.default_rng(0)
    values.data = rng.integers(3, 6, values.nnz) * (rng.random(values.nnz) < 0.3) * 1.0
    values.eliminate_zeros()
    return replace(counts, matrix=values)


@pytest.mark.usefixtures("short_search")
def test_a_start_that_trades_exposure_for_rate_is_ahead_after_ten_sweeps(ratings, monkeypatch):
    model = zf.models.AMPZIPF(factors=3)
    traded = zf.fit(model, ratings, sweeps=10).objective[-1]
    monkeypatch.setattr(AMPZIPFUpdates, "_understatement", lambda *_: 1.0)
    assert traded > zf.fit(model, ratings, sweeps=10).objective[-1]


@pytest.mark.usefixtures("short_search")
def test_overshot_logits_go_past_their_targets_and_never_lower_the_elbo(ratings):
    model = zf.models.AMPZIPF(factors=3)
    start, methods = zf.fit(model, ratings, sweeps=1), [zf.methods.CAVI(overshoot=share) for share in (0, 0.9)]
    before, plain, overshot = (
        fit.posterior.factors["user_propensity"].mean
        for fit in (start, *(zf.fit(model, ratings, init=start, method=method, sweeps=1) for method in methods))
    )
    np.testing.assert_allclose(overshot - before, 1.9 * (plain - before), atol=1e-12)
    assert_never_falls(zf.fit(model, ratings, init=start, method=methods[1], sweeps=40, tol=0).objective, 1e-12)


@pytest.mark.parametrize("model", [zf.models.AMPZIPF(factors=3), zf.models.ZIPF(factors=3)], ids=["amp-zipf", "zipf"])
@pytest.mark.usefixtures("short_search")
def test_on_a_large_table_momentum_gets_further_in_the_same_sweeps(model, ratings, monkeypatch):
    def elbo_after(sweeps):
        return zf.fit(model, ratings, method=zf.methods.SVI(hold=sweeps), sweeps=sweeps, tol=0).objective[-1]

    monkeypatch.setattr(stochastic, "_EXACT_CELLS", 0)
    with_momentum = elbo_after(20)
    monkeypatch.setattr(stochastic, "_MOMENTUM", 0)
    assert with_momentum > elbo_after(20)


@pytest.mark.usefixtures("short_search")
def test_only_a_fresh_fit_of_full_length_warms_up(ratings, monkeypatch):
    monkeypatch.setattr(stochastic, "_EXACT_CELLS", 0)
    model = zf.models.AMPZIPF(factors=3)
    requests = {"sweeps": 199}, {"init": zf.fit(model, ratings, sweeps=1)}, {}
    ours = [zf.fit(model, ratings, method="svi", tol=0.1, **request).objective[0] for request in requests]
    monkeypatch.setattr(AMPZIPFUpdates, "anneals", False)
    plain = [zf.fit(model, ratings, method="svi", tol=0.1, **request).objective[0] for request in requests]
    assert np.sign(np.subtract(ours, plain)).tolist() == [0, 0, 1]
