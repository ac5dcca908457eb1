"""A request that would never end, or would not fit in memory, is refused before the work begins."""

import pytest

import zipfact as zf
from zipfact.inference import limits

from support import MODELS, small_counts
from support.served import fitted

MANY = 10**12


@pytest.mark.parametrize(
    "ask",
    [
        lambda: zf.check_gibbs(print, {}, print, draws=MANY),
        lambda: zf.check_minibatch(print, 1, draws=MANY),
        lambda: zf.check_updates(print, {}, {}, {}, draws=MANY),
        lambda: zf.diagnostics.calibrate(MODELS["zip"], simulations=MANY),
        lambda: zf.diagnostics.coverage(fitted(), draws=MANY),
        lambda: zf.diagnostics.loo(fitted(), draws=MANY),
        lambda: zf.diagnostics.pareto_k(fitted(), draws=MANY),
        lambda: zf.diagnostics.predictive_check(fitted(), draws=MANY),
        lambda: zf.studies.hold_outs(small_counts(), runs=MANY),
        lambda: zf.studies.likelihood_curves(small_counts(), sweeps=MANY),
    ],
)
def test_endless_repeats_are_refused(ask):
    with pytest.raises(zf.InputError, match=f"whole number from .* not {MANY}"):
        ask()


@pytest.mark.parametrize("ask", [zf.recommend, zf.similar_items])
def test_lists_are_held_to_the_memory_that_they_take(ask, monkeypatch):
    fit = fitted()
    monkeypatch.setattr(limits, "machine_memory", lambda: 2000)
    assert len(ask(fit, n=1))
    with pytest.raises(zf.InputError, match="smaller n"):
        ask(fit, n=8)
