"""A large table's pairs come tile by tile. With tiles of a few rows, so do a small one's."""

import numpy as np
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference.kernels import tiles
from zipfact.inference.kernels.compiled import CompiledKernels, width_for
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.registry import closed_forms

from support import FULL_REGIONAL, MODELS, described_counts, masked_counts, small_counts
from support.kernel_calls import OVER_PAIRS, problem

EXACT = {"sweeps": 5, "tol": 0, "restarts": 1}
TASKS = {
    **{name: (MODELS[name], masked_counts()) for name in ("bpf", "hpf", "gr-zipf", "regional", "nmf-kl", "nmf-l2")},
    "regional-full": (FULL_REGIONAL, described_counts("ratings")),
}


def in_tiles(pairs, n_tiles=4):
    found = tiles.tiled(pairs, n_tiles * tiles._TILE_BYTES // pairs.n_columns)
    assert len(found.tiles) == n_tiles
    return found


def shrink_tiles(monkeypatch, tile_bytes, least_run=2):
    monkeypatch.setattr(tiles, "_TILE_BYTES", tile_bytes)
    monkeypatch.setattr(tiles, "_MIN_RUN", least_run)


def test_tiles_hold_each_pair_once_and_each_row_once_a_tile():
    pairs = problem(50, 60, 1, np.float64)[0]
    found = in_tiles(pairs)
    assert sorted(zip(found.rows, found.columns, found.values, strict=True)) == list(
        zip(pairs.rows, pairs.columns, pairs.values, strict=True)
    )
    assert found.n_rows == 50
    np.testing.assert_array_equal(found.degrees, pairs.degrees)
    for rows in np.split(found.run_rows, found.tile_starts[1:-1]):
        assert len(set(rows)) == len(rows)
    assert found.columns[: found.starts[found.tile_starts[1]]].max() < 15
    with pytest.raises(TypeError):
        found.take(np.array([0]))


def test_a_table_that_fits_the_cache_is_left_as_it_is():
    pairs = problem(50, 60, 1, np.float64)[0]
    assert tiles.tiled(pairs, 200) is pairs


@pytest.mark.parametrize("name", sorted(set(OVER_PAIRS) - {"rates"}))
@pytest.mark.parametrize("users", [9, pytest.param(14_000, marks=pytest.mark.slow)], ids=["plain", "lanes"])
def test_kernels_give_on_tiles_what_the_reference_gives_without(name, users):
    pairs, own, other = problem(users, 70, 11, np.float64)
    assert bool(width_for(pairs, other)) == (users > 9)
    with thread_pool(2) as pool:
        found = OVER_PAIRS[name](CompiledKernels(np.float64, pool), in_tiles(pairs), own, other)
    np.testing.assert_allclose(found, OVER_PAIRS[name](Kernels(), pairs, own, other), rtol=1e-11)


@pytest.mark.parametrize("users", [9, pytest.param(3000, marks=pytest.mark.slow)], ids=["plain", "lanes"])
def test_rates_come_in_the_order_of_the_tiles(users):
    pairs, own, other = problem(users, 70, 11, np.float64)
    pairs = in_tiles(pairs)
    wanted = (own[pairs.rows] * other[pairs.columns]).sum(axis=1)
    np.testing.assert_allclose(CompiledKernels(np.float64).rates(pairs, own, other), wanted, rtol=1e-11)


@pytest.mark.parametrize("users", [9, pytest.param(3000, marks=pytest.mark.slow)], ids=["plain", "lanes"])
def test_drawn_counts_go_to_their_own_rows(users):
    pairs, own, _ = problem(users, 70, 11, np.float64)
    other = np.eye(11)[np.arange(70) % 11]  # which leaves each count no choice
    drawn = DrawingKernels(np.random.default_rng(0)).allocate(in_tiles(pairs), own, other)
    np.testing.assert_array_equal(drawn, Kernels().sum_over(pairs, other, pairs.values))


def test_a_table_with_no_pairs_has_tiles_too():
    pairs = tiles.tiled(Pairs.of(sparse.csr_array((3, 40)), np.float64), tiles._TILE_BYTES)
    assert not CompiledKernels(np.float64).allocate(pairs, np.ones((3, 2)), np.ones((40, 2))).any()


@pytest.mark.parametrize("name", TASKS)
def test_a_fit_in_tiles_is_the_same_fit(name, monkeypatch, short_search):
    model, counts = TASKS[name]
    method = zf.methods.EM(dtype="float64") if "nmf" in name else zf.methods.CAVI(dtype="float64", overshoot=0.8)
    wanted = zf.fit(model, counts, method=method, **EXACT)
    shrink_tiles(monkeypatch, 48)
    (shard,) = closed_forms(model)[method.name](model.for_counts(counts), Kernels()).whole_table(counts)
    assert len(shard.by_user.tiles) > 1
    assert len(shard.by_item.tiles) > 1
    found = zf.fit(model, counts, method=method, **EXACT)
    np.testing.assert_allclose(found.objective, wanted.objective, rtol=1e-11)
    for site, factor in wanted.posterior.factors.items():
        np.testing.assert_allclose(found.posterior.factors[site].mean, factor.mean, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cavi", zf.methods.Gibbs(chains=1, draws=2, warmup=1)], ids=["cavi", "gibbs"])
def test_threads_change_no_digit_of_a_fit_in_tiles(method, monkeypatch):
    shrink_tiles(monkeypatch, 2048)
    counts = small_counts(1500, 600)
    one, three = (zf.fit(MODELS["bpf"], counts, method=method, sweeps=3, threads=threads) for threads in (1, 3))
    np.testing.assert_array_equal(one.objective, three.objective)
