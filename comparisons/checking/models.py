"""`check`: a model's closed-form updates and its programs, each against the others."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from zipfact.comparisons.checking import samples
from zipfact.comparisons.checking.declared import Declaration
from zipfact.comparisons.checking.joint import joint_finding
from zipfact.comparisons.checking.minibatch import stochastic_finding
from zipfact.comparisons.checking.results import Check, Finding, worst
from zipfact.comparisons.checking.sweeps import Sweeps
from zipfact.errors import require_whole
from zipfact.inference.elementwise.atoms import Unreadable
from zipfact.inference.registry import ClosedForms, closed_forms
from zipfact.models.core.base import Model, require_model
from zipfact.models.core.namespace import has_pyro

_MORE_TABLES = 8


def check(model: Model, *, seed: int = 0) -> Check:
    """Hold the code that fits a model against what its program implies, on a small table and in float64.

    It checks each block's update to 1e-8, the objective, that sweeps never lower it, that minibatches are unbiased, and
    that the two forms of the program and the two frameworks agree. A point estimate must be stationary. A Gibbs sampler
    gets a Geweke test on 600 drawn tables, without tags, which a right one fails one time in 10,000.
    """
    require_model(model)
    return examine(model, closed_forms(model), seed)


def examine(model: Model, forms: ClosedForms, seed: int) -> Check:
    """`check` with these updates, by method, in place of the model's own."""
    require_whole("seed", seed, least=0)
    rng = np.random.default_rng(seed)
    trials: dict[tuple[str, str], list[Finding]] = {}
    model = samples.narrow(model)
    with np.errstate(all="ignore"):
        for key, finding in _findings(model, forms, rng):
            trials.setdefault((key, finding.name), []).append(finding)
    several = len({method for method, _ in trials} - {""}) > 1
    findings = [
        found._replace(detail=f"{method}: {found.detail}") if method and several else found
        for (method, _), found in zip(trials, map(worst, trials.values()), strict=True)
    ]
    notes = [] if has_pyro() else ["Pyro is not installed, so the program was run in NumPyro only."]
    return Check(subject=model.name, findings=findings, notes=notes)


def _findings(model: Model, forms: ClosedForms, rng: np.random.Generator) -> Iterator[tuple[str, Finding]]:
    """Each with the method that it is about, or "" for the program."""
    methods = {updates: method for method, updates in reversed(forms.items()) if method != "gibbs"}
    if not forms:
        yield "", Finding("updates", "inconclusive", "no updates are registered for this model")
    if "gibbs" in forms:
        yield "", joint_finding(model, forms["gibbs"], rng.spawn(1)[0])
    # Unknown cells take another path through the kernels.
    for masked in (True, False):
        declare = partial(_declared, model, masked, rng)
        try:
            declaration = declare()
        except Unreadable as reason:
            yield "", Finding("program", "inconclusive", str(reason))
            return
        for closed_form, method in reversed(methods.items()):
            sweeps = Sweeps(closed_form, declaration, rng)
            yield from (
                (method, finding) for finding in (*_update_findings(sweeps, declare), sweeps.monotone_finding())
            )
            if masked and forms.get("svi") is closed_form:
                yield method, stochastic_finding(sweeps)
        if masked:
            yield "", declaration.summing_finding(rng)
            if has_pyro():
                yield "", declaration.frameworks_finding(rng)


def _declared(model: Model, masked: bool, rng: np.random.Generator) -> Declaration:
    counts = samples.table(model, masked, rng)
    model = samples.unequal(model.for_counts(counts), rng)
    return Declaration(model, model.completed(counts))


def _update_findings(sweeps: Sweeps, declare: Callable[[], Declaration]) -> list[Finding]:
    if sweeps.updates.objective_name == "elbo":
        try:
            return sweeps.variational_findings()
        except Unreadable as reason:
            return [Finding("updates", "inconclusive", str(reason))]
    findings = sweeps.point_findings()
    # On some tables a likelihood has no peak, as when a latent factor runs off into an unknown cell.
    for _ in range(_MORE_TABLES):
        if worst(findings).outcome == "inconclusive":
            findings = Sweeps(type(sweeps.updates), declare(), sweeps.rng).point_findings()
    return findings
