"""zipfact against itself: models, methods and threads, the sweeps that a fit needs, and the machine's limits.

python benchmarks/sweeps.py models | gibbs | threads | limits | warm_up | release | generic [DATA]
"""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import count
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import numba
import numpy as np
from scipy import sparse

import zipfact as zf
from zipfact.inference.drivers import annealing
from zipfact.inference.drivers.steps import assigning, climbing
from zipfact.inference.kernels import lanes
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import make_shards
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.registry import closed_forms

from measuring import EVERY, FACTORS, all_seconds, least_seconds, log_likelihood, release_in, tastes_of
from tables import heavy_tailed, table_named

BPF, HPF = zf.models.BPF(factors=FACTORS), zf.models.HPF(factors=FACTORS)
fitted = partial(zf.fit, tol=0, objective_every=EVERY)


def ten_sweeps(model, counts, kernels):
    """A function that goes on for ten sweeps, as a fit does, and evaluates the objective."""
    updates, rng = closed_forms(model)["cavi"](model.for_counts(counts), kernels), np.random.default_rng(0)
    updates.overshoot = zf.methods.CAVI().overshoot_for(counts.nonzeros)
    shards, state = updates.whole_table(counts), updates.start(counts, rng).map(assigning(kernels))

    def go_on():
        nonlocal state
        for _ in range(EVERY):
            state = updates.sweep(shards, state, climbing(updates, state))
        updates.objective(shards, state)

    return go_on


def models(counts):
    """On one thread."""
    cases = {
        "bpf": (BPF, CompiledKernels()),
        "gr-zipf": (zf.models.GRZIPF(factors=FACTORS - 8, communities=8), CompiledKernels()),
        "bpf, float64": (BPF, CompiledKernels(np.float64)),
    }
    found = least_seconds({name: ten_sweeps(model, counts, kernels) for name, (model, kernels) in cases.items()}, 11)
    for name, seconds in found.items():
        print(f"{name:13} {1000 * seconds / EVERY:5.0f} ms, {seconds / found['bpf']:.2f} times bpf")


def gibbs(counts):
    """As the difference of two fits, so with each draw's log joint and moments. Gibbs sampling has only float64."""
    fits = {
        "gibbs": lambda more: zf.fit(BPF, counts, method=zf.methods.Gibbs(chains=1, warmup=20, draws=20 + more)),
        "cavi": lambda more: fitted(BPF, counts, sweeps=10 + more),
        "cavi, float64": lambda more: fitted(BPF, counts, method=zf.methods.CAVI(dtype="float64"), sweeps=10 + more),
    }
    found = least_seconds({(name, more): partial(fit, more) for name, fit in fits.items() for more in (0, 40)}, 3)
    sweep = {name: (found[name, 40] - found[name, 0]) / 40 for name in fits}
    for name, seconds in sweep.items():
        print(f"{name:13} {1000 * seconds:5.0f} ms; gibbs takes {sweep['gibbs'] / seconds:.2f} times as long")


@numba.njit(nogil=True)
def multiply_add(rows, width, turns):
    """Chains of multiply-adds that never leave the registers."""
    sums = lanes.load(rows, 0, width)
    for _ in range(turns):
        sums = lanes.plus_scaled(sums, rows[1, 0], sums)
    lanes.store(rows, 1, sums)


def threads(counts):
    """HPF, also on a table of the same shape in which a few items hold most of the counts."""
    skewed = heavy_tailed(*counts.shape, 6 * counts.nonzeros, spread=3.5)
    share = np.sort(skewed.matrix.sum(axis=0))[-20:].sum() / skewed.total
    tables = {"as given": counts, f"{share:.0%} on 20 items": skewed}
    arithmetic = [(np.zeros((2, 96), np.float32), (0,) * 96, 2_000_000) for _ in range(64)]
    with thread_pool(2) as pool:
        both = {1: CompiledKernels(), 2: CompiledKernels(pool=pool)}
        cases = {name: {n: ten_sweeps(HPF, table, k) for n, k in both.items()} for name, table in tables.items()}
        cases["arithmetic alone"] = {n: partial(k.each, multiply_add, arithmetic) for n, k in both.items()}
        for name, works in cases.items():
            # A core that was idle takes a while to get going. Both ratios are shown, since on a shared machine one
            # core is more often undisturbed than two are.
            one, two = all_seconds(works, 11, in_a_row=2).values()
            ratios = f"{np.median(one / two):.2f} times one in the median, {one.min() / two.min():.2f} at the quickest"
            print(f"{name:24} {1000 * two.min() / EVERY:4.0f} ms on two threads; {ratios}", flush=True)


