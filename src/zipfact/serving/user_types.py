"""What the types of an NNM fit like: items, tags, and a description of each type."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from zipfact.counts.table import Positions
from zipfact.counts.tags import item_tags
from zipfact.errors import InputError, require_whole
from zipfact.inference.fit import Fit
from zipfact.models.core.cells import Floats
from zipfact.models.nnm import NNM

# An item or a tag describes a type in proportion to ratings / (ratings + this), so that a few ratings cannot lead.
_HALF_WEIGHT_RATINGS = 100
_MIN_CHANCE = 0.01


class Types(NamedTuple):
    """The means of an NNM fit. For Markov chains, which number the types differently, the first chain's."""

    model: NNM
    mixtures: Floats  # (n_users, n_types)
    tables: Floats  # (n_items, n_types, n_answers)
    ratings: Positions  # how many each item has

    @classmethod
    def of(cls, fit: Fit) -> "Types":
        if not isinstance(fit, Fit) or not isinstance(fit.model, NNM):
            raise InputError(f"This needs a fit of the model nnm, not {fit!r}. Fit ratings with --model nnm.")
        frames, shapes = fit.to_frames(), fit.model.site_shapes(fit.counts)
        mixtures, tables = (frames[site].to_numpy(float).reshape(shape) for site, shape in shapes.items())
        return cls(fit.model, mixtures, tables, np.bincount(fit.counts.matrix.indices, minlength=len(tables)))

    @property
    def likes(self) -> Floats:
        """The chance that each type likes each item, shape (n_items, n_types)."""
        return self.model.like_chances(self.tables)


class Tags(NamedTuple):
    """The tags of the items that have ratings. Of the others, a fit knows nothing."""

    names: pd.Index
    vectors: Floats  # E_g, the chance that each type likes a random item with the tag, shape (n_tags, n_types)
    items: Positions
    ratings: Positions

    @classmethod
    def of(cls, fit: Fit, types: Types) -> "Tags":
        rated = types.ratings > 0
        tagged, names = item_tags(fit.counts.item_attributes[rated])
        items = np.bincount(tagged.indices, minlength=len(names))
        return cls(names, tagged.T @ types.likes[rated] / items[:, None], items, tagged.T @ types.ratings[rated])


def describe_types(fit: Fit, *, n: int = 3) -> pd.DataFrame:
    """A row for each type of an NNM fit, with the columns share, mean_answer, tags and items.

    share is the type's part of the average user, and mean_answer what it would give the rated items, weighted by their
    ratings. tags and items are lists of up to `n`, items by title if they have one: those that the type likes most
    beyond what the other types and its own generosity lead one to expect.
    """
    require_whole("n", n)
    types = Types.of(fit)
    tags, share = Tags.of(fit, types), types.mixtures.mean(axis=0)
    weights = types.ratings + np.finfo(float).eps
    mean_answer = np.average(types.tables @ types.model.scale, axis=0, weights=weights)
    columns = {
        "share": share,
        "mean_answer": mean_answer,
        "tags": _favoured(tags.names, tags.vectors, tags.ratings, share, n),
        "items": _favoured(item_names(fit), types.likes, types.ratings, share, n),
    }
    return pd.DataFrame(columns).rename_axis("type")


def item_names(fit: Fit) -> pd.Index:
    """Each item's title, or its id where it has none."""
    ids, attributes = fit.counts.items, fit.counts.item_attributes
    return ids.where(attributes["title"].isna(), attributes["title"].to_numpy()) if "title" in attributes else ids


def _favoured(names: pd.Index, likes: Floats, ratings: Positions, share: Floats, n: int) -> list[list[object]]:
    """For each type, the names whose log-odds of a like most exceed the sum of the name's effect and the type's."""
    if not ratings.any():
        return [[] for _ in share]
    trust = ratings / (ratings + _HALF_WEIGHT_RATINGS)
    odds = logit(np.clip(likes, _MIN_CHANCE, 1 - _MIN_CHANCE))
    lift = odds - (odds @ share)[:, None]
    merit = (trust[:, None] * (lift - np.average(lift, axis=0, weights=trust))).round(9)
    best = np.argsort(-merit, axis=0, kind="stable")[:n]
    return [names[top[own[top] > 0]].tolist() for top, own in zip(best.T, merit.T, strict=True)]
