"""The stack: several recommenders, weighted by how well they rank pairs that were held out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from zipfact.counts.table import Counts
from zipfact.errors import InputError, require_choice, require_whole
from zipfact.models.bpf import BPF
from zipfact.models.core.base import FactorModel, Model
from zipfact.models.core.cells import Cells, Floats, Sites
from zipfact.models.core.observations import Poisson, ZeroModified
from zipfact.models.regional.model import Regional

MEMBERS = (
    *("factors", "least-squares", "item-item", "regional"),
    *("values", "tags", "words", "price", "friends", "popularity"),
)


@dataclass(frozen=True, kw_only=True)
class Stack(FactorModel):
    """The best lists without tuning: members are fitted, weighted on held-out pairs, and fitted again to all pairs.

    The quantity "expected" is the chance that a pair is present. The sites and the quantity "taste" are those of the
    member whose factors can be read: `Regional` where there are places, and otherwise the sampler's first chain.

    Attributes:
        factors: of the member "factors", which is Poisson factorization. By default chosen on the held-out pairs.
            The regional member takes no more.
        chains: over which that member is averaged. By default 12, and fewer on a large table or where they are weak.
        budget: about the most seconds to take. A member that would not fit into them is left out.
        members: those to try, by default all that the data allow. "popularity" always takes part.
    """

    name: ClassVar[str] = "stack"
    is_ensemble: ClassVar[bool] = True
    blended: ClassVar[tuple[str, ...]] = ("expected", "rate")

    factors: int = None  # type: ignore[assignment]  # until it is fitted
    chains: int | None = None
    budget: float | None = None
    members: tuple[str, ...] = MEMBERS
    # The name and the settings of the readable member, which the fit fills in.
    lead_settings: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def __post_init__(self) -> None:
        if self.factors is not None:
            super().__post_init__()
        if self.chains is not None:
            require_whole("chains", self.chains, most=1000)
        self._require_positive("budget")
        names = self.members.split(",") if isinstance(self.members, str) else self.members
        if not isinstance(names, list | tuple | set):
            raise InputError(f"members must be a list of names, such as ['factors', 'item-item'], not {names!r}.")
        object.__setattr__(self, "members", tuple(str(name).strip() for name in names))
        for name in self.members:
            require_choice("A member", name, MEMBERS)

    @cached_property
    def lead(self) -> FactorModel:
        """The member whose factors can be read. It sees only which pairs are stored."""
        settings = dict(self.lead_settings)
        return (Regional if settings.pop("name", None) == Regional.name else BPF)(**settings)

    @property
    def quantities(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.lead.quantities

    @property
    def sites(self) -> Mapping[str, tuple[str, ...]]:
        return self.lead.sites

    def sized_like(self, earlier: Model) -> Self:
        return self._filled(factors=earlier.factors) if isinstance(earlier, Stack) else self

    def axes(self, counts: Counts) -> dict[str, pd.Index]:
        return self.lead.axes(counts)

    def inputs(self, counts: Counts) -> dict[str, NDArray[Any]]:
        return self.lead.inputs(counts)

    def completed(self, counts: Counts) -> Counts:
        return self.lead.completed(counts)

    def for_newcomers(self, fitted: Counts, new: Counts) -> Counts:
        return self.lead.for_newcomers(fitted, new)

    def without_pairs(self, counts: Counts) -> Counts:
        return self.lead.without_pairs(counts)

    def declare(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "A stack is fitted in its own way, and has no program to sample, check or compare. Choose one model, "
            "such as hpf or regional (--model)."
        )

    program = declare

    def expected_at(self, sites: Sites, cells: Cells) -> Floats:
        """The chance that the pair is present."""
        chances: Floats = sites["blend"][0].chances(self.lead, sites, cells)
        return chances

    def taste_at(self, sites: Sites, cells: Cells) -> Floats:
        return self.lead.taste_at(sites, cells)

    def exposure_at(self, sites: Sites, cells: Cells) -> Floats:
        return self.lead.quantity("exposure")(sites, cells)

    def observation(self, sites: Sites, cells: Cells) -> Poisson:
        """Its rate is the chance of a pair times its mean size. The posterior alone gives only the lead's."""
        if "blend" not in sites:
            return self.lead.observation(sites, cells)
        chances, sizes = self.expected_at(sites, cells).astype(float), sites["blend"][0].sizes(sites, cells)
        return ZeroModified(chances * sizes.positive_mean, -np.log1p(-np.minimum(chances, 1 - 1e-9)), sizes)
