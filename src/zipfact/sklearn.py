"""Poisson factorization as a scikit-learn transformer. It needs the extra `sklearn`."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference import api
from zipfact.inference.cold_start.new_users import Newcomers
from zipfact.inference.fit import Fit
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.threads import thread_pool
from zipfact.inference.posterior.kinds import Factorised
from zipfact.inference.protocol import State, TwoSided
from zipfact.inference.registry import closed_forms
from zipfact.inference.storage.saving import with_history
from zipfact.models import BPF, HPF
from zipfact.models.core.cells import Floats

try:
    from joblib import effective_n_jobs
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.validation import check_array, check_is_fitted, check_non_negative, check_random_state
    from sklearn.utils.validation import validate_data as validated
except ImportError as error:
    raise ImportError(
        'zipfact.sklearn needs scikit-learn 1.6 or later. Add the sklearn extra with pip install ".[sklearn]" in the '
        "zipfact folder, or with pip install scikit-learn anywhere."
    ) from error

__all__ = ["PoissonFactorization"]


class PoissonFactorization(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """X ~ Poisson(W H) by variational inference, to stand where `NMF` or `LatentDirichletAllocation` stood.

    Args:
        n_components: the number of factors.
        model: an `HPF` or a `BPF` with the priors to use. By default `HPF()`.
        max_iter, tol: the `sweeps` and the `tol` of `zipfact.fit`.
        n_init: fit from this many starts and keep the highest ELBO. One start often merges two components.
        n_jobs: threads, where −1 is one per core. The result is the same for any number.
        random_state: for the starts.

    Attributes:
        components_: H, shape (n_components, n_features). Each row sums to 1.
        n_iter_: the number of sweeps.
        fit_: the `Fit`, without the counts.
    """

    def __init__(
        self,
        n_components: int = 10,
        *,
        model: HPF | BPF | None = None,
        max_iter: int = 500,
        tol: float = 1e-5,
        n_init: int = 3,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.model, self.max_iter, self.tol = n_components, model, max_iter, tol
        self.n_init, self.n_jobs, self.random_state = n_init, n_jobs, random_state

    def fit(self, X: Any, y: object = None) -> Self:
        """Learn the components from a dense or sparse X of shape (n_samples, n_features). Fractions will do."""
        if type(model := HPF() if self.model is None else self.model) not in (HPF, BPF):
            raise InputError(f"model must be a zipfact.models.HPF or BPF with its settings, not {model!r}.")
        X = self._checked(X, reset=True)
        fitted = api.fit(
            replace(model, factors=self.n_components),
            Counts.from_sparse(X, item_ids=getattr(self, "feature_names_in_", None)),
            sweeps=self.max_iter,
            tol=self.tol,
            restarts=self.n_init,
            threads=effective_n_jobs(self.n_jobs),
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            progress=False,
        )
        self.fit_, self.n_iter_ = Fit(**vars(with_history(fitted, "none"))), len(fitted.objective)
        loadings = next(fitted.posterior.for_means())["item_taste"].T.astype(float)
        self._totals = loadings.sum(axis=1)
        self.components_ = loadings / self._totals[:, None]
        return self

    def transform(self, X: Any) -> Floats:
        """W, shape (n_samples, n_components): how much of each row's total each component accounts for."""
        amounts: Floats = next(self._inferred(X).posterior.for_means())["user_taste"] * self._totals
        return amounts

    def inverse_transform(self, X: Any) -> Floats:
        """The expected counts W H, from the result of `transform`."""
        check_is_fitted(self)
        rates: Floats = check_array(X) @ self.components_
        return rates

    def score(self, X: Any, y: object = None) -> float:
        """A lower bound on the log-likelihood of these rows, with W integrated out, so that spare components cost."""
        found = self._inferred(X)
        updates = closed_forms(found.model)["cavi"](found.model, CompiledKernels(float))
        assert isinstance(updates, TwoSided)
        assert isinstance(found.posterior, Factorised)
        state = State.of({site: factor.prepared(updates.kernels) for site, factor in found.posterior.factors.items()})
        return float(updates.user_terms(updates.shards(found.counts)[0], state))

    def _inferred(self, X: Any) -> Fit:
        check_is_fitted(self)
        new = Counts.from_sparse(self._checked(X, reset=False), item_ids=self.fit_.counts.items)
        with thread_pool(effective_n_jobs(self.n_jobs)) as pool:
            return Newcomers(self.fit_).fitted(new, pool=pool)

    def _checked(self, X: Any, reset: bool) -> Any:
        X = validated(self, X, accept_sparse="csr", dtype=[np.float64, np.float32], reset=reset)
        check_non_negative(X, type(self).__name__)
        return X

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        return tags
