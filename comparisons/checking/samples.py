"""The small problem on which a model is checked: its settings, its table, and values for its sites."""

import re
from dataclasses import fields, replace
from numbers import Real

import numpy as np
from scipy import sparse

from zipfact.counts.table import Counts, hide_cells
from zipfact.models.core.base import Model

_SHAPE = 6, 7
_MAX_VALUE = 5
_MAX_WIDTHS = {"factors": 3, "communities": 3}
_PRIOR = re.compile(r"(^|_)(shape|rate|mean|sd|concentration)$")
# For the parts of a model that switch on where the data allows. Each kind of area divides the one above it.
_ATTRIBUTES = {
    "region": [f"region-{item % 2}" for item in range(_SHAPE[1])],
    "district": [*"aaaabbb"],
    "neighbourhood": [*"nnnnsst"],
    "tags": ["a", "b", "a|c", "a", "b", "a|c", "c"],
}


def narrow(model: Model) -> Model:
    """With few latent factors."""
    widths = {name: min(value, most) for name, most in _MAX_WIDTHS.items() if (value := getattr(model, name, None))}
    return replace(model, **widths)


def unequal(model: Model, rng: np.random.Generator) -> Model:
    """With no two priors equal, since a formula with the wrong one would pass if they were."""
    settings = {field.name: getattr(model, field.name) for field in fields(model) if field.init}
    priors = {name: value for name, value in settings.items() if _PRIOR.search(name) and type(value) is not bool}
    return replace(
        model, **{name: value * rng.uniform(1.1, 1.9) for name, value in priors.items() if isinstance(value, Real)}
    )


def table(model: Model, masked: bool, rng: np.random.Generator) -> Counts:
    """If `masked`, with three unknown cells."""
    own = model.example_table(rng)
    whole = _pairs(model, rng) if own is None else own
    stored, zeros = np.argwhere(whole.matrix.toarray() > 0), np.argwhere(whole.matrix.toarray() == 0)
    return hide_cells(whole, *np.transpose([stored[0], zeros[0], zeros[-1]])) if masked else whole


def _pairs(model: Model, rng: np.random.Generator) -> Counts:
    scale = getattr(model, "answers", None) or np.arange(_MAX_VALUE) + (getattr(model, "value_offset", None) or 1)
    values = rng.choice([value for value in scale if value > 0], _SHAPE) * (rng.random(_SHAPE) < 0.55)
    values[-1, ::2] = 0  # one user keeps away from the first region
    blank = model.blank_table(*_SHAPE)
    attributes = blank.item_attributes.assign(**_ATTRIBUTES)
    matrix = sparse.csr_array(values.astype(float))
    return replace(blank, matrix=matrix, kind=model.simulated_kind, item_attributes=attributes)
