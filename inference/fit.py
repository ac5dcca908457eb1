"""`Fit`: what every method returns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import pandas as pd

from zipfact.counts.withheld import History
from zipfact.errors import InputError
from zipfact.inference.posterior.kinds import Draws, Fitted
from zipfact.inference.storage import saving
from zipfact.inference.storage.archive import File


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Fitted):
    """A fitted model.

    Attributes:
        model: the model, with any settings that depend on the data filled in.
        counts: the data that it was fitted to.
        method: the method's name.
        objective: its value as the fit went on. `objective_name` is "elbo" or "log_likelihood", which never fall;
            "elbo_estimate", which is noisy; or "log_joint", the mean over the chains at each draw.
        converged: the objective and the lists had settled or, for MCMC, the chains agree (by R-hat).
        seconds: time taken, compiling included.
        params: the values that generic SVI learnt for the `param` statements of a `Custom` program.
        affinity: what the model learnt after the fit, if anything: for `Regional`, each user's liking for tags.
        rescale: what predictions are multiplied by, since stored pairs were hidden without their share of the zeros.
        on_scale: predicted ratings keep to the table's scale. A fit saved in format 3 gives the model's plain value.
    """

    def to_frames(self, moment: Literal["mean", "sd"] = "mean") -> dict[str, pd.DataFrame]:
        """The posterior mean of each site, or its standard deviation, labelled with the user's ids.

        Chains order the factors differently, so for a factor model fitted by MCMC this is the first chain's mean.
        """
        from zipfact.inference.export import sites  # which loads xarray

        return sites.to_frames(self, moment)

    def to_arviz(self, *, draws: int | None = None, pointwise: bool = False, seed: int = 0) -> Any:
        """The sites as the installed ArviZ takes them: an InferenceData under 0.x, a DataTree under 1.x.

        Args:
            draws: by default as many as were kept. A variational fit gives one chain of 1,000, fewer if it is large.
            pointwise: add log_likelihood, posterior_predictive and observed_data, of at most 10,000 cells.
        """
        from zipfact.inference.export import sites

        if pointwise and self.model.is_ensemble:
            raise InputError(
                f"A {self.model.name} has no likelihood. Leave out pointwise, or compare its lists with evaluate."
            )
        return sites.to_arviz(self, draws, pointwise, seed)

    @property
    def report(self) -> Mapping[str, Any]:
        """For a stack: its members' weights and validation scores, what it chose, and what it left out. Else empty."""
        return getattr(self.affinity, "report", {})

    def save(self, path: File, *, history: History = "all") -> None:
        """Write one file, by its path or to a binary file object. A failure leaves any earlier file whole.

        Args:
            history: "all" of the counts; for a server, only which items each user has "seen"; or "none".
        """
        saving.save(self, path, history)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        if isinstance(self.posterior, Draws) and "sweeps" in self.posterior.monitor:
            _, length, budget = self.posterior.monitor["sweeps"]
            state += f" in {'its budget of ' * int(length == budget and not self.converged)}{length:,} sweeps a chain"
        return f"Fit({self.model.name} by {self.method}, {self.objective_name} {self.objective[-1]:.6g}, {state})"


def lead_of(fit: Fit) -> Fit:
    """Of an ensemble, the fit of the member whose posterior it holds. Any other fit is its own lead."""
    if not (fit.model.is_ensemble and fit.affinity):
        return fit
    return replace(fit, model=fit.model.lead, affinity=fit.affinity.of_lead, method="cavi")


def served_inputs(fit: Fit) -> dict[str, Any]:
    """The model's fixed inputs, with what was learnt after the fit. Checks of the posterior leave that out."""
    return fit.model.inputs(fit.counts) | fit.rescaling | (fit.affinity.inputs(fit.counts) if fit.affinity else {})


def require_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise InputError(f"This needs a Fit, from zipfact.fit or zipfact.load, not {type(fit).__name__}.")


def require_servable(fit: Fit) -> None:
    require_fit(fit)
    fit.model.quantity("expected")  # refused by a program that has no users and items
