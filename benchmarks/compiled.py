"""Compiled programs against the hand-written kernel, NumPyro's SVI and BayesPy.

python benchmarks/compiled.py sweeps     # a sweep, the compiling and the memory at 50,000 × 10,000
python benchmarks/compiled.py by-hand    # models that the zoo lacks, against the same updates by hand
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
from zipfact.inference.compiler.updates import CompiledUpdates
from zipfact.inference.custom.binding import call_of, model_for
from zipfact.inference.drivers.ascent import CoordinateAscent
from zipfact.inference.kernels import multiway
from zipfact.inference.kernels.broadcasts import sum_of_products
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.pairs import Pairs
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.kernels.tiles import tiled

from measuring import EVERY, FACTORS, in_fresh_process, least_seconds, megabytes

USERS, ITEMS, WEEKS, PAIRS = 50_000, 10_000, 52, 2_000_000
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


def with_corrections(r):
    theta, beta = product(*r.shape, FACTORS)
    numpyro.sample("r", dist.Poisson(theta @ (beta + site("e", dist.Gamma(0.3, 0.3), ITEMS, FACTORS)).T), obs=r)


def lda(r):
    theta = site("theta", dist.Dirichlet(np.full(FACTORS, 0.3)), USERS)
    beta = site("beta", dist.Dirichlet(np.full(ITEMS, 0.3)), FACTORS)
    numpyro.sample("r", dist.Multinomial(r.sum(-1), probs=theta @ beta), obs=r)


def three_ways(counts, user, item, week):
    (theta, beta), season = product(USERS, ITEMS, FACTORS), site("season", dist.Gamma(0.3, 0.3), WEEKS, FACTORS)
    numpyro.sample("counts", dist.Poisson((theta[user] * beta[item] * season[week]).sum(-1)), obs=counts)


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
    r, gr_zipf = large_table(0), zf.models.GRZIPF(factors=FACTORS - 8, communities=8)
    requests = {
        "BPF by hand": (zf.models.BPF(factors=FACTORS), zf.Counts.from_sparse(r)),
        "HPF by hand": (zf.models.HPF(factors=FACTORS), zf.Counts.from_sparse(r)),
        "plain": (zf.Custom(plain), {"r": r}),
        "hierarchical": (zf.Custom(hierarchical), {"r": r}),
        "offsets and exposures": (zf.Custom(with_offsets), {"r": r, "days": 1 + np.arange(USERS) % 7}),
        "a covariate of the cell": (zf.Custom(with_a_covariate), {"r": r, "shown": large_table(1)}),
        "corrections of the items": (zf.Custom(with_corrections), {"r": r}),
        "LDA": (zf.Custom(lda), {"r": r}),
        "GR-ZIPF by hand": (gr_zipf, zf.Counts.from_sparse(r)),
        "GR-ZIPF's own program": (zf.Custom(gr_zipf.program("numpyro")), {"counts": zf.Counts.from_sparse(r)}),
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


def offsets_by_hand(kernels, q, r, days):
    """Like the next two, it yields after each sweep of q, in place, with the library's kernels."""
    pairs = [tiled(Pairs.of(one, np.float32), 4 * (FACTORS + 2)) for one in (r, r.T.tocsr())]
    sides = ("theta", "u", kernels.cast(days)), ("beta", "v", np.ones(1, np.float32))

    def joined(side):
        taste, offset = (q[name].geometric_mean for name in sides[side][:2])
        return kernels.join_scaled(1, taste, np.column_stack([offset, np.ones_like(offset)][:: 1 - 2 * side]))

    columns = [joined(0), joined(1)]
    while True:
        for side, (taste, offset, exposure) in enumerate(sides):
            counts = kernels.allocate(pairs[side], columns[side], columns[1 - side])
            totals = kernels.cast(kernels.column_totals(q[sides[1 - side][0]].mean, days if side else None))
            rates = sum_of_products(kernels, [(0.3,), (exposure[:, None], totals[None])])
            q[taste] = zf.Gamma(kernels.add(0.3, counts[:, :FACTORS]), rates).prepared(kernels)
            reach = days.sum() if side else ITEMS * exposure
            q[offset] = zf.Gamma(0.3 + counts[:, FACTORS + side], 0.3 + reach).prepared(kernels)
            columns[side] = joined(side)
        yield


