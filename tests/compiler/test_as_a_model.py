"""A compiled program has what the zoo has: every driver, checkpoints, files, lists, predictions and new users."""

import runpy
import tracemalloc
from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference.compiler import contraction
from zipfact.inference.drivers.checkpointer import Checkpointer

from support import ROOT, slow_but
from support.gallery import I, U, bound, data_of_gallery, moments_of


def gamma(name, *shape):
    return numpyro.sample(name, dist.Gamma(0.5, 1.0).expand(shape).to_event(len(shape)))


def with_days(r, days):
    rate = gamma("theta", r.shape[0], 3) @ gamma("beta", 3, r.shape[1]) + gamma("v", r.shape[1])
    numpyro.sample("r", dist.Poisson(days[:, None] * rate).to_event(2), obs=r)


@cache
def planted():
    rng = np.random.default_rng(0)
    days = rng.uniform(1, 4, 60)
    rates = days[:, None] * (rng.gamma(0.5, 1, (60, 3)) @ rng.gamma(0.5, 1, (3, 25)))
    ids = {"user_ids": [f"u{at}" for at in range(60)], "item_ids": [f"i{at}" for at in range(25)]}
    return {"r": zf.Counts.from_sparse(rng.poisson(rates), **ids), "days": days}, rates


@cache
def fitted(method="cavi"):
    return zf.fit(
        zf.Custom(with_days),
        planted()[0],
        method=method if method != "gibbs" else zf.methods.Gibbs(chains=2, draws=60, warmup=60),
    )


def rates_of(fit):
    frames = fit.to_frames()
    return planted()[0]["days"][:, None] * (
        frames["theta"].to_numpy() @ frames["beta"].to_numpy() + frames["v"].to_numpy().T
    )


@pytest.mark.parametrize("method", ["cavi", "svi", "gibbs"])
def test_each_method_finds_the_planted_rates(method):
    assert np.corrcoef(rates_of(fitted(method)).ravel(), planted()[1].ravel())[0, 1] > 0.95


def test_frames_and_arviz_carry_the_ids():
    assert fitted().to_frames()["theta"].index[0] == "u0"
    assert fitted().to_frames("sd")["beta"].columns[-1] == "i24"
    exported = fitted("gibbs").to_arviz(pointwise=True)
    assert exported["posterior"]["theta"].shape == (2, 60, 60, 3)
    assert np.isfinite(exported["log_likelihood"]["counts"]).all()


def test_lists_and_predictions_follow_the_programs_rate():
    rates, seen = rates_of(fitted()), planted()[0]["r"].matrix.toarray() > 0
    found = zf.predict(fitted(), [("u3", "i7"), ("u59", "i0")], intervals=False)
    assert found.iloc[:, 2].tolist() == pytest.approx([rates[3, 7], rates[59, 0]], rel=1e-5)
    best = [f"i{at}" for at in np.argsort(-np.where(seen[4], -1, rates[4]))[:3]]
    assert zf.recommend(fitted(), "u4", n=3)["item"].tolist() == best
    assert list(zf.Ranker(fitted()).top("u4", n=3)[0]) == best


@pytest.mark.slow
def test_intervals_come_from_the_programs_sampler():
    pairs = [(f"u{user}", f"i{item}") for user in range(60) for item in range(25)]
    found, truth = zf.predict(fitted(), pairs, of="rate"), planted()[1].ravel()
    big = truth > 0.5  # the planted rates lack the program's offset, which small ones would show
    assert 0.8 < ((found.iloc[:, -2] < truth) & (truth < found.iloc[:, -1]))[big].mean() < 0.97


