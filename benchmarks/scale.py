"""Time and memory of HPF as the table grows, up to the shape of the Million Song TasteProfile.

python benchmarks/scale.py [MILLIONS OF PAIRS ...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse

import zipfact as zf
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.threads import thread_pool

from measuring import EVERY, all_seconds, in_fresh_process, megabytes
from sweeps import HPF, ten_sweeps
from tables import heavy_tailed

# By millions of pairs. Fewer repeats merge in a larger table, so it asks for fewer.
SIZES = {
    2: (50_000, 10_000, 2_000_000),
    6: (150_000, 30_000, 5_750_000),
    20: (500_000, 100_000, 18_800_000),
    48: (1_000_000, 380_000, 44_700_000),
}


def save_table(millions, path):
    sparse.save_npz(path, heavy_tailed(*SIZES[millions]).matrix, compressed=False)


def peak_memory(path):
    zf.fit(HPF, heavy_tailed(2000, 1000, 50_000), sweeps=2)  # imports and compiles
    counts = zf.Counts.from_sparse(sparse.load_npz(path))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = megabytes("VmRSS")
    seconds = zf.fit(HPF, counts, sweeps=2 * EVERY, tol=0, objective_every=EVERY).seconds
    added = megabytes("VmHWM") - before
    memory = f"{added:,.0f} MB beyond the {before:,.0f} at the start, {1e6 * added / counts.nonzeros:.0f} bytes a pair"
    return f"{counts}: {memory}; {2 * EVERY} sweeps and their set-up in {seconds:.0f} s"


def sweep_times(paths):
    """The tables take turns in one process, since the machine's speed drifts by more than they differ."""
    tables = [zf.Counts.from_sparse(sparse.load_npz(path)) for path in paths]
    with thread_pool(None) as pool:
        works = {counts.nonzeros: ten_sweeps(HPF, counts, CompiledKernels(pool=pool)) for counts in tables}
        for pairs, seconds in all_seconds(works, 5).items():
            sweep = np.median(seconds) / EVERY
            print(f"{pairs:,} pairs: {sweep:.3f} s a sweep, {1e9 * sweep / pairs:.0f} ns a pair")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.npz") for size in map(int, sys.argv[1:] or SIZES)}
        for size, path in paths.items():
            in_fresh_process(save_table, size, path)
            print(in_fresh_process(peak_memory, path), flush=True)
        sweep_times(paths.values())
