"""A comparison in plain words. A method is graded by its worst entries, which a median would hide."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from zipfact.comparisons.diagnostics.agreement import BATCHES, Gaps, Moments, agreement
from zipfact.inference.posterior.mixing import Mixing
from zipfact.models.core.cells import Floats

NO_VERDICT = "No verdict"
_MIN_CORRELATION = 0.9
# How far an entry may be off, in the reference's sds and as a ratio of sds. It holds for every entry of a site, and for
# the median cell. Among thousands of cells every approximation misses some, so only a gross miss of one is named.
_ERROR, _RATIO = 0.5, 1.1
_GROSS_ERROR, _GROSS_RATIO = 2.0, 3.0
_FALSE_ALARMS = 0.01  # at most, for the Monte Carlo error of all the entries together
_MAX_NAMED = 3

Grade = Literal["good", "caution", "problem"]


class Entries(NamedTuple):
    """Some cells, or the entries of some sites, with each method's posterior of them."""

    names: Sequence[str]
    moments: Mapping[str, Moments]
    are_cells: bool = False


class Chains(NamedTuple):
    mixing: Mixing
    alike: float  # the least correlation of two chains' means in the cells, or NaN if that says nothing


def doubts(table: pd.DataFrame, chains: Mapping[str, Chains]) -> tuple[list[str], list[str]]:
    """The methods that can be judged against the last, and notes on what cannot or should be doubted.

    Chains that have not mixed may still give much the same means. Their pooled draws then count, with the distance
    between the chains as their error.
    """
    reference, notes, troubles = table.index[-1], [], {}
    for method, (mixing, alike) in chains.items():
        if np.isnan(mixing.r_hat):
            troubles[method] = "are too short or stuck"
        elif not mixing.agree:
            trouble = f"{'sit in different modes' if mixing.has_modes else 'have not mixed'} (R-hat {mixing.r_hat:.3f})"
            if alike >= _MIN_CORRELATION:
                notes.append(
                    f"The chains of {method} {trouble}, but their means correlate {alike:.3f} or more. So they are "
                    "pooled, and no difference counts that is smaller than those between them."
                )
            else:
                troubles[method] = trouble + f", and their means correlate only {alike:.2f}" * (not np.isnan(alike))
    if reference in troubles:
        scores = " The held-out scores can still be compared." * bool(table["held_out_lpd"].notna().any())
        advice = (
            "Try fewer factors or a more informative prior" if chains[reference].mixing.has_modes else "Try more draws"
        )
        return [], [f"{NO_VERDICT}: the chains of {reference} {troubles[reference]}. {advice}.{scores}"]
    if np.isnan(table.loc[reference, "sd_ratio"]):
        return [], [f"{NO_VERDICT}: {reference} is a point estimate. Put a method with a posterior last."]
    notes += [] if reference in chains else [f"The reference, {reference}, is itself an approximation."]
    for method, count in table.loc[table["divergences"] > 0, "divergences"].items():
        notes.append(f"{method} had {count:.0f} divergent transitions; a higher target_accept may help.")
    notes += [f"{NO_VERDICT} on {method}: its own chains {trouble}." for method, trouble in troubles.items()]
    return [method for method in table.index[:-1] if method not in troubles], notes


def verdict(method: str, reference: str, groups: Sequence[Entries]) -> tuple[Grade, str]:
    """Medians are of the first group. Nothing counts that the Monte Carlo error of the draws could explain."""
    each = [Gaps.of(group.moments[method], group.moments[reference]) for group in groups]
    gaps, names = Gaps(*map(np.concatenate, zip(*each, strict=True))), [name for one in groups for name in one.names]
    is_cell = np.repeat([group.are_cells for group in groups], [len(group.names) for group in groups])
    chance = stats.t.isf(_FALSE_ALARMS / (4 * len(names)), BATCHES - 1)
    far = gaps.error - chance * gaps.error_se > np.where(is_cell, _GROSS_ERROR, _ERROR)
    uneven = np.abs(gaps.log_ratio) - chance * gaps.log_ratio_se > np.log(np.where(is_cell, _GROSS_RATIO, _RATIO))

    error, error_se, log_ratio, log_ratio_se = (float(np.median(part)) for part in each[0])
    correlation = agreement(groups[0].moments[method], groups[0].moments[reference]).correlation
    differ = error > 3 * error_se and (error >= _ERROR or (groups[0].are_cells and correlation < _MIN_CORRELATION))
    means = f"The means of {method} {'differ from' if differ or far.any() else 'agree with'} those of {reference}"
    if far.any():
        means += f"{', most' if differ else ''} {_worst(names, far, gaps.error, 'by {:.1f} sds'.format)}"

    widths = [_width(log_ratio)] if abs(log_ratio) > max(np.log(_RATIO), 3 * log_ratio_se) else []
    if uneven.any():
        widths = [*(f"{width} in the median" for width in widths), _worst(names, uneven, gaps.log_ratio, _width)]
    spread = f"its intervals are {', and '.join(widths) or 'about as wide'}"
    grade: Grade = "problem" if differ or far.any() else "caution" if widths or np.isnan(log_ratio) else "good"
    if (uneven & ~is_cell & (gaps.log_ratio < -np.log(_GROSS_RATIO))).any():
        grade = "problem"
    return grade, f"{means}; {'it has no intervals' if np.isnan(log_ratio) else spread}."


def _worst(names: Sequence[str], chosen: Floats, sizes: Floats, spell: Callable[[float], str]) -> str:
    order = sorted(np.flatnonzero(chosen).tolist(), key=lambda at: -abs(sizes[at]))
    named, rest = [f"{spell(sizes[at])} at {names[at]}" for at in order[:_MAX_NAMED]], len(order) - _MAX_NAMED
    return joined(named + [f"less so at {rest:,} more"] * (rest > 0))


def _width(log_ratio: float) -> str:
    times = np.exp(abs(log_ratio))
    by = f"{times:,.{int(times < 10)}f} times" if times >= 2 else f"{abs(np.expm1(log_ratio)):.0%}"
    return f"{by} {'wider' if log_ratio > 0 else 'narrower'}"


def joined(words: Sequence[str], last: str = "and") -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} {last} {words[-1]}"
