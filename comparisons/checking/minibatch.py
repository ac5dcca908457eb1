"""Whether a minibatch update is unbiased."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from zipfact.comparisons.checking.results import Check, Finding, entry_name, worst
from zipfact.comparisons.checking.sites import POWER_MARGIN, threshold
from zipfact.errors import InputError, listing, require_whole
from zipfact.inference.drivers.svi import Stochastic
from zipfact.inference.limits import MAX_REPEATS
from zipfact.inference.methods import SVI
from zipfact.inference.posterior.families import Bernoulli, Categorical, Factor, Multinomial, Normal, as_floats
from zipfact.inference.protocol import Side, TwoSided
from zipfact.models.core.namespace import Array

if TYPE_CHECKING:
    from zipfact.comparisons.checking.sweeps import Sweeps

_ROUNDING = 1e-6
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
    # Sums of the errors and of their squares, so that memory does not grow with the draws.
    sums = {key: np.zeros((2, *value.shape)) for key, value in wanted.items()}
    for _ in range(draws):
        found = _naturals(estimate(rng))
        if found.keys() != wanted.keys() or any(found[key].shape != wanted[key].shape for key in wanted):
            spelled = [
                listing(f"{' '.join(key)} {value.shape}" for key, value in one.items()) for one in (found, wanted)
            ]
            raise InputError(f"estimate gives {spelled[0]} and exact has {spelled[1]}. They must be alike.")
        for key, value in wanted.items():
            error = np.subtract(found[key], value, out=np.zeros(value.shape), where=found[key] != value)
            sums[key] += [error, error**2]
    level = threshold(sum(value.size for value in wanted.values()), draws - 1)
    with np.errstate(all="ignore"):
        tested = [_finding(*key, value, sums[key] / draws, draws, level) for key, value in wanted.items()]
    return [finding for _, finding in sorted(tested, reverse=True)]


def _finding(name: str, parameter: str, exact: Array, means: Array, draws: int, level: float) -> tuple[float, Finding]:
    """After the size of bias that it can see."""
    bias, scale = means[0], np.abs(np.where(np.isfinite(exact), exact, 0))
    error = np.sqrt(np.maximum(means[1] - bias**2, 0) / (draws - 1))
    excess = np.nan_to_num(np.abs(bias) / (level * error + _ROUNDING * (scale + scale.mean()) + 1e-300), nan=np.inf)
    at = np.unravel_index(np.argmax(excess), excess.shape)
    seen = float((level + POWER_MARGIN) * np.max(error / (np.maximum(scale, scale.mean()) + 1e-300)))
    if excess[at] > 1:
        mean = f"{exact[at] + bias[at]:.6g} ± {level * error[at]:.2g}"
        return seen, Finding(
            name, "failed", f"{entry_name(parameter, at)} averages {mean} and is {exact[at]:.6g} on all the data"
        )
    power = f"{draws:,} minibatches can see a bias of {100 * seen:.2g}% or more, and saw none"
    if seen > _MAX_UNSEEN:
        return seen, Finding(name, "inconclusive", f"{power}. To pass they must see {_MAX_UNSEEN:.0%}: add draws")
    return seen, Finding(name, "passed", power if seen > _ROUNDING else "the minibatches give the exact target")


def _naturals(target: Any) -> dict[tuple[str, str], Array]:
    """By (name, parameter), the numbers that stochastic inference blends."""
    naturals: dict[tuple[str, str], Array] = {}
    for name, part in (target if isinstance(target, Mapping) else {"estimate": target}).items():
        numbers = {"value": part}
        if isinstance(part, Factor):
            part = type(part)(*(as_floats(getattr(part, field)) for field in part.__dataclass_fields__))
            numbers = part.parameters
        with np.errstate(divide="ignore"):
            if isinstance(part, Normal):
                numbers = {"precision × mean": numbers["location"] / part.variance, "precision": numbers["scale"] ** -2}
            elif isinstance(part, Bernoulli):
                numbers = {"logit": np.log(part.probs) - np.log1p(-part.probs)}
            elif isinstance(part, Categorical | Multinomial):
                logs, possible = np.log(numbers["probs"]), numbers["probs"] > 0
                numbers = {"logits": logs - logs.mean(axis=-1, keepdims=True, where=possible)}
        naturals |= {(str(name), parameter): as_floats(value) for parameter, value in numbers.items()}
    return naturals


def stochastic_finding(sweeps: "Sweeps") -> Finding:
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
