"""A table's regions, neighbourhoods, homes and tags as the regional model reads them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.table import Counts, Positions
from zipfact.counts.tags import item_tags
from zipfact.models.regions import item_neighbourhoods, item_regions, user_homes

ROLES = pd.Index(["local", "visitor"], dtype=object)


@dataclass(frozen=True, eq=False)
class Layout:
    """A place is a neighbourhood or, where those are not used, a whole region. A region's places are consecutive."""

    region: Positions  # of each item
    place: Positions  # of each item
    region_of_place: Positions
    home: Positions  # of each user; -1 for a visitor everywhere
    tags: sparse.csr_array  # (n_items, n_tags)
    regions: pd.Index
    places: pd.Index
    tag_names: pd.Index

    @classmethod
    def of(cls, counts: Counts, neighbourhoods: bool, tags: bool) -> "Layout":
        region, regions = item_regions(counts)
        place, places = item_neighbourhoods(counts) if neighbourhoods else (region, regions)
        region_of_place = region[np.unique(place, return_index=True)[1]]
        matrix, tag_names = item_tags(counts.item_attributes if tags else counts.item_attributes[[]])
        return cls(region, place, region_of_place, user_homes(counts), matrix, regions, places, tag_names)
