"""NNM beside the item median and a tuned matrix factorization, on a random fifth of some ratings.

python benchmarks/ratings.py RATINGS

Every setting that is chosen here is chosen on a fifth of the training part.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

import zipfact as zf
from zipfact.comparisons.evaluation import ratings

TYPES = (4, 8, 12, 16)
RANKS, PENALTIES = (4, 8, 12, 16), (6, 9, 13, 18)
SWEEPS = 12


def factorization(train, scale, *, rank, penalty):
    """mean + user's bias + item's bias + u·v, by alternating ridge regressions on the ratings alone."""
    mean, rng = train.matrix.data.mean(), np.random.default_rng(0)
    sides = [train.matrix, train.matrix.T.tocsr()]
    # The first column of each side holds its biases.
    weights = [0.1 * rng.standard_normal((size, rank + 1)) for size in train.shape]
    ridge = np.diag([penalty / 3] + [penalty] * rank)
    for own in SWEEPS * [0, 1]:
        matrix, other = sides[own], weights[1 - own]
        design = np.column_stack([np.ones(len(other)), other[:, 1:]])
        rest = sparse.csr_array(
            (matrix.data - mean - other[matrix.indices, 0], matrix.indices, matrix.indptr), matrix.shape
        )
        grams = np.array([rows.T @ rows for rows in np.split(design[matrix.indices], matrix.indptr[1:-1])])
        weights[own] = np.linalg.solve(grams + ridge, (rest @ design)[..., None])[..., 0]
    users = np.column_stack([weights[0], np.ones(train.shape[0])])
    items = np.column_stack([np.ones(train.shape[1]), weights[1][:, 1:], mean + weights[1][:, 0]])
    return ratings.Predictor(
        lambda rows, columns: ratings.on_scale(scale, (users[rows] * items[columns]).sum(axis=1)),
        lambda rows: users[rows] @ items.T,
    )


def tuned(learners, train, seed):
    table = ratings.cross_validate(learners, train, folds=1, seed=seed)
    print(table[["mae", "rmse"]].round(4).to_string(), end="\n\n", flush=True)
    best = table["mae"].idxmin()
    return {best: learners[best]}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("ratings")
parser.add_argument("--only", choices=["defaults", "types", "factorization"], help="run one part")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
counts, seed = zf.read(arguments.ratings, kind="ratings"), arguments.seed
train = next(ratings.splits(counts, 1, seed)).train
NNM, learner = zf.models.NNM, partial(ratings.model_learner, counts=counts, seed=seed)
zf.fit(NNM(), train, sweeps=1), zf.fit(NNM(), train, method="cavi", sweeps=1)  # keeps compiling out of the seconds

learners = {}
if arguments.only in (None, "defaults"):
    learners |= {
        "NNM": learner(NNM()),
        "NNM, plain least squares": learner(NNM(loss="squared", user_shrinkage=0, item_shrinkage=0)),
        "NNM by cavi": learner(NNM(), method="cavi"),
        "NNM by gibbs, one chain of 400": learner(NNM(), method=zf.methods.Gibbs(chains=1), sweeps=400),
        **ratings.BASELINES,
    }
if arguments.only in (None, "types"):
    learners |= tuned({f"NNM, {size} types": learner(NNM(factors=size)) for size in TYPES}, train, seed)
if arguments.only in (None, "factorization"):
    grid = {
        f"factorization, rank {rank}, penalty {penalty}": partial(factorization, rank=rank, penalty=penalty)
        for rank in RANKS
        for penalty in PENALTIES
    }
    learners |= tuned(grid, train, seed)
pd.set_option("display.width", 200)
print(ratings.cross_validate(learners, counts, folds=1, seed=seed).round(4).to_string())
