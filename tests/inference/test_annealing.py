"""The warm-up of a long fit."""

import shutil

import numpy as np
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference import api
from zipfact.inference.drivers import annealing
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.protocol import State
from zipfact.inference.registry import closed_forms

from support import assert_never_falls

pytestmark = pytest.mark.filterwarnings("ignore::zipfact.ConvergenceWarning")

HPF = zf.models.HPF(factors=12)


@pytest.fixture(scope="module")
def counts():
    """Sparse, with some 20 pairs a user."""
    rng = np.random.default_rng(0)
    rates = rng.gamma(0.3, 0.06, (2000, 12)) @ rng.gamma(0.3, 1, (12, 400))
    return zf.Counts.from_sparse(sparse.csr_array(rng.poisson(rates)))


@pytest.mark.parametrize("model", [HPF, pytest.param(zf.models.GRZIPF(factors=12), marks=pytest.mark.slow)])
def test_with_it_a_fit_gets_higher_in_under_half_of_the_sweeps(model, counts, monkeypatch):
    ours = zf.fit(model, counts, sweeps=200, tol=0).objective
    monkeypatch.setattr(annealing, "_MIN_PAIRS", np.inf)
    plain = zf.fit(model, counts, sweeps=200, tol=0).objective
    assert len(ours) == len(plain) == 200
    assert ours[90 - annealing.SWEEPS] > plain[-1]
    assert_never_falls(ours, 1e-6)


def test_the_fit_depends_neither_on_the_threads_nor_on_when_the_objective_is_evaluated(counts):
    one, two = (zf.fit(HPF, counts, sweeps=200, tol=0, threads=n, objective_every=n * 10) for n in (1, 2))
    np.testing.assert_array_equal(one.objective[1::2], two.objective)


def test_a_short_fit_a_warm_start_and_plain_steps_have_none(counts, monkeypatch):
    earlier = zf.fit(HPF, counts, sweeps=2)
    requests = {"sweeps": 199}, {"init": earlier}, {"method": zf.methods.CAVI(overshoot=0)}, {}
    ours = [zf.fit(HPF, counts, tol=0.1, **request).objective[0] for request in requests]
    monkeypatch.setattr(annealing, "_MIN_PAIRS", np.inf)
    plain = [zf.fit(HPF, counts, tol=0.1, **request).objective[0] for request in requests]
    assert np.equal(ours, plain).tolist() == [True, True, True, False]


@pytest.mark.parametrize("sweep", [-39, -7, 0, 1])
def test_a_checkpoint_from_within_it_has_its_true_elbo_and_resumes_exactly(sweep, counts, tmp_path, monkeypatch):
    write, path = api.write_checkpoint, tmp_path / "checkpoint"

    def write_one(path, request, fit, record):
        if record.position and record.position.sweep == sweep:
            write(path, request, fit, record)

    monkeypatch.setattr(api, "write_checkpoint", write_one)
    wanted = zf.fit(HPF, counts, tol=1e-4, checkpoint=path, checkpoint_every=0)
    monkeypatch.undo()

    so_far = zf.load(shutil.copy(path, tmp_path / "copy"))
    updates = closed_forms(so_far.model)["cavi"](so_far.model, Kernels())
    elbo = updates.objective(updates.shards(counts), State.of(so_far.posterior.factors))
    assert so_far.objective.tolist() == [pytest.approx(elbo, rel=1e-6)]

    resumed = zf.fit(HPF, counts, tol=1e-4, checkpoint=path, resume=True)
    np.testing.assert_array_equal(resumed.objective, wanted.objective)
    np.testing.assert_array_equal(resumed.to_frames()["item_taste"], wanted.to_frames()["item_taste"])