def covariate_by_hand(kernels, q, r, shown):
    pairs = r.tocoo()
    order = np.argsort(shown[pairs.coords] == 0, kind="stable")
    places, counts = [one[order] for one in pairs.coords], kernels.cast(pairs.data[order])
    values = kernels.cast(shown[tuple(places)][: r.multiply(shown).nnz])
    cells = [multiway.Cells.along(side, places, r.shape, len(values)) for side in (0, 1)]
    counts, users, reach = [counts[one.order] for one in cells], places[0][: len(values)], 1 + shown.sum(1)
    by_user = sparse.csr_array((values, (users, np.arange(len(users)))), (USERS, len(users)))
    extra, weights = by_user.T @ q["w"].geometric_mean, np.empty_like(values)
    while True:
        for side, (own, other) in enumerate([("theta", "beta"), ("beta", "theta")]):
            rates = multiway.Rates(q[own].geometric_mean, [q[other].geometric_mean], extra)
            split = multiway.allocate(kernels, cells[side], counts[side], rates, weights[:0] if side else weights)
            q[own] = zf.Gamma(kernels.add(0.3, split), 0.3 + kernels.column_totals(q[other].mean)).prepared(kernels)
            if not side:
                q["w"] = zf.Gamma(1 + q["w"].geometric_mean * (by_user @ weights), reach).prepared(kernels)
                extra = by_user.T @ q["w"].geometric_mean
        yield


def three_ways_by_hand(kernels, q, counts, **places):
    names, none, ones = ("theta", "beta", "season"), np.empty(0, np.float32), np.ones(len(counts), np.float32)
    cells = [multiway.Cells.along(side, [*places.values()], (USERS, ITEMS, WEEKS)) for side in range(3)]
    counts = [kernels.cast(counts[one.order]) for one in cells]
    while True:
        for side, name in enumerate(names):
            if side < 2:  # the items and the weeks share one split
                factors = [q[one].geometric_mean for one in names]
            rates = multiway.Rates(factors[side], factors[:side] + factors[side + 1 :], none)
            split = multiway.allocate(kernels, cells[side], counts[side], rates, none)
            reach = multiway.sum_over(kernels, cells[side], [q[one].mean for one in names if one != name], ones)
            q[name] = zf.Gamma(kernels.add(0.3, split), kernels.add(0.3, reach)).prepared(kernels)
        yield


def by_hand():
    """Plain sweeps from one start, with no objective."""
    r, rng = large_table(0), np.random.default_rng(0)
    pairs, half = r.tocoo(), r.copy()
    half.data *= rng.random(r.nnz) < 0.5
    half.eliminate_zeros()
    long = {"counts": pairs.data, "user": pairs.row, "item": pairs.col, "week": rng.integers(WEEKS, size=r.nnz)}
    cases = {
        "offsets and exposures": (with_offsets, offsets_by_hand, {"r": r, "days": 1.0 + np.arange(USERS) % 7}),
        "a covariate in half of the pairs": (with_a_covariate, covariate_by_hand, {"r": r, "shown": half}),
        "three indexed factors": (three_ways, three_ways_by_hand, long),
    }
    for name, (program, peer, data) in cases.items():
        with thread_pool(None) as pool:
            kernels, model = CompiledKernels(np.float32, pool), model_for(call_of(zf.Custom(program), data), "cavi")
            updates = CompiledUpdates(model, kernels)
            start = updates.start(model.counts, rng)
            q = {site: block.prepared(kernels) for site, block in start.shared.items()}
            ours, theirs = CoordinateAscent(updates, []).sweeps(start), peer(kernels, q, **data)
            for _ in range(2):
                state, _ = next(ours), next(theirs)
            for site, block in state.shared.items():
                np.testing.assert_allclose(block.mean, q[site].mean, rtol=1e-3)
            compiled, hand = least_seconds({0: ours.__next__, 1: theirs.__next__}, rounds=SWEEPS).values()
        print(f"{name}: {1e3 * compiled:.0f} ms a sweep, {compiled / hand:.2f} times the {1e3 * hand:.0f} ms by hand")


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
    {"sweeps": sweeps, "by-hand": by_hand, "answers": answers}[sys.argv[1]]()
