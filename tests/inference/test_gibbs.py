"""The joint-distribution test of `check`, whose passes are in test_check.py, sees a sampler's slight mistakes."""

from dataclasses import replace

import numpy as np
import pytest

from zipfact.comparisons.checking.joint import joint_finding
from zipfact.inference.registry import closed_forms

from support import MODELS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [("bpf", "item_rate"), ("zipf-item", "hidden_shape"), ("nnm", "item_concentration"), ("amp-zipf", "strength_mean")],
)
def test_a_sampler_with_a_prior_that_is_a_third_too_large_fails(name, setting):
    def wrong(model, kernels):
        return closed_forms(model)["gibbs"](replace(model, **{setting: getattr(model, setting) * 4 / 3}), kernels)

    assert joint_finding(MODELS[name], wrong, np.random.default_rng(0)).outcome == "failed"
