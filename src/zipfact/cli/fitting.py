"""The commands that read counts: describe, fit and compare."""

from pathlib import Path
from typing import Annotated

from typer import Option

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.building import build_methods, model_and_counts, names_in, read_counts
from zipfact.cli.checkpointing import fit_and_save
from zipfact.cli.output import print_facts, print_fit, print_json, require_output
from zipfact.cli.pictures import Report, write_report
from zipfact.cli.scheduler import connected

_FIT_OPTIONS = (
    "sweeps",
    "tol",
    "restarts",
    "objective_every",
    "threads",
    "device",
    "seed",
    "resume",
    "checkpoint_every",
)


def describe(
    data: o.Data,
    items: o.Items = None,
    users: o.Users = None,
    kind: o.Kind = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    wide: o.Wide = None,
    as_json: o.AsJson = False,
) -> None:
    """Show how a file is read: its size, its kind, and which column was taken for what."""
    counts = read_counts(locals())
    sizes = {"users": counts.shape[0], "items": counts.shape[1], "nonzeros": counts.nonzeros, "total": counts.total}
    columns = {"user": None, "item": None, "value": None, **counts.columns}
    attributes = list(counts.item_attributes)
    if as_json:
        print_json({**sizes, "kind": counts.kind, "columns": columns, "item_attributes": attributes})
        return
    print_facts(
        {
            **{name: f"{size:.15g}" for name, size in sizes.items()},
            "kind": counts.kind,
            **{f"{role} column": name or "none: each row counts 1" for role, name in columns.items()},
            "item attributes": ", ".join(attributes) or "none",
        }
    )


def fit(
    data: o.Data,
    model: o.ModelName = None,
    method: Annotated[str | None, Option(help="cavi, svi, em, gibbs, or numpyro- or pyro- with svi or nuts.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the fit here.")] = None,
    factors: o.Factors = None,
    communities: o.Communities = None,
    link: o.Link = None,
    loss: o.Loss = None,
    exposure: o.Exposure = None,
    rate_on: o.RateOn = None,
    zero_on: o.ZeroOn = None,
    offset: o.Offset = None,
    categorical: o.Categorical = None,
    settings: o.Settings = None,
    sweeps: Annotated[int | None, Option(help="The most passes over the data, or steps, or a chain's length.")] = None,
    tol: Annotated[float | None, Option(help="Stop at this relative gain per sweep. 0 runs every sweep.")] = None,
    restarts: Annotated[int, Option(help="Keep the best of this many starts.")] = 1,
    init: Annotated[Path | None, Option(help="Start from this saved fit.")] = None,
    continued: Annotated[
        Path | None, Option("--continue", help="Add DATA to this saved fit's counts and go on.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the checkpoint that the same command left beside -o.")
    ] = False,
    checkpoint_every: Annotated[
        float | None, Option(metavar="SECONDS", help="By default 10, or more for a fit that is slow to write.")
    ] = None,
    unknown: o.Unknown = None,
    objective_every: Annotated[int, Option(help="Sweeps between evaluations of the objective.")] = 1,
    batch: o.Batch = None,
    zeros: o.Zeros = None,
    guide: o.Guide = None,
    chains: o.Chains = None,
    draws: o.Draws = None,
    warmup: o.Warmup = None,
    items: o.Items = None,
    users: o.Users = None,
    kind: o.Kind = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    wide: o.Wide = None,
    threads: o.Threads = None,
    device: o.Device = "cpu",
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run cavi on this Dask cluster, whose workers read Parquet DATA.")
    ] = None,
    seed: o.Seed = 0,
    report: Report = None,
    as_json: o.AsJson = False,
) -> None:
    """Fit a model to a table of counts."""
    flags = dict(locals())
    from zipfact.inference.registry import methods_of

    require_output(output, data, items, users, unknown)
    require_output(report, data, items, users, unknown, init, continued)
    if report and output and report.resolve() == output.resolve():
        raise zf.InputError(f"The report would replace the saved fit, {output}. Give --report another name.")
    if init and continued:
        raise zf.InputError("Give --init to fit DATA alone from a saved start, or --continue to add it; not both.")
    earlier = None if (saved := init or continued) is None else zf.load(saved)
    names = [method.strip().lower()] if method else []
    with connected(scheduler, model, names, device) as client:
        chosen, counts = model_and_counts({**flags, "client": client}, names, earlier if continued else None)
        if not names:
            names = [earlier.method if earlier and continued else methods_of(chosen)[0]]
        (built,) = build_methods(names, flags)
        options = {name: flags[name] for name in _FIT_OPTIONS}
        fitted = fit_and_save(chosen, counts, built, output, init=earlier, client=client, **options)
    print_fit(fitted, output, as_json)
    write_report(fitted, report, seed)


def compare(
    data: o.Data,
    model: o.ModelName = None,
    methods: Annotated[str | None, Option(help="Separated by commas. The last is the reference.")] = None,
    quantity: Annotated[str, Option(help="What to compare in each cell: expected, rate, taste, ...")] = "expected",
    held_out: Annotated[float, Option(help="The share of cells hidden from the fits, to score them on.")] = 0.1,
    factors: o.Factors = None,
    communities: o.Communities = None,
    link: o.Link = None,
    loss: o.Loss = None,
    exposure: o.Exposure = None,
    rate_on: o.RateOn = None,
    zero_on: o.ZeroOn = None,
    offset: o.Offset = None,
    categorical: o.Categorical = None,
    settings: o.Settings = None,
    batch: o.Batch = None,
    zeros: o.Zeros = None,
    guide: o.Guide = None,
    chains: o.Chains = None,
    draws: o.Draws = None,
    warmup: o.Warmup = None,
    items: o.Items = None,
    users: o.Users = None,
    kind: o.Kind = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    wide: o.Wide = None,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    report: Report = None,
    as_json: o.AsJson = False,
) -> None:
    """Fit a model by several methods, and measure each against the last."""
    flags = dict(locals())
    from zipfact.comparisons.comparing import default_methods

    require_output(report, data, items, users)
    names = names_in((methods or "").lower())
    chosen, counts = model_and_counts(flags, names)
    comparison = zf.compare(
        chosen,
        counts,
        methods=build_methods(names or default_methods(chosen), flags),
        **{name: flags[name] for name in ("quantity", "held_out", "threads", "seed")},
    )
    if as_json:
        print_json(comparison.to_dict())
    else:
        print(comparison)
    write_report(comparison, report, seed)
