"""Large arrays are used again from sweep to sweep, but never while anything can still read them."""

import copy
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import zipfact as zf
from zipfact.inference.kernels import recycling
from zipfact.inference.kernels.recycling import Recycler

from support import each_model, masked_counts, small_counts


@pytest.fixture
def recycle_all(monkeypatch):
    def arrange():
        monkeypatch.setattr(recycling, "_MIN_BYTES", 1)

    return arrange


@pytest.mark.parametrize("view", [np.ravel, np.transpose, lambda array: array[2:, 1], memoryview])
def test_memory_is_lent_again_only_when_its_last_view_is_gone(view, recycle_all):
    recycle_all()
    recycler = Recycler()
    array = recycler.empty((5, 3), np.float32)
    address, kept = array.ctypes.data, view(array)
    del array
    other = recycler.empty((5, 3), np.float32)
    assert not np.shares_memory(other, kept)
    del kept
    assert recycler.empty((3, 5), np.int32).ctypes.data == address
    assert address % 64 == 0


def test_sizes_that_never_come_again_do_not_pile_up():
    recycler = Recycler()
    for length in range(100_000, 100_500):
        recycler.empty((length,), np.uint8)
    assert 0 < sum(map(len, recycler._spares.values())) < 40


def test_spares_go_with_the_recycler_and_not_into_its_copies(recycle_all):
    recycle_all()
    recycler = Recycler()
    kept = recycler.empty((1000,), float)
    recycler.empty((1000,), float)
    spare = weakref.ref(recycler._spares[8000][0])
    assert len(pickle.dumps(recycler)) < 1000
    assert not copy.deepcopy(recycler)._spares
    del recycler
    assert spare() is None
    kept[:] = 1
    assert kept.sum() == 1000


@pytest.mark.slow
@each_model("cavi", having="factors", without=["zipf-user", "zipf-constant"])
def test_recycling_changes_no_digit_of_a_fit(model, recycle_all):
    options = {"method": zf.methods.CAVI(overshoot=0.8), "sweeps": 5, "tol": 0, "restarts": 2}
    wanted = zf.fit(model, masked_counts(), **options)
    recycle_all()
    found = zf.fit(model, masked_counts(), **options)
    for site, factor in wanted.posterior.factors.items():
        np.testing.assert_equal(found.posterior.factors[site].parameters, factor.parameters)


@pytest.mark.slow
def test_a_fit_holds_at_most_seven_copies_of_the_factors():
    model, counts = zf.models.HPF(factors=50), small_counts(40_000, 10, density=0.2)
    options = {"method": zf.methods.CAVI(overshoot=0.8), "sweeps": 4, "threads": 1}
    zf.fit(model, counts, **options)  # compiles
    tracemalloc.start()
    try:
        zf.fit(model, counts, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 4 < peak / (40_000 * 50 * 4) < 7
