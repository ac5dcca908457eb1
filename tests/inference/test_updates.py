"""The closed-form updates are right, and one file of them serves every driver."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zipfact as zf
from zipfact.inference.drivers.steps import assigning, climbing
from zipfact.inference.drivers.stopping import levelled_off
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Point
from zipfact.inference.registry import closed_forms

from support import MODELS, VARIANTS, assert_never_falls, each_model, masked_counts, oracles, small_counts


def begin(model, counts, kernels):
    updates = closed_forms(model)["cavi"](model.for_counts(counts), kernels)
    return updates, updates.start(counts, np.random.default_rng(0)).map(assigning(kernels))


def swept(model, counts, kernels, sweeps=5, n_shards=1, step=None):
    updates, state = begin(model, counts, kernels)
    shards = updates.shards(counts, n_shards)
    for _ in range(sweeps):
        state = updates.sweep(shards, state, step or assigning(kernels))
    return updates, shards, state


def assert_same(state, other):
    for site, block in state.sites().items():
        np.testing.assert_allclose(block.mean, other.sites()[site].mean, rtol=1e-9)


@each_model("cavi")
def test_compiled_sweeps_on_two_shards_equal_reference_sweeps_on_one(model):
    updates, shards, state = swept(model, masked_counts(), CompiledKernels(np.float64), n_shards=2)
    plain, whole, wanted = swept(model, masked_counts(), Kernels())
    assert_same(state, wanted)
    assert updates.objective(shards, state) == pytest.approx(plain.objective(whole, wanted), rel=1e-11)


def overshot_objectives(model, share, kernels):
    updates, state = begin(model, masked_counts(), kernels)
    updates.overshoot, shards, objectives = share, updates.shards(masked_counts()), []
    for _ in range(25):
        state = updates.sweep(shards, state, climbing(updates, state))
        objectives.append(updates.objective(shards, state))
    return np.array(objectives)


@each_model("cavi", having="item_shape")
@pytest.mark.usefixtures("short_search")
def test_overshooting_never_lowers_the_elbo(model):
    found = overshot_objectives(model, 0.99, CompiledKernels(np.float64))
    assert_never_falls(found, 1e-12)
    np.testing.assert_allclose(found, overshot_objectives(model, 0.99, Kernels()), rtol=1e-9)
    assert found[0] != overshot_objectives(model, 0, Kernels())[0]


def test_overshooting_by_more_than_the_step_would_lower_it():
    assert np.diff(overshot_objectives(MODELS["bpf"], 3, Kernels())).min() < -1


def test_a_large_table_overshoots_unless_told_not_to():
    counts, model = small_counts(400, 200), zf.models.BPF(factors=3)
    default, asked, plain = (
        zf.fit(model, counts, method=zf.methods.CAVI(overshoot=share), sweeps=3).objective[-1]
        for share in (None, 0.8, 0)
    )
    assert default == asked != plain


@each_model("gibbs")
def test_at_known_values_the_objective_is_the_log_joint(model):
    counts, rng = masked_counts(), np.random.default_rng(0)
    updates, shards, state = swept(model, counts, Kernels())
    points = state.map(lambda _, block: Point(block.draw(rng)))
    sites = {site: block.value for site, block in points.sites().items()}
    wanted = oracles.log_joint(updates.model, sites, counts)
    assert updates.objective(shards, points) == pytest.approx(wanted, abs=1e-9, rel=0)


def steepest_slope(updates, shards, state):
    """The largest derivative of the ELBO along a random relative change to any one parameter."""
    rng, slopes = np.random.default_rng(0), []
    for site in updates.model.sites:
        block = state.sites()[site]
        for name, value in block.parameters.items():
            change = 1e-5 * value * rng.choice([-1, 1], value.shape)
            moved = (type(block)(**{**block.parameters, name: value + sign * change}) for sign in (1, -1))
            up, down = (updates.objective(shards, with_block(state, site, new)) for new in moved)
            slopes.append(abs(up - down) / 2e-5)
    return max(slopes)


def with_block(state, site, new):
    return state.map(lambda name, block: new if name == site else block)


@each_model("cavi", slow=set(MODELS) - {"gr-zipf"})
def test_the_fixed_point_of_the_updates_is_a_peak_of_the_elbo(model):
    assert steepest_slope(*swept(model, masked_counts(), Kernels(), sweeps=1500)) < 1e-5


def test_that_check_sees_a_rate_that_is_off_by_a_percent():
    def step(site, target):
        return replace(target, rate=1.01 * target.rate) if site == "item_weight" else target

    assert steepest_slope(*swept(MODELS["gr-zipf"], masked_counts(), Kernels(), sweeps=1500, step=step)) > 1e-3


@each_model(slow=set(MODELS) - {"bpf"})
@given(data=st.data())
@pytest.mark.usefixtures("short_search")
def test_no_sweep_lowers_the_objective(model, data):
    priors = [name for name in vars(model) if name.endswith(("_shape", "_rate", "_mean", "_sd", "concentration"))]
    settings = {name: data.draw(st.floats(0.02, 8), label=name) for name in priors}
    settings |= {
        name: data.draw(st.integers(1 + (name == "communities"), 5), label=name)
        for name in ("factors", "communities")
        if name in vars(model)
    }
    users, items, seed = (data.draw(st.integers(1, 15)) for _ in range(3))
    counts = small_counts(users, items, seed, data.draw(st.floats(0.2, 50)), data.draw(st.floats(0, 1)))
    counts = counts.hide([(0, 0)] * data.draw(st.booleans()))
    if model.name == "nnm":
        settings["answers"] = [1, 3, *counts.matrix.data]
    fit = zf.fit(
        replace(model, **settings),
        counts,
        method=(zf.methods.EM if model.name == "nmf" else zf.methods.CAVI)(dtype="float64"),
        sweeps=30,
        tol=0,
        seed=seed,
    )
    assert len(fit.objective) == 30
    assert_never_falls(fit.objective, 1e-10)


@pytest.mark.parametrize("name", ["nmf-kl", "nmf-l2"])
def test_nmf_reaches_a_peak_of_its_likelihood(name):
    model, counts = MODELS[name], masked_counts()
    fit = zf.fit(model, counts, method=zf.methods.EM(dtype="float64"), sweeps=3000, tol=0, objective_every=100)
    sites = {site: frame.to_numpy() for site, frame in fit.to_frames().items()}

    def likelihood(values):
        return oracles.log_joint(model, values, counts) - oracles.log_prior(model, values)

    assert fit.objective[-1] == pytest.approx(likelihood(sites), abs=1e-8)
    for site, value in sites.items():
        change = 1e-5 * value * np.random.default_rng(0).choice([-1, 1], value.shape)
        assert abs(likelihood(sites | {site: value + change}) - likelihood(sites | {site: value - change})) < 1e-10


@each_model("cavi", without=VARIANTS, slow=set(MODELS) - {"bpf"})
def test_the_elbo_is_a_lower_bound_and_a_near_one(model):
    """Against the marginalised program's ELBO at the same q, which is higher by what the locals and bounds cost."""
    counts, rng = masked_counts(), np.random.default_rng(0)
    updates, shards, state = swept(model, counts, Kernels(), sweeps=50)
    factors = {site: state.sites()[site] for site in model.sites}
    draws = ({site: np.asarray(factor.draw(rng)) for site, factor in factors.items()} for _ in range(300))
    joints = [oracles.log_joint(updates.model, sites, counts) for sites in draws]
    gap = np.mean(joints) + sum(map(oracles.entropy, factors.values())) - updates.objective(shards, state)
    assert -4 * np.std(joints) / np.sqrt(300) < gap < 0.5 * counts.known_cells


def test_small_gains_that_grow_are_not_convergence():
    assert levelled_off(-1000 + np.cumsum([0, 4e-3, 2e-3, 1e-3]), 1e-5)
    assert not levelled_off(-1000 + np.cumsum([0, 1e-3, 2e-3, 4e-3]), 1e-5)
    assert not levelled_off(-1000 + np.cumsum([0, 4.0, 2.0, 1.0]), 1e-5)
