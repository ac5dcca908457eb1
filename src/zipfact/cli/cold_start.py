"""The commands that add users or items to a saved fit."""

from pathlib import Path
from typing import Annotated, Any

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.flags import Argument, Option
from zipfact.cli.inputs import load_fit, opened, read_counts, require_output
from zipfact.cli.output import print_facts, print_json
from zipfact.writing import sole_writer

Destination = Annotated[Path, Option("-o", "--output", help="Save the larger fit here. It may be MODEL itself.")]

_SECONDS_TO_WAIT = 60  # for another writer of the same fit: long enough for a fold-in, though not for a refit


def fold_in(
    saved: o.Saved,
    data: o.Data,
    output: Destination,
    rows: o.Rows,
    returning: Annotated[bool, Option("--returning", help="Also take known users, and add to their counts.")] = False,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Cold start: add the new users of DATA to a saved fit, without a refit."""
    require_output(output, data, rows.users, rows.friends)
    with sole_writer(output, _SECONDS_TO_WAIT):
        fitted = load_fit(saved, output)
        new = read_counts(data, rows, like=fitted.counts)
        _save(fitted, zf.fold_in(fitted, new, returning=returning, threads=threads, seed=seed), output, as_json)


def add_items(
    saved: o.Saved,
    items: Annotated[Path, Argument(metavar="ITEMS", help="A table of new items, with their tags and places.")],
    output: Destination,
    opening: o.Opening,
    tags: o.Tags = None,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Cold start: add new items to a saved fit, judged by their tags."""
    from zipfact.counts.attributes import listed_items

    require_output(output, items, tags)
    with sole_writer(output, _SECONDS_TO_WAIT):
        fitted = load_fit(saved, output)
        tables: Any = (
            path and opened(path, opening, fitted.counts.columns.get("item"), "tag") for path in (items, tags)
        )
        _save(fitted, zf.add_items(fitted, listed_items(*tables), threads=threads, seed=seed), output, as_json)


def _save(before: "zf.Fit", after: "zf.Fit", output: Path, as_json: bool) -> None:
    after.save(output)
    (users, items), (old_users, old_items) = after.counts.shape, before.counts.shape
    facts = {"users": users, "new_users": users - old_users, "items": items, "new_items": items - old_items}
    (print_json if as_json else print_facts)({**facts, "saved": str(output)})
