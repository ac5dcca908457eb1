"""All that serving asks of a fit. A model that answers in its own way has a subclass, and a row in the registry."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from zipfact.counts.table import Positions
from zipfact.errors import InputError
from zipfact.inference.fit import Fit, served_inputs
from zipfact.inference.loops import COMPILED, Loops
from zipfact.inference.posterior.families import Point
from zipfact.inference.posterior.kinds import Factorised, Posterior
from zipfact.inference.posterior.quantities import restricted
from zipfact.inference.registry import SCORES, row_of
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats
from zipfact.serving.latent_factors import require_factors, shares, some_values, with_loadings
from zipfact.serving.scoring import Product, Scorer, scorer

Parts = dict[tuple[str, Hashable], float]  # by source and name


class Scores:
    """Threads may share it."""

    def __init__(self, fit: Fit, loops: Loops = COMPILED) -> None:
        self.fit, self.loops = fit, loops

    def scorer(self, by: str, users: Positions | None = None, rng: np.random.Generator | None = None) -> Scorer:
        """Of a quantity's posterior mean, or with `rng` of one draw. Rows count within `users`, which ascend."""
        model, posterior, inputs = self.fit.model, self.fit.posterior, served_inputs(self.fit)
        quantity = model.quantity(by)
        if users is not None and len(users) < self.fit.counts.shape[0]:
            posterior, inputs = restricted(model, posterior, inputs, user=users)  # type: ignore[assignment]
        return scorer(model, posterior if rng is None else _drawn(model, posterior, rng), inputs, quantity, self.loops)

    def similarity(self) -> Scorer:
        """With items for rows."""
        return cosines(self.fit, "item", self.loops)

    def own_values(
        self, rows: Positions, columns: Positions, tails: Sequence[float], is_present: bool
    ) -> dict[str, Floats] | None:
        """The columns of `predict`, where draws of the posterior do not give them."""
        return None

    def own_parts(self, by: str, row: int, column: int, by_item: Callable[[Fit], Floats] | None) -> Parts | None:
        """Those of `explain`, where the factors do not give them. `by_item` gives a member's parts by past item."""
        return None

    def own_vectors(
        self, by: str, rows: Positions, columns: Positions
    ) -> tuple[Floats, Floats, tuple[str, ...]] | None:
        """The users' and the items' vectors and what they leave out, where the score is no product of the sites."""
        return None


def scores_of(fit: Fit, loops: Loops = COMPILED) -> Scores:
    scores: Scores = (row_of(SCORES, fit.model) or Scores)(fit, loops)
    return scores


def cosines(fit: Fit, side: str, loops: Loops) -> Scorer:
    """Between the latent factors of two users, or of two items, averaged over draws."""
    require_factors(fit)
    parts = []
    for sites, loadings in with_loadings(fit, some_values(fit)):
        own, other = (sites["user_taste"], loadings) if side == "user" else (loadings, sites["user_taste"])
        # A factor's scale can move freely between the two sides, but their product cannot.
        amounts = own * other.sum(axis=0, dtype=float)
        parts.append((np.sign(amounts) * np.sqrt(shares(amounts**2, axis=1))).astype(np.float32))
    directions = np.ascontiguousarray(np.hstack(parts)) * len(parts) ** -0.5  # or taking one row would copy them all
    return partial(Product(dots=((directions, directions),)).among, loops)


def _drawn(model: Model, posterior: Posterior, rng: np.random.Generator) -> Posterior:
    if posterior.is_point:
        raise InputError("A point estimate has no uncertainty to explore. Fit a posterior, such as by cavi.")
    sites = dict(posterior.one_draw(rng))
    # A shut gate would tie a whole region at zero, so gates stay at their mean.
    for gate in sites.keys() & model.conditional_on.values():
        sites[gate] = np.mean([values[gate] for values in posterior.for_means()], axis=0)
    return Factorised({site: Point(values) for site, values in sites.items()})
