"""What a stack answers in its own way: the parts of a score, and the interval of a count."""

from collections.abc import Hashable, Sequence

import numpy as np

from zipfact.counts.table import Positions
from zipfact.inference.fit import Fit, lead_of, served_inputs
from zipfact.inference.stack.blend import Blend, Block
from zipfact.inference.stack.weights import softened
from zipfact.models.core.cells import Cells, Floats, Grid, Sites

Parts = dict[tuple[str, Hashable], float]  # by source and name


def blend_of(fit: Fit) -> Blend:
    assert isinstance(fit.affinity, Blend)
    return fit.affinity


def served_sites(fit: Fit) -> Sites:
    return {**next(fit.posterior.for_means()), **served_inputs(fit)}


def predicted_counts(
    fit: Fit, rows: Positions, columns: Positions, tails: Sequence[float], is_present: bool
) -> dict[str, Floats]:
    """The mean of a count that is 0 or else has its size; and given two `tails`, its quantiles as low and high."""
    sites, cells = served_sites(fit), Cells(rows, columns)
    chances = 1.0 if is_present else np.maximum(fit.model.expected_at(sites, cells), 1e-30, dtype=float)
    sizes, found = blend_of(fit).scores(fit.counts).sizes(sites, cells), {}
    for name, tail in zip(("low", "high"), tails, strict=False):
        among_present = 1 - (1 - tail) / chances
        found[name] = np.where(among_present > 0, sizes.quantile(among_present), 0)
    return {"prediction": chances * sizes.positive_mean, **found}


def score_parts(fit: Fit, row: int, column: int, of_lead: Floats | None) -> Parts:
    """By member; or by the user's items, given each one's share, and last the prior's, in the lead's score.

    The members' weighted scores are scaled to make up the chance of the pair.
    """
    blend, sites, cell = blend_of(fit), served_sites(fit), Grid(np.array([row]), np.array([column]))
    blended, chance = blend.scores(fit.counts), float(fit.model.expected_at(sites, cell).item())
    block = Block(blended, lead_of(fit).model, sites, cell)
    members = {name: float((block.scores(name) * block.weight(name)).item()) for name in blend.members}
    members |= {"kin": lent} if (lent := float(block.from_kin().item())) else {}
    parts: Parts = {("member", name): part for name, part in members.items()}
    if of_lead is not None:
        past, by_item = block.seen.indices, np.zeros(block.seen.nnz)
        for name in blend.members:
            if name == "regional":
                own = members[name] * of_lead[:-1]
            elif (own := blended.by_pair(name, row, column)) is None:  # type: ignore[assignment]
                continue
            else:
                own = own * float(block.weight(name).item())
            by_item += own
            parts["prior", None] = parts.get(("prior", None), 0) + parts.pop(("member", name)) - own.sum()
        parts |= {("item", id_): part for id_, part in zip(fit.counts.items[past], by_item.tolist(), strict=True)}
    total = sum(members.values())
    scale = chance / (total if total > 0 else float(softened(np.array(total), blend.mixes[0].link.softness)))
    parts = {key: part * scale for key, part in parts.items()}
    return parts if total > 0 else parts | {("other", None): chance - total * scale}
