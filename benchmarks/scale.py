"""Time and memory of HPF as the table grows, up to the shape of the Million Song TasteProfile.

python benchmarks/scale.py [MILLIONS OF PAIRS ...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from scipy import sparse

import zipfact as zf

from measuring import EVERY, FACTORS, in_fresh_process, megabytes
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


def measure(path):
    model = zf.models.HPF(factors=FACTORS)
    zf.fit(model, heavy_tailed(2000, 1000, 50_000), sweeps=2)  # imports and compiles
    counts = zf.Counts.from_sparse(sparse.load_npz(path))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = megabytes("VmRSS")
    short, long = (zf.fit(model, counts, sweeps=n * EVERY, tol=0, objective_every=EVERY).seconds for n in (1, 3))
    sweep, added, millions = (long - short) / 2 / EVERY, megabytes("VmHWM") - before, counts.nonzeros / 1e6
    each = f"{1000 * sweep / millions:.0f} ns and {added / millions:.0f} bytes a pair"
    return f"{counts}: {sweep:.3f} s a sweep, {added:,.0f} MB beyond the {before:,.0f} at the start; {each}"


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for size in map(int, sys.argv[1:] or SIZES):
            in_fresh_process(save_table, size, Path(folder, "table.npz"))
            print(in_fresh_process(measure, Path(folder, "table.npz")), flush=True)
