"""The commands that measure models on data: evaluate and study."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.building import Flags, build_model, names_in, read_counts
from zipfact.cli.output import print_json
from zipfact.cli.pictures import Plot, require_plot, write_plot
from zipfact.errors import InputError, listing, require_choice

_STUDIES = ("geography", "hold-outs", "ranking", "likelihood-curves", "item-means", "random-ratings")
_HANDED_ON = (
    *("held_out", "share", "time_column", "time_format", "min_user_pairs", "min_item_pairs"),
    *("n", "by", "folds", "sweeps", "threads", "seed"),
)

Sweeps = Annotated[int | None, Option(help="The most passes over the data in each fit.")]


def evaluate(
    data: o.Data,
    models: Annotated[
        str | None,
        Option("--models", "--model", metavar="A,B", help=f"Any of {o.MODEL_NAMES}; and the baselines ease and als."),
    ] = None,
    split: Annotated[str | None, Option(help="trips, random, time, location or ratings.  [default: random]")] = None,
    held_out: Annotated[Path | None, Option(help="A file of the (user, item) pairs to hold out.")] = None,
    share: Annotated[float | None, Option(help="Held out: 0.5 of the travellers for trips, else 0.2 of pairs.")] = None,
    time_column: Annotated[str | None, Option(help="For --split time, if it is not found by name.")] = None,
    time_format: Annotated[str | None, Option(help="Such as %d/%m/%Y, if the dates leave it open.")] = None,
    min_user_pairs: Annotated[int, Option(help="First drop users with fewer pairs.")] = 0,
    min_item_pairs: Annotated[int, Option(help="First drop items with fewer pairs.")] = 0,
    factors: Annotated[str | None, Option(metavar="K,K", help="One number, or several to choose among.")] = None,
    n: Annotated[int, Option("-n", help="The length of the lists.")] = 20,
    by: Annotated[str, Option(help="Rank by expected count (expected) or by taste.")] = "expected",
    folds: Annotated[int | None, Option(help="For --split ratings.  [default: 5]")] = None,
    communities: o.Communities = None,
    link: o.Link = None,
    loss: o.Loss = None,
    exposure: o.Exposure = None,
    settings: o.Settings = None,
    method: Annotated[str | None, Option(help="By default each model's best.")] = None,
    sweeps: Sweeps = None,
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
    as_json: o.AsJson = False,
) -> None:
    """Measure how well models recommend held-out pairs, beside popularity and visitor popularity."""
    flags = dict(locals())
    from zipfact.counts.sources import as_table
    from zipfact.models.regional.places import has_place

    names, split = names_in((models or "").lower()), split and split.strip().lower()
    counts = read_counts({**flags, "kind": kind or ("ratings" if "nnm" in names or split == "ratings" else None)})
    if time_column is not None and counts.columns.get("value", "").casefold() == time_column.casefold():
        raise InputError(f"Column {time_column!r} was taken for the values. Call it time, or name them with --value.")
    named = (user_column, item_column, value, time_column)
    evaluation = zf.evaluate(
        _models(names or ["regional" if has_place(counts) else "bpf"], flags),
        counts,
        split=split,
        times=as_table(data, names=named, header=header) if split == "time" else None,
        factors=_whole_numbers("--factors", factors),
        method=method and method.strip().lower(),
        **{name: flags[name] for name in _HANDED_ON},
    )
    _show(evaluation, as_json)


def study(
    name: Annotated[str, Argument(metavar="NAME", help=", ".join(_STUDIES))],
    data: o.Data,
    models: Annotated[str | None, Option("--models", "--model", metavar="A,B", help="By default the paper's.")] = None,
    factors: Annotated[int | None, Option(help="The number of tastes, for every model.")] = None,
    communities: o.Communities = None,
    link: o.Link = None,
    settings: o.Settings = None,
    core: Annotated[str | None, Option(metavar="USERS,ITEMS", help="Keep only so many of the busiest.")] = None,
    runs: Annotated[int | None, Option(help="For hold-outs: how often to repeat it.  [default: 3]")] = None,
    shown: Annotated[Path | None, Option(help="For random-ratings: ratings of items shown at random.")] = None,
    plot: Plot = None,
    sweeps: Sweeps = None,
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
    as_json: o.AsJson = False,
) -> None:
    """Rerun one of the paper's experiments on your own data."""
    flags = dict(locals())
    name = name.strip().lower().replace("_", "-")
    require_choice("The study", name, _STUDIES)
    if (shown is not None) != (name == "random-ratings"):
        raise InputError("The study random-ratings, and no other, needs --shown: ratings of items shown at random.")
    if runs is not None and name != "hold-outs":
        raise InputError("--runs is only for the study hold-outs. Leave it out.")
    require_plot(plot, data, items, users, shown)
    if not models and (communities or link or settings):
        raise InputError("Name the models that the settings are for, with --models.")
    options = {key: flags[key] for key in ("factors", "runs", "shown", "sweeps", "threads") if flags[key] is not None}
    if models:
        options["models"] = _models(names_in(models.lower()), flags)
    if core:
        options["core"] = _whole_numbers("--core", core)
    counts = read_counts({**flags, "kind": kind or ("ratings" if shown else None)})
    found = getattr(zf.studies, name.replace("-", "_"))(counts, seed=seed, **options)
    _show(found, as_json)
    write_plot(found, plot)


def _show(result: Any, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        print(result)


def _models(names: list[str], flags: Flags) -> list["zf.Model | str"]:
    """Each model takes those of the settings that it has, and every setting must apply to one."""
    from zipfact.comparisons.evaluation.baselines import PEERS
    from zipfact.inference.registry import model_named

    given = {name: flags[name] for name in ("communities", "link", "loss", "exposure") if flags.get(name) is not None}
    written = {text.partition("=")[0].strip().replace("-", "_"): text for text in flags["settings"] or ()}
    kinds = {name: model_named(name) for name in names if name not in PEERS}
    own = {name: {field.name for field in fields(kind) if field.repr} for name, kind in kinds.items()}
    if unused := [setting for setting in (*given, *written) if not any(setting in known for known in own.values())]:
        raise InputError(f"None of {listing(names)} has the setting {listing(unused)}. Leave it out.")

    def built(name: str) -> "zf.Model":
        chosen: dict[str, Any] = {setting: given[setting] for setting in given.keys() & own[name]}
        return build_model(kinds[name], {**chosen, "settings": [written[key] for key in written.keys() & own[name]]})

    return [name if name in PEERS else built(name) for name in names]


def _whole_numbers(flag: str, text: str | None) -> list[int]:
    try:
        return [int(number) for number in names_in(text)]
    except ValueError:
        raise InputError(f"{flag} takes whole numbers with commas between them, not {text!r}.") from None
