"""The commands that answer from a saved fit."""

from pathlib import Path
from typing import Annotated, Any, cast

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.flags import Argument, Option
from zipfact.cli.inputs import load_fit, opened, require_output
from zipfact.cli.output import print_facts, print_json, write_rows
from zipfact.errors import require_choice

Output = Annotated[Path | None, Option("-o", "--output", help="Write to this file instead of printing.")]
MoreIds = Annotated[list[str] | None, Argument(metavar="ID ...")]
UserIds = Annotated[list[str] | None, Option(metavar="ID ...", help="The id of one user, or of several.")]
Region = Annotated[str | None, Option(help="Keep to the items of this region.")]
Tags = Annotated[list[str] | None, Option("--tag", help="Keep to the items with this tag. Repeat it to allow more.")]
Pool = Annotated[Path | None, Option(help="A file with a column item: choose only among these.")]
By = Annotated[str, Option(help="The score: the expected count (expected), or the latent factors' part alone (taste).")]


def recommend(
    saved: o.Saved,
    more_users: MoreIds = None,
    *,
    user: UserIds = None,
    users: Annotated[Path | None, Option(help="A file with a column user, and maybe region, or lat and lon.")] = None,
    everyone: Annotated[bool, Option("--all", help="Every user.")] = False,
    n: Annotated[int, Option("-n", help="Items per user.")] = 10,
    region: Region = None,
    near: Annotated[str | None, Option(metavar="LAT,LON", help="Keep to the items within --radius of here.")] = None,
    radius: Annotated[float | None, Option(metavar="KM", help="Around --near, or each point of --users.")] = None,
    tags: Tags = None,
    pool: Pool = None,
    block: Annotated[Path | None, Option(help="A file with a column item, and maybe user: never offer these.")] = None,
    by: By = "expected",
    include_seen: Annotated[bool, Option("--include-seen", help="Also offer items that the user has had.")] = False,
    explore: Annotated[bool, Option("--explore", help="Rank by one posterior draw (Thompson sampling).")] = False,
    seed: Annotated[int | None, Option(help="Of that draw. By default each run makes a new one.")] = None,
    opening: o.Opening,
    threads: o.Threads = None,
    output: Output = None,
    as_json: o.AsJson = False,
) -> None:
    """Print each user's best unseen items as CSV: user, rank, item, score."""
    from zipfact.cli import requests

    if bool(user) + (users is not None) + everyone != 1 or (more_users and not user):
        raise zf.InputError("Say whom to recommend for with exactly one of --user ID, --users FILE and --all.")
    require_output(output, saved, users, pool, block)
    fitted = load_fit(saved, output)
    asked: dict[str, Any] = {
        "users": [*user, *(more_users or ())] if user else None,
        "region": region,
        "near": None if near is None else requests.as_point(near),
    }
    if users is not None:
        asked = requests.read_users(
            users, opening, fitted.counts, region, asked["near"], with_points=radius is not None
        )
    lists = zf.recommend(
        fitted,
        **asked,
        n=n,
        radius=radius,
        tags=tags or None,
        by=by,
        pool=None if pool is None else requests.read_pool(pool, opening, fitted.counts),
        block=() if block is None else requests.read_block(block, opening, fitted.counts),
        include_seen=include_seen,
        explore=explore,
        seed=seed,
        threads=threads,
    )
    write_rows(lists, "recommendations", as_json, output)


def predict(
    saved: o.Saved,
    pairs: Annotated[Path, Argument(metavar="PAIRS", help="A file with a user and an item on each row.")],
    opening: o.Opening,
    of: Annotated[str, Option(help="value for the count itself, or rate, expected, taste, ...")] = "value",
    level: Annotated[float | None, Option(help="The probability of the interval, by default 0.9.")] = None,
    intervals: Annotated[bool | None, Option(help="Give them at any cost, or none. By default where quick.")] = None,
    seed: o.Seed = 0,
    output: Output = None,
    as_json: o.AsJson = False,
) -> None:
    """Print a prediction and an interval for each pair as CSV: user, item, prediction, low, high."""
    require_output(output, saved, pairs)
    fitted = load_fit(saved, output)
    covariates = getattr(fitted.model, "columns", ())
    table: Any = opened(pairs, opening, *fitted.counts.columns.values(), *covariates)
    if "user" not in fitted.counts.columns:
        table.report({"covariates": list(covariates)} if covariates else {})
    found = zf.predict(fitted, table, of=of, level=level, intervals=intervals, seed=seed)
    write_rows(found, "predictions", as_json, output)


