"""The traffic of a sweep on a local Dask cluster that reads shuffled Parquet, and the memory of each process.

python benchmarks/cluster.py [--workers 4] [--pairs 2000000] [MODEL ...]

Traffic is counted on the loopback interface, so nothing else should be using it.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from distributed import Client, LocalCluster

import zipfact as zf
from zipfact.inference.drivers.cluster import SWEEPS_REMEMBERED

from tables import heavy_tailed

USERS, ITEMS, FILES = 50_000, 10_000, 16
MODELS = {
    "bpf": zf.models.BPF(factors=50),
    "hpf": zf.models.HPF(factors=50),
    "gr-zipf": zf.models.GRZIPF(factors=42, communities=8),
    "regional": zf.models.Regional(factors=50),
}


def write_shards(folder, pairs):
    table = heavy_tailed(USERS, ITEMS, pairs).matrix.tocoo()
    frame = pd.DataFrame({"user": table.row, "item": table.col, "count": table.data, "region": table.col % 4})
    for at, rows in enumerate(np.array_split(np.random.default_rng(0).permutation(len(frame)), FILES)):
        frame.iloc[rows].to_parquet(Path(folder, f"part-{at}.parquet"), index=False)


def meters():
    """Bytes between all processes, and seconds."""
    loopback = next(counters for name, counters in psutil.net_io_counters(pernic=True).items() if name[:2] == "lo")
    return np.array([loopback.bytes_sent, time.perf_counter()])


def peak_megabytes():
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def per_sweep(client, model, counts):
    """The difference between two fits leaves out the start and the end, and takes in one fetch of the state."""
    # Any start will do, and this one spares Regional its search. The first fit to the shards compiles the kernels.
    start, costs = zf.fit(model, zf.simulate_cities(users=200, items=40).counts, sweeps=1), []
    for sweeps in (1, 1, 1 + SWEEPS_REMEMBERED):
        before = meters()
        zf.fit(model, counts, client=client, init=start, sweeps=sweeps, tol=0, objective_every=10)
        costs.append(meters() - before)
    return (costs[2] - costs[1]) / SWEEPS_REMEMBERED


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=2_000_000)
    asked = parser.parse_args()
    local = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with tempfile.TemporaryDirectory() as folder, LocalCluster(n_workers=asked.workers, **local) as workers:
        with ProcessPoolExecutor(1, get_context("spawn")) as writer:  # so that this process never holds the pairs
            writer.submit(write_shards, folder, asked.pairs).result()
        with Client(workers) as client:
            before = meters()
            counts = zf.read_shards(folder, client=client)
            total, seconds = meters() - before
            print(f"{counts} on {asked.workers} workers: read in {seconds:.1f} s, moving {total / 1e6:.0f} MB")
            for name in asked.models:
                total, seconds = per_sweep(client, MODELS[name], counts)
                print(f"{name:9} a sweep moves {total / 1e6:.1f} MB in {1000 * seconds:.0f} ms", flush=True)
            peaks = sorted(client.run(peak_megabytes).values())
            print(f"Peak MB: the client with the scheduler {peak_megabytes()}, the workers {peaks}")
