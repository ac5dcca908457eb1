"""Ranking quality after 0 to 5 questions, for users whom the fit has not seen and who answer from their own ratings.

python benchmarks/questionnaire.py RATINGS ITEMS
"""

import argparse

import numpy as np
import pandas as pd

import zipfact as zf
from zipfact.comparisons.evaluation.metrics import rank_correlations
from zipfact.counts.splits import from_each_user, split_at
from zipfact.counts.table import subtable
from zipfact.counts.tags import item_tags
from zipfact.serving.user_types import Types

QUESTIONS, LENGTH = 5, 10
SCORED_SHARE = 0.3  # of a user's ratings; the rest give the answers
DISCOUNTS = 1 / np.log2(np.arange(LENGTH) + 2)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("ratings")
parser.add_argument("items")
parser.add_argument("--users", type=int, default=1000, help="how many to hold out")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

counts, rng = zf.read(arguments.ratings, items=arguments.items, kind="ratings"), np.random.default_rng(arguments.seed)
new = rng.permutation(counts.shape[0]) < arguments.users
old, newcomers = (subtable(counts, np.flatnonzero(part), np.arange(counts.shape[1])) for part in (~new, new))
known, scored = split_at(newcomers, from_each_user(newcomers, SCORED_SHARE, rng))
fit = zf.fit(zf.models.NNM().for_counts(counts), old, seed=arguments.seed)
likes, least_like = Types.of(fit).likes, fit.model.scale[fit.model.liked > 0][0]
tagged, tags = item_tags(counts.item_attributes)


def reply(question, own):
    """An item's rating, if the user gave one. Of tags, the one whose items the user likes most often, if half."""
    if question.kind == "rating":
        return dict(zip(own.indices, own.data, strict=True)).get(counts.items.get_loc(question.about))
    offered = question.options if question.kind == "choice" else [question.about]
    has = tagged[own.indices].toarray()[:, tags.get_indexer(offered)]
    share = ((own.data >= least_like) @ has + 1) / (has.sum(axis=0) + 2)
    share[has.sum(axis=0) == 0] = 0
    if question.kind == "yes-no":
        return bool(share[0] >= 0.5)
    return offered[share.argmax()] if share.max() >= 0.5 else None


def quality(listed, scores, held):
    """NDCG of a list, the held-out likes being relevant; and Kendall's τ between scores and the held-out ratings."""
    liked = held.indices[held.data >= least_like]
    ndcg = np.isin(listed, liked) @ DISCOUNTS[: len(listed)] / DISCOUNTS[: len(liked)].sum() if len(liked) else np.nan
    return ndcg, rank_correlations(np.zeros(held.nnz, int), held.data, scores[held.indices], 1)[0][0]


n_ratings = np.bincount(old.matrix.indices, minlength=counts.shape[1])
n_likes = np.bincount(old.matrix.indices, old.matrix.data >= least_like, counts.shape[1])
baselines = {"most rated": n_ratings, "most liked": n_likes, "share of likes": (n_likes + 1) / (n_ratings + 2)}
blank = {by: zf.Questionnaire(fit, by=by, questions=QUESTIONS) for by in ("hierarchy", "information")}
rows = []
for user in range(newcomers.shape[0]):
    own, held = known.matrix[[user]], scored.matrix[[user]]
    for name, scores in baselines.items():
        order = np.argsort(-scores, kind="stable")
        rows.append((user, name, 0, 0, *quality(order[~np.isin(order, own.indices)][:LENGTH], scores, held)))
    for by, questionnaire in ((by, one.fresh()) for by, one in blank.items()):
        for asked in range(QUESTIONS + 1):
            listed = counts.items.get_indexer(
                questionnaire.recommend(n=LENGTH, block=counts.items[own.indices])["item"]
            )
            answered = sum(answer is not None for _, answer in questionnaire.answers)
            rows.append((user, by, asked, answered, *quality(listed, likes @ questionnaire.mixture.to_numpy(), held)))
            if questionnaire.question is not None:
                questionnaire.answer(reply(questionnaire.question, own))

table = pd.DataFrame(rows, columns=["user", "by", "questions", "answered", "ndcg", "tau"]).set_index("user")
gains = table[["ndcg", "tau"]] - table[table["by"] == "most liked"][["ndcg", "tau"]].loc[table.index].to_numpy()
table[["ndcg_gain", "tau_gain"]] = gains.to_numpy()
groups = table.groupby(["by", "questions"], sort=False)
print(groups.mean().join(groups[["ndcg_gain", "tau_gain"]].sem().add_suffix("_se")).round(4).to_string())
