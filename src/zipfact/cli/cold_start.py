"""The commands that add users or items to a saved fit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.building import read_counts
from zipfact.cli.output import print_facts, print_json, require_output

Destination = Annotated[Path, Option("-o", "--output", help="Save the larger fit here. It may be MODEL itself.")]


def fold_in(
    saved: o.Saved,
    data: o.Data,
    output: Destination,
    returning: Annotated[bool, Option("--returning", help="Also take known users, and add to their counts.")] = False,
    users: o.Users = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    wide: o.Wide = None,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Add the new users of DATA to a saved fit, without a refit."""
    flags = dict(locals())
    require_output(output, data, users)
    fitted = zf.load(saved)
    new = read_counts(flags, like=fitted.counts)
    _save(fitted, zf.fold_in(fitted, new, returning=returning, threads=threads, seed=seed), output, as_json)


def add_items(
    saved: o.Saved,
    items: Annotated[Path, Argument(metavar="ITEMS", help="A table of new items, with their tags and places.")],
    output: Destination,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Add new items to a saved fit, judged by their tags."""
    require_output(output, items)
    fitted = zf.load(saved)
    _save(fitted, zf.add_items(fitted, items, threads=threads, seed=seed), output, as_json)


def _save(before: "zf.Fit", after: "zf.Fit", output: Path, as_json: bool) -> None:
    after.save(output)
    (users, items), (old_users, old_items) = after.counts.shape, before.counts.shape
    facts = {"users": users, "new_users": users - old_users, "items": items, "new_items": items - old_items}
    (print_json if as_json else print_facts)({**facts, "saved": str(output)})
