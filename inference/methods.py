"""The ways to fit a model, each with its own options."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self, get_args

from zipfact.errors import InputError, require_between, require_choice, require_whole

MAX_STEPS = 10_000_000  # of a chain's warm-up, and of its draws
_MAX_CELLS = 50_000_000
_LARGE_SWEEP = 50_000  # terms and latent values

Guide = Literal["mean-field", "low-rank", "full-rank", "point"]


@dataclass(frozen=True, kw_only=True)
class Method:
    name: ClassVar[str]
    updates: ClassVar[str | None] = None  # the closed-form method whose updates it runs, unless it is generic


@dataclass(frozen=True, kw_only=True)
class Ascent(Method):
    dtype: Literal["float32", "float64"] | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            require_choice("dtype", self.dtype, ("float32", "float64"))


@dataclass(frozen=True, kw_only=True)
class SVI(Ascent):
    """Closed-form stochastic inference. A step updates some users and then some items; a sweep visits each once.

    Attributes:
        batch: how many users, or items if those are more, a step takes.
        zeros: for models that visit every cell, how many of a node's zeros to sample, or "all" (set-based sampling).
        heap: also keep a list of the zeros likeliest to be exposed, and count those exactly.
        delay, forgetting: a node's step size is (delay + its visits)^−forgetting. The default forgetting is 0.6
            where zeros are sampled, and otherwise 0, since a node's target is then exact.
        hold: this many sweeps, by default half of them, pass before visits are counted beyond the first. For models
            that visit every cell, above 2 million cells, they have momentum and are by default at most 50 with the
            warm-up, and the default forgetting is 0.8.
    """

    name = updates = "svi"

    batch: int = 1024
    zeros: int | Literal["all"] = 128
    heap: bool = False
    delay: float = 1.0  # τ0
    hold: int | None = None
    forgetting: float | None = None  # κ

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole("batch", self.batch)
        if self.zeros != "all":
            require_whole("zeros", self.zeros, most=100_000)
        if self.delay != 0:
            require_between("delay", self.delay)
        if self.hold is not None:
            require_whole("hold", self.hold, least=0)
        if self.forgetting not in (None, 0, 1):
            require_between("forgetting, unless it is 0 or 1,", self.forgetting, 0.5, 1)


@dataclass(frozen=True, kw_only=True)
class CAVI(Ascent):
    """Closed-form coordinate ascent on the ELBO.

    Attributes:
        dtype: by default float32, unless the model, a prior shape below 0.05 or a huge count needs float64.
        size_limit: refuse a model that visits every cell on a table with more cells than this.
        overshoot: over-relaxation: take the latent factors past each update by this share of its step, from 0 up to 1.
            The ELBO still never falls. By default 0.8, and 0 below 30,000 pairs. 0 also turns annealing off.
    """

    name = updates = "cavi"

    size_limit: int = _MAX_CELLS
    overshoot: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole("size_limit", self.size_limit)
        if self.overshoot not in (None, 0):
            require_between("overshoot, unless it is 0,", self.overshoot, high=1)

    def overshoot_for(self, n_pairs: int) -> float:
        # A small table's sweeps cost little, and plain steps settle on its optimum more exactly.
        return float(0.8 * (n_pairs >= 30_000) if self.overshoot is None else self.overshoot)


@dataclass(frozen=True, kw_only=True)
class EM(Ascent):
    """A point estimate by closed-form steps that never lower the likelihood."""

    name = updates = "em"


@dataclass(frozen=True, kw_only=True)
class GenericSVI(Method):
    guide: Guide = "mean-field"
    learning_rate: float = 0.1
    particles: int = 1
    size_limit: int = 10_000_000

    def __post_init__(self) -> None:
        require_choice("guide", self.guide, get_args(Guide))
        require_between("learning_rate", self.learning_rate)
        require_whole("particles", self.particles, most=100_000)
        require_whole("size_limit", self.size_limit)


@dataclass(frozen=True, kw_only=True)
class NumPyroSVI(GenericSVI):
    """NumPyro's SVI: Adam on a Normal guide over the unconstrained sites. A sweep is one gradient step.

    Attributes:
        guide: "mean-field", "low-rank" or "full-rank" for the guide's covariance, or "point" for a mode.
        learning_rate: at the first step. It falls geometrically to a thirtieth of that at the last.
        particles: draws from the guide in each step.
        size_limit: refuse data with more cells, users and items than this in the likelihood.
    """

    name: ClassVar[str] = "numpyro-svi"


@dataclass(frozen=True, kw_only=True)
class PyroSVI(GenericSVI):
    """Pyro's SVI, with the options of `NumPyroSVI`."""

    name: ClassVar[str] = "pyro-svi"


