"""Geweke's test: redrawing the data, then the sites, must leave the prior as it is."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import sparse

from zipfact.inference.drivers.steps import drawing
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.posterior.families import Point
from zipfact.inference.registry import closed_forms
from zipfact.models.core.cells import Grid

from support import MODELS, each_model, small_counts

ROUNDS, BATCHES = 6000, 30
BLANK = small_counts(3, 2).hide([(0, 0)])
# Homes that followed the visits would change with every table drawn.
BLANK.user_attributes["home"] = ["Leeds", "York", "Leeds"]
BLANK.item_attributes[["district", "neighbourhood"]] = "centre"


@cache
def shapes_and_priors(model):
    return sorted(model.site_shapes(BLANK).items()), getattr(model, "gamma_priors", {})


def from_prior(model, rng):
    sites, (shapes, gamma_priors) = {}, shapes_and_priors(model)
    # HPF's rates come before the tastes that depend on them.
    for site, shape in shapes:
        side = site.partition("_")[0]
        if site in gamma_priors:
            sites[site] = rng.gamma(gamma_priors[site][0], 1 / gamma_priors[site][1], shape)
        elif site == "gate_chance":
            sites[site] = rng.random(shape)
        elif site == "user_gate":
            sites[site] = 1.0 * (rng.random(shape) < sites["gate_chance"])
        elif site == "gate":
            sites[site] = rng.beta(model.gate_shape, model.open_shape)
        elif site == "user_dispersion":
            sites[site] = rng.beta(model.repeat_shape, model.stop_shape, shape)
        elif site.endswith("_size"):
            sites[site] = rng.gamma(getattr(model, f"{site}_shape"), 1 / getattr(model, f"{site}_shape"), shape)
        elif model.name == "nnm":
            sites[site] = rng.dirichlet([getattr(model, f"{side}_concentration")] * shape[-1], shape[:-1])
        elif model.name == "zipf" and site.endswith("exposure"):
            sites[site] = rng.beta(model.exposed_shape, model.hidden_shape, shape)
        else:
            prefix = side if site.endswith("_taste") else site
            prior_shape = getattr(model, f"{prefix}_shape")
            if "user_rate" not in model.sites or site == "hazard":
                rate = getattr(model, f"{prefix}_rate")
            else:
                rate = (
                    sites[f"{side}_rate"][:, None] if prefix == side else prior_shape / getattr(model, f"{site}_mean")
                )
            sites[site] = rng.gamma(prior_shape, 1 / rate, shape)
    return sites


def draw_table(model, sites, inputs, rng):
    cells = model.observation(sites | inputs, Grid.whole(*BLANK.shape))
    values = cells.draw(rng)
    if hasattr(cells, "presence_rate"):
        values *= rng.poisson(cells.presence_rate) > 0
    values[0, 0] = 0
    return values


def summaries(sites, values):
    """Each site's mean logarithm, its square, and its product with the data."""
    logs = np.array([np.log(sites[site] + (site == "user_gate")).mean() for site in sorted(sites)])
    return np.concatenate([logs, logs**2, logs * np.log1p(values).mean()])


def largest_z(model, sampled_as=None):
    rng, model = np.random.default_rng(0), model.for_counts(BLANK)
    inputs = model.inputs(BLANK)
    updates = closed_forms(model)["gibbs"]((sampled_as or model).for_counts(BLANK), DrawingKernels(rng))
    sites = from_prior(model, rng)
    state = updates.start(BLANK, rng).map(lambda site, block: Point(sites[site]) if site in sites else block)
    forward, chain = [], []
    for _ in range(ROUNDS):
        fresh = from_prior(model, rng)
        forward.append(summaries(fresh, draw_table(model, fresh, inputs, rng)))
        values = draw_table(model, sites, inputs, rng)
        shards = updates.shards(replace(BLANK, matrix=sparse.csr_array(values)))
        state = updates.sweep(shards, state, drawing(updates.kernels))
        sites = {site: state.sites()[site].value for site in sites}
        chain.append(summaries(sites, values))
    means = np.reshape([forward, chain], (2, BATCHES, ROUNDS // BATCHES, -1)).mean(axis=2)
    return np.abs(np.diff(means.mean(axis=1), axis=0) / np.sqrt(means.var(axis=1, ddof=1).sum(axis=0) / BATCHES)).max()


# Under the Poisson link a pair can be met twice, which a table cannot record. That sampler is held against NUTS.
@pytest.mark.slow
@each_model("gibbs", without=["gr-zipf-poisson"])
def test_the_sampler_keeps_the_joint_distribution(model):
    assert largest_z(model) < 4


@pytest.mark.slow
def test_so_does_the_regional_sampler_with_a_gate_neighbourhoods_and_stars():
    assert (
        largest_z(
            replace(MODELS["regional"], gate=True, districts=True, neighbourhoods=True, stars=True, value_offset=1)
        )
        < 4
    )


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("bpf", {"item_rate": 1.2}),
        ("zipf-item", {"hidden_shape": 1.9}),
        ("nnm", {"item_concentration": 1.6}),
    ],
)
@pytest.mark.slow
def test_a_sampler_with_a_wrong_conditional_fails(name, wrong):
    assert largest_z(MODELS[name], replace(MODELS[name], **wrong)) > 4