def limits(counts):
    """The allocation pass against its arithmetic at the peak rate, and against only fetching and adding its rows."""
    (shard,), kernels, rng = make_shards(counts, np.float32), CompiledKernels(), np.random.default_rng(0)
    users, items = (rng.random((rows, FACTORS), np.float32) for rows in counts.shape)
    for side, pairs, own, other in (("users", shard.by_user, users, items), ("items", shard.by_item, items, users)):
        turns = 2 * FACTORS * counts.nonzeros // 96  # a pair takes K multiply-adds for its rate and K for its share
        works = {
            "pass": partial(kernels.allocate, pairs, own, other),
            "arithmetic": partial(multiply_add, np.zeros((2, 96), np.float32), (0,) * 96, turns),
            "fetching": partial(kernels.sum_over, pairs, other),
            "pass, rows in cache": partial(kernels.allocate, replace(pairs, columns=pairs.columns % 64), own, other),
        }
        found = least_seconds(works, 21)
        print(side, *(f"{name} {1e9 * seconds / counts.nonzeros:.1f} ns a pair;" for name, seconds in found.items()))


def warm_up(counts):
    """Default fits with and without annealing, over three seeds, and how much of the top ten 500 sweeps change."""
    users, model = np.linspace(0, counts.shape[0] - 1, 500).astype(int), zf.models.HPF()

    def top_ten(fit):
        user_taste, item_taste = tastes_of(fit)
        return np.argpartition(user_taste[users] @ item_taste.T, -10)[:, -10:]

    def measured(seed):
        fit, longer = zf.fit(model, counts, seed=seed), fitted(model, counts, sweeps=500, seed=seed)
        kept = (top_ten(fit)[:, :, None] == top_ten(longer)[:, None]).any(axis=2)
        return fit.seconds, fit.objective[-1], 1 - kept.mean()

    fitted(model, counts, sweeps=2)
    for length in (0, annealing.SWEEPS):
        with patch.object(annealing, "length", return_value=length):
            seconds, elbo, changed = np.mean([measured(seed) for seed in range(3)], axis=0)
        print(f"{length} annealed sweeps: {seconds:.2f} s, ELBO {elbo:.0f}, {changed:.1%} of the top ten still change")


def release(counts):
    """Against the zipfact in the folder ZIPFACT_RELEASE: the time of 40 more sweeps on two threads, taking turns."""
    script = f"""
import sys, zipfact as zf
from scipy import sparse
counts = zf.Counts.from_sparse(sparse.load_npz(sys.argv[1]))
for sweeps in (1, 10, 50, 10, 50):
    fit = zf.fit(zf.models.HPF(factors={FACTORS}), counts, sweeps=sweeps, tol=0, objective_every={EVERY}, threads=2)
    print(fit.seconds)
"""

    def seconds(path, settings):
        printed = subprocess.check_output([sys.executable, "-W", "ignore", "-c", script, path], env=settings)
        return np.array(printed.split()[1:], float).reshape(-1, 2)

    with NamedTemporaryFile(suffix=".npz") as file:
        sparse.save_npz(file.name, counts.matrix, compressed=False)
        both = os.environ | {"PYTHONPATH": release_in(os.environ["ZIPFACT_RELEASE"])}, os.environ
        runs = np.array([[seconds(file.name, settings) for settings in both] for _ in range(3)])
    then, now = np.diff(runs.min(axis=(0, 2)))[:, 0] / 40
    print(f"{1000 * now:.1f} ms a sweep, against {1000 * then:.1f} ms; {then / now:.2f} times as fast")


def generic(counts, steps=1500):
    """Time to numpyro-svi's likelihood of a tenth of the counts, held out, compiling apart. Give a small DATA."""
    held = counts.matrix.copy()
    held.data = np.random.default_rng(0).binomial(held.data.astype(int), 0.1).astype(float)
    train = zf.Counts.from_sparse(counts.matrix - held)
    held.eliminate_zeros()

    def density(fit):
        users, items = tastes_of(fit)
        return log_likelihood(held, users / 9, items)

    compiling = zf.fit(HPF, train, method="numpyro-svi", sweeps=1).seconds
    slow = zf.fit(HPF, train, method="numpyro-svi", sweeps=steps)
    seconds = slow.seconds - compiling
    print(f"numpyro-svi, {steps} steps: {density(slow):.4f} in {seconds:.0f} s, and {compiling:.0f} s to compile")
    fitted(HPF, train, sweeps=2)
    for sweeps in (round(2 * 1.4**power) for power in count()):
        quick = fitted(HPF, train, sweeps=sweeps)
        print(f"cavi, {sweeps} sweeps: {density(quick):.4f} in {quick.seconds:.2f} s", flush=True)
        if density(quick) >= density(slow):
            return print(f"{seconds / quick.seconds:.0f} times as fast")
        if sweeps > 200:
            return print("cavi does not get there")


if __name__ == "__main__":
    table = table_named(sys.argv[2] if sys.argv[2:] else None)
    print(table, f"K = {FACTORS}")
    {work.__name__: work for work in (models, gibbs, threads, limits, warm_up, release, generic)}[sys.argv[1]](table)
