"""Each user's liking for single tags, beyond what the regional model's few latent factors say: a step after the fit.

The rate gains the factor Σ_t w_it g_ut, where w_it shares an item equally among its tags and g_ut ~ Gamma(a, a). Inside
the fit that would cost time for every cell. So g is updated once, with the rest fixed, to
(a + the user's visits to the tag) / (a + those that the fit expects), and is then taken as known.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from zipfact.counts.blocks import each_block
from zipfact.counts.table import Counts, Positions
from zipfact.counts.tags import item_tags
from zipfact.inference.posterior.kinds import Adjustment, Posterior
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats
from zipfact.models.regional.model import Regional

_MAX_CELLS = 10_000_000  # users × tags. Rarer tags are left at 1
_SHAPES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_PAIRS_TO_CHOOSE_ON = 200_000
_MAX_DRAWS = 20


@dataclass(frozen=True, eq=False)
class Affinity(Adjustment):
    shape: float  # a
    tags: pd.Index
    values: Floats  # g, shape (n_users, n_tags + 1). The last column is 1, and stands for any other tag, or none
    # The items' inputs, which are slow to read, and what they were read from. Copies for other users share them.
    _last: list[tuple[object, dict[str, Any]]] = field(default_factory=lambda: [(None, {})], repr=False)

    @classmethod
    def learnt(cls, model: Model, counts: Counts, posterior: Posterior) -> Self | None:
        """With the shape that best predicts each pair from the user's others, or nothing if none clearly helps."""
        if not (isinstance(model, Regional) and model.tags and model.affinity):
            return None
        layout = model.layout(counts)
        commonest = np.argsort(-layout.tags.sum(axis=0), kind="stable")[: _MAX_CELLS // counts.shape[0]]
        tags = layout.tag_names[np.sort(commonest)]
        weights = _weights(counts.item_attributes, tags)
        visits = _Visits.of(model, counts, posterior, weights)
        sample = _first_users(sparse.vstack(each_block(counts.matrix, _first_users), format="csr"))
        gain, shape = max(zip(visits.least_gains(_as_visits(sample, model), weights), _SHAPES, strict=True))
        return cls(shape, tags, visits.affinity(shape)) if gain > 0 else None

    def packed(self) -> tuple[dict[str, Any], Floats]:
        return {"shape": self.shape, "tags": self.tags.tolist()}, self.values

    @classmethod
    def unpacked(cls, plain: dict[str, Any], values: Floats, model: Model, counts: Counts) -> Self:
        shape, tags = (found := cls.of(plain, values)).shape, found.tags
        has_tags = tags.is_unique and tags.isin(model.axes(counts)["tag"]).all()
        has_values = values.shape == (counts.shape[0], len(tags) + 1) and (np.isfinite(values) & (values >= 0)).all()
        if not (0 < shape < np.inf and has_tags and has_values):
            raise ValueError("the affinity does not suit the fit")
        return found

    @classmethod
    def of(cls, plain: dict[str, Any], values: Floats) -> Self:
        return cls(float(plain["shape"]), pd.Index(plain["tags"], dtype=object), values)

    def inputs(self, counts: Counts) -> dict[str, Any]:
        """For `Cells.mix`. Items that have the same tags share a row of weights."""
        attributes, of_items = self._last[0]
        if attributes is not counts.item_attributes:
            codes, sets = pd.factorize(counts.item_attributes["tags"].fillna(""))
            of_items = {"item_tag_set": codes, "tag_sets": _weights(pd.DataFrame({"tags": sets}), self.tags)}
            self._last[0] = counts.item_attributes, of_items
        return {"user_affinity": self.values, **of_items}

    def of_newcomers(self, model: Model, counts: Counts, posterior: Posterior) -> Self:
        assert isinstance(model, Regional)
        return replace(self, values=_Visits.of(model, counts, posterior, self._weights(counts)).affinity(self.shape))

    def joined(self, more: Self, order: Positions | slice) -> Self:
        return replace(self, values=np.vstack([self.values, more.values])[order])

    def _weights(self, counts: Counts) -> sparse.csr_array:
        inputs = self.inputs(counts)
        return inputs["tag_sets"][inputs["item_tag_set"]]


class _Visits(NamedTuple):
    """By user and tag, shape (n_users, n_tags + 1)."""

    made: Floats
    expected: Floats

    @classmethod
    def of(cls, model: Regional, counts: Counts, posterior: Posterior, weights: sparse.csr_array) -> "_Visits":
        """The fit is asked how a user's visits to each region fall on the tags, whatever their number."""
        regions, home = model.layout(counts).regions, model.layout(counts).home
        in_region = sparse.eye_array(len(regions.names), format="csr")[regions.of_item]
        made, by_region = (
            sparse.vstack(each_block(counts.matrix, partial(_summed, model), columns), format="csc")
            for columns in (weights, in_region)
        )
        values, expected = list(islice(posterior.for_means(), _MAX_DRAWS)), np.zeros(made.shape, np.float32)
        for region in np.flatnonzero(np.diff(by_region.indptr)):
            items = np.flatnonzero(regions.of_item == region)
            there, described = by_region[:, [region]], weights[items].T
            for role in (0, 1):
                chosen = (home[there.indices] != region) == role
                for sites in values if chosen.any() else ():
                    offer = model.offer(sites, items, role)
                    taste = sites["user_taste"][there.indices[chosen]]
                    scale = there.data[chosen] / (taste @ offer.sum(axis=0)) / len(values)
                    expected[there.indices[chosen]] += (scale[:, None] * taste) @ (described @ offer).T
        return cls(made.astype(np.float32).toarray(order="C"), expected)

    def affinity(self, shape: float) -> Floats:
        values = (shape + self.made) / (shape + self.expected)
        values[:, -1] = 1
        return values

    def least_gains(self, sample: sparse.csr_array, weights: sparse.csr_array) -> Iterator[float]:
        """For each of the shapes, what affinity adds to the log chance of these users' pairs, less 2 standard errors.

        Each pair is left out in turn.
        """
        n_users, pairs = sample.shape[0], sample.tocoo()
        own, parts = _Visits(self.made[:n_users], self.expected[:n_users]), weights[pairs.col].tocoo()
        totals, cells = own.expected.sum(axis=1), (pairs.row[parts.row], parts.col)
        others = np.maximum(own.made[cells] - pairs.data[parts.row] * parts.data, 0)
        expected = own.expected[cells] * np.maximum(1 - pairs.data / totals[pairs.row], 0)[parts.row]
        is_other_tag = parts.col == weights.shape[1] - 1
        others[is_other_tag] = expected[is_other_tag] = 0
        for shape in _SHAPES:
            mixed = np.bincount(parts.row, parts.data * (shape + others) / (shape + expected), pairs.nnz)
            normalisers = np.einsum("ut,ut->u", own.expected, own.affinity(shape))[pairs.row] / totals[pairs.row]
            gains = np.bincount(pairs.row, np.log(mixed / normalisers), n_users)
            yield float(gains.sum() - 2 * np.sqrt(n_users) * gains.std())


def _weights(attributes: pd.DataFrame, kept: pd.Index) -> sparse.csr_array:
    """w, shape (n_items, n_tags + 1). Each row sums to 1."""
    tagged, names = item_tags(attributes)
    number = tagged.sum(axis=1)
    columns = np.arange(len(kept) + 1)[kept.get_indexer(names)]  # −1, for a tag that is not kept, picks the last
    entries, (bare,) = tagged.tocoo(), np.nonzero(number == 0)
    cells = np.append(entries.row, bare), np.append(columns[entries.col], np.full(len(bare), len(kept)))
    shares = np.append(1 / number[entries.row], np.ones(len(bare))).astype(np.float32)
    return sparse.csr_array((shares, cells), shape=(len(attributes), len(kept) + 1))


def _as_visits(block: sparse.csr_array, model: Regional) -> sparse.csr_array:
    """A rating is one visit."""
    return sparse.csr_array((np.ones(block.nnz), block.indices, block.indptr), block.shape) if model.stars else block


def _summed(model: Regional, block: sparse.csr_array, columns: sparse.csr_array) -> sparse.csr_array:
    return _as_visits(block, model) @ columns


def _first_users(block: sparse.csr_array) -> sparse.csr_array:
    return block[: np.searchsorted(block.indptr, _PAIRS_TO_CHOOSE_ON)]
