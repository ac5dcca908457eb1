"""One request at a time, in zipfact and in implicit: `python benchmarks/latency.py DATA [--places DATA ITEMS]`.

HPF and implicit's ALS have 64 factors, are fitted to DATA and answer the same users, taking turns on one thread. A new
user brings the items of a fitted one. With --places, a regional fit joins them. --stack names a saved stack to add.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

import zipfact as zf

from measuring import least_seconds
from tables import heavy_tailed

FACTORS, N, REQUESTS = 64, 10, 200


def rows_asked(counts):
    return np.random.default_rng(0).integers(counts.shape[0], size=REQUESTS)


def ours(fit):
    """For each kind of request, a function that makes them all."""
    ranker, counts, rows = zf.Ranker(fit), fit.counts, rows_asked(fit.counts)
    users, histories = counts.users[rows].tolist(), [counts.items[counts.matrix[[r]].indices].tolist() for r in rows]
    items = [own[0] if own else counts.items[0] for own in histories]
    ranker.similar_items(items[0])
    return {
        "known user": lambda: [ranker.top(user, N) for user in users],
        "new user": lambda: [ranker.top_for(own, N) for own in histories],
        "similar items": lambda: [ranker.similar_items(item, N) for item in items],
    }


def theirs(counts):
    """Its rows are cut from the matrix beforehand, and it answers in positions and not in ids."""
    matrix, rows = sparse.csr_matrix(counts.matrix > 0, dtype=np.float32), rows_asked(counts).tolist()
    als = AlternatingLeastSquares(FACTORS, num_threads=1, iterations=3, random_state=0)
    als.fit(matrix, show_progress=False)
    asked = [(row, matrix[row]) for row in rows]
    return {
        "known user": lambda: [als.recommend(row, own, N) for row, own in asked],
        "new user": lambda: [als.recommend(row, own, N, recalculate_user=True) for row, own in asked],
        "similar items": lambda: [als.similar_items(int(own.indices[0]) if own.nnz else 0, N) for _, own in asked],
    }


def side_by_side(name, fit):
    own, peer = ours(fit), theirs(fit.counts)
    cells = []
    for kind in own:
        seconds = least_seconds({"ours": own[kind], "theirs": peer[kind]}, rounds=5)
        cells.append(f"{1000 * seconds['ours'] / REQUESTS:.3f} ms ({seconds['ours'] / seconds['theirs']:.2f})")
    print(f"| {name}, {fit.counts.shape[1]:,} items | {' | '.join(cells)} |", flush=True)


def million_means(fit):
    rng, counts = np.random.default_rng(0), fit.counts
    pairs = pd.DataFrame({"user": rng.choice(counts.users, 10**6), "item": rng.choice(counts.items, 10**6)})
    zf.predict(fit, pairs.head(), of="expected", intervals=False)
    began = time.perf_counter()
    zf.predict(fit, pairs, of="expected", intervals=False)
    print(f"A million means of {fit.model.name}: {time.perf_counter() - began:.2f} s", flush=True)


def folding_in(users):
    fit = zf.fit(zf.models.HPF(factors=FACTORS), heavy_tailed(users, 4_000, 10 * users), sweeps=3)
    new = pd.DataFrame({"user": "new", "item": range(0, 4_000, 80)})
    seconds = least_seconds({"": lambda: zf.recommend(zf.fold_in(fit, new), "new")})[""]
    print(f"fold_in and recommend, among {users:,} users: {1000 * seconds:.1f} ms", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--places", nargs=2, metavar=("DATA", "ITEMS"))
    parser.add_argument("--stack", nargs="*", default=[], metavar="MODEL")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", zf.ConvergenceWarning)
    fits = [zf.fit(zf.models.HPF(factors=FACTORS), zf.read(arguments.data, kind="binary"), sweeps=100)]
    if arguments.places:
        visits = zf.read(arguments.places[0], items=arguments.places[1], kind="binary")
        fits.append(zf.fit(zf.models.Regional(), visits, sweeps=50))
    fits += map(zf.load, arguments.stack)
    print("The least of 5 runs, and in brackets its ratio to implicit's on the same table\n")
    print("| Fit | Known user | New user | Similar items |\n" + "| --- " * 4 + "|")
    with threadpool_limits(1):
        for fit in fits:
            side_by_side(fit.model.name, fit)
        for fit in fits:
            million_means(fit)
    for users in (3_000, 300_000):
        folding_in(users)


if __name__ == "__main__":
    main()