@pytest.mark.parametrize("method", ["cavi", "gibbs"])
def test_a_copy_of_a_user_is_folded_in_as_that_user(method, tmp_path):
    data, fit = planted()[0], fitted(method)
    people = pd.DataFrame({"days": data["days"][[30, 40]]}, index=["a", "b"])
    new = zf.Counts.from_sparse(data["r"].matrix[[30, 40]], user_ids=["a", "b"], item_ids=data["r"].items)
    with pytest.raises(zf.InputError, match="reads 'days' for each user"):
        zf.fold_in(fit, new)
    grown = zf.fold_in(fit, zf.Counts(**vars(new) | {"user_attributes": people}))
    grown.save(tmp_path / "fit")
    grown = zf.load(tmp_path / "fit", model=zf.Custom(with_days))
    ours, theirs = (
        zf.predict(grown, [(user, item) for item in new.items], intervals=False).iloc[:, 2] for user in ("b", "u40")
    )
    assert ours.sum() == pytest.approx(theirs.sum(), rel=0.02 if method == "cavi" else 0.1)
    assert np.corrcoef(ours, theirs)[0, 1] > 0.99


@pytest.mark.parametrize(
    "name",
    slow_but(
        [
            "long_form",
            "masked",
            "normal_factorization",
            "lda_of_counts",
            "bernoulli_link",
            "hierarchy_in_plates",
            "dirichlet_users",
        ],
        "long_form",
        "normal_factorization",
    ),
)
def test_other_forms_of_table_fold_in_and_rank(name):
    program, data = bound(name)
    fit = zf.fit(zf.Custom(program), data, sweeps=300)
    copy = fit.counts.matrix[[2]]
    new = zf.Counts.from_sparse(copy, user_ids=[99], kind=fit.counts.kind)
    grown = zf.fold_in(fit, zf.Counts(**vars(new) | {"unknown": fit.counts.unknown[[2]]}))
    ours, theirs = (zf.recommend(grown, user, n=I, include_seen=True).sort_values("item")["score"] for user in (99, 2))
    if name != "long_form":  # whose pairs with a count of 0, or with several, a table cannot hold
        assert ours.tolist() == pytest.approx(theirs.tolist(), rel=0.05)
    assert np.isfinite(ours).all()


@pytest.mark.parametrize(
    "name", ["cell_covariate", "covariates_and_groups", "zero_inflated_factors", "negative_binomial"]
)
def test_a_cells_mean_is_the_programs(name):
    program, data = bound(name)
    fit = zf.fit(zf.Custom(program), data, sweeps=5)
    means = {site: jnp.asarray(factor.mean) for site, factor in fit.posterior.factors.items()}
    expected = numpyro.handlers.trace(numpyro.handlers.substitute(program, means)).get_trace(**data)["r"]["fn"].mean
    found = zf.predict(fit, [(user, item) for user in (5, 1) for item in range(I)], intervals=False).iloc[:, 2]
    assert found.tolist() == pytest.approx(np.ravel(expected[np.array([5, 1])]), rel=1e-4)
    scores = zf.recommend(fit, 5, n=I, include_seen=True).sort_values("item")["score"]
    assert scores.tolist() == pytest.approx(np.asarray(expected[5]), rel=1e-4)


def test_masked_and_hidden_cells_are_the_same_and_stay_out_of_the_fit():
    given = data_of_gallery()
    counts = zf.Counts.from_sparse(given["r"]).hide(
        pd.DataFrame(np.argwhere(~given["known"]), columns=["user", "item"])
    )
    (masked, data), (plain, _) = bound("masked"), bound("factorization")
    first, second = zf.fit(zf.Custom(masked), data, sweeps=5), zf.fit(zf.Custom(plain), {"r": counts}, sweeps=5)
    assert first.objective == pytest.approx(second.objective)
    assert (first.counts.matrix != counts.matrix).nnz == (first.counts.unknown != counts.unknown).nnz == 0


