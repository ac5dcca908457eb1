"""The regional model's compiled sums against their array forms."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.kernels import tiles
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.posterior.families import Bernoulli, Gamma
from zipfact.inference.updates.regional import compiled_rates
from zipfact.inference.updates.regional.updates import RegionalUpdates

from support import table

PARTS = {
    "regions": {"districts": False, "neighbourhoods": False, "gate": True, "factors": 4},
    "two levels": {"districts": False, "factors": 1},
    "three levels": {"gate": True, "factors": 6},
}


@pytest.fixture(autouse=True)
def many_blocks(monkeypatch):
    monkeypatch.setattr(compiled_rates, "_BLOCK_CELLS", 100)
    monkeypatch.setattr(compiled_rates, "_USERS_A_SUM", 11)
    monkeypatch.setattr(tiles, "_TILE_BYTES", 200)


def swept(parts, kind, kernels):
    """The objective and the sites after a sweep from an uneven state. Some users have no home."""
    rng = np.random.default_rng(0)
    places = {axis: rng.choice(list("abc"), 90) for axis in ("region", "district", "neighbourhood")}
    counts = zf.Counts.from_sparse(table(70, 90), items=pd.DataFrame({"item": range(90), **places}), kind=kind)
    homes = pd.DataFrame({"home": rng.choice(["a", "b", "c", "far"], 70)}, index=counts.users)
    counts = replace(counts, user_attributes=homes).hide([(0, 0), (0, 1), (5, 7)])
    updates = RegionalUpdates(zf.models.Regional(**parts).for_counts(counts), kernels)

    def uneven(site, block):
        if isinstance(block, Gamma):
            return block.map(lambda parameter: parameter * rng.uniform(1, 2, parameter.shape))
        return Bernoulli(rng.random(block.probs.shape)) if isinstance(block, Bernoulli) else block

    shards, step = updates.whole_table(counts), assigning(kernels)
    assert isinstance(shards[0].by_user, tiles.TiledPairs)
    state = updates.sweep(shards, updates.start(counts, rng).map(uneven).map(step), step)
    return {"objective": updates.objective(shards, state)} | {site: q.mean for site, q in state.sites().items()}


@pytest.mark.parametrize("parts", PARTS.values(), ids=list(PARTS))
@pytest.mark.parametrize("kind", ["counts", "ratings"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_a_compiled_sweep_is_that_of_the_array_code(parts, kind, dtype, tolerance):
    found, wanted = swept(parts, kind, CompiledKernels(dtype)), swept(parts, kind, Kernels(float))
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=tolerance, err_msg=name)


def test_threads_change_no_bit():
    with thread_pool(3) as pool:
        shared = swept(PARTS["three levels"], "ratings", CompiledKernels(np.float32, pool))
    np.testing.assert_equal(shared, swept(PARTS["three levels"], "ratings", CompiledKernels(np.float32)))
