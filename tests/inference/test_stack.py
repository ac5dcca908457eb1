"""The members of a stack against slow references, and what the stack chooses on planted data."""

import itertools
import time

import numpy as np
import pandas as pd
import pytest
from planted_groups import GROUPS, ITEMS, clubs
from scipy import sparse
from scipy.optimize import approx_fprime
from scipy.special import gammaln
from scipy.stats import rankdata

import zipfact as zf
from zipfact.inference.kernels.sparse_products import dense_product, products_at
from zipfact.inference.loops import narrow
from zipfact.inference.stack import blend, chains, least_squares, links, weights
from zipfact.inference.stack.descriptions import _price_band

Stack = zf.models.Stack


def random_table(rows, columns, density=0.3, seed=0):
    return narrow(sparse.random_array((rows, columns), density=density, rng=seed))


def test_sparse_products_are_those_of_scipy():
    left, right = random_table(6, 9), random_table(9, 5, seed=1)
    wanted = np.pad((left @ right).toarray(), ((0, 0), (0, 2)))
    np.testing.assert_allclose(dense_product(left, right, 7), wanted, rtol=1e-5)
    rows, columns = np.indices(wanted.shape).reshape(2, -1)
    np.testing.assert_allclose(products_at(left, narrow(right.T), rows, columns), wanted.ravel(), rtol=1e-5)


def test_a_value_stands_by_its_rank_among_its_users():
    matrix = sparse.csr_array(np.random.default_rng(0).poisson(1.0, (5, 12)) * [[1], [0], [1], [1], [1]])
    wanted = [(rankdata(own) - 0.5) / max(len(own), 1) - 0.5 for own in np.split(matrix.data, matrix.indptr[1:-1])]
    np.testing.assert_allclose(blend._standing(matrix).data, np.concatenate(wanted))


@pytest.mark.parametrize(("shape", "most"), [((40, 12), 100), ((8, 20), 100), ((40, 12), 1)], ids=str)
def test_each_items_links_are_its_ridge_regression_on_the_others(shape, most, monkeypatch):
    """By the items' inverse, by the users', and in blocks."""
    monkeypatch.setattr(links, "MAX_DENSE", most)
    monkeypatch.setattr(links, "BLOCK_TARGETS", 5)
    stored = random_table(*shape).ceil()
    table = stored.toarray().astype(float)
    degrees, popularity = table.sum(axis=1) + 1, table.sum(axis=0) + 1
    weighted = table * ((degrees / links.typical(degrees)) ** -0.25)[:, None]
    penalties, found = 4 * (popularity / links.typical(popularity)) ** 0.5, links.item_links(stored, 4).toarray()
    for item in range(shape[1]):
        others = np.arange(shape[1]) != item
        gram = weighted[:, others].T @ weighted[:, others] + np.diag(penalties[others])
        wanted = np.linalg.solve(gram, weighted[:, others].T @ weighted[:, item])
        np.testing.assert_allclose(found[others, item], wanted, atol=1e-5)
    assert not found.diagonal().any()


def test_a_sparse_inverse_keeps_the_links_that_matter(monkeypatch):
    def agreement():
        return np.corrcoef(whole.ravel(), (stored @ links.item_links(stored, 50)).toarray().ravel())[0, 1]

    stored = random_table(500, 400, density=0.01).ceil()
    whole = (stored @ links.item_links(stored, 50)).toarray()
    for name, size in {"MAX_DENSE": 1, "BLOCK_TARGETS": 20, "BLOCK_SOURCES": 60}.items():
        monkeypatch.setattr(links, name, size)
    assert 0.95 < agreement() < 1
    monkeypatch.setattr(links, "_FEW_PAIRS", 1e-3)  # which leaves the blocks alone
    assert agreement() < 0.8


