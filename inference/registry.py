"""The one table of models and their closed-form methods."""

from typing import Any

from zipfact.errors import InputError, listing, require_choice
from zipfact.inference.methods import CLOSED_FORM, GENERIC
from zipfact.inference.protocol import Updates
from zipfact.inference.updates.amp_zipf import AMPZIPFUpdates
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.inference.updates.gr_zipf import GRZIPFUpdates
from zipfact.inference.updates.hpf import HPFUpdates
from zipfact.inference.updates.nmf import NMFUpdates
from zipfact.inference.updates.nnm import NNMLeastSquares, NNMUpdates
from zipfact.inference.updates.regional.updates import RegionalUpdates
from zipfact.inference.updates.zip import ZIPMaximumLikelihood, ZIPUpdates
from zipfact.inference.updates.zip_regression import ZIPRegressionUpdates
from zipfact.inference.updates.zipf import ZIPFUpdates
from zipfact.models import AMPZIPF, BPF, GRZIPF, HPF, NMF, NNM, ZIP, ZIPF, Regional, ZIPRegression
from zipfact.models.core.base import Model

ClosedForms = dict[str, type[Updates[Any]]]

# A model's first method is its default.
ZOO: dict[type[Model], ClosedForms] = {
    ZIP: {"cavi": ZIPUpdates, "em": ZIPMaximumLikelihood, "gibbs": ZIPUpdates},
    BPF: dict.fromkeys(("cavi", "svi", "gibbs"), BPFUpdates),
    HPF: dict.fromkeys(("cavi", "svi", "gibbs"), HPFUpdates),
    GRZIPF: dict.fromkeys(("cavi", "svi", "gibbs"), GRZIPFUpdates),
    ZIPF: dict.fromkeys(("cavi", "svi", "gibbs"), ZIPFUpdates),
    AMPZIPF: dict.fromkeys(("cavi", "svi"), AMPZIPFUpdates),
    Regional: dict.fromkeys(("cavi", "svi", "gibbs"), RegionalUpdates),
    NMF: {"em": NMFUpdates},
    NNM: {"em": NNMLeastSquares, **dict.fromkeys(("cavi", "svi", "gibbs"), NNMUpdates)},
    ZIPRegression: {"em": ZIPRegressionUpdates},
}
# Those whose cavi is written for the JAX kernels too.
ON_GPU: tuple[type[Model], ...] = (BPF, HPF, GRZIPF, Regional, AMPZIPF)
# Those whose cavi a Dask cluster can run, with the users sharded.
ON_CLUSTER: tuple[type[Model], ...] = (BPF, HPF, GRZIPF, Regional)
_REGISTERED: dict[type[Model], ClosedForms] = {}


def register(model: type[Model], **updates: type[Updates[Any]]) -> None:
    """Give a model of your own its closed-form methods: `register(MyModel, cavi=MyUpdates, gibbs=MyUpdates)`."""
    for method in updates:
        require_choice("A closed-form method", method, [kind.name for kind in CLOSED_FORM])
    _REGISTERED[model] = updates


def closed_forms(model: Model) -> ClosedForms:
    # A subclass may declare another program, so it does not inherit its parent's updates.
    return _REGISTERED.get(type(model), ZOO.get(type(model), {}))


def methods_of(model: Model) -> list[str]:
    return [*closed_forms(model), *(method.name for method in GENERIC)]


def require_method(model: Model, method: str) -> None:
    if method not in methods_of(model):
        raise InputError(f"{model.name} cannot be fitted by {method}. Its methods are {listing(methods_of(model))}.")


def model_named(name: str) -> type[Model]:
    models = {model.name: model for model in ZOO}
    require_choice("model", name, models)
    return models[name]
