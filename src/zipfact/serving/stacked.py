"""What a stack answers in its own way."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from zipfact.counts.table import Positions, as_binary
from zipfact.counts.withheld import history_of, seen_pairs
from zipfact.errors import FitWarning, InputError, listing
from zipfact.inference.fit import Fit, lead_of, served_inputs
from zipfact.inference.loops import Loops
from zipfact.inference.stack.blend import Blend, Block
from zipfact.inference.stack.likeness import likeness
from zipfact.inference.stack.weights import softened
from zipfact.models.core.cells import Cells, Floats, Grid
from zipfact.serving.latent_factors import shares
from zipfact.serving.scores import Parts, Scores, cosines
from zipfact.serving.scoring import Scorer, TileScores


class StackScores(Scores):
    """A member scores all items at once, so a block of users is worked out whole and then cut into tiles."""

    def __init__(self, fit: Fit, loops: Loops) -> None:
        super().__init__(fit, loops)
        assert isinstance(fit.affinity, Blend)
        self._blend, self._blended = fit.affinity, replace(fit.affinity.scores(fit.counts), loops=loops)

    def _sites(self) -> dict[str, Any]:
        return {**next(self.fit.posterior.for_means()), **served_inputs(self.fit), "blend": [self._blended]}

    def scorer(self, by: str, users: Positions | None = None, rng: np.random.Generator | None = None) -> Scorer:
        fit = self.fit
        quantity = fit.model.quantity(by)
        if by not in fit.model.blended:
            return Scores(lead_of(fit), self.loops).scorer(by, users, rng)
        sites = self._sites()
        if rng is not None:
            sites |= {**fit.posterior.one_draw(rng), "blend": [replace(self._blended, seed=int(rng.integers(2**63)))]}
        return _whole(lambda rows, columns: quantity(sites, Grid(rows if users is None else users[rows], columns)))

    def similarity(self) -> Scorer:
        of_lead = cosines(lead_of(self.fit), "item", self.loops)(np.arange(self.fit.counts.shape[1]))
        alike = likeness(self._blended, lambda items: of_lead(items)(slice(None)))
        return _whole(lambda rows, columns: alike(rows).take(columns, axis=1))

    def own_values(
        self, rows: Positions, columns: Positions, tails: Sequence[float], is_present: bool
    ) -> dict[str, Floats]:
        """The mean of a count that is 0 or else has its size; and given two `tails`, its quantiles as low and high."""
        sites, cells = self._sites(), Cells(rows, columns)
        chances = 1.0 if is_present else np.maximum(self.fit.model.expected_at(sites, cells), 1e-30, dtype=float)
        sizes, found = self._blended.sizes(sites, cells), {}
        for name, tail in zip(("low", "high"), tails, strict=False):
            among_present = 1 - (1 - tail) / chances
            found[name] = np.where(among_present > 0, sizes.quantile(among_present), 0)
        return {"prediction": chances * sizes.positive_mean, **found}

    def own_parts(self, by: str, row: int, column: int, by_item: Callable[[Fit], Floats] | None) -> Parts | None:
        """The members' weighted scores, scaled to make up the score of the pair."""
        fit, blend, sites, cell = self.fit, self._blend, self._sites(), Grid(np.array([row]), np.array([column]))
        if by not in fit.model.blended:
            return None
        block = Block(self._blended, fit.model.lead, sites, cell)
        members = {name: float((block.scores(name) * block.weight(name)).item()) for name in blend.members}
        members |= {"kin": lent} if (lent := float(block.from_kin().item())) else {}
        parts: Parts = {("member", name): part for name, part in members.items()}
        if by_item:
            past, of_items = block.seen.indices, np.zeros(block.seen.nnz)
            for name in blend.members:
                if name == "regional":
                    present = fit.model.for_newcomers(fit.counts, as_binary(fit.counts))
                    own = members[name] * shares(by_item(replace(lead_of(fit), counts=present))[:-1], axis=0)[:-1]
                elif (by_pair := self._blended.by_pair(name, row, column)) is not None:
                    own = by_pair * float(block.weight(name).item())
                else:
                    continue
                of_items += own
                parts["prior", None] = parts.get(("prior", None), 0) + parts.pop(("member", name)) - own.sum()
            parts |= {("item", id_): part for id_, part in zip(fit.counts.items[past], of_items.tolist(), strict=True)}
        total, score = sum(members.values()), float(fit.model.quantity(by)(sites, cell).item())
        scale = score / (total if total > 0 else float(softened(np.array(total), blend.mixes[0].link.softness)))
        parts = {key: part * scale for key, part in parts.items()}
        return parts if total > 0 else parts | {("other", None): score - total * scale}

    def own_vectors(
        self, by: str, rows: Positions, columns: Positions
    ) -> tuple[Floats, Floats, tuple[str, ...]] | None:
        counts, member = self.fit.counts, self._blend.least_squares
        if not member or by != "expected":
            return None
        if history_of(counts) == "none":
            raise InputError(
                "A stack's vectors follow from the users' items, and this fit has none. Use the whole fit."
            )
        others = tuple(name for name in self._blend.members if name != "least-squares")
        message = (
            f"A stack's score is no dot product. These are the vectors of its member least-squares, without "
            f"{listing(others)}. Rank what they find with Ranker.top(user, pool=)."
        )
        warnings.warn(message, FitWarning, stacklevel=3)
        items = np.pad(member.items.astype(np.float32), ((0, counts.shape[1] - len(member.items)), (0, 0)))
        return member.users(seen_pairs(counts, rows)), items[columns], others


def _whole(scores: Callable[[Positions, Positions], Floats]) -> Scorer:
    def block(columns: Positions, rows: Positions) -> TileScores:
        found = scores(rows, columns)
        return lambda run: found[:, run]

    return lambda columns: partial(block, columns)