def test_least_squares_reaches_the_optimum_of_its_loss():
    stored = narrow(clubs().matrix > 0)
    alternation = least_squares.Alternation(stored, 0.4, np.random.default_rng(0))
    member, table = alternation.run(stored, 60, None), stored.toarray()
    users, items = alternation.users, alternation.items
    pulls = np.where(table, member.confidence, 1) * (table - users @ items.T)
    penalty = np.vdot(pulls @ items, users) / np.vdot(users, users)
    np.testing.assert_allclose(pulls @ items, penalty * users, atol=0.02)
    np.testing.assert_allclose(pulls.T @ users, penalty * items, atol=0.02)
    assert np.linalg.norm(pulls, 2) < 1.001 * penalty  # so no further factor would lower it
    found = member.of_all(stored)
    np.testing.assert_allclose(found, users @ items.T, atol=2e-3)
    assert member.by_pair(stored[[0]].indices, 6).sum() == pytest.approx(found[0, 6], rel=1e-3)


def exact_tokens(shape, item_shape, rate):
    """E[n_ik] for one user who has both of two items, under two factors, by summing over the counts."""
    n = np.array([*itertools.product(range(13), repeat=4)]).reshape(-1, 2, 2)  # by item and factor
    n = n[n.sum(axis=2).all(axis=1)]
    own = n.sum(axis=1)
    logs = (gammaln(own + shape) - own * np.log(rate + 1) - gammaln(own + item_shape.sum())).sum(axis=1)
    logs += (gammaln(n + item_shape[:, None]) - gammaln(n + 1)).sum(axis=(1, 2))
    return np.average(n, axis=0, weights=np.exp(logs - logs.max()))


def test_the_chain_has_the_exact_posterior(monkeypatch):
    monkeypatch.setattr(chains, "_SWEEPS_BEFORE_PRIORS", np.inf)
    stored = narrow(sparse.csr_array(np.ones((1, 2))))
    chain = chains.Chain(stored, 2, np.random.SeedSequence(0))
    chain.user_shape, chain.item_shape, chain.user_rate = np.float32([1.5, 0.5]), np.float32([0.3, 1.2]), 3.0
    found = chain.run(stored, 100, 40_000).of_items.toarray().T
    np.testing.assert_allclose(found, exact_tokens(chain.user_shape, chain.item_shape, 3.0), atol=0.04)
    assert abs(found - exact_tokens(chain.user_shape, chain.item_shape, 2.0)).max() > 0.1


def test_the_gradient_of_the_weights_loss_is_its_slope():
    rng, shape = np.random.default_rng(0), (6, 25)
    scores = {name: rng.normal(1, 1, shape) for name in "ab"}
    offered, held = np.ones(shape, bool), rng.random(shape) < 0.2
    found = weights.Candidates(scores, offered, held, rng.random(shape), rng.random((6, 1)), np.ones((6, 1)))
    problem = weights._Problem(found, dict.fromkeys("ab", weights.Weight(1.0)))
    point = problem.prior + 0.1
    slope = approx_fprime(point, lambda at: problem.losses(at)[0].sum(), 1e-3)
    np.testing.assert_allclose(problem.losses(point)[1], slope, rtol=0.02, atol=0.03)


@pytest.mark.parametrize("same", [("$1,299.00", "1.299,00 €", "1299"), ("9.99", "£10"), ("0", "0.00")])
def test_prices_fall_in_one_band_however_they_are_written(same):
    assert len({*map(_price_band, same)} - {_price_band("100")}) == 1


def weights_of(counts, **settings):
    return zf.fit(Stack(factors=GROUPS, chains=1, **settings), counts).report["validation"]["home"]["weights"]


def test_it_beats_popularity_on_pairs_that_it_never_saw():
    found = zf.evaluate([Stack(chains=2)], clubs(), n=5)
    assert found.table["ndcg"]["stack"] > 2 * found.table["ndcg"]["popularity"]
    assert found.fits["stack"].model.factors >= GROUPS


def test_least_squares_takes_more_factors_only_where_it_needs_them(monkeypatch):
    def rank(usual):
        monkeypatch.setattr(least_squares, "USUAL_FACTORS", usual)
        return zf.fit(Stack(factors=2, members=["least-squares"]), clubs(), sweeps=3).report["chosen"]["rank"]

    assert rank(2) >= GROUPS
    assert rank(30) <= 30


