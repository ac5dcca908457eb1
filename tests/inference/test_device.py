"""The sweeps that are compiled for a GPU. Where there is none, the same programs run on the CPU."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import zipfact as zf
from zipfact.inference.drivers import device
from zipfact.inference.registry import ON_GPU
from zipfact.inference.updates import spectral

from support import FULL_REGIONAL, MODELS, assert_never_falls, described_counts, masked_counts

CASES = {
    **{name: (model, masked_counts()) for name, model in MODELS.items() if type(model) in ON_GPU},
    "regional": (replace(FULL_REGIONAL, gate=False), described_counts("counts")),
    "regional with gate and stars": (FULL_REGIONAL, described_counts("ratings")),
}
HAS_GPU = jax.default_backend() == "gpu"


@pytest.fixture
def gpu(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(device, "first_gpu", lambda: jax.devices("cpu")[0])


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "hpf")) for name in CASES])
def test_a_fit_on_the_device_is_the_fit_on_the_processor(name, gpu):
    start = zf.fit(*CASES[name], sweeps=1)
    options = {"method": zf.methods.CAVI(dtype="float64"), "sweeps": 5, "tol": 0, "init": start}
    wanted, found = (zf.fit(*CASES[name], device=where, **options) for where in ("cpu", "gpu"))
    np.testing.assert_allclose(found.objective, wanted.objective, rtol=1e-10)
    for site, frame in wanted.to_frames().items():
        np.testing.assert_allclose(found.to_frames()[site], frame, rtol=1e-8)


def test_so_is_one_from_the_spectral_start_of_a_large_table(gpu, monkeypatch):
    monkeypatch.setattr(spectral, "MIN_PAIRS", 0)
    options = {"method": zf.methods.CAVI(dtype="float64"), "sweeps": 3, "tol": 0}
    wanted, found = (zf.fit(*CASES["hpf"], device=where, **options) for where in ("cpu", "gpu"))
    np.testing.assert_allclose(found.objective, wanted.objective, rtol=1e-6)


@pytest.mark.parametrize("name", ["regional", "amp-zipf"])
@pytest.mark.slow
def test_the_search_for_a_start_runs_there_too(name, gpu, tmp_path):
    counts = zf.simulate_cities(users=60, items=30, cities=2).counts
    wanted, found = (zf.fit(MODELS[name], counts, sweeps=5, device=where) for where in ("cpu", "gpu"))
    assert_never_falls(found.objective, 1e-6)
    assert found.objective[-1] == pytest.approx(wanted.objective[-1], rel=1e-4)
    found.save(tmp_path / "m")
    assert zf.recommend(zf.load(tmp_path / "m")).equals(zf.recommend(found))


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_asking_for_a_gpu_where_there_is_none_is_explained():
    with pytest.raises(zf.InputError, match="JAX finds no GPU"):
        zf.fit(MODELS["bpf"], masked_counts(), device="gpu")


@pytest.mark.parametrize(("name", "method"), [("zipf-item", "cavi"), ("bpf", "gibbs")])
def test_what_has_no_gpu_form_is_refused(name, method):
    with pytest.raises(zf.InputError, match="for cavi on 'bpf'"):
        zf.fit(MODELS[name], masked_counts(), method=method, device="gpu")