@pytest.mark.parametrize(
    "method", ["cavi", zf.methods.SVI(batch=10), zf.methods.Gibbs(chains=2, warmup=5, draws=15)], ids=repr
)
@pytest.mark.parametrize("name", slow_but(["summed_mixture", "lda_of_tokens", "varying_intercepts"], "summed_mixture"))
def test_a_resumed_fit_is_the_unbroken_one(name, method, tmp_path, monkeypatch):
    program, data = bound(name)
    options = {"method": method, "checkpoint": tmp_path / "kept", "checkpoint_every": 0}
    options |= {} if isinstance(method, zf.methods.Gibbs) else {"sweeps": 12, "tol": 0}
    monkeypatch.setattr("zipfact.inference.compiler.updates._TRIALS", 3)
    monkeypatch.setattr("zipfact.inference.compiler.updates._TRIAL_SWEEPS", 2)
    whole, offer, calls = zf.fit(zf.Custom(program), data, **options), Checkpointer.offer, []

    def failing(self, *arguments):
        offer(self, *arguments)
        calls.append(None)
        if len(calls) == 10:
            raise OSError

    (tmp_path / "kept").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "offer", failing)
        with pytest.raises(OSError, match=r"^$"):
            zf.fit(zf.Custom(program), data, **options)
    assert zf.load(tmp_path / "kept", model=zf.Custom(program)).to_frames().keys() == whole.to_frames().keys()
    resumed = zf.fit(zf.Custom(program), data, **options, resume=True)
    assert resumed.objective.tolist() == whole.objective.tolist()


def test_restarts_keep_the_best_and_threads_change_nothing():
    data = planted()[0]
    one, two = (zf.fit(zf.Custom(with_days), data, sweeps=8, restarts=3, threads=threads) for threads in (1, 2))
    assert one.objective.tolist() == two.objective.tolist()
    assert one.objective[-1] >= zf.fit(zf.Custom(with_days), data, sweeps=8).objective[-1]


@pytest.mark.parametrize(
    "name", ["zero_inflated_factors", "three_ways", "negative_binomial", "normal_factorization", "lda_of_tokens"]
)
def test_sums_in_blocks_are_the_sums(name, monkeypatch):
    program, data = bound(name, as_sparse=True)
    whole = zf.fit(zf.Custom(program), data, sweeps=3).objective
    monkeypatch.setattr(contraction, "BLOCK", 40)
    monkeypatch.setattr(contraction, "_TINY_SUM", 0)
    assert zf.fit(zf.Custom(program), data, sweeps=3).objective == pytest.approx(whole, rel=1e-10)


def with_a_sparse_covariate(r, days):
    rate = gamma("theta", r.shape[0], 3) @ gamma("beta", 3, r.shape[1]) + gamma("w") * r.T
    numpyro.sample("r", dist.Poisson(rate).mask(~(r.T > 1)), obs=r)


