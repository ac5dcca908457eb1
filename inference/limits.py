"""Limits on size, checked before any memory is taken."""

from zipfact.counts.errors import InputError, listing, require_choice
from zipfact.counts.table import Counts
from zipfact.inference.job import latent_size
from zipfact.inference.methods import CAVI, NUTS, GenericSVI, Gibbs, Method
from zipfact.inference.zoo import ON_GPU, closed_forms, methods_of
from zipfact.models.base import Model

MOST_LATENT_VALUES = 2_000_000_000
# Roughly what one core takes per cell and sweep; it only sets the estimate in a message.
_SECONDS_PER_CELL = 1e-7


def require_room(model: Model, counts: Counts, method: Method) -> None:
    if (size := latent_size(model, counts)) > MOST_LATENT_VALUES:
        raise InputError(
            f"This fit has {size:,} latent values; the limit is {MOST_LATENT_VALUES:,}. Use fewer factors."
        )
    if isinstance(method, NUTS | GenericSVI) and (terms := model.likelihood_terms(counts)) > method.size_limit:
        closed_form = "svi" if "svi" in methods_of(model) and terms > counts.known_cells else methods_of(model)[0]
        raise InputError(
            f"The data is too large for {method.name}: its likelihood has {terms:,} terms and size_limit is "
            f"{method.size_limit:,}. Use {closed_form}, or compare with NUTS, which runs on a dense core."
        )
    if isinstance(method, CAVI | Gibbs) and closed_forms(model)[method.name].visits_zeros:
        cells = counts.shape[0] * counts.shape[1]
        if cells > method.size_limit:
            raise InputError(
                f"{model.name} by {method.name} visits all {cells:,} user and item pairs in every sweep, an estimated "
                f"{200 * cells * _SECONDS_PER_CELL / 60:,.0f} minutes of one core for 200 sweeps, and size_limit is "
                f"{method.size_limit:,}. Use svi (--method svi), which samples the zeros."
            )


def require_device(model: Model, method: Method, device: str) -> None:
    require_choice("device", device, ("cpu", "gpu"))
    if device == "gpu" and not (isinstance(method, CAVI) and type(model) in ON_GPU):
        raise InputError(
            f"The device gpu is for cavi on {listing(one.name for one in ON_GPU)}, not {method.name} on {model.name}."
        )
