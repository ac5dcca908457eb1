"""The commands that answer from a saved fit: recommend and predict."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.output import require_output, write_rows

Output = Annotated[Path | None, Option("-o", "--output", help="Write to this file instead of printing.")]


def recommend(
    saved: o.Saved,
    more_users: Annotated[list[str] | None, Argument(metavar="", hidden=True)] = None,
    user: Annotated[list[str] | None, Option(metavar="ID ...", help="The id of one user, or of several.")] = None,
    users: Annotated[Path | None, Option(help="A file with a column user, and maybe region.")] = None,
    everyone: Annotated[bool, Option("--all", help="Every user.")] = False,
    n: Annotated[int, Option("-n", help="Items per user.")] = 10,
    region: Annotated[str | None, Option(help="Keep to the items of this region.")] = None,
    by: Annotated[str, Option(help="Rank by expected count (expected) or by taste.")] = "expected",
    include_seen: Annotated[bool, Option("--include-seen", help="Also offer items that the user has had.")] = False,
    output: Output = None,
    as_json: o.AsJson = False,
) -> None:
    """Print each user's best unseen items as CSV: user, rank, item, score."""
    if bool(user) + (users is not None) + everyone != 1 or (more_users and not user):
        raise zf.InputError("Say whom to recommend for with exactly one of --user ID, --users FILE and --all.")
    require_output(output, saved, users)
    fitted = zf.load(saved)
    ids, regions = (
        ([*user, *(more_users or ())] if user else None, region)
        if users is None
        else _read_users(users, fitted, region)
    )
    lists = zf.recommend(fitted, ids, n=n, region=regions, by=by, include_seen=include_seen)
    write_rows(lists, "recommendations", as_json, output)


def _read_users(path: Path, fitted: "zf.Fit", default_region: str | None) -> tuple[Any, Any]:
    """The users of a file, and for each the region given there, or else the default."""
    from zipfact.counts.cells import read_ids
    from zipfact.counts.headers import as_table

    as_fitted = fitted.counts.columns.get("user")
    table = as_table(path, names=[as_fitted])
    roles = table.roles({"user": as_fitted if as_fitted in table.frame else None, "region": None})
    codes, ids = read_ids(table, roles.get("user", table.frame.columns[0]), "user")
    if "region" not in roles:
        return ids[codes], default_region
    return ids[codes], [name or default_region for name in table.frame[roles["region"]]]


def predict(
    saved: o.Saved,
    pairs: Annotated[Path, Argument(metavar="PAIRS", help="A file with a user and an item on each row.")],
    of: Annotated[str, Option(help="value for the count itself, or rate, expected, taste, ...")] = "value",
    level: Annotated[float, Option(help="The probability that the interval holds.")] = 0.9,
    seed: o.Seed = 0,
    output: Output = None,
    as_json: o.AsJson = False,
) -> None:
    """Print a prediction and an interval for each pair as CSV: user, item, prediction, low, high."""
    require_output(output, saved, pairs)
    write_rows(zf.predict(zf.load(saved), pairs, of=of, level=level, seed=seed), "predictions", as_json, output)
