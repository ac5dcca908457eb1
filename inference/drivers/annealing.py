"""The warm-up of a long coordinate ascent: deterministic annealing, with momentum.

Under a prior shape below 1, exp E[log x] is far below the mean for a factor that a row has few counts in. Such a factor
is soon locked out, and the ELBO then creeps up for hundreds of sweeps as a few of them find their way back. So at first
the counts are split as if each shape were larger, and as if each factor had gone on moving. These sweeps may lower the
ELBO, and so come before the first that is counted.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from zipfact.inference.protocol import Updates

SWEEPS = 40
_MIN_PAIRS = 30_000  # a smaller table's sweeps cost little
_MIN_LIMIT = 5 * SWEEPS  # a fit that is allowed fewer sweeps is meant to be quick
# Chosen on validation splits. From about 1, softening erases the factors of a sparse table.
_SOFTENING, _LEAD = 0.35, 0.7


class Heat(NamedTuple):
    """As `Kernels.overshot_moments` takes them."""

    softening: float
    lead: float


def length(updates: Updates[Any], n_pairs: int, limit: int) -> int:
    """Of the warm-up before a fit of at most `limit` sweeps. On a GPU, compiling it would cost more than it saves."""
    pays = n_pairs >= _MIN_PAIRS and limit >= _MIN_LIMIT and not updates.kernels.traces
    return SWEEPS if updates.anneals and updates.overshoot and pays else 0


def heats(left: int) -> Iterator[Heat]:
    """For the last `left` sweeps. Momentum comes in slowly, or factors that begin ahead would crowd out the rest."""
    for sweep in range(SWEEPS - left, SWEEPS):
        yield Heat(_SOFTENING * (1 - sweep / SWEEPS), _LEAD * min(2 * (sweep + 1) / SWEEPS, 1))
