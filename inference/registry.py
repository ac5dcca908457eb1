"""The tables of models and of methods. No other generic file names a model."""

from pkgutil import resolve_name
from typing import Any

from zipfact.errors import require_choice
from zipfact.inference import methods
from zipfact.inference.custom.given import GivenUpdates
from zipfact.inference.custom.model import CompiledModel, ProgramModel
from zipfact.inference.drivers.base import Driver
from zipfact.inference.methods import Method
from zipfact.inference.posterior.kinds import Adjustment
from zipfact.inference.protocol import Condenser, Updates
from zipfact.inference.stack.blend import Blend
from zipfact.inference.stack.condensing import StackCondenser
from zipfact.inference.updates.amp_zipf import AMPZIPFUpdates
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.inference.updates.gr_zipf import GRZIPFUpdates
from zipfact.inference.updates.hpf import HPFUpdates
from zipfact.inference.updates.hurdle import HurdleUpdates
from zipfact.inference.updates.nbf import NBFUpdates
from zipfact.inference.updates.nmf import NMFUpdates
from zipfact.inference.updates.nnm import NNMLeastSquares, NNMUpdates
from zipfact.inference.updates.regional.affinity import Affinity
from zipfact.inference.updates.regional.condensing import RegionalCondenser
from zipfact.inference.updates.regional.updates import RegionalUpdates
from zipfact.inference.updates.zip import ZIPMaximumLikelihood, ZIPUpdates
from zipfact.inference.updates.zip_regression import ZIPRegressionUpdates
from zipfact.inference.updates.zipf import ZIPFUpdates
from zipfact.models import AMPZIPF, BPF, GRZIPF, HPF, NBF, NMF, NNM, ZIP, ZIPF, Hurdle, Regional, Stack, ZIPRegression
from zipfact.models.core.base import Model

ClosedForms = dict[str, type[Updates[Any]]]

# A model's first method is its default.
ZOO: dict[type[Model], ClosedForms] = {
    ZIP: {"cavi": ZIPUpdates, "em": ZIPMaximumLikelihood, "gibbs": ZIPUpdates},
    BPF: dict.fromkeys(("cavi", "svi", "gibbs"), BPFUpdates),
    HPF: dict.fromkeys(("cavi", "svi", "gibbs"), HPFUpdates),
    NBF: dict.fromkeys(("cavi", "svi", "gibbs"), NBFUpdates),
    Hurdle: dict.fromkeys(("cavi", "svi", "gibbs"), HurdleUpdates),
    GRZIPF: dict.fromkeys(("cavi", "svi", "gibbs"), GRZIPFUpdates),
    ZIPF: dict.fromkeys(("cavi", "svi", "gibbs"), ZIPFUpdates),
    AMPZIPF: dict.fromkeys(("cavi", "svi", "gibbs"), AMPZIPFUpdates),
    Regional: dict.fromkeys(("cavi", "svi", "gibbs"), RegionalUpdates),
    NMF: {"em": NMFUpdates},
    NNM: {"em": NNMLeastSquares, **dict.fromkeys(("cavi", "svi", "gibbs"), NNMUpdates)},
    ZIPRegression: {"em": ZIPRegressionUpdates},
}
# Those whose cavi is written for the JAX kernels too.
ON_GPU: tuple[type[Model], ...] = (BPF, HPF, GRZIPF, Regional, AMPZIPF)
# Those whose cavi a Dask cluster can run, with the users sharded.
ON_CLUSTER: tuple[type[Model], ...] = (BPF, HPF, GRZIPF, Regional)
# What is learnt after the last sweep, by whatever method.
AFTER_FIT: dict[type[Model], type[Adjustment]] = {Regional: Affinity, Stack: Blend}
# Those whose files would otherwise grow faster than their data.
CONDENSERS: dict[type[Model], type[Condenser]] = {Regional: RegionalCondenser, Stack: StackCondenser}
_REGISTERED: dict[type[Model], ClosedForms] = {ProgramModel: {"cavi": GivenUpdates}}

# Drivers go by name, so that JAX and PyTorch load only when they are needed.
DRIVERS: dict[type[Method], str] = {
    methods.CAVI: "drivers.cavi:AscentDriver",
    methods.SVI: "drivers.svi:StochasticDriver",
    methods.EM: "drivers.cavi:AscentDriver",
    methods.Gibbs: "drivers.gibbs:GibbsDriver",
    methods.NumPyroSVI: "backends.with_numpyro:SVIDriver",
    methods.NumPyroNUTS: "backends.with_numpyro:NUTSDriver",
    methods.PyroSVI: "backends.with_pyro:SVIDriver",
    methods.PyroNUTS: "backends.with_pyro:NUTSDriver",
}


def register(model: type[Model], **updates: type[Updates[Any]]) -> None:
    """Give a model of your own its closed-form methods: `register(MyModel, cavi=MyUpdates, gibbs=MyUpdates)`."""
    for method in updates:
        require_choice("A closed-form method", method, [kind.name for kind in DRIVERS if kind.updates == kind.name])
    _REGISTERED[model] = updates


def closed_forms(model: Model) -> ClosedForms:
    if isinstance(model, CompiledModel):  # by name, since the compiler loads JAX
        return dict.fromkeys(
            ("cavi", "svi", "gibbs"), resolve_name("zipfact.inference.compiler.updates:CompiledUpdates")
        )
    # A subclass may declare another program, so it does not inherit its parent's updates.
    return _REGISTERED.get(type(model), ZOO.get(type(model), {}))


def methods_of(model: Model) -> list[str]:
    """The default comes first."""
    forms = closed_forms(model)
    return list(dict.fromkeys([*forms, *(method.name for method in DRIVERS if method.updates in (None, *forms))]))


def as_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    by_name = {kind.name: kind for kind in DRIVERS}
    require_choice("method", method, by_name)
    return by_name[method]()


def driver_of(method: Method) -> type[Driver[Any, Any]]:
    name = next(name for kind, name in DRIVERS.items() if isinstance(method, kind))
    driver: type[Driver[Any, Any]] = resolve_name(f"zipfact.inference.{name}")
    return driver


def adjustment_of(model: Model) -> type[Adjustment] | None:
    return next((adjustment for kind, adjustment in AFTER_FIT.items() if isinstance(model, kind)), None)


def model_named(name: str) -> type[Model]:
    models = {model.name: model for model in (*ZOO, *AFTER_FIT)}
    require_choice("model", name, models)
    return models[name]
