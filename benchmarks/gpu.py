"""A sweep on the GPU against one on the same machine's processor.

python benchmarks/gpu.py [CASE ...]
"""

import sys
import time
from dataclasses import replace
from itertools import islice

import jax
import numpy as np

import zipfact as zf
from zipfact.inference.drivers.cavi import ascent_for
from zipfact.inference.drivers.device import on_gpu
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.jax_kernels import JaxKernels
from zipfact.inference.kernels.threads import thread_count, thread_pool
from zipfact.inference.registry import closed_forms

from tables import heavy_tailed

EVERY = 10  # sweeps between evaluations of the objective
USUAL, LARGE, PAPER = (50_000, 10_000, 2_000_000), (500_000, 100_000, 20_000_000), (4_734, 1_214, 15_148)
CASES = {
    "bpf": (zf.models.BPF(factors=50), USUAL),
    "hpf": (zf.models.HPF(factors=50), USUAL),
    "gr-zipf": (zf.models.GRZIPF(factors=42, communities=8), USUAL),
    "regional": (zf.models.Regional(factors=50), USUAL),
    "amp-zipf": (zf.models.AMPZIPF(factors=30, communities=4), PAPER),
    "hpf-large": (zf.models.HPF(factors=50), LARGE),
}


def in_four_cities(counts):
    rng, city = np.random.default_rng(0), np.arange(counts.shape[1]) % 4
    lat, lon = 10.0 * city + rng.normal(0, 0.05, (2, len(city)))
    return replace(counts, item_attributes=counts.item_attributes.assign(region=city.astype(str), lat=lat, lon=lon))


def timed(model, counts, kernels, rounds):
    """Seconds for the first round of sweeps, the median for a later sweep, and the ELBO after two rounds."""
    updates = closed_forms(model)["cavi"](model, kernels)
    climber, seconds, elbos = ascent_for(updates, counts), [], []
    states = climber.sweeps(updates.start(counts, np.random.default_rng(0)))
    for _ in range(rounds):
        began = time.perf_counter()
        elbos.append(climber.objective(next(islice(states, EVERY - 1, None))))  # which waits for the GPU
        seconds.append(time.perf_counter() - began)
    return seconds[0], np.median(seconds[1:]) / EVERY, elbos[1]


if __name__ == "__main__":
    print(f"{jax.devices('gpu')[0].device_kind}, JAX {jax.__version__}, against {thread_count(None)} threads")
    for name in sys.argv[1:] or CASES:
        model, size = CASES[name]
        counts = in_four_cities(heavy_tailed(*size))
        model = model.for_counts(counts)
        counts, dtype = model.completed(counts), closed_forms(model)["cavi"].precision(model)
        with thread_pool(None) as pool:
            _, processor, wanted = timed(model, counts, CompiledKernels(dtype, pool), 4)
        with on_gpu():
            first, gpu, found = timed(model, counts, JaxKernels(dtype), 8)
        print(
            f"{name:10} {counts}: processor {1000 * processor:.1f} ms, GPU {1000 * gpu:.2f} ms ({processor / gpu:.0f} "
            f"times), first {EVERY} sweeps {first:.1f} s, ELBOs differ by {abs(found / wanted - 1):.0e}",
            flush=True,
        )
