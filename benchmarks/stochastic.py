"""AMP-ZIPF at scale: batch sweeps, the cost of a stochastic step, the heap, and a whole data set.

python benchmarks/stochastic.py batch | step | heap | whole VISITS ITEMS | race VISITS ITEMS [SHARE]
"""

import resource
import sys
import time
from dataclasses import replace

import numpy as np

import zipfact as zf
from zipfact.comparisons.diagnostics.elpd import held_out_scores
from zipfact.counts.holdout import hold_out_cells, subtable
from zipfact.inference.drivers.ascent import factorised
from zipfact.inference.drivers.cavi import ascent_for
from zipfact.inference.drivers.steps import assigning
from zipfact.inference.drivers.svi import Stochastic
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.protocol import State
from zipfact.inference.updates.amp_zipf import AMPZIPFUpdates

from measuring import EVERY
from tables import heavy_tailed


def batch():
    """50 sweeps on a table of the size of the paper's."""
    counts = heavy_tailed(4734, 1214, 15_148)
    fit = zf.fit(zf.models.AMPZIPF(factors=30, communities=4), counts, sweeps=50, tol=0)
    print(f"{counts}: {fit.seconds:.0f} s, least gain of a sweep {np.diff(fit.objective).min():.3g}")


def step():
    """One step of 64 users and 64 items, as the table grows tenfold each way with the same pairs per user."""
    for zeros in (64, "all"):
        for users in (5_000, 50_000, 500_000)[: 3 if zeros == 64 else 2]:
            counts, rng = heavy_tailed(users, users // 2, 10 * users), np.random.default_rng(0)
            updates = AMPZIPFUpdates(zf.models.AMPZIPF(communities=4), CompiledKernels(float))
            state = updates.start(counts, rng).map(assigning(updates.kernels))
            walk, seconds = Stochastic(updates, zf.methods.SVI(zeros=zeros), counts, state, rng), []
            for _ in range(30):
                nodes = [np.sort(rng.choice(size, 64, replace=False)) for size in counts.shape]
                began = time.perf_counter()
                walk.step(*nodes)
                seconds.append(time.perf_counter() - began)
            print(f"zeros={zeros!s:4} {users:6} users: {1000 * np.median(seconds):6.1f} ms a step")


def starting_fit(model, counts):
    """The default start as a fit, so that it can be scored and shared."""
    updates = AMPZIPFUpdates(model.for_counts(counts), CompiledKernels(float))
    state = updates.best_start(counts, np.random.default_rng(0), lambda *on: ascent_for(*on).settled)
    stand_in = zf.fit(zf.models.BPF(factors=1), counts, sweeps=1)
    return replace(stand_in, model=updates.model, posterior=factorised(state, updates.model))


def heap():
    """With and without the heap, which adds about 14 zeros a user and 42 an item here, from one start."""
    model, counts = zf.models.AMPZIPF(factors=4), zf.simulate_cities().counts
    start = starting_fit(model, counts)
    print(f"batch ELBO {zf.fit(model, counts, init=start).objective[-1]:.0f}")
    for zeros, use_heap in ((8, False), (8, True), (32, False), (32, True), (56, False)):
        method = zf.methods.SVI(batch=100, zeros=zeros, heap=use_heap)
        fits = [
            zf.fit(model, counts, method=method, init=start, sweeps=100, tol=0, objective_every=100, seed=s)
            for s in range(3)
        ]
        elbo, seconds = np.mean([(fit.objective[-1], fit.seconds) for fit in fits], axis=0)
        print(f"zeros={zeros:3} heap={use_heap!s:5} ELBO after 100 sweeps {elbo:.0f}, {seconds:.1f} s")


def whole(visits, items):
    """The defaults on a real table, with a tenth of its pairs and a sample of its zeros held out."""
    model, rng = zf.models.AMPZIPF(), np.random.default_rng(0)
    train, held_out = hold_out_cells(zf.read(visits, items=items), 0.1, rng)
    fit = zf.fit(model, train, method="svi")
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{train}: {fit}, {len(fit.objective)} sweeps, {fit.seconds:.0f} s, peak {megabytes:.0f} MB")
    for name, one in (("start", starting_fit(model, train)), ("svi", fit)):
        print(
            f"held-out log density per cell, {name}: {held_out.mean(held_out_scores(one, held_out, 200, rng))[0]:.6f}"
        )


def race(visits, items, share="1"):
    """The default svi and cavi, each to its end, on a share of the users and items. The last ELBO of each is exact."""
    counts, rng = zf.read(visits, items=items), np.random.default_rng(0)
    chosen = (np.sort(rng.choice(size, round(float(share) * size), replace=False)) for size in counts.shape)
    counts, model = subtable(counts, *chosen), zf.models.AMPZIPF()
    zf.fit(model, counts, method="svi", sweeps=1)  # which compiles
    print(counts)
    for method in (zf.methods.SVI(), zf.methods.CAVI(size_limit=counts.known_cells)):
        fit = zf.fit(model, counts, method=method, objective_every=EVERY)
        with thread_pool(None) as pool:
            updates = AMPZIPFUpdates(fit.model, CompiledKernels(float, pool))
            elbo = updates.objective(
                updates.shards(counts), State.of(fit.posterior.factors).map(assigning(updates.kernels))
            )
        print(f"{method.name}: ELBO {elbo:.0f} after {fit.seconds:.0f} s, converged: {fit.converged}")
        print(f"  every {EVERY} sweeps after the warm-up:", fit.objective.round(), flush=True)


if __name__ == "__main__":
    {"batch": batch, "step": step, "heap": heap, "whole": whole, "race": race}[sys.argv[1]](*sys.argv[2:])
