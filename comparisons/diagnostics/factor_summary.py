"""The strongest factors of a fit, summed up for a plot or a page."""

from typing import NamedTuple

import pandas as pd

from zipfact.counts.ids import find, printable
from zipfact.errors import require_whole
from zipfact.inference.fit import Fit
from zipfact.serving.latent_factors import describe_factors

_MAX_SHOWN = 12
_LEADING_ITEMS = 30
_NOTABLE_LIFT = 1.2
# A factor is local if a region holds this share of its leading items, and no more than this of all items.
_OF_LEADING, _OF_ALL = 0.8, 0.65


class FactorSummary(NamedTuple):
    factor: int
    share: float
    items: pd.Series  # the highest weights, as a share of the very highest, by title or id
    tags: list[str]  # those that it has more of than other factors do
    region: str | None  # if it is local


def strongest_factors(fit: Fit, n: int) -> list[FactorSummary]:
    """The strongest first, with `n` items each."""
    require_whole("n", n, most=_LEADING_ITEMS)
    table = describe_factors(fit, n=_LEADING_ITEMS)
    regions = fit.counts.item_attributes.reindex(columns=["region"])["region"]

    def described(factor: int, rows: pd.DataFrame) -> FactorSummary:
        items, tags = (rows[rows["kind"] == kind] for kind in ("item", "tag"))
        leading = items["name"].head(max(n, len(regions) // 4))
        there = regions.iloc[find(fit.counts.items, leading)].value_counts() / len(leading)
        local = [str(name) for name in there.index[there > _OF_LEADING] if (regions == name).mean() <= _OF_ALL]
        weights = items["weight"].set_axis(item_names(items, "name")).head(n)
        notable = list(tags["name"][tags["lift"] > _NOTABLE_LIFT].head(3))
        return FactorSummary(
            factor, rows["share"].iloc[0], weights / (weights.max() or 1), notable, next(iter(local), None)
        )

    summaries = [described(*group) for group in table.groupby("factor")]
    return sorted(summaries, key=lambda summary: -summary.share)[:_MAX_SHOWN]


def item_names(rows: pd.DataFrame, ids: str) -> list[str]:
    """Each row's title, or where it has none the id in the column `ids`."""
    titles = rows.reindex(columns=["title"])["title"]
    return [printable(id_ if pd.isna(title) else title) for id_, title in zip(rows[ids], titles, strict=True)]
