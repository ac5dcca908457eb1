"""A table's places, homes and tags as the regional model reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.table import Counts, Positions
from zipfact.counts.tags import item_tags
from zipfact.models.regional.regions import item_regions, user_homes

ROLES = pd.Index(["local", "visitor"], dtype=object)


class Level(NamedTuple):
    """One division of the items: regions, districts within those, or neighbourhoods. Siblings are consecutive."""

    axis: str
    names: pd.Index  # such as "Leeds / Headingley"
    of_item: Positions
    parent: Positions  # of each area, in the level above

    @property
    def block(self) -> str:
        """The users' exposure to these areas is the site user_<block>."""
        return "exposure" if self.axis == "region" else self.axis

    def divided(self, axis: str, labels: pd.Series) -> "Level":
        """The next level down. An area's items that have no label share one."""
        local, names = pd.factorize(labels.fillna(""), sort=True)
        distinct, of_item = np.unique(self.of_item * len(names) + local, return_inverse=True)
        parent, own = np.divmod(distinct, len(names))
        return Level(
            axis, pd.Index(self.names[parent] + " / " + names[own].astype(object), dtype=object), of_item, parent
        )


@dataclass(frozen=True, eq=False)
class Layout:
    """A place is an area of the finest level."""

    levels: Sequence[Level]  # regions first
    home: Positions  # of each user; -1 for a visitor everywhere
    tags: sparse.csr_array  # (n_items, n_tags): the weight of a tag where an item has it
    tag_names: pd.Index

    @classmethod
    def of(cls, counts: Counts, finer: Sequence[str], tag_weight: int) -> "Layout":
        region, names = item_regions(counts)
        levels, attributes = [Level("region", names, region, np.zeros(len(names), np.intp))], counts.item_attributes
        for axis in finer:
            levels.append(levels[-1].divided(axis, attributes[axis]))
        tags, tag_names = item_tags(attributes if tag_weight else attributes[[]])
        return cls(levels, user_homes(counts), tags * tag_weight, tag_names)

    @property
    def regions(self) -> Level:
        return self.levels[0]

    @property
    def places(self) -> Level:
        return self.levels[-1]

    @cached_property
    def region_of_place(self) -> Positions:
        return self.regions.of_item[np.unique(self.places.of_item, return_index=True)[1]]
