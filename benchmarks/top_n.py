"""Top-20 lists for all users in zipfact and in implicit, side by side: `python benchmarks/top_n.py [DATA ITEMS]`.

implicit's batch `recommend` is given the factors of the BPF fit, so both libraries make the same lists, which is
checked. zipfact's time includes labelling the lists with ids. The libraries take turns, with equal threads.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

import zipfact as zf
from zipfact.inference.registry import model_named

from measuring import least_seconds
from tables import heavy_tailed

N = 20
REGIONS = 8
PAUSE = 0.2  # seconds, for which the last contender's idle threads spin


def synthetic():
    """20,000 users and 20,000 items, which lie scattered about eight cities."""
    counts, rng = heavy_tailed(20_000, 20_000, 600_000), np.random.default_rng(0)
    city = rng.integers(REGIONS, size=counts.shape[1])
    lat, lon = 5.0 * city + rng.normal(0, 0.1, (2, len(city)))
    places = pd.DataFrame({"region": [f"city-{at}" for at in city], "lat": lat, "lon": lon}, index=counts.items)
    return replace(counts, item_attributes=places)


def implicit_lists(fit, threads):
    """A function that makes implicit's lists from the fit's factors."""
    with threadpool_limits(1, "blas"):
        peer = AlternatingLeastSquares(factors=fit.model.factors, num_threads=threads)
    peer.user_factors, peer.item_factors = (fit.posterior.factors[site].mean for site in ("user_taste", "item_taste"))
    users, seen = np.arange(fit.counts.shape[0]), sparse.csr_matrix(fit.counts.matrix, dtype=np.float32)

    def lists(blas_threads):
        with threadpool_limits(blas_threads, "blas"):
            return peer.recommend(users, seen, N=N)

    return lists


def measure(fits, threads, repeats):
    bpf = fits["bpf"]
    peer = implicit_lists(bpf, threads)
    np.testing.assert_allclose(zf.recommend(bpf, n=N)["score"], peer(1)[1].ravel(), rtol=1e-4)
    contenders = {name: partial(zf.recommend, fit, n=N, threads=threads) for name, fit in fits.items()}
    # implicit advises one BLAS thread for fitting; for its lists it gets the better of the two settings.
    seconds = least_seconds(contenders | {blas: partial(peer, blas) for blas in {1, threads}}, repeats, PAUSE)
    theirs = min(seconds[1], seconds[threads])
    ours = " | ".join(f"{seconds[name]:.2f} s ({seconds[name] / theirs:.2f})" for name in fits)
    print(f"| {bpf.model.factors} | {threads} | {theirs:.2f} s | {ours} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a table of visits; by default a synthetic one")
    parser.add_argument("items", nargs="?", help="its items table")
    parser.add_argument("--models", nargs="*", default=["regional"], help="to time beside bpf")
    parser.add_argument("--kind", default="binary", help="of DATA; with ratings, regional has stars")
    parser.add_argument("--factors", type=int, nargs="+", default=[32])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sweeps", type=int, default=30, help="of each fit")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    counts = zf.read(arguments.data, items=arguments.items, kind=arguments.kind) if arguments.data else synthetic()
    print(f"{counts}; the least of {arguments.repeats} runs, and in brackets its ratio to implicit's\n")
    names = ["bpf", *arguments.models]
    print(f"| Factors | Threads | implicit | {' | '.join(names)} |\n" + "| --- " * (3 + len(names)) + "|")
    for factors in arguments.factors:
        fits = {name: zf.fit(model_named(name)(factors=factors), counts, sweeps=arguments.sweeps) for name in names}
        for threads in arguments.threads:
            measure(fits, threads, arguments.repeats)


if __name__ == "__main__":
    main()
