"""Whether Markov chains agree, judged on quantities that do not depend on the order or scale of the factors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import ndtri

from zipfact.counts.table import Counts, Positions
from zipfact.inference.posterior.kinds import Draws
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Cells, Floats, Sites

LOG_JOINT = "lp"
LARGEST_R_HAT = 1.05
MAX_CELLS = 2_000
MIN_DRAWS = 8
_MONITORED = 250  # cells, or entries of each site
# Among hundreds of a factor model's cells some exceed any bound by chance, so its bounds are by quantile.
_FACTOR_R_HATS = {0.75: LARGEST_R_HAT, 0.9: 1.1, 1.0: 1.5}
_LOG_JOINT_R_HAT = 1.1
# Chains sit in different modes if their means differ by this many times more, in variance, than their own halves do.
_MODE_RATIO = 10
_MAX_DRAWS = 2_000  # of a chain; longer ones are thinned, which can only understate the ESS


class Mixing(NamedTuple):
    r_hat: float  # the largest over the monitored quantities
    ess: float  # the smallest bulk effective sample size
    divergences: int
    unmixed: float  # the share of them with an R-hat above 1.05
    agree: bool
    has_modes: bool = False  # they disagree, though each is steady
    is_level: bool = True  # their log joints agree, and do not drift


def has_cells(model: Model) -> bool:
    return "rate" in model.quantities


def has_latent_users(model: Model) -> bool:
    """As a factor model has, whose cells then differ in thousands of ways."""
    return any("user" in axes for axes in model.sites.values())


def probe_cells(counts: Counts, most: int = MAX_CELLS) -> tuple[Positions, Positions]:
    """Every cell of a small table; of a large one, a fixed uniform sample."""
    rows, columns = np.unravel_index(_some(counts.shape[0] * counts.shape[1], most), counts.shape)
    return rows, columns


def _some(size: int, most: int) -> Positions:
    return np.sort(np.random.default_rng(0).choice(size, min(size, most), replace=False))


def monitored(model: Model, counts: Counts) -> Callable[[Sites], Floats]:
    """From a draw to the rate and the expected count of some cells; or, without a table, some entries of each site."""
    if not has_cells(model):
        # A discrete site that seldom changes would have a poor R-hat however well the chains mix.
        shapes = model.site_shapes(counts)
        entries = {
            site: _some(int(np.prod(shapes[site])), _MONITORED) for site in getattr(model, "compared", ()) or shapes
        }
        return lambda sites: np.concatenate([np.ravel(sites[site])[at] for site, at in entries.items()])
    cells, inputs = Cells(*probe_cells(counts, _MONITORED)), model.inputs(counts)
    return lambda sites: np.concatenate([at({**sites, **inputs}, cells) for at in (model.rate_at, model.expected_at)])


def mixing(model: Model, counts: Counts, posterior: Draws) -> Mixing:
    divergences = int(np.sum(posterior.statistics.get("diverging", 0)))
    trace = _trace(model, counts, posterior)
    values = trace[:, :, :-1]
    # Many models make the two quantities equal, or give all cells the same value.
    values = values[:, :, np.unique(values.sum(axis=(0, 1)), return_index=True)[1]]
    values = values[:, :, np.ptp(values, axis=(0, 1)) > 0]
    if trace.shape[1] < MIN_DRAWS or not values.size:
        return Mixing(np.nan, np.nan, divergences, np.nan, agree=False)
    each, bounds = r_hat(values), _FACTOR_R_HATS if has_latent_users(model) else {1.0: LARGEST_R_HAT}
    unmixed, is_level = each > LARGEST_R_HAT, not r_hat(trace[:, :, -1:])[0] > _LOG_JOINT_R_HAT
    agree = is_level and all(np.mean(each <= bound) >= share for share, bound in bounds.items())
    has_modes = not agree and in_different_modes(values[:, :, unmixed])
    figures = float(each.max()), float(ess(values).min()), divergences, float(unmixed.mean())
    return Mixing(*figures, agree, has_modes, is_level)


def _trace(model: Model, counts: Counts, posterior: Draws) -> Floats:
    """Shape (n_chains, n_draws, n_monitored + 1), with the log joint last."""
    if (trace := posterior.monitor.get("trace")) is not None:
        return trace[:, :: -(-trace.shape[1] // _MAX_DRAWS)].astype(float)
    places, watch = range(0, posterior.length, -(-posterior.length // _MAX_DRAWS)), monitored(model, counts)
    values = [
        [watch({site: drawn[chain, at] for site, drawn in posterior.sites.items()}) for at in places]
        for chain in range(posterior.chains)
    ]
    log_joint = posterior.statistics.get(LOG_JOINT, np.zeros((posterior.chains, posterior.length)))
    return np.dstack([values, log_joint[:, places]]).astype(float)


def how_it_ended(model: Model, counts: Counts, posterior: Draws) -> str:
    """Whether the chains mixed or ran out of sweeps, as a clause."""
    found, (_, length, budget) = mixing(model, counts, posterior), posterior.monitor.get("sweeps", (0, 0, 0))
    if found.agree:
        return f"its chains mixed in {length:,} sweeps each" if length else "its chains agree"
    words = "its chains sit in different modes" if found.has_modes else "its chains do not agree"
    if length:
        words += f" after {'their whole budget of ' * int(length == budget)}{length:,} sweeps each"
    if not found.unmixed > 0:
        return words
    return f"{words} (R-hat is above {LARGEST_R_HAT} for {found.unmixed:.0%} of the monitored quantities)"


def r_hat(values: Floats) -> Floats:
    """Rank-normalised and folded split R-hat (Vehtari and others, 2021), from shape (n_chains, n_draws, n_quantities).

    ArviZ gives the same, one quantity at a time, which would take longer than a short run.
    """
    halves = _halves(values)
    both = (_split_r_hat(_normal_scores(one)) for one in (halves, np.abs(halves - np.median(halves, axis=(0, 1)))))
    largest: Floats = np.fmax(*both)
    return largest


def ess(values: Floats) -> Floats:
    """The bulk effective sample size of the same."""
    return _ess(_normal_scores(_halves(values)))


def in_different_modes(values: Floats) -> bool:
    """Whether in most of these quantities the chains lie further apart than slow wandering would leave them."""
    if len(values) < 2 or not values.size:
        return False
    means = _halves(values).mean(axis=1).reshape(2, len(values), -1)
    apart, wandering = 2 * means.mean(axis=0).var(axis=0, ddof=1), means.var(axis=0, ddof=1).mean(axis=0)
    return bool(np.mean(apart > _MODE_RATIO * wandering) > 0.5)


def _halves(values: Floats) -> Floats:
    half = values.shape[1] // 2
    return np.concatenate([values[:, :half], values[:, -half:]])


def _normal_scores(values: Floats) -> Floats:
    """Of the ranks within each quantity. Ties share their mean rank."""
    flat = np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T)
    order, size = np.argsort(flat, axis=1), flat.shape[1]
    is_new, places = np.diff(np.take_along_axis(flat, order, 1), axis=1, prepend=np.nan) != 0, np.arange(size)
    first = np.maximum.accumulate(np.where(is_new, places, 0), axis=1)
    last = np.minimum.accumulate(np.where(np.roll(is_new, -1, axis=1), places, size)[:, ::-1], axis=1)[:, ::-1]
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))[first + last], 1)
    return scores.T.reshape(values.shape)


@np.errstate(divide="ignore", invalid="ignore")
def _split_r_hat(halves: Floats) -> NDArray[Any]:
    between, within = halves.mean(axis=1).var(axis=0, ddof=1), halves.var(axis=1, ddof=1).mean(axis=0)
    return np.asarray(np.sqrt(1 - 1 / halves.shape[1] + between / within))


@np.errstate(divide="ignore", invalid="ignore")
def _ess(halves: Floats) -> Floats:
    """By Geyer's initial monotone sequence."""
    n_chains, length = halves.shape[:2]
    means, padded = halves.mean(axis=1, keepdims=True), scipy.fft.next_fast_len(2 * length)
    power = (np.abs(scipy.fft.rfft(halves - means, padded, axis=1)) ** 2).mean(axis=0)
    covariances = scipy.fft.irfft(power, padded, axis=0)[: length // 2 * 2] / length
    within = covariances[0] * length / (length - 1)
    correlations = 1 - (within - covariances) / (covariances[0] + means[:, 0].var(axis=0, ddof=1))
    correlations[0] = 1
    pairs = np.maximum(np.minimum.accumulate(correlations[::2] + correlations[1::2]), 0)
    size: Floats = n_chains * length / np.maximum(2 * pairs.sum(axis=0) - 1, 1 / np.log10(n_chains * length))
    return size
