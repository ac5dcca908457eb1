"""Compiled programs against the hand-written kernel, NumPyro's SVI and BayesPy.

python benchmarks/compiled.py sweeps     # a sweep, the compiling and the memory at 50,000 × 10,000
python benchmarks/compiled.py answers    # seconds to the same held-out likelihood
"""

import sys
import time
import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import sparse, stats

import zipfact as zf

from measuring import EVERY, FACTORS, in_fresh_process, least_seconds, megabytes

USERS, ITEMS, PAIRS = 50_000, 10_000, 2_000_000
SWEEPS = 30
SHORTFALL = 0.01  # of the compiled fit's held-out log-likelihood, within which a method has arrived


def site(name, law, *shape):
    return numpyro.sample(name, law.expand(shape).to_event(len(shape)))


def product(n_users, n_items, factors, rates=(0.3, 0.3)):
    sides = zip(("theta", "beta"), (n_users, n_items), rates, strict=True)
    return [site(name, dist.Gamma(0.3, rate), size, factors) for name, size, rate in sides]


def plain(r, factors=FACTORS, known=True):
    theta, beta = product(*r.shape, factors)
    numpyro.sample("r", dist.Poisson(theta @ beta.T).mask(known).to_event(2), obs=r)


def hierarchical(r):
    rates = [site(name, dist.Gamma(0.3, 0.3), size)[:, None] for name, size in zip("ab", r.shape, strict=True)]
    theta, beta = product(*r.shape, FACTORS, rates)
    numpyro.sample("r", dist.Poisson(theta @ beta.T).to_event(2), obs=r)


def with_offsets(r, days):
    (theta, beta), law = product(*r.shape, FACTORS), dist.Gamma(0.3, 0.3)
    rate = theta @ beta.T + site("u", law, USERS)[:, None] + site("v", law, ITEMS)
    numpyro.sample("r", dist.Poisson(days[:, None] * rate).to_event(2), obs=r)


def with_a_covariate(r, shown):
    theta, beta = product(*r.shape, FACTORS)
    numpyro.sample("r", dist.Poisson(theta @ beta.T + site("w", dist.Gamma(1.0), USERS)[:, None] * shown), obs=r)


