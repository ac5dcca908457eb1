"""The measures of a ranking, on bare arrays."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from zipfact.counts.table import Positions
from zipfact.models.core.cells import Floats


class Lists(NamedTuple):
    """The n best columns of each row, best first. Where a row has fewer to offer, the last scores are −∞."""

    columns: Positions  # (n_rows, n)
    scores: Floats  # (n_rows, n)
    ties: Positions  # how many columns of the whole row have the list's last score, (n_rows,)


def top_lists(scores: Floats, n: int) -> Lists:
    """A tie for the last places goes to the earlier columns. −∞ marks what may not be offered."""
    n = min(n, scores.shape[1])
    cutoff = np.partition(scores, -n, axis=1)[:, -n]
    rows, columns = np.nonzero(scores >= cutoff[:, None])
    found = scores[rows, columns]
    best = np.lexsort((-found, rows))[np.searchsorted(rows, np.arange(len(scores)))[:, None] + np.arange(n)]
    return Lists(columns[best], found[best], np.bincount(rows[found == cutoff[rows]], minlength=len(scores)))


def accuracy(lists: Lists, rows: Positions, scores: Floats, n: int) -> dict[str, Floats]:
    """NDCG, recall and precision at `n` of each row, given the row and the score of each relevant item.

    Each is the mean over all orders of tied items, so a tie is worth exactly what chance would give.
    """
    n_rows, length = lists.scores.shape
    listed = lists.scores[rows]
    above = (listed > scores[:, None]).sum(axis=1)
    tied = np.where(scores > listed[:, -1], (listed == scores[:, None]).sum(axis=1), lists.ties[rows])
    end = np.minimum(above + tied, length)
    discounts = np.append(0, np.cumsum(1 / np.log2(np.arange(2, length + 2))))
    gains = np.bincount(rows, (discounts[end] - discounts[above]) / tied, n_rows)
    hits = np.bincount(rows, (end - above) / tied, n_rows)
    relevant = np.bincount(rows, minlength=n_rows)
    return {"ndcg": gains / discounts[np.minimum(relevant, length)], "recall": hits / relevant, "precision": hits / n}


def overlap(listed: Positions, n_lists: int) -> float:
    """The share of a list's items that another user's list has too, from the items of all the lists together."""
    times = np.bincount(listed).astype(float)
    return float(times @ (times - 1) / (len(listed) * (n_lists - 1)))


def rank_correlations(groups: Positions, first: Floats, second: Floats, n_groups: int) -> tuple[Floats, Floats]:
    """Kendall's τ-b and Spearman's ρ within each group, both of shape (n_groups,).

    They are NaN where `first` has no two distinct values, and 0 where only `second` has none.
    """
    order = np.argsort(groups, kind="stable")
    groups, values = groups[order], np.column_stack([first[order], second[order]])
    ranks = pd.DataFrame(values).groupby(groups).rank().to_numpy() - (np.bincount(groups)[groups, None] + 1) / 2

    def products(members: Positions, both: Floats) -> Floats:
        x, y = both.T
        return np.array([np.bincount(members, product, n_groups) for product in (x * y, x * x, y * y)], dtype=float)

    # Each entry meets the one `step` places on, for as long as that is in the same group.
    agreement, at, step = np.zeros((3, n_groups)), np.arange(len(groups)), 1
    ends = np.searchsorted(groups, groups, side="right")
    while len(at := at[at + step < ends[at]]):
        agreement += products(groups[at], np.sign(ranks[at] - ranks[at + step]))
        step += 1
    return _cosine(agreement), _cosine(products(groups, ranks))


def _cosine(products: Floats) -> Floats:
    cross, first, second = products
    return np.where(first > 0, cross / np.sqrt(np.where(first * second > 0, first * second, 1)), np.nan)
