from dataclasses import replace

import numpy as np
import pytest

import zipfact as zf
from zipfact.comparisons.studies.geography import leak, tastes, transfer


def leak_and_away(model, with_regions=True):
    found = []
    for seed in range(5):
        cities = zf.simulate_cities(seed=seed)
        counts = (
            cities.counts if with_regions else replace(cities.counts, item_attributes=cities.counts.item_attributes[[]])
        )
        fit = zf.fit(model, counts, seed=seed)
        found.append((leak(fit, cities.truth["city"]), transfer(tastes(fit), cities).away))
    return np.mean(found, axis=0)


@pytest.mark.parametrize(
    ("model", "with_regions"),
    [
        pytest.param(zf.models.Regional(factors=4), True, marks=pytest.mark.slow),
        pytest.param(zf.models.AMPZIPF(factors=4), True, marks=pytest.mark.slow),
        pytest.param(zf.models.AMPZIPF(factors=4), False, marks=pytest.mark.slow),
    ],
    ids=["regional", "amp-zipf", "amp-zipf without regions"],
)
def test_on_planted_cities_exposure_models_learn_taste(model, with_regions):
    leaked, away = leak_and_away(model, with_regions)
    assert leaked < 0.1
    assert away >= 0.7


def test_on_planted_cities_bpf_learns_geography():
    leaked, away = leak_and_away(zf.models.BPF(factors=4))
    assert leaked > 0.9
    assert away < 0.55
