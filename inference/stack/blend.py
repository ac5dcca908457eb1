"""What a stack has learnt beyond its readable member, and the scores that follow from it.

Every member but "regional" and "popularity" scores as a user's sparse features times a sparse table over the items.
Cells in a region where the user has no pair are "away", and have weights of their own.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.friends import friends_of
from zipfact.counts.table import Counts, Positions, as_binary
from zipfact.counts.withheld import has_history, seen_pairs
from zipfact.inference.kernels.sparse_products import dense_product, narrow
from zipfact.inference.posterior.kinds import Adjustment, Posterior
from zipfact.inference.stack.chains import Factors
from zipfact.inference.stack.descriptions import DESCRIPTIONS, described
from zipfact.inference.stack.sizes import Sizes
from zipfact.inference.stack.weights import Link, Weight, softened
from zipfact.inference.updates.regional.affinity import Affinity
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Grid, Sites
from zipfact.models.regional.places import has
from zipfact.models.regional.regions import item_regions
from zipfact.models.stack import MEMBERS, Stack

BLOCK_CELLS = 500_000  # are scored at a time
# Away from home, a local's pair counts this much of a visitor's, and every item has this many visitors more.
_LOCAL, _MORE_VISITORS = 0.01, 0.1

Mask = NDArray[np.bool_]


class Mix(NamedTuple):
    """How the members combine, at home or away."""

    weights: Mapping[str, Weight]
    link: Link = Link()


@dataclass(frozen=True, eq=False, kw_only=True)
class Blend(Adjustment):
    mixes: tuple[Mix, ...] = ()  # at home; and away, if there are several regions
    popularity: Floats  # each item's pairs, and those of visitors among them, shape (2, n_fitted_items)
    tables: Mapping[str, sparse.csr_array] = field(default_factory=dict)  # of "item-item" and "friends"
    people: tuple[str, ...] = ()  # the rows of the table of "friends"
    factors: Factors | None = None
    of_users: sparse.csr_array | None = None  # the features for "factors"
    affinity: Affinity | None = None  # the regional member's
    report: Mapping[str, Any] = field(default_factory=dict)  # what was chosen, in plain values
    # The last catalogue, which is slow to read. Copies for other users share it.
    _last: list["_Catalogue"] = field(default_factory=list, repr=False)

    @classmethod
    def learnt(cls, model: Model, counts: Counts, posterior: Posterior) -> None:
        """A blend comes from `fit_stack`, never from a posterior alone."""

    def scores(self, counts: Counts) -> "Blended":
        if not self._last or self._last[0].attributes is not counts.item_attributes:
            self._last[:] = [_Catalogue(counts, self.popularity, self.people)]
        return Blended(self, counts, self._last[0])

    def inputs(self, counts: Counts) -> dict[str, Any]:
        """Serving cuts inputs down to some users and items, so their rows and columns go along."""
        places = {"user_row": np.arange(counts.shape[0]), "item_column": np.arange(counts.shape[1])}
        return {**(self.affinity.inputs(counts) if self.affinity else {}), **places, "blend": [self.scores(counts)]}

    def of_newcomers(self, model: Model, counts: Counts, posterior: Posterior) -> Self:
        assert isinstance(model, Stack)
        present = model.for_newcomers(counts, as_binary(counts))
        affinity = self.affinity and self.affinity.of_newcomers(model.lead, present, posterior)
        return replace(self, affinity=affinity, of_users=self.factors and self.factors.of_newcomers(counts.matrix))

    def joined(self, more: Self, order: NDArray[Any] | slice) -> Self:
        affinity = self.affinity and more.affinity and self.affinity.joined(more.affinity, order)
        of_users = self.factors and sparse.vstack([self.of_users, more.of_users], format="csr")[order]
        return replace(self, affinity=affinity, of_users=of_users)

    def packed(self) -> tuple[dict[str, Any], Floats]:
        """The arrays lie end to end. Whole numbers below 2^24, which bounds the items, are exact in float32."""
        tables, arrays = dict(self.tables), {"popularity": self.popularity}
        if self.factors:
            tables |= {"factors": self.factors.table, "of_users": self.of_users}
            arrays |= {"user_shape": self.factors.user_shape, "per_token": self.factors.per_token}
        for name, table in tables.items():
            arrays |= {f"{name}/data": table.data, f"{name}/indices": table.indices, name: np.diff(table.indptr)}
        plain: dict[str, Any] = {"mixes": self.mixes, "people": self.people, "report": self.report}
        if self.affinity:
            plain["affinity"], arrays["affinity"] = self.affinity.packed()
        plain["shapes"] = {name: array.shape for name, array in arrays.items()}
        return plain, np.concatenate([array.ravel() for array in arrays.values()], dtype=np.float32, casting="unsafe")

    @classmethod
    def unpacked(cls, plain: dict[str, Any], values: Floats, model: Model, counts: Counts) -> Self:
        assert isinstance(model, Stack)
        shapes = plain["shapes"]
        pieces = np.split(values.astype(np.float32, copy=False), np.cumsum([*map(np.prod, shapes.values())])[:-1])
        arrays = {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
        popularity, people = arrays["popularity"].copy(), tuple(map(str, plain["people"]))
        n_items = popularity.shape[1]

        def table(name: str, *shape: int) -> sparse.csr_array:
            starts = np.append(0, np.cumsum(arrays[name].astype(np.int64)))
            parts = arrays[f"{name}/data"].copy(), arrays[f"{name}/indices"].astype(np.int64), starts
            unpacked = sparse.csr_array(parts, shape)
            unpacked.check_format()  # the kernels trust these indices
            _require((np.diff(starts) >= 0).all() and unpacked.nnz == len(parts[0]))
            return narrow(unpacked)

        _require(np.isfinite(values).all() and len(popularity) == 2 and n_items <= counts.shape[1])
        _require((popularity >= 0).all())
        mixes = tuple(
            Mix({name: Weight(*map(float, weight)) for name, weight in weights.items()}, Link(*map(float, link)))
            for weights, link in plain["mixes"]
        )
        rows = {"item-item": n_items, "friends": len(people)}
        tables = {name: table(name, size, n_items) for name, size in rows.items() if name in arrays}
        blend = cls(mixes=mixes, popularity=popularity, tables=tables, people=people, report=dict(plain["report"]))
        if "factors" in arrays:
            priors, size = (arrays["user_shape"].copy(), arrays["per_token"].copy()), arrays["per_token"].size + 2
            _require(priors[0].shape == priors[1].shape and priors[0].ndim == 2 and np.min(priors) > 0)
            factors = Factors(table("factors", size, n_items), *priors)
            blend = replace(blend, factors=factors, of_users=table("of_users", counts.shape[0], size))
        if "affinity" in plain:
            affinity = Affinity.unpacked(plain["affinity"], arrays["affinity"].copy(), model.lead, counts)
            blend = replace(blend, affinity=affinity)
        needs = {"factors": "factors", "item-item": "item-item", "values": "item-item", "friends": "friends"}
        _require(len(mixes) in (1, 2) and ("regional" not in blend.members or model.lead.name == "regional"))
        _require(all(name in MEMBERS and needs.get(name, "popularity") in arrays for name in blend.members))
        _require(all(np.isfinite([*link, *np.ravel([*own.values()])]).all() for own, link in mixes))
        _require(all(min(link.scale, link.power, link.softness) > 0 for _, link in mixes))
        return blend

    @property
    def members(self) -> list[str]:
        """Those that have a weight."""
        return list(dict.fromkeys(name for mix in self.mixes for name in mix.weights))


def _require(is_sound: object) -> None:
    if not is_sound:
        raise ValueError("the blend does not suit the fit")


class _Catalogue:
    """What the scores read of the items, those that were added after the fit included."""

    def __init__(self, counts: Counts, popularity: Floats, people: tuple[str, ...]) -> None:
        self.attributes, self._n_fitted, self._people = counts.item_attributes, popularity.shape[1], people
        self.region = item_regions(counts)[0] if has(counts, "region") else np.zeros(counts.shape[1], np.intp)
        self.n_regions = int(self.region.max()) + 1
        pairs, visitors = np.pad(popularity, ((0, 0), (0, counts.shape[1] - self._n_fitted)))
        drawn, fitted = visitors + _LOCAL * pairs + _MORE_VISITORS, self.region[: self._n_fitted]
        sums, sizes = (np.bincount(fitted, each, self.n_regions) for each in (drawn[: self._n_fitted], None))
        self.usual_visitors = np.where(sizes, sums / np.maximum(sizes, 1), _MORE_VISITORS)[self.region]
        # At home an item's pairs; away, its visitors beside those of the region's other items.
        self.log_popularity = np.log([pairs + 1, drawn / self.usual_visitors]).astype(np.float32)
        self._described: dict[str, tuple[sparse.csr_array, sparse.csr_array]] = {}

    def described(self, name: str) -> tuple[sparse.csr_array, sparse.csr_array]:
        """By item, and by label."""
        if name not in self._described:
            table = described(name, self.attributes, self._n_fitted)
            self._described[name] = table, narrow(table.T)
        return self._described[name]

    @cached_property
    def people(self) -> dict[str, int]:
        return {id_: row for row, id_ in enumerate(self._people)}


@dataclass(frozen=True, eq=False)
class Blended:
    """A blend's scores for the users of some counts. With a `seed`, each user's features are resampled."""

    blend: Blend
    counts: Counts
    catalogue: _Catalogue
    seed: int | None = None

    def chances(self, lead: Model, sites: Sites, cells: Cells) -> Floats:
        """That each pair is present."""
        chances = np.empty(cells.shape, np.float32)
        for places, block in self.blocks(lead, sites, cells):
            chances[places] = block.chances(block.sums())
        return chances

    def blocks(self, lead: Model, sites: Sites, cells: Cells) -> Iterator[tuple[Any, "Block"]]:
        """The cells of a few users at a time, and their places among all."""
        size = max(BLOCK_CELLS // self.counts.shape[1], 1)
        if isinstance(cells, Grid):
            for run in (slice(first, first + size) for first in range(0, len(cells.users), size)):
                yield run, Block(self, lead, sites, Grid(cells.users[run], cells.items))
            return
        order = np.argsort(cells.users, kind="stable")
        firsts = np.unique(cells.users[order], return_index=True)[1]
        for places in np.split(order, firsts[size::size]) if len(order) else ():
            yield places, Block(self, lead, sites, Cells(cells.users[places], cells.items[places]))

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.counts.matrix.tocsr())

    def mean_sizes(self, sites: Any, cells: Cells) -> Floats:
        return self.sizes.mean(type(cells)(sites["user_row"][cells.users], sites["item_column"][cells.items]))

    def table(self, name: str) -> sparse.csr_array:
        """A member's, shape (n_features, n_items)."""
        if name in DESCRIPTIONS:
            return self.catalogue.described(name)[1]
        if name == "factors" and self.blend.factors:
            return self.blend.factors.table
        return self.blend.tables["item-item" if name == "values" else name]

    def features(self, name: str, rows: Positions, seen: sparse.csr_array) -> sparse.csr_array:
        """A member's, for these users, whose pairs are `seen`. Shape (n_rows, n_features)."""
        if name == "factors" and self.blend.of_users is not None:
            return self._resampled(self.blend.of_users[rows], rows)
        if name == "friends":
            return self._resampled(friends_of(self.counts.user_attributes, rows, self.catalogue.people), rows)
        if name == "values":
            return _standing(self.counts.matrix[rows]) if has_history(self.counts) else seen * 0
        seen = self._resampled(seen, rows)
        return seen @ self.catalogue.described(name)[0] if name in DESCRIPTIONS else seen

    def _resampled(self, features: sparse.csr_array, rows: Positions) -> sparse.csr_array:
        """The Bayesian bootstrap: a user's own, whoever else is asked for."""
        if self.seed is None:
            return features
        streams = (np.random.default_rng([self.seed, row]) for row in rows)
        noise = np.concatenate([rng.exponential(size=n) for rng, n in zip(streams, np.diff(features.indptr), strict=True)])
        return sparse.csr_array((features.data * noise, features.indices, features.indptr), features.shape)


