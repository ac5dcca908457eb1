"""Seconds to read 10 million rows as counts, beside pandas reading the same file as text and doing no more.

python benchmarks/reading.py [ROWS]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import csv, parquet

import zipfact as zf


def seconds(read, path, **options):
    started = time.perf_counter()
    read(path, **options)
    return time.perf_counter() - started


n_rows, rng = int(sys.argv[1]) if sys.argv[1:] else 10_000_000, np.random.default_rng(0)
users, items = np.sort(rng.integers(n_rows // 20, size=n_rows)), rng.integers(n_rows // 200, size=n_rows)
table = pyarrow.table({"user": users, "item": items, "count": rng.integers(1, 20, n_rows)})
with tempfile.TemporaryDirectory() as folder:
    text, typed = Path(folder, "visits.csv"), Path(folder, "visits.parquet")
    csv.write_csv(table, text)
    parquet.write_table(table, typed)
    peer = seconds(pd.read_csv, text, dtype=str)
    print(f"pandas.read_csv(dtype=str)  {peer:.1f} s")
    for path in (text, typed):
        ours = seconds(zf.read, path)
        print(f"zipfact.read({path.name})  {ours:.1f} s, {ours / peer:.2f} times that")
