"""Whether a minibatch update is unbiased."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from zipfact.comparisons.checking.gaps import is_single, naturals
from zipfact.comparisons.checking.monte_carlo import POWER_MARGIN, threshold
from zipfact.comparisons.checking.results import Check, Finding, entry_name, worst
from zipfact.comparisons.checking.sweeps import Sweeps
from zipfact.errors import InputError, listing, require_whole
from zipfact.inference.drivers.svi import Stochastic
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.methods import SVI
from zipfact.inference.posterior.families import Factor, as_floats
from zipfact.inference.protocol import Side, TwoSided
from zipfact.models.core.namespace import Array

_SINGLE_ROUNDING, _DOUBLE_ROUNDING = 1e-5, 1e-11
_MAX_UNSEEN = 0.25
_MODEL_DRAWS = 500


def check_minibatch(
    estimate: Callable[[np.random.Generator], Any], exact: Any, *, draws: int = 4000, seed: int = 0
) -> Check:
    """Test that a minibatch's target, averaged over minibatches, is the target on all the data.

    Args:
        estimate: `estimate(rng)` draws one minibatch and returns its target: a factor, an array, or a dict of these.
        exact: the same on all the data, as `derive` gives it. Factors are compared in their natural parameters.
    """
    require_whole("draws", draws, least=100, most=MAX_REPEATS)
    require_whole("seed", seed, least=0)
    if not callable(estimate):
        raise InputError(f"estimate must be a function of a NumPy random generator, not {type(estimate).__name__}.")
    findings = _findings(estimate, exact, draws, np.random.default_rng(seed))
    names = dict.fromkeys(name for name, _ in _naturals(exact))
    return Check(
        subject="Minibatches", findings=[worst([one for one in findings if one.name == name]) for name in names]
    )


def _findings(
    estimate: Callable[[np.random.Generator], Any], exact: Any, draws: int, rng: np.random.Generator
) -> list[Finding]:
    """One for each parameter, the least sharply tested first."""
    wanted = _naturals(exact)
    if not wanted:
        raise InputError("There is nothing to check: exact is empty.")
    # A wrong weight shows in the total even where each entry is too seldom drawn to judge.
    totalled = [key for key, value in wanted.items() if value.size > 1 and ((value > 0) & np.isfinite(value)).all()]

    def with_totals(parameters: dict[tuple[str, str], Array]) -> dict[tuple[str, str], Array]:
        return parameters | {
            (name, f"the total {one}"): np.array(parameters[name, one].sum()) for name, one in totalled
        }

    shapes, wanted = {key: value.shape for key, value in wanted.items()}, with_totals(wanted)
    # Sums of the errors and of their squares, so that memory does not grow with the draws.
    sums = {key: np.zeros((2, *value.shape)) for key, value in wanted.items()}
    ends = {key: np.full((2, *value.shape), -np.inf) for key, value in wanted.items()}  # the largest error each way
    for _ in range(draws):
        found = _naturals(target := estimate(rng))
        if (given := {key: value.shape for key, value in found.items()}) != shapes:
            spelled = [listing(f"{' '.join(key)} {shape}" for key, shape in one.items()) for one in (given, shapes)]
            raise InputError(f"estimate gives {spelled[0]} and exact has {spelled[1]}. They must be alike.")
        found = with_totals(found)
        for key, value in wanted.items():
            error = np.subtract(found[key], value, out=np.zeros(value.shape), where=found[key] != value)
            with np.errstate(all="ignore"):
                sums[key] += [error, error**2]
            np.maximum(ends[key], [error, -error], out=ends[key])
    level = threshold(sum(value.size for value in wanted.values()), draws - 1)
    with np.errstate(all="ignore"):
        single = is_single([*_named(target).values(), *_named(exact).values()])
        tested = [
            _finding(*key, value, sums[key] / draws, ends[key], draws, level, single) for key, value in wanted.items()
        ]
    return [finding for _, finding in sorted(tested, reverse=True)]


def _finding(
    name: str, parameter: str, exact: Array, means: Array, ends: Array, draws: int, level: float, single: bool
) -> tuple[float, Finding]:
    """After the size of bias that it can see."""
    bias, scale = means[0], np.abs(np.where(np.isfinite(exact), exact, 0))
    if parameter.startswith("logit") and np.isinf(ends).any() and (np.abs(exact[np.isinf(ends).any(axis=0)]) > 1).all():
        return np.inf, Finding(name, "inconclusive", "a probability rounds to 0 or 1. Give its logit as an array")
    error = np.sqrt(np.maximum(means[1] - bias**2, 0) / (draws - 1))
    # A row that is seldom drawn makes a long tail, which the standard error misses. This is Bernstein's term for it.
    tail = level**2 / draws * np.max(np.abs(ends[0] - ends[1] - 2 * bias))
    # A sum of terms of both signs is rounded in the size of its terms, for which the other entries stand.
    size = scale + scale.mean() * (parameter.startswith("logit") or (exact <= 0).any())

    def excess(allowed: Array) -> Array:
        return np.nan_to_num(np.abs(bias) / (level * error + allowed + 1e-300), nan=np.inf)

    def evidence(excesses: Array) -> str:
        at = np.unravel_index(np.argmax(excesses), excesses.shape)
        mean = f"{exact[at] + bias[at]:.12g} ± {level * error[at]:.2g}"
        return f"{entry_name(parameter, at)} averages {mean} and is {exact[at]:.12g} on all the data"

    seen = float(np.max(((level + POWER_MARGIN) * error + tail) / (np.maximum(scale, scale.mean()) + 1e-300)))
    if (sure := excess(tail + _SINGLE_ROUNDING * size)).max() > 1:
        return seen, Finding(name, "failed", evidence(sure))
    if (doubtful := excess((_SINGLE_ROUNDING if single else _DOUBLE_ROUNDING) * size)).max() > 1:
        causes = "a small missing term, rows that are seldom drawn or float32. Add draws, or use less data"
        return seen, Finding(name, "inconclusive", f"{evidence(doubtful)}. That may come of {causes}")
    power = f"{draws:,} minibatches can see a bias of {100 * seen:.2g}% or more, and saw none"
    if seen > _MAX_UNSEEN:
        return seen, Finding(name, "inconclusive", f"{power}. To pass they must see {_MAX_UNSEEN:.0%}: add draws")
    return seen, Finding(name, "passed", power if seen > _SINGLE_ROUNDING else "the minibatches give the exact target")


def _named(target: Any) -> Mapping[Any, Any]:
    return target if isinstance(target, Mapping) else {"estimate": target}


def _naturals(target: Any) -> dict[tuple[str, str], Array]:
    """By (name, parameter)."""
    return {
        (str(name), parameter): value
        for name, part in _named(target).items()
        for parameter, value in (naturals(part) if isinstance(part, Factor) else {"value": as_floats(part)}).items()
    }


def stochastic_finding(sweeps: Sweeps) -> Finding:
    """The targets that svi blends toward, from two sampled zeros a row and half of the rows."""
    updates, counts, rng = sweeps.updates, sweeps.declaration.counts, sweeps.rng
    if not isinstance(updates, TwoSided):
        return Finding("minibatch", "failed", "svi needs updates that subclass TwoSided")
    sampling, exact = (
        Stochastic(updates, method, counts, sweeps.first, rng) for method in (SVI(zeros=2), SVI(zeros="all"))
    )
    sizes: dict[Side, int] = {"user": counts.shape[0], "item": counts.shape[1]}
    whole = exact.estimate("item", np.arange(sizes["item"]))[2]  # users may estimate only a part of it

    def targets(walk: Stochastic, batches: int) -> dict[str, Factor]:
        found: dict[str, Factor] = {}

        def keeping(blocks: Mapping[str, Factor], label: str) -> Callable[[str, Factor], Factor]:
            """A step that leaves each block as it is, so that no target depends on another's noise."""

            def step(name: str, target: Factor) -> Factor:
                found[label.format(name)] = target
                return blocks[name]

            return step

        for side, size in sizes.items():
            own, statistics, _ = walk.estimate(side, np.arange(size))
            shared = walk.state.shared
            updates.update(side, statistics, own, shared, keeping(own, f"{side}_{{}}"))
            if shared:
                # Each batch is a uniform sample, and averaging over those of one sweep takes out most of the noise.
                parts = [np.sort(rows) for rows in np.array_split(rng.permutation(size), batches)]
                each = [(len(rows) / size, walk.estimate(side, rows)[2]) for rows in parts]
                pooled = {name: sum(share * part[name] for share, part in each) for name in each[0][1]}
                updates.update_globals(whole | pooled, shared, keeping(shared, f"{{}}, from some {side}s"))
        return found

    draws = _MODEL_DRAWS if updates.visits_zeros else _MODEL_DRAWS // 20  # with no zeros to sample there is no noise
    found = worst(_findings(lambda _: targets(sampling, 2), targets(exact, 1), draws, rng))
    return Finding(
        "minibatch", found.outcome, found.detail if found.outcome == "passed" else f"{found.name}: {found.detail}"
    )
