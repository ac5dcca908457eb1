"""The time and memory of a default stack at ten times MovieLens 1M: `python benchmarks/stack_scale.py [--budget S]`."""

import argparse
import time

import zipfact as zf

from measuring import megabytes
from tables import heavy_tailed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--budget", type=float)
parser.add_argument("--times", type=float, default=10, help="MovieLens 1M's users, items and pairs")
arguments = parser.parse_args()

users, items, pairs = (round(arguments.times * size) for size in (6_040, 3_706, 1_000_000))
counts = heavy_tailed(users, items, round(1.08 * pairs))  # since many draws repeat a pair
print(counts, flush=True)
fit = zf.fit(zf.models.Stack(budget=arguments.budget), counts, progress=True)
steps = {name: round(seconds) for name, seconds in fit.report["seconds"].items()}
print(f"{fit.seconds:.0f} s and at most {megabytes('VmHWM'):,.0f} MB, the table included: {steps}")
print(fit.report["chosen"], fit.report["validation"], *fit.report["notes"], sep="\n")
began = time.perf_counter()
zf.recommend(fit, counts.users[:1_000])
print(f"Lists for 1,000 users: {time.perf_counter() - began:.1f} s")