def explain(
    saved: o.Saved,
    user: Annotated[str, Option(metavar="ID", help="Whose score.")],
    item: Annotated[str | None, Option(metavar="ID", help="For which item. By default the user's best.")] = None,
    by: By = "expected",
    into: Annotated[str, Option(help="factors, or items for the user's own past items.")] = "factors",
    output: Output = None,
    as_json: o.AsJson = False,
) -> None:
    """Print parts that add up to a score as CSV: user, item, source, name, part, share."""
    require_output(output, saved)
    fitted = load_fit(saved, output)
    if item is None:
        top = zf.recommend(fitted, user, n=1, by=by)["item"].tolist()
        if not top:
            raise zf.InputError(f"User {user!r} has had every item, so there is no best one. Name one with --item.")
        (item,) = top
    parts = zf.explain(fitted, user, item, by=by, into=into)
    parts.insert(0, "user", user)
    parts.insert(1, "item", item)
    write_rows(parts, "parts", as_json, output)


def similar(
    saved: o.Saved,
    more_ids: MoreIds = None,
    *,
    item: Annotated[list[str] | None, Option(metavar="ID ...", help="The id of one item, or of several.")] = None,
    user: UserIds = None,
    all_items: Annotated[bool, Option("--all-items", help="Every item.")] = False,
    all_users: Annotated[bool, Option("--all-users", help="Every user.")] = False,
    n: Annotated[int, Option("-n", help="How many for each.")] = 10,
    region: Region = None,
    tags: Tags = None,
    pool: Pool = None,
    opening: o.Opening,
    threads: o.Threads = None,
    output: Output = None,
    as_json: o.AsJson = False,
) -> None:
    """Print the items most like an item, or the users most like a user, as CSV."""
    from zipfact.cli.requests import read_pool

    given = item or user
    if bool(item) + bool(user) + all_items + all_users != 1 or (more_ids and not given):
        raise zf.InputError("Say what to match with exactly one of --item ID, --user ID, --all-items and --all-users.")
    if (user or all_users) and (region or tags or pool):
        raise zf.InputError("--region, --tag and --pool choose among items. Leave them out for similar users.")
    require_output(output, saved, pool)
    fitted, ids = load_fit(saved, output), [*given, *(more_ids or ())] if given else None
    if user or all_users:
        found = zf.similar_users(fitted, ids, n=n, threads=threads)
    else:
        among = None if pool is None else read_pool(pool, opening, fitted.counts)
        found = zf.similar_items(fitted, ids, n=n, region=region, tags=tags or None, pool=among, threads=threads)
    write_rows(found, "similar", as_json, output)


def factors(
    saved: o.Saved,
    n: Annotated[int, Option("-n", help="Items, and tags, per factor.")] = 10,
    output: Output = None,
    as_json: o.AsJson = False,
) -> None:
    """Print each latent factor's top items and tags as CSV: factor, share, kind, rank, name, weight, lift, flag."""
    require_output(output, saved)
    write_rows(zf.describe_factors(load_fit(saved, output), n=n), "factors", as_json, output)


def vectors(
    saved: o.Saved,
    output: Annotated[Path, Option("-o", "--output", help="A file whose name ends in .npz or .parquet.")],
    by: By = "expected",
    region: Region = None,
    max_width: Annotated[int | None, Option(help="The most columns. By default as many as fit in 256 MB.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """Save user and item vectors whose dot product is the score, with their ids."""
    from zipfact.serving.embeddings import vector_format

    require_output(output, saved)
    vector_format(output)
    found = zf.vectors(load_fit(saved, output), by=by, region=region, max_width=max_width)
    found.save(output)
    facts = {"users": len(found.users), "items": len(found.items), "width": found.items.shape[1]}
    (print_json if as_json else print_facts)({**facts, "left_out": list(found.left_out), "saved": str(output)})


def strip(
    saved: o.Saved,
    output: Annotated[Path, Option("-o", "--output", help="Save the copy here.")],
    history: Annotated[str, Option(help="What to keep: seen, to skip each user's own items; or none.")] = "seen",
    as_json: o.AsJson = False,
) -> None:
    """Save a copy of a fit for a server, without the counts."""
    require_choice("--history", history, ("seen", "none"))
    require_output(output, saved)
    load_fit(saved, output).save(output, history=cast(Any, history))
    (print_json if as_json else print_facts)({"history": history, "saved": str(output)})
