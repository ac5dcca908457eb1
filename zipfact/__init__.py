"""Poisson factorization models for sparse counts, fitted by closed-form kernels and by NumPyro and Pyro."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zipfact.counts.errors import FitWarning, InputError, InputWarning

if TYPE_CHECKING:
    from zipfact import diagnostics, experimental, methods, models, plots, studies
    from zipfact.comparisons.checking.gibbs import check_gibbs
    from zipfact.comparisons.checking.minibatch import check_minibatch
    from zipfact.comparisons.checking.models import check
    from zipfact.comparisons.checking.results import Check
    from zipfact.comparisons.checking.updates import check_updates, derive
    from zipfact.comparisons.comparing import Comparison, compare
    from zipfact.comparisons.evaluation.evaluating import evaluate
    from zipfact.comparisons.evaluation.result import Evaluation
    from zipfact.counts.shards import read_shards
    from zipfact.counts.table import Counts, read
    from zipfact.inference.custom.model import Custom
    from zipfact.inference.factors import Bernoulli, Beta, Categorical, Dirichlet, Gamma, Multinomial, Normal
    from zipfact.inference.fit import Fit
    from zipfact.inference.fitting import fit
    from zipfact.inference.folding import fold_in
    from zipfact.inference.keeping import Interrupted
    from zipfact.inference.new_items import add_items
    from zipfact.inference.saving import load
    from zipfact.models.base import Model
    from zipfact.models.simulation import simulate, simulate_cities
    from zipfact.serving.explaining import explain
    from zipfact.serving.hierarchy import TagHierarchy, tag_hierarchy
    from zipfact.serving.predicting import predict
    from zipfact.serving.questionnaire import Question, Questionnaire
    from zipfact.serving.recommending import recommend
    from zipfact.serving.regression import coefficients
    from zipfact.serving.similarity import similar_items, similar_users
    from zipfact.serving.tastes import describe_factors
    from zipfact.serving.user_types import describe_types

__version__ = "0.1.0"
__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Check",
    "Comparison",
    "Counts",
    "Custom",
    "Dirichlet",
    "Evaluation",
    "Fit",
    "FitWarning",
    "Gamma",
    "InputError",
    "InputWarning",
    "Interrupted",
    "Model",
    "Multinomial",
    "Normal",
    "Question",
    "Questionnaire",
    "TagHierarchy",
    "add_items",
    "check",
    "check_gibbs",
    "check_minibatch",
    "check_updates",
    "coefficients",
    "compare",
    "derive",
    "describe_factors",
    "describe_types",
    "diagnostics",
    "evaluate",
    "experimental",
    "explain",
    "fit",
    "fold_in",
    "load",
    "methods",
    "models",
    "plots",
    "predict",
    "read",
    "read_shards",
    "recommend",
    "similar_items",
    "similar_users",
    "simulate",
    "simulate_cities",
    "studies",
    "tag_hierarchy",
]

# Loaded on first use, so that `zipfact --help` does not wait for pandas and numba.
_NAMES_IN = {
    "comparisons.checking.gibbs": ["check_gibbs"],
    "comparisons.checking.minibatch": ["check_minibatch"],
    "comparisons.checking.models": ["check"],
    "comparisons.checking.results": ["Check"],
    "comparisons.checking.updates": ["check_updates", "derive"],
    "comparisons.comparing": ["Comparison", "compare"],
    "comparisons.evaluation.evaluating": ["evaluate"],
    "comparisons.evaluation.result": ["Evaluation"],
    "counts.shards": ["read_shards"],
    "counts.table": ["Counts", "read"],
    "inference.custom.model": ["Custom"],
    "inference.factors": ["Bernoulli", "Beta", "Categorical", "Dirichlet", "Gamma", "Multinomial", "Normal"],
    "inference.fit": ["Fit"],
    "inference.fitting": ["fit"],
    "inference.folding": ["fold_in"],
    "inference.keeping": ["Interrupted"],
    "inference.new_items": ["add_items"],
    "inference.saving": ["load"],
    "models.base": ["Model"],
    "models.simulation": ["simulate", "simulate_cities"],
    "serving.explaining": ["explain"],
    "serving.hierarchy": ["TagHierarchy", "tag_hierarchy"],
    "serving.predicting": ["predict"],
    "serving.questionnaire": ["Question", "Questionnaire"],
    "serving.recommending": ["recommend"],
    "serving.regression": ["coefficients"],
    "serving.similarity": ["similar_items", "similar_users"],
    "serving.tastes": ["describe_factors"],
    "serving.user_types": ["describe_types"],
}
_HOMES = {name: home for home, names in _NAMES_IN.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"zipfact.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"zipfact.{name}")
    raise AttributeError(f"module 'zipfact' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
