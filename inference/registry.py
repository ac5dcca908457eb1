"""The tables of models and of methods. No other generic file names a model.

Code goes by name, and is imported when it is first used. So opening a fit loads neither Numba nor JAX.
"""

from collections.abc import Callable, Iterator, Mapping
from pkgutil import resolve_name
from typing import Any, TypeVar

from zipfact.errors import require_choice
from zipfact.inference import methods
from zipfact.inference.methods import Method
from zipfact.inference.posterior.kinds import Adjustment, Binding, Fitted
from zipfact.inference.protocol import Condenser, Updates
from zipfact.models import AMPZIPF, BPF, GRZIPF, HPF, NBF, NMF, NNM, ZIP, ZIPF, Hurdle, Regional, Stack, ZIPRegression
from zipfact.models.core.base import Model

T = TypeVar("T")
ClosedForms = dict[str, type[Updates[Any]]]
_Forms = Mapping[str, type[Updates[Any]]]


class Named(Mapping[str, T]):
    """Values that are given as "module:name" within zipfact."""

    def __init__(self, **names: str) -> None:
        self._names = names

    def __getitem__(self, key: str) -> T:
        value: T = resolve_name(f"zipfact.{self._names[key]}")
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _updates(**names: str) -> _Forms:
    return Named(**{method: f"inference.updates.{name}" for method, name in names.items()})


def _every(name: str) -> dict[str, str]:
    return dict.fromkeys(("cavi", "svi", "gibbs"), name)


# A model's first method is its default.
ZOO: dict[type[Model], _Forms] = {
    ZIP: _updates(cavi="zip:ZIPUpdates", em="zip:ZIPMaximumLikelihood", gibbs="zip:ZIPUpdates"),
    BPF: _updates(**_every("bpf:BPFUpdates")),
    HPF: _updates(**_every("hpf:HPFUpdates")),
    NBF: _updates(**_every("nbf:NBFUpdates")),
    Hurdle: _updates(**_every("hurdle:HurdleUpdates")),
    GRZIPF: _updates(**_every("gr_zipf:GRZIPFUpdates")),
    ZIPF: _updates(**_every("zipf:ZIPFUpdates")),
    AMPZIPF: _updates(**_every("amp_zipf:AMPZIPFUpdates")),
    Regional: _updates(**_every("regional.updates:RegionalUpdates")),
    NMF: _updates(em="nmf:NMFUpdates"),
    NNM: _updates(em="nnm:NNMLeastSquares", **_every("nnm:NNMUpdates")),
    ZIPRegression: _updates(em="zip_regression:ZIPRegressionUpdates"),
}
# Those whose cavi is written for the JAX kernels too.
ON_GPU: tuple[type[Model], ...] = (BPF, HPF, GRZIPF, Regional, AMPZIPF)
# Those whose cavi a Dask cluster can run, with the users sharded. So it can a program's.
ON_CLUSTER: tuple[type[Model], ...] = (BPF, HPF, GRZIPF, Regional)
# Those to suggest for overdispersed counts: the first for a sparse table, and the last for a dense one.
OVERDISPERSED: tuple[type[Model], ...] = (Hurdle, NBF)
_ENSEMBLES: tuple[type[Model], ...] = (Stack,)
_REGISTERED: dict[type[Model], ClosedForms] = {}

# What some models do in their own way. These tables go by the name of the model's class, and `row_of` reads them.
# How an ensemble fits and weighs its members.
FITTERS = Named[Callable[..., Fitted]](Stack="inference.stack.fitting:fit_stack")
# What is learnt after the last sweep, by whatever method.
AFTER_FIT = Named[type[Adjustment]](
    Regional="inference.updates.regional.affinity:Affinity", Stack="inference.stack.blend:Blend"
)
# For files that would otherwise grow faster than their data.
CONDENSERS = Named[type[Condenser]](
    Regional="inference.updates.regional.condensing:RegionalCondenser",
    Stack="inference.stack.condensing:StackCondenser",
)
# Fold-in without `TwoSided` updates, and fold-in that is quicker than theirs.
FOLD_IN = Named[Any](CompiledModel="inference.cold_start.of_programs:given_the_program")
QUICK_FOLD_IN = Named[Any](**dict.fromkeys(("BPF", "HPF"), "inference.cold_start.poisson_users:PoissonUsers"))
# Subclasses of `serving.scores.Scores`.
SCORES = Named[Any](Stack="serving.stacked:StackScores")
_BINDINGS = Named[Binding](Custom="inference.custom.binding", ProgramModel="inference.custom.binding")
_OF_PROGRAMS: dict[str, _Forms] = {
    "CompiledModel": Named(**_every("inference.compiler.updates:CompiledUpdates")),
    "ProgramModel": Named(cavi="inference.custom.given:GivenUpdates"),
}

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


def row_of(table: Mapping[str, T], model: object, *, inherited: bool = True) -> T | None:
    """That of the model's class or, if it may be `inherited`, of its nearest base that has one."""
    kinds = (model if isinstance(model, type) else type(model)).__mro__[: None if inherited else 1]
    names = (kind.__name__ for kind in kinds if kind.__module__.startswith("zipfact."))  # a user's may be named alike
    return next((table[name] for name in names if name in table), None)


def binding_of(model: object, saved_as: object = None) -> Binding | None:
    """For a program, or for a file that was saved under a program's name."""
    return _BINDINGS["Custom"] if saved_as == "custom" else row_of(_BINDINGS, model)


def condenser_of(model: Model) -> type[Condenser] | None:
    return row_of(CONDENSERS, model, inherited=False)


def register(model: type[Model], **updates: type[Updates[Any]]) -> None:
    """Give a model of your own its closed-form methods: `register(MyModel, cavi=MyUpdates, gibbs=MyUpdates)`."""
    for method in updates:
        require_choice("A closed-form method", method, [kind.name for kind in DRIVERS if kind.updates == kind.name])
    _REGISTERED[model] = updates


def closed_forms(model: Model) -> ClosedForms:
    # A subclass may declare another program, so it does not inherit its parent's updates.
    return dict(row_of(_OF_PROGRAMS, model) or _REGISTERED.get(type(model), ZOO.get(type(model), {})))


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


def driver_of(method: Method) -> Any:
    """A subclass of `Driver`."""
    name = next(name for kind, name in DRIVERS.items() if isinstance(method, kind))
    return resolve_name(f"zipfact.inference.{name}")


def models_by_name() -> dict[str, type[Model]]:
    return {model.name: model for model in (*ZOO, *_ENSEMBLES)}


def model_named(name: str) -> type[Model]:
    require_choice("model", name, models := models_by_name())
    return models[name]
