"""What the speed benchmarks share."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy import special

FACTORS = 50
EVERY = 10  # sweeps between evaluations of the objective


def in_fresh_process(function, *arguments, cores=None):
    """Kept to so many cores, which no library's own threads can then exceed."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-cores:] if cores else allowed)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        os.sched_setaffinity(0, allowed)


def release_in(folder):
    """Python would pass over a wrong folder in silence, and this release would be held against itself."""
    return str(Path(folder, "zipfact").resolve(strict=True).parent)


def seconds_of(work, pause):
    time.sleep(pause)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def all_seconds(works, rounds=7, pause=0.0, in_a_row=1):
    """For each, shape (rounds, in_a_row). They take turns, so that all meet the same machine."""
    seconds = [[[seconds_of(work, pause) for _ in range(in_a_row)] for work in works.values()] for _ in range(rounds)]
    return dict(zip(works, np.swapaxes(seconds, 0, 1), strict=True))


def least_seconds(works, rounds=7, pause=0.0):
    """For each. The machine's other work can only add time."""
    return {name: seconds.min() for name, seconds in all_seconds(works, rounds, pause).items()}


def megabytes(field):
    """Of this process: "VmRSS" now, or "VmHWM" at most."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def tastes_of(fit):
    return [fit.posterior.factors[site].mean for site in ("user_taste", "item_taste")]


def log_likelihood(matrix, user_taste, item_taste):
    """Poisson, over all cells, divided by the number of stored pairs."""
    pairs, total = matrix.tocoo(), -user_taste.sum(0, dtype=float) @ item_taste.sum(0, dtype=float)
    for part in np.array_split(np.arange(pairs.nnz), 100):
        rates = (user_taste[pairs.row[part]] * item_taste[pairs.col[part]]).sum(1, dtype=float)
        total += (pairs.data[part] * np.log(rates) - special.gammaln(pairs.data[part] + 1)).sum()
    return total / pairs.nnz
