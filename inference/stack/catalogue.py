"""What a stack's scores read of the items, those that were added after the fit included."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.inference.loops import narrow
from zipfact.inference.stack.descriptions import described, has_description
from zipfact.models.core.cells import Floats
from zipfact.models.regional.places import has
from zipfact.models.regional.regions import item_regions

# Away from home, a local's pair counts this much of a visitor's, and every item has this many visitors more.
_LOCAL, _MORE_VISITORS = 0.01, 0.1
_UNLIKED_KIN = 2.0  # a label's average is taken as if it had so many more items, which no one likes


class Kin(NamedTuple):
    """An item without pairs takes the mean score of the items that share its labels, the rarer labels counting more."""

    means: sparse.csr_array  # by label, over the items that have pairs; shape (n_labels, n_items)
    shares: sparse.csr_array  # of each label in each item that has none; shape (n_items, n_labels)


class Catalogue:
    def __init__(self, counts: Counts, popularity: Floats) -> None:
        self.attributes, self._n_fitted = counts.item_attributes, popularity.shape[1]
        self.region = item_regions(counts)[0] if has(counts, "region") else np.zeros(counts.shape[1], np.intp)
        self.n_regions = int(self.region.max()) + 1
        self.pairs, visitors = np.pad(popularity, ((0, 0), (0, counts.shape[1] - self._n_fitted)))
        drawn, fitted = visitors + _LOCAL * self.pairs + _MORE_VISITORS, self.region[: self._n_fitted]
        sums, sizes = (np.bincount(fitted, each, self.n_regions) for each in (drawn[: self._n_fitted], None))
        usual = np.where(sizes, sums / np.maximum(sizes, 1), _MORE_VISITORS)
        self.usual_visitors = usual[self.region].astype(np.float32)
        # At home an item's pairs; away, its visitors beside those of the region's other items.
        self.log_popularity = np.log([self.pairs + 1, drawn / self.usual_visitors]).astype(np.float32)
        self._described: dict[str, tuple[sparse.csr_array, sparse.csr_array]] = {}
        self._tilts: dict[tuple[bool, float], Floats] = {}

    def tilts(self, is_away: bool, power: float) -> Floats:
        """Each item's popularity to this power."""
        if (is_away, power) not in self._tilts:
            self._tilts[is_away, power] = np.exp(power * self.log_popularity[int(is_away)])
        return self._tilts[is_away, power]

    def described(self, name: str) -> tuple[sparse.csr_array, sparse.csr_array]:
        """By item, and by label."""
        if name not in self._described:
            table = described(name, self.attributes, self._n_fitted)
            self._described[name] = table, narrow(table.T)
        return self._described[name]

    @cached_property
    def labels(self) -> sparse.csr_array:
        """The items' tags or, if they have none, their words. Shape (n_items, n_labels)."""
        return self.described("tags" if has_description("tags", self.attributes) else "words")[0]

    @cached_property
    def kin(self) -> Kin | None:
        """None if every item that has labels has pairs."""
        if self.pairs.all() or not (cold := narrow(self.labels * (self.pairs == 0)[:, None])).sum():
            return None
        cold.eliminate_zeros()
        used = np.unique(cold.indices)
        members, squares = (self.labels[:, used] > 0).T * (self.pairs > 0), cold[:, used].power(2)
        means = narrow(members / (members.sum(axis=1) + _UNLIKED_KIN)[:, None])
        return Kin(means, narrow(squares))
