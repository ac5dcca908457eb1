"""NNM. A rating is one event in a factorization of users × outcomes, where an outcome is an item with one of the
answers, so BPF's kernels serve.
"""

from dataclasses import replace
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from zipfact.counts.table import Counts
from zipfact.inference.kernels.pairs import Pairs, Shard
from zipfact.inference.kernels.reference import Count, Kernels
from zipfact.inference.kernels.simplices import Quadratics, descend
from zipfact.inference.posterior.families import Dirichlet, Point
from zipfact.inference.protocol import Blocks, Side, State, Statistics, Step, TwoSided
from zipfact.models.core.namespace import Array
from zipfact.models.nnm import NNM, by_outcome, centred

# exp E[log p] underflows in float32 for concentrations much below this.
_MIN_FLOAT32_CONCENTRATION = 0.05
# With less curvature than this, no answer bears on a mixture or on a type's answers to an item.
_FLAT = 1e-9


class _OverOutcomes(TwoSided[NNM]):
    """What the Bayesian and the least-squares form share. The value of a pair is its answer's place on the scale."""

    def __init__(self, model: NNM, kernels: Kernels) -> None:
        super().__init__(model, kernels)
        self._laid_out: WeakKeyDictionary[Pairs, Pairs] = WeakKeyDictionary()

    def shards(self, counts: Counts, n_shards: int = 1) -> list[Shard]:
        places = counts.matrix.copy()
        places.data = self.model.places(places.data).astype(float)
        return super().shards(replace(counts, matrix=places), n_shards)

    def totals(self, side: Side, own: Blocks) -> Statistics:
        return {}

    def outcomes(self, side: Side, pairs: Pairs) -> Pairs:
        """The same pairs with outcomes in place of items: as the columns of a user, or as the rows."""
        if pairs not in self._laid_out:
            n_answers, places = len(self.model.scale), pairs.values.astype(np.uint32)
            if side == "user":
                columns = pairs.columns * np.uint32(n_answers) + places
                self._laid_out[pairs] = Pairs(pairs.starts, columns, pairs.values, pairs.n_columns * n_answers)
            else:
                rows = pairs.rows * n_answers + places
                order = np.argsort(rows, kind="stable")
                starts = np.bincount(rows + 1, minlength=pairs.n_rows * n_answers + 1).cumsum().astype(np.uint64)
                self._laid_out[pairs] = Pairs(starts, pairs.columns[order], pairs.values[order], pairs.n_columns)
        return self._laid_out[pairs]

    def as_tables(self, per_outcome: Array) -> Array:
        """Undo `by_outcome`."""
        return np.ascontiguousarray(per_outcome.reshape(-1, len(self.model.scale), self.model.factors).swapaxes(1, 2))

    def shapes(self, counts: Counts) -> list[tuple[int, ...]]:
        return list(self.model.site_shapes(counts).values())


class NNMUpdates(_OverOutcomes):
    """p_u ← Dirichlet(α + Σ_i φ_ui) and E_id ← Dirichlet(γ + Σ_{u answering z} φ_uid), with φ_ui ∝ G[p_u] ∘ G[E_iz]."""

    @classmethod
    def precision(cls, model: NNM) -> DTypeLike:
        least = min(model.user_concentration, model.item_concentration)
        return np.float32 if least >= _MIN_FLOAT32_CONCENTRATION else np.float64

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        users, items = ({"taste": Dirichlet(1 + rng.random(shape))} for shape in self.shapes(counts))
        return State(users, items, {})

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        pairs, mine, theirs = self.outcomes(side, pairs), own["taste"].geometric_mean, other["taste"].geometric_mean
        if side == "user":
            return {"allocated": self.kernels.allocate(pairs, mine, by_outcome(theirs), Count.ONE)}
        return {"allocated": self.as_tables(self.kernels.allocate(pairs, by_outcome(mine), theirs, Count.ONE))}

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        (concentration,) = self.prior(side, "concentration")
        return {"taste": step("taste", Dirichlet(concentration + np.asarray(statistics["allocated"], dtype=float)))}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        tastes = users["taste"].geometric_mean, by_outcome(items["taste"].geometric_mean)
        return self.kernels.sum_terms(self.outcomes("user", pairs), *tastes, lambda _, chances: np.log(chances))

    def divergence(self, side: Side, own: Blocks) -> Array:
        return own["taste"].divergence_from_dirichlet(*self.prior(side, "concentration"))


