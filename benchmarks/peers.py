"""One sweep in zipfact and in its peers, side by side: `make bench`.

Each library runs in a fresh process, with the same threads, in float32 where it can, and with any objective computed on
every tenth sweep. A sweep's time is the difference between a long and a short fit, which leaves set-up out.
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse

from measuring import EVERY, FACTORS, in_fresh_process, log_likelihood, megabytes, tastes_of

SWEEPS = 20

HPFREC_PRIORS = {"user_rate_mean": 1.0, "user_rate_shape": 0.3, "item_rate_shape": 0.3}


def zipfact_hpf(matrix, sweeps, threads, model=None):
    import zipfact as zf

    model, counts = model or zf.models.HPF(factors=FACTORS, **HPFREC_PRIORS), zf.Counts.from_sparse(matrix)
    return tastes_of(zf.fit(model, counts, sweeps=sweeps, tol=0, objective_every=EVERY, threads=threads))


def zipfact_nmf(matrix, sweeps, threads):
    import zipfact as zf

    return zipfact_hpf(matrix, sweeps, threads, zf.models.NMF(factors=FACTORS))


def hpfrec(matrix, sweeps, threads):
    from hpfrec import HPF

    checks = {"stop_crit": "train-llk", "check_every": EVERY, "stop_thr": 1e-12}
    options = {"use_float": True, "random_seed": 1, "reindex": False, "keep_data": False, "verbose": False}
    options |= checks if sweeps >= EVERY else {"stop_crit": "maxiter", "check_every": None}
    fit = HPF(k=FACTORS, maxiter=sweeps, ncores=threads, **options).fit(sparse.coo_array(matrix))
    return fit.Theta, fit.Beta


def cornac(matrix, sweeps, threads):
    """It has only float64, one thread and its own priors, and computes no objective."""
    from cornac.models.hpf.hpf import hpf

    pairs = matrix.tocoo()
    start = dict.fromkeys(("G_s", "G_r", "L_s", "L_r"))
    fit = hpf(np.column_stack([pairs.row, pairs.col, pairs.data]), *matrix.shape, FACTORS, sweeps, 1, start)
    return np.asarray(fit["Z"]), np.asarray(fit["W"])


def implicit_als(matrix, sweeps, threads):
    """It fits squared errors, so it has no Poisson likelihood to compare."""
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(FACTORS, iterations=sweeps, num_threads=threads, random_state=1)
        model.fit(sparse.csr_matrix(matrix, dtype=np.float32), show_progress=False)


def sklearn_nmf(matrix, sweeps, threads):
    from sklearn.decomposition import NMF

    options = {"solver": "mu", "beta_loss": "kullback-leibler", "init": "random", "random_state": 1, "tol": 1e-12}
    model = NMF(FACTORS, max_iter=sweeps, **options)
    return model.fit_transform(matrix.astype(np.float32)), model.components_.T


# Each peer, and the fit of ours that it is held against.
PEERS = {hpfrec: zipfact_hpf, cornac: zipfact_hpf, implicit_als: zipfact_hpf, sklearn_nmf: zipfact_nmf}


def measure(fit, path, threads):
    matrix, seconds = sparse.csr_array(sparse.load_npz(path)), []
    # A first fit pays for imports and compiling. Our sweeps are so short that they are timed over more of them.
    short, long = (SWEEPS, 120) if fit in PEERS.values() else (1, SWEEPS)
    for sweeps in (1, long, short):
        began = time.perf_counter()
        factors = fit(matrix, sweeps, threads)
        seconds.append(time.perf_counter() - began)
        if sweeps == SWEEPS:
            peak, quality = megabytes("VmHWM"), log_likelihood(matrix, *factors) if factors else np.nan
    return {"sweep": (seconds[1] - seconds[2]) / (long - short), "first": seconds[0], "peak": peak, "quality": quality}


def sweeps_to_reach(quality, fit, path):
    """Starts and priors differ, so equal numbers of sweeps need not give equal fits."""
    matrix = sparse.csr_array(sparse.load_npz(path))
    lengths = (10, 15, 20, 25, 30, 40, 60, 100, 200)
    return next((sweeps for sweeps in lengths if log_likelihood(matrix, *fit(matrix, sweeps, None)) >= quality), None)


def save_table(source, is_small, path):
    from tables import heavy_tailed, table_named

    counts = heavy_tailed(1000, 500, 45_000) if is_small else table_named(source)
    sparse.save_npz(path, counts.matrix, compressed=False)
    return repr(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a table of counts; by default a synthetic one")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="a synthetic table of 40,000 pairs, which cornac needs")
    parser.add_argument("--peers", nargs="+", default=[peer.__name__ for peer in PEERS if peer is not cornac])
    asked, found = parser.parse_args(), {}
    peers = {peer: ours for peer, ours in PEERS.items() if peer.__name__ in asked.peers}
    with TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder  # so that the first fit really compiles
        path = Path(folder, "table.npz")
        print(in_fresh_process(save_table, asked.data, asked.small, path), f"K = {FACTORS}, threads: {asked.threads}")
        print(f"library       s/sweep  times ours  peak MB  first fit, s  log-likelihood a pair after {SWEEPS} sweeps")
        for fit in dict.fromkeys([*peers.values(), *peers]):
            own = found[fit] = in_fresh_process(measure, fit, path, asked.threads, cores=asked.threads)
            ratio = own["sweep"] / found[peers.get(fit, fit)]["sweep"]
            figures = (
                f"{own['sweep']:7.3f}  {ratio:10.1f}  {own['peak']:7.0f}  {own['first']:12.1f}  {own['quality']:.3f}"
            )
            print(f"{fit.__name__:12}  {figures}", flush=True)
        for peer in (peer for peer in peers if not np.isnan(found[peer]["quality"])):
            needed = in_fresh_process(sweeps_to_reach, found[peer]["quality"], peers[peer], path)
            print(f"To fit as well as {peer.__name__} does in {SWEEPS} sweeps, ours takes {needed or 'over 200'}.")


if __name__ == "__main__":
    main()
