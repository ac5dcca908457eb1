"""What zipfact raises and warns with, and the checks of plain arguments that every layer shares."""

import math
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral, Real


class InputError(ValueError):
    """A mistake in the data or the settings. The message names the cause and the remedy."""


class InputWarning(UserWarning):
    """Input that was usable, but not all of it was used."""


class FitWarning(UserWarning):
    """A fit that finished, but should not be trusted as it stands."""


class ConvergenceWarning(FitWarning):
    """A fit that stopped before it had converged."""


def listing(values: Iterable[object], most: int = 12) -> str:
    """Quote the first few values, for a message."""
    shown = [repr(value) for value in islice(values, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def require_whole(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def require_between(name: str, value: object, low: float = 0.0, high: float = math.inf) -> None:
    """Both ends are excluded, so NaN and infinity never pass."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        span = "" if low == -math.inf else f" above {low:g}" if high == math.inf else f" between {low:g} and {high:g}"
        raise InputError(f"{name} must be a finite number{span}, not {value!r}.")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {listing(choices, most=30)}, not {value!r}.")