class NNMLeastSquares(_OverOutcomes):
    """Minimise ½ Σ ‖E_iᵀp_u − Y_ui‖² over the simplices, Y_ui being the answer as a one-hot vector, plus shrinkage.

    The norm has the model's loss as its metric W. Given the other side, each row's part is a small quadratic.
    """

    objective_name: ClassVar[str] = "negative_loss"
    tolerance: ClassVar[float] = 3e-5

    @classmethod
    def precision(cls, model: NNM) -> DTypeLike:
        return np.float64

    def start(self, counts: Counts, rng: np.random.Generator) -> State:
        users, items = ({"taste": Point(Dirichlet(np.ones(shape)).draw(rng))} for shape in self.shapes(counts))
        return State(users, items, {})

    def gather(
        self, side: Side, pairs: Pairs, own: Blocks, other: Blocks, totals: Statistics, shared: Blocks
    ) -> Statistics:
        kernels, theirs, outcomes = self.kernels, other["taste"].mean, self.outcomes(side, pairs)
        if side == "user":
            weighted = theirs @ self.model.metric
            pull, grams = kernels.sum_over(outcomes, by_outcome(weighted))[..., None], weighted @ theirs.swapaxes(1, 2)
        else:
            pull, grams = self.as_tables(kernels.sum_over(outcomes, theirs)), theirs[:, :, None] * theirs[:, None, :]
        # Q is symmetric, so only one triangle is summed.
        rows, columns = np.triu_indices(self.model.factors)
        gram = np.empty((pairs.n_rows, *grams.shape[1:]))
        gram[:, rows, columns] = gram[:, columns, rows] = kernels.sum_over(pairs, grams[:, rows, columns])
        return {"gram": gram, "pull": pull}  # Q, H

    def update(self, side: Side, statistics: Statistics, own: Blocks, shared: Blocks, step: Step) -> Blocks:
        rows, metric = self._as_matrices(side, own)
        penalty, anchor = self.model.penalty(side), self._anchor(side, rows)
        gram, pull = statistics["gram"] + penalty, statistics["pull"] + penalty @ anchor
        if side == "user":
            # A mixture moves only in directions that sum to 0, where Q is far smaller than along (1, ..., 1).
            curvature = np.linalg.norm(centred(gram), axis=(1, 2))[:, None].repeat(len(penalty), axis=1)
        else:
            curvature = np.abs(gram).sum(axis=2) * np.linalg.eigvalsh(metric)[-1]
        # Without shrinkage, what no answer bears on would keep its random start.
        rows = np.where(curvature[..., None] < _FLAT, anchor, rows)
        shape = own["taste"].mean.shape
        new = descend(self.kernels, rows, Quadratics(gram, pull, metric, np.maximum(curvature, _FLAT)), shape[-1])
        return {"taste": step("taste", Point(new.reshape(shape)))}

    def log_likelihood(self, pairs: Pairs, users: Blocks, items: Blocks, shared: Blocks) -> Array:
        statistics, mixtures = self.gather("user", pairs, users, items, {}, shared), users["taste"].mean[..., None]
        constant = np.diag(self.model.metric)[pairs.values.astype(int)].sum()
        return np.sum(mixtures * (statistics["pull"] - statistics["gram"] @ mixtures / 2)) - constant / 2

    def divergence(self, side: Side, own: Blocks) -> Array:
        rows, metric = self._as_matrices(side, own)
        departure = rows - self._anchor(side, rows)
        return np.sum((self.model.penalty(side) @ departure) * (departure @ metric)) / 2

    def _as_matrices(self, side: Side, own: Blocks) -> tuple[Array, Array]:
        """Each row as a matrix of shape (n_types, width), and the metric of its last axis."""
        rows = np.asarray(own["taste"].mean, dtype=float)
        return (rows[..., None], np.ones((1, 1))) if side == "user" else (rows, self.model.metric)

    def _anchor(self, side: Side, rows: Array) -> Array:
        """The even mixture, or each type's answers averaged over the items, which is where the penalty is least."""
        return np.full(rows.shape[1:], 1 / self.model.factors) if side == "user" else rows.mean(axis=0)