def large_table(seed):
    rng = np.random.default_rng(seed)
    shares = rng.pareto(1.2, ITEMS) + 1
    cells = rng.integers(USERS, size=PAIRS * 17 // 16), rng.choice(ITEMS, PAIRS * 17 // 16, p=shares / shares.sum())
    return sparse.csr_array((np.ones(len(cells[0])), cells), (USERS, ITEMS))


def first_fit():
    warnings.simplefilter("ignore", zf.ConvergenceWarning)
    r = large_table(0)
    began = time.perf_counter()
    zf.fit(zf.Custom(plain), {"r": r}, sweeps=1)
    seconds = time.perf_counter() - began
    zf.fit(zf.Custom(plain), {"r": r}, sweeps=SWEEPS)
    return seconds, megabytes("VmHWM")


def sweeps():
    r = large_table(0)
    requests = {
        "BPF by hand": (zf.models.BPF(factors=FACTORS), zf.Counts.from_sparse(r)),
        "HPF by hand": (zf.models.HPF(factors=FACTORS), zf.Counts.from_sparse(r)),
        "plain": (zf.Custom(plain), {"r": r}),
        "hierarchical": (zf.Custom(hierarchical), {"r": r}),
        "offsets and exposures": (zf.Custom(with_offsets), {"r": r, "days": 1 + np.arange(USERS) % 7}),
        "a covariate of the cell": (zf.Custom(with_a_covariate), {"r": r, "shown": large_table(1)}),
    }
    works = {
        (name, length): lambda request=request, length=length: zf.fit(
            *request, sweeps=length, tol=0, objective_every=EVERY
        )
        for name, request in requests.items()
        for length in (EVERY, EVERY + SWEEPS)
    }
    seconds = least_seconds(works, rounds=3)
    each = {name: (seconds[name, EVERY + SWEEPS] - seconds[name, EVERY]) / SWEEPS for name in requests}
    print(f"{r.nnz:,} pairs")
    for name, one in each.items():
        print(f"{name}: {1e3 * one:.0f} ms a sweep, {one / each['BPF by hand']:.2f} times BPF's")
    print(
        "plain, in a new process: {:.1f} s to the end of the first sweep, {:.0f} MB".format(
            *in_fresh_process(first_fit)
        )
    )


def normal_factors(y, known, factors):
    users, items = (site(name, dist.Normal(), size, factors) for name, size in zip("uv", y.shape, strict=True))
    precision = numpyro.sample("precision", dist.Gamma(1.0, 1.0))
    numpyro.sample("y", dist.Normal(users @ items.T, precision**-0.5).mask(known).to_event(2), obs=y)


def by_bayespy(y, known, factors, sweeps):
    from bayespy import nodes
    from bayespy.inference import VB

    users = nodes.GaussianARD(0, 1, shape=(factors,), plates=(y.shape[0], 1))
    items = nodes.GaussianARD(0, 1, shape=(factors,), plates=(1, y.shape[1]))
    precision = nodes.Gamma(1, 1)
    cells = nodes.GaussianARD(nodes.SumMultiply("k,k->", users, items), precision)
    cells.observe(y, mask=known)
    items.initialize_from_value(np.random.default_rng(0).normal(size=(1, y.shape[1], factors)))
    VB(cells, users, items, precision).update(repeat=sweeps, tol=0, verbose=False)
    return users.u[0][:, 0] @ items.u[0][0].T


def race(title, methods, score):
    """Each method's length doubles until it arrives. The time is that one run's, with any compiling."""
    target = score(methods["compiled"][0](512))
    target -= SHORTFALL * abs(target)
    print(f"{title}: target {target:.4f} for each held-out cell")
    for name, (run, length, most) in methods.items():
        while True:
            began = time.perf_counter()
            reached = score(run(length))
            if reached >= target or length >= most:
                break
            length *= 2
        print(
            f"  {name}: {time.perf_counter() - began:.2f} s, {length} steps, {reached:.4f}"
            + ", short" * bool(reached < target)
        )


def answers():
    rng, shape, factors = np.random.default_rng(0), (1000, 500), 5
    known = rng.random(shape) < 0.9
    r = rng.poisson(rng.gamma(0.3, 1, (shape[0], factors)) @ rng.gamma(0.3, 1, (factors, shape[1]))).astype(float)
    counts = zf.Counts.from_sparse(r * known)
    counts = zf.Counts(**vars(counts) | {"unknown": sparse.csr_array(~known)})

    def means(model, data, method="cavi"):
        def run(length):
            frames = zf.fit(model, data, method=method, sweeps=length, tol=0).to_frames().values()
            left, right = (frame.to_numpy() for frame in frames if frame.shape[1] == factors)
            return left @ right.T

        return run

    by_hand = zf.models.BPF(factors=factors, user_rate=0.3, item_rate=0.3)
    program, dense = zf.Custom(plain), {"r": r, "factors": factors, "known": known}
    methods = {
        "compiled": (means(program, {"r": counts, "factors": factors}), 4, 512),
        "by hand": (means(by_hand, counts), 4, 512),
        "numpyro-svi": (means(program, dense, "numpyro-svi"), 64, 8192),
    }
    race("Poisson factorization", methods, lambda rates: stats.poisson.logpmf(r, rates)[~known].mean())

    y, seen = (
        rng.normal(rng.normal(size=(shape[0], factors)) @ rng.normal(size=(factors, shape[1]))),
        rng.random(shape) < 0.1,
    )
    program, data = zf.Custom(normal_factors), {"y": y, "known": seen, "factors": factors}
    methods = {
        "compiled": (means(program, data), 4, 512),
        "BayesPy": (lambda length: by_bayespy(y, seen, factors, length), 4, 512),
        "numpyro-svi": (means(program, data, "numpyro-svi"), 64, 8192),
    }
    race("Normal factorization", methods, lambda mean: stats.norm.logpdf(y, mean)[~seen].mean())


if __name__ == "__main__":
    warnings.simplefilter("ignore", zf.ConvergenceWarning)
    {"sweeps": sweeps, "answers": answers}[sys.argv[1]]()
