"""Held-out likelihood against the time of a whole fit, beside an earlier release, hpfrec and scikit-learn's NMF.

    python benchmarks/answers.py DATA --release FOLDER [--items FILE] [--models hpf gr-zipf regional] [--plot FILE]

FOLDER holds the other release's zipfact, as from pip install --no-deps --target. A tenth of the pairs is held out. The
score is the mean log-probability of a held-out pair's item, among all items, for a sample of the users. A fit has
arrived when it has come 99% of the way from popularity to the earlier release's best score.
"""

import argparse
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import peers
from scipy import sparse

from measuring import EVERY, FACTORS, in_fresh_process, release_in

LENGTHS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 28, 40, 60)
ARRIVED = 0.99
SCORED_CELLS = 8_000_000


class Task:
    def __init__(self, data, items):
        import zipfact as zf

        counts = zf.read(data, items=items)
        pairs = counts.matrix.tocoo()
        is_held = np.random.default_rng(2).random(pairs.nnz) < 0.1
        held, kept = (
            sparse.csr_array((pairs.data[part], (pairs.row[part], pairs.col[part])), pairs.shape)
            for part in (is_held, ~is_held)
        )
        self.train, users = replace(counts, matrix=kept), np.flatnonzero(np.diff(held.indptr) * np.diff(kept.indptr))
        self.users = users[:: max(1, len(users) * pairs.shape[1] // SCORED_CELLS)]
        self.wanted = (held[self.users].toarray() > 0) & (kept.sum(axis=0) > 0)

    def score(self, expected):
        """A thousandth of the chance is spread evenly, since NMF gives some items none."""
        shares = np.broadcast_to(expected / expected.sum(axis=-1, keepdims=True), self.wanted.shape)
        return np.log(0.999 * shares[self.wanted] + 0.001 / shares.shape[1]).mean()


def of_zipfact(task, name, sweeps, seed):
    import zipfact as zf
    from zipfact.inference.posterior.quantities import CellPosterior

    models = {"hpf": zf.models.HPF(factors=FACTORS), "gr-zipf": zf.models.GRZIPF(factors=FACTORS)}
    model = models.get(name) or zf.models.Regional()
    fit = zf.fit(model, task.train, sweeps=sweeps, tol=0, objective_every=EVERY, seed=seed)
    items = np.arange(task.train.shape[1])
    cells = CellPosterior.of_grid(fit.model, fit.posterior, fit.model.inputs(task.train), task.users, items)
    return fit.seconds, task.score(cells.mean(fit.model.expected_at))


def of_peer(task, name, sweeps, seed):
    began = time.perf_counter()
    users, items = getattr(peers, name)(task.train.matrix, sweeps, 2)
    return time.perf_counter() - began, task.score(users[task.users] @ items.T)


def curve(measure, name, data, items, folder):
    """Seconds and scores, shape (2, n_lengths): the quickest and the mean over the seeds."""
    sys.path[:0] = [folder] if folder else []
    warnings.simplefilter("ignore")
    task, is_slow = Task(data, items), measure is of_peer or name == "regional"
    lengths, seeds = ((1, 5, 10, 20, 40)[: 3 if name == "regional" else 5], [0]) if is_slow else (LENGTHS, range(3))
    measure(task, name, 1, 0)  # which compiles
    runs = np.array([[measure(task, name, sweeps, seed) for sweeps in lengths] for seed in seeds])
    return np.array([runs[..., 0].min(axis=0), runs[..., 1].mean(axis=0)])


def seconds_to(target, seconds, scores):
    return np.interp(target, np.maximum.accumulate(scores), seconds, right=np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--release", required=True, type=release_in)
    parser.add_argument("--items")
    parser.add_argument("--models", nargs="+", choices=["hpf", "gr-zipf", "regional"], default=["hpf"])
    parser.add_argument("--plot", help="draw HPF's curves and the peers' in this file")
    asked = parser.parse_args()
    task, curves = Task(asked.data, asked.items), {}
    floor = task.score(task.train.matrix.sum(axis=0))
    for name in asked.models:
        before, now = curves[name] = [
            in_fresh_process(curve, of_zipfact, name, asked.data, asked.items, folder) for folder in (asked.release, "")
        ]
        target = floor + ARRIVED * (before[1].max() - floor)
        then, ours = seconds_to(target, *before), seconds_to(target, *now)
        print(f"{name} to {target:.3f}: {ours:.2f} s, against {then:.2f} s; {then / ours:.2f} times as fast")
        print(f"    best scores {now[1].max():.3f} and {before[1].max():.3f}, popularity {floor:.3f}", flush=True)
    if asked.plot:
        lines = {"zipfact HPF": curves["hpf"][1], "its earlier release": curves["hpf"][0]}
        for label, name in {"hpfrec": "hpfrec", "scikit-learn NMF": "sklearn_nmf"}.items():
            lines[label] = in_fresh_process(curve, of_peer, name, asked.data, asked.items, "")
            print(label, lines[label].round(3), flush=True)
        plot(lines, asked.plot)


def plot(lines, path):
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, line in lines.items():
        axes.plot(*line, marker="o", markersize=3, label=label)
    axes.set(xscale="log", xlabel="Seconds for the whole fit", ylabel="Held-out log-likelihood a pair")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(lines))
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