@dataclass(frozen=True, kw_only=True)
class MCMC(Method):
    """`draws` and `warmup` are per chain. Each defaults to half of the fit's `sweeps`."""

    sweeps: ClassVar[int]

    chains: int = 4
    draws: int | None = None
    warmup: int | None = None
    size_limit: int = 200_000

    def __post_init__(self) -> None:
        require_whole("size_limit", self.size_limit)
        if self.chains is not None or type(self).chains is not None:
            require_whole("chains", self.chains, most=1000)
        if self.draws is not None:
            require_whole("draws", self.draws, most=MAX_STEPS)
        if self.warmup is not None:
            require_whole("warmup", self.warmup, least=0, most=MAX_STEPS)

    def lengths(self, sweeps: int | None) -> tuple[int, int]:
        """The warm-up and the draws of a chain."""
        sweeps = sweeps or self.sweeps
        return sweeps // 2 if self.warmup is None else self.warmup, self.draws or sweeps - sweeps // 2


@dataclass(frozen=True, kw_only=True)
class Gibbs(MCMC):
    """Gibbs sampling from the closed-form blocks, for whole counts. Each chain starts from its own short CAVI fit.

    The chains run until they have mixed or their budget ends, unless `draws` or the fit's `sweeps` sets their length.

    Attributes:
        chains: by default 4; or 2 from about 40,000 pairs, unless their length is set.
        budget: the most sweeps of a chain. By default 140 for each of the model's sites, or on small data up to 10,000.
        warmup: per chain. By default until the chains' log joints agree, or half of a set length.
        size_limit: as for `CAVI`.
    """

    name = updates = "gibbs"
    sweeps: ClassVar[int] = 2000
    sweeps_per_site: ClassVar[int] = 140  # of the budget, since more blocks mix more slowly

    chains: int = None  # type: ignore[assignment]  # None until `for_size`
    budget: int | None = None
    size_limit: int = _MAX_CELLS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget is not None:
            require_whole("budget", self.budget, least=(self.warmup or 1) + 1, most=MAX_STEPS)

    def for_size(self, size: int, sweeps: int | None) -> Self:
        """With its number of chains, given the size of a sweep. Each must warm up, so where that is dear, two do."""
        if self.budget and (self.draws or sweeps):
            raise InputError("draws or sweeps set the chains' length, so they have no use for a budget. Give only one.")
        return replace(self, chains=self.chains or (2 if size >= _LARGE_SWEEP and not (self.draws or sweeps) else 4))


@dataclass(frozen=True, kw_only=True)
class NUTS(MCMC):
    target_accept: float = 0.8
    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("target_accept", self.target_accept, high=1)
        require_whole("max_tree_depth", self.max_tree_depth, most=20)


@dataclass(frozen=True, kw_only=True)
class NumPyroNUTS(NUTS):
    """NumPyro's No-U-Turn sampler, with the chains spread over the fit's threads.

    Attributes:
        draws, warmup: per chain. Each defaults to half of the fit's `sweeps`.
        size_limit: refuse data with more cells, users and items than this in the likelihood.
    """

    name: ClassVar[str] = "numpyro-nuts"
    sweeps: ClassVar[int] = 1000


@dataclass(frozen=True, kw_only=True)
class PyroNUTS(NUTS):
    """Pyro's No-U-Turn sampler, with the options of `NumPyroNUTS`. It is far slower, so it defaults to less."""

    name: ClassVar[str] = "pyro-nuts"
    sweeps: ClassVar[int] = 600

    chains: int = 2


GENERIC: tuple[type[Method], ...] = (NumPyroSVI, NumPyroNUTS, PyroSVI, PyroNUTS)