@pytest.mark.parametrize(
    ("member", "column"),
    [
        ("tags", "tags"),
        *(pytest.param(*one, marks=pytest.mark.slow) for one in [("words", "description"), ("price", "price")]),
    ],
)
def test_a_description_gets_weight_only_if_it_helps(member, column):
    group = np.arange(600) % 30
    pairs = np.random.default_rng(0).random((200, 600)) < np.where(np.arange(200)[:, None] % 30 == group, 0.2, 0.002)
    labels = {"tags": group, "words": [f"A kind{at} thing" for at in group], "price": 2.0**group}[member]
    for told, helps in ((labels, True), (np.random.default_rng(1).permutation(labels), False)):
        counts = zf.Counts.from_sparse(pairs, items=pd.DataFrame({"item": range(600), column: told}))
        assert weights_of(counts)[member] > 0.2 if helps else weights_of(counts)[member] == 0


@pytest.mark.slow
def test_friends_get_weight_only_if_they_help():
    users, rng = np.arange(300), np.random.default_rng(0)
    pairs = rng.random((300, 400)) < np.where(users[:, None] // 6 == np.arange(400) // 8, 0.3, 0.01)
    known = pd.DataFrame([(a, b) for a in users for b in range(a + 1, a // 6 * 6 + 6)], columns=["user", "friend"])
    assert weights_of(zf.Counts.from_sparse(pairs, friends=known))["friends"] > 0.2
    strangers = known.assign(friend=rng.permutation(known["friend"]))
    assert weights_of(zf.Counts.from_sparse(pairs, friends=strangers))["friends"] == 0


@pytest.mark.slow
def test_values_are_used_only_if_they_help():
    """Each user has played much of their own group's items and once some others, which lead nowhere."""
    rng, user, item = np.random.default_rng(0), np.arange(400)[:, None], np.arange(200)
    own = (user % 10 == item % 10) & (rng.random((400, 200)) < 0.25)
    tried = rng.random((400, 200)) < 0.06
    counts = zf.Counts.from_sparse(20.0 * own + tried)
    assert weights_of(counts)["values"] > 0.05
    counts.matrix.data[:] = rng.permutation(counts.matrix.data)
    assert weights_of(counts)["values"] == 0


@pytest.mark.parametrize("model", [Stack(chains=3), Stack(factors=4, chains=3)])
def test_the_result_does_not_depend_on_the_threads(model):
    one, two = (zf.recommend(zf.fit(model, clubs(), threads=threads, sweeps=12)) for threads in (1, 2))
    assert one.equals(two)


def test_a_budget_leaves_members_out_in_words(monkeypatch):
    monkeypatch.setattr(links, "seconds_for_links", lambda stored: 100.0)
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks) / 4)
    fit = zf.fit(Stack(budget=20), clubs(), threads=1)
    left_out, cut_short = fit.report["notes"]
    assert left_out.startswith("item-item was left out: it needs about 200 s")
    assert "cut factors short" in cut_short
    assert fit.seconds < 22
    assert len(zf.recommend(fit, 0)) == 10


@pytest.mark.parametrize(
    "values", [[[1]], [[1, 2, 0]], [[1], [2], [0]], np.eye(4), np.ones((3, 4)), np.eye(3) * 1e12, np.eye(3) / 4]
)
def test_the_smallest_tables_give_finite_scores(values):
    scores = zf.recommend(zf.fit(Stack(chains=2), np.array(values), sweeps=10), include_seen=True)["score"]
    assert len(scores) == np.size(values)
    assert scores.between(0, 1).all()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: Stack(budget=0), "budget"),
        (lambda: Stack(members=["luck"]), "'item-item'"),
        (lambda: zf.fit(Stack(), clubs(), method="gibbs", restarts=2), "takes no 'restarts', 'method'"),
        (lambda: zf.fit(Stack(), np.zeros((2, ITEMS))), "nothing to learn"),
        (lambda: zf.fit(Stack(), clubs(), init=zf.fit(zf.models.BPF(), clubs(), sweeps=1)), "init"),
        (lambda: zf.Counts.from_sparse(np.eye(2), friends=pd.DataFrame({"friend": [0]})), "no column user"),
        (lambda: zf.compare(Stack(), clubs()), "no program"),
    ],
)
def test_bad_requests_are_refused(ask, message):
    with pytest.raises(zf.InputError, match=message):
        ask()