def _standing(matrix: sparse.csr_array) -> sparse.csr_array:
    """Each value's rank among its user's, from −½ to ½. Ranks suit stars and heavy-tailed counts alike."""
    lengths = np.diff(matrix.indptr)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    ranks = pd.Series(matrix.data).groupby(rows).rank().to_numpy()
    return sparse.csr_array(((ranks - 0.5) / lengths[rows] - 0.5, matrix.indices, matrix.indptr), matrix.shape)


class Block:
    """The cells of a few users. Results have the shape of the cells, or broadcast to it."""

    def __init__(self, blended: Blended, lead: Model, sites: Any, cells: Cells) -> None:
        self._blended, self._lead, self._sites, self._cells = blended, lead, sites, cells
        catalogue, rows = blended.catalogue, sites["user_row"][cells.users]
        self.rows, among = (rows, np.arange(len(rows))) if isinstance(cells, Grid) else np.unique(rows, False, True)
        self._own = own = type(cells)(among, sites["item_column"][cells.items])
        self.seen = narrow(seen_pairs(blended.counts, self.rows))
        self.log_pairs = own.of_users(np.log1p(np.diff(self.seen.indptr), dtype=np.float32))
        self.log_popularity = [own.of_items(logs) for logs in catalogue.log_popularity]
        self.usual_visitors = own.of_items(catalogue.usual_visitors).astype(np.float32)
        self.is_away: Mask | None = None
        if catalogue.n_regions > 1:
            unvisited = np.ones((len(self.rows), catalogue.n_regions), bool)
            unvisited[self.seen.tocoo().row, catalogue.region[self.seen.indices]] = False
            self.is_away = self._at_cells(unvisited, catalogue.region[own.items])

    def scores(self, name: str) -> Floats:
        """One member's, before its weight."""
        if name == "popularity":
            return np.ones((), np.float32)
        if name == "regional":
            rates = self._lead.expected_at(self._sites, self._cells)
            if self.is_away is None:
                return rates
            # How unlikely a trip is says nothing of where to go on it.
            exposure = self._cells.pick(self._sites["user_exposure"], self._sites["item_region"])
            return np.where(self.is_away, rates / exposure, rates)
        features, table = self._blended.features(name, self.rows, self.seen), self._blended.table(name)
        scores: Floats = self._at_cells(dense_product(features, table, self.seen.shape[1]), self._own.items)
        return scores

    def weight(self, name: str) -> Floats:
        def in_mix(mix: Mix, log_popularity: Floats) -> Floats:
            size, of_item, of_user = mix.weights.get(name, Weight(0))
            weights: Floats = size * np.exp(of_user * self.log_pairs) * np.exp(of_item * log_popularity)
            return weights

        return self._by_place(map(in_mix, self._blended.blend.mixes, self.log_popularity))

    def sums(self) -> Floats:
        sums = np.zeros(self._cells.shape, np.float32)
        for name in self._blended.blend.members:
            sums += self.scores(name) * self.weight(name)
        return sums

    def chances(self, sums: Floats) -> Floats:
        def odds(mix: Mix, level: Floats | float) -> Floats:
            scale, power, of_user, softness = mix.link
            odds: Floats = softened(sums, softness) ** power * (scale * np.exp(of_user * self.log_pairs)) * level
            return odds

        both = self._by_place(map(odds, self._blended.blend.mixes, (1.0, self.usual_visitors)))
        return both / (1 + both)

    def _by_place(self, values: Iterable[Floats]) -> Floats:
        """The first at home and the second away, which is worked out only if some cell is."""
        at_home = next(values := iter(values))
        if self.is_away is None or not self.is_away.any():
            return at_home
        return np.where(self.is_away, next(values, at_home), at_home)

    def _at_cells(self, by_row: NDArray[Any], columns: Positions) -> NDArray[Any]:
        return by_row.take(columns, axis=1) if isinstance(self._own, Grid) else by_row[self._own.users, columns]
