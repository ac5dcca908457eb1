"""One HPF sweep in zipfact and in hpfrec, side by side: `make bench`.

Each library runs in a fresh process, in float32, with the same priors and threads and its objective computed on every
tenth sweep. A sweep's time is the difference between a long and a short fit, which leaves set-up and compiling out.
"""

import argparse
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse, special

FACTORS = 50
SHORT, LONG = 10, 20


def fit_zipfact(matrix, sweeps, threads):
    import zipfact as zf

    counts = zf.Counts.from_sparse(matrix)
    fit = zf.fit(zf.models.HPF(factors=FACTORS), counts, sweeps=sweeps, tol=0, objective_every=10, threads=threads)
    return [fit.posterior.factors[site].mean for site in ("user_taste", "item_taste")]


def fit_hpfrec(matrix, sweeps, threads, **options):
    from hpfrec import HPF

    fit = HPF(
        k=FACTORS,
        maxiter=sweeps,
        ncores=threads,
        stop_crit="train-llk",
        check_every=10,
        stop_thr=1e-12,
        use_float=True,
        random_seed=1,
        reindex=False,
        keep_data=False,
        verbose=False,
        **options,
    ).fit(sparse.coo_array(matrix))
    return fit.Theta, fit.Beta


def fit_hpfrec_racing(matrix, sweeps, threads):
    """hpfrec's quicker mode, in which threads may overwrite each other's sums."""
    return fit_hpfrec(matrix, sweeps, threads, allow_inconsistent_math=True)


def log_likelihood(matrix, user_taste, item_taste):
    """Per stored pair, at the posterior means."""
    pairs, total = matrix.tocoo(), -user_taste.sum(0, dtype=float) @ item_taste.sum(0, dtype=float)
    for part in np.array_split(np.arange(pairs.nnz), 100):
        rates = (user_taste[pairs.row[part]] * item_taste[pairs.col[part]]).sum(1, dtype=float)
        total += (pairs.data[part] * np.log(rates) - special.gammaln(pairs.data[part] + 1)).sum()
    return total / pairs.nnz


def measure(fit, path, threads):
    matrix, seconds = sparse.csr_array(sparse.load_npz(path)), []
    # A first fit pays for imports and compiling. zipfact's sweeps are so short that it is timed over more of them.
    lengths = (1, SHORT, 110, LONG) if fit is fit_zipfact else (SHORT, LONG)
    for sweeps in lengths:
        began = time.perf_counter()
        factors = fit(matrix, sweeps, threads)
        seconds.append(time.perf_counter() - began)
    timed = dict(zip(lengths, seconds, strict=True))
    return {
        "sweep": (timed[max(lengths)] - timed[SHORT]) / (max(lengths) - SHORT),
        "first": timed.get(1),
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "quality": log_likelihood(matrix, *factors),
    }


def save_table(path):
    from tables import heavy_tailed

    counts = heavy_tailed(50_000, 10_000, 2_000_000)
    sparse.save_npz(path, counts.matrix, compressed=False)
    return repr(counts)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    with TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder  # so that the first fit really compiles
        path = Path(folder, "table.npz")
        print(in_fresh_process(save_table, path), f"K = {FACTORS}")
        print(f"threads  library        s/sweep  times zipfact  peak MB  log-likelihood per pair after {LONG} sweeps")
        for threads in parser.parse_args().threads:
            peers = [fit_zipfact, fit_hpfrec, *[fit_hpfrec_racing] * (threads > 1)]
            results = {fit.__name__[4:]: in_fresh_process(measure, fit, path, threads) for fit in peers}
            for name, found in results.items():
                ratio = found["sweep"] / results["zipfact"]["sweep"]
                figures = f"{found['sweep']:7.3f}  {ratio:13.1f}  {found['megabytes']:7.0f}  {found['quality']:.3f}"
                print(f"{threads:7}  {name:13}  {figures}", flush=True)
            print(f"         zipfact's first sweep, with imports and compiling: {results['zipfact']['first']:.1f} s")


if __name__ == "__main__":
    main()
