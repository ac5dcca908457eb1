"""A program's data made smaller, since a lot of data hides a mistake in a prior."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from zipfact.errors import InputError, listing
from zipfact.inference.elementwise.programs import Program, converted, open_program

_MIN_LARGE = 12  # the length from which an axis is cut, and the size from which values are shrunk
_MAX_SMALL = 3  # the length of an axis that is cut, and the size up to which values are kept
# What a user's function raises on data of other sizes than those that are written into it.
MISFITS = (ValueError, LookupError, TypeError, RuntimeError, AssertionError, ArithmeticError)


class Cut(NamedTuple):
    """How to make data smaller.

    Attributes:
        lengths: the new length for each old one. A whole number among the data that equals one is taken for a length.
        shrinks: large values are brought near 5, keeping their order, their sign and whether they are whole.
    """

    lengths: Mapping[int, int]
    shrinks: bool

    def of(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: self.of(value) for name, value in data.items()}
        if type(data) in (list, tuple):
            return type(data)(map(self.of, data[: self.lengths.get(len(data))]))
        if type(data) is int and data in self.lengths:
            return self.lengths[data]
        if type(data) in (int, float):
            return self.of(np.array(data)).item()
        if not isinstance(data, np.ndarray):
            return data
        kept = np.array(data[tuple(slice(self.lengths.get(length)) for length in data.shape)])
        if not self.shrinks or kept.dtype.kind not in "iuf":
            return kept
        with np.errstate(all="ignore"):
            sizes = _MAX_SMALL + np.log10(np.abs(kept) / _MAX_SMALL)
            shrunk = np.sign(kept) * np.where(kept % 1 == 0, np.ceil(sizes), sizes)
        return np.where(np.abs(kept) > _MAX_SMALL, shrunk, kept).astype(kept.dtype)

    def halfway(self) -> "Cut":
        return Cut({old: old if new == old else old // 2 for old, new in self.lengths.items()}, shrinks=False)


def smaller_programs(program: Program, shrinks: bool) -> Iterator[tuple[Cut, Program]]:
    """On a few rows of every long axis, then of the longest alone, then on all rows: each that the program accepts.

    Data that is little already comes back as it is.
    """
    arrays = list(_arrays(converted(program.data, np.asarray)))
    # A few rows are enough to take a probability to 0 or 1, where no mistake shows.
    least = _MAX_SMALL + 1 if shrinks and any(site.states for site in program.latent.values()) else _MIN_LARGE
    long = sorted({length for array in arrays for length in array.shape if length >= least})
    shrinks &= any((np.abs(array) >= least).any() for array in arrays if array.dtype.kind in "iuf")
    sizes = {length: length for site in program.latent.values() for length in site.shape}
    for chosen in dict.fromkeys([tuple(long), tuple(long[-1:]), ()]):
        cut = Cut(sizes | dict.fromkeys(chosen, _MAX_SMALL), shrinks)
        if not (chosen or shrinks):
            yield from [(cut, program)] * (max(long, default=0) < _MIN_LARGE)
        elif (smaller := reopened(program, cut)) is not None:
            yield cut, smaller


def reopened(program: Program, cut: Cut) -> Program | None:
    """None if the program cannot take that data, as when its sizes are written into it."""
    try:
        smaller = open_program(program.function, cut.of(converted(program.data, np.asarray)))
    except InputError:
        return None
    return smaller if smaller.sites.keys() <= program.sites.keys() else None


def untried_notes(names: list[str]) -> list[str]:
    note = (
        f"{listing(names)} could not be tried on less data, where a mistake in a prior shows best. "
        "For that, the program and your functions must take every size and value from the data."
    )
    return [note] if names else []


def _arrays(data: Any) -> Iterator[Any]:
    if isinstance(data, Mapping | list | tuple):
        yield np.zeros(0 if isinstance(data, Mapping) else len(data))
        for value in data.values() if isinstance(data, Mapping) else data:
            yield from _arrays(value)
    elif isinstance(data, np.ndarray | int | float):
        yield np.asarray(data)
