"""HPF, NBF and the hurdle on overdispersed counts, such as Last.fm's plays: the table of docs/models/hurdle.md.

python benchmarks/overdispersed.py COUNTS HELD_OUT

HELD_OUT lists the pairs to leave out and predict. Every model has its default settings, and one thread.
"""

import sys
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import zipfact as zf
from zipfact.counts.table import locate_pairs

from measuring import least_seconds

warnings.simplefilter("ignore", zf.FitWarning)
whole, rng = zf.read(sys.argv[1], kind="counts"), np.random.default_rng(0)
rows, columns = locate_pairs(whole, sys.argv[2])
pairs, values = pd.DataFrame({"user": whole.users[rows], "item": whole.items[columns]}), whole.matrix[rows, columns]
counts = replace(whole, matrix=whole.matrix.copy())
counts.matrix[rows, columns] = 0
counts.matrix.eliminate_zeros()
spoilt = replace(counts, matrix=counts.matrix.copy())
spoilt.matrix.data[0] = 1e6
others = pairs[rows != counts.matrix.tocoo().row[0]]


def interval(low, high):
    inside = np.mean((low <= values) & (values <= high))
    return f"holds {inside:.1%}, median width {np.median(high - low):,.0f}, high / low {np.median(high / low):.1f}"


print("One interval for all pairs", interval(*np.quantile(counts.matrix.data, [0.05, 0.95])))
models = zf.models.HPF(), zf.models.NBF(), zf.models.Hurdle()
sweeps = {
    (model.name, number): partial(zf.fit, model, counts, sweeps=number, tol=0, objective_every=100, threads=1)
    for model in models
    for number in (10, 60)
}
seconds = least_seconds(sweeps, rounds=7)
for model in models:
    fit, moved = (zf.fit(model, table, threads=1) for table in (counts, spoilt))
    before, after = (zf.predict(one, others, intervals=False)["prediction"] for one in (fit, moved))
    found = zf.predict(fit, pairs, of="positive")
    ends = "withheld" if found["low"].isna().all() else interval(found["low"].to_numpy(), found["high"].to_numpy())
    sweep, of_hpf = (seconds[name, 60] - seconds[name, 10] for name in (model.name, "hpf"))
    each = (after / before - 1).abs().median()
    print(
        f"{model.name}: a sweep takes {sweep / of_hpf:.2f} of HPF's; intervals {ends}; a count of a million moves the "
        f"others' total by {after.sum() / before.sum() - 1:+.2%}, and each by a median {each:.2%}",
        flush=True,
    )