def with_a_bernoulli_link(r, days):
    rate = gamma("theta", r.shape[0], 3) @ gamma("beta", 3, r.shape[1])
    numpyro.sample("r", dist.Bernoulli(-jnp.expm1(-days * rate)), obs=r > 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::zipfact.FitWarning", "ignore::zipfact.ConvergenceWarning")
@pytest.mark.parametrize("program", [with_days, with_a_sparse_covariate, with_a_bernoulli_link])
def test_nothing_of_the_dense_size_is_built(program):
    rng, size = np.random.default_rng(0), 200_000
    r = sparse.csr_array((np.ones(5000), rng.integers(size, size=(2, 5000))), (size, size))
    tracemalloc.start()
    fit = zf.fit(zf.Custom(program), {"r": r, "days": 1 + rng.random(size)}, sweeps=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(fit.objective).all()
    assert peak < 1e9  # where a flag for each cell would take 4e10


def test_a_sum_over_all_cells_states_its_cost_first():
    def inflated(r):
        rate = gamma("theta", r.shape[0], 2) @ gamma("beta", 2, r.shape[1])
        numpyro.sample("r", dist.ZeroInflatedPoisson(numpyro.sample("gate", dist.Beta(1, 1)), rate), obs=r)

    with pytest.warns(zf.FitWarning, match="visits all 2,250,000 of its cells"):
        zf.fit(zf.Custom(inflated), {"r": sparse.eye_array(1500)}, sweeps=1)
    with pytest.raises(zf.InputError, match=r"visits all 10,000,000,000 of its cells.*size_limit"):
        zf.fit(zf.Custom(inflated), {"r": sparse.eye_array(100_000)})
    with pytest.raises(zf.InputError, match="made dense"):
        zf.fit(zf.Custom(inflated), {"r": sparse.eye_array(100_000)}, method="numpyro-nuts")


@pytest.mark.parametrize("path", sorted((ROOT / "tests" / "fixtures").glob("*.program")), ids=lambda path: path.stem)
def test_a_program_saved_in_any_format_opens_with_the_same_answers(path):
    fit = zf.load(path, model=zf.Custom(bound(path.stem.partition("-")[2])[0]))
    assert moments_of(fit) == pytest.approx(np.loadtxt(path.with_suffix(".moments")), rel=1e-8)


def test_loading_needs_the_program_that_was_fitted(tmp_path):
    fitted().save(tmp_path / "fit")
    with pytest.raises(zf.InputError, match=r"model=zipfact.Custom\(program\)"):
        zf.load(tmp_path / "fit")
    with pytest.raises(zf.InputError, match="another program"):
        zf.load(tmp_path / "fit", model=zf.Custom(lambda r, days: bound("poisson_mixture")[0](counts=np.ones(40))))
    with pytest.raises(zf.InputError, match="all of its data"):
        fitted().save(tmp_path / "fit", history="none")
    program, data = bound("factorization")
    with pytest.raises(zf.InputError, match="'link' holds a function"):
        zf.fit(zf.Custom(lambda r, link: program(r=r)), data | {"link": gamma}, sweeps=2).save(tmp_path / "fit")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "framework"), [("factorization", "numpyro"), ("regression", "pyro")])
def test_gibbs_agrees_with_nuts(name, framework):
    program, data = bound(name, framework, as_sparse=True)
    nuts = (zf.methods.NumPyroNUTS if framework == "numpyro" else zf.methods.PyroNUTS)(chains=2, warmup=300, draws=500)
    found = zf.compare(
        zf.Custom(program), data, methods=["cavi", zf.methods.Gibbs(chains=2, warmup=200, draws=2000), nuts]
    )
    assert found.table.loc["gibbs", "correlation"] > 0.99
    assert found.table.loc["gibbs", "worst_error"] < 0.3
    assert len(next(iter(found.moments.values())).mean) == {"factorization": U * I, "regression": 5}[name]


@pytest.mark.slow
def test_the_tutorial_finds_a_planted_influence(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    listens = rng.random((60, 200)) < 0.03
    listens[1::2] |= listens[::2] & (rng.random((30, 200)) < 0.8)
    pd.DataFrame(np.argwhere(listens), columns=["user", "item"]).to_csv(tmp_path / "listens.csv", index=False)
    pd.DataFrame({"user": range(1, 60, 2), "friend": range(0, 60, 2)}).to_csv(tmp_path / "friends.csv", index=False)
    script = ROOT / "examples" / "friends_covariate.py"
    monkeypatch.setattr("sys.argv", ["script", str(tmp_path / "listens.csv"), str(tmp_path / "friends.csv")])
    influence = runpy.run_path(str(script))["influence"]
    is_led = influence.index.astype(int) % 2 == 1
    assert influence[is_led].mean() > 2 * influence[~is_led].mean()
    page, printed = (ROOT / "docs" / "covariate.md").read_text(), capsys.readouterr().out
    for excerpt in page.split("```py\n")[1:]:
        assert excerpt.partition("```")[0] in script.read_text()
    assert page.split("```text\n")[2].partition("```")[0] in printed
