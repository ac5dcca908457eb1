"""What a stack has learnt beyond its readable member, and the scores that follow from it.

Most members score as a user's sparse features times a sparse table over the items.
Cells in a region where the user has no pair are "away", and have weights of their own.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.friends import friends_of
from zipfact.counts.table import Counts, Positions, as_binary
from zipfact.counts.withheld import has_history, history_of, seen_pairs
from zipfact.errors import InputError
from zipfact.inference.loops import COMPILED, KERNELS, Loops, narrow
from zipfact.inference.posterior.kinds import Adjustment, Posterior
from zipfact.inference.stack.catalogue import Catalogue
from zipfact.inference.stack.descriptions import DESCRIPTIONS
from zipfact.inference.stack.factors import Factors
from zipfact.inference.stack.least_squares import LeastSquares
from zipfact.inference.stack.sizes import Sizes, SizesAt
from zipfact.inference.stack.weights import Link, Weight, softened
from zipfact.inference.updates.regional.affinity import Affinity
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Grid, Sites
from zipfact.models.stack import MEMBERS, Stack

BLOCK_CELLS = 500_000  # are scored at a time
_BLOCK_USERS = 1_000  # whose listed pairs are scored at a time
LENDERS = ("factors", "least-squares", "item-item")  # whose scores an item without pairs takes from its kin

Mask = NDArray[np.bool_]
T = TypeVar("T")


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
    least_squares: LeastSquares | None = None
    affinity: Affinity | None = None  # the regional member's
    report: Mapping[str, Any] = field(default_factory=dict)  # what was chosen, in plain values
    # What is slow to work out, and what it was worked out from. Copies for other users share it.
    _memo: dict[str, tuple[object, Any]] = field(default_factory=dict, repr=False)

    @classmethod
    def learnt(cls, model: Model, counts: Counts, posterior: Posterior) -> None:
        """A blend comes from `fit_stack`, never from a posterior alone."""

    def scores(self, counts: Counts) -> "Blended":
        catalogue = self.kept("catalogue", counts.item_attributes, lambda: Catalogue(counts, self.popularity))
        return Blended(self, counts, catalogue)

    def kept(self, name: str, source: object, make: Callable[[], T]) -> T:
        """The result of `make`, for as long as it is asked for with the same source."""
        found = self._memo.get(name)
        if found is None or found[0] is not source:
            self._memo[name] = found = source, make()
        return cast(T, found[1])

    def without_pairs(self) -> Self:
        """The table of "friends" is everyone's history."""
        blank = {
            name: narrow(sparse.csr_array(table.shape)) for name, table in self.tables.items() if name == "friends"
        }
        return replace(self, tables={**self.tables, **blank}, _memo={})

    @property
    def of_lead(self) -> Affinity | None:
        return self.affinity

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
        if self.least_squares:
            arrays["least-squares"], plain["confidence"] = self.least_squares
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
            _require(max(abs(starts).max(), abs(arrays[f"{name}/indices"]).max(initial=0)) < 2**31)
            starts = starts.astype(np.int32)
            parts = arrays[f"{name}/data"].copy(), arrays[f"{name}/indices"].astype(np.int32), starts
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
        if "least-squares" in arrays:
            found = LeastSquares(arrays["least-squares"].copy(), float(plain["confidence"]))
            _require(found.items.ndim == 2 and len(found.items) == n_items and 1 <= found.confidence < np.inf)
            blend = replace(blend, least_squares=found)
        if "affinity" in plain:
            affinity = Affinity.unpacked(plain["affinity"], arrays["affinity"].copy(), model.lead, counts)
            blend = replace(blend, affinity=affinity)
        needs = {name: name for name in (*LENDERS, "friends")} | {"values": "item-item"}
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


