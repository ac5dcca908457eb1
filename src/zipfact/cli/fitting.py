"""The commands that read counts: describe, fit and compare."""

import sys
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.building import build_methods, model_and_counts, names_in, settings_of
from zipfact.cli.checkpointing import checkpoint_of, fit_and_save
from zipfact.cli.flags import Option
from zipfact.cli.inputs import load_fit, opened, read_counts, require_output, say_what_was_read
from zipfact.cli.output import print_facts, print_fit, print_json, print_result
from zipfact.cli.pictures import Report, write_report
from zipfact.cli.scheduler import connected
from zipfact.cli.stacking import beyond_a_stack, print_stack
from zipfact.writing import sole_writer


@dataclass(frozen=True)
class Run:
    """Options of `zipfact.fit`, under their names there."""

    sweeps: Annotated[int | None, Option(help="The most passes over the data, or steps, or a chain's length.")] = None
    tol: Annotated[float | None, Option(help="Stop at this relative gain per sweep. 0 runs every sweep.")] = None
    restarts: Annotated[int, Option(help="Keep the best of this many starts.")] = 1
    objective_every: Annotated[int | None, Option(help="Sweeps between evaluations of the objective (ELBO).")] = None
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint that this command left.")] = False
    checkpoint_every: Annotated[float | None, Option(metavar="SECONDS", help="By default 10 or more.")] = None
    threads: o.Threads = None
    device: Annotated[str, Option(help="cpu, or gpu for cavi on a GPU.")] = "cpu"
    seed: o.Seed = 0


@dataclass(frozen=True)
class Start:
    init: Annotated[Path | None, Option(help="Warm start from this saved fit.")] = None
    continued: Annotated[Path | None, Option("--continue", help="Merge DATA into this saved fit and go on.")] = None
    add_counts: Annotated[
        bool, Option("--add-counts", help="With --continue: add a pair's old and new counts, and not keep the larger.")
    ] = False


def describe(data: o.Data, reading: o.Reading, as_json: o.AsJson = False) -> None:
    """Show how a file is read: its size, its kind, and which column was taken for what."""
    counts = read_counts(data, reading)
    sizes = {"users": counts.shape[0], "items": counts.shape[1], "nonzeros": counts.nonzeros, "total": counts.total}
    columns = {"user": None, "item": None, "value": None, **counts.columns}
    columns |= {"value": None} if columns["value"] == "none" else {}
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
    *,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the fit here.")] = None,
    choice: o.ModelChoice,
    method: Annotated[
        str | None,
        Option(help="cavi or svi (variational inference), em, gibbs, or numpyro- or pyro- with svi or nuts."),
    ] = None,
    method_options: o.MethodOptions,
    run: Run,
    start: Start,
    reading: o.Reading,
    unknown: Annotated[Path | None, Option(help="A file of (user, item) pairs to leave out: not even zeros.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run cavi on this Dask cluster, whose workers read Parquet DATA.")
    ] = None,
    report: Report = None,
    as_json: o.AsJson = False,
) -> None:
    """Fit a model to a table of counts: by default a stack of recommenders, weighted on held-out pairs."""
    from zipfact.inference.registry import methods_of

    saved, kept = start.init or start.continued, [output, checkpoint_of(output)] if output else []
    for path in (*kept, report):
        require_output(path, data, unknown, *reading.files, saved if path is report else None)
    if report and report.resolve() in map(Path.resolve, kept):
        raise zf.InputError(f"The report would replace the saved fit, {output}. Give --report another name.")
    if start.init and start.continued:
        raise zf.InputError("Give --init to fit DATA alone from a saved start, or --continue to add it; not both.")
    if start.add_counts and not start.continued:
        raise zf.InputError("--add-counts is for --continue. Add that, or leave it out.")
    names = [method.strip().lower()] if method else []
    with (
        sole_writer(output) if output else nullcontext(),
        connected(scheduler, choice.model, names, run.device) as client,
    ):
        earlier = None if saved is None else load_fit(saved, output, report)
        single = _single_options(choice, method, method_options, run, scheduler, earlier)
        if earlier is not None and start.continued:
            model, counts = earlier.model, _merged(earlier, data, choice, reading, start.add_counts)
            names = names or [earlier.method]
        else:
            named = replace(choice, model=choice.model or (None if single else "stack"))
            model, counts = model_and_counts(data, named, reading, names, client)
            if named.model is None and choice.formula is None:
                print(f"Fitting {model.name}, since a stack takes no {', '.join(single)}.", file=sys.stderr)
        if unknown is not None:
            counts = counts.hide(opened(unknown, reading, *counts.columns.values()))
        if model.is_ensemble and single:
            raise zf.InputError(
                f"A {model.name} takes no {', '.join(single)}. Leave that out, or choose another --model."
            )
        (built,) = [None] if model.is_ensemble else build_methods(names or [methods_of(model)[0]], method_options)
        say_what_was_read()
        fitted = fit_and_save(model, counts, built, output, init=earlier, client=client, **asdict(run))
    (print_stack if model.is_ensemble else print_fit)(fitted, output, as_json)
    write_report(fitted, report, run.seed)


