"""Which column of a long table holds what: by name, by position where there is nothing to choose, or not at all."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from zipfact.counts import columns
from zipfact.counts.columns import Table, as_numbers, first_cells, has_word, holds_amounts, is_time_name

NO_VALUE = "none"  # in place of the value's column: each row counts 1

_MEASURES = "price|cost|revenue|fee|usd|eur|gbp|age|latitude|longitude|lat|lon|offset|rank"
_LABELS = r"\w*id|index|unnamed|code|zip|zipcode|postcode"
_DATE_OR_CLOCK = re.compile(r"\b(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ](\d\d?|[A-Za-z]{3,})[-/. ]\d\d|\d\d?:\d\d\b)")
_OR_WIDE = " If it has a column for each item, say --wide; if one for each user, --wide --transpose."


def long_table_roles(table: Table, *, needs_value: bool = True, **given: Hashable | None) -> dict[str, Hashable]:
    """Find the user and the item, and the value and item attributes where there are any.

    Args:
        needs_value: if not, as for a list of pairs, a value that is in doubt is left out and not asked for.
    """
    if table.layout is not None:
        return {role: role for role in table.frame.columns}
    wanted = {**dict.fromkeys(("user", "item", "value", *columns.ATTRIBUTES)), **given}
    is_told = wanted["value"] is not None
    if str(wanted["value"]).casefold() == NO_VALUE if is_told else not needs_value and len(table.named("value")) > 1:
        del wanted["value"]
    found = table.roles(wanted)
    lacks_value = "value" in wanted and "value" not in found
    if missing := [role for role in ("user", "item") if role not in found]:
        ids = _ids_by_position(table, found, missing, lacks_value, is_told)
        found = {role: name for role, name in found.items() if name not in ids} | dict(zip(missing, ids, strict=True))
    spare = _spare(table, found)
    if lacks_value and (numbers := [name for name in spare if _could_be_value(table, name)]):
        place = list(table.frame.columns).index
        follows_ids = place(numbers[0]) == 1 + max(place(found["user"]), place(found["item"]))
        is_last_left = len(spare) == 1 and None not in (wanted["user"], wanted["item"])
        if (follows_ids or is_last_left) and _is_at_most_a_time(table, [name for name in spare if name != numbers[0]]):
            found["value"] = numbers[0]
        elif needs_value:
            raise table.unsettled("Cannot tell which column is the value", ["value"], _OR_WIDE * (len(numbers) > 1))
    return {role: found[role] for role in wanted if role in found}


def time_columns(table: Table, roles: Mapping[str, Hashable]) -> list[Hashable]:
    return [name for name in _spare(table, roles) if _is_time(table, name)]


def identified(table: Table, *ids: Hashable) -> Table:
    """The table without the rows in which one of these columns is blank, if that was asked for."""
    if not table.drop_missing_ids or table.layout is not None:
        return table
    lacking = (table.frame[list(ids)].astype(object).to_numpy(na_value="") == "").any(axis=1)
    note = f"left out {lacking.sum():,} of {len(lacking):,} rows, which lack an id"
    return replace(table, frame=table.frame[~lacking], notes=(*table.notes, note)) if lacking.any() else table


def _ids_by_position(
    table: Table, found: Mapping[str, Hashable], missing: list[str], lacks_value: bool, is_told: bool
) -> list[Hashable]:
    """The first free columns, if nothing follows them but a number and a time. A title may serve as an id."""
    names = list(table.frame.columns)
    has_title = "item" in missing or found.get("title") == names[0]
    free = _spare(table, {role: name for role, name in found.items() if role != "title" or not has_title})
    free = [name for name in free if not is_time_name(name) and not has_word(name, _MEASURES)]
    ids, rest = free[: len(missing)], free[len(missing) :]
    if len(ids) < len(missing):
        raise table.unsettled(f"There is no {missing[len(ids)]} column", missing, _OR_WIDE)
    if lacks_value and rest and _could_be_value(table, rest[0]):
        rest = rest[1:]
    # A log without a header starts with its user and item, so once the value is told its later columns do not matter.
    is_log = is_told and not table.has_header and {*ids} <= {*names[:2]} and not table.frame[names[0]].is_unique
    come_first = "value" not in found or names.index(ids[-1]) < names.index(found["value"])
    if come_first and all(_could_be_id(table, name) for name in ids) and (is_log or _is_at_most_a_time(table, rest)):
        return ids
    unsure = [*missing, *["value"] * lacks_value]
    raise table.unsettled(f"Cannot tell which column is the {' and which the '.join(unsure)}", unsure, _OR_WIDE)


def _spare(table: Table, found: Mapping[str, Hashable]) -> list[Hashable]:
    """The columns that have no role, but for row numbers."""
    return [name for name in table.frame.columns if name not in found.values() and not columns.is_row_number(name)]


def _could_be_value(table: Table, name: Hashable) -> bool:
    is_other = is_time_name(name) or has_word(name, f"{_MEASURES}|{_LABELS}")
    is_tally = has_word(name, "counts?|n|num|visits|plays|rating")  # as in plays_per_day
    return (is_tally or not is_other) and holds_amounts(table.frame[table.column(name)])


def _could_be_id(table: Table, name: Hashable) -> bool:
    """Times and fractions are none."""
    cells = first_cells(table.frame[table.column(name)])
    return not (cells and (all(map(_DATE_OR_CLOCK.search, cells)) or (np.modf(as_numbers(cells))[0] > 0).mean() > 0.5))


def _is_time(table: Table, name: Hashable) -> bool:
    """By its name or by its dates; without a name, also by the size of its numbers."""
    cells = first_cells(table.frame[table.column(name)])
    is_large = str(name).isdigit() and (as_numbers(cells) >= columns.SMALLEST_TIME).all()
    return is_time_name(name) or bool(cells and (is_large or all(map(_DATE_OR_CLOCK.search, cells))))


def _is_at_most_a_time(table: Table, names: list[Hashable]) -> bool:
    return len(names) < 2 and all(_is_time(table, name) for name in names)
