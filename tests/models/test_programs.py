"""One program, two frameworks, and SciPy as the referee."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pyro
import pytest
import torch
from numpyro import handlers
from numpyro.infer.util import log_density
from pyro import poutine
from scipy import special, stats

import zipfact as zf
from zipfact.models.core.cells import Grid
from zipfact.models.core.likelihoods import log_zero_inflated_zero
from zipfact.models.core.namespace import bind

from support import (
    MODELS,
    REGRESSION,
    VARIANTS,
    as_counts,
    each_model,
    masked_counts,
    oracles,
    small_counts,
    small_rows,
)

# JAX compiles each operation of each shape, which takes far longer than Pyro takes to run the same program.
FRAMEWORKS = pytest.mark.parametrize("framework", [pytest.param("numpyro", marks=pytest.mark.slow), "pyro"])


def program_log_joint(model, framework, sites, counts, form="marginalised"):
    program = model.program(framework, form=form)
    if framework == "pyro":
        given = {name: torch.tensor(value) for name, value in sites.items()}
        return float(poutine.trace(poutine.condition(program, given)).get_trace(counts).log_prob_sum())
    with jax.enable_x64(True):
        return float(log_density(program, (counts,), {}, sites)[0])


def some_sites(model, counts, scale=1.0):
    rng = np.random.default_rng(1)
    sites = {
        site: np.asarray(scale * rng.uniform(0.1, 0.9, shape)) for site, shape in model.site_shapes(counts).items()
    }
    simplices = {"amp-zipf": ("user_community", "item_community"), "nnm": ("user_taste", "item_taste")}
    for site in simplices.get(model.name, ()):
        sites[site] /= sites[site].sum(axis=-1, keepdims=True)
    return sites


@each_model()
@FRAMEWORKS
@pytest.mark.parametrize("counts", [small_counts(), masked_counts(), small_counts(density=0.07)], ids=str)
def test_the_log_joint_is_scipys(model, framework, counts):
    model = model.for_counts(counts)
    sites = some_sites(model, counts)
    wanted = oracles.log_joint(model, sites, counts)
    assert program_log_joint(model, framework, sites, counts) == pytest.approx(wanted, abs=1e-9, rel=0)


@FRAMEWORKS
def test_that_comparison_sees_a_prior_off_by_a_millionth(framework):
    model, counts = MODELS["bpf"], small_counts()
    sites = some_sites(model, counts)
    found = program_log_joint(replace(model, item_rate=model.item_rate + 1e-6), framework, sites, counts)
    assert abs(found - oracles.log_joint(model, sites, counts)) > 1e-9


@FRAMEWORKS
def test_the_log_joint_of_a_regression_is_scipys(framework):
    rows = small_rows()
    counts = zf.Counts.from_rows(rows, value="count")
    sites = some_sites(REGRESSION.for_counts(counts), counts)
    columns = np.column_stack([rows["age"], rows["town"] == "Leeds", rows["town"] == "York"])
    design = np.column_stack([np.ones(len(rows)), stats.zscore(columns)])
    rate = np.exp(design @ sites["rate_standardised"] + rows["log_days"])
    wanted = oracles.zero_inflated(
        rows["count"], special.expit(-design[:, :2] @ sites["zero_standardised"]), rate
    ).sum()
    wanted += sum(stats.norm.logpdf(site, 0, [10] + [2.5] * (len(site) - 1)).sum() for site in sites.values())
    assert program_log_joint(REGRESSION, framework, sites, counts) == pytest.approx(wanted, abs=1e-9, rel=0)


def ways(total, parts):
    return [way for way in itertools.product(range(total + 1), repeat=parts) if sum(way) == total]


def latent_states(model):
    """Every value of the discrete sites that could yield the table [[2, 0]], and a few that could not."""
    if model.name == "zip":
        for structural in itertools.product((0.0, 1.0), repeat=2):
            yield {"structural": np.array([structural]), "drawn": np.array([[2.0, 0.0]])}
    elif model.name == "gr-zipf":
        for meetings in (way for total in range(9) for way in ways(total, 2)):
            yield {"presence_allocation": np.array([[meetings, (0, 0)]], float), "allocation": np.array([[[1.0], [0]]])}
    elif model.name == "nbf":
        yield from ({"seat": np.array(seats)} for seats in itertools.product(range(3), repeat=2))
    elif model.name == "hurdle":
        for meetings, events in itertools.product(range(7), repeat=2):
            yield {
                "presence_allocation": np.array([[[meetings], [0]]], float),
                "level_events": np.array([[events]], float),
            }
    elif model.name == "nnm":
        yield from ({"pair_type": np.array([chosen])} for chosen in range(model.factors))
    elif model.name in ("zipf", "amp-zipf"):
        picks = itertools.product(np.array([[[0, 0]], [[0, 1]], [[1, 0]], [[1, 1]]]), repeat=2)
        communities = [{"user_pick": u, "item_pick": i} for u, i in picks] if model.name == "amp-zipf" else [{}]
        for way, second, chosen in itertools.product(ways(2, 2), (0.0, 1.0), communities):
            yield {"allocation": np.array([[way, (0, 0)]], float), "exposed": np.array([[1.0, second]]), **chosen}
    else:
        for way in ways(2, 2) + ways(1, 2):
            yield {"allocation": np.array([[way, (0, 0)]], float)}


@each_model(without=["nmf-l2"])
@FRAMEWORKS
def test_summing_out_the_augmented_program_gives_the_marginalised_one(model, framework):
    counts = as_counts(np.array([[2, 0]]))
    settings = {"gr-zipf": {"factors": 1, "communities": 1}, "nnm": {"answers": (1, 2, 3)}, "hurdle": {"factors": 1}}
    model = replace(model, **settings.get(model.name, {})).for_counts(counts)
    sites = some_sites(model, counts, scale=0.5)
    terms = [program_log_joint(model, framework, sites | state, counts, "augmented") for state in latent_states(model)]
    assert np.logaddexp.reduce(terms) == pytest.approx(oracles.log_joint(model, sites, counts), abs=1e-9, rel=0)


@each_model(without=["gr-zipf-poisson"])
def test_the_predictive_distribution_is_the_likelihood(model):
    counts = small_counts()
    model = model.for_counts(counts)
    sites, values = some_sites(model, counts), counts.matrix.toarray()
    found = model.observation(sites | model.inputs(counts), Grid.whole(*counts.shape)).log_probability(
        values, values > 0
    )
    np.testing.assert_allclose(found, oracles.cell_log_likelihoods(model, sites, counts), atol=1e-12)


@each_model(without=VARIANTS, slow=set(MODELS) - {"bpf"})
def test_simulation_is_seeded_and_matches_its_truth(model):
    counts, truth = zf.simulate(model, users=150, items=100, seed=0)
    assert {site: truth[site].shape for site in model.sites} == model.for_counts(counts).site_shapes(counts)
    assert counts.total == pytest.approx(truth["expected"].sum(), rel=0.05)
    assert zf.simulate(model, users=150, items=100, seed=0).counts.total == counts.total
    assert zf.simulate(model, users=150, items=100, seed=1).counts.total != counts.total


@FRAMEWORKS
def test_the_gate_is_the_share_of_structural_zeros(framework):
    program, given = zf.models.ZIP().program(framework), {"gate": 0.3, "rate": 100.0}
    if framework == "pyro":
        pyro.set_rng_seed(0)
        fixed = poutine.condition(program, {name: torch.tensor(value) for name, value in given.items()})
        sites = poutine.trace(fixed).get_trace(users=100, items=100).nodes
    else:
        sites = handlers.trace(handlers.seed(handlers.condition(program, given), 0)).get_trace(users=100, items=100)
    assert (np.asarray(sites["counts"]["value"]) == 0).mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(("exposure", "wanted"), [(0.0, 0.0), (1.0, -800.0), (0.5, np.log(0.5))])
def test_a_zero_stays_finite_at_the_edges(exposure, wanted):
    value, slopes = jax.value_and_grad(log_zero_inflated_zero, (1, 2))(bind("numpyro"), exposure, 800.0)
    assert float(value) == pytest.approx(wanted)
    assert np.isfinite(slopes).all()
    arguments = torch.tensor([exposure, 800.0], dtype=torch.float64, requires_grad=True)
    value = log_zero_inflated_zero(bind("pyro"), *arguments)
    assert value.item() == pytest.approx(wanted)
    assert torch.autograd.grad(value, arguments)[0].isfinite().all()


@pytest.mark.parametrize(
    "settings",
    [
        {"factors": 0},
        {"factors": 2.5},
        {"factors": 10**6},
        {"user_shape": 0},
        {"item_rate": np.nan},
        {"link": "probit"},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(zf.InputError, match=next(iter(settings))):
        zf.models.GRZIPF(**settings)


@pytest.mark.parametrize(("least", "offset"), [(0, 0), (0.5, 0.5), (1, 1), (3, 1)])
def test_the_value_offset_follows_the_scale(least, offset):
    frame = small_counts().to_frame().assign(value=lambda frame: frame["value"] - 1 + least)
    assert zf.models.GRZIPF().for_counts(zf.Counts.from_frame(frame, kind="ratings")).value_offset == offset
