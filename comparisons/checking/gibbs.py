"""`check_gibbs`: whether a sampler keeps the joint distribution of a plain program."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from zipfact.comparisons.checking.drift import MIN_DRAWS, Conditional, Experiment
from zipfact.comparisons.checking.less_data import MISFITS, reopened, smaller_programs, untried_notes
from zipfact.comparisons.checking.results import Check, Finding
from zipfact.errors import InputError, listing, require_whole
from zipfact.inference.elementwise.problem import split_totals
from zipfact.inference.elementwise.programs import Program, open_program
from zipfact.inference.limits import MAX_REPEATS


@np.errstate(all="ignore")
def check_gibbs(
    program: Callable[..., Any],
    data: Mapping[str, Any],
    sampler: Conditional | Mapping[str, Conditional],
    *,
    splits: Mapping[str, str] | None = None,
    draws: int = 3000,
    seed: int = 0,
) -> Check:
    """Test that a sampler keeps the joint distribution of a plain NumPyro or Pyro program, as Geweke's test does.

    It is tried on data of the given size, and on a few rows, where a mistake in a prior shows best.

    Args:
        data: the program's arguments. Those that it observes are drawn anew each time, and only lend their shapes.
        sampler: by site, `conditional(values, data, rng)`, which returns the site's new value or a factor to draw it
            from. Each is tested alone, so a failure names its site. Or one function, which returns a dict of values.
        splits: {"x": "r"} says that the site x sums to data["r"] over its last axis.
    """
    require_whole("draws", draws, least=MIN_DRAWS, most=MAX_REPEATS)
    require_whole("seed", seed, least=0)
    opened, splits = open_program(program, data), splits or {}
    steps = sampler if isinstance(sampler, Mapping) else {"sweep": sampler}
    if not steps or not all(map(callable, steps.values())):
        raise InputError("sampler must be a function of (values, data, rng), or a dict of these by site.")
    if strange := [site for site in (*splits, *(steps if steps is sampler else ())) if site not in opened.latent]:
        raise InputError(f"The program has no latent site {listing(strange)}. It has {listing(opened.latent)}.")
    opened.require_fixed_density()
    for site, key in splits.items():
        split_totals(site, opened.sites[site], data, key)
    if reason := opened.why_not_generative():
        return Check(subject="Sampler", findings=[Finding(name, "inconclusive", reason) for name in steps])
    opened.observed_arguments()  # a mistake in the call, unlike what an Experiment raises

    def findings_on(program: Program | None, names: Iterable[str]) -> dict[str, Finding]:
        """Nothing where the sampler cannot work on other data than its own."""
        with suppress(*MISFITS):
            if program is not None:
                experiment = Experiment(program, splits, draws, seed)
                return {name: experiment.finding(name, steps[name], steps is not sampler) for name in names}
        return {}

    try:
        whole = Experiment(opened, splits, draws, seed)
    except InputError as error:
        return Check(subject="Sampler", findings=[Finding(name, "inconclusive", str(error)) for name in steps])
    found = {name: whole.finding(name, step, steps is not sampler) for name, step in steps.items()}
    passed = [name for name, finding in found.items() if finding.outcome == "passed"]
    cut, smaller = next(smaller_programs(opened, shrinks=False), (None, None)) if passed else (None, None)
    on_little = found if smaller is opened else findings_on(smaller, passed)
    untried = [name for name in passed if name not in on_little or on_little[name].outcome != "passed"]
    if cut and (failed := [name for name in untried if name in on_little and on_little[name].outcome == "failed"]):
        # A sampler with the data's size written into it fails on any other size, and may be right for its own.
        for name, finding in findings_on(reopened(opened, cut.halfway()), failed).items():
            if finding.outcome == "passed":
                found[name] = Finding(name, "failed", f"on little data {on_little[name].detail}")
                untried.remove(name)
    return Check(subject="Sampler", findings=list(found.values()), notes=untried_notes(untried))
