"""Whole processes, from a file to every user's top ten: HPF with 64 factors against pandas and implicit's ALS.

    python benchmarks/whole_job.py RATINGS.csv [--times 10]

The file has user, item and value. --times repeats its users under new ids. The first run has no compiled kernels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from measuring import least_seconds, seconds_of

ALS = """
import sys
import implicit, numpy as np, pandas as pd, threadpoolctl
from scipy import sparse

threadpoolctl.threadpool_limits(1, "blas")  # as implicit asks
table = pd.read_csv(sys.argv[1])
(rows, users), (columns, items) = (pd.factorize(table.iloc[:, at]) for at in (0, 1))
matrix = sparse.csr_matrix((table.iloc[:, 2].to_numpy(np.float32), (rows, columns)))
model = implicit.als.AlternatingLeastSquares(factors=64)
model.fit(matrix, show_progress=False)
best, scores = model.recommend(np.arange(len(users)), matrix, N=10)
lists = pd.DataFrame({"user": users.repeat(10), "item": items[best.ravel()], "score": scores.ravel()})
lists.to_csv(sys.argv[2], index=False)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data, fit, lists = (str(Path(folder, name)) for name in ("data.csv", "fit.zipfact", "lists.csv"))
        table = pd.read_csv(options.ratings)
        user, step = table.columns[0], table.iloc[:, 0].max() + 1
        copies = (table.assign(**{user: table[user] + step * copy}) for copy in range(options.times))
        pd.concat(copies).to_csv(data, index=False)

        def python(*arguments):
            settings = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "kernels"))}
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=settings)

        def ours(*more):
            python("-m", "zipfact", "fit", data, "--model", "hpf", "--factors", "64", "-o", fit, *more)
            python("-m", "zipfact", "recommend", fit, "--all", "-o", lists)

        print(f"zipfact, the first run: {seconds_of(ours, 0):.1f} s", flush=True)
        works = {
            "zipfact": ours,
            "zipfact with --sweeps 40": lambda: ours("--sweeps", "40", "--objective-every", "10"),
            "pandas and implicit": lambda: python("-c", ALS, data, lists),
            "recommend for one user": lambda: python("-m", "zipfact", "recommend", fit, "--user", str(table[user][0])),
            "zipfact --help": lambda: python("-m", "zipfact", "--help"),
            "import numpy, pandas": lambda: python("-c", "import numpy, pandas"),
        }
        for name, seconds in least_seconds(works, options.rounds).items():
            print(f"{name}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
