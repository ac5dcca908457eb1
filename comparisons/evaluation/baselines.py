"""What a model has to beat. Each baseline sees only which pairs are stored, and none of their values."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from zipfact.comparisons.evaluation.lists import Recommender
from zipfact.comparisons.evaluation.tasks import Task
from zipfact.counts.table import Counts, Positions
from zipfact.errors import InputError
from zipfact.inference.stack.links import ridge_inverse
from zipfact.models.core.cells import Floats

MAX_EASE_ROWS = 20_000  # its dense inverse then takes 1.6 GB
_BLOCK = 1_000
_TIE_BREAK = 0.01


def popularity(task: Task) -> Recommender:
    """An item's share of its region's pairs, times the share of the user's pairs that lie there."""
    return _by_region(task, np.bincount(task.train.matrix.indices, minlength=task.train.shape[1]))


def visitor_popularity(task: Task) -> Recommender:
    """The same, counting users whose home is in another region. Everyone's pairs break the many ties."""
    pairs, places = task.train.matrix.tocoo(), task.places
    visiting = places.home[pairs.row] != places.region[pairs.col]
    return _by_region(task, np.bincount(pairs.col, visiting + _TIE_BREAK, task.train.shape[1]))


def _by_region(task: Task, pairs_of_item: Any) -> Recommender:
    region, visits = task.places.region, task.places.visits
    # Half a pair more for each item, and one spread over the regions for each user, leave nothing impossible.
    weight = pairs_of_item + 0.5
    within = (weight / np.bincount(region, weight)[region]).astype(np.float32)
    spread = np.bincount(region, weight) / weight.sum()

    def scores(items: Positions, users: Positions) -> Floats:
        there: Floats = (visits[users].toarray() + spread).astype(np.float32).take(region[items], axis=1)
        there *= within[items]
        return there

    return _recommender(scores, gives_rates=True)


def ease(task: Task, *, penalty: float) -> Recommender:
    """Steck's EASE: the scores are X B, with B = I − P / diag(P) and P = (XᵀX + penalty I)⁻¹.

    An unseen item's score is then −(X P)_ui / P_ii. With fewer users than items, X P = (X Xᵀ + penalty I)⁻¹ X.
    """
    stored = _indicator(task.train)
    if stored.shape[1] <= stored.shape[0]:
        precision = ridge_inverse(stored.T.tocsr(), penalty)
        diagonal = precision.diagonal()
        return _recommender(lambda items, users: -((stored[users] @ precision) / diagonal)[:, items])
    inverse, by_item = ridge_inverse(stored, penalty), stored.T.tocsr()
    blocks = (by_item[first : first + _BLOCK] for first in range(0, stored.shape[1], _BLOCK))
    diagonal = (1 - np.concatenate([block.multiply(block @ inverse).sum(axis=1) for block in blocks])) / penalty
    return _recommender(lambda items, users: -(by_item[items] @ inverse[users].T).T / diagonal[items])


def als(task: Task, *, factors: int, penalty: float, confidence: float) -> Recommender:
    """Alternating least squares for implicit feedback (Hu, Koren and Volinsky), by the library implicit."""
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors, penalty, confidence, random_state=task.seed)
        model.fit(sparse.csr_matrix(_indicator(task.train)), show_progress=False)
    return _recommender(lambda items, users: model.user_factors[users] @ model.item_factors[items].T)


class Peer(NamedTuple):
    """A baseline that runs when asked for, with the settings that it is tuned over."""

    train: Callable[..., Recommender]
    grid: Sequence[Mapping[str, Any]]


PEERS = {
    "ease": Peer(ease, [{"penalty": penalty} for penalty in (30, 100, 300, 1000)]),
    "als": Peer(
        als,
        [
            {"factors": factors, "penalty": penalty, "confidence": confidence}
            for factors, penalty, confidence in ((16, 30, 10), (64, 30, 10), (128, 100, 20), (256, 60, 20))
        ],
    ),
}


def require_peer(name: str, counts: Counts) -> None:
    if name == "als" and find_spec("implicit") is None:
        raise InputError("als comes from the library implicit. Install it with: pip install implicit")
    if name == "ease" and min(counts.shape) > MAX_EASE_ROWS:
        raise InputError(
            f"ease needs at most {MAX_EASE_ROWS:,} users, or at most that many items. Drop rare ones with "
            "--min-user-pairs and --min-item-pairs, or leave it out."
        )


def _recommender(scores: Callable[[Positions, Positions], Floats], gives_rates: bool = False) -> Recommender:
    return Recommender(lambda items: partial(scores, items), gives_rates)


def _indicator(counts: Counts) -> sparse.csr_array:
    matrix = counts.matrix
    indices, starts = (part.astype(np.int32) for part in (matrix.indices, matrix.indptr))
    return sparse.csr_array((np.ones(matrix.nnz, np.float32), indices, starts), shape=matrix.shape)
