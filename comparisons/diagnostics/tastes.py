"""What each factor of a fit stands for, in the user's own items, tags and regions."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from zipfact.comparisons.diagnostics.matching import match_factors
from zipfact.comparisons.diagnostics.subjects import require_table_fit
from zipfact.counts.errors import InputError, require_whole
from zipfact.counts.tags import item_tags
from zipfact.inference.fit import Fit
from zipfact.inference.posterior import Draws
from zipfact.models.base import FactorModel
from zipfact.models.nnm import NNM

MOST_SHOWN = 12
_DESCRIBING_ITEMS = 30
_MOSTLY, _NOTABLE_EXCESS = 0.8, 0.15  # shares of the leading items


class Taste(NamedTuple):
    factor: int
    share: float  # of the sum of θ·β over the table; for NNM, of the users
    items: pd.Series  # the highest loadings, as a share of the very highest, by title or id
    tags: list[str]  # those that the leading items have more often than others do
    region: str | None  # if most of the leading items are in one


def strongest_tastes(fit: Fit, n: int) -> list[Taste]:
    """Up to MOST_SHOWN factors, the strongest first, with `n` items each."""
    require_table_fit(fit)
    require_whole("n", n, most=_DESCRIBING_ITEMS)
    if not isinstance(fit.model, FactorModel):
        raise InputError(f"{fit.model.name} has no factors.")
    if isinstance(fit.posterior, Draws):
        (fit,) = match_factors(fit).fits.values()
    frames = fit.to_frames()
    loadings, weights = frames["item_taste"].to_numpy(float), frames["user_taste"].to_numpy(float).sum(axis=0)
    if isinstance(fit.model, NNM):
        loadings = fit.model.like_chances(loadings.reshape(len(loadings), len(weights), -1))
    else:
        weights = weights * loadings.sum(axis=0)

    attributes = fit.counts.item_attributes.reindex(columns=["title", "region"]).astype(object)
    names = np.where(attributes["title"].isna(), fit.counts.items, attributes["title"])
    tagged, tags = item_tags(fit.counts.item_attributes)
    regions = attributes["region"]

    def described(factor: int) -> Taste:
        leading = np.argsort(-loadings[:, factor], kind="stable")[: max(n, min(_DESCRIBING_ITEMS, len(names) // 4))]
        top = loadings[leading[:n], factor]
        excess = pd.Series(tagged[leading].mean(axis=0) - tagged.mean(axis=0), index=tags)
        there = regions.iloc[leading].value_counts() / len(leading)
        local = [name for name in there.index[there > _MOSTLY] if (regions == name).mean() < _MOSTLY - _NOTABLE_EXCESS]
        return Taste(
            factor,
            float(weights[factor] / (weights.sum() or 1)),
            pd.Series(top / (top[0] or 1), index=[str(name) for name in names[leading[:n]]]),
            list(excess[excess > _NOTABLE_EXCESS].nlargest(3).index),
            str(local[0]) if local else None,
        )

    return [described(int(factor)) for factor in np.argsort(-weights, kind="stable")[:MOST_SHOWN]]