@dataclass(frozen=True, eq=False)
class Blended:
    """A blend's scores for the users of some counts. With a `seed`, each user's features are resampled."""

    blend: Blend
    counts: Counts
    catalogue: Catalogue
    seed: int | None = None
    loops: Loops = COMPILED

    def chances(self, lead: Model, sites: Sites, cells: Cells) -> Floats:
        """That each pair is present."""
        if history_of(self.counts) == "none":
            raise InputError(
                "A stack scores a user by their items, and this fit was saved or loaded without them. "
                'Give the items to Ranker.top_for, or keep history="seen" (--history seen).'
            )
        chances = np.empty(cells.shape, np.float32)
        for places, block in self._blocks(lead, sites, cells):
            chances[places] = block.chances(block.sums())
        return chances

    def _blocks(self, lead: Model, sites: Sites, cells: Cells) -> Iterator[tuple[Any, "Block"]]:
        """The cells of a few users at a time, and their places among all."""
        size = max(BLOCK_CELLS // self.counts.shape[1], 1)
        if isinstance(cells, Grid):
            for run in (slice(first, first + size) for first in range(0, len(cells.users), size)):
                yield run, Block(self, lead, sites, Grid(cells.users[run], cells.items))
            return
        rows, columns = positions_of(sites, cells)
        needs_kin = self.has_kin(columns)  # and so the scores of every item
        for chosen, users in ((needs_kin, size), (~needs_kin, _BLOCK_USERS)):
            order = np.flatnonzero(chosen)[np.argsort(rows[chosen], kind="stable")]
            firsts = np.unique(rows[order], return_index=True)[1]
            for places in np.split(order, firsts[users::users]) if len(order) else ():
                yield places, Block(self, lead, sites, Cells(cells.users[places], cells.items[places]))

    def has_kin(self, columns: Positions) -> Mask:
        kin = self.catalogue.kin
        return kin.shares.indptr[columns] < kin.shares.indptr[columns + 1] if kin else np.zeros(len(columns), bool)

    def sizes(self, sites: Sites, cells: Cells) -> SizesAt:
        sizes = self.blend.kept("sizes", self.counts.matrix, lambda: Sizes.of(self.counts.matrix.tocsr()))
        return sizes.at(type(cells)(*positions_of(sites, cells)))

    def table(self, name: str) -> sparse.csr_array:
        """A member's, shape (n_features, n_items)."""
        if name in DESCRIPTIONS:
            return self.catalogue.described(name)[1]
        if name == "factors" and self.blend.factors:
            return self.blend.factors.table
        return self.blend.tables["item-item" if name == "values" else name]

    def by_item(self, name: str) -> sparse.csr_array:
        """The same, transposed."""
        if name in DESCRIPTIONS:
            return self.catalogue.described(name)[0]
        if name == "factors" and self.blend.factors:
            return self.blend.factors.by_item
        table = self.table(name)
        return self.blend.kept("friends" if name == "friends" else "item-item", table, lambda: narrow(table.T))

    def features(self, name: str, rows: Positions, seen: sparse.csr_array) -> sparse.csr_array:
        """A member's, for these users, whose pairs are `seen`. Shape (n_rows, n_features)."""
        blend = self.blend
        if name == "factors" and blend.of_users is not None:
            return self._resampled(blend.of_users[rows], rows)
        if name == "friends":
            people = blend.kept("people", blend.people, lambda: {id_: row for row, id_ in enumerate(blend.people)})
            return self._resampled(friends_of(self.counts.user_attributes, rows, people), rows)
        if name == "values":
            return _standing(self.counts.matrix[rows]) if has_history(self.counts) else seen * 0
        seen = self._resampled(seen, rows)
        return seen @ self.catalogue.described(name)[0] if name in DESCRIPTIONS else seen

    def by_pair(self, name: str, row: int, column: int) -> Floats | None:
        """What each of a user's pairs adds to a member's score for one item; None if that does not rest on them."""
        if name in ("popularity", "friends", "regional"):
            return None
        seen = narrow(seen_pairs(self.counts, rows := np.array([row])))
        if name == "least-squares" and self.blend.least_squares:
            return self.blend.least_squares.by_pair(seen.indices, column)
        if column >= (table := self.by_item(name)).shape[0]:
            return np.zeros(seen.nnz)
        own, parts = table[[column]].toarray()[0], self.features(name, rows, seen).toarray()[0]
        if name in DESCRIPTIONS:
            found: Floats = table[seen.indices] @ own
        elif name == "factors" and (factors := self.blend.factors):
            tokens, rates = factors.tokens(seen.indices), own[:-2] + own[-2] * factors.per_token.ravel()
            found = tokens @ rates
            found *= parts[:-2] @ rates / max(found.sum(), 1e-30)
        else:
            found = (parts * np.pad(own, (0, len(parts) - len(own))))[seen.indices]
        return found

    def _resampled(self, features: sparse.csr_array, rows: Positions) -> sparse.csr_array:
        """The Bayesian bootstrap: a user's own, whoever else is asked for."""
        if self.seed is None:
            return features
        sizes = zip(rows, np.diff(features.indptr), strict=True)
        noise = np.concatenate([np.random.default_rng([self.seed, row]).exponential(size=n) for row, n in sizes])
        return sparse.csr_array((features.data * noise, features.indices, features.indptr), features.shape)


def positions_of(sites: Any, cells: Cells) -> tuple[Positions, Positions]:
    """The rows and the columns in the whole table."""
    return sites["user_row"][cells.users], sites["item_column"][cells.items]


def _standing(matrix: sparse.csr_array) -> sparse.csr_array:
    """Each value's rank among its user's, from −½ to ½. Ranks suit stars and heavy-tailed counts alike."""
    lengths, (values, levels) = np.diff(matrix.indptr), np.unique(matrix.data, return_inverse=True)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    _, group, ties = np.unique(rows * len(values) + levels, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(ties) - ties / 2)[group] - matrix.indptr[rows]
    return sparse.csr_array((ranks / lengths[rows] - 0.5, matrix.indices, matrix.indptr), matrix.shape)


class Block:
    """The cells of a few users, in the order of their rows if they are listed pairs.

    Results have the shape of the cells, or broadcast to it.
    """

    def __init__(self, blended: Blended, lead: Model, sites: Any, cells: Cells) -> None:
        self._blended, self._lead, self._sites, self._cells = blended, lead, sites, cells
        catalogue, (rows, columns) = blended.catalogue, positions_of(sites, cells)
        firsts = among = np.arange(len(rows))
        if not isinstance(cells, Grid):
            rows, firsts, among = np.unique(rows, return_index=True, return_inverse=True)
        self.rows, self._users = rows, cells.users[firsts]  # in the whole table, and in the sites
        self._own = own = type(cells)(among, columns)
        self._whole_rows: dict[str, Floats] = {}
        self.seen = narrow(seen_pairs(blended.counts, self.rows))
        self._log_lengths = np.log1p(np.diff(self.seen.indptr), dtype=np.float32)
        self.log_pairs = own.of_users(self._log_lengths)
        self._is_whole = isinstance(own, Grid) and np.array_equal(columns, np.arange(self.seen.shape[1]))
        self.usual_visitors = self._of_items(catalogue.usual_visitors)
        self.is_away: Mask | None = None
        if catalogue.n_regions > 1:
            self._unvisited, self._regions = np.ones((len(rows), catalogue.n_regions), bool), catalogue.region[columns]
            self._unvisited[self.seen.tocoo().row, catalogue.region[self.seen.indices]] = False
            self.is_away = self._at_cells(self._unvisited, self._regions)

    def scores(self, name: str) -> Floats:
        """One member's, before its weight."""
        if name == "popularity":
            return np.ones((), np.float32)
        if name == "regional":
            rates = self._lead.expected_at(self._sites, self._cells)
            if self.is_away is None:
                return rates
            # How unlikely a trip is says nothing of where to go on it.
            exposure = np.where(self._unvisited, self._sites["user_exposure"][self._users], 1)
            scores: Floats = rates / self._at_cells(exposure, self._regions)
            return scores
        if isinstance(self._own, Grid):
            return self._whole(name) if self._is_whole else self._whole(name).take(self._own.items, axis=1)
        features = self._blended.features(name, self.rows, self.seen)
        if name == "least-squares" and (least_squares := self._blended.blend.least_squares):
            return least_squares.at(features, self._own)
        products: Floats = KERNELS.products_at(features, self._blended.by_item(name), self._own.users, self._own.items)
        return products

    def weight(self, name: str) -> Floats:
        def in_mix(mix: Mix, is_away: bool) -> Floats:
            size, of_item, of_user = mix.weights.get(name, Weight(0))
            tilts = self._of_items(self._blended.catalogue.tilts(is_away, of_item))
            weights: Floats = size * np.exp(of_user * self.log_pairs) * tilts
            return weights

        return self._by_place(map(in_mix, self._blended.blend.mixes, (False, True)))

    def from_kin(self) -> Floats:
        """What items without pairs take from those that share their labels."""
        blended, own, weights = self._blended, self._own, self._blended.blend.mixes[0].weights
        found, (cold,) = np.zeros(own.shape, np.float32), np.nonzero(blended.has_kin(own.items))
        if (kin := blended.catalogue.kin) and len(cold) and (lenders := [name for name in LENDERS if name in weights]):
            sums = np.zeros(self.seen.shape, np.float32)
            for name in lenders:
                size, of_item, of_user = weights[name]
                tilted = self._whole(name) * blended.catalogue.tilts(False, of_item)
                sums += tilted * (size * np.exp(of_user * self._log_lengths))[:, None]
            lent = (kin.shares[own.items[cold]] @ (kin.means @ sums.T)).T
            found[..., cold] = lent if isinstance(own, Grid) else lent[own.users[cold], np.arange(len(cold))]
        return found if self.is_away is None else found * ~self.is_away

    def sums(self) -> Floats:
        sums = self.from_kin()
        for name in self._blended.blend.members:
            sums += self.scores(name) * self.weight(name)
        return sums

    def chances(self, sums: Floats) -> Floats:
        def odds(mix: Mix, level: Any) -> Floats:
            scale, power, of_user, softness = mix.link
            logs = np.log(softened(sums, softness))
            logs *= power
            logs += of_user * self.log_pairs + math.log(scale)
            odds: Floats = np.exp(logs, out=logs) * level
            return odds

        both = self._by_place(map(odds, self._blended.blend.mixes, (1.0, self.usual_visitors)))
        both /= 1 + both
        return both

    def _whole(self, name: str) -> Floats:
        """A member's scores for every item, shape (n_rows, n_items)."""
        if name not in self._whole_rows:
            features = self._blended.features(name, self.rows, self.seen)
            if name == "least-squares" and (least_squares := self._blended.blend.least_squares):
                self._whole_rows[name] = least_squares.of_all(features, self._blended.loops)
            else:
                self._whole_rows[name] = self._blended.loops.dense_product(
                    features, self._blended.table(name), self.seen.shape[1]
                )
        return self._whole_rows[name]

    def _by_place(self, values: Iterable[Floats]) -> Floats:
        """The first at home and the second away, which is worked out only if some cell is."""
        at_home = next(values := iter(values))
        if self.is_away is None or not self.is_away.any():
            return at_home
        return np.where(self.is_away, next(values, at_home), at_home)

    def _of_items(self, values: Floats) -> Floats:
        return values if self._is_whole else self._own.of_items(values)

    def _at_cells(self, by_row: NDArray[Any], columns: Positions) -> NDArray[Any]:
        return by_row.take(columns, axis=1) if isinstance(self._own, Grid) else by_row[self._own.users, columns]
