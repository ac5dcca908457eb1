"""What every model does alike."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference import limits
from zipfact.inference.drivers.runner import Runner
from zipfact.inference.registry import ZOO

from support import (
    MODELS,
    REGRESSION,
    VARIANTS,
    as_counts,
    assert_never_falls,
    each_model,
    expected_counts,
    small_counts,
    table,
)

SHORT_CHAINS = zf.methods.Gibbs(chains=2, draws=3, warmup=2)


def test_the_shared_tests_cover_the_zoo():
    assert {type(model) for model in [*MODELS.values(), REGRESSION]} == set(ZOO)


@each_model(having="factors", slow=MODELS.keys() - {"hpf", "regional", "amp-zipf"})
def test_the_seed_decides_the_result_and_the_threads_do_not(model, short_search):
    counts = small_counts(700, 300)
    one, two, other = (zf.fit(model, counts, sweeps=3, threads=t, seed=s) for t, s in ((1, 0), (3, 0), (1, 1)))
    assert np.array_equal(one.objective, two.objective)
    assert one.to_frames()["item_taste"].equals(two.to_frames()["item_taste"])
    assert not np.array_equal(one.objective, other.objective)


@pytest.mark.slow
@each_model("gibbs")
def test_gibbs_does_not_depend_on_the_threads(model, short_search):
    one, two = (zf.fit(model, small_counts(700, 300), method=SHORT_CHAINS, threads=threads) for threads in (1, 3))
    assert np.array_equal(one.objective, two.objective)


@each_model(slow=VARIANTS)
@pytest.mark.usefixtures("short_search")
def test_what_an_unknown_cell_holds_makes_no_difference(model):
    zero, many = table(), table()
    zero[2, 3], many[2, 3] = 0, 99
    first, second = (zf.fit(model, as_counts(values).hide([(2, 3)])) for values in (zero, many))
    assert np.array_equal(first.objective, second.objective)
    # NNM takes no absent pair for a zero, so hiding one changes nothing.
    assert (first.objective[-1] == zf.fit(model, as_counts(zero)).objective[-1]) == (model.name == "nnm")


def with_cell(value):
    values = table().astype(float)
    values[0, 0] = value
    values[3], values[:, 4] = 0, 0
    return as_counts(values)


@each_model(slow=VARIANTS)
@pytest.mark.parametrize("value", [0.33, 1e9])
@pytest.mark.usefixtures("short_search")
def test_odd_counts_and_empty_rows_give_a_finite_fit(model, value):
    fit = zf.fit(replace(model, answers=None) if model.name == "nnm" else model, with_cell(value))
    assert np.isfinite(expected_counts(fit)).all()
    assert np.isfinite(fit.objective).all()


@pytest.mark.slow
@each_model("cavi", having="factors")
@pytest.mark.parametrize(
    "settings", [{"factors": 1}, {"factors": 12}, {"user_shape": 1e-3, "item_shape": 1e-3}], ids=str
)
def test_odd_settings_give_a_finite_rising_fit(model, settings):
    if model.name == "nnm" and "factors" not in settings:
        settings = {"user_concentration": 0.005, "item_concentration": 0.005}
    fit = zf.fit(replace(model, **settings), with_cell(1), tol=0)
    assert np.isfinite(expected_counts(fit)).all()
    assert_never_falls(fit.objective, 1e-6)


def test_one_towering_count_does_not_drown_the_objective_in_rounding():
    assert_never_falls(zf.fit(MODELS["bpf"], with_cell(1e7), tol=0, sweeps=2000, objective_every=5).objective, 1e-9)


def test_numbers_out_of_range_are_an_error_with_a_cause():
    with pytest.raises(zf.InputError, match="count too large"):
        zf.fit(MODELS["bpf"], with_cell(1e300), method=zf.methods.CAVI(dtype="float32"))


def test_the_objective_is_computed_as_often_as_asked_and_after_the_last_sweep():
    every, some = (
        zf.fit(MODELS["bpf"], small_counts(), sweeps=25, tol=0, objective_every=n).objective for n in (1, 10)
    )
    assert np.array_equal(some, every[[9, 19, 24]])


@pytest.mark.parametrize("options", [{"sweeps": 5}, {"method": "svi", "sweeps": 2}, {"method": SHORT_CHAINS}], ids=str)
def test_a_fit_that_has_not_converged_says_so(options):
    with pytest.warns(zf.ConvergenceWarning, match="bpf by .* has not converged") as warned:
        assert not zf.fit(MODELS["bpf"], small_counts(), **options).converged
    assert [warning.filename for warning in warned] == [__file__]


def test_one_that_has_converged_is_silent():
    with warnings.catch_warnings(action="error"):
        assert zf.fit(MODELS["bpf"], small_counts()).converged


def test_by_default_a_fit_goes_on_until_its_lists_have_settled():
    counts, model = zf.simulate_cities().counts, zf.models.BPF(factors=12)

    def changed_by_more_sweeps(fit):
        later = zf.fit(fit.model, counts, init=fit, sweeps=20, tol=0, objective_every=20)
        first, second = (set(zip(*zf.recommend(one)[["user", "item"]].T.values, strict=True)) for one in (fit, later))
        return 1 - len(first & second) / len(first)

    by_objective = zf.fit(model, counts, tol=1e-4)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(ZOO[type(model)]["cavi"], "tolerance", 1e-4)
        by_lists = zf.fit(model, counts)
        assert not zf.fit(model, counts, sweeps=len(by_objective.objective) + 1).converged
    assert by_lists.converged
    assert changed_by_more_sweeps(by_lists) < 0.02 < changed_by_more_sweeps(by_objective)


def test_restarts_differ_and_the_best_is_kept(monkeypatch):
    outcomes, run = [], Runner._follow
    monkeypatch.setattr(Runner, "_follow", lambda *arguments: outcomes.append(run(*arguments)) or outcomes[-1])
    fit = zf.fit(zf.models.BPF(factors=5), small_counts(20, 20), restarts=6, sweeps=10)
    finals = {outcome.objective[-1] for outcome in outcomes}
    assert len(finals) == 6
    assert fit.objective[-1] == max(finals)


@each_model()
@pytest.mark.usefixtures("short_search")
def test_a_fit_goes_on_where_init_left_off(model):
    counts = small_counts()
    resumed = zf.fit(model, counts, sweeps=4, tol=0, init=zf.fit(model, counts, sweeps=3, tol=0))
    np.testing.assert_allclose(resumed.objective, zf.fit(model, counts, sweeps=7, tol=0).objective[3:], rtol=1e-6)


def test_init_is_matched_by_id_and_takes_new_users_and_items():
    model, frame = MODELS["hpf"], small_counts(30, 20).to_frame()
    earlier = zf.fit(model, zf.Counts.from_frame(frame.query("user > 0 and item > 0")))
    later = zf.fit(model, zf.Counts.from_frame(frame), init=earlier, sweeps=1)
    before, after = (fit.to_frames()["user_taste"].loc[1:].to_numpy().ravel() for fit in (earlier, later))
    assert np.corrcoef(before, after)[0, 1] > 0.95
    with pytest.raises(zf.InputError, match="factor axis"):
        zf.fit(replace(model, factors=3), earlier.counts, init=earlier)


def test_the_progress_bar_goes_to_standard_error(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    zf.fit(MODELS["bpf"], small_counts(), progress=True)
    printed = capsys.readouterr()
    assert "bpf by cavi" in printed.err
    assert not printed.out


def test_draws_are_thinned_to_a_bound(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_VALUES", 28 * 2 * 10)
    fit = zf.fit(MODELS["bpf"], small_counts(), method=zf.methods.Gibbs(chains=2, draws=200, warmup=5))
    assert fit.posterior.sites["user_taste"].shape == (2, 10, 6, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "em"}, "bpf cannot be fitted by em"),
        ({"method": "magic"}, "method must be one of"),
        ({"sweeps": 0}, "sweeps"),
        ({"tol": -1}, "tol"),
        ({"seed": -1}, "seed"),
        ({"threads": 0}, "threads"),
        ({"method": "gibbs", "restarts": 2}, "chains, not restarts"),
        ({"method": "gibbs"}, "fractions"),
        ({"method": zf.methods.NumPyroNUTS(size_limit=10)}, "too large"),
        ({"init": "earlier.zipfact"}, "earlier Fit"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(zf.InputError, match=message):
        zf.fit(MODELS["bpf"], with_cell(0.5), **options)


@pytest.mark.parametrize("name", ["zipf-item", "amp-zipf"])
def test_a_batch_fit_over_too_many_pairs_is_refused_with_an_estimate_and_advice(name):
    counts = zf.Counts.from_sparse(sparse.eye_array(10_000))
    with pytest.raises(zf.InputError, match=r"100,000,000 user and item pairs.*minutes.*--method svi"):
        zf.fit(MODELS[name], counts)


def test_the_wrong_kind_of_argument_is_explained():
    with pytest.raises(zf.InputError, match="from_frame"):
        zf.fit(MODELS["bpf"], {"user": [0]})
    with pytest.raises(zf.InputError, match="with its settings"):
        zf.fit(zf.models.BPF, small_counts())


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("zipfact.models.core.namespace.find_spec", lambda name: None)
    with pytest.raises(zf.InputError, match=r"\[pyro\]"):
        zf.fit(MODELS["bpf"], small_counts(), method="pyro-svi")
