"""How much of the truth the 90% intervals of `predict` hold on planted tables, and what they cost.

python benchmarks/intervals.py [--seed N] [--audit] [MODEL ...]

Each table is drawn from the model, and fitted with its true number of factors and no other setting. Costs are on one
thread, in sweeps of that model's CAVI.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import zipfact as zf
from zipfact.inference.posterior.quantities import CellPosterior
from zipfact.models.core.cells import Cells
from zipfact.serving.sampled import sampled

m = zf.models
LARGE, SMALL, CELLS = (943, 1682), (300, 400), 10_000
PLANTED = {
    "bpf": (m.BPF(factors=10, user_rate=42), LARGE),
    "hpf": (m.HPF(factors=10, user_rate_mean=64), LARGE),
    "nbf": (m.NBF(factors=10, user_rate_mean=28), LARGE),
    "hurdle": (m.Hurdle(factors=10, user_rate_mean=64), LARGE),
    "gr-zipf": (m.GRZIPF(factors=5, user_rate=0.8, user_weight_rate=60, user_community_rate=70), LARGE),
    "regional": (m.Regional(factors=5), (600, 800)),
    "nnm": (m.NNM(factors=4), SMALL),
    "zipf": (m.ZIPF(factors=4, user_rate=2), SMALL),
    "amp-zipf": (m.AMPZIPF(factors=4, user_rate=1), SMALL),
}


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def measure(planted, shape, seed, with_audit):
    counts, truth = zf.simulate(planted, users=shape[0], items=shape[1], seed=seed)
    model, rng = type(planted)(factors=planted.factors), np.random.default_rng(seed)
    options = {"method": "cavi"} if model.name == "nnm" else {}  # whose default is a point estimate
    fit = zf.fit(model, counts, threads=1, **options)
    rows, columns = (rng.integers(size, size=CELLS) for size in shape)
    inputs = fit.model.inputs(fit.counts)
    rates = fit.model.rate_at({**truth, **inputs}, Cells(rows, columns))

    def held(low, high):
        return np.mean((low <= rates) & (rates <= high))

    def sweeps(number):
        return zf.fit(model, counts, method="cavi", init=fit, sweeps=number, tol=0, threads=1).seconds

    own = CellPosterior.of_pairs(fit.model, fit.posterior, inputs, rows, columns).draws(fit.model.rate_at, 200, rng)
    zf.fit(model, counts, method="gibbs", init=fit, sweeps=22, threads=1)  # which compiles
    sweep = (min(sweeps(45), sweeps(45)) - min(sweeps(5), sweeps(5))) / 40
    run, seconds = timed(lambda: sampled(fit, threads=1))
    found = zf.predict(fit, pd.DataFrame({"user": rows, "item": columns}), of="rate")
    figures = {
        "pairs": counts.nonzeros,
        "cavi": held(*np.quantile(own[0], [0.05, 0.95], axis=0)),
        "predict": held(found["low"], found["high"]),
        "seconds": seconds,
        "in sweeps": seconds / sweep,
        "chains": run.posterior.chains,
        "length": int(run.posterior.monitor["sweeps"][1]),
        "mixed": run.converged,
    }
    return figures | ({"audit": zf.audit(fit).intervals.figures["coverage"]} if with_audit else {})


parser = argparse.ArgumentParser()
parser.add_argument("models", nargs="*")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--audit", action="store_true", help="Also give the coverage that the audit estimates.")
asked = parser.parse_args()
warnings.simplefilter("ignore", zf.ConvergenceWarning)
for name in asked.models or PLANTED:
    figures = measure(*PLANTED[name], asked.seed, asked.audit)
    print(name, {key: round(float(value), 3) for key, value in figures.items()}, flush=True)