def _single_options(
    choice: o.ModelChoice,
    method: str | None,
    method_options: o.MethodOptions,
    run: Run,
    scheduler: str | None,
    earlier: "zf.Fit | None",
) -> list[str]:
    """Those that were given and that a stack has no use for."""
    usual = asdict(Run(sweeps=run.sweeps, threads=run.threads, seed=run.seed))
    unusual = {name: value != usual[name] for name, value in asdict(run).items()}
    is_foreign = earlier is not None and not earlier.model.is_ensemble
    of_methods = dict.fromkeys(o.given(method_options), True)
    return beyond_a_stack(choice, method=method, **of_methods, **unusual, scheduler=scheduler, init=is_foreign)


def _merged(earlier: "zf.Fit", data: Path, choice: o.ModelChoice, reading: o.Reading, add: bool) -> "zf.Counts":
    old = earlier.counts
    if choice.model not in (None, earlier.model.name) or settings_of(choice):
        raise zf.InputError("--continue takes the model and its settings from the saved fit. Leave them out.")
    if "user" not in old.columns and old.shape[1] == 1:
        raise zf.InputError("--continue is for users and items. Fit a plain table again with all of its rows.")
    new = read_counts(data, reading, like=old)
    merged = old.merge(new, overlap="add" if add else "max")
    if shared := old.nonzeros + new.nonzeros - merged.nonzeros:
        counted = "Their counts are added" if add else "Each keeps its larger count; --add-counts would add them"
        rule = {"counts": counted, "ratings": "The new ratings replace the old", "binary": "Each stays 1"}[old.kind]
        print(f"The fit already has {shared:,} of the {new.nonzeros:,} pairs of {data}. {rule}.", file=sys.stderr)
    return merged


def compare(
    data: o.Data,
    *,
    choice: o.ModelChoice,
    methods: Annotated[str | None, Option(help="Separated by commas. The last is the reference.")] = None,
    quantity: Annotated[str, Option(help="What to compare in each cell: expected, rate, taste, ...")] = "expected",
    held_out: Annotated[float, Option(help="The share of cells hidden from the fits, to score them on.")] = 0.1,
    method_options: o.MethodOptions,
    reading: o.Reading,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    report: Report = None,
    as_json: o.AsJson = False,
) -> None:
    """Fit a model by several methods, and measure each against the last."""
    from zipfact.comparisons.diagnostics.comparing import default_methods

    require_output(report, data, *reading.files)
    names = names_in((methods or "").lower())
    model, counts = model_and_counts(data, choice, reading, names)
    built = build_methods(names or default_methods(model), method_options)
    say_what_was_read()
    found = zf.compare(model, counts, methods=built, quantity=quantity, held_out=held_out, threads=threads, seed=seed)
    print_result(found, as_json)
    write_report(found, report, seed)
