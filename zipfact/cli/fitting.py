"""The commands that read counts: describe, fit and compare."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.output import print_facts, print_json, require_output


def describe(
    data: o.Data,
    items: o.Items = None,
    kind: o.Kind = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    as_json: o.AsJson = False,
) -> None:
    """Show how a file is read: its size, its kind, and which column was taken for what."""
    counts = o.read_counts(locals())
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
    model: o.ModelName,
    method: Annotated[str | None, Option(help="cavi, em, gibbs, or numpyro- or pyro- with svi or nuts.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Save the fit here.")] = None,
    factors: o.Factors = None,
    communities: o.Communities = None,
    link: o.Link = None,
    settings: o.Settings = None,
    sweeps: Annotated[int | None, Option(help="The most passes over the data, or steps, or a chain's length.")] = None,
    tol: Annotated[float | None, Option(help="Stop at this relative gain per sweep. 0 runs every sweep.")] = None,
    restarts: Annotated[int, Option(help="Keep the best of this many starts.")] = 1,
    init: Annotated[Path | None, Option(help="Start from this saved fit.")] = None,
    objective_every: Annotated[int, Option(help="Sweeps between evaluations of the objective.")] = 1,
    guide: o.Guide = None,
    chains: o.Chains = None,
    draws: o.Draws = None,
    warmup: o.Warmup = None,
    items: o.Items = None,
    kind: o.Kind = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Fit a model to a table of counts."""
    flags = dict(locals())
    from zipfact.inference.zoo import methods_of

    require_output(output, data, items)
    chosen = o.build_model(flags)
    fitted = zf.fit(
        chosen,
        o.read_counts(flags),
        method=o.build_methods([method or methods_of(chosen)[0]], flags)[0],
        init=None if init is None else zf.load(init),
        **{name: flags[name] for name in ("sweeps", "tol", "restarts", "objective_every", "threads", "seed")},
    )
    if output is not None:
        fitted.save(output)
    _print_fit(fitted, output, as_json)


def _print_fit(fitted: "zf.Fit", output: Path | None, as_json: bool) -> None:
    facts: dict[str, Any] = {"model": fitted.model.name, "method": fitted.method, "converged": fitted.converged}
    estimates = {
        site: float(fitted.to_frames()[site].iloc[0, 0]) for site, axes in fitted.model.sites.items() if not axes
    }
    if not fitted.converged:
        print("Warning: The fit has not converged. More --sweeps may improve it.", file=sys.stderr)
    if as_json:
        objective = {"objective_name": fitted.objective_name, "objective": fitted.objective.tolist()}
        print_json({**facts, "seconds": fitted.seconds, "estimates": estimates, **objective})
        return
    figures = {
        name: f"{figure:.8g}" for name, figure in {fitted.objective_name: fitted.objective[-1], **estimates}.items()
    }
    print_facts(
        {**facts, **figures, "seconds": f"{fitted.seconds:.1f}", "saved": output or "no: give -o FILE to keep it"}
    )


def compare(
    data: o.Data,
    model: o.ModelName,
    methods: Annotated[str | None, Option(help="Separated by commas. The last is the reference.")] = None,
    quantity: Annotated[str, Option(help="What to compare in each cell: expected, rate, taste, ...")] = "expected",
    held_out: Annotated[float, Option(help="The share of cells hidden from the fits, to score them on.")] = 0.1,
    factors: o.Factors = None,
    communities: o.Communities = None,
    link: o.Link = None,
    settings: o.Settings = None,
    guide: o.Guide = None,
    chains: o.Chains = None,
    draws: o.Draws = None,
    warmup: o.Warmup = None,
    items: o.Items = None,
    kind: o.Kind = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Fit a model by several methods, and measure each against the last."""
    flags = dict(locals())
    from zipfact.comparisons.comparing import default_methods

    chosen = o.build_model(flags)
    comparison = zf.compare(
        chosen,
        o.read_counts(flags),
        methods=o.build_methods(methods.split(",") if methods else default_methods(chosen), flags),
        **{name: flags[name] for name in ("quantity", "held_out", "threads", "seed")},
    )
    if as_json:
        print_json(comparison.to_dict())
    else:
        print(comparison)
