"""What a diagnostic is asked about: one fit or several."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from zipfact.errors import InputError, require_whole
from zipfact.inference.custom.model import ProgramModel
from zipfact.inference.fit import Fit, require_fit
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.outcomes import Outcome, outcome_of

Fits = Fit | Sequence[Fit] | Mapping[str, Fit]

OBJECTIVES = {
    "elbo": "ELBO",
    "elbo_estimate": "estimated ELBO",
    "log_likelihood": "log-likelihood",
    "log_joint": "log joint",
    "negative_loss": "negative loss",
}


def is_of_table(fit: Fit) -> bool:
    """Whether it is the fit of a `Model` to `Counts`, and not of a `Custom` program to its own data."""
    return not isinstance(fit.model, ProgramModel) or bool(fit.model.quantities)


def require_table_fit(fit: Fit) -> None:
    require_fit(fit)
    if fit.model.is_ensemble:
        raise InputError("This check needs one model's posterior, which a stack lacks. Use audit, or evaluate.")
    if not is_of_table(fit):
        raise InputError(
            "This check needs a model of a table of counts, and this is the fit of a Custom program. "
            "Use to_arviz(pointwise=True) for ArviZ's own checks, or declare the model as a zipfact.Model."
        )


def drawable_outcome_of(fit: Fit) -> Outcome:
    require_table_fit(fit)
    if (outcome := outcome_of(fit)) is Outcome.REAL:
        raise InputError(
            f"This {fit.model.name} draws real numbers, so it says nothing of zeros or counts. "
            "Fit it with the loss kl to check its predictions."
        )
    return outcome


def continuous_sites(fit: Fit) -> list[str]:
    return fit.model.compared if isinstance(fit.model, ProgramModel) else list(fit.model.sites)


def chains_of(fit: Fit) -> Draws | None:
    """Its Markov chains. Independent draws from an approximation are none."""
    return fit.posterior if isinstance(fit.posterior, Draws) and fit.posterior.statistics else None


def named(fits: Fits) -> dict[str, Fit]:
    """Fits that come without names are called after their model and method."""
    if isinstance(fits, Mapping):
        names, listed = [str(name) for name in fits], list(fits.values())
    else:
        names, listed = [], list(fits) if isinstance(fits, Sequence) else [fits]
    if not listed:
        raise InputError("Give at least one fit.")
    for fit in listed:
        require_table_fit(fit)
    names = names or [f"{fit.model.name} by {fit.method}" for fit in listed]
    repeats = Counter(names)
    return {
        name if repeats[name] == 1 else f"{name} ({place})": fit
        for place, (name, fit) in enumerate(zip(names, listed, strict=True), 1)
    }


def generator(seed: int) -> np.random.Generator:
    require_whole("seed", seed, least=0)
    return np.random.default_rng(seed)
