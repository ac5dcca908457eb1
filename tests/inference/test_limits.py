"""Limits on settings: refused before memory is taken, and above real use."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference import limits, request
from zipfact.inference.posterior import mixing
from zipfact.inference.posterior.kinds import Draws
from zipfact.models.regional import model as regional

from support import MODELS, ROOT, small_counts

BPF, SMALL = MODELS["bpf"], small_counts()
WIDE = zf.Counts.from_sparse(sparse.eye_array(30_000))
YELP = ROOT.parent / "shared" / "data" / "yelp"
methods = zf.methods


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 4e9)


@pytest.fixture(scope="module")
def wide_fit():
    return zf.fit(BPF, WIDE, sweeps=1)


REQUESTS = {
    "factors must be .* to 10,000": lambda _: zf.models.BPF(factors=10**6),
    "communities must be": lambda _: zf.models.GRZIPF(communities=10**6),
    "sweeps must be .* to 1,000,000,000": lambda _: zf.fit(BPF, SMALL, sweeps=10**12),
    "sweeps, which gibbs runs to the last": lambda _: zf.fit(BPF, SMALL, method="gibbs", sweeps=10**9),
    "sweeps, which numpyro-svi runs to the last": lambda _: zf.fit(BPF, SMALL, method="numpyro-svi", sweeps=10**9),
    "restarts must be": lambda _: zf.fit(BPF, SMALL, restarts=10**9),
    "threads must be": lambda _: zf.fit(BPF, SMALL, threads=10**6),
    "chains must be": lambda _: methods.Gibbs(chains=10**6),
    "draws must be .* to 10,000,000": lambda _: methods.Gibbs(draws=10**12),
    "warmup must be": lambda _: methods.NumPyroNUTS(warmup=10**12),
    "particles must be": lambda _: methods.NumPyroSVI(particles=10**9),
    "9.6 GB, and this process may use 4.0 GB. Use fewer factors": lambda _: zf.fit(replace(BPF, factors=10_000), WIDE),
    "draws would take .* fewer chains": lambda _: zf.fit(
        replace(BPF, factors=9), WIDE, method=methods.Gibbs(chains=999)
    ),
    "draws would take at least 38.4 GB": lambda _: zf.fit(BPF, WIDE, method=methods.NumPyroNUTS(draws=10_000)),
    "Use fewer particles": lambda _: zf.fit(BPF, WIDE, method=methods.NumPyroSVI(particles=10_000)),
    "fewer users or items": lambda _: zf.simulate(BPF, users=10**12, items=5),
    "draws every cell": lambda _: zf.simulate(BPF, users=np.int64(2**32), items=np.int64(2**32)),
    "draws every cell, up to": lambda _: zf.simulate_cities(users=10**12),
    "latent values, .* fewer factors": lambda _: zf.simulate(replace(BPF, factors=10_000), users=30_000, items=1),
    "tastes must be": lambda _: zf.simulate_cities(tastes=10**9),
    "Use fewer tastes": lambda _: zf.simulate_cities(users=10**6, items=4, tastes=1000),
    "smaller n": lambda fit: zf.recommend(fit, n=10**9),
    "lists would take": lambda fit: zf.similar_items(fit, n=10**9),
    "draws must be .* to 20,000,000": lambda fit: zf.predict(fit, [(0, 0)], draws=10**12),
    "draws must be .* to 1,000,000": lambda fit: fit.to_arviz(draws=10**12),
    "Ask for fewer": lambda fit: fit.to_arviz(draws=10**5),
}


@pytest.mark.parametrize("message", REQUESTS)
def test_a_setting_past_a_limit_is_refused_in_little_memory(message, wide_fit):
    with pytest.raises(zf.InputError, match=message):
        REQUESTS[message](wide_fit)  # once for what it imports
    tracemalloc.start()
    with pytest.raises(zf.InputError):
        REQUESTS[message](wide_fit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_a_huge_n_is_only_all_the_items(wide_fit):
    assert len(zf.recommend(wide_fit, 0, n=10**30)) == 29_999


@pytest.mark.parametrize("chains", [1, 2])
def test_long_chains_are_thinned_to_be_judged(chains, monkeypatch):
    rng = np.random.default_rng(0)
    draws = Draws({site: rng.gamma(1, 1, (chains, 2000, *shape)) for site, shape in BPF.site_shapes(SMALL).items()})
    assert mixing.mixing(BPF, SMALL, draws).ess > 1000
    monkeypatch.setattr(mixing, "_MAX_DRAWS", 400 // chains)
    thinned = mixing.mixing(BPF, SMALL, draws)
    assert thinned.agree
    assert thinned.ess < 400


def sized(users, items, pairs):
    """All that the limits read of a table."""
    ids = {"users": pd.RangeIndex(users), "items": pd.RangeIndex(items)}
    sizes = {"shape": (users, items), "nonzeros": pairs, "known_cells": users * items}
    return SimpleNamespace(**ids, **sizes, unknown=SimpleNamespace(nnz=0))


@pytest.mark.parametrize("model", [zf.models.BPF, zf.models.HPF, zf.models.GRZIPF])
@pytest.mark.parametrize("method", [methods.CAVI(), methods.SVI(), methods.Gibbs(chains=1)], ids=lambda one: one.name)
def test_a_million_users_with_48_million_pairs_and_50_factors_are_allowed(model, method):
    counts = sized(1_000_000, 380_000, 48_000_000)
    request.require_room(model(factors=50), counts, method)
    with pytest.raises(zf.InputError, match="latent values; the limit"):
        request.require_room(model(factors=5000), counts, method)


def test_the_machines_memory_is_found(monkeypatch):
    monkeypatch.undo()
    assert limits.machine_memory() > 1e8


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/", {"memory.max": "500000", "memory.swap.max": "0"}, 500_000),
        ("0::/", {"memory.max": "500000", "memory.swap.max": "max"}, 500_000 + 1024),
        ("0::/jobs/7", {"jobs/memory.max": "300000", "jobs/7/memory.max": "max"}, 300_000 + 1024),
        ("3:cpu:/a\n2:memory:/docker/1f", {"memory/memory.limit_in_bytes": "200000"}, 200_000 + 1024),
        ("2:memory:/", {"memory/memory.limit_in_bytes": "2000", "memory/memory.memsw.limit_in_bytes": "2100"}, 2100),
    ],
)
def test_a_containers_limit_counts(membership, files, wanted, tmp_path, monkeypatch):
    monkeypatch.undo()
    for name, text in {"self/cgroup": membership, "meminfo": "SwapTotal: 1 kB", **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text + "\n")
    for root in ("_PROC", "_CGROUPS"):
        monkeypatch.setattr(limits, root, tmp_path)
    assert limits.machine_memory() == wanted
    with pytest.raises(zf.InputError, match="this process may use"):
        zf.fit(BPF, WIDE)


@pytest.mark.skipif(not YELP.exists(), reason="the Yelp data is not in ../shared/data")
@pytest.mark.slow
@pytest.mark.parametrize("model", ["bpf", "regional"])
def test_nuts_on_all_of_yelp_is_refused(model, cli):
    table = YELP / "visits.csv.gz", "--items", YELP / "items.csv"
    status, _, complaint = cli("fit", *table, "--model", model, "--method", "numpyro-nuts")
    assert (status, "too large for numpyro-nuts" in complaint, "Use cavi" in complaint) == (2, True, True)


def test_checking_a_regional_fit_does_not_find_its_places_a_second_time(monkeypatch):
    calls, completed = [], regional.Regional.completed
    monkeypatch.setattr(regional.Regional, "completed", lambda *arguments: calls.append(1) or completed(*arguments))
    items = pd.DataFrame({"item": range(8), "lat": np.linspace(53, 54, 8), "lon": -1.5})
    zf.fit(zf.models.Regional(), zf.Counts.from_sparse(SMALL.matrix, items=items), sweeps=1)
    assert len(calls) == 1
