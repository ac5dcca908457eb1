"""Stopping a fit anywhere and resuming it. tests/cli/test_interruptions.py does so with real processes."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import zipfact as zf
from zipfact.inference import api
from zipfact.inference.drivers import annealing, checkpointer, svi
from zipfact.inference.kernels import tiles
from zipfact.inference.registry import closed_forms

from support import (
    FULL_REGIONAL,
    MODELS,
    REGRESSION,
    ROOT,
    described_counts,
    masked_counts,
    slow_but,
    small_counts,
    small_rows,
)
from support.archives import CHECKPOINTS, rewrite_array, rewrite_manifest

METHODS = {
    "cavi": "cavi",
    "em": "em",
    "svi": zf.methods.SVI(batch=3, zeros=2, heap=True),
    "gibbs": zf.methods.Gibbs(chains=2, draws=3, warmup=2),
}
TASKS = {
    **{name: (model, masked_counts()) for name, model in MODELS.items()},
    "regional-full": (FULL_REGIONAL, described_counts("ratings")),
    "zip-regression": (REGRESSION, zf.Counts.from_rows(small_rows(), value="count")),
}
BPF, COUNTS = TASKS["bpf"]
QUICK = ("zip", "hpf", "zipf-item", ("regional-full", "cavi"))


pytestmark = pytest.mark.usefixtures("short_search")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def every_checkpoint(path, monkeypatch):
    """Run a fit and return a copy of the checkpoint after each of its sweeps."""

    def run(model, counts, **options):
        copies, write = [], api.write_checkpoint

        def write_and_copy(*arguments):
            write(*arguments)
            copies.append(shutil.copy(path, f"{path}-{len(copies)}"))

        with monkeypatch.context() as patched:
            patched.setattr(api, "write_checkpoint", write_and_copy)
            zf.fit(model, counts, checkpoint=path, checkpoint_every=0, **options)
        return copies

    return run


@pytest.fixture
def ctrl_c(monkeypatch):
    """Press it so many times as the given sweep ends."""

    def arrange(sweep, presses=1):
        offer, offers = checkpointer.Checkpointer.offer, iter(range(1, 10**6))

        def press_and_offer(*arguments, **options):
            for _ in range(presses * (next(offers) == sweep)):
                signal.raise_signal(signal.SIGINT)
            offer(*arguments, **options)

        monkeypatch.setattr(checkpointer.Checkpointer, "offer", press_and_offer)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores it
    yield arrange
    signal.signal(signal.SIGINT, earlier)


def numbers(fit):
    posterior = fit.posterior
    if hasattr(posterior, "factors"):
        return {site: factor.parameters for site, factor in posterior.factors.items()}, fit.objective, fit.converged
    return posterior.sites, posterior.statistics, fit.objective, fit.converged


def assert_all_resume_exactly(checkpoints, model, counts, **options):
    unbroken = numbers(zf.fit(model, counts, **options))
    for path in checkpoints:
        assert np.isfinite(zf.load(path).objective).all()
        np.testing.assert_equal(numbers(zf.fit(model, counts, checkpoint=path, resume=True, **options)), unbroken)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        pytest.param(name, method, marks=[pytest.mark.slow] * (name not in QUICK and (name, method) not in QUICK))
        for name, (model, _) in TASKS.items()
        for method in closed_forms(model)
    ],
)
def test_a_fit_resumed_from_any_sweep_ends_exactly_as_an_unbroken_one(name, method, every_checkpoint):
    options = {"method": METHODS[method], "sweeps": 5, "tol": 0, "objective_every": 2}
    checkpoints = every_checkpoint(*TASKS[name], **options)
    assert len(checkpoints) >= 5
    assert_all_resume_exactly(checkpoints[:: 1 if name == "regional-full" else 3], *TASKS[name], **options)


@pytest.mark.parametrize("name", slow_but(["hpf", "regional"], "hpf"))
def test_so_does_one_with_restarts_and_a_tolerance(name, every_checkpoint):
    options = {"restarts": 3, "tol": 1e-2, "seed": 5}
    assert_all_resume_exactly(every_checkpoint(*TASKS[name], **options)[::2], *TASKS[name], **options)


@pytest.mark.parametrize("method", ["cavi", "svi", pytest.param("gibbs", marks=pytest.mark.slow)])
def test_so_does_one_of_many_blocks_that_is_resumed_on_other_threads(method, every_checkpoint):
    options = {"method": METHODS["gibbs"] if method == "gibbs" else method, "sweeps": 3}
    counts = small_counts(700, 300)
    assert_all_resume_exactly(
        every_checkpoint(BPF, counts, threads=1, **options)[1:2], BPF, counts, threads=3, **options
    )


@pytest.mark.parametrize("method", [zf.methods.CAVI(overshoot=0.8), METHODS["gibbs"]], ids=["cavi", "gibbs"])
def test_so_does_one_in_tiles(method, every_checkpoint, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_BYTES", 100)
    options, counts = {"method": method, "sweeps": 4}, small_counts(40, 60)
    assert_all_resume_exactly(every_checkpoint(BPF, counts, **options)[1:3], BPF, counts, **options)


@pytest.mark.parametrize("warm_up", [0, 3])
def test_so_does_one_whose_objective_is_estimated_from_a_sample(warm_up, every_checkpoint, monkeypatch):
    monkeypatch.setattr("zipfact.inference.drivers.annealing.SWEEPS", warm_up)
    monkeypatch.setattr("zipfact.inference.updates.amp_zipf.AMPZIPFUpdates.sweeps", 4)
    monkeypatch.setattr(svi, "_EXACT_CELLS", 0)
    monkeypatch.setattr(svi, "_OBJECTIVE_ZEROS", 2)
    options = {"method": METHODS["svi"], "sweeps": 4}
    checkpoints = every_checkpoint(*TASKS["amp-zipf"], **options)
    assert zf.load(checkpoints[0]).objective_name == "elbo_estimate"
    assert_all_resume_exactly(checkpoints, *TASKS["amp-zipf"], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "sweeps"),
    [
        ("zip", "numpyro-svi", 3),
        ("regional-full", zf.methods.NumPyroSVI(guide="point"), 3),
        ("zip", zf.methods.NumPyroNUTS(chains=2, warmup=30, draws=35), None),
    ],
    ids=["svi", "svi with gates", "nuts"],
)
def test_so_does_one_by_numpyro(name, method, sweeps, every_checkpoint):
    checkpoints = every_checkpoint(*TASKS[name], method=method, sweeps=sweeps)
    assert len(checkpoints) >= 3
    assert_all_resume_exactly(checkpoints[-3 if name == "zip" else -2 : -1], *TASKS[name], method=method, sweeps=sweeps)


@pytest.mark.slow
def test_so_does_one_on_the_device(every_checkpoint, monkeypatch):
    import jax

    monkeypatch.setattr("zipfact.inference.drivers.device.first_gpu", lambda: jax.devices("cpu")[0])
    options = {"device": "gpu", "sweeps": 3, "tol": 0}
    checkpoints, unbroken = every_checkpoint(*TASKS["regional"], **options), zf.fit(*TASKS["regional"], **options)
    for path in (checkpoints[2], checkpoints[-2]):
        resumed = zf.fit(*TASKS["regional"], checkpoint=path, resume=True, **options)
        np.testing.assert_allclose(resumed.objective, unbroken.objective, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("zip", "pyro-svi"),
        ("bpf", zf.methods.PyroSVI(guide="point")),
        pytest.param("nnm", zf.methods.PyroSVI(guide="low-rank"), marks=pytest.mark.slow),
        ("zip", zf.methods.PyroNUTS(warmup=2, draws=2, max_tree_depth=3)),
        pytest.param("regional-full", zf.methods.PyroNUTS(warmup=1, draws=2, max_tree_depth=2), marks=pytest.mark.slow),
    ],
    ids=["svi", "point", "draws", "nuts", "nuts with gates"],
)
def test_so_does_one_by_pyro(name, method, every_checkpoint):
    checkpoints = every_checkpoint(*TASKS[name], method=method, sweeps=4)
    assert len(checkpoints) >= 4
    assert_all_resume_exactly(checkpoints[-3:-1], *TASKS[name], method=method, sweeps=4)


def mixture(y):
    import numpyro
    import numpyro.distributions as dist

    rate = numpyro.sample("rate", dist.Gamma(1.0, 0.2).expand([2]).to_event(1))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Poisson(rate[numpyro.sample("z", dist.Categorical(np.full(2, 0.5)))]), obs=y)


MIXTURE = zf.Custom(mixture, {"z": zf.Categorical(np.full((5, 2), 0.5)), "rate": zf.Gamma([2.0, 6.0], 1.0)})


def test_so_does_a_custom_program_but_not_on_other_data(every_checkpoint, path):
    data, options = {"y": np.array([0, 1, 3, 7, 9])}, {"sweeps": 3, "tol": 0, "restarts": 2}
    unbroken = numbers(zf.fit(MIXTURE, data, **options))
    for copy in every_checkpoint(MIXTURE, data, **options)[1:3]:
        np.testing.assert_equal(numbers(zf.fit(MIXTURE, data, checkpoint=copy, resume=True, **options)), unbroken)
    with pytest.raises(zf.InputError, match="other counts"):
        zf.fit(MIXTURE, {"y": data["y"] + 1}, checkpoint=path, resume=True, **options)
    with pytest.raises(zf.InputError, match="the fit of a program"):
        zf.load(path)


def test_so_does_one_that_waits_for_its_lists_to_settle(every_checkpoint):
    counts, options = small_counts(30, 40), {"objective_every": 5}
    checkpoints = every_checkpoint(BPF, counts, **options)
    assert_all_resume_exactly([checkpoints[-25], checkpoints[-10]], BPF, counts, **options)


def test_so_does_one_that_overshoots(every_checkpoint):
    options = {"method": zf.methods.CAVI(overshoot=0.8), "sweeps": 8, "tol": 0}
    for name in ("hpf", "regional-full"):
        assert_all_resume_exactly(every_checkpoint(*TASKS[name], **options)[::2], *TASKS[name], **options)


@pytest.mark.parametrize("name", ["bpf", "regional"])
def test_resuming_repeats_no_sweep(name, every_checkpoint, path):
    checkpoints = [Path(copy).read_bytes() for copy in every_checkpoint(*TASKS[name], sweeps=4, tol=0)]
    for done in (1, len(checkpoints) - 3, len(checkpoints) - 1):
        path.write_bytes(checkpoints[done - 1])
        assert len(every_checkpoint(*TASKS[name], sweeps=4, tol=0, resume=True)) == len(checkpoints) - done


@pytest.mark.parametrize(
    "fixture",
    [
        pytest.param(one, id=one.stem, marks=[pytest.mark.slow] * ("numpyro" in one.stem))
        for one in sorted((ROOT / "tests" / "fixtures").glob("*.checkpoint"))
    ],
)
def test_a_checkpoint_of_an_earlier_release_resumes_to_the_answers_of_that_release(fixture, path, monkeypatch):
    monkeypatch.undo()  # the search is as long as it was
    monkeypatch.setattr(annealing, "length", lambda *_: 4 * ("annealed" in fixture.stem))  # and so is the warm-up
    model, counts, method = CHECKPOINTS[fixture.stem.partition("-")[2]]
    shutil.copy(fixture, path)
    assert not zf.load(path).converged
    fit = zf.fit(model, counts, method=method, sweeps=6, checkpoint=path, resume=True)
    wanted = np.loadtxt(fixture.with_suffix(".txt"))  # which is shorter where that release stopped sooner
    np.testing.assert_allclose(fit.objective[: len(wanted)], wanted, rtol=1e-5)


def test_at_the_end_the_checkpoint_holds_the_result(path):
    fit = zf.fit(BPF, COUNTS, checkpoint=path, resume=True)
    np.testing.assert_equal(numbers(zf.load(path)), numbers(fit))


def test_ctrl_c_hands_over_the_fit_so_far(ctrl_c, path):
    wanted = zf.fit(BPF, COUNTS, sweeps=3)
    ctrl_c(sweep=3)
    with pytest.raises(zf.Interrupted, match=str(path)) as stop:
        zf.fit(BPF, COUNTS, checkpoint=path)
    for found in (stop.value.fit, zf.load(stop.value.checkpoint)):
        np.testing.assert_equal(numbers(found), numbers(wanted))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("name", ["hpf", "regional-full"])
@pytest.mark.parametrize("method", ["cavi", "svi", "gibbs"])
@pytest.mark.parametrize("sweep", [2, 8])
def test_what_ctrl_c_leaves_can_be_served_without_a_checkpoint(name, method, sweep, ctrl_c):
    ctrl_c(sweep)
    with pytest.raises(zf.Interrupted) as stop:
        zf.fit(*TASKS[name], method=METHODS[method], tol=0)
    assert stop.value.checkpoint is None
    assert not stop.value.fit.converged
    assert np.isfinite(zf.recommend(stop.value.fit, include_seen=True)["score"]).sum() == 48


@pytest.mark.parametrize(
    ("model", "data", "method"),
    [(*TASKS["zip"], "pyro-svi"), (*TASKS["zip"], "pyro-nuts"), (MIXTURE, {"y": np.arange(5)}, "cavi")],
    ids=["pyro-svi", "pyro-nuts", "custom"],
)
def test_ctrl_c_keeps_the_work_of_pyro_and_of_a_custom_program(model, data, method, ctrl_c):
    ctrl_c(sweep=2)
    with pytest.raises(zf.Interrupted) as stop:
        zf.fit(model, data, method=method)
    assert (stop.value.fit.to_frames()["rate"] > 0).all(axis=None)


def test_in_a_later_restart_ctrl_c_leaves_the_best_so_far(ctrl_c):
    first = zf.fit(BPF, COUNTS, sweeps=10, tol=0)
    ctrl_c(sweep=11)
    with pytest.raises(zf.Interrupted) as stop:
        zf.fit(BPF, COUNTS, sweeps=10, tol=0, restarts=2)
    np.testing.assert_equal(numbers(stop.value.fit), numbers(first))


@pytest.mark.parametrize(("echo_seconds", "raised"), [(0, KeyboardInterrupt), (1000, zf.Interrupted)])
def test_a_second_ctrl_c_does_not_wait_unless_it_is_an_echo_of_the_first(echo_seconds, raised, ctrl_c, monkeypatch):
    monkeypatch.setattr(checkpointer, "_ECHO_SECONDS", echo_seconds)
    ctrl_c(sweep=3, presses=2)
    with pytest.raises(KeyboardInterrupt) as stop:
        zf.fit(BPF, COUNTS)
    assert stop.type is raised


def test_a_program_that_handles_ctrl_c_itself_is_left_to_it(ctrl_c):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    ctrl_c(sweep=3)
    assert zf.fit(BPF, COUNTS).converged
    assert heard


def test_a_fit_runs_in_any_thread(path):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(zf.fit, BPF, COUNTS, checkpoint=path).result().converged


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"counts": small_counts(seed=1)}, "other counts"),
        ({"counts": replace(COUNTS, users=COUNTS.users[::-1])}, "other counts"),
        ({"counts": replace(COUNTS, item_attributes=COUNTS.item_attributes[[]])}, "other attributes"),
        ({"model": MODELS["hpf"]}, "model = 'bpf', not 'hpf'"),
        ({"model": replace(BPF, factors=3)}, "factors = 2, not 3"),
        ({"method": "svi"}, "method = 'cavi', not 'svi'"),
        ({"method": zf.methods.CAVI(dtype="float64")}, "dtype = the default, not 'float64'"),
        ({"seed": 1}, "seed = 0, not 1"),
        ({"sweeps": 9}, "sweeps = the default, not 9"),
        ({"init": True}, "another init"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_checkpoint_of_another_fit_is_refused_with_the_cause_and_kept(change, cause, path):
    first = zf.fit(BPF, COUNTS, checkpoint=path)
    request, saved = {"model": BPF, "counts": COUNTS, **change, "init": change.get("init") and first}, path.read_bytes()
    with pytest.raises(zf.InputError, match=cause):
        zf.fit(**request, checkpoint=path, resume=True)
    assert path.read_bytes() == saved


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "damaged"),
        (lambda path: zf.load(path).save(path), "not a checkpoint"),
        (lambda path: rewrite_manifest(path, ["checkpoint", "version"], 99), "newer"),
        (lambda path: rewrite_manifest(path, ["checkpoint", "position", "sweep"], 10**6), "damaged"),
        (lambda path: rewrite_manifest(path, ["checkpoint", "position", "sweep"], -1), "damaged"),
        (lambda path: rewrite_manifest(path, ["checkpoint", "position", "sweep"], 0), "damaged"),
        (lambda path: rewrite_manifest(path, ["checkpoint", "restarts"], 1), "damaged"),
        (lambda path: rewrite_array(path, "checkpoint/position/sites/item_taste/shape", np.ones((9, 2))), "damaged"),
        (lambda path: rewrite_array(path, "checkpoint/position/objective", np.array([print])), "damaged"),
    ],
)
def test_a_harmed_checkpoint_is_refused_by_name(harm, message, every_checkpoint, path):
    shutil.copy(every_checkpoint(BPF, COUNTS, sweeps=3)[0], path)
    harm(path)
    with pytest.raises(zf.InputError, match=f"{path}.*{message}"):
        zf.fit(BPF, COUNTS, sweeps=3, checkpoint=path, resume=True)


def test_what_cannot_be_checkpointed_is_refused_before_the_fit(path, monkeypatch):
    monkeypatch.delattr(api, "Runner")
    for options, message in [
        ({"checkpoint": path / "in a missing folder"}, "Cannot write"),
        ({"checkpoint": path, "checkpoint_every": -1}, "checkpoint_every"),
        ({"resume": True}, "checkpoint="),
    ]:
        with pytest.raises(zf.InputError, match=message):
            zf.fit(BPF, COUNTS, **options)
    with pytest.raises(zf.InputError, match="Cannot save the tuple"):
        zf.fit(BPF, zf.Counts.from_sparse(np.eye(2), user_ids=[(0, 0), (0, 1)]), checkpoint=path)


def test_a_checkpoint_that_cannot_be_written_is_one_warning_and_the_fit_goes_on(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.warns(zf.FitWarning, match="No space left") as warned:
        assert zf.fit(BPF, COUNTS, checkpoint=path, checkpoint_every=0).converged
    assert len(warned) == 1
    assert not list(path.parent.iterdir())
